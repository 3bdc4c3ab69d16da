"""Targets of the sampler benchmark: a classifier's logits, or an analytic density."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from icnjax.data import LabeledImages
from icnjax.data.splits import select_balanced_indices
from icnjax.errors import get_by_name
from icnjax.evaluation.batching import make_array_mapper
from icnjax.inference.classifier import Classifier
from icnjax.methods.icn_loss import compute_reference_log_density, sample_reference_noise
from icnjax.methods.synthesis import clip_pixels, run_for_each_class
from icnjax.tasks import Variables

_REAL_EXAMPLE_COUNT = 2000
_GAUSSIAN_STDDEVS = np.geomspace(0.5, 2, 50, dtype=np.float32)
_MIXTURE_MEANS = np.array([[2, 2], [2, -2], [-2, 2], [-2, -2]], np.float32)


class ChainResults(NamedTuple):
    """The outcome of each chain. Every array starts with the batch axes of the chains.

    Attributes:
        positions: The final positions, after projection.
        reached_threshold: Whether the objective exceeded the target's threshold.
        steps_to_threshold: The number of steps until it did, or all steps if it never did.
        gradients_to_threshold: The number of gradient evaluations in those steps.
        gradient_counts: The total number of gradient evaluations.
        statistics: For an exact sampler, the traced statistics of the second half of the chain,
            with trailing axes (step, statistic). None for other samplers.
    """

    positions: jax.Array
    reached_threshold: jax.Array
    steps_to_threshold: jax.Array
    gradients_to_threshold: jax.Array
    gradient_counts: jax.Array
    statistics: jax.Array | None = None


type ChainRunner = Callable[..., ChainResults]
"""`(objective, initial_positions, *, keys, conditions)`, for a flat batch of chains."""


class SamplerTarget(NamedTuple):
    """One objective for each class. Chains form a grid of shape (chains per class, classes).

    Attributes:
        variables: The network's variables. Empty for an analytic density.
        threshold: The median objective of real examples.
        real_features: For each class, the features of its real examples, of shape (N, D).
        sample_initial_positions: Maps a key and the grid shape to the initial positions.
        run_chain_grid: Maps `(run_chains, variables, initial_positions, keys)` to the results of
            `run_chains` on each class's objective. Positions, keys and results are grids.
        compute_features: Maps a flat batch of positions to features of shape (N, D).
        project: Maps a position into the valid domain.
        reference_log_density: The log-density that exact samplers add to the objective.
    """

    variables: Variables
    threshold: float
    real_features: list[np.ndarray]
    sample_initial_positions: Callable[[jax.Array, tuple[int, int]], jax.Array]
    run_chain_grid: Callable[[ChainRunner, Variables, jax.Array, jax.Array], ChainResults]
    compute_features: Callable[[np.ndarray], np.ndarray] = lambda positions: positions
    project: Callable[[jax.Array], jax.Array] = lambda position: position
    reference_log_density: Callable[[jax.Array], ArrayLike] = lambda position: 0.0


def build_classifier_target(classifier: Classifier, real_data: LabeledImages) -> SamplerTarget:
    """Build the target whose objectives are a classifier's class logits.

    Args:
        classifier: A trained classifier. Its last hidden layer supplies the features.
        real_data: Real images, labeled with the classifier's class indices. A class-balanced
            subset of at most 2,000 is used.

    Returns:
        A target whose chains start from ICN's reference noise and stay in [0, 1].
    """
    network = classifier.network
    variables = classifier.learned.variables

    def compute_flat_features(variables: Variables, images: jax.Array) -> jax.Array:
        return lax.collapse(network.features(variables, images), 1)

    def sample_initial_positions(key: jax.Array, grid_shape: tuple[int, int]) -> jax.Array:
        return sample_reference_noise(key, (*grid_shape, *classifier.image_shape))

    def run_chain_grid(
        run_chains: ChainRunner, variables: Variables, initial_positions: jax.Array, keys: jax.Array
    ) -> ChainResults:
        return run_for_each_class(run_chains, network, variables, initial_positions, keys)

    compute_features = functools.partial(make_array_mapper(compute_flat_features), variables)
    subset = real_data.select(select_balanced_indices(real_data.labels, _REAL_EXAMPLE_COUNT))
    features = compute_features(subset.images)
    assert classifier.learned.real_logit is not None
    return SamplerTarget(
        variables=variables,
        threshold=float(classifier.learned.real_logit),
        real_features=[
            features[subset.labels == label] for label in network.task.generative_classes
        ],
        sample_initial_positions=sample_initial_positions,
        run_chain_grid=run_chain_grid,
        compute_features=compute_features,
        project=clip_pixels,
        reference_log_density=compute_reference_log_density,
    )


class AnalyticDensity(NamedTuple):
    """A density that can be sampled exactly.

    Attributes:
        log_density: The unnormalized log-density of one position of shape (D,).
        samples: Independent samples from it, of shape (N, D).
    """

    log_density: Callable[[jax.Array], jax.Array]
    samples: np.ndarray


def _build_gaussian_density(rng: np.random.Generator) -> AnalyticDensity:
    def log_density(x: jax.Array) -> jax.Array:
        return -0.5 * jnp.square(x / _GAUSSIAN_STDDEVS).sum()

    noise = rng.normal(size=(_REAL_EXAMPLE_COUNT, len(_GAUSSIAN_STDDEVS)))
    return AnalyticDensity(log_density, samples=noise * _GAUSSIAN_STDDEVS)


def _build_banana_density(rng: np.random.Generator) -> AnalyticDensity:
    def log_density(x: jax.Array) -> jax.Array:
        return -0.5 * (x[0] ** 2 + (x[1] - x[0] ** 2 / 2) ** 2)

    first_coordinates, residuals = rng.normal(size=(2, _REAL_EXAMPLE_COUNT))
    second_coordinates = residuals + first_coordinates**2 / 2
    samples = np.stack([first_coordinates, second_coordinates], axis=1)
    return AnalyticDensity(log_density, samples)


def _build_mixture_density(rng: np.random.Generator) -> AnalyticDensity:
    def log_density(x: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(-0.5 * jnp.square(x - _MIXTURE_MEANS).sum(axis=1))

    means = rng.choice(_MIXTURE_MEANS, _REAL_EXAMPLE_COUNT)
    return AnalyticDensity(log_density, samples=means + rng.normal(size=means.shape))


ANALYTIC_DENSITIES: dict[str, Callable[[np.random.Generator], AnalyticDensity]] = {
    "gaussian": _build_gaussian_density,
    "banana": _build_banana_density,
    "mixture": _build_mixture_density,
}


def build_analytic_target(name: str) -> SamplerTarget:
    """Build a single-class target from an analytic density.

    Args:
        name: A key of `ANALYTIC_DENSITIES`.

    Returns:
        A target whose real examples are exact samples. Chains start from a zero-mean Gaussian
        with twice the standard deviation of those samples.

    Raises:
        UsageError: If `name` is unknown.
    """
    build_density = get_by_name("target", name, ANALYTIC_DENSITIES)
    log_density, samples = build_density(np.random.default_rng(0))

    def sample_initial_positions(key: jax.Array, grid_shape: tuple[int, int]) -> jax.Array:
        return 2 * samples.std(axis=0) * jax.random.normal(key, (*grid_shape, samples.shape[1]))

    def run_chain_grid(
        run_chains: ChainRunner, variables: Variables, initial_positions: jax.Array, keys: jax.Array
    ) -> ChainResults:
        results = run_chains(
            lambda position, condition: log_density(position),
            initial_positions[:, 0],
            keys=keys[:, 0],
            conditions=None,
        )
        return jax.tree.map(lambda array: array[:, None], results)

    return SamplerTarget(
        variables={},
        threshold=float(np.median(jax.vmap(log_density)(jnp.asarray(samples)))),
        real_features=[samples],
        sample_initial_positions=sample_initial_positions,
        run_chain_grid=run_chain_grid,
    )
