"""Tests of `scan_labeled_source`, which reads only names, so the image files are empty."""

import csv
import random

import pytest

from icnjax.data.images.sources import scan_labeled_source
from icnjax.data.options import ReaderOptions
from icnjax.errors import UsageError

VERSION_1 = ReaderOptions(version=1)


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def create_directories(root, *names):
    create_files(root, *(f"{name}/0.jpg" for name in names))


def write_lines(path, *lines, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding=encoding)
    return path


def write_labels(root, labels, encoding="utf-8"):
    create_files(root, *(f"p{index}.jpg" for index in range(len(labels))))
    rows = [f"p{index}.jpg,{label}" for index, label in enumerate(labels)]
    return write_lines(root / "labels.csv", "path,label", *rows, encoding=encoding)


def read_labels(source, *options):
    return [entry.label for entry in scan_labeled_source(source, *options).entries]


def read_classes(source, *options):
    return {
        f"{entry.split}:{entry.label}" for entry in scan_labeled_source(source, *options).entries
    }


def read_label_by_path(root, source_name="", **options):
    entries = scan_labeled_source(root / source_name, ReaderOptions(**options)).entries
    return {entry.path.relative_to(root).as_posix(): entry.label for entry in entries}


@pytest.mark.parametrize(
    ("train_name", "test_name"),
    [
        ("training_set", "test_set"),
        ("train_images", "Test Images"),
        ("TrainData", "testset"),
        ("train2017", "test2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("cars_train", "test"),
        ("train/images", "test/images"),
        ("archive/train", "archive/test"),
    ],
)
def test_scan_reads_split_directories_with_affixes(tmp_path, train_name, test_name):
    for name in (train_name, test_name):
        create_directories(tmp_path / name, "ash", "oak")
    assert read_classes(tmp_path) == {"train:ash", "train:oak", "test:ash", "test:oak"}


@pytest.mark.parametrize(
    "directories",
    [
        ["beakers", "test tubes", "dev boards"],
        ["test tubes/glass", "test tubes/plastic", "train stations/old", "train stations/new"],
        ["bus", "car", "train"],
        ["bus_images", "train_images"],
        ["road", "test track", "train track"],
        ["control", "test"],
        ["test1", "test2"],
        ["contest", "trainers"],
    ],
)
def test_scan_keeps_classes_whose_names_contain_split_words(tmp_path, directories):
    create_directories(tmp_path, *directories)
    assert read_classes(tmp_path) == {f"train:{name.split('/')[0]}" for name in directories}


@pytest.mark.parametrize(
    ("parent", "unlabeled_name"),
    [
        *(("train", name) for name in ("test", "test/images", "test/test", "test/unknown")),
        *(("train", name) for name in ("test1", "seg_pred/seg_pred", "train/no_label")),
        ("", "test_images"),
        ("", "Unlabeled"),
    ],
)
def test_scan_skips_and_reports_unlabeled_images(tmp_path, parent, unlabeled_name):
    create_directories(tmp_path / parent, "ash", "oak")
    create_directories(tmp_path, unlabeled_name)
    assert read_classes(tmp_path) == {"train:ash", "train:oak"}
    assert tmp_path / unlabeled_name / "0.jpg" in scan_labeled_source(tmp_path).skipped_paths


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["train_images", "test_images"], r"train_images has no class directories.*0\.jpg.*CSV"),
        (["training_set", "ash", "oak"], "training_set has no class directories.*ash, oak"),
        (["train_set/ash", "train_set/oak", "extra/ash"], "also contains extra"),
        (["images", "masks"], "only images, masks.*task=segmentation"),
        (["JPEGImages", "SegmentationClass"], "task=segmentation"),
        (["OK", "ok", "bad"], "differ only in case: OK and ok"),
    ],
)
def test_scan_rejects_ambiguous_directories(tmp_path, directories, message):
    create_directories(tmp_path, *directories)
    with pytest.raises(UsageError, match=message):
        scan_labeled_source(tmp_path)


