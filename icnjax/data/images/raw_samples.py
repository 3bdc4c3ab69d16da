"""Reading the samples of files that Pillow would truncate to 8 bits, misread or refuse."""

import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from icnjax.data.images.pixel_limit import check_pixel_count

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # classic TIFF and BigTIFF
_COLOR_CHANNEL_COUNT = 3
_MAX_GRAYSCALE_BANDS = 4


class RawSamples(NamedTuple):
    """The samples of an image in its file's units, and the metadata that they need.

    Attributes:
        values: Shape (H, W) or (H, W, C), for grayscale or RGB with optional unassociated alpha.
        orientation: The EXIF orientation that remains to be applied, if any.
        icc_profile: The embedded color profile, if any.
        nodata: The value that marks missing samples, if the file declares one.
    """

    values: np.ndarray
    orientation: int | None = None
    icc_profile: bytes | None = None
    nodata: float | None = None


def is_high_bit_depth_grayscale(image: Image.Image) -> bool:
    """Check whether a Pillow image has more than 8 bits per sample.

    Args:
        image: The image.

    Returns:
        Whether its mode is an integer or floating-point grayscale mode.
    """
    return image.mode.startswith(("I", "F"))


def read_high_bit_depth_samples(
    image: Image.Image, path: Path, reader_version: int
) -> RawSamples | None:
    """Read the samples of an image with more than 8 bits, other than a color TIFF.

    Args:
        image: The image, as Pillow opened it.
        path: Its file.
        reader_version: Version 1 leaves color JPEG 2000 and PPM to Pillow.

    Returns:
        The samples, or None if Pillow decodes the image without loss.
    """
    # Pillow truncates color images to 8 bits. Only the raw mode of a PNG's tiles shows its depth.
    is_color = image.mode.startswith("RGB")
    if is_high_bit_depth_grayscale(image):
        values = np.asarray(image)
    elif is_color and image.format == "PNG" and ";16" in str(getattr(image, "tile", ())):
        import imagecodecs  # Slow to import, and rarely needed.

        logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # It warns of interlaced PNGs.
        values = imagecodecs.png_decode(path.read_bytes())
    elif is_color and image.format == "JPEG2000" and reader_version >= 2:
        import imagecodecs  # Slow to import, and rarely needed.

        values = imagecodecs.jpeg2k_decode(path.read_bytes())
    elif reader_version >= 2 and (offset := _get_16_bit_color_ppm_offset(image)):
        shape = (image.height, image.width, _COLOR_CHANNEL_COUNT)
        values = np.fromfile(path, ">u2", math.prod(shape), offset=offset).reshape(shape)
    else:
        return None
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return RawSamples(values, orientation, image.info.get("icc_profile"))


def read_tiff_samples(path: Path, reader_version: int) -> RawSamples | None:
    """Read the samples of a grayscale, RGB or multi-band TIFF file.

    Args:
        path: Any image file.
        reader_version: Version 1 reads the first page and does not interpret its bands.

    Returns:
        The samples, or None for a file that is left to Pillow: another format, one page with a
        palette or in another color space, or one page of 8-bit grayscale or RGB.

    Raises:
        ValueError: If the file is corrupt or too large, or has too many pages or bands.
    """
    with path.open("rb") as file:
        if file.read(4) not in _TIFF_SIGNATURES:
            return None
    import tifffile  # Slow to import, and rarely needed.

    with tifffile.TiffFile(path) as tiff:
        if not tiff.pages:
            raise ValueError("it has no pages, so it is truncated or corrupt")
        page = tiff.pages.first
        check_pixel_count(page.imagewidth * page.imagelength)
        pages = [page] if reader_version == 1 else _list_image_pages(tiff)
        if len(pages) > 1:
            values = _stack_pages(pages)
        elif _is_left_to_pillow(page, reader_version):
            return None
        elif reader_version == 1:
            values = _read_bands(page)
        else:
            values = _read_page(page)
        return RawSamples(
            values,
            orientation=page.tags.valueof("Orientation"),
            icc_profile=page.iccprofile,
            nodata=_get_nodata(page),
        )


def _get_16_bit_color_ppm_offset(image: Image.Image) -> int | None:
    """Return the byte offset of the samples, or None if `image` is not such a file."""
    match getattr(image, "tile", ()):
        case [("ppm", _, offset, ("RGB", max_value))] if max_value > 255:
            return offset
    return None


def _list_image_pages(tiff: TiffFile) -> list[TiffPage]:
    """Return the pages that are not masks, thumbnails or pyramid levels of the first."""
    first_page, *other_pages = (page.aspage() for page in tiff.pages)
    max_preview_width = (first_page.imagewidth + 1) // 2  # Some writers do not flag previews.
    return [first_page] + [
        page
        for page in other_pages
        if not (page.is_reduced or page.is_mask) and page.imagewidth > max_preview_width
    ]


