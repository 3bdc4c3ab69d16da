"""Tests of the transform search, and of the methods that change real images."""

import functools
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import icnjax
from icnjax import methods, ops, tasks
from icnjax.errors import UsageError
from icnjax.methods import find_hard_transforms
from icnjax.methods.transform_search import compute_margins

KEY = jax.random.key(0)
LABELS = np.array([1, 0, 2, 1, 0, 2], np.int32)
CLASS_LEVELS = np.array([0.2, 0.5, 0.8], np.float32)
IMAGES = np.full((6, 4, 4, 1), (CLASS_LEVELS[LABELS] + 0.01).reshape(6, 1, 1, 1))
NEAREST_BOUNDARIES = np.array([0.35, 0.65, 0.65])


def classify_by_brightness(images, offset=0.0):
    """The classes are gray levels, so the boundaries lie at 0.35 and 0.65, plus `offset`."""
    return 20 * (images.mean((1, 2, 3))[:, None] - offset) * CLASS_LEVELS - 10 * CLASS_LEVELS**2


class BrightnessModel(nn.Module):
    def __call__(self, images, *, train):
        return classify_by_brightness(images)


@pytest.fixture(scope="module")
def context():
    network = tasks.Network(BrightnessModel(), tasks.softmax(3))
    return methods.Context(network, {}, jnp.asarray(IMAGES), jnp.asarray(LABELS))


def make_brightness_operations(bound=0.3):
    return {"colour": ops.operations.colour(brightness=bound, tint=0, saturation=0)}


def make_scnn(**settings):
    return methods.scnn(operations=make_brightness_operations(), spread=0, max_steps=4, **settings)


def get_mean_levels(images):
    return np.asarray(images).mean((1, 2, 3))


def search_brightness(offset=0.0, key=KEY, bound=0.3, **options):
    """Return the mean level of each of `IMAGES` after a search of its brightness."""
    transform = ops.Transform(make_brightness_operations(bound))
    logits_fn = functools.partial(classify_by_brightness, offset=offset)
    options = {"max_steps": 12, "step_size": 0.2, "spread": 0.0} | options
    parameters = find_hard_transforms(key, logits_fn, transform, IMAGES, LABELS, **options)
    return transform.apply(key, IMAGES, parameters).mean((1, 2, 3))


def test_margins_match_numpy():
    logits = np.random.default_rng(0).normal(size=(6, 3))
    incorrect_logits = np.where(np.eye(3)[LABELS], -np.inf, logits)
    margins, top_incorrect_classes = jax.jit(compute_margins)(logits, LABELS)
    expected = logits[range(6), LABELS] - incorrect_logits.max(1)
    np.testing.assert_allclose(margins, expected, atol=1e-6)
    np.testing.assert_array_equal(top_incorrect_classes, incorrect_logits.argmax(1))


@pytest.mark.parametrize(
    ("bound", "alpha", "start", "levels"),
    [
        (0.3, 0.5, 0.0, NEAREST_BOUNDARIES),
        (0.3, 0.5, 0.6, NEAREST_BOUNDARIES),  # starts beyond the boundary
        (0.3, 0.4, 0.0, NEAREST_BOUNDARIES + np.log(1.5) / 6 * np.array([-1, -1, 1])),
        (0.1, 0.5, 0.0, np.array([0.31, 0.61, 0.71])),  # reaches the bound first
    ],
)
def test_search_ends_at_the_nearest_boundary_or_the_bound(bound, alpha, start, levels):
    @jax.jit
    def run(initial_parameters):
        return search_brightness(bound=bound, alpha=alpha, initial_parameters=initial_parameters)

    np.testing.assert_allclose(run({"colour": np.full((6, 5), start)}), levels[LABELS], atol=1e-4)


def test_search_works_under_vmap_over_parameters_and_is_constant_under_grad():
    def compute_loss(offset):
        return offset * search_brightness(offset).sum()

    offsets = np.array([-0.03, -0.01])
    gradients = jax.jit(jax.vmap(jax.grad(compute_loss)))(offsets)
    # The levels follow the offset, so a gradient through the search would add `6 * offsets` more.
    np.testing.assert_allclose(gradients, NEAREST_BOUNDARIES[LABELS].sum() + 6 * offsets, atol=1e-4)


def test_search_starts_uniformly_within_spread_under_vmap_over_keys():
    run = jax.jit(jax.vmap(lambda key: search_brightness(key=key, spread=0.5, max_steps=0)))
    shifts = np.asarray(run(jax.random.split(KEY, 100))) - get_mean_levels(IMAGES)
    np.testing.assert_allclose(np.quantile(shifts, [0, 0.5, 1]), [-0.15, 0, 0.15], atol=0.02)


def test_search_erases_the_most_informative_cell():
    def compute_logits(images):
        evidence = 5 * images[:, 2:, :2].mean((1, 2, 3)) + images.mean((1, 2, 3))
        return jnp.stack([evidence, jnp.ones_like(evidence)], 1)

    transform = ops.Transform({"erase": ops.operations.erase(cells=2, count=1, fill="blank")})

    @jax.jit
    def erase_cell(images, labels):
        parameters = find_hard_transforms(KEY, compute_logits, transform, images, labels, spread=0)
        return transform.apply(KEY, images, parameters)[0, ::2, ::2, 0]

    assert erase_cell(np.ones((1, 4, 4, 1)), np.zeros(1, int)).tolist() == [[1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"images": IMAGES[..., 0]}, AssertionError, "rank"),
        ({"images": np.uint8(IMAGES)}, AssertionError, "type"),
        ({"labels": np.eye(3)[LABELS]}, AssertionError, "shape"),
        ({"initial_parameters": {"colour": np.zeros((5, 5))}}, AssertionError, "shape"),
        ({"logits_fn": lambda images: images}, AssertionError, "logits_fn must"),
        ({"alpha": 0}, UsageError, "alpha must be"),
    ],
)
def test_search_rejects_invalid_arguments(changes, error, message):
    arguments = {
        "logits_fn": classify_by_brightness,
        "transform": ops.Transform(make_brightness_operations()),
        "images": IMAGES,
        "labels": LABELS,
    }
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: find_hard_transforms(KEY, **arguments | changes))


