"""Helpers that configure and launch the experiments' runs."""

import subprocess
import sys
from pathlib import Path

from ml_collections import ConfigDict

from icnjax.configs.overrides import apply_override

ICNJAX_COMMAND = (sys.executable, "-m", "icnjax")


def apply_overrides(config: ConfigDict, overrides: str) -> None:
    """Apply space-separated FIELD=VALUE overrides to `config`, in place."""
    for override in overrides.split():
        field, value = override.split("=", 1)
        apply_override(config, field, value)


def format_variant_flags(*variants: str) -> list[str]:
    """Format "NAME: FIELD=VALUE ..." strings as flags of `icnjax sweep`."""
    return [f"--variant={variant}" for variant in variants]


def run_sweep(workdir: Path, flags: list[str]) -> None:
    """Run `icnjax sweep` in float32, in a subprocess."""
    command = [*ICNJAX_COMMAND, "sweep", f"--workdir={workdir}", *flags]
    subprocess.run([*command, "--config.precision=float32"], check=True)
