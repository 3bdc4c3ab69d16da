import hashlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from icnjax.data.dataset import load
from icnjax.data.images import matching
from icnjax.data.images.grouping import group_images
from icnjax.data.images.neighbors import find_neighbors, quantize_descriptors
from icnjax.data.images.registration import Alignments, verify_alignments
from icnjax.data.options import ReaderOptions
from icnjax.data.segmentation.splitting import split_examples
from icnjax.data.splits import assign_stratified_folds

CLASS_NAMES = ("ash", "oak")


def draw_texture(seed, size=128, cell_count=8):
    cells = np.random.default_rng(seed).integers(30, 225, (cell_count, cell_count, 3), np.uint8)
    return resize(cells, size)


def resize(pixels, size):
    return np.array(Image.fromarray(pixels).resize((size, size)))


def draw_frame(index, has_defect, shift=0):
    random = np.random.default_rng(index)
    row, column = random.integers(0, shift + 1, 2)
    frame = draw_texture(0, 128 + shift)[row : row + 128, column : column + 128]
    if has_defect:
        row, column = random.integers(10, 100, 2)
        frame[row : row + 11, column : column + 11] = 200, 20, 20
    return (frame + random.normal(0, 3, frame.shape)).clip(0, 255).astype(np.uint8)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def make_thumbnails(images):
    thumbnails = matching.allocate_thumbnails(len(images), byte_count=0)
    for index, image in enumerate(images):
        thumbnails.set_image(index, image)
    return thumbnails


def group_arrays(images):
    digests = [hashlib.sha256(image.tobytes()).digest() for image in images]
    labels = [0] * len(images)
    return group_images(make_thumbnails(images), digests, labels, lambda i: images[i].shape)


def make_example(image, split="train"):
    mask = (image[..., 0] > 128).astype(np.uint8)
    return SimpleNamespace(name="mask.png", split=split, image=image, mask=mask)


def get_names(split):
    return {path.name for path in split.images.paths}


@pytest.fixture(scope="module")
def augmented_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("augmented")
    for index in range(8):
        photo, directory = draw_texture(index), root / CLASS_NAMES[index % 2]
        copies = {
            "original": photo,
            "mirrored": photo[:, ::-1],
            "inverted": photo[::-1],
            "rescaled": resize(photo, 80),
            "cropped": photo[13:, 13:],
            "narrow": photo[5:, 28:110],
            "both": photo[:100, 105:10:-1],
            "darker": photo[8:120, :115] // 4 * 3,
        }
        for name, pixels in copies.items():
            save_image(directory / f"{index}_{name}.jpg", pixels)
        save_image(directory / f"{index}_compressed.jpg", photo, quality=40)
    return root


def test_load_groups_exactly_the_copies_of_each_photo(augmented_directory):
    images = load(augmented_directory, image_size=64).train.images
    photo_ids = np.array([path.name.split("_")[0] for path in images.paths])
    expected = photo_ids[:, None] == photo_ids
    np.testing.assert_array_equal(images.group_ids[:, None] == images.group_ids, expected)


def test_load_keeps_groups_of_reader_version_1(augmented_directory):
    options = ReaderOptions(version=1)
    images = load(augmented_directory, image_size=64, reader_options=options).train.images
    group_sizes = np.bincount(images.group_ids)[images.group_ids]
    for path, group_size in zip(images.paths, group_sizes, strict=True):
        is_whole_copy = path.stem.endswith(("original", "rescaled", "compressed"))
        assert group_size == (3 if is_whole_copy else 1)


