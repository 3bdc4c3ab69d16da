"""Copying sorted images into class directories, without replacing any file."""

import collections
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from icnjax.storage.files import iterate_numbered_names, open_atomically

_MAX_DIRECTORY_NAME_LENGTH = 60
_MAX_FILE_NAME_BYTES = 255
# Characters that some file system rejects, a leading dot, and a trailing dot or space.
_UNSAFE_NAME_CHARACTERS = re.compile(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$')


def compute_file_digest(path: Path) -> str:
    """Hash the content of a file.

    Args:
        path: The file.

    Returns:
        Its SHA-256, in hexadecimal.

    Raises:
        OSError: If the file is unreadable.
    """
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def copy_to_class_directories(
    output_directory: Path, labels_by_path: Mapping[Path, str], class_names: Iterable[str]
) -> None:
    """Copy each file into the subdirectory of its class, without replacing any file.

    A file is skipped if an identical copy exists, and numbered if a different file has its name.

    Args:
        output_directory: The parent of the class directories.
        labels_by_path: The class of each file, in the order of copying.
        class_names: All classes of the album, so that the directory of a class does not depend
            on which other classes these files have.
    """
    directory_names = _make_directory_names([*class_names, *labels_by_path.values()])
    source_paths_by_destination = collections.defaultdict(list)
    for path, label in labels_by_path.items():
        destination_path = output_directory / directory_names[label] / path.name
        source_paths_by_destination[destination_path].append(path)
    for destination_path, source_paths in source_paths_by_destination.items():
        _copy_with_numbered_names(source_paths, destination_path)


def _make_directory_names(labels: Iterable[str]) -> dict[str, str]:
    """Map each label to a portable directory name that is unique regardless of case."""
    directory_names = {}
    used_names: set[str] = set()
    for label in sorted(set(labels)):
        stem = _UNSAFE_NAME_CHARACTERS.sub("_", label[:_MAX_DIRECTORY_NAME_LENGTH])
        candidates = iterate_numbered_names(stem)
        directory_name = next(name for name in candidates if name.casefold() not in used_names)
        directory_names[label] = directory_name
        used_names.add(directory_name.casefold())
    return directory_names


def _copy_with_numbered_names(source_paths: list[Path], preferred_path: Path) -> None:
    """Copy the distinct files of one name, visiting each numbered path at most once."""
    source_sizes = {path.stat().st_size for path in source_paths}
    candidate_paths = _iterate_numbered_paths(preferred_path)
    copied_digests: set[str] = set()
    for source_path in source_paths:
        source_digest = compute_file_digest(source_path)
        while source_digest not in copied_digests:
            path = next(candidate_paths)
            if not os.path.lexists(path):
                _copy_file(source_path, path)
                copied_digests.add(source_digest)
            elif path.is_file() and path.stat().st_size in source_sizes:
                copied_digests.add(compute_file_digest(path))


def _iterate_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, and then numbered variants whose stem is shortened to fit the name limit."""
    yield path
    for number in itertools.count(2):
        stem, ending = path.stem, f" ({number}){path.suffix}"
        while stem and len(os.fsencode(stem + ending)) > _MAX_FILE_NAME_BYTES:
            stem = stem[:-1]
        yield path.with_name(stem + ending)


def _copy_file(source_path: Path, destination_path: Path) -> None:
    with source_path.open("rb") as source, open_atomically(destination_path) as destination:
        shutil.copyfileobj(source, destination)
    shutil.copystat(source_path, destination_path)
