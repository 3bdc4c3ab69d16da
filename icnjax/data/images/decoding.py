"""Decoding image files, and converting images to a network's input format."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from icnjax.data.arrays import normalize_image_array
from icnjax.data.images.bit_depth import (
    UINT8_TO_UINT16_FACTOR,
    IntensityRange,
    get_white_level,
    is_widened_uint8,
    rescale_to_uint8,
)
from icnjax.data.images.color_profiles import (
    apply_rgb_profile,
    convert_cmyk_to_rgb,
    needs_rgb_conversion,
)
from icnjax.data.images.nodata import fill_nodata
from icnjax.data.images.pixel_limit import MAX_PIXELS as MAX_PIXELS
from icnjax.data.images.pixel_limit import check_pixel_count, override_pillow_limit
from icnjax.data.images.raw_samples import (
    RawSamples,
    is_high_bit_depth_grayscale,
    read_high_bit_depth_samples,
    read_tiff_samples,
)
from icnjax.data.images.resizing import (
    ImageSize,
    choose_reduction_factor,
    reduce_for_resizing,
    resize_array_to_input,
    resize_to_input,
)
from icnjax.data.options import LATEST_READER_VERSION
from icnjax.errors import UsageError, wrap_read_errors
from icnjax.ops import convert_to_uint8

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000", "HEIF")
_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp"),
    *(".gif", ".avif", ".ppm", ".pgm", ".pbm", ".jp2", *_HEIF_SUFFIXES),
}
_GRAYSCALE_MODES = ("1", "L", "LA")


class ImagePreprocessor(NamedTuple):
    """Converts images to the input format of a run.

    Attributes:
        shape: The input shape, (H, W, C).
        intensity_range: The range for high-bit-depth images, or None to derive one per image.
        reader_version: The `version` of the run's `ReaderOptions`.
    """

    shape: tuple[int, ...]
    intensity_range: IntensityRange | None = None
    reader_version: int = LATEST_READER_VERSION

    @property
    def size(self) -> ImageSize:
        """The input width and height."""
        return self.shape[1], self.shape[0]

    def read_image(self, path: Path) -> np.ndarray:
        """Decode an image file and resize it.

        Args:
            path: The image file.

        Returns:
            A uint8 array of shape `shape`.

        Raises:
            UsageError: If the file cannot be decoded, or `shape` has neither 1 nor 3 channels.
        """
        return self.convert_to_input(decode_image(path, self.size, self.reader_version))

    def convert_to_input(self, decoded: np.ndarray) -> np.ndarray:
        """Convert a decoded image to the input's dtype and channel count, without resizing.

        Args:
            decoded: A result of `decode_image`.

        Returns:
            A uint8 array of shape (H, W, C).

        Raises:
            UsageError: If `shape` has neither 1 nor 3 channels.
        """
        channel_count = self.shape[-1]
        if channel_count not in (1, 3):
            raise UsageError(
                f"Images can be converted to 1 or 3 channels, but this run has {channel_count}."
            )
        pixels = (
            decoded
            if decoded.dtype == np.uint8
            else rescale_to_uint8(decoded, self.intensity_range)
        )
        if channel_count == 1:
            return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
        return pixels

    def convert_at_original_size(self, image: np.ndarray) -> np.ndarray:
        """Convert an image as `convert_to_input` does, accepting any uint8 channel layout.

        Args:
            image: A result of `decode_image`, or a uint8 array of shape (H, W, channels). The
                latter is returned unchanged if it already has the input's channel count.

        Returns:
            A uint8 array of shape (H, W, C).

        Raises:
            UsageError: If a conversion is needed and `shape` has neither 1 nor 3 channels.
        """
        if image.dtype != np.uint8:
            return self.convert_to_input(image)
        if image.shape[-1] == self.shape[-1]:
            return image
        return self.convert_to_input(_decode_samples(RawSamples(image), None, self.reader_version))


@functools.cache
def register_image_formats() -> tuple[str, ...]:
    """Register Pillow's plugins, including HEIF if the `heif` extra is installed.

    Returns:
        Pillow's names of the supported formats that are available.
    """
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


@contextlib.contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image file without decoding its pixels.

    Args:
        path: The image file.

    Yields:
        The image, which can be loaded until the `with` block ends.

    Raises:
        UsageError: If the format is not supported, the image has more than `MAX_PIXELS` pixels,
            or the `with` block raises. The message names `path`.
    """
    remedy = ""
    if path.suffix.lower() in _HEIF_SUFFIXES and "HEIF" not in register_image_formats():
        remedy = "For HEIC, install icnjax's heif extra."
    with wrap_read_errors(path, remedy), path.open("rb") as file, open_image_stream(file) as image:
        yield image


