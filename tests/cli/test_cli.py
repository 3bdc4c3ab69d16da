import codecs
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import icnjax
from icnjax.cli.arguments import parse_arguments
from icnjax.cli.main import main
from icnjax.cli.output import write_csv
from icnjax.errors import UsageError

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--config=digit", "Did you mean 'digits'"),
        ("--config=absent.py", "absent.py does not exist"),
        ("--config.icn.alhpa=1", "Did you mean icn.alpha"),
        ("--config.model=mlp", "Did you mean model.name or"),
        ("--config.rounds=many", "rounds must be an integer"),
        ("--config.rounds=0", "rounds must be an integer in [1,"),
        ("--config.rounds=None", "rounds must have a value"),
        ("--config.rounds", "requires a value"),
        ("--config.icn.alpha=nan", "icn.alpha must be"),
        ("--config.precision=half", "precision must be"),
        ("--config.method=ICN", "Did you mean 'icn'"),
        ("--config.method=icn+icn", "appear once"),
        ("--config.model.name=vgg99", "Unknown model"),
        ("--config.optimizer.name=lion", "Unknown optimizer"),
        ("--config.icn.sampler=gibbs", "Unknown sampler"),
        ("--config.icn.stop=never", "Unknown stopping rule"),
        ("--config.icn.start=black", "Unknown icn.start"),
        ("--config.icn.pool_size=5", "cannot hold"),
        ("--config.icn.pool_size=1e9", "limit is 4 GiB"),
        ("--config.method=negatives", "negatives.source=SOURCE"),
        ("--config.method=negatives --config.negatives.source=toy", "negatives have shape"),
        ("--config.model.icn_cnn.widths=" + "16384," * 400, "The weights, pools and training"),
        ("--config.task=binary", "needs two classes"),
        ("--config.train.patience=3", "needs validation images"),
        ("--config.data.source=mnsit", "Did you mean 'mnist'"),
        ("--config.data.source=absent.npz", "absent.npz does not exist"),
        ("--config.data.train_size=5000", "1000 images"),
        ("--config.data.classes=3,cat", "Unknown class 'cat'"),
        ("--config.method=augment --config.augment.flip=true", "mirrored digit"),
        ("--config.views.flip=true", "views.flip=False"),
        ("--config.method=scnn --config.scnn.operations=afine", "Did you mean 'affine'"),
        ("--config.method=scnn --config.scnn.schedule=round", "Unknown scnn.schedule"),
        ("--config.scnn.alpha=0", "scnn.alpha must be a number in (0, 1)"),
        ("--config.model.name=scnn_cnn --config.data.image_size=4", "too small"),
        ("--rounds=3", "unrecognized arguments"),
    ],
)
def test_train_rejects_invalid_option_with_one_message(
    tmp_path, capsys, arguments, expected_message
):
    assert main(["train", "--config=digits", f"--workdir={tmp_path}/run", *arguments.split()]) == 2
    stdout, stderr = capsys.readouterr()
    assert expected_message in stderr
    assert stderr.count("\n") == 1
    assert stdout == ""
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", ["evaluate", "sample", "report"])
def test_command_rejects_directory_without_run(tmp_path, capsys, command):
    assert main([command, f"--workdir={tmp_path}"]) == 2
    assert "not a run directory" in capsys.readouterr().err


def test_command_without_training_config_rejects_override(tmp_path, capsys):
    assert main(["evaluate", f"--workdir={tmp_path}", "--config.rounds", "3"]) == 2
    assert "--config.rounds only applies to train" in capsys.readouterr().err


def test_evaluate_prints_test_accuracy_as_json(trained_run_directory, capsys):
    assert main(["evaluate", "--workdir", str(trained_run_directory), "--data=digits"]) == 0
    summary = json.loads((trained_run_directory / "summary.json").read_text())
    assert json.loads(capsys.readouterr().out)["accuracy"] == summary["test_accuracy"]


def test_evaluate_scores_each_unfamiliar_source(trained_run_directory, tmp_path, capsys):
    noise_path = str(tmp_path / "noise.npz")
    noise = np.random.default_rng(0).integers(0, 256, (150, 8, 8, 1), np.uint8)
    np.savez(noise_path, images=noise, labels=np.zeros(150, int))
    options = [f"--workdir={trained_run_directory}", f"--unfamiliar={noise_path}"]

    assert main(["evaluate", *options, "--unfamiliar=digits"]) == 0

    metrics_by_source = json.loads(capsys.readouterr().out)["unfamiliar"]
    assert list(metrics_by_source) == [noise_path, "digits"]
    assert metrics_by_source["digits"]["auroc"] == pytest.approx(0.5, abs=0.1)
    single_results = icnjax.evaluate(trained_run_directory, unfamiliar=[noise_path])
    assert metrics_by_source[noise_path] == {
        "auroc": single_results["unfamiliar_auroc"],
        "rejected": single_results["unfamiliar_rejected"],
    }


@pytest.mark.parametrize(
    "command_line",
    [
        "evaluate --workdir=a --workdir=b",
        "evaluate --workdir=run --data=a --data=b",
        "evaluate --workdir=run --transfer=a --transfer=b",
        "train --config=digits --workdir=run --config.data.source=a --config.data.source b",
        "sweep --config=digits --workdir=run --vary=data.source=a --vary=data.source=b",
        "album add --album=album --label=a --label=b image.png",
        "album show --album=a --album=b",
        "bench samplers --target=a --target=b",
    ],
)
def test_parse_arguments_rejects_second_value_for_data_or_run(command_line):
    with pytest.raises(UsageError, match=r"a' and '.*b'"):
        parse_arguments(command_line.split())


