"""An album's antibody pools, and matching against them."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from icnjax.applications.album.directory import AlbumImage, AlbumState, get_class_names
from icnjax.data.splits import group_indices_by_value
from icnjax.evaluation.calibration import fit_familiarity_threshold
from icnjax.methods.immune import MatchResult, classify_features, generate_clones

_MIN_PARENTS_PER_CLASS = 20
_PARENT_BATCH_SIZE = 256

_MATCH_TOLERANCE = 0.05
"""An antibody counts if its cosine distance exceeds the nearest one's by at most this fraction."""

_DEFAULT_THRESHOLD = 0.72
"""Suits the pretrained network. It applies until the album has enough images to fit a threshold."""
_MIN_THRESHOLD_SAMPLES = 3
_MAX_THRESHOLD_SAMPLES = 2000
_DUPLICATE_AFFINITY = 0.995


@jax.jit
def _generate_album_clones(
    key: jax.Array, parents: jax.Array, class_means: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return clones of shape (3, parents, D), and the mask of those that survive."""
    return generate_clones(
        key, parents, class_means, clones=3, mutation=0.03, crossover=0.7, threshold=0.5
    )


def build_antibody_pools(images: Sequence[AlbumImage]) -> AlbumState:
    """Build the antibodies and the match threshold of an album.

    A class's pool is the features of its images, and mutated clones of them crossed over with the
    class mean. The images of a small class are repeated, so that it has at least 20 parents.

    Args:
        images: At least one labeled image. Their order does not affect the result.

    Returns:
        The state of an album with these images.
    """
    images = sorted(images, key=lambda image: (image.label, image.digest, image.file_digest))
    features = np.stack([image.features for image in images])
    labels = np.searchsorted(get_class_names(images), [image.label for image in images])
    indices_by_class = group_indices_by_value(labels)
    class_means = np.stack([features[indices].mean(axis=0) for indices in indices_by_class])
    parent_indices = np.concatenate(
        [
            np.tile(indices, math.ceil(_MIN_PARENTS_PER_CLASS / len(indices)))
            for indices in indices_by_class
        ]
    )

    antibodies = [features.astype(np.float16)]
    antibody_classes = [labels]
    for start in range(0, len(parent_indices), _PARENT_BATCH_SIZE):
        # The last batch is padded, so that every batch uses the same compiled program.
        positions = start + np.arange(_PARENT_BATCH_SIZE)
        is_padding = positions >= len(parent_indices)
        batch_indices = parent_indices.take(positions, mode="clip")
        batch_labels = labels[batch_indices]
        clones, survives = _generate_album_clones(
            jax.random.key(start), features[batch_indices], class_means[batch_labels]
        )
        is_kept = np.asarray(survives) & ~is_padding
        antibodies.append(np.asarray(clones)[is_kept].astype(np.float16))
        antibody_classes.append(np.broadcast_to(batch_labels, is_kept.shape)[is_kept])
    return AlbumState(
        images=images,
        antibodies=np.concatenate(antibodies),
        antibody_classes=np.concatenate(antibody_classes),
        threshold=_fit_match_threshold(features, labels),
    )


def _fit_match_threshold(features: np.ndarray, labels: np.ndarray) -> float:
    """Return the affinity that nearly every image has with a non-duplicate of the same class."""
    indices = np.random.RandomState(0).permutation(len(labels))[:_MAX_THRESHOLD_SAMPLES]
    affinities = features[indices] @ features.T
    is_candidate = (labels[indices, None] == labels) & (affinities < _DUPLICATE_AFFINITY)
    nearest_affinities = affinities.max(axis=-1, where=is_candidate, initial=-1)
    nearest_affinities = nearest_affinities[is_candidate.any(axis=-1)]
    # Two images that are each other's nearest neighbor count as one sample.
    distinct_affinities = np.unique(nearest_affinities.round(5))
    if len(distinct_affinities) < _MIN_THRESHOLD_SAMPLES:
        return _DEFAULT_THRESHOLD
    return fit_familiarity_threshold(distinct_affinities)


def match_features(state: AlbumState, features: np.ndarray, threshold: float) -> MatchResult:
    """Classify feature vectors by an album's antibodies.

    Args:
        state: The album.
        features: Feature vectors of shape (N, D).
        threshold: The minimum affinity of a match, in [0, 1].

    Returns:
        For each vector, its index into `state.class_names` or -1 if nothing matches, its match
        count and its avidity.
    """
    return classify_features(
        features,
        state.antibodies,
        state.antibody_classes,
        len(state.class_names),
        threshold=threshold,
        distance_tolerance=_MATCH_TOLERANCE,
    )
