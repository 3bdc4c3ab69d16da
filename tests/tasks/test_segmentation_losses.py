import jax
import numpy as np
import pytest
from scipy import special

from icnjax import tasks

IGNORE_LABEL = 255
CLASS_FREQUENCIES = np.array([0.7, 0.2, 0.1, 0.0])
RNG = np.random.default_rng(0)
LABELS = RNG.choice([0, 1, 2, IGNORE_LABEL], (3, 5, 6))
LABELS[2] = IGNORE_LABEL
IS_LABELED = LABELS != IGNORE_LABEL
TARGETS = np.float32(LABELS[..., None] == np.arange(4))
LOGITS = RNG.normal(0, 2, TARGETS.shape).astype(np.float32)


def compute_reference_loss(loss, logits):
    probabilities = special.softmax(logits[IS_LABELED].astype(float), axis=1)
    targets = np.eye(4)[LABELS[IS_LABELED]]
    cross_entropies = -np.log((probabilities * targets).sum(1))
    intersections = (probabilities * targets).sum(0) / len(logits)
    cardinalities = (probabilities + targets).sum(0) / len(logits)
    terms = {
        "cross_entropy": cross_entropies.mean(),
        "weighted": np.average(cross_entropies, weights=1 / CLASS_FREQUENCIES[LABELS[IS_LABELED]]),
        "dice": 1 - np.mean((2 * intersections + 1) / (cardinalities + 1)),
    }
    return sum(terms[name] for name in loss.split("+"))


@pytest.mark.parametrize("loss", ["cross_entropy", "weighted", "dice", "weighted+dice"])
def test_segmentation_loss_matches_numpy_and_skips_ignored_pixels(loss):
    task = tasks.segmentation(4, loss=loss, class_frequencies=CLASS_FREQUENCIES)
    compute_loss_and_gradient = jax.jit(
        jax.value_and_grad(lambda logits, targets: task.loss(logits, targets).mean())
    )
    value, gradient = jax.device_get(compute_loss_and_gradient(LOGITS, TARGETS))
    assert value == pytest.approx(compute_reference_loss(loss, LOGITS), rel=1e-3)

    step = 1e-4 * np.random.default_rng(1).normal(size=LOGITS.shape)
    central_difference = (
        compute_reference_loss(loss, LOGITS + step) - compute_reference_loss(loss, LOGITS - step)
    ) / 2
    assert (gradient * step).sum() == pytest.approx(central_difference, rel=1e-3)
    assert not gradient[~IS_LABELED].any()

    _, unlabeled_gradient = compute_loss_and_gradient(LOGITS, np.zeros_like(TARGETS))
    assert not np.asarray(unlabeled_gradient).any()


def test_segmentation_accuracy_counts_only_labeled_pixels():
    accuracies = jax.jit(tasks.segmentation(4).accuracy)(LOGITS, TARGETS)
    assert accuracies.mean() == pytest.approx((LOGITS.argmax(-1) == LABELS)[IS_LABELED].mean())
