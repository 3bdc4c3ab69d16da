"""The table of classes that training prints first, so that misread labels are noticed."""

import numpy as np

from icnjax.data import Dataset, LabeledImages
from icnjax.data.segmentation.dataset import compute_class_frequencies

_MAX_LISTED_CLASSES = 20
_MAX_NAME_LENGTH = 40


def format_class_summary(dataset: Dataset) -> str:
    """Tabulate the size of each class in each split.

    Args:
        dataset: The splits of a run.

    Returns:
        Lines of text with image counts or, for segmentation, fractions of the labeled pixels. Of
        more than 20 classes, the 10 largest and the 10 smallest in the training split are listed.
    """
    splits = {name: split for name, split in dataset.splits.items() if split is not None}
    class_names = dataset.train.class_names
    is_per_pixel = dataset.train.labels.ndim > 1
    sizes = np.column_stack([_compute_class_sizes(split) for split in splits.values()])

    def format_row(name: str, values: np.ndarray) -> list[str]:
        return [name, *(f"{value:.2%}" if is_per_pixel else f"{value:,}" for value in values)]

    labels = np.argsort(-sizes[:, 0], kind="stable")
    half_count = _MAX_LISTED_CLASSES // 2
    omitted_labels = labels[half_count:-half_count]
    rows = [[f"{len(class_names):,} classes", *splits]]
    for label in np.setdiff1d(labels, omitted_labels):
        rows.append(format_row(_format_class_name(class_names[label]), sizes[label]))
    if len(omitted_labels) > 0:
        rows.append(format_row(f"({len(omitted_labels):,} more)", sizes[omitted_labels].sum(0)))
    image_counts = [f"{len(split.labels):,}" for split in splits.values()]
    rows.append(["(tiles)" if is_per_pixel else "(total)", *image_counts])

    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for name, *cells in rows:
        padded_cells = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join([name.ljust(name_width), *padded_cells]))
    return "\n".join(lines)


def _compute_class_sizes(split: LabeledImages) -> np.ndarray:
    if split.labels.ndim > 1:
        return compute_class_frequencies(split)
    return np.bincount(split.labels, minlength=len(split.class_names))


def _format_class_name(name: str) -> str:
    """Quote a name with control characters or outer spaces, and shorten a long one."""
    if not name.isprintable() or name != name.strip():
        name = repr(name)
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    half_length = _MAX_NAME_LENGTH // 2 - 2
    return f"{name[:half_length]}...{name[-half_length:]}"
