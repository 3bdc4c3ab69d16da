import codecs
import csv
import importlib
import json
import shutil

import numpy as np
import pytest

import icnjax
from icnjax.applications.sweep_tables import RunOutcome, write_sweep_tables
from icnjax.cli.main import main
from icnjax.configs.variants import expand_variants
from icnjax.storage.run_directory import RunDirectory

SMALL_RUN_OPTIONS = [
    "--config=digits",
    "--config.rounds=1",
    "--config.method=plain",
    "--config.model.name=mlp",
    "--config.model.mlp.widths=16",
    "--config.data.train_size=100",
]


def run_sweep_command(workdir, *arguments):
    return main(["sweep", f"--workdir={workdir}", *SMALL_RUN_OPTIONS, *arguments])


def read_rows_by_name(workdir):
    return {row["name"]: row for row in json.loads((workdir / "sweep.json").read_text())}


def read_test_error_percent(run_directory):
    summary = json.loads((run_directory / "summary.json").read_text())
    return 100 * (1 - summary["test_accuracy"])


def test_sweep_resumes_after_array_task_and_records_failures(
    tmp_path, capsys, read_directory_contents
):
    grid_options = ["--seeds=3,5", "--variant=base:", "--variant=broken: task=binary"]
    assert run_sweep_command(tmp_path, *grid_options, "--list") == 0
    listed_runs = [line.split("\t")[:3] for line in capsys.readouterr().out.splitlines()]
    assert listed_runs[1:3] == [["1", "broken", "3"], ["2", "base", "5"]]
    assert list(tmp_path.iterdir()) == []

    # One task of a job array trains one run.
    assert run_sweep_command(tmp_path, *grid_options, "--index=2") == 0
    assert [row["unfinished"] for row in read_rows_by_name(tmp_path).values()] == [[3], [3, 5]]
    finished_run_contents = read_directory_contents(tmp_path / "base/seed_5")

    # The full sweep skips that run, and continues after the failures.
    assert run_sweep_command(tmp_path, *grid_options) == 1
    stdout, stderr = capsys.readouterr()
    assert "two classes" in stdout
    assert "2 of 4 runs failed" in stderr
    assert read_directory_contents(tmp_path / "base/seed_5") == finished_run_contents
    errors = [read_test_error_percent(tmp_path / f"base/seed_{seed}") for seed in (3, 5)]
    assert errors[0] != errors[1]
    assert read_rows_by_name(tmp_path)["base"]["mean"] == pytest.approx(np.mean(errors), abs=1e-3)

    # After a config change, the results of the earlier sweep are excluded.
    assert (
        run_sweep_command(tmp_path, *grid_options, "--index=0", "--config.smooth.amount=0.3") == 1
    )
    stale_row = read_rows_by_name(tmp_path)["base"]
    assert stale_row["n"] == 0
    assert stale_row["unfinished"] == [5]
    assert "different run" in stale_row["failed"]["3"]


@pytest.fixture
def replace_train(monkeypatch):
    """Returns a function that replaces `train` in sweeps, which skip plotting and keep caches."""
    monkeypatch.setattr("icnjax.applications.sweep_tables.plot_sweep", lambda *args: b"")
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    sweep_module = importlib.import_module("icnjax.applications.sweep")
    return lambda function: monkeypatch.setattr(sweep_module, "train", function)


def test_sweep_leaves_run_to_other_worker(
    tmp_path, replace_train, make_small_config, trained_run_directory
):
    configs = {"a": make_small_config()}
    second_worker_rows = []

    def train_while_second_worker_runs(config, workdir, progress):
        replace_train(lambda *args, **kwargs: pytest.fail("Two workers trained one run."))
        second_worker_rows.extend(icnjax.sweep(configs, tmp_path, seeds=[0]).rows)
        shutil.copytree(trained_run_directory, workdir)

    replace_train(train_while_second_worker_runs)
    (row,) = icnjax.sweep(configs, tmp_path, seeds=[0]).rows

    assert [(row["failed"], row["unfinished"]) for row in second_worker_rows] == [({}, [0])]
    assert (row["n"], row["failed"]) == (1, {})


def test_sweep_leaves_run_that_train_has_locked(tmp_path, replace_train, make_small_config):
    replace_train(icnjax.train)
    with RunDirectory(tmp_path / "a/seed_0").acquire_lock():
        (row,) = icnjax.sweep({"a": make_small_config()}, tmp_path, seeds=[0]).rows
    assert (row["failed"], row["unfinished"]) == ({}, [0])


