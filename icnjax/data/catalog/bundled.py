"""Two small datasets that need no download."""

import numpy as np

from icnjax.data.arrays import LabeledImages
from icnjax.ops import convert_to_uint8

DIGIT_NAMES = tuple("0123456789")

_DIGITS_TRAIN_SIZE = 1000
_DIGITS_MAX_VALUE = 16


def load_digits_split(split: str) -> LabeledImages:
    """Load a fixed split of scikit-learn's copy of the UCI optical digits.

    Args:
        split: "train" for 1,000 images, or "test" for the other 797.

    Returns:
        uint8 images of shape (N, 8, 8, 1), in ten classes.
    """
    from sklearn.datasets import load_digits  # Slow to import, and only needed here.

    digits = load_digits()
    examples = LabeledImages(
        images=convert_to_uint8(digits.images[..., None] / _DIGITS_MAX_VALUE),
        labels=digits.target.astype(np.int32),
        class_names=DIGIT_NAMES,
    )
    order = np.random.RandomState(0).permutation(len(digits.target))
    if split == "train":
        return examples.select(order[:_DIGITS_TRAIN_SIZE])
    return examples.select(order[_DIGITS_TRAIN_SIZE:])


def generate_toy_split(split: str) -> LabeledImages:
    """Generate 2D points: positives on an arc, and negatives on only one side of it.

    Args:
        split: "train" for 100 points per class, or "test" for 500.

    Returns:
        The points as float32 images of shape (N, 1, 1, 2), with values in [0, 1].
    """
    points_per_class = 100 if split == "train" else 500
    rng = np.random.RandomState(1 if split == "test" else 0)
    angles = rng.uniform(0, np.pi, points_per_class)
    arc = [0.5, 0.47] + 0.22 * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    positives = arc + rng.normal(0, 0.02, (points_per_class, 2))
    negatives = rng.normal([0.5, 0.3], [0.12, 0.05], (points_per_class, 2))
    points = np.concatenate([negatives, positives]).clip(0, 1).astype(np.float32)
    labels = np.repeat(np.arange(2, dtype=np.int32), points_per_class)
    return LabeledImages(points[:, None, None], labels, ("negative", "positive"))
