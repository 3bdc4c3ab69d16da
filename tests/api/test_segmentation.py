import csv
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image
from sklearn.metrics import average_precision_score

import icnjax
from icnjax.cli.main import main
from icnjax.errors import UsageError
from icnjax.pipeline.prediction import Segmentation

CLASS_COLORS = np.array([(40, 40, 200), (200, 50, 40), (50, 200, 60)])
IGNORE_LABEL = 255
TRAIN_SEEDS = range(20)
TEST_SEEDS = range(20, 24)
SMALL_RUN_FLAGS = [
    "--config.model.unet.widths=8",
    "--config.model.unet.stride=2",
    "--config.rounds=2",
    "--config.train.steps=60",
    "--config.optimizer.name=adamw",
    "--config.optimizer.learning_rate=0.03",
    "--config.precision=float32",
    "--config.method=scnn",
    "--config.scnn.operations=affine",
    "--config.data.image_size=16",
]


def make_image_and_mask(seed, grid_shape=(2, 2), cell_size=8):
    """Returns a noisy grid of cells, each in the color of its class, and its mask."""
    rng = np.random.default_rng(seed)
    mask = rng.integers(0, 3, grid_shape).repeat(cell_size, axis=0).repeat(cell_size, axis=1)
    image = CLASS_COLORS[mask] + rng.integers(-30, 30, (*mask.shape, 3))
    return image.astype(np.uint8), mask.astype(np.uint8)


def read_documented_code(language):
    """Returns the first code block of this language in docs/segmentation.md."""
    markdown = (Path(__file__).parents[2] / "docs/segmentation.md").read_text()
    return re.search(rf"```{language}\n(.*?)```", markdown, re.DOTALL)[1]


def read_documented_arguments(subcommand):
    """Returns the arguments of the documented `icnjax` command with this subcommand."""
    lines = read_documented_code("sh").replace("\\\n", "").splitlines()
    line = next(line for line in lines if line.startswith(f"icnjax {subcommand} "))
    return shlex.split(line.removeprefix("icnjax "), comments=True)


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """A directory with the `pairs` dataset that the documented commands use."""
    root = tmp_path_factory.mktemp("segmentation")
    for split, seeds in {"train": TRAIN_SEEDS, "test": TEST_SEEDS}.items():
        for seed in seeds:
            image, mask = make_image_and_mask(seed)
            mask[0] = IGNORE_LABEL
            for name, pixels in {"images": image, "masks": mask}.items():
                directory = root / "pairs" / split / name
                directory.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(directory / f"{seed}.png")
    return root


@pytest.fixture(scope="module")
def run_directory(project_directory):
    """A run of the documented train command, with a smaller network and schedule."""
    arguments = read_documented_arguments("train")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(project_directory)
        assert main([*arguments, *SMALL_RUN_FLAGS, "--config.data.classes=<b>,=1,c"]) == 0
    return project_directory / "runs/s"


@pytest.fixture(scope="module")
def segmenter(run_directory):
    return icnjax.load(run_directory)


def test_summary_matches_stored_network(project_directory, run_directory, segmenter):
    summary = json.loads((run_directory / "summary.json").read_text())
    images, masks = zip(*(make_image_and_mask(seed) for seed in TEST_SEEDS), strict=True)
    # The first row of each mask on disk is ignored.
    logits = np.asarray(segmenter.logits(np.stack(images) / 255))[:, 1:].reshape(-1, 3)
    labels = np.stack(masks)[:, 1:].ravel()
    expected_map = average_precision_score(np.eye(3)[labels], logits)
    assert summary["test_map"] == pytest.approx(expected_map, abs=1e-3)
    assert summary["test_accuracy"] > 0.9
    assert icnjax.evaluate(run_directory)["map"] == pytest.approx(summary["test_map"])
    results = icnjax.evaluate(run_directory, data=project_directory / "pairs/test")
    assert results["iou"] == summary["test_iou"]


def test_report_has_segmentation_sections_and_escapes_class_names(run_directory):
    html = (run_directory / "report.html").read_text()
    for text in ("Precision and recall", "prediction 4", "Hard versions", "Filter 8", "&lt;b&gt;"):
        assert text in html
    assert "</span><b>" not in html


