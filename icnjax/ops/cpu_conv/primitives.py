"""The CPU convolution and its two gradients as JAX primitives.

The three are bilinear and are each other's transposes, so derivatives of any order, in either mode,
run on the tuned algorithms. Both operands may have the same extra leading axes, over which the
primitive loops.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from icnjax.ops.cpu_conv import dispatch
from icnjax.ops.cpu_conv.dispatch import ConvLayer
from icnjax.ops.primitives import (
    BatchAxes,
    Shape,
    batch_along_leading_axis,
    define_primitive,
    unify_varying_axes,
)
from icnjax.ops.sliding_window import WindowAxes

# Narrow groups are merged up to this many input channels, because a narrow product is slow.
_MERGED_GROUP_CHANNELS = 16


def convolve_on_cpu(
    images: jax.Array, kernel: jax.Array, axes: WindowAxes, groups: int, dtype: np.dtype
) -> jax.Array:
    """Convolve with the fastest CPU algorithm for the shape.

    Args:
        images: float32 of shape (N, H, W, C).
        kernel: float32 of shape (KH, KW, C / groups, F).
        axes: The sliding window along the rows and along the columns.
        groups: The number of channel groups.
        dtype: The dtype to which the operands may be rounded.

    Returns:
        float32 of shape (N, OH, OW, F).
    """
    images, kernel = unify_varying_axes(images, kernel)
    is_depthwise = groups > 1 and kernel.shape[2:] == (1, groups)
    if groups > 1 and not is_depthwise:
        return _convolve_groups(images, kernel, axes, groups, dtype)
    layer = ConvLayer(axes, kernel.shape, is_depthwise, dtype)
    return _forward_p.bind(images, kernel, layer=layer)


def _convolve_groups(
    images: jax.Array, kernel: jax.Array, axes: WindowAxes, groups: int, dtype: np.dtype
) -> jax.Array:
    """Loop over blocks of groups. The groups of a block share one block-diagonal kernel."""
    height, width, channels, features = kernel.shape
    max_groups_per_block = max(_MERGED_GROUP_CHANNELS // channels, 1)
    groups_per_block = max(
        count for count in range(1, max_groups_per_block + 1) if groups % count == 0
    )
    block_count = groups // groups_per_block
    block_mask = np.kron(np.eye(groups_per_block), np.ones((channels, features // groups)))
    mask = np.tile(block_mask, block_count).astype(np.float32)
    # Not a broadcast: XLA's CPU backend crashes on the gradient of a broadcast of this rank.
    block_kernels = jnp.concatenate([kernel] * groups_per_block, axis=2) * mask
    block_channels = groups_per_block * channels
    block_kernels = block_kernels.reshape(height, width, block_channels, block_count, -1)
    block_images = images.reshape(*images.shape[:3], block_count, block_channels)
    convolve_block = functools.partial(convolve_on_cpu, axes=axes, groups=1, dtype=dtype)
    outputs = jax.vmap(convolve_block, in_axes=3, out_axes=3)(block_images, block_kernels)
    return lax.collapse(outputs, 3)


def _get_output_shape(image_shape: Shape, layer: ConvLayer) -> Shape:
    row_axis, column_axis = layer.axes
    return (*image_shape[:-3], row_axis.output_size, column_axis.output_size, layer.kernel_shape[3])


def _get_image_shape(output_shape: Shape, layer: ConvLayer) -> Shape:
    row_axis, column_axis = layer.axes
    channels = layer.kernel_shape[3] if layer.is_depthwise else layer.kernel_shape[2]
    return (*output_shape[:-3], row_axis.size, column_axis.size, channels)


def _get_kernel_shape(image_shape: Shape, layer: ConvLayer) -> Shape:
    return (*image_shape[:-4], *layer.kernel_shape)


def _define_conv_primitive(
    name: str,
    function: Callable[..., jax.Array],
    get_result_shape: Callable[[Shape, ConvLayer], Shape],
) -> Primitive:
    """Define a primitive that applies `function` at each index of the extra leading axes."""

    def evaluate(left: jax.Array, right: jax.Array, *, layer: ConvLayer) -> jax.Array:
        result_shape = get_result_shape(left.shape, layer)
        if 0 in (left.size, right.size, math.prod(result_shape)):
            return jnp.zeros(result_shape, jnp.float32)
        if left.ndim == 4:
            return function(left, right, layer=layer)
        # A loop keeps the shapes for which the algorithms are tuned.
        return lax.map(lambda operands: evaluate(*operands, layer=layer), (left, right))

    def compute_shape(left_shape: Shape, right_shape: Shape, *, layer: ConvLayer) -> Shape:
        return get_result_shape(left_shape, layer)

    return define_primitive(name, evaluate, compute_shape)


def _batch_over_images(
    primitive: Primitive, operands: Sequence[jax.Array], batch_axes: BatchAxes, *, layer: ConvLayer
) -> tuple[jax.Array, int]:
    """Merge the mapped axis into the batch axis, unless the kernel is mapped."""
    batch, kernel = operands
    mapped_axis, kernel_axis = batch_axes
    if mapped_axis is None or kernel_axis is not None:
        return batch_along_leading_axis(primitive, operands, batch_axes, layer=layer)
    result_axis = kernel.ndim - 4
    batch = jnp.moveaxis(batch, mapped_axis, result_axis)
    result = primitive.bind(lax.collapse(batch, result_axis, result_axis + 2), kernel, layer=layer)
    return result.reshape(*batch.shape[:-3], *result.shape[-3:]), result_axis


_forward_p = _define_conv_primitive("cpu_conv", dispatch.convolve_forward, _get_output_shape)
_input_gradient_p = _define_conv_primitive(
    "cpu_conv_input_gradient", dispatch.compute_input_gradient, _get_image_shape
)
_kernel_gradient_p = _define_conv_primitive(
    "cpu_conv_kernel_gradient", dispatch.compute_kernel_gradient, _get_kernel_shape
)

# Each rule takes the cotangent and both operands, and gives the cotangent of one operand.
ad.defbilinear(
    _forward_p,
    lambda cotangent, _, kernel, layer: _input_gradient_p.bind(cotangent, kernel, layer=layer),
    lambda cotangent, images, _, layer: _kernel_gradient_p.bind(images, cotangent, layer=layer),
)
ad.defbilinear(
    _input_gradient_p,
    lambda cotangent, _, kernel, layer: _forward_p.bind(cotangent, kernel, layer=layer),
    lambda cotangent, gradient, _, layer: _kernel_gradient_p.bind(cotangent, gradient, layer=layer),
)
ad.defbilinear(
    _kernel_gradient_p,
    lambda cotangent, _, gradient, layer: _input_gradient_p.bind(gradient, cotangent, layer=layer),
    lambda cotangent, images, _, layer: _forward_p.bind(images, cotangent, layer=layer),
)

batching.primitive_batchers[_forward_p] = functools.partial(_batch_over_images, _forward_p)
batching.primitive_batchers[_input_gradient_p] = functools.partial(
    _batch_over_images, _input_gradient_p
)
batching.primitive_batchers[_kernel_gradient_p] = functools.partial(
    batch_along_leading_axis, _kernel_gradient_p
)
