"""Approximate nearest neighbors among image descriptors, in O(N log N) time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_DESCRIPTOR_NORM = 127
_LEAF_SIZE = 512
_TREE_COUNT = 4
_PIVOT_CANDIDATE_COUNT = 32
_NO_SIMILARITY = -(2.0**20)


class Neighbors(NamedTuple):
    """P pairs of similar descriptors.

    Attributes:
        pairs: Descriptor indices of shape (P, 2).
        similarities: Cosine similarities of shape (P,).
    """

    pairs: np.ndarray
    similarities: np.ndarray


def quantize_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """Normalize descriptors, and round them to integers.

    Dot products of the results are exact in float32, so the neighbors, and the splits that depend
    on them, are the same with every BLAS library.

    Args:
        descriptors: Floats of shape (..., D).

    Returns:
        An int8 array of the same shape.
    """
    norms = np.linalg.norm(descriptors, axis=-1, keepdims=True)
    return np.rint(descriptors * (_DESCRIPTOR_NORM / np.maximum(norms, 1e-3))).astype(np.int8)


def find_neighbors(
    descriptors: np.ndarray, image_indices: np.ndarray, neighbor_count: int, min_similarity: float
) -> Neighbors:
    """Find the most similar descriptors of other images, with a random projection forest.

    Args:
        descriptors: A result of `quantize_descriptors`, of shape (N, D).
        image_indices: The image of each descriptor, in ascending order; shape (N,).
        neighbor_count: The maximum number of neighbors of each descriptor.
        min_similarity: The minimum cosine similarity of a pair.

    Returns:
        The distinct pairs, each with its lower index first.
    """
    count = len(descriptors)
    random = np.random.RandomState(0)
    best_indices: np.ndarray = np.zeros((count, neighbor_count), np.int32)
    best_products: np.ndarray = np.full((count, neighbor_count), _NO_SIMILARITY, np.float32)
    for _ in range(_TREE_COUNT if count > _LEAF_SIZE else 1):
        for leaf in _iterate_leaves(descriptors, np.arange(count), random):
            vectors = descriptors[leaf].astype(np.float32)
            products = vectors @ vectors.T.copy()  # The copy selects BLAS's faster general kernel.
            leaf_images = image_indices[leaf].astype(np.int32)
            products[leaf_images[:, None] == leaf_images] = _NO_SIMILARITY
            rows = np.arange(len(leaf))
            leaf_indices, leaf_products = best_indices[leaf], best_products[leaf]
            for _ in range(neighbor_count):
                columns = products.argmax(axis=1)
                found_indices, found_products = leaf[columns], products[rows, columns]
                products[rows, columns] = _NO_SIMILARITY
                # A new neighbor replaces the least similar one from the earlier trees.
                slots = leaf_products.argmin(axis=1)
                is_known = (leaf_indices == found_indices[:, None]) & (leaf_products > 0)
                is_better = (found_products > leaf_products[rows, slots]) & ~is_known.any(axis=1)
                leaf_indices[is_better, slots[is_better]] = found_indices[is_better]
                leaf_products[is_better, slots[is_better]] = found_products[is_better]
            best_indices[leaf], best_products[leaf] = leaf_indices, leaf_products

    is_similar = best_products >= min_similarity * _DESCRIPTOR_NORM**2
    first, second = np.nonzero(is_similar)[0], best_indices[is_similar]
    keys = np.minimum(first, second) * count + np.maximum(first, second)
    keys, indices = np.unique(keys, return_index=True)
    pairs = np.stack(np.divmod(keys, max(count, 1)), axis=1)
    return Neighbors(pairs, best_products[is_similar][indices] / _DESCRIPTOR_NORM**2)


def _iterate_leaves(
    descriptors: np.ndarray, indices: np.ndarray, random: np.random.RandomState
) -> Iterator[np.ndarray]:
    """Halve `indices` recursively, along the direction between two dissimilar descriptors."""
    if len(indices) <= _LEAF_SIZE:
        if len(indices) > 1:
            yield indices
        return
    candidate_indices = indices[random.randint(len(indices), size=_PIVOT_CANDIDATE_COUNT)]
    candidates = descriptors[candidate_indices].astype(np.float32)
    direction = candidates[0] - candidates[np.argmin(candidates @ candidates[0])]
    projections = (descriptors.take(indices, axis=0) @ direction).astype(np.int64)
    # Ties are broken by index, so that the halves do not depend on the partition algorithm.
    keys = projections * len(descriptors) + indices
    is_lower = keys < np.partition(keys, len(keys) // 2)[len(keys) // 2]
    yield from _iterate_leaves(descriptors, indices[is_lower], random)
    yield from _iterate_leaves(descriptors, indices[~is_lower], random)
