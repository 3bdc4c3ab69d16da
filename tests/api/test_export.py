import json
from pathlib import Path

import numpy as np

import icnjax
from icnjax.cli.main import main

CALL_EXPORT_SCRIPT = """
import json, pathlib, sys

sys.modules["icnjax"] = sys.modules["flax"] = None  # makes importing them fail

import jax
import numpy as np

model = jax.export.deserialize(bytearray(pathlib.Path("model.jax").read_bytes()))
outputs = [model.call(images) for images in np.load("batches.npz").values()]
print(json.dumps(outputs, default=lambda array: array.tolist()))
"""


def test_export_runs_without_icnjax_and_matches_predict(
    photos_run_directory, make_image, tmp_path, run_python
):
    def make_batch(image_count, size):
        tints = ("red", "blue")
        return np.stack([make_image(seed, tints[seed % 2], size) for seed in range(image_count)])

    # 19 images need two internal batches, of which the second is padded.
    batches = {"wide": make_batch(19, (50, 31)), "small": make_batch(1, (9, 12))}
    np.savez(tmp_path / "batches.npz", **batches)
    command = ["export", f"--workdir={photos_run_directory}", f"--out={tmp_path}/model.jax"]
    assert main(command) == 0
    assert main(command) == 2
    exported_bytes = (tmp_path / "model.jax").read_bytes()
    assert b"export.py" not in exported_bytes
    assert bytes(Path(icnjax.__file__).parent) not in exported_bytes

    classifier = icnjax.load(photos_run_directory)
    batch_outputs = json.loads(run_python("-c", CALL_EXPORT_SCRIPT, cwd=tmp_path))
    for outputs, images in zip(batch_outputs, batches.values(), strict=True):
        expected = icnjax.predict(classifier, images)
        class_names = json.loads(bytes(outputs["class_names"]))
        labels = [class_names[index] for index in outputs["label"]]
        assert labels == [prediction.label for prediction in expected]
        assert outputs["familiar"] == [prediction.familiar for prediction in expected]
        expected_confidences = [prediction.confidence for prediction in expected]
        np.testing.assert_allclose(outputs["confidence"], expected_confidences, atol=1e-3)
