"""Converting images with more than 8 bits per sample to uint8."""

import math
from collections.abc import Sequence

import numpy as np

from icnjax.ops import convert_to_uint8

UINT8_TO_UINT16_FACTOR = 257
"""Multiplying by this maps [0, 255] onto [0, 65535]."""

_WHITE_LEVELS = (1, 255, 1023, 4095, 16_383, 65_535)  # 1, 8, 10, 12, 14 and 16 bits

type IntensityRange = tuple[float, float]
"""The sample values of a high-bit-depth image that map to black and to white."""


def is_widened_uint8(samples: np.ndarray) -> bool:
    """Detect 8-bit values that were saved with 16 bits.

    Args:
        samples: An array of any shape.

    Returns:
        Whether the dtype is wider than one byte and every value is a multiple of
        `UINT8_TO_UINT16_FACTOR`.
    """
    return samples.itemsize > 1 and not (samples % UINT8_TO_UINT16_FACTOR).any()


def compute_intensity_range(image: np.ndarray) -> IntensityRange:
    """Measure the range of an image's color values, ignoring a few dead or hot pixels.

    Args:
        image: A float RGBA image of shape (H, W, 4), from `decode_image`.

    Returns:
        The 0.1% and 99.9% quantiles of the RGB values, which are NaN if the image has no data.
    """
    low, high = np.quantile(image[..., :3], (0.001, 0.999))
    return float(low), float(high)


def merge_intensity_ranges(ranges: Sequence[IntensityRange]) -> IntensityRange:
    """Choose one intensity range for a set of images, so that their relative brightness is kept.

    Args:
        ranges: The result of `compute_intensity_range` for each image.

    Returns:
        The range from 0 to the white level of the smallest bit depth that holds the values. If
        the values are negative or span less than an eighth of that, their range plus a margin.
    """
    valid_ranges = [(low, high) for low, high in ranges if not math.isnan(low)]
    lows, highs = np.array(valid_ranges or [(0.0, 1.0)]).T
    # Quantiles keep a few files of another bit depth from darkening all the others.
    low = np.quantile(lows, 0.1, method="lower")
    high = np.quantile(highs, 0.9, method="higher")
    white_level = get_white_level(high / 1.05)  # Resampling overshoots at sharp edges.
    span = high - low
    is_narrow = 0 < span < white_level / 8
    if low >= -0.05 * white_level and not is_narrow:
        return 0.0, white_level
    return float(low - span / 8), float(high + span / 8 + 1e-6)


def get_white_level(max_value: float) -> float:
    """Find the white level of the smallest common bit depth that holds a value.

    Args:
        max_value: The largest sample value.

    Returns:
        `2**bits - 1` for 1, 8, 10, 12, 14 or 16 bits, or `max_value` if it needs more bits.
    """
    for white_level in _WHITE_LEVELS:
        if white_level >= max_value:
            return float(white_level)
    return float(max_value)


def rescale_to_uint8(image: np.ndarray, intensity_range: IntensityRange | None) -> np.ndarray:
    """Convert a high-bit-depth image to 8-bit RGB, composited on white.

    Args:
        image: A float RGBA image of shape (H, W, 4), from `decode_image`.
        intensity_range: The range of the training images. If it is None, or `image` exceeds it
            by more than half its width, a range is derived from `image` alone.

    Returns:
        A uint8 array of shape (H, W, 3).
    """
    low, high = compute_intensity_range(image)
    if math.isnan(low):
        return np.full((*image.shape[:2], 3), 255, np.uint8)
    black, white = intensity_range or merge_intensity_ranges([(low, high)])
    if max(black - low, high - white) > (white - black) / 2:
        black, white = merge_intensity_ranges([(low, high)])
    rgb = ((image[..., :3] - black) / (white - black)).clip(0, 1)
    alpha = image[..., 3:]
    return convert_to_uint8(1 + alpha * (rgb - 1))
