import numpy as np
import pytest
from PIL import Image, ImageOps

from icnjax import data
from icnjax.data import arrays
from icnjax.data.dataset import load_negatives
from icnjax.data.images.decoding import ImagePreprocessor, preprocess_array
from icnjax.data.options import ReaderOptions
from icnjax.data.sources import read_labeled_split, read_unlabeled_images
from icnjax.errors import UsageError
from icnjax.ops import convert_to_float

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 5, 5, 1), np.uint8)
LABELS = np.array([10, 2, 2, 10, 1, 1])


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (IMAGES[..., 0], LABELS[:, None]),
        (IMAGES / 255, LABELS.astype(float)),
        (IMAGES.astype(np.int64), LABELS.astype(str)),
        (IMAGES.astype(np.float32), LABELS.astype(bytes)),
        (np.asfortranarray(IMAGES), np.array(["10 ", " 2", "2", "10", "1", "1"])),
    ],
)
def test_read_labeled_split_normalizes_npz_shapes_and_dtypes(tmp_path, images, labels):
    np.savez_compressed(tmp_path / "a.npz", images=images, labels=labels)
    path = (tmp_path / "a.npz").rename(tmp_path / "My Données.NPZ")
    split = read_labeled_split(path)
    np.testing.assert_allclose(convert_to_float(split.images), IMAGES / 255, atol=1e-6)
    assert split.class_names == ("1", "2", "10")
    assert split.labels.tolist() == [2, 1, 1, 2, 0, 0]


@pytest.mark.parametrize(
    ("labels", "class_names"),
    [
        (["0", "1", "0.0", "1.0", "0", "+1"], ("0", "1")),
        (np.array([0, 1, 0.0, 1.0, 0, 1], object), ("0", "1")),
        (["ash", "oak", "ash", "oak", "ASH", "oak"], ("ASH", "oak")),
        ([1, -1, 1, -1, 1, -1], ("1", "-1")),
    ],
)
def test_read_labeled_split_merges_spellings_of_two_classes(labels, class_names):
    named_arrays = {"images": IMAGES, "labels": labels}
    split = read_labeled_split(named_arrays)
    assert split.class_names == class_names
    assert split.labels.tolist() == [0, 1] * 3
    dataset = data.load({**named_arrays, "test_images": IMAGES[:1], "test_labels": labels[3:4]})
    assert dataset.test.labels.tolist() == [1]


def test_load_rejects_none_as_label():
    with pytest.raises(UsageError, match=r"missing values .* at the indices 5"):
        data.load({"images": IMAGES, "labels": ["a", "b", "a", "b", "a", None]})


def test_read_unlabeled_images_ignores_absent_and_missing_labels(tmp_path):
    np.savez(tmp_path / "a.npz", images=IMAGES, labels=[np.nan] * 6, test_images=IMAGES[:2])
    preprocessor = ImagePreprocessor(IMAGES.shape[1:])
    for split, expected in (("train", IMAGES), ("test", IMAGES[:2])):
        images = read_unlabeled_images(
            tmp_path / "a.npz", image_size=None, preprocessor=preprocessor, split=split
        )
        np.testing.assert_array_equal(images, expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"images": IMAGES / 127.5 - 1}, "Pixel values must be in"),
        ({"images": IMAGES * np.nan}, "Pixel values must be in"),
        ({"images": IMAGES.reshape(6, 25)}, r"shape \(6, 25\)"),
        ({"images": IMAGES.transpose(0, 3, 1, 2)}, "channels first"),
        ({"labels": LABELS[:5]}, "needs one label"),
        ({"labels": np.eye(6)}, "needs one label"),
        ({"labels": LABELS / 4}, "integers or strings"),
        (
            {"labels": np.array(["a", "b", " ", "a", "b", "a"])},
            r"missing values \(''\) at the indices 2\.",
        ),
        ({"labels": [0, 1, -1, 0, 1, -1]}, r"missing values \('-1'\) at the indices 2, 5\."),
        ({"labels": [0, 1, np.nan, 0, 1, 0]}, "missing values .* at the indices 2"),
        ({"labels": ["a", "b", "NA", "a", "b", "a"]}, "missing values .* at the indices 2"),
        ({"test_images": IMAGES, "test_labels": [-1] * 6}, "test_labels has missing values"),
        ({"labels": LABELS * 0}, "at least two classes"),
        ({"labels": LABELS.astype(object)}, "Object arrays"),
        ({"val_images": IMAGES, "val_labels": LABELS}, "not be used: val_images, val_labels"),
        ({"class_names": ["a", "b", "c"]}, "not be used: class_names"),
        ({"test_images": IMAGES}, "no array named 'test_labels'"),
        ({"x_test": IMAGES, "y_test": LABELS}, "must be named test_images and test_labels"),
        ({"test_images": IMAGES, "test_labels": LABELS + 1}, "not among the classes"),
        ({"test_images": IMAGES[:, :4], "test_labels": LABELS}, "test images have shape"),
    ],
)
def test_load_rejects_invalid_npz(tmp_path, overrides, message):
    np.savez(tmp_path / "a.npz", **{"images": IMAGES, "labels": LABELS, **overrides})
    with pytest.raises(UsageError, match=message):
        data.load(tmp_path / "a.npz")


