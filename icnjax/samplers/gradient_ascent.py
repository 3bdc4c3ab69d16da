"""Samplers that follow the gradient, with or without noise, and never reject a step."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from icnjax.checks import check_number
from icnjax.samplers.base import Kernel, NamedSampler, Objective, Position, Sampler, StepInfo


class _OptaxState(NamedTuple):
    position: Position
    optimizer_state: optax.OptState
    step_count: jax.Array


class _PolyakState(NamedTuple):
    position: Position


class _MomentumState(NamedTuple):
    position: Position
    velocity: Position


def from_optax(
    optimizer: optax.GradientTransformation,
    *,
    noise: optax.Schedule | None = None,
    name: str = "from_optax",
    settings: Mapping[str, object] | None = None,
) -> Sampler:
    """Turn an Optax optimizer into a sampler that maximizes the objective.

    An Optax transformation is a pair of closures, whose hyperparameters cannot be read. Pass
    `name` and `settings` if a run should refuse to resume after they change.

    Args:
        optimizer: Any gradient transformation. It receives the negated gradient.
        noise: Maps the step index to the standard deviation of Gaussian noise that is added to
            the update. None adds no noise.
        name: The name that a run records.
        settings: The hyperparameters that a run records. They do not affect the sampler.

    Returns:
        A sampler that uses one gradient per step.
    """

    def build_kernel(objective: Objective) -> Kernel:
        def init(position: Position) -> _OptaxState:
            return _OptaxState(position, optimizer.init(position), step_count=jnp.int32(0))

        def step(key: jax.Array, state: _OptaxState) -> tuple[_OptaxState, StepInfo]:
            value, gradient = jax.value_and_grad(objective)(state.position)
            negative_gradient = jax.tree.map(jnp.negative, gradient)
            updates, optimizer_state = optimizer.update(
                negative_gradient, state.optimizer_state, state.position
            )
            if noise is not None:
                standard_noise = optax.tree.random_like(key, updates)
                updates = optax.tree.add_scale(updates, noise(state.step_count), standard_noise)
            position = optax.apply_updates(state.position, updates)
            return _OptaxState(position, optimizer_state, state.step_count + 1), StepInfo(value)

        return Kernel(init, step)

    return NamedSampler(name, dict(settings or {}), build_kernel)


def sgd(*, step_size: float = 0.25) -> Sampler:
    """Gradient ascent.

    Args:
        step_size: The multiplier of the gradient, above 0.

    Returns:
        A deterministic sampler.

    Raises:
        UsageError: If `step_size` is out of range.
    """
    check_number("sgd.step_size", step_size, 0, exclude_minimum=True)
    return from_optax(optax.sgd(step_size), name="sgd", settings={"step_size": step_size})


def adam(*, step_size: float = 0.02, beta1: float = 0.5) -> Sampler:
    """Gradient ascent with Adam, as in the experiments of Jin, Lazarow and Tu (2017).

    Args:
        step_size: The learning rate, above 0. It approximates the change of a coordinate per step.
        beta1: The decay rate of the first moment, in [0, 1).

    Returns:
        A deterministic sampler.

    Raises:
        UsageError: If a setting is out of range.
    """
    check_number("adam.step_size", step_size, 0, exclude_minimum=True)
    check_number("adam.beta1", beta1, 0, 1, exclude_maximum=True)
    settings = {"step_size": step_size, "beta1": beta1}
    return from_optax(optax.adam(step_size, b1=beta1), name="adam", settings=settings)


def langevin(*, step_size: float = 0.5, decay: float = 0.99, temperature: float = 1.0) -> Sampler:
    """The annealed Langevin update of Jin, Lazarow and Tu (2017), which is not an exact sampler.

    Step t adds `e / 2 * gradient + N(0, temperature * e)`, where `e = step_size * decay**t`.

    Args:
        step_size: The initial value of `e`, above 0.
        decay: The factor by which `e` shrinks per step, in (0, 1].
        temperature: The multiplier of the noise variance, at least 0.

    Returns:
        A stochastic sampler.

    Raises:
        UsageError: If a setting is out of range.
    """
    check_number("langevin.step_size", step_size, 0, exclude_minimum=True)
    check_number("langevin.decay", decay, 0, 1, exclude_minimum=True)
    check_number("langevin.temperature", temperature, 0)
    schedule = optax.exponential_decay(step_size, transition_steps=1, decay_rate=decay)
    return from_optax(
        optax.sgd(lambda step_index: schedule(step_index) / 2),
        noise=lambda step_index: jnp.sqrt(temperature * schedule(step_index)),
        name="langevin",
        settings={"step_size": step_size, "decay": decay, "temperature": temperature},
    )


def ula(*, step_size: float = 0.25, temperature: float = 1.0) -> Sampler:
    """The unadjusted Langevin algorithm.

    Its stationary distribution approaches `exp(objective / temperature)` as `step_size` shrinks.

    Args:
        step_size: The multiplier of the gradient, above 0.
        temperature: At least 0. The noise variance is `2 * step_size * temperature`.

    Returns:
        A stochastic sampler.

    Raises:
        UsageError: If a setting is out of range.
    """
    check_number("ula.step_size", step_size, 0, exclude_minimum=True)
    check_number("ula.temperature", temperature, 0)
    noise_stddev = (2 * step_size * temperature) ** 0.5
    return from_optax(
        optax.sgd(step_size),
        noise=lambda step_index: noise_stddev,
        name="ula",
        settings={"step_size": step_size, "temperature": temperature},
    )


def _normalize_root_mean_square(array: jax.Array) -> jax.Array:
    return array * lax.rsqrt(jnp.square(array).mean() + 1e-30)


def polyak(*, step_size: float = 0.5) -> Sampler:
    """Gradient ascent with the step size of Polyak (1969), for an objective whose maximum is 0.

    Each step moves to where the linearized objective reaches 0. Every leaf of the position moves
    by the same root-mean-square distance.

    Args:
        step_size: The upper bound of that distance, above 0.

    Returns:
        A deterministic sampler.

    Raises:
        UsageError: If `step_size` is out of range.
    """
    check_number("polyak.step_size", step_size, 0, exclude_minimum=True)

    def build_kernel(objective: Objective) -> Kernel:
        def step(key: jax.Array, state: _PolyakState) -> tuple[_PolyakState, StepInfo]:
            value, gradient = jax.value_and_grad(objective)(state.position)
            direction = jax.tree.map(_normalize_root_mean_square, gradient)
            directional_derivative = optax.tree.vdot(gradient, direction)
            distance = jnp.minimum(-value / (directional_derivative + 1e-12), step_size)
            position = optax.tree.add_scale(state.position, distance, direction)
            return _PolyakState(position), StepInfo(value)

        return Kernel(_PolyakState, step)

    return NamedSampler("polyak", {"step_size": step_size}, build_kernel)


def sghmc(*, step_size: float = 0.05, friction: float = 0.1, temperature: float = 1.0) -> Sampler:
    """Stochastic-gradient Hamiltonian Monte Carlo: Langevin dynamics with momentum.

    This is equation 15 of Chen, Fox and Guestrin (2014). BlackJAX's version resamples the momentum
    in every call and does not return the objective, so stopping would cost a second evaluation.

    Args:
        step_size: The multiplier of the gradient, above 0.
        friction: The fraction of the velocity that is lost per step, in (0, 1].
        temperature: At least 0. The noise variance is `2 * friction * step_size * temperature`.

    Returns:
        A stochastic sampler.

    Raises:
        UsageError: If a setting is out of range.
    """
    check_number("sghmc.step_size", step_size, 0, exclude_minimum=True)
    check_number("sghmc.friction", friction, 0, 1, exclude_minimum=True)
    check_number("sghmc.temperature", temperature, 0)
    noise_stddev = (2 * friction * step_size * temperature) ** 0.5

    def update_velocity(velocity: jax.Array, gradient: jax.Array, noise: jax.Array) -> jax.Array:
        return (1 - friction) * velocity + step_size * gradient + noise_stddev * noise

    def build_kernel(objective: Objective) -> Kernel:
        def init(position: Position) -> _MomentumState:
            return _MomentumState(position, velocity=optax.tree.zeros_like(position))

        def step(key: jax.Array, state: _MomentumState) -> tuple[_MomentumState, StepInfo]:
            value, gradient = jax.value_and_grad(objective)(state.position)
            standard_noise = optax.tree.random_like(key, gradient)
            velocity = jax.tree.map(update_velocity, state.velocity, gradient, standard_noise)
            position = optax.tree.add(state.position, velocity)
            return _MomentumState(position, velocity), StepInfo(value)

        return Kernel(init, step)

    settings = {"step_size": step_size, "friction": friction, "temperature": temperature}
    return NamedSampler("sghmc", settings, build_kernel)
