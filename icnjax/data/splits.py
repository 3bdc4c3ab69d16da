"""Stratified sampling and splitting that keeps each group of related images in one split."""

from collections.abc import Sequence

import numpy as np

from icnjax.data.arrays import ImageArray, LabeledImages
from icnjax.data.images.deduplication import find_first_occurrences
from icnjax.data.images.lazy_array import LazyImageArray
from icnjax.errors import UsageError

TRAIN_ONLY = -1
"""The fold index of images that are never held out, because their class would be left empty."""

_TIE_BREAK_WEIGHT = 1e-9


def group_indices_by_value(values: np.ndarray) -> list[np.ndarray]:
    """Group the indices of an array by their value.

    Args:
        values: Non-negative integers of shape (N,).

    Returns:
        For each value from 0 to `values.max()`, the ascending indices at which it occurs.
    """
    return np.split(np.argsort(values, kind="stable"), np.bincount(values).cumsum()[:-1])


def get_group_ids(images: ImageArray) -> np.ndarray:
    """Identify the images that must stay in the same split.

    Args:
        images: Shape (N, H, W, C). In-memory images are grouped if they are identical. Image
            files are also grouped if they are copies or crops of one image, or have the same CSV
            `group`.

    Returns:
        Integer group IDs of shape (N,).
    """
    if isinstance(images, LazyImageArray):
        return images.group_ids
    return find_first_occurrences([hash(image.tobytes()) for image in np.asarray(images)])


def assign_stratified_folds(
    labels: np.ndarray, group_ids: np.ndarray, fold_fractions: Sequence[float], seed: int
) -> np.ndarray:
    """Assign each group to one fold, stratified by class.

    Groups are assigned greedily, largest first, to the fold that is furthest below its target
    count for their classes.

    Args:
        labels: Class indices of shape (N,).
        group_ids: Integer group IDs of shape (N,).
        fold_fractions: The relative size of each fold.
        seed: Orders the groups of equal size.

    Returns:
        Fold indices of shape (N,). They are `TRAIN_ONLY` for the groups of a class that would
        lie in a single fold.
    """
    _, group_indices, group_sizes = np.unique(group_ids, return_inverse=True, return_counts=True)
    members_by_group = group_indices_by_value(group_indices)
    target_counts = np.outer(np.bincount(labels), np.array(fold_fractions) / sum(fold_fractions))
    class_deficits = target_counts.copy()  # (classes, folds)
    fold_deficits = target_counts.sum(axis=0)
    fold_indices = np.zeros(len(labels), int)

    shuffled_groups = np.random.RandomState(seed).permutation(len(group_sizes))
    for group in shuffled_groups[np.argsort(-group_sizes[shuffled_groups], kind="stable")]:
        members = members_by_group[group]
        group_deficits = class_deficits[labels[members]].sum(axis=0)
        fold = np.argmax(group_deficits + _TIE_BREAK_WEIGHT * fold_deficits)
        fold_indices[members] = fold
        np.subtract.at(class_deficits[:, fold], labels[members], 1)
        fold_deficits[fold] -= len(members)

    is_single_fold_class = np.count_nonzero(class_deficits < target_counts, axis=1) == 1
    is_train_only = np.isin(group_indices, group_indices[is_single_fold_class[labels]])
    return np.where(is_train_only, TRAIN_ONLY, fold_indices)


def resample_held_out_indices(labels: np.ndarray, is_held_out: np.ndarray) -> np.ndarray:
    """Replace each held-out example with a training example of the same class.

    The labels of the result equal `labels`, so programs compiled for them can be reused.

    Args:
        labels: Class indices of shape (N,).
        is_held_out: A boolean mask of shape (N,) that marks the held-out examples.

    Returns:
        Indices of shape (N,), none of which refers to a held-out example.
    """
    indices = np.arange(len(labels))
    for label in np.unique(labels[is_held_out]):
        is_in_class = labels == label
        is_replaced = is_in_class & is_held_out
        candidates = np.flatnonzero(is_in_class & ~is_held_out)
        indices[is_replaced] = np.resize(candidates, np.count_nonzero(is_replaced))
    return indices


