import signal
import subprocess
import sys
import time

import numpy as np
import pytest

CHECKPOINT_DIRECTORIES = ("checkpoints", "mid_round")


def make_train_command(preset, *overrides):
    flags = [f"--config.{override}" for override in overrides]
    return ["-m", "icnjax", "train", f"--config={preset}", *flags]


def start_training(workdir, *arguments):
    return subprocess.Popen(
        [sys.executable, *arguments, f"--workdir={workdir}"],
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_until(process, condition):
    """Poll until `condition()` is true or `process` has exited."""
    while process.poll() is None and not condition():
        time.sleep(0.002)


def list_checkpoint_paths(workdir):
    return [path for name in CHECKPOINT_DIRECTORIES for path in workdir.glob(f"{name}/*")]


def find_complete_checkpoints(workdir):
    return {path for path in list_checkpoint_paths(workdir) if path.name.isdecimal()}


def has_incomplete_checkpoint(workdir):
    return any("tmp" in path.name for path in list_checkpoint_paths(workdir))


def wait_for_new_checkpoint(process, workdir, previous_checkpoints):
    wait_until(process, lambda: find_complete_checkpoints(workdir) - previous_checkpoints)


def test_train_gives_same_weights_after_twenty_kills(
    tmp_path, run_python, assert_same_classifier, history
):
    """Every second kill is timed to interrupt the writing of a checkpoint."""
    command = make_train_command(
        "digits", "rounds=40", "train.steps=100", "train.checkpoint_seconds=0.1", "icn.chains=50"
    )
    workdir, reference_directory = tmp_path / "run", tmp_path / "uninterrupted"
    rng = np.random.default_rng(0)
    interrupted_write_count = 0
    for kill_index in range(20):
        previous_checkpoints = find_complete_checkpoints(workdir)
        with start_training(workdir, *command) as process:
            wait_for_new_checkpoint(process, workdir, previous_checkpoints)
            time.sleep(rng.uniform(0, 0.5))
            if kill_index % 2 == 1:
                wait_until(process, lambda: has_incomplete_checkpoint(workdir))
                time.sleep(rng.uniform(0, 0.02))
            process.kill()
            assert "Warning: Cannot read" not in process.stderr.read()
        assert process.returncode == -signal.SIGKILL
        if has_incomplete_checkpoint(workdir):
            interrupted_write_count += 1
    print(
        f"{interrupted_write_count} kills interrupted a checkpoint write. "
        f"The run reached round {len(history(workdir))}."
    )
    assert interrupted_write_count >= 5
    for directory in (workdir, reference_directory):
        run_python(*command, f"--workdir={directory}")
    assert_same_classifier(workdir, reference_directory)
    assert history(workdir) == history(reference_directory)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_train_saves_and_exits_on_signal_during_long_synthesis(tmp_path, signal_number):
    command = make_train_command(
        "digits", "train.steps=64", "icn.stop=steps", "icn.max_steps=1000000"
    )
    with start_training(tmp_path, *command) as process:
        wait_until(process, (tmp_path / "events").exists)
        time.sleep(25)
        _, second_trainer_stderr = start_training(tmp_path, *command).communicate()
        assert "Another trainer" in second_trainer_stderr
        process.send_signal(signal_number)
        signal_time = time.monotonic()
        assert process.wait(timeout=30) == 128 + signal_number
    print(f"The process exited {time.monotonic() - signal_time:.1f} s after the signal.")
    with start_training(tmp_path, *command) as process:
        first_line = process.stderr.readline()
        process.kill()
    assert first_line == "Resuming in round 1, at step 64.\n"


def test_train_resumes_exactly_after_sigkill_and_sigterm(
    tmp_path, run_python, assert_same_classifier, history
):
    command = make_train_command("toy", "rounds=2", "train.steps=6000")
    workdir, reference_directory = tmp_path / "run", tmp_path / "uninterrupted"

    def train_until_signal(signal_number, condition, *extra_flags):
        with start_training(workdir, *command, *extra_flags) as process:
            wait_until(process, condition)
            process.send_signal(signal_number)
            _, stderr = process.communicate(timeout=30)
        return process.returncode, stderr

    exit_code, _ = train_until_signal(
        signal.SIGKILL, (workdir / "mid_round/1").exists, "--config.train.checkpoint_seconds=0"
    )
    assert exit_code == -signal.SIGKILL

    # The killed process no longer holds the lock, so this one can resume.
    exit_code, stderr = train_until_signal(signal.SIGTERM, (workdir / "checkpoints/1").exists)
    assert exit_code == 128 + signal.SIGTERM
    assert not (workdir / "summary.json").exists()
    assert "Resuming in round 1" in stderr
    assert "interrupted" in stderr
    assert "Traceback" not in stderr
    assert "Warning" not in stderr

    for directory in (workdir, reference_directory):
        run_python(*command, f"--workdir={directory}")
    assert_same_classifier(workdir, reference_directory)
    assert history(workdir) == history(reference_directory)
