"""The `clonal` method: clonal selection between a model's features and its head."""

import jax
import jax.numpy as jnp
from jax import lax

from icnjax import devices
from icnjax.checks import check_integer
from icnjax.errors import UsageError
from icnjax.methods.base import Batch, Context, Method, Metrics
from icnjax.methods.clonal_layer import (
    DEFAULT_CLONES,
    DEFAULT_CROSSOVER,
    DEFAULT_MUTATION,
    DEFAULT_THRESHOLD,
    Antibodies,
    apply_clonal_selection,
    check_clonal_settings,
)
from icnjax.ops import convert_to_float

_MAX_POOL_ELEMENTS = 2**28  # 1 GiB of float32


def _report_antibody_count(
    key: jax.Array, antibodies: Antibodies, context: Context
) -> tuple[Antibodies, Metrics]:
    return antibodies, {"antibodies": antibodies.sizes.sum()}


def _export_antibodies(antibodies: Antibodies) -> dict[str, jax.Array]:
    """Flatten the pools under their stored keys. `owners` is the class, or -1 if empty."""
    class_count, capacity, _ = antibodies.vectors.shape
    is_filled = jnp.arange(capacity) < antibodies.sizes[:, None]
    classes = jnp.where(is_filled, jnp.arange(class_count)[:, None], -1)
    return {"antibodies": lax.collapse(antibodies.vectors, 0, 2), "owners": classes.ravel()}


def clonal(
    *,
    clones: int = DEFAULT_CLONES,
    mutation: float = DEFAULT_MUTATION,
    crossover: float = DEFAULT_CROSSOVER,
    threshold: float = DEFAULT_THRESHOLD,
    pool_size: int = 64,
) -> Method:
    """Clonal selection: feature vectors are cloned, recombined and mutated within their class.

    This adapts `apply_clonal_selection` to the trainer. See "A Novel Hybrid CNN-AIS Visual Pattern
    Recognition Engine". The model needs `features` and `head` methods.

    Args:
        clones: The largest number of clones of an example, in [1, 256].
        mutation: The relative standard deviation of the mutation, at least 0.
        crossover: The probability that a feature is copied from the partner, in [0, 1].
        threshold: The affinity with a parent that a clone needs to be trained on, in [0, 1].
        pool_size: The number of antibodies per class. All pools together may take up to 1 GiB.

    Returns:
        A method whose state is `Antibodies`, which are stored with the finished classifier.

    Raises:
        UsageError: If a setting is out of range.
    """
    check_clonal_settings(
        "clonal.", clones=clones, mutation=mutation, crossover=crossover, threshold=threshold
    )
    check_integer("clonal.pool_size", pool_size, 1)

    def init(key: jax.Array, context: Context) -> Antibodies:
        image = convert_to_float(context.images[:1])
        feature_count = jax.eval_shape(context.network.features, context.variables, image).size
        class_count = context.task.num_classes
        if class_count * pool_size * feature_count > _MAX_POOL_ELEMENTS:
            raise UsageError(
                f"clonal.pool_size={pool_size} would take over 1 GiB for {class_count} classes "
                f"and {feature_count} features."
            )
        return Antibodies.create(class_count, pool_size, feature_count)

    def transform_features(
        key: jax.Array, antibodies: Antibodies, context: Context, features: jax.Array, batch: Batch
    ) -> tuple[jax.Array, Batch, Antibodies]:
        cloned, antibodies = apply_clonal_selection(
            key,
            antibodies,
            features,
            batch.targets.argmax(-1),
            is_synthetic=batch.synthetic,
            clones=clones,
            mutation=mutation,
            crossover=crossover,
            threshold=threshold,
            axis_name=devices.AXIS_NAME if devices.is_axis_bound() else None,
        )
        copies = jax.tree.map(lambda leaf: jnp.concatenate([leaf] * clones), batch)
        copies = copies._replace(
            weights=jnp.where(cloned.is_selected, copies.weights, 0),
            synthetic=jnp.zeros_like(copies.synthetic),
        )
        return jnp.concatenate([features, cloned.features]), batch.extend(copies), antibodies

    return Method(
        "clonal",
        init=init,
        refresh=_report_antibody_count,
        transform_features=transform_features,
        settings={
            "clones": clones,
            "mutation": mutation,
            "crossover": crossover,
            "threshold": threshold,
            "pool_size": pool_size,
        },
        memory=_export_antibodies,
        needs_pixels=False,
        needs_image_labels=True,
    )
