import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import icnjax
from icnjax.methods import Antibodies, apply_clonal_selection
from icnjax.methods.immune import classify_by_affinities, classify_features, generate_clones

KEY = jax.random.key(0)
FEATURES = np.random.default_rng(0).normal(5, 1, (5, 2, 3)).astype(np.float32)
LABELS = np.array([0, 0, 1, 2, 2])


@jax.jit
def generate_ten_clones(parents, partners, mutation=0.1, crossover=0.0, threshold=0.0):
    return generate_clones(
        KEY,
        parents,
        partners,
        clones=10,
        mutation=mutation,
        crossover=crossover,
        threshold=threshold,
    )


def make_pairs(*affinities, feature_count=4000):
    """Return parents, and partners that have these cosine similarities with them."""
    parent, other = np.random.default_rng(0).normal(size=(2, feature_count)).astype(np.float32)
    partners = [cosine * parent + np.sqrt(1 - cosine**2) * other for cosine in affinities]
    return np.tile(parent, (len(partners), 1)), np.float32(partners)


def test_generate_clones_scales_count_and_mutation_with_affinity():
    parents, partners = make_pairs(0.9, 0.3)
    clones, is_selected = jax.device_get(generate_ten_clones(parents, partners, 0.1, 0.0, 0.0))
    assert is_selected.sum(0).tolist() == [9, 3]
    np.testing.assert_allclose((clones - parents).std((0, 2)), [0.1 / 0.9, 0.1 / 0.3], rtol=0.1)


def test_generate_clones_applies_crossover_and_selection():
    parents, partners = make_pairs(0.9, 0.3)
    clones, is_selected = jax.device_get(generate_ten_clones(parents, partners, 0.0, 0.25, 0.9))
    assert ((clones == parents) | (clones == partners)).all()
    assert (clones == partners).mean() == pytest.approx(0.25, abs=0.01)
    assert is_selected.sum(0).tolist() == [9, 0]
    norm_products = np.linalg.norm(clones, axis=-1) * np.linalg.norm(parents, axis=-1)
    assert (np.vecdot(clones, parents) / norm_products)[is_selected].min() >= 0.9


def test_generate_clones_is_differentiable_in_both_parents():
    @jax.jit
    @jax.value_and_grad
    def compute_loss_and_gradient(pair):
        clones, _ = generate_ten_clones(*pair, mutation=0.0, crossover=0.5)
        return jnp.sin(clones).sum()

    pair = np.stack(make_pairs(0.8, feature_count=12))
    perturbation = np.random.default_rng(1).normal(0, 0.01, pair.shape).astype(np.float32)
    _, gradient = compute_loss_and_gradient(pair)
    upper_loss, _ = compute_loss_and_gradient(pair + perturbation)
    lower_loss, _ = compute_loss_and_gradient(pair - perturbation)
    finite_difference = (float(upper_loss) - float(lower_loss)) / 2
    assert np.vdot(gradient, perturbation) == pytest.approx(finite_difference, rel=0.01)
    assert np.abs(gradient).min() > 0


def copy_partners(features, key=KEY):
    """Apply the layer with settings under which each clone is a copy of the crossover partner."""
    antibodies = Antibodies(vectors=jnp.full((3, 2, 6), 7.0), added=jnp.array([0, 1, 0]))
    is_synthetic = np.array([False, False, False, False, True])
    return apply_clonal_selection(
        key,
        antibodies,
        features,
        LABELS,
        is_synthetic=is_synthetic,
        clones=2,
        mutation=0.0,
        crossover=1.0,
    )


