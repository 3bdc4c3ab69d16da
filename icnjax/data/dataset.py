"""Loading a classification dataset with its training, validation and test splits.

Sampling uses `np.random.RandomState`, whose streams NumPy guarantees never to change, so a seed
selects the same images in every release.
"""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from icnjax.data.arrays import LabeledImages
from icnjax.data.images.bit_depth import IntensityRange
from icnjax.data.images.decoding import ImagePreprocessor
from icnjax.data.images.indexing import build_image_index, list_image_entries, split_image_index
from icnjax.data.images.lazy_array import ImageIndex, LazyImageArray
from icnjax.data.options import DEFAULT_READER_OPTIONS, LATEST_READER_VERSION, ReaderOptions
from icnjax.data.segmentation.label_map import LabelMap
from icnjax.data.sources import (
    Source,
    is_image_file_source,
    read_labeled_split,
    read_split,
    read_unlabeled_images,
)
from icnjax.data.splits import sample_by_group, sample_train_and_validation, split_by_group
from icnjax.errors import UsageError, build_unknown_name_error

MAX_CROSS_VALIDATION_IMAGES = 500
_HOLDOUT_FRACTION = 0.15
_MAX_HOLDOUT_IMAGES = 2000
_MAX_NEGATIVE_BYTES = 2**30  # The negatives are embedded in a compiled program as constants.


class DatasetMetadata(NamedTuple):
    """Information collected while reading a dataset's files.

    Attributes:
        intensity_range: The range of the high-bit-depth training images, if there are any.
        warnings: Messages about duplicates, conflicting labels and excluded images.
        skipped_paths: The files in the source that were not used.
        reader_version: The version of the preprocessing that was applied.
    """

    intensity_range: IntensityRange | None = None
    warnings: Sequence[str] = ()
    skipped_paths: Sequence[Path] = ()
    reader_version: int = LATEST_READER_VERSION


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The splits of a data source, which share one image shape and one list of class names.

    Attributes:
        train: The training split.
        validation: The validation split, if there is one.
        test: The test split, if there is one.
        metadata: Information collected while reading the files.
        label_map: For segmentation, the mapping between mask values and classes.
    """

    train: LabeledImages
    validation: LabeledImages | None
    test: LabeledImages | None
    metadata: DatasetMetadata = dataclasses.field(default_factory=DatasetMetadata)
    label_map: LabelMap | None = None

    @property
    def splits(self) -> dict[str, LabeledImages | None]:
        """The three splits by name."""
        return {"train": self.train, "validation": self.validation, "test": self.test}

    @property
    def preprocessor(self) -> ImagePreprocessor:
        """The preprocessor that converts new images to the format of the training images."""
        return ImagePreprocessor(
            self.train.images.shape[1:], self.metadata.intensity_range, self.metadata.reader_version
        )

    @property
    def image_index(self) -> ImageIndex | None:
        """The index of the image files, or None if the images are an in-memory array."""
        if isinstance(self.train.images, LazyImageArray):
            return self.train.images.image_index
        return None

    def compute_fingerprint(self) -> str:
        """Hash the shapes, class names, images and labels of all splits.

        Runs store this value to detect changed data on resume, so the hashed bytes must not
        change between releases.

        Returns:
            A hexadecimal SHA-256 digest.
        """
        digest = hashlib.sha256()
        for split in self.splits.values():
            if split is None:
                digest.update(b"None")
                continue
            digest.update(repr((split.images.shape, split.class_names)).encode())
            images = split.images
            content = images.digests if isinstance(images, LazyImageArray) else images
            digest.update(np.ascontiguousarray(content).data)
            digest.update(np.ascontiguousarray(split.labels).data)
        return digest.hexdigest()


def load(
    source: Source,
    *,
    seed: int = 0,
    train_size: int | None = None,
    validation_fraction: float = 0.0,
    folds: int = 0,
    classes: Sequence[str] = (),
    image_size: int | None = None,
    extra: bool = True,
    reader_options: ReaderOptions = DEFAULT_READER_OPTIONS,
) -> Dataset:
    """Read a classification data source and split it.

    Args:
        source: A dataset name, `tfds:NAME`, an image directory, a label CSV file, an `.npz` file,
            or a mapping with the arrays of such a file.
        seed: Selects the training subset and the held-out images.
        train_size: The size of a class-balanced subset, validation images included, or None for
            all images. For image files without a test split, the remainder is the test split.
        validation_fraction: The fraction of the subset to hold out, in [0, 1). It is ignored if
            the source has a validation split.
        folds: The number of cross-validation folds, or 0. If it is positive and the training
            split has more than `MAX_CROSS_VALIDATION_IMAGES` images and no validation split,
            a validation split, and a test split if there is none, are held out instead.
        classes: The classes to keep, in label order. All are kept if it is empty.
        image_size: The side of the square to resize to, or None to keep the size.
        extra: Whether the SVHN training split includes the "extra" images.
        reader_options: The reader version, and the column names of a label table.

    Returns:
        The dataset. Its images are `LazyImageArray`s for image files, and NumPy arrays otherwise.

    Raises:
        UsageError: If the source is unknown or invalid, has fewer than two classes, or is too
            small for `train_size` or `validation_fraction`.
    """
    has_image_files = is_image_file_source(source)
    if has_image_files:
        full_dataset = _read_image_files(str(source), classes, image_size, reader_options)
    else:
        full_dataset = _read_arrays(source, image_size, extra, reader_options)

    class_names = _resolve_class_names(full_dataset.train.get_present_class_names(), classes)
    train, validation, test = (
        _relabel_split(split, class_names, drop_other_classes=bool(classes))
        for split in full_dataset.splits.values()
    )
    assert train is not None

    if has_image_files:
        if train_size is not None:
            train, remainder = sample_by_group(train, train_size, seed)
            if test is None:
                test = remainder
        if validation_fraction and validation is None:
            train, validation = split_by_group(train, validation_fraction, seed)
    else:
        train, validation = sample_train_and_validation(
            train, train_size, validation_fraction, seed
        )

    if folds and validation is None and len(train.labels) > MAX_CROSS_VALIDATION_IMAGES:
        fraction = min(_HOLDOUT_FRACTION, _MAX_HOLDOUT_IMAGES / len(train.labels))
        train, validation = split_by_group(train, fraction, seed)
        if test is None:
            train, test = split_by_group(train, fraction, seed)
    return Dataset(train, validation, test, full_dataset.metadata)


def load_negatives(
    dataset: Dataset, seed: int, source: str, by_class: bool, max_count: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Sample negative examples from the training split of another data source.

    Args:
        dataset: The dataset being trained on, which sets the image shape and the class names.
        seed: Selects the sample.
        source: The data source of the negatives.
        by_class: Whether to read the negatives' labels and match them to the classes by name.
        max_count: The maximum number of images to sample.

    Returns:
        The images, of shape (N, H, W, C), and their class indices of shape (N,), or None for the
        indices if `by_class` is False.

    Raises:
        UsageError: If `source` is empty or invalid, or the sample would exceed 1 GiB.
    """
    if not source:
        raise UsageError("negatives.source is empty. Set it with --config.negatives.source=SOURCE.")
    preprocessor = dataset.preprocessor
    height, width = preprocessor.shape[:2]
    image_size = height if height == width else None
    reader_options = ReaderOptions(version=preprocessor.reader_version)
    labels = None
    if by_class:
        negatives = read_labeled_split(
            source,
            image_size=image_size,
            preprocessor=preprocessor,
            split="train",
            reader_options=reader_options,
        ).remap_labels(dataset.train.class_names)
        images, labels = negatives.images, negatives.labels
    else:
        images = read_unlabeled_images(
            source,
            image_size=image_size,
            preprocessor=preprocessor,
            split="train",
            reader_options=reader_options,
        )
    indices = np.sort(np.random.RandomState(seed).permutation(len(images))[:max_count])
    byte_count = len(indices) * math.prod(preprocessor.shape)
    if byte_count > _MAX_NEGATIVE_BYTES:
        raise UsageError(
            f"The negatives would take {byte_count / 2**30:.1f} GiB, and the limit is 1 GiB. "
            "Lower negatives.pool_size."
        )
    return np.asarray(images[indices]), None if labels is None else labels[indices]


