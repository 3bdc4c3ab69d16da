"""The output of the commands: CSV rows on stdout, and messages on stderr."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from icnjax.errors import IcnjaxError

type CsvRow = Sequence[object]


class FileFailure(NamedTuple):
    """An input file for which a command has no result.

    Attributes:
        path: The file.
        message: The error message, which names the file.
    """

    path: Path | None
    message: str


def print_to_stderr(text: str) -> None:
    """Print one line to stderr.

    Args:
        text: The line, without its newline.
    """
    print(text, file=sys.stderr)


def format_boolean(value: bool | None) -> str:
    """Format a boolean as a CSV cell.

    Args:
        value: The boolean.

    Returns:
        Its name in lowercase, such as "true".
    """
    return str(value).lower()


def write_csv(rows: Iterable[CsvRow], output_path: Path | None = None) -> None:
    """Write CSV rows to stdout as they are produced, or atomically to a file.

    Args:
        rows: The header, followed by the data rows.
        output_path: The file to write. None selects stdout.
    """
    from icnjax.reporting.tables import encode_csv, write_csv_file
    from icnjax.storage.files import open_atomically

    if output_path is not None:
        with open_atomically(output_path) as file:
            write_csv_file(file, rows)
        return
    for row in rows:
        sys.stdout.buffer.write(encode_csv([row]))
        sys.stdout.buffer.flush()


def write_file_results(
    header: Sequence[str], results: Iterable[CsvRow | FileFailure], output_path: Path | None = None
) -> int:
    """Write one CSV row for each input file.

    The row of a failed file has only its path, and its error message is printed to stderr.

    Args:
        header: The column names. The first column is the path.
        results: Each file's row, or its failure.
        output_path: The file to write. None selects stdout.

    Returns:
        The number of failures.
    """
    failure_count = 0

    def iterate_rows() -> Iterator[CsvRow]:
        nonlocal failure_count
        yield header
        for result in results:
            if isinstance(result, FileFailure):
                failure_count += 1
                print_to_stderr(result.message)
                empty_cells = [""] * (len(header) - 1)
                yield [str(result.path), *empty_cells]
            else:
                yield result

    write_csv(iterate_rows(), output_path)
    return failure_count


def raise_if_files_failed(failure_count: int) -> None:
    """Make a command exit with status 1 if it could not process every input file.

    Args:
        failure_count: The result of `write_file_results`.

    Raises:
        IcnjaxError: If `failure_count` is positive.
    """
    if failure_count > 0:
        raise IcnjaxError(
            f"{failure_count:,} of the input files could not be read. The errors are listed above."
        )
