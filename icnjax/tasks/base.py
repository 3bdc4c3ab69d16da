"""The interface between a task and the trainer."""

from collections.abc import Callable
from typing import NamedTuple

import jax

type PerExampleMetric = Callable[[jax.Array, jax.Array], jax.Array]
"""Maps class logits and target probabilities of equal shape to an array of shape (N,)."""


def _compute_top1_accuracy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return logits.argmax(-1) == targets.argmax(-1)


class Task(NamedTuple):
    """Defines how a model's outputs become class logits, and the loss of those logits.

    Attributes:
        num_classes: The number of classes.
        output_count: The number of logits that one network returns per image or pixel.
        loss: Computes each example's loss from class logits and target probabilities.
        generative_classes: The classes that have a learned logit, which synthesis can maximize.
        shift_invariant: Whether the loss is invariant to adding a constant to all logits. ICN then
            needs an anchor term to determine that constant.
        network_per_class: Whether each class has a separate network.
        has_threshold: Whether the logit of class 0 is a fitted constant.
        accuracy: Computes each example's accuracy from class logits and target probabilities.
        per_pixel: Whether logits and targets have shape (N, H, W, num_classes) instead of
            (N, num_classes). The targets of an ignored pixel are all zero.
    """

    num_classes: int
    output_count: int
    loss: PerExampleMetric
    generative_classes: range
    shift_invariant: bool = False
    network_per_class: bool = False
    has_threshold: bool = False
    accuracy: PerExampleMetric = _compute_top1_accuracy
    per_pixel: bool = False
