"""Segmentation metrics over any number of pixels, computed from fixed-size histograms.

Exact average precision requires sorting all pixels. Here scores are counted in bins with a
relative width of 0.05%, and the pixels in one bin are treated as tied.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from icnjax import devices
from icnjax.data import LabeledImages
from icnjax.data.segmentation.label_map import IGNORE_LABEL
from icnjax.devices import PyTree
from icnjax.memory import get_device_batch_size
from icnjax.ops.dtypes import convert_to_float

type PixelCounter = Callable[[PyTree, LabeledImages], PixelCounts]

# Bins are uniform in arcsinh(score / _LINEAR_RANGE): linear near zero, and logarithmic elsewhere.
_BIN_COUNT = 2**16
_BINS_PER_LOG_UNIT = 2048
_LINEAR_RANGE = 1 / 64
_CURVE_POINT_COUNT = 201


class PixelCounts(NamedTuple):
    """Statistics of labeled pixels, which are additive over batches.

    Attributes:
        score_histograms: Pixel counts of shape (2, classes, 2, bins). The axes are the score type
            (raw logit, softmax), the scored class, the true class (another, the scored one), and
            the score bin.
        confusion: Pixel counts of shape (true classes, predicted classes).
        loss: The sum of the softmax cross-entropy over all pixels.
    """

    score_histograms: np.ndarray | jax.Array
    confusion: np.ndarray | jax.Array
    loss: np.ndarray | jax.Array

    def compute_average_precisions(self) -> np.ndarray:
        """Compute each class's average precision, by scikit-learn's definition.

        Returns:
            An array of shape (2, classes), for ranking by raw logit and by softmax. A class
            without pixels has NaN.
        """
        precisions, recalls = self._compute_precisions_and_recalls()
        return (precisions * np.diff(recalls, prepend=0)).sum(axis=-1)

    def compute_precision_curves(self) -> np.ndarray:
        """Compute each class's precision-recall curve, ranking by raw logit.

        Returns:
            Precisions of shape (classes, 201), at evenly spaced recalls from 0 to 1. A class
            without pixels has NaN.
        """
        (raw_precisions, _), (raw_recalls, _) = self._compute_precisions_and_recalls()
        recall_grid = np.linspace(0, 1, _CURVE_POINT_COUNT).clip(min=1e-3)
        curves = np.full((len(raw_precisions), _CURVE_POINT_COUNT), np.nan)
        for label in np.flatnonzero(self.confusion.sum(axis=1)):
            threshold_indices = np.searchsorted(raw_recalls[label], recall_grid)
            curves[label] = raw_precisions[label, threshold_indices]
        return curves

    def compute_iou(self) -> np.ndarray:
        """Compute each class's intersection over union.

        Returns:
            An array of shape (classes,). A class that is neither present nor predicted has NaN.
        """
        confusion = np.asarray(self.confusion)
        intersections = np.diag(confusion)
        unions = confusion.sum(axis=0) + confusion.sum(axis=1) - intersections
        return _divide_or_nan(intersections, unions)

    def compute_metrics(self) -> dict[str, float]:
        """Compute the summary metrics.

        Returns:
            `map` (mean average precision by raw logit), `map_softmax` and `iou`, averaged over
            the classes that have pixels, and `accuracy` and `loss`, averaged over pixels.
        """
        class_sizes = np.asarray(self.confusion).sum(axis=1)
        is_present = class_sizes > 0
        raw_map, softmax_map = self.compute_average_precisions()[:, is_present].mean(axis=-1)
        return {
            "map": float(raw_map),
            "map_softmax": float(softmax_map),
            "iou": float(self.compute_iou()[is_present].mean()),
            "accuracy": float(np.trace(self.confusion) / class_sizes.sum()),
            "loss": float(self.loss / class_sizes.sum()),
        }

    def compute_class_metrics(self, class_names: Sequence[str]) -> dict[str, dict[str, float]]:
        """Compute the metrics of each class that has pixels.

        Args:
            class_names: The name of each class index.

        Returns:
            For each class name: its number of `pixels`, `ap`, `ap_softmax` and `iou`.
        """
        class_sizes = self.confusion.sum(axis=1)
        raw_aps, softmax_aps = self.compute_average_precisions()
        ious = self.compute_iou()
        return {
            name: {
                "pixels": int(class_sizes[label]),
                "ap": float(raw_aps[label]),
                "ap_softmax": float(softmax_aps[label]),
                "iou": float(ious[label]),
            }
            for label, name in enumerate(class_names)
            if class_sizes[label] > 0
        }

    def _compute_precisions_and_recalls(self) -> tuple[np.ndarray, np.ndarray]:
        """Return arrays of shape (2, classes, bins), ordered by decreasing threshold."""
        counts_above_threshold = np.asarray(self.score_histograms)[..., ::-1].cumsum(axis=-1)
        false_positives, true_positives = np.moveaxis(counts_above_threshold, 2, 0)
        precisions = true_positives / np.maximum(true_positives + false_positives, 1)
        recalls = _divide_or_nan(true_positives, true_positives[..., -1:])
        return precisions, recalls


def count_pixels(logits: jax.Array, labels: jax.Array) -> PixelCounts:
    """Compute the statistics of one batch.

    Args:
        logits: Logits of shape (N, H, W, classes).
        labels: Class indices of shape (N, H, W). Pixels with `IGNORE_LABEL` are excluded.

    Returns:
        int32 counts and the summed loss.
    """
    class_count = logits.shape[-1]
    logits = logits.reshape(-1, class_count).T  # (classes, pixels)
    labels = labels.ravel().astype(jnp.int32)
    is_true_class = jnp.arange(class_count)[:, None] == labels

    def compute_histogram(flat_indices: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        size = math.prod(shape)
        # An ignored pixel gets an out-of-bounds index, which the scatter drops.
        flat_indices = jnp.where(labels != IGNORE_LABEL, flat_indices, size).ravel()
        return jnp.zeros(size, jnp.int32).at[flat_indices].add(1, mode="drop").reshape(shape)

    scores = jnp.stack([logits, _compute_log_odds(logits)])
    bin_positions = jnp.arcsinh(scores / _LINEAR_RANGE) * _BINS_PER_LOG_UNIT + _BIN_COUNT / 2
    bin_indices = bin_positions.clip(0, _BIN_COUNT - 1).astype(jnp.int32)
    score_indices = jnp.arange(2 * class_count).reshape(2, class_count, 1)
    histogram_indices = 2 * score_indices + is_true_class.astype(jnp.int32)
    return PixelCounts(
        score_histograms=compute_histogram(
            histogram_indices * _BIN_COUNT + bin_indices, (2, class_count, 2, _BIN_COUNT)
        ),
        confusion=compute_histogram(
            labels * class_count + logits.argmax(axis=0), (class_count, class_count)
        ),
        loss=-jax.nn.log_softmax(logits, axis=0).sum(where=is_true_class),
    )


def make_pixel_counter(logits_fn: Callable[[PyTree, jax.Array], jax.Array]) -> PixelCounter:
    """Parallelize `count_pixels` over a split of any size, with one compilation.

    Args:
        logits_fn: Maps variables and float images to logits of shape (N, H, W, classes).

    Returns:
        A function of the variables and a split that returns the total counts as float64 arrays.
    """

    @devices.parallelize
    def count_batch(variables: PyTree, images: jax.Array, labels: jax.Array) -> PixelCounts:
        device_images, device_labels = devices.share((images, labels))
        logits = logits_fn(variables, convert_to_float(device_images))
        return devices.sum_across_devices(count_pixels(logits, device_labels))

    def count_split(variables: PyTree, split: LabeledImages) -> PixelCounts:
        variables = devices.replicate(variables)
        image_count = len(split.labels)
        batch_size = get_device_batch_size(split.images.shape[1:]) * devices.get_device_count()
        zero = np.zeros((), np.float64)  # int32 totals would overflow.
        totals = PixelCounts(score_histograms=zero, confusion=zero, loss=zero)
        for start in range(0, image_count, batch_size):
            # The last batch is padded with copies of the last image, whose pixels are ignored.
            indices = np.arange(start, start + batch_size)
            images = np.take(split.images, indices, axis=0, mode="clip")
            labels = np.take(split.labels, indices, axis=0, mode="clip")
            labels[indices >= image_count] = IGNORE_LABEL
            counts = jax.device_get(count_batch(variables, images, labels))
            totals = jax.tree.map(np.add, totals, counts)
        return totals

    return count_split


def _compute_log_odds(logits: jax.Array) -> jax.Array:
    """Compute the log odds of the softmax over axis 0.

    They rank pixels as the softmax does, but separate probabilities that would round to 1.
    """
    is_top = jnp.arange(len(logits))[:, None] == logits.argmax(axis=0)
    top_logits = logits.max(axis=0)
    logsumexp_without_top = jax.nn.logsumexp(logits, axis=0, where=~is_top)
    # The summed exponentials of all classes except the top one and the scored one, over the top.
    remainders = jnp.exp(logsumexp_without_top - top_logits) - jnp.exp(logits - top_logits)
    logsumexp_without_class = jnp.log1p(jnp.maximum(remainders, 0)) + top_logits
    return logits - jnp.where(is_top, logsumexp_without_top, logsumexp_without_class)


def _divide_or_nan(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    return numerators / np.where(denominators > 0, denominators, np.nan)
