import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from icnjax.data.images.color_profiles import needs_rgb_conversion
from icnjax.data.images.decoding import decode_image, preprocess_array

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
STORED_COLOR = (200, 90, 30)
DISPLAYED_COLOR = (30, 90, 200)


@pytest.fixture(scope="module")
def swapped_profile():
    """The sRGB profile with its red and blue primaries exchanged."""
    return (
        SRGB_PROFILE.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")
    )


@pytest.mark.parametrize(
    ("file_name", "mode"),
    [("a.jpg", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.tif", "RGB"), ("a.tif", "RGBA")],
)
def test_decode_image_applies_rgb_profile_from_version_2(
    tmp_path, swapped_profile, file_name, mode
):
    path = tmp_path / file_name
    image = Image.new("RGB", (8, 8), STORED_COLOR).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(path, icc_profile=swapped_profile)
    np.testing.assert_allclose(decode_image(path, (4, 4))[0, 0], DISPLAYED_COLOR, atol=2)
    np.testing.assert_allclose(decode_image(path, None, 1)[0, 0], STORED_COLOR, atol=2)
    with Image.open(path) as opened:
        actual = preprocess_array(opened, (4, 4, 3), None)
    np.testing.assert_array_equal(actual, decode_image(path, (4, 4)))


def test_decode_image_applies_profile_of_16_bit_tiff(tmp_path, swapped_profile):
    samples = np.full((8, 8, 3), STORED_COLOR, np.uint16) * 256
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb", iccprofile=swapped_profile)
    np.testing.assert_allclose(
        decode_image(tmp_path / "a.tif", None)[0, 0], DISPLAYED_COLOR, atol=2
    )


@pytest.mark.parametrize("profile", [SRGB_PROFILE, SRGB_PROFILE[:100]], ids=["srgb", "corrupt"])
def test_decode_image_skips_srgb_and_corrupt_profiles(tmp_path, make_image, profile):
    make_image(0).save(tmp_path / "a.png", icc_profile=profile)
    assert not needs_rgb_conversion(profile)
    np.testing.assert_array_equal(decode_image(tmp_path / "a.png", None), make_image(0))
