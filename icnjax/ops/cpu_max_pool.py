"""3x3 max pooling for the CPU, with gathers in both directions.

XLA's CPU backend is slow at the gradient of `lax.reduce_window`, and at the scatter that transposes
a gather. So the derivative is a pair of linear primitives that are each other's transposes: one
selects the tangent at each window's argmax, and the other routes a cotangent back to it.
"""

import functools

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from icnjax.ops.primitives import Shape, batch_along_leading_axis, define_primitive
from icnjax.ops.sliding_window import WindowAxis
from icnjax.ops.xla import call_without_inlining, take_with_zero_padding


def max_pool_3x3_on_cpu(images: jax.Array, stride: int) -> jax.Array:
    """Take the maximum of each 3x3 window, along the rows and then along the columns.

    Args:
        images: Shape (N, H, W, C).
        stride: The distance in pixels between windows. The padding is 1.

    Returns:
        Shape (N, ceil(H / stride), ceil(W / stride), C), in the dtype of `images`.
    """
    for axis in (-3, -2):  # negative, because `vmap` adds leading axes to the primitives' operands
        window = WindowAxis(images.shape[axis], 3, stride=stride, dilation=1, padding=(1, 1))
        images = _max_pool_axis(images, window, axis)
    return images


def _gather_offsets(x: jax.Array, window: WindowAxis, axis: int) -> list[jax.Array]:
    """Read the values at each of the three offsets. The edge pixel replaces the padding."""
    input_indices = window.get_input_indices().clip(0, window.size - 1)
    return [take_with_zero_padding(x, indices, axis) for indices in input_indices.T]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _max_pool_axis(x: jax.Array, window: WindowAxis, axis: int) -> jax.Array:
    return functools.reduce(jnp.maximum, _gather_offsets(x, window, axis))


@_max_pool_axis.defjvp
def _differentiate_max_pool_axis(
    window: WindowAxis, axis: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    maxima = _max_pool_axis(x, window, axis)
    before, center, _ = _gather_offsets(x, window, axis)
    # A tie selects the center, which is never padding.
    argmax = jnp.where(center == maxima, 1, jnp.where(before == maxima, 0, 2)).astype(jnp.int8)
    return maxima, _select_p.bind(tangent, argmax, window=window, axis=axis)


def _select_at_argmax(
    tangent: jax.Array, argmax: jax.Array, *, window: WindowAxis, axis: int
) -> jax.Array:
    before, center, after = _gather_offsets(tangent, window, axis)
    return jnp.where(argmax == 1, center, jnp.where(argmax == 0, before, after))


def _route_to_argmax(
    cotangent: jax.Array, argmax: jax.Array, *, window: WindowAxis, axis: int
) -> jax.Array:
    def sum_offsets(argmax: jax.Array, cotangent: jax.Array) -> jax.Array:
        terms = []
        for offset, output_indices in enumerate(window.get_output_indices().T):
            is_selected = take_with_zero_padding(argmax, output_indices, axis) == offset
            values = take_with_zero_padding(cotangent, output_indices, axis)
            terms.append(jnp.where(is_selected, values, 0))
        return functools.reduce(jnp.add, terms)

    return call_without_inlining(sum_offsets, argmax, cotangent)


def _get_pooled_shape(shape: Shape, argmax_shape: Shape, *, window: WindowAxis, axis: int) -> Shape:
    return argmax_shape


def _get_input_shape(shape: Shape, argmax_shape: Shape, *, window: WindowAxis, axis: int) -> Shape:
    return (*shape[:axis], window.size, *shape[axis + 1 :])


def _register_linear_rules(primitive: Primitive, transpose: Primitive) -> None:
    """Register the rules of a primitive that is linear in the first of its two operands."""

    def apply_to_tangent(
        tangent: jax.Array, _: jax.Array, argmax: jax.Array, **parameters: object
    ) -> jax.Array:
        return primitive.bind(tangent, argmax, **parameters)

    def apply_transpose(
        cotangent: jax.Array | ad.Zero, _: object, argmax: jax.Array, **parameters: object
    ) -> tuple[jax.Array, None]:
        return transpose.bind(ad.instantiate_zeros(cotangent), argmax, **parameters), None

    ad.defjvp(primitive, apply_to_tangent, None)
    ad.primitive_transposes[primitive] = apply_transpose
    batching.primitive_batchers[primitive] = functools.partial(batch_along_leading_axis, primitive)


_select_p = define_primitive("select_at_argmax", _select_at_argmax, _get_pooled_shape)
_route_p = define_primitive("route_to_argmax", _route_to_argmax, _get_input_shape)
_register_linear_rules(_select_p, transpose=_route_p)
_register_linear_rules(_route_p, transpose=_select_p)
