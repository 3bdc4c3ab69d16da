"""Runs of the `photos` preset: cross-validation, class balance, streaming and fine-tuning."""

import json

import numpy as np
import pytest

import icnjax
from icnjax.data import LabeledImages
from icnjax.data.images import lazy_array
from icnjax.training.data_loader import DataLoader

SMALL_MLP_OVERRIDES = (
    "model.name=mlp",
    "model.mlp.widths=16",
    "optimizer.name=adamw",
    "data.image_size=4",
)


def test_train_cross_validates_small_dataset_and_then_uses_all_images(photos_run_directory):
    held_out = json.loads((photos_run_directory / "summary.json").read_text())["held_out"]
    assert held_out["by"] == "cross-validation"
    assert held_out["images"] == 20
    assert held_out["accuracy"] == 1
    assert held_out["interval"] == pytest.approx([0.839, 1], abs=1e-3)
    assert len(icnjax.load(photos_run_directory).learned.reference) == 20

    html = (photos_run_directory / "report.html").read_text()
    assert "Network inputs" in html
    assert "(10 of 10)" in html
    assert str(photos_run_directory.parents[1]) not in html


@pytest.mark.usefixtures("skip_report")
def test_cross_validation_is_at_chance_on_random_labels(make_small_photos_config, tmp_path):
    images = np.random.default_rng(0).random((40, 4, 4, 3))
    labels = np.arange(40) % 2
    # Each image appears twice, and its duplicate must not leak its label into another fold.
    data = {"images": np.concatenate([images, images]), "labels": np.concatenate([labels, labels])}
    config = make_small_photos_config(
        "", *SMALL_MLP_OVERRIDES, "method=plain", "train.min_steps=100"
    )
    summary = icnjax.train(config, tmp_path, data=data, progress=False)
    assert icnjax.evaluate(tmp_path, data=data)["accuracy"] > 0.95
    assert summary["held_out"]["accuracy"] < 0.7
    predictions = icnjax.predict(tmp_path, data["images"])
    assert np.mean([prediction.confidence for prediction in predictions]) < 0.75


@pytest.mark.usefixtures("skip_report")
def test_balanced_training_raises_recall_of_rare_class(make_small_photos_config, tmp_path):
    rng = np.random.default_rng(0)

    def sample_single_pixel_images(labels):
        intensities = 0.45 + 0.1 * labels + rng.normal(0, 0.1, len(labels))
        return intensities.clip(0, 1)[:, None, None]

    train_labels = np.repeat([1, 0], [100, 1000])
    test_labels = np.arange(1000) % 2
    data = {
        "images": sample_single_pixel_images(train_labels),
        "labels": train_labels,
        "test_images": sample_single_pixel_images(test_labels),
        "test_labels": test_labels,
    }

    def measure_rare_class_recall(balance):
        config = make_small_photos_config(
            "", *SMALL_MLP_OVERRIDES, "method=plain", "data.image_size=none"
        )
        config.train.balance = balance
        workdir = tmp_path / f"balance_{balance}"
        icnjax.train(config, workdir, data=data, progress=False)
        return icnjax.evaluate(workdir, data=data)["classes"]["1"]["recall"]

    assert measure_rare_class_recall(balance=False) < 0.3
    assert 0.55 < measure_rare_class_recall(balance=True) < 0.85


def test_data_loader_shards_cover_every_image_once(tmp_path, write_class_directories, monkeypatch):
    monkeypatch.setattr(lazy_array, "MAX_CACHED_BYTES", 16 * 8 * 8 * 3)
    source = write_class_directories(tmp_path, red=18, green=6)
    train = icnjax.data.load(source, image_size=8).train
    loader = DataLoader(train, seed=0, batch_size=4, balance=False)

    examples = []
    for step in range(6):
        inputs = loader.load_inputs(step)
        batch_indices, _ = loader.get_step_indices(step)
        assert len(inputs.images) == 8
        images, labels = np.asarray(inputs.images), np.asarray(inputs.labels)
        examples += [(bytes(images[index]), int(labels[index])) for index in batch_indices[0]]
    expected = zip(map(bytes, np.asarray(train.images)), train.labels, strict=True)
    assert sorted(examples) == sorted(expected)


def test_data_loader_balances_classes():
    labels = np.repeat([1, 0], [10, 100]).astype(np.int32)
    train = LabeledImages(np.zeros((110, 1, 1, 1)), labels, class_names=("a", "b"))
    batch_indices, _ = DataLoader(train, seed=0, batch_size=8, balance=True).get_step_indices(0)
    assert labels[batch_indices].mean() == 0.5


@pytest.mark.usefixtures("skip_report")
def test_streamed_run_resumes_exactly(
    make_small_photos_config, write_class_directories, tmp_path, monkeypatch, assert_same_classifier
):
    monkeypatch.setattr(lazy_array, "MAX_CACHED_BYTES", 40 * 4 * 4 * 3)
    source = write_class_directories(tmp_path / "images", red=40, green=20)
    overrides = ("method=splice", "data.train_size=50", "data.folds=2", "train.steps=5")

    def train(name, rounds):
        config = make_small_photos_config(source, *SMALL_MLP_OVERRIDES, *overrides)
        config.rounds = rounds
        config.optimizer.cosine_rounds = 3
        return icnjax.train(config, tmp_path / name)

    train("uninterrupted", rounds=2)
    train("resumed", rounds=1)
    summary = train("resumed", rounds=2)
    assert_same_classifier(tmp_path / "uninterrupted", tmp_path / "resumed")
    assert summary["test_accuracy"] == icnjax.evaluate(tmp_path / "resumed")["accuracy"] == 1


def test_pixel_methods_fine_tune_only_last_stage(
    photos_run_directory, make_small_photos_config, tmp_path
):
    source = photos_run_directory.parent / "photos"
    config = make_small_photos_config(
        source,
        "method=scnn+icn+clonal",
        "scnn.operations=contrast",
        "icn.max_steps=2",
        "model.pretrained_resnet18.tuned_stages=1",
        "data.folds=0",
        "rounds=2",
        "train.steps=10",
    )
    icnjax.train(config, tmp_path, progress=False)

    tuned = icnjax.load(tmp_path).learned.variables
    pretrained = icnjax.load(photos_run_directory).learned.variables["frozen"]
    np.testing.assert_array_equal(tuned["frozen"]["stem"]["kernel"], pretrained["stem"]["kernel"])
    tuned_kernel = np.asarray(tuned["params"]["stage1_unit0"]["conv0"]["kernel"])
    pretrained_kernel = np.asarray(pretrained["stage1_unit0"]["conv0"]["kernel"])
    assert np.abs(tuned_kernel - pretrained_kernel).max() > 1e-5
    assert icnjax.evaluate(tmp_path, data=source)["accuracy"] > 0.9
