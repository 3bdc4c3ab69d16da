"""The command handlers. They print results to stdout, and everything else to stderr."""

import json
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import icnjax
from icnjax.cli import runtime
from icnjax.cli.output import print_to_stderr
from icnjax.errors import IcnjaxError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from icnjax.storage.files import JsonObject

type CommandHandler = Callable[[Namespace], None]
type OptionValue = Any
"""An attribute of an `argparse.Namespace`, whose type depends on the option."""

REGISTRY_LOADERS: dict[str, Callable[[], Mapping[str, object]]] = {
    "presets": lambda: icnjax.configs.import_preset_modules(),
    "models": lambda: icnjax.models.MODELS,
    "samplers": lambda: icnjax.samplers.SAMPLERS,
    "methods": lambda: icnjax.methods.METHODS,
}
"""The registries of `icnjax list`. They are loaded on demand, because loading imports JAX."""


def run_train(options: Namespace) -> None:
    """Train or resume a run, and print its results.

    Args:
        options: The parsed arguments of `icnjax train`.
    """
    summary = icnjax.train(_load_config_and_configure_jax(options), options.workdir)
    if not icnjax.cluster.is_primary_process():
        return
    scores = _format_scores(summary)
    print(f"{summary['method']}: {scores}, trained in {summary['train_seconds']:.1f} s")
    held_out = summary.get("held_out")
    if held_out:
        lower_bound, upper_bound = held_out["interval"]
        print(
            f"{held_out['by']}: {held_out['accuracy']:.1%} of {held_out['images']:,} right "
            f"(95% interval {lower_bound:.1%} to {upper_bound:.1%}), "
            f"balanced accuracy {held_out['balanced_accuracy']:.1%}"
        )
    print(f"report: {Path(options.workdir, 'report.html')}")


def _format_scores(summary: JsonObject) -> str:
    """Format a segmenter's test or validation scores, or a classifier's test error."""
    for split in ("test", "validation"):
        if summary.get(f"{split}_map") is not None:
            return (
                f"{split} mean AP {summary[f'{split}_map']:.3f} "
                f"({summary[f'{split}_map_softmax']:.3f} by softmax), "
                f"IoU {summary[f'{split}_iou']:.3f}, "
                f"{summary[f'{split}_accuracy']:.1%} of pixels right"
            )
    accuracy = summary["test_accuracy"]
    return "no test images" if accuracy is None else f"test error {1 - accuracy:.2%}"


def run_sweep(options: Namespace) -> None:
    """Train a sweep and print its table, or only list its runs.

    Args:
        options: The parsed arguments of `icnjax sweep`.

    Raises:
        IcnjaxError: After the table is printed, if a run that this command trained has failed.
    """
    from icnjax.applications.sweep import DEFAULT_SEEDS, plan_sweep
    from icnjax.configs.validation import validate_config
    from icnjax.configs.variants import expand_variants

    runtime.configure_jax(options)
    configs = expand_variants(options.config, options.overrides, options.variant, options.vary)
    for config in configs.values():
        validate_config(config)
    runtime.choose_cpu_devices(*configs.values())
    seeds = DEFAULT_SEEDS if options.seeds is None else options.seeds
    runs = plan_sweep(configs, options.workdir, seeds)
    if options.list:
        for index, run in enumerate(runs):
            print(index, run.name, run.seed, run.directory.path, sep="\t")
        return

    keywords = _get_specified_options(options, "seeds", "index", "baseline", "metric", "overwrite")
    results = icnjax.sweep(configs, options.workdir, **keywords)
    print(results.table)
    print_to_stderr(f"Wrote {Path(options.workdir, 'sweep')}.md, .csv, .tex, .json and .png.")

    failed_seeds_by_name = {row["name"]: row["failed"] for row in results.rows}
    attempted_runs = runs if options.index is None else [runs[options.index]]
    failed_runs = [run for run in attempted_runs if run.seed in failed_seeds_by_name[run.name]]
    if failed_runs:
        raise IcnjaxError(
            f"{len(failed_runs)} of {len(attempted_runs)} runs failed. "
            "Run the same command again to retry them."
        )


def run_search(options: Namespace) -> None:
    """Run or resume an architecture search, and print its winner.

    Args:
        options: The parsed arguments of `icnjax search`.
    """
    winner = icnjax.search(_load_config_and_configure_jax(options), options.workdir).winner
    from icnjax.applications.search.directory import PLOT_FILE, WINNER_FILE

    print(f"best: {', '.join(winner.layers)}; {winner.accuracy:.1%} of validation images right")
    print(f"plot: {Path(options.workdir, PLOT_FILE)}")
    print(f"config: {Path(options.workdir, WINNER_FILE)}")


