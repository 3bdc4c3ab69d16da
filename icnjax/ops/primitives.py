"""Helpers for JAX primitives, which give a linear function a hand-written transpose.

`jax.custom_vjp` can also replace a slow gradient, but it rules out forward mode. A primitive
supports both modes, and its implementation is traced only when a program that uses it is lowered.
"""

from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

type Shape = tuple[int, ...]
type BatchAxes = Sequence[int | None]
"""The axis of each operand that `jax.vmap` maps, or None for an operand that it does not map."""


def define_primitive(
    name: str, implementation: Callable[..., jax.Array], compute_shape: Callable[..., Shape]
) -> Primitive:
    """Define a primitive with evaluation and lowering rules.

    The caller registers the differentiation and batching rules, and passes the operands through
    `unify_varying_axes` before it binds the primitive.

    Args:
        name: The name of the primitive in a jaxpr.
        implementation: Computes the result from the operands and the keyword parameters. The
            result has the dtype and the rank of the first operand.
        compute_shape: Computes the result's shape from the operands' shapes and the parameters.

    Returns:
        The primitive.
    """
    lower_implementation = mlir.lower_fun(implementation, multiple_results=False)

    def evaluate_abstractly(*operands: ShapedArray, **parameters: object) -> ShapedArray:
        shape = compute_shape(*(operand.shape for operand in operands), **parameters)
        return operands[0].update(shape=shape, weak_type=False)

    def lower(
        context: mlir.LoweringRuleContext, *operands: mlir.Value, **parameters: object
    ) -> Sequence[mlir.Value]:
        # `shard_map` has checked the varying axes by now. Dropping them lets the implementation
        # start a loop from constants, which would otherwise have to be cast to varying.
        operand_types = cast(Sequence[ShapedArray], context.avals_in)
        plain_types = [ShapedArray(aval.shape, aval.dtype) for aval in operand_types]
        return lower_implementation(context.replace(avals_in=plain_types), *operands, **parameters)

    primitive = Primitive(name)
    primitive.def_impl(implementation)
    primitive.def_abstract_eval(evaluate_abstractly)
    mlir.register_lowering(primitive, lower)
    return primitive


def unify_varying_axes(*arrays: jax.Array) -> list[jax.Array]:
    """Cast arrays to vary over the same `jax.shard_map` axes, as built-in operations do.

    The transpose of the cast sums the gradient of a replicated array across the devices.

    Args:
        *arrays: The operands of a primitive.

    Returns:
        The same values. Outside `shard_map`, the same objects.
    """
    axes_per_array = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    all_axes = frozenset().union(*axes_per_array)
    return [
        array if axes == all_axes else lax.pcast(array, tuple(all_axes - axes), to="varying")
        for array, axes in zip(arrays, axes_per_array, strict=True)
    ]


def batch_along_leading_axis(
    primitive: Primitive, operands: Sequence[jax.Array], batch_axes: BatchAxes, **parameters: object
) -> tuple[jax.Array, int]:
    """Apply the batching rule of a primitive whose operands may share any leading axes.

    Args:
        primitive: The primitive to bind.
        operands: Its operands. Those that are not mapped are broadcast.
        batch_axes: The mapped axis of each operand, or None.
        **parameters: The parameters of the primitive.

    Returns:
        The result, and its mapped axis, which is 0.
    """
    pairs = list(zip(operands, batch_axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    aligned = [
        lax.broadcast(operand, (size,)) if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in pairs
    ]
    return primitive.bind(*aligned, **parameters), 0
