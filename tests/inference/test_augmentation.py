import jax
import numpy as np
import pytest

from icnjax.inference.augmentation import InferenceAugmentation
from icnjax.ops.operations import affine

TRANSLATION = affine(rotation=0, zoom=0, stretch=0, shear=0, shift=0.2)
IMPULSE_IMAGE = np.zeros((11, 11), np.float32)
IMPULSE_IMAGE[5, 3] = 1


def average_impulse_views(count, flip=False):
    augmentation = InferenceAugmentation(TRANSLATION, count, spread=1.0, flip=flip, edge="black")
    average = jax.jit(lambda images: augmentation.average_over_views(lambda view: view, images))
    return np.asarray(average(IMPULSE_IMAGE[None, :, :, None])).squeeze()


def test_average_over_views_blurs_image_without_moving_its_centroid():
    mean_image = average_impulse_views(count=5)
    assert 0.2 <= mean_image[5, 3] < 0.5
    centroid = (np.indices(mean_image.shape) * mean_image).sum(axis=(1, 2))
    np.testing.assert_allclose(centroid, [5, 3], atol=1e-5)


def test_average_over_views_uses_format_1_random_numbers():
    mean_image = average_impulse_views(count=2)
    vertical_shift = 2.2 * (2 * 0.4236548 - 1)  # From the fifth number of `RandomState(0)`.
    centroid_y = (np.arange(11) @ mean_image).sum()
    assert centroid_y == pytest.approx(5 - vertical_shift / 2, abs=1e-5)


def test_average_over_views_includes_flipped_image():
    expected = (IMPULSE_IMAGE + IMPULSE_IMAGE[:, ::-1]) / 2
    np.testing.assert_allclose(average_impulse_views(count=1, flip=True), expected, atol=1e-6)
