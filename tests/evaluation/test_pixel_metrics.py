import numpy as np
import pytest
from scipy import special
from sklearn.metrics import average_precision_score, jaccard_score

from icnjax.data import LabeledImages
from icnjax.data.segmentation.label_map import IGNORE_LABEL
from icnjax.evaluation.pixel_metrics import make_pixel_counter

CLASS_NAMES = ("a", "b", "c", "absent")


def convert_to_logits(scale, images):
    return scale * (images - 0.5)


@pytest.fixture(scope="module")
def count_pixels():
    return make_pixel_counter(convert_to_logits)


@pytest.fixture(scope="module")
def split():
    """Images with one noisy channel per class. There are more than fit in one batch."""
    rng = np.random.default_rng(0)
    labels = rng.choice([0, 1, 2, IGNORE_LABEL], (131, 12, 10), p=[0.6, 0.25, 0.05, 0.1])
    signal = np.where(labels[..., None] == np.arange(len(CLASS_NAMES)), 0.3, 0)
    images = 0.7 * rng.random(signal.shape) + signal
    return LabeledImages(images.astype(np.float32), labels.astype(np.uint8), CLASS_NAMES)


@pytest.mark.parametrize("scale", [0.3, 10.0, 200.0])
def test_pixel_metrics_match_scikit_learn(count_pixels, split, scale):
    counts = count_pixels(np.float32(scale), split)
    is_labeled = split.labels != IGNORE_LABEL
    labels = split.labels[is_labeled]
    logits = convert_to_logits(scale, split.images[is_labeled].astype(float))
    predictions = logits.argmax(axis=1)

    class_metrics = counts.compute_class_metrics(CLASS_NAMES)
    curves = counts.compute_precision_curves()
    assert list(class_metrics) == ["a", "b", "c"]
    assert np.isnan(curves[CLASS_NAMES.index("absent")]).all()
    for label, metrics in enumerate(class_metrics.values()):
        is_positive = labels == label
        log_odds = logits[:, label] - special.logsumexp(np.delete(logits, label, axis=1), axis=1)
        expected = {
            "pixels": is_positive.sum(),
            "ap": average_precision_score(is_positive, logits[:, label]),
            "ap_softmax": average_precision_score(is_positive, log_odds),
            "iou": jaccard_score(is_positive, predictions == label),
        }
        assert metrics == pytest.approx(expected, abs=2e-3)
        assert curves[label].mean() == pytest.approx(metrics["ap"], abs=0.01)

    summary = counts.compute_metrics()
    mean_ap = np.mean([metrics["ap"] for metrics in class_metrics.values()])
    assert summary["map"] == pytest.approx(mean_ap)
    assert summary["accuracy"] == pytest.approx((predictions == labels).mean())
    losses = -special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
    assert summary["loss"] == pytest.approx(losses.mean(), rel=1e-4)
