import os
import stat
import time
from pathlib import Path

import pytest

from icnjax.errors import UsageError
from icnjax.storage.files import (
    check_output_path,
    delete_stale_temporary_files,
    open_atomically,
    parse_local_path,
    write_bytes_atomically,
)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755, 0o444])
def test_open_atomically_keeps_the_mode(tmp_path, mode):
    path = tmp_path / "table.csv"
    path.write_bytes(b"old")
    path.chmod(mode)
    with open_atomically(path) as file:
        assert {get_mode(entry) for entry in tmp_path.iterdir()} == {mode}
        file.write(b"new")
    assert (path.read_bytes(), get_mode(path)) == (b"new", mode)


def test_write_bytes_atomically_gives_a_new_file_the_default_mode(tmp_path):
    (tmp_path / "reference").write_bytes(b"")
    write_bytes_atomically(tmp_path / "new", b"")
    assert get_mode(tmp_path / "new") == get_mode(tmp_path / "reference")


@pytest.mark.parametrize("target_exists", [True, False])
def test_write_bytes_atomically_writes_through_a_symlink(tmp_path, target_exists):
    target_path = tmp_path / "shared" / "report.html"
    target_path.parent.mkdir()
    if target_exists:
        target_path.write_bytes(b"old")
    link_path = tmp_path / "link.html"
    link_path.symlink_to("shared/report.html")
    write_bytes_atomically(link_path, b"new")
    assert link_path.is_symlink()
    assert target_path.read_bytes() == b"new"


def test_write_bytes_atomically_writes_into_a_named_pipe(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_bytes_atomically(path, b"content")
        assert reader.read() == b"content"
    assert path.is_fifo()


def test_open_atomically_keeps_concurrent_writers_apart(tmp_path):
    path = tmp_path / "sweep.json"
    with open_atomically(path) as file:
        file.write(b"first ")
        file.flush()
        write_bytes_atomically(path, b"second writer's content")
        assert path.read_bytes() == b"second writer's content"
        file.write(b"writer")
    assert path.read_bytes() == b"first writer"
    assert list(tmp_path.iterdir()) == [path]


def test_open_atomically_keeps_the_old_content_after_an_error(tmp_path):
    path = tmp_path / "table.csv"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), open_atomically(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["a" * 255, "\N{SUNFLOWER}" * 63], ids=["ascii", "four_byte"])
def test_write_bytes_atomically_accepts_a_name_of_maximum_length(tmp_path, name):
    write_bytes_atomically(tmp_path / name, b"content")
    assert (tmp_path / name).read_bytes() == b"content"


def test_delete_stale_temporary_files_keeps_recent_and_other_files(tmp_path):
    one_day_ago = time.time() - 86_400
    for name in (".old.partial", "visible.partial", ".lock"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (one_day_ago, one_day_ago))
    (tmp_path / ".recent.partial").touch()
    delete_stale_temporary_files(tmp_path)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {".recent.partial", "visible.partial", ".lock"}


@pytest.mark.parametrize("convert", [str, Path])
@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket", "HTTPS://host.invalid/a.csv"])
def test_output_functions_reject_a_url(tmp_path, monkeypatch, url, convert):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=f"^{url} is a URL"):
        check_output_path(convert(url), overwrite=True)
    with pytest.raises(UsageError, match="is a URL"):
        write_bytes_atomically(Path(url), b"")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["C:/runs", "runs/lr:/a", "lr:0.1/a", "12:/a", "./gs:/bucket"])
def test_parse_local_path_accepts_a_colon_in_a_local_path(name):
    assert parse_local_path(parse_local_path(name)).absolute() == Path(name).absolute()
