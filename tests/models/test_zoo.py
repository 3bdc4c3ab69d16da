"""Tests of the model zoo.

Compilation dominates their cost. The numerical tests therefore use each model's shallowest form,
with four channels per layer, so that XLA compiles few distinct kernels.
"""

import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import traverse_util
from jax import lax

import icnjax
from icnjax import models
from icnjax.errors import UsageError
from icnjax.models import feedforward, fractalnet, layers
from icnjax.models.builder import LayerBuilder
from icnjax.models.layer_spec import SpecInterpreter, apply_relu
from icnjax.models.residual import base, blocks
from icnjax.ops import pooling

SMALL_OPTIONS = icnjax.configs.get("zoo_small").model
MIN_WIDTH = 0.001
"""A width at which `scale_channel_count` returns its minimum, 4, for every layer."""
TINY_OPTIONS = {
    "prelu_net": {"repeats": 1},
    "squeezenet": {"repeats": 1},
    "resnet": {"depth": 8},
    "stochastic_depth": {"depth": 8},
    "weighted_resnet": {"depth": 8},
    "swapout": {"depth": 8},
    "resnet_in_resnet": {"stage_layers": (1, 1)},
    "densenet": {"depth": 7},
    "nas_cnn": {"layers": ("3x3 36", "3x7 48 from 1", "7x1 36 from 1 2", "3x3 36 from 1")},
    # With four channels, all ReLUs of one layer are inactive.
    "fractalnet": {"width": 0.04},
    # The pyramids must widen: from 4 to 8 channels.
    "pyramidnet": {"depth": 8, "widening": 4_000},
    "pyramid_sepdrop": {"depth": 8, "widening": 4_000},
}
IMAGES = np.random.default_rng(0).random((2, 9, 11, 1), np.float32)
KEY = jax.random.key(0, impl="rbg")


@pytest.fixture(autouse=True)
def use_xla_convolution(monkeypatch):
    """The optimized convolution has separate tests, and takes several times as long to compile."""

    def convolve(images, kernel, *, strides, padding, groups, dtype=None):
        return lax.conv_general_dilated(
            images,
            kernel,
            strides,
            padding,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )

    for module in (layers, pooling):
        monkeypatch.setattr(module, "conv2d", convolve)


@pytest.fixture(autouse=True)
def use_constant_initializer(monkeypatch):
    """No test here uses the initial kernels, and Flax traces their initializer in every call."""
    monkeypatch.setattr(layers, "initialize_he_normal", nn.initializers.zeros)


def create_small_model(name, **options):
    return models.create(name, num_classes=3, **{**SMALL_OPTIONS[name], **options})


def create_tiny_model(name, **options):
    return create_small_model(name, **{"width": MIN_WIDTH, **TINY_OPTIONS.get(name, {}), **options})


def compute_logits(model, variables, train=False):
    apply_model = jax.jit(functools.partial(model.apply, train=train, mutable="batch_stats"))
    logits, _ = apply_model(variables, IMAGES, rngs=KEY)
    return np.asarray(logits)


@pytest.mark.parametrize("name", models.ZOO_MODELS)
def test_zoo_model_satisfies_the_contract(sample_variables, name):
    model = create_tiny_model(name)
    variables = sample_variables(model, IMAGES.shape)

    @jax.jit
    def apply_model(variables, images, key):
        def compute_first_logit(images):
            features = model.apply(variables, images, train=False, method="features")
            logits = model.apply(variables, features, method="head")
            return logits[0, 0], logits

        gradient, logits = jax.grad(compute_first_logit, has_aux=True)(images)
        training_logits, updated_variables = model.apply(
            variables, images, train=True, rngs=key, mutable="batch_stats"
        )
        return logits, gradient, training_logits, updated_variables

    logits, gradient, training_logits, updated_variables = jax.device_get(
        apply_model(variables, IMAGES, KEY)
    )
    assert logits.shape == training_logits.shape == (2, 3)
    assert np.isfinite(gradient).all()
    assert np.isfinite(training_logits).all()
    assert gradient[0].any()
    assert not gradient[1].any()
    if name != "highway":  # Its small form has no dropout.
        assert (logits != training_logits).any()
    initial_statistics = jax.tree.leaves(variables.get("batch_stats"))
    updated_statistics = jax.tree.leaves(updated_variables.get("batch_stats"))
    for initial, updated in zip(initial_statistics, updated_statistics, strict=True):
        assert (initial != updated).any()


