"""Process-wide JAX settings, which must be applied before the JAX backend is initialized.

JAX is imported inside the functions, so that `icnjax --help` does not load it.
"""

import contextlib
import math
import os
import sys
import traceback
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import icnjax
from icnjax.checks import check_integer
from icnjax.errors import UsageError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_MAX_CACHE_BYTES = 2**30
_MIN_CACHED_COMPILE_SECONDS = 0.1
_MAX_CPU_DEVICES = 256
_AUTOMATIC_CPU_DEVICE_COUNTS = (1, 2, 4, 8)


def configure_jax(options: Namespace) -> None:
    """Enable the persistent compilation cache, and apply the device and cluster options.

    Args:
        options: The parsed command line. `cpu_devices`, `coordinator`, `processes` and
            `process_id` are used if the command defines them.

    Raises:
        UsageError: If one of those options is invalid.
    """
    _enable_compilation_cache()

    cpu_device_count = getattr(options, "cpu_devices", None)
    if cpu_device_count is not None:
        _use_cpu_devices(cpu_device_count)

    coordinator = getattr(options, "coordinator", None)
    process_count = getattr(options, "processes", None)
    process_id = getattr(options, "process_id", None)
    if any(value is not None for value in (coordinator, process_count, process_id)):
        icnjax.cluster.connect(coordinator, process_count, process_id)


def _enable_compilation_cache() -> None:
    """Cache compiled programs, with defaults for the settings that the environment omits."""
    import jax
    import platformdirs

    cache_directory = jax.config.jax_compilation_cache_dir
    if cache_directory is None:
        cache_directory = str(platformdirs.user_cache_path("icnjax") / "compiled")
    can_limit_size = jax.config.jax_enable_compilation_cache and _supports_locks(cache_directory)
    # The default directory is not used without a size limit.
    if can_limit_size:
        jax.config.update("jax_compilation_cache_dir", cache_directory)
        _set_jax_default("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
    _set_jax_default("jax_persistent_cache_min_compile_time_secs", _MIN_CACHED_COMPILE_SECONDS)


def _supports_locks(cache_directory: str) -> bool:
    """Check that the directory is local, writable and has file locks, which eviction requires."""
    from icnjax.storage.files import is_url
    from icnjax.storage.locks import acquire_file_lock

    if not cache_directory or is_url(cache_directory):
        return False
    try:
        with acquire_file_lock(Path(cache_directory, ".lock_probe"), blocking=False):
            return True
    except TimeoutError:  # Another process holds the lock.
        return True
    except UsageError, OSError:
        return False


def _set_jax_default(option_name: str, value: float) -> None:
    """Set a JAX option, unless its environment variable is set."""
    import jax

    if option_name.upper() not in os.environ:
        jax.config.update(option_name, value)


def _use_cpu_devices(device_count: int) -> None:
    import jax

    check_integer("--cpu-devices", device_count, 1, _MAX_CPU_DEVICES)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)


def choose_cpu_devices(*configs: ConfigDict) -> None:
    """Create up to one CPU device per core if every model is memory-bound.

    Only such models are faster with data parallelism than with XLA's thread pool. The device
    count is the largest of 1, 2, 4 and 8 that divides every batch size and does not exceed the
    core count. A count that the user has set is kept, and so is that of a multi-process run.

    Args:
        *configs: The configs of all models that this process will run.
    """
    import jax

    if not all(_is_model_memory_bound(config) for config in configs):
        return
    if _is_cpu_device_count_set() or jax.distributed.is_initialized():
        return
    core_count = os.process_cpu_count() or 1
    batch_size_gcd = math.gcd(*(config.train.batch_size for config in configs))
    device_count = max(
        count
        for count in _AUTOMATIC_CPU_DEVICE_COUNTS
        if count <= core_count and batch_size_gcd % count == 0
    )
    # JAX raises RuntimeError if a config file has already initialized the backend.
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", device_count)


def _is_model_memory_bound(config: ConfigDict) -> bool:
    """Return False for a plug-in model, about which nothing is known."""
    model_class = icnjax.models.MODELS.get(config.model.name)
    return model_class is not None and model_class.is_memory_bound


def _is_cpu_device_count_set() -> bool:
    import jax

    is_set_in_xla_flags = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    return jax.config.values["jax_num_cpu_devices"] > 0 or is_set_in_xla_flags


def choose_cpu_devices_for_run(workdir: str | Path) -> None:
    """Apply `choose_cpu_devices` to the stored config of a run.

    Args:
        workdir: The run directory.

    Raises:
        UsageError: If `workdir` is not a run directory.
    """
    from icnjax.pipeline.manifest import read_run_config

    choose_cpu_devices(read_run_config(workdir))


def exit_if_distributed(error: Exception) -> None:
    """In a multi-process run, report `error` and exit immediately with status 1.

    A normal exit would wait for minutes at the shutdown barrier if another process has died.

    Args:
        error: The unhandled exception. Its traceback is omitted if it comes from Gloo, which
            only reports the lost connection to another process.
    """
    import jax

    if not jax.distributed.is_initialized():
        return
    if "Gloo" not in str(error):
        traceback.print_exception(error)
    print(
        f"icnjax: error: This process or another has failed ({error}). "
        "Run the same commands again to resume from the last checkpoint.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)
