"""The layouts and mask encodings of annotation tools all load as the masks that were drawn."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image, ImageFilter
from pycocotools import mask as coco_mask

from icnjax.data.options import ReaderOptions
from icnjax.data.segmentation.dataset import (
    load_segmentation_dataset,
    load_segmentation_test_split,
)
from icnjax.data.segmentation.label_map import IGNORE_LABEL, LabelMap
from icnjax.data.segmentation.masks import find_images_without_masks
from icnjax.errors import UsageError
from icnjax.reporting.segmentation_sections import encode_mask_png

# pycocotools converts its buffers with a protocol that NumPy has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

HEIGHT, WIDTH = 40, 48
SEEDS = range(4)
COLORS = np.array([(0, 0, 0), (50, 180, 80), (200, 30, 30)], np.uint8)
NAMES = ("background", "leaf", "spot")
CVAT_LABEL_MAP = (
    "# label:color_rgb:parts:actions\nbackground:0,0,0::\nleaf:50,180,80::\nspot:200,30,30::\n"
)


def get_boxes(seed):
    """Return the left, top, right and bottom of a leaf and of a spot on it."""
    return [(3 + seed, 5, 37 + seed, 35), (13 + seed, 13, 27 + seed, 27)]


def make_labels(seed, class_count=3):
    labels = np.zeros((HEIGHT, WIDTH), np.uint8)
    for label, (left, top, right, bottom) in enumerate(get_boxes(seed)[: class_count - 1], 1):
        labels[top:bottom, left:right] = label
    return labels


def make_photo(seed):
    """Return a random image whose top left block encodes `seed`."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    photo = np.array(Image.fromarray(coarse).resize((WIDTH, HEIGHT)))
    photo[:16, :16] = 20 * seed
    return photo


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    elif isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


def write_pairs(
    root, image_name="images/{}.jpg", mask_name="masks/{}.png", make_mask=make_labels, seeds=SEEDS
):
    for seed in seeds:
        write_file(root / image_name.format(seed), make_photo(seed))
        write_file(root / mask_name.format(seed), make_mask(seed))
    return root


def get_seeds(split):
    return [round(image[4, 4, 0] / 20) for image in split.images] if split else []


def compute_agreement(split, class_count=3):
    """Return the fraction of pixels whose label is the one that was drawn."""
    return np.mean(split.labels == [make_labels(seed, class_count) for seed in get_seeds(split)])


def get_seeds_by_split(dataset):
    return [sorted(get_seeds(split)) for split in dataset.splits.values()]


def make_binary_mask(seed):
    return make_labels(seed, 2) * 255


def make_color_mask(seed):
    return COLORS[make_labels(seed)]


def make_palette_mask(seed):
    image = Image.fromarray(make_labels(seed))
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    return image


