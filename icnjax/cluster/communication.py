"""Electing the primary process, and exchanging values with it."""

import hashlib
import json
import pickle
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from icnjax.errors import IcnjaxError, UsageError

_MAX_BROADCAST_BYTES = 2**26
_SIZE_BYTES = 8

_primary_index = 0


def elect_primary_process(priority: int) -> None:
    """Choose the primary process. Every process must make this call.

    Args:
        priority: This process's priority. The highest one wins, and then the lowest index.
    """
    global _primary_index
    if jax.process_count() > 1:
        _primary_index = int(np.argmax(multihost_utils.process_allgather(np.int32(priority))))


def is_primary_process() -> bool:
    """Check whether this process is the one that reads and writes the run directory.

    Returns:
        True for the process that `elect_primary_process` chose, which is process 0 by default.
    """
    return jax.process_index() == _primary_index


def run_on_primary[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call a function on the primary process, and broadcast its result or its error.

    Every process must make this call.

    Args:
        function: The function. Its result must support pickling.
        *arguments: Its positional arguments.

    Returns:
        The result, on every process.

    Raises:
        IcnjaxError: On every process, if `function` raises it.
        OSError: On every process, if `function` raises it.
    """
    if jax.process_count() == 1:
        return function(*arguments)
    result = error = None
    if is_primary_process():
        try:
            result = function(*arguments)
        except (IcnjaxError, OSError) as primary_error:
            error = primary_error
    result, error = pickle.loads(_broadcast_bytes(pickle.dumps((result, error))))
    if error is not None:
        raise error
    return result


def check_equal_across_processes(description: str, value: object) -> None:
    """Check that all processes have the same value. Every process must make this call.

    Args:
        description: What the value is, for the error message.
        value: A JSON-serializable value.

    Raises:
        UsageError: On every process, if any value differs from that of process 0.
    """
    if jax.process_count() == 1:
        return
    local_digest = hashlib.sha256(json.dumps(value).encode()).digest()
    digests = multihost_utils.process_allgather(np.frombuffer(local_digest, np.uint8))
    for process_index, digest in enumerate(digests):
        if not np.array_equal(digest, digests[0]):
            raise UsageError(
                f"Process {process_index} has a different {description} from process 0."
            )


def _broadcast_bytes(content: bytes) -> bytes:
    """Return the primary process's `content` on every process."""
    # The size is sent first, because a collective needs the same shape on every process. It is sent
    # as bytes, because JAX would truncate an integer to 32 bits.
    size = int.from_bytes(_broadcast_chunk(len(content).to_bytes(_SIZE_BYTES), _SIZE_BYTES))
    chunks = []
    for start in range(0, size, _MAX_BROADCAST_BYTES):
        chunk_size = min(_MAX_BROADCAST_BYTES, size - start)
        chunks.append(_broadcast_chunk(content[start : start + chunk_size], chunk_size))
    return b"".join(chunks)


def _broadcast_chunk(chunk: bytes, chunk_size: int) -> bytes:
    """Return the primary process's `chunk`, which has `chunk_size` bytes, on every process."""
    is_source = is_primary_process()
    array = np.frombuffer(chunk, np.uint8) if is_source else np.zeros(chunk_size, np.uint8)
    received = multihost_utils.broadcast_one_to_all(array, is_source=is_source)
    return received.astype(np.uint8).tobytes()
