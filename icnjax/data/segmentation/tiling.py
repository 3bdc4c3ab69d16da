"""Covering an image of any size with tiles of a fixed size."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

type Region = tuple[slice, slice]
"""A rectangle, as slices of rows and of columns."""


class Tile(NamedTuple):
    """One tile of an image. Both regions are in image coordinates.

    Attributes:
        window: The region that the tile covers. It extends past an image smaller than the tile.
        output_region: The part of `window` whose labels belong to this tile.
            These regions partition the image.
    """

    window: Region
    output_region: Region

    @property
    def local_output_region(self) -> Region:
        """`output_region` in the tile's coordinates."""
        rows, columns = (
            slice(output.start - window.start, output.stop - window.start)
            for output, window in zip(self.output_region, self.window, strict=True)
        )
        return rows, columns

    def crop_image(self, pixels: np.ndarray) -> np.ndarray:
        """Crop the tile from an image, with symmetric padding where the image is smaller.

        Args:
            pixels: The image, of shape (H, W, C).

        Returns:
            An array of shape (tile height, tile width, C).
        """
        rows, columns = self.window
        crop = pixels[rows, columns]
        bottom_padding = rows.stop - rows.start - crop.shape[0]
        right_padding = columns.stop - columns.start - crop.shape[1]
        return np.pad(crop, [(0, bottom_padding), (0, right_padding), (0, 0)], mode="symmetric")


def iterate_tiles(
    image_shape: Sequence[int], tile_shape: Sequence[int], overlap: float = 0.0
) -> Iterator[Tile]:
    """Cover an image with the fewest evenly spaced tiles.

    Args:
        image_shape: The image's shape, starting with its height and width.
        tile_shape: The tile's shape, starting with its height and width.
        overlap: The minimum overlap of adjacent tiles, as a fraction of a side, in [0, 1).

    Yields:
        The tiles, in row-major order.
    """
    row_spans = _tile_axis(image_shape[0], tile_shape[0], overlap)
    column_spans = _tile_axis(image_shape[1], tile_shape[1], overlap)
    for rows, columns in itertools.product(row_spans, column_spans):
        yield Tile(
            window=(rows.window, columns.window), output_region=(rows.output, columns.output)
        )


class _Span(NamedTuple):
    """The two regions of a `Tile` along one axis."""

    window: slice
    output: slice


def _tile_axis(image_length: int, tile_length: int, overlap: float) -> list[_Span]:
    """Space tiles evenly along one axis, and divide each overlap at its midpoint."""
    last_start = max(image_length - tile_length, 0)
    max_stride = tile_length * (1 - overlap)
    starts = np.linspace(0, last_start, math.ceil(last_start / max_stride) + 1).astype(int)
    midpoints = (starts[:-1] + tile_length + starts[1:]) // 2
    output_bounds = itertools.pairwise([0, *midpoints, image_length])
    return [
        _Span(window=slice(start, start + tile_length), output=slice(output_start, output_stop))
        for start, (output_start, output_stop) in zip(starts, output_bounds, strict=True)
    ]
