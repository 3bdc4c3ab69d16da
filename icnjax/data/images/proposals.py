"""Proposing pairs of images that may overlap, each with an approximate alignment."""

import itertools

import numpy as np

from icnjax.data.images.keypoints import Keypoints, detect_keypoints
from icnjax.data.images.neighbors import find_neighbors, quantize_descriptors
from icnjax.data.images.registration import Alignments

_BATCH_SIZE = 1024

_MIN_KEYPOINT_SIMILARITY = 0.9
_MAX_MATCHES_PER_PAIR = 8
_SCALE_PRIOR_WEIGHT = 0.005

_WINDOW_MARGINS = (0.02, 0.11, 0.2)  # As fractions of a side.
_WINDOW_FREQUENCY_COUNT = 5
_WINDOW_CANDIDATE_COUNT = 2
_QUERY_BATCH_SIZE = 64


def propose_from_windows(thumbnails: np.ndarray, indices: np.ndarray) -> Alignments:
    """Compare each whole image with a grid of crops of every other image, in O(N^2) time.

    This finds the crops of images with little texture, which have few reliable keypoints.

    Args:
        thumbnails: uint8 of shape (N, S, S).
        indices: The images to compare. There must be at least one.

    Returns:
        The best candidates for each image, which is the first of its pairs.
    """
    images = thumbnails[indices].astype(np.float64)
    spans = np.array([(a, 1 - b) for a, b in itertools.product(_WINDOW_MARGINS, repeat=2)])
    windows = _describe_windows(images, spans)  # (N, spans^2, D)
    # Ordering by window makes the maximum over the windows an elementwise operation.
    database = windows.transpose(2, 1, 0).reshape(windows.shape[-1], -1).astype(np.float32)
    query_spans = np.array([(0, 1), (1, 0)])  # The second one is mirrored.
    queries = _describe_windows(images, query_spans).astype(np.float32)
    # Vertical mirroring is rare, so it is left to the keypoints.
    queries = queries[:, :2].reshape(2 * len(images), -1)

    similarities = np.empty((len(queries), len(images)), np.float32)
    for start in range(0, len(queries), _QUERY_BATCH_SIZE):
        batch = slice(start, start + _QUERY_BATCH_SIZE)
        products = (queries[batch] @ database).reshape(-1, len(spans) ** 2, len(images))
        similarities[batch] = products.max(axis=1)
    similarities = similarities.reshape(len(images), 2, len(images))
    crops = np.arange(len(images))
    similarities[crops, :, crops] = -np.inf
    similarities = similarities.reshape(len(images), -1)

    parts = []
    for _ in range(min(_WINDOW_CANDIDATE_COUNT, len(images) - 1)):
        best = similarities.argmax(axis=1)
        similarities[crops, best] = -np.inf
        parts.append(np.stack([crops, *np.divmod(best, len(images))]))
    crops, is_mirrored, sources = np.hstack([np.zeros((3, 0), int), *parts])
    products = np.einsum("pwd,pd->pw", windows[sources], queries[2 * crops + is_mirrored])
    boxes = spans[np.stack(np.divmod(products.argmax(axis=1), len(spans)), axis=1)]
    boxes[is_mirrored == 1, 1] = boxes[is_mirrored == 1, 1, ::-1]
    pairs = indices[np.stack([crops, sources], axis=1)]
    return Alignments(pairs, scales=boxes[..., 1] - boxes[..., 0], offsets=boxes[..., 0])


