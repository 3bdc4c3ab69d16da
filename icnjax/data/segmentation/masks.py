"""Reading images with their segmentation masks, from files or arrays."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from icnjax.data.arrays import NamedArrays, check_dataset_size, read_split_arrays
from icnjax.data.catalog.downloads import get_data_directory
from icnjax.data.images.decoding import ImageSize, decode_image, open_image, resize_image
from icnjax.data.images.discovery import DirectoryScan, scan_input_paths
from icnjax.data.images.indexing import read_all_or_raise
from icnjax.data.options import LATEST_READER_VERSION
from icnjax.data.segmentation.directory_names import parse_directories
from icnjax.data.segmentation.examples import SegmentationExample
from icnjax.data.segmentation.layouts import SegmentationEntry, scan_layout
from icnjax.data.segmentation.mask_conversion import apply_label_table
from icnjax.data.segmentation.mask_decoding import DecodedMask, convert_mask_to_uint8
from icnjax.data.segmentation.mask_noise import NOISE_RADIUS, summarize_mask
from icnjax.data.segmentation.pairing import match_files
from icnjax.data.sources import Source, open_npz
from icnjax.errors import UsageError, wrap_read_errors
from icnjax.ops import convert_to_uint8

DOWNSCALE_REMEDY = "Set data.image_size to downscale them."

_READ_BUFFER_SIZE = 16  # Small, because segmentation images stay large after decoding.


class ExampleScan(NamedTuple):
    """The contents of a segmentation data source.

    Attributes:
        examples: The examples of all splits.
        skipped_paths: The files in the source that were not used.
        warnings: Messages about images that were excluded because they have no labels.
    """

    examples: list[SegmentationExample]
    skipped_paths: list[Path]
    warnings: list[str]


def read_segmentation_examples(
    source: Source, image_size: int | None, reader_version: int
) -> ExampleScan:
    """Read all images and masks of a source into memory.

    Args:
        source: "facade", a directory of images and masks, an `.npz` file, or a mapping with the
            arrays of such a file.
        image_size: The length to which a longer short side is reduced, or None to keep the size.
        reader_version: The `version` of the run's `ReaderOptions`.

    Returns:
        The examples and the skipped files.

    Raises:
        UsageError: If the source is missing or too large, or an image or mask is invalid.
    """
    if isinstance(source, Mapping):
        return _read_arrays(source, image_size, reader_version)
    path = get_data_directory("facade") if source == "facade" else Path(source).expanduser()
    if path.suffix.lower() == ".npz":
        with open_npz(path) as arrays:
            return _read_arrays(arrays, image_size, reader_version)
    if path.is_dir():
        return _read_directory(path, image_size, reader_version)
    if source == "facade":
        raise UsageError(
            "The facade dataset is never downloaded. Put its directories train and test_dev in "
            f"{path}, or set ICNJAX_DATA_DIR to a directory that contains facade/."
        )
    raise UsageError(
        "For segmentation, data.source must be facade, a directory of images and masks, or an "
        f".npz file, got {source}."
    )


def compute_downscale_factor(shape: tuple[int, ...], image_size: int | None) -> float:
    """Compute the scale that reduces an image's shorter side to `image_size`.

    Args:
        shape: The image's shape, starting with its height and width.
        image_size: The maximum length of the shorter side, or None for no limit.

    Returns:
        A scale in (0, 1]. Images are never enlarged.
    """
    return min(image_size / min(shape[:2]), 1) if image_size else 1


def compute_scaled_size(shape: tuple[int, ...], scale: float) -> ImageSize:
    """Compute the size of an image after scaling.

    Args:
        shape: The image's shape, starting with its height and width.
        scale: A positive scale factor.

    Returns:
        The rounded width and height, each at least 1.
    """
    height, width = shape[:2]
    return max(round(width * scale), 1), max(round(height * scale), 1)


def find_images_without_masks(input_paths: Iterable[str]) -> DirectoryScan:
    """Expand input paths as `scan_input_paths` does, skipping the masks inside directories.

    Args:
        input_paths: Files and directories.

    Returns:
        The image files, and the skipped files. A file in a directory is skipped as a mask if it
        is paired with an image by name, and is in a directory of masks or has at most 256 colors.
    """
    image_paths: list[Path] = []
    skipped_paths: list[Path] = []
    for input_path in input_paths:
        root = Path(input_path).expanduser()
        scan = scan_input_paths([root])
        mask_paths = set()
        if root.is_dir():
            mask_paths = _find_masks(scan.image_paths, root)
        image_paths += [path for path in scan.image_paths if path not in mask_paths]
        skipped_paths += scan.skipped_paths + sorted(mask_paths)
    return DirectoryScan(image_paths, skipped_paths)


def _find_masks(paths: list[Path], root: Path) -> set[Path]:
    pairs, _ = match_files(paths, parse_directories(paths, root, LATEST_READER_VERSION))
    return {
        mask.path
        for image, mask in pairs
        if _has_few_colors(mask.path)
        or mask.directory.mask_word_count > image.directory.mask_word_count
    }


def _has_few_colors(path: Path) -> bool:
    with contextlib.suppress(UsageError), open_image(path) as image:
        return len(image.getbands()) == 1 or image.getcolors() is not None
    return False


def _build_example(
    *,
    name: str,
    split: str,
    image: np.ndarray,
    mask: DecodedMask,
    image_size: int | None,
) -> SegmentationExample:
    """Check that an image and its mask have the same size, and downscale both."""
    image_height, image_width = image.shape[:2]
    mask_height, mask_width = mask.pixels.shape[:2]
    if (image_height, image_width) != (mask_height, mask_width):
        message = (
            f"{name} is {mask_width}x{mask_height}, but its image is {image_width}x{image_height}."
        )
        if (image_height, image_width) == (mask_width, mask_height):
            message += " One of them may have an EXIF orientation tag."
        raise UsageError(message)
    summary = summarize_mask(mask.pixels, mask.is_lossy)
    if mask.is_lossy and summary.has_nearby_regions:
        raise UsageError(
            f"{name} has classes whose values differ by at most {NOISE_RADIUS}, which JPEG "
            "compression mixes up. Save the original as PNG."
        )
    size = compute_scaled_size(image.shape, compute_downscale_factor(image.shape, image_size))
    return SegmentationExample(
        name=name,
        split=split,
        image=resize_image(image, size),
        mask=np.asarray(Image.fromarray(mask.pixels).resize(size, Image.Resampling.NEAREST)),
        summary=summary,
        palette=mask.palette,
        names=mask.names,
        is_rasterized=mask.is_rasterized,
    )


def _read_arrays(arrays: NamedArrays, image_size: int | None, reader_version: int) -> ExampleScan:
    examples = []
    for split in ("train", "test"):
        split_arrays = read_split_arrays(arrays, split, reader_version)
        if split_arrays is None:
            continue
        images = convert_to_uint8(split_arrays.images)
        masks, labels_key = split_arrays.labels, split_arrays.labels_key
        expected_shape = images.shape[:3]
        if masks.shape not in (expected_shape, (*expected_shape, 1)):
            raise UsageError(
                f"Segmentation needs {labels_key} of shape {expected_shape}, got {masks.shape}."
            )
        with wrap_read_errors(labels_key):
            masks = convert_mask_to_uint8(masks).reshape(expected_shape)
        examples += [
            _build_example(
                name=f"{labels_key}[{index}]",
                split=split,
                image=image,
                mask=DecodedMask(mask, palette={}, names={}),
                image_size=image_size,
            )
            for index, (image, mask) in enumerate(zip(images, masks, strict=True))
        ]
    return ExampleScan(examples, skipped_paths=[], warnings=[])


def _read_directory(root: Path, image_size: int | None, reader_version: int) -> ExampleScan:
    def read_entry(entry: SegmentationEntry) -> SegmentationExample:
        image = decode_image(entry.image_path, size=None, reader_version=reader_version)
        height, width = image.shape[:2]
        example = _build_example(
            name=entry.name,
            split=entry.split,
            image=image,
            mask=entry.read_mask((height, width)),
            image_size=image_size,
        )
        if entry.label_table is None:
            return example
        return apply_label_table(example, entry.label_table)

    entries, skipped_paths, warnings = scan_layout(root, reader_version)
    examples = []
    total_bytes = 0
    for _, example in read_all_or_raise(read_entry, entries, _READ_BUFFER_SIZE):
        examples.append(example)
        total_bytes += example.image.nbytes
        check_dataset_size(total_bytes, DOWNSCALE_REMEDY)
    return ExampleScan(examples, skipped_paths, warnings)
