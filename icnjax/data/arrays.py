"""Labeled image arrays, and the validation that is applied to every data source."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from icnjax import memory
from icnjax.data.options import LATEST_READER_VERSION
from icnjax.errors import UsageError, format_list

MAX_DATASET_BYTES = 2**33
MAX_CLASSES = 10_000
SPLIT_NAMES = ("train", "validation", "test")
_ARRAY_KEYS = ("images", "labels", "test_images", "test_labels")

type NamedArrays = Mapping[str, ArrayLike]
"""The arrays `images` and `labels`, and optionally `test_images` and `test_labels`."""


class ImageArray(Protocol):
    """An array of images: a NumPy array, a JAX array or a `LazyImageArray`.

    Indexing selects images along the first axis, and `np.asarray` returns their pixels.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, (N, H, W, C)."""

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the pixels."""

    @property
    def ndim(self) -> int:
        """The number of axes."""

    @property
    def nbytes(self) -> int:
        """The size of the decoded pixels in bytes."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[np.ndarray]: ...

    # As in NumPy's type stubs, the result is `Any` because its type depends on the index.
    def __getitem__(self, index: Any, /) -> Any: ...

    def __array__(self) -> np.ndarray: ...


class LabeledImages(NamedTuple):
    """Images with their class labels or segmentation masks.

    Attributes:
        images: Shape (N, H, W, C); uint8, or float32 in [0, 1].
        labels: Indices into `class_names`; int32 (N,), or uint8 (N, H, W) for segmentation.
        class_names: The name of each class.
    """

    images: ImageArray
    labels: np.ndarray
    class_names: tuple[str, ...]

    def select(self, indices: np.ndarray) -> LabeledImages:
        """Select a subset of the examples.

        Args:
            indices: Integer indices of shape (M,), or a boolean mask of shape (N,).

        Returns:
            The selected images and labels, with the same `class_names`.
        """
        return self._replace(images=self.images[indices], labels=self.labels[indices])

    def get_present_class_names(self) -> list[str]:
        """List the classes that have at least one example.

        Returns:
            Their names, in the order of `class_names`.
        """
        return [self.class_names[label] for label in np.unique(self.labels)]

    def filter_classes(self, class_names: Sequence[str]) -> LabeledImages:
        """Keep only the examples of some classes.

        Args:
            class_names: The classes to keep.

        Returns:
            The examples of those classes. Their labels are not renumbered.
        """
        is_selected_class = np.isin(self.class_names, class_names)
        return self.select(np.flatnonzero(is_selected_class[self.labels]))

    def remap_labels(self, class_names: Sequence[str]) -> LabeledImages:
        """Renumber the labels to index another list of class names, matching by name.

        Args:
            class_names: The new class names.

        Returns:
            The same images, with int32 labels that index `class_names`.

        Raises:
            UsageError: If the class of an example is not in `class_names`.
        """
        index_by_name = {name: index for index, name in enumerate(class_names)}
        unknown_labels = [
            name for name in self.get_present_class_names() if name not in index_by_name
        ]
        if unknown_labels:
            raise UsageError(
                f"The labels {unknown_labels[:5]} are not among the classes "
                f"{list(class_names[:20])}."
            )
        lookup = np.array([index_by_name.get(name, -1) for name in self.class_names], np.int32)
        return LabeledImages(self.images, lookup[self.labels], tuple(class_names))


def check_dataset_size(byte_count: int, remedy: str = "") -> None:
    """Check that images fit in `MAX_DATASET_BYTES` and in half of the host's memory.

    Args:
        byte_count: The size of the images in bytes.
        remedy: A sentence to append to the error message.

    Raises:
        UsageError: If `byte_count` exceeds either limit.
    """
    max_bytes = min(MAX_DATASET_BYTES, memory.get_host_memory_bytes() // 2)
    if byte_count > max_bytes:
        raise UsageError(
            f"The images take {byte_count / 2**30:.1f} GiB, and the limit is "
            f"{max_bytes / 2**30:.2g} GiB. {remedy}".strip()
        )


def normalize_image_array(images: np.ndarray) -> np.ndarray:
    """Validate a user's image array and convert it to NHWC with a supported dtype.

    Args:
        images: Shape (N, H, W) or (N, H, W, C), with values in [0, 1] or integers in [0, 255].

    Returns:
        Shape (N, H, W, C); float32 if all values are in [0, 1], and uint8 otherwise.

    Raises:
        UsageError: If the shape, dtype, value range or size in bytes is not supported.
    """
    if images.ndim not in (3, 4) or images.size == 0 or images.dtype.kind not in "buif":
        raise UsageError(
            "images must be a non-empty numeric array of shape (count, height, width) or (count, "
            f"height, width, channels), got {images.dtype} of shape {images.shape}."
        )
    if images.ndim == 3:
        images = images[..., None]
    elif images.shape[1] in (1, 3) and min(images.shape[2:]) > 4:
        raise UsageError(
            f"images must have channels last, but the shape {images.shape} has channels first. "
            "Convert them with images.transpose(0, 2, 3, 1)."
        )
    check_dataset_size(images.nbytes)
    minimum, maximum = images.min(), images.max()
    if minimum >= 0 and maximum <= 1:
        return images.astype(np.float32)
    if minimum >= 0 and maximum <= 255 and (images.dtype.kind != "f" or not (images % 1).any()):
        return images.astype(np.uint8, copy=False)
    raise UsageError(
        "Pixel values must be in [0, 1] or be integers in [0, 255], "
        f"got values from {minimum} to {maximum}."
    )


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Build a sort key that compares runs of digits numerically, so "2" precedes "10".

    Args:
        name: The string to sort.

    Returns:
        The alternating text and integer tokens of `name`, and `name` itself to break ties.
    """
    tokens = re.split(r"(\d+)", name)
    return [int(token) if index % 2 == 1 else token for index, token in enumerate(tokens)], name