@pytest.mark.parametrize(("cell_size", "scale"), [(8, 1), (24, 1 / 3), (4, 2)])
def test_segment_tiles_and_scales_image_of_any_size(segmenter, cell_size, scale):
    image, mask = make_image_and_mask(0, grid_shape=(5, 7), cell_size=cell_size)
    (segmentation,) = icnjax.segment(segmenter, image[:-1, :-3], scale=scale)
    assert (segmentation.labels == mask[:-1, :-3]).mean() > 0.85


def test_predict_command_writes_masks_and_overlays_without_overwriting(
    run_directory, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run_directory, "runs/s")
    image, mask = make_image_and_mask(1, grid_shape=(2, 3), cell_size=16)
    Path("street/b").mkdir(parents=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate 90 degrees clockwise for display
    Image.fromarray(image).save("street/a.bmp")
    Image.fromarray(mask).save("street/a.png")
    Image.fromarray(np.rot90(image)).save("street/b/A.png", exif=exif)
    Path("street/c.jpg").write_text("not an image")

    arguments = read_documented_arguments("predict")
    assert main(arguments) == 1
    stdout, stderr = capsys.readouterr()
    header, *rows = csv.reader(io.StringIO(stdout))
    assert header[3:6] == ["scale", "share(<b>)", "share(=1)"]
    mask_paths = [mask_path for _, mask_path, *_ in rows]
    overlay_paths = [overlay_path for _, _, overlay_path, *_ in rows]
    assert mask_paths == ["masks/a_mask.png", "masks/A-2_mask.png", ""]
    assert "c.jpg" in stderr
    assert Path(mask_paths[0]).read_bytes() == Path(mask_paths[1]).read_bytes()
    assert (np.asarray(Image.open(mask_paths[0])) == mask).mean() > 0.85
    assert Image.open(overlay_paths[0]).size == (48, 32)

    assert main(arguments) == 2
    assert "--overwrite" in capsys.readouterr().err


def test_documented_python_example_segments_image(run_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run_directory, "runs/s")
    image, mask = make_image_and_mask(1, grid_shape=(2, 3), cell_size=16)
    Path("street").mkdir()
    Image.fromarray(image).save("street/a.jpg")
    namespace = {}
    exec(read_documented_code("python"), namespace)
    (segmentation,) = [value for value in namespace.values() if isinstance(value, Segmentation)]
    assert segmentation.labels.shape == mask.shape


def test_export_matches_segmenter(run_directory, segmenter, tmp_path):
    path = icnjax.export(run_directory, tmp_path / "model.jax")
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    image, _ = make_image_and_mask(3)
    images = image[None]
    expected = jax.nn.softmax(segmenter.logits(images / 255))
    np.testing.assert_allclose(exported.call(images)["probabilities"], expected, atol=1e-4)


def test_sample_and_predict_reject_segmentation_run(run_directory):
    image, _ = make_image_and_mask(0)
    with pytest.raises(UsageError, match="needs a classifier"):
        icnjax.sample(run_directory)
    with pytest.raises(UsageError, match="needs a classifier"):
        icnjax.predict(run_directory, image)


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("method=icn", "one label for each image"),
        ("model.name=mlp", "3 logits for each pixel"),
        ("segmentation.loss=dise", "Did you mean 'dice'"),
        ("data.folds=5", "data.folds must be 0"),
        ("data.source=facade", "never downloaded"),
        ("task=softmax", "With task=softmax, augment.crop must be 0"),
    ],
)
def test_train_rejects_invalid_segmentation_config_before_writing(
    project_directory, tmp_path, capsys, override, expected_message
):
    arguments = [
        "train",
        "--config=facade",
        f"--workdir={tmp_path / 'run'}",
        *SMALL_RUN_FLAGS,
        f"--config.{override}",
    ]
    if not override.startswith("data.source"):
        arguments.append(f"--config.data.source={project_directory / 'pairs'}")
    assert main(arguments) == 2
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