def _resolve_class_names(available_names: list[str], requested_names: Sequence[str]) -> list[str]:
    """Return the distinct requested class names, or all available ones if none is requested."""
    class_names = available_names
    if requested_names:
        class_names = list(dict.fromkeys(map(str, requested_names)))
        for name in class_names:
            if name not in available_names:
                raise build_unknown_name_error("class", name, available_names)
    if not class_names:
        raise UsageError("Training needs at least two classes, but the training split is empty.")
    if len(class_names) == 1:
        raise UsageError(f"Training needs at least two classes, got only {class_names[0]!r}.")
    return class_names


def _relabel_split(
    split: LabeledImages | None, class_names: list[str], *, drop_other_classes: bool
) -> LabeledImages | None:
    """Make the labels index `class_names`. Return None if the split is absent or empty."""
    if split is None:
        return None
    if drop_other_classes:
        split = split.filter_classes(class_names)
    return split.remap_labels(class_names) if len(split.labels) > 0 else None


def _read_image_files(
    source: str, classes: Sequence[str], image_size: int | None, reader_options: ReaderOptions
) -> Dataset:
    """Index an image directory or a label CSV file, decoding only the requested classes."""
    entries, skipped_paths = list_image_entries(source, reader_options)
    train_labels = sorted({entry.label for entry in entries if entry.split == "train"})
    class_names = _resolve_class_names(train_labels, classes)
    if classes:
        entries = [entry for entry in entries if entry.label in class_names]
    image_index, splits = split_image_index(
        build_image_index(
            entries, skipped_paths, image_size=image_size, reader_options=reader_options
        ),
        entries,
    )
    metadata = DatasetMetadata(
        intensity_range=image_index.preprocessor.intensity_range,
        warnings=image_index.warnings,
        skipped_paths=image_index.skipped_paths,
        reader_version=reader_options.version,
    )
    return Dataset(splits["train"], splits.get("validation"), splits.get("test"), metadata)


def _read_arrays(
    source: Source, image_size: int | None, extra: bool, reader_options: ReaderOptions
) -> Dataset:
    """Read the training and test splits of a source that is held in memory."""
    train = read_split(
        source, "train", image_size=image_size, extra=extra, reader_options=reader_options
    )
    test = read_split(
        source, "test", image_size=image_size, extra=extra, reader_options=reader_options
    )
    assert train is not None
    if test is not None and test.images.shape[1:] != train.images.shape[1:]:
        raise UsageError(
            f"The test images have shape {test.images.shape[1:]}, "
            f"but the training images have shape {train.images.shape[1:]}."
        )
    metadata = DatasetMetadata(reader_version=reader_options.version)
    return Dataset(train, validation=None, test=test, metadata=metadata)
