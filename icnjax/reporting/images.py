"""Encoding of image arrays as image files."""

import io

import numpy as np
from PIL import Image

from icnjax.ops import convert_to_uint8
from icnjax.reporting import plots
from icnjax.training.artifacts import POINT_SHAPE

_GRID_CELL_SIZE = 56
_HIGHLIGHT_RGBA = (255, 110, 0, 130)


def encode_image(image: Image.Image, image_format: str = "PNG", **options: int) -> bytes:
    """Encode a Pillow image in memory.

    Args:
        image: The image to encode.
        image_format: A Pillow format name, such as "PNG" or "JPEG".
        **options: Encoder options for `Image.save`, such as `quality`.

    Returns:
        The contents of the image file.
    """
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def convert_to_pillow(image: np.ndarray) -> Image.Image:
    """Convert an array to a Pillow image.

    Args:
        image: Shape (H, W, C), uint8 or float in [0, 1].

    Returns:
        An RGB image of the first three channels, or a grayscale image of the first if C < 3.
    """
    pixels = convert_to_uint8(image)
    return Image.fromarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0])


def encode_png(image: np.ndarray) -> bytes:
    """Encode an array as PNG, with the channels that `convert_to_pillow` selects.

    Args:
        image: Shape (H, W, C), uint8 or float in [0, 1].

    Returns:
        The contents of the PNG file.
    """
    return encode_image(convert_to_pillow(image))


def encode_highlight_png(mask: np.ndarray) -> bytes:
    """Encode a mask as a translucent overlay.

    Args:
        mask: Boolean, shape (H, W, 1).

    Returns:
        An RGBA PNG that is translucent orange where `mask` is true and transparent elsewhere.
    """
    pixels = np.where(mask, _HIGHLIGHT_RGBA, 0).astype(np.uint8)
    return encode_image(Image.fromarray(pixels))


def render_sample_grid(images: np.ndarray) -> bytes:
    """Render images as an enlarged grid, or 2-D points as a scatter plot.

    Args:
        images: Shape (rows, columns, H, W, C), uint8 or float in [0, 1]. With an image shape of
            `POINT_SHAPE`, each is a point, and each column is plotted as one class.

    Returns:
        The contents of a PNG file.
    """
    if images.shape[2:] == POINT_SHAPE:
        return plots.plot_points(images)
    scale = max(_GRID_CELL_SIZE // max(images.shape[2:4]), 1)
    cells = convert_to_uint8(images).repeat(scale, axis=2).repeat(scale, axis=3)
    cells = np.pad(cells, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=255)
    row_count, column_count, height, width, channel_count = cells.shape
    grid = cells.swapaxes(1, 2).reshape(row_count * height, column_count * width, channel_count)
    return encode_png(grid)
