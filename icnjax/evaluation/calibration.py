"""Calibration of confidence and of the familiarity threshold on held-out images."""

import numpy as np

_FALSE_REJECTION_RATE = 0.03
"""The target fraction of in-distribution images that fall below the familiarity threshold."""

_MIN_EMPIRICAL_QUANTILE_COUNT = 100
_CONFIDENCE_BIN_COUNT = 15
_LOG_TEMPERATURE_BOUNDS = (-7, 7)


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Fit temperature scaling (Guo et al., 2017).

    The targets are smoothed as in Platt (1999), so N correct predictions yield a confidence of
    about (N + 1) / (N + 2) instead of 1.

    Args:
        logits: Held-out logits of shape (N, classes).
        labels: Class indices of shape (N,).

    Returns:
        The positive divisor of the logits that minimizes the cross-entropy.
    """
    from scipy import optimize, special  # Imported lazily, because it is slow to import.

    image_count, class_count = logits.shape
    targets = np.full(logits.shape, 1 / (image_count + 2) / (class_count - 1))
    targets[np.arange(image_count), labels] = (image_count + 1) / (image_count + 2)

    def compute_loss(log_temperature: float) -> float:
        log_probabilities = special.log_softmax(logits / np.exp(log_temperature), axis=-1)
        return -(targets * log_probabilities).sum()

    result = optimize.minimize_scalar(compute_loss, bounds=_LOG_TEMPERATURE_BOUNDS)
    return float(np.exp(result.x))


def compute_calibration_error(logits: np.ndarray, labels: np.ndarray) -> float:
    """Compute the expected calibration error (Naeini et al., 2015) with 15 equal-width bins.

    Args:
        logits: Logits of shape (N, classes), already divided by any temperature.
        labels: Class indices of shape (N,).

    Returns:
        The absolute difference between accuracy and mean confidence in each bin, averaged with
        the bins' sizes as weights. It lies in [0, 1].
    """
    confidences = np.exp(logits.max(axis=-1) - np.logaddexp.reduce(logits, axis=-1))
    bin_indices = np.ceil(confidences * _CONFIDENCE_BIN_COUNT).astype(int)
    accuracies = (logits.argmax(axis=-1) == labels).astype(confidences.dtype)
    bin_differences = np.bincount(bin_indices, weights=accuracies - confidences)
    return float(np.abs(bin_differences).sum() / len(labels))


def fit_familiarity_threshold(familiarity: np.ndarray) -> float:
    """Estimate the score that 97% of new in-distribution images reach.

    Args:
        familiarity: Scores of held-out in-distribution images, of shape (N,).

    Returns:
        The 3% quantile or, for 1 < N < 100, Student's one-sided prediction bound if that is lower.
    """
    quantile = float(np.quantile(familiarity, _FALSE_REJECTION_RATE))
    if not 1 < len(familiarity) < _MIN_EMPIRICAL_QUANTILE_COUNT:
        return quantile
    # A small sample does not cover the tail of the distribution.
    margin = compute_prediction_margin(familiarity, _FALSE_REJECTION_RATE)
    return min(float(familiarity.mean()) - margin, quantile)


def compute_prediction_margin(values: np.ndarray, tail_probability: float) -> float:
    """Compute the distance from the mean of a normal sample to Student's prediction bound.

    Args:
        values: At least two values, of shape (N,).
        tail_probability: The probability that a new value lies beyond the bound, below 0.5.

    Returns:
        The non-negative distance.
    """
    from scipy import special  # Imported lazily, because it is slow to import.

    prediction_stddev = values.std(ddof=1) * np.sqrt(1 + 1 / len(values))
    return float(-special.stdtrit(len(values) - 1, tail_probability) * prediction_stddev)


def compute_nearest_neighbor_similarities(unit_vectors: np.ndarray) -> np.ndarray:
    """Find each vector's highest cosine similarity to another vector.

    Args:
        unit_vectors: L2-normalized vectors of shape (N, D).

    Returns:
        Similarities of shape (N,).
    """
    # Subtracting 2 lowers each self-similarity to -1, the minimum.
    similarities = unit_vectors @ unit_vectors.T - 2 * np.eye(len(unit_vectors))
    return similarities.max(axis=-1)