def _is_grayscale_or_rgb(page: TiffPage) -> bool:
    from tifffile import PHOTOMETRIC

    color_spaces = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
    has_whole_bytes = isinstance(page.bitspersample, int) and page.bitspersample >= 8
    return page.photometric in color_spaces and has_whole_bytes


def _get_color_band_count(page: TiffPage) -> int:
    from tifffile import PHOTOMETRIC

    return _COLOR_CHANNEL_COUNT if page.photometric == PHOTOMETRIC.RGB else 1


def _is_left_to_pillow(page: TiffPage, reader_version: int) -> bool:
    if not _is_grayscale_or_rgb(page):
        return True
    if reader_version == 1:
        return page.bitspersample == 8
    return page.dtype == np.uint8 and page.samplesperpixel == _get_color_band_count(page)


def _stack_pages(pages: list[TiffPage]) -> np.ndarray:
    """Use two or three grayscale pages as the color channels, and refuse any other pages."""
    first_page = pages[0]
    if len(pages) > _COLOR_CHANNEL_COUNT or not all(
        _is_grayscale_or_rgb(page)
        and (page.shape, page.dtype, page.ndim) == (first_page.shape, first_page.dtype, 2)
        for page in pages
    ):
        raise ValueError(
            f"it has {len(pages):,} pages, but only 2 or 3 grayscale pages of one size and depth "
            "can be read as the channels of an image. Save each image in its own file"
        )
    return _pad_to_rgb(np.dstack([_read_page(page) for page in pages]))


def _read_bands(page: TiffPage) -> np.ndarray:
    """Return the stored samples, of shape (H, W, bands) for planar and interleaved pages alike."""
    if page.imagedepth > 1 or page.dtype is None or page.dtype.kind not in "uif":
        raise ValueError(
            f"it must hold a 2D image of real numbers, got {page.dtype} of shape {page.shape}"
        )
    samples = page.asarray(maxworkers=1)  # The callers decode several files in parallel.
    if "S" not in page.axes:
        return samples[..., None]
    return np.moveaxis(samples, page.axes.index("S"), -1)


def _read_page(page: TiffPage) -> np.ndarray:
    """Return a page as grayscale or RGB, followed by its alpha band if it declares one."""
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    first_extra_index = page.samplesperpixel - len(page.extrasamples)
    alpha_indices = [
        index
        for index, kind in enumerate(page.extrasamples, first_extra_index)
        if kind != EXTRASAMPLE.UNSPECIFIED
    ]
    band_indices = [index for index in range(page.samplesperpixel) if index not in alpha_indices]
    if page.photometric != PHOTOMETRIC.RGB and len(band_indices) > _MAX_GRAYSCALE_BANDS:
        raise ValueError(
            f"it has {len(band_indices)} bands, and does not declare which are red, green and "
            "blue. Save the three bands to use as an RGB image"
        )
    bands = _read_bands(page)
    # GDAL saves 16-bit RGB as grayscale with unspecified extra bands.
    colors = bands[..., band_indices[:_COLOR_CHANNEL_COUNT]]
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colors = _invert_samples(colors, page)
    colors = _pad_to_rgb(colors)
    if not alpha_indices:
        return colors
    alpha = bands[..., alpha_indices[:1]]
    if page.extrasamples[alpha_indices[0] - first_extra_index] == EXTRASAMPLE.ASSOCALPHA:
        colors = _unpremultiply(colors, alpha, _get_max_value(page))
    return np.dstack([colors, alpha])


def _get_max_value(page: TiffPage) -> int:
    """Return the nominal maximum of a page's samples, which is 1 for floats."""
    assert page.dtype is not None
    if page.dtype.kind == "f":
        return 1
    return 2 ** (page.bitspersample - (page.dtype.kind == "i")) - 1


def _get_nodata(page: TiffPage) -> float | None:
    text = page.tags.valueof("GDAL_NODATA")
    return float(str(text).replace(",", ".")) if text else None


def _invert_samples(samples: np.ndarray, page: TiffPage) -> np.ndarray:
    """Convert min-is-white samples to min-is-black, leaving the nodata value unchanged."""
    inverted = ~samples if samples.dtype.kind == "i" else _get_max_value(page) - samples
    nodata = _get_nodata(page)
    return inverted if nodata is None else np.where(samples == nodata, samples, inverted)


def _unpremultiply(colors: np.ndarray, alpha: np.ndarray, max_value: int) -> np.ndarray:
    opacity = np.where(alpha > 0, alpha.astype(np.float32) / max_value, 1)
    if colors.dtype.kind == "f":
        return colors / opacity
    return np.minimum(np.rint(colors / opacity), max_value).astype(colors.dtype)


def _pad_to_rgb(bands: np.ndarray) -> np.ndarray:
    """Repeat the second of two bands, which would otherwise be taken for alpha."""
    return bands[..., [0, 1, 1]] if bands.shape[-1] == 2 else bands
