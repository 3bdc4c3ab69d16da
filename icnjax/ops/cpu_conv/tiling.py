"""Convolution at stride 1 over a large feature map, in tiles that stay in the cache."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from icnjax.ops.sliding_window import WindowAxes, WindowAxis
from icnjax.ops.xla import call_without_inlining

_TILE_HEIGHTS = (4, 8, 16, 32, 64)
_MIN_TILE_WIDTH = 4

type TileFunction = Callable[[jax.Array, jax.Array], jax.Array]


def select_tile_axes(axes: WindowAxes, pixel_count: int) -> WindowAxes:
    """Select the tile shape that reads the fewest pixels twice.

    Args:
        axes: The sliding window over the full feature map, at stride 1.
        pixel_count: The approximate maximum number of output pixels in a tile.

    Returns:
        The sliding window within one tile. It has no padding: a tile's input includes its halo.
    """
    row_axis, column_axis = axes
    candidates = [
        (
            _build_tile_axis(row_axis, height),
            _build_tile_axis(column_axis, max(pixel_count // height, _MIN_TILE_WIDTH)),
        )
        for height in _TILE_HEIGHTS
    ]
    return min(candidates, key=_compute_inputs_per_output)


def _build_tile_axis(axis: WindowAxis, max_output_size: int) -> WindowAxis:
    tile_count = math.ceil(axis.output_size / max_output_size)
    output_size = math.ceil(axis.output_size / tile_count)
    return axis._replace(size=output_size + axis.dilated_kernel_size - 1, padding=(0, 0))


def _compute_inputs_per_output(tile_axes: WindowAxes) -> float:
    return math.prod(axis.size / axis.output_size for axis in tile_axes)


class Tiling(NamedTuple):
    """A partition of a convolution's outputs into tiles of one image each.

    Attributes:
        axes: The sliding window over the full feature map.
        tile_axes: The sliding window within one tile, from `select_tile_axes`.
    """

    axes: WindowAxes
    tile_axes: WindowAxes

    def convolve(
        self, convolve_tile: TileFunction, images: jax.Array, kernel: jax.Array
    ) -> jax.Array:
        """Convolve one tile at a time.

        Args:
            convolve_tile: `(tile_images, kernel)` gives the outputs of one tile.
            images: float32 of shape (N, H, W, C).
            kernel: float32 of shape (KH, KW, C, F).

        Returns:
            float32 of shape (N, OH, OW, F).
        """

        def write_tile(output_buffer: jax.Array, origin: jax.Array) -> tuple[jax.Array, None]:
            outputs = convolve_tile(self._gather_inputs(images, origin), kernel)
            start_indices = (*origin, np.int32(0))
            return lax.dynamic_update_slice(output_buffer, outputs, start_indices), None

        origins = self._list_origins(len(images))
        tile_height, tile_width = (axis.output_size for axis in self.tile_axes)
        _, last_top, last_left = origins[-1]
        shape = (len(images), last_top + tile_height, last_left + tile_width, kernel.shape[-1])
        # The fill value depends on the input, because XLA would allocate the constant buffers of
        # all layers at the start of the program, and hold them.
        initial_buffer = jnp.full(shape, images[0, 0, 0, 0])
        output_buffer, _ = lax.scan(write_tile, initial_buffer, jnp.asarray(origins))
        output_height, output_width = (axis.output_size for axis in self.axes)
        return output_buffer[:, :output_height, :output_width]

    def compute_kernel_gradient(
        self, compute_tile_gradient: TileFunction, images: jax.Array, output_gradient: jax.Array
    ) -> jax.Array:
        """Sum the kernel gradients of the tiles.

        Args:
            compute_tile_gradient: `(tile_images, tile_output_gradient)` gives the kernel gradient
                of one tile.
            images: float32 of shape (N, H, W, C).
            output_gradient: float32 of shape (N, OH, OW, F).

        Returns:
            float32 of shape (KH, KW, C, F).
        """
        tile_height, tile_width = (axis.output_size for axis in self.tile_axes)

        def add_tile(total: jax.Array, origin: jax.Array) -> tuple[jax.Array, None]:
            tile_gradient = _gather_tile(output_gradient, origin, tile_height, tile_width)
            tile_images = self._gather_inputs(images, origin)
            return total + compute_tile_gradient(tile_images, tile_gradient), None

        kernel_size = [axis.kernel_size for axis in self.axes]
        zeros = jnp.zeros((*kernel_size, images.shape[-1], output_gradient.shape[-1]), jnp.float32)
        total, _ = lax.scan(add_tile, zeros, jnp.asarray(self._list_origins(len(images))))
        return total

    def _list_origins(self, batch_size: int) -> np.ndarray:
        """List the (image, row, column) of the first output of each tile."""
        tops, lefts = (
            range(0, axis.output_size, tile_axis.output_size)
            for axis, tile_axis in zip(self.axes, self.tile_axes, strict=True)
        )
        return np.array(list(itertools.product(range(batch_size), tops, lefts)), np.int32)

    def _gather_inputs(self, images: jax.Array, origin: jax.Array) -> jax.Array:
        """Read the input of the tile whose first output is at `origin`."""
        top_padding, left_padding = (axis.padding[0] for axis in self.axes)
        input_origin = origin - np.array([0, top_padding, left_padding], np.int32)
        height, width = (axis.size for axis in self.tile_axes)
        return _gather_tile(images, input_origin, height, width)


def _gather_tile(images: jax.Array, origin: jax.Array, height: int, width: int) -> jax.Array:
    """Read shape (1, height, width, C) at an (image, row, column), with zeros outside the image."""
    _, image_height, image_width, channels = images.shape
    image_index, top, left = origin[0], origin[1], origin[2]
    rows, columns = top + np.arange(height)[:, None], left + np.arange(width)
    clipped_rows, clipped_columns = rows.clip(0, image_height - 1), columns.clip(0, image_width - 1)
    indices = (image_index * image_height + clipped_rows) * image_width + clipped_columns
    mask = ((rows == clipped_rows) & (columns == clipped_columns)).astype(images.dtype)

    def gather_pixels(pixels: jax.Array, indices: jax.Array, mask: jax.Array) -> jax.Array:
        return pixels.at[indices].get(mode="promise_in_bounds") * mask[:, None]

    tile = call_without_inlining(
        gather_pixels,
        images.reshape(-1, channels),
        indices.ravel().astype(jnp.uint32),
        mask.ravel(),
    )
    return tile.reshape(1, height, width, channels)
