"""Resolving the `data.source` setting to labeled images."""

import collections
import contextlib
import functools
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from icnjax.data.array_labels import read_labeled_arrays
from icnjax.data.arrays import (
    ImageArray,
    LabeledImages,
    NamedArrays,
    check_dataset_size,
)
from icnjax.data.catalog.bundled import generate_toy_split, load_digits_split
from icnjax.data.catalog.readers import read_cifar10, read_fashion_mnist, read_mnist, read_svhn
from icnjax.data.catalog.tfds import read_tfds_split
from icnjax.data.images.decoding import ImagePreprocessor
from icnjax.data.images.discovery import ImageEntry, find_image_files
from icnjax.data.images.indexing import (
    build_image_index,
    is_directory_or_csv,
    list_image_entries,
    split_image_index,
)
from icnjax.data.images.lazy_array import LazyImageArray
from icnjax.data.images.resizing import resize_array_to_input
from icnjax.data.options import DEFAULT_READER_OPTIONS, ReaderOptions
from icnjax.errors import UsageError, build_unknown_name_error, wrap_read_errors

type Source = str | Path | NamedArrays
"""A dataset name, `tfds:NAME`, a directory, a label CSV file, an `.npz` file, or its arrays."""

NAMED_DATASETS: dict[str, Callable[[str], LabeledImages]] = {
    "digits": load_digits_split,
    "toy": generate_toy_split,
    "mnist": read_mnist,
    "fashion_mnist": read_fashion_mnist,
    "cifar10": read_cifar10,
    "svhn": read_svhn,
}


def is_image_file_source(source: Source) -> bool:
    """Check whether a source is an image directory or a label CSV file.

    Args:
        source: A data source. A dataset name takes precedence over a directory of the same
            name, which must be written as `./NAME`.

    Returns:
        Whether the images are read from individual files.
    """
    return is_directory_or_csv(source) and source not in (*NAMED_DATASETS, "facade")


def is_path_source(source: str) -> bool:
    """Check whether a source is a file system path.

    Args:
        source: The value of `data.source`.

    Returns:
        True for a directory, a CSV file or an `.npz` file, and False for a dataset name.
    """
    return source.lower().endswith(".npz") or is_image_file_source(source)


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """Open an `.npz` file, with pickles disabled, after checking the size of its arrays.

    Args:
        path: The file to open.

    Yields:
        A mapping that reads each array on access. It does not list scalars, which are metadata.

    Raises:
        UsageError: If the file is missing, corrupt or too large, or the `with` block raises.
    """
    if not path.exists():
        raise UsageError(f"The data file {path} does not exist.")
    with wrap_read_errors(path):
        with zipfile.ZipFile(path) as archive:
            check_dataset_size(max((member.file_size for member in archive.infolist()), default=0))
            array_names = _list_array_names(archive)
        with np.load(path, allow_pickle=False) as arrays:
            arrays.files = array_names
            yield arrays


def read_split(
    source: Source,
    split: str,
    *,
    image_size: int | None = None,
    extra: bool = True,
    reader_options: ReaderOptions = DEFAULT_READER_OPTIONS,
) -> LabeledImages | None:
    """Read one split of a named dataset, a TFDS dataset, an `.npz` file or a mapping of arrays.

    Args:
        source: The data source. It must not be an image directory or a label CSV file.
        split: "train" or "test".
        image_size: The side of the square to resize to, or None to keep the size.
        extra: Whether the SVHN training split includes the "extra" images.
        reader_options: The reader version, and the column names of a label table.

    Returns:
        The split, or None if `split` is "test" and the source has no test images.

    Raises:
        UsageError: If the source is unknown, invalid or too large.
    """
    version = reader_options.version
    if isinstance(source, Mapping):
        return _resize_split(read_labeled_arrays(source, split, version), image_size, version)
    name = str(source)
    if name.startswith("tfds:"):
        return read_tfds_split(name.removeprefix("tfds:"), split, image_size, version)
    if name.lower().endswith(".npz"):
        with open_npz(Path(name).expanduser()) as arrays:
            examples = read_labeled_arrays(arrays, split, version)
        return _resize_split(examples, image_size, version)
    readers = NAMED_DATASETS | {"svhn": functools.partial(read_svhn, extra=extra)}
    if name in readers:
        return _resize_split(readers[name](split), image_size, version)
    if name == "facade":
        raise UsageError("facade has masks instead of class labels, so it needs task=segmentation.")
    if Path(name).name != name:
        raise UsageError(f"The data source {name} is not a directory, a CSV file or an .npz file.")
    raise build_unknown_name_error(
        "data source", name, [*readers, "facade", "tfds:NAME", "DIRECTORY", "FILE.csv", "FILE.npz"]
    )


