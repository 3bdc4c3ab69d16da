"""Parsing CSV text in the dialects that spreadsheets write, with title rows above the header."""

import csv
import io
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from icnjax.data.images.discovery import has_image_suffix
from icnjax.errors import UsageError

_DELIMITERS = (",", ";", "\t", "|")
_MAX_TITLE_ROWS = 1000


class MissingColumnError(UsageError):
    """A table has no path column or no label column, so it may not be a label table at all."""


class CsvRow(NamedTuple):
    """A record of a CSV file.

    Attributes:
        line_number: The line on which the record starts, counted from 1.
        cells: The values, without surrounding whitespace.
    """

    line_number: int
    cells: list[str]


class CsvTable(NamedTuple):
    """The contents of a CSV file.

    Attributes:
        header: The column names. A table without a header gets the names "1", "2" and so on.
        rows: The non-blank rows below the header, each with one cell for each column.
    """

    header: list[str]
    rows: list[CsvRow]


def parse_csv_table(
    text: str, count_known_columns: Callable[[list[str]], int], *, check_quotes: bool = True
) -> CsvTable:
    """Find the delimiter and the header of CSV text, and parse its rows.

    Args:
        text: The decoded file.
        count_known_columns: Counts the required columns, from 0 to 2, that a row names.
        check_quotes: Whether a quote that makes one cell of several rows is an error.

    Returns:
        The table.

    Raises:
        MissingColumnError: If no row has two cells.
        ValueError: If a row is longer than the header, or a quote is not closed.
    """
    lines = io.StringIO(text, newline="").readlines()
    delimiter, first_row = _find_first_row(lines, count_known_columns)
    records = _iterate_records(lines, delimiter, first_row.line_number, check_quotes)
    if any(map(has_image_suffix, first_row.cells)):
        header = [str(index + 1) for index in range(len(first_row.cells))]
    else:
        header = next(records).cells
    rows = []
    for line_number, cells in records:
        if any(cells[len(header) :]):
            raise ValueError(
                f"line {line_number} has more cells than the header. "
                f"Put values that contain {delimiter!r} in double quotes"
            )
        cells = cells[: len(header)] + [""] * (len(header) - len(cells))
        is_markdown_fence = cells[0] == "```" and not any(cells[1:])
        is_repeated_header = cells == header  # Concatenated files have these.
        if any(cells) and not is_repeated_header and not is_markdown_fence:
            rows.append(CsvRow(line_number, cells))
    return CsvTable(header, rows)


def _find_first_row(
    lines: list[str], count_known_columns: Callable[[list[str]], int]
) -> tuple[str, CsvRow]:
    """Return the delimiter and the header, or the first data row of a table without a header."""
    candidates = []
    for delimiter in _DELIMITERS:
        is_above_data = True
        for line_number, line in enumerate(lines[:_MAX_TITLE_ROWS], start=1):
            cells = [cell.strip() for cell in next(_make_reader([line], delimiter), [])]
            row = CsvRow(line_number, cells)
            cell_count = sum(map(bool, cells))
            if cell_count < 2:
                continue
            is_data = any(map(has_image_suffix, cells))
            known_count = 0 if is_data else count_known_columns(cells)
            if known_count == 2:
                return delimiter, row
            if is_above_data:
                candidates.append(((known_count, cell_count, -line_number), delimiter, row))
            is_above_data = is_above_data and not is_data
    if not candidates:
        first_line = next((line.strip() for line in lines if line.strip()), "")
        raise MissingColumnError(
            "it has no header with the columns path and label. "
            f"Its first line is {first_line[:80]!r}"
        )
    _, delimiter, row = max(candidates, key=lambda candidate: candidate[0])
    return delimiter, row


def _make_reader(lines: list[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _iterate_records(
    lines: list[str], delimiter: str, first_line_number: int, check_quotes: bool
) -> Iterator[CsvRow]:
    """Yield the records from `first_line_number` on."""
    offset = first_line_number - 1
    reader = csv.reader(
        itertools.islice(lines, offset, None), delimiter=delimiter, skipinitialspace=True
    )
    start = offset
    try:
        for cells in reader:
            end = offset + reader.line_num
            if check_quotes and end - start > 1:
                # Only records of several lines are parsed strictly, since `"a" ,b` loses nothing.
                next(_make_reader(lines[start:end], delimiter, strict=True))
                if _contains_other_rows(cells, delimiter):
                    raise csv.Error
            yield CsvRow(start + 1, [cell.strip() for cell in cells])
            start = end
    except csv.Error:
        raise ValueError(
            f"line {start + 1} opens a double quote that is not closed in its row. "
            "Close or remove the quote"
        ) from None


def _contains_other_rows(cells: list[str], delimiter: str) -> bool:
    """Check whether a second stray quote closed the first, so that a cell holds whole rows."""
    for column_index, cell in enumerate(cells):
        for line in cell.splitlines()[1:]:
            values = [value.strip() for value in line.split(delimiter)]
            if len(values) <= max(column_index, 1):
                continue
            has_similar_id = any(map(str.isdigit, values[0])) and " " not in values[0]
            if has_similar_id or any(map(has_image_suffix, values)):
                return True
    return False
