"""Validating the rows of label files, and converting them to image entries."""

import collections
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from icnjax.data.images.directory_names import get_unqualified_split, is_unlabeled_name
from icnjax.data.images.discovery import EntryScan, ImageEntry, normalize_name
from icnjax.data.images.label_values import (
    find_missing_values,
    merge_label_spellings,
    normalize_integer,
)
from icnjax.data.options import ReaderOptions
from icnjax.errors import UsageError, format_list

_REMEDY_BY_CATEGORY = {
    "Missing files": "Correct the paths, or set data.path_column.",
    "Ambiguous files": "Write the directory and the suffix in each path.",
    "Blank labels": "Label or delete these rows.",
    "Missing labels": "Label or delete these rows, or rename the class if the value is one.",
    "Several labels for one image": "Keep one label for each image.",
    "Splits other than train, val and test": "Rename them, or set data.split_column.",
}


class LabelRow(NamedTuple):
    """One row of a label file, not yet validated.

    Attributes:
        position: The row's position for messages, such as "line 7".
        file_name: The row's reference to its image.
        paths: The files that match `file_name`.
        labels: The row's labels. A valid row has exactly one.
        split: The name of the split, in any spelling.
        group: The name of the group, or "".
    """

    position: str
    file_name: str
    paths: list[Path]
    labels: list[str]
    split: str
    group: str = ""


def convert_rows(rows: list[LabelRow], source: Path, reader_options: ReaderOptions) -> EntryScan:
    """Validate rows, and convert them to entries.

    Args:
        rows: The rows of all label files of the source.
        source: The label file or its directory, for messages.
        reader_options: The reader version. Version 1 takes every non-blank label and group as
            it is written.

    Returns:
        One entry for each distinct labeled file, in row order. The skipped paths are the images
        that are marked as unlabeled, and those of a held-out split that has no labels at all.

    Raises:
        UsageError: If there are no labeled images, or invalid rows. One message reports them all.
    """
    labels = {label for row in rows for label in row.labels}
    missing_labels, unlabeled_names = {""}, set()
    split_by_name = {name: get_unqualified_split(name) for name in {row.split for row in rows}}
    group_by_name = {name: normalize_name(name).casefold() for name in {row.group for row in rows}}
    if reader_options.version > 1:
        missing_labels |= find_missing_values(labels)
        unlabeled_names = set(filter(is_unlabeled_name, labels))
        missing_groups = find_missing_values(group_by_name) | {"None", "-1"}
        for name, group in group_by_name.items():
            group_by_name[name] = "" if name in missing_groups else normalize_integer(group)
    labeled_splits = {"train", None} | {
        split_by_name[row.split] for row in rows if not missing_labels.issuperset(row.labels)
    }

    errors_by_category: dict[str, list[str]] = collections.defaultdict(list)
    valid_rows, entries, skipped_paths = [], [], []
    for row in rows:
        split = split_by_name[row.split]
        is_marked_unlabeled = bool(row.labels) and unlabeled_names.issuperset(row.labels)
        if is_marked_unlabeled or split not in labeled_splits:
            skipped_paths += row.paths[:1]
            continue
        row_errors = _find_row_errors(row, split, missing_labels)
        for category, description in row_errors.items():
            errors_by_category[category].append(description)
        if split and not row_errors:
            valid_rows.append(row)
            entries.append(ImageEntry(row.paths[0], row.labels[0], split, group_by_name[row.group]))
    if reader_options.version > 1:
        entries = merge_label_spellings(entries)

    first_indices: dict[Path, int] = {}
    for index, (row, entry) in enumerate(zip(valid_rows, entries, strict=True)):
        first_index = first_indices.setdefault(entry.path.resolve(), index)
        first_entry = entries[first_index]
        location = f"{row.file_name} ({valid_rows[first_index].position} and {row.position})"
        if first_entry.label != entry.label:
            errors_by_category["Conflicting labels"].append(location)
        elif (first_entry.split, first_entry.group) != (entry.split, entry.group):
            errors_by_category["Conflicting groups or splits"].append(location)
    entries = [entries[index] for index in first_indices.values()]
    errors_by_category["Groups in more than one split"] = _find_multivalued_keys(
        (entry.group, entry.split) for entry in entries if entry.group
    )

    error_messages = [
        f"{category}: {format_list(errors)}. {_REMEDY_BY_CATEGORY.get(category, '')}".strip()
        for category, errors in errors_by_category.items()
        if errors
    ]
    if error_messages:
        raise UsageError(f"{source} has invalid rows. {' '.join(error_messages)}")
    if not entries:
        raise UsageError(f"{source} lists no images with labels.")
    return EntryScan(entries, skipped_paths)


def _find_row_errors(row: LabelRow, split: str | None, missing_labels: set[str]) -> dict[str, str]:
    """Describe the errors of one row, keyed by category."""
    location = f"{row.file_name} ({row.position})".strip()
    errors = {}
    if not row.paths:
        errors["Missing files"] = location
    elif len(row.paths) > 1:
        names = [f"{path.parent.name}/{path.name}" for path in row.paths[:3]]
        errors["Ambiguous files"] = f"{location} matches {' and '.join(names)}"
    if len(row.labels) > 1:
        errors["Several labels for one image"] = f"{location} has {' and '.join(row.labels)}"
    elif not any(row.labels):
        errors["Blank labels"] = location
    elif row.labels[0] in missing_labels:
        errors["Missing labels"] = f"{location} has {row.labels[0]}"
    if split is None:
        errors["Splits other than train, val and test"] = f"{row.split} ({row.position})"
    return errors


def _find_multivalued_keys(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """Return the keys that occur with more than one distinct value."""
    value_counts = collections.Counter(key for key, _ in dict.fromkeys(pairs))
    return [key for key, count in value_counts.items() if count > 1]
