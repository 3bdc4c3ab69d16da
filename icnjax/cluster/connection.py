"""Joining the other processes of a run."""

import jax

from icnjax.cluster.gpus import configure_gpus
from icnjax.errors import UsageError


def connect(
    coordinator: str | None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Join the other processes of a run. Call this before anything else uses JAX.

    The processes of a host divide its NVIDIA GPUs equally, unless `JAX_LOCAL_DEVICE_IDS` is set.

    Args:
        coordinator: The `HOST:PORT` of process 0, or `auto` to detect a Slurm job or a TPU pod.
        processes: The number of processes. Optional with `auto`.
        process_id: This process's index, in [0, processes). Optional with `auto`.

    Raises:
        UsageError: If an argument is missing or invalid, if `auto` detects no cluster, or if a
            host has more processes than GPUs.
    """
    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM.
    if coordinator == "auto":
        try:
            jax.distributed.initialize(num_processes=processes, process_id=process_id)
        except ValueError as error:
            raise UsageError(f"No cluster was detected: {error}") from error
    else:
        _connect_to_address(coordinator, processes, process_id)
    configure_gpus()


def _connect_to_address(
    coordinator: str | None, processes: int | None, process_id: int | None
) -> None:
    host, _, port = (coordinator or "").rpartition(":")
    is_valid_address = host != "" and port.isdecimal()
    is_valid_process_id = processes is not None and process_id in range(processes)
    if not (is_valid_address and is_valid_process_id):
        raise UsageError(
            "Multi-process training needs --coordinator=HOST:PORT, --processes=N and a "
            f"--process-id in [0, N), got coordinator={coordinator}, processes={processes} and "
            f"process_id={process_id}."
        )
    jax.distributed.initialize(
        coordinator_address=coordinator,
        num_processes=processes,
        process_id=process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,  # By default, JAX listens on every interface.
    )
