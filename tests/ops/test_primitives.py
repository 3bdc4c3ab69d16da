"""The convolution, `append_channels` and 3x3 max pooling under JAX's transformations."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from icnjax import models
from icnjax.ops import conv2d
from icnjax.ops.features import append_channels
from icnjax.ops.pooling import max_pool_3x3

RNG = np.random.default_rng(0)
KERNEL = RNG.standard_normal((2, 2, 2, 3), np.float32) / 2
IMAGES = RNG.standard_normal((2 * jax.device_count(), 4, 3, 2), np.float32)


def apply_block(kernel, images):
    features = append_channels(images, jnp.tanh(conv2d(images, kernel)))
    return max_pool_3x3(features, 2)


def apply_reference_block(kernel, images):
    layout = ("NHWC", "HWIO", "NHWC")
    outputs = lax.conv_general_dilated(
        images, kernel, (1, 1), "SAME", dimension_numbers=layout, precision="highest"
    )
    features = jnp.concatenate([images, jnp.tanh(outputs)], axis=-1)
    return nn.max_pool(features, (3, 3), (2, 2), [(1, 1)] * 2)


def compute_loss(kernel, images, block=apply_block):
    return jnp.sin(block(kernel, images)).sum()


compute_reference_loss = functools.partial(compute_loss, block=apply_reference_block)
compute_gradients = jax.grad(compute_loss, argnums=(0, 1))


def assert_trees_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), actual, expected)


@pytest.fixture(scope="module")
def expected_gradients():
    return jax.jit(jax.grad(compute_reference_loss, argnums=(0, 1)))(KERNEL, IMAGES)


def test_jvp_matches_lax():
    def compute_jvp(block):
        return jax.jvp(block, (KERNEL, IMAGES), (np.cos(KERNEL), np.cos(IMAGES)))

    run = jax.jit(compute_jvp, static_argnums=0)
    assert_trees_close(run(apply_block), run(apply_reference_block))


def test_jacfwd_matches_lax():
    actual, expected = (
        jax.jit(jax.jacfwd(block, argnums=(0, 1)))(KERNEL, IMAGES)
        for block in (apply_block, apply_reference_block)
    )
    assert_trees_close(actual, expected)


def test_second_derivatives_match_lax_in_both_modes():
    expected = jax.jit(jax.hessian(compute_reference_loss, (0, 1)))(KERNEL, IMAGES)
    for differentiate in (jax.jacfwd, jax.jacrev):  # `jax.hessian` is the first
        actual = jax.jit(differentiate(compute_gradients, (0, 1)))(KERNEL, IMAGES)
        assert_trees_close(actual, expected)


def test_gradients_match_lax_without_jit(expected_gradients):
    assert_trees_close(compute_gradients(KERNEL, IMAGES), expected_gradients)


def compute_loss_with_vmap(kernel, images):
    return jax.vmap(compute_loss, in_axes=(None, 0))(kernel, images[:, None]).sum()


def compute_loss_with_scan(kernel, images):
    return lax.map(functools.partial(compute_loss, kernel), images[:, None]).sum()


def shard_images(function, out_specs):
    mesh = Mesh(np.array(jax.devices()), ("batch",))
    in_specs = (PartitionSpec(), PartitionSpec("batch"))
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


def compute_loss_with_shard_map(kernel, images):
    def compute_total_loss(kernel, images):
        return lax.psum(compute_loss(kernel, images), "batch")

    return shard_images(compute_total_loss, out_specs=PartitionSpec())(kernel, images)


@pytest.mark.parametrize(
    "loss_fn",
    [
        pytest.param(jax.checkpoint(compute_loss), id="remat"),
        compute_loss_with_vmap,
        compute_loss_with_scan,
        compute_loss_with_shard_map,
    ],
)
def test_gradients_of_a_transformed_function_match_lax(loss_fn, expected_gradients):
    gradients = jax.jit(jax.grad(loss_fn, argnums=(0, 1)))(KERNEL, IMAGES)
    assert_trees_close(gradients, expected_gradients)


def test_gradients_inside_shard_map_sum_over_devices(expected_gradients):
    sharded = shard_images(compute_gradients, out_specs=(PartitionSpec(), PartitionSpec("batch")))
    assert_trees_close(jax.jit(sharded)(KERNEL, IMAGES), expected_gradients)


def test_gradients_inside_pmap_match_lax(expected_gradients):
    shards = IMAGES.reshape(jax.device_count(), -1, *IMAGES.shape[1:])
    mapped = jax.pmap(compute_gradients, in_axes=(None, 0))
    kernel_gradients, image_gradients = jax.device_get(mapped(KERNEL, shards))
    gradients = kernel_gradients.sum(axis=0), image_gradients.reshape(IMAGES.shape)
    assert_trees_close(gradients, expected_gradients)


def test_chunked_convolution_lowers_inside_shard_map():
    """The loop over chunks starts from zeros, which do not vary over the mesh."""
    kernel = jax.ShapeDtypeStruct((3, 3, 16, 16), np.float32)
    images = jax.ShapeDtypeStruct((64 * jax.device_count(), 32, 32, 16), np.float32)
    gradient_fn = jax.grad(lambda kernel, images: conv2d(images, kernel).sum())
    traced = jax.jit(shard_images(gradient_fn, out_specs=PartitionSpec())).trace(kernel, images)
    program = traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "stablehlo.while" in program
    assert "stablehlo.all_reduce" in program


def test_multi_platform_export_supports_a_symbolic_batch(expected_gradients):
    def compute_image_gradients(images):
        gradient_fn = functools.partial(jax.grad(compute_loss, argnums=1), KERNEL)
        return lax.map(gradient_fn, images[:, None])[:, 0]

    shape = (*jax.export.symbolic_shape("count"), *IMAGES.shape[1:])
    export = jax.export.export(jax.jit(compute_image_gradients), platforms=("cpu", "cuda", "tpu"))
    serialized = export(jax.ShapeDtypeStruct(shape, np.float32)).serialize()
    _, expected = expected_gradients
    assert_trees_close(jax.export.deserialize(serialized).call(IMAGES), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("icn_cnn", {"widths": (4, 4)}),
        ("densenet", {"depth": 7, "growth": 2, "width": 0.25}),
        ("googlenet", {"width": 0.01, "repeats": 1}),
    ],
)
def test_model_derivatives_match_finite_differences_in_forward_mode(name, options):
    model = models.create(name, num_classes=2, precision="float32", **options)
    rng = np.random.default_rng(0)
    pixels = rng.uniform(0.6, 1, 4).astype(np.float32)

    def sample_weights(leaf):
        """Positive weights keep the ReLUs active, and this scale keeps the logits near 1."""
        if leaf.ndim == 1:
            return np.full(leaf.shape, 0.5, np.float32)
        return (rng.uniform(0.5, 2, leaf.shape) / np.prod(leaf.shape[:-1])).astype(np.float32)

    initialize = functools.partial(model.init, train=False)
    shapes = jax.eval_shape(initialize, jax.random.key(0), pixels.reshape(1, 2, 2, 1))
    variables = jax.tree.map(sample_weights, shapes)

    def compute_logit(pixels):
        return model.apply(variables, pixels.reshape(1, 2, 2, 1), train=False)[0, 0]

    @jax.jit
    def evaluate(pixels):
        gradient, logit = jax.jacfwd(lambda x: (compute_logit(x),) * 2, has_aux=True)(pixels)
        hessian = jax.hessian(lambda x: compute_logit(x) ** 2 / 2)(pixels)
        return {"logit": logit, "gradient": gradient, "hessian": hessian}

    actual = jax.device_get(evaluate(pixels))
    shifted_logits = np.array([evaluate(pixels + step)["logit"] for step in np.eye(4) / 100])
    gradient = (shifted_logits - actual["logit"]) * 100
    assert np.abs(gradient).min() > 1e-3
    np.testing.assert_allclose(actual["gradient"], gradient, rtol=0.03)
    # The logit is piecewise linear, so only the square contributes to the Hessian.
    np.testing.assert_allclose(actual["hessian"], np.outer(gradient, gradient), rtol=0.06)
