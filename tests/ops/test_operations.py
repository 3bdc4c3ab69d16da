import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from icnjax import configs, ops
from icnjax.errors import UsageError
from icnjax.ops import operations, warps

KEY = jax.random.key(0)
SHAPES = [(12, 12, 1), (10, 14, 3)]
DEFAULT_OPERATIONS = {name: factory() for name, factory in ops.OPERATIONS.items()}


def make_smooth_images(shape):
    noise = np.random.default_rng(0).random((3, *shape), np.float32)
    return ndimage.gaussian_filter(noise, 1, axes=(1, 2))


def make_affine(**bounds):
    """An affine operation whose other bounds are 0."""
    return operations.affine(**dict.fromkeys(operations.affine().settings, 0) | bounds)


def test_transform_defaults_to_the_operations_of_scnn():
    config, transform = configs.defaults(), ops.Transform()
    assert tuple(transform.operations) == config.scnn.operations
    assert transform.edge == config.scnn.edge
    for name, operation in transform.operations.items():
        assert operation.settings == config.operations[name].to_dict()


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("affine", "rotation", 181),
        ("affine", "zoom", float("nan")),
        ("affine", "stretch", 1.5),
        ("affine", "shear", -0.1),
        ("affine", "shift", 3),
        ("elastic", "shift", 3),
        ("elastic", "sigma", 0),
        ("elastic", "knots", 2.5),
        ("stroke", "width", 2),
        ("contrast", "scale", 5),
        ("colour", "brightness", 2),
        ("colour", "tint", -1),
        ("colour", "saturation", 5),
        ("erase", "cells", 1),
        ("erase", "count", 0),
        ("erase", "count", 16),
        ("erase", "fill", "white"),
    ],
)
def test_factory_rejects_an_invalid_setting(name, setting, value):
    with pytest.raises(UsageError, match=f"operations.{name}.{setting} .*{value}"):
        ops.OPERATIONS[name](**{setting: value})