@pytest.mark.parametrize("is_scnn_first", [False, True])
def test_step_schedule_searches_its_share_of_the_real_rows_only(
    context, transform_real_batch, is_scnn_first
):
    noise, scnn = methods.noise(batch_size=2), make_scnn(share=0.5)

    def transform_with(method):
        chain = methods.chain(method, noise) if is_scnn_first else methods.chain(noise, method)
        return transform_real_batch(chain, context, range(6))

    baseline, batch = transform_with(methods.plain()), transform_with(scnn)
    expected_levels = [0.65, 0.35, 0.65, 0.51, 0.21, 0.81]
    np.testing.assert_allclose(get_mean_levels(batch.images[:6]), expected_levels, atol=1e-4)
    np.testing.assert_array_equal(batch.images[6:], baseline.images[6:])
    np.testing.assert_array_equal(batch.targets, baseline.targets)


def test_cycle_schedule_trains_on_stored_hard_examples_with_true_labels(context):
    method = methods.chain(methods.noise(batch_size=2), make_scnn(schedule="cycle", share=0.5))

    @jax.jit
    def run(images):
        traced_context = context._replace(images=images)
        empty_state = method.init(KEY, traced_context)
        filled_state, metrics = method.refresh(KEY, empty_state, traced_context)
        real_batch = traced_context.get_real_batch(np.arange(6))
        first_batch, _ = method.transform_batch(KEY, empty_state, traced_context, real_batch)
        later_batch, _ = method.transform_batch(KEY, filled_state, traced_context, real_batch)
        pictures = method.pictures(filled_state, traced_context)["Hard versions"]
        return first_batch, later_batch, metrics, pictures

    first_batch, later_batch, metrics, pictures = jax.device_get(run(IMAGES))
    np.testing.assert_array_equal(first_batch.images[:6], IMAGES)
    boundaries = NEAREST_BOUNDARIES[later_batch.targets[:3].argmax(1)]
    np.testing.assert_allclose(
        get_mean_levels(later_batch.images[:6]), [*boundaries, 0.51, 0.21, 0.81], atol=0.003
    )
    np.testing.assert_array_equal(later_batch.images[6:], first_batch.images[6:])
    assert metrics["hard_margin"] == pytest.approx(0, abs=1e-3)
    assert pictures.classes.tolist() == [0, 1, 2, 0, 1, 2]
    assert pictures.rivals.tolist() == [1, 2, 1, 1, 2, 1]


def test_augment_samples_operations_uniformly_within_their_bounds(context, transform_real_batch):
    method = methods.chain(methods.augment(padding=0, operations=make_brightness_operations()))
    levels = get_mean_levels(transform_real_batch(method, context, [0] * 500).images)
    np.testing.assert_allclose(np.quantile(levels, [0, 0.5, 1]), [0.21, 0.51, 0.81], atol=0.03)


def test_splice_joins_images_of_one_class(context, transform_real_batch):
    images = np.full((6, 8, 8, 1), np.float32([0.4, 0.0, 0.8, 0.6, 0.2, 1.0]).reshape(6, 1, 1, 1))
    method = methods.splice(probability=1.0)
    batch = transform_real_batch(method, context._replace(images=images), [0] * 200)
    assert set(get_mean_levels(batch.images).astype(float).round(3)) == {0.4, 0.5}
    assert np.ptp(batch.images, (1, 2, 3)).max() == pytest.approx(0.2, abs=0.01)


def test_cutmix_mixes_targets_in_proportion_to_pixels(context, transform_real_batch):
    batch = transform_real_batch(methods.cutmix(probability=0.5), context, np.arange(300) % 6)
    expected_levels = batch.targets @ CLASS_LEVELS + 0.01
    np.testing.assert_allclose(get_mean_levels(batch.images), expected_levels, atol=1e-5)
    assert 0.35 < (batch.targets.max(1) < 1).mean() < 0.55


def test_cycle_schedule_with_icn_and_views_resumes_and_reports(
    make_small_config, tmp_path, assert_same_classifier
):
    overrides = (
        "method=icn+scnn scnn.schedule=cycle scnn.share=0.5 scnn.operations=affine,erase "
        "views.count=3 optimizer.name=muon optimizer.learning_rate=0.02 train.steps=60"
    )
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    for workdir, rounds in [(uninterrupted, 2), (resumed, 1), (resumed, 2)]:
        config = make_small_config(*overrides.split(), f"rounds={rounds}")
        summary = icnjax.train(config, workdir, progress=False)
    assert_same_classifier(uninterrupted, resumed)
    assert summary["test_accuracy"] > 0.75
    assert icnjax.evaluate(uninterrupted)["loss"] == pytest.approx(summary["test_loss"])
    last_metrics = json.loads((uninterrupted / "metrics.jsonl").read_text().splitlines()[-1])
    assert last_metrics["step"] == 120
    report = (uninterrupted / "report.html").read_text()
    assert report.count('class="overlay"') == 2 * 20
    assert report.count("</div></td>") == 3 * 20