def test_load_rejects_arrays_above_size_limit(tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", images=IMAGES, labels=LABELS)
    monkeypatch.setattr(arrays, "MAX_DATASET_BYTES", 100)
    with pytest.raises(UsageError, match="limit"):
        data.load(tmp_path / "a.npz")


def test_load_ignores_scalars_in_npz_but_not_in_mapping(tmp_path):
    named_arrays = {"images": IMAGES, "labels": LABELS, "seconds": 1.5}
    np.savez(tmp_path / "a.npz", **named_arrays, notes={"pickled": True})
    np.testing.assert_array_equal(read_labeled_split(tmp_path / "a.npz").images, IMAGES)
    with pytest.raises(UsageError, match="not be used: seconds"):
        data.load(named_arrays)


def test_reader_version_1_keeps_unknown_keys_and_distinct_labels():
    named_arrays = {"images": IMAGES, "labels": ["-1", "1", "1.0"] * 2, "ids": LABELS}
    dataset = data.load(named_arrays, reader_options=ReaderOptions(version=1))
    assert dataset.train.class_names == ("1", "1.0", "-1")


@pytest.mark.parametrize(("version", "resize"), [(1, ImageOps.fit), (2, Image.Image.resize)])
def test_load_resizes_arrays_and_negatives_by_reader_version(tmp_path, make_image, version, resize):
    images = [make_image(seed, size=(40, 11)) for seed in range(2)]
    expected = np.stack([resize(image, (8, 8)) for image in images])
    np.savez(tmp_path / "a.npz", images=np.stack(images), labels=[0, 1])
    for label, image in enumerate(images):
        (tmp_path / f"files/{label}").mkdir(parents=True)
        image.save(tmp_path / f"files/{label}/a.png")
    for source in (str(tmp_path / "a.npz"), str(tmp_path / "files")):
        dataset = data.load(source, image_size=8, reader_options=ReaderOptions(version=version))
        np.testing.assert_array_equal(dataset.train.images, expected[dataset.train.labels])
        for by_class in (False, True):
            negatives, _ = load_negatives(dataset, 0, source, by_class, max_count=2)
            np.testing.assert_array_equal(negatives, expected)


@pytest.mark.parametrize("channel_count", [1, 2, 3, 5])
def test_load_resizes_arrays_as_prediction_does(channel_count):
    images = np.random.default_rng(0).integers(0, 256, (2, 64, 96, channel_count), np.uint8)
    dataset = data.load({"images": images, "labels": [0, 1]}, image_size=8)
    actual = preprocess_array(images[0], dataset.preprocessor.shape, None)
    np.testing.assert_array_equal(actual, dataset.train.images[dataset.train.labels.argmin()])


def test_load_matches_test_labels_by_name():
    test_arrays = {"test_images": IMAGES[:2], "test_labels": ["10", "2"]}
    dataset = data.load({"images": IMAGES, "labels": LABELS, **test_arrays})
    assert dataset.test.labels.tolist() == [2, 1]


def test_load_orders_labels_as_in_classes_argument():
    dataset = data.load("digits", classes=(8, 3))
    assert dataset.train.class_names == dataset.test.class_names == ("8", "3")
    all_digits = read_labeled_split("digits")
    np.testing.assert_array_equal(
        dataset.test.images[dataset.test.labels == 0], all_digits.images[all_digits.labels == 8]
    )
