import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from icnjax import models, samplers, tasks
from icnjax.errors import UsageError
from icnjax.methods import synthesize_negatives
from icnjax.methods.synthesis import synthesize_class_grid

KEY = jax.random.key(0)
WEIGHTS = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)
IMAGES = np.random.default_rng(1).uniform(size=(6, 2, 2, 1)).astype(np.float32)
CLASSES = np.array([0, 1, 2, 2, 1, 0])


def apply_linear_model(weights, images):
    return (images.reshape(len(images), -1) - 0.5) @ weights


def synthesize(weights, key=KEY, classes=CLASSES, **options):
    options = {"sampler": samplers.sgd(step_size=0.05), "stop": samplers.above(0.6)} | options
    logits_fn = functools.partial(apply_linear_model, weights)
    return synthesize_negatives(key, logits_fn, IMAGES, classes, max_steps=20, **options)


def synthesize_with_numpy(weights):
    results = []
    for pixels, direction in zip(IMAGES.reshape(6, 4), weights.T[CLASSES], strict=True):
        for _ in range(20):
            if (pixels - 0.5) @ direction <= 0.6:
                pixels = (pixels + 0.05 * direction).clip(0, 1)
        results.append(pixels)
    return np.reshape(results, IMAGES.shape)


def test_synthesis_matches_numpy_under_vmap_over_parameters():
    results = jax.device_get(jax.jit(jax.vmap(functools.partial(synthesize, slots=4)))(WEIGHTS))
    assert len(set(results.steps.ravel().tolist())) > 3
    for weights, images, values in zip(WEIGHTS, results.position, results.value, strict=True):
        np.testing.assert_allclose(images, synthesize_with_numpy(weights), atol=1e-5)
        expected_values = apply_linear_model(weights, images)[range(6), CLASSES]
        np.testing.assert_allclose(values, expected_values, atol=1e-5)


def test_synthesis_defaults_reach_95_percent_confidence_without_jit():
    logits_fn = functools.partial(apply_linear_model, 20 * WEIGHTS[0])
    result = synthesize_negatives(jax.random.PRNGKey(0), logits_fn, IMAGES * 0 + 0.5, CLASSES)
    assert (np.asarray(result.value) > np.log(19)).all()
    assert (np.asarray(result.steps) < 20).all()


def test_synthesis_under_vmap_over_keys_equals_a_call_with_one_key_per_chain():
    keys = jax.random.split(KEY, 2)
    run = functools.partial(synthesize, WEIGHTS[0], sampler=samplers.ula(temperature=0.01))
    images = np.asarray(jax.jit(jax.vmap(run))(keys).position)
    expected = jax.jit(run)(jax.random.split(keys[1], 6)).position
    np.testing.assert_allclose(images[1], expected, atol=1e-5)
    assert np.abs(images[0] - images[1]).max() > 0.01


@pytest.mark.parametrize("is_inner_jit", [False, True])
def test_synthesis_is_constant_under_grad(is_inner_jit):
    def compute_loss(weights):
        result = synthesize(weights)
        return apply_linear_model(weights, result.position)[:, 0].sum() + result.value.sum()

    gradient = jax.grad(jax.jit(compute_loss) if is_inner_jit else compute_loss)(WEIGHTS[0])
    expected = np.zeros((4, 3))
    expected[:, 0] = (synthesize_with_numpy(WEIGHTS[0]).reshape(6, 4) - 0.5).sum(0)
    np.testing.assert_allclose(gradient, expected, atol=1e-5)


def test_synthesis_reports_nan_for_a_class_out_of_range():
    result = jax.jit(synthesize)(WEIGHTS[0], KEY, np.array([0, 1, 2, 2, 3, -1]))
    assert np.isnan(result.value).tolist() == [False] * 4 + [True] * 2
    np.testing.assert_array_equal(np.asarray(result.position)[4:], IMAGES[4:])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"initial_images": np.uint8(IMAGES)}, AssertionError, "type"),
        ({"classes": CLASSES[:5]}, AssertionError, "shape"),
        ({"key": KEY[None]}, AssertionError, "shape"),
        ({"logits_fn": lambda images: images.sum((1, 2, 3))}, AssertionError, "logits_fn must"),
        ({"slots": 0}, UsageError, "slots must be"),
        ({"max_steps": -1}, UsageError, "max_steps must be"),
    ],
)
def test_synthesis_rejects_invalid_arguments(changes, error, message):
    arguments = {
        "key": KEY,
        "logits_fn": functools.partial(apply_linear_model, WEIGHTS[0]),
        "initial_images": IMAGES,
        "classes": CLASSES,
    }
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: synthesize_negatives(**arguments | changes))


def test_exact_synthesis_samples_equation_6():
    """With a linear logit `w.x`, that is the reference Gaussian shifted by its variance times w."""
    network = tasks.Network(models.create("mlp", num_classes=2, widths=()), tasks.softmax(2))
    variables = {"params": {"logits": {"kernel": np.array([[2.0, -1.0]]), "bias": np.zeros(2)}}}

    @jax.jit
    def run(variables):
        return synthesize_class_grid(
            jax.random.split(KEY, (2000, 2)),
            network,
            variables,
            jnp.full((2000, 2, 1, 1, 1), 0.5),
            sampler=samplers.mala(step_size=0.01, warmup=30),
            stop=samplers.above(0.0),
            max_steps=80,
            slots=4000,
        )

    result = jax.device_get(run(variables))
    pixels, slopes = result.position[..., 0, 0, 0], np.array([4, -2])
    np.testing.assert_allclose(pixels.mean(0), 0.5 + 0.15**2 * slopes, atol=0.01)
    np.testing.assert_allclose(pixels.std(0), 0.15, atol=0.01)
    np.testing.assert_allclose(result.value, slopes * (pixels - 0.5), atol=1e-5)
