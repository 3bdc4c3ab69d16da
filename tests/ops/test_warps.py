import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from icnjax import ops

SHAPES = [(9, 9, 1), (7, 12, 3)]
SCIPY_MODES = {"black": "grid-constant", "mirror": "mirror"}


def map_over_channels(function, images, arguments):
    """Calls `function(channel, argument)` on each channel, with the argument of its image."""
    results = [
        np.stack([function(channel, argument) for channel in image.transpose(2, 0, 1)], axis=-1)
        for image, argument in zip(images, arguments, strict=True)
    ]
    return np.array(results)


def resample_with_scipy(images, points, edge="black"):
    resample_channel = functools.partial(ndimage.map_coordinates, order=1, mode=SCIPY_MODES[edge])
    return map_over_channels(resample_channel, images, points)


@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(1, 6), st.integers(1, 6), st.sampled_from([1, 3])),
    edge=st.sampled_from(list(SCIPY_MODES)),
    seed=st.integers(0, 99),
)
def test_resample_matches_scipy_inside_and_outside_the_image(shape, edge, seed):
    rng = np.random.default_rng(seed)
    images = rng.random((2, *shape), np.float32)
    points = rng.normal(2, 5, (2, 2, 8, 5)).astype(np.float32)
    points[:, :, 0] = points[:, :, 0].round()
    actual = jax.jit(ops.resample, static_argnames="edge")(images, points, edge=edge)
    np.testing.assert_allclose(actual, resample_with_scipy(images, points, edge), atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_affine_warp_matches_scipy(shape):
    rng = np.random.default_rng(0)
    images = rng.random((3, *shape), np.float32)
    matrices = (np.eye(2, 3) + rng.normal(0, 0.4, (3, 2, 3))).astype(np.float32)
    center = (np.array(shape[:2]) - 1) / 2

    def warp_channel(channel, matrix):
        linear = matrix[:, :2]
        offset = center + matrix[:, 2] - linear @ center
        return ndimage.affine_transform(channel, linear, offset, order=1, mode="grid-constant")

    actual = jax.jit(ops.affine_warp)(images, matrices)
    np.testing.assert_allclose(actual, map_over_channels(warp_channel, images, matrices), atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_grid_warp_displaces_by_gaussian_filtered_controls(shape):
    rng = np.random.default_rng(0)
    images = rng.random((2, *shape), np.float32)
    controls = rng.uniform(-6, 6, (2, 2, *shape[:2])).astype(np.float32)

    def smooth_field(field):
        return ndimage.gaussian_filter(field, 1.5, mode="constant", truncate=20, axes=(2, 3))

    points = np.indices(shape[:2]) + smooth_field(controls) / smooth_field(np.ones_like(controls))
    actual = jax.jit(functools.partial(ops.grid_warp, sigma=1.5))(images, controls)
    np.testing.assert_allclose(actual, resample_with_scipy(images, points), atol=1e-5)


def test_displace_with_small_sigma_uses_the_nearest_control():
    controls = np.arange(12, dtype=np.float32).reshape(1, 2, 2, 3)
    field = ops.displace(np.zeros((1, 2, 4, 9), np.float32), controls, sigma=0.01)
    np.testing.assert_allclose(field, controls.repeat(2, axis=2).repeat(3, axis=3), atol=1e-5)


@pytest.mark.parametrize("edge", SCIPY_MODES)
@pytest.mark.parametrize("shape", SHAPES)
def test_resample_gradients_match_finite_differences_of_scipy(shape, edge):
    rng = np.random.default_rng(0)
    images, weights = rng.random((2, 2, *shape))
    points = rng.uniform(-3, 14, (2, 2, *shape[:2]))

    def compute_loss(inputs, resample=ops.resample):
        return (weights * resample(**inputs, edge=edge)).sum()

    inputs = {"images": images, "points": points}
    gradients = jax.jit(jax.grad(compute_loss))(inputs)
    for name, gradient in gradients.items():
        direction = rng.normal(size=gradient.shape)
        upper, lower = (
            compute_loss(inputs | {name: inputs[name] + step * direction}, resample_with_scipy)
            for step in (1e-7, -1e-7)
        )
        expected = pytest.approx((upper - lower) / 2e-7, rel=1e-3, abs=1e-4)
        assert (np.asarray(gradient) * direction).sum() == expected
