import numpy as np

from icnjax.applications.album import clustering


def make_clustered_features(cluster_count, cluster_size):
    """Return shuffled unit vectors whose affinity in a cluster is about 0.9, and their clusters."""
    random = np.random.default_rng(0)
    labels = random.permutation(cluster_count * cluster_size) % cluster_count
    centers = random.normal(size=(cluster_count, 128))
    features = (centers[labels] + random.normal(0, 1 / 3, (len(labels), 128))).astype(np.float32)
    return features / np.linalg.norm(features, axis=1, keepdims=True), labels


def test_cluster_features_finds_clusters_beyond_exhaustive_search(monkeypatch):
    monkeypatch.setattr(clustering, "_EXHAUSTIVE_CLUSTER_COUNT", 10)
    features, labels = make_clustered_features(cluster_count=200, cluster_size=3)

    cluster_indices = clustering.cluster_features(features, threshold=0.72)

    assert np.array_equal(cluster_indices[:, None] == cluster_indices, labels[:, None] == labels)


def test_cluster_features_numbers_clusters_by_decreasing_size():
    features = np.eye(3, dtype=np.float32)[[0, 1, 2, 2, 1, 2]]
    assert clustering.cluster_features(features, threshold=0.72).tolist() == [2, 1, 0, 0, 1, 0]
