"""Negatives from boosting: Tu, Learning Generative Models via Discriminative Approaches (2007).

Each round boosts decision stumps on Haar features to separate a class from the previous round's
samples. The rounds' log odds sum to the model's log density, which Metropolis chains then sample.
"""

from typing import NamedTuple

import numpy as np
from sklearn.ensemble import GradientBoostingClassifier

MAX_REAL_IMAGES = 1000
CHAIN_COUNT = 50
STUMPS_PER_ROUND = 20
LEARNING_RATE = 0.2
MAX_PROPOSAL_SIZE = 3


class Stump(NamedTuple):
    """A decision stump, which adds `log_odds` where a feature exceeds `threshold`."""

    feature_index: int
    threshold: float
    log_odds: float


def sample_boxes(
    rng: np.random.Generator, count: int, image_size: int, max_size: int
) -> np.ndarray:
    """Sample masks of random rectangles, as float32 of shape (count, image_size, image_size)."""
    lengths = rng.integers(1, max_size + 1, (2, count, 1))
    offsets = np.arange(image_size) - rng.integers(0, image_size - lengths + 1)
    row_mask, column_mask = (offsets >= 0) & (offsets < lengths)
    return (row_mask[:, :, None] & column_mask[:, None]).astype(np.float32)


def sample_haar_filters(rng: np.random.Generator, count: int, image_size: int) -> np.ndarray:
    """Sample a (pixels, count) matrix: half box sums, and half differences of adjacent boxes."""
    boxes = sample_boxes(rng, count, image_size, max_size=image_size // 4)
    for box in boxes[: count // 2]:
        axis = int(rng.integers(2))
        box_length = np.count_nonzero(box.any(axis=1 - axis))
        box -= np.roll(box, box_length, axis)
    return boxes.reshape(count, -1).T


def fit_stumps(real_features: np.ndarray, sample_features: np.ndarray, seed: int) -> list[Stump]:
    """Boost stumps that separate real images from samples, with both classes weighted equally."""
    real_count, sample_count = len(real_features), len(sample_features)
    is_real = np.arange(real_count + sample_count) < real_count
    classifier = GradientBoostingClassifier(
        n_estimators=STUMPS_PER_ROUND,
        learning_rate=LEARNING_RATE,
        max_depth=1,
        max_features=0.1,
        random_state=seed,
    )
    classifier.fit(
        np.concatenate([real_features, sample_features]),
        is_real,
        sample_weight=np.where(is_real, sample_count, real_count),
    )
    stumps = []
    for estimator in classifier.estimators_[:, 0]:
        tree = estimator.tree_
        if tree.node_count == 3:  # Otherwise the tree is a single leaf.
            _, left_value, right_value = tree.value
            log_odds = LEARNING_RATE * (right_value - left_value).item()
            stumps.append(Stump(tree.feature[0], tree.threshold[0], log_odds))
    return stumps


def generate_negatives(
    seed: int, real_images: np.ndarray, sample_count: int, *, is_full_size: bool
) -> np.ndarray:
    """Generate float32 negatives in [0, 1] from the square, grayscale uint8 images of one class."""
    rng = np.random.default_rng(seed)
    image_size = real_images.shape[1]
    round_count = 100 if is_full_size else 40
    steps_per_round = 2000 if is_full_size else 300
    filter_count = 2000 if is_full_size else 500

    real_vectors = real_images[:MAX_REAL_IMAGES].reshape(-1, image_size**2).astype(np.float32) / 255
    real_intensities = real_vectors.ravel()
    filters = sample_haar_filters(rng, filter_count, image_size)
    samples = rng.choice(real_intensities, (CHAIN_COUNT, image_size**2))
    stumps: list[Stump] = []
    samples_by_round = []
    for round_index in range(round_count):
        stumps += fit_stumps(real_vectors @ filters, samples @ filters, seed=round_index)
        feature_indices = np.array([stump.feature_index for stump in stumps])
        thresholds = np.array([stump.threshold for stump in stumps])
        log_odds = np.array([stump.log_odds for stump in stumps])
        log_density = np.full(CHAIN_COUNT, -np.inf)
        for _ in range(steps_per_round):
            # A proposal fills a small box with the intensity of a random real pixel.
            masks = sample_boxes(rng, CHAIN_COUNT, image_size, MAX_PROPOSAL_SIZE)
            intensities = rng.choice(real_intensities, (CHAIN_COUNT, 1))
            proposals = np.where(masks.reshape(CHAIN_COUNT, -1), intensities, samples)
            exceeds_threshold = (proposals @ filters)[:, feature_indices] > thresholds
            proposal_log_density = exceeds_threshold @ log_odds
            is_accepted = proposal_log_density - log_density > np.log(rng.random(CHAIN_COUNT))
            samples = np.where(is_accepted[:, None], proposals, samples)
            log_density = np.where(is_accepted, proposal_log_density, log_density)
        samples_by_round.append(samples)
    burn_in_rounds = round_count // 4
    candidates = np.concatenate(samples_by_round[burn_in_rounds:])
    return rng.choice(candidates, sample_count, replace=False).reshape(-1, *real_images.shape[1:])
