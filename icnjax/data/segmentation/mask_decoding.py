"""Decoding a mask file to values or colors."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from icnjax.data.images.bit_depth import UINT8_TO_UINT16_FACTOR, is_widened_uint8
from icnjax.data.images.decoding import load_with_exif_orientation, open_image
from icnjax.data.segmentation.label_map import Color
from icnjax.data.segmentation.mask_noise import NOISE_RADIUS, pack_colors
from icnjax.errors import UsageError

_LOSSY_FORMATS = ("JPEG", "MPO")
_MAX_CHROMA_NOISE = 15
_MAX_PAINT_COLORS = 256
_MAX_GRAY_PALETTE_CLASSES = 32


class DecodedMask(NamedTuple):
    """A mask before its pixels are assigned to classes.

    Attributes:
        pixels: uint8 values of shape (H, W), or RGB colors of shape (H, W, 3).
        palette: The color of each value, or empty if the mask has no palette.
        names: The class name of each value, or empty if the source does not name them.
        is_lossy: Whether the file format has lossy compression.
        is_rasterized: Whether the mask was drawn from annotations, so that only the names of its
            values are meaningful.
    """

    pixels: np.ndarray
    palette: dict[int, Color]
    names: dict[int, str]
    is_lossy: bool = False
    is_rasterized: bool = False


def decode_mask(path: Path, reader_version: int) -> DecodedMask:
    """Decode a mask file, and apply its EXIF orientation.

    Args:
        path: The mask file.
        reader_version: Version 1 disregards transparency, and the gray levels of a palette.

    Returns:
        The mask. With a palette, a value is the index, not the color. An RGB file that contains
        only gray has values instead of colors.

    Raises:
        UsageError: If the file cannot be decoded, has values outside [0, 255], or is a JPEG file
            of class indices.
    """
    with open_image(path) as image:
        oriented = load_with_exif_orientation(image)
        is_lossy = image.format in _LOSSY_FORMATS
        if oriented.mode == "1" or (reader_version > 1 and _has_gray_ramp_palette(oriented)):
            oriented = oriented.convert("L")
        elif oriented.mode in ("CMYK", "YCbCr"):
            oriented = oriented.convert("RGB")
        channels = np.atleast_3d(np.asarray(oriented))
        pixels = channels[..., :3] if channels.shape[-1] > 2 else channels[..., :1]
        if reader_version > 1 and oriented.mode in ("LA", "RGBA"):
            pixels = _apply_alpha(pixels, channels[..., -1])
        if _is_gray(pixels, tolerance=_MAX_CHROMA_NOISE if is_lossy else 0):
            pixels = pixels[..., 0]
        if is_widened_uint8(pixels):
            pixels = pixels // UINT8_TO_UINT16_FACTOR
        if is_lossy and 0 < pixels.max() <= NOISE_RADIUS:
            raise ValueError(
                f"its largest value is {pixels.max()}, and JPEG compression alters class indices. "
                "Save the original as PNG"
            )
        colors = np.reshape(oriented.getpalette() or [], (-1, 3)).tolist()
        palette = {value: tuple(color) for value, color in enumerate(colors)}
        return DecodedMask(convert_mask_to_uint8(pixels), palette, names={}, is_lossy=is_lossy)


def convert_mask_to_uint8(mask: np.ndarray) -> np.ndarray:
    """Convert mask values to uint8.

    Args:
        mask: An array of any shape.

    Returns:
        The same values as uint8.

    Raises:
        UsageError: If the conversion would change a value.
    """
    if mask.dtype.kind not in "buif":
        raise UsageError(f"mask values must be integers in [0, 255], got dtype {mask.dtype}")
    converted = mask.astype(np.uint8)
    is_invalid = mask != converted
    if is_invalid.any():
        raise UsageError(f"mask values must be integers in [0, 255], got {mask[is_invalid][0]}")
    return converted


def _is_gray(pixels: np.ndarray, tolerance: int = 0) -> bool:
    """Check whether the channels of (..., C) pixels differ by at most `tolerance`."""
    first, *others = np.moveaxis(pixels, -1, 0)
    return all(
        (np.maximum(first, other) - np.minimum(first, other)).max() <= tolerance for other in others
    )


def _has_gray_ramp_palette(image: Image.Image) -> bool:
    """Check for an anti-aliased grayscale mask that was saved with a palette."""
    if image.mode != "P":
        return False
    used_values = np.flatnonzero(image.histogram())
    if len(used_values) <= _MAX_GRAY_PALETTE_CLASSES:
        return False
    return _is_gray(np.asarray(image.convert("RGB")))


def _apply_alpha(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Make the transparent pixels of an (H, W, C) mask black, and black paint white."""
    is_painted = alpha > alpha.max() // 2
    if is_painted.all():
        return pixels
    if not is_painted.any():  # An empty layer, unless the alpha channel is merely unused.
        return np.zeros_like(pixels) if (pixels == pixels[0, 0]).all() else pixels
    paint = pixels[is_painted]
    is_gray = _is_gray(paint)
    if is_gray and paint.min() == 0 and 0 < paint.max() < 255:
        return pixels  # Class indices, in which the transparent pixels have their own value.
    if not is_gray and len(np.unique(pack_colors(paint))) > _MAX_PAINT_COLORS:
        paint = np.zeros_like(paint)  # A cutout of the image, of which only the outline matters.
    paint[~paint.any(axis=-1)] = 255
    result = np.zeros_like(pixels)
    result[is_painted] = paint
    return result