# The counts are from the tables of imgclsmob. Those for 1,000 classes are for the ImageNet models.
@pytest.mark.parametrize(
    ("name", "options", "expected_count"),
    [
        ("nin", {}, 966_986),
        ("vgg", {"num_classes": 1000}, 132_863_336),
        ("vgg", {"num_classes": 1000, "depth": 16}, 138_357_544),
        ("inception_v3", {"num_classes": 1000}, 23_834_568),
        ("inception_v4", {"num_classes": 1000}, 42_679_816),
        ("inception_resnet_v2", {"num_classes": 1000}, 55_843_464),
        ("squeezenet", {"num_classes": 1000}, 1_248_424),
        ("xception", {"num_classes": 1000}, 22_855_952),
        ("resnet", {"shortcut": "project"}, 1_730_714),
        ("stochastic_depth", {"shortcut": "project", "depth": 20}, 272_474),
        ("preact_resnet", {}, 1_703_258),
        ("preact_resnet", {"depth": 1001}, 10_327_706),
        ("preact_resnet", {"depth": 20, "bottleneck": False}, 272_282),
        ("resnet_in_resnet", {}, 9_492_980 - 10),  # The reference head has BatchNorm, not a bias.
        ("wide_resnet", {}, 36_479_194),
        ("fractalnet", {}, 33_724_618),
        ("densenet", {"depth": 100, "bottleneck": True}, 769_162),
        ("pyramidnet", {"widening": 48}, 1_772_706),
        ("pyramid_sepdrop", {}, 28_485_477),
        ("resnext", {"cardinality": 16}, 68_155_210),
        ("resnext", {"cardinality": 32, "group_width": 4}, 4_775_754),
        # The following counts are derived from the papers' architectures, with no external check.
        ("googlenet", {}, 5_983_802),
        ("bn_inception", {}, 10_270_474),
        ("prelu_net", {}, 43_952_618),
        ("highway", {}, 2_256_838),
        ("swapout", {}, 7_427_146),
        ("weighted_resnet", {}, 19_227_436),
        ("ror", {}, 2_256_346),
        ("densenet", {}, 1_019_722),
        ("nas_cnn", {}, 4_120_990),
    ],
)
def test_zoo_model_has_the_published_parameter_count(
    count_parameters, name, options, expected_count
):
    model = models.create(name, **{"num_classes": 10, **options})
    image_size = 224 if name == "vgg" else 32
    assert count_parameters(model, (1, image_size, image_size, 3)) == expected_count


def test_zoo_variable_paths_and_shapes_match_format_1(get_variable_shapes):
    def hash_layout(name):
        shapes = get_variable_shapes(create_small_model(name), (1, 28, 28, 3))
        leaves = traverse_util.flatten_dict(shapes, sep="/")
        layout = sorted((path, leaf.shape) for path, leaf in leaves.items())
        return hashlib.sha256(repr(layout).encode()).hexdigest()[:12]

    layouts_path = Path(__file__).parents[1] / "stored/format1/layouts.json"
    stored_hashes = json.loads(layouts_path.read_text())
    assert {name: hash_layout(name) for name in stored_hashes} == stored_hashes


