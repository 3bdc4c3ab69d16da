"""Converting masks of any encoding to the values of a label map."""

from collections.abc import Mapping, Sequence

import numpy as np

from icnjax.data.images.indexing import build_file_error
from icnjax.data.segmentation.class_inference import are_binary_masks
from icnjax.data.segmentation.examples import SegmentationExample
from icnjax.data.segmentation.label_map import IGNORE_LABEL, Color, LabelMap
from icnjax.data.segmentation.label_tables import (
    VOC_IGNORE_COLOR,
    LabelTable,
    normalize_class_name,
)
from icnjax.data.segmentation.mask_noise import (
    NOISE_RADIUS,
    assign_levels,
    find_noisy_levels,
    find_unmatched_colors,
    summarize_mask,
)
from icnjax.errors import UsageError, format_list

_MIN_MATCHED_FRACTION = 0.5  # Below it, a file is a photo or has an unknown class.


def apply_label_table(example: SegmentationExample, table: LabelTable) -> SegmentationExample:
    """Name the values of a mask, after converting its colors to the values of a table.

    Args:
        example: An example as it was decoded.
        table: The label map file that applies to its mask.

    Returns:
        The example with `names`. An RGB mask is unchanged if the table has no colors.

    Raises:
        UsageError: If an RGB mask has a color that the table lacks, or assigns to two classes.
    """
    colors = list(table.colors.values())
    is_rgb = example.mask.ndim == 3
    if not colors or not (is_rgb or set(example.colors) <= {*colors, VOC_IGNORE_COLOR}):
        return example if is_rgb else example._replace(names=table.names)
    for color in set(example.colors) & set(colors):
        names = {table.names.get(value) for value in table.colors if table.colors[value] == color}
        if len(names) > 1:
            raise UsageError(
                f"{example.name} has the color {color}, which {table.path} assigns to "
                f"{format_list(sorted(map(str, names)))}. Give each class its own color."
            )
    value_by_color = {color: value for value, color in table.colors.items()}
    if VOC_IGNORE_COLOR in example.colors:
        value_by_color.setdefault(VOC_IGNORE_COLOR, IGNORE_LABEL)
    try:
        mask = _convert_colors(example, value_by_color, has_noise=False)
    except UsageError as error:
        raise UsageError(f"{error} Add it to {table.path}.") from None
    return example._replace(
        mask=mask,
        summary=summarize_mask(mask, is_lossy=False),
        palette=table.colors,
        names=table.names,
    )


def convert_masks(
    examples: Sequence[SegmentationExample], label_map: LabelMap
) -> list[SegmentationExample]:
    """Express each mask in the values of a label map.

    Args:
        examples: The examples to convert.
        label_map: The classes of a new or a stored run.

    Returns:
        The examples, each with a `mask` of shape (H, W) that has only the label map's values and
        its ignored value. Their other fields still describe the original masks.

    Raises:
        UsageError: If a mask has a name, color or value that `label_map` lacks. One message names
            all such masks.
    """
    splits = {example.split for example in examples}
    is_binary_by_split = {
        split: are_binary_masks([example for example in examples if example.split == split])
        for split in splits
    }
    converted_examples, error_messages = [], []
    for example in examples:
        try:
            mask = _convert_mask(example, label_map, is_binary_by_split[example.split])
            converted_examples.append(example._replace(mask=mask))
        except UsageError as error:
            error_messages.append(str(error))
    if error_messages:
        classes = [
            name if name == str(value) or label_map.matched_by == "colors" else f"{name} ({value})"
            for name, value in zip(label_map.names, label_map.values, strict=True)
        ]
        raise UsageError(
            f"{build_file_error(error_messages, len(examples))}\nThe classes are "
            f"{format_list(classes)}; see data.classes and data.ignore_label."
        )
    return converted_examples