def propose_from_keypoints(
    thumbnails: np.ndarray, indices: np.ndarray, candidates_per_image: int
) -> Alignments:
    """Find the image pairs with the most consistent keypoint matches, in O(N log N) time.

    Args:
        thumbnails: uint8 of shape (N, S, S).
        indices: The images to compare, in ascending order. There must be at least one.
        candidates_per_image: The number of best pairs to keep for each image.

    Returns:
        The candidates.
    """
    keypoints = detect_keypoints(thumbnails, indices)
    neighbors = find_neighbors(
        keypoints.descriptors, keypoints.image_indices, 2, _MIN_KEYPOINT_SIMILARITY
    )
    image_pairs = keypoints.image_indices[neighbors.pairs]
    is_flipped = np.not_equal(*keypoints.is_flipped[neighbors.pairs.T])
    # Matches support the same alignment only if they agree on the images and on the mirroring.
    keys = (image_pairs[:, 0] << 32) + (image_pairs[:, 1] << 2) + is_flipped @ [2, 1]
    order = np.lexsort((-neighbors.similarities, keys))
    _, starts, match_counts = np.unique(keys[order], return_index=True, return_counts=True)
    starts, match_counts = starts[match_counts > 1], match_counts[match_counts > 1]

    estimates = []
    slots = np.arange(_MAX_MATCHES_PER_PAIR)
    for batch in np.array_split(np.arange(len(starts)), len(starts) // _BATCH_SIZE + 1):
        is_present = slots < match_counts[batch, None]
        matches = order[starts[batch, None] + slots * is_present]
        weights = is_present / (np.maximum(1 - neighbors.similarities[matches], 0) + 0.02)
        estimates.append(_fit_alignments(keypoints, neighbors.pairs[matches], weights))
    scales, offsets, scores = (np.concatenate(field) for field in zip(*estimates, strict=True))
    pairs = image_pairs[order[starts]]

    # A pair is a candidate if it is among the best pairs of either image.
    ranking = np.lexsort((-scores.repeat(2), pairs.ravel()))
    ranked_images = pairs.ravel()[ranking]
    ranks = np.arange(len(ranking)) - np.searchsorted(ranked_images, ranked_images)
    candidates = np.unique(ranking[ranks < candidates_per_image] // 2)
    return Alignments(pairs, scales, offsets).select(candidates[scores[candidates] > 0])


def _fit_alignments(
    keypoints: Keypoints, matches: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit scales and offsets to the largest consistent subset of each pair's matches.

    Args:
        keypoints: The keypoints of all images.
        matches: Keypoint indices of shape (P, M, 2).
        weights: The quality of each match, or 0 for padding; shape (P, M).

    Returns:
        Scales and offsets of shape (P, 2), and scores of shape (P,). The score is 0 if no two
        matches are consistent.
    """
    first, second = matches[..., 0], matches[..., 1]
    signs = np.where(keypoints.is_flipped[first[:, 0]] == keypoints.is_flipped[second[:, 0]], 1, -1)
    sources, targets = keypoints.positions[first], keypoints.positions[second] * signs[:, None]
    ratios = keypoints.sigmas[second] / keypoints.sigmas[first]

    # Each match predicts the others. The error of its scale grows with their distance.
    source_steps = (sources[:, None] - sources[:, :, None]) * ratios[:, :, None, None]
    errors = np.abs(targets[:, None] - targets[:, :, None] - source_steps)
    is_within = errors < 0.03 + 0.35 * np.abs(source_steps)
    supports = (is_within[..., 0] & is_within[..., 1]) * weights[:, None] * (weights > 0)[..., None]
    weights = supports[np.arange(len(matches)), supports.sum(axis=2).argmax(axis=1)]
    scores = weights.sum(axis=1) * (np.count_nonzero(weights, axis=1) > 1)

    fractions = (weights / weights.sum(axis=1, keepdims=True))[..., None]
    source_means, target_means = (fractions * sources).sum(1), (fractions * targets).sum(1)
    deviations = sources - source_means[:, None]
    prior = _SCALE_PRIOR_WEIGHT * (fractions * ratios[..., None]).sum(axis=1)
    scales = ((fractions * deviations * targets).sum(axis=1) + prior) / (
        (fractions * deviations**2).sum(axis=1) + _SCALE_PRIOR_WEIGHT
    )
    return signs * scales, signs * (target_means - scales * source_means), scores


def _describe_windows(images: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Describe the window of each pair of a row span and a column span by its lowest frequencies.

    Args:
        images: Floats of shape (N, S, S).
        spans: The start and stop of W spans, as fractions of a side; shape (W, 2).

    Returns:
        int8 descriptors of shape (N, W * W, D).
    """
    size, count = images.shape[-1], _WINDOW_FREQUENCY_COUNT
    starts, stops = spans.T[..., None, None]
    positions = ((np.arange(size) + 0.5) / size - starts) / (stops - starts)
    frequencies = np.arange(count)[:, None]
    is_inside = (positions > 0) & (positions < 1)
    bases = np.cos(np.pi * frequencies * positions) * is_inside
    # Without a constant component, the bases ignore the brightness of the window.
    bases[:, 1:] -= is_inside * bases[:, 1:].mean(axis=-1, keepdims=True, where=is_inside)
    bases = bases.reshape(-1, size)
    coefficients = (bases @ images @ bases.T).reshape(-1, len(spans), count, len(spans), count)
    weighted = coefficients.swapaxes(2, 3) * np.hypot(frequencies, frequencies.T)
    return quantize_descriptors(weighted.reshape(len(images), -1, count**2)[..., 1:])
