import collections
import json
import shutil

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import icnjax
from icnjax.configs.overrides import apply_override
from icnjax.data.catalog.tfds import read_tfrecords
from icnjax.errors import DivergenceError
from icnjax.methods import Method
from icnjax.storage.run_directory import RunDirectory
from icnjax.training.step import StepFunctions


def read_summary(workdir):
    return json.loads((workdir / "summary.json").read_text())


def test_train_extends_moved_run_with_same_result_as_uninterrupted_run(
    make_small_config,
    one_round_directory,
    trained_run_directory,
    tmp_path,
    assert_same_classifier,
    history,
):
    workdir = shutil.copytree(one_round_directory, tmp_path / "run")
    assert icnjax.train(make_small_config(), workdir)["rounds"] == 3
    assert_same_classifier(workdir, trained_run_directory)
    assert history(workdir) == history(trained_run_directory)


def test_train_compiles_only_in_first_round(make_small_config, tmp_path, monkeypatch):
    chex.clear_trace_counter()
    for name in ("run_steps", "refresh"):
        traced_once = chex.assert_max_traces(getattr(StepFunctions, name), n=1)
        monkeypatch.setattr(StepFunctions, name, traced_once)
    # The ring buffer fills and wraps around, and the last call of each round has fewer steps.
    config = make_small_config(
        "rounds=4", "method=icn+augment", "train.epochs=9", "data.validation_fraction=0.2"
    )
    icnjax.train(config, tmp_path)
    history = RunDirectory(tmp_path).read_history()
    assert [metrics["pool_size"] for metrics in history] == [20, 40, 50, 50]
    assert [metrics["compile_seconds"] > 0 for metrics in history] == [True, False, False, False]


def test_train_is_independent_of_test_split(
    make_small_config, digit_arrays, tmp_path, assert_same_classifier, history
):
    config = make_small_config("data.validation_fraction=0.2", "train.patience=1")
    modified_arrays = digit_arrays | {
        "test_images": 255 - digit_arrays["test_images"][:99],
        "test_labels": np.arange(99) % 7,
    }
    original_summary = icnjax.train(config, tmp_path / "original", data=digit_arrays)
    modified_summary = icnjax.train(config, tmp_path / "modified", data=modified_arrays)
    assert original_summary["test_accuracy"] > 0.7 > modified_summary["test_accuracy"]
    assert_same_classifier(tmp_path / "original", tmp_path / "modified")
    assert history(tmp_path / "original") == history(tmp_path / "modified")


def test_early_stopping_keeps_best_round(
    make_small_config, tmp_path, assert_same_classifier, history
):
    def train_plain(workdir, *overrides):
        config = make_small_config("method=plain", "data.validation_fraction=0.2", *overrides)
        return icnjax.train(config, workdir)

    workdir, reference_directory = tmp_path / "run", tmp_path / "reference"
    summary = train_plain(workdir, "rounds=60", "train.patience=2")
    best_round = summary["kept_round"]
    assert summary["rounds"] == best_round + 2 < 60
    best_accuracy = max(metrics["validation_accuracy"] for metrics in history(workdir))
    assert summary["validation_accuracy"] == best_accuracy

    train_plain(reference_directory, f"rounds={best_round}")
    assert_same_classifier(workdir, reference_directory)

    resumed_summary = train_plain(workdir, "rounds=70", "train.patience=2")
    assert resumed_summary["rounds"] == summary["rounds"]
    assert_same_classifier(workdir, reference_directory)


