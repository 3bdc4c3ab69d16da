"""Deriving the split of a file, and whether it is a mask, from the names of its directories."""

import collections
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from icnjax.data.images.discovery import SPLIT_ALIASES, normalize_name

MASK_WORD = (
    r"(?:masks?|labels?|anns?|annot|annotations?|segs?|segmentations?|segmentationclass|trimaps?"
    r"|gt|ground.?truth)"
)
IMAGE_WORD = r"(?:images?|imgs?|photos?|pictures?|jpegimages)"
PREVIEW_WORD = r"(?:visuali[sz]ations?|viz|vis|previews?|overlays?|thumbnails?)"

_WORD_SEPARATOR = r"[ _-](?!dev$|truth$)"  # "test_dev" and "ground_truth" are single words.
_CAMEL_CASE_BOUNDARY = r"(?<=[a-z])(?=[A-Z])"
_SPLIT_ALIASES = {**SPLIT_ALIASES, "test_dev": "test"}
_SPLIT_WORD = rf"({'|'.join(_SPLIT_ALIASES)})(?:set|data|annot|\d+)?"
_STRUCTURAL_WORD = rf"{MASK_WORD}|{IMAGE_WORD}|dir"
_SPLIT_QUALIFIER = rf"{_STRUCTURAL_WORD}|set|data|dataset|split|\d*"
_AUXILIARY_DIRECTORY = rf"\b(?:{PREVIEW_WORD}|segmentation ?object)\b"


class DirectoryInfo(NamedTuple):
    """What the names from a dataset's root to one directory say about the files in it.

    Attributes:
        split: "train", "validation" or "test", or None if no directory names a split.
        words: The words that an image's directory and its mask's directory have in common.
        mask_word_count: The number of words such as "masks" and "labels".
        image_word_count: The number of words such as "images" and "photos".
        is_auxiliary: Whether the names denote previews or instance masks.
    """

    split: str | None = None
    words: tuple[str, ...] = ()
    mask_word_count: int = 0
    image_word_count: int = 0
    is_auxiliary: bool = False


def parse_directories(
    paths: Iterable[Path], root: Path, reader_version: int
) -> dict[Path, DirectoryInfo]:
    """Interpret the directory names of some files.

    Args:
        paths: Files under `root`.
        root: The dataset's directory, whose own name is not interpreted.
        reader_version: In version 1, any directory whose name contains a split word is a split.

    Returns:
        The information for `root`, and for every directory between it and a file.
    """
    directories = {
        root / ancestor
        for directory in {path.parent for path in paths}
        for ancestor in (directory.relative_to(root), *directory.relative_to(root).parents)
    } - {root}
    split_by_directory = _find_split_directories(directories, reader_version)
    info_by_directory = {root: DirectoryInfo()}
    for directory in sorted(directories):  # A parent precedes its children.
        parent = info_by_directory[directory.parent]
        split = split_by_directory.get(directory)
        shared_words = [
            word
            for word in _split_words(directory.name)
            if not re.fullmatch(_STRUCTURAL_WORD, word) and not (split and word in _SPLIT_ALIASES)
        ]
        role_words = _split_words(re.sub(_CAMEL_CASE_BOUNDARY, " ", directory.name))
        info_by_directory[directory] = DirectoryInfo(
            split=parent.split or split,
            words=(*parent.words, *shared_words),
            mask_word_count=parent.mask_word_count
            + _count_matches(rf"(?:train|val|test)?{MASK_WORD}", role_words),
            image_word_count=parent.image_word_count + _count_matches(IMAGE_WORD, role_words),
            is_auxiliary=parent.is_auxiliary
            or re.search(_AUXILIARY_DIRECTORY, " ".join(role_words)) is not None,
        )
    return info_by_directory


def find_split_in_name(name: str) -> str | None:
    """Find the first word of a name that denotes a split.

    Args:
        name: A directory name or a file stem, such as "instances_val2017".

    Returns:
        "train", "validation" or "test", or None if there is no such word.
    """
    for word in _split_words(name):
        if match := re.fullmatch(_SPLIT_WORD, word):
            return _SPLIT_ALIASES[match[1]]
    return None


def _split_words(name: str) -> list[str]:
    return re.split(_WORD_SEPARATOR, normalize_name(name).casefold())


def _count_matches(pattern: str, words: list[str]) -> int:
    return sum(re.fullmatch(pattern, word) is not None for word in words)


def _find_split_directories(directories: set[Path], reader_version: int) -> dict[Path, str]:
    """Map each directory that is a split to the name of that split.

    A name with other words, such as "leaf_test" or "test tubes", is a split only if another split
    has the same other words, or if it lies beside a different split that has none.
    """
    if reader_version == 1:
        return {
            directory: _SPLIT_ALIASES[word]
            for directory in directories
            for word in reversed(_split_words(directory.name))  # The first word takes precedence.
            if word in _SPLIT_ALIASES
        }
    candidates = []
    splits_by_other_words = collections.defaultdict(set)
    plain_splits_by_parent = collections.defaultdict(set)
    for directory in directories:
        split = find_split_in_name(directory.name)
        if split is None:
            continue
        other_words = tuple(
            word
            for word in _split_words(directory.name)
            if not re.fullmatch(f"{_SPLIT_WORD}|{_SPLIT_QUALIFIER}", word)
        )
        candidates.append((directory, split, other_words))
        splits_by_other_words[other_words].add(split)
        if not other_words:
            plain_splits_by_parent[directory.parent].add(split)
    return {
        directory: split
        for directory, split, other_words in candidates
        if not other_words
        or len(splits_by_other_words[other_words]) > 1
        or plain_splits_by_parent[directory.parent] - {split}
    }
