"""Convolution at stride 1 that unfolds the columns before the product, and sums the rows after it.

A 3x3 kernel then copies the images three times instead of nine, and its product is three times as
wide, which matters most in layers with few channels.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from icnjax.ops.cpu_conv.algorithm import ConvAlgorithm
from icnjax.ops.cpu_conv.matmul import multiply_packed, pack_operand
from icnjax.ops.sliding_window import WindowAxes
from icnjax.ops.xla import call_without_inlining, take_with_zero_padding


def _unfold(sequences: jax.Array, window_indices: np.ndarray) -> jax.Array:
    """Convert (sequence, pixel, channel) to a matrix with one row per window of each sequence."""
    column_count = window_indices.shape[-1] * sequences.shape[-1]

    def gather_windows(sequences: jax.Array) -> jax.Array:
        return take_with_zero_padding(sequences, window_indices, axis=1).reshape(-1, column_count)

    return call_without_inlining(gather_windows, sequences)


def _unfold_columns(images: jax.Array, column_indices: np.ndarray) -> jax.Array:
    """Build a matrix with one row per pixel, which holds the inputs of one kernel row."""
    return _unfold(lax.collapse(images, 0, 2), column_indices)


def _convolve_by_indices(
    images: jax.Array,
    kernel: jax.Array,
    row_indices: np.ndarray,
    column_indices: np.ndarray,
    dtype: DTypeLike,
) -> jax.Array:
    """Convolve by index tables of shape (result size, kernel size)."""
    patches = _unfold_columns(pack_operand(images, dtype), column_indices)
    weights = pack_operand(kernel, dtype).transpose(1, 2, 0, 3).reshape(patches.shape[1], -1)
    products = multiply_packed(patches, weights)
    products = products.reshape(*images.shape[:2], len(column_indices), len(kernel), -1)

    def sum_kernel_rows(products: jax.Array) -> jax.Array:
        terms = (
            take_with_zero_padding(products[:, :, :, offset], rows, axis=1)
            for offset, rows in enumerate(row_indices.T)
        )
        return functools.reduce(jnp.add, terms)

    return call_without_inlining(sum_kernel_rows, products)


def _convolve(
    images: jax.Array, kernel: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    row_indices, column_indices = (axis.get_input_indices() for axis in axes)
    return _convolve_by_indices(images, kernel, row_indices, column_indices, dtype)


def _compute_input_gradient(
    output_gradient: jax.Array, kernel: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    row_indices, column_indices = (axis.get_output_indices() for axis in axes)
    kernel = kernel.swapaxes(2, 3)
    return _convolve_by_indices(output_gradient, kernel, row_indices, column_indices, dtype)


def _compute_kernel_gradient(
    images: jax.Array, output_gradient: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    """Multiply in float32: a transpose for the bfloat16 instructions costs more than it saves."""
    row_axis, column_axis = axes
    _, _, width, channels = images.shape
    pixel_indices = row_axis.get_input_indices()[:, None] * width + np.arange(width)[:, None]
    image_patches = _unfold(lax.collapse(images, 1, 3), pixel_indices)
    gradient_patches = _unfold_columns(output_gradient, column_axis.get_output_indices())
    product = lax.dot_general(image_patches, gradient_patches, (((0,), (0,)), ((), ())))
    product = product.reshape(row_axis.kernel_size, channels, column_axis.kernel_size, -1)
    return product.swapaxes(1, 2)


def _count_scratch_elements(axes: WindowAxes, channels: int, features: int) -> int:
    row_axis, column_axis = axes
    kernel_size = max(row_axis.kernel_size, column_axis.kernel_size)
    return row_axis.size * column_axis.size * kernel_size * (channels + features)


ALGORITHM = ConvAlgorithm(
    convolve=_convolve,
    compute_input_gradient=_compute_input_gradient,
    compute_kernel_gradient=_compute_kernel_gradient,
    count_scratch_elements=_count_scratch_elements,
)
