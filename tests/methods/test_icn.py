import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from icnjax import methods, models, samplers, tasks
from icnjax.methods import ImageBuffer
from icnjax.methods.icn import CHAIN_INITIALIZERS
from icnjax.methods.icn_loss import append_negatives, make_icn_loss_hook

KEY = jax.random.key(0)
LABELS = np.array([2, 0, 1, 1, 0, 2, 1, 1], np.int32)
IMAGE_SHAPE = (4, 4, 1)


def make_context(task):
    """Image i is uniform, with the gray level 20 * (i + 1)."""
    model = models.create("mlp", num_classes=task.output_count, widths=(16,), precision="float32")
    network = tasks.Network(model, task)
    variables = jax.jit(lambda: network.init(KEY, IMAGE_SHAPE))()
    images = np.full((8, *IMAGE_SHAPE), 20 * np.arange(1, 9).reshape(8, 1, 1, 1), np.uint8)
    labels = LABELS % task.num_classes
    return methods.Context(network, variables, jnp.asarray(images), jnp.asarray(labels))


def make_gray_pool(size):
    images = np.full((50, *IMAGE_SHAPE), 128, np.uint8)
    return ImageBuffer(images=images, classes=np.zeros(50, np.int32), added=np.int32(size))


@pytest.fixture(scope="module")
def context():
    return make_context(tasks.softmax(3))


@pytest.mark.parametrize("anchor", [0.0, 1.0])
def test_loss_hook_is_equation_9_plus_the_anchor(context, anchor):
    classes = np.array([0, 2, 2, 1])
    logits = np.random.default_rng(0).normal(size=(12, 3))

    @jax.jit
    def compute_loss(logits):
        real_batch = context.get_real_batch(np.arange(8))
        batch = append_negatives(real_batch, np.zeros((4, *IMAGE_SHAPE)), classes, 4 / 8)
        task_loss = batch.mean_over_real(context.task.loss(logits, batch.targets))
        adjust_loss = make_icn_loss_hook(alpha=0.3, anchor=anchor)
        loss, _ = adjust_loss(KEY, (), context, task_loss, logits, batch)
        return loss

    real_logits, synthetic_logits = logits[:8], logits[8:]
    expected = -0.7 * log_softmax(real_logits, 1)[range(8), LABELS].sum()
    expected += 0.3 * np.log1p(np.exp(synthetic_logits[range(4), classes])).sum()
    expected += 0.3 * anchor * np.log1p(np.exp(-real_logits[range(8), LABELS])).sum()
    assert compute_loss(logits) == pytest.approx(expected / 8, rel=1e-5)


def test_real_start_covers_every_image_of_the_other_classes(context):
    initialize = jax.jit(lambda classes: CHAIN_INITIALIZERS["real"](KEY, None, context, classes))
    images = np.asarray(initialize(np.tile(np.arange(3), (100, 1))))
    indices = np.rint(images[..., 0, 0, 0] * 255 / 20).astype(int) - 1
    for label in range(3):
        assert set(indices[:, label].tolist()) == set(np.flatnonzero(label != LABELS))


def test_chains_start_uses_noise_and_then_the_previous_round(context):
    classes = np.tile(np.arange(3), (50, 1))

    @jax.jit
    def initialize_twice():
        pool = ImageBuffer.create(400, IMAGE_SHAPE)
        first_images = CHAIN_INITIALIZERS["chains"](KEY, pool, context, classes)
        pool = pool.add(1 - first_images.reshape(150, *IMAGE_SHAPE), classes.ravel())
        return first_images, CHAIN_INITIALIZERS["chains"](KEY, pool, context, classes)

    first_images, second_images = jax.device_get(initialize_twice())
    assert (2 * first_images - 1).std() == pytest.approx(0.3, abs=0.02)
    np.testing.assert_allclose(second_images, 1 - first_images, atol=0.003)


