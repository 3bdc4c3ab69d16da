from unittest import mock

import pytest

from icnjax.applications.album import copying


def write_files_with_one_name(root, name, count):
    paths = [root / str(index) / name for index in range(count)]
    for index, path in enumerate(paths):
        path.parent.mkdir()
        path.write_text(f"{index:03}")
    return paths


@pytest.mark.parametrize("name", ["a" * 246 + ".png", "a" * 251 + ".png", "猫" * 83 + ".jpeg"])
def test_copy_keeps_long_name_and_shortens_numbered_name(tmp_path, name):
    labels_by_path = dict.fromkeys(write_files_with_one_name(tmp_path, name, 3), "cat")

    for _ in range(2):
        copying.copy_to_class_directories(tmp_path / "out", labels_by_path, ["cat"])

    copies = list((tmp_path / "out/cat").iterdir())
    assert sorted(path.read_text() for path in copies) == ["000", "001", "002"]
    assert len({path.suffix for path in copies}) == 1
    assert (tmp_path / "out/cat" / name).read_text() == "000"


def test_copy_hashes_each_file_with_same_name_once(tmp_path, monkeypatch):
    paths = write_files_with_one_name(tmp_path, "image.png", 20)
    copying.copy_to_class_directories(tmp_path / "out", dict.fromkeys(paths[:10], "cat"), [])
    compute_file_digest = mock.Mock(wraps=copying.compute_file_digest)
    monkeypatch.setattr(copying, "compute_file_digest", compute_file_digest)

    copying.copy_to_class_directories(tmp_path / "out", dict.fromkeys(paths[::-1], "cat"), [])

    assert compute_file_digest.call_count == 20 + 10
    assert len(list((tmp_path / "out/cat").iterdir())) == 20


def test_copy_separates_classes_with_same_directory_name_across_calls(tmp_path):
    class_names = ["a/b", "a:b"]
    paths = write_files_with_one_name(tmp_path, "image.png", 2)
    for path, label in zip(paths, class_names, strict=True):
        copying.copy_to_class_directories(tmp_path / "out", {path: label}, class_names)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a_b", "a_b (2)"]
