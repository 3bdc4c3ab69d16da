"""Deriving the classes of a segmentation run from its training masks."""

import collections
import colorsys
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from icnjax.data.segmentation.examples import SegmentationExample, merge_palettes
from icnjax.data.segmentation.label_map import IGNORE_LABEL, Color, LabelMap
from icnjax.data.segmentation.label_tables import VOC_IGNORE_COLOR, normalize_class_name
from icnjax.data.segmentation.mask_noise import (
    NOISE_RADIUS,
    find_noisy_levels,
    find_unmatched_colors,
)
from icnjax.errors import UsageError, format_list

_MAX_UNNAMED_CLASSES = 64
_MIN_GRAY_LEVEL_STEP = 16
_MAX_LEVEL_ERROR = 4  # The error of JPEG compression in a channel of a uniform region.
_GOLDEN_ANGLE_HUE_STEP = 0.382


def infer_label_map(
    examples: Sequence[SegmentationExample],
    class_names: Sequence[str],
    ignore_label: int | None,
    reader_version: int,
) -> LabelMap:
    """Derive the classes from the names, colors or values in the training masks.

    Mask values are either class indices, where 255 conventionally marks ignored pixels, or widely
    spaced gray levels such as black and white, where 255 is a class.

    Args:
        examples: The training examples.
        class_names: The names of the values or colors in ascending order, or empty to derive them.
        ignore_label: The value of ignored pixels, -1 for none, or None to infer it.
        reader_version: Version 1 takes every value that occurs for a class, noise included.

    Returns:
        The label map. Its colors are those of the masks, if each class has a distinct one.

    Raises:
        UsageError: If there are fewer than two classes or too many, or `class_names` repeats or
            does not fit the masks.
    """
    class_names = tuple(map(str, class_names))
    if len(set(class_names)) < len(class_names) or len(class_names) > IGNORE_LABEL:
        raise UsageError(
            f"data.classes must be at most {IGNORE_LABEL} distinct names, "
            f"got {format_list(class_names)}."
        )
    label_map = _infer_from_names(examples, class_names, ignore_label)
    if label_map is None and any(example.mask.ndim == 3 for example in examples):
        label_map = _infer_from_colors(examples, class_names, ignore_label)
    if label_map is None:
        label_map = _infer_from_values(examples, class_names, ignore_label, reader_version)
    if len(label_map.names) < 2:
        raise UsageError(
            "Training needs at least two classes, but the masks have only "
            f"{format_list(label_map.names) or 'ignored pixels'}."
        )
    if len(set(label_map.colours)) < len(label_map.names):
        return label_map._replace(colours=list(map(_generate_color, range(len(label_map.names)))))
    return label_map


def are_binary_masks(examples: Sequence[SegmentationExample]) -> bool:
    """Check whether masks have one object class, whose value is 1 in some and 255 in others.

    Args:
        examples: Examples whose masks have values.

    Returns:
        Whether each mask has only the values 0 and 1, or only 0 and 255.
    """
    return all(
        not example.is_rasterized and set(example.mask_values) - {0} in (set(), {1}, {255})
        for example in examples
    )


def build_rare_value_warnings(
    values_by_mask: Mapping[str, Sequence[int]], label_map: LabelMap
) -> list[str]:
    """Warn about classes that occur in only one mask, because they may be annotation errors.

    Args:
        values_by_mask: The distinct values of each training mask, by file name.
        label_map: The label map that was inferred from those masks.

    Returns:
        One warning, or none if there is no such class or there are fewer than three masks.
    """
    if len(values_by_mask) < 3:
        return []
    mask_counts = collections.Counter(
        value for values in values_by_mask.values() for value in values
    )
    rare_values = [
        f"{value} in {name}"
        for name, values in values_by_mask.items()
        for value in values
        if mask_counts[value] == 1 and value in label_map.values
    ]
    if not rare_values:
        return []
    return [f"Values that occur in only one mask are used as classes: {format_list(rare_values)}."]


