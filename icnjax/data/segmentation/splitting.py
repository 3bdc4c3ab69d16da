"""Splitting segmentation examples by image, so that related images stay in one split."""

import hashlib
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from icnjax.data.images.bit_depth import (
    compute_intensity_range,
    merge_intensity_ranges,
    rescale_to_uint8,
)
from icnjax.data.images.deduplication import (
    DeduplicatedSplits,
    find_duplicate_groups,
    find_first_occurrences,
    make_thumbnail,
    remove_cross_split_duplicates,
)
from icnjax.data.images.grouping import ImageGroups, group_images
from icnjax.data.images.matching import allocate_thumbnails
from icnjax.data.splits import assign_stratified_folds
from icnjax.errors import UsageError, format_list


class MaskedImage(Protocol):
    """The attributes of a segmentation example that determine its split."""

    @property
    def name(self) -> str:
        """The path or array position, for messages."""

    @property
    def split(self) -> str:
        """The split that the source assigns: "train", "validation" or "test"."""

    @property
    def image(self) -> np.ndarray:
        """The pixels, of shape (H, W, C)."""

    @property
    def mask(self) -> np.ndarray:
        """The mask, of shape (H, W)."""


def split_examples(
    examples: Sequence[MaskedImage],
    origin_ids: Sequence[Hashable] | None,
    seed: int,
    train_size: int | None,
    validation_fraction: float,
    reader_version: int,
) -> DeduplicatedSplits:
    """Remove cross-split duplicates, sample the training images, and hold out validation images.

    Args:
        examples: The examples of all splits.
        origin_ids: For each example, a truthy ID of the image that it was cropped from, or None
            if that is unknown. None is equivalent to a sequence of Nones.
        seed: Selects the training subset and the validation images.
        train_size: The number of images to use, validation images included, or None for all.
        validation_fraction: The fraction of those images to hold out, in [0, 1). It is ignored if
            the source has a validation split.
        reader_version: The `version` of the run's `ReaderOptions`.

    Returns:
        The indices into `examples` of "train", "validation" and "test", and the warnings.

    Raises:
        UsageError: If `train_size` exceeds the number of training images.
    """
    digests = [
        hashlib.sha256(example.image.tobytes() + example.mask.tobytes()).digest()
        for example in examples
    ]
    # Known origins already relate the overlapping crops, so they need no detection.
    should_detect_overlaps = reader_version >= 2 and not any(origin_ids or ())
    if should_detect_overlaps:
        groups = _group_examples(examples, digests)
    else:
        thumbnails = np.stack([make_thumbnail(example.image) for example in examples])
        group_ids = find_duplicate_groups(thumbnails, digests, origin_ids or ())
        groups = ImageGroups(group_ids, group_ids, related_pairs=np.zeros((0, 2), int))
    file_names = [Path(example.name).name for example in examples]
    deduplicated = remove_cross_split_duplicates(
        # Sorting by content makes the result independent of the names and order of the files.
        order=np.argsort(digests, kind="stable"),
        split_names=[example.split for example in examples],
        group_ids=groups.group_ids,
        file_names=file_names,
        picture_ids=groups.picture_ids,
    )
    indices_by_split = _sample_splits(
        deduplicated.indices, groups.group_ids, train_size, validation_fraction, seed
    )
    warnings = deduplicated.warnings
    if (
        should_detect_overlaps
        and validation_fraction
        and not len(deduplicated.indices["validation"])
    ):
        train, validation, excluded = _separate_overlaps(
            indices_by_split["train"], indices_by_split["validation"], groups, validation_fraction
        )
        indices_by_split |= {"train": train, "validation": validation}
        if len(excluded) > 0:
            excluded_names = format_list([file_names[index] for index in excluded])
            warnings.append(
                f"Images that overlap or adjoin a validation image are excluded: {excluded_names}."
            )
    return DeduplicatedSplits(indices_by_split, warnings)


