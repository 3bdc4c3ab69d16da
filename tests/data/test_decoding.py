import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from icnjax.data.images import pixel_limit
from icnjax.data.images.decoding import (
    ImagePreprocessor,
    preprocess_array,
    register_image_formats,
)
from icnjax.data.images.lazy_array import map_in_threads
from icnjax.errors import UsageError

PREPROCESSOR = ImagePreprocessor((24, 24, 3))


def compute_max_error(path_or_pixels, reference_image):
    """Return the largest pixel difference from Pillow's resizing of `reference_image`."""
    is_array = isinstance(path_or_pixels, np.ndarray)
    actual = path_or_pixels if is_array else PREPROCESSOR.read_image(path_or_pixels)
    expected = np.asarray(reference_image.convert("RGB").resize(PREPROCESSOR.size))
    return np.abs(actual.astype(int) - expected).max()


def invert_orientation(pixels, orientation):
    """Return the pixels that a file with this EXIF orientation stores to display `pixels`."""
    if orientation in (2, 4, 5, 7):
        pixels = pixels[:, ::-1]
    rotation_count = {1: 0, 2: 0, 3: 2, 4: 2, 5: 1, 6: 1, 7: 3, 8: 3}[orientation]
    return np.rot90(pixels, rotation_count)


@pytest.mark.parametrize(
    ("file_name", "mode", "tolerance"),
    [
        ("a.PNG", "RGBA", 0),
        ("a.bmp", "RGB", 0),
        ("a.TIFF", "CMYK", 0),
        ("a.webp", "RGB", 0),
        ("a.JpG", "RGB", 3),
        ("a.jpeg", "CMYK", 3),
        ("a.gif", "RGB", 6),
        ("a.HEIC", "RGB", 8),
    ],
)
def test_read_image_returns_same_pixels_for_every_format(
    tmp_path, make_image, file_name, mode, tolerance
):
    register_image_formats()  # Lets Pillow write HEIC.
    options = {} if "TIFF" in file_name else {"quality": 100, "lossless": True, "subsampling": 0}
    make_image(0).convert(mode).save(tmp_path / file_name, **options)
    assert compute_max_error(tmp_path / file_name, make_image(0)) <= tolerance


@pytest.mark.parametrize("mode", ["L", "LA", "P", "1"])
def test_read_image_converts_grayscale_and_palette_images_to_rgb(tmp_path, make_image, mode):
    image = make_image(0).convert(mode)
    image.save(tmp_path / "a.png")
    assert compute_max_error(tmp_path / "a.png", image) == 0


@pytest.mark.parametrize("file_name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation(tmp_path, make_image, file_name, orientation):
    stored_pixels = invert_orientation(np.asarray(make_image(0)), orientation)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(stored_pixels).save(tmp_path / file_name, exif=exif, lossless=True)
    assert compute_max_error(tmp_path / file_name, make_image(0)) == 0


def test_read_image_applies_orientation_when_another_exif_tag_is_malformed(tmp_path, make_image):
    orientation_entry = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    text_resolution_entry = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 4, b"abc\0")
    exif = b"II*\0" + struct.pack("<IH", 8, 2) + orientation_entry + text_resolution_entry
    stored_image = Image.fromarray(invert_orientation(np.asarray(make_image(0)), 6))
    stored_image.save(tmp_path / "a.png", exif=exif + bytes(4))
    assert compute_max_error(tmp_path / "a.png", make_image(0)) == 0


def test_read_image_matches_full_decoding_for_reduced_jpeg(tmp_path, make_image):
    make_image(0, size=(800, 600)).save(tmp_path / "a.jpg", quality=95)
    with Image.open(tmp_path / "a.jpg") as reference_image:
        assert compute_max_error(tmp_path / "a.jpg", reference_image) <= 2


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_read_image_composites_transparency_on_white(tmp_path, dtype):
    samples = np.full((24, 24, 4), (30, 50, 70, 0), dtype)
    samples[:12, :, 3] = np.iinfo(dtype).max
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(samples))
    pixels = PREPROCESSOR.read_image(tmp_path / "a.png")
    assert (pixels[:12] == (30, 50, 70)).all()
    assert (pixels[12:] == 255).all()


@pytest.mark.parametrize(("factor", "tolerance"), [(257, 0), (16, 2), (4, 2)])
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("file_name", ["a.png", "a.tiff"])
def test_read_image_rescales_high_bit_depth_images(
    tmp_path, make_image, file_name, mode, factor, tolerance
):
    image = make_image(0, "green").convert(mode)
    imagecodecs.imwrite(tmp_path / file_name, np.asarray(image, np.uint16) * factor)
    assert compute_max_error(tmp_path / file_name, image) <= tolerance


