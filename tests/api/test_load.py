import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import icnjax
from icnjax.errors import UsageError


def test_classifier_works_under_jit_vmap_and_grad(trained_run_directory, digit_arrays):
    classifier = icnjax.load(trained_run_directory)
    images = digit_arrays["test_images"][:5].astype(np.float32) / 255
    logits = classifier.logits(images)
    assert classifier.class_names == tuple("0123456789")
    np.testing.assert_allclose(jax.jit(classifier.logits)(images), logits, atol=1e-5)
    vmapped_logits = jax.vmap(classifier.logits)(images[:, None])
    np.testing.assert_allclose(vmapped_logits[:, 0], logits, atol=1e-5)
    np.testing.assert_allclose(classifier.familiarity(images), logits.max(-1))

    def sum_class_logits(inputs):
        return classifier.logits(inputs)[:, 3].sum()

    delta = 1e-3 * np.random.default_rng(0).normal(size=images.shape).astype(np.float32)
    finite_difference = (sum_class_logits(images + delta) - sum_class_logits(images - delta)) / 2
    gradient = jax.jit(jax.grad(sum_class_logits))(images)
    assert np.vdot(gradient, delta) == pytest.approx(float(finite_difference), rel=0.05)


def test_classifier_rejects_wrong_image_shape(trained_run_directory):
    with pytest.raises(UsageError, match=r"shape \(\w+, 8, 8, 1\)"):
        icnjax.load(trained_run_directory).logits(np.zeros((5, 8, 8), np.float32))


@pytest.mark.usefixtures("skip_report")
def test_familiarity_is_feature_similarity_without_anchor(make_small_config, tmp_path):
    icnjax.train(make_small_config("icn.anchor=0"), tmp_path)
    train_images = icnjax.data.load("digits", train_size=200).train.images
    classifier = icnjax.load(tmp_path)
    np.testing.assert_allclose(classifier.familiarity(train_images), 1, atol=1e-4)
    assert np.median(classifier.familiarity(255 - train_images)) < 0.9


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_classifier_uses_highest_precision_on_accelerators(trained_run_directory, platform):
    classifier = icnjax.load(trained_run_directory)
    traced = jax.jit(classifier.familiarity).trace(np.zeros((2, 8, 8, 1), np.float32))
    lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
    contractions = [line for line in lines if "dot_general" in line or "convolution" in line]
    assert contractions
    assert all("HIGHEST" in line for line in contractions)


@pytest.mark.parametrize(
    ("manifest_text", "expected_message", "suggests_upgrade"),
    [
        ('{"format_version": 99}', "format version 99", True),
        ('{"format_version": 0}', "format_version must be 1, got 0", False),
        ('{"format_version": "2"}', "format_version must be 1, got '2'", False),
        ("{}", "format_version must be 1, got None", False),
        ('{"format_version": 1}', r"Cannot read .*run\.json", False),
    ],
)
def test_load_rejects_unsupported_manifest(
    trained_run_directory, tmp_path, manifest_text, expected_message, suggests_upgrade
):
    workdir = shutil.copytree(trained_run_directory, tmp_path / "run")
    (workdir / "run.json").write_text(manifest_text)
    with pytest.raises(UsageError, match=expected_message) as raised:
        icnjax.load(workdir)
    assert ("Upgrade icnjax" in str(raised.value)) == suggests_upgrade


@pytest.mark.parametrize(
    ("samples", "expected_message"),
    [(30, "needs swapout"), (-1, r"samples must be an integer in \[0, 1,000\], got -1")],
)
def test_load_rejects_invalid_sample_count(trained_run_directory, samples, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        icnjax.load(trained_run_directory, samples=samples)


class PoolingModel(nn.Module):
    """Has the same parameters, but computes a different function, for each `pooling`."""

    pooling: str = "mean"
    precision: str = "float32"

    @nn.compact
    def __call__(self, images, *, train):
        pool = {"mean": jnp.mean, "max": jnp.max}[self.pooling]
        return nn.Dense(10)(pool(images, axis=(1, 3)))


@pytest.mark.usefixtures("skip_report")
def test_load_compares_string_fields_of_model_except_precision(make_small_config, tmp_path):
    config = make_small_config("method=plain", "rounds=1", "train.steps=1")
    icnjax.train(config, tmp_path, model=PoolingModel(), progress=False)
    assert len(icnjax.load(tmp_path, model=PoolingModel(precision="auto")).class_names) == 10
    with pytest.raises(UsageError, match=r"model\.pooling='mean', but this model has 'max'"):
        icnjax.load(tmp_path, model=PoolingModel(pooling="max"))
