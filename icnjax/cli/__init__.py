"""The `icnjax` command, which parses arguments, calls the library and prints the results.

No module here imports JAX or NumPy at the top level, so that `icnjax --help` starts quickly.
"""
