"""Run the examples in the README and the manual, and check their links and the API reference."""

import annotationlib
import ast
import copy
import functools
import importlib
import inspect
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from flax import linen as nn

import icnjax
from icnjax.cli.main import main
from icnjax.configs.presets import digits, photos

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


def read_code_blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(), re.DOTALL)


def read_code(page_name, language):
    """Join all code blocks of one language in a page of the manual."""
    return "\n\n".join(read_code_blocks(DOCS / page_name, language))


def read_prose(path):
    """Read a Markdown file without its code blocks."""
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def read_anchors(path):
    """Compute the anchor that GitHub gives to each heading of a Markdown file."""
    headings = re.findall(r"^#+ (.+)$", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def read_api_entries():
    """Map each module in api.md to the name and parameter list, if any, of each of its rows."""
    entries = {}
    sections = re.split(r"^#+ `([\w.]+)`$", (DOCS / "api.md").read_text(), flags=re.MULTILINE)
    for module_name, section in zip(sections[1::2], sections[2::2], strict=True):
        entries[module_name] = dict(
            re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", section, re.MULTILINE)
        )
    return entries


def parse_signature(parameter_list):
    namespace = {}
    exec(f"def function{parameter_list}: pass", namespace)
    return inspect.signature(namespace["function"])


def describe_default(value):
    """Return a default that can be written as a literal, and `...` for any other."""
    if value is inspect.Parameter.empty:
        return value
    try:
        return ast.literal_eval(repr(value))
    except ValueError, SyntaxError:
        return ...


def describe_parameters(signature, ignored_names=()):
    return [
        (parameter.name, parameter.kind, describe_default(parameter.default))
        for parameter in signature.parameters.values()
        if parameter.name not in ignored_names
    ]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(path):
    broken_links = []
    for link in re.findall(r"\]\(([^)]+)\)", read_prose(path)):
        if "://" in link:
            continue
        relative_path, _, anchor = link.partition("#")
        target_path = path.parent / relative_path if relative_path else path
        if not target_path.exists() or (anchor and anchor not in read_anchors(target_path)):
            broken_links.append(link)
    assert broken_links == []


def test_readme_links_to_every_page():
    links = set(re.findall(r"\]\((docs/[^)#]+)\)", read_prose(ROOT / "README.md")))
    assert links == {path.relative_to(ROOT).as_posix() for path in DOCS.rglob("*.md")}


def test_api_reference_lists_every_exported_name():
    entries = read_api_entries()
    missing_names = []
    for module_name, rows in entries.items():
        for name in getattr(importlib.import_module(module_name), "__all__", ()):
            qualified_name = f"{module_name}.{name}"
            if name not in rows and qualified_name not in entries:  # a module gets a section
                missing_names.append(qualified_name)
    assert "icnjax" in entries
    assert missing_names == []


@pytest.mark.parametrize("module_name", read_api_entries())
def test_api_reference_matches_signatures(module_name):
    module = importlib.import_module(module_name)
    rows = read_api_entries()[module_name]
    assert rows
    for name, parameter_list in rows.items():
        value = functools.reduce(getattr, name.split("."), module)
        if not parameter_list:
            continue
        ignored_names = ["self"]
        if inspect.isclass(value) and issubclass(value, nn.Module):
            ignored_names = ["parent", "name"]  # Flax adds these fields to every module
        signature = inspect.signature(value, annotation_format=annotationlib.Format.STRING)
        expected = describe_parameters(signature, ignored_names)
        assert describe_parameters(parse_signature(parameter_list)) == expected, name


def test_readme_library_example_synthesizes_each_class():
    namespace = {}
    exec(read_code_blocks(ROOT / "README.md", "python")[0], namespace)
    logits = namespace["logits_fn"](namespace["negatives"])
    np.testing.assert_array_equal(logits.argmax(-1), np.arange(10))


def test_readme_trainer_example_classifies_digits(
    tmp_path, monkeypatch, make_small_config, trained_run_directory
):
    """The preset is replaced by the config of a finished run, so that nothing is trained again."""
    config = make_small_config()
    monkeypatch.setattr(digits, "get_config", lambda: copy.deepcopy(config))
    shutil.copytree(trained_run_directory, tmp_path / "runs/b")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(read_code_blocks(ROOT / "README.md", "python")[1], namespace)
    labels = icnjax.data.load("digits").test.labels
    assert (namespace["logits"].argmax(-1) == labels).mean() > 0.7
    assert namespace["familiarity"].shape == labels.shape


def test_extending_examples_resume_across_processes(tmp_path, run_python, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text(read_code("extending.md", "python"))
    monkeypatch.chdir(tmp_path)
    commands = [shlex.split(line)[1:] for line in read_code("extending.md", "sh").splitlines()]

    # A subprocess starts both runs, and this process resumes them.
    initial_commands = [command for command in commands if "--config.rounds=2" in command]
    run_python(
        "-c",
        "from icnjax.cli.main import main\n"
        f"assert [main(command) for command in {initial_commands!r}] == [0, 0]",
    )
    accuracies = []
    for command in commands:
        if command in initial_commands:
            continue
        assert main(command) == 0
        output = capsys.readouterr().out
        if command[0] == "evaluate":
            accuracies.append(json.loads(output)["accuracy"])
    assert len(accuracies) == 2
    assert min(accuracies) > 0.9

    for run_name in ("jem", "sign"):
        lines = (tmp_path / "runs" / run_name / "metrics.jsonl").read_text().splitlines()
        did_compile = [json.loads(line)["compile_seconds"] > 0 for line in lines]
        assert did_compile == [True, False, True]  # the second process resumed after round 2

    rows = json.loads((tmp_path / "runs/bench/samplers.json").read_text())["rows"]
    assert [row["sampler"] for row in rows] == ["sign", "adam"]
    assert rows[0]["success_rate"] > 0.9


def test_samplers_example_maximizes_and_samples_a_gaussian():
    namespace = {}
    exec(read_code("samplers.md", "python"), namespace)
    assert (namespace["result"].value > -0.1).all()
    np.testing.assert_allclose(namespace["samples"][:, 50:].var((0, 1)), 1, atol=0.15)


def test_photos_and_album_examples_classify_new_images(
    tmp_path, monkeypatch, capsys, make_small_photos_config, write_class_directories
):
    """The preset is replaced by one with small local weights, so that nothing is downloaded."""
    config = make_small_photos_config("")
    monkeypatch.setattr(photos, "get_config", lambda: copy.deepcopy(config))
    monkeypatch.chdir(tmp_path)
    write_class_directories(tmp_path / "photos", red=10, green=10)
    write_class_directories(tmp_path / "new", first=101, red=2, blue=2)
    (tmp_path / "new/red/red101.png").rename("new/photo.png")

    lines = (read_code("photos.md", "sh") + read_code("album.md", "sh")).splitlines()
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("icnjax")]
    assert [main(command) for command in commands] == [0] * 9
    assert "new/photo.png,red,0.9" in capsys.readouterr().out
    assert icnjax.Album("family").classes == {"beach": 2, "green": 10, "red": 11}

    namespace = {}
    exec(read_code("photos.md", "python") + read_code("album.md", "python"), namespace)
    assert namespace["label"] == "red"
    assert namespace["prediction"].label == "red"
    assert namespace["placements"][2].label == "red"
