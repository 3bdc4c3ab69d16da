"""Dividing the NVIDIA GPUs of each host among its processes, before JAX initializes them.

By default, JAX gives a Slurm or Open MPI task only the GPU with its local rank, and gives every GPU
to each process that has an explicit address. GPUs are identified by UUID, because a scheduler may
number the GPUs of every task from 0.
"""

import collections
import ctypes
import importlib.metadata
import json
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax._src.distributed import global_state

from icnjax.errors import UsageError

_CUDA_DRIVER_LIBRARY = "libcuda.so.1"
_UUID_BYTES = 16
_EXCHANGE_TIMEOUT_MILLISECONDS = 300_000
_SELECTION_VARIABLES = ("JAX_LOCAL_DEVICE_IDS", "JAX_CUDA_VISIBLE_DEVICES")


class _ProcessGpus(NamedTuple):
    """The GPUs that a process sees, and whether the user has selected some of them."""

    uuids: list[str]
    has_user_selection: bool


def configure_gpus() -> None:
    """Select this process's GPUs. Every process must call this after it has joined the cluster.

    Raises:
        UsageError: On every process, if a host has more processes than GPUs.
    """
    has_user_selection = any(os.environ.get(name) for name in _SELECTION_VARIABLES)
    processes = _gather_process_gpus(_ProcessGpus(_list_gpu_uuids(), has_user_selection))
    if not any(process.uuids for process in processes):
        return
    if len(processes) > 1:
        # Only process 0 writes the cache. After a cache hit it would skip its shard of XLA's
        # autotuning, for which the processes that cannot read its cache would wait.
        jax.config.update("jax_enable_compilation_cache", False)
    if not any(process.has_user_selection for process in processes):
        gpu_indices = _assign_gpus([process.uuids for process in processes])
        visible_devices = ",".join(map(str, gpu_indices[global_state.process_id]))
        jax.config.update("jax_cuda_visible_devices", visible_devices)


def _assign_gpus(uuids_by_process: Sequence[list[str]]) -> list[range]:
    """Give each process equally many GPUs of its own, as indices into its list of UUIDs."""
    gpu_sets = [tuple(uuids) for uuids in uuids_by_process]
    process_counts = collections.Counter(gpu_sets)
    for gpu_set, process_count in process_counts.items():
        if len(gpu_set) < process_count:
            raise UsageError(
                f"Every process needs its own GPU, but process {gpu_sets.index(gpu_set)} is one of "
                f"{process_count} that see the same {len(gpu_set)} GPUs. Start at most one process "
                "per GPU, or set JAX_PLATFORMS=cpu to train on the CPU."
            )
    gpus_per_process = min(len(gpu_set) // count for gpu_set, count in process_counts.items())
    next_indices: collections.Counter[tuple[str, ...]] = collections.Counter()
    gpu_indices = []
    for gpu_set in gpu_sets:
        first_index = next_indices[gpu_set]
        gpu_indices.append(range(first_index, first_index + gpus_per_process))
        next_indices[gpu_set] += gpus_per_process
    return gpu_indices


def _list_gpu_uuids() -> list[str]:
    """Ask the CUDA driver for the GPUs that JAX would use, without allocating memory on them."""
    platforms = jax.config.jax_platforms
    if platforms and not {"cuda", "gpu"} & set(platforms.split(",")):
        return []
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    if not any("cuda" in plugin.name for plugin in plugins):
        return []
    try:
        driver = ctypes.CDLL(_CUDA_DRIVER_LIBRARY)
    except OSError:
        return []
    gpu_count = ctypes.c_int()
    # The driver's functions return 0 on success.
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(gpu_count)) != 0:
        return []
    uuids = []
    for gpu_index in range(gpu_count.value):
        device = ctypes.c_int()
        uuid = ctypes.create_string_buffer(_UUID_BYTES)
        driver.cuDeviceGet(ctypes.byref(device), gpu_index)
        driver.cuDeviceGetUuid_v2(uuid, device)
        uuids.append(uuid.raw.hex())
    return uuids


def _gather_process_gpus(local_gpus: _ProcessGpus) -> list[_ProcessGpus]:
    """Exchange records through the coordinator, because a collective would initialize the GPUs."""
    client = global_state.client
    assert client is not None
    client.key_value_set(f"icnjax/gpus/{global_state.process_id}", json.dumps(local_gpus))
    records = [
        client.blocking_key_value_get(f"icnjax/gpus/{process_id}", _EXCHANGE_TIMEOUT_MILLISECONDS)
        for process_id in range(global_state.num_processes)
    ]
    return [_ProcessGpus(*json.loads(record)) for record in records]
