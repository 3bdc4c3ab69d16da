"""The softmax, binary and one-vs-all classification tasks.

These are the three formulations in Jin, Lazarow and Tu (2017), "Introspective Classification with
Convolutional Nets".
"""

import jax
import jax.numpy as jnp
import optax

from icnjax.errors import UsageError
from icnjax.tasks.base import Task

_BISECTION_STEP_COUNT = 30
_BISECTION_MARGIN = 20
"""The distance by which the initial bracket extends beyond the smallest and the largest logit."""


def softmax(num_classes: int) -> Task:
    """Create a task in which one network returns a logit for each class.

    Args:
        num_classes: The number of classes.

    Returns:
        A task with the softmax cross-entropy loss.
    """
    return Task(
        num_classes=num_classes,
        output_count=num_classes,
        loss=optax.softmax_cross_entropy,
        generative_classes=range(num_classes),
        shift_invariant=True,
    )


def binary(num_classes: int) -> Task:
    """Create a task in which the logit of class 1 is compared with a fitted threshold.

    Args:
        num_classes: The number of classes. Must be 2.

    Returns:
        A task with the sigmoid cross-entropy loss of class 1.

    Raises:
        UsageError: If `num_classes` is not 2.
    """
    if num_classes != 2:
        raise UsageError(
            f"task=binary needs two classes, got data with {num_classes}. "
            "Select two with data.classes=NEGATIVE,POSITIVE."
        )

    def compute_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits[..., 1], targets[..., 1])

    return Task(
        num_classes=2,
        output_count=1,
        loss=compute_loss,
        generative_classes=range(1, 2),
        has_threshold=True,
    )


def one_vs_all(num_classes: int) -> Task:
    """Create a task with a separate binary network for each class.

    Args:
        num_classes: The number of classes.

    Returns:
        A task whose loss is the sum of the networks' sigmoid cross-entropies.
    """

    def compute_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits, targets).sum(-1)

    return Task(
        num_classes=num_classes,
        output_count=1,
        loss=compute_loss,
        generative_classes=range(num_classes),
        network_per_class=True,
    )


def fit_decision_threshold(
    logits: jax.Array, is_positive: jax.Array, weights: jax.Array
) -> jax.Array:
    """Find the threshold that minimizes the sigmoid cross-entropy of `logits - threshold`.

    As pseudo-negatives approach the positive images, they lower the positives' logits to zero and
    below. A threshold of zero would then reject many positives, so it is refitted to real images.

    Args:
        logits: The logits of class 1, of shape (N,).
        is_positive: Boolean array of shape (N,), True for the examples of class 1.
        weights: Non-negative example weights of shape (N,).

    Returns:
        The threshold, a scalar.
    """

    def bisect_bounds(_: int, bounds: jax.Array) -> jax.Array:
        midpoint = bounds.mean()
        # The derivative of the loss is the false negative mass minus the false positive mass. They
        # are compared in log space, because both underflow when the classes are well separated.
        log_errors = jax.nn.log_sigmoid(
            jnp.where(is_positive, midpoint - logits, logits - midpoint)
        )
        log_false_negative_mass = jax.nn.logsumexp(log_errors, b=weights, where=is_positive)
        log_false_positive_mass = jax.nn.logsumexp(log_errors, b=weights, where=~is_positive)
        is_too_high = log_false_negative_mass > log_false_positive_mass
        return jnp.where(is_too_high, bounds.at[1].set(midpoint), bounds.at[0].set(midpoint))

    bounds = jnp.array([logits.min() - _BISECTION_MARGIN, logits.max() + _BISECTION_MARGIN])
    return jax.lax.fori_loop(0, _BISECTION_STEP_COUNT, bisect_bounds, bounds).mean()
