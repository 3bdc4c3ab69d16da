import numpy as np
from PIL import Image, ImageDraw, ImageFont

from icnjax.data import LabeledImages
from icnjax.pipeline.mirror_symmetry import find_oriented_classes


def draw_letters(letters, count, *, mirror_randomly=False):
    """Draw each letter at random positions and in random sizes and colors."""
    random = np.random.default_rng(0)
    images = []
    for letter in np.repeat(list(letters), count):
        image = Image.new("RGB", (48, 48), tuple(random.integers(0, 100, 3)))
        font = ImageFont.load_default(random.integers(22, 34))
        color = tuple(random.integers(150, 256, 3))
        ImageDraw.Draw(image).text(random.integers(16, 33, 2), letter, color, font, anchor="mm")
        images.append(np.asarray(image)[:, :: random.choice([1, -1]) if mirror_randomly else 1])
    return LabeledImages(np.stack(images), np.repeat(range(len(letters)), count), tuple(letters))


def make_masks(are_ordered):
    """Two squares side by side at a random position, in tiles that are padded on the right."""
    random = np.random.default_rng(0)
    masks = np.zeros((20, 32, 64), np.uint8)
    masks[:, :, 32:] = 255
    for mask in masks:
        row, column = random.integers(0, 17, 2)
        left_label, right_label = (1, 2) if are_ordered else random.permutation([1, 2])
        mask[row : row + 5, column : column + 5] = left_label
        mask[row : row + 5, column + 11 : column + 16] = right_label
    return LabeledImages(np.zeros((*masks.shape, 1)), masks, ("background", "left", "right"))


def test_find_oriented_classes_finds_mirrored_pair_among_harmless_classes():
    assert find_oriented_classes(draw_letters("obxd", 10)) == ["b", "d"]


def test_find_oriented_classes_accepts_classes_with_both_orientations():
    assert find_oriented_classes(draw_letters("bF7", 10, mirror_randomly=True)) == []


def test_find_oriented_classes_counts_copies_as_one_image():
    copies = draw_letters("bo", 3).select(np.repeat(range(6), 10))
    assert find_oriented_classes(copies) is None


def test_find_oriented_classes_detects_order_of_mask_classes():
    assert {"left", "right"} <= set(find_oriented_classes(make_masks(are_ordered=True)))
    assert find_oriented_classes(make_masks(are_ordered=False)) == []
