"""Tests of the models outside the zoo."""

import itertools

import jax
import numpy as np
import pytest

from icnjax import models

CLASSIFIER_OPTIONS = {
    "tanh_cnn": {"widths": (4, 8), "hidden": 16},
    "pretrained_resnet18": {"widths": (8, 16), "units": 1},
    "icn_cnn": {"widths": (4, 8)},
    "resnet32": {"widths": (4, 8), "units": 1},
    "mlp": {"widths": (8,)},
    "scnn_cnn": {"widths": (4, 8), "hidden": 16},
    "resnet18": {"widths": (4, 8), "units": 1},
    "fashion_cnn": {"widths": (4, 8), "hidden": 16},
    "small_cnn": {"widths": (4, 8, 8), "strided_stem": True},
}
SEGMENTER_OPTIONS = {
    "facade_resnet": {"widths": (4,), "units": 1},
    "seg_resnet": {"widths": (4,), "units": 1},
    "unet": {"widths": (4, 4)},
    "segnet": {"widths": (4, 4)},
}


@pytest.mark.parametrize("name", [name for name in models.MODELS if name not in models.ZOO_MODELS])
@pytest.mark.parametrize("image_shape", [(8, 8, 1), (9, 13, 3)], ids=["gray", "odd_color"])
def test_model_satisfies_the_contract(sample_variables, name, image_shape):
    options = (CLASSIFIER_OPTIONS | SEGMENTER_OPTIONS)[name]
    model = models.create(name, num_classes=7, precision="float32", **options)
    images = np.random.default_rng(0).random((4, *image_shape), np.float32)

    @jax.jit
    def apply_model(variables, images):
        def compute_first_logit(images):
            logits = model.apply(variables, images, train=False)
            return logits[0, ..., 0].sum(), logits

        gradient, logits = jax.grad(compute_first_logit, has_aux=True)(images)
        features = model.apply(variables, images, train=False, method="features")
        return logits, model.apply(variables, features, method="head"), gradient

    variables = sample_variables(model, images.shape)
    logits, head_logits, gradient = jax.device_get(apply_model(variables, images))
    spatial_shape = image_shape[:2] if name in SEGMENTER_OPTIONS else ()
    assert logits.shape == (4, *spatial_shape, 7)
    np.testing.assert_allclose(logits, head_logits, atol=1e-5)
    assert np.isfinite(gradient).all()
    assert gradient[0].any()
    assert not gradient[1:].any(), "an image's logits depend on the other images of its batch"


def create_model(name):
    return models.create(name, num_classes=10)


def test_icn_cnn_has_the_published_layers(count_parameters):
    channel_pairs = itertools.pairwise([1, 64, 128, 256, 512])
    conv_count = sum(25 * inputs * outputs + outputs for inputs, outputs in channel_pairs)
    head_count = 2 * 2 * 512 * 10 + 10
    assert count_parameters(create_model("icn_cnn"), (1, 28, 28, 1)) == conv_count + head_count


def test_scnn_cnn_has_the_published_layers(count_parameters):
    channel_pairs = itertools.pairwise([1, 64, 128, 256])
    block_count = sum(9 * inputs * outputs + 2 * outputs for inputs, outputs in channel_pairs)
    dense_count = (3 * 3 * 256 + 1) * 512 + 513 * 10
    assert count_parameters(create_model("scnn_cnn"), (1, 28, 28, 1)) == block_count + dense_count


def test_fashion_cnn_has_the_reported_layers(count_parameters):
    expected = 26 * 32 + (25 * 32 + 1) * 32 + (8 * 8 * 32 + 1) * 256 + 257 * 10
    assert count_parameters(create_model("fashion_cnn"), (1, 32, 32, 1)) == expected


@pytest.mark.parametrize(
    ("name", "kernel_area", "norm_count"), [("facade_resnet", 9, 4), ("seg_resnet", 7, 2)]
)
def test_facade_model_has_the_reported_layers(count_parameters, name, kernel_area, norm_count):
    expected = (49 * 3 + 2) * 16 + 65 * 64 + 65 * 10  # The stem, the hidden layer and the head.
    for inputs, outputs in itertools.pairwise([16, 16, 16, 32, 32, 64, 64]):
        expected += kernel_area * (inputs + 3 * outputs) * outputs + 2 * norm_count * outputs
        if inputs != outputs:
            expected += inputs * outputs  # The projection shortcut.
    assert count_parameters(create_model(name), (1, 8, 8, 3)) == expected


def test_resnet18_has_the_published_parameter_count(count_parameters):
    assert count_parameters(create_model("resnet18"), (1, 32, 32, 3)) == 11_173_962


def test_resnet32_has_the_published_parameter_count(count_parameters):
    assert round(count_parameters(create_model("resnet32"), (1, 32, 32, 3)) / 1e6, 2) == 0.46
