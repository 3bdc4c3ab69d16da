"""Assigning new images to an album's classes, and clustering the others."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from icnjax.applications.album.antibodies import match_features
from icnjax.applications.album.clustering import cluster_features
from icnjax.applications.album.directory import AlbumImage, AlbumState


class Placement(NamedTuple):
    """The class that `Album.sort` assigned to one file.

    Attributes:
        path: The image file.
        label: The class name, or None if the file is unreadable.
        proposed: Whether the image matched no class, so that `label` names a new class.
        matches: The number of the class's antibodies that match the image.
        avidity: The mean affinity of those antibodies.
        error: The reason why the file is unreadable, or None.
    """

    path: Path
    label: str | None = None
    proposed: bool = False
    matches: int = 0
    avidity: float = 0.0
    error: str | None = None


def assign_images(
    state: AlbumState, images: Mapping[Path, AlbumImage], threshold: float
) -> tuple[dict[Path, Placement], list[list[Path]]]:
    """Assign each image to an existing class, or to a cluster if it matches none.

    A matching image that is already in the album keeps its stored label.

    Args:
        state: The album.
        images: The images to assign, keyed by path.
        threshold: The minimum affinity of a match, in [0, 1].

    Returns:
        The placement of each matching image, and the clusters of the others by decreasing size.
    """
    if not images:
        return {}, []
    # Clustering depends on the order, and the digest order is independent of the file names.
    paths = sorted(images, key=lambda path: (images[path].digest, images[path].file_digest))
    features = np.stack([images[path].features for path in paths])
    class_indices, match_counts, avidities = map(
        np.asarray, match_features(state, features, threshold)
    )
    class_names = state.class_names
    labels_by_pixels = {image.digest: image.label for image in state.images}
    labels_by_file = {image.file_digest: image.label for image in state.images}

    placements = {}
    for i in np.flatnonzero(class_indices >= 0):
        path = paths[i]
        image = images[path]
        stored_label = labels_by_file.get(image.file_digest) or labels_by_pixels.get(image.digest)
        placements[path] = Placement(
            path,
            label=stored_label or class_names[class_indices[i]],
            matches=int(match_counts[i]),
            avidity=float(avidities[i]),
        )

    unmatched_indices = np.flatnonzero(class_indices < 0)
    cluster_indices = cluster_features(features[unmatched_indices], threshold)
    clusters: list[list[Path]] = [[] for _ in np.unique(cluster_indices)]
    for i, cluster_index in zip(unmatched_indices, cluster_indices, strict=True):
        clusters[cluster_index].append(paths[i])
    return placements, clusters
