import numpy as np
import pytest
from PIL import ExifTags, Image

from icnjax.data.segmentation.dataset import load_segmentation_dataset
from icnjax.data.segmentation.label_map import IGNORE_LABEL
from icnjax.errors import UsageError

PALETTE = [0, 0, 0, 200, 0, 0, 0, 200, 0]


def make_striped_mask(seed, size=(24, 16)):
    """Return vertical stripes of the values 0, 1 and 2, in an order that depends on `seed`."""
    width, height = size
    return np.tile(np.random.default_rng(seed).permuted(np.arange(width) % 3), (height, 1))


def encode_grayscale(mask):
    return Image.fromarray(mask.astype(np.uint8))


def encode_with_palette(mask, palette=PALETTE):
    image = encode_grayscale(mask)
    image.putpalette(palette)
    return image


def encode_with_exif_rotation(mask):
    image = encode_with_palette(mask).transpose(Image.Transpose.ROTATE_90)
    image.getexif()[ExifTags.Base.Orientation] = 6
    return image


@pytest.fixture
def write_pairs(tmp_path, make_image):
    """Write an image and a mask for each seed, which replaces `{}` in the path templates."""

    def write_files(
        image_template="p{}.bmp",
        mask_template="p{}.png",
        *,
        encode_mask=encode_grayscale,
        seeds=range(4),
        size=(24, 16),
        directory_name="dataset",
    ):
        root = tmp_path / directory_name
        for seed in seeds:
            image_by_template = {
                image_template: make_image(seed, size=size),
                mask_template: encode_mask(make_striped_mask(seed, size)),
            }
            for template, image in image_by_template.items():
                path = root / template.format(seed)
                path.parent.mkdir(parents=True, exist_ok=True)
                image.save(path, exif=image.getexif())
        return root

    return write_files


@pytest.mark.parametrize(
    ("image_template", "mask_template", "encode_mask"),
    [
        ("p{}.png", "p{}_mask.png", encode_grayscale),
        ("p{}.BMP", "P{}.PNG", encode_grayscale),
        ("image_{}.png", "mask_{}.png", encode_grayscale),
        ("Images/p{}.png", "Masks/p{}.png", encode_grayscale),
        ("train/images/a/p{}.bmp", "train/labels/a/p{}-label.tif", encode_grayscale),
        ("images/training/p{}.png", "annotations/training/p{}.png", encode_grayscale),
        ("train_images/p{}.png", "train_masks/p{}.png", encode_grayscale),
        ("p{}.bmp", "p{}.png", encode_with_palette),
        ("p{}.bmp", "p{}.png", lambda mask: encode_grayscale(mask).convert("RGB")),
        ("p{}.bmp", "p{}.png", lambda mask: encode_grayscale(mask).convert("LA")),
        ("p{}.bmp", "p{}.png", lambda mask: Image.fromarray(mask.astype(np.uint16))),
        ("p{}.bmp", "p{}.png", lambda mask: Image.fromarray(mask.astype(np.uint16) * 257)),
        ("p{}.bmp", "p{}.png", encode_with_exif_rotation),
    ],
)
def test_load_is_independent_of_layout_and_mask_mode(
    write_pairs, image_template, mask_template, encode_mask
):
    expected = load_segmentation_dataset(write_pairs(directory_name="reference"))
    assert expected.train.class_names == ("0", "1", "2")
    assert {labels.tobytes() for labels in expected.train.labels} == {
        encode_grayscale(make_striped_mask(seed)).tobytes() for seed in range(4)
    }
    root = write_pairs(image_template, mask_template, encode_mask=encode_mask)
    (root / "notes.txt").write_text("not an image")
    (root / "._p0.png").write_text("")
    dataset = load_segmentation_dataset(root)
    assert dataset.compute_fingerprint() == expected.compute_fingerprint()
    assert dataset.metadata.skipped_paths == [root / "notes.txt"]


@pytest.mark.parametrize(
    ("mask_values", "options", "expected_names", "expected_labels"),
    [
        ((0, 255, 255), {}, ("0", "255"), [0, 1, 1]),
        ((0, 128, 255), {"classes": "abc"}, ("a", "b", "c"), [0, 1, 2]),
        ((0, 1, 255), {}, ("0", "1"), [0, 1, IGNORE_LABEL]),
        ((0, 1, 255), {"ignore_label": -1}, ("0", "1", "255"), [0, 1, 2]),
        ((0, 1, 2), {"ignore_label": 0, "classes": "ab"}, ("a", "b"), [IGNORE_LABEL, 0, 1]),
        ((0, 2, 2), {"classes": "abc"}, ("a", "b", "c"), [0, 2, 2]),
    ],
)
def test_load_maps_mask_values_to_classes(
    write_pairs, mask_values, options, expected_names, expected_labels
):
    root = write_pairs(
        encode_mask=lambda mask: encode_grayscale(np.array(mask_values)[mask]), seeds=[0]
    )
    train = load_segmentation_dataset(root, **options).train
    assert train.class_names == expected_names
    np.testing.assert_array_equal(train.labels[0], np.array(expected_labels)[make_striped_mask(0)])


