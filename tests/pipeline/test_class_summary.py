import numpy as np

from icnjax.data import Dataset, LabeledImages
from icnjax.pipeline.class_summary import format_class_summary


def make_split(labels, class_names):
    return LabeledImages(np.zeros((len(labels), 1, 1, 1)), np.asarray(labels), tuple(class_names))


def test_format_class_summary_counts_images_of_each_split():
    names = ("ash", "oak\n")
    dataset = Dataset(make_split([0] * 1200 + [1], names), None, make_split([0, 0], names))
    assert format_class_summary(dataset).splitlines() == [
        "2 classes  train  test",
        "ash        1,200     2",
        "'oak\\n'        1     0",
        "(total)    1,201     2",
    ]


def test_format_class_summary_gives_fractions_of_labeled_pixels():
    masks = np.array([[[0, 0, 0, 1, 255]]], np.uint8)
    lines = format_class_summary(Dataset(make_split(masks, "ab"), None, None)).splitlines()
    assert [line.split() for line in lines[1:]] == [
        ["a", "75.00%"],
        ["b", "25.00%"],
        ["(tiles)", "1"],
    ]


def test_format_class_summary_lists_largest_and_smallest_of_many_classes():
    labels = np.repeat(np.arange(100), np.arange(1, 101))
    summary = format_class_summary(Dataset(make_split(labels, map(str, range(100))), None, None))
    rows = [line.rsplit(maxsplit=1) for line in summary.splitlines()[1:]]
    assert [int(name) for name, _ in rows[:20]] == [*range(10), *range(90, 100)]
    assert rows[20:] == [["(80 more)", "4,040"], ["(total)", "5,050"]]
