"""Any convolution, as a patch matrix times the kernel. Small feature maps skip their padding."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from icnjax.ops.cpu_conv.algorithm import ConvAlgorithm
from icnjax.ops.cpu_conv.matmul import multiply_packed, pack_operand
from icnjax.ops.sliding_window import Span, WindowAxes, build_padded_span, build_unpadded_spans
from icnjax.ops.xla import convolve_with_xla

# A product is split to skip the padding if padding is at least this fraction of the patches.
_MIN_PADDING_FRACTION = 0.15
_MAX_PRODUCT_COUNT = 9
# With fewer channels than this, the slices of a patch are too short to gather fast.
_MIN_GATHER_CHANNELS = 8
# From these sizes, XLA's native convolution is faster for a layer with so few channels.
_MIN_NATIVE_FEATURES = 32
_MIN_NATIVE_PIXELS = 64**2


class _ProductPlan(NamedTuple):
    """One matrix product for each pair of a row span and a column span, after padding."""

    row_spans: list[Span]
    column_spans: list[Span]
    padding: list[tuple[int, int]]


def _plan_products(axes: WindowAxes, channels: int) -> _ProductPlan:
    row_mask, column_mask = (axis.get_valid_mask() for axis in axes)
    padding_fraction = 1 - row_mask.mean() * column_mask.mean()
    all_outputs_read_input = row_mask.any(axis=1).all() and column_mask.any(axis=1).all()
    if (
        padding_fraction >= _MIN_PADDING_FRACTION
        and channels >= _MIN_GATHER_CHANNELS
        and all_outputs_read_input
    ):
        row_spans, column_spans = map(build_unpadded_spans, axes)
        if len(row_spans) * len(column_spans) <= _MAX_PRODUCT_COUNT:
            return _ProductPlan(row_spans, column_spans, padding=[(0, 0), (0, 0)])
    row_span, column_span = map(build_padded_span, axes)
    padding = [(max(axis.padding[0], 0), max(axis.padding[1], 0)) for axis in axes]
    return _ProductPlan([row_span], [column_span], padding)


def _compute_slice_starts(
    shape: tuple[int, ...], row_indices: np.ndarray, column_indices: np.ndarray, batch_axis: int = 0
) -> tuple[jax.Array, int]:
    """Return the starts of the patches' contiguous slices in the flat images, and their length."""
    batch_size, height, width, channels = shape
    slice_size = channels
    if (np.diff(column_indices) == 1).all():
        slice_size = channels * column_indices.shape[1]
        column_indices = column_indices[:, :1]
    image_indices = jnp.arange(batch_size).reshape(-1, 1, 1, 1, 1)
    flat_rows = image_indices * height + row_indices[:, None, :, None]
    starts = (flat_rows * width + column_indices[:, None, :]) * channels
    return jnp.moveaxis(starts, 0, batch_axis).reshape(-1, 1), slice_size


def _gather_patches(
    images: jax.Array, row_indices: np.ndarray, column_indices: np.ndarray, batch_axis: int = 0
) -> jax.Array:
    """Build a matrix with one row per patch, by index tables of shape (outputs, kernel size)."""
    starts, slice_size = _compute_slice_starts(
        images.shape, row_indices, column_indices, batch_axis
    )
    dimension_numbers = lax.GatherDimensionNumbers(
        offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,)
    )
    slices = lax.gather(
        images.ravel(), starts, dimension_numbers, (slice_size,), mode="promise_in_bounds"
    )
    return slices.reshape(len(images) * len(row_indices) * len(column_indices), -1)


def _scatter_patches(
    scatter: Callable[..., jax.Array],
    images: jax.Array,
    patches: jax.Array,
    row_indices: np.ndarray,
    column_indices: np.ndarray,
) -> jax.Array:
    """Write patches into `images` with `lax.scatter` or `lax.scatter_add`."""
    starts, slice_size = _compute_slice_starts(images.shape, row_indices, column_indices)
    dimension_numbers = lax.ScatterDimensionNumbers(
        update_window_dims=(1,), inserted_window_dims=(), scatter_dims_to_operand_dims=(0,)
    )
    slices = patches.reshape(-1, slice_size)
    updated = scatter(images.ravel(), starts, slices, dimension_numbers, mode="promise_in_bounds")
    return updated.reshape(images.shape)


def _gather_region(images: jax.Array, rows: np.ndarray, columns: np.ndarray) -> jax.Array:
    """Read ascending rows and columns. The caller reshapes the result."""
    if (len(rows), len(columns)) == images.shape[1:3]:
        return images  # a gather of every pixel would slow the operations that fuse into it
    return _gather_patches(images, rows[None], columns[None])


