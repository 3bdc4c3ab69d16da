"""Array operations in forms that XLA compiles well."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from icnjax.ops.sliding_window import WindowAxes


def convolve_with_xla(
    images: jax.Array,
    kernel: jax.Array,
    axes: WindowAxes,
    groups: int = 1,
    precision: str | None = None,
) -> jax.Array:
    """Convolve with XLA's native convolution.

    Args:
        images: Shape (N, H, W, C).
        kernel: Shape (kernel height, kernel width, C / groups, F), in the dtype of `images`.
        axes: The sliding window along the rows and along the columns.
        groups: The number of channel groups.
        precision: The `precision` of `lax.conv_general_dilated`.

    Returns:
        Shape (N, output height, output width, F), in the dtype of `images`.
    """
    return lax.conv_general_dilated(
        images,
        kernel,
        window_strides=[axis.stride for axis in axes],
        padding=[axis.padding for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
        precision=precision,
    )


def call_without_fusion(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Call a function behind a fusion barrier on the CPU, and directly on other platforms.

    The barrier makes XLA store the arguments and the result. Without it, the CPU backend may
    recompute an argument for each element that a gather reads, or fail to vectorize a fused loop.

    Args:
        function: A function of arrays that returns one array.
        *arrays: Its arguments.

    Returns:
        `function(*arrays)`.
    """
    return lax.platform_dependent(
        *arrays, cpu=functools.partial(call_without_inlining, function), default=function
    )


def call_without_inlining(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Call a function behind a fusion barrier, in code that is lowered for the CPU only.

    Args:
        function: A function of arrays that returns one array.
        *arrays: Its arguments.

    Returns:
        `function(*arrays)`.
    """
    return set_xla_metadata(jax.jit(function)(*arrays), inlineable="false")


def take_with_zero_padding(array: jax.Array, indices: np.ndarray, axis: int) -> jax.Array:
    """Gather along one axis, with zeros for the indices that are out of range.

    Args:
        array: The array to read.
        indices: Static integer indices of any shape, which are flattened. A negative index is out
            of range.
        axis: The axis to index.

    Returns:
        An array like `array`, with `indices.size` elements along `axis`.
    """
    axis %= array.ndim
    indices, size = indices.ravel(), array.shape[axis]
    if np.array_equal(indices, np.arange(size)):
        return array
    clipped_indices = indices.clip(0, size - 1)
    leading_slices = (slice(None),) * axis
    values = array.at[(*leading_slices, clipped_indices)].get(mode="promise_in_bounds")
    is_valid = clipped_indices == indices
    if is_valid.all():
        return values
    trailing_shape = (1,) * (array.ndim - axis - 1)
    return values * is_valid.reshape(-1, *trailing_shape).astype(array.dtype)
