"""Recognizing the names of files and directories that denote a split or a role, not a class."""

import re
from typing import NamedTuple

from icnjax.data.images.discovery import SPLIT_ALIASES, convert_fullwidth_to_ascii, normalize_name

_SPLIT_BY_WORD = {
    **SPLIT_ALIASES,
    **dict.fromkeys(("eval", "evaluation"), "validation"),
    "holdout": "test",
}
_IMAGE_WORDS = {
    "image",
    "images",
    "img",
    "imgs",
    "photos",
    "pictures",
    "pics",
    "jpg",
    "jpeg",
    "png",
}
_CONTAINER_WORDS = _IMAGE_WORDS | {
    *("set", "data", "dataset", "split", "dir", "folder", "files", "input", "upload", "media"),
    *("part", "batch", "all", "raw", "v"),
}
_DERIVED_IMAGE_WORDS = {
    "mask",
    "masks",
    "annotations",
    "labels",
    "thumbnails",
    "thumbs",
    "previews",
}
_PREDICTION_WORDS = {"pred", "predict", "prediction", "predictions", "inference", "submission"}
_UNLABELED_NAMES = {"unlabeled", "unlabelled", "nolabel"}

_WORD_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=\d)(?=\D)|(?<=\D)(?=\d)")
_JOINED_SPLIT_WORD = re.compile(
    f"({'|'.join(_SPLIT_BY_WORD)})({'|'.join(sorted(_CONTAINER_WORDS | _DERIVED_IMAGE_WORDS))})"
)


class SplitName(NamedTuple):
    """A name that contains a split word.

    Attributes:
        split: "train", "validation" or "test".
        qualifiers: The other words, without numbers and generic words such as "set" and "images".
            `training_set` has none. `seg_train` and `test tubes` have one, so only their context
            shows whether they are splits.
    """

    split: str
    qualifiers: tuple[str, ...]


def parse_split_name(name: str) -> SplitName | None:
    """Find the split word in a name.

    Args:
        name: A directory name, a file stem or a cell of a split column.

    Returns:
        The split and the qualifying words, or None unless the name mentions exactly one split.
    """
    words = _split_words(name)
    splits = {_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD}
    if len(splits) != 1:
        return None
    qualifiers = [
        word for word in words if word not in _SPLIT_BY_WORD and word not in _CONTAINER_WORDS
    ]
    return SplitName(splits.pop(), tuple(qualifiers))


def get_unqualified_split(name: str) -> str | None:
    """Get the split that a name such as `val`, `training_set` or `test2017` denotes by itself.

    Args:
        name: A directory name or a cell of a split column.

    Returns:
        "train", "validation" or "test", or None for any other name.
    """
    split_name = parse_split_name(name)
    return split_name.split if split_name and not split_name.qualifiers else None


def find_stray_splits(names: list[str]) -> dict[str, str]:
    """Select the names such as `test_images` among those of class directories.

    Args:
        names: The names of sibling directories.

    Returns:
        The split of each name that consists of a split word and generic words which no class
        shares. A plain `train` or `test` is a class, and so is `train_images` beside `bus_images`.
    """
    split_by_name = {name: split for name in names if (split := get_unqualified_split(name))}
    class_words = {
        word for name in names if name not in split_by_name for word in _split_words(name)
    }
    return {
        name: split
        for name, split in split_by_name.items()
        if _CONTAINER_WORDS.intersection(_split_words(name)) - class_words
    }


def is_container_name(name: str) -> bool:
    """Check for a name such as `images`, `batch_2` or `test_data`, which describes no content.

    Args:
        name: A directory name.

    Returns:
        Whether the name has at least one word, and only generic words and split words.
    """
    words = _split_words(name)
    return bool(words) and all(word in _CONTAINER_WORDS or word in _SPLIT_BY_WORD for word in words)


def is_derived_image_name(name: str) -> bool:
    """Check for a name such as `masks` or `train_thumbnails`.

    Args:
        name: A directory name.

    Returns:
        Whether the name denotes images that were derived from the originals, and nothing else.
    """
    words = set(_split_words(name)) - _CONTAINER_WORDS - set(_SPLIT_BY_WORD)
    return bool(words) and words <= _DERIVED_IMAGE_WORDS


def are_class_names(names: list[str]) -> bool:
    """Check whether the names of sibling directories describe the content of their images.

    Args:
        names: The directory names.

    Returns:
        False for fewer than two names, for containers such as `images` and `thumbnails`, and for
        the parts of one collection, such as `skin_images_1` and `skin_images_2`.
    """
    if len(names) < 2:
        return False
    word_sequences = {tuple(_split_words(name)) for name in names}
    if len(word_sequences) == 1 and not _IMAGE_WORDS.isdisjoint(word_sequences.pop()):
        return False
    return not all(is_container_name(name) or is_derived_image_name(name) for name in names)


def is_prediction_name(name: str) -> bool:
    """Check for a name such as `seg_pred` or `sample_submission`.

    Args:
        name: A directory name or a file stem.

    Returns:
        Whether the name denotes the inputs or outputs of prediction, which have no true labels.
    """
    return not _PREDICTION_WORDS.isdisjoint(_split_words(name))


def is_unlabeled_name(name: str) -> bool:
    """Check for the name under which a labeling tool exports the images that have no label.

    Args:
        name: A directory name or a label, such as Roboflow's `Unlabeled` or CVAT's `no_label`.

    Returns:
        Whether the name means that there is no label.
    """
    return "".join(filter(str.isalnum, name.lower())) in _UNLABELED_NAMES


def _split_words(name: str) -> list[str]:
    """Return the lowercase words of a name in any case convention, without its numbers."""
    words: list[str] = []
    for word in _WORD_BOUNDARY.split(convert_fullwidth_to_ascii(normalize_name(name))):
        if match := _JOINED_SPLIT_WORD.fullmatch(word.lower()):
            words += match.groups()
        elif word and not word.isdigit():
            words.append(word.lower())
    return words
