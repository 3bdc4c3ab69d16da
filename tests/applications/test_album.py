import collections
import csv
import errno
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

import icnjax
from icnjax.applications.album.directory import AlbumDirectory
from icnjax.applications.album.thumbnails import encode_thumbnail
from icnjax.cli.main import main
from icnjax.errors import UsageError

STORED_PHOTOS_DIRECTORY = Path(__file__).parents[1] / "stored/format1/photos"


@pytest.fixture(scope="module")
def shared_album_directory(photos_run_directory, tmp_path_factory):
    """An album of ten red and ten green images. Tests use a copy."""
    path = tmp_path_factory.mktemp("album")
    icnjax.Album.create(path, photos_run_directory.parent / "photos", workdir=photos_run_directory)
    return path


@pytest.fixture
def album_directory(shared_album_directory, tmp_path):
    return shutil.copytree(shared_album_directory, tmp_path / "album")


def test_sort_proposes_class_that_later_images_match(
    album_directory, write_class_directories, tmp_path, read_directory_contents
):
    input_directory = write_class_directories(tmp_path / "new", first=101, red=5, green=5, blue=6)
    (input_directory / "broken.png").write_text("not an image")
    original_inputs = read_directory_contents(input_directory)
    output_directory = tmp_path / "out"
    album = icnjax.Album(album_directory)

    placements = album.sort(input_directory, copy_to=output_directory, keep_proposed=True)

    counts = collections.Counter(
        (placement.path.parent.name, placement.label) for placement in placements
    )
    assert counts["red", "red"] + counts["green", "green"] >= 9
    assert counts["blue", "new-1"] == 6
    assert counts["new", None] == 1
    assert album.classes.items() >= {"green": 10, "new-1": 6, "red": 10}.items()
    assert "broken.png" in (album_directory / "sorted.html").read_text()
    copied_files = read_directory_contents(output_directory / "new-1").values()
    blue_files = read_directory_contents(input_directory / "blue").values()
    assert sorted(copied_files) == sorted(blue_files)
    assert read_directory_contents(input_directory) == original_inputs

    # The class name is unsafe in a path and in HTML, and two different files have the same name.
    album.rename("new-1", "../<blue>")
    later_directory = write_class_directories(tmp_path / "later", first=200, blue=1)
    (later_directory / "blue/blue200.png").rename(later_directory / "blue101.png")
    later_inputs = [input_directory / "blue/blue101.png", later_directory]
    for _ in range(2):
        album.sort(later_inputs, copy_to=output_directory)
    copy_names = sorted(path.name for path in (output_directory / "_.__blue_").iterdir())
    assert copy_names == ["blue101 (2).png", "blue101.png"]
    assert "&lt;blue&gt;" in (album_directory / "album.html").read_text()


def sort_into_labels(album, inputs, **options):
    """Sort with a threshold at which only an image of the album matches."""
    return [placement.label for placement in album.sort(inputs, threshold=0.99999, **options)]


def test_sort_never_reuses_proposed_name_for_other_images(
    album_directory, shared_album_directory, write_class_directories, tmp_path
):
    first, second, third, fourth = (
        write_class_directories(tmp_path / f"input{seed}", first=seed, blue=1) for seed in range(4)
    )
    output_directory = tmp_path / "out"
    album = icnjax.Album(album_directory)

    assert sort_into_labels(album, second) == ["new-1"]  # A preview reserves no name.
    for _ in range(2):
        assert sort_into_labels(album, first, copy_to=output_directory) == ["new-1"]
        assert sort_into_labels(album, second, copy_to=output_directory) == ["new-2"]
    assert sort_into_labels(album, third, keep_proposed=True) == ["new-3"]
    album.rename("new-3", "sky")
    assert sort_into_labels(album, fourth) == ["new-4"]

    other_album = icnjax.Album(shutil.copytree(shared_album_directory, tmp_path / "other"))
    assert sort_into_labels(other_album, fourth, copy_to=tmp_path / "elsewhere") == ["new-1"]
    for _ in range(2):
        assert sort_into_labels(other_album, fourth, copy_to=output_directory) == ["new-3"]
    copies = sorted(path.relative_to(output_directory) for path in output_directory.glob("*/*"))
    assert copies == [Path("new-1/blue0.png"), Path("new-2/blue1.png"), Path("new-3/blue3.png")]


