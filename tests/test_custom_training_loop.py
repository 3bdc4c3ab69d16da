"""Executes docs/custom_training_loop.md."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from icnjax import methods, ops

PAGE_PATH = Path(__file__).parents[1] / "docs" / "custom_training_loop.md"


@pytest.fixture(scope="module")
def page_namespace():
    namespace = {"__name__": "custom_training_loop"}
    exec("\n\n".join(re.findall(r"```python\n(.*?)```", PAGE_PATH.read_text(), re.S)), namespace)
    return namespace


@pytest.mark.parametrize("framework", ["Linen", "NNX"])
def test_loop_learns_digits_and_rejects_noise(page_namespace, framework):
    logits_fn, test = page_namespace["classifiers"][framework], page_namespace["dataset"].test
    logits = np.asarray(logits_fn(ops.convert_to_float(test.images)))
    assert (logits.argmax(-1) == test.labels).mean() > 0.85
    # Under ICN, the top logit is a familiarity score, and it is negative for noise.
    noise = methods.sample_reference_noise(jax.random.key(0), test.images.shape)
    noise_score = np.median(np.asarray(logits_fn(noise)).max(-1))
    assert noise_score < min(0, np.median(logits.max(-1)))


def test_loss_without_icn_and_scnn_is_cross_entropy(page_namespace):
    logits = np.random.default_rng(0).normal(size=(64, 10)).astype(np.float32)
    labels = np.arange(64) % 10

    @jax.jit
    def compute_loss(logits, labels):
        return page_namespace["compute_loss"](
            jax.random.key(0), lambda x: x, logits, labels, None, use_icn=False, use_scnn=False
        )

    expected = -log_softmax(logits, 1)[range(64), labels].mean()
    assert compute_loss(logits, labels) == pytest.approx(expected, rel=1e-5)


def test_clonal_loss_is_differentiable_and_fills_the_antibodies(page_namespace):
    features = np.random.default_rng(0).normal(3, 1, (4, 128)).astype(np.float32)

    def compute_loss(features):
        return page_namespace["compute_clonal_loss"](
            jax.random.key(0),
            lambda x: x[:, :10],
            features,
            np.array([0, 0, 1, 1]),
            page_namespace["antibodies"],
        )

    gradient, antibodies = jax.jit(jax.grad(compute_loss, has_aux=True))(features)
    assert (gradient[:2, 0] < 0).all() and (gradient[2:, 0] > 0).all()
    assert antibodies.sizes.tolist() == [2, 2] + [0] * 8