def compute_rank_in_class(labels: np.ndarray) -> np.ndarray:
    """Count, for each example, the preceding examples of the same class.

    Args:
        labels: Class indices of shape (N,).

    Returns:
        Zero-based ranks of shape (N,).
    """
    order = np.argsort(labels, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def select_balanced_indices(labels: np.ndarray, count: int) -> np.ndarray:
    """Select examples round-robin across the classes, in their original order within a class.

    Args:
        labels: Class indices of shape (N,).
        count: The number of examples to select.

    Returns:
        Indices of shape (min(count, N),).
    """
    return np.argsort(compute_rank_in_class(labels), kind="stable")[:count]


def sample_train_and_validation(
    examples: LabeledImages, train_size: int | None, validation_fraction: float, seed: int
) -> tuple[LabeledImages, LabeledImages | None]:
    """Shuffle the examples, select a class-balanced subset, and hold out a stratified fraction.

    Args:
        examples: The examples to sample from.
        train_size: The size of the subset, validation images included, or None for all examples.
        validation_fraction: The fraction of the subset to hold out, in [0, 1).
        seed: The seed of the shuffle.

    Returns:
        The training split, and the validation split or None if `validation_fraction` is 0.

    Raises:
        UsageError: If `train_size` or `validation_fraction` is out of range for `examples`.
    """
    class_count = len(examples.class_names)
    indices = np.random.RandomState(seed).permutation(len(examples.labels))
    if train_size is not None:
        if not class_count <= train_size <= len(indices):
            raise UsageError(
                f"data.train_size must be between the source's {class_count} classes and its "
                f"{len(indices)} images, got {train_size}."
            )
        indices = indices[select_balanced_indices(examples.labels[indices], train_size)]
    if validation_fraction == 0:
        return examples.select(indices), None

    validation_size = round(validation_fraction * len(indices))
    if not 0 < validation_size <= len(indices) - class_count:
        raise UsageError(
            f"data.validation_fraction={validation_fraction:g} holds out {validation_size} of "
            f"{len(indices)} images. It must hold out at least one, and leave a training image "
            f"for each of the {class_count} classes."
        )
    labels = examples.labels[indices]
    quantile_in_class = compute_rank_in_class(labels) / np.bincount(labels)[labels]
    indices = indices[np.argsort(quantile_in_class, kind="stable")]
    return examples.select(indices[:-validation_size]), examples.select(indices[-validation_size:])


def split_by_group(
    examples: LabeledImages, fraction: float, seed: int
) -> tuple[LabeledImages, LabeledImages | None]:
    """Hold out approximately a fraction of each class, without dividing any group.

    Args:
        examples: The examples to split.
        fraction: The fraction to hold out, in (0, 1).
        seed: Orders the groups of equal size.

    Returns:
        The remaining examples, and the held-out examples or None if none can be held out.
    """
    fold_indices = assign_stratified_folds(
        examples.labels, get_group_ids(examples.images), (1 - fraction, fraction), seed
    )
    is_held_out = fold_indices == 1
    return examples.select(np.flatnonzero(~is_held_out)), _select_if_any(examples, is_held_out)


def sample_by_group(
    examples: LabeledImages, sample_size: int, seed: int
) -> tuple[LabeledImages, LabeledImages | None]:
    """Sample a class-balanced subset, and find the examples that are independent of it.

    Args:
        examples: Examples whose images are a `LazyImageArray`.
        sample_size: The size of the subset.
        seed: Selects the subset.

    Returns:
        The subset, and the examples that share no group with it or None if there are none.

    Raises:
        UsageError: If `sample_size` is out of range for `examples`.
    """
    sample, _ = sample_train_and_validation(examples, sample_size, validation_fraction=0, seed=seed)
    is_independent = ~np.isin(get_group_ids(examples.images), get_group_ids(sample.images))
    return sample, _select_if_any(examples, is_independent)


def _select_if_any(examples: LabeledImages, mask: np.ndarray) -> LabeledImages | None:
    return examples.select(np.flatnonzero(mask)) if mask.any() else None