def test_sort_command_copies_with_read_only_album(
    album_directory, write_class_directories, tmp_path, monkeypatch, capsys, read_directory_contents
):
    def deny_writes(function):
        def call(path, mode, *args, **kwargs):
            is_write = (
                mode & (os.O_WRONLY | os.O_RDWR) if isinstance(mode, int) else "r" not in mode
            )
            if is_write and str(path).startswith(str(album_directory)):
                raise OSError(errno.EROFS, "Read-only file system")
            return function(path, mode, *args, **kwargs)

        return call

    original_contents = read_directory_contents(album_directory)
    input_directories = [
        write_class_directories(tmp_path / f"input{seed}", first=seed, blue=1) for seed in range(2)
    ]
    monkeypatch.setattr("os.open", deny_writes(os.open))
    monkeypatch.setattr("io.open", deny_writes(open))
    monkeypatch.setattr("os.access", lambda path, mode: Path(path) != album_directory)
    command = ["album", "sort", f"--album={album_directory}", f"--copy-to={tmp_path}/out"]

    for input_directory in input_directories:
        assert main([*command, "--threshold=0.99999", str(input_directory)]) == 0

    stdout, stderr = capsys.readouterr()
    assert "blue1.png,new-2,true" in stdout
    assert "page:" not in stderr
    assert (tmp_path / "out/new-2/blue1.png").exists()
    assert main([*command, "--keep-proposed", str(input_directories[0])]) == 2
    assert "is read-only" in capsys.readouterr().err
    assert read_directory_contents(album_directory) == original_contents


def test_add_keeps_different_files_with_equal_pixels(album_directory, make_image, tmp_path):
    paths = [tmp_path / "first.png", tmp_path / "second.png"]
    album = icnjax.Album(album_directory)
    for path in paths:
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text("Title", path.stem)
        make_image(0, "blue").save(path, pnginfo=metadata)
        album.add(path, path.stem)

    assert [placement.label for placement in album.sort(paths)] == ["first", "second"]
    album.add(shutil.copy(paths[0], tmp_path / "copy.png"), "second")
    assert album.classes == {"green": 10, "red": 10, "second": 2}


@pytest.mark.parametrize(
    ("name", "orientation", "reader_version", "expected_size"),
    [
        ("wide.png", 1, 2, (112, 28)),
        ("rotated.jpg", 6, 2, (28, 112)),
        ("rotated.tif", 6, 2, (28, 112)),
        ("cropped.jpg", 1, 1, (112, 112)),
    ],
)
def test_encode_thumbnail_restores_aspect_ratio_of_stretched_input(
    tmp_path, name, orientation, reader_version, expected_size
):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", (400, 100)).save(tmp_path / name, exif=exif)
    thumbnail = encode_thumbnail(tmp_path / name, np.zeros((224, 224, 3), np.uint8), reader_version)
    assert Image.open(io.BytesIO(thumbnail)).size == expected_size


def test_sort_skips_its_copies_inside_input_directory(
    album_directory, write_class_directories, tmp_path
):
    input_directory = write_class_directories(tmp_path / "new", first=101, red=2)
    album = icnjax.Album(album_directory)
    for _ in range(2):
        assert len(album.sort(input_directory, copy_to=input_directory / "sorted")) == 2


def test_sort_command_prints_empty_row_for_unreadable_file(album_directory, tmp_path, capsys):
    broken_path = tmp_path / "broken.png"
    broken_path.write_text("not an image")

    assert main(["album", "sort", f"--album={album_directory}", str(broken_path)]) == 1

    stdout, stderr = capsys.readouterr()
    assert list(csv.reader(stdout.splitlines())) == [
        ["path", "label", "proposed", "matches", "avidity"],
        [str(broken_path), "", "", "", ""],
    ]
    assert "broken.png" in stderr
    assert "1 of the input files could not be read" in stderr


