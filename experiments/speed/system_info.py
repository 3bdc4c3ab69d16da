"""The hardware and the library versions that a timing was measured on."""

import importlib.metadata
import os
import re
from pathlib import Path

import numpy as np

from icnjax import devices
from icnjax.ops.dtypes import get_compute_dtype


def get_system_info(*library_names: str) -> dict:
    """Return the processor, the JAX devices and the versions of `library_names`."""
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    return {
        "cpu": dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", cpuinfo, re.M)),
        "cores": os.process_cpu_count(),
        "devices": devices.get_device_kinds(),
        "precision": np.dtype(get_compute_dtype("auto")).name,
        **{name: importlib.metadata.version(name) for name in library_names},
    }
