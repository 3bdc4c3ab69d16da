import numpy as np
import pytest

import icnjax
from icnjax.errors import UsageError


def test_evaluate_matches_numpy_metrics(trained_run_directory, digit_arrays):
    classifier = icnjax.load(trained_run_directory)
    images = digit_arrays["test_images"].astype(np.float32) / 255
    noise = np.random.default_rng(0).random((150, 8, 8, 1), np.float32)
    results = icnjax.evaluate(
        trained_run_directory, unfamiliar={"images": noise, "labels": np.zeros(150)}
    )

    is_correct = np.argmax(classifier.logits(images), -1) == digit_arrays["test_labels"]
    assert results["images"] == 797
    assert results["accuracy"] == pytest.approx(is_correct.mean())
    test_scores = np.asarray(classifier.familiarity(images))
    noise_scores = np.asarray(classifier.familiarity(noise))
    expected_auroc = (test_scores[:, None] > noise_scores).mean()
    assert results["unfamiliar_auroc"] == pytest.approx(expected_auroc, abs=1e-4)


def test_evaluate_matches_classes_by_name(trained_run_directory, digit_arrays):
    is_selected = digit_arrays["test_labels"] >= 7
    data = {
        "images": digit_arrays["test_images"][is_selected],
        "labels": digit_arrays["test_labels"][is_selected],
    }
    assert icnjax.evaluate(trained_run_directory, data=data)["accuracy"] > 0.6
    with pytest.raises(UsageError, match="not among the classes"):
        icnjax.evaluate(trained_run_directory, data=data | {"labels": data["labels"] + 1})
