"""1x1 convolution as one matrix product over the pixels that the stride selects."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from icnjax.ops.cpu_conv.algorithm import ConvAlgorithm
from icnjax.ops.cpu_conv.matmul import multiply_packed, pack_operand
from icnjax.ops.sliding_window import WindowAxes
from icnjax.ops.xla import call_without_inlining, take_with_zero_padding

# From this many columns, a product that contracts the first axes runs at half speed.
_MIN_COLUMNS_TO_TRANSPOSE = 512


def _gather_pixels(
    images: jax.Array, row_indices: np.ndarray, column_indices: np.ndarray
) -> jax.Array:
    """Read a (pixel, channel) matrix by (size, 1) index tables, with zeros outside the image."""
    _, _, width, channels = images.shape
    columns = column_indices.T
    indices = np.where((columns >= 0) & (columns < width), row_indices * width + columns, -1)
    pixels = take_with_zero_padding(lax.collapse(images, 1, 3), indices, axis=1)
    return pixels.reshape(-1, channels)


def _transpose_without_fusion(matrix: jax.Array) -> jax.Array:
    return call_without_inlining(jnp.transpose, matrix)


def _convolve(
    images: jax.Array, kernel: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    row_indices, column_indices = (axis.get_input_indices() for axis in axes)
    pixels = _gather_pixels(pack_operand(images, dtype), row_indices, column_indices)
    outputs = multiply_packed(pixels, pack_operand(kernel[0, 0], dtype))
    return outputs.reshape(len(images), len(row_indices), len(column_indices), -1)


def _compute_input_gradient(
    output_gradient: jax.Array, kernel: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    row_indices, column_indices = (axis.get_output_indices() for axis in axes)
    gradient_matrix = pack_operand(lax.collapse(output_gradient, 0, 3), dtype)
    products = multiply_packed(gradient_matrix, pack_operand(kernel[0, 0], dtype), right_axis=1)
    products = products.reshape(*output_gradient.shape[:3], -1)
    input_gradient = _gather_pixels(products, row_indices, column_indices)
    return input_gradient.reshape(len(output_gradient), len(row_indices), len(column_indices), -1)


def _compute_kernel_gradient(
    images: jax.Array, output_gradient: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    """Multiply in float32: a transpose for the bfloat16 instructions costs more than it saves."""
    row_indices, column_indices = (axis.get_input_indices() for axis in axes)
    pixels = _gather_pixels(images, row_indices, column_indices)
    gradient_matrix = lax.collapse(output_gradient, 0, 3)
    channels, features = pixels.shape[1], gradient_matrix.shape[1]
    if max(channels, features) < _MIN_COLUMNS_TO_TRANSPOSE:
        product = pixels.T @ gradient_matrix
    elif channels <= features:
        product = _transpose_without_fusion(pixels) @ gradient_matrix
    else:
        product = _transpose_without_fusion(_transpose_without_fusion(gradient_matrix) @ pixels)
    return product[None, None]


def _count_scratch_elements(axes: WindowAxes, channels: int, features: int) -> int:
    return 0


ALGORITHM = ConvAlgorithm(
    convolve=_convolve,
    compute_input_gradient=_compute_input_gradient,
    compute_kernel_gradient=_compute_kernel_gradient,
    count_scratch_elements=_count_scratch_elements,
)