@pytest.mark.parametrize(
    ("task", "sampler", "classes"),
    [
        (tasks.softmax(3), samplers.adam(), [0, 1, 2]),
        (tasks.binary(2), samplers.langevin(decay=0.995, temperature=1e-4), [1]),
        (tasks.one_vs_all(3), samplers.sgd(), [0, 1, 2]),
    ],
    ids=["softmax", "binary", "one_vs_all"],
)
def test_refresh_synthesizes_images_above_the_threshold_under_jit(task, sampler, classes):
    context = make_context(task)
    method = methods.icn(
        chains=12, slots=3, stop="confident", confidence=0.65, sampler=sampler, max_steps=300
    )

    @jax.jit
    def refresh():
        pool, metrics = method.refresh(KEY, method.init(KEY, context), context)
        images, labels = pool.get_newest_images(12)
        return labels, context.logits(images), metrics

    labels, logits, metrics = jax.device_get(refresh())
    assert labels.tolist() == classes * (12 // len(classes))
    assert metrics["chain_success"] == 1
    assert metrics["chain_steps"] > 1
    class_logits = logits[np.arange(12), labels]
    assert class_logits.min() > np.log(0.65 / 0.35) - 0.03
    assert class_logits.mean() == pytest.approx(metrics["synthetic_logit"], abs=0.03)


@pytest.mark.parametrize(
    ("weighting", "pool_size", "expected"),
    [("equal", 0, 0), ("equal", 20, 1), ("by_size", 0, 0), ("by_size", 20, 20 / 8)],
)
def test_negatives_have_no_weight_until_the_pool_is_filled(
    context, transform_real_batch, weighting, pool_size, expected
):
    method = methods.icn(weighting=weighting)
    batch = transform_real_batch(method, context, range(8), make_gray_pool(pool_size))
    assert batch.weights[batch.synthetic].sum() == pytest.approx(expected)


def test_input_noise_is_equal_on_real_images_and_negatives(context, transform_real_batch):
    pool = make_gray_pool(20)
    context = context._replace(images=pool.images[:8])
    method = methods.icn(grain=0.1, batch_size=2000)
    batch = transform_real_batch(method, context, [0] * 2000, pool)
    for mask in (batch.synthetic, ~batch.synthetic):
        variances = np.square(batch.images[mask] - 128 / 255).mean((1, 2, 3))
        # The standard deviation is uniform in [0, 0.1].
        assert variances.mean() == pytest.approx(0.1**2 / 3, rel=0.1)
        assert (variances < 0.01**2).mean() == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(
    ("grain", "has_batch_norm", "is_noisy"),
    [(None, True, True), (None, False, False), (0.0, True, False)],
)
def test_input_noise_is_on_by_default_only_with_batch_norm(
    context, transform_real_batch, grain, has_batch_norm, is_noisy
):
    if has_batch_norm:
        network = tasks.Network(models.create("small_cnn", num_classes=3), context.task)
        variables = jax.eval_shape(lambda: network.init(KEY, (28, 28, 1)))
        context = context._replace(network=network, variables=variables)
    batch = transform_real_batch(methods.icn(grain=grain), context, range(8), make_gray_pool(0))
    real_batch = transform_real_batch(methods.plain(), context, range(8))
    assert (batch.images[:8] != real_batch.images).any() == is_noisy


def test_later_methods_leave_negatives_unchanged(context, transform_real_batch):
    transform = functools.partial(transform_real_batch, context=context, indices=range(8))
    baseline = transform(methods.chain(methods.noise()))
    chained = transform(methods.chain(methods.noise(), methods.augment(), methods.smooth()))
    np.testing.assert_array_equal(chained.images[8:], baseline.images[8:])
    np.testing.assert_array_equal(chained.targets[8:], baseline.targets[8:])
    assert (chained.images[:8] != baseline.images[:8]).any()
    np.testing.assert_allclose(chained.targets[:8], 0.9 * np.eye(3)[LABELS] + 0.1 / 3, rtol=1e-6)
