"""Converting images with an embedded ICC profile to sRGB."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

_COLOR_SPACE_FIELD = slice(16, 20)
_PROBE_LEVELS = np.arange(0, 256, 15, dtype=np.uint8)
_SRGB_TOLERANCE = 2  # The sRGB profiles of different vendors differ by rounding.


def convert_cmyk_to_rgb(image: Image.Image) -> Image.Image:
    """Convert a CMYK image to RGB, through its profile if it has one.

    Args:
        image: An image of mode "CMYK".

    Returns:
        An image of mode "RGB".
    """
    icc_profile = image.info.get("icc_profile") or b""
    if icc_profile[_COLOR_SPACE_FIELD] != b"CMYK":
        return image.convert("RGB")
    return _build_transform(icc_profile, "CMYK").apply(image)


def apply_rgb_profile(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Convert an RGB image to sRGB.

    Args:
        image: An image of mode "RGB".
        icc_profile: The profile that was embedded in its file, if any.

    Returns:
        The converted image, or `image` itself if `needs_rgb_conversion(icc_profile)` is false.
    """
    transform = _get_rgb_transform(icc_profile)
    return image if transform is None else transform.apply(image)


def needs_rgb_conversion(icc_profile: bytes | None) -> bool:
    """Check whether a profile describes an RGB color space other than sRGB.

    Args:
        icc_profile: An embedded profile, if any.

    Returns:
        Whether `apply_rgb_profile` changes colors. As in web browsers, a corrupt profile does not.
    """
    return _get_rgb_transform(icc_profile) is not None


@functools.lru_cache(maxsize=16)
def _build_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    return ImageCms.buildTransform(
        io.BytesIO(icc_profile), ImageCms.createProfile("sRGB"), mode, "RGB"
    )


@functools.lru_cache(maxsize=64)
def _get_rgb_transform(icc_profile: bytes | None) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if it cannot be built or would change no color."""
    if not icc_profile or icc_profile[_COLOR_SPACE_FIELD] != b"RGB ":
        return None
    try:
        transform = _build_transform(icc_profile, "RGB")
    except ImageCms.PyCMSError:
        return None
    probe = np.stack(np.meshgrid(*[_PROBE_LEVELS] * 3), axis=-1).reshape(1, -1, 3)
    converted = np.asarray(transform.apply(Image.fromarray(probe)), int)
    return transform if np.abs(converted - probe).max() > _SRGB_TOLERANCE else None