def encode_labels(labels: np.ndarray, image_count: int) -> tuple[np.ndarray, tuple[str, ...]]:
    """Convert a user's labels to class indices.

    Args:
        labels: Integers or strings, of shape (N,) or (N, 1). Surrounding whitespace is ignored.
        image_count: The number of images, N.

    Returns:
        The int32 class indices of shape (N,), and the class names in natural sort order.

    Raises:
        UsageError: If the shape is wrong, a label is blank or fractional, or there are more
            than `MAX_CLASSES` classes.
    """
    if labels.shape not in ((image_count,), (image_count, 1)):
        raise UsageError(
            f"Each of the {image_count} images needs one label, got labels of shape {labels.shape}."
        )
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all() or (labels % 1).any():
            raise UsageError("labels must be integers or strings, got fractions or NaN.")
        labels = labels.astype(np.int64)
    strings = np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels.astype(str)
    unique_names, name_indices = np.unique(np.char.strip(strings).ravel(), return_inverse=True)
    if len(unique_names) > MAX_CLASSES:
        raise UsageError(f"There are {len(unique_names)} classes, and the limit is {MAX_CLASSES}.")
    if "" in unique_names:  # The empty string sorts first.
        raise UsageError(f"The label of image {np.flatnonzero(name_indices == 0)[0]} is blank.")
    class_names = tuple(sorted(map(str, unique_names), key=get_natural_sort_key))
    index_by_name = {name: index for index, name in enumerate(class_names)}
    lookup = np.array([index_by_name[name] for name in unique_names], np.int32)
    return lookup[name_indices], class_names


class SplitArrays(NamedTuple):
    """One split of an `.npz` file or a mapping of arrays.

    Attributes:
        images: The result of `normalize_image_array`.
        labels: The labels or masks, not yet validated.
        labels_key: The key of `labels`, for error messages.
    """

    images: np.ndarray
    labels: np.ndarray
    labels_key: str


def read_split_arrays(
    arrays: NamedArrays, split: str, reader_version: int = LATEST_READER_VERSION
) -> SplitArrays | None:
    """Look up the arrays of one split, for classification or segmentation.

    Args:
        arrays: The arrays of an `.npz` file, or an equivalent mapping.
        split: "train" for `images` and `labels`, or "test" for `test_images` and `test_labels`.
        reader_version: Version 1 ignores unknown keys, unless they name a test split.

    Returns:
        The arrays, or None if `split` is "test" and there are no test arrays.

    Raises:
        UsageError: If an array is missing or misnamed, or the images are invalid.
    """
    unknown_keys = [key for key in arrays if key not in _ARRAY_KEYS]
    if unknown_keys and reader_version >= 2:
        raise UsageError(
            f"The data has keys that would not be used: {format_list(unknown_keys)}. Remove or "
            "rename them: the training arrays must be named images and labels, and the test "
            "arrays must be named test_images and test_labels. To hold out validation images, "
            "set data.validation_fraction."
        )
    prefix = "test_" if split == "test" else ""
    images_key, labels_key = f"{prefix}images", f"{prefix}labels"
    missing_keys = [key for key in (images_key, labels_key) if key not in arrays]
    if split == "test" and len(missing_keys) == 2:
        misnamed_keys = [key for key in unknown_keys if "test" in key.lower()]
        if misnamed_keys:
            raise UsageError(
                f"The test arrays must be named {images_key} and {labels_key}, got {misnamed_keys}."
            )
        return None
    if missing_keys:
        raise UsageError(f"There is no array named {missing_keys[0]!r}, only {list(arrays)}.")
    return SplitArrays(
        images=normalize_image_array(np.asarray(arrays[images_key])),
        labels=np.asarray(arrays[labels_key]),
        labels_key=labels_key,
    )
