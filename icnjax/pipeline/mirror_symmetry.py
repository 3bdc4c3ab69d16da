"""A statistical test of whether horizontal flips keep the training images within their classes.

The asymmetry of an image is the difference between its features and those of its mirror image.
If a class contains both orientations, the sign of that vector is random, and the asymmetries of
two of its images are uncorrelated. If they are correlated, the mirror images lie outside the
class, and may belong to another. Mirror-symmetric variation, such as color, cancels out.
"""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from icnjax.data import LabeledImages
from icnjax.data.splits import get_group_ids

MIN_CONCLUSIVE_SAMPLE_SIZE = 8
"""With fewer distinct images, the test often misses that a class is oriented."""
_MIN_TESTED_SAMPLE_SIZE = 4

# The sample of each class shrinks from the maximum to the minimum as the class count grows.
_MAX_SAMPLE_SIZE = 64
_MIN_SAMPLE_SIZE = 16
_TOTAL_SAMPLE_SIZE = 2000
_MAX_MASK_COUNT = 256

_THUMBNAIL_SIZE = 32
_ORIENTATION_COUNT = 4
_MAX_EDGE_OFFSET = 3

# The mean correlation at which a class is oriented, by feature type. Lighting from one side
# correlates the colors of harmless classes, and offsets have few dimensions, so those need more.
_MIN_CORRELATIONS = {"colors": 0.3, "edges": 0.15, "shapes": 0.15, "offsets": 0.4}
_SMALL_SAMPLE_MARGIN = 1.3
_MIN_Z_SCORE = 4.5
# A relative asymmetry below this comes from rounding, and counts as none.
_MIN_ASYMMETRY = 0.02

type _Features = dict[str, np.ndarray]
"""An array with one row per image, for each feature type."""


def find_oriented_classes(train: LabeledImages) -> list[str] | None:
    """Find the classes whose images differ systematically from their mirror images.

    The test is deterministic, and reads at most 64 images of each class, or 256 masks.

    Args:
        train: The training split of a classification or a segmentation run.

    Returns:
        The names of those classes. If there are none, and no class has
        `MIN_CONCLUSIVE_SAMPLE_SIZE` distinct images, the result is None.
    """
    iterate = _iterate_image_asymmetries if train.labels.ndim == 1 else _iterate_mask_asymmetries
    class_names = []
    is_conclusive = False
    for label, asymmetries in iterate(train):
        is_conclusive |= len(asymmetries["shapes"]) >= MIN_CONCLUSIVE_SAMPLE_SIZE
        if any(_is_correlated(asymmetries[name], _MIN_CORRELATIONS[name]) for name in asymmetries):
            class_names.append(train.class_names[label])
    return class_names if class_names or is_conclusive else None