def test_scan_reports_hidden_class_and_keeps_class_with_foreign_manifest(tmp_path):
    create_directories(tmp_path, "ash", "holiday", ".22 mm", "run/samples", "__MACOSX")
    create_files(tmp_path, ".git/HEAD", "notes.txt")
    write_lines(tmp_path / "holiday/album.json", '{"title": "Holiday"}')
    write_lines(tmp_path / "run/run.json", '{"format_version": 1}')
    assert read_labels(tmp_path) == ["ash", "holiday"]
    skipped_names = [path.name for path in scan_labeled_source(tmp_path).skipped_paths]
    assert skipped_names == [".22 mm", "run", "album.json", "notes.txt"]


def test_scan_merges_directories_that_differ_in_case(tmp_path):
    create_files(tmp_path, "Ash/0.jpg", "ash/0.jpg", "ash/1.jpg", "oak/0.jpg")
    assert read_labels(tmp_path) == ["ash", "ash", "ash", "oak"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("1.0 1.0 1 0 0.00", "1 1 1 0 0"),
        ("Ash ash ash OAK", "ash ash ash OAK"),
        ("1.000e+00 1 10 1E+01 \uff10 0", "1 1 10 10 0 0"),
        ("+1 1 -1 -1.0", "1 1 -1 -1"),
        *((labels, labels) for labels in ("-1 +1", "-2 -1 0 1", "a A ? -", "1.1 1.10 2.0")),
        ("none None1 Na Cl", "none None1 Na Cl"),
    ],
)
def test_scan_merges_only_spellings_of_one_label(tmp_path, labels, expected):
    assert read_labels(write_labels(tmp_path, labels.split())) == expected.split()


@pytest.mark.parametrize("value", ["NA", "#N/A", "NaN", "NULL", "-1", "-1.0", "?"])
@pytest.mark.parametrize("classes", [["0", "1"], ["ash", "oak"]])
def test_scan_rejects_missing_labels(tmp_path, classes, value):
    with pytest.raises(UsageError, match=r"Missing labels: p2\.jpg \(line 4\)"):
        scan_labeled_source(write_labels(tmp_path, [*classes, value]))


def test_scan_reads_missing_group_as_none_and_skips_unlabeled_test_rows(tmp_path):
    create_files(tmp_path, *(f"{index}.jpg" for index in range(5)))
    rows = ["0.jpg,0,NA,train", "1.jpg,1,7.0,train", "2.jpg,1,7,train", "3.jpg,0,NA,val"]
    path = write_lines(tmp_path / "a.csv", "path,label,group,subset", *rows, "4.jpg,-1,NA,test")
    entries, skipped_paths = scan_labeled_source(path)
    assert [entry.group for entry in entries] == ["", "7", "7", ""]
    assert entries[3].split == "validation"
    assert skipped_paths == [tmp_path / "4.jpg"]


@pytest.mark.parametrize(
    "notes", [['"blurry', "ok", "ok"], ['"blurry', "ok", '"dark'], ['"', "ok", '"']]
)
def test_scan_rejects_unclosed_quote_with_its_line(tmp_path, notes):
    create_files(tmp_path, "p0.jpg", "p1.jpg", "p2.jpg")
    rows = [f"p{index}.jpg,ash,{note}" for index, note in enumerate(notes)]
    with pytest.raises(UsageError, match="line 2 opens a double quote"):
        scan_labeled_source(write_lines(tmp_path / "a.csv", "path,label,note", *rows))


@pytest.mark.parametrize("seed", range(8))
def test_scan_reads_what_csv_writer_wrote(tmp_path, seed):
    generator = random.Random(seed)
    columns = generator.sample(["path", "label", "note"], 3)
    rows = [
        {
            "path": f"p{index}, a.jpg",
            "label": generator.choice(['5" nail', "ash; young", "oak"]),
            "note": "".join(generator.choices('ab ,;"\n', k=12)),
        }
        for index in range(10)
    ]
    create_files(tmp_path, *(row["path"] for row in rows))
    with (tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, delimiter=generator.choice(",;\t"))
        writer.writeheader()
        writer.writerows(rows)
    assert read_label_by_path(tmp_path, "a.csv") == {row["path"]: row["label"] for row in rows}


