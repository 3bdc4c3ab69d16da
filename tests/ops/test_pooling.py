import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from icnjax.ops import features, pooling, resizing

FEATURE_MAP_FUNCTIONS = {
    "max_pool": pooling.max_pool,
    "max_unpool": lambda x: pooling.max_unpool(*pooling.max_pool_with_indices(x[:, :4])),
    "average_pool": pooling.average_pool,
    "max_pool_3x3": lambda x: pooling.max_pool_3x3(x, 2),
    "average_pool_3x3": lambda x: pooling.average_pool_3x3(x, 1),
    "append_channels": lambda x: features.append_channels(x, jnp.sin(x)),
    "normalize_l2": features.normalize_l2,
    "space_to_depth": lambda x: resizing.convert_space_to_depth(x[:, :4], 2),
    "depth_to_space": lambda x: resizing.convert_depth_to_space(x, 2),
    "upsample_bilinear": lambda x: resizing.upsample_bilinear(x, 2),
    "pad_to_multiple": lambda x: resizing.pad_to_multiple(x, 4),
}


def make_images_with_ties():
    return np.random.default_rng(0).integers(1, 5, (2, 4, 6, 3)).astype(np.float32)


def compute_value_and_gradient(function, x):
    outputs, vjp_fn = jax.vjp(function, x)
    (gradient,) = vjp_fn(jnp.sin(3 * outputs))
    return outputs, gradient


@pytest.mark.parametrize("shape", [(9, 9, 1), (7, 12, 3)])
def test_max_pool_and_its_gradient_match_numpy(shape):
    images = np.random.default_rng(0).random((2, *shape), np.float32)
    height, width = shape[0] // 2, shape[1] // 2
    blocks = images[:, : 2 * height, : 2 * width].reshape(2, height, 2, width, 2, -1)
    expected = blocks.max(axis=(2, 4))
    np.testing.assert_array_equal(jax.jit(pooling.max_pool)(images), expected)
    gradient = jax.jit(jax.grad(lambda x: pooling.max_pool(x).sum()))(images)
    np.testing.assert_array_equal(gradient, np.isin(images, expected))


def test_max_unpool_restores_the_first_maximum_of_each_block():
    images = make_images_with_ties()
    expected = np.zeros_like(images)
    for image, row, column, channel in np.ndindex(2, 2, 3, 3):
        block = np.s_[image, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2, channel]
        expected[block].flat[images[block].argmax()] = images[block].max()
    actual = jax.jit(FEATURE_MAP_FUNCTIONS["max_unpool"])(images)
    np.testing.assert_array_equal(actual, expected)


def test_depth_to_space_inverts_space_to_depth():
    images = make_images_with_ties()
    blocks = resizing.convert_space_to_depth(images, 2)
    np.testing.assert_array_equal(blocks[1, 1, 2], images[1, 2:4, 4:6].ravel())
    np.testing.assert_array_equal(resizing.convert_depth_to_space(blocks, 2), images)


@pytest.mark.parametrize("branch", ["cpu", "default"])
@pytest.mark.parametrize(("size", "stride"), [((5, 6), 1), ((5, 6), 2), ((1, 2), 2)])
def test_pooling_and_its_gradient_match_flax(monkeypatch, size, stride, branch):
    if branch == "default":  # run the accelerators' code on this platform
        monkeypatch.setattr(lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    images = np.random.default_rng(0).standard_normal((2, *size, 3), np.float32)
    window = {"window_shape": (3, 3), "strides": (stride, stride), "padding": [(1, 1)] * 2}
    even_padding = [(0, 0), (0, size[0] % 2), (0, size[1] % 2), (0, 0)]
    functions = [
        lambda x: pooling.max_pool_3x3(x, stride),
        lambda x: pooling.average_pool_3x3(x, stride),
        pooling.average_pool,
    ]
    references = [
        lambda x: nn.max_pool(x, **window),
        lambda x: nn.avg_pool(x, **window),
        lambda x: nn.avg_pool(jnp.pad(x, even_padding, "edge"), (2, 2), (2, 2)),
    ]

    @jax.jit
    def evaluate(x):
        actual = [compute_value_and_gradient(function, x) for function in functions]
        return actual, [compute_value_and_gradient(function, x) for function in references]

    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), *evaluate(images))


@pytest.mark.parametrize("name", FEATURE_MAP_FUNCTIONS)
def test_feature_map_function_preserves_bfloat16(name):
    compute = functools.partial(compute_value_and_gradient, FEATURE_MAP_FUNCTIONS[name])
    outputs, gradient = jax.eval_shape(compute, jax.ShapeDtypeStruct((2, 5, 6, 4), jnp.bfloat16))
    assert outputs.dtype == gradient.dtype == jnp.bfloat16


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_gathers_and_fusion_barriers_are_lowered_only_for_the_cpu(platform):
    def evaluate(x):
        functions = FEATURE_MAP_FUNCTIONS.values()
        return [compute_value_and_gradient(function, x) for function in functions]

    traced = jax.jit(evaluate).trace(jax.ShapeDtypeStruct((2, 5, 6, 4), jnp.float32))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("inlineable" in program) == (platform == "cpu")
    assert ("stablehlo.gather" in program) == (platform == "cpu")