def test_sweep_rejects_url_as_workdir(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_sweep_command("gs://bucket/sweep") == 2
    assert "gs://bucket/sweep is a URL" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_sweep_replaces_user_file_only_with_overwrite(tmp_path, capsys, replace_train):
    trained_directories = []
    replace_train(lambda config, workdir, progress: trained_directories.append(workdir))
    (tmp_path / "sweep.md").write_text("My notes.")

    assert run_sweep_command(tmp_path, "--seeds=0") == 2
    assert "sweep.md exists" in capsys.readouterr().err
    assert (tmp_path / "sweep.md").read_text() == "My notes."
    assert trained_directories == []

    assert run_sweep_command(tmp_path, "--seeds=0", "--overwrite") == 0
    (tmp_path / ".sweep.sha256").unlink()
    assert run_sweep_command(tmp_path, "--seeds=0", "--seeds=4") == 0
    assert read_rows_by_name(tmp_path)["digits"]["unfinished"] == [0, 4]


@pytest.mark.usefixtures("replace_train")
def test_sweep_csv_has_byte_order_mark_for_non_ascii_name(tmp_path):
    write_sweep_tables(tmp_path / "sweep", [RunOutcome("é", 0)], baseline="é", metric_title="Error")
    assert (tmp_path / "sweep.csv").read_bytes().startswith(codecs.BOM_UTF8 + b"name,n,")


def test_sweep_tables_pair_differences_by_seed_and_escape_names(tmp_path):
    unsafe_name = "=1+1 | <b>$x_1$ & 5%"
    outcomes = [
        RunOutcome("a", seed=0, error_percent=1.0, seconds=2),
        RunOutcome("a", seed=1, error_percent=5.0, seconds=2),
        RunOutcome("a", seed=2, error_percent=9.0, seconds=2),
        RunOutcome(unsafe_name, seed=0, failure_message="two\nlines"),
        RunOutcome(unsafe_name, seed=1, error_percent=4.0),
        RunOutcome(unsafe_name, seed=2, error_percent=6.0),
    ]

    write_sweep_tables(tmp_path / "sweep", outcomes, baseline="a", metric_title="Test error (%)")

    baseline_row, other_row = csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines())
    assert [float(baseline_row[key]) for key in ("n", "mean", "deviation")] == [3, 5, 4]
    assert other_row["name"] == f"'{unsafe_name}"
    assert other_row["pairs"] == "2"
    assert other_row["difference"] == "-2.0"
    expected_stddev = np.std([1, 3], ddof=1)
    assert float(other_row["difference_deviation"]) == pytest.approx(expected_stddev, abs=1e-4)
    assert r"=1+1 \| \<b\>\$x_1\$ \& 5%" in (tmp_path / "sweep.md").read_text()
    expected_latex = (
        r"\textgreater{}\$x\_1\$ \& 5\% & 2 & 5.00 $\pm$ 1.41 & -2.00 $\pm$ 1.41 & 0 & failed: 0"
    )
    assert expected_latex in (tmp_path / "sweep.tex").read_text()


def test_expand_variants_returns_product_of_variants_and_axes():
    overrides = [("rounds", "7")]
    variants = ["a: data.classes='x y,z'", "rounds=2"]
    axes = ["model.mlp.widths=(4, 8), [2]", "--config.method=plain,icn+scnn"]

    configs = expand_variants(["digits"], overrides, variants, axes)

    assert len(configs) == 8
    config = configs["a model.mlp.widths=(4, 8) method=icn+scnn"]
    assert config.rounds == 7
    assert config.model.mlp.widths == (4, 8)
    assert config.data.classes == ("x y", "z")
    assert configs["rounds=2 model.mlp.widths=[2] method=plain"].rounds == 2


@pytest.mark.parametrize(
    ("argument", "expected_message"),
    [
        ("--vary=method=plain,icm", "Did you mean 'icn'"),
        ("--vary=method", "FIELD=VALUE"),
        ("--vary=seed=1,2", "--seeds"),
        ("--vary=rounds=1,1", "Two configs"),
        ("--vary=data.source=a.npz,A.npz", "map to the same directory"),
        ("--seeds=1,1", "seeds must be distinct"),
        ("--index=3", "index must be an integer in [0, 2], got 3"),
        ("--baseline=digit", "Did you mean 'digits'"),
        ("--metric=validation", "no validation images"),
        ("--metric=train", "Unknown metric"),
    ],
)
def test_sweep_rejects_invalid_option_before_any_run(tmp_path, capsys, argument, expected_message):
    assert run_sweep_command(tmp_path, argument) == 2
    assert expected_message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
