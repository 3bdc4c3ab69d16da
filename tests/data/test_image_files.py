"""Tests of `data.load` on image directories and label CSV files."""

import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from icnjax import data
from icnjax.data.images import lazy_array
from icnjax.errors import UsageError


def load_resized(source, **options):
    return data.load(source, image_size=32, **options)


def get_file_names(split):
    return {path.name for path in split.images.paths}


def list_paths_and_labels(root):
    return [(f"{path.parent.name}/{path.name}", path.parent.name) for path in root.glob("*/*.png")]


@pytest.fixture
def root(tmp_path, write_class_directories):
    return write_class_directories(tmp_path / "images", red=6, green=6)


def test_load_ignores_non_image_files_and_file_names(root, read_directory_contents):
    expected_fingerprint = load_resized(root).compute_fingerprint()
    for name in (".DS_Store", "red/._red0.png", "red/Thumbs.db", "red/notes.txt", "LICENSE"):
        (root / name).write_text("not an image")
    (root / "__MACOSX/red").mkdir(parents=True)
    (root / "red/nested").mkdir()
    (root / "red/nested/cycle").symlink_to(root / "red")
    (root / "red/red1.png").rename(root / "red/nested/a é 花.PNG")
    (root / "run").mkdir()
    (root / "run/run.json").write_text('{"format_version": 1}')
    original_contents = read_directory_contents(root)

    dataset = load_resized(root)
    assert dataset.compute_fingerprint() == expected_fingerprint
    assert dataset.train.class_names == ("green", "red")
    assert sorted(path.name for path in dataset.metadata.skipped_paths) == ["LICENSE", "notes.txt"]
    assert read_directory_contents(root) == original_contents


def test_load_reads_split_directories_in_any_case_and_removes_duplicates(
    tmp_path, write_class_directories, make_image
):
    write_class_directories(tmp_path / "Train", red=3, green=3)
    write_class_directories(tmp_path / "valid", first=10, red=1, green=1)
    write_class_directories(tmp_path / "TEST", first=20, red=2)
    (tmp_path / "TEST/red").rename(tmp_path / "TEST/Red")
    make_image(0, size=(96, 72)).save(tmp_path / "TEST/Red/duplicate.jpg", quality=95)
    dataset = load_resized(tmp_path)
    assert [len(split.labels) for split in dataset.splits.values()] == [6, 2, 2]
    assert dataset.test.get_present_class_names() == ["red"]
    assert "duplicate.jpg" in dataset.metadata.warnings[0]


def test_load_accepts_class_named_train(root):
    (root / "red").rename(root / "train")
    assert load_resized(root).train.class_names == ("green", "train")


def test_load_rejects_split_directory_beside_class_directories(root, write_class_directories):
    write_class_directories(root / "train", red=1, green=1)
    with pytest.raises(UsageError, match="class directories in train, but also contains green"):
        load_resized(root)


def test_load_rejects_empty_class_directory(root):
    (root / "blue").mkdir()
    with pytest.raises(UsageError, match="blue contains no images"):
        load_resized(root)


@pytest.mark.parametrize(
    ("removed_classes", "message"),
    [(["red"], "only 'green'"), (["red", "green"], "no class directories")],
)
def test_load_rejects_fewer_than_two_class_directories(root, removed_classes, message):
    for name in removed_classes:
        shutil.rmtree(root / name)
    with pytest.raises(UsageError, match=message):
        load_resized(root)


def test_load_names_every_unreadable_image(root):
    (root / "red/x.jpg").touch()
    (root / "red/y.jpg").touch()
    with pytest.raises(UsageError, match=r"(?s)2 of 14.*x\.jpg.*y\.jpg"):
        load_resized(root)


def test_load_warns_about_conflicting_labels_and_unlabeled_images(root, make_image):
    make_image(0).save(root / "green/duplicate.bmp")
    make_image(50).save(root / "unlabeled.png")
    conflict_warning, unlabeled_warning = load_resized(root).metadata.warnings
    assert "duplicate.bmp (green) and red0.png (red)" in conflict_warning
    assert "unlabeled.png" in unlabeled_warning


def test_load_requires_equal_sizes_without_image_size(root, make_image):
    assert data.load(root).train.images.shape == (12, 36, 48, 3)
    make_image(9, size=(20, 20)).save(root / "red/small.png")
    with pytest.raises(UsageError, match=r"small\.png differ in size"):
        data.load(root)