def test_load_ignores_index_255_of_color_palette(write_pairs):
    palette = np.random.default_rng(0).bytes(768)
    mask_values = np.array([0, 20, 255])
    root = write_pairs(encode_mask=lambda mask: encode_with_palette(mask_values[mask], palette))
    assert load_segmentation_dataset(root).train.class_names == ("0", "20")


@pytest.mark.parametrize(
    ("file_name", "replacement", "message"),
    [
        ("p1.png", None, r"p1\.bmp has no mask"),
        ("p1.bmp", None, r"p1\.png has no (mask|image)"),
        (
            "p1.png",
            encode_grayscale(make_striped_mask(0, (20, 16))),
            r"(?s)1 of 4 images.*p1\.png is 20x16, but its image is 24x16",
        ),
        (
            "p1.png",
            encode_grayscale(make_striped_mask(0) * 7),
            r"p1\.png has the unknown label 7, 14",
        ),
        ("p1.png", encode_with_palette(make_striped_mask(0), PALETTE[::-1]), "one palette"),
        ("p1.jpg", encode_grayscale(make_striped_mask(0)), r"p1\.jpg.* share a name"),
    ],
)
def test_load_names_invalid_file(write_pairs, file_name, replacement, message):
    root = write_pairs(encode_mask=encode_with_palette)
    if replacement is None:
        (root / file_name).unlink()
    else:
        replacement.save(root / file_name)
    with pytest.raises(UsageError, match=message):
        load_segmentation_dataset(root, classes="abc")


def test_load_rejects_jpeg_masks_of_class_indices(write_pairs):
    with pytest.raises(UsageError, match="JPEG compression"):
        load_segmentation_dataset(write_pairs(mask_template="p{}_mask.jpg"))


def test_load_rejects_test_label_absent_from_training_masks(write_pairs):
    write_pairs("train/p{}.bmp", "train/p{}.png")
    root = write_pairs(
        "test/p{}.bmp",
        "test/p{}.png",
        encode_mask=lambda mask: encode_grayscale(mask + 1),
        seeds=[9],
    )
    with pytest.raises(UsageError, match=r"p9\.png has the unknown label 3"):
        load_segmentation_dataset(root)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"labels": np.zeros(2)}, r"labels of shape \(2, 16, 24\), got \(2,\)"),
        ({"labels": np.full((2, 16, 24), 300)}, r"integers in \[0, 255\], got 300"),
        ({"x_test": np.zeros(2)}, "must be named test_images and test_labels"),
    ],
)
def test_load_rejects_invalid_arrays(overrides, message):
    masks = np.stack([make_striped_mask(seed) for seed in range(2)])
    with pytest.raises(UsageError, match=message):
        load_segmentation_dataset({"images": masks * 100, "labels": masks, **overrides})


def test_load_labels_each_pixel_once_and_keeps_tiles_of_an_image_in_one_split(write_pairs):
    sizes = [(24, 16)] * 4 + [(70, 41), (9, 30), (33, 7)]
    for seed, size in enumerate(sizes):
        root = write_pairs(seeds=[seed], size=size)
    areas = np.prod(sizes, axis=1)
    for seed in range(4):
        dataset = load_segmentation_dataset(root, validation_fraction=0.3, seed=seed)
        assert dataset.train.images.shape[1:] == (16, 24, 3)
        train_pixel_count = np.count_nonzero(dataset.train.labels != IGNORE_LABEL)
        validation_pixel_count = np.count_nonzero(dataset.validation.labels != IGNORE_LABEL)
        assert train_pixel_count + validation_pixel_count == areas.sum()
        assert validation_pixel_count in areas + areas[:, None]  # The area of two images.


def test_load_downscales_masks_without_blending_and_removes_test_duplicates(write_pairs):
    options = {"encode_mask": lambda mask: encode_grayscale(mask // 2 * 2), "size": (96, 64)}
    write_pairs("train/p{}.bmp", "train/p{}.png", **options)
    root = write_pairs("test/p{}.bmp", "test/p{}.png", seeds=[3, 4], **options)
    dataset = load_segmentation_dataset(root, image_size=16)
    assert dataset.test.labels.shape == (1, 16, 24)
    assert set(dataset.train.labels.ravel()) == {0, 1}
    assert "p3.png" in dataset.metadata.warnings[0]


def test_load_keeps_crops_of_one_facade_in_one_split(write_pairs, monkeypatch, tmp_path):
    monkeypatch.setenv("ICNJAX_DATA_DIR", str(tmp_path))
    mask_seeds = range(10, 22)
    write_pairs("train/p{}.bmp", "train/p{}.png", seeds=mask_seeds, directory_name="facade")
    index_by_mask = {
        encode_grayscale(make_striped_mask(seed)).tobytes(): index
        for index, seed in enumerate(mask_seeds)
    }
    for seed in range(3):
        dataset = load_segmentation_dataset("facade", validation_fraction=0.25, seed=seed)
        indices = sorted(index_by_mask[labels.tobytes()] for labels in dataset.validation.labels)
        assert indices == [indices[0], indices[0] + 4, indices[0] + 8]
        assert dataset.validation.class_names[2] == "pillar"