@pytest.mark.parametrize("shape", SHAPES)
def test_transform_with_zero_parameters_is_the_identity(shape):
    transform, images = ops.Transform(DEFAULT_OPERATIONS), make_smooth_images(shape)

    @jax.jit
    def apply_zeros(images):
        zeros = jax.tree.map(jnp.zeros_like, transform.draw(KEY, len(images)))
        return transform.apply(KEY, images, zeros)

    np.testing.assert_allclose(apply_zeros(images), images, atol=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", [name for name in DEFAULT_OPERATIONS if name != "erase"])
def test_operation_gradient_matches_finite_differences(name, shape):
    operation = DEFAULT_OPERATIONS[name]
    transform = ops.Transform({name: operation}, edge="mirror")
    images = make_smooth_images(shape).astype(np.float64)
    parameters, direction = np.random.default_rng(1).uniform(-1, 1, (2, 3, *operation.shape))

    @jax.jit
    @jax.value_and_grad
    def evaluate_at(step):
        transformed = transform.apply(KEY, images, {name: parameters + step * direction})
        return (transformed * images[:, ::-1]).sum()

    with jax.enable_x64():
        (upper, _), (lower, _), (_, derivative) = map(evaluate_at, (1e-7, -1e-7, 0.0))
        expected = (float(upper) - float(lower)) / 2e-7
    assert abs(expected) > 1e-3
    assert float(derivative) == pytest.approx(expected, rel=1e-4)


def test_affine_rotation_is_rigid_in_a_non_square_image():
    images = make_smooth_images((10, 14, 3))
    transform = ops.Transform({"rotate": make_affine(rotation=30)})
    actual = jax.jit(transform.apply)(KEY, images, {"rotate": np.ones((3, 6))})
    expected = ndimage.rotate(images, -30, (1, 2), reshape=False, order=1, mode="grid-constant")
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_transform_applies_warps_in_order_with_one_resampling():
    images = make_smooth_images((8, 8, 1))
    transform = ops.Transform(
        {"rotate": make_affine(rotation=90), "shift": make_affine(shift=0.25)}
    )
    parameters = dict.fromkeys(transform.operations, np.ones((3, 6)))
    with mock.patch.object(warps, "resample", wraps=warps.resample) as resample:
        actual = jax.jit(transform.apply)(KEY, images, parameters)
    expected = np.pad(np.rot90(images, -1, (1, 2))[:, 2:, 2:], [(0, 0), (0, 2), (0, 2), (0, 0)])
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert resample.call_count == 1


def test_elastic_displacement_stays_within_its_bound():
    operation = operations.elastic(shift=0.1, sigma=0.15, knots=4)
    move_origin = jax.jit(functools.partial(operation.move, np.zeros((50, 2, 20, 30))))
    parameters = ops.Transform({"elastic": operation}).draw(KEY, 50)["elastic"]
    assert 1 < np.abs(move_origin(parameters)).max() < 2
    np.testing.assert_allclose(move_origin(np.ones_like(parameters)), 2, rtol=1e-5)


def test_photometric_functions_match_numpy_and_scipy():
    images, factors = make_smooth_images((10, 14, 3)), np.array([2, 1, 0.5])
    contrasted = np.array(jax.jit(ops.scale_contrast)(images, np.log(factors)))
    np.testing.assert_allclose(contrasted.std((1, 2, 3)) / images.std((1, 2, 3)), factors, 1e-4)
    saturated = np.array(jax.jit(ops.scale_saturation)(images, np.log(factors)))
    np.testing.assert_allclose(np.ptp(saturated[0], -1), 2 * np.ptp(images[0], -1), atol=1e-6)
    np.testing.assert_allclose(saturated.mean(-1), images.mean(-1), atol=1e-6)
    tinted = np.array(jax.jit(ops.shift_colour)(images, np.eye(3)))
    np.testing.assert_allclose((tinted - images).mean((1, 2)), np.eye(3), atol=1e-5)
    cross = ndimage.generate_binary_structure(2, 1)[None, :, :, None]
    for amount, reference in [(1, ndimage.grey_dilation), (-1, ndimage.grey_erosion)]:
        actual = jax.jit(ops.thicken)(images, np.full(3, amount))
        expected = reference(images, footprint=cross, mode="nearest")
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(("fill", "fill_stddev"), [("blank", 0), ("noise", 12**-0.5)])
@pytest.mark.parametrize("shape", SHAPES)
def test_erase_replaces_the_cells_with_the_highest_positive_scores(shape, fill, fill_stddev):
    images = make_smooth_images(shape)
    transform = ops.Transform({"erase": operations.erase(cells=2, count=2, fill=fill)})
    scores = np.array([[0.9, 0.1, 0.2, 0.8], [-1, 0.5, -1, -1], [0, 0, 0, 0]]).reshape(3, 2, 2)
    cell_mask = np.array([[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 0, 0]], bool).reshape(3, 2, 2)
    is_erased = cell_mask.repeat(shape[0] // 2, axis=1).repeat(shape[1] // 2, axis=2)
    mask = jax.jit(transform.compute_erased_mask)(images, {"erase": scores})
    np.testing.assert_array_equal(np.array(mask)[..., 0], is_erased)
    actual = np.array(jax.jit(transform.apply)(KEY, images, {"erase": scores}))
    np.testing.assert_array_equal(actual[~is_erased], images[~is_erased])
    assert actual[is_erased].std() == pytest.approx(fill_stddev, abs=0.04)


def test_erase_gradient_is_the_change_from_erasing_each_cell():
    images = make_smooth_images((10, 14, 3))
    transform = ops.Transform({"erase": operations.erase(cells=2, count=1, fill="blank")})
    gradient_fn = jax.grad(lambda parameters: transform.apply(KEY, images, parameters).sum())
    gradients = jax.jit(gradient_fn)(transform.draw(KEY, 3))
    cell_sums = images.reshape(3, 2, 5, 2, 21).sum(axis=(2, 4))
    np.testing.assert_allclose(gradients["erase"], -cell_sums, rtol=1e-5)
