"""Detecting duplicate images, including copies saved at another size or quality."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from icnjax.data.arrays import SPLIT_NAMES
from icnjax.errors import format_list

_THUMBNAIL_SIZE = 32
_DESCRIPTOR_SIZE = 4
_MAX_DESCRIPTOR_DISTANCE = 4
_NEIGHBOR_COUNT = 6


def make_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Reduce an image to the grayscale thumbnail that `find_duplicate_groups` compares.

    Args:
        pixels: Shape (H, W, C). The first three channels are averaged.

    Returns:
        A uint8 array of shape (32, 32).
    """
    grayscale = Image.fromarray(pixels[..., :3].mean(axis=-1, dtype=np.float32).astype(np.uint8))
    size = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
    return np.asarray(grayscale.resize(size, Image.Resampling.BILINEAR))


def find_first_occurrences(values: Sequence[Hashable]) -> np.ndarray:
    """Find the index at which each value first occurs.

    Args:
        values: N values. A falsy value, such as "", 0 or None, matches no other value.

    Returns:
        Indices of shape (N,).
    """
    first_index_by_value: dict[Hashable, int] = {}
    first_indices = np.arange(len(values))
    for index, value in enumerate(values):
        if value:
            first_indices[index] = first_index_by_value.setdefault(value, index)
    return first_indices


def link_equal_keys(keys: Sequence[Hashable]) -> np.ndarray:
    """Pair each index with the first index that has an equal key.

    Args:
        keys: N values. A falsy value is paired only with itself.

    Returns:
        Indices of shape (N, 2).
    """
    return np.stack([np.arange(len(keys)), find_first_occurrences(keys)], axis=1)


def find_connected_components(node_count: int, pairs: np.ndarray) -> np.ndarray:
    """Label the connected components of an undirected graph.

    Args:
        node_count: The number of nodes.
        pairs: The edges, as node indices of shape (P, 2).

    Returns:
        Component IDs of shape (node_count,), numbered in the order of their first nodes.
    """
    from scipy import sparse  # Slow to import.

    graph = sparse.coo_array((np.ones(len(pairs)), pairs.T), shape=(node_count, node_count))
    _, component_ids = sparse.csgraph.connected_components(graph, directed=False)
    return component_ids


def find_duplicate_groups(thumbnails: np.ndarray, *keys: Sequence[Hashable]) -> np.ndarray:
    """Group the images that are near duplicates or have an equal key, transitively.

    This is the rule of reader version 1. Later versions use `grouping.group_images`.

    Args:
        thumbnails: Results of `make_thumbnail`, stacked to shape (N, 32, 32).
        *keys: Sequences of N values, such as content digests. Falsy values are ignored.

    Returns:
        Integer group IDs of shape (N,).
    """
    pairs = [_find_near_duplicates(thumbnails).T, *(link_equal_keys(key) for key in keys)]
    return find_connected_components(len(thumbnails), np.concatenate(pairs))


class DeduplicatedSplits(NamedTuple):
    """The result of `remove_cross_split_duplicates`.

    Attributes:
        indices: The remaining indices of "train", "validation" and "test", which may be empty.
        warnings: Messages that name the removed images, and the related images that are kept.
    """

    indices: dict[str, np.ndarray]
    warnings: list[str]


def remove_cross_split_duplicates(
    order: np.ndarray,
    split_names: Sequence[str],
    group_ids: np.ndarray,
    file_names: Sequence[str],
    picture_ids: np.ndarray | None = None,
) -> DeduplicatedSplits:
    """Keep each picture only in the first of "train", "validation" and "test" that has it.

    Args:
        order: A permutation of shape (N,), which sets the order within each split.
        split_names: The split of each image.
        group_ids: Integer group IDs of shape (N,).
        file_names: The name of each image, for the warnings.
        picture_ids: Integers of shape (N,) that are equal for copies of the same picture, or None
            to treat each group as one picture.

    Returns:
        The indices of each split, and warnings about the removed images and about the remaining
        images whose group also occurs in an earlier split.
    """
    if picture_ids is None:
        picture_ids = group_ids
    ordered_split_names = np.array(split_names)[order]
    indices_by_split = {}
    earlier_indices: np.ndarray = np.zeros(0, int)
    removed_names, related_names = [], []
    for split in SPLIT_NAMES:
        indices = order[ordered_split_names == split]
        is_duplicate = np.isin(picture_ids[indices], picture_ids[earlier_indices])
        is_related = np.isin(group_ids[indices], group_ids[earlier_indices]) & ~is_duplicate
        indices_by_split[split] = indices[~is_duplicate]
        removed_names += [f"{file_names[index]} ({split})" for index in indices[is_duplicate]]
        related_names += [f"{file_names[index]} ({split})" for index in indices[is_related]]
        earlier_indices = np.concatenate([earlier_indices, indices])
    warnings = []
    if removed_names:
        warnings.append(
            f"Duplicates of images in another split are excluded: {format_list(removed_names)}."
        )
    if related_names:
        warnings.append(
            "These images share content with an image in another split, but are not the same "
            f"picture, so they are kept: {format_list(related_names)}."
        )
    return DeduplicatedSplits(indices_by_split, warnings)


def _are_near_duplicates(first: np.ndarray, second: np.ndarray) -> bool:
    """Allow rounding error plus a tenth of the contrast. Thumbnails with none never match."""
    contrast = first.std()
    tolerance = min(0.6 + contrast / 10, contrast / 4)
    return bool(np.std(first - second.astype(np.float32)) < tolerance)


def _find_near_duplicates(thumbnails: np.ndarray) -> np.ndarray:
    """Return index pairs of shape (2, P). Only nearest neighbors at 4x4 are compared in full."""
    from scipy.spatial import KDTree  # Slow to import.

    block_size = _THUMBNAIL_SIZE // _DESCRIPTOR_SIZE
    blocks = thumbnails.reshape(-1, _DESCRIPTOR_SIZE, block_size, _DESCRIPTOR_SIZE, block_size)
    descriptors = blocks.mean(axis=(2, 4)).reshape(-1, _DESCRIPTOR_SIZE**2)
    _, neighbor_indices = KDTree(descriptors).query(
        descriptors, k=_NEIGHBOR_COUNT, p=np.inf, distance_upper_bound=_MAX_DESCRIPTOR_DISTANCE
    )
    pairs = []
    for index, neighbors in enumerate(neighbor_indices):
        # KDTree marks a missing neighbor with the index N.
        for neighbor in neighbors[(neighbors != index) & (neighbors < len(thumbnails))]:
            if _are_near_duplicates(thumbnails[index], thumbnails[neighbor]):
                pairs.append((index, neighbor))
    return np.array(pairs, int).reshape(-1, 2).T