@pytest.mark.parametrize("source_name", ["", "train.csv"])
@pytest.mark.parametrize(
    ("directory", "lines"),
    [
        ("train", ["id,label", "1,ash", "2,oak"]),
        ("train_images", ["image_id,species", "01.jpg,ash", "02.jpg,oak"]),
        ("images", [",id,ash,oak", "0,01,1.0,0.0", "1,02,0.0,1.0"]),
        ("train/train", ["01.jpg,ash", "02.jpg,oak", "01.jpg,ash", "02.jpg,oak"]),
        ("train", ["path,label", r"C:\data\train\01.jpg,ash", "../input/train/02.jpg,oak"]),
    ],
)
def test_scan_reads_kaggle_tables(tmp_path, source_name, directory, lines):
    for parent in (directory, "test_images", "train_masks"):
        create_files(tmp_path / parent, "01.jpg", "02.jpg")
    write_lines(tmp_path / "train.csv", *lines)
    write_lines(tmp_path / "test.csv", "id", "01", "02")
    write_lines(tmp_path / "sample_submission.csv", "id,label", "01,ash", "02,ash")
    expected = {f"{directory}/01.jpg": "ash", f"{directory}/02.jpg": "oak"}
    assert read_label_by_path(tmp_path, source_name) == expected


def test_scan_finds_ids_in_several_image_directories(tmp_path):
    create_files(tmp_path, "skin_images_1/a.jpg", "skin_images_2/b.jpg")
    write_lines(tmp_path / "metadata.csv", "lesion_id,image_id,dx", "7,a,mel", "8,b,nv")
    expected = {"skin_images_1/a.jpg": "mel", "skin_images_2/b.jpg": "nv"}
    assert read_label_by_path(tmp_path) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train/1.jpg", "test/1.jpg", "test/2.jpg"], r"Missing files: 2 \(line 3\)"),
        (["a/1.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg"], "Ambiguous files.*a/1.jpg and b/1.jpg"),
    ],
)
def test_scan_never_substitutes_file_of_same_name(tmp_path, files, message):
    create_files(tmp_path, *files)
    with pytest.raises(UsageError, match=message):
        scan_labeled_source(write_lines(tmp_path / "train.csv", "id,label", "1,ash", "2,oak"))


def test_scan_prefers_class_directories_to_table_unless_column_is_set(tmp_path):
    create_directories(tmp_path, "ash", "oak")
    write_lines(tmp_path / "a.csv", "path,label,age", "ash/0.jpg,x,old", "oak/0.jpg,y,young")
    assert read_labels(tmp_path) == ["ash", "oak"]
    assert read_labels(tmp_path, ReaderOptions(label_column="age")) == ["old", "young"]
    (tmp_path / "a.csv").unlink()
    assert read_labels(tmp_path, ReaderOptions(label_column="age")) == ["ash", "oak"]


def test_scan_reads_pasted_table_with_fence_and_fullwidth_split(tmp_path):
    create_files(tmp_path, "a.jpg", "b.jpg")
    rows = ["a.jpg,ash,train", "b.jpg,oak,\uff56\uff41\uff4c"]
    path = write_lines(tmp_path / "a.csv", "```csv", "path,label,split", *rows, "```")
    assert read_classes(path) == {"train:ash", "validation:oak"}


def test_scan_reads_roboflow_tables_of_each_split(tmp_path):
    for split in ("train", "valid"):
        create_files(tmp_path / split, "a.jpg", "b.jpg", "c.jpg")
        rows = ["a.jpg, 0, 1, 0", "b.jpg, 0, 0, 1", "c.jpg, 1, 0, 0"]
        write_lines(tmp_path / split / "_classes.csv", "filename, Unlabeled, box, label", *rows)
    expected = {"train:box", "train:label", "validation:box", "validation:label"}
    assert read_classes(tmp_path) == expected
    assert [path.name for path in scan_labeled_source(tmp_path).skipped_paths] == ["c.jpg"] * 2
    assert read_labels(tmp_path / "valid") == ["box", "label"]

    write_lines(tmp_path / "valid/_classes.csv", "filename, box, label", "a.jpg, 1, 1")
    with pytest.raises(UsageError, match=r"Several labels.*valid/_classes\.csv, line 2"):
        scan_labeled_source(tmp_path)


