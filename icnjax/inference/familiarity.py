"""Fitting the parts of the familiarity rule that need only training images."""

import functools
import math

import jax
import numpy as np

from icnjax.data import LabeledImages
from icnjax.evaluation.batching import ArrayMapper, make_array_mapper
from icnjax.evaluation.calibration import fit_familiarity_threshold
from icnjax.inference import pixel_statistics
from icnjax.inference.classifier import Classifier, normalize_features, select_reference_images
from icnjax.ops import Transform, convert_to_float, convert_to_uint8
from icnjax.ops.operations import affine

# At this fraction of the default affine range, a warp moves a digit about as far in pixel space as
# the nearest other training digit is.
_WARP_SPREAD = 0.5
_WARP = affine()
_MIN_UPSIDE_DOWN_QUANTILE = 0.03
_TYPICAL_DISTANCE_QUANTILE = 0.9
_MAX_ATYPICAL_FRACTION = 0.3
_THUMBNAIL_SIZE = 32
# The edge orientations of handwriting vary more than this, so a test would reject valid images.
_MAX_RECTILINEARITY_WIDTH = 0.8


def fit_pixel_bounds(
    train: LabeledImages, *, tests_orientation: bool
) -> pixel_statistics.PixelBounds | None:
    """Fit the bounds of the pixel statistics to the reference images.

    Args:
        train: The training split, with images.
        tests_orientation: Whether to bound the rectilinearity as well as the correlation, provided
            that it is consistent across the training images.

    Returns:
        The bounds, or None if the images are too small to have spatial statistics.
    """
    if min(train.images.shape[1:3]) < pixel_statistics.MIN_IMAGE_SIZE:
        return None
    subset = select_reference_images(train)
    statistics = _get_statistics_mapper()({}, subset.images)
    correlations, labels = statistics["correlation"], subset.labels
    bounds = {"correlation": pixel_statistics.fit_correlation_bounds(correlations, labels)}
    if tests_orientation:
        values = statistics["rectilinearity"]
        interval = pixel_statistics.fit_rectilinearity_bounds(values, labels)
        if np.ptp(interval) <= _MAX_RECTILINEARITY_WIDTH:
            bounds["rectilinearity"] = interval
    return bounds


def estimate_familiarity_threshold(classifier: Classifier, train: LabeledImages) -> float:
    """Estimate the threshold of the network's score for a run with no held-out images.

    A network scores its training images far higher than new ones, so transformed training images
    approximate the held-out images. The threshold accepts 97% of slightly warped images. A network
    that was trained with augmentation is invariant to such warps, so a threshold of feature
    similarity also accepts 97% of the upside-down images, less the fraction that differs from the
    training images in pixel space: few photos, but many digits.

    Args:
        classifier: The result of `Classifier.fit_reference` for `train`.
        train: The training split, with images.

    Returns:
        The lowest score of a familiar image.
    """
    images = np.asarray(select_reference_images(train).images)
    parameters = np.random.RandomState(0).uniform(-1, 1, (len(images), *_WARP.shape))
    warped_images = np.empty_like(images)
    for index, image in enumerate(images):
        warped_images[index] = _warp_image(image, _WARP_SPREAD * parameters[index])
    threshold = fit_familiarity_threshold(_compute_leave_one_out_scores(classifier, warped_images))
    if classifier.learned.reference is None:
        return threshold
    upside_down_scores = _compute_leave_one_out_scores(classifier, images[:, ::-1])
    quantile = _MIN_UPSIDE_DOWN_QUANTILE + _estimate_atypical_upside_down_fraction(images)
    return min(threshold, float(np.quantile(upside_down_scores, quantile)))


def _estimate_atypical_upside_down_fraction(images: np.ndarray) -> float:
    """Return how many more upside-down than upright images have no close neighbor, over N."""
    stride = math.ceil(max(images.shape[1:3]) / _THUMBNAIL_SIZE)

    def flatten_thumbnails(batch: np.ndarray) -> np.ndarray:
        return convert_to_float(batch[:, ::stride, ::stride]).reshape(len(batch), -1)

    upright, upside_down = flatten_thumbnails(images), flatten_thumbnails(images[:, ::-1])

    def compute_neighbor_distances(vectors: np.ndarray) -> np.ndarray:
        squared_norms = np.square(vectors).sum(axis=1)[:, None] + np.square(upright).sum(axis=1)
        squared_distances = squared_norms - 2 * vectors @ upright.T
        np.fill_diagonal(squared_distances, np.inf)
        return squared_distances.min(axis=1)

    upright_distances = compute_neighbor_distances(upright)
    max_distance = np.quantile(upright_distances, _TYPICAL_DISTANCE_QUANTILE)
    upside_down_fraction = np.mean(compute_neighbor_distances(upside_down) > max_distance)
    excess = upside_down_fraction - (1 - _TYPICAL_DISTANCE_QUANTILE)
    return float(np.clip(excess, 0, _MAX_ATYPICAL_FRACTION))


def _compute_leave_one_out_scores(classifier: Classifier, images: np.ndarray) -> np.ndarray:
    """Score the transformed reference images, each without its own row of the reference."""
    # With the fields and the state of `fit_reference`, its compiled program is reused.
    network_only = classifier.replace_state(reference=None, memory=None)
    outputs = network_only.compute_image_outputs(images, ("logits", "features"))
    if classifier.learned.reference is None:
        return outputs["logits"].max(axis=-1)
    features = np.asarray(normalize_features(outputs["features"]))
    similarities = features @ np.asarray(classifier.learned.reference).T
    np.fill_diagonal(similarities, -1)
    return similarities.max(axis=-1)


@jax.jit
def _warp_image(image: jax.Array, parameters: jax.Array) -> jax.Array:
    """Apply an affine warp to one image, and keep its dtype."""
    transform = Transform({"warp": _WARP}, "mirror")
    batch = convert_to_float(image[None])
    warped_image = transform.apply(jax.random.key(0), batch, {"warp": parameters[None]})[0]
    return convert_to_uint8(warped_image) if image.dtype == np.uint8 else warped_image


@functools.cache
def _get_statistics_mapper() -> ArrayMapper:
    return make_array_mapper(lambda _, images: pixel_statistics.compute_pixel_statistics(images))