def test_parse_arguments_joins_repeated_lists_and_accepts_equal_values():
    command_line = "evaluate --workdir=a --workdir=a --attack=fgsm --attack=pgd --steps=1 --steps=2"
    options = parse_arguments(command_line.split())
    assert (options.workdir, options.attack, options.steps) == ("a", ["fgsm", "pgd"], 2)


@pytest.mark.parametrize(("label", "expected_prefix"), [("cat", b""), ("猫", codecs.BOM_UTF8)])
def test_write_csv_adds_byte_order_mark_only_to_non_ascii_file(
    tmp_path, capsysbinary, label, expected_prefix
):
    rows = [["label"], [label], ["dog"]]
    expected_content = f"label\r\n{label}\r\ndog\r\n".encode()

    write_csv(iter(rows), tmp_path / "out.csv")
    write_csv(rows)

    assert (tmp_path / "out.csv").read_bytes() == expected_prefix + expected_content
    assert capsysbinary.readouterr().out == expected_content


@pytest.mark.parametrize(
    ("command", "file_name"), [("sample", "samples.png"), ("report", "report.html")]
)
def test_command_writes_file_and_prints_its_path(
    trained_run_directory, tmp_path, capsys, command, file_name
):
    workdir = shutil.copytree(trained_run_directory, tmp_path / "run")
    (workdir / file_name).unlink(missing_ok=True)
    assert main([command, f"--workdir={workdir}"]) == 0
    assert capsys.readouterr().out == f"{workdir / file_name}\n"
    assert (workdir / file_name).exists()


@pytest.mark.parametrize(
    ("kind", "expected_names"),
    [
        ("presets", {"digits", "toy", "icn_small", "icn_mnist", "icn_cifar10", "icn_svhn"}),
        ("models", {"icn_cnn", "resnet32", "mlp"}),
        ("samplers", {"sgd", "adam", "langevin"}),
        ("methods", {"icn", "plain", "smooth", "noise", "augment"}),
    ],
)
def test_list_prints_registered_names(capsys, kind, expected_names):
    assert main(["list", kind]) == 0
    names = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert names >= expected_names


def test_help_imports_neither_jax_nor_numpy(run_python):
    script = """
import contextlib, runpy, sys
with contextlib.suppress(SystemExit):
    runpy.run_module("icnjax", run_name="__main__")
print({"jax", "numpy"} & set(sys.modules))
"""
    stdout = run_python("-c", script, "--help")
    assert "evaluate" in stdout
    assert stdout.endswith("\nset()\n")


def test_predict_imports_neither_orbax_nor_matplotlib(run_python):
    script = "import sys, icnjax.api.predict; print({'orbax', 'matplotlib'} & set(sys.modules))"
    assert run_python("-c", script) == "set()\n"


def test_wheel_trains_outside_repository(tmp_path, run_python):
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, REPOSITORY_ROOT)
    (wheel_path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall(tmp_path / "site")
    script = """
import sys
import icnjax.cli.main as cli
assert cli.main(sys.argv[1:]) == 0
print(cli.__file__)
"""
    overrides = ["rounds=1", "method=plain", "model.name=mlp", "data.train_size=100"]
    arguments = ["train", "--config=digits", "--workdir=run"]
    arguments += [f"--config.{override}" for override in overrides]

    stdout = run_python(
        "-c", script, *arguments, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"), XLA_FLAGS=""
    )

    assert stdout.endswith(f"{tmp_path}/site/icnjax/cli/main.py\n")
    assert "Confusion matrix" in (tmp_path / "run/report.html").read_text()


def test_train_splits_cpu_only_for_memory_bound_model_with_divisible_batch(run_python):
    """One process covers three cases, because only the last initializes the JAX backend."""
    script = """
import contextlib, json, sys
import jax
import icnjax
import icnjax
from icnjax.cli.arguments import parse_arguments
from icnjax.cli.main import main
from icnjax.cli.output import write_csv
from icnjax.errors import UsageError

def get_configured_device_count(*overrides):
    jax.config.update("jax_num_cpu_devices", -1)
    with contextlib.suppress(SystemExit):
        main(["train", "--config=digits", "--workdir=unused", *overrides])
    return max(jax.config.values["jax_num_cpu_devices"], 1)

icnjax.train = lambda config, workdir: sys.exit()
resnet = "--config.model.name=resnet32"
print(json.dumps({
    "default_model": get_configured_device_count(),
    "odd_batch_size": get_configured_device_count(resnet, "--config.train.batch_size=7"),
    "memory_bound": get_configured_device_count(resnet),
    "initialized": len(jax.devices("cpu")),
}))
"""
    device_counts = json.loads(run_python("-c", script))
    assert device_counts["default_model"] == 1
    assert device_counts["odd_batch_size"] == 1
    assert device_counts["memory_bound"] == device_counts["initialized"] <= 8
    assert (device_counts["initialized"] > 1) == (os.process_cpu_count() > 1)