@pytest.mark.parametrize(
    "template",
    [
        "/data/upload/3/0a1b2c3d-{}",
        "/data/local-files/?d=export/my%20photos/{}",
        "s3://bucket/my%20photos/{}?signature=a/b",
    ],
)
def test_scan_reads_label_studio_export(tmp_path, template):
    create_files(tmp_path / "my photos", "a.jpg", "b.jpg")
    rows = [f"1,ash,1,{template.format('a.jpg')}", f"1,oak,2,{template.format('b.jpg')}"]
    write_lines(tmp_path / "export.csv", "annotator,choice,id,image", *rows)
    expected = {"my photos/a.jpg": "ash", "my photos/b.jpg": "oak"}
    assert read_label_by_path(tmp_path, "export.csv") == read_label_by_path(tmp_path) == expected


def test_scan_reads_cvat_tags_and_subsets(tmp_path):
    create_files(tmp_path / "images", "Train/a.jpg", "Train/b.jpg", "Test/a.jpg")
    write_lines(
        tmp_path / "annotations.xml",
        '<annotations><image id="0" name="a.jpg" subset="Train"><tag label="ash"/></image>',
        '<image id="1" name="b.jpg" subset="Train"/>',
        '<image id="2" name="a.jpg" subset="Test"><tag label="oak"/></image></annotations>',
    )
    assert read_label_by_path(tmp_path) == {"images/Train/a.jpg": "ash", "images/Test/a.jpg": "oak"}
    assert read_classes(tmp_path) == {"train:ash", "test:oak"}
    assert scan_labeled_source(tmp_path).skipped_paths == [tmp_path / "images/Train/b.jpg"]

    write_lines(tmp_path / "annotations.xml", "<annotations><image><box/></image></annotations>")
    with pytest.raises(UsageError, match=r"no image has a tag.*box"):
        scan_labeled_source(tmp_path)


def test_scan_reads_configured_columns_and_lists_columns_otherwise(tmp_path):
    create_files(tmp_path, "a.jpg", "b.jpg")
    path = write_lines(tmp_path / "a.csv", "Bild;Art;Ort;Teil", "a;ash;x;train", "b;oak;y;test")
    options = ReaderOptions(2, "bild", "Art", "Ort", "Teil")
    entries = scan_labeled_source(path, options).entries
    assert [entry[1:] for entry in entries] == [("ash", "train", "x"), ("oak", "test", "y")]
    for changed_field, value in [("path_column", ""), ("label_column", ""), ("group_column", "z")]:
        with pytest.raises(UsageError, match="Bild, Art, Ort, Teil") as error_info:
            scan_labeled_source(path, options._replace(**{changed_field: value}))
        assert f"data.{changed_field}" in str(error_info.value)


LABELS_BY_ENCODING = {
    "cp1250": ["żółw", "łoś"],
    "cp1251": ["кошка", "собака"],
    "cp932": ["猫", "犬"],
    "gbk": ["猫", "狗"],
    "cp949": ["고양이", "개"],
}


@pytest.mark.parametrize(("encoding", "labels"), LABELS_BY_ENCODING.items())
def test_scan_determines_legacy_encoding_from_paths_or_rejects_it(tmp_path, encoding, labels):
    with pytest.raises(UsageError, match="Save the file as CSV UTF-8"):
        scan_labeled_source(write_labels(tmp_path, labels, encoding))
    create_directories(tmp_path, *labels)
    rows = [f"{label}/0.jpg,{label}" for label in labels]
    path = write_lines(tmp_path / "a.csv", "path,label", *rows, encoding=encoding)
    assert read_labels(path) == labels


def test_scan_reads_western_labels_in_windows_1252(tmp_path):
    labels = ["rosé", "Öl", "süß", "maçã", "érable à sucre", "CAFÉ", "5 µm", "AÇÃO", "été"]
    assert read_labels(write_labels(tmp_path, labels, "cp1252")) == labels


def test_scan_keeps_classes_of_reader_version_1(tmp_path):
    labels = ["1", "1.0", "NA", "-1", "unlabeled"]
    assert read_labels(write_labels(tmp_path / "table", labels), VERSION_1) == labels
    create_directories(tmp_path / "tree", "Ash", "ash", "holiday", "test_set")
    write_lines(tmp_path / "tree/holiday/album.json", "{}")
    assert read_labels(tmp_path / "tree", VERSION_1) == ["Ash", "ash", "test_set"]