def test_clonal_layer_prefers_a_real_row_then_an_antibody_then_the_row_itself():
    features = np.stack([FEATURES, 2 * FEATURES])
    run = jax.jit(jax.vmap(copy_partners))
    clones, antibodies = jax.device_get(run(features, jax.random.split(KEY, 2)))
    partners = features[:, [1, 0, 2, 3, 3]]
    partners[:, 2] = 7
    np.testing.assert_array_equal(clones.features, np.concatenate([partners] * 2, axis=1))
    assert clones.labels.tolist() == [LABELS.tolist() * 2] * 2
    assert clones.is_selected.tolist() == [[True, True, True, True, False] * 2] * 2
    assert antibodies.added.tolist() == [[2, 2, 1]] * 2
    np.testing.assert_array_equal(antibodies.vectors[:, 0], partners[:, :2].reshape(2, 2, 6))


def test_clonal_layer_passes_gradients_through_clones_but_not_antibodies():
    def sum_outputs(features):
        clones, antibodies = copy_partners(features)
        return clones.features.sum() + antibodies.vectors.sum()

    copy_counts = np.reshape([2, 2, 0, 4, 0], (5, 1, 1))
    gradient = jax.jit(jax.grad(sum_outputs))(FEATURES)
    np.testing.assert_array_equal(gradient, np.broadcast_to(copy_counts, FEATURES.shape))


@pytest.mark.parametrize(("feature_count", "label_count"), [(5, 5), (6, 4)])
def test_clonal_layer_rejects_wrong_shapes(feature_count, label_count):
    antibodies = Antibodies.create(3, 2, feature_count)
    with pytest.raises(AssertionError, match="shape"):
        apply_clonal_selection(KEY, antibodies, FEATURES, LABELS[:label_count])


classify_into_two = jax.jit(functools.partial(classify_by_affinities, class_count=2, threshold=0.5))


@pytest.mark.parametrize(
    ("affinities", "min_matches", "expected"),
    [
        ([0.6, 0.6, 0.1, 0.99, 0.1, 0.1, 1], 1, (0, 2, 0.6)),  # the count takes precedence
        ([0.6, 0.7, 0.1, 0.8, 0.9, 0.1, 1], 1, (1, 2, 0.85)),  # avidity breaks a tie
        ([0.6, 0.1, 0.1, 0.99, 0.1, 0.1, 1], 2, (-1, 0, 0)),  # no class qualifies
    ],
)
def test_classify_by_affinities_ranks_by_count_then_avidity(affinities, min_matches, expected):
    antibody_classes = np.array([0, 0, 0, 1, 1, 1, -1])
    result = classify_into_two(np.array(affinities), antibody_classes, min_matches=min_matches)
    np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_classify_features_does_not_favor_a_large_pool():
    antibodies = np.float32([[1, 0.1]] * 3 + [[0, 1]] * 27 + [[1, 0]] * 2)
    result = classify_features(np.float32([[1, 0]]), antibodies, np.array([0] * 30 + [1] * 2), 2)
    assert result.classes.tolist() == [1]


add_antibodies = jax.jit(Antibodies.add)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 1), st.booleans()), min_size=12, max_size=12))
def test_antibodies_keep_the_newest_vectors_of_each_class(rows):
    labels, mask = map(np.array, zip(*rows, strict=True))
    antibodies, values = Antibodies.create(2, 3, 1), np.arange(1.0, 13)
    for chunk in np.split(np.arange(12), 4):
        antibodies = add_antibodies(antibodies, values[chunk, None], labels[chunk], mask[chunk])
    for label, size in enumerate(antibodies.sizes.tolist()):
        stored_values = np.asarray(antibodies.vectors)[label, :size, 0]
        assert sorted(stored_values.tolist()) == values[mask & (labels == label)][-3:].tolist()


@pytest.mark.parametrize("overrides", ["method=icn+clonal", "method=clonal task=one_vs_all"])
def test_clonal_run_classifies_with_its_head_and_its_antibodies(
    make_small_config, tmp_path, overrides
):
    icnjax.train(make_small_config(*overrides.split()), tmp_path, progress=False)
    results = icnjax.evaluate(tmp_path)
    assert results["accuracy"] > 0.8 and results["antibody_accuracy"] > 0.7
