import base64
import io
import json
import shutil
from html.parser import HTMLParser

import jax
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix

import icnjax
from icnjax.errors import UsageError
from icnjax.reporting.run_report import build_run_sections
from icnjax.storage.run_directory import RunDirectory
from icnjax.training.artifacts import extract_first_layer_filters

PNG_URI_PREFIX = "data:image/png;base64,"
MARKUP_CLASS_NAMES = ["<script>alert(1)</script>", '"><b>', "$\\frac$", "猫 & é"]


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("private_directory")


@pytest.fixture(scope="module")
def custom_data_report(make_small_config, digit_arrays, source_directory):
    """The report of a run on 40 classes, with markup in its names and absolute data paths."""
    class_names = np.array([*MARKUP_CLASS_NAMES, *(f"class {index}" for index in range(36))])
    arrays = dict(digit_arrays)
    for key in ("labels", "test_labels"):
        subclasses = np.arange(len(arrays[key])) % 4
        arrays[key] = class_names[arrays[key] + 10 * subclasses]
    np.savez(source_directory / "<i>.npz", **arrays)
    np.savez(source_directory / "inverted.npz", images=255 - arrays["images"][:50])
    config = make_small_config(
        "method=negatives",
        "rounds=1",
        f"data.source={source_directory}/<i>.npz",
        f"negatives.source={source_directory}/inverted.npz",
    )
    icnjax.train(config, source_directory / "<u>run", progress=False)
    return source_directory / "<u>run/report.html"


def test_report_is_complete_and_self_contained(trained_run_directory):
    page = ParsedPage(trained_run_directory / "report.html")
    for heading in (
        "Training curves",
        "Pseudo-negatives",
        "round 3",
        "Confusion matrix",
        "Largest errors",
    ):
        assert heading in page.text
    assert all(url.startswith("data:") for url in page.urls)
    image_sizes = [
        Image.open(io.BytesIO(base64.b64decode(url.removeprefix(PNG_URI_PREFIX)))).size
        for url in page.urls
        if url.startswith(PNG_URI_PREFIX)
    ]
    # 20 images each for the real row, the three rounds and the errors, and 32 filters.
    assert image_sizes.count((8, 8)) == 20 * 5 + 32


def test_build_run_sections_matches_classifier_predictions(trained_run_directory, digit_arrays):
    labels = digit_arrays["test_labels"]
    logits = np.asarray(icnjax.load(trained_run_directory).logits(digit_arrays["test_images"]))
    test_result = build_run_sections(RunDirectory(trained_run_directory)).results[0]
    assert test_result.confusion_matrix == confusion_matrix(labels, logits.argmax(-1)).tolist()
    error_margins = logits.max(-1) - logits[np.arange(len(labels)), labels]
    assert test_result.misclassifications[0].name == f"Image {error_margins.argmax()}"


def test_report_escapes_user_text(custom_data_report):
    page = ParsedPage(custom_data_report)
    assert not page.tags & {"script", "i", "u"}
    for name in [*MARKUP_CLASS_NAMES, "class 0", "<i>.npz", "<u>run"]:
        assert name in page.text


def test_report_redacts_data_and_negatives_paths(custom_data_report, source_directory):
    html = custom_data_report.read_text()
    assert "inverted.npz" in html
    assert source_directory.name not in html


def test_report_lists_confusions_for_many_classes(custom_data_report):
    text = ParsedPage(custom_data_report).text
    assert "Most common confusions" in text
    assert "Confusion matrix" not in text


@pytest.mark.parametrize(
    ("source", "expected"),
    [("/data/alice/x.npz", "x.npz"), ("~/alice/x.npz", "x.npz"), ("tfds:a/b", "tfds:a/b")],
)
def test_build_run_sections_redacts_only_paths(trained_run_directory, tmp_path, source, expected):
    workdir = shutil.copytree(trained_run_directory, tmp_path / "run")
    config = json.loads((workdir / "config.json").read_text())
    config["negatives"]["source"] = source
    (workdir / "config.json").write_text(json.dumps(config))
    assert build_run_sections(RunDirectory(workdir)).config["negatives"]["source"] == expected


def test_report_compares_finished_and_unfinished_runs(trained_run_directory, tmp_path):
    unfinished_directory = shutil.copytree(trained_run_directory, tmp_path / "unfinished")
    (unfinished_directory / "summary.json").unlink()
    path = icnjax.report(unfinished_directory, trained_run_directory)
    assert path == unfinished_directory / "comparison.html"
    text = ParsedPage(path).text
    assert text.count("Pseudo-negatives") == 2
    assert text.count("Confusion matrix") == 1
    assert text.count("has not finished") == 1


def test_report_replaces_only_its_unedited_page(trained_run_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("icnjax.reporting.plots.plot_training_curves", lambda histories: {})
    path = tmp_path / "page.html"
    for _ in range(2):
        page = icnjax.report(trained_run_directory, out=path).read_bytes()

    for user_content in (page.replace(b"<body>", b"<body>My notes."), b""):
        path.write_bytes(user_content)
        with pytest.raises(UsageError, match="--overwrite"):
            icnjax.report(trained_run_directory, out=path)
        assert path.read_bytes() == user_content

    assert icnjax.report(trained_run_directory, out=path, overwrite=True).read_bytes() == page


def test_report_rejects_output_without_html_suffix(tmp_path):
    with pytest.raises(UsageError, match=r"must end in \.html or \.htm, got .*report\.pdf"):
        icnjax.report(tmp_path, out=tmp_path / "report.pdf")


@pytest.mark.parametrize(
    ("model_name", "model_options", "layer_name", "task_name"),
    [
        ("resnet18", {"widths": (4,), "units": 1}, "stem", "softmax"),
        ("mlp", {"widths": (4,)}, "layer0", "one_vs_all"),
    ],
)
def test_extract_first_layer_filters_rescales_kernel(
    model_name, model_options, layer_name, task_name
):
    image_shape = (3, 3, 2)
    task = icnjax.tasks.TASKS[task_name](3)
    model = icnjax.models.create(model_name, num_classes=task.output_count, **model_options)
    network = icnjax.tasks.Network(model, task)
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), image_shape))
    rng = np.random.default_rng(0)
    variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(leaf.dtype), shapes)
    # With one network for each class, the first 18 weights belong to the first network.
    weights = variables["params"][layer_name]["kernel"][..., 1].ravel()[:18].reshape(image_shape)
    expected = 127.5 * (1 + weights / np.abs(weights).max())

    filters = extract_first_layer_filters(network, variables, image_shape)

    assert len(filters) == 4
    np.testing.assert_allclose(filters[1], expected, atol=0.51)
