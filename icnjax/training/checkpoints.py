"""Orbax checkpoints of everything that a run needs to resume, in numbered directories."""

import errno
import json
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from icnjax.errors import UsageError, wrap_read_errors
from icnjax.tasks import Variables
from icnjax.training.step import RoundMetrics, TrainState

type _CheckpointArrays = dict[str, TrainState | Variables | None]


class Checkpoint(NamedTuple):
    """A resumable position of a run.

    Attributes:
        state: The training state.
        best: With early stopping, the variables of the best round so far. Otherwise None.
        history: The metrics of each round.
    """

    state: TrainState
    best: Variables | None
    history: list[RoundMetrics]


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    """Add a checkpoint. The last two are kept; an older one is deleted after the write completes.

    Args:
        directory: The parent of the numbered checkpoint directories. It is created if missing.
        checkpoint: The checkpoint to write.

    Raises:
        OSError: If the checkpoint cannot be written. Earlier checkpoints are then unchanged.
    """
    # NumPy arrays record no sharding, so they can be restored on any devices.
    arrays = jax.device_get(_get_arrays(checkpoint))
    items = ocp.args.Composite(
        arrays=ocp.args.StandardSave(arrays), history=ocp.args.JsonSave(checkpoint.history)
    )
    metadata = {"crc32": _compute_checksum(arrays, checkpoint.history)}
    try:
        directory.mkdir(exist_ok=True)
        with _open_manager(directory) as manager:
            checkpoint_number = (manager.latest_step() or 0) + 1
            manager.save(checkpoint_number, args=items, custom_metadata=metadata)
    except (OSError, ValueError) as error:  # TensorStore raises ValueError for a full disk.
        raise OSError(
            f"Cannot write a checkpoint in {directory}: {_format_cause(error)}. "
            "Earlier ones are kept."
        ) from error


def restore_checkpoint(
    directory: Path, template: Checkpoint, warn: Callable[[str], None]
) -> Checkpoint | None:
    """Restore the latest valid checkpoint.

    Corrupt checkpoints after it are deleted, because training recreates them. Nothing is deleted
    after an I/O error, or if no checkpoint is valid.

    Args:
        directory: The parent of the numbered checkpoint directories.
        template: A checkpoint with the expected tree structure, shapes and dtypes.
        warn: Called with a message for each deleted checkpoint.

    Returns:
        The checkpoint with NumPy leaves, or None if `directory` has no checkpoints.

    Raises:
        UsageError: If all checkpoints are corrupt.
        OSError: If the system fails to read a checkpoint, whose content may still be valid.
    """
    errors_by_path: dict[Path, UsageError] = {}
    for path in _list_checkpoints_latest_first(directory):
        try:
            checkpoint = _read_checkpoint(path, template)
        except UsageError as error:
            _raise_on_system_error(path, error)
            errors_by_path[path] = error
            continue
        for corrupt_path, read_error in errors_by_path.items():
            warn(f"{read_error} Resuming from the previous checkpoint.")
            shutil.rmtree(corrupt_path)
        return checkpoint
    if errors_by_path:
        latest_error = next(iter(errors_by_path.values()))
        raise UsageError(f"{latest_error} To train without it, move {directory} elsewhere.")
    return None


def _get_arrays(checkpoint: Checkpoint) -> _CheckpointArrays:
    # Format 1: these keys, and the item names `arrays` and `history`, are stored.
    return {"state": checkpoint.state, "best": checkpoint.best}


def _open_manager(directory: Path) -> ocp.CheckpointManager:
    # Only the primary process writes, so Orbax must not wait for the others.
    process_index = jax.process_index()
    primary_only = ocp.options.MultiprocessingOptions(
        primary_host=process_index, active_processes={process_index}
    )
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2,
        cleanup_tmp_directories=True,
        create=False,
        enable_async_checkpointing=False,
        multiprocessing_options=primary_only,
    )
    handlers = {
        "arrays": ocp.StandardCheckpointHandler(multiprocessing_options=primary_only),
        "history": ocp.JsonCheckpointHandler(multiprocessing_options=primary_only),
    }
    return ocp.CheckpointManager(directory.absolute(), options=options, item_handlers=handlers)


def _compute_checksum(arrays: _CheckpointArrays, history: list[RoundMetrics]) -> int:
    """Compute a CRC-32 of the content, because Orbax verifies its index but not the arrays."""
    checksum = zlib.crc32(json.dumps(history, sort_keys=True).encode())
    # Format 1: the leaf order is the field order of `TrainState` and of the states within it.
    for leaf in jax.tree.leaves(arrays):
        checksum = zlib.crc32(np.ravel(leaf).view(np.uint8).data, checksum)
    return checksum


def _list_checkpoints_latest_first(directory: Path) -> list[Path]:
    # `glob` would ignore I/O errors, so an unreadable directory would look like a new run.
    try:
        paths = [path for path in directory.iterdir() if path.name.isdecimal()]
    except FileNotFoundError:
        return []
    return sorted(paths, key=lambda path: int(path.name), reverse=True)


def _read_checkpoint(path: Path, template: Checkpoint) -> Checkpoint:
    """Read and verify one checkpoint. Every failure is raised as the cause of a `UsageError`."""
    target = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), _get_arrays(template))
    items = ocp.args.Composite(
        arrays=ocp.args.StandardRestore(target), history=ocp.args.JsonRestore()
    )
    checkpoint_number = int(path.name)
    with wrap_read_errors(path), _open_manager(path.parent) as manager:
        restored = manager.restore(checkpoint_number, args=items)
        arrays, history = restored["arrays"], restored["history"]
        metadata = manager.metadata(checkpoint_number).custom_metadata or {}
        # Format 1 includes checkpoints without a CRC, which are accepted unverified.
        if "crc32" in metadata and metadata["crc32"] != _compute_checksum(arrays, history):
            raise ValueError("its content does not match its checksum")
    return Checkpoint(state=arrays["state"], best=arrays["best"], history=history)


def _raise_on_system_error(path: Path, read_error: UsageError) -> None:
    """Raise `OSError` unless missing or corrupt content is what caused `read_error`."""
    try:
        cause = read_error.__cause__
        while cause is not None:
            if _is_system_error(cause):
                raise OSError(_format_cause(cause))
            cause = cause.__cause__
        # Orbax reports a file that it cannot access as missing, so each one is also read directly.
        _read_all_files(path)
    except OSError as error:
        raise OSError(
            f"Cannot read the checkpoint {path}: {error}. No checkpoint was deleted. "
            "Fix the cause and resume again."
        ) from read_error


def _is_system_error(error: BaseException) -> bool:
    if isinstance(error, OSError | MemoryError):
        return not isinstance(error, FileNotFoundError)
    # TensorStore raises ValueError for a failed system call, with the errno in the message.
    match = re.search(r"os_error_code='(\d+)'", str(error))
    return match is not None and int(match.group(1)) != errno.ENOENT


def _read_all_files(path: Path) -> None:
    """Read `path` recursively and discard the content, to expose any `OSError`."""
    if path.is_dir():
        for child in path.iterdir():
            _read_all_files(child)
    else:
        path.read_bytes()


def _format_cause(error: BaseException) -> str:
    """Format an error without the bracketed diagnostics that TensorStore appends."""
    message, _, _ = str(error).partition(" [")
    return message or type(error).__name__