@pytest.mark.parametrize(
    ("frame_count", "suffix", "shift"), [(60, "jpg", 0), (12, "png", 0), (24, "jpg", 3)]
)
def test_load_scores_and_cross_validates_frames_of_fixed_camera(
    tmp_path, frame_count, suffix, shift
):
    for index in range(frame_count):
        split = "train" if index < frame_count * 2 // 3 else "test"
        path = tmp_path / split / CLASS_NAMES[index % 2] / f"{index}.{suffix}"
        save_image(path, draw_frame(index, index % 2, shift), quality=92)
    (tmp_path / f"test/ash/copy.{suffix}").write_bytes(
        (tmp_path / f"train/ash/0.{suffix}").read_bytes()
    )
    dataset = load(tmp_path, image_size=64)
    expected_indices = range(frame_count * 2 // 3, frame_count)
    assert get_names(dataset.test) == {f"{index}.{suffix}" for index in expected_indices}
    train = dataset.train
    fold_indices = assign_stratified_folds(train.labels, train.images.group_ids, [1] * 4, seed=0)
    assert np.bincount(fold_indices).tolist() == [frame_count // 6] * 4


def test_load_removes_only_the_same_picture_from_test_split(tmp_path):
    photos = [draw_texture(index) for index in range(8)]
    for index, photo in enumerate(photos):
        save_image(tmp_path / f"train/{CLASS_NAMES[index // 7]}/{index}.jpg", photo)
    retouched = photos[5].copy()
    retouched[40:50, 40:50] = 255
    test_images = {
        "ash/rescaled.jpg": resize(photos[0], 90),
        "ash/converted.png": photos[1],
        "ash/saved_again.jpg": np.asarray(Image.open(tmp_path / "train/ash/2.jpg")),
        "ash/mirrored.jpg": photos[3][:, ::-1],
        "oak/opposite_class.jpg": photos[4][:, ::-1],
        "ash/retouched.png": retouched,
        "ash/cropped.jpg": photos[6][20:, 20:],
    }
    for name, pixels in test_images.items():
        save_image(tmp_path / "test" / name, pixels)
    dataset = load(tmp_path, image_size=64)
    assert get_names(dataset.test) == {"opposite_class.jpg", "retouched.png", "cropped.jpg"}
    assert "cropped.jpg" in dataset.metadata.warnings[1]


def test_group_images_keeps_short_burst_in_one_group():
    images = [draw_frame(index, has_defect=False) for index in range(3)]
    groups = group_arrays(images + [draw_texture(seed) for seed in range(1, 20)])
    assert np.bincount(groups.group_ids)[groups.group_ids].tolist() == [3] * 3 + [1] * 19
    assert len(set(groups.picture_ids)) == 22


def test_group_images_separates_one_object_on_different_backgrounds():
    rows, columns = np.ogrid[:128, :128]
    images = [draw_texture(seed) // 2 for seed in range(30)]
    for index, image in enumerate(images):
        image[np.hypot(rows - 50 - index, columns - 64) < 30] += 120
    assert len(set(group_arrays(images).group_ids)) == 30


def test_group_images_does_not_merge_class_of_rendered_shapes():
    random = np.random.default_rng(0)
    rows, columns = np.ogrid[:64, :64]
    images = []
    for row, column, radius in random.uniform((24, 24, 12), (40, 40, 20), (60, 3)):
        disc = np.hypot(rows - row, columns - column) < radius
        images.append(disc[..., None].astype(np.uint8) * 255)
    assert np.bincount(group_arrays(images).group_ids).max() <= 6


def test_group_images_relates_only_identical_blank_images():
    images = [np.full((8, 8, 1), level, np.uint8) for level in (1, 2, 255, 1)]
    group_ids = group_arrays(images).group_ids
    assert group_ids[0] == group_ids[3]
    assert len(set(group_ids)) == 3
    assert group_arrays(images[:1]).group_ids.tolist() == [0]


def test_group_images_ignores_image_order():
    images = [draw_texture(seed)[start:, start:] for seed in range(5) for start in (0, 20)]
    expected = group_arrays(images).group_ids
    np.testing.assert_array_equal(group_arrays(images[::-1]).group_ids[::-1], expected)


def test_group_images_finds_crops_with_coarse_thumbnails(monkeypatch):
    monkeypatch.setattr(matching, "_MAX_DETAILED_SMALL_IMAGES", 0)
    images = [draw_texture(seed)[start:, start:] for seed in range(40) for start in (0, 13)]
    group_ids = group_arrays(images).group_ids
    assert np.mean(group_ids[::2] == group_ids[1::2]) >= 0.95
    assert len(set(group_ids[::2])) == 40


def test_verify_alignments_recovers_mirrored_crop():
    photo = draw_texture(0)
    thumbnails = make_thumbnails([photo, photo[32:, :96][:, ::-1], draw_texture(1)])
    estimates = Alignments(
        np.array([[0, 1], [0, 2]]), np.array([[1.25, -1.4]] * 2), np.array([[-0.3, 1.0]] * 2)
    )
    pairs, scales, offsets = verify_alignments(thumbnails.grayscale, estimates)
    assert pairs.tolist() == [[0, 1]]
    np.testing.assert_allclose(scales, [[4 / 3, -4 / 3]], atol=0.01)
    np.testing.assert_allclose(offsets, [[-1 / 3, 1]], atol=0.01)


def test_find_neighbors_finds_perturbed_descriptors():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(2000, 24)).repeat(2, axis=0) + random.normal(0, 0.1, (4000, 24))
    pairs, _ = find_neighbors(quantize_descriptors(vectors), np.arange(4000), 1, 0.95)
    assert (pairs[:, 0] // 2 == pairs[:, 1] // 2).all()
    assert len(pairs) > 1980


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_split_examples_keeps_overlapping_crops_in_one_split(dtype):
    examples = []
    for seed in range(4):
        photo = draw_texture(seed, 192, cell_count=20)
        if dtype == np.float32:
            photo = np.dstack([photo * 50.0, np.ones((192, 192))]).astype(dtype)
        examples += [make_example(photo[:96, start : start + 96]) for start in (0, 48, 96)]
    for seed in range(3):
        indices, warnings = split_examples(examples, None, seed, None, 0.1, reader_version=2)
        assert len(indices["validation"]) == 3
        assert len(set(indices["validation"] // 3)) == 1
        assert len(indices["train"]) == 9
        assert not warnings
    assert len(split_examples(examples, None, 0, None, 0.1, 1).indices["validation"]) == 1


def test_split_examples_holds_out_region_of_overlapping_tiles():
    scan = draw_texture(0, 336, cell_count=36)
    corners = np.array([(row, column) for row in range(6) for column in range(6)]) * 48
    examples = [make_example(scan[y : y + 96, x : x + 96]) for y, x in corners]
    indices, warnings = split_examples(examples, None, 0, None, 0.1, reader_version=2)
    assert len(indices["validation"]) == 4
    assert len(indices["train"]) >= 18
    offsets = corners[indices["train"], None] - corners[indices["validation"]]
    assert (96 - np.abs(offsets)).clip(0).prod(axis=-1).max() == 0
    assert "adjoin a validation image" in warnings[0]


def test_split_examples_keeps_frames_of_fixed_camera():
    examples = [
        make_example(draw_frame(index, index % 2), "train" if index < 10 else "test")
        for index in range(15)
    ]
    indices, _ = split_examples(examples, None, 0, None, 0.2, reader_version=2)
    assert [len(split) for split in indices.values()] == [8, 2, 5]
