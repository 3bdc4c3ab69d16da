"""The segmentation task, with its per-pixel losses and accuracy."""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from icnjax import devices
from icnjax.errors import UsageError, get_by_name
from icnjax.ops.xla import call_without_fusion
from icnjax.tasks.base import Task

type ClassPlanes = Sequence[jax.Array]
"""One array of shape (N, H * W) per class. XLA's CPU backend is slow to reduce a short axis."""

type DeviceMean = Callable[[jax.Array], jax.Array]
"""Averages over the devices, so that a loss does not depend on how the batch is sharded."""

type _PixelLoss = Callable[[jax.Array, jax.Array, DeviceMean], jax.Array]


def _identity(value: jax.Array) -> jax.Array:
    return value


def _split_class_planes(values: jax.Array) -> ClassPlanes:
    """Split an array of shape (N, H, W, num_classes) into one plane per class."""
    batch_size, class_count = values.shape[0], values.shape[-1]
    class_major = call_without_fusion(lambda x: x.reshape(-1, class_count).T, values)
    return jnp.unstack(class_major.reshape(class_count, batch_size, -1))


def _sum_arrays(arrays: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, arrays)


def _compute_class_max(planes: ClassPlanes) -> jax.Array:
    """Compute each pixel's maximum over the classes, as a constant for differentiation."""
    return jax.lax.stop_gradient(functools.reduce(jnp.maximum, planes))


def _compute_log_softmax(logits: jax.Array) -> ClassPlanes:
    planes = _split_class_planes(logits)
    max_logit = _compute_class_max(planes)
    exponential_sum = _sum_arrays(jnp.exp(plane - max_logit) for plane in planes)
    log_normalizer = max_logit + jnp.log(exponential_sum)
    return [plane - log_normalizer for plane in planes]


def _compute_weighted_mean(
    values: ClassPlanes, weights: ClassPlanes, device_mean: DeviceMean
) -> jax.Array:
    """Compute one value per image, whose batch mean is the weighted mean over all pixels."""
    weighted_values = (value * weight for value, weight in zip(values, weights, strict=True))
    image_sums = _sum_arrays(weighted_values).sum(-1)
    mean_image_weight = device_mean(_sum_arrays(weights).sum(-1).mean())
    return image_sums / jnp.maximum(mean_image_weight, 1e-6)


def compute_pixel_cross_entropy(
    logits: jax.Array,
    targets: jax.Array,
    device_mean: DeviceMean = _identity,
    weights: np.ndarray | None = None,
) -> jax.Array:
    """Compute the softmax cross-entropy of the labeled pixels.

    Args:
        logits: Float array of shape (N, H, W, num_classes).
        targets: Target probabilities of the same shape, all zero at an ignored pixel.
        device_mean: Averages a batch statistic over the devices. By default, only this device
            counts.
        weights: Class weights of shape (num_classes,). By default, they are equal.

    Returns:
        An array of shape (N,), whose mean is the weighted mean loss of the batch's labeled pixels.
    """
    weighted_targets = _split_class_planes(targets if weights is None else targets * weights)
    return -_compute_weighted_mean(_compute_log_softmax(logits), weighted_targets, device_mean)


def compute_dice_loss(
    logits: jax.Array, targets: jax.Array, device_mean: DeviceMean = _identity
) -> jax.Array:
    """Compute one minus the soft Dice coefficient, averaged over the classes.

    The coefficient is computed over the entire batch, because most images lack some classes.

    Args:
        logits: Float array of shape (N, H, W, num_classes).
        targets: Target probabilities of the same shape, all zero at an ignored pixel.
        device_mean: Averages a batch statistic over the devices. By default, only this device
            counts.

    Returns:
        An array of shape (N,) that repeats the loss of the batch, which is in [0, 1].
    """
    batch_size = len(logits)
    target_planes = _split_class_planes(targets)
    is_labeled = _sum_arrays(target_planes)
    probability_planes = [jnp.exp(plane) * is_labeled for plane in _compute_log_softmax(logits)]

    def compute_class_totals(combine: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        plane_pairs = zip(probability_planes, target_planes, strict=True)
        totals = [combine(probability, target).sum() for probability, target in plane_pairs]
        return device_mean(jnp.stack(totals) / batch_size)

    intersections = compute_class_totals(jnp.multiply)
    cardinalities = compute_class_totals(jnp.add)
    dice_coefficients = (2 * intersections + 1) / (cardinalities + 1)
    return jnp.full(batch_size, 1 - jnp.mean(dice_coefficients))


def compute_inverse_frequency_weights(class_frequencies: np.ndarray, power: float) -> np.ndarray:
    """Compute the class weights `class_frequencies ** -power`.

    Args:
        class_frequencies: Each class's fraction of the pixels, of shape (num_classes,).
        power: The exponent. 0 gives equal weights, and 1 gives each class the same total weight.

    Returns:
        Float32 weights of shape (num_classes,). If `power` is positive, a class with no pixels has
        weight 0.
    """
    nonzero_frequencies = np.where(class_frequencies > 0, class_frequencies, np.inf)
    return nonzero_frequencies.astype(np.float32) ** -power


def _mask_top_class(planes: ClassPlanes) -> ClassPlanes:
    """Return boolean planes that are True where a class has the pixel's largest value."""
    class_max = _compute_class_max(planes)
    return [plane == class_max for plane in planes]


def _compute_pixel_accuracy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Compute one value per image, whose batch mean is the accuracy of the labeled pixels."""
    target_planes = _split_class_planes(targets)
    true_class_masks = [
        jnp.float32(is_top_class & (target > 0))
        for is_top_class, target in zip(_mask_top_class(target_planes), target_planes, strict=True)
    ]
    predicted_class_masks = _mask_top_class(_split_class_planes(logits))
    return _compute_weighted_mean(
        predicted_class_masks, true_class_masks, devices.average_across_devices
    )


def segmentation(
    num_classes: int,
    *,
    loss: str = "cross_entropy",
    weight_power: float = 1.0,
    class_frequencies: np.ndarray | None = None,
) -> Task:
    """Create a task that predicts a class for every pixel.

    Args:
        num_classes: The number of classes.
        loss: `cross_entropy`, `weighted` (cross-entropy with inverse frequency weights) or `dice`,
            or a sum of these such as `weighted+dice`.
        weight_power: The exponent of the inverse frequency weights.
        class_frequencies: Each class's fraction of the training pixels, of shape (num_classes,).

    Returns:
        A task whose loss and accuracy are normalized over the labeled pixels of all devices.

    Raises:
        UsageError: If `loss` has an unknown term, or includes `weighted` while `class_frequencies`
            is None.
    """
    if "weighted" in loss and class_frequencies is None:
        raise UsageError(f"loss={loss!r} requires class_frequencies, got None.")
    weights = (
        None
        if class_frequencies is None
        else compute_inverse_frequency_weights(class_frequencies, weight_power)
    )
    losses: dict[str, _PixelLoss] = {
        "cross_entropy": compute_pixel_cross_entropy,
        "weighted": functools.partial(compute_pixel_cross_entropy, weights=weights),
        "dice": compute_dice_loss,
    }
    terms = [get_by_name("segmentation.loss", name.strip(), losses) for name in loss.split("+")]

    def compute_total_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
        return _sum_arrays(term(logits, targets, devices.average_across_devices) for term in terms)

    return Task(
        num_classes=num_classes,
        output_count=num_classes,
        loss=compute_total_loss,
        generative_classes=range(0),
        accuracy=_compute_pixel_accuracy,
        per_pixel=True,
    )
