"""Operations along the last axis of feature vectors and feature maps."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from icnjax.ops.primitives import (
    Shape,
    batch_along_leading_axis,
    define_primitive,
    unify_varying_axes,
)
from icnjax.ops.xla import call_without_fusion


def normalize_l2(vectors: jax.Array) -> jax.Array:
    """Scale vectors to unit Euclidean norm.

    Args:
        vectors: Floats of shape (..., D).

    Returns:
        An array like `vectors`. A zero vector stays zero, and has a finite gradient.
    """
    return vectors * lax.rsqrt(jnp.square(vectors).sum(axis=-1, keepdims=True) + 1e-12)


def append_channels(features: jax.Array, new_features: jax.Array) -> jax.Array:
    """Concatenate along the last axis, with a gradient that stays fast in a long chain of calls.

    With `jnp.concatenate`, XLA's CPU backend would sum the gradients of all later layers again for
    each slice of new channels.

    Args:
        features: Shape (..., C).
        new_features: Shape (..., K).

    Returns:
        Shape (..., C + K), in the promoted dtype of the two.
    """
    dtype = jnp.result_type(features, new_features)
    operands = unify_varying_axes(features.astype(dtype), new_features.astype(dtype))
    return _append_channels_p.bind(*operands)


def _concatenate_channels(features: jax.Array, new_features: jax.Array) -> jax.Array:
    return jnp.concatenate([features, new_features], axis=-1)


def _compute_concatenated_shape(shape: Shape, new_shape: Shape) -> Shape:
    if shape[:-1] != new_shape[:-1]:
        raise ValueError(
            "features and new_features must have the same shape apart from the last axis, "
            f"got {shape} and {new_shape}."
        )
    return (*shape[:-1], shape[-1] + new_shape[-1])


def _split_cotangent(
    cotangent: jax.Array,
    features: jax.Array | ad.UndefinedPrimal,
    new_features: jax.Array | ad.UndefinedPrimal,
) -> tuple[jax.Array, jax.Array]:
    shape = features.aval.shape if isinstance(features, ad.UndefinedPrimal) else features.shape
    channels = shape[-1]
    new_cotangent = call_without_fusion(lambda cotangent: cotangent[..., channels:], cotangent)
    return cotangent[..., :channels], new_cotangent


_append_channels_p = define_primitive(
    "append_channels", _concatenate_channels, _compute_concatenated_shape
)
ad.deflinear2(_append_channels_p, _split_cotangent)
batching.primitive_batchers[_append_channels_p] = functools.partial(
    batch_along_leading_axis, _append_channels_p
)
