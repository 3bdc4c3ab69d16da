"""The entry point of `python -m icnjax`."""

from icnjax.cli.main import run

run()