@contextlib.contextmanager
def open_image_stream(stream: BinaryIO) -> Iterator[Image.Image]:
    """Open an encoded image without decoding its pixels.

    Args:
        stream: The bytes of an image file.

    Yields:
        The image, which can be loaded until the `with` block ends.

    Raises:
        ValueError: If the format is not supported, or the image has more than `MAX_PIXELS` pixels.
    """
    try:
        with override_pillow_limit(), Image.open(stream, formats=register_image_formats()) as image:
            check_pixel_count(image.width * image.height)
            yield image
    except UnidentifiedImageError:
        raise ValueError("it is not an image in a supported format, or is corrupt") from None


def decode_image(
    path: Path, size: ImageSize | None, reader_version: int = LATEST_READER_VERSION
) -> np.ndarray:
    """Decode an image file, and apply its EXIF orientation and its color profile.

    Args:
        path: The image file. Of an animation, the first frame is decoded.
        size: The width and height to resize to, or None to keep the size.
        reader_version: Version 1 crops the center instead of stretching the image, and ignores
            RGB profiles, nodata values, and the meaning of a TIFF file's bands and pages.

    Returns:
        uint8 RGB of shape (H, W, 3). For a high-bit-depth file, float32 RGBA of shape (H, W, 4),
        with RGB in the file's units, or NaN if it has no data at all, and alpha in [0, 1].

    Raises:
        UsageError: If the file cannot be decoded or is too large.
    """
    with wrap_read_errors(path):
        samples = read_tiff_samples(path, reader_version)
        if samples is not None:
            return _decode_samples(samples, size, reader_version)
    with open_image(path) as image:
        samples = read_high_bit_depth_samples(image, path, reader_version)
        if samples is not None:
            return _decode_samples(samples, size, reader_version)
        if size is not None:
            factor = choose_reduction_factor(image.size, size)
            image.draft(None, (image.width // factor, image.height // factor))
        return _decode_pillow_image(image, size, reader_version)


def preprocess_array(
    image: np.ndarray | Image.Image,
    shape: tuple[int, ...],
    intensity_range: IntensityRange | None,
    *,
    keep_size: bool = False,
    reader_version: int = LATEST_READER_VERSION,
) -> np.ndarray:
    """Convert one in-memory image to a network's input, in the same way as an image file.

    Args:
        image: A Pillow image, or an array of shape (H, W) or (H, W, channels).
        shape: The input shape, (H, W, C).
        intensity_range: The run's intensity range for high-bit-depth images, if it has one.
        keep_size: Whether to skip resizing.
        reader_version: The `version` of the run's `ReaderOptions`.

    Returns:
        A uint8 array of shape `shape`, or of the original size if `keep_size` is set. An array
        with values in [0, 1] that needs no other conversion is returned as float32.

    Raises:
        UsageError: If the values or the channel count cannot be converted.
    """
    preprocessor = ImagePreprocessor(shape, intensity_range, reader_version)
    size = None if keep_size else preprocessor.size
    if isinstance(image, Image.Image):
        if not is_high_bit_depth_grayscale(image):
            return preprocessor.convert_to_input(_decode_pillow_image(image, size, reader_version))
        if reader_version >= 2:
            image = load_with_exif_orientation(image)
    samples = np.atleast_3d(np.asarray(image))
    is_high_bit_depth = samples.dtype == np.uint16 or (
        intensity_range is not None and samples.dtype != np.uint8
    )
    if not is_high_bit_depth:
        samples = normalize_image_array(samples[None])[0]
        if samples.shape == shape or (keep_size and samples.shape[-1] == shape[-1]):
            return samples
        samples = convert_to_uint8(samples)
        if samples.shape[-1] == shape[-1] and shape[-1] not in (1, 3):
            return resize_array_to_input(samples, preprocessor.size, reader_version)
    if samples.shape[-1] > 4:
        raise UsageError(
            f"An image of shape {samples.shape} has more than 4 channels, so it cannot be "
            f"converted to this run's input shape {shape}."
        )
    return preprocessor.convert_to_input(_decode_samples(RawSamples(samples), size, reader_version))


def resize_image(pixels: np.ndarray, size: ImageSize) -> np.ndarray:
    """Resize an image with bicubic resampling, without cropping.

    Args:
        pixels: A uint8 or float32 array of shape (H, W, C).
        size: The new width and height.

    Returns:
        An array of shape (height, width, C), with the dtype of `pixels`.
    """
    height, width = pixels.shape[:2]
    if (width, height) == size:
        return pixels
    channels = (Image.fromarray(channel).resize(size) for channel in np.moveaxis(pixels, -1, 0))
    return np.stack([np.asarray(channel) for channel in channels], axis=-1)


def load_with_exif_orientation(image: Image.Image) -> Image.Image:
    """Load an image's pixels and apply its EXIF orientation, without any color conversion.

    Args:
        image: An image from `open_image`.

    Returns:
        The image in its display orientation.
    """
    image.load()
    return _apply_orientation(image, _get_orientation(image))


def _get_orientation(image: Image.Image) -> int | None:
    return image.getexif().get(ExifTags.Base.Orientation)


def _apply_orientation(image: Image.Image, orientation: int | None) -> Image.Image:
    """Apply the EXIF orientation of the file that `image` was derived from."""
    if orientation in (None, 1):
        return image
    # exif_transpose serializes an image's other EXIF tags again, and raises if one is malformed.
    oriented = image.copy()
    oriented.info = {}
    oriented.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(oriented, in_place=True)
    return oriented


def _decode_pillow_image(
    image: Image.Image, size: ImageSize | None, reader_version: int
) -> np.ndarray:
    """Convert an 8-bit Pillow image to the output format of `decode_image`."""
    image.load()  # For some formats, this applies the orientation and removes its tag.
    return _decode_8_bit_image(
        image, size, _get_orientation(image), image.info.get("icc_profile"), reader_version
    )


def _decode_8_bit_image(
    image: Image.Image,
    size: ImageSize | None,
    orientation: int | None,
    icc_profile: bytes | None,
    reader_version: int,
) -> np.ndarray:
    resized = _orient_and_resize(_convert_to_rgb(image), size, orientation, reader_version)
    if reader_version >= 2 and image.mode not in (*_GRAYSCALE_MODES, "CMYK"):
        resized = apply_rgb_profile(resized, icc_profile)  # It is faster after resizing.
    return np.asarray(resized)


def _decode_samples(samples: RawSamples, size: ImageSize | None, reader_version: int) -> np.ndarray:
    """Convert raw samples to the output format of `decode_image`."""
    values = np.atleast_3d(samples.values)
    color_count = 1 if values.shape[-1] <= 2 else 3
    colors, alpha = values[..., :color_count], values[..., color_count:]
    has_data = None
    if reader_version >= 2 and values.dtype != np.uint8:
        colors, has_data = fill_nodata(colors, samples.nodata)
        if has_data is None and color_count == 3 and needs_rgb_conversion(samples.icc_profile):
            values = _quantize_to_uint8(values)
    if has_data is None and values.dtype.kind in "iu" and is_widened_uint8(values):
        values = (values // UINT8_TO_UINT16_FACTOR).astype(np.uint8)
    if values.dtype == np.uint8:
        image = Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values)
        return _decode_8_bit_image(
            image, size, samples.orientation, samples.icc_profile, reader_version
        )

    def resize_channel(channel: np.ndarray) -> np.ndarray:
        image = Image.fromarray(np.nan_to_num(channel.astype(np.float32), copy=False))
        return np.asarray(_orient_and_resize(image, size, samples.orientation, reader_version))

    channels = [resize_channel(channel) for channel in np.moveaxis(colors, -1, 0)]
    opacity = np.ones_like(channels[0])
    if alpha.size > 0:
        opacity = (resize_channel(alpha[..., 0]) / get_white_level(alpha.max())).clip(0, 1)
    if has_data is not None:
        opacity *= resize_channel(has_data).clip(0, 1)
        if not has_data.any():
            channels = [np.full_like(opacity, np.nan)]
    if len(channels) == 1:
        channels *= 3
    return np.stack([*channels, opacity], axis=-1)


def _quantize_to_uint8(values: np.ndarray) -> np.ndarray:
    """Map the nominal range of the dtype, over which a color profile is defined, to 8 bits."""
    max_value = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    return convert_to_uint8((values.astype(np.float32) / max_value).clip(0, 1))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert to RGB, compositing transparency on white and applying a CMYK ICC profile."""
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    if image.mode == "CMYK":
        return convert_cmyk_to_rgb(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _orient_and_resize(
    image: Image.Image, size: ImageSize | None, orientation: int | None, reader_version: int
) -> Image.Image:
    """Apply `orientation`, then resize to `size` unless it is None."""
    if size is None:
        return _apply_orientation(image, orientation)
    oriented = _apply_orientation(reduce_for_resizing(image, size), orientation)
    return resize_to_input(oriented, size, reader_version)