def test_load_uses_one_intensity_range_for_high_bit_depth_images(tmp_path, make_image):
    samples = np.asarray(make_image(0), np.uint16)[..., 0]
    for name, factor in (("dim", 3), ("bright", 15)):
        (tmp_path / name).mkdir()
        Image.fromarray(samples * factor).save(tmp_path / name / "a.tif")
    dataset = load_resized(tmp_path)
    bright_mean, dim_mean = np.asarray(dataset.train.images).mean(axis=(1, 2, 3))
    assert (
        dataset.preprocessor.intensity_range
        == dataset.image_index.preprocessor.intensity_range
        == (0, 4095)
    )
    assert bright_mean / dim_mean == pytest.approx(5, rel=0.02)


def test_load_returns_same_pixels_above_cache_limit(root, monkeypatch):
    cached = load_resized(root)
    monkeypatch.setattr(lazy_array, "MAX_CACHED_BYTES", 1000)
    uncached = load_resized(root)
    assert uncached.image_index.cached_pixels is None
    assert uncached.compute_fingerprint() == cached.compute_fingerprint()
    np.testing.assert_array_equal(uncached.train.images, cached.train.images)
    np.testing.assert_array_equal(list(uncached.train.images), cached.train.images)


@pytest.mark.parametrize(
    ("header", "row_template", "encoding"),
    [
        ("path,label", "{},{}\n", "utf-8"),
        ("sep=;\r\nPath;Label;;", "{};{};;\r\n;;;\r\n", "utf-8-sig"),
        ("My images\n\nFile name\tnote\tCLASS", '"{}"\tx, y\t {} \n', "utf-16"),
        ("path , label", "{}, {}\r", "cp1252"),
    ],
)
def test_load_accepts_spreadsheet_csv_dialects(root, header, row_template, encoding):
    (root / "red").rename(root / unicodedata.normalize("NFD", "rosé"))
    rows = [
        row_template.format(path.upper().replace("/", "\\"), label)
        for path, label in list_paths_and_labels(root)
    ]
    text = unicodedata.normalize("NFC", "".join(rows))
    (root / "labels.CSV").write_bytes(f"{header}\n{text}".encode(encoding))
    expected_fingerprint = load_resized(root).compute_fingerprint()
    assert load_resized(root / "labels.CSV").compute_fingerprint() == expected_fingerprint


def test_load_reports_all_invalid_csv_rows(root):
    lines = [
        "path,label,group,split",
        "missing.png,red",
        "red/red0.png,",
        "red/red1.png,red",
        "red/red1.png,green",
        "red/red2.png,NA",
        "red/red3.png,red,a,test",
        "red/red4.png,red,a,train",
        "red/red5.png,red,,later",
    ]
    (root / "labels.csv").write_text("\n".join(lines))
    with pytest.raises(UsageError) as error_info:
        load_resized(root / "labels.csv")
    for expected in (
        "Missing files: missing.png (line 2)",
        "Blank labels: red/red0.png (line 3)",
        "Conflicting labels: red/red1.png (line 4 and line 5)",
        "Missing labels: red/red2.png (line 6) has NA",
        "more than one split: a",
        "later (line 9)",
    ):
        assert expected in str(error_info.value)


@pytest.mark.parametrize("seed", range(4))
def test_load_keeps_groups_and_duplicates_in_one_split(root, make_image, seed):
    make_image(0, size=(96, 72)).save(root / "red/red0 copy.png")
    lines = ["path,label,group"]
    for path, label in list_paths_and_labels(root):
        group = label if path.endswith(("1.png", "2.png", "3.png")) else ""
        lines.append(f"{path},{label},{group}")
    (root / "labels.csv").write_text("\n".join(lines))
    related_names = [{"red0.png", "red0 copy.png"}, {"green1.png", "green2.png", "green3.png"}]
    for options in ({"validation_fraction": 0.5}, {"train_size": 4}):
        dataset = load_resized(root / "labels.csv", seed=seed, **options)
        train_names = get_file_names(dataset.train)
        held_out_names = get_file_names(dataset.validation or dataset.test)
        for names in related_names:
            assert names.isdisjoint(train_names) or names.isdisjoint(held_out_names)


def test_load_holds_out_stratified_splits_above_cross_validation_limit(
    tmp_path, write_class_directories, monkeypatch
):
    write_class_directories(tmp_path, red=60, green=20)
    dataset = load_resized(tmp_path, folds=5)
    assert dataset.validation is None
    assert dataset.test is None
    monkeypatch.setattr("icnjax.data.dataset.MAX_CROSS_VALIDATION_IMAGES", 50)
    dataset = load_resized(tmp_path, folds=5)
    class_counts = [np.bincount(split.labels).tolist() for split in dataset.splits.values()]
    assert class_counts == [[14, 43], [3, 9], [3, 8]]