def read_labeled_split(
    source: Source,
    *,
    image_size: int | None = None,
    preprocessor: ImagePreprocessor | None = None,
    split: str = "test",
    reader_options: ReaderOptions = DEFAULT_READER_OPTIONS,
) -> LabeledImages:
    """Read one split of any classification source, or all of its images if it lacks that split.

    Args:
        source: The data source.
        image_size: The side of the square to resize to, or None to keep the size.
        preprocessor: A trained run's preprocessor. For image files it overrides `image_size`.
        split: "train" or "test".
        reader_options: The reader version, and the column names of a label table.

    Returns:
        The images, with labels that index the source's class names.

    Raises:
        UsageError: If the source is unknown, invalid or too large.
    """
    if is_image_file_source(source):
        entries, skipped_paths = list_image_entries(str(source), reader_options)
        split_entries = [entry for entry in entries if entry.split == split] or entries
        # With a single split name, no image is removed as a cross-split duplicate.
        entries = [entry._replace(split="train") for entry in split_entries]
        image_index = build_image_index(
            entries,
            skipped_paths,
            preprocessor=preprocessor,
            image_size=image_size,
            reader_options=reader_options,
        )
        return split_image_index(image_index, entries).splits["train"]
    examples = read_split(source, split, image_size=image_size, reader_options=reader_options)
    if examples is None:
        examples = read_split(source, "train", image_size=image_size, reader_options=reader_options)
    assert examples is not None
    return examples


def read_unlabeled_images(
    source: Source,
    *,
    image_size: int | None,
    preprocessor: ImagePreprocessor,
    split: str = "test",
    reader_options: ReaderOptions = DEFAULT_READER_OPTIONS,
) -> ImageArray:
    """Read images as `read_labeled_split` does, without requiring labels.

    Args:
        source: The data source. Arrays need no `labels`. A directory needs no class
            directories, and all images under it are read, whatever `split` is.
        image_size: The side of the square to resize arrays to, or None to keep the size.
        preprocessor: The preprocessor for image files.
        split: "train" or "test".
        reader_options: The reader version, and the column names of a label table.

    Returns:
        The images, of shape (N, H, W, C).

    Raises:
        UsageError: If the source is unknown, invalid or contains no images.
    """
    if isinstance(source, Mapping):
        source = _replace_labels_with_zeros(source)
    elif str(source).lower().endswith(".npz"):
        with open_npz(Path(source).expanduser()) as arrays:
            return read_unlabeled_images(
                arrays,
                image_size=image_size,
                preprocessor=preprocessor,
                split=split,
                reader_options=reader_options,
            )
    elif is_image_file_source(source) and Path(source).expanduser().is_dir():
        image_paths = find_image_files(Path(source).expanduser()).image_paths
        if not image_paths:
            raise UsageError(f"{source} contains no images.")
        entries = [ImageEntry(path, label="") for path in image_paths]
        image_index = build_image_index(
            entries, skipped_paths=[], preprocessor=preprocessor, reader_options=reader_options
        )
        return LazyImageArray(image_index, np.arange(len(entries)))
    return read_labeled_split(
        source,
        image_size=image_size,
        preprocessor=preprocessor,
        split=split,
        reader_options=reader_options,
    ).images


def _list_array_names(archive: zipfile.ZipFile) -> list[str]:
    """Return the names of the arrays that have at least one axis, reading only their headers."""
    array_names = []
    for member_name in archive.namelist():
        if not member_name.endswith(".npy") or member_name.startswith("__MACOSX/"):
            continue
        with archive.open(member_name) as file:
            if np.lib.format.read_magic(file) == (1, 0):
                shape, _, _ = np.lib.format.read_array_header_1_0(file)
            else:
                shape, _, _ = np.lib.format.read_array_header_2_0(file)
        if shape:
            array_names.append(member_name.removesuffix(".npy"))
    return array_names


def _resize_split(
    examples: LabeledImages | None, image_size: int | None, reader_version: int
) -> LabeledImages | None:
    """Resize the images to `image_size`, unless they already have that size."""
    if examples is None or not image_size:
        return examples
    image_count, height, width, channel_count = examples.images.shape
    if height == width == image_size:
        return examples
    check_dataset_size(image_count * image_size**2 * channel_count)
    size = (image_size, image_size)
    images = [
        resize_array_to_input(image, size, reader_version) for image in np.asarray(examples.images)
    ]
    return examples._replace(images=np.stack(images))


def _replace_labels_with_zeros(arrays: NamedArrays) -> NamedArrays:
    """Give each image array zero labels, since its own may be absent or missing values."""
    placeholders: dict[str, ArrayLike] = {}
    for images_key, labels_key in (("images", "labels"), ("test_images", "test_labels")):
        if images_key in arrays:
            placeholders[labels_key] = np.zeros(np.shape(arrays[images_key])[:1])
    # Unlike a merged dict, a ChainMap does not read the unused arrays of an `.npz` file.
    return collections.ChainMap(placeholders, arrays)  # type: ignore[arg-type]
