import contextlib
import json
import socket
import subprocess
import sys
import time

import pytest

from icnjax.cli.main import main
from icnjax.storage.run_directory import RunDirectory

TRAIN_ARGUMENTS = [
    "train",
    "--config=toy",
    "--config.train.batch_size=40",
    "--config.train.epochs=4",
]
TRAIN_COMMAND = ["-m", "icnjax", *TRAIN_ARGUMENTS]
TIMEOUT_SECONDS = 200


@contextlib.contextmanager
def start_two_processes(primary_flags, secondary_flags):
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, free_port = server.getsockname()
    cluster_flags = [f"--coordinator=127.0.0.1:{free_port}", "--processes=2", "--cpu-devices=1"]
    processes = [
        subprocess.Popen(
            [sys.executable, *TRAIN_COMMAND, *cluster_flags, f"--process-id={index}", *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index, flags in enumerate([primary_flags, secondary_flags])
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def wait_for_output(process):
    output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    return output


@pytest.mark.slow
def test_two_processes_resume_after_one_is_killed(tmp_path, run_python, assert_same_classifier):
    workdir, secondary_workdir = tmp_path / "run", tmp_path / "secondary"
    primary_flags = [f"--workdir={workdir}", "--config.rounds=6"]
    secondary_flags = [f"--workdir={secondary_workdir}", "--config.rounds=6"]
    with start_two_processes(primary_flags, secondary_flags) as (primary, secondary):
        while primary.poll() is None and len(RunDirectory(workdir).read_history()) < 3:
            time.sleep(0.01)
        secondary.kill()
        output = wait_for_output(primary)
    assert primary.returncode == 1, output
    assert "another has failed" in output
    assert "Traceback" not in output
    assert not (workdir / "summary.json").exists()

    with start_two_processes(primary_flags, secondary_flags) as (primary, secondary):
        primary_output, secondary_output = wait_for_output(primary), wait_for_output(secondary)
    assert primary.returncode == 0, primary_output
    assert secondary.returncode == 0, secondary_output
    assert "Resuming after round" in primary_output
    assert "round" not in secondary_output
    assert not secondary_workdir.exists()

    reference_directory = tmp_path / "uninterrupted"
    run_python(
        *TRAIN_COMMAND, f"--workdir={reference_directory}", "--config.rounds=6", "--cpu-devices=2"
    )
    assert_same_classifier(workdir, reference_directory, atol=1e-4)

    run_python(*TRAIN_COMMAND, f"--workdir={workdir}", "--config.rounds=7", "--cpu-devices=4")
    summary = json.loads((workdir / "summary.json").read_text())
    assert summary["rounds"] == 7
    assert len(summary["devices"]) == 4
    assert summary["test_accuracy"] > 0.9


@pytest.mark.parametrize(
    ("secondary_seed", "expected_message"), [(0, "other files"), (1, "a different config")]
)
def test_usage_error_in_one_process_stops_both(tmp_path, secondary_seed, expected_message):
    (tmp_path / "notes.txt").touch()
    primary_flags = [f"--workdir={tmp_path}"]
    secondary_flags = [f"--workdir={tmp_path}/secondary", f"--config.seed={secondary_seed}"]
    with start_two_processes(primary_flags, secondary_flags) as processes:
        for process in processes:
            assert expected_message in wait_for_output(process)
            assert process.returncode == 2


def test_connect_rejects_missing_coordinator(tmp_path, capsys):
    assert main([*TRAIN_ARGUMENTS, f"--workdir={tmp_path}", "--processes=2"]) == 2
    assert "--coordinator=HOST:PORT" in capsys.readouterr().err


@pytest.mark.slow
def test_two_processes_resume_a_run_on_the_disk_of_process_1(tmp_path):
    empty_workdir, workdir = tmp_path / "empty", tmp_path / "run"
    assert main([*TRAIN_ARGUMENTS, f"--workdir={workdir}", "--config.rounds=1"]) == 0
    flags = [[f"--workdir={path}", "--config.rounds=2"] for path in (empty_workdir, workdir)]
    with start_two_processes(*flags) as processes:
        outputs = [wait_for_output(process) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert "Resuming after round 1" in outputs[1]
    assert sorted(path.name for path in (workdir / "checkpoints").iterdir()) == ["1", "2"]
    assert not empty_workdir.exists()
