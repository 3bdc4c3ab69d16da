"""Loading a segmentation dataset: split by image, and then cropped to tiles of one size."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from icnjax.data.arrays import SPLIT_NAMES, LabeledImages, check_dataset_size
from icnjax.data.dataset import Dataset, DatasetMetadata
from icnjax.data.images.bit_depth import compute_intensity_range, merge_intensity_ranges
from icnjax.data.images.decoding import ImagePreprocessor
from icnjax.data.options import DEFAULT_READER_OPTIONS, ReaderOptions
from icnjax.data.segmentation.class_inference import build_rare_value_warnings, infer_label_map
from icnjax.data.segmentation.examples import SegmentationExample, merge_palettes
from icnjax.data.segmentation.label_map import IGNORE_LABEL, LabelMap
from icnjax.data.segmentation.mask_conversion import convert_masks
from icnjax.data.segmentation.mask_noise import find_noisy_levels
from icnjax.data.segmentation.masks import DOWNSCALE_REMEDY, read_segmentation_examples
from icnjax.data.segmentation.splitting import split_examples
from icnjax.data.segmentation.tiling import iterate_tiles
from icnjax.data.sources import Source
from icnjax.errors import UsageError, format_list

FACADE_CLASSES = ("others", "facade", "pillar", "window", "balcony")

_FACADE_CROPS_PER_IMAGE = 3
_MAX_TILE_SIDE = 512
_TILE_SIDE_MULTIPLE = 8  # A multiple of every model's total stride.


def load_segmentation_dataset(
    source: Source,
    *,
    seed: int = 0,
    train_size: int | None = None,
    validation_fraction: float = 0.0,
    classes: Sequence[str] = (),
    image_size: int | None = None,
    ignore_label: int | None = None,
    reader_options: ReaderOptions = DEFAULT_READER_OPTIONS,
) -> Dataset:
    """Read a segmentation data source, split it by image, and crop the images to tiles.

    Args:
        source: "facade", a directory of images and masks, an `.npz` file, or a mapping with the
            arrays of such a file.
        seed: Selects the training subset and the validation images.
        train_size: The number of images to use, validation images included, or None for all.
        validation_fraction: The fraction of those images to hold out, in [0, 1). It is ignored if
            the source has a validation split.
        classes: The names of the mask values or colors in ascending order, or empty to take them
            from the source.
        image_size: The length to which a longer short side is reduced, or None to keep the size.
        ignore_label: The mask value of ignored pixels, -1 for none, or None to infer it.
        reader_options: The reader version, and the column names of a label table.

    Returns:
        A dataset with a `label_map`, uint8 tiles of shape (N, H, W, C), and uint8 labels of shape
        (N, H, W) that are class indices or `IGNORE_LABEL`.

    Raises:
        UsageError: If the source or a mask is invalid, there are fewer than two classes, or
            `train_size` exceeds the number of training images.
    """
    version = reader_options.version
    examples, skipped_paths, warnings = read_segmentation_examples(source, image_size, version)
    train_examples = [example for example in examples if example.split == "train"]
    if not train_examples:
        raise UsageError(f"{source} has no training images.")

    is_facade = source == "facade"
    class_names = FACADE_CLASSES if is_facade and not classes else classes
    label_map = infer_label_map(train_examples, class_names, ignore_label, version)
    examples = _convert_examples(examples, label_map)
    indices_by_split, split_warnings = split_examples(
        examples,
        _get_facade_source_ids(examples) if is_facade else None,
        seed,
        train_size,
        validation_fraction,
        version,
    )

    preprocessor = _infer_preprocessor(train_examples)._replace(reader_version=version)
    train, validation, test = (
        _crop_tiles([examples[index] for index in indices_by_split[split]], label_map, preprocessor)
        for split in SPLIT_NAMES
    )
    if train is None:
        raise UsageError(
            f"Every pixel of the training masks has the ignored value {label_map.ignored}."
        )

    warnings += _build_label_warnings(train_examples, label_map, bool(class_names))
    warnings += split_warnings
    metadata = DatasetMetadata(
        intensity_range=preprocessor.intensity_range,
        warnings=warnings,
        skipped_paths=skipped_paths,
        reader_version=version,
    )
    return Dataset(train, validation, test, metadata, label_map)


def load_segmentation_test_split(
    source: Source, label_map: LabelMap, preprocessor: ImagePreprocessor, image_size: int | None
) -> LabeledImages | None:
    """Read a source's test images, or all of its images if it has none, for a trained run.

    Args:
        source: A source that `load_segmentation_dataset` accepts.
        label_map: The run's label map.
        preprocessor: The run's preprocessor, whose shape is the tile shape.
        image_size: The run's `data.image_size`.

    Returns:
        The tiles and their labels, or None if every pixel is ignored.

    Raises:
        UsageError: If the source is invalid, or a mask has a class that `label_map` lacks.
    """
    version = preprocessor.reader_version
    examples = read_segmentation_examples(source, image_size, version).examples
    examples = [example for example in examples if example.split == "test"] or examples
    # These runs do not record whether 255 was ignored in training. Masks in which the object's
    # value 1 never occurs must have 255 in its place.
    may_be_binary = version == 1 or label_map.matched_by == "names"
    if may_be_binary and list(label_map.values) == [0, 1]:
        has_object_value = any(example.names or 1 in example.mask_values for example in examples)
        if not has_object_value or find_noisy_levels([example.summary for example in examples]):
            label_map = label_map._replace(matched_by="binary")
    return _crop_tiles(_convert_examples(examples, label_map), label_map, preprocessor)


def compute_class_frequencies(train: LabeledImages) -> np.ndarray:
    """Compute the fraction of the labeled pixels that belongs to each class.

    Args:
        train: A split with uint8 labels of shape (N, H, W).

    Returns:
        Frequencies of shape (classes,) that sum to 1. Ignored pixels are not counted.
    """
    pixel_counts = np.zeros(IGNORE_LABEL + 1)
    for labels in train.labels:  # One mask at a time, because bincount widens its input to int64.
        pixel_counts += np.bincount(labels.ravel(), minlength=len(pixel_counts))
    return pixel_counts[: len(train.class_names)] / pixel_counts[:IGNORE_LABEL].sum()


def _convert_examples(
    examples: list[SegmentationExample], label_map: LabelMap
) -> list[SegmentationExample]:
    """Convert the masks to the label map's values, after checking that indices are comparable."""
    if label_map.matched_by in ("values", "binary"):
        merge_palettes(examples)  # Raises if the palettes are inconsistent.
    return convert_masks(examples, label_map)


