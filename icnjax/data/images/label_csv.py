"""Reading the rows of a CSV file of image paths and labels."""

import functools
import json
from pathlib import Path

from icnjax.data.images.csv_table import CsvRow, parse_csv_table
from icnjax.data.images.directory_names import parse_split_name
from icnjax.data.images.discovery import normalize_name
from icnjax.data.images.label_columns import (
    LabelColumns,
    count_known_columns,
    parse_flag,
    select_columns,
)
from icnjax.data.images.label_encoding import parse_label_file
from icnjax.data.images.label_rows import LabelRow
from icnjax.data.images.path_resolution import FileReference, resolve_references
from icnjax.data.options import DEFAULT_READER_OPTIONS, ReaderOptions
from icnjax.errors import wrap_read_errors

CSV_SUFFIXES = (".csv", ".tsv")

_ROBOFLOW_FILE_NAME = "_classes.csv"


def read_csv_rows(
    path: Path, reader_options: ReaderOptions = DEFAULT_READER_OPTIONS, default_split: str = "train"
) -> list[LabelRow]:
    """Read a CSV file that names images and their labels, and optionally groups and splits.

    Args:
        path: The CSV file. The images are in or under its directory.
        reader_options: The reader version, and the column names that the user set.
        default_split: The split of the rows that do not state one.

    Returns:
        The rows that name an image or a label, in order.

    Raises:
        UsageError: If the file cannot be parsed, or its columns or its encoding are ambiguous. If
            it lacks the paths or the labels, the `__cause__` is a `MissingColumnError`.
    """
    # The readings of a file in several encodings often have the same paths.
    find_files = functools.cache(functools.partial(resolve_references, directory=path.parent))

    def parse_text(text: str) -> list[LabelRow]:
        rows, references = _parse_rows(text, path, reader_options, default_split)
        matches = find_files(tuple(references))
        return [row._replace(paths=paths) for row, paths in zip(rows, matches, strict=True)]

    with wrap_read_errors(path):
        return parse_label_file(path, parse_text, reader_options.version)


def _parse_rows(
    text: str, path: Path, reader_options: ReaderOptions, default_split: str
) -> tuple[list[LabelRow], list[FileReference]]:
    """Parse the decoded file into rows without paths, and the reference to each row's image."""
    table = parse_csv_table(
        text,
        functools.partial(count_known_columns, reader_options=reader_options),
        check_quotes=reader_options.version > 1,
    )
    is_one_hot = (
        path.name == _ROBOFLOW_FILE_NAME
        and not reader_options.label_column
        and all(parse_flag(cell) is not None for row in table.rows for cell in row.cells[1:])
    )
    columns = select_columns(table, reader_options, is_one_hot=is_one_hot)
    file_split_name = parse_split_name(path.stem)
    file_split = file_split_name.split if file_split_name else default_split

    rows, references = [], []
    for csv_row in table.rows:
        file_name = csv_row.cells[columns.path]
        labels = _read_labels(csv_row, table.header, columns)
        if not file_name and not any(labels):
            continue
        split = "" if columns.split is None else csv_row.cells[columns.split]
        group = "" if columns.group is None else csv_row.cells[columns.group]
        position = f"line {csv_row.line_number}"
        rows.append(LabelRow(position, file_name, [], labels, split or default_split, group))
        split_name = parse_split_name(split) if split else None
        references.append(FileReference(file_name, split_name.split if split_name else file_split))
    return rows, references


def _read_labels(row: CsvRow, header: list[str], columns: LabelColumns) -> list[str]:
    """Return the labels of a row, from its label column or its one-hot columns."""
    if columns.label is None:
        labels = [header[index] for index in columns.one_hot if parse_flag(row.cells[index])]
    elif row.cells[columns.label].startswith('{"choices":'):  # Label Studio's multiple choices
        labels = json.loads(row.cells[columns.label])["choices"]
    elif row.cells[columns.label].startswith('[{"'):
        raise ValueError(
            f"line {row.line_number} has regions in the column {header[columns.label]}, not a "
            "class. Set data.label_column to a column with one label for each image"
        )
    else:
        labels = [row.cells[columns.label]]
    return [normalize_name(label) for label in labels]
