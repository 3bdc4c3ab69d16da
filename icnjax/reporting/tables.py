"""Tables as Markdown, LaTeX and CSV, with user-supplied text escaped for each format."""

import codecs
import csv
import io
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from typing import BinaryIO

type TableRows = Sequence[Sequence[object]]
"""The header row followed by the data rows. Each cell is converted with `str`."""

# An underscore between two alphanumeric characters is literal in Markdown, so it is not escaped.
_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"[\\`*|<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # At the start of a row, the preceding \\ would parse these two as its options.
        "[": "{[}",
        "*": "{*}",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_MAX_CSV_BUFFER_BYTES = 64 * 2**20


def _collapse_whitespace(cell: object) -> str:
    return " ".join(str(cell).split())


def _escape_markdown_cell(cell: object) -> str:
    return _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\g<0>", _collapse_whitespace(cell))


def format_markdown_table(rows: TableRows) -> str:
    """Format a Markdown table with aligned columns.

    Args:
        rows: The header row and the data rows, all of equal length.

    Returns:
        The table, without a trailing newline.
    """
    header, *body = [[_escape_markdown_cell(cell) for cell in row] for row in rows]
    widths = [max(len(cell) for cell in column) for column in zip(header, *body, strict=True)]
    separator = ["-" * width for width in widths]

    def format_row(row: Sequence[str]) -> str:
        padded_cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        return f"| {' | '.join(padded_cells)} |"

    return "\n".join(format_row(row) for row in [header, separator, *body])


def _format_latex_row(row: Sequence[object]) -> str:
    cells = (_collapse_whitespace(cell).translate(_LATEX_ESCAPES) for cell in row)
    return " & ".join(cells) + r" \\"


def format_latex_table(rows: TableRows) -> str:
    """Format a LaTeX `tabular` environment that requires no package.

    Args:
        rows: The header row and the data rows, all of equal length.

    Returns:
        The table, with the first column aligned left and the others right.
    """
    header, *body = [_format_latex_row(row) for row in rows]
    alignments = "l" + "r" * (len(rows[0]) - 1)
    begin = rf"\begin{{tabular}}{{{alignments}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def _escape_spreadsheet_cell(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return cell


def encode_csv(rows: TableRows) -> bytes:
    """Encode rows as CSV in which no text cell is a spreadsheet formula.

    Args:
        rows: The rows to write. None is written as an empty cell.

    Returns:
        UTF-8 text. A file name that is not valid UTF-8 keeps its original bytes.
    """
    buffer = io.StringIO()
    csv.writer(buffer).writerows([_escape_spreadsheet_cell(cell) for cell in row] for row in rows)
    return buffer.getvalue().encode(errors="surrogateescape")


def write_csv_file(file: BinaryIO, rows: Iterable[Sequence[object]]) -> None:
    """Write rows as a CSV file, with a byte order mark if any of them is not ASCII.

    Without that mark, Excel decodes UTF-8 in the system's legacy code page.

    Args:
        file: The empty destination.
        rows: The rows, which are encoded with `encode_csv`.
    """
    is_ascii = True
    with tempfile.SpooledTemporaryFile(_MAX_CSV_BUFFER_BYTES) as buffer:
        for row in rows:
            line = encode_csv([row])
            is_ascii = is_ascii and line.isascii()
            buffer.write(line)
        if not is_ascii:
            file.write(codecs.BOM_UTF8)
        buffer.seek(0)
        shutil.copyfileobj(buffer, file)
