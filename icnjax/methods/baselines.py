"""The baselines with which every method is compared."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from icnjax import devices
from icnjax.checks import check_number
from icnjax.errors import UsageError
from icnjax.methods.base import Batch, Context, Method, State
from icnjax.methods.icn_loss import (
    DEFAULT_ALPHA,
    DEFAULT_ANCHOR,
    DEFAULT_NEGATIVE_BATCH_SIZE,
    append_negatives,
    check_icn_loss_settings,
    make_icn_loss_hook,
    sample_reference_noise,
)
from icnjax.ops import convert_to_float, convert_to_uint8

type _Negatives = tuple[jax.Array, jax.Array | None]
"""Images, and their classes if they have any."""


def plain() -> Method:
    """Ordinary training on the task's loss.

    Returns:
        A method whose hooks change nothing.
    """
    return Method("plain", needs_pixels=False)


def smooth(*, amount: float = 0.1) -> Method:
    """Label smoothing of the real rows.

    Args:
        amount: The probability mass that is spread uniformly over the classes, in [0, 1).

    Returns:
        A stateless method.

    Raises:
        UsageError: If `amount` is out of range.
    """
    check_number("smooth.amount", amount, 0, 1, exclude_maximum=True)

    def transform_batch(
        key: jax.Array, state: State, context: Context, batch: Batch
    ) -> tuple[Batch, State]:
        is_labeled = batch.targets.any(-1, keepdims=True)
        targets = jnp.where(is_labeled, optax.smooth_labels(batch.targets, amount), 0)
        return batch.replace_real_fields(targets=targets), state

    return Method(
        "smooth", transform_batch=transform_batch, settings={"amount": amount}, needs_pixels=False
    )


def _build_negative_baseline(
    name: str,
    sample_negatives: Callable[[jax.Array, State, tuple[int, ...]], _Negatives],
    *,
    alpha: float,
    anchor: float,
    batch_size: int,
) -> Method:
    """Apply ICN's loss to sampled negatives. Those without a class are assigned one at random."""
    check_icn_loss_settings(name, alpha=alpha, anchor=anchor, batch_size=batch_size)

    def transform_batch(
        key: jax.Array, state: State, context: Context, batch: Batch
    ) -> tuple[Batch, State]:
        # Stored runs depend on the order of these keys.
        image_key, class_key = jax.random.split(key)
        count = devices.get_shard_size(batch_size)
        images, classes = sample_negatives(image_key, state, (count, *context.image_shape))
        if classes is None:
            generative_classes = jnp.array(context.task.generative_classes)
            classes = jax.random.choice(class_key, generative_classes, (count,))
        return append_negatives(batch, images, classes, total_weight=1.0), state

    return Method(
        name,
        transform_batch=transform_batch,
        adjust_loss=make_icn_loss_hook(alpha=alpha, anchor=anchor),
        settings={"alpha": alpha, "anchor": anchor, "batch_size": batch_size},
        needs_image_labels=True,
    )


def noise(
    *,
    alpha: float = DEFAULT_ALPHA,
    anchor: float = DEFAULT_ANCHOR,
    batch_size: int = DEFAULT_NEGATIVE_BATCH_SIZE,
) -> Method:
    """ICN's loss with `sample_reference_noise` in place of synthesized negatives.

    Args:
        alpha: The weight of the penalty on negatives, in [0, 1). See `compute_icn_loss`.
        anchor: The weight of the term that keeps the logits of real images high, at least 0.
        batch_size: The number of negatives in a training step, on all devices together.

    Returns:
        A stateless method.

    Raises:
        UsageError: If a setting is out of range.
    """

    def sample_negatives(key: jax.Array, state: State, shape: tuple[int, ...]) -> _Negatives:
        return sample_reference_noise(key, shape), None

    return _build_negative_baseline(
        "noise", sample_negatives, alpha=alpha, anchor=anchor, batch_size=batch_size
    )


def negatives(
    *,
    images: np.ndarray,
    classes: np.ndarray | None = None,
    alpha: float = DEFAULT_ALPHA,
    anchor: float = DEFAULT_ANCHOR,
    batch_size: int = DEFAULT_NEGATIVE_BATCH_SIZE,
) -> Method:
    """ICN's loss with a fixed set of images in place of synthesized negatives.

    Args:
        images: (N, H, W, C) in the shape of the training images, as uint8 or as floats in [0, 1].
        classes: Integers (N,): the class of which each image is a negative. With None, each image
            is a negative of every class.
        alpha: The weight of the penalty on negatives, in [0, 1). See `compute_icn_loss`.
        anchor: The weight of the term that keeps the logits of real images high, at least 0.
        batch_size: The number of negatives in a training step, on all devices together.

    Returns:
        A method whose state holds the images and the classes.

    Raises:
        UsageError: If a setting is out of range, `images` is empty, or `classes` has another
            length. Its `init` raises it if the images differ in shape from the training images.
    """
    if len(images) == 0:
        raise UsageError("negatives.images must hold at least one image, got 0.")
    if classes is not None and np.shape(classes) != (len(images),):
        raise UsageError(
            f"negatives.classes must have shape {(len(images),)}, got {np.shape(classes)}."
        )

    def init(key: jax.Array, context: Context) -> _Negatives:
        if images.shape[1:] != context.image_shape:
            raise UsageError(
                f"The negatives have shape {images.shape[1:]}, but the training images have "
                f"{context.image_shape}."
            )
        # Checkpoints store this state as a plain pair, so it cannot become a named tuple.
        return jax.tree.map(jnp.asarray, (convert_to_uint8(images), classes))

    def sample_negatives(key: jax.Array, state: _Negatives, shape: tuple[int, ...]) -> _Negatives:
        indices = jax.random.randint(key, shape[:1], 0, len(images))
        sampled_images, sampled_classes = jax.tree.map(lambda leaf: leaf[indices], state)
        return convert_to_float(sampled_images), sampled_classes

    method = _build_negative_baseline(
        "negatives", sample_negatives, alpha=alpha, anchor=anchor, batch_size=batch_size
    )
    # A run records a large array by its SHA-256 digest.
    return method._replace(
        init=init, settings={**method.settings, "images": images, "classes": classes}
    )
