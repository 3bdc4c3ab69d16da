import numpy as np
import pytest
from scipy import special, stats

from icnjax.evaluation.calibration import (
    compute_calibration_error,
    fit_familiarity_threshold,
    fit_temperature,
)


def test_fit_temperature_recovers_scale_of_overconfident_logits():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (5000, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=-1)
    assert fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.05)


def test_fit_temperature_limits_confidence_after_few_correct_predictions():
    logits = np.tile([[9.0, 0]], (8, 1))
    temperature = fit_temperature(logits, labels=np.zeros(8, int))
    confidence = special.softmax(logits[0] / temperature).max()
    assert confidence == pytest.approx(0.9, rel=1e-3)


@pytest.mark.parametrize("score_count", [4, 20, 1000])
def test_fit_familiarity_threshold_accepts_97_percent_of_new_scores(score_count):
    trials = np.random.default_rng(0).normal(size=(500, score_count))
    thresholds = [fit_familiarity_threshold(scores) for scores in trials]
    assert 0.96 < stats.norm.sf(thresholds).mean() < 0.98


def test_compute_calibration_error_matches_worked_example():
    probabilities = np.array([[0.9, 0.1]] * 4 + [[0.35, 0.65]] * 2)
    logits = np.log(probabilities) + 7
    labels = np.array([0, 0, 0, 1, 1, 1])
    expected = (4 * abs(0.75 - 0.9) + 2 * abs(1 - 0.65)) / 6
    assert compute_calibration_error(logits, labels) == pytest.approx(expected)
