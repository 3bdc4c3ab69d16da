"""A pytest plugin that removes the caller's library settings from the environment.

pytest loads it before `conftest.py`, because JAX and huggingface_hub read their variables when
they are imported.
"""

import gc
import os

_LIBRARY_PREFIXES = ("HF_", "HUGGINGFACE_", "ICNJAX_", "JAX_", "TF_", "TFDS_", "XLA_")
_PROXY_VARIABLES = ("ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY")
_TERMINAL_VARIABLES = ("COLUMNS", "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE")

CALLER_DATA_DIRECTORY = os.environ.get("ICNJAX_DATA_DIR")
"""Only the stress tests read it, because they train on MNIST."""

for name in list(os.environ):
    if name.startswith(_LIBRARY_PREFIXES) or name.upper() in _PROXY_VARIABLES + _TERMINAL_VARIABLES:
        del os.environ[name]

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["HF_HUB_OFFLINE"] = "1"
# Compilation takes most of the tests' time. The test of the wheel restores the default level.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
# Tracing allocates many short-lived objects, and the default threshold collects too often.
gc.set_threshold(100_000, 50, 100)