def compress(pixels, quality=75):
    """Return the pixels after a round trip through JPEG."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def blur(pixels, radius=0.7):
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius)))


def paint_layer(seed, paint, transparent):
    return np.array([(*transparent, 0), (*paint, 160)], np.uint8)[make_labels(seed, 2)]


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("img_dir/a/{}.jpg", "ann_dir/a/{}.png"),
        ("JPEGImages/{}.jpg", "SegmentationClassPNG/{}.png"),
        ("images/cat_{}.jpg", "annotations/trimaps/cat_{}.png"),
        ("Leaf Segmentation/Image/{}.png", "Leaf Segmentation/Mask/{}.png"),
        ("CameraRGB/{}.png", "CameraSeg/{}.png"),
        ("original_images/{}.jpg", "label_images_semantic/{}.png"),
        ("train/{}.jpg", "train_masks/{}_mask.gif"),
        ("train/{}.png", "train_labels/{}_L.png"),
        ("train/{}.png", "trainannot/{}.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("{}_json/img.png", "{}_json/label.png"),
        ("images/mask_{}.jpg", "masks/mask_{}.png"),
        ("mask_{}.jpg", "mask_{}.png"),
        ("mask_{}.jpg", "mask_{}_mask.png"),
        ("wine{}_label.png", "wine{}_label_mask.png"),
        ("test tubes/{}.jpg", "test tubes/{}.png"),
    ],
)
def test_load_pairs_layout(tmp_path, image_name, mask_name):
    dataset = load_segmentation_dataset(write_pairs(tmp_path, image_name, mask_name))
    assert get_seeds_by_split(dataset) == [[0, 1, 2, 3], [], []]
    assert compute_agreement(dataset.train) == 1


@pytest.mark.parametrize(
    ("directories", "version", "expected"),
    [
        (("beakers", "test tubes"), 2, [[0, 1], [], []]),
        (("beakers", "test tubes"), 1, [[0], [], [1]]),
        (("train tracks", "test tubes"), 2, [[0, 1], [], []]),
        (("leaf_train", "leaf_test"), 2, [[0], [], [1]]),
        (("train", "test_hard"), 2, [[0], [], [1]]),
        (("training_set", "val2017"), 2, [[0], [1], []]),
    ],
)
def test_load_takes_only_split_directories_for_splits(tmp_path, directories, version, expected):
    for seed, directory in enumerate(directories):
        write_pairs(tmp_path / directory, seeds=[seed])
    dataset = load_segmentation_dataset(tmp_path, reader_options=ReaderOptions(version))
    assert get_seeds_by_split(dataset) == expected


def test_load_reads_voc_with_previews_instances_and_split_lists(tmp_path):
    write_pairs(tmp_path, "JPEGImages/{}.jpg", "SegmentationClass/{}.png", make_palette_mask)
    for seed in SEEDS:
        write_file(tmp_path / f"SegmentationObject/{seed}.png", make_labels(seed) * 3)
        write_file(tmp_path / f"SegmentationClassVisualization/{seed}.jpg", make_photo(seed))
    write_file(tmp_path / "JPEGImages/detection_only.jpg", make_photo(9))
    write_file(tmp_path / "class_names.txt", "_background_\nleaf\nspot")
    write_file(tmp_path / "ImageSets/Main/val.txt", "0\n")
    for name, content in {"train": "0\n1\n2\n", "val": "3\r\n", "trainval": "0\n1\n2\n3"}.items():
        write_file(tmp_path / f"ImageSets/Segmentation/{name}.txt", content)
    dataset = load_segmentation_dataset(tmp_path)
    assert get_seeds_by_split(dataset) == [[0, 1, 2], [3], []]
    assert dataset.train.class_names == NAMES
    assert compute_agreement(dataset.train) == 1
    assert "detection_only.jpg" in dataset.metadata.warnings[0]

    write_file(tmp_path / "ImageSets/Segmentation/val.txt", "2\n")
    with pytest.raises(UsageError, match=r"2\.jpg is listed in both"):
        load_segmentation_dataset(tmp_path)


def test_load_reads_oxford_pets(tmp_path):
    write_pairs(
        tmp_path,
        "images/cat_{}.jpg",
        "annotations/trimaps/cat_{}.png",
        lambda s: make_labels(s) + 1,
    )
    write_file(tmp_path / "annotations/trainval.txt", "cat_0 1 1 1\ncat_1 1 1 1\n")
    write_file(tmp_path / "annotations/test.txt", "cat_2 1 1 1\n")
    dataset = load_segmentation_dataset(tmp_path, classes=("pet", "background", "border"))
    assert get_seeds_by_split(dataset) == [[0, 1, 3], [], [2]]
    assert dataset.label_map.values == [1, 2, 3]
    assert compute_agreement(dataset.test) == 1


def test_load_excludes_test_directory_without_masks(tmp_path):
    write_pairs(tmp_path, "train/{}.jpg", "train_masks/{}.png")
    write_file(tmp_path / "test/9.jpg", make_photo(9))
    dataset = load_segmentation_dataset(tmp_path)
    assert get_seeds_by_split(dataset) == [[0, 1, 2, 3], [], []]
    assert "9.jpg" in dataset.metadata.warnings[0]


def test_load_lists_files_of_unknown_layout(tmp_path):
    write_pairs(tmp_path, "a/{}.png", "b/{}.png")
    with pytest.raises(UsageError, match=r"4 files such as a/0\.png, 4 files such as b/0\.png"):
        load_segmentation_dataset(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "content", "make_mask", "min_agreement"),
    [
        ("labelmap.txt", CVAT_LABEL_MAP, make_color_mask, 1),
        ("labelmap.txt", CVAT_LABEL_MAP, make_labels, 1),
        ("labelmap.txt", CVAT_LABEL_MAP, lambda seed: compress(make_color_mask(seed)), 0.97),
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, leaf\n2, spot", make_labels, 1),
        (
            "class_dict.csv",
            "\ufeffname,r,g,b\r\nbackground,0,0,0\r\nleaf,50,180,80\r\nspot,200,30,30\r\n",
            make_color_mask,
            1,
        ),
    ],
)
def test_load_names_classes_from_label_file(tmp_path, file_name, content, make_mask, min_agreement):
    write_file(write_pairs(tmp_path, make_mask=make_mask) / file_name, content)
    dataset = load_segmentation_dataset(tmp_path)
    assert dataset.train.class_names == NAMES
    assert compute_agreement(dataset.train) >= min_agreement
    assert dataset.metadata.skipped_paths == []


def test_load_matches_names_across_differently_numbered_label_files(tmp_path):
    write_pairs(tmp_path / "train", "{}.jpg", "{}_mask.png", seeds=[0])
    write_pairs(tmp_path / "valid", "{}.jpg", "{}_mask.png", lambda s: 2 - make_labels(s), [1])
    write_file(tmp_path / "train/_classes.csv", "0, background\n1, leaf\n2, spot")
    write_file(tmp_path / "valid/_classes.csv", "0, spot\n1, leaf\n2, background")
    assert compute_agreement(load_segmentation_dataset(tmp_path).validation) == 1


def test_load_rejects_color_absent_from_label_file(tmp_path):
    write_pairs(tmp_path, make_mask=make_color_mask)
    write_file(tmp_path / "labelmap.txt", "background:0,0,0::\nleaf:50,180,80::")
    with pytest.raises(UsageError, match=r"unknown color \(200, 30, 30\)\. Add it to .*labelmap"):
        load_segmentation_dataset(tmp_path)


@pytest.mark.parametrize(
    ("mask_name", "make_mask", "min_agreement"),
    [
        ("{}_mask.jpg", make_binary_mask, 1),
        ("{}_mask.jpg", lambda seed: np.dstack([make_binary_mask(seed)] * 3), 1),
        ("{}.png", lambda seed: compress(make_binary_mask(seed), 20 + 25 * seed), 1),
        ("{}.png", lambda seed: blur(make_binary_mask(seed)), 0.99),
        ("{}.png", lambda seed: blur(make_binary_mask(seed), 2), 0.98),
        ("{}.png", lambda seed: make_labels(seed, 2) * (255 if seed % 2 else 1), 1),
        ("{}.png", lambda s: compress(make_binary_mask(s)) if s else make_labels(s, 2), 1),
        ("{}.png", lambda seed: paint_layer(seed, (0, 0, 0), (0, 0, 0)), 1),
        ("{}.png", lambda seed: paint_layer(seed, (255, 255, 255), (255, 255, 255)), 1),
        ("{}.png", lambda seed: np.dstack([make_photo(seed), make_binary_mask(seed)]), 1),
    ],
)
def test_load_reads_binary_masks_with_255_as_object(tmp_path, mask_name, make_mask, min_agreement):
    train = load_segmentation_dataset(write_pairs(tmp_path, "{}.jpg", mask_name, make_mask)).train
    assert train.class_names == ("0", "255")
    assert compute_agreement(train, class_count=2) >= min_agreement


def test_load_orders_jpeg_colors_as_they_were_drawn(tmp_path):
    colors = np.uint8([(0, 0, 0), (0, 0, 200), (0, 200, 0)])  # JPEG makes the blue (1, 0, 200).
    mask = colors[np.arange(WIDTH) // 16][None].repeat(HEIGHT, axis=0)
    write_pairs(tmp_path, mask_name="masks/{}.jpg", make_mask=lambda _: mask, seeds=[0])
    labels = load_segmentation_dataset(tmp_path).train.labels
    assert labels[0, 0, [8, 24, 40]].tolist() == [0, 1, 2]


def test_load_keeps_thin_object_of_noisy_masks(tmp_path):
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]
    crack = (columns == rows**2 // HEIGHT).astype(np.uint8)
    write_pairs(tmp_path, make_mask=lambda _: compress(crack * 255, 90))
    np.testing.assert_array_equal(load_segmentation_dataset(tmp_path).train.labels[0], crack)


@pytest.mark.parametrize(
    ("mask_name", "make_mask", "min_agreement"),
    [
        ("masks/{}.png", make_color_mask, 1),
        ("masks/{}.jpg", make_color_mask, 0.97),
        ("masks/{}.png", lambda seed: blur(make_color_mask(seed)), 0.97),
        ("masks/{}.jpg", lambda seed: np.uint8([0, 128, 255])[make_labels(seed)], 0.99),
    ],
)
def test_load_finds_three_classes_without_label_file(tmp_path, mask_name, make_mask, min_agreement):
    write_pairs(tmp_path, mask_name=mask_name, make_mask=make_mask)
    train = load_segmentation_dataset(tmp_path).train
    assert len(train.class_names) == 3
    assert compute_agreement(train) >= min_agreement


@pytest.mark.parametrize("values", [(0, 1, 1), (0, 1, 2), (0, 7, 90), (3, 40, 150)])
def test_load_keeps_indices_with_thin_classes_and_ignored_outline(tmp_path, values):
    def make_mask(seed):
        mask = np.uint8(values)[make_labels(seed)]
        mask[36:] = IGNORE_LABEL
        if values[-1] > 1:
            mask[:3] = [[4], [5], [6]]
        return mask

    dataset = load_segmentation_dataset(write_pairs(tmp_path, make_mask=make_mask))
    assert dataset.label_map.values == np.unique(make_mask(0))[:-1].tolist()
    assert (dataset.train.labels[:, 36:] == IGNORE_LABEL).all()


def test_load_keeps_mask_values_of_reader_version_1(tmp_path):
    write_pairs(tmp_path, make_mask=lambda seed: make_labels(seed, 2) * (255 if seed % 2 else 1))
    write_file(tmp_path / "class_names.txt", "background\nleaf")
    label_map = load_segmentation_dataset(tmp_path, reader_options=ReaderOptions(1)).label_map
    assert label_map.names == ("0", "1")
    expected = {"values": [0, 1], "colours": [(0, 0, 0), (38, 164, 255)], "ignored": 255}
    assert label_map.to_manifest() == expected


@pytest.mark.parametrize(
    ("mask_name", "make_mask", "message"),
    [
        ("masks/{}.png", lambda seed: make_photo(seed + 5), "is not a mask|colors, and the limit"),
        ("masks/{}.jpg", lambda seed: make_labels(seed) * 20, "JPEG compression"),
        ("masks/{}.png", lambda s: make_color_mask(s) if s else make_labels(s), "in one mode"),
    ],
)
def test_load_rejects_ambiguous_masks(tmp_path, mask_name, make_mask, message):
    with pytest.raises(UsageError, match=message):
        load_segmentation_dataset(write_pairs(tmp_path, mask_name=mask_name, make_mask=make_mask))


def write_coco(root, seeds=SEEDS, json_name="_annotations.coco.json", spot_name="spot"):
    """Write a polygon for each leaf, and a run-length encoding for each spot."""
    images, annotations = [], []
    for seed in seeds:
        write_file(root / f"{seed}.jpg", make_photo(seed))
        images.append({"id": seed, "file_name": f"{seed}.jpg", "height": HEIGHT, "width": WIDTH})
        (left, top, right, bottom), _ = get_boxes(seed)
        polygon = [left, top, right, top, right, bottom, left, bottom]
        encoding = coco_mask.encode(np.asfortranarray(make_labels(seed) == 2, np.uint8))
        encoding["counts"] = encoding["counts"].decode()
        annotations += [
            {"image_id": seed, "category_id": 1, "segmentation": encoding, "area": 196},
            {"image_id": seed, "category_id": 900, "segmentation": [polygon], "area": 1020},
        ]
    names = {0: "supercategory", 1: spot_name, 900: "leaf"}
    categories = [{"id": category_id, "name": name} for category_id, name in names.items()]
    document = {"images": images, "annotations": annotations, "categories": categories}
    write_file(root / json_name, document)
    return document


def test_load_reads_coco_of_roboflow_and_of_separate_annotation_directory(tmp_path):
    write_coco(tmp_path / "train", [0, 1])
    write_coco(tmp_path / "valid", [2])
    write_coco(tmp_path / "images", [3], "../annotations/instances_test.json")
    dataset = load_segmentation_dataset(tmp_path)
    assert get_seeds_by_split(dataset) == [[0, 1], [2], [3]]
    assert dataset.train.class_names == NAMES
    assert [compute_agreement(split) for split in dataset.splits.values()] == [1, 1, 1]


def test_load_ignores_pixels_of_coco_object_without_segmentation(tmp_path):
    document = write_coco(tmp_path, [0])
    document["annotations"].append({"image_id": 0, "category_id": 1, "bbox": [40, 0, 8, 4]})
    write_file(tmp_path / "_annotations.coco.json", document)
    expected = make_labels(0)
    expected[:4, 40:] = IGNORE_LABEL
    np.testing.assert_array_equal(load_segmentation_dataset(tmp_path).train.labels[0], expected)

    write_file(tmp_path / "_annotations.coco.json", document | {"annotations": []})
    with pytest.raises(UsageError, match="have no segmentation"):
        load_segmentation_dataset(tmp_path)


def test_load_names_missing_coco_image(tmp_path):
    write_coco(tmp_path)
    (tmp_path / "2.jpg").unlink()
    with pytest.raises(UsageError, match=r"missing images 2\.jpg"):
        load_segmentation_dataset(tmp_path)


def test_load_reads_labelme_shapes(tmp_path):
    patch = io.BytesIO()
    Image.new("L", (14, 14), 1).save(patch, "PNG")
    for seed in SEEDS:
        leaf, spot = ([box[:2], (box[2] - 1, box[3] - 1)] for box in get_boxes(seed))
        (left, top), (right, bottom) = leaf
        leaf_shapes = [
            {"points": leaf[::-1], "shape_type": "rectangle"},
            {"points": [(left, top), (right, top), (right, bottom), (left, bottom)]},
        ]
        spot_shape = {"shape_type": "mask", "mask": base64.b64encode(patch.getvalue()).decode()}
        shapes = [
            {"label": "leaf", **leaf_shapes[seed % 2]},
            {"label": "spot", "points": spot, **spot_shape},
        ]
        write_file(tmp_path / f"{seed}.jpg", make_photo(seed))
        write_file(tmp_path / f"{seed}.json", {"shapes": shapes, "imagePath": f"..\\{seed}.jpg"})
    write_file(tmp_path / "unlabeled.jpg", make_photo(9))
    dataset = load_segmentation_dataset(tmp_path)
    assert dataset.train.class_names == NAMES
    assert get_seeds_by_split(dataset) == [[0, 1, 2, 3], [], []]
    assert compute_agreement(dataset.train) == 1


def test_load_reads_label_studio_brush_export_with_task_list(tmp_path):
    for seed in SEEDS:
        write_file(tmp_path / f"photos/my {seed}.jpg", make_photo(seed))
        for label in (1, 2):
            name = f"task-{70 - seed}-annotation-{seed + 1}-by-a@b.org-tag-{NAMES[label]}-0.png"
            write_file(tmp_path / name, (make_labels(seed) == label) * np.uint8(255))
    write_file(tmp_path / "task-70-annotation-0-by-1-tag-outdated-0.png", make_binary_mask(0))
    with pytest.raises(UsageError, match=r"no image for the tasks 67, .* JSON export"):
        load_segmentation_dataset(tmp_path)

    tasks = [
        {"id": 70 - seed, "data": {"image": f"/data/upload/1/0a1b2c3d-my%20{seed}.jpg"}}
        for seed in SEEDS
    ]
    write_file(tmp_path / "project-1.json", tasks)
    train = load_segmentation_dataset(tmp_path).train
    assert train.class_names == NAMES
    assert compute_agreement(train) == 1


def load_for_evaluation(root, dataset):
    """Read `root` with a label map that went through `run.json`."""
    manifest = {"class_names": dataset.train.class_names, "legend": dataset.label_map.to_manifest()}
    label_map = LabelMap.from_manifest(json.loads(json.dumps(manifest)))
    return load_segmentation_test_split(root, label_map, dataset.preprocessor, image_size=None)


BINARY_ENCODERS = [
    lambda seed: make_labels(seed, 2),
    make_binary_mask,
    lambda seed: compress(make_binary_mask(seed)),
]


@pytest.mark.parametrize("make_train_mask", BINARY_ENCODERS)
def test_load_test_split_reads_every_binary_encoding(tmp_path, make_train_mask):
    dataset = load_segmentation_dataset(write_pairs(tmp_path / "a", make_mask=make_train_mask))
    for make_mask in BINARY_ENCODERS:
        root = write_pairs(tmp_path / "b", make_mask=make_mask, seeds=[5])
        assert compute_agreement(load_for_evaluation(root, dataset), class_count=2) == 1
    with pytest.raises(UsageError, match=r"unknown label (1, )?2"):
        load_for_evaluation(write_pairs(tmp_path / "c", seeds=[5]), dataset)


def test_load_test_split_matches_stored_colors_when_a_class_is_absent(tmp_path):
    dataset = load_segmentation_dataset(write_pairs(tmp_path / "a", make_mask=make_color_mask))
    write_pairs(tmp_path / "b", make_mask=lambda s: COLORS[2 * make_labels(s, 2)], seeds=[5])
    labels = load_for_evaluation(tmp_path / "b", dataset).labels
    np.testing.assert_array_equal(labels[0], 2 * make_labels(5, 2))


def test_load_test_split_matches_stored_names(tmp_path):
    write_coco(tmp_path / "a")
    dataset = load_segmentation_dataset(tmp_path / "a")
    write_pairs(tmp_path / "b", make_mask=lambda seed: 2 - make_labels(seed), seeds=[5])
    write_file(tmp_path / "b/class_names.txt", "Spot\nleaf\n_background_")
    assert compute_agreement(load_for_evaluation(tmp_path / "b", dataset)) == 1
    write_coco(tmp_path / "c", [5], spot_name="rust")
    with pytest.raises(UsageError, match="unknown class rust"):
        load_for_evaluation(tmp_path / "c", dataset)


@pytest.mark.parametrize(
    ("make_mask", "class_count"),
    [
        *((make_mask, 2) for make_mask in BINARY_ENCODERS),
        (lambda seed: np.uint8([0, 128, 255])[make_labels(seed)], 3),
        (lambda seed: make_labels(seed) + 1, 3),
        (make_color_mask, 3),
        (lambda seed: compress(make_color_mask(seed), 95), 3),
    ],
)
def test_predicted_masks_are_training_masks(tmp_path, make_mask, class_count):
    dataset = load_segmentation_dataset(write_pairs(tmp_path / "a", make_mask=make_mask))

    def make_predicted_mask(seed):
        png = encode_mask_png(make_labels(seed, class_count), dataset.label_map)
        return Image.open(io.BytesIO(png))

    for root in (tmp_path / "a", tmp_path / "b"):  # Beside the original masks, and alone.
        write_pairs(root, "new/{}.jpg", "new/{}_mask.png", make_predicted_mask, seeds=[5, 6])
        write_file(root / "new/5_overlay.jpg", make_photo(5))
        train = load_segmentation_dataset(root).train
        assert len(train.class_names) == class_count
        assert compute_agreement(train, class_count) > 0.98
    assert compute_agreement(load_for_evaluation(tmp_path / "b", dataset), class_count) == 1


def test_find_images_without_masks_skips_color_masks_but_not_photos(tmp_path):
    write_pairs(tmp_path, "{}.jpg", "{}.png", make_color_mask, seeds=[0])
    write_pairs(tmp_path, "wine{}.jpg", "wine{}_label.jpg", make_photo, seeds=[1])
    assert find_images_without_masks([str(tmp_path)]).skipped_paths == [tmp_path / "0.png"]
