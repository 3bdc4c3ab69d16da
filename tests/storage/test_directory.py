import errno
import fcntl
import os

import pytest

import icnjax
from icnjax import cluster
from icnjax.errors import UsageError
from icnjax.storage.run_directory import RunDirectory


def test_train_and_album_reject_a_url(make_small_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="gs://bucket/run is a URL"):
        icnjax.train(make_small_config(), "gs://bucket/run")
    with pytest.raises(UsageError, match="s3://bucket/album is a URL"):
        icnjax.Album.create("s3://bucket/album", "images")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_acquire_lock_rejects_a_file_system_without_locks(tmp_path, monkeypatch, error_code):
    def fail_to_lock(descriptor, operation):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    with (
        pytest.raises(UsageError, match="does not support file locks"),
        RunDirectory(tmp_path).acquire_lock(),
    ):
        pass
    assert list(tmp_path.iterdir()) == []


def test_acquire_lock_excludes_a_second_writer_until_release(tmp_path):
    directory = RunDirectory(tmp_path)
    with (
        directory.acquire_lock(),
        pytest.raises(UsageError, match="Another trainer"),
        directory.acquire_lock(),
    ):
        pass
    with directory.acquire_lock():
        pass


def test_elect_primary_process_ranks_a_directory_by_its_rounds(tmp_path, monkeypatch):
    priorities = []
    monkeypatch.setattr(
        cluster, "elect_primary_process", lambda priority: priorities.append(priority)
    )
    directory = RunDirectory(tmp_path / "run")
    directory.elect_primary_process()
    directory.write_json("run.json", {})
    directory.elect_primary_process()
    directory.write_history([{"round": 1}, {"round": 2}])
    directory.elect_primary_process()
    (directory.path / "metrics.jsonl").write_text("{")
    directory.elect_primary_process()
    assert priorities == [-1, 0, 2, 0]