def _convert_mask(example: SegmentationExample, label_map: LabelMap, is_binary: bool) -> np.ndarray:
    """Convert one mask. `is_binary` is the result of `are_binary_masks` for its split."""
    values = list(label_map.values)
    mask_values = set(example.mask_values)
    has_own_binary_encoding = label_map.matched_by == "binary" or (
        values == [0, 255] and (is_binary or label_map.has_noise)
    )
    if has_own_binary_encoding and are_binary_masks([example]) and example.mask.ndim == 2:
        return np.array(values, np.uint8)[np.minimum(example.mask, 1)]

    if example.names:
        value_by_name = {
            normalize_class_name(name).casefold(): value
            for name, value in zip(label_map.names, values, strict=True)
        }
        used_names = {
            value: example.names.get(value, str(value))
            for value in sorted(mask_values)
            if value != label_map.ignored and (value in example.names or value != IGNORE_LABEL)
        }
        unknown_names = [
            name for name in used_names.values() if name.casefold() not in value_by_name
        ]
        has_class_names = {name.casefold() for name in example.names.values()} >= set(value_by_name)
        if example.is_rasterized or label_map.matched_by == "names":
            _raise_if_unknown(example, "class", unknown_names)
        elif unknown_names or not has_class_names or IGNORE_LABEL in values:
            return _convert_unnamed_mask(example, label_map)
        lookup = np.full(256, _get_ignored_value(example, label_map, used_names), np.uint8)
        for value, name in used_names.items():
            lookup[value] = value_by_name[name.casefold()]
        return lookup[example.mask]
    return _convert_unnamed_mask(example, label_map)


def _get_ignored_value(
    example: SegmentationExample, label_map: LabelMap, used_names: Mapping[int, str]
) -> int:
    """Return the value for a named mask's ignored pixels, and raise if the run has none."""
    if label_map.ignored < 0:
        _raise_if_unknown(example, "label", sorted(set(example.mask_values) - set(used_names)))
    return max(label_map.ignored, 0)


def _convert_unnamed_mask(example: SegmentationExample, label_map: LabelMap) -> np.ndarray:
    values = list(label_map.values)
    if example.mask.ndim == 3 or label_map.matched_by == "colors":
        value_by_color = dict(zip(map(tuple, label_map.colours), values, strict=True))
        if label_map.ignored >= 0:
            if label_map.ignored != IGNORE_LABEL or not label_map.has_noise:
                value_by_color.setdefault((label_map.ignored,) * 3, label_map.ignored)
            if VOC_IGNORE_COLOR in example.colors:
                value_by_color.setdefault(VOC_IGNORE_COLOR, label_map.ignored)
        return _convert_colors(example, value_by_color, label_map.has_noise)

    unknown_values = label_map.find_unknown_values(example.mask_values)
    if not unknown_values:
        return example.mask
    known_values = sorted({*values, label_map.ignored} - {-1})
    if values == [0, 1] and label_map.matched_by == "binary":
        value_by_color = {(0, 0, 0): 0, (255, 255, 255): 1}
    elif np.diff(known_values).min() > NOISE_RADIUS:
        value_by_color = {(value,) * 3: value for value in known_values}
    else:
        value_by_color = {}
    could_be_indices = max(unknown_values) <= NOISE_RADIUS and example.summary.has_nearby_regions
    if could_be_indices or not value_by_color or not (label_map.has_noise or _is_noisy(example)):
        _raise_if_unknown(example, "label", unknown_values)
    return _convert_colors(example._replace(palette={}), value_by_color, has_noise=True)


def _convert_colors(
    example: SegmentationExample, value_by_color: Mapping[Color, int], has_noise: bool
) -> np.ndarray:
    """Convert a mask by the colors that it displays. A noisy mask needs only to be near them."""
    levels = list(value_by_color)
    unknown_colors = [color for color in example.colors if color not in value_by_color]
    if example.palette:
        if has_noise:
            unknown_colors = find_unmatched_colors(unknown_colors, levels)
    elif unknown_colors and (has_noise or _is_noisy(example)):
        unknown_colors = find_unmatched_colors(example.summary.levels, levels)
    _raise_if_unknown(example, "color", unknown_colors)

    pixels = example.mask
    if example.palette:
        palette = [example.palette.get(value, (value,) * 3) for value in range(256)]
        pixels = np.array(palette, np.uint8)[pixels]
    indices, matched_fraction = assign_levels(pixels, levels)
    if matched_fraction < _MIN_MATCHED_FRACTION:
        raise UsageError(
            f"{example.name} is not a mask: only {matched_fraction:.0%} of its pixels have the "
            "color of a class."
        )
    return np.array(list(value_by_color.values()), np.uint8)[indices]


def _is_noisy(example: SegmentationExample) -> bool:
    summary = example.summary
    return summary.is_lossy or find_noisy_levels([summary]) is not None


def _raise_if_unknown(example: SegmentationExample, kind: str, unknown: Sequence[object]) -> None:
    if unknown:
        raise UsageError(f"{example.name} has the unknown {kind} {format_list(unknown, 5)}.")
