import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import balanced_accuracy_score

from icnjax.evaluation.metrics import (
    compute_class_recalls,
    compute_classification_metrics,
    compute_wilson_interval,
)


def test_class_metrics_match_scikit_learn_on_imbalanced_labels():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(90, 3))
    labels = rng.choice(3, 90, p=[0.8, 0.1, 0.1])
    predictions = logits.argmax(axis=-1)
    metrics = compute_classification_metrics(logits, labels)
    expected = balanced_accuracy_score(labels, predictions)
    assert metrics["balanced_accuracy"] == pytest.approx(expected)
    recalls = compute_class_recalls(predictions, labels, ("a", "b", "c"))
    assert recalls["b"]["right"] == np.count_nonzero(predictions[labels == 1] == 1)


def test_compute_wilson_interval_matches_scipy():
    expected = stats.binomtest(17, 20).proportion_ci(method="wilson")
    np.testing.assert_allclose(compute_wilson_interval(0.85, 20), expected, atol=1e-4)
