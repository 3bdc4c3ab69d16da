"""Indexing image files: one decoding pass that reports every error before training starts."""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from icnjax.data.arrays import LabeledImages, encode_labels
from icnjax.data.images import lazy_array
from icnjax.data.images.bit_depth import (
    IntensityRange,
    compute_intensity_range,
    merge_intensity_ranges,
)
from icnjax.data.images.decoding import (
    IMAGE_SUFFIXES,
    ImagePreprocessor,
    ImageSize,
    decode_image,
    open_image,
)
from icnjax.data.images.deduplication import (
    find_duplicate_groups,
    find_first_occurrences,
    make_thumbnail,
    remove_cross_split_duplicates,
)
from icnjax.data.images.discovery import EntryScan, ImageEntry
from icnjax.data.images.grouping import group_images
from icnjax.data.images.label_csv import CSV_SUFFIXES
from icnjax.data.images.lazy_array import (
    DEFAULT_BUFFER_SIZE,
    ImageIndex,
    LazyImageArray,
    map_in_threads,
)
from icnjax.data.images.matching import allocate_thumbnails
from icnjax.data.images.sources import scan_labeled_source
from icnjax.data.options import DEFAULT_READER_OPTIONS, ReaderOptions
from icnjax.errors import UsageError, format_list

MAX_IMAGE_FILES = 1_000_000
_MAX_UNRESIZED_SIDE = 2048


@dataclasses.dataclass(frozen=True, eq=False)
class PictureIndex(ImageIndex):
    """An `ImageIndex` that also identifies the copies of each picture.

    Attributes:
        picture_ids: Integers of shape (N,), equal for images that only one split may contain.
    """

    picture_ids: np.ndarray


def is_directory_or_csv(source: object) -> bool:
    """Check whether a value is the path of an existing directory or has a CSV suffix.

    Args:
        source: Any value.

    Returns:
        Whether `list_image_entries` applies to it.
    """
    if not isinstance(source, str | Path) or not str(source):
        return False
    path = Path(source).expanduser()
    return path.is_dir() or path.suffix.lower() in CSV_SUFFIXES


def list_image_entries(
    source: str | Path, reader_options: ReaderOptions = DEFAULT_READER_OPTIONS
) -> EntryScan:
    """List the labeled image files of a directory or a label CSV file, without decoding them.

    Args:
        source: The directory or CSV file.
        reader_options: The reader version, and the column names of a label table.

    Returns:
        The result of `scan_labeled_source`.

    Raises:
        UsageError: If the directory layout or the CSV file is invalid.
    """
    return scan_labeled_source(source, reader_options)


def build_file_error(error_messages: list[str], image_count: int) -> UsageError:
    """Combine the errors of several image files into one exception.

    Args:
        error_messages: One message for each invalid image.
        image_count: The number of images that were checked.

    Returns:
        An error with a summary line, followed by one line for each message.
    """
    summary = (
        f"{len(error_messages):,} of {image_count:,} images cannot be used. Fix or remove them."
    )
    return UsageError("\n".join([summary, *error_messages]))


def read_all_or_raise[Item, Result](
    read: Callable[[Item], Result], items: Sequence[Item], buffer_size: int = DEFAULT_BUFFER_SIZE
) -> Iterator[tuple[Item, Result]]:
    """Read files in parallel, and report all failures together after the last one is read.

    Args:
        read: Reads one item, and raises `UsageError` if it is invalid.
        items: The items to read.
        buffer_size: The maximum number of items to read ahead of the consumer.

    Yields:
        Each valid item with its result, in input order.

    Raises:
        UsageError: At the end of the iteration, if any item was invalid.
    """
    error_messages = []
    for item, result in map_in_threads(read, items, buffer_size):
        if isinstance(result, UsageError):
            error_messages.append(str(result))
        else:
            yield item, result
    if error_messages:
        raise build_file_error(error_messages, len(items))


