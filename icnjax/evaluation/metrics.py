"""Classification and out-of-distribution detection metrics."""

from collections.abc import Sequence

import numpy as np

_Z_SCORE_95 = 1.96


def compute_classification_metrics(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Compute the metrics that are comparable across all tasks and methods.

    Args:
        logits: Logits of shape (N, classes).
        labels: Class indices of shape (N,).

    Returns:
        `accuracy`, `balanced_accuracy` (the mean recall of the classes that have images) and
        `loss` (the mean softmax cross-entropy).
    """
    losses = np.logaddexp.reduce(logits, axis=-1) - logits[np.arange(len(labels)), labels]
    correct_counts, class_sizes = _count_correct_by_class(logits.argmax(axis=-1), labels)
    is_present = class_sizes > 0
    return {
        "accuracy": float(correct_counts.sum() / len(labels)),
        "balanced_accuracy": float((correct_counts[is_present] / class_sizes[is_present]).mean()),
        "loss": float(losses.mean()),
    }


def compute_class_recalls(
    predictions: np.ndarray, labels: np.ndarray, class_names: Sequence[str]
) -> dict[str, dict[str, float]]:
    """Compute the recall of each class that has images.

    Args:
        predictions: Predicted class indices of shape (N,).
        labels: True class indices of shape (N,).
        class_names: The name of each class index.

    Returns:
        For each class name: its number of `images`, the number of correct predictions (`right`)
        and their ratio (`recall`).
    """
    correct_counts, class_sizes = _count_correct_by_class(predictions, labels)
    return {
        name: {"images": int(size), "right": int(correct), "recall": float(correct / size)}
        for name, correct, size in zip(class_names, correct_counts, class_sizes, strict=False)
        if size > 0
    }


def compute_wilson_interval(accuracy: float, trial_count: int) -> list[float]:
    """Compute the 95% score interval of a proportion (Wilson, 1927).

    Args:
        accuracy: The observed proportion, in [0, 1].
        trial_count: The number of independent trials. `accuracy * trial_count` need not be an
            integer.

    Returns:
        The lower and the upper bound.
    """
    correction = _Z_SCORE_95**2 / trial_count
    center = accuracy + correction / 2
    half_width = np.sqrt(correction * accuracy * (1 - accuracy) + correction**2 / 4)
    return [
        float((center - half_width) / (1 + correction)),
        float((center + half_width) / (1 + correction)),
    ]


def compute_auroc(in_distribution_scores: np.ndarray, ood_scores: np.ndarray) -> float:
    """Compute the area under the ROC curve of out-of-distribution detection.

    Args:
        in_distribution_scores: The familiarity of in-distribution images, of shape (N,).
        ood_scores: The familiarity of out-of-distribution images, of shape (M,).

    Returns:
        The probability that an in-distribution image scores higher than an out-of-distribution
        image.
    """
    from sklearn.metrics import roc_auc_score  # Imported lazily, because it is slow to import.

    scores = np.concatenate([in_distribution_scores, ood_scores])
    is_in_distribution = np.arange(len(scores)) < len(in_distribution_scores)
    return float(roc_auc_score(is_in_distribution, scores))


def _count_correct_by_class(
    predictions: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the correct predictions and the images of each class, up to the largest label."""
    class_sizes = np.bincount(labels)
    correct_counts = np.bincount(labels[predictions == labels], minlength=len(class_sizes))
    return correct_counts, class_sizes
