"""Timing and result files, shared by the benchmarks."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax

from icnjax import devices
from icnjax.applications.result_files import ResultFiles
from icnjax.reporting.tables import format_markdown_table
from icnjax.storage.files import JsonValue, parse_local_path

type ResultRow = dict[str, JsonValue]

_MIN_TOTAL_SECONDS = 0.15


class ResultTable(NamedTuple):
    """The results of a benchmark or a sweep.

    Attributes:
        rows: One dictionary for each table row, with the keys of the JSON file.
        table: The rows formatted as a Markdown table.
    """

    rows: list[ResultRow]
    table: str


def measure_median_seconds[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Time a JAX computation, excluding its compilation.

    The first call is an untimed warmup. Timed calls follow until they total 0.15 seconds.

    Args:
        function: Takes no arguments and returns a pytree of arrays.

    Returns:
        The result of the warmup call, and the median duration of the timed calls in seconds.
    """
    result = jax.block_until_ready(function())
    durations: list[float] = []
    while sum(durations) < _MIN_TOTAL_SECONDS:
        start_time = time.perf_counter()
        jax.block_until_ready(function())
        durations.append(time.perf_counter() - start_time)
    return result, statistics.median(durations)


def prepare_result_files(out: str | Path, stem: str, *, overwrite: bool) -> ResultFiles:
    """Create a benchmark's output directory, and check its files before anything is timed.

    Args:
        out: The output directory. A leading `~` is expanded.
        stem: The name of the Markdown, JSON and PNG files, without a suffix.
        overwrite: Whether files that icnjax did not write may be replaced.

    Returns:
        The files, for `save_results`.

    Raises:
        UsageError: If the results would replace a user's file and `overwrite` is false.
    """
    result_files = ResultFiles(
        path_stem=parse_local_path(out) / stem,
        suffixes=(".json", ".md", ".png"),
        is_result_document=_is_benchmark_document,
        overwrite=overwrite,
    )
    result_files.check_replaceable()
    result_files.path_stem.parent.mkdir(parents=True, exist_ok=True)
    return result_files


def _is_benchmark_document(document: JsonValue) -> bool:
    return isinstance(document, dict) and document.keys() >= {"devices", "jax", "rows"}


def save_results(
    result_files: ResultFiles,
    rows: list[ResultRow],
    *,
    column_titles: Mapping[str, str],
    settings: Mapping[str, JsonValue],
    plot_png: bytes,
) -> ResultTable:
    """Write a benchmark's results as Markdown, JSON and PNG files.

    Args:
        result_files: The result of `prepare_result_files`.
        rows: The measurements. A missing or None value gives an empty table cell.
        column_titles: The title of each row key that appears in the Markdown table, in order.
        settings: Stored in the JSON file, with the device kinds and the JAX version.
        plot_png: The encoded plot.

    Returns:
        The rows and the Markdown table.

    Raises:
        UsageError: If a user's file has appeared at one of the paths.
    """
    cells = [[_format_cell(row.get(key)) for key in column_titles] for row in rows]
    table = format_markdown_table([list(column_titles.values()), *cells])
    document = {
        **settings,
        "devices": devices.get_device_kinds(),
        "jax": jax.__version__,
        "rows": rows,
    }
    result_files.write(
        {
            ".json": json.dumps(document, indent=1).encode(),
            ".md": f"{table}\n".encode(),
            ".png": plot_png,
        }
    )
    print(f"Wrote {result_files.path_stem}.md, .json and .png.", file=sys.stderr)
    return ResultTable(rows=rows, table=table)


def _format_cell(value: JsonValue) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)