def _iterate_image_asymmetries(train: LabeledImages) -> Iterator[tuple[int, _Features]]:
    """Yield each testable class, with the asymmetries of a sample of its images."""
    class_count = len(train.class_names)
    sample_size = np.clip(_TOTAL_SAMPLE_SIZE // class_count, _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE)
    shuffled_indices = np.random.RandomState(0).permutation(len(train.labels))
    sorted_indices = shuffled_indices[np.argsort(train.labels[shuffled_indices], kind="stable")]
    class_ends = np.bincount(train.labels, minlength=class_count).cumsum()
    for label, indices in enumerate(np.split(sorted_indices, class_ends[:-1])):
        # Copies of one image are correlated in any class, so each group contributes one image.
        indices = indices[: 8 * sample_size]
        _, first_indices = np.unique(get_group_ids(train.images[indices]), return_index=True)
        indices = indices[np.sort(first_indices)[:sample_size]]
        if len(indices) >= _MIN_TESTED_SAMPLE_SIZE:
            yield label, _compute_asymmetries(_make_thumbnails(np.asarray(train.images[indices])))


def _iterate_mask_asymmetries(train: LabeledImages) -> Iterator[tuple[int, _Features]]:
    """Yield each testable class, with the asymmetries of its shape and its relative position."""
    class_count = len(train.class_names)
    indices = np.random.RandomState(0).permutation(len(train.labels))[:_MAX_MASK_COUNT]
    masks = np.stack(
        [_resize_labeled_region(train.labels[index], class_count) for index in indices]
    )
    column_counts = np.stack([(masks == label).sum(1) for label in range(class_count)], axis=1)
    areas = column_counts.sum(-1)
    centers = column_counts @ np.linspace(0, 1, masks.shape[2]) / np.maximum(areas, 1)
    for label in range(class_count):
        rows = np.flatnonzero(areas[:, label])[:_MAX_SAMPLE_SIZE]
        if len(rows) >= _MIN_TESTED_SAMPLE_SIZE:
            shapes = _make_thumbnails((masks[rows] == label)[..., None])
            offsets = (centers[rows] - centers[rows, label, None]) * (areas[rows] > 0)
            offsets *= np.abs(offsets) > _MIN_ASYMMETRY
            yield label, _compute_asymmetries(shapes) | {"offsets": offsets}


def _resize_labeled_region(mask: np.ndarray, class_count: int) -> np.ndarray:
    """Crop away the ignored border with which a tile is padded, because it is on one side."""
    region = Image.fromarray(mask).crop(Image.fromarray(mask < class_count).getbbox())
    return np.asarray(region.resize((2 * _THUMBNAIL_SIZE,) * 2, Image.Resampling.NEAREST))


def _make_thumbnails(images: np.ndarray) -> np.ndarray:
    """Resize images of shape (N, H, W, C) to float32 squares, by area averaging."""
    row_weights, column_weights = (_compute_area_weights(size) for size in images.shape[1:3])
    channels = (image.transpose(2, 0, 1).astype(np.float32) for image in images)
    thumbnails = [row_weights @ image @ column_weights.T for image in channels]
    return np.stack(thumbnails).transpose(0, 2, 3, 1)


def _compute_area_weights(size: int) -> np.ndarray:
    """Return the overlap of each thumbnail pixel with each of `size` pixels, as a matrix."""
    edges = np.linspace(0, size, _THUMBNAIL_SIZE + 1)[:, None]
    coverage = (edges - np.arange(size)).clip(0, 1)
    return (np.diff(coverage, axis=0) * _THUMBNAIL_SIZE / size).astype(np.float32)


def _compute_asymmetries(thumbnails: np.ndarray) -> _Features:
    count = len(thumbnails)
    mirrored_features = _compute_features(thumbnails[:, :, ::-1])
    asymmetries = {}
    for name, features in _compute_features(thumbnails).items():
        differences = (features - mirrored_features[name]).reshape(count, -1)
        min_norms = _MIN_ASYMMETRY * np.linalg.norm(features.reshape(count, -1), axis=1)
        asymmetries[name] = differences * (np.linalg.norm(differences, axis=1) > min_norms)[:, None]
    return asymmetries


def _compute_features(thumbnails: np.ndarray) -> _Features:
    """Return coarse colors, a histogram of oriented gradients, and its autocorrelation.

    The autocorrelation describes a shape at any position in the image.
    """
    colors = _average_pool(thumbnails, 4)
    edges = _average_pool(_compute_edge_maps(thumbnails), 2)
    return {
        "colors": colors - colors.mean((1, 2), keepdims=True),
        "edges": _average_pool(edges, 2),
        "shapes": _compute_autocorrelation(edges),
    }


def _compute_edge_maps(thumbnails: np.ndarray) -> np.ndarray:
    """Return the edge strength in each orientation, less the mean over the orientations."""
    row_gradients, column_gradients = np.gradient(thumbnails, axis=(1, 2))
    gradients = np.stack([row_gradients, column_gradients], axis=-1)
    angles = np.linspace(0, np.pi, _ORIENTATION_COUNT, endpoint=False, dtype=np.float32)
    magnitudes = np.hypot(row_gradients, column_gradients)[..., None]
    cosines = gradients @ np.stack([np.sin(angles), np.cos(angles)]) / np.maximum(magnitudes, 1e-6)
    edges = (magnitudes * np.square(np.square(cosines))).sum(3)
    return edges - edges.mean(-1, keepdims=True)


def _compute_autocorrelation(maps: np.ndarray) -> np.ndarray:
    """Correlate each pair of channels of `maps`, (N, H, W, C), at each small offset."""
    count, height, width, channel_count = maps.shape
    padding = (_MAX_EDGE_OFFSET, _MAX_EDGE_OFFSET)
    padded_maps = np.pad(maps, [(0, 0), padding, padding, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded_maps, (height, width), axis=(1, 2))
    return windows.reshape(count, -1, height * width) @ maps.reshape(count, -1, channel_count)


def _average_pool(maps: np.ndarray, size: int) -> np.ndarray:
    count, height, width, _ = maps.shape
    return maps.reshape(count, height // size, size, width // size, size, -1).mean((2, 4))


def _is_correlated(vectors: np.ndarray, min_correlation: float) -> bool:
    """Check whether the mean cosine between the rows of `vectors` is large and significant."""
    unit_vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    cosines = (unit_vectors @ unit_vectors.T)[np.triu_indices(len(vectors), 1)]
    if cosines.mean() < min_correlation + _SMALL_SAMPLE_MARGIN / len(vectors):
        return False
    # Under random signs, the sum has mean 0 and this standard deviation. The z-score is at most
    # the square root of the pair count, so a small sample only has to come close to that.
    z_score = cosines.sum() / np.linalg.norm(cosines)
    return bool(z_score >= min(_MIN_Z_SCORE, 0.85 * np.sqrt(len(cosines))))
