"""Output paths, atomic file writes, JSON Lines files and unique file names."""

import contextlib
import itertools
import json
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from icnjax.errors import UsageError, wrap_read_errors

type JsonValue = Any
"""A value that `json.dumps` accepts or that `json.loads` returns."""

type JsonObject = dict[str, JsonValue]

# `Path` collapses the two slashes of a URL into one. A one-letter scheme is a Windows drive.
_URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")
_TEMPORARY_SUFFIX = ".partial"
# A character has at most 4 bytes, so a temporary name stays below the usual limit of 255 bytes.
_MAX_TEMPORARY_STEM_LENGTH = 50
_STALE_TEMPORARY_SECONDS = 3600


def is_url(name: str | Path) -> bool:
    """Check whether a name starts with a URL scheme, such as `gs://` or `https://`.

    Args:
        name: A path or a URL, which may already have been converted to a `Path`.

    Returns:
        True for a URL.
    """
    return _URL_PATTERN.match(str(name)) is not None


def parse_local_path(name: str | Path) -> Path:
    """Convert the name of a file or directory that icnjax will write to a local path.

    Args:
        name: The name that the user supplied. A leading `~` is expanded.

    Returns:
        The expanded path.

    Raises:
        UsageError: If `name` is a URL, which `Path` would take for a relative path.
    """
    if is_url(name):
        url = re.sub(":/(?!/)", "://", str(name), count=1) if isinstance(name, Path) else name
        raise UsageError(
            f"{url} is a URL, and only local paths are supported. "
            "Use a local path, and copy the files to or from remote storage."
        )
    path = Path(name).expanduser()
    # `Path` removes the prefix that makes `./gs:/run` a local path.
    return path.absolute() if is_url(path) else path


def check_output_path(name: str | Path, overwrite: bool) -> Path:
    """Check that an output file can be written without replacing one by accident.

    Args:
        name: The path of the output file. A leading `~` is expanded.
        overwrite: Whether an existing file may be replaced.

    Returns:
        The expanded path.

    Raises:
        UsageError: If the path is a URL or a directory, or if it exists and `overwrite` is false.
    """
    path = parse_local_path(name)
    if path.is_dir():
        raise UsageError(f"{path} is a directory. Name a file to write.")
    if path.exists() and not overwrite:
        raise UsageError(f"{path} exists. Choose another name, or pass --overwrite.")
    return path


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a file for writing, so that a crash leaves either its old or its new content.

    An existing file keeps its mode and, where permitted, its owner and group. A symbolic link is
    kept, and its target is replaced. A device or a pipe is written directly.

    Args:
        path: The destination. Missing parent directories are created.

    Yields:
        A temporary binary file, which replaces `path` if the block raises no exception.

    Raises:
        UsageError: If `path` is a URL.
    """
    path = parse_local_path(path)
    try:
        old_status = path.stat()
    except FileNotFoundError:
        old_status = None
    if old_status is not None and not stat.S_ISREG(old_status.st_mode):
        with path.open("wb") as stream:
            yield stream
        return

    target_path = path.resolve()
    target_path.parent.mkdir(parents=True, exist_ok=True)
    # The replacement of a private file must not be readable by others at any time.
    initial_mode = 0o666 if old_status is None else 0o600
    temporary_path, descriptor = _create_temporary_file(target_path, initial_mode)
    try:
        with os.fdopen(descriptor, "wb") as file:
            if old_status is not None:
                _copy_permissions(old_status, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def _create_temporary_file(target_path: Path, mode: int) -> tuple[Path, int]:
    """Create a hidden sibling of `target_path` exclusively, and return its path and descriptor."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    stems = iterate_numbered_names(target_path.name[:_MAX_TEMPORARY_STEM_LENGTH], "{stem}.{number}")
    while True:
        temporary_path = target_path.with_name(f".{next(stems)}{_TEMPORARY_SUFFIX}")
        with contextlib.suppress(FileExistsError):
            return temporary_path, os.open(temporary_path, flags, mode)


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    """Apply the group, owner and mode of `status`, as far as the user and file system allow."""
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(path, -1, status.st_gid)
            os.chown(path, status.st_uid, -1)  # Only root may change the owner.
    with contextlib.suppress(OSError):  # FAT and some network file systems have no modes.
        path.chmod(stat.S_IMODE(status.st_mode))


def delete_stale_temporary_files(directory: Path) -> None:
    """Delete the temporary files that killed calls of `open_atomically` left in a directory.

    Args:
        directory: The directory. Its subdirectories are not searched. A file that was modified
            within the last hour is kept, because its writer may still be running.
    """
    for path in directory.glob(f".*{_TEMPORARY_SUFFIX}"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _STALE_TEMPORARY_SECONDS:
                path.unlink()


def write_bytes_atomically(path: Path, content: bytes) -> None:
    """Write a file, so that a crash leaves either its old or its new content.

    Args:
        path: The destination. Missing parent directories are created.
        content: The new content of the file.
    """
    with open_atomically(path) as file:
        file.write(content)


def read_json_lines(path: Path) -> list[JsonObject]:
    """Read a file that has one JSON object per line.

    Args:
        path: The file to read.

    Returns:
        The objects in file order, or an empty list if the file does not exist.

    Raises:
        UsageError: If the file is unreadable, or a line is not valid JSON.
    """
    if not path.exists():
        return []
    with wrap_read_errors(path):
        return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_json_lines(path: Path, rows: Iterable[Mapping[str, JsonValue]]) -> None:
    """Atomically replace a file with one JSON object per line.

    Args:
        path: The destination. Missing parent directories are created.
        rows: The objects to write.
    """
    text = "".join(json.dumps(row) + "\n" for row in rows)
    write_bytes_atomically(path, text.encode())


def iterate_numbered_names(stem: str, template: str = "{stem} ({number})") -> Iterator[str]:
    """Generate candidates for a unique file name. The caller takes the first unused one.

    Args:
        stem: The preferred name, without a suffix.
        template: A format string with the fields `stem` and `number`.

    Yields:
        `stem`, then `template` formatted with the numbers 2, 3, ... without end.
    """
    yield stem
    for number in itertools.count(2):
        yield template.format(stem=stem, number=number)
