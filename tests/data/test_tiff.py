import numpy as np
import pytest
import tifffile

from icnjax import data
from icnjax.data.images.decoding import ImagePreprocessor, decode_image
from icnjax.errors import UsageError

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
GRAY = PIXELS[..., 0]
EXTRA_BAND = PIXELS[::-1, :, 1] // 2
SCALES = {"uint8": 1, "uint16": 256, "int16": 16, "float32": 1 / 255, "float64": 1 / 255}


def convert_samples(pixels, dtype):
    return (pixels.astype(float) * SCALES[dtype]).astype(dtype)


def read_pixels(path, reader_version=2):
    return ImagePreprocessor(PIXELS.shape, reader_version=reader_version).read_image(path)


def assert_pixels_close(actual, expected):
    expected = np.broadcast_to(np.atleast_3d(expected), actual.shape)
    np.testing.assert_allclose(actual.astype(int), expected, atol=1)


def make_nodata_tags(text):
    return [] if text is None else [(42113, "s", 0, text)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


@pytest.mark.parametrize("dtype", SCALES)
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
@pytest.mark.parametrize("band_count", [3, 4])
def test_read_image_takes_first_three_bands_as_rgb(
    path, dtype, planarconfig, photometric, band_count
):
    bands = convert_samples(np.dstack([PIXELS, EXTRA_BAND])[..., :band_count], dtype)
    tifffile.imwrite(
        path,
        np.moveaxis(bands, -1, 0) if planarconfig == "separate" else bands,
        photometric=photometric,
        planarconfig=planarconfig,
        extrasamples=["unspecified"] * (band_count - (3 if photometric == "rgb" else 1)),
    )
    assert_pixels_close(read_pixels(path), PIXELS)


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 65535), ("float32", 1)])
@pytest.mark.parametrize("kind", ["assocalpha", "unassalpha"])
def test_read_image_composites_declared_alpha_band(path, dtype, white, kind):
    colors = PIXELS / 255 * (0.6 if kind == "assocalpha" else 1)
    bands = np.dstack([colors, np.full(GRAY.shape, 0.6)]) * white
    bands = bands.astype(dtype) if white == 1 else np.rint(bands).astype(dtype)
    tifffile.imwrite(path, bands, photometric="rgb", extrasamples=[kind])
    assert_pixels_close(read_pixels(path), np.rint(0.6 * PIXELS + 0.4 * 255))


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 65535), ("float32", 1)])
def test_read_image_inverts_min_is_white(path, dtype, white):
    tifffile.imwrite(path, white - convert_samples(GRAY, dtype), photometric="miniswhite")
    assert_pixels_close(read_pixels(path), GRAY)


@pytest.mark.parametrize(
    ("dtype", "nodata", "tag_text"),
    [
        ("float32", -9999, "-9999"),
        ("float32", -9999, None),
        ("float32", np.nan, "nan"),
        ("float32", np.finfo("float32").min, "-3.40282e+38"),
        ("float64", np.finfo("float64").min, None),
        ("int16", -32768, None),
        ("int16", 32767, "32767"),
    ],
)
def test_read_image_excludes_nodata_from_intensity_range(path, dtype, nodata, tag_text):
    samples = convert_samples(GRAY, dtype)
    samples[:, :4] = nodata
    tifffile.imwrite(path, samples, extratags=make_nodata_tags(tag_text))
    pixels = read_pixels(path)
    assert_pixels_close(pixels[:, 4:], GRAY[:, 4:])
    assert (pixels[:, :4] == 255).all()


def test_read_image_keeps_black_of_full_range_signed_image(path):
    samples = (GRAY.astype(int) * 257 - 32768).astype(np.int16)
    samples[0] = -32768
    tifffile.imwrite(path, samples)
    assert read_pixels(path)[0].max() == read_pixels(path).min()


def test_load_keeps_contrast_when_some_images_have_no_data(tmp_path):
    for label, samples in enumerate([20_000 + GRAY.astype("f4"), np.full(GRAY.shape, -1, "f4")]):
        (tmp_path / str(label)).mkdir()
        tifffile.imwrite(tmp_path / f"{label}/a.tif", samples, extratags=make_nodata_tags("-1"))
    valid_image, empty_image = np.asarray(data.load(tmp_path, image_size=12).train.images)
    assert np.ptp(valid_image) > 180
    assert (empty_image == 255).all()


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("channels", [[0, 1, 2], [0, 1, 1]])
def test_read_image_uses_grayscale_pages_as_channels(path, dtype, channels):
    pages = np.moveaxis(convert_samples(PIXELS[..., np.unique(channels)], dtype), -1, 0)
    tifffile.imwrite(path, pages, photometric="minisblack")
    assert_pixels_close(read_pixels(path), PIXELS[..., channels])


def test_read_image_ignores_thumbnails_and_pyramid_levels(path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(PIXELS)
        writer.write(PIXELS[1:, 1:], subfiletype=1)
        writer.write(PIXELS[::4, ::4])
    assert_pixels_close(read_pixels(path), PIXELS)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (np.stack([GRAY] * 7), {}, "7 pages"),
        (np.stack([PIXELS] * 2), {"photometric": "rgb"}, "2 pages"),
        (np.stack([GRAY] * 7), {"planarconfig": "separate"}, "7 bands"),
        (GRAY.astype(np.complex64), {}, "real numbers"),
    ],
)
def test_read_image_rejects_tiff_that_is_not_one_image(path, samples, options, message):
    tifffile.imwrite(path, samples, **{"photometric": "minisblack", **options})
    with pytest.raises(UsageError, match=rf"a\.tif.*{message}"):
        read_pixels(path)


def test_reader_version_1_reads_stored_samples_of_first_page(path):
    pages = np.moveaxis(convert_samples(PIXELS, "uint16"), -1, 0)
    tifffile.imwrite(path, pages, photometric="miniswhite")
    np.testing.assert_array_equal(decode_image(path, None, reader_version=1)[..., 0], pages[0])