def run_evaluate(options: Namespace) -> None:
    """Evaluate a run, and print the metrics as JSON.

    Args:
        options: The parsed arguments of `icnjax evaluate`.
    """
    runtime.configure_jax(options)
    runtime.choose_cpu_devices_for_run(options.workdir)
    data_keywords = _get_specified_options(options, "data", "unfamiliar", "samples")
    attack_keywords = _get_specified_options(
        options, "attack", "epsilon", "steps", "restarts", "limit", "transfer"
    )
    metrics = icnjax.evaluate(
        options.workdir, config=load_plugin_config(options), **data_keywords, **attack_keywords
    )
    print(json.dumps(metrics, indent=2))


def run_sample(options: Namespace) -> None:
    """Synthesize a grid of images from a run, and print the path of the PNG file.

    Args:
        options: The parsed arguments of `icnjax sample`.
    """
    runtime.configure_jax(options)
    result = icnjax.sample(
        options.workdir,
        out=options.out,
        overwrite=options.overwrite,
        per_class=options.per_class,
        max_steps=options.max_steps,
        seed=options.seed,
        config=load_plugin_config(options),
    )
    print_to_stderr(
        f"{result['reached']:.0%} of the samples reached the median logit of the training images."
    )
    print(result["path"])


def run_export(options: Namespace) -> None:
    """Export a run, and print the path of the file.

    Args:
        options: The parsed arguments of `icnjax export`.
    """
    runtime.configure_jax(options)
    config = load_plugin_config(options)
    print(icnjax.export(options.workdir, options.out, overwrite=options.overwrite, config=config))


def run_report(options: Namespace) -> None:
    """Write the HTML report of one or more runs, and print its path.

    Args:
        options: The parsed arguments of `icnjax report`.
    """
    print(icnjax.report(*options.workdir, out=options.out, overwrite=options.overwrite))


def run_bench_samplers(options: Namespace) -> None:
    """Run the sampler benchmark, and print its table.

    Args:
        options: The parsed arguments of `icnjax bench samplers`.
    """
    runtime.configure_jax(options)
    from icnjax.applications.sampler_bench import bench_samplers

    keywords = _get_specified_options(
        options, "workdir", "target", "data", "samplers", "chains", "steps", "seed", "overwrite"
    )
    results = bench_samplers(
        options.out, config=load_plugin_config(options), changes=dict(options.overrides), **keywords
    )
    print(results.table)


def run_bench_layers(options: Namespace) -> None:
    """Run the convolution benchmark, and print its table.

    Args:
        options: The parsed arguments of `icnjax bench layers`.
    """
    runtime.configure_jax(options)
    from icnjax.applications.layer_bench import bench_layers

    keywords = _get_specified_options(
        options, "only", "batch_size", "precision", "stock", "overwrite"
    )
    print(bench_layers(options.out, **keywords).table)


def run_list(options: Namespace) -> None:
    """Print each name in a registry, with the summary line of its docstring.

    Args:
        options: The parsed arguments of `icnjax list`.
    """
    registry = REGISTRY_LOADERS[options.kind]()
    name_width = max(len(name) for name in registry)
    for name, entry in registry.items():
        summary_line = str(entry.__doc__).splitlines()[0]
        print(f"{name:<{name_width}}  {summary_line}")


def load_plugin_config(options: Namespace) -> ConfigDict | None:
    """Load the config file that supplies the plug-ins of a stored run.

    Args:
        options: The parsed arguments of a command whose `--config` is optional.

    Returns:
        The config, or None without `--config`.

    Raises:
        UsageError: If the config cannot be loaded.
    """
    return icnjax.configs.get(options.config) if options.config else None


def _load_config_and_configure_jax(options: Namespace) -> ConfigDict:
    """Return the validated `--config` with its overrides, after configuring JAX for it."""
    from icnjax.configs.overrides import apply_override
    from icnjax.configs.validation import validate_config

    runtime.configure_jax(options)
    config = icnjax.configs.get(options.config)
    for field, value_text in options.overrides:
        apply_override(config, field, value_text)
    validate_config(config)
    runtime.choose_cpu_devices(config)
    return config


def _get_specified_options(options: Namespace, *names: str) -> dict[str, OptionValue]:
    """Return those options that are not None, so that the library's defaults apply to the rest."""
    values = vars(options)
    return {name: values[name] for name in names if values[name] is not None}
