"""Pooling of NHWC feature maps. Every function preserves the floating-point dtype of its input.

2x2 pooling uses reshapes and slices on every platform. 3x3 pooling uses `lax.reduce_window` on
accelerators only, because XLA's CPU backend is slow at its gradient.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from icnjax.ops.conv import conv2d
from icnjax.ops.cpu_max_pool import max_pool_3x3_on_cpu
from icnjax.ops.xla import take_with_zero_padding

_WINDOW_SHAPE = (1, 3, 3, 1)
_WINDOW_PADDING = ((0, 0), (1, 1), (1, 1), (0, 0))


def max_pool(images: jax.Array) -> jax.Array:
    """Take the maximum of each 2x2 block. Tied maxima divide the gradient equally.

    Args:
        images: Shape (N, H, W, C). An odd last row or column is dropped.

    Returns:
        Shape (N, H // 2, W // 2, C).
    """
    batch_size, height, width, channels = images.shape
    blocks = _split_into_blocks(images[:, : height // 2 * 2, : width // 2 * 2])
    return _compute_block_max(blocks).reshape(batch_size, height // 2, width // 2, channels)


def max_pool_with_indices(images: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Take the maximum of each 2x2 block, and its index for `max_unpool`.

    Args:
        images: Shape (N, H, W, C), with even H and W.

    Returns:
        The maxima, and their row-major indices in [0, 3] within the blocks, both of shape
        (N, H / 2, W / 2, C). A tie gives the first index.
    """
    maxima = max_pool(images)
    is_first, is_second, is_third, _ = (
        corner.reshape(maxima.shape) == maxima
        for corner in _get_block_corners(_split_into_blocks(images))
    )
    return maxima, jnp.where(is_first, 0, jnp.where(is_second, 1, jnp.where(is_third, 2, 3)))


def max_unpool(values: jax.Array, indices: jax.Array) -> jax.Array:
    """Write each value at its index in a 2x2 block of zeros, as in SegNet.

    Args:
        values: Shape (N, H, W, C).
        indices: Integers in [0, 3] of the same shape, from `max_pool_with_indices`.

    Returns:
        Shape (N, 2 * H, 2 * W, C).
    """
    batch_size, height, width, channels = values.shape
    block_shape = (batch_size * height, 1, width, 1, channels)
    is_selected = indices.reshape(block_shape) == np.arange(4).reshape(2, 1, 2, 1)
    blocks = jnp.where(is_selected, values.reshape(block_shape), 0)
    return blocks.reshape(batch_size, 2 * height, 2 * width, channels)


def average_pool(images: jax.Array) -> jax.Array:
    """Take the mean of each 2x2 block.

    Args:
        images: Shape (N, H, W, C). An odd last row or column is repeated.

    Returns:
        Shape (N, ceil(H / 2), ceil(W / 2), C).
    """
    if images.shape[1] % 2 or images.shape[2] % 2:
        images = lax.platform_dependent(images, cpu=_gather_to_even_size, default=_pad_to_even_size)
    batch_size, height, width, channels = images.shape
    means = _compute_block_mean(_split_into_blocks(images))
    return means.reshape(batch_size, height // 2, width // 2, channels)


def max_pool_3x3(images: jax.Array, stride: int) -> jax.Array:
    """Take the maximum of each 3x3 window, with a padding of 1.

    One of any tied maxima receives the gradient, and the platform determines which.

    Args:
        images: Floats of shape (N, H, W, C).
        stride: The distance in pixels between windows.

    Returns:
        Shape (N, ceil(H / stride), ceil(W / stride), C).
    """

    def pool_on_accelerator(x: jax.Array) -> jax.Array:
        strides = (1, stride, stride, 1)
        return lax.reduce_window(x, -np.inf, lax.max, _WINDOW_SHAPE, strides, _WINDOW_PADDING)

    pool_on_cpu = functools.partial(max_pool_3x3_on_cpu, stride=stride)
    return lax.platform_dependent(images, cpu=pool_on_cpu, default=pool_on_accelerator)


def average_pool_3x3(images: jax.Array, stride: int) -> jax.Array:
    """Take the mean of each 3x3 window, with a zero padding of 1 that counts toward the mean.

    Args:
        images: Floats of shape (N, H, W, C). They are summed in float32.
        stride: The distance in pixels between windows.

    Returns:
        Shape (N, ceil(H / stride), ceil(W / stride), C).
    """

    def pool_on_cpu(x: jax.Array) -> jax.Array:
        channels = x.shape[-1]
        kernel = jnp.full((3, 3, 1, channels), 1 / 9, jnp.float32)
        return conv2d(x, kernel, strides=(stride, stride), padding=[(1, 1)] * 2, groups=channels)

    def pool_on_accelerator(x: jax.Array) -> jax.Array:
        strides = (1, stride, stride, 1)
        return lax.reduce_window(x, 0.0, lax.add, _WINDOW_SHAPE, strides, _WINDOW_PADDING) / 9

    means = lax.platform_dependent(
        images.astype(jnp.float32), cpu=pool_on_cpu, default=pool_on_accelerator
    )
    return means.astype(images.dtype)


def _gather_to_even_size(images: jax.Array) -> jax.Array:
    """Repeat an odd last row or column with gathers, which the CPU vectorizes better than pads."""
    for axis in (1, 2):
        size = images.shape[axis]
        indices = np.arange(size + size % 2).clip(0, size - 1)
        images = take_with_zero_padding(images, indices, axis)
    return images


def _pad_to_even_size(images: jax.Array) -> jax.Array:
    _, height, width, _ = images.shape
    return jnp.pad(images, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), mode="edge")


def _split_into_blocks(images: jax.Array) -> jax.Array:
    """Reshape images of even height and width to (N * H / 2, 2, W / 2, 2, C)."""
    batch_size, height, width, channels = images.shape
    return images.reshape(batch_size * (height // 2), 2, width // 2, 2, channels)


def _get_block_corners(blocks: jax.Array) -> list[jax.Array]:
    return [blocks[:, row, :, column] for row in (0, 1) for column in (0, 1)]


# The JVPs of the next two functions are reductions, whose transpose is one broadcast. The transpose
# of four slices would be a sum of four slow pads.
@jax.custom_jvp
def _compute_block_max(blocks: jax.Array) -> jax.Array:
    return functools.reduce(jnp.maximum, _get_block_corners(blocks))


@_compute_block_max.defjvp
def _differentiate_block_max(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (blocks,), (tangent,) = primals, tangents
    maxima = _compute_block_max(blocks)
    tie_counts = sum(
        (corner == maxima).astype(blocks.dtype) for corner in _get_block_corners(blocks)
    )
    selected = jnp.where(blocks == maxima[:, None, :, None], tangent, 0)
    return maxima, selected.sum(axis=(1, 3)) / jnp.maximum(tie_counts, 1)


@jax.custom_jvp
def _compute_block_mean(blocks: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, _get_block_corners(blocks)) / 4


@_compute_block_mean.defjvp
def _differentiate_block_mean(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (blocks,), (tangent,) = primals, tangents
    return _compute_block_mean(blocks), tangent.mean(axis=(1, 3))
