"""The plots of benchmarks, sweeps and architecture searches, as PNG."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from icnjax.reporting.plots import DARK_GRAY, encode_figure, get_color

type ResultRow = Mapping[str, Any]
"""One row of a result table, as a JSON object keyed by column name."""

_MARKERS = "osD^v"
_PANELS_PER_ROW = 3
_MAX_NAME_LENGTH = 60
_MAX_FIGURE_HEIGHT_INCHES = 100


def _get_unique_values(rows: Sequence[ResultRow], column: str) -> list[object]:
    """Get the distinct values of a column, in order of first appearance."""
    return list(dict.fromkeys(row[column] for row in rows))


def _set_category_axis(axes: Axes, categories: Sequence[object]) -> None:
    """List the categories down the y axis, with a grid line for each."""
    tick_labels = [str(category) for category in categories]
    axes.set_yticks(range(len(categories)), tick_labels, parse_math=False)
    axes.set_ylim(len(categories) - 0.5, -0.5)
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)


def _add_dot_plot(
    axes: Axes,
    rows: Sequence[ResultRow],
    *,
    value_column: str,
    category_column: str,
    series_column: str,
) -> None:
    """Plot values along x and categories along y, with a color and a marker for each series."""
    categories = _get_unique_values(rows, category_column)
    for series_index, series in enumerate(_get_unique_values(rows, series_column)):
        series_rows = [
            row
            for row in rows
            if row[series_column] == series and row.get(value_column) is not None
        ]
        axes.plot(
            [row[value_column] for row in series_rows],
            [categories.index(row[category_column]) for row in series_rows],
            label=series,
            color=get_color(series_index),
            marker=_MARKERS[series_index % len(_MARKERS)],
            fillstyle="none",
            linestyle="",
            clip_on=False,
        )
    _set_category_axis(axes, categories)
    _, x_max = axes.get_xlim()
    axes.set_xlim(left=0, right=1.08 * x_max)


def plot_sampler_benchmark(rows: Sequence[ResultRow], titles: Mapping[str, str]) -> bytes:
    """Plot a panel for each metric of a sampler benchmark.

    Args:
        rows: A row for each combination of `sampler` and `chains`, with its metrics.
        titles: The title of each column. A metric without any value gets no panel.

    Returns:
        The contents of a PNG file.
    """
    metrics = [
        column
        for column in titles
        if column not in ("sampler", "chains") and any(row.get(column) is not None for row in rows)
    ]
    panel_row_count = math.ceil(len(metrics) / _PANELS_PER_ROW)
    panel_height = 0.9 + 0.2 * len(_get_unique_values(rows, "sampler"))
    figure = Figure(figsize=(10, panel_row_count * panel_height + 0.4), layout="constrained")
    for number, metric in enumerate(metrics, start=1):
        axes = figure.add_subplot(panel_row_count, _PANELS_PER_ROW, number, title=titles[metric])
        _add_dot_plot(
            axes, rows, value_column=metric, category_column="sampler", series_column="chains"
        )
        axes.locator_params("x", nbins=4)
    handles, chain_counts = figure.axes[-1].get_legend_handles_labels()
    labels = [f"{chain_count} chains" for chain_count in chain_counts]
    figure.legend(handles, labels, loc="outside lower center", ncols=6, frameon=False)
    return encode_figure(figure)


def plot_layer_benchmark(rows: Sequence[ResultRow]) -> bytes:
    """Plot the time of each convolution as a multiple of the hardware's lower bound.

    Args:
        rows: A row for each combination of `shape` and `pass`, with that ratio as `over_floor`.

    Returns:
        The contents of a PNG file.
    """
    height = 1.2 + 0.24 * len(_get_unique_values(rows, "shape"))
    figure = Figure(figsize=(8, height), layout="constrained")
    axes = figure.add_subplot()
    axes.set_xlabel("time / lower bound (the slower of a single call and a loop)", loc="right")
    _add_dot_plot(
        axes, rows, value_column="over_floor", category_column="shape", series_column="pass"
    )
    axes.axvline(1, color=DARK_GRAY, linewidth=0.8)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return encode_figure(figure)


def _format_sweep_label(row: ResultRow) -> str:
    name = textwrap.shorten(row["name"], _MAX_NAME_LENGTH)
    return f"{name} ({len(row['failed'])} failed)" if row["failed"] else name


def plot_sweep(rows: Sequence[ResultRow], title: str) -> bytes:
    """Plot the error of each seed, and their mean and standard deviation, for each config.

    Args:
        rows: A row for each config, with `name`, `errors` (keyed by seed), `mean`, `deviation`
            and `failed`.
        title: The name and unit of the error metric, for the x axis.

    Returns:
        The contents of a PNG file.
    """
    height = min(1 + 0.32 * len(rows), _MAX_FIGURE_HEIGHT_INCHES)
    figure = Figure(figsize=(7, height), layout="constrained")
    axes = figure.add_subplot()
    # Long config names make the axes narrower than this label. Centered, it would be clipped.
    axes.set_xlabel(f"{title}: each seed, and mean ± standard deviation", loc="right")
    for index, row in enumerate(rows):
        errors = list(row["errors"].values())
        axes.plot(errors, [index - 0.2] * len(errors), ".", color="#8c959f")
        if errors:
            axes.errorbar(row["mean"], index, xerr=row["deviation"], fmt="o", color=get_color(0))
    _set_category_axis(axes, [_format_sweep_label(row) for row in rows])
    return encode_figure(figure)


def _compute_batch_means(values: np.ndarray, batch_size: int) -> list[float]:
    return [
        values[start : start + batch_size].mean() for start in range(0, len(values), batch_size)
    ]


def plot_search_progress(rows: Sequence[ResultRow], batch_size: int) -> bytes:
    """Plot each child network's accuracy, with the batch means and the running maximum.

    Args:
        rows: A row for each child in order of evaluation, with its `accuracy` in [0, 1] and the
            search strategy that proposed it as `by`.
        batch_size: The number of children in one controller update.

    Returns:
        The contents of a PNG file.
    """
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="child networks", ylabel="validation accuracy or reward (%)")
    for strategy_index, strategy in enumerate(_get_unique_values(rows, "by")):
        scores = np.array([100 * row["accuracy"] for row in rows if row["by"] == strategy])
        child_numbers = np.arange(1, len(scores) + 1)
        color = get_color(strategy_index)
        axes.plot(child_numbers, scores, ".", color=color, alpha=0.3, markersize=4)
        axes.plot(
            _compute_batch_means(child_numbers, batch_size),
            _compute_batch_means(scores, batch_size),
            color=color,
            label=f"{strategy}: batch mean",
        )
        axes.step(
            child_numbers,
            np.maximum.accumulate(scores),
            "--",
            where="post",
            color=color,
            linewidth=1,
            label="running maximum",
        )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize="small")
    return encode_figure(figure)
