import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

from icnjax import models, tasks
from icnjax.errors import UsageError

IMAGES = np.random.default_rng(0).random((6, 4, 4, 1), np.float32)
KEY = jax.random.key(0)


def create_network(task, name="mlp", **options):
    model = models.create(
        name, num_classes=task.output_count, precision="float32", widths=(4,), **options
    )
    network = tasks.Network(model, task)
    return network, jax.jit(network.init, static_argnums=1)(KEY, IMAGES.shape[1:])


def test_one_vs_all_network_equals_separate_models():
    network, variables = create_network(tasks.one_vs_all(3))
    members = [jax.tree.map(lambda leaf, i=i: leaf[i], variables) for i in range(3)]
    expected = np.hstack([network.model.apply(member, IMAGES, train=False) for member in members])
    np.testing.assert_allclose(network.logits(variables, IMAGES), expected, atol=1e-6)
    assert not np.allclose(expected[:, 0], expected[:, 1])


@pytest.mark.parametrize("task", [tasks.softmax(3), tasks.one_vs_all(3)], ids=["softmax", "ova"])
def test_compute_training_features_excludes_synthetic_images_from_statistics(task):
    network, variables = create_network(task, "resnet32", units=1)
    compute_features = jax.jit(network.compute_training_features)
    features, statistics = compute_features(KEY, variables, IMAGES, np.arange(6) < 4)
    expected = compute_features(KEY, variables, IMAGES[:4], np.ones(4, bool))
    chex.assert_trees_all_close((features[:4], statistics), expected, rtol=1e-7, atol=1e-5)
    assert np.any(statistics["batch_stats"]["norm"]["mean"])


def test_init_rejects_a_model_with_the_wrong_output_count():
    network = tasks.Network(models.create("mlp", num_classes=4), tasks.softmax(3))
    with pytest.raises(UsageError, match=r"must return 3 logits.*\(1, 3\).*got \(1, 4\)"):
        jax.eval_shape(lambda: network.init(KEY, (4, 4, 1)))


@pytest.mark.parametrize("shape", [(6, 4), (6, 3, 4)])
def test_network_returns_cached_features_unchanged(shape):
    network = tasks.Network(models.create("mlp", num_classes=3), tasks.softmax(3))
    features = np.ones(shape, np.float32)
    assert network.features({}, features) is features
    training_features, statistics = network.compute_training_features(
        KEY, {}, features, np.ones(6, bool)
    )
    assert training_features is features
    assert statistics == {}


def test_is_split_requires_both_features_and_head():
    class UnsplitModel(nn.Module):
        features: int = 8

    task = tasks.softmax(3)
    assert tasks.Network(models.create("mlp", num_classes=3), task).is_split
    assert not tasks.Network(UnsplitModel(), task).is_split
