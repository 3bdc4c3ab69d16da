"""The files in which annotation tools name the values or colors of their masks."""

import csv
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from icnjax.data.images.discovery import normalize_name
from icnjax.data.segmentation.label_map import IGNORE_LABEL, Color
from icnjax.errors import wrap_read_errors

IGNORE_NAMES = ("__ignore__", "ignored")
"""The labels with which labelme and CVAT mark ignored pixels."""

VOC_IGNORE_COLOR = (224, 224, 192)
"""The color of the value 255 in the VOC palette, which marks ignored outlines."""


class LabelTable(NamedTuple):
    """The contents of a label map file.

    Attributes:
        path: The file.
        names: The class name of each mask value. Ignored pixels have no entry.
        colors: The color of each mask value, or empty if the file has no colors.
    """

    path: Path
    names: dict[int, str]
    colors: dict[int, Color]


class _Row(NamedTuple):
    """One class of a label map file."""

    value: int
    name: str
    color: Color | None = None


def read_label_tables(paths: Iterable[Path]) -> dict[Path, LabelTable]:
    """Read the label map files of a dataset.

    Args:
        paths: The files of a dataset that are not images.

    Returns:
        The table of each directory that has one.

    Raises:
        UsageError: If a label map file is malformed.
    """
    table_by_directory = {}
    for path in paths:
        if path.name.lower() not in _FORMATS:
            continue
        parse_lines, line_format = _FORMATS[path.name.lower()]
        with wrap_read_errors(path, f"Each class needs a line of the form {line_format}."):
            lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
            rows = parse_lines([line for line in lines if line and not line.startswith("#")])
            table_by_directory[path.parent] = _build_table(path, rows)
    return table_by_directory


def find_label_table(
    mask_path: Path, table_by_directory: dict[Path, LabelTable]
) -> LabelTable | None:
    """Find the table that applies to a mask.

    Args:
        mask_path: The mask file.
        table_by_directory: The result of `read_label_tables`.

    Returns:
        The table of the nearest directory that contains the mask, or else the dataset's only
        table, or else None.
    """
    for directory in mask_path.parents:
        if directory in table_by_directory:
            return table_by_directory[directory]
    return next(iter(table_by_directory.values())) if len(table_by_directory) == 1 else None


def normalize_class_name(name: str) -> str:
    """Normalize a class name from an annotation tool.

    Args:
        name: The name as the tool wrote it.

    Returns:
        The name in Unicode NFC, with "background" for labelme's "_background_".
    """
    name = normalize_name(name)
    return "background" if name.strip("_").casefold() == "background" else name


def _build_table(path: Path, rows: list[_Row]) -> LabelTable:
    table = LabelTable(path, names={}, colors={})
    for value, name, color in rows:
        if not all(0 <= number <= 255 for number in (value, *(color or ()))):
            raise ValueError(f"the value and color of {name} must be in [0, 255]")
        if name.casefold() in IGNORE_NAMES:
            value = IGNORE_LABEL
        else:
            table.names[value] = normalize_class_name(name)
        if color is not None:
            table.colors[value] = color
    return table


def _parse_color(fields: list[str]) -> Color:
    red, green, blue = map(int, fields)
    return red, green, blue


def _parse_cvat_lines(lines: list[str]) -> list[_Row]:
    rows = []
    for value, line in enumerate(lines):
        name, color, *_ = line.split(":")
        rows.append(_Row(value, name, _parse_color(color.split(",")) if color else None))
    return rows


def _parse_name_lines(lines: list[str]) -> list[_Row]:
    names = [line for line in lines if line != "__ignore__"]  # labelme gives it the value -1.
    return [_Row(value, name) for value, name in enumerate(names)]


def _read_csv_body(lines: list[str]) -> list[list[str]]:
    """Return the rows of a CSV file, except for a header, which has no numeric field."""
    rows = list(csv.reader(lines, skipinitialspace=True))
    has_header = bool(rows) and not any(re.fullmatch(r"\d+ *", field) for field in rows[0])
    return rows[has_header:]


def _parse_value_csv(lines: list[str]) -> list[_Row]:
    return [_Row(int(value), name) for value, name in _read_csv_body(lines)]


def _parse_color_csv(lines: list[str]) -> list[_Row]:
    return [
        _Row(value, name, _parse_color(fields[:3]))
        for value, (name, *fields) in enumerate(_read_csv_body(lines))
    ]


_FORMATS: dict[str, tuple[Callable[[list[str]], list[_Row]], str]] = {
    "labelmap.txt": (_parse_cvat_lines, "NAME:RED,GREEN,BLUE::"),
    "class_names.txt": (_parse_name_lines, "NAME"),
    "label_names.txt": (_parse_name_lines, "NAME"),
    "_classes.csv": (_parse_value_csv, "VALUE,NAME"),
    "class_dict.csv": (_parse_color_csv, "NAME,RED,GREEN,BLUE"),
}
