"""The search loop: a batch of chains with per-chain stopping, and no host round trip."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from icnjax.samplers.base import Kernel, KernelState, Position, PyTree, Sampler, StepInfo, is_exact
from icnjax.samplers.stopping import StoppingCriterion, never
from icnjax.samplers.tracing import match_varying_axes

type Condition = PyTree
"""Constant data of one chain, such as its class."""
type ConditionalObjective = Callable[[Position, Condition], jax.Array]
type Projection = Callable[[Position], Position]

# An idle slot costs as much as an active one, so the last chains continue in loops whose slot
# count is divided by each of these factors.
_NARROWING_FACTORS = (4, 16)


class SearchResult(NamedTuple):
    """The outcome of N chains. Every field has a leading axis of length N.

    Attributes:
        position: The final positions, with the pytree structure of the initial ones.
        value: The objective at the final positions, float32.
        steps: The number of steps that each chain took, int32.
        gradients: The number of gradient evaluations that each chain used, int32.
    """

    position: Position
    value: jax.Array
    steps: jax.Array
    gradients: jax.Array


class _Chains(NamedTuple):
    """The loop carry: one row per chain or, under `vmap`, a single chain."""

    state: KernelState
    value: jax.Array
    step_count: jax.Array
    gradient_count: jax.Array
    is_done: jax.Array


def _return_unchanged(position: Position) -> Position:
    return position


def _get_position(position: Position, info: StepInfo) -> Position:
    return position


def _build_kernel(
    sampler: Sampler, objective: ConditionalObjective, condition: Condition
) -> Kernel:
    return sampler(lambda position: objective(position, condition))


def _initialize_chain(
    key: jax.Array,
    position: Position,
    condition: Condition,
    *,
    objective: ConditionalObjective,
    sampler: Sampler,
    stop: StoppingCriterion = never,
) -> KernelState:
    """Initialize one chain, with the varying axes that it has after a step under `shard_map`.

    A loop carry cannot change its varying axes. The position is cast before any gradient is
    taken, because the gradient with respect to a replicated position is summed over the devices.
    """
    kernel = _build_kernel(sampler, objective, condition)

    def evaluate_objective() -> PyTree:
        value = objective(position, condition)
        return key, position, condition, value, stop(value)

    varying_position = match_varying_axes(position, evaluate_objective)
    varying_key = match_varying_axes(key, lambda: varying_position)
    # The hyperparameters of the sampler may vary over further axes.
    initial_position = match_varying_axes(
        varying_position, lambda: kernel.step(varying_key, kernel.init(varying_position))
    )
    return match_varying_axes(kernel.init(initial_position), lambda: initial_position)


def search(
    objective: ConditionalObjective,
    start: Position,
    sampler: Sampler,
    stop: StoppingCriterion = never,
    project: Projection = _return_unchanged,
    *,
    keys: jax.Array,
    max_steps: int,
    conditions: Condition = None,
    slots: int | None = None,
    measure_end: bool = True,
) -> SearchResult:
    """Maximize an objective with N independent chains, each of which stops on its own.

    A chain stops when `stop` holds, after `max_steps` steps, or when its objective is not finite.
    Its trajectory depends only on its key, not on `slots` or on the other chains. An exact sampler
    ignores `stop` and `project`. The loop has no reverse-mode derivative.

    Args:
        objective: `objective(position, condition)`, a scalar function of a single chain.
        start: The initial positions, a pytree whose leaves have a leading axis of length N.
        sampler: The update rule, such as `adam()`.
        stop: A predicate on the objective value of a single chain, such as `above(0.0)`.
        project: Maps the position of a single chain into the feasible set. It is applied to the
            initial position and after every step.
        keys: N random keys, one per chain.
        max_steps: The largest number of steps of a chain.
        conditions: A pytree whose leaves have a leading axis of length N, or None.
        slots: How many chains advance at once, which bounds the memory. A finished chain frees its
            slot for another. None advances all N.
        measure_end: If False, the evaluation after step `max_steps` is skipped, and a chain that
            takes that step reports the value from before it.

    Returns:
        The final position, objective value and cost of each chain.
    """
    if is_exact(sampler):
        stop, project = never, _return_unchanged
    start, conditions = jax.tree.map(jnp.asarray, (start, conditions))
    chain_count = len(keys)
    slot_count = min(slots or chain_count, chain_count)

    def step_chain(chain: _Chains, key: jax.Array, condition: Condition) -> _Chains:
        kernel = _build_kernel(sampler, objective, condition)
        # Stored runs depend on this derivation of the step's key.
        next_state, info = kernel.step(jax.random.fold_in(key, chain.step_count), chain.state)
        next_state = next_state._replace(position=project(next_state.position))
        # `info.value` belongs to the position before the step, so a finished chain keeps that one.
        is_done = (
            chain.is_done
            | stop(info.value)
            | (chain.step_count >= max_steps)
            | ~jnp.isfinite(info.value)
        )
        state = jax.tree.map(lambda old, new: jnp.where(is_done, old, new), chain.state, next_state)
        step_count = chain.step_count + jnp.where(is_done, 0, 1)
        if not measure_end:
            is_done |= step_count >= max_steps
        return _Chains(
            state=state,
            value=jnp.where(chain.is_done, chain.value, info.value),
            step_count=step_count,
            gradient_count=chain.gradient_count + jnp.where(chain.is_done, 0, info.gradients),
            is_done=is_done,
        )

    def step_active_chains(width: int, chains: _Chains) -> _Chains:
        if width == chain_count:
            return jax.vmap(step_chain)(chains, keys, conditions)
        # Scheduling the chains with the fewest steps keeps the slots occupied for longest.
        priorities = -jnp.where(chains.is_done, max_steps + 1, chains.step_count)
        _, indices = lax.top_k(priorities, width)
        scheduled = jax.tree.map(lambda leaf: leaf[indices], (chains, keys, conditions))
        advanced = jax.vmap(step_chain)(*scheduled)
        return jax.tree.map(
            lambda leaf, rows: leaf.at[indices].set(rows, unique_indices=True), chains, advanced
        )

    def has_more_active_chains(limit: int, chains: _Chains) -> jax.Array:
        return jnp.count_nonzero(~chains.is_done) > limit

    initialize = functools.partial(
        _initialize_chain, objective=objective, sampler=sampler, stop=stop
    )
    states = jax.vmap(initialize)(keys, jax.vmap(project)(start), conditions)
    chains = _Chains(
        state=states,
        value=jnp.zeros(chain_count, jnp.float32),
        step_count=jnp.zeros(chain_count, jnp.int32),
        gradient_count=jnp.zeros(chain_count, jnp.int32),
        is_done=jnp.zeros(chain_count, bool),
    )
    chains = match_varying_axes(chains, lambda: states)

    widths = [slot_count]
    if stop is not never:
        widths += [
            slot_count // factor for factor in _NARROWING_FACTORS if slot_count // factor > 1
        ]
    for width in widths:
        # Each loop but the last hands over to the next once half of its slots are idle.
        active_limit = 0 if width == widths[-1] else width // 2
        chains = lax.while_loop(
            functools.partial(has_more_active_chains, active_limit),
            functools.partial(step_active_chains, width),
            chains,
        )
    return SearchResult(
        position=chains.state.position,
        value=chains.value,
        steps=chains.step_count,
        gradients=chains.gradient_count,
    )


def trace(
    objective: ConditionalObjective,
    start: Position,
    sampler: Sampler,
    observe: Callable[[Position, StepInfo], PyTree] = _get_position,
    *,
    keys: jax.Array,
    steps: int,
    conditions: Condition = None,
    slots: int | None = None,
) -> tuple[Position, PyTree]:
    """Run N chains for a fixed number of steps, without projection, and record every step.

    Args:
        objective: `objective(position, condition)`, a scalar function of a single chain.
        start: The initial positions, a pytree whose leaves have a leading axis of length N.
        sampler: The update rule, such as `mala()`.
        observe: Maps the position before a step, and that step's `StepInfo`, to the values to
            record. The default records the position.
        keys: N random keys, one per chain.
        steps: The number of steps of every chain.
        conditions: A pytree whose leaves have a leading axis of length N, or None.
        slots: How many chains run at once. None runs all N.

    Returns:
        The final positions, and the recorded values with leading axes (N, `steps`).
    """

    def run_chain(inputs: tuple[Position, jax.Array, Condition]) -> tuple[Position, PyTree]:
        position, key, condition = inputs
        kernel = _build_kernel(sampler, objective, condition)
        initial_state = _initialize_chain(
            key, position, condition, objective=objective, sampler=sampler
        )
        key = match_varying_axes(key, lambda: initial_state)

        def step_chain(state: KernelState, step_index: jax.Array) -> tuple[KernelState, PyTree]:
            next_state, info = kernel.step(jax.random.fold_in(key, step_index), state)
            return next_state, observe(state.position, info)

        final_state, observations = lax.scan(step_chain, initial_state, jnp.arange(steps))
        return final_state.position, observations

    slot_count = min(slots or len(keys), len(keys))
    return lax.map(run_chain, (start, keys, conditions), batch_size=slot_count)
