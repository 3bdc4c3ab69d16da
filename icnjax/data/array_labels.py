"""Reading the class labels of an `.npz` file or a mapping of arrays, by the rules of a table."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from icnjax.data.arrays import LabeledImages, NamedArrays, encode_labels, read_split_arrays
from icnjax.data.images.discovery import ImageEntry
from icnjax.data.images.label_values import find_missing_values, merge_label_spellings
from icnjax.errors import UsageError, format_list

_LABELS_KEY_BY_SPLIT = {"train": "labels", "test": "test_labels"}


def read_labeled_arrays(
    arrays: NamedArrays, split: str, reader_version: int
) -> LabeledImages | None:
    """Read one classification split from named arrays.

    Args:
        arrays: The arrays of an `.npz` file, or an equivalent mapping.
        split: "train" or "test".
        reader_version: Version 1 ignores unknown keys, and makes every distinct label a class.

    Returns:
        The split, or None if `split` is "test" and there are no test arrays.

    Raises:
        UsageError: If an array is missing or invalid, or a label is a missing value, such as -1.
    """
    split_arrays = read_split_arrays(arrays, split, reader_version)
    if split_arrays is None:
        return None
    image_count = len(split_arrays.images)
    if reader_version == 1:
        return LabeledImages(split_arrays.images, *encode_labels(split_arrays.labels, image_count))

    # Both splits are considered together, so that they agree on the name of each class.
    encoded_splits = {
        name: _encode_spellings(arrays[key], key)
        for name, key in _LABELS_KEY_BY_SPLIT.items()
        if key in arrays
    }
    entries = [
        ImageEntry(Path(), spelling, name)
        for name, (_, spellings) in encoded_splits.items()
        for spelling in spellings
    ]
    indices, spellings = encoded_splits[split]
    missing_values = find_missing_values({entry.label for entry in entries})
    _check_no_missing_labels(indices, spellings, missing_values, split_arrays.labels_key)
    names = [entry.label for entry in merge_label_spellings(entries) if entry.split == split]
    labels, class_names = encode_labels(np.array(names)[indices], image_count)
    return LabeledImages(split_arrays.images, labels, class_names)


def _encode_spellings(labels: ArrayLike, key: str) -> tuple[np.ndarray, list[str]]:
    """Return the index of each label, in the shape of `labels`, and the distinct spellings."""
    values = np.asarray(labels)
    if values.dtype.kind == "O":
        # NumPy converts mixed numbers to floats, and a mix of numbers and text to strings.
        items = [np.nan if value is None else value for value in values.flat]
        values = np.array(items).reshape(values.shape)
    if values.dtype.kind not in "fS":
        values = values.astype(str)
    distinct_values, indices = np.unique(values, return_inverse=True)
    spellings = []
    for value in distinct_values.tolist():
        if isinstance(value, bytes):
            value = value.decode()
        elif isinstance(value, float) and not math.isnan(value):
            if not value.is_integer():
                raise UsageError(f"{key} must be integers or strings, got {value}.")
            value = int(value)
        spellings.append(str(value).strip())
    return indices, spellings


def _check_no_missing_labels(
    indices: np.ndarray, spellings: list[str], missing_values: set[str], key: str
) -> None:
    is_missing = np.array([spelling in missing_values for spelling in spellings], bool)
    image_indices = np.flatnonzero(is_missing[indices])
    if len(image_indices) > 0:
        markers = sorted(repr(value) for value in missing_values.intersection(spellings))
        raise UsageError(
            f"{key} has missing values ({format_list(markers)}) at the indices "
            f"{format_list(image_indices.tolist())}. Label or remove those images or, if such a "
            "value is a class, rename it."
        )
