"""The results of a sweep, aggregated over seeds, as tables and a plot."""

import io
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from icnjax.applications.benchmarking import ResultRow, ResultTable
from icnjax.applications.result_files import ResultFiles
from icnjax.reporting.benchmark_plots import plot_sweep
from icnjax.reporting.tables import format_latex_table, format_markdown_table, write_csv_file
from icnjax.storage.files import JsonValue

_CSV_KEYS = (
    "name",
    "n",
    "mean",
    "deviation",
    "pairs",
    "difference",
    "difference_deviation",
    "seconds",
)
_DECIMALS = 4


class RunOutcome(NamedTuple):
    """The result of one run. A run with neither an error nor a failure message is unfinished.

    Attributes:
        name: The name of the run's config.
        seed: The seed of the run.
        error_percent: The error of a finished run, in percent.
        seconds: The training time of a finished run.
        failure_message: The reason why the run failed.
    """

    name: str
    seed: int
    error_percent: float | None = None
    seconds: float = 0.0
    failure_message: str | None = None


def make_sweep_files(path_stem: Path, *, overwrite: bool) -> ResultFiles:
    """Describe the Markdown, LaTeX, CSV, JSON and PNG files of a sweep.

    Args:
        path_stem: The path of the five files, without a suffix.
        overwrite: Whether files that icnjax did not write may be replaced.

    Returns:
        The files, which need not exist.
    """
    return ResultFiles(
        path_stem=path_stem,
        suffixes=(".md", ".tex", ".csv", ".json", ".png"),
        is_result_document=_is_sweep_document,
        overwrite=overwrite,
    )


def _is_sweep_document(document: JsonValue) -> bool:
    if not isinstance(document, list) or not document:
        return False
    return all(isinstance(row, dict) and row.keys() >= set(_CSV_KEYS) for row in document)


def write_sweep_tables(
    path_stem: Path,
    outcomes: Sequence[RunOutcome],
    *,
    baseline: str,
    metric_title: str,
    overwrite: bool = False,
) -> ResultTable:
    """Aggregate runs over seeds, and write Markdown, LaTeX, CSV, JSON and PNG files.

    Args:
        path_stem: The path of the five files, without a suffix.
        outcomes: The outcome of every run, including failed and unfinished ones.
        baseline: The config from which differences are taken, paired by seed.
        metric_title: The title of the error column and of the plot's axis.
        overwrite: Whether files that icnjax did not write may be replaced.

    Returns:
        One row for each config, in order of first appearance, and the Markdown text.

    Raises:
        UsageError: If a user's file has one of the paths and `overwrite` is false.
    """
    outcomes_by_name: dict[str, list[RunOutcome]] = {}
    for outcome in outcomes:
        outcomes_by_name.setdefault(outcome.name, []).append(outcome)
    rows = [
        _aggregate_seeds(config_outcomes, [] if name == baseline else outcomes_by_name[baseline])
        for name, config_outcomes in outcomes_by_name.items()
    ]

    table_cells = _format_table_cells(rows, baseline, metric_title)
    markdown = format_markdown_table(table_cells)
    failures = [
        (outcome.name, outcome.seed, outcome.failure_message)
        for outcome in outcomes
        if outcome.failure_message is not None
    ]
    if failures:
        markdown += "\n\n" + format_markdown_table([("Failed run", "Seed", "Cause"), *failures])
    csv_rows = [[*(row[key] for key in _CSV_KEYS), _format_missing_seeds(row)] for row in rows]
    csv_file = io.BytesIO()
    write_csv_file(csv_file, [[*_CSV_KEYS, "left_out"], *csv_rows])
    json_rows = ",\n".join(f" {json.dumps(row)}" for row in rows)
    contents_by_suffix = {
        ".md": f"{markdown}\n".encode(),
        ".tex": format_latex_table(table_cells).encode(),
        ".csv": csv_file.getvalue(),
        ".json": f"[\n{json_rows}\n]\n".encode(),
        ".png": plot_sweep(rows, metric_title),
    }
    make_sweep_files(path_stem, overwrite=overwrite).write(contents_by_suffix)
    return ResultTable(rows=rows, table=markdown)


def _aggregate_seeds(
    outcomes: Sequence[RunOutcome], baseline_outcomes: Sequence[RunOutcome]
) -> ResultRow:
    """Return the row of one config. Differences use the seeds that the baseline finished too."""
    errors = _get_errors_by_seed(outcomes)
    baseline_errors = _get_errors_by_seed(baseline_outcomes)
    differences = [
        error - baseline_errors[seed] for seed, error in errors.items() if seed in baseline_errors
    ]
    failure_messages = {
        outcome.seed: outcome.failure_message
        for outcome in outcomes
        if outcome.failure_message is not None
    }
    ended_seeds = errors.keys() | failure_messages.keys()
    error_values = list(errors.values())
    durations = [outcome.seconds for outcome in outcomes if outcome.seed in errors]
    return {
        "name": outcomes[0].name,
        "n": len(errors),
        "mean": _compute_mean(error_values),
        "deviation": _compute_stddev(error_values),
        "pairs": len(differences),
        "difference": _compute_mean(differences),
        "difference_deviation": _compute_stddev(differences),
        "seconds": _compute_mean(durations),
        "errors": errors,
        "failed": failure_messages,
        "unfinished": [outcome.seed for outcome in outcomes if outcome.seed not in ended_seeds],
    }


def _get_errors_by_seed(outcomes: Sequence[RunOutcome]) -> dict[int, float]:
    return {
        outcome.seed: round(outcome.error_percent, _DECIMALS)
        for outcome in outcomes
        if outcome.error_percent is not None
    }


def _compute_mean(values: Sequence[float]) -> float | None:
    return round(statistics.mean(values), _DECIMALS) if values else None


def _compute_stddev(values: Sequence[float]) -> float | None:
    return round(statistics.stdev(values), _DECIMALS) if len(values) > 1 else None


def _format_table_cells(
    rows: Sequence[ResultRow], baseline: str, metric_title: str
) -> list[list[str]]:
    """Return the header and the body of the Markdown and LaTeX tables."""
    has_missing_seeds = any(row["failed"] or row["unfinished"] for row in rows)
    header = ["Config", "n", metric_title, f"Minus {baseline}", "Training (s)"]
    if has_missing_seeds:
        header.append("Seeds left out")
    table_cells = [header]
    for row in rows:
        error = _format_mean_and_stddev(row["mean"], row["deviation"])
        difference = _format_mean_and_stddev(
            row["difference"], row["difference_deviation"], show_sign=True
        )
        if 0 < row["pairs"] < row["n"]:
            difference += f" (n={row['pairs']})"
        seconds = "" if row["seconds"] is None else f"{row['seconds']:.0f}"
        cells = [row["name"], str(row["n"]), error, difference, seconds]
        if has_missing_seeds:
            cells.append(_format_missing_seeds(row))
        table_cells.append(cells)
    return table_cells


def _format_mean_and_stddev(
    mean: float | None, stddev: float | None, *, show_sign: bool = False
) -> str:
    if mean is None:
        return ""
    text = f"{mean:+.2f}" if show_sign else f"{mean:.2f}"
    return text if stddev is None else f"{text} ± {stddev:.2f}"


def _format_missing_seeds(row: ResultRow) -> str:
    return "; ".join(
        f"{status}: {', '.join(map(str, row[status]))}"
        for status in ("failed", "unfinished")
        if row[status]
    )