def _infer_from_names(
    examples: Sequence[SegmentationExample], class_names: tuple[str, ...], ignore_label: int | None
) -> LabelMap | None:
    """Use the source's class names. Return None if they do not describe the masks' values."""
    entries = sorted({entry for example in examples for entry in example.names.items()})
    is_255_named = any(value == IGNORE_LABEL for value, _ in entries)
    has_255 = any(IGNORE_LABEL in example.mask_values for example in examples)
    if ignore_label is None:
        if has_255 and not is_255_named and are_binary_masks(examples):
            return None
        ignore_label = -1 if is_255_named else IGNORE_LABEL
    unnamed_values = {ignore_label, IGNORE_LABEL}
    if not all(
        example.names and set(example.mask_values) <= {*example.names, *unnamed_values}
        for example in examples
    ):
        return None

    entries = [(value, name) for value, name in entries if value != ignore_label]
    names = tuple(dict.fromkeys(name for _, name in entries))
    if class_names:
        used_names = {
            example.names[value].casefold()
            for example in examples
            for value in set(example.mask_values) & set(example.names) - {ignore_label}
        }
        if not used_names <= {normalize_class_name(name).casefold() for name in class_names}:
            if not examples[0].is_rasterized:
                return None  # data.classes renames the values.
            raise UsageError(
                f"The annotations have the classes {format_list(names)}, but data.classes is "
                f"{format_list(class_names)}. List all of them, or leave data.classes empty."
            )
    values = sorted({value for value, _ in entries})
    has_one_numbering = len(entries) == len(values) == len(names)
    if not has_one_numbering or class_names not in ((), names):
        names = class_names or names
        values = _enumerate_values(len(names), ignore_label)
    color_by_name = {
        name.casefold(): example.palette[value]
        for example in examples
        for value, name in example.names.items()
        if value in example.palette
    }
    colors = [color_by_name[name.casefold()] for name in names if name.casefold() in color_by_name]
    return LabelMap(names, values, colors, ignore_label, matched_by="names")


def _infer_from_colors(
    examples: Sequence[SegmentationExample], class_names: tuple[str, ...], ignore_label: int | None
) -> LabelMap:
    """Make each color a class. `ignore_label` denotes a gray level."""
    for example in examples:
        if not example.palette and 0 < max(example.mask_values, default=0) <= NOISE_RADIUS:
            color_example = next(other for other in examples if other.mask.ndim == 3)
            raise UsageError(
                f"{example.name} has class indices, but {color_example.name} has RGB colors. Save "
                "all masks in one mode, or add a file labelmap.txt that lists the colors."
            )
    summaries = [example.summary for example in examples if not example.palette]
    noisy_levels = find_noisy_levels(summaries)
    colors = set(noisy_levels or (color for summary in summaries for color in summary.colors))
    palette_colors = {color for example in examples if example.palette for color in example.colors}
    colors.update(find_unmatched_colors(palette_colors, noisy_levels or []))
    class_colors = sorted(colors - {VOC_IGNORE_COLOR, (ignore_label,) * 3})
    if noisy_levels is not None:
        class_colors.sort(key=functools.cmp_to_key(_compare_noisy_colors))
    names = tuple("#" + bytes(color).hex() for color in class_colors)
    if len(names) > max(_MAX_UNNAMED_CLASSES, len(class_names)):
        raise UsageError(
            f"The masks contain at least {len(names):,} colors, and the limit is "
            f"{_MAX_UNNAMED_CLASSES}. Add a file labelmap.txt with a line NAME:RED,GREEN,BLUE:: "
            "for each class."
        )
    if class_names and len(class_names) != len(names):
        raise UsageError(
            f"The masks have the colors {format_list(names)}, but data.classes has "
            f"{len(class_names)} names. Name each color, in this order."
        )
    ignored = IGNORE_LABEL if ignore_label is None else ignore_label
    return LabelMap(
        names=class_names or names,
        values=_enumerate_values(len(names), ignored),
        colours=class_colors,
        ignored=ignored,
        matched_by="colors",
        has_noise=noisy_levels is not None,
    )


