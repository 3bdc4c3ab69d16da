import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.test_util import check_grads

from icnjax.ops import conv2d
from icnjax.ops.cpu_conv import dispatch, winograd


def convolve_with_lax(images, kernel):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        images, kernel, (1, 1), "SAME", dimension_numbers=layout, precision="highest"
    )


def make_integers(*shape):
    """bfloat16 represents these exactly, so every precision must give the same result."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def compute_value_and_gradients(convolve, images, kernel):
    outputs, vjp_fn = jax.vjp(convolve, images, kernel)
    return outputs, *vjp_fn(make_integers(*outputs.shape))


def compute_with_numpy(images, kernel, strides=(1, 1), padding="SAME", dilation=(1, 1), groups=1):
    """The reference for `compute_value_and_gradients`, from the definition of a convolution."""
    kernel_extent = (np.array(kernel.shape[:2]) - 1) * dilation + 1
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(images.shape[1:3], kernel_extent, strides, padding)
    padded = np.pad(images, [(0, 0), *padding, (0, 0)])
    height, width = np.maximum((padded.shape[1:3] - kernel_extent) // strides + 1, 0)
    outputs = np.zeros((len(images), height, width, kernel.shape[3]), np.float32)
    output_gradient = make_integers(*map(int, outputs.shape))
    padded_gradient, kernel_gradient = np.zeros_like(padded), np.zeros_like(kernel)
    channels, features = kernel.shape[2], kernel.shape[3] // groups
    for row, column, group in np.ndindex(*kernel.shape[:2], groups):
        rows = row * dilation[0] + np.arange(height)[:, None] * strides[0]
        columns = column * dilation[1] + np.arange(width) * strides[1]
        input_index = np.s_[:, rows, columns, group * channels : (group + 1) * channels]
        feature_slice = np.s_[group * features : (group + 1) * features]
        weights = kernel[row, column, :, feature_slice]
        gradient = output_gradient[..., feature_slice]
        outputs[..., feature_slice] += padded[input_index] @ weights
        padded_gradient[input_index] += gradient @ weights.T
        kernel_gradient[row, column, :, feature_slice] = np.tensordot(
            padded[input_index], gradient, axes=((0, 1, 2), (0, 1, 2))
        )
    (top, _), (left, _) = padding
    image_gradient = padded_gradient[:, top : top + images.shape[1], left : left + images.shape[2]]
    return outputs, image_gradient, kernel_gradient


def restrict_winograd_to_float32():
    """Makes the bfloat16 cases reach the direct algorithms, whatever the cost model prefers."""
    is_faster_than_direct = winograd.is_faster_than_direct

    def is_selected(axes, batch_size, channels, features, dtype):
        is_faster = is_faster_than_direct(axes, batch_size, channels, features, dtype)
        return dtype == jnp.float32 and is_faster

    return mock.patch.object(winograd, "is_faster_than_direct", is_selected)


def assert_matches_numpy(image_shape, kernel_shape, dtype, **window):
    images, kernel = make_integers(*image_shape), make_integers(*kernel_shape)
    convolve = functools.partial(conv2d, dtype=dtype, **window)
    compute = functools.partial(compute_value_and_gradients, convolve)
    with restrict_winograd_to_float32():
        results = jax.jit(compute)(images, kernel)
    expected_results = compute_with_numpy(images, kernel, **window)
    for actual, expected in zip(results, expected_results, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max(initial=1))


def integer_pairs(minimum, maximum):
    return st.tuples(st.integers(minimum, maximum), st.integers(minimum, maximum))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("size", "channels", "kernel_size", "stride"),
    [(28, 1, 5, 2), (14, 8, 5, 2), (7, 8, 5, 2), (4, 8, 5, 2), (16, 16, 3, 1), (8, 16, 3, 2)],
)
def test_conv2d_matches_numpy_on_model_layers(size, channels, kernel_size, stride, dtype):
    assert_matches_numpy(
        (9, size, size, channels),
        (kernel_size, kernel_size, channels, 16),
        dtype,
        strides=(stride, stride),
        padding=[(kernel_size // 2, kernel_size // 2)] * 2,
    )


@settings(max_examples=30)
@given(
    size=integer_pairs(1, 11),
    kernel_size=integer_pairs(1, 5),
    strides=integer_pairs(1, 3),
    dilation=integer_pairs(1, 2),
    padding=st.sampled_from(["SAME", "VALID"])
    | st.lists(integer_pairs(0, 4), min_size=2, max_size=2),
    counts=st.tuples(*[st.sampled_from([1, 3, 8])] * 3),
)
def test_conv2d_matches_numpy_for_any_window(size, kernel_size, counts, strides, dilation, padding):
    batch_size, channels, features = counts
    assert_matches_numpy(
        (batch_size, *size, channels),
        (*kernel_size, channels, features),
        jnp.bfloat16,
        strides=strides,
        dilation=dilation,
        padding=padding,
    )


@settings(max_examples=15)
@given(
    size=integer_pairs(1, 11),
    kernel_size=integer_pairs(1, 5),
    padding=st.lists(integer_pairs(0, 3), min_size=2, max_size=2),
)
def test_winograd_matches_numpy_for_any_window(size, kernel_size, padding):
    with mock.patch.object(winograd, "is_faster_than_direct", return_value=True):
        assert_matches_numpy((2, *size, 7), (*kernel_size, 7, 2), jnp.float32, padding=padding)


@pytest.mark.parametrize(
    ("channels", "features", "groups", "stride"),
    [(6, 6, 6, 1), (6, 6, 6, 2), (6, 12, 6, 1), (24, 12, 6, 2), (40, 6, 2, 1), (128, 128, 32, 1)],
)
def test_conv2d_matches_numpy_with_groups(channels, features, groups, stride):
    kernel_shape = (3, 5, channels // groups, features)
    assert_matches_numpy(
        (3, 7, 6, channels), kernel_shape, jnp.bfloat16, strides=(stride, stride), groups=groups
    )


@pytest.mark.parametrize(
    ("stride", "dtype", "uses_winograd"),
    [(1, "float32", True), (1, "bfloat16", False), (2, "float32", False)],
)
def test_conv2d_matches_numpy_on_a_chunked_batch(monkeypatch, stride, dtype, uses_winograd):
    monkeypatch.setattr(winograd, "is_faster_than_direct", lambda *_: uses_winograd)
    monkeypatch.setattr(dispatch, "MAX_UNCHUNKED_ELEMENTS", 0)
    monkeypatch.setattr(dispatch, "MIN_CHUNK_ELEMENTS", 0)
    assert_matches_numpy((37, 9, 10, 16), (3, 3, 16, 8), dtype, strides=(stride, stride))


@pytest.mark.parametrize(
    ("kernel_size", "dilation", "padding", "dtype"),
    [
        ((1, 7), (1, 1), "SAME", "float32"),
        ((7, 1), (1, 1), "SAME", "float32"),
        ((3, 2), (1, 2), [(4, 0), (0, 1)], "float32"),
        ((3, 3), (1, 1), "VALID", "bfloat16"),
    ],
)
def test_conv2d_matches_numpy_on_a_tiled_feature_map(kernel_size, dilation, padding, dtype):
    assert_matches_numpy(
        (2, 83, 70, 24), (*kernel_size, 24, 32), dtype, dilation=dilation, padding=padding
    )


@pytest.mark.parametrize(("size", "kernel_size", "stride"), [(256, 3, 1), (256, 5, 2), (64, 3, 1)])
def test_conv2d_scratch_memory_is_independent_of_patch_count(size, kernel_size, stride):
    images = jax.ShapeDtypeStruct((640, size, size, 16), np.float32)
    kernel = jax.ShapeDtypeStruct((kernel_size, kernel_size, 16, 16), np.float32)

    def compute_gradients(images, kernel):
        convolve = functools.partial(conv2d, strides=(stride, stride))
        outputs, vjp_fn = jax.vjp(convolve, images, kernel)
        return outputs, vjp_fn(outputs)

    compiled = jax.jit(compute_gradients).lower(images, kernel).compile()
    image_bytes = 4 * images.size
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * image_bytes + 2**27


def test_conv2d_in_bfloat16_rounds_only_the_operands():
    rng = np.random.default_rng(0)
    images = rng.standard_normal((2, 6, 6, 8), np.float32)
    kernel = rng.standard_normal((3, 3, 8, 4), np.float32)
    actual = conv2d(images, kernel, dtype=jnp.bfloat16)
    rounded = [operand.astype(jnp.bfloat16).astype(np.float32) for operand in (images, kernel)]
    if jax.default_backend() == "cpu":
        np.testing.assert_allclose(actual, convolve_with_lax(*rounded), atol=1e-4)
    assert 1e-3 < np.abs(actual - convolve_with_lax(images, kernel)).max() < 0.2


def test_conv2d_rejects_mismatched_channels():
    with pytest.raises(ValueError, match=r"groups=2.*\(1, 4, 4, 6\).*\(3, 3, 6, 4\)"):
        conv2d(np.zeros((1, 4, 4, 6)), np.zeros((3, 3, 6, 4)), groups=2)


@pytest.mark.parametrize("in_axes", [(1, None), (None, 0), (0, 2)])
def test_conv2d_matches_lax_under_vmap(in_axes):
    def make_operand(shape, axis):
        if axis is None:
            return make_integers(*shape)
        return np.moveaxis(make_integers(3, *shape), 0, axis)

    operands = list(map(make_operand, [(2, 6, 6, 4), (3, 3, 4, 5)], in_axes, strict=True))

    def evaluate(convolve):
        mapped = jax.vmap(functools.partial(compute_value_and_gradients, convolve), in_axes)
        return jax.jit(mapped)(*operands)

    for actual, expected in zip(evaluate(conv2d), evaluate(convolve_with_lax), strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.01)


def test_conv2d_second_derivatives_match_finite_differences():
    images, kernel = make_integers(2, 5, 5, 2) / 8, make_integers(3, 3, 2, 3) / 8
    function = jax.jit(lambda images, kernel: jnp.tanh(conv2d(images, kernel, strides=(2, 2))))
    check_grads(function, (images, kernel), order=2, modes=["rev"], eps=1e-3, atol=0.03, rtol=0.03)


@pytest.mark.parametrize(("platform", "is_native"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_conv2d_lowers_to_native_convolution_on_accelerators(platform, is_native):
    def compute_sum(images, kernel):
        return conv2d(images, kernel, dtype=jnp.bfloat16).sum()

    gradient_fn = jax.jit(jax.grad(compute_sum, argnums=(0, 1)))
    traced = gradient_fn.trace(make_integers(2, 8, 8, 3), make_integers(3, 3, 3, 4))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.convolution" in program) == is_native
    assert ("stablehlo.gather" in program) != is_native
