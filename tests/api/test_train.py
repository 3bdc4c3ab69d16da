import json
import shutil

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import icnjax
from icnjax.errors import UsageError
from icnjax.methods import Method
from icnjax.storage.run_directory import RunDirectory


@pytest.mark.parametrize(
    "overrides",
    [
        "method=plain",
        "method=smooth",
        "method=noise",
        "method=augment rounds=3 train.epochs=20 optimizer.cosine_rounds=5",
        "task=binary data.classes=3,8 data.train_size=100 icn.start=chains",
        "task=one_vs_all model.name=icn_cnn model.icn_cnn.widths=8,8 icn.start=noise",
        pytest.param(
            "model.name=resnet32 model.resnet32.widths=8,16 model.resnet32.units=1 "
            "precision=bfloat16 icn.max_steps=5",
            id="resnet32 in bfloat16",
        ),
    ],
)
def test_train_learns_digits(make_small_config, tmp_path, overrides):
    summary = icnjax.train(make_small_config(*overrides.split()), tmp_path)
    assert summary["test_accuracy"] > 0.75
    assert summary["warnings"] == []
    assert icnjax.evaluate(tmp_path)["accuracy"] == summary["test_accuracy"]


def test_icn_tightens_toy_decision_boundary(tmp_path):
    def measure_positive_area(round_number):
        logits = np.load(tmp_path / f"pictures/round_{round_number}.npz")["boundary"]
        return (logits[..., 1] > 0).mean()

    assert icnjax.train(icnjax.configs.get("toy"), tmp_path)["test_accuracy"] > 0.95
    assert measure_positive_area(12) < 0.4 * measure_positive_area(1)


@pytest.mark.parametrize("overrides", ["", "icn.slots=7 train.checkpoint_seconds=1"])
def test_train_leaves_finished_run_unchanged(
    make_small_config, trained_run_directory, read_directory_contents, overrides
):
    contents = read_directory_contents(trained_run_directory)
    summary = icnjax.train(make_small_config(*overrides.split()), trained_run_directory)
    assert summary == json.loads((trained_run_directory / "summary.json").read_text())
    assert read_directory_contents(trained_run_directory) == contents


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("icn.alpha=0.123", r"icn\.alpha was .* and is now 0\.123"),
        ("seed=1", "seed was 0"),
        ("rounds=2", "already has 3 rounds"),
        ("data.source=toy", "the data has changed"),
    ],
)
def test_train_rejects_different_run_in_used_directory(
    make_small_config, trained_run_directory, read_directory_contents, override, expected_message
):
    contents = read_directory_contents(trained_run_directory)
    with pytest.raises(UsageError, match=expected_message):
        icnjax.train(make_small_config(override), trained_run_directory)
    assert read_directory_contents(trained_run_directory) == contents


def test_train_accepts_moved_data_file_but_not_changed_data(
    make_small_config, digit_arrays, tmp_path
):
    def train(source):
        config = make_small_config("method=plain", "rounds=1", f"data.source={source}")
        return icnjax.train(config, tmp_path / "run")

    images, labels = digit_arrays["images"], digit_arrays["labels"]
    np.savez(tmp_path / "original.npz", images=images, labels=labels)
    summary = train(tmp_path / "original.npz")
    assert summary["test_accuracy"] is None

    moved_path = shutil.move(tmp_path / "original.npz", tmp_path / "moved.npz")
    assert train(moved_path) == summary

    np.savez(moved_path, images=images // 2, labels=labels)
    with pytest.raises(UsageError, match="data has changed"):
        train(moved_path)


def test_train_rejects_directory_with_other_files(
    make_small_config, tmp_path, read_directory_contents
):
    (tmp_path / "config.json").write_text("user data")
    with pytest.raises(UsageError, match="holds other files"):
        icnjax.train(make_small_config("method=plain"), tmp_path)
    assert read_directory_contents(tmp_path) == {tmp_path / "config.json": b"user data"}


def test_train_rejects_locked_directory(make_small_config, tmp_path):
    with RunDirectory(tmp_path).acquire_lock(), pytest.raises(UsageError, match="Another trainer"):
        icnjax.train(make_small_config("method=plain"), tmp_path)


class CustomModel(nn.Module):
    width: int = 32

    @nn.compact
    def __call__(self, images, *, train):
        x = nn.Dense(self.width)(images.reshape(len(images), -1))
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
        x = nn.Dropout(0.1, deterministic=not train)(nn.relu(x))
        return nn.Dense(10)(x)


def test_custom_model_trains_and_must_match_on_load_and_resume(make_small_config, tmp_path):
    summary = icnjax.train(make_small_config(), tmp_path, model=CustomModel())
    assert summary["test_accuracy"] > 0.75
    assert icnjax.evaluate(tmp_path, model=CustomModel())["accuracy"] == summary["test_accuracy"]
    with pytest.raises(UsageError, match=r"custom model \(.*CustomModel\)"):
        icnjax.load(tmp_path)
    with pytest.raises(UsageError, match="width"):
        icnjax.load(tmp_path, model=CustomModel(width=8))
    with pytest.raises(UsageError, match=r"model\.width was 32"):
        icnjax.train(make_small_config(), tmp_path, model=CustomModel(width=8))


@pytest.mark.usefixtures("skip_report")
def test_custom_method_extends_batch_and_keeps_state_on_resume(make_small_config, tmp_path):
    def duplicate_features(key, example_count, context, features, batch):
        return jnp.concatenate([features, 1.1 * features]), batch.extend(batch), example_count

    def count_examples(key, example_count, context, loss, logits, batch):
        return loss, example_count + len(logits)

    def log_example_count(key, example_count, context):
        return example_count, {"example_count": example_count}

    method = Method(
        "duplicate",
        init=lambda key, context: jnp.int32(0),
        transform_features=duplicate_features,
        adjust_loss=count_examples,
        refresh=log_example_count,
    )
    icnjax.train(make_small_config("rounds=1"), tmp_path, method=method)
    assert icnjax.train(make_small_config(), tmp_path, method=method)["test_accuracy"] > 0.75
    history = RunDirectory(tmp_path).read_history()
    assert [metrics["example_count"] for metrics in history] == [2048, 4096, 6144]
    with pytest.raises(UsageError, match="different run"):
        icnjax.train(make_small_config(), tmp_path)
    with pytest.raises(UsageError, match=r"model with .features."):
        icnjax.train(make_small_config(), tmp_path / "other", method=method, model=CustomModel())


@pytest.mark.usefixtures("skip_report")
@pytest.mark.parametrize("by_class", [False, True])
def test_negatives_method_learns_to_reject_fixed_images(
    make_small_config, digit_arrays, tmp_path, by_class
):
    arrays = {"images": 255 - digit_arrays["images"][:100]}
    if by_class:
        arrays["labels"] = np.full(100, 7)
    np.savez(tmp_path / "negatives.npz", **arrays)
    config = make_small_config("method=negatives", f"negatives.source={tmp_path}/negatives.npz")
    config.negatives.by_class = by_class
    assert icnjax.train(config, tmp_path / "run")["test_accuracy"] > 0.8

    logits = np.asarray(icnjax.load(tmp_path / "run").logits(arrays["images"]))
    is_rejected_by_class = (logits < 0).mean(axis=0) > 0.95
    assert is_rejected_by_class[7]
    assert is_rejected_by_class.all() == (not by_class)
