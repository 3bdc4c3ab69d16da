"""Cloning and matching of feature vectors, as pure functions.

The terms are those of "A Novel Hybrid CNN-AIS Visual Pattern Recognition Engine": an antibody is a
stored feature vector, an antigen is a query, and affinity is their similarity.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from icnjax.ops.features import normalize_l2

type Array = jax.Array | np.ndarray

_MIN_AFFINITY = 0.1
_ANTIGEN_BATCH_SIZE = 128


class MatchResult(NamedTuple):
    """The classification of each antigen.

    Attributes:
        classes: The predicted class, or -1 if no class qualifies.
        match_count: The number of matching antibodies of that class, or 0.
        avidity: The mean affinity of those antibodies, or 0.
    """

    classes: Array
    match_count: Array
    avidity: Array


def compute_affinity(first: jax.Array, second: jax.Array) -> jax.Array:
    """Compute the cosine similarity: the paper's inner product, of L2-normalized vectors.

    Args:
        first: Floats (..., features).
        second: Floats that broadcast with `first`.

    Returns:
        Similarities in [-1, 1], without the feature axis.
    """
    return (normalize_l2(first) * normalize_l2(second)).sum(-1)


def generate_clones(
    key: jax.Array,
    parents: jax.Array,
    partners: jax.Array,
    *,
    clones: int,
    mutation: float,
    crossover: float,
    threshold: float,
) -> tuple[jax.Array, jax.Array]:
    """Clone feature vectors with crossover and mutation, and select among the clones.

    The higher a parent's affinity with its partner, the more clones it has and the less they
    mutate. The clones are differentiable in both `parents` and `partners`.

    Args:
        key: A random key.
        parents: Floats (N, features).
        partners: The crossover partner of each parent, (N, features).
        clones: The largest number of clones of a parent. It has `round(clones * affinity)`, and at
            least one.
        mutation: The standard deviation of the Gaussian noise at affinity 1, relative to the root
            mean square of the parent. It is divided by the affinity.
        crossover: The probability that a feature is copied from the partner.
        threshold: A clone is selected if its affinity with the parent or the partner reaches this.

    Returns:
        The clones (`clones`, N, features), and a bool mask (`clones`, N) of the selected ones.

    Raises:
        AssertionError: If an array has the wrong shape.
    """
    chex.assert_rank(parents, 2)
    chex.assert_equal_shape([parents, partners])
    # Stored runs and albums depend on the order of these keys.
    crossover_key, mutation_key = jax.random.split(key)
    shape = (clones, *parents.shape)
    affinities = lax.stop_gradient(compute_affinity(parents, partners)).clip(min=_MIN_AFFINITY)
    is_from_partner = jax.random.bernoulli(crossover_key, crossover, shape)
    root_mean_squares = jnp.sqrt(jnp.square(parents).mean(-1) + 1e-12)
    stddevs = mutation / affinities * root_mean_squares
    noise = stddevs[:, None] * jax.random.normal(mutation_key, shape)
    vectors = jnp.where(is_from_partner, partners, parents) + noise

    clone_counts = jnp.round(clones * affinities).clip(min=1)
    is_within_count = jnp.arange(clones)[:, None] < clone_counts
    best_affinities = jnp.maximum(
        compute_affinity(vectors, parents), compute_affinity(vectors, partners)
    )
    return vectors, is_within_count & (best_affinities >= threshold)


def classify_by_affinities(
    affinities: jax.Array,
    antibody_classes: jax.Array,
    class_count: int,
    *,
    threshold: ArrayLike,
    min_matches: int,
) -> MatchResult:
    """Classify one antigen with the paper's two-phase rule.

    A class qualifies if enough of its antibodies match. Among those, the class with the highest
    sum of match count and mean affinity wins. The counts are scaled to the size of the smallest
    pool, because large classes would otherwise win.

    Args:
        affinities: The antigen's affinity with each antibody, (M,).
        antibody_classes: The class of each antibody, (M,), with -1 for an empty entry.
        class_count: The number of classes.
        threshold: An antibody matches if its affinity reaches this.
        min_matches: The number of matches with which a class qualifies.

    Returns:
        A result whose fields are scalars.
    """

    def sum_by_class(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, antibody_classes, class_count)

    is_match = affinities >= threshold
    pool_sizes = sum_by_class(jnp.ones(len(affinities), jnp.float32))
    match_counts = sum_by_class(is_match.astype(jnp.float32))
    avidities = sum_by_class(jnp.where(is_match, affinities, 0)) / match_counts.clip(min=1)
    min_pool_size = pool_sizes.min(where=pool_sizes > 0, initial=len(antibody_classes))
    scores = match_counts * min_pool_size / pool_sizes.clip(min=1) + avidities
    best_class = jnp.where(match_counts >= min_matches, scores, -jnp.inf).argmax()
    is_qualified = match_counts[best_class] >= min_matches
    return MatchResult(
        classes=jnp.where(is_qualified, best_class, -1),
        match_count=jnp.where(is_qualified, match_counts[best_class], 0),
        avidity=jnp.where(is_qualified, avidities[best_class], 0),
    )


def classify_features(
    antigens: Array,
    antibodies: Array,
    antibody_classes: Array,
    class_count: int,
    *,
    threshold: float = -1.0,
    distance_tolerance: float = 0.5,
    min_matches: int = 1,
) -> MatchResult:
    """Apply `classify_by_affinities` to feature vectors, with a threshold that adapts to each.

    Args:
        antigens: The feature vectors to classify, (N, features).
        antibodies: The stored feature vectors, (M, features).
        antibody_classes: The class of each antibody, (M,), with -1 for an empty entry.
        class_count: The number of classes.
        threshold: The lowest affinity that can match.
        distance_tolerance: An antibody matches only if its cosine distance is at most `1 + reach`
            times that of the nearest antibody.
        min_matches: The number of matches with which a class qualifies.

    Returns:
        A result whose fields are NumPy arrays of shape (N,).
    """

    @jax.jit
    def classify_all(
        antigens: jax.Array, antibodies: jax.Array, antibody_classes: jax.Array
    ) -> MatchResult:
        unit_antibodies = normalize_l2(antibodies.astype(jnp.float32))

        def classify_antigen(antigen: jax.Array) -> MatchResult:
            affinities = jnp.dot(unit_antibodies, normalize_l2(antigen), precision="highest")
            best_affinity = affinities.max(where=antibody_classes >= 0, initial=-1)
            nearest_distance = (1 - best_affinity).clip(min=1e-6)
            return classify_by_affinities(
                affinities,
                antibody_classes,
                class_count,
                threshold=jnp.maximum(threshold, 1 - (1 + distance_tolerance) * nearest_distance),
                min_matches=min_matches,
            )

        return lax.map(classify_antigen, antigens, batch_size=_ANTIGEN_BATCH_SIZE)

    return jax.device_get(classify_all(antigens, antibodies, antibody_classes))
