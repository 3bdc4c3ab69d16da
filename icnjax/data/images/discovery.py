"""Finding image files, and the records that describe labeled ones."""

import json
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from icnjax.data.images.decoding import IMAGE_SUFFIXES

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"}
_ASCII_BY_FULLWIDTH_CODE = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
MANIFEST_FILE_NAMES = ("run.json", "album.json", "search.json")


class ImageEntry(NamedTuple):
    """A labeled image file.

    Attributes:
        path: The image file.
        label: The class name.
        split: "train", "validation" or "test".
        group: The name of a group whose images must stay in one split, or "" for none.
    """

    path: Path
    label: str
    split: str = "train"
    group: str = ""


class DirectoryScan(NamedTuple):
    """The files under some directories.

    Attributes:
        image_paths: The image files.
        skipped_paths: The other files, not counting hidden and system files.
    """

    image_paths: list[Path]
    skipped_paths: list[Path]


class EntryScan(NamedTuple):
    """The labeled image files of a data source.

    Attributes:
        entries: The labeled image files.
        skipped_paths: What was left out: ignored directories that contain images, images without a
            label, and files that are not images.
    """

    entries: list[ImageEntry]
    skipped_paths: list[Path]


def normalize_name(name: str) -> str:
    """Normalize a file or class name, so that it compares equal across operating systems.

    Args:
        name: A name, possibly with macOS's decomposed accents or with undecodable bytes.

    Returns:
        The name in Unicode NFC, with whitespace collapsed and undecodable bytes escaped.
    """
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return " ".join(unicodedata.normalize("NFC", text).split())


def convert_fullwidth_to_ascii(text: str) -> str:
    """Replace the fullwidth letters, digits and signs that East Asian input methods produce.

    Args:
        text: Any text. Unlike NFKC, the conversion keeps distinctions such as that of x2 and x².

    Returns:
        The text with the corresponding ASCII characters.
    """
    return text.translate(_ASCII_BY_FULLWIDTH_CODE)


def find_image_files(directory: Path) -> DirectoryScan:
    """Find the image files under a directory by their suffix, recursively and in sorted order.

    Hidden files, system files, and run, album and search directories are ignored.

    Args:
        directory: The directory to scan.

    Returns:
        The image files and the other files.
    """
    image_paths, skipped_paths = [], []
    for path in _walk_files(directory):
        if has_image_suffix(path.name):
            image_paths.append(path)
        else:
            skipped_paths.append(path)
    return DirectoryScan(image_paths, skipped_paths)


def scan_input_paths(paths: Iterable[str | Path]) -> DirectoryScan:
    """Expand the directories among a user's input paths to their image files.

    Args:
        paths: Files and directories. A file counts as an image whatever its suffix is.

    Returns:
        The image files in input order, and the other files in the directories.
    """
    image_paths: list[Path] = []
    skipped_paths: list[Path] = []
    for input_path in paths:
        path = Path(input_path).expanduser()
        if path.is_dir():
            scan = find_image_files(path)
            image_paths += scan.image_paths
            skipped_paths += scan.skipped_paths
        else:
            image_paths.append(path)
    return DirectoryScan(image_paths, skipped_paths)


def has_image_suffix(file_name: str) -> bool:
    """Check whether a file name ends in the suffix of a supported image format.

    Args:
        file_name: A file name or a path.

    Returns:
        Whether the suffix is supported, in any letter case.
    """
    stem, _, extension = file_name.rpartition(".")
    return bool(stem) and f".{extension.lower().strip()}" in IMAGE_SUFFIXES


def list_children(directory: Path) -> list[Path]:
    """List a directory, without hidden files, system files and the output directories of icnjax.

    Args:
        directory: The directory to list.

    Returns:
        The files and subdirectories, in sorted order.
    """
    return [path for path in sorted(directory.iterdir()) if not _is_ignored(path)]


def contains_images(directory: Path) -> bool:
    """Check whether `find_image_files` would find any image, and stop at the first one.

    Args:
        directory: The directory to search recursively.

    Returns:
        Whether there is an image file.
    """
    return any(has_image_suffix(path.name) for path in _walk_files(directory))


def find_ignored_image_directories(directory: Path) -> list[Path]:
    """Find the subdirectories that `list_children` omits although a user may take them for classes.

    Args:
        directory: The parent directory.

    Returns:
        The hidden directories and the output directories of icnjax that contain images.
    """
    return [
        path
        for path in sorted(directory.iterdir())
        if path.is_dir()
        and path.name.lower() not in _SYSTEM_FILE_NAMES
        and _is_ignored(path)
        and os.access(path, os.R_OK | os.X_OK)
        and contains_images(path)
    ]


def _is_ignored(path: Path) -> bool:
    """Check for a hidden or system file, or an output directory of icnjax."""
    if path.name.startswith(".") or path.name.lower() in _SYSTEM_FILE_NAMES:
        return True
    return path.is_dir() and any(_is_manifest(path / name) for name in MANIFEST_FILE_NAMES)


def _is_manifest(path: Path) -> bool:
    """Distinguish a manifest of icnjax from another program's file of the same name."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):  # fmt: skip
        return False
    return isinstance(content, dict) and "format_version" in content


def _walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under `directory`, following symbolic links that do not form a cycle."""
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:
        return
    for path in list_children(directory):
        if path.is_dir():
            yield from _walk_files(path, (*ancestors, resolved_directory))
        else:
            yield path
