"""The sampler interface: a function from an objective to a kernel for one chain, as in BlackJAX."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

type PyTree = Any
type Position = PyTree
"""The floating-point arrays that one chain optimizes or samples."""
type KernelState = PyTree
"""A named tuple with a `position` field. Its other fields belong to the kernel."""
type Objective = Callable[[Position], jax.Array]
"""A scalar function to maximize, or a log-density to sample."""


class StepInfo(NamedTuple):
    """Diagnostics of one step of one chain.

    Attributes:
        value: The objective at the position before the step, which a gradient evaluation yields
            at no extra cost.
        gradients: The number of gradient evaluations in the step.
    """

    value: jax.Array
    gradients: ArrayLike = 1


class Kernel(NamedTuple):
    """The pure functions that advance one chain.

    Attributes:
        init: `init(position) -> state`, where the state is a named tuple with a `position` field.
        step: `step(key, state) -> (state, StepInfo)`.
        exact: Whether the chain's stationary distribution is `exp(objective)`. Projection and
            early stopping would bias it, so `search` applies neither to an exact kernel.
    """

    init: Callable[[Position], KernelState]
    step: Callable[[jax.Array, KernelState], tuple[KernelState, StepInfo]]
    exact: bool = False


type Sampler = Callable[[Objective], Kernel]


@dataclasses.dataclass(frozen=True, eq=False)
class NamedSampler:
    """A sampler with the name and the settings that a run records and compares on resume.

    Attributes:
        name: The name of the algorithm.
        settings: Its hyperparameters.
        build_kernel: The sampler itself, to which calls are forwarded.
    """

    name: str
    settings: Mapping[str, object]
    build_kernel: Sampler

    def __call__(self, objective: Objective) -> Kernel:
        return self.build_kernel(objective)


def is_exact(sampler: Sampler) -> bool:
    """Check whether a sampler draws from `exp(objective)`, as `mala` and `hmc` do.

    Args:
        sampler: The sampler to inspect. No step is run.

    Returns:
        The `exact` field of its kernel.
    """
    return sampler(lambda position: jnp.zeros(())).exact