def _gather_weights(kernel: jax.Array, row_span: Span, column_span: Span) -> jax.Array:
    """Build the matrix of the weights that a pair of spans uses."""
    kernel_as_image = kernel.reshape(1, *kernel.shape[:2], -1)
    weights = _gather_region(kernel_as_image, row_span.kernel_offsets, column_span.kernel_offsets)
    return weights.reshape(-1, kernel.shape[-1])


def _create_padded_buffer(
    shape: tuple[int, ...], plan: _ProductPlan, dtype: DTypeLike
) -> tuple[jax.Array, np.ndarray, np.ndarray]:
    """Return zeros of the padded shape, and the row and column index tables of the interior."""
    batch_size, height, width, channels = shape
    (top, bottom), (left, right) = plan.padding
    buffer = jnp.zeros((batch_size, top + height + bottom, left + width + right, channels), dtype)
    return buffer, top + np.arange(height)[None], left + np.arange(width)[None]


def _multiply_patches(
    images: jax.Array, kernel: jax.Array, axes: WindowAxes, dtype: DTypeLike, batch_axis: int
) -> jax.Array:
    """Convolve. The result is NHWC if `batch_axis` is 0, and HWNC if it is 2."""
    plan = _plan_products(axes, images.shape[-1])
    images, kernel = pack_operand(images, dtype), pack_operand(kernel, dtype)
    is_transposed = batch_axis != 0
    # Even without padding, the scatter keeps a transpose from fusing into each gather.
    if np.any(plan.padding) or is_transposed:
        buffer, interior_rows, interior_columns = _create_padded_buffer(
            images.shape, plan, images.dtype
        )
        images = _scatter_patches(lax.scatter, buffer, images, interior_rows, interior_columns)

    def compute_block(row_span: Span, column_span: Span) -> jax.Array:
        patches = _gather_patches(
            images, row_span.input_indices, column_span.input_indices, batch_axis
        )
        weights = _gather_weights(kernel, row_span, column_span)
        shape = [len(row_span.output_indices), len(column_span.output_indices), kernel.shape[-1]]
        shape.insert(batch_axis, len(images))
        return multiply_packed(patches, weights).reshape(shape)

    height_axis = 0 if is_transposed else 1
    blocks = [
        [compute_block(row_span, column_span) for column_span in plan.column_spans]
        for row_span in plan.row_spans
    ]
    block_rows = [jnp.concatenate(block_row, height_axis + 1) for block_row in blocks]
    return jnp.concatenate(block_rows, height_axis)


def _convolve(
    images: jax.Array, kernel: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    _, _, channels, features = kernel.shape
    is_stem = channels < _MIN_GATHER_CHANNELS and features >= _MIN_NATIVE_FEATURES
    is_large = math.prod(axis.output_size for axis in axes) >= _MIN_NATIVE_PIXELS
    if is_stem and is_large and dtype == jnp.float32:
        return convolve_with_xla(images, kernel, axes)
    return _multiply_patches(images, kernel, axes, dtype, batch_axis=0)


def _compute_input_gradient(
    output_gradient: jax.Array, kernel: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    row_axis, column_axis = axes
    _, _, channels, features = kernel.shape
    plan = _plan_products(axes, channels)
    image_shape = (len(output_gradient), row_axis.size, column_axis.size, channels)
    total, interior_rows, interior_columns = _create_padded_buffer(image_shape, plan, jnp.float32)
    output_gradient, kernel = pack_operand(output_gradient, dtype), pack_operand(kernel, dtype)
    for row_span, column_span in itertools.product(plan.row_spans, plan.column_spans):
        block = _gather_region(output_gradient, row_span.output_indices, column_span.output_indices)
        block = block.reshape(-1, features)
        weights = _gather_weights(kernel, row_span, column_span)
        patches = multiply_packed(block, weights, right_axis=1)
        total = _scatter_patches(
            lax.scatter_add, total, patches, row_span.input_indices, column_span.input_indices
        )
    if np.any(plan.padding):
        return _gather_patches(total, interior_rows, interior_columns).reshape(image_shape)
    return total


def _compute_kernel_gradient(
    images: jax.Array, output_gradient: jax.Array, axes: WindowAxes, dtype: DTypeLike
) -> jax.Array:
    """Convolve the images with the output gradient, with the batch and channel axes swapped."""
    row_axis, column_axis = (axis.get_kernel_gradient_axis() for axis in axes)
    return _multiply_patches(
        images.swapaxes(0, 3),
        output_gradient.transpose(1, 2, 0, 3),
        (row_axis, column_axis),
        dtype,
        batch_axis=2,
    )


def _count_scratch_elements(axes: WindowAxes, channels: int, features: int) -> int:
    return channels * math.prod(axis.output_size * axis.kernel_size for axis in axes)


ALGORITHM = ConvAlgorithm(
    convolve=_convolve,
    compute_input_gradient=_compute_input_gradient,
    compute_kernel_gradient=_compute_kernel_gradient,
    count_scratch_elements=_count_scratch_elements,
)