@pytest.mark.parametrize(
    ("name", "base_name", "base_options"),
    [
        ("stochastic_depth", "resnet", {"shortcut": "average"}),
        ("swapout", "preact_resnet", {"depth": 8, "bottleneck": False}),
        ("pyramid_sepdrop", "pyramidnet", {}),
        ("ror", "wide_resnet", {}),
    ],
)
def test_stochastic_model_with_survival_1_equals_its_base_model(
    sample_variables, name, base_name, base_options
):
    model = create_tiny_model(name, survival=1.0)
    variables = sample_variables(model, IMAGES.shape)
    for layer_name, layer_params in variables["params"].items():
        if layer_name.startswith("outer"):
            layer_params["kernel"] *= 0
    expected = compute_logits(create_tiny_model(base_name, **base_options), variables, train=True)
    np.testing.assert_allclose(compute_logits(model, variables, train=True), expected, atol=1e-5)


def test_prelu_with_zero_slope_equals_relu(sample_variables, monkeypatch):
    model = create_tiny_model("prelu_net")
    variables = sample_variables(model, IMAGES.shape)
    zero_slope_variables = jax.tree.map_with_path(
        lambda path, leaf: np.zeros_like(leaf) if "slope" in path[-1].key else leaf, variables
    )
    prelu_logits = compute_logits(model, variables)
    zero_slope_logits = compute_logits(model, zero_slope_variables)
    monkeypatch.setattr(type(model), "activation", staticmethod(apply_relu))
    np.testing.assert_allclose(zero_slope_logits, compute_logits(model, variables), atol=1e-6)
    assert np.abs(prelu_logits - zero_slope_logits).max() > 1e-3


class BuilderModule(nn.Module):
    """Wraps a function `(builder, x)` in a module."""

    body: Callable

    @nn.compact
    def __call__(self, x, *, train):
        return self.body(LayerBuilder(self, "float32", train), x)


def create_merge_module(merge, shortcut, branch, channels=1):
    def apply_merge(builder, x):
        block = base.BlockInputs(
            builder=builder,
            x=x,
            activated=x,
            channels=channels,
            stride=1,
            stage_index=0,
            survival_probability=0.6,
        )
        return merge(block, shortcut, branch)

    return BuilderModule(apply_merge)


def test_highway_layer_with_closed_gate_is_the_identity(sample_variables):
    def apply_closed_layer(builder, x):
        interpreter = SpecInterpreter(builder, width=1, activation=apply_relu)
        return feedforward.apply_highway_layer(interpreter, x, gate_bias=-30)

    module = BuilderModule(apply_closed_layer)
    outputs = module.apply(sample_variables(module, IMAGES.shape), IMAGES, train=True)
    np.testing.assert_allclose(outputs, IMAGES, atol=1e-6)


def test_merge_with_learned_weight_is_initially_the_identity():
    module = create_merge_module(blocks.merge_with_learned_weight, IMAGES, IMAGES + 1)
    outputs, _ = module.init_with_output(KEY, IMAGES, train=True)
    np.testing.assert_allclose(outputs, IMAGES, atol=1e-6)


@pytest.mark.parametrize(
    ("merge", "outcome_count", "expected_mean"),
    [
        (blocks.merge_with_stochastic_depth, 2, 1.6),
        (blocks.merge_with_separated_stochastic_depth, 4, 1.6),
        (blocks.merge_with_swapout, 9, 1.2),
    ],
)
def test_stochastic_merge_samples_in_training_and_returns_the_mean_in_evaluation(
    merge, outcome_count, expected_mean
):
    module = create_merge_module(merge, np.ones(2), np.ones(2), channels=2)
    keys = jax.random.split(jax.random.key(0), 2000)
    samples = jax.jit(jax.vmap(lambda key: module.apply({}, IMAGES, train=True, rngs=key)))(keys)
    samples = np.asarray(samples)
    assert len(np.unique(samples, axis=0)) == outcome_count
    np.testing.assert_allclose(samples.mean(0), expected_mean, atol=0.04)
    np.testing.assert_allclose(module.apply({}, IMAGES, train=False), expected_mean, atol=1e-6)


