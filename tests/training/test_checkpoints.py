import errno
import os
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest

from icnjax.errors import UsageError
from icnjax.training.checkpoints import Checkpoint, restore_checkpoint, save_checkpoint


def make_checkpoint(round_count):
    state = {"weights": np.random.default_rng(round_count).random(2000)}
    return Checkpoint(state=state, best=None, history=[{"loss": 0.1234567}] * round_count)


FIRST_CHECKPOINT = make_checkpoint(1)
SECOND_CHECKPOINT = make_checkpoint(2)


@pytest.fixture(scope="module")
def valid_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("valid")
    save_checkpoint(directory, FIRST_CHECKPOINT)
    save_checkpoint(directory, SECOND_CHECKPOINT)
    return directory


@pytest.fixture
def directory(valid_directory, tmp_path):
    """A copy of the two checkpoints that a test may modify."""
    return shutil.copytree(valid_directory, tmp_path / "checkpoints")


def truncate_content(content):
    return content[: len(content) // 2]


def flip_middle_bit(content):
    modified = bytearray(content)
    modified[len(content) // 2] ^= 1
    return bytes(modified)


def assert_restores_second_checkpoint(directory):
    checkpoint = restore_checkpoint(directory, FIRST_CHECKPOINT, warn=pytest.fail)
    np.testing.assert_equal(checkpoint._asdict(), SECOND_CHECKPOINT._asdict())


def test_restore_checkpoint_never_returns_corrupt_content(valid_directory, tmp_path):
    paths = [path for path in sorted(valid_directory.glob("2/**/*")) if path.is_file()]
    detected_count = 0
    for index, path in enumerate(path for path in paths if path.stat().st_size > 0):
        for corrupt_content in (truncate_content, flip_middle_bit):
            directory = tmp_path / f"{corrupt_content.__name__}_{index}"
            shutil.copytree(valid_directory, directory)
            corrupt_path = directory / path.relative_to(valid_directory)
            corrupt_path.write_bytes(corrupt_content(path.read_bytes()))
            warnings = []
            checkpoint = restore_checkpoint(directory, FIRST_CHECKPOINT, warnings.append)
            # Some of the files are not needed for restoring.
            expected = FIRST_CHECKPOINT if warnings else SECOND_CHECKPOINT
            np.testing.assert_equal(checkpoint._asdict(), expected._asdict())
            assert (directory / "2").exists() == (not warnings)
            detected_count += len(warnings)
    assert detected_count >= 6


@pytest.mark.parametrize("pattern", ["history/metadata", "arrays/d/*", "arrays/ocdbt.*/d/*"])
def test_restore_checkpoint_treats_missing_file_as_corruption(directory, pattern):
    for path in (directory / "2").glob(pattern):
        path.unlink()
    warnings = []
    checkpoint = restore_checkpoint(directory, FIRST_CHECKPOINT, warnings.append)
    assert checkpoint.history == FIRST_CHECKPOINT.history
    assert len(warnings) == 1


def test_restore_checkpoint_raises_if_all_are_corrupt(directory):
    for name in ("1", "2"):
        shutil.rmtree(directory / name / "arrays")
    with pytest.raises(UsageError, match=r"Cannot read .*checkpoints/2"):
        restore_checkpoint(directory, FIRST_CHECKPOINT, warn=pytest.fail)
    assert sorted(path.name for path in directory.iterdir()) == ["1", "2"]


@pytest.mark.parametrize(
    "error",
    [
        PermissionError(errno.EACCES, os.strerror(errno.EACCES)),
        OSError(errno.EIO, os.strerror(errno.EIO)),
        MemoryError(),
        ValueError(f"UNKNOWN: Error reading local file [os_error_code='{errno.EIO}']"),
    ],
    ids=["permission", "io", "memory", "tensorstore"],
)
def test_restore_checkpoint_keeps_checkpoint_after_transient_error(directory, monkeypatch, error):
    def fail_once(*args, **kwargs):
        monkeypatch.undo()
        raise error

    monkeypatch.setattr(ocp.CheckpointManager, "restore", fail_once)
    with pytest.raises(OSError, match=r"checkpoints/2: .*No checkpoint was deleted"):
        restore_checkpoint(directory, FIRST_CHECKPOINT, warn=pytest.fail)
    assert_restores_second_checkpoint(directory)


@pytest.mark.parametrize("name", ["2/arrays/manifest.ocdbt", "2/history/metadata", "2", "."])
def test_restore_checkpoint_keeps_checkpoint_with_inaccessible_path(directory, tmp_path, name):
    # Unlike a file mode, a symbolic link to itself also makes system calls fail for root.
    path = directory / name
    backup_path = path.rename(tmp_path / "backup")
    path.symlink_to(path.name)
    with pytest.raises(OSError, match=os.strerror(errno.ELOOP)):
        restore_checkpoint(directory, FIRST_CHECKPOINT, warn=pytest.fail)
    path.unlink()
    backup_path.rename(path)
    assert_restores_second_checkpoint(directory)