def _build_label_warnings(
    examples: list[SegmentationExample], label_map: LabelMap, has_class_names: bool
) -> list[str]:
    """Report how noisy masks were read, and classes that may be annotation errors."""
    if label_map.has_noise:
        return [
            "The masks have compression noise or interpolated edges, so each pixel was assigned "
            f"to the nearest of the classes {format_list(label_map.names)}."
        ]
    if has_class_names or label_map.matched_by != "values":
        return []
    values_by_mask = {Path(example.name).name: example.mask_values for example in examples}
    return build_rare_value_warnings(values_by_mask, label_map)


def _get_facade_source_ids(examples: list[SegmentationExample]) -> list[int | None]:
    """Return a positive ID for the source image of each training example, and None for others.

    The facade training set has three overlapping crops of each source image. Sorted by name,
    they form three consecutive blocks with the source images in the same order.
    """
    train_names = sorted(example.name for example in examples if example.split == "train")
    source_count = math.ceil(len(train_names) / _FACADE_CROPS_PER_IMAGE)
    id_by_name = {name: 1 + index % source_count for index, name in enumerate(train_names)}
    return [id_by_name.get(example.name) for example in examples]


def _infer_preprocessor(examples: list[SegmentationExample]) -> ImagePreprocessor:
    """Choose the intensity range, and a tile shape that covers an image of the median size."""
    mask_shapes = [example.mask.shape[:2] for example in examples]
    median_shape = np.quantile(mask_shapes, 0.5, axis=0, method="higher")
    height, width = (
        min(math.ceil(side / _TILE_SIDE_MULTIPLE) * _TILE_SIDE_MULTIPLE, _MAX_TILE_SIDE)
        for side in median_shape
    )
    intensity_ranges = [
        compute_intensity_range(example.image)
        for example in examples
        if example.image.dtype != np.uint8
    ]
    if intensity_ranges:
        return ImagePreprocessor((height, width, 3), merge_intensity_ranges(intensity_ranges))
    return ImagePreprocessor((height, width, examples[0].image.shape[-1]))


def _crop_tiles(
    examples: list[SegmentationExample], label_map: LabelMap, preprocessor: ImagePreprocessor
) -> LabeledImages | None:
    """Crop the examples to tiles, labeling each pixel in only one tile so that none counts twice.

    Tiles without a labeled pixel are dropped. Return None if no tile remains.
    """
    tiles_by_example = [
        list(iterate_tiles(example.mask.shape, preprocessor.shape)) for example in examples
    ]
    shape = (sum(len(tiles) for tiles in tiles_by_example), *preprocessor.shape)
    check_dataset_size(math.prod(shape), DOWNSCALE_REMEDY)
    images = np.empty(shape, np.uint8)
    labels = np.full(shape[:3], IGNORE_LABEL, np.uint8)
    tile_count = 0
    for example, tiles in zip(examples, tiles_by_example, strict=True):
        image = preprocessor.convert_at_original_size(example.image)
        for tile in tiles:
            tile_labels = label_map.convert_to_labels(example.mask[tile.output_region])
            if (tile_labels == IGNORE_LABEL).all():
                continue
            images[tile_count] = tile.crop_image(image)
            labels[tile_count][tile.local_output_region] = tile_labels
            tile_count += 1
    if tile_count == 0:
        return None
    return LabeledImages(images[:tile_count], labels[:tile_count], tuple(label_map.names))
