import itertools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import icnjax
from icnjax.applications.search.controller import Architecture, Controller, SearchSpace
from icnjax.cli.main import main
from icnjax.errors import UsageError

STORED_SEARCH_DIRECTORY = Path(__file__).parents[1] / "stored/format1/search"


def compute_reward(layers):
    """Return the fraction of three independent criteria that a two-layer child satisfies."""
    first_layer, second_layer = layers
    criteria = [
        first_layer.startswith("5x"),
        second_layer.endswith("from 1"),
        " 48" in second_layer,
    ]
    return np.mean(criteria)


def make_search_config(child_count, **settings):
    config = icnjax.configs.defaults()
    config.search.update(children=child_count, depth=2, **settings)
    return config


def remove_durations(children):
    return [(child.by, child.layers, child.accuracy) for child in children]


def test_search_learns_reward_and_resumes_identically(tmp_path):
    def run_search(directory_name, child_count):
        config = make_search_config(child_count, learning_rate=0.02)
        workdir = tmp_path / directory_name
        return icnjax.search(config, workdir, reward=compute_reward, progress=False).children

    children = run_search("uninterrupted", 200)
    final_children = children[-80:]
    assert np.mean([child.accuracy for child in final_children if child.by == "controller"]) > 0.9
    assert np.mean([child.accuracy for child in final_children if child.by == "random"]) < 0.5

    run_search("resumed", 21)
    assert remove_durations(run_search("resumed", 60)) == remove_durations(children[:120])

    changed_config = make_search_config(60, learning_rate=0.02)
    changed_config.search.depth = 3
    with pytest.raises(UsageError, match=r"search\.depth changed"):
        icnjax.search(changed_config, tmp_path / "resumed", reward=compute_reward)


def test_controller_probabilities_sum_to_one_and_match_sample_frequencies():
    space = SearchSpace(depth=2, kernel_sizes=(1, 3), filter_counts=(8,))
    controller = Controller(space, hidden_size=4, learning_rate=0.1, baseline_decay=0.9)
    # Large weights make the distribution far from uniform.
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: rng.uniform(-2, 2, leaf.shape).astype(np.float32),
        jax.eval_shape(controller.init, jax.random.key(0)).params,
    )

    # Five bits define an architecture: four kernel sizes, and the connection of layer 2 to 1.
    all_bits = np.array(list(itertools.product((0, 1), repeat=5)))
    option_indices = np.zeros((32, 2, 3), int)
    option_indices[..., :2] = all_bits[:, :4].reshape(32, 2, 2)
    connections = np.zeros((32, 2, 2), bool)
    connections[:, 1, 0] = all_bits[:, 4]
    compute_log_probabilities = jax.jit(jax.vmap(controller.compute_log_probability, (None, 0)))
    architectures = Architecture(option_indices, connections)
    probabilities = np.exp(compute_log_probabilities(params, architectures))

    keys = jax.random.split(jax.random.key(1), 20_000)
    samples = jax.device_get(jax.vmap(controller.sample_architecture, (None, 0))(params, keys))
    sampled_bits = np.column_stack(
        [samples.option_indices[..., :2].reshape(-1, 4), samples.connections[:, 1, 0]]
    )
    sampled_indices = np.ravel_multi_index(sampled_bits.T, (2,) * 5)
    frequencies = np.bincount(sampled_indices, minlength=32) / len(keys)

    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    assert probabilities.max() > 2 / 32
    np.testing.assert_allclose(frequencies, probabilities, atol=0.01)


def test_winner_config_reproduces_child_accuracy(tmp_path):
    workdir = tmp_path / "search"
    overrides = [
        "data.source=digits",
        "data.train_size=600",
        "search.children=1",
        "search.depth=1",
        "search.random=false",
    ]
    options = [f"--config.{override}" for override in overrides]
    assert main(["search", f"--workdir={workdir}", *options]) == 0
    assert (workdir / "progress.png").exists()

    winner_config = icnjax.configs.get(workdir / "winner.py")
    summary = icnjax.train(winner_config, tmp_path / "run", progress=False)

    child_record = json.loads((workdir / "children.jsonl").read_text())
    assert summary["validation_accuracy"] == child_record["accuracy"]
    winner_config.rounds = 7
    assert winner_config.optimizer.cosine_rounds == 7


def test_search_rejects_changed_reward_function(tmp_path):
    def run_search(score):
        config = make_search_config(1)
        return icnjax.search(config, tmp_path, reward=lambda layers: score, progress=False)

    assert run_search(0.5) == run_search(0.5)
    with pytest.raises(UsageError, match=r"reward\.score changed"):
        run_search(0.25)


def test_format_1_search_resumes(tmp_path):
    workdir = shutil.copytree(STORED_SEARCH_DIRECTORY, tmp_path / "search")
    stored_children = (workdir / "children.jsonl").read_text()

    def compute_constant_reward(layers):
        return 0.5

    # The stored search identifies its reward function by this import path.
    compute_constant_reward.__module__ = "stored"
    compute_constant_reward.__qualname__ = "likeness"
    config = make_search_config(11, batch_size=4)

    result = icnjax.search(config, workdir, reward=compute_constant_reward, progress=False)

    assert len(result.children) == 22
    assert (workdir / "children.jsonl").read_text().startswith(stored_children)
