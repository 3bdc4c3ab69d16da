"""Resizing images to a network's input size, and to any other size."""

import numpy as np
from PIL import Image, ImageOps

from icnjax.ops import convert_to_uint8

type ImageSize = tuple[int, int]
"""Width and height, in Pillow's order."""


def choose_reduction_factor(source_size: ImageSize, target_size: ImageSize) -> int:
    """Choose the factor by which an image is reduced before it is resampled, which is faster.

    Args:
        source_size: The size of the image.
        target_size: The final size.

    Returns:
        The largest JPEG scaling factor that divides each side and leaves twice the target size.
    """
    for factor in (8, 4, 2):
        min_side = 2 * factor * max(target_size)
        if all(side % factor == 0 and side >= min_side for side in source_size):
            return factor
    return 1


def reduce_for_resizing(image: Image.Image, size: ImageSize) -> Image.Image:
    """Reduce a large image as a JPEG decoder would, so that all formats give the same result.

    Args:
        image: The image.
        size: The size to which it will be resized.

    Returns:
        The image, reduced by `choose_reduction_factor`.
    """
    factor = choose_reduction_factor(image.size, size)
    return image.reduce(factor) if factor > 1 else image


def resize_to_input(image: Image.Image, size: ImageSize, reader_version: int) -> Image.Image:
    """Resize an image to a network's input size, with bicubic resampling.

    Args:
        image: The image.
        size: The input size.
        reader_version: Version 1 crops the center to the aspect ratio of `size`. Later versions
            stretch the whole image.

    Returns:
        An image of size `size`.
    """
    if reader_version == 1:
        return ImageOps.fit(image, size)
    return image.resize(size)


def resize_array_to_input(image: np.ndarray, size: ImageSize, reader_version: int) -> np.ndarray:
    """Apply `resize_to_input` to an array with any number of channels.

    Args:
        image: Shape (H, W, C); uint8, or float in [0, 1].
        size: The input size.
        reader_version: The `version` of the run's `ReaderOptions`.

    Returns:
        A uint8 array of shape (height, width, C).
    """
    channels = []
    for channel in np.moveaxis(convert_to_uint8(image), -1, 0):
        channel_image = Image.fromarray(channel)
        if reader_version >= 2:
            channel_image = reduce_for_resizing(channel_image, size)
        channels.append(np.asarray(resize_to_input(channel_image, size, reader_version)))
    return np.stack(channels, axis=-1)