def test_train_restarts_diverged_round_with_smaller_steps(
    make_small_config, tmp_path, capsys, history
):
    def add_unstable_loss(key, state, context, loss, logits, batch):
        """Lower the mean bias by 0.01 per step. The loss is NaN below -0.45, in round 2."""
        distance = -context.variables["params"]["logits"]["bias"].mean()
        return loss - distance + jnp.where(distance > 0.45, jnp.nan, 0), state

    config = make_small_config(
        "rounds=2", "optimizer.name=sgd", "optimizer.momentum=0", "optimizer.clip_norm=0"
    )
    config.optimizer.update(learning_rate=0.1, cosine_rounds=0, weight_decay=0.0)
    method = Method("unstable", adjust_loss=add_unstable_loss)
    summary = icnjax.train(config, tmp_path, method=method)
    assert [metrics["retries"] for metrics in history(tmp_path)] == [0, 2]
    bias = icnjax.load(tmp_path).learned.variables["params"]["logits"]["bias"]
    assert -bias.mean() == pytest.approx(32 * 0.01 * (1 + 0.25), abs=1e-4)
    assert "diverged 2 times" in summary["warnings"][-1]
    assert "In round 2, loss became nan" in capsys.readouterr().err


def test_train_raises_with_cause_after_max_retries(make_small_config, tmp_path):
    config = make_small_config(
        "method=plain",
        "optimizer.learning_rate=1e9",
        "optimizer.clip_norm=0",
        "train.max_retries=2",
    )
    with pytest.raises(DivergenceError, match=r"round 1: .*loss.* after 2 retries"):
        icnjax.train(config, tmp_path)
    assert not (tmp_path / "summary.json").exists()
    assert "has not finished" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("overrides", "expected_warning"),
    [
        ("icn.max_steps=1", "Synthesis has stalled"),
        ("method=plain rounds=1 optimizer.learning_rate=1e-9", "not learned"),
    ],
)
def test_train_warns_about_stalled_run(
    make_small_config, trained_run_directory, tmp_path, capsys, overrides, expected_warning
):
    summary = icnjax.train(make_small_config(*overrides.split()), tmp_path, progress=False)
    assert expected_warning in " ".join(summary["warnings"])
    assert expected_warning in capsys.readouterr().err
    assert expected_warning in (tmp_path / "report.html").read_text()
    assert read_summary(trained_run_directory)["warnings"] == []


def test_train_writes_metrics_to_tensorboard(trained_run_directory, history):
    (event_path,) = (trained_run_directory / "events").iterdir()
    values_by_tag = collections.defaultdict(list)
    for record in read_tfrecords(event_path):
        for value in Event.FromString(record).summary.value:
            values_by_tag[value.tag].append(value.simple_value)
    for name in ("loss", "chain_success", "chain_steps", "real_logit", "synthetic_logit"):
        expected = [metrics[name] for metrics in history(trained_run_directory)]
        assert values_by_tag[name] == pytest.approx(expected)


def test_train_on_four_devices_matches_one_device(
    tmp_path, run_python, assert_same_classifier, history
):
    overrides = {
        "rounds": "1",
        "precision": "float32",
        "train.epochs": "0.15",
        "optimizer.name": "sgd",
        "model.name": "resnet32",
        "model.resnet32.widths": "4,8",
        "model.resnet32.units": "1",
        "icn.max_steps": "3",
        "icn.chains": "30",
        "icn.sampler": "langevin",
        "icn.grain": "0",  # Each device would sample different input noise.
    }
    single_directory, parallel_directory = tmp_path / "one_device", tmp_path / "four_devices"
    config = icnjax.configs.get("digits")
    for field, value in overrides.items():
        apply_override(config, field, value)
    single_summary = icnjax.train(config, single_directory, progress=False)
    flags = [f"--config.{field}={value}" for field, value in overrides.items()]
    command = ["-m", "icnjax", "train", "--config=digits", f"--workdir={parallel_directory}"]
    run_python(*command, *flags, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    parallel_summary = read_summary(parallel_directory)

    assert len(single_summary["devices"]) == 1
    assert len(parallel_summary["devices"]) == 4
    assert parallel_summary["test_loss"] == pytest.approx(single_summary["test_loss"], abs=1e-4)
    assert_same_classifier(single_directory, parallel_directory, atol=1e-4)
    (single_metrics,), (parallel_metrics,) = history(single_directory), history(parallel_directory)
    assert parallel_metrics == pytest.approx(single_metrics, abs=1e-3)
