"""The plots of a run's report, as PNG.

They contain no user-supplied text: the HTML page shows run names and class names beside them.
"""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from icnjax.storage.run_directory import History

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c564b")
SYNTHETIC_COLOR = "#7b2d9e"
DARK_GRAY = "#57606a"

# For each panel title, the legend label of each metric. A panel with one metric has no legend.
_CURVE_PANELS = {
    "Loss": {"loss": "training", "validation_loss": "validation"},
    "Accuracy": {"train_accuracy": "training", "validation_accuracy": "validation"},
    "Validation mean AP": {"validation_map": "logits", "validation_map_softmax": "softmax"},
    "Fraction of chains that reach the threshold": {"chain_success": ""},
    "Steps per chain": {"chain_steps": "mean", "chain_steps_max": "maximum"},
    "Target-class logit": {"real_logit": "real", "synthetic_logit": "pseudo-negative"},
    "Logit margin of hard examples": {"hard_margin": ""},
    "Pixel loss of hard examples": {"hard_loss": ""},
}
_LINE_STYLES = ("-", "--")
_MAX_ROUNDS_WITH_MARKERS = 9


def get_color(index: int) -> str:
    """Get the color of a run, class or series.

    Args:
        index: Its index. The palette repeats after eight colors.

    Returns:
        A hexadecimal RGB color, valid in both Matplotlib and CSS.
    """
    return COLORS[index % len(COLORS)]


def encode_figure(figure: Figure) -> bytes:
    """Encode a figure as PNG at 150 dpi.

    Args:
        figure: The figure to encode.

    Returns:
        The contents of the PNG file.
    """
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    return buffer.getvalue()


def _create_panel() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(3.6, 2.5))
    axes = figure.add_axes((0.15, 0.18, 0.82, 0.78))
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _plot_curve_panel(
    histories: Sequence[History], metric_labels: Mapping[str, str]
) -> bytes | None:
    """Plot the metrics of one panel, or return None if no run has any of them."""
    figure, axes = _create_panel()
    axes.set_xlabel("round")
    legend_lines: dict[str, Line2D] = {}
    for run_index, history in enumerate(histories):
        for (metric, label), line_style in zip(metric_labels.items(), _LINE_STYLES, strict=False):
            if not history or metric not in history[0]:
                continue
            (line,) = axes.plot(
                [metrics["round"] for metrics in history],
                [metrics[metric] for metrics in history],
                linestyle=line_style,
                marker="." if len(history) <= _MAX_ROUNDS_WITH_MARKERS else "",
                color=get_color(run_index),
            )
            legend_lines.setdefault(label, line)
    if not legend_lines:
        return None
    if len(metric_labels) > 1:
        axes.legend(legend_lines.values(), legend_lines.keys(), frameon=False, fontsize="small")
    if "chain_success" in metric_labels:
        axes.set_ylim(-0.03, 1.03)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6, min_n_ticks=1))
    return encode_figure(figure)


def plot_training_curves(histories: Sequence[History]) -> dict[str, bytes]:
    """Plot the metrics of one or more runs against the round number.

    Args:
        histories: The per-round metrics of each run. Run i is plotted in `get_color(i)`.

    Returns:
        A PNG for each panel that has data, keyed by the panel title.
    """
    panels = {}
    for title, metric_labels in _CURVE_PANELS.items():
        png = _plot_curve_panel(histories, metric_labels)
        if png is not None:
            panels[title] = png
    return panels


def plot_precision_recall(precisions: np.ndarray, colors: Sequence[Sequence[int]]) -> bytes:
    """Plot a precision-recall curve for each class.

    Args:
        precisions: Shape (classes, points), at evenly spaced recalls from 0 to 1.
        colors: The RGB color of each class, with components in [0, 255].

    Returns:
        The contents of a PNG file.
    """
    figure, axes = _create_panel()
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    # The outline keeps light colors visible on the white background.
    outline = [patheffects.withStroke(linewidth=2.4, foreground=DARK_GRAY)]
    for curve, color in zip(precisions, np.divide(colors, 255), strict=True):
        axes.plot(np.linspace(0, 1, len(curve)), curve, color=color, path_effects=outline)
    return encode_figure(figure)


def _create_unit_square() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(2.6, 2.6))
    axes = figure.add_axes((0.01, 0.01, 0.98, 0.98), xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[])
    return figure, axes


def plot_points(points: np.ndarray) -> bytes:
    """Plot 2-D points in the unit square, colored by class.

    Args:
        points: Shape (samples, classes, 1, 1, 2), with coordinates in [0, 1].

    Returns:
        The contents of a PNG file.
    """
    figure, axes = _create_unit_square()
    for label in range(points.shape[1]):
        x, y = points[:, label].reshape(-1, 2).T
        axes.scatter(x, y, s=8, color=get_color(label))
    return encode_figure(figure)


def _changes_sign(values: np.ndarray) -> bool:
    return bool(values.min() < 0 < values.max())


def plot_decision_boundary(
    logits: np.ndarray, points: np.ndarray, labels: np.ndarray, synthetic_points: np.ndarray
) -> bytes:
    """Plot a classifier's decision regions in the unit square, under its training points.

    A class is shaded where its logit is both the largest and positive. A dashed line marks where
    the predicted class changes.

    Args:
        logits: Shape (size, size, classes), on a regular grid indexed as [y, x].
        points: The real training points, shape (N, 2), in [0, 1].
        labels: Their class indices, shape (N,).
        synthetic_points: The pseudo-negatives, shape (M, 2), in [0, 1].

    Returns:
        The contents of a PNG file.
    """
    figure, axes = _create_unit_square()
    grid = np.linspace(0, 1, len(logits))
    for label in range(logits.shape[-1]):
        class_logits = logits[..., label]
        margin = class_logits - np.delete(logits, label, axis=-1).max(axis=-1)
        if _changes_sign(margin):
            axes.contour(grid, grid, margin, [0], colors=DARK_GRAY, linewidths=0.7, linestyles="--")
        if np.ptp(class_logits) == 0:  # A constant logit is a binary classifier's threshold.
            continue
        region_score = np.minimum(margin, class_logits)
        color = get_color(label)
        if region_score.max() > 0:
            axes.contourf(grid, grid, region_score, [0, np.inf], colors=[color], alpha=0.15)
        if _changes_sign(region_score):
            axes.contour(grid, grid, region_score, [0], colors=[color], linewidths=1.2)
    synthetic_x, synthetic_y = synthetic_points.T
    axes.scatter(synthetic_x, synthetic_y, s=9, marker="x", linewidths=0.6, color=SYNTHETIC_COLOR)
    axes.scatter(points[:, 0], points[:, 1], s=5, c=[get_color(label) for label in labels])
    return encode_figure(figure)