def test_sample_drop_path_mask_keeps_at_least_one_input():
    local = fractalnet.LOCAL_DROP_PATH
    column_indices = np.resize([local, local, 0, 1, 2], 5000)
    sample_mask = jax.jit(fractalnet.sample_drop_path_mask, static_argnums=2)
    mask = np.asarray(sample_mask(KEY, column_indices, 3, 0.5))
    is_local = column_indices == local
    assert mask.any(1).all()
    np.testing.assert_array_equal(mask[~is_local], np.eye(3)[column_indices[~is_local]])
    assert mask[is_local].mean() == pytest.approx(0.5 + 0.5**3 / 3, abs=0.02)


def test_fractalnet_averages_its_columns_in_evaluation(sample_variables):
    model = create_tiny_model("fractalnet")
    variables = sample_variables(model, IMAGES.shape)

    def apply_layer(x, block_name, index):
        kernel = variables["params"][block_name][f"conv{index}"]["kernel"]
        x = lax.conv_general_dilated(
            x, kernel, (1, 1), [(1, 1), (1, 1)], dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        norm_variables = {
            collection: tree[block_name][f"norm{index}"] for collection, tree in variables.items()
        }
        return nn.relu(nn.BatchNorm(use_running_average=True).apply(norm_variables, x))

    def downsample(x):
        return nn.max_pool(x, (2, 2), (2, 2)) if x.shape[1] > 1 else x

    @jax.jit
    def compute_expected_logits(x):
        for block_index in range(5):
            block_name = f"block{block_index}"
            shallow_output = apply_layer(x, block_name, 0)
            deep_output = apply_layer(apply_layer(x, block_name, 1), block_name, 2)
            x = (downsample(shallow_output) + downsample(deep_output)) / 2
        return nn.Dense(3).apply({"params": variables["params"]["logits"]}, x.mean((1, 2)))

    expected = compute_expected_logits(2 * IMAGES - 1)
    np.testing.assert_allclose(compute_logits(model, variables), expected, atol=1e-5)


def test_scanned_blocks_with_remat_equal_unrolled_blocks(sample_variables, monkeypatch):
    model = create_tiny_model("stochastic_depth", depth=20)
    variables = sample_variables(model, IMAGES.shape)

    def compute_input_gradient(model, variables):
        return jax.jit(jax.grad(lambda x: model.apply(variables, x, train=False).sum()))(IMAGES)

    expected = compute_input_gradient(model, variables)
    assert np.asarray(expected).any()
    monkeypatch.setattr(base, "_MAX_UNROLLED_BLOCKS", 1)
    for collection in variables.values():
        # In stages 1 and 2, block 0 is strided, so it is not part of the scan.
        for stage_index, first_index in enumerate([0, 1, 1]):
            names = [f"stage{stage_index}_unit{index}" for index in range(first_index, 3)]
            block_variables = [collection.pop(name) for name in names]
            stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *block_variables)
            collection[f"{names[0]}_onward"] = stacked
    gradient = compute_input_gradient(model.clone(remat=True), variables)
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_remat_reduces_gradient_memory(get_variable_shapes):
    def measure_temporary_bytes(remat):
        model = models.create(
            "preact_resnet", num_classes=3, depth=110, bottleneck=False, remat=remat
        )
        images = jax.ShapeDtypeStruct((8, 32, 32, 3), np.float32)

        def compute_loss(variables, images):
            logits, _ = model.apply(variables, images, train=True, mutable="batch_stats")
            return logits.sum()

        variables = get_variable_shapes(model, images.shape)
        compiled = jax.jit(jax.grad(compute_loss)).lower(variables, images).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(remat=True) < measure_temporary_bytes(remat=False) / 3


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet", {"depth": 51}, r"6n \+ 2, such as 50 or 56, got 51"),
        ("vgg", {"depth": 12}, "11, 13, 16, 19"),
        ("nas_cnn", {"layers": ["3x3 8", "3x3 8 from 2"]}, "Layer 2"),
    ],
)
def test_zoo_model_rejects_an_invalid_option(get_variable_shapes, name, options, message):
    with pytest.raises(UsageError, match=message):
        get_variable_shapes(create_small_model(name, **options), IMAGES.shape)
