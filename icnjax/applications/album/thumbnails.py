"""The thumbnails that an album stores for its pages."""

import contextlib
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from icnjax.data.images.decoding import open_image
from icnjax.errors import UsageError
from icnjax.reporting.images import convert_to_pillow, encode_image

_MAX_SIDE = 112
_JPEG_QUALITY = 80
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


def encode_thumbnail(path: Path, pixels: np.ndarray, reader_version: int) -> bytes:
    """Make a thumbnail from a network's input, without decoding the file again.

    Args:
        path: The image file, whose header supplies the aspect ratio.
        pixels: Its preprocessed pixels, of shape (H, W, C).
        reader_version: The version of the preprocessing. Version 1 crops the image, and later
            versions stretch it, which the thumbnail reverses.

    Returns:
        A JPEG file of at most 112x112 pixels.
    """
    image = convert_to_pillow(pixels)
    width, height = image.size
    if reader_version > 1:
        with contextlib.suppress(UsageError):  # Pillow cannot open every readable TIFF file.
            width, height = _read_display_size(path)
    scale = min(_MAX_SIDE, max(image.size)) / max(width, height)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    return encode_image(image.resize(size), "JPEG", quality=_JPEG_QUALITY)


def _read_display_size(path: Path) -> tuple[int, int]:
    """Return the width and the height after the EXIF orientation is applied."""
    with open_image(path) as image:
        # The method of the base class reads only the header, and that of PNG decodes the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        # Pillow has already applied the orientation to the size of a TIFF file.
        if orientation in _TRANSPOSING_ORIENTATIONS and image.format != "TIFF":
            return image.height, image.width
        return image.size
