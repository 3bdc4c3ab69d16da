"""Convolution and its two gradients, by the fastest algorithm for the shape, in bounded memory."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from icnjax.ops.cpu_conv import depthwise, im2col, partial_im2col, pointwise, tiling, winograd
from icnjax.ops.cpu_conv.algorithm import ConvAlgorithm, ConvFunction
from icnjax.ops.sliding_window import WindowAxes
from icnjax.ops.xla import call_without_inlining

# A batch that needs more scratch elements than this is split into chunks that stay in the cache.
MAX_UNCHUNKED_ELEMENTS = 2**21
# The scratch elements of a chunk. Each chunk reads all the weights, so it grows with the kernel.
MIN_CHUNK_ELEMENTS = 2**19
_MAX_CHUNK_ELEMENTS = 2**25
_CHUNK_ELEMENTS_PER_WEIGHT = 32
# A feature map with more output pixels than this is split into tiles.
_MAX_TILE_PIXELS = 64**2
_MIN_TILE_PIXELS = 1024
# The target number of input and output elements of a tile.
_TILE_ELEMENTS = 2**16


class ConvLayer(NamedTuple):
    """The static description of a convolution.

    Attributes:
        axes: The sliding window along the rows and along the columns.
        kernel_shape: (KH, KW, C, F), or (KH, KW, 1, C) for a depthwise convolution.
        is_depthwise: Whether each channel is convolved separately.
        dtype: The dtype to which the operands may be rounded.
    """

    axes: WindowAxes
    kernel_shape: tuple[int, ...]
    is_depthwise: bool
    dtype: np.dtype

    @property
    def is_strided(self) -> bool:
        """Whether the stride exceeds 1 along either axis."""
        return any(axis.stride > 1 for axis in self.axes)


@functools.partial(jax.jit, static_argnames="layer")
def convolve_forward(images: jax.Array, kernel: jax.Array, layer: ConvLayer) -> jax.Array:
    """Compute the convolution.

    Args:
        images: float32 of shape (N, H, W, C).
        kernel: float32 of shape `layer.kernel_shape`.
        layer: The convolution.

    Returns:
        float32 of shape (N, OH, OW, F).
    """
    if not _needs_tiling(layer):
        return _convolve_in_chunks(images, kernel, layer)
    tile_layer = _build_tile_layer(layer)
    convolve_tile = functools.partial(_convolve_in_chunks, layer=tile_layer)
    return tiling.Tiling(layer.axes, tile_layer.axes).convolve(convolve_tile, images, kernel)


@functools.partial(jax.jit, static_argnames="layer")
def compute_input_gradient(
    output_gradient: jax.Array, kernel: jax.Array, layer: ConvLayer
) -> jax.Array:
    """Compute the gradient with respect to the images.

    Args:
        output_gradient: float32 of shape (N, OH, OW, F).
        kernel: float32 of shape `layer.kernel_shape`.
        layer: The convolution.

    Returns:
        float32 of shape (N, H, W, C).
    """
    if not _needs_tiling(layer):
        algorithm = _select_algorithm(layer, len(output_gradient))
        return _apply_in_chunks(algorithm.compute_input_gradient, output_gradient, kernel, layer)
    row_axis, column_axis = layer.axes
    flipped_kernel = kernel[::-1, ::-1].swapaxes(2, 3)
    transposed_layer = layer._replace(
        axes=(row_axis.get_input_gradient_axis(), column_axis.get_input_gradient_axis()),
        kernel_shape=flipped_kernel.shape,
    )
    return convolve_forward(output_gradient, flipped_kernel, transposed_layer)


@functools.partial(jax.jit, static_argnames="layer")
def compute_kernel_gradient(
    images: jax.Array, output_gradient: jax.Array, layer: ConvLayer
) -> jax.Array:
    """Compute the gradient with respect to the kernel.

    Args:
        images: float32 of shape (N, H, W, C).
        output_gradient: float32 of shape (N, OH, OW, F).
        layer: The convolution.

    Returns:
        float32 of shape `layer.kernel_shape`, summed over the batch.
    """
    if _needs_tiling(layer):
        tile_layer = _build_tile_layer(layer)
        compute_tile_gradient = functools.partial(compute_kernel_gradient, layer=tile_layer)
        return tiling.Tiling(layer.axes, tile_layer.axes).compute_kernel_gradient(
            compute_tile_gradient, images, output_gradient
        )
    algorithm = _select_algorithm(layer, len(images))
    chunk_count = _count_chunks(layer, len(images))
    if chunk_count == 1:
        return algorithm.compute_kernel_gradient(images, output_gradient, layer.axes, layer.dtype)

    def add_chunk(total: jax.Array, chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + algorithm.compute_kernel_gradient(*chunk, layer.axes, layer.dtype), None

    chunks = _split_batch(images, chunk_count), _split_batch(output_gradient, chunk_count)
    total, _ = lax.scan(add_chunk, jnp.zeros(layer.kernel_shape, jnp.float32), chunks)
    return total


def _select_algorithm(layer: ConvLayer, batch_size: int) -> ConvAlgorithm:
    height, width, channels, features = layer.kernel_shape
    if layer.is_depthwise:
        return depthwise.ALGORITHM
    if height == width == 1:
        return pointwise.ALGORITHM
    if winograd.is_faster_than_direct(layer.axes, batch_size, channels, features, layer.dtype):
        return winograd.ALGORITHM
    has_few_channels = (height - 1) * features > height * width * channels
    if has_few_channels or layer.is_strided:
        return im2col.ALGORITHM
    return partial_im2col.ALGORITHM


def _needs_tiling(layer: ConvLayer) -> bool:
    if layer.is_depthwise or layer.is_strided or layer.kernel_shape[:2] == (1, 1):
        return False
    return math.prod(axis.output_size for axis in layer.axes) > _MAX_TILE_PIXELS


def _build_tile_layer(layer: ConvLayer) -> ConvLayer:
    """Describe the convolution within one tile."""
    _, _, channels, features = layer.kernel_shape
    pixel_count = _TILE_ELEMENTS // (channels + features)
    pixel_count = min(max(pixel_count, _MIN_TILE_PIXELS), _MAX_TILE_PIXELS)
    return layer._replace(axes=tiling.select_tile_axes(layer.axes, pixel_count))


def _count_chunks(layer: ConvLayer, batch_size: int) -> int:
    _, _, channels, features = layer.kernel_shape
    algorithm = _select_algorithm(layer, batch_size)
    elements_per_image = algorithm.count_scratch_elements(layer.axes, channels, features)
    if batch_size * elements_per_image <= MAX_UNCHUNKED_ELEMENTS:
        return 1
    chunk_elements = _CHUNK_ELEMENTS_PER_WEIGHT * math.prod(layer.kernel_shape)
    chunk_elements = min(max(chunk_elements, MIN_CHUNK_ELEMENTS), _MAX_CHUNK_ELEMENTS)
    min_count = math.ceil(batch_size / max(chunk_elements // elements_per_image, 1))
    # A count that divides the batch size needs no padding.
    divisors = (count for count in range(min_count, 2 * min_count) if batch_size % count == 0)
    return next(divisors, min_count)


def _split_batch(batch: jax.Array, chunk_count: int) -> jax.Array:
    """Reshape a batch to (chunk_count, chunk size, ...), after padding it with zeros."""
    padding = [(0, -len(batch) % chunk_count), (0, 0), (0, 0), (0, 0)]
    return jnp.pad(batch, padding).reshape(chunk_count, -1, *batch.shape[1:])


def _convolve_in_chunks(images: jax.Array, kernel: jax.Array, layer: ConvLayer) -> jax.Array:
    return _apply_in_chunks(_select_algorithm(layer, len(images)).convolve, images, kernel, layer)


def _apply_in_chunks(
    function: ConvFunction, batch: jax.Array, kernel: jax.Array, layer: ConvLayer
) -> jax.Array:
    def apply_to_chunk(chunk: jax.Array) -> jax.Array:
        return function(chunk, kernel, layer.axes, layer.dtype)

    # In a depthwise layer, only the kernel gradient needs scratch memory.
    chunk_count = 1 if layer.is_depthwise else _count_chunks(layer, len(batch))
    if chunk_count == 1:
        return apply_to_chunk(batch)
    results = call_without_inlining(
        lambda chunks: lax.map(apply_to_chunk, chunks), _split_batch(batch, chunk_count)
    )
    return lax.collapse(results, 0, 2)[: len(batch)]