@pytest.mark.parametrize("options", [{"compression": "lzw"}, {"byteorder": ">"}])
def test_read_image_orients_16_bit_color_tiff(tmp_path, make_image, options):
    samples = invert_orientation(np.asarray(make_image(0), np.uint16) * 16, 6)
    orientation_tag = (ExifTags.Base.Orientation, "H", 1, 6)
    tifffile.imwrite(
        tmp_path / "a.tif",
        samples,
        photometric="rgb",
        extratags=[orientation_tag],
        **options,
    )
    assert compute_max_error(tmp_path / "a.tif", make_image(0)) <= 2


def test_read_image_decodes_planar_16_bit_color_tiff(tmp_path, make_image):
    planes = np.moveaxis(np.asarray(make_image(0), np.uint16) * 16, -1, 0)
    tifffile.imwrite(
        tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate", compression="zlib"
    )
    assert compute_max_error(tmp_path / "a.tif", make_image(0)) <= 2


def test_read_image_stretches_narrow_intensity_range(tmp_path):
    ramp = np.tile(np.arange(24, dtype=np.uint16) * 10 + 30_000, (24, 1))
    Image.fromarray(ramp).save(tmp_path / "a.tif")
    first_row = PREPROCESSOR.read_image(tmp_path / "a.tif")[0, :, 0]
    assert np.diff(first_row.astype(int)).min() >= 8


def test_preprocess_array_matches_file_decoding(make_image):
    image = make_image(0)
    pixels = np.asarray(image)
    for variant in (image, pixels, pixels / 255, pixels.astype("u2") * 257, pixels.astype(int)):
        assert compute_max_error(preprocess_array(variant, PREPROCESSOR.shape, None), image) == 0


def test_reader_version_1_crops_center_of_files_and_arrays(tmp_path, make_image):
    image = make_image(0)
    image.save(tmp_path / "a.png")
    expected = ImageOps.fit(image, (24, 24))
    preprocessor = PREPROCESSOR._replace(reader_version=1)
    np.testing.assert_array_equal(preprocessor.read_image(tmp_path / "a.png"), expected)
    for variant in (image, np.asarray(image)):
        actual = preprocess_array(variant, preprocessor.shape, None, reader_version=1)
        np.testing.assert_array_equal(actual, expected)


def test_read_image_rescales_12_bit_color_jpeg_2000(tmp_path, make_image):
    samples = np.asarray(make_image(0, "green"), np.uint16) * 16
    for bit_count in (12, 16):
        content = imagecodecs.jpeg2k_encode(samples, bitspersample=bit_count, reversible=True)
        (tmp_path / "a.jp2").write_bytes(content)
        assert compute_max_error(tmp_path / "a.jp2", make_image(0, "green")) <= 2


def test_read_image_rescales_12_bit_values_in_16_bit_color_ppm(tmp_path, make_image):
    image = make_image(0, "green")
    samples = (np.asarray(image, int) * 16).astype(">u2")
    (tmp_path / "a.ppm").write_bytes(b"P6 %d %d 65535\n" % image.size + samples.tobytes())
    assert compute_max_error(tmp_path / "a.ppm", image) <= 2


@pytest.mark.parametrize("file_name", ["large.png", "large.tif"])
def test_read_image_rejects_image_above_pixel_limit(tmp_path, make_image, monkeypatch, file_name):
    monkeypatch.setattr(pixel_limit, "MAX_PIXELS", 1000)
    make_image(0).save(tmp_path / file_name)
    with pytest.raises(UsageError, match=rf"{file_name}.*limit, 1,000"):
        PREPROCESSOR.read_image(tmp_path / file_name)


def test_import_leaves_pillow_pixel_limit_unchanged():
    assert Image.MAX_IMAGE_PIXELS == 2**30 // 4 // 3


@pytest.mark.filterwarnings("error")
def test_read_image_exceeds_and_restores_pillow_limit_in_threads(tmp_path, make_image, monkeypatch):
    paths = [tmp_path / f"a.{suffix}" for suffix in ("png", "jpg", "tif", "webp", "gif", "avif")]
    for path in paths:
        make_image(0).save(path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    for _, pixels in map_in_threads(PREPROCESSOR.read_image, paths * 8):
        assert compute_max_error(pixels, make_image(0)) <= 16
    assert Image.MAX_IMAGE_PIXELS == 100


@settings(max_examples=40)
@given(
    image_format=st.sampled_from(["JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF"]),
    kept_fraction=st.floats(0, 0.6),
)
def test_read_image_names_truncated_file(tmp_path_factory, make_image, image_format, kept_fraction):
    path = tmp_path_factory.getbasetemp() / "truncated.jpg"
    make_image(0).save(path, image_format)
    content = path.read_bytes()
    path.write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(UsageError, match=r"Cannot read .*truncated\.jpg"):
        PREPROCESSOR.read_image(path)
