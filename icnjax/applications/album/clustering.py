"""Greedy clustering of the images that match no class of an album."""

import math

import numpy as np

_CLUSTER_DISTANCE_FACTOR = 1.3
"""An image's mean distance to a cluster is greater than its distance to the nearest member."""

_EXHAUSTIVE_CLUSTER_COUNT = 1000
"""Every vector is compared with this many clusters. Later ones are found through its neighbors."""

_TREE_COUNT = 32
_MAX_LEAF_SIZE = 128


def cluster_features(features: np.ndarray, threshold: float) -> np.ndarray:
    """Cluster feature vectors greedily, in one pass and in O(N log N) time.

    Each vector joins the candidate cluster with which it has the highest avidity (mean affinity),
    or starts a new cluster if no avidity is high enough. The candidates are the first 1,000
    clusters, and the clusters of the vector's approximate nearest neighbors.

    Args:
        features: L2-normalized vectors of shape (N, D).
        threshold: The minimum affinity of a match, from which the minimum avidity is derived.

    Returns:
        Cluster indices of shape (N,). Clusters are numbered from 0 by decreasing size.
    """
    min_avidity = 1 - _CLUSTER_DISTANCE_FACTOR * (1 - threshold)
    cluster_sums = np.zeros_like(features)
    cluster_sizes = np.zeros(len(features))
    cluster_indices = np.zeros(len(features), int)
    cluster_count = 0
    neighbor_indices = None
    for i, vector in enumerate(features):
        candidates = np.arange(min(cluster_count, _EXHAUSTIVE_CLUSTER_COUNT))
        affinity_sums = cluster_sums[: len(candidates)] @ vector
        if cluster_count > _EXHAUSTIVE_CLUSTER_COUNT:
            if neighbor_indices is None:
                neighbor_indices = _find_preceding_neighbors(features)
            neighbor_clusters = cluster_indices[neighbor_indices[i]]
            candidates = np.append(candidates, neighbor_clusters)
            affinity_sums = np.append(affinity_sums, cluster_sums[neighbor_clusters] @ vector)
        avidities = affinity_sums / cluster_sizes[candidates]
        if cluster_count > 0 and avidities.max() >= min_avidity:
            cluster_index = int(candidates[avidities.argmax()])
        else:
            cluster_index = cluster_count
            cluster_count += 1
        cluster_indices[i] = cluster_index
        cluster_sums[cluster_index] += vector
        cluster_sizes[cluster_index] += 1
    clusters_by_size = np.argsort(-cluster_sizes[:cluster_count], kind="stable")
    size_ranks = np.argsort(clusters_by_size)
    return size_ranks[cluster_indices]


def _find_preceding_neighbors(features: np.ndarray) -> np.ndarray:
    """Search a forest of random projection trees for similar vectors with a lower index.

    Returns:
        Shape (N, trees): the most similar preceding vector in the same leaf, or 0 if none exists.
    """
    vector_count, dimension = features.shape
    depth = max(math.ceil(math.log2(vector_count / _MAX_LEAF_SIZE)), 0)
    random_state = np.random.RandomState(0)
    neighbor_indices = np.zeros((vector_count, _TREE_COUNT), int)
    for tree_index in range(_TREE_COUNT):
        directions = random_state.normal(size=(dimension, depth)).astype(features.dtype)
        for leaf_indices in _split_at_medians(features @ directions):
            leaf_features = features[leaf_indices]
            is_preceding = np.tri(len(leaf_indices), k=-1, dtype=bool)
            affinities = np.where(is_preceding, leaf_features @ leaf_features.T, -np.inf)
            nearest_indices = leaf_indices[affinities.argmax(axis=1)]
            neighbor_indices[leaf_indices[1:], tree_index] = nearest_indices[1:]
    return neighbor_indices


def _split_at_medians(projections: np.ndarray) -> list[np.ndarray]:
    """Halve the rows by each column in turn, and return the sorted row indices of each leaf."""
    leaves = [np.arange(len(projections))]
    for column in projections.T:
        leaves = [
            half for leaf in leaves for half in np.array_split(leaf[np.argsort(column[leaf])], 2)
        ]
    return [np.sort(leaf) for leaf in leaves]
