"""Matching each image with its mask by their file and directory names."""

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from icnjax.data.images.discovery import normalize_name
from icnjax.data.segmentation.directory_names import (
    IMAGE_WORD,
    MASK_WORD,
    PREVIEW_WORD,
    DirectoryInfo,
)
from icnjax.errors import format_list

_ROLE_WORD = f"(?:{MASK_WORD}|{IMAGE_WORD})"
_MASK_AFFIX = rf"[ ._-]{MASK_WORD}$|^{MASK_WORD}(?:[ ._\d-]|$)"
_ROLE_AFFIX = rf"[ ._-](?:{_ROLE_WORD}|sat)$|^{_ROLE_WORD}(?:[ ._-]|(?=\d)|$)"
_ADDED_MASK_AFFIXES = (rf"[ ._-](?:{MASK_WORD}|l)$", rf"^{MASK_WORD}[ ._-]")  # CamVid has "_L".
_PREVIEW_SUFFIX = rf"[ ._-]{PREVIEW_WORD}$"


class ImageFile(NamedTuple):
    """A file that may be an image or a mask.

    Attributes:
        path: The file.
        directory: The interpretation of its directory names.
        stem: The normalized, case-folded stem.
        base_stem: `stem` without affixes such as "_mask" and "image_".
    """

    path: Path
    directory: DirectoryInfo
    stem: str
    base_stem: str

    @property
    def is_auxiliary(self) -> bool:
        """Whether the file is named as a preview or an instance mask."""
        return self.directory.is_auxiliary or re.search(_PREVIEW_SUFFIX, self.stem) is not None

    @property
    def is_named_as_mask(self) -> bool:
        """Whether the file's directories or, if they are neutral, its stem denote a mask."""
        if self.directory.mask_word_count or self.directory.image_word_count:
            return self.directory.mask_word_count >= self.directory.image_word_count
        return re.search(_MASK_AFFIX, self.stem) is not None


class FilePair(NamedTuple):
    """An image file and its mask file.

    Attributes:
        image: The image file.
        mask: The mask file.
    """

    image: ImageFile
    mask: ImageFile


def match_files(
    paths: Iterable[Path], info_by_directory: Mapping[Path, DirectoryInfo]
) -> tuple[list[FilePair], list[ImageFile]]:
    """Pair images with masks.

    The rules are applied from the most to the least specific, each to the files that remain. So a
    word such as "mask" in a file name matters only if the directories do not decide.

    Args:
        paths: Image files.
        info_by_directory: The result of `parse_directories` for these files.

    Returns:
        The pairs, sorted by the first path of each, and the files that have no counterpart.
    """
    files = []
    for path in paths:
        stem = normalize_name(path.stem).casefold()
        base_stem = re.sub(_ROLE_AFFIX, "", stem)
        files.append(ImageFile(path, info_by_directory[path.parent], stem, base_stem))

    pairs: list[FilePair] = []
    rules: list[Callable[[list[ImageFile]], list[FilePair]]] = [
        lambda files: _pair_by_key(files, _get_exact_key, _rank_by_directory),
        _pair_by_added_affix,
        lambda files: _pair_by_key(files, _get_exact_key, _rank_by_format),
        lambda files: _pair_by_key(files, _get_base_key, _rank_by_name),
        lambda files: _pair_by_key(files, _get_base_key, _rank_by_format),
        lambda files: _pair_across_directories(files, _get_split_key),
        lambda files: _pair_across_directories(files, lambda file: file.base_stem),
    ]
    for find_pairs in rules:
        new_pairs = find_pairs(files)
        paired_paths = {file.path for pair in new_pairs for file in pair}
        files = [file for file in files if file.path not in paired_paths]
        pairs += new_pairs
    return sorted(pairs, key=lambda pair: min(pair.image.path, pair.mask.path)), files


def describe_unpaired_files(files: Iterable[ImageFile]) -> list[str]:
    """Explain why files could not be paired.

    Args:
        files: Files that `match_files` left without a counterpart.

    Returns:
        One message for each file, or for each group of files that share a name.
    """
    messages = []
    for group in _group_files(files, _get_base_key).values():
        paths = [file.path for file in group]
        if len(group) == 1:
            messages.append(
                f"{paths[0]} has no {'image' if group[0].is_named_as_mask else 'mask'}."
            )
        else:
            messages.append(
                f"{format_list(paths)} share a name, but are not one image and one mask."
            )
    return messages


def _get_exact_key(file: ImageFile) -> Hashable:
    return file.directory.split or "train", file.directory.words, file.stem


def _get_base_key(file: ImageFile) -> Hashable:
    return _get_exact_key(file._replace(stem=file.base_stem))


def _get_split_key(file: ImageFile) -> Hashable:
    return file.directory.split or "train", file.base_stem


def _rank_by_directory(file: ImageFile) -> tuple[int, ...]:
    directory = file.directory
    return directory.mask_word_count, directory.mask_word_count and -directory.image_word_count


def _rank_by_name(file: ImageFile) -> tuple[int, ...]:
    return *_rank_by_directory(file), re.search(_MASK_AFFIX, file.stem) is not None


def _rank_by_format(file: ImageFile) -> tuple[int, ...]:
    return (file.path.suffix.lower() == ".png",)


def _group_files(
    files: Iterable[ImageFile], get_key: Callable[[ImageFile], Hashable]
) -> dict[Hashable, list[ImageFile]]:
    files_by_key = collections.defaultdict(list)
    for file in files:
        files_by_key[get_key(file)].append(file)
    return files_by_key


def _pair_by_key(
    files: Iterable[ImageFile],
    get_key: Callable[[ImageFile], Hashable],
    get_rank: Callable[[ImageFile], tuple[int, ...]],
) -> list[FilePair]:
    """Pair files if exactly two have one key. The one with the higher rank is the mask."""
    return [
        FilePair(*sorted(group, key=get_rank))
        for group in _group_files(files, get_key).values()
        if len(group) == 2 and get_rank(group[0]) != get_rank(group[1])
    ]


def _pair_across_directories(
    files: list[ImageFile], get_key: Callable[[ImageFile], Hashable]
) -> list[FilePair]:
    """Pair files whose directories have unrelated names, such as "originals" and "masks"."""
    candidates = [file for file in files if not file.is_auxiliary]
    return _pair_by_key(candidates, get_key, _rank_by_name)


def _pair_by_added_affix(files: list[ImageFile]) -> list[FilePair]:
    """Pair each file whose stem is another file's whole stem with a mask affix added."""
    files_by_key = _group_files(files, _get_exact_key)
    pairs = []
    # The longest stems come first, so that "a_label_mask" takes "a_label" before that takes "a".
    for mask in sorted(files, key=lambda file: len(file.stem), reverse=True):
        for affix in _ADDED_MASK_AFFIXES:
            image_stem = re.sub(affix, "", mask.stem)
            image_key = _get_exact_key(mask._replace(stem=image_stem))
            images = files_by_key.get(image_key, [])
            if (
                image_stem != mask.stem
                and files_by_key.get(_get_exact_key(mask)) == [mask]
                and len(images) == 1
                and _rank_by_directory(images[0]) <= _rank_by_directory(mask)
            ):
                pairs.append(FilePair(images[0], mask))
                del files_by_key[image_key], files_by_key[_get_exact_key(mask)]
    return pairs
