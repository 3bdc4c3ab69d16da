import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax

from icnjax import tasks
from icnjax.tasks.classification import fit_decision_threshold

LOGITS = np.array([[1.0, -2.0, 0.5]], np.float32)
TARGETS = np.array([[0.0, 0.0, 1.0]], np.float32)


def test_softmax_loss_matches_scipy():
    assert tasks.softmax(3).loss(LOGITS, TARGETS) == pytest.approx(-log_softmax(LOGITS[0])[2])


def test_one_vs_all_loss_matches_scipy():
    expected = -np.log(expit([-1.0, 2.0, 0.5])).sum()
    assert tasks.one_vs_all(3).loss(LOGITS, TARGETS) == pytest.approx(expected)


def test_binary_loss_matches_scipy():
    losses = tasks.binary(2).loss(
        np.array([[-5, 0.7], [-5, 0.7]], np.float32), np.eye(2, dtype=np.float32)
    )
    np.testing.assert_allclose(losses, -np.log(expit([-0.7, 0.7])), rtol=1e-6)


@pytest.mark.parametrize("separation", [1, 300])
def test_fit_decision_threshold_minimizes_the_binary_loss(separation):
    rng = np.random.default_rng(0)
    is_positive = np.arange(50) < 20
    weights = rng.uniform(1, 3, 50)
    logits = rng.normal(-4, 1, 50) + np.where(is_positive, separation, 0)

    def compute_log_loss(threshold):
        negative_margins = np.where(is_positive, threshold - logits, logits - threshold)
        return np.log(weights @ np.logaddexp(0, negative_margins))

    expected = minimize_scalar(compute_log_loss, bounds=(-10, separation), method="bounded").x
    threshold = fit_decision_threshold(logits, is_positive, weights)
    assert float(threshold) == pytest.approx(expected, abs=0.01)
