"""Detection of divergence, failure to learn and the early stopping point from a run's metrics."""

import math
from collections.abc import Mapping

from icnjax.storage.run_directory import History

MAX_LOSS = 1e4
"""A round whose mean loss exceeds this has diverged."""

_MIN_ERROR_REDUCTION = 0.1
"""The fraction of the baseline's errors that training must remove to avoid a warning."""


def find_divergence_cause(metrics: Mapping[str, float]) -> str | None:
    """Check whether a round has diverged and must be discarded.

    Args:
        metrics: The round's metrics so far, including `loss`.

    Returns:
        A clause that names the non-finite metric or the excessive loss, or None if there is none.
    """
    for name, value in metrics.items():
        if not math.isfinite(value):
            return f"{name} became {value}"
    if metrics["loss"] > MAX_LOSS:
        return f"the loss rose to {metrics['loss']:.3g}"
    return None


def build_learning_warnings(history: History, baseline_accuracy: float) -> list[str]:
    """Warn if the final training accuracy is barely above the baseline.

    Args:
        history: The metrics of each round. It must not be empty.
        baseline_accuracy: The accuracy of always predicting the most frequent class.

    Returns:
        A list with one warning, or an empty list.
    """
    accuracy = history[-1]["train_accuracy"]
    if accuracy > baseline_accuracy + _MIN_ERROR_REDUCTION * (1 - baseline_accuracy):
        return []
    return [
        f"The network has not learned: its training accuracy is {accuracy:.1%}, and predicting "
        f"the most frequent class gives {baseline_accuracy:.1%}. Train for longer, or change "
        "optimizer.learning_rate."
    ]


def find_best_round(history: History) -> int:
    """Find the round with the highest validation accuracy, or mean AP in segmentation.

    Args:
        history: The metrics of each round, including validation metrics. It must not be empty.

    Returns:
        The round number, counted from 1. The lower validation loss breaks a tie.
    """
    score_name = "validation_map" if "validation_map" in history[0] else "validation_accuracy"
    best = max(history, key=lambda metrics: (metrics[score_name], -metrics["validation_loss"]))
    return best["round"]


def should_stop_early(history: History, patience: int) -> bool:
    """Apply the early stopping rule.

    Args:
        history: The metrics of each completed round.
        patience: The allowed number of rounds without improvement. 0 disables early stopping.

    Returns:
        Whether at least `patience` rounds have been completed since the best one.
    """
    if patience == 0 or not history:
        return False
    return len(history) - find_best_round(history) >= patience