def build_image_index(
    entries: list[ImageEntry],
    skipped_paths: list[Path],
    *,
    preprocessor: ImagePreprocessor | None = None,
    image_size: int | None = None,
    reader_options: ReaderOptions = DEFAULT_READER_OPTIONS,
) -> PictureIndex:
    """Decode every image to validate it, hash it and detect its duplicates.

    Args:
        entries: The image files.
        skipped_paths: The source's other files, which are recorded in the index.
        preprocessor: A trained run's preprocessor, or None to derive one from the images.
        image_size: Without `preprocessor`, the side of the square to resize to. If both
            are None, all images must have the same size.
        reader_options: The reader version, and the column names of a label table.

    Returns:
        The index, in the order of `entries`.

    Raises:
        UsageError: If there are no images or more than `MAX_IMAGE_FILES`, a file cannot be
            decoded, or the images need an `image_size`.
    """
    if not entries:
        raise UsageError("The class directories contain no images.")
    if len(entries) > MAX_IMAGE_FILES:
        raise UsageError(
            f"There are {len(entries):,} images, and the limit is {MAX_IMAGE_FILES:,}."
        )
    paths = [entry.path for entry in entries]
    should_infer_range = preprocessor is None
    should_resize = preprocessor is not None or bool(image_size)
    if preprocessor is None:
        input_shape = _infer_input_shape(paths[0], image_size, reader_options.version)
        preprocessor = ImagePreprocessor(input_shape, reader_version=reader_options.version)
    reader_version = preprocessor.reader_version

    shape = (len(paths), *preprocessor.shape)
    cached_pixels = None
    if math.prod(shape) <= lazy_array.MAX_CACHED_BYTES:
        cached_pixels = np.empty(shape, np.uint8)
    digests = [b""] * len(paths)
    is_version_1 = min(reader_options.version, reader_version) == 1
    version_1_thumbnails: dict[int, np.ndarray] = {}
    if not is_version_1:
        thumbnails = allocate_thumbnails(len(paths), _sum_file_sizes(paths))

    def decode_images(
        indices: Sequence[int], size: ImageSize | None
    ) -> Iterator[tuple[int, np.ndarray]]:
        return read_all_or_raise(
            lambda index: decode_image(paths[index], size, reader_version), indices
        )

    def record_image(index: int, image: np.ndarray) -> None:
        digests[index] = hashlib.sha256(image.tobytes()).digest()
        if is_version_1:
            version_1_thumbnails[index] = make_thumbnail(image)
        else:
            thumbnails.set_image(index, image)
        if cached_pixels is not None:
            cached_pixels[index] = image

    all_indices = range(len(paths))
    intensity_ranges: dict[int, IntensityRange] = {}
    for index, decoded in decode_images(all_indices, preprocessor.size if should_resize else None):
        if decoded.shape[:2] != preprocessor.shape[:2]:
            raise UsageError(f"{paths[0]} and {paths[index]} differ in size. Set data.image_size.")
        if should_infer_range and decoded.dtype != np.uint8:
            intensity_ranges[index] = compute_intensity_range(decoded)
        else:
            record_image(index, preprocessor.convert_to_input(decoded))

    # High-bit-depth images are decoded a second time, once their common range is known.
    train_ranges = [
        intensity_range
        for index, intensity_range in intensity_ranges.items()
        if entries[index].split == "train"
    ]
    if train_ranges:
        preprocessor = preprocessor._replace(intensity_range=merge_intensity_ranges(train_ranges))
    for index, decoded in decode_images(list(intensity_ranges), preprocessor.size):
        record_image(index, preprocessor.convert_to_input(decoded))

    group_names = [entry.group for entry in entries]
    if is_version_1:
        group_ids = picture_ids = find_duplicate_groups(
            np.stack([version_1_thumbnails[index] for index in all_indices]), digests, group_names
        )
    else:
        group_ids, picture_ids, _ = group_images(
            thumbnails,
            digests,
            labels=[entry.label for entry in entries],
            get_encoding=lambda index: _read_encoding(paths[index]),
            keys=group_names,
        )
    return PictureIndex(
        preprocessor=preprocessor,
        paths=paths,
        digests=np.array(digests),
        group_ids=group_ids,
        cached_pixels=cached_pixels,
        warnings=_build_warnings(entries, digests, skipped_paths),
        skipped_paths=skipped_paths,
        picture_ids=picture_ids,
    )


