import jax
import numpy as np
import pytest
from PIL import Image, ImageOps

from icnjax.ops.resizing import resize_bicubic


@pytest.mark.parametrize(
    ("center_crop", "resize"), [(True, ImageOps.fit), (False, Image.Image.resize)]
)
def test_resize_bicubic_matches_pillow(center_crop, resize):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 50, 3), np.uint8)
    actual = jax.jit(lambda image: resize_bicubic(image, 12, 16, center_crop=center_crop))(pixels)
    expected = resize(Image.fromarray(pixels), (16, 12))
    np.testing.assert_allclose(np.asarray(actual, int), expected, atol=1)
