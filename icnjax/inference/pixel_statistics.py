"""Typicality tests on the pixels, for images that a network's own familiarity score misses.

A network maps a blank or noise image to arbitrary features, and one that was trained on few images
learns only the features that separate its classes. Two statistics do not depend on the network:

- The correlation of adjacent pixels is about 0 for blank and noise images, and high for others.
- The rectilinearity is high if edges are horizontal or vertical, as those of buildings, documents
  and screenshots are, about 0 if they have no preferred orientation, and negative if diagonal.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from icnjax.data.splits import group_indices_by_value
from icnjax.evaluation.calibration import compute_prediction_margin

type PixelBounds = Mapping[str, jax.Array | np.ndarray]
"""The lower and upper bound of each tested statistic. The keys are stored in `classifier.npz`."""

MIN_IMAGE_SIZE = 4
"""The smallest height and width for which the statistics are meaningful."""

_QUANTIZATION_VARIANCE = (1 / 255) ** 2
_MIN_EDGE_MAGNITUDE = 0.03  # The orientation of weaker gradients is mostly compression noise.
_CORRELATION_QUANTILE = 0.03
_CORRELATION_FRACTION = 0.6
_MIN_CORRELATION_MARGIN = 0.1
_RECTILINEARITY_TAIL_PROBABILITY = 0.003
_MIN_RECTILINEARITY_MARGIN = 0.05
# Within the bounds, the limit on the score rises so steeply that it affects almost no image.
_INTERIOR_SLOPE = 100


def compute_neighbor_correlation(images: jax.Array) -> jax.Array:
    """Compute the correlation of horizontally and vertically adjacent pixels.

    Args:
        images: Float images in [0, 1], of shape (N, H, W, C).

    Returns:
        Correlations of the mean over the channels, of shape (N,). They are 0 for blank images.
    """
    gray = images.mean(axis=-1)
    centered = gray - gray.mean(axis=(1, 2), keepdims=True)
    vertical = (centered[:, 1:] * centered[:, :-1]).mean(axis=(1, 2))
    horizontal = (centered[:, :, 1:] * centered[:, :, :-1]).mean(axis=(1, 2))
    variance = jnp.square(centered).mean(axis=(1, 2))
    return (vertical + horizontal) / 2 / (variance + _QUANTIZATION_VARIANCE)


def compute_rectilinearity(images: jax.Array) -> jax.Array:
    """Average cos(4 * angle) over the edges of each image, where angle is an edge's orientation.

    Args:
        images: Float images in [0, 1], of shape (N, H, W, C).

    Returns:
        Values in [-1, 1], of shape (N,): 1 for axis-aligned edges, and -1 for diagonal edges.
    """
    gray = images.mean(axis=-1)
    # The Roberts cross: squared derivatives along the two diagonals.
    diagonal = jnp.square(gray[:, 1:, 1:] - gray[:, :-1, :-1])
    antidiagonal = jnp.square(gray[:, 1:, :-1] - gray[:, :-1, 1:])
    squared_magnitudes = diagonal + antidiagonal
    normalizers = jnp.square(squared_magnitudes + _MIN_EDGE_MAGNITUDE**2)
    weights = jnp.square(squared_magnitudes) / normalizers
    weighted_cosines = 8 * diagonal * antidiagonal / normalizers - weights
    return weighted_cosines.mean(axis=(1, 2)) / (weights.mean(axis=(1, 2)) + 1e-6)


_STATISTICS = {
    "correlation": compute_neighbor_correlation,
    "rectilinearity": compute_rectilinearity,
}


def compute_pixel_statistics(images: jax.Array) -> dict[str, jax.Array]:
    """Compute every statistic.

    Args:
        images: Float images in [0, 1], of shape (N, H, W, C).

    Returns:
        An array of shape (N,) for `correlation` and for `rectilinearity`.
    """
    return {name: compute_statistic(images) for name, compute_statistic in _STATISTICS.items()}


def fit_correlation_bounds(correlations: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fit a lower bound between the training images and the zero of blank and noise images.

    If a class consists of blank or noise images, the bound is negative and accepts them.

    Args:
        correlations: The neighbor correlations of training images, of shape (N,).
        labels: Their class indices, of shape (N,).

    Returns:
        The lower bound, and an upper bound that no image reaches.
    """
    quantile = np.quantile(correlations, _CORRELATION_QUANTILE)
    lowest = min(quantile, _compute_class_medians(correlations, labels).min())
    lower_bound = min(_CORRELATION_FRACTION * lowest, lowest - _MIN_CORRELATION_MARGIN)
    return np.array([lower_bound, 3], np.float32)


def fit_rectilinearity_bounds(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fit Student's prediction interval, widened to include the typical images of every class.

    Args:
        values: The rectilinearity of at least two training images, of shape (N,).
        labels: Their class indices, of shape (N,).

    Returns:
        The lower and the upper bound.
    """
    margin = compute_prediction_margin(values, _RECTILINEARITY_TAIL_PROBABILITY)
    class_medians = _compute_class_medians(values, labels)
    class_margin = max(2 * (values - class_medians).std(), _MIN_RECTILINEARITY_MARGIN)
    lower_bound = min(values.mean() - margin, class_medians.min() - class_margin)
    upper_bound = max(values.mean() + margin, class_medians.max() + class_margin)
    return np.array([lower_bound, upper_bound], np.float32)


def limit_familiarity(
    scores: jax.Array, images: jax.Array, bounds: PixelBounds, threshold: jax.typing.ArrayLike
) -> jax.Array:
    """Lower the scores of images with atypical pixels to below the familiarity threshold.

    The result is continuous in `images`, and differentiable almost everywhere.

    Args:
        scores: The network's familiarity scores, of shape (N,).
        images: Float images in [0, 1], of shape (N, H, W, C).
        bounds: The bounds of the statistics to test.
        threshold: The lowest score of a familiar image.

    Returns:
        Scores of shape (N,). Where a statistic is out of bounds, the score is at most `threshold`
        minus the excess.
    """
    for name, (lower_bound, upper_bound) in bounds.items():
        values = _STATISTICS[name](images)
        margins = jnp.minimum(values - lower_bound, upper_bound - values)
        scores = jnp.minimum(scores, threshold + jnp.maximum(margins, _INTERIOR_SLOPE * margins))
    return scores


def _compute_class_medians(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the median of each value's class, of shape (N,)."""
    medians = np.empty_like(values)
    for indices in group_indices_by_value(labels):
        if len(indices) > 0:
            medians[indices] = np.median(values[indices])
    return medians