def _group_examples(examples: Sequence[MaskedImage], digests: list[bytes]) -> ImageGroups:
    """Find the copies and the overlapping crops among `examples`."""
    byte_count = sum(example.image.nbytes for example in examples)
    thumbnails = allocate_thumbnails(len(examples), byte_count)
    # One range for all images keeps the brightness of overlapping crops equal.
    intensity_ranges = [
        compute_intensity_range(example.image)
        for example in examples
        if example.image.dtype != np.uint8
    ]
    intensity_range = merge_intensity_ranges(intensity_ranges) if intensity_ranges else None
    for index, example in enumerate(examples):
        image = example.image
        if image.dtype != np.uint8:
            image = rescale_to_uint8(image, intensity_range)
        thumbnails.set_image(index, image)
    return group_images(
        thumbnails,
        digests,
        labels=[example.mask.sum().item() for example in examples],  # Mirroring preserves it.
        get_encoding=lambda index: examples[index].image.shape,
        are_labels_classes=False,
    )


def _separate_overlaps(
    train: np.ndarray, validation: np.ndarray, groups: ImageGroups, validation_fraction: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ensure a validation split that overlaps no training image, even if the groups are large.

    If no group was small enough to be held out, the smallest one is. Of a single group, such as
    the overlapping tiles of one scan, a contiguous region is held out.

    Args:
        train: The training indices, in shuffled order.
        validation: The held-out indices, which may be empty.
        groups: The relations between all examples.
        validation_fraction: The requested fraction of validation images.

    Returns:
        The training indices, the validation indices, and the indices that are excluded because
        they are near a validation image. If no training image would remain, nothing is held out.
    """
    from scipy import sparse  # Slow to import.

    pairs = np.vstack([groups.related_pairs, groups.related_pairs[:, ::-1]])
    candidates = np.concatenate([train, validation])
    validation_count = round(validation_fraction * len(candidates))
    if len(validation) == 0 and validation_count > 0:
        group_ids = groups.group_ids[train]
        group_sizes = np.bincount(group_ids)[group_ids]
        validation = train[group_ids == group_ids[group_sizes.argmin()]]
        if len(validation) == len(train):
            image_count = len(groups.group_ids)
            graph = sparse.csr_array((np.ones(len(pairs)), pairs.T), (image_count, image_count))
            distances = sparse.csgraph.dijkstra(graph, indices=train[0], unweighted=True)
            # The most distant image is at a border, where a region has the fewest neighbors.
            border_index = train[distances[train].argmax()]
            distances = sparse.csgraph.dijkstra(graph, indices=border_index, unweighted=True)
            validation = train[np.argsort(distances[train], kind="stable")[:validation_count]]
        train = train[~np.isin(train, validation)]
    # Tiles that overlap only at a corner are rarely matched, but they have a common neighbor.
    nearby_indices = validation
    for _ in range(2):
        nearby_indices = np.union1d(nearby_indices, pairs[np.isin(pairs[:, 0], nearby_indices), 1])
    is_excluded = np.isin(train, nearby_indices)
    if is_excluded.all():
        return candidates, candidates[:0], candidates[:0]
    return train[~is_excluded], validation, train[is_excluded]


def _sample_splits(
    indices_by_split: dict[str, np.ndarray],
    group_ids: np.ndarray,
    train_size: int | None,
    validation_fraction: float,
    seed: int,
) -> dict[str, np.ndarray]:
    """Shuffle and subsample the training indices, and hold out a missing validation split."""
    train, validation = indices_by_split["train"], indices_by_split["validation"]
    if train_size is not None and train_size > len(train):
        raise UsageError(
            f"data.train_size must be at most the source's {len(train)} images, got {train_size}."
        )
    train = np.random.RandomState(seed).permutation(train)[:train_size]
    if validation_fraction and len(validation) == 0:
        # Number the groups by first occurrence, which does not depend on the file order. The
        # offset is needed because `find_first_occurrences` does not match zeros.
        ordered_group_ids = find_first_occurrences((group_ids[train] + 1).tolist())
        fold_fractions = (1 - validation_fraction, validation_fraction)
        single_class_labels = np.zeros(len(train), int)
        fold_indices = assign_stratified_folds(
            single_class_labels, ordered_group_ids, fold_fractions, seed
        )
        is_held_out = fold_indices == 1
        train, validation = train[~is_held_out], train[is_held_out]
    return indices_by_split | {"train": train, "validation": validation}
