import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import icnjax
from icnjax.cli.main import main
from icnjax.errors import UsageError
from icnjax.pipeline.prediction import make_unique_stems


def test_predict_agrees_on_paths_and_arrays_and_flags_unseen_class(
    photos_run_directory, write_class_directories, tmp_path
):
    write_class_directories(tmp_path, 100, red=10, green=10, blue=10)
    classifier = icnjax.load(photos_run_directory)
    predictions = icnjax.predict(classifier, tmp_path)
    blue_predictions, known_predictions = predictions[:10], predictions[10:]
    assert [prediction.label for prediction in known_predictions] == ["green"] * 10 + ["red"] * 10
    assert [prediction.familiar for prediction in known_predictions].count(True) >= 18
    assert not any(prediction.familiar for prediction in blue_predictions)

    images = np.stack([Image.open(prediction.path) for prediction in predictions])
    expected = [prediction._replace(path=None) for prediction in predictions]
    assert icnjax.predict(classifier, images) == expected

    results = icnjax.evaluate(
        photos_run_directory,
        data=photos_run_directory.parent / "photos",
        unfamiliar=tmp_path / "blue",
    )
    assert results["familiar"] == results["unfamiliar_rejected"] == 1


def test_predict_rejects_unsupported_input_type(trained_run_directory):
    with pytest.raises(UsageError, match="inputs must be paths, arrays or Pillow images, got int"):
        icnjax.predict(trained_run_directory, [3])


def test_predict_command_continues_after_errors_escapes_text_and_never_overwrites(
    photos_run_directory, make_image, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    manifest_path = shutil.copytree(photos_run_directory, tmp_path / "run") / "run.json"
    manifest = json.loads(manifest_path.read_text())
    manifest_path.write_text(json.dumps(manifest | {"class_names": ["<b>", "=1+1"]}))
    make_image(101).save("=a,é.png")
    Path("corrupt.jpg").write_text("not an image")

    input_files = ["corrupt.jpg", "=a,é.png", "missing.png"]
    command = ["predict", "--workdir=run", *input_files, "--probabilities"]
    assert main(command) == 1
    stdout, stderr = capsys.readouterr()
    reader = csv.DictReader(io.StringIO(stdout))
    corrupt_row, valid_row, missing_row = reader
    assert reader.fieldnames == ["path", "label", "confidence", "familiar", "p(<b>)", "p(=1+1)"]
    assert valid_row["path"] == "'=a,é.png"
    assert valid_row["label"] == "'=1+1"
    assert valid_row["familiar"] == "true"
    assert valid_row["confidence"] == valid_row["p(=1+1)"]
    assert list(corrupt_row.values()) == ["corrupt.jpg", "", "", "", "", ""]
    assert missing_row["path"] == "missing.png"
    assert "corrupt.jpg" in stderr
    assert "missing.png" in stderr

    assert main([*command, "--out=corrupt.jpg"]) == 2
    assert Path("corrupt.jpg").read_text() == "not an image"
    assert "&lt;b&gt;" in icnjax.report("run").read_text()


def test_predict_works_without_calibration(trained_run_directory, digit_arrays, tmp_path, capsys):
    images = digit_arrays["test_images"][:50]
    labels = [prediction.label for prediction in icnjax.predict(trained_run_directory, images)]
    logits = icnjax.load(trained_run_directory).logits(images)
    assert labels == [str(index) for index in np.argmax(logits, -1).tolist()]

    Image.fromarray(images[0, ..., 0]).save(tmp_path / "digit.png")
    assert main(["predict", f"--workdir={trained_run_directory}", str(tmp_path)]) == 0
    stdout, stderr = capsys.readouterr()
    (row,) = csv.DictReader(io.StringIO(stdout))
    assert row["label"] == labels[0]
    assert "not calibrated" in stderr


def test_make_unique_stems_numbers_case_insensitive_duplicates():
    paths = [
        Path(name) for name in ("a.png", "x/A.png", "a-3.png", "y/a.jpg", "a-2.png", "{b}.png")
    ]
    assert make_unique_stems(paths) == ["a", "A-2", "a-3", "a-4", "a-2-2", "{b}"]
