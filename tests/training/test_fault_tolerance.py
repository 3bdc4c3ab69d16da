import resource
import shutil

import jax
import pytest

import icnjax
from icnjax import memory
from icnjax.errors import UsageError
from icnjax.progress import ProgressReporter


def call_after_step(monkeypatch, step, callback):
    """Call `callback` whenever the trainer reports more than `step` completed updates."""

    def set_completed_steps(self, completed_steps):
        if completed_steps > step:
            callback()

    monkeypatch.setattr(ProgressReporter, "set_completed_steps", set_completed_steps)


def raise_keyboard_interrupt():
    raise KeyboardInterrupt


def test_train_saves_mid_round_checkpoint_on_interrupt(
    make_small_config, tmp_path, monkeypatch, capsys, assert_same_classifier, history
):
    config = make_small_config("rounds=2", "train.steps=70")
    workdir, reference_directory = tmp_path / "run", tmp_path / "uninterrupted"
    icnjax.train(config, reference_directory)
    for step in (32, 134):
        call_after_step(monkeypatch, step, raise_keyboard_interrupt)
        with pytest.raises(KeyboardInterrupt):
            icnjax.train(config, workdir)
    monkeypatch.undo()
    config.train.checkpoint_seconds = 0.0
    icnjax.train(config, workdir)
    messages = [line for line in capsys.readouterr().err.splitlines() if "Resuming" in line]
    assert messages == ["Resuming in round 1, at step 32.", "Resuming in round 2, at step 134."]
    assert_same_classifier(workdir, reference_directory)
    assert history(workdir) == history(reference_directory)
    assert not (workdir / "mid_round").exists()


def test_train_resumes_from_previous_checkpoint_if_latest_is_corrupt(
    make_small_config, trained_run_directory, tmp_path, capsys, assert_same_classifier
):
    workdir = shutil.copytree(trained_run_directory, tmp_path / "run")
    (workdir / "summary.json").unlink()
    shutil.rmtree(workdir / "checkpoints/3/arrays")
    (workdir / "mid_round/1").mkdir(parents=True)
    icnjax.train(make_small_config(), workdir)
    stderr = capsys.readouterr().err
    assert "checkpoints/3" in stderr
    assert "mid_round is corrupt" in stderr
    assert "Resuming after round 2" in stderr
    assert_same_classifier(workdir, trained_run_directory)


def test_train_keeps_previous_checkpoint_if_disk_is_full(
    make_small_config,
    one_round_directory,
    trained_run_directory,
    tmp_path,
    monkeypatch,
    capsys,
    assert_same_classifier,
):
    workdir = shutil.copytree(one_round_directory, tmp_path / "run")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size():
        # 8000 bytes are enough for a round's report images, but not for its weights.
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, hard_limit))

    call_after_step(monkeypatch, 0, limit_file_size)
    try:
        with pytest.raises(OSError, match=r"Cannot write a checkpoint.*Earlier ones are kept"):
            icnjax.train(make_small_config(), workdir)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    monkeypatch.undo()
    icnjax.train(make_small_config(), workdir)
    assert capsys.readouterr().err.count("Resuming after round 1") == 2
    assert_same_classifier(workdir, trained_run_directory)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("method=plain train.batch_size=65536", "A training step would take"),
        ("icn.chains=50000 icn.pool_size=50000", "refresh between rounds would take"),
        ("icn.pool_size=1000000", "The weights, pools and training images would take"),
        ("data.image_size=512", "The images take"),
    ],
)
def test_train_rejects_run_that_exceeds_memory_and_leaves_directory_empty(
    make_small_config, tmp_path, monkeypatch, overrides, expected_message
):
    host_bytes = 20 * 2**20 * jax.local_device_count()
    monkeypatch.setattr(memory, "get_host_memory_bytes", lambda: host_bytes)
    with pytest.raises(UsageError, match=expected_message):
        icnjax.train(make_small_config(*overrides.split()), tmp_path)
    assert list(tmp_path.glob("[!.]*")) == []
