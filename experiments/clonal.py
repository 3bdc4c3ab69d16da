"""The CNN-AIS paper's two plots on MNIST: error against training set size, and against epochs.

Runs are stored under runs/clonal, so an interrupted experiment resumes.
"""

from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from result_files import (
    RESULTS_DIRECTORY,
    JsonObject,
    convert_to_error_percent,
    format_mean_and_stddev,
    write_json_rows,
)

import icnjax
from icnjax.reporting.plots import get_color
from icnjax.reporting.tables import format_markdown_table
from icnjax.storage.run_directory import RunDirectory

RESULTS_PATH = RESULTS_DIRECTORY / "clonal.json"
RUNS_DIRECTORY = Path("runs/clonal")
SEEDS = (0, 1, 2)
TRAIN_SIZES = (100, 300, 1000, 3000)
METHODS = ("plain", "clonal", "smooth", "augment")
LEARNING_CURVE_METHODS = ("plain", "clonal")

type ErrorCurves = list[list[float]]
"""Error rates in percent, indexed as [x position][seed]."""


def train_run(method: str, seed: int, **data_options: float) -> tuple[Path, JsonObject]:
    """Train the `ais_mnist` preset, and return the run's directory and summary."""
    config = icnjax.configs.get("ais_mnist")
    config.update(method=method, seed=seed, precision="float32")
    config.data.update(data_options)
    workdir = RUNS_DIRECTORY / f"{method}_{config.data.train_size}_{seed}"
    return workdir, icnjax.train(config, workdir, progress=False)


def measure_test_errors(train_size: int) -> dict[str, JsonObject]:
    """Measure each method's test errors, and those of classifying by the antibodies alone."""
    results: dict[str, JsonObject] = {}
    for method in METHODS:
        runs = [train_run(method, seed, train_size=train_size) for seed in SEEDS]
        results[method] = {
            "errors": [convert_to_error_percent(summary["test_accuracy"]) for _, summary in runs],
            "seconds": round(np.mean([summary["train_seconds"] for _, summary in runs]), 1),
        }
        if method == "clonal":
            accuracies = [icnjax.evaluate(workdir)["antibody_accuracy"] for workdir, _ in runs]
            errors = [convert_to_error_percent(accuracy) for accuracy in accuracies]
            results["antibodies"] = {"errors": errors}
    return results


def measure_learning_curves(method: str) -> ErrorCurves:
    """Measure the error on 5,000 validation images after each epoch on 5,000 training images."""
    accuracies = []
    for seed in SEEDS:
        workdir, _ = train_run(method, seed, train_size=10_000, validation_fraction=0.5)
        history = RunDirectory(workdir).read_history()
        accuracies.append([metrics["validation_accuracy"] for metrics in history])
    return (100 - 100 * np.array(accuracies).T).round(2).tolist()


def add_error_curve(axes: Axes, x: Sequence[int], errors: ErrorCurves, method: str) -> None:
    """Plot the mean error over the seeds, and shade their range."""
    color = get_color(METHODS.index(method))
    axes.plot(x, np.mean(errors, axis=1), ".-", color=color, label=method)
    min_errors, max_errors = np.min(errors, axis=1), np.max(errors, axis=1)
    axes.fill_between(x, min_errors, max_errors, color=color, alpha=0.15, linewidth=0)


def plot_errors(
    results_by_size: dict[int, dict[str, JsonObject]], learning_curves: dict[str, ErrorCurves]
) -> Figure:
    """Plot the error against the training set size, and against the epoch."""
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    size_axes, epoch_axes = figure.subplots(1, 2)
    for method in METHODS:
        errors = [results_by_size[size][method]["errors"] for size in TRAIN_SIZES]
        add_error_curve(size_axes, TRAIN_SIZES, errors, method)
    for method, errors in learning_curves.items():
        add_error_curve(epoch_axes, range(1, len(errors) + 1), errors, method)
    size_axes.set(xscale="log", xlabel="training images", ylabel="test error (%)")
    size_axes.set_xticks(TRAIN_SIZES, [f"{size:,}" for size in TRAIN_SIZES])
    epoch_axes.set(
        xlabel="epochs over 5,000 images", ylabel="held-out error (%)", xticks=range(0, 21, 5)
    )
    for axes in (size_axes, epoch_axes):
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def format_cell(result: JsonObject) -> str:
    """Format a method's errors, with its training time if it has one."""
    errors = format_mean_and_stddev(result["errors"], 2)
    return f"{errors} ({result['seconds']} s)" if "seconds" in result else errors


def main() -> None:
    """Run the experiment, write its results and plot, and print its table."""
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_compilation_cache_dir", str(RUNS_DIRECTORY / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    results_by_size = {size: measure_test_errors(size) for size in TRAIN_SIZES}
    learning_curves = {method: measure_learning_curves(method) for method in LEARNING_CURVE_METHODS}
    size_rows = {str(size): results for size, results in results_by_size.items()}
    write_json_rows(RESULTS_PATH, size_rows | learning_curves)
    plot_errors(results_by_size, learning_curves).savefig(RESULTS_PATH.with_suffix(".png"), dpi=110)

    table = [["Labels", *results_by_size[TRAIN_SIZES[0]]]]
    for size, results in results_by_size.items():
        table.append([f"{size:,}", *(format_cell(result) for result in results.values())])
    print(format_markdown_table(table))


if __name__ == "__main__":
    main()
