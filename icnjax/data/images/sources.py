"""Listing the labeled images of a data source, whichever layout it has."""

import collections
from pathlib import Path

from icnjax.data.images.class_directories import (
    find_dataset_root,
    find_split_layout,
    has_class_directories,
    read_class_directories,
)
from icnjax.data.images.csv_table import MissingColumnError
from icnjax.data.images.cvat import CVAT_FILE_NAME, read_cvat_rows
from icnjax.data.images.directory_names import are_class_names, is_prediction_name, parse_split_name
from icnjax.data.images.discovery import (
    EntryScan,
    find_ignored_image_directories,
    find_image_files,
    list_children,
)
from icnjax.data.images.label_csv import CSV_SUFFIXES, read_csv_rows
from icnjax.data.images.label_rows import LabelRow, convert_rows
from icnjax.data.images.label_values import match_held_out_labels, merge_label_spellings
from icnjax.data.options import DEFAULT_READER_OPTIONS, ReaderOptions
from icnjax.errors import UsageError, format_list


def scan_labeled_source(
    source: str | Path, reader_options: ReaderOptions = DEFAULT_READER_OPTIONS
) -> EntryScan:
    """List the labeled image files of a directory or a label CSV file, without decoding them.

    Args:
        source: A CSV file, or a directory with class directories or label files. Class directories
            take precedence over label files, unless `reader_options` names a column.
        reader_options: The reader version, and the column names of a label table.

    Returns:
        The entries, with one spelling of each label, and the paths that were left out.

    Raises:
        UsageError: If the directory layout or a label file is invalid or ambiguous.
    """
    path = Path(source).expanduser()
    if not path.is_dir():
        scan = convert_rows(read_csv_rows(path, reader_options), path, reader_options)
    elif reader_options.version == 1:
        scan = read_class_directories(path, reader_options)
    else:
        scan = _scan_directory(path, reader_options)
    return scan._replace(entries=match_held_out_labels(scan.entries))


def _scan_directory(root: Path, reader_options: ReaderOptions) -> EntryScan:
    """Read a directory's label files if it needs them, and otherwise its class directories."""
    names_columns = reader_options != ReaderOptions(reader_options.version)
    split_by_file = {}
    if names_columns or not has_class_directories(find_dataset_root(root)):
        split_by_file = _find_label_files(root) or _find_label_files(find_dataset_root(root))

    rows_by_file, column_errors = {}, []
    for path, split in split_by_file.items():
        try:
            if path.name == CVAT_FILE_NAME:
                rows_by_file[path] = read_cvat_rows(path, split)
            else:
                rows_by_file[path] = read_csv_rows(path, reader_options, split)
        except UsageError as error:
            if not isinstance(error.__cause__, MissingColumnError):
                raise
            # Held-out images often come with a table that has no labels.
            if split == "train":
                column_errors.append(error)
    has_train_table = any(split_by_file[path] == "train" for path in rows_by_file)
    if rows_by_file and (has_train_table or not column_errors):
        return _combine_label_files(root, rows_by_file, split_by_file, reader_options)

    try:
        scan = read_class_directories(root, reader_options)
    except UsageError:
        if not column_errors:
            raise
        raise column_errors[0] from None
    train_labels = sorted({entry.label for entry in scan.entries if entry.split == "train"})
    if column_errors and (names_columns or not are_class_names(train_labels)):
        raise column_errors[0]
    return scan._replace(entries=merge_label_spellings(scan.entries))


def _find_label_files(root: Path) -> dict[Path, str]:
    """Map the possible label files in `root` and in its split directories, to their splits."""

    def list_label_files(directory: Path) -> list[Path]:
        return [
            path
            for path in list_children(directory)
            if (path.suffix.lower() in CSV_SUFFIXES or path.name == CVAT_FILE_NAME)
            and not is_prediction_name(path.stem)
        ]

    split_by_file = {
        path: split
        for directory, split in find_split_layout(root).split_by_directory.items()
        for path in list_label_files(directory)
    }
    for path in list_label_files(root):
        split_name = parse_split_name(path.stem)
        split_by_file[path] = split_name.split if split_name else "train"
    return split_by_file


def _combine_label_files(
    root: Path,
    rows_by_file: dict[Path, list[LabelRow]],
    split_by_file: dict[Path, str],
    reader_options: ReaderOptions,
) -> EntryScan:
    """Convert the label files of a directory, of which each split may have one."""
    # A table that matches no image, such as a list of the classes, does not label this directory.
    matching_files = [path for path, rows in rows_by_file.items() if any(row.paths for row in rows)]
    files_by_split = collections.defaultdict(list)
    for path in matching_files:
        files_by_split[split_by_file[path]].append(path)
    for path in rows_by_file:
        files_by_split.setdefault(split_by_file[path], [path])

    rows: list[LabelRow] = []
    label_files = set()
    for split, paths in files_by_split.items():
        names = [str(path.relative_to(root)) for path in paths]
        if len({path.parent for path in paths}) < len(paths):
            raise UsageError(
                f"{root} has several label files for the {split} split: {format_list(names)}. "
                "Set data.source to one of them."
            )
        for path, name in zip(paths, names, strict=True):
            label_files.add(path)
            rows += [row._replace(position=f"{name}, {row.position}") for row in rows_by_file[path]]
    entries = convert_rows(rows, root, reader_options).entries

    used_paths = label_files | {entry.path for entry in entries}
    image_paths, other_paths = find_image_files(root)
    skipped_files = [path for path in other_paths + image_paths if path not in used_paths]
    return EntryScan(entries, find_ignored_image_directories(root) + skipped_files)
