"""The clonal selection layer of "A Novel Hybrid CNN-AIS Visual Pattern Recognition Engine"."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax

from icnjax.checks import check_integer, check_number
from icnjax.methods.immune import generate_clones
from icnjax.samplers.tracing import match_varying_axes

DEFAULT_CLONES = 4
DEFAULT_MUTATION = 0.3
DEFAULT_CROSSOVER = 0.3
DEFAULT_THRESHOLD = 0.5


class Antibodies(NamedTuple):
    """An immutable ring buffer of feature vectors for each class.

    Checkpoints store the fields by name and in this order.

    Attributes:
        vectors: Floats (classes, capacity, features).
        added: The number of vectors added to each class so far, int32 (classes,).
    """

    vectors: jax.Array
    added: jax.Array

    @classmethod
    def create(cls, class_count: int, capacity: int, feature_count: int) -> Antibodies:
        """Create empty buffers.

        Args:
            class_count: The number of classes.
            capacity: The largest number of vectors of one class, at least 1.
            feature_count: The number of features of one example.

        Returns:
            Buffers of size 0.

        Raises:
            UsageError: If `capacity` is not a positive integer.
        """
        check_integer("capacity", capacity, 1)
        return cls(
            vectors=jnp.zeros((class_count, capacity, feature_count)),
            added=jnp.zeros(class_count, jnp.int32),
        )

    @property
    def sizes(self) -> jax.Array:
        """The number of vectors that each class holds now, int32 (classes,)."""
        return jnp.minimum(self.added, self.vectors.shape[1])

    def add(self, vectors: jax.Array, labels: jax.Array, mask: jax.Array) -> Antibodies:
        """Insert vectors, replacing the oldest of their class if necessary.

        Args:
            vectors: Floats (N, features).
            labels: Their classes, integers (N,).
            mask: bool (N,), true for the vectors to insert. One call inserts at most `capacity`
                vectors of a class.

        Returns:
            The updated buffers.
        """
        class_count, capacity, _ = self.vectors.shape
        ranks_in_class = jnp.tril((labels[:, None] == labels) & mask, -1).sum(-1)
        is_inserted = mask & (ranks_in_class < capacity)
        # The index `capacity` is out of bounds, so the scatter drops those rows.
        indices = jnp.where(is_inserted, (self.added[labels] + ranks_in_class) % capacity, capacity)
        inserted_counts = jnp.bincount(labels, is_inserted.astype(jnp.int32), length=class_count)
        return Antibodies(
            vectors=self.vectors.at[labels, indices].set(vectors, mode="drop"),
            added=self.added + inserted_counts,
        )


class Clones(NamedTuple):
    """The K clones of each of N examples. Row `k * N + i` is clone `k` of example `i`.

    Attributes:
        features: Floats (K * N, ...), with the trailing shape of the original features.
        labels: The class of each clone, (K * N,).
        is_selected: bool (K * N,). Only the selected clones should enter the loss.
    """

    features: jax.Array
    labels: jax.Array
    is_selected: jax.Array


def check_clonal_settings(
    prefix: str, *, clones: int, mutation: float, crossover: float, threshold: float
) -> None:
    """Check the settings of `apply_clonal_selection`.

    Args:
        prefix: The text before a setting's name in error messages.
        clones: An integer in [1, 256].
        mutation: A number of at least 0.
        crossover: A number in [0, 1].
        threshold: A number in [0, 1].

    Raises:
        UsageError: If a setting is out of range.
    """
    check_integer(f"{prefix}clones", clones, 1, 256)
    check_number(f"{prefix}mutation", mutation, 0)
    check_number(f"{prefix}crossover", crossover, 0, 1)
    check_number(f"{prefix}threshold", threshold, 0, 1)


def _select_crossover_partners(
    key: jax.Array,
    antibodies: Antibodies,
    vectors: jax.Array,
    labels: jax.Array,
    is_real: jax.Array,
) -> jax.Array:
    """Sample another real row of the same class, or else an antibody, or else the row itself."""
    batch_key, antibody_key = jax.random.split(key)
    is_candidate = (labels[:, None] == labels) & is_real & ~jnp.eye(len(labels), dtype=bool)
    batch_partners = vectors[jax.random.categorical(batch_key, jnp.where(is_candidate, 0, -1e9))]
    pool_sizes = antibodies.sizes[labels]
    antibody_indices = jax.random.randint(antibody_key, labels.shape, 0, pool_sizes)
    antibody_partners = antibodies.vectors[labels, antibody_indices]
    fallback_partners = jnp.where(pool_sizes[:, None] > 0, antibody_partners, vectors)
    return jnp.where(is_candidate.any(-1, keepdims=True), batch_partners, fallback_partners)


def apply_clonal_selection(
    key: jax.Array,
    antibodies: Antibodies,
    features: jax.Array,
    labels: jax.Array,
    *,
    is_synthetic: jax.Array | None = None,
    clones: int = DEFAULT_CLONES,
    mutation: float = DEFAULT_MUTATION,
    crossover: float = DEFAULT_CROSSOVER,
    threshold: float = DEFAULT_THRESHOLD,
    axis_name: Hashable | None = None,
) -> tuple[Clones, Antibodies]:
    """Augment a batch in feature space by cloning, crossover and mutation within each class.

    Apply it between a model's feature extractor and its head, in training only. Each example's
    crossover partner is another example of its class in the batch or, failing that, an antibody.
    Gradients flow through the clones to `features`, but not through the antibodies.

    Args:
        key: A random key.
        antibodies: The layer's state, initially `Antibodies.create(...)`.
        features: Floats (N, ...). The trailing axes are flattened into one feature vector.
        labels: Integers (N,) in [0, classes).
        is_synthetic: Optional bool (N,), true for rows that are neither cloned nor used as
            partners.
        clones: The largest number K of clones of an example, in [1, 256]. It has K times its
            affinity (cosine similarity) with its partner, and at least one.
        mutation: The standard deviation of the Gaussian mutation, relative to the root mean square
            of the example's features. It is divided by the affinity.
        crossover: The probability that a feature is copied from the partner, in [0, 1].
        threshold: A clone is selected if its affinity with a parent reaches this, in [0, 1].
        axis_name: The axis of a `pmap` or `shard_map` over the batch. The antibodies then receive
            the clones of all devices, and so stay replicated.

    Returns:
        The clones, and the antibodies with the first clone of each example added if it is selected.

    Raises:
        AssertionError: If an array has the wrong shape or dtype.
        UsageError: If a setting is out of range.
    """
    check_clonal_settings(
        "", clones=clones, mutation=mutation, crossover=crossover, threshold=threshold
    )
    chex.assert_shape(features, (None, None, ...))
    example_count, *feature_shape = features.shape
    if is_synthetic is None:
        is_synthetic = jnp.zeros(example_count, bool)
    chex.assert_shape([labels, is_synthetic], (example_count,))
    chex.assert_shape(antibodies.vectors, (None, None, math.prod(feature_shape)))
    chex.assert_type([features, labels], [float, int])

    key = match_varying_axes(key, lambda: (antibodies, features, labels, is_synthetic))
    # Stored runs depend on the order of these keys.
    partner_key, clone_key = jax.random.split(key)
    parents = lax.collapse(features, 1)
    is_real = jnp.logical_not(is_synthetic)
    partners = _select_crossover_partners(partner_key, antibodies, parents, labels, is_real)
    clone_vectors, is_selected = generate_clones(
        clone_key,
        parents,
        partners,
        clones=clones,
        mutation=mutation,
        crossover=crossover,
        threshold=threshold,
    )
    is_selected &= is_real

    new_antibodies = (lax.stop_gradient(clone_vectors[0]), labels, is_selected[0])
    if axis_name is not None:
        new_antibodies = lax.all_gather(new_antibodies, axis_name, tiled=True, to="invarying")
    result = Clones(
        features=clone_vectors.reshape(-1, *feature_shape),
        labels=jnp.tile(labels, clones),
        is_selected=is_selected.ravel(),
    )
    return result, antibodies.add(*new_antibodies)
