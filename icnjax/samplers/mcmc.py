"""Exact samplers of `exp(objective)`, built on BlackJAX, which is imported on first use."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from icnjax.checks import check_integer, check_number
from icnjax.samplers.base import (
    Kernel,
    KernelState,
    NamedSampler,
    Objective,
    Position,
    PyTree,
    Sampler,
    StepInfo,
)

if TYPE_CHECKING:
    from blackjax.base import SamplingAlgorithm

type _AlgorithmFactory = Callable[..., SamplingAlgorithm]
type _AlgorithmBuilder = Callable[[Objective, ArrayLike, Position], SamplingAlgorithm]
"""Builds a BlackJAX algorithm from a log-density, a step size and an example position."""


class _AdaptiveState(NamedTuple):
    position: Position
    algorithm_state: KernelState
    adaptation_state: PyTree


def _convert_step_info(previous_state: KernelState, blackjax_info: PyTree) -> StepInfo:
    gradient_count = getattr(blackjax_info, "num_integration_steps", 1)
    return StepInfo(value=previous_state.logdensity, gradients=gradient_count)


def from_blackjax(algorithm: _AlgorithmFactory, **parameters: object) -> Sampler:
    """Turn a BlackJAX MCMC algorithm into an exact sampler.

    Args:
        algorithm: A constructor that is called as `algorithm(logdensity, **parameters)`, such as
            `blackjax.nuts`.
        **parameters: Its hyperparameters, which a run records.

    Returns:
        A sampler that treats the objective as a log-density.
    """

    def build_kernel(objective: Objective) -> Kernel:
        blackjax_kernel = algorithm(objective, **parameters)

        def init(position: Position) -> KernelState:
            # Some algorithms sample an initial momentum. A fixed key suffices, because the keys of
            # the following steps decorrelate the chains.
            return blackjax_kernel.init(position, jax.random.key(0))

        def step(key: jax.Array, state: KernelState) -> tuple[KernelState, StepInfo]:
            next_state, info = blackjax_kernel.step(key, state)
            return next_state, _convert_step_info(state, info)

        return Kernel(init, step, exact=True)

    return NamedSampler("from_blackjax", parameters, build_kernel)


def _make_adaptive_sampler(
    name: str, build_algorithm: _AlgorithmBuilder, step_size: float, warmup: int, acceptance: float
) -> Sampler:
    """Tune each chain's step size by dual averaging for `warmup` steps, and then fix it."""
    from blackjax.adaptation.step_size import dual_averaging_adaptation

    check_number(f"{name}.step_size", step_size, 0, exclude_minimum=True)
    check_integer(f"{name}.warmup", warmup, 0, 1_000_000)
    check_number(f"{name}.acceptance", acceptance, 0, 1, exclude_minimum=True, exclude_maximum=True)

    init_adaptation, update_adaptation, get_final_step_size = dual_averaging_adaptation(acceptance)

    def build_kernel(objective: Objective) -> Kernel:
        def init(position: Position) -> _AdaptiveState:
            adaptation = init_adaptation(step_size)._replace(log_step_size_avg=jnp.log(step_size))
            return _AdaptiveState(
                position=position,
                algorithm_state=build_algorithm(objective, step_size, position).init(position),
                adaptation_state=jax.tree.map(jnp.asarray, adaptation),
            )

        def step(key: jax.Array, state: _AdaptiveState) -> tuple[_AdaptiveState, StepInfo]:
            jitter_key, step_key = jax.random.split(key)
            adaptation = state.adaptation_state
            is_warmup = adaptation.step <= warmup
            current_step_size = jnp.where(
                is_warmup, jnp.exp(adaptation.log_step_size), get_final_step_size(adaptation)
            )
            # Without jitter, a trajectory of fixed length can be periodic and return to its start.
            current_step_size *= jax.random.uniform(jitter_key, minval=0.7, maxval=1.3)
            algorithm = build_algorithm(objective, current_step_size, state.position)
            algorithm_state, info = algorithm.step(step_key, state.algorithm_state)
            next_adaptation = update_adaptation(adaptation, info.acceptance_rate)
            next_state = _AdaptiveState(
                position=algorithm_state.position,
                algorithm_state=algorithm_state,
                adaptation_state=optax.tree.where(is_warmup, next_adaptation, adaptation),
            )
            return next_state, _convert_step_info(state.algorithm_state, info)

        return Kernel(init, step, exact=True)

    return build_kernel


def mala(*, step_size: float = 1e-3, warmup: int = 100, acceptance: float = 0.574) -> Sampler:
    """The Metropolis-adjusted Langevin algorithm, which is exact after its warmup.

    Args:
        step_size: The initial step size, above 0.
        warmup: The number of steps in which each chain tunes its step size, at most 1,000,000.
        acceptance: The target acceptance rate of the tuning, in (0, 1).

    Returns:
        A sampler that treats the objective as a log-density.

    Raises:
        UsageError: If a setting is out of range.
    """
    import blackjax

    def build_algorithm(
        objective: Objective, current_step_size: ArrayLike, position: Position
    ) -> SamplingAlgorithm:
        return blackjax.mala(objective, current_step_size)

    sampler = _make_adaptive_sampler("mala", build_algorithm, step_size, warmup, acceptance)
    settings = {"step_size": step_size, "warmup": warmup, "acceptance": acceptance}
    return NamedSampler("mala", settings, sampler)


def hmc(
    *, step_size: float = 0.02, leapfrogs: int = 10, warmup: int = 100, acceptance: float = 0.8
) -> Sampler:
    """Hamiltonian Monte Carlo with an identity mass matrix, which is exact after its warmup.

    Args:
        step_size: The initial step size, above 0.
        leapfrogs: The number of leapfrog steps, and so of gradients, per proposal, in [1, 10,000].
        warmup: The number of steps in which each chain tunes its step size, at most 1,000,000.
        acceptance: The target acceptance rate of the tuning, in (0, 1).

    Returns:
        A sampler that treats the objective as a log-density.

    Raises:
        UsageError: If a setting is out of range.
    """
    import blackjax

    check_integer("hmc.leapfrogs", leapfrogs, 1, 10_000)

    def build_algorithm(
        objective: Objective, current_step_size: ArrayLike, position: Position
    ) -> SamplingAlgorithm:
        inverse_mass_matrix = jnp.ones(optax.tree.size(position))
        return blackjax.hmc(objective, current_step_size, inverse_mass_matrix, leapfrogs)

    sampler = _make_adaptive_sampler("hmc", build_algorithm, step_size, warmup, acceptance)
    settings = {
        "step_size": step_size,
        "leapfrogs": leapfrogs,
        "warmup": warmup,
        "acceptance": acceptance,
    }
    return NamedSampler("hmc", settings, sampler)
