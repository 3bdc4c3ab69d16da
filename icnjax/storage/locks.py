"""File locks that the operating system releases when their process exits."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

from icnjax.errors import UsageError

_UNSUPPORTED_ERROR_CODES = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def acquire_file_lock(path: Path, *, blocking: bool) -> Iterator[None]:
    """Hold an exclusive lock on a file for the duration of a `with` block.

    Args:
        path: The lock file. It and its parent directories are created if missing.
        blocking: Whether to wait for another process to release the lock.

    Yields:
        None, while the lock is held.

    Raises:
        filelock.Timeout: If another process holds the lock and `blocking` is false.
        UsageError: If the file system does not support locks.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    is_new_file = not path.exists()
    try:
        # filelock's fallback is a marker file, which would block other hosts after a crash.
        lock = filelock.FileLock(path, fallback_to_soft=False).acquire(blocking=blocking)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERROR_CODES:
            raise
        if is_new_file:
            path.unlink(missing_ok=True)
        raise UsageError(
            f"The file system of {path.parent} does not support file locks ({error.strerror}). "
            "Use a directory on a local disk, or mount the file system with locking enabled."
        ) from error
    with lock:
        yield
