import itertools

import jax
import numpy as np

from icnjax.ops import convert_to_float, convert_to_uint8, random_crop, random_flip

IMAGE = np.arange(1, 41, dtype=np.float32).reshape(4, 5, 2)
BATCH = np.repeat(IMAGE[None], 200, axis=0)


def test_random_crop_produces_exactly_the_nine_shifts():
    padded = np.pad(IMAGE, [(1, 1), (1, 1), (0, 0)])
    offsets = itertools.product(range(3), repeat=2)
    expected = [padded[top : top + 4, left : left + 5] for top, left in offsets]
    crops = jax.jit(random_crop, static_argnames="padding")(jax.random.key(0), BATCH, padding=1)
    np.testing.assert_array_equal(np.unique(crops, axis=0), np.unique(expected, axis=0))


def test_random_flip_flips_about_half_horizontally():
    images = np.asarray(jax.jit(random_flip)(jax.random.key(0), BATCH))
    is_flipped = (images == np.fliplr(IMAGE)).all(axis=(1, 2, 3))
    assert 80 < is_flipped.sum() < 120
    assert (images[~is_flipped] == IMAGE).all()


def test_convert_to_uint8_inverts_convert_to_float():
    values = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(convert_to_uint8(convert_to_float(values)), values)