def _compare_noisy_colors(color: Color, other_color: Color) -> int:
    """Compare colors lexicographically, so that rounding errors do not change their order."""
    differences = (value - other for value, other in zip(color, other_color, strict=True))
    return next((value for value in differences if abs(value) > _MAX_LEVEL_ERROR), 0)


def _infer_from_values(
    examples: Sequence[SegmentationExample],
    class_names: tuple[str, ...],
    ignore_label: int | None,
    reader_version: int,
) -> LabelMap:
    """Make each value a class, after merging noisy values and the two encodings of an object."""
    palette = merge_palettes(examples)
    observed_values = sorted({value for example in examples for value in example.mask_values})
    noisy_levels, is_binary = None, False
    if reader_version > 1 and len(class_names) < max(len(set(observed_values) - {255}), 3):
        noisy_levels = find_noisy_levels([example.summary for example in examples])
    if noisy_levels is not None:
        observed_values = [level for level, _, _ in noisy_levels]
    elif reader_version > 1 and ignore_label is None and len(class_names) in (0, 2):
        is_binary = are_binary_masks(examples)
        if is_binary and 255 in observed_values:
            observed_values = [value for value in observed_values if value != 1]

    # Predicted masks have generated colors, which say nothing about the meaning of the values.
    generated_colors = set(map(_generate_color, range(len(observed_values))))
    is_predicted = {palette.get(value) for value in observed_values} <= generated_colors
    disregards_palette = reader_version > 1 and (is_binary or is_predicted)
    has_gray_levels = _are_gray_levels(observed_values, {} if disregards_palette else palette)
    if ignore_label is None:
        ignore_label = -1 if has_gray_levels else IGNORE_LABEL
    values = [value for value in observed_values if value != ignore_label]
    if class_names:
        values = _choose_named_values(values, len(class_names), ignore_label)
    elif len(values) > _MAX_UNNAMED_CLASSES:
        raise UsageError(
            f"The masks contain {len(values)} distinct values, which suggests anti-aliased edges "
            f"between class indices, and the limit is {_MAX_UNNAMED_CLASSES}. Save them without "
            "anti-aliasing or, if all values are classes, name them in data.classes."
        )
    source_names = tuple(dict.fromkeys(examples[0].names.values()))
    if not class_names and len(source_names) == len(values):
        class_names = source_names
    return LabelMap(
        names=class_names or tuple(map(str, values)),
        values=values,
        colours=[palette[value] for value in values if value in palette],
        ignored=ignore_label,
        matched_by="binary" if is_binary and values == [0, 1] else "values",
        has_noise=noisy_levels is not None,
    )


def _choose_named_values(observed_values: list[int], count: int, ignore_label: int) -> list[int]:
    """Return the values that `count` class names denote, even if some class does not occur."""
    if len(observed_values) == count:
        return observed_values
    one_based_values = list(range(1, count + 1))
    is_one_based = observed_values[-1:] == [count] and 0 not in observed_values
    if is_one_based and ignore_label not in one_based_values:
        return one_based_values
    return _enumerate_values(count, ignore_label)


def _enumerate_values(count: int, ignore_label: int) -> list[int]:
    return [value for value in range(256) if value != ignore_label][:count]


def _are_gray_levels(sorted_values: Sequence[int], palette: Mapping[int, Color]) -> bool:
    """Check whether mask values are widely spaced gray levels, as opposed to class indices."""
    has_color = any(len(set(palette[value])) > 1 for value in sorted_values if value in palette)
    if has_color or len(sorted_values) < 2:
        return False
    return bool(np.diff(sorted_values).min() >= _MIN_GRAY_LEVEL_STEP)


def _generate_color(label: int) -> Color:
    """Return black for label 0. Later hues are a golden angle apart, so that all are distinct."""
    if label == 0:
        return (0, 0, 0)
    hue = 0.57 + _GOLDEN_ANGLE_HUE_STEP * (label - 1)
    brightness = 1 - 0.25 * (label // 8 % 3)
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.85, brightness))