class IndexedSplits(NamedTuple):
    """The result of `split_image_index`.

    Attributes:
        image_index: The index, with an added warning if duplicates were removed.
        splits: The non-empty splits by name. Their images are `LazyImageArray`s.
    """

    image_index: ImageIndex
    splits: dict[str, LabeledImages]


def split_image_index(image_index: PictureIndex, entries: list[ImageEntry]) -> IndexedSplits:
    """Divide indexed images into their splits, and remove cross-split duplicates.

    Args:
        image_index: The result of `build_image_index` for `entries`.
        entries: The label and split of each image.

    Returns:
        The updated index and the splits.

    Raises:
        UsageError: If a label is blank or there are too many classes.
    """
    labels, class_names = encode_labels(np.array([entry.label for entry in entries]), len(entries))
    deduplicated = remove_cross_split_duplicates(
        # Sorting by content makes the result independent of the names and order of the files.
        order=np.lexsort((image_index.digests, labels)),
        split_names=[entry.split for entry in entries],
        group_ids=image_index.group_ids,
        file_names=[path.name for path in image_index.paths],
        picture_ids=image_index.picture_ids,
    )
    image_index = dataclasses.replace(
        image_index, warnings=[*image_index.warnings, *deduplicated.warnings]
    )
    splits = {
        split: LabeledImages(LazyImageArray(image_index, indices), labels[indices], class_names)
        for split, indices in deduplicated.indices.items()
        if len(indices) > 0
    }
    return IndexedSplits(image_index, splits)


def _infer_input_shape(
    first_path: Path, image_size: int | None, reader_version: int
) -> tuple[int, int, int]:
    """Return the RGB shape for `image_size` or, if it is None, the shape of the first image."""
    if image_size:
        return image_size, image_size, 3
    height, width, _ = decode_image(first_path, None, reader_version).shape
    if max(height, width) > _MAX_UNRESIZED_SIDE:
        raise UsageError(
            f"{first_path} has {width}x{height} pixels, and the limit without resizing is "
            f"{_MAX_UNRESIZED_SIDE} per side. Set data.image_size."
        )
    return height, width, 3


def _sum_file_sizes(paths: list[Path]) -> int:
    byte_count = 0
    for path in paths:
        with contextlib.suppress(OSError):  # Decoding reports the unreadable files.
            byte_count += path.stat().st_size
    return byte_count


def _read_encoding(path: Path) -> Hashable:
    """Return the format, size and JPEG quantization tables from the header of a valid image."""
    try:
        with open_image(path) as image:
            tables = getattr(image, "quantization", {}).values()
            return image.format, image.size, tuple(tuple(table) for table in tables)
    except UsageError:  # Only tifffile can open the file.
        return "TIFF"


def _build_warnings(
    entries: list[ImageEntry], digests: list[bytes], skipped_paths: list[Path]
) -> list[str]:
    """Warn about identical images with different labels, and about images without a class."""
    warnings = []
    first_entries = [entries[index] for index in find_first_occurrences(digests)]
    conflicts = [
        f"{first.path.name} ({first.label}) and {entry.path.name} ({entry.label})"
        for first, entry in zip(first_entries, entries, strict=True)
        if first.label != entry.label
    ]
    if conflicts:
        warnings.append(f"Identical images have conflicting labels: {format_list(conflicts)}.")
    unlabeled_names = [path.name for path in skipped_paths if path.suffix.lower() in IMAGE_SUFFIXES]
    if unlabeled_names:
        warnings.append(
            f"Images outside every class directory are excluded: {format_list(unlabeled_names)}."
        )
    return warnings