def test_add_builds_class_from_one_image(album_directory, write_class_directories, tmp_path):
    example_directory = write_class_directories(tmp_path / "example", blue=1)
    command = ["album", "add", f"--album={album_directory}", "--label=sky", str(example_directory)]
    assert main(command) == 0

    state = AlbumDirectory(album_directory).read_state()
    antibodies = state.antibodies[state.antibody_classes == state.class_names.index("sky")]
    assert len(np.unique(antibodies, axis=0)) > 50
    input_directory = write_class_directories(tmp_path / "new", first=101, blue=5)
    labels = [placement.label for placement in icnjax.Album(album_directory).sort(input_directory)]
    assert labels.count("sky") >= 4


def test_album_is_unchanged_after_invalid_input(
    album_directory,
    photos_run_directory,
    write_class_directories,
    tmp_path,
    read_directory_contents,
):
    album = icnjax.Album(album_directory)
    original_contents = read_directory_contents(album_directory)
    input_directory = write_class_directories(tmp_path / "new", blue=2)
    (input_directory / "blue/broken.jpg").touch()
    image_path = input_directory / "blue/blue0.png"

    with pytest.raises(UsageError, match=r"broken\.jpg"):
        album.add(input_directory)
    with pytest.raises(UsageError, match="require a label"):
        album.add(image_path)
    with pytest.raises(UsageError, match="blank"):
        album.add(image_path, " ")
    with pytest.raises(UsageError, match="Did you mean 'red'"):
        album.rename("rde", "rose")
    with pytest.raises(UsageError, match=r"threshold must be a number in \[0, 1\], got 2"):
        album.sort(image_path, threshold=2)
    with pytest.raises(UsageError, match="already an album"):
        icnjax.Album.create(album_directory, input_directory, workdir=photos_run_directory)
    with pytest.raises(UsageError, match="other files"):
        icnjax.Album.create(input_directory, input_directory, workdir=photos_run_directory)
    with pytest.raises(UsageError, match="not an album"):
        icnjax.Album(input_directory)
    assert read_directory_contents(album_directory) == original_contents


def test_album_survives_sigkill_during_write(album_directory, run_python):
    script = """
import os, signal, sys
import numpy
import icnjax

def write_partially_and_kill(file, **arrays):
    file.write(b"PK truncated")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)

numpy.savez = write_partially_and_kill
icnjax.Album(sys.argv[1]).rename("red", "rose")
"""
    with pytest.raises(AssertionError):
        run_python("-c", script, album_directory)

    assert (album_directory / ".album.npz.partial").read_bytes() == b"PK truncated"
    album = icnjax.Album(album_directory)
    assert album.classes == {"green": 10, "red": 10}
    album.rename("red", "green")
    assert album.classes == {"green": 20}


def test_format_1_album_and_run_give_stored_results(tmp_path, write_class_directories):
    """Never regenerate the stored directories: they represent what users have on disk."""
    stored_directory = shutil.copytree(STORED_PHOTOS_DIRECTORY, tmp_path / "stored")
    expected = json.loads((stored_directory / "expected.json").read_text())
    input_directory = write_class_directories(tmp_path / "new", first=101, red=1, green=1, blue=1)

    predictions = icnjax.predict(stored_directory / "run", input_directory)
    labels_and_familiarity = [[prediction.label, prediction.familiar] for prediction in predictions]
    assert labels_and_familiarity == expected["answers"]
    confidences = [prediction.confidence for prediction in predictions]
    assert confidences == pytest.approx(expected["confidence"], abs=0.01)
    assert "Cross-validation" in icnjax.report(stored_directory / "run").read_text()

    album = icnjax.Album(stored_directory / "album")
    placements = album.sort(input_directory, keep_proposed=True)
    assert [placement.label for placement in placements] == ["new-1", "green", "red"]
    assert album.classes == {"green": 10, "new-1": 1, "red": 10}

    album.add(write_class_directories(tmp_path / "old", red=1), "green")
    assert album.classes == {"green": 11, "new-1": 1, "red": 9}
