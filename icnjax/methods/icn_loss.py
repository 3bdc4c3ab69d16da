"""Training against negatives: the loss and the reference density of Jin, Lazarow and Tu (2017)."""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from icnjax.checks import check_integer, check_number
from icnjax.methods.base import Batch, Context, LossHook, State

DEFAULT_ALPHA = 0.3
DEFAULT_ANCHOR = 1.0
DEFAULT_NEGATIVE_BATCH_SIZE = 32

# The paper's reference density is N(0, 0.3^2) on pixels in [-1, 1]. Ours lie in [0, 1].
_REFERENCE_MEAN = 0.5
_REFERENCE_STDDEV = 0.15


def sample_reference_noise(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Sample images from ICN's reference density, N(0.5, 0.15^2) for each pixel.

    Args:
        key: A random key.
        shape: The shape of the result, such as (N, H, W, C).

    Returns:
        float32 images, clipped to [0, 1].
    """
    return jnp.clip(_REFERENCE_MEAN + _REFERENCE_STDDEV * jax.random.normal(key, shape), 0, 1)


def compute_reference_log_density(image: jax.Array) -> jax.Array:
    """Evaluate the logarithm of ICN's reference density, up to a constant.

    Args:
        image: A single image.

    Returns:
        A scalar.
    """
    return -0.5 * jnp.square((image - _REFERENCE_MEAN) / _REFERENCE_STDDEV).sum()


def add_input_noise(key: jax.Array, images: jax.Array, max_stddev: ArrayLike) -> jax.Array:
    """Add Gaussian noise whose standard deviation is sampled per image.

    Applied to real images and negatives alike, it prevents a network from telling them apart by
    the faint noise that a sampler leaves. Some images stay almost clean, so that clean images
    remain in distribution.

    Args:
        key: A random key.
        images: Floats (N, H, W, C) in [0, 1].
        max_stddev: Each image's standard deviation is uniform in [0, `max_stddev`].

    Returns:
        The noisy images, clipped to [0, 1].

    Raises:
        AssertionError: If `images` has the wrong rank or dtype.
    """
    chex.assert_rank(images, 4)
    chex.assert_type(images, float)
    stddev_key, pixel_key = jax.random.split(key)
    stddevs = jax.random.uniform(stddev_key, (len(images), 1, 1, 1), maxval=max_stddev)
    return jnp.clip(images + stddevs * jax.random.normal(pixel_key, images.shape), 0, 1)


def compute_icn_loss(
    task_loss: ArrayLike,
    logits: jax.Array,
    labels: jax.Array,
    is_synthetic: jax.Array,
    *,
    alpha: float = DEFAULT_ALPHA,
    anchor: float = DEFAULT_ANCHOR,
    weights: jax.Array | None = None,
) -> jax.Array:
    """Combine a task's loss with the ICN penalty on the logits of negatives.

    With `z = logits[i, labels[i]]` for each row `i`, the result is

        (1 - alpha) * task_loss
        + alpha * (mean of softplus(z) over negatives + anchor * mean of softplus(-z) over reals)

    `anchor=0` gives equations 5 and 9 of Jin, Lazarow and Tu (2017). Softmax cross-entropy ignores
    a shift of all logits, so the cheapest way to reduce that loss is to lower them all, after which
    no chain reaches its threshold. The anchor term keeps the logits of real images high. A logistic
    task loss does so by itself, and needs no anchor.

    Args:
        task_loss: The scalar loss of the real rows alone, such as their mean cross-entropy.
        logits: Floats (N, classes), for real rows and negatives in any order.
        labels: Integers (N,) in [0, classes): the true class of a real row, and the class for which
            a negative was synthesized.
        is_synthetic: bool (N,), true for the negatives. A mean over no rows counts as 0.
        alpha: The weight of the penalty, in [0, 1).
        anchor: The weight of the anchor term within the penalty, at least 0.
        weights: Optional floats (N,). The mean over real rows becomes a weighted mean, and the mean
            over negatives becomes a weighted sum, so zero weights disable that term.

    Returns:
        The scalar loss, differentiable in `task_loss` and `logits`.

    Raises:
        AssertionError: If an array has the wrong shape or dtype.
        UsageError: If `alpha` or `anchor` is out of range.
    """
    check_number("alpha", alpha, 0, 1, exclude_maximum=True)
    check_number("anchor", anchor, 0)
    chex.assert_rank([task_loss, logits], [0, 2])
    chex.assert_shape([labels, is_synthetic], (len(logits),))
    chex.assert_type(labels, int)
    if weights is None:
        negative_count = jnp.maximum(jnp.count_nonzero(is_synthetic), 1)
        weights = jnp.where(is_synthetic, 1 / negative_count, 1).astype(jnp.float32)
    chex.assert_shape(weights, (len(logits),))

    label_logits = jnp.take_along_axis(logits, labels[:, None], axis=-1)[:, 0]
    negative_term = jnp.where(is_synthetic, weights * jax.nn.softplus(label_logits), 0).sum()
    real_weights = jnp.where(is_synthetic, 0, weights)
    total_real_weight = jnp.where(real_weights.any(), real_weights.sum(), 1)
    anchor_term = (real_weights * jax.nn.softplus(-label_logits)).sum() / total_real_weight
    return (1 - alpha) * task_loss + alpha * (negative_term + anchor * anchor_term)


def check_icn_loss_settings(
    method_name: str, *, alpha: float, anchor: float, batch_size: int
) -> None:
    """Check the settings that all methods with ICN's loss have.

    Args:
        method_name: The name of the method, for error messages.
        alpha: The weight of the penalty, in [0, 1).
        anchor: The weight of the anchor term, at least 0.
        batch_size: The number of negatives per step, in [1, 65,536].

    Raises:
        UsageError: If a setting is out of range.
    """
    check_number(f"{method_name}.alpha", alpha, 0, 1, exclude_maximum=True)
    check_number(f"{method_name}.anchor", anchor, 0)
    check_integer(f"{method_name}.batch_size", batch_size, 1, 65_536)


def append_negatives(
    batch: Batch, images: jax.Array, classes: jax.Array, total_weight: ArrayLike
) -> Batch:
    """Append synthetic rows, each of which is a negative example of one class.

    Args:
        batch: The batch to extend.
        images: float32 (N, H, W, C) in [0, 1].
        classes: Integers (N,): the class to which each image does not belong.
        total_weight: A scalar, which is divided equally among the new rows.

    Returns:
        `batch`, followed by N synthetic rows.
    """
    count = len(images)
    negatives = Batch(
        images=images,
        targets=jax.nn.one_hot(classes, batch.targets.shape[-1]),
        weights=jnp.full(count, total_weight, jnp.float32) / count,
        synthetic=jnp.ones(count, bool),
    )
    return batch.extend(negatives)


def make_icn_loss_hook(*, alpha: float, anchor: float) -> LossHook:
    """Adapt `compute_icn_loss` to `Method.adjust_loss`.

    Args:
        alpha: The weight of the penalty, in [0, 1).
        anchor: The weight of the anchor term. It applies only to a shift-invariant task.

    Returns:
        The hook.
    """

    def adjust_loss(
        key: jax.Array,
        state: State,
        context: Context,
        loss: jax.Array,
        logits: jax.Array,
        batch: Batch,
    ) -> tuple[jax.Array, State]:
        adjusted_loss = compute_icn_loss(
            loss,
            logits,
            batch.targets.argmax(-1),
            batch.synthetic,
            alpha=alpha,
            anchor=anchor if context.task.shift_invariant else 0.0,
            weights=batch.weights,
        )
        return adjusted_loss, state

    return adjust_loss
