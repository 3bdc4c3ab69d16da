"""Runs and exports in format 1. They represent users' files, so never regenerate them."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import stored_cases

import icnjax
from icnjax import methods
from icnjax.configs.serialization import deserialize_config
from icnjax.errors import UsageError
from icnjax.storage.run_manifest import RunManifest

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/format1"
UNFINISHED_DIRECTORY = STORED_DIRECTORY / "unfinished"
"""Runs that were interrupted within round 2."""


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", ["icn_cnn", "resnet32"])
def test_finished_run_loads_evaluates_reports_and_extends(tmp_path, digit_arrays, name):
    workdir = shutil.copytree(STORED_DIRECTORY / name, tmp_path / "run")
    expected = read_json(STORED_DIRECTORY / f"{name}.json")
    summary = read_json(workdir / "summary.json")
    images = digit_arrays["test_images"][:3].astype(np.float32) / 255

    classifier = icnjax.load(workdir)
    np.testing.assert_allclose(classifier.logits(images), expected["logits"], atol=1e-3)
    np.testing.assert_allclose(classifier.familiarity(images), expected["familiarity"], atol=1e-3)
    accuracy = icnjax.evaluate(workdir)["accuracy"]
    assert accuracy == pytest.approx(summary["test_accuracy"], abs=0.003)
    assert "Confusion matrix" in icnjax.report(workdir).read_text()

    settings = read_json(workdir / "config.json")
    assert icnjax.train(deserialize_config(settings), workdir) == summary

    settings["icn"]["grain"] = 0.0  # the expected loss was recorded without input noise
    (workdir / "config.json").write_text(json.dumps(settings))
    config = deserialize_config(settings)
    config.rounds += 1
    test_loss = icnjax.train(config, workdir)["test_loss"]
    assert test_loss == pytest.approx(expected["test_loss_after_another_round"], rel=0.02)


def test_finished_segmentation_run_loads_and_reports(tmp_path, digit_arrays):
    workdir = shutil.copytree(STORED_DIRECTORY / "unet", tmp_path / "run")
    logits = icnjax.load(workdir).logits(digit_arrays["test_images"][:1] / 255)
    expected_logits = read_json(STORED_DIRECTORY / "unet.json")["logits"]
    np.testing.assert_allclose(logits, expected_logits, atol=1e-3)
    assert "ink" in icnjax.report(workdir).read_text()


@pytest.mark.parametrize("name", ["icn_cnn", "unet"])
def test_stored_export_gives_recorded_outputs(digit_arrays, name):
    expected_logits = np.array(read_json(STORED_DIRECTORY / f"{name}.json")["logits"])
    exported = jax.export.deserialize(bytearray((STORED_DIRECTORY / f"{name}.jax").read_bytes()))
    outputs = exported.call(digit_arrays["test_images"][: len(expected_logits)])
    np.testing.assert_array_equal(outputs["label"], expected_logits.argmax(-1))
    if name == "unet":  # a segmenter has no temperature
        expected_probabilities = jax.nn.softmax(expected_logits)
        np.testing.assert_allclose(outputs["probabilities"], expected_probabilities, atol=1e-3)


@pytest.mark.parametrize("name", ["unet", *(f"unfinished/{case}" for case in stored_cases.CASES)])
def test_run_manifest_round_trips_stored_json(name):
    content = read_json(STORED_DIRECTORY / name / "run.json")
    assert RunManifest.from_json(content).to_json() == content


def test_run_manifest_parses_minimal_album_manifest():
    content = {
        "format_version": 1,
        "class_names": ["0", "1"],
        "image_shape": [224, 224, 3],
        "own": {"model": None},
    }
    expected = RunManifest(class_names=("0", "1"), image_shape=(224, 224, 3))
    assert RunManifest.from_json(content) == expected


@pytest.mark.usefixtures("skip_report")
@pytest.mark.parametrize("case", stored_cases.CASES)
def test_train_resumes_unfinished_run_with_same_result(case, tmp_path, digit_arrays, capsys):
    workdir = shutil.copytree(UNFINISHED_DIRECTORY / case, tmp_path / "run")
    arguments = stored_cases.make_train_arguments(case)
    icnjax.train(workdir=workdir, **arguments)
    assert "at step 72" in capsys.readouterr().err

    classifier = icnjax.load(workdir, model=arguments.get("model"))
    logits = classifier.logits(digit_arrays["test_images"][:3] / 255)
    expected_logits = read_json(UNFINISHED_DIRECTORY / "resumed_logits.json")[case]
    np.testing.assert_allclose(logits, expected_logits, atol=2e-3)


def test_train_rejects_changed_method_setting_of_unfinished_run(tmp_path):
    case = "chained_method_builtin_model"
    workdir = shutil.copytree(UNFINISHED_DIRECTORY / case, tmp_path / "run")
    arguments = stored_cases.make_train_arguments(case)
    arguments["method"] = methods.chain(
        methods.augment(padding=2, flip=False),
        stored_cases.make_scnn(),
        stored_cases.make_negatives(),
    )
    with pytest.raises(UsageError, match=r"method\.augment\.padding was 1 and is now 2"):
        icnjax.train(workdir=workdir, **arguments)
