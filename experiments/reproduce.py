"""Reproduce a table of the ICN paper, at a size for two cores or, with --full, at the paper's.

An interrupted table resumes. With --rows or --seeds, the result file keeps its other entries, so
several processes can work on one table in parallel.
"""

import argparse
import statistics
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock
from matplotlib.figure import Figure
from paper import runner
from paper.table_specs import RowSpec, TableSpec, build_table_specs
from result_files import (
    RESULTS_DIRECTORY,
    JsonObject,
    format_mean_and_stddev,
    read_json_or_empty,
    write_json_rows,
)

from icnjax.reporting import plots
from icnjax.reporting.tables import format_markdown_table

OUTPUT_DIRECTORY = RESULTS_DIRECTORY / "paper"

type TableResults = dict[str, dict[str, JsonObject]]
"""The metrics of each run, indexed as [row name][seed]."""


def save_result(path: Path, table: TableSpec, row_name: str, seed: int, result: JsonObject) -> None:
    """Add one run to a result file, with the rows in table order and the seeds sorted."""
    with FileLock(runner.RUNS_DIRECTORY / "results.lock"):
        results = read_json_or_empty(path)
        results_by_seed = results.get(row_name, {}) | {str(seed): result}
        results[row_name] = dict(sorted(results_by_seed.items()))
        write_json_rows(path, {name: results[name] for name in table.rows if name in results})


def collect_metric(results_by_seed: dict[str, JsonObject], key: str) -> list:
    """Collect a metric from every seed, or return an empty list if any seed lacks it."""
    if all(key in result for result in results_by_seed.values()):
        return [result[key] for result in results_by_seed.values()]
    return []


def format_error_table(results: TableResults, table: TableSpec, size_name: str) -> str:
    """Format the test errors beside the paper's."""
    rows: list[list[object]] = [
        [
            "Row",
            "Seeds",
            f"Our error, {size_name} size (%)",
            "The paper's, full size (%)",
            f"Error on {runner.NOISY_IMAGE_COUNT:,} noisy images (%)",
            "Chain success rate",
            "Training (s)",
            "Device",
        ]
    ]
    for name, results_by_seed in results.items():
        paper_error = table.rows[name].paper_error
        chain_success_rates = collect_metric(results_by_seed, "chains")
        rows.append(
            [
                name,
                len(results_by_seed),
                format_mean_and_stddev(collect_metric(results_by_seed, "error"), 2),
                "" if paper_error is None else f"{paper_error:.2f}",
                format_mean_and_stddev(collect_metric(results_by_seed, "noisy"), 2),
                f"{statistics.mean(chain_success_rates):.0%}" if chain_success_rates else "",
                round(statistics.mean(collect_metric(results_by_seed, "seconds"))),
                ", ".join(sorted(set(collect_metric(results_by_seed, "on")))),
            ]
        )
    return format_markdown_table(rows)


def format_attack_table(results: TableResults) -> str:
    """Format the mean and standard deviation of each attack metric."""
    runs = [result for results_by_seed in results.values() for result in results_by_seed.values()]
    columns = list(runs[0])
    rows: list[list[object]] = [["Row", "Seeds", *columns]]
    for name, results_by_seed in results.items():
        cells = [
            format_mean_and_stddev(collect_metric(results_by_seed, column), 1) for column in columns
        ]
        rows.append([name, len(results_by_seed), *cells])
    return format_markdown_table(rows)


def plot_error_by_label_count(results: TableResults, title: str) -> bytes:
    """Plot the paper's figure 3, from rows named "METHOD, LABEL_COUNT"."""
    figure = Figure(figsize=(5, 3.4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="labels", ylabel="test error (%)", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    for index, method in enumerate(("plain", "icn")):
        label_counts, means, stddevs = [], [], []
        for name, results_by_seed in results.items():
            row_method, label_count = name.split(", ")
            if row_method == method:
                errors = collect_metric(results_by_seed, "error")
                label_counts.append(int(label_count))
                means.append(statistics.mean(errors))
                stddevs.append(statistics.stdev(errors) if len(errors) > 1 else 0)
        color = plots.get_color(index)
        axes.errorbar(label_counts, means, yerr=stddevs, marker="o", color=color, label=method)
        axes.set_xticks(label_counts, [f"{count:,}" for count in label_counts])
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return plots.encode_figure(figure)


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=build_table_specs(is_full_size=False))
    parser.add_argument("--full", action="store_true", help="the paper's size, for an accelerator")
    parser.add_argument("--attack", action="store_true", help="also run FGSM, PGD and transfer")
    parser.add_argument(
        "--rows",
        nargs="*",
        default=["*"],
        metavar="PATTERN",
        help="glob patterns of row names; with none, only print the stored results",
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    return parser.parse_args()


def main() -> None:
    """Run the selected rows and seeds, and print the table."""
    options = parse_arguments()
    table = build_table_specs(is_full_size=options.full)[options.table]
    size_name, size = ("full", table.full) if options.full else ("small", table.small)
    errors_path = OUTPUT_DIRECTORY / f"{options.table}_{size_name}.json"
    attacks_path = OUTPUT_DIRECTORY / f"{options.table}_{size_name}_attacks.json"
    selected_rows = {
        name: row
        for name, row in table.rows.items()
        if any(fnmatchcase(name, pattern) for pattern in options.rows)
    }
    for seed in options.seeds:
        for name, row in selected_rows.items():
            config = runner.build_config(size, row, seed)
            result = runner.evaluate_row(config, row.baseline, is_full_size=options.full)
            save_result(errors_path, table, name, seed, result)
            if options.attack and config.task == "softmax" and not row.baseline:
                plain_config = runner.build_config(size, RowSpec("method=plain"), seed)
                result = runner.evaluate_attacks(config, plain_config)
                save_result(attacks_path, table, name, seed, result)

    error_results = read_json_or_empty(errors_path)
    attack_results = read_json_or_empty(attacks_path)
    print(format_error_table(error_results, table, size_name))
    if options.attack and attack_results:
        print(f"\n{format_attack_table(attack_results)}")
    if options.table == "figure3":
        png = plot_error_by_label_count(error_results, f"MNIST, {size_name} size")
        errors_path.with_suffix(".png").write_bytes(png)


if __name__ == "__main__":
    main()
