"""The base class of the directories that icnjax owns: runs, albums and searches."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import filelock
import numpy as np
from numpy.typing import ArrayLike

from icnjax.errors import UsageError, wrap_read_errors
from icnjax.storage.files import (
    JsonObject,
    JsonValue,
    delete_stale_temporary_files,
    open_atomically,
    parse_local_path,
    write_bytes_atomically,
)
from icnjax.storage.locks import acquire_file_lock

_LOCK_FILE = ".lock"


class VersionedDirectory:
    """A directory with a format version, which one process at a time may write.

    A subclass sets the four class attributes.

    Args:
        path: The directory, which need not exist yet. A leading `~` is expanded.

    Attributes:
        description: The type of directory, with its article, for error messages.
        writer_name: The type of process that writes the directory, for error messages.
        manifest_name: The name of the JSON file that holds `format_version`.
        format_version: The format version that this release reads and writes.
        path: The expanded path of the directory.

    Raises:
        UsageError: If `path` is a URL.
    """

    description: ClassVar[str]
    writer_name: ClassVar[str]
    manifest_name: ClassVar[str]
    format_version: ClassVar[int]

    def __init__(self, path: str | Path) -> None:
        self.path = parse_local_path(path)

    def has_file(self, name: str) -> bool:
        """Check whether a file exists in the directory.

        Args:
            name: A path relative to the directory.

        Returns:
            Whether that file or subdirectory exists.
        """
        return (self.path / name).exists()

    def read_manifest(self) -> JsonObject:
        """Read the manifest and check its format version.

        Returns:
            The contents of the file `manifest_name`.

        Raises:
            UsageError: If the manifest is missing or corrupt, or has another format version.
        """
        if not self.has_file(self.manifest_name):
            raise UsageError(
                f"{self.path} is not {self.description}: it has no {self.manifest_name}."
            )
        manifest = self.read_json(self.manifest_name)
        version = manifest.get("format_version")
        if version == self.format_version:
            return manifest
        if isinstance(version, int) and version > self.format_version:
            raise UsageError(
                f"{self.path} has format version {version}, and this icnjax reads version "
                f"{self.format_version}. Upgrade icnjax."
            )
        raise UsageError(
            f"{self.path / self.manifest_name} is corrupt or was not written by icnjax: "
            f"format_version must be {self.format_version}, got {version!r}."
        )

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory if necessary, and lock it against other writers.

        The operating system releases the lock when its process exits.

        Yields:
            None, while the lock is held.

        Raises:
            UsageError: If the path is a file, if the directory has visible files but no
                manifest, if another process holds the lock, or if the file system has no locks.
        """
        if self.path.exists() and not self.has_file(self.manifest_name):
            self._check_is_empty()
        with contextlib.ExitStack() as exit_stack:
            try:
                exit_stack.enter_context(acquire_file_lock(self.path / _LOCK_FILE, blocking=False))
            except filelock.Timeout:
                raise UsageError(f"Another {self.writer_name} is running in {self.path}.") from None
            delete_stale_temporary_files(self.path)
            yield

    def _check_is_empty(self) -> None:
        """Raise unless the path is a directory that contains only hidden files."""
        if not self.path.is_dir():
            raise UsageError(f"{self.path} is a file.")
        names = sorted(path.name for path in self.path.iterdir() if not path.name.startswith("."))
        if names:
            raise UsageError(
                f"{self.path} holds other files ({', '.join(names[:3])}) and is not "
                f"{self.description}. Choose a new or empty directory."
            )

    def clear(self) -> None:
        """Delete every visible entry, to roll back a start in a directory that had none."""
        for path in self.path.glob("[!.]*"):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def read_json(self, name: str) -> JsonObject:
        """Read a JSON file that contains one object.

        Args:
            name: A path relative to the directory.

        Returns:
            The parsed object.

        Raises:
            UsageError: If the file is missing or corrupt.
        """
        with wrap_read_errors(self.path / name):
            return dict(json.loads((self.path / name).read_bytes()))

    def write_json(self, name: str, content: Mapping[str, JsonValue]) -> None:
        """Atomically write an indented JSON file.

        Args:
            name: A path relative to the directory.
            content: The object to write.
        """
        write_bytes_atomically(self.path / name, json.dumps(content, indent=2).encode() + b"\n")

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        """Read an `.npz` file, with pickling disabled.

        Args:
            name: A path relative to the directory.

        Returns:
            The arrays by key.

        Raises:
            UsageError: If the file is missing or corrupt.
        """
        with (
            wrap_read_errors(self.path / name),
            np.load(self.path / name, allow_pickle=False) as arrays,
        ):
            return dict(arrays)

    def write_arrays(self, name: str, arrays: Mapping[str, ArrayLike]) -> None:
        """Atomically write an uncompressed `.npz` file, with pickling disabled.

        Args:
            name: A path relative to the directory.
            arrays: The arrays by key.
        """
        with open_atomically(self.path / name) as file:
            np.savez(file, allow_pickle=False, **arrays)
