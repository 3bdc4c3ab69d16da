"""Depthwise convolution as a weighted sum of shifted images, always in float32."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from icnjax.ops.cpu_conv.algorithm import ConvAlgorithm
from icnjax.ops.sliding_window import WindowAxes
from icnjax.ops.xla import call_without_inlining, take_with_zero_padding


def _gather_grid(pixels: jax.Array, width: int, rows: np.ndarray, columns: np.ndarray) -> jax.Array:
    """Read a grid of rows and columns from (N, H * W, C) pixels, with zeros outside the image."""
    batch_size, _, channels = pixels.shape
    is_valid_column = (columns >= 0) & (columns < width)
    indices = np.where(is_valid_column, rows[:, None] * width + columns, -1)
    grid = take_with_zero_padding(pixels, indices, axis=1)
    return grid.reshape(batch_size, len(rows), len(columns), channels)


def _sum_shifted_images(
    images: jax.Array, kernel: jax.Array, row_indices: np.ndarray, column_indices: np.ndarray
) -> jax.Array:
    """Convolve by index tables of shape (result size, kernel size)."""

    def sum_products(images: jax.Array, weights: jax.Array) -> jax.Array:
        pixels, width = lax.collapse(images, 1, 3), images.shape[2]
        shifted_images = [
            _gather_grid(pixels, width, rows, columns)
            for rows in row_indices.T
            for columns in column_indices.T
        ]
        return functools.reduce(jnp.add, map(jnp.multiply, shifted_images, weights, strict=True))

    return call_without_inlining(sum_products, images, lax.collapse(kernel, 0, 3))


def _convolve(
    images: jax.Array, kernel: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    row_indices, column_indices = (axis.get_input_indices() for axis in axes)
    return _sum_shifted_images(images, kernel, row_indices, column_indices)


def _compute_input_gradient(
    output_gradient: jax.Array, kernel: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    row_indices, column_indices = (axis.get_output_indices() for axis in axes)
    return _sum_shifted_images(output_gradient, kernel, row_indices, column_indices)


def _compute_kernel_gradient(
    images: jax.Array, output_gradient: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    def compute_offset_gradient(rows: np.ndarray, columns: np.ndarray) -> jax.Array:
        def multiply(images: jax.Array, output_gradient: jax.Array) -> jax.Array:
            shifted = _gather_grid(lax.collapse(images, 1, 3), images.shape[2], rows, columns)
            return lax.collapse(shifted * output_gradient, 0, 3)

        return call_without_inlining(multiply, images, output_gradient).sum(axis=0)

    row_axis, column_axis = axes
    gradients = [
        compute_offset_gradient(rows, columns)
        for rows in row_axis.get_input_indices().T
        for columns in column_axis.get_input_indices().T
    ]
    return jnp.stack(gradients).reshape(row_axis.kernel_size, column_axis.kernel_size, 1, -1)


def _count_scratch_elements(axes: WindowAxes, channels: int, features: int) -> int:
    return features * math.prod(axis.output_size * axis.kernel_size for axis in axes)


ALGORITHM = ConvAlgorithm(
    convolve=_convolve,
    compute_input_gradient=_compute_input_gradient,
    compute_kernel_gradient=_compute_kernel_gradient,
    count_scratch_elements=_count_scratch_elements,
)
