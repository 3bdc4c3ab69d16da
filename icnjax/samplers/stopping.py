"""Stopping criteria: predicates on the objective value of one chain."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from icnjax.errors import get_by_name

type StoppingCriterion = Callable[[jax.Array], jax.Array]
type LogitStoppingRule = Callable[[ArrayLike], tuple[StoppingCriterion, ArrayLike]]


def above(threshold: ArrayLike) -> StoppingCriterion:
    """Stop a chain once its objective exceeds a threshold.

    Args:
        threshold: A scalar, which may be traced.

    Returns:
        The criterion `value > threshold`.
    """
    return lambda value: value > threshold


def never(value: jax.Array) -> jax.Array:
    """The criterion that lets every chain run for `max_steps` steps.

    Args:
        value: The objective value.

    Returns:
        False, in the shape of `value`.
    """
    return jnp.zeros_like(value, bool)


def convert_probability_to_logit(probability: float) -> float:
    """Invert the logistic function.

    Args:
        probability: A Python number in (0, 1).

    Returns:
        `log(probability / (1 - probability))`.
    """
    return math.log(probability / (1 - probability))


def make_logit_stopping_rule(rule: str, *, confidence: float) -> LogitStoppingRule:
    """Look up a stopping rule for chains that maximize a class logit.

    Args:
        rule: `positive`, `confident` and `steps` are options 1 to 3 of Jin, Lazarow and Tu (2017).
            `real` stops at the logit of real images, and so follows their scale during training.
        confidence: The sigmoid of the logit at which `confident` stops, in (0, 1).

    Returns:
        A function from the reference logit of real images to the stopping criterion and the
        threshold above which a chain counts as successful.

    Raises:
        UsageError: If `rule` is unknown.
    """
    confident_logit = convert_probability_to_logit(confidence)
    rules: dict[str, LogitStoppingRule] = {
        "positive": lambda real_logit: (above(0.0), 0.0),
        "confident": lambda real_logit: (above(confident_logit), confident_logit),
        "steps": lambda real_logit: (never, 0.0),
        "real": lambda real_logit: (above(real_logit), real_logit),
    }
    return get_by_name("stopping rule", rule, rules)
