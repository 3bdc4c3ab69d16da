"""Winograd convolution (Lavin and Gray, 2016), with as few as a quarter of the multiplications.

Image tiles and the kernel are evaluated as polynomials at a few points, multiplied there, and
interpolated. That magnifies rounding errors about tenfold, which is acceptable in float32 but not
in bfloat16, so the algorithm always runs in float32.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from scipy import sparse

from icnjax.ops.cpu_conv.algorithm import ConvAlgorithm
from icnjax.ops.sliding_window import WindowAxes, WindowAxis
from icnjax.ops.xla import call_without_inlining, take_with_zero_padding

_FINITE_POINTS = np.array([0, 1, -1, 2, -2, 1 / 2, -1 / 2, 4 / 3, -3 / 4])
# A kernel up to this size is evaluated at no more than `_POINT_COUNT` points per axis.
_MAX_KERNEL_SIZE = 5
_POINT_COUNT = 6
# 1x7 and 7x1 kernels use more points. Their error is too large to combine with a second axis.
_LONG_KERNEL_SIZE = 7
_LONG_KERNEL_TILE_SIZE = 4
# The number of float32 elements in a SIMD vector.
_VECTOR_WIDTH = 8
# The index tables grow with the image, and a larger image does not stay in the cache.
_MAX_PIXELS = 128**2

# Measured costs, in float32 multiply-adds.
_ELEMENT_TRANSFORM_COST = 16
_PATCH_COPY_COST = 8
_WEIGHT_PREPARATION_COST = 60
# bfloat16 halves the cost of two of the three passes of a direct convolution.
_BFLOAT16_MULTIPLY_COST = 2 / 3


def is_faster_than_direct(
    axes: WindowAxes, batch_size: int, channels: int, features: int, dtype: DTypeLike
) -> bool:
    """Estimate whether Winograd convolution is applicable and faster than a direct product.

    Args:
        axes: The sliding window along the rows and along the columns.
        batch_size: The number of images.
        channels: The number of input channels.
        features: The number of output channels.
        dtype: The dtype in which a direct convolution would multiply.

    Returns:
        Whether to use this algorithm.
    """
    if not _is_supported(axes):
        return False
    weight_count = channels * features
    cost_per_point = weight_count + _ELEMENT_TRANSFORM_COST * (channels + features)
    winograd_cost = batch_size * _count_points_per_image(axes) * cost_per_point
    winograd_cost += _WEIGHT_PREPARATION_COST * weight_count * len(_build_kernel_transform(axes))

    read_count = math.prod(int(axis.get_valid_mask().sum()) for axis in axes)
    multiply_cost = _BFLOAT16_MULTIPLY_COST if dtype == jnp.bfloat16 else 1
    cost_per_read = weight_count * multiply_cost + _PATCH_COPY_COST * channels
    kernel_area = math.prod(axis.kernel_size for axis in axes)
    direct_cost = batch_size * read_count * cost_per_read
    direct_cost += _WEIGHT_PREPARATION_COST * weight_count * kernel_area
    return winograd_cost < direct_cost


def _is_supported(axes: WindowAxes) -> bool:
    for axis in axes:
        if axis.stride != 1 or axis.dilation != 1 or not axis.get_valid_mask().any():
            return False
    if math.prod(axis.size for axis in axes) > _MAX_PIXELS:
        return False
    kernel_sizes = sorted(axis.kernel_size for axis in axes)
    return max(kernel_sizes) <= _MAX_KERNEL_SIZE or kernel_sizes == [1, _LONG_KERNEL_SIZE]


class _AxisTransforms(NamedTuple):
    """The matrices that map one axis to the evaluation points.

    Attributes:
        inputs: Shape (point, tile, input pixel).
        outputs: Shape (point, tile, output pixel).
        kernel: Shape (point, kernel offset).
    """

    inputs: np.ndarray
    outputs: np.ndarray
    kernel: np.ndarray


def _select_tile_size(axis: WindowAxis) -> int:
    if axis.kernel_size == 1:
        return 1
    if axis.kernel_size == _LONG_KERNEL_SIZE:
        return min(_LONG_KERNEL_TILE_SIZE, axis.output_size)
    return min(_POINT_COUNT + 1 - axis.kernel_size, axis.output_size)


@functools.cache
def _build_axis_transforms(axis: WindowAxis) -> _AxisTransforms:
    tile_size = _select_tile_size(axis)
    point_count = tile_size + axis.kernel_size - 1

    def build_vandermonde(term_count: int) -> np.ndarray:
        finite_rows = np.vander(_FINITE_POINTS[: point_count - 1], term_count, increasing=True)
        return np.vstack([finite_rows, np.eye(term_count)[-1]])  # the last point is infinity

    def repeat_for_tiles(matrix: np.ndarray, padding: int, size: int) -> np.ndarray:
        tile_starts = np.arange(0, axis.output_size, tile_size) - padding
        indices = tile_starts + np.arange(matrix.shape[1])[:, None]
        return np.tensordot(matrix, indices[..., None] == np.arange(size), axes=1)

    interpolation = np.linalg.inv(build_vandermonde(point_count)).T.round(12)
    return _AxisTransforms(
        inputs=repeat_for_tiles(interpolation, axis.padding[0], axis.size),
        outputs=repeat_for_tiles(build_vandermonde(tile_size), 0, axis.output_size),
        kernel=build_vandermonde(axis.kernel_size),
    )


def _build_kernel_transform(axes: WindowAxes) -> np.ndarray:
    """Build the matrix of shape (pair of points, pair of kernel offsets)."""
    rows, columns = map(_build_axis_transforms, axes)
    return np.kron(rows.kernel, columns.kernel).astype(np.float32)


def _count_points_per_image(axes: WindowAxes) -> int:
    return math.prod(_build_axis_transforms(axis).inputs[..., 0].size for axis in axes)


def _build_sparse_factors(
    row_transform: np.ndarray, column_transform: np.ndarray
) -> list[sparse.sparray]:
    """Build the matrices that successively map (row, column) to (point, point, tile, tile)."""
    row_matrix = sparse.csr_array(row_transform.reshape(-1, row_transform.shape[-1]))
    column_matrix = sparse.csr_array(column_transform.reshape(-1, column_transform.shape[-1]))
    order = np.arange(row_matrix.shape[0] * column_matrix.shape[0])
    order = order.reshape(*row_transform.shape[:2], *column_transform.shape[:2])
    order = order.swapaxes(1, 2).ravel()
    if 1 in (len(row_transform), len(column_transform)):
        # An axis with a kernel size of 1 only copies pixels, so it needs no separate pass.
        return [sparse.kron(row_matrix, column_matrix, "csr")[order]]
    identity = sparse.eye_array(row_matrix.shape[0])
    return [row_matrix, sparse.kron(identity, column_matrix, "csr")[order]]


def _multiply_sparse(matrix: sparse.sparray, dense: jax.Array) -> jax.Array:
    """Multiply a static sparse matrix by a dense matrix, as a weighted sum of gathered rows."""
    matrix = sparse.csr_array(matrix, dtype=np.float32)
    nonzero_counts = np.diff(matrix.indptr)
    term_indices = np.arange(nonzero_counts.max())[:, None]
    entry_indices = (matrix.indptr[:-1] + term_indices).clip(0, matrix.nnz - 1)
    indices_per_term = matrix.indices[entry_indices]
    weights_per_term = np.where(term_indices < nonzero_counts, matrix.data[entry_indices], 0)

    def sum_terms(dense: jax.Array) -> jax.Array:
        terms = (
            dense.at[indices].get(mode="promise_in_bounds") * weights[:, None]
            for indices, weights in zip(indices_per_term, weights_per_term, strict=True)
        )
        return functools.reduce(jnp.add, terms)

    return call_without_inlining(sum_terms, dense)


def _apply_factors(factors: list[sparse.sparray], array: jax.Array) -> jax.Array:
    for matrix in factors:
        array = _multiply_sparse(matrix, array.reshape(matrix.shape[1], -1))
    return array


def _transpose_leading_axes(array: jax.Array, permutation: tuple[int, int, int]) -> jax.Array:
    """Permute the first three axes, and keep the channels last."""
    if array.shape[-1] % _VECTOR_WIDTH == 0:
        return array.transpose(*permutation, 3)
    # A fused transpose of partial vectors would keep the adjacent operations from vectorizing.
    leading_shape = array.shape[:-1]
    indices = np.arange(math.prod(leading_shape)).reshape(leading_shape).transpose(permutation)
    pixels = call_without_inlining(
        lambda pixels: take_with_zero_padding(pixels, indices, axis=0), lax.collapse(array, 0, -1)
    )
    return pixels.reshape(*indices.shape, -1)


def _transform_to_points(
    images: jax.Array, row_transform: np.ndarray, column_transform: np.ndarray
) -> jax.Array:
    """Map NHWC images to shape (pair of points, tile of an image, channel)."""
    factors = _build_sparse_factors(row_transform, column_transform)
    values = _apply_factors(factors, _transpose_leading_axes(images, (1, 2, 0)))
    return values.reshape(len(row_transform) * len(column_transform), -1, images.shape[-1])


def _transform_from_points(
    values: jax.Array, row_transform: np.ndarray, column_transform: np.ndarray
) -> jax.Array:
    """Apply the transpose of `_transform_to_points`."""
    factors = _build_sparse_factors(row_transform, column_transform)
    images = _apply_factors([matrix.T for matrix in reversed(factors)], values)
    images = images.reshape(row_transform.shape[2], column_transform.shape[2], -1, values.shape[2])
    return _transpose_leading_axes(images, (2, 0, 1))


def _transform_kernel(kernel: jax.Array, axes: WindowAxes) -> jax.Array:
    return jnp.tensordot(_build_kernel_transform(axes), lax.collapse(kernel, 0, 2), axes=1)


def _convolve(
    images: jax.Array, kernel: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    rows, columns = map(_build_axis_transforms, axes)
    image_values = _transform_to_points(images, rows.inputs, columns.inputs)
    products = image_values @ _transform_kernel(kernel, axes)
    return _transform_from_points(products, rows.outputs, columns.outputs)


def _compute_input_gradient(
    output_gradient: jax.Array, kernel: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    rows, columns = map(_build_axis_transforms, axes)
    gradient_values = _transform_to_points(output_gradient, rows.outputs, columns.outputs)
    products = gradient_values @ _transform_kernel(kernel.swapaxes(2, 3), axes)
    return _transform_from_points(products, rows.inputs, columns.inputs)


def _compute_kernel_gradient(
    images: jax.Array, output_gradient: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    rows, columns = map(_build_axis_transforms, axes)
    image_values = _transform_to_points(images, rows.inputs, columns.inputs).swapaxes(1, 2)
    products = image_values @ _transform_to_points(output_gradient, rows.outputs, columns.outputs)
    gradient = jnp.tensordot(_build_kernel_transform(axes).T, products, axes=1)
    kernel_size = [axis.kernel_size for axis in axes]
    return gradient.reshape(*kernel_size, *products.shape[1:])


def _count_scratch_elements(axes: WindowAxes, channels: int, features: int) -> int:
    return _count_points_per_image(axes) * (channels + features)


ALGORITHM = ConvAlgorithm(
    convolve=_convolve,
    compute_input_gradient=_compute_input_gradient,
    compute_kernel_gradient=_compute_kernel_gradient,
    count_scratch_elements=_count_scratch_elements,
)
