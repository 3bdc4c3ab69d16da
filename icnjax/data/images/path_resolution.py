"""Finding the image files that the rows of a label file refer to."""

import collections
import functools
import os
import re
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from icnjax.data.images.directory_names import is_derived_image_name, parse_split_name
from icnjax.data.images.discovery import find_image_files, normalize_name

_LABEL_DIRECTORY_NAMES = {"annotations", "labels", "metadata", "meta", "csv", "splits"}
_LABEL_STUDIO_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class FileReference(NamedTuple):
    """A row's description of an image file.

    Attributes:
        text: A path, a URL, or a file name with or without its suffix.
        split: The split in whose directory to look, if several directories have such a file.
    """

    text: str
    split: str


def resolve_references(references: Sequence[FileReference], directory: Path) -> list[list[Path]]:
    """Find the files of all rows of a label file.

    If any reference is a valid path relative to `directory`, all of them must be, so that a
    missing file is never replaced by another one of the same name. Otherwise the references are
    matched against the ends of the paths of all images under `directory`.

    Args:
        references: One reference for each row.
        directory: The directory of the label file. If it has a name such as `annotations`, the
            images are searched for under its parent.

    Returns:
        The matching files of each reference: none if it is missing, several if it is ambiguous.
    """
    resolve_path = _make_path_resolver(directory)
    paths = [resolve_path(reference.text) for reference in references]
    if any(paths) or not references:
        return [[path] if path else [] for path in paths]

    if directory.resolve().name.lower() in _LABEL_DIRECTORY_NAMES:
        directory = directory.resolve().parent
    paths_by_name = _index_image_files(directory)
    components = [_split_reference(reference.text) for reference in references]
    indices_by_location = collections.defaultdict(list)
    for index, reference in enumerate(references):
        indices_by_location[components[index][:-1], reference.split].append(index)

    matches: list[list[Path]] = [[] for _ in references]
    for (parent_names, split), indices in indices_by_location.items():
        candidates = [_look_up_name(paths_by_name, components[index][-1]) for index in indices]
        selected = _select_directories(candidates, directory, parent_names, split)
        for index, row_candidates in zip(indices, candidates, strict=True):
            matches[index] = [path for path in row_candidates if path.parent in selected]
    return matches


def _fold_name(name: str) -> str:
    return normalize_name(name).casefold()


def _make_path_resolver(base_directory: Path) -> Callable[[str], Path | None]:
    """Return a file lookup that ignores slash direction, letter case and Unicode normal form.

    Paths that work on Windows or macOS then work everywhere. The lookup returns None if there is
    no unique match.
    """

    @functools.cache
    def list_children_by_name(directory: Path) -> dict[str, list[Path]]:
        children = collections.defaultdict(list)
        if directory.is_dir() and os.access(directory, os.R_OK):
            for child in directory.iterdir():
                children[_fold_name(child.name)].append(child)
        return children

    def resolve_path(text: str) -> Path | None:
        path = base_directory
        for component in Path(text.replace("\\", "/")).expanduser().parts:
            if (path / component).exists():
                path /= component
                continue
            matches = list_children_by_name(path).get(_fold_name(component), [])
            if len(matches) != 1:
                return None
            path = matches[0]
        return path if path.is_file() else None

    return resolve_path


def _index_image_files(directory: Path) -> dict[str, list[Path]]:
    """Map the name and the stem of each image, and a numeric stem without zeros, to its paths."""
    paths_by_name = collections.defaultdict(list)
    for path in find_image_files(directory).image_paths:
        name = _fold_name(path.name)
        stem = name.rpartition(".")[0]
        paths_by_name[name].append(path)
        paths_by_name[stem].append(path)
        if stem.isdecimal() and stem != str(int(stem)):  # Spreadsheets remove leading zeros.
            paths_by_name[str(int(stem))].append(path)
    return paths_by_name


def _split_reference(text: str) -> tuple[str, ...]:
    """Return the folded path components of a path or URL."""
    if "?d=" in text:  # Label Studio's local storage: /data/local-files/?d=PATH
        text = urllib.parse.unquote(text.partition("?d=")[2])
    elif "://" in text or text.startswith("/data/upload/"):
        text = urllib.parse.unquote(text.partition("?")[0])
    return tuple(_fold_name(component) for component in re.split(r"[/\\]+", text))


def _look_up_name(paths_by_name: dict[str, list[Path]], name: str) -> list[Path]:
    original_name = _LABEL_STUDIO_UPLOAD_PREFIX.sub("", name)
    return paths_by_name.get(name) or paths_by_name.get(original_name, [])


def _select_directories(
    candidates: list[list[Path]], root: Path, parent_names: tuple[str, ...], split: str
) -> set[Path]:
    """Choose the directories for rows that share a parent and a split.

    The choice is made once for all these rows, so that a row whose file is missing does not match
    a file of the same name in a directory that fits worse.
    """
    row_counts = collections.Counter(
        directory for paths in candidates for directory in {path.parent for path in paths}
    )

    def rank_directory(directory: Path) -> tuple[int, bool, int]:
        names = directory.relative_to(root).parts
        common_count = 0
        for name, parent_name in zip(reversed(names), reversed(parent_names), strict=False):
            if _fold_name(name) != parent_name:
                break
            common_count += 1
        is_original = not any(map(is_derived_image_name, names))
        splits = {name.split for name in map(parse_split_name, names) if name}
        return common_count, is_original, (split in splits) - bool(splits - {split})

    ranks = {directory: rank_directory(directory) for directory in row_counts}
    best_rank = max(ranks.values(), default=(0, True, 0))
    directories = {directory for directory, rank in ranks.items() if rank == best_rank}
    complete_directories = {path for path in directories if row_counts[path] == len(candidates)}
    if complete_directories:
        return complete_directories
    # Names that are unique in the whole tree identify their files in the directory of any split.
    if all(len(paths) <= 1 for paths in candidates):
        return {path for path, rank in ranks.items() if rank[:2] == best_rank[:2]}
    return directories
