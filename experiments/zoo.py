"""Benchmark the model zoo: parameters, FLOPs, throughput, and accuracy at equal training time.

The training step of each network's small variant is timed first, to find the step count that fills
`--seconds`. A run that misses that time by more than 20% is repeated once with a corrected count.
Results are cached under runs/zoo, so an interrupted experiment resumes. With `--only`, the result
files keep their other entries. The published table is from one core: run the script under
`taskset -c 0`.
"""

import argparse
import functools
import math
import os
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator
from ml_collections import ConfigDict
from result_files import (
    RESULTS_DIRECTORY,
    JsonObject,
    read_json_or_empty,
    read_or_compute_json,
    write_json_rows,
)

import icnjax
from icnjax import devices
from icnjax.applications.benchmarking import measure_median_seconds
from icnjax.models import ZOO_MODELS
from icnjax.pipeline.builders import build_method, build_network
from icnjax.reporting import plots
from icnjax.reporting.tables import format_markdown_table
from icnjax.training.optimizers import build_optimizer
from icnjax.training.step import StepFunctions, TrainInputs

RUNS_DIRECTORY = Path("runs/zoo")
IMAGE_SHAPE = (32, 32, 3)
CLASS_COUNT = 10
MAX_STEPS_PER_CALL = 32
TIME_TOLERANCE = 0.2
# The papers' CIFAR-10 accuracies in percent for the default variants. They are quoted from the
# survey that docs/results/networks.md cites, not from the papers themselves.
PAPER_ACCURACIES = {
    "nin": 91.19,
    "highway": 92.46,
    "resnet": 93.57,
    "preact_resnet": 94.54,
    "resnet_in_resnet": 94.99,
    "stochastic_depth": 94.75,
    "swapout": 95.24,
    "wide_resnet": 96.00,
    "fractalnet": 95.41,
    "weighted_resnet": 95.3,
    "ror": 95.41,
    "densenet": 94.76,
    "pyramidnet": 96.23,
    "nas_cnn": 94.5,
    "resnext": 96.35,
}


def count_parameters_and_flops(model: nn.Module) -> dict[str, int]:
    """Count two FLOPs per multiply-add of each convolution and dense layer, padding included."""
    output_position_counts = {}

    def record_output_positions(method, args, kwargs, context):
        output = method(*args, **kwargs)
        if isinstance(context.module, icnjax.models.Conv | nn.Dense):
            kernel_path = (*context.module.path, "kernel")
            output_position_counts[kernel_path] = math.prod(np.shape(output)[:-1])
        return output

    images = np.zeros((1, *IMAGE_SHAPE), np.float32)
    with nn.intercept_methods(record_output_positions):
        shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), images, train=False))
    parameters = traverse_util.flatten_dict(shapes["params"])
    multiply_adds = sum(
        position_count * parameters[path].size
        for path, position_count in output_position_counts.items()
    )
    return {
        "parameters": sum(parameter.size for parameter in parameters.values()),
        "flops": 2 * multiply_adds,
    }


def measure_cost(config: ConfigDict, steps_per_call: int) -> JsonObject:
    """Measure size, compilation time, and images per second in training and in inference."""
    network = build_network(config, CLASS_COUNT, "float32", None)
    batch_size = config.train.batch_size
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (batch_size, *IMAGE_SHAPE), np.uint8)
    labels = rng.integers(0, CLASS_COUNT, batch_size, np.int32)
    inputs = devices.replicate(
        TrainInputs(key=jax.random.key(0), images=jnp.asarray(images), labels=jnp.asarray(labels))
    )
    batch_indices = np.tile(np.arange(batch_size, dtype=np.int32), (MAX_STEPS_PER_CALL, 1))

    optimizer = build_optimizer(1, **config.optimizer)
    step_functions = StepFunctions(network, build_method(config), optimizer)
    state = devices.parallelize(step_functions.init)(inputs)
    run_steps = devices.parallelize(step_functions.run_steps)

    @devices.parallelize
    def compute_logits(variables, images):
        logits = network.logits(variables, devices.share(images) / 255)
        return devices.gather(logits, batch_size)

    start_time = time.perf_counter()
    jax.block_until_ready(run_steps(state, inputs, batch_indices, np.int32(0)))
    compile_seconds = time.perf_counter() - start_time
    _, training_seconds = measure_median_seconds(
        lambda: run_steps(state, inputs, batch_indices, np.int32(steps_per_call))
    )
    _, inference_seconds = measure_median_seconds(
        lambda: compute_logits(state.variables, inputs.images)
    )
    return {
        **count_parameters_and_flops(network.model),
        "compile_seconds": round(compile_seconds),
        "training": round(batch_size * steps_per_call / training_seconds, 1),
        "inference": round(batch_size / inference_seconds, 1),
    }


def build_config(preset: str, model_name: str) -> ConfigDict:
    """Build a preset's config for one model, in float32."""
    config = icnjax.configs.get(preset)
    config.model.name = model_name
    config.precision = "float32"
    return config


def benchmark_default_variant(model_name: str) -> JsonObject:
    """Measure the cost of a network at its default size."""
    config = build_config("zoo_cifar10", model_name)
    config.train.batch_size = 16
    measure = functools.partial(measure_cost, config, steps_per_call=1)
    return read_or_compute_json(RUNS_DIRECTORY / f"{model_name}.json", measure)


def benchmark_small_variant(model_name: str, target_seconds: float) -> JsonObject:
    """Measure the cost of a network's small variant, and train it for about `target_seconds`."""
    config = build_config("zoo_small", model_name)
    measure = functools.partial(measure_cost, config, steps_per_call=8)
    cost = read_or_compute_json(RUNS_DIRECTORY / f"{model_name}_cost.json", measure)
    step_count = target_seconds * cost["training"] / config.train.batch_size
    for suffix in ("", "_again"):
        config.train.steps = math.ceil(step_count / config.rounds)
        workdir = RUNS_DIRECTORY / f"{model_name}_{target_seconds:g}s{suffix}"
        summary = icnjax.train(config, workdir, progress=False)
        if abs(summary["train_seconds"] / target_seconds - 1) <= TIME_TOLERANCE:
            break
        step_count *= target_seconds / summary["train_seconds"]
    return cost | {
        "steps": config.train.steps * config.rounds,
        "seconds": round(summary["train_seconds"]),
        "accuracy": round(100 * summary["test_accuracy"], 2),
    }


def format_cost_cells(cost: JsonObject) -> list[str]:
    """Format millions of parameters, MFLOPs, and the two throughputs."""
    return [
        f"{cost['parameters'] / 1e6:.2f}",
        f"{cost['flops'] / 1e6:,.0f}",
        f"{cost['training']:,.1f}",
        f"{cost['inference']:,.0f}",
    ]


def format_tables(results: dict[str, JsonObject]) -> str:
    """Format a Markdown table of the default variants, and one of the small variants."""
    cost_columns = ["Parameters (M)", "MFLOPs", "Training (images/s)", "Inference (images/s)"]
    default_rows: list[list[object]] = [["Default variant", *cost_columns, "Paper's (%)"]]
    small_rows: list[list[object]] = [
        ["Small variant", *cost_columns, "Steps", "Seconds", "Ours (%)"]
    ]
    for name, result in results.items():
        default, small = result["full"], result["small"]
        default_rows.append([name, *format_cost_cells(default), PAPER_ACCURACIES.get(name, "")])
        small_rows.append(
            [name, *format_cost_cells(small), small["steps"], small["seconds"], small["accuracy"]]
        )
    return f"{format_markdown_table(default_rows)}\n\n{format_markdown_table(small_rows)}\n"


def add_labeled_scatter(axes: Axes, title: str, points: dict[str, tuple[int, float]]) -> None:
    """Plot a (FLOPs, accuracy) point for each model, labeled with its name."""
    axes.set(
        title=title, xscale="log", xlabel="FLOPs for one image", ylabel="CIFAR-10 accuracy (%)"
    )
    axes.spines[["top", "right"]].set_visible(False)
    flop_counts = [flops for flops, _ in points.values()]
    accuracies = [accuracy for _, accuracy in points.values()]
    axes.plot(flop_counts, accuracies, "o", color=plots.get_color(0), markersize=4)
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.margins(0.15, 0.05)
    label_height = np.ptp(axes.get_ylim()) / 50
    for name, (flops, accuracy) in points.items():
        is_right_side_occupied = any(
            flops < other_flops < 1.5 * flops and abs(other_accuracy - accuracy) < label_height
            for other_flops, other_accuracy in points.values()
        )
        x_offset, alignment = (-4, "right") if is_right_side_occupied else (4, "left")
        axes.annotate(
            name,
            xy=(flops, accuracy),
            xytext=(x_offset, 0),
            textcoords="offset points",
            fontsize=7,
            verticalalignment="center",
            horizontalalignment=alignment,
        )


def plot_accuracy_against_flops(results: dict[str, JsonObject]) -> bytes:
    """Plot the papers' accuracies, and the measured accuracies of the small variants."""
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    paper_axes, small_axes = figure.subplots(1, 2)
    paper_points = {
        name: (results[name]["full"]["flops"], accuracy)
        for name, accuracy in PAPER_ACCURACIES.items()
        if name in results
    }
    small_points = {
        name: (result["small"]["flops"], result["small"]["accuracy"])
        for name, result in results.items()
    }
    add_labeled_scatter(paper_axes, "The papers' accuracy", paper_points)
    add_labeled_scatter(small_axes, "Our small variants, at equal training time", small_points)
    return plots.encode_figure(figure)


def save_result(model_name: str, result: JsonObject) -> None:
    """Update one model's entry in the JSON file, and regenerate the tables and the plot."""
    json_path = RESULTS_DIRECTORY / "zoo.json"
    unordered_results = read_json_or_empty(json_path) | {model_name: result}
    results = {name: unordered_results[name] for name in ZOO_MODELS if name in unordered_results}
    write_json_rows(json_path, results)
    json_path.with_suffix(".md").write_text(format_tables(results))
    json_path.with_suffix(".png").write_bytes(plot_accuracy_against_flops(results))


def main() -> None:
    """Benchmark the selected models, saving the results after each."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    model_names = list(ZOO_MODELS)
    parser.add_argument(
        "--only", nargs="+", choices=model_names, default=model_names, metavar="NAME"
    )
    parser.add_argument("--seconds", type=float, default=240, help="training time for each model")
    options = parser.parse_args()
    RUNS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_num_cpu_devices", min(os.process_cpu_count() or 1, 2))
    jax.config.update("jax_compilation_cache_dir", str(RUNS_DIRECTORY / "compiled"))
    for model_name in options.only:
        small_result = benchmark_small_variant(model_name, options.seconds)
        default_result = benchmark_default_variant(model_name)
        print(model_name, default_result, small_result, flush=True)
        save_result(model_name, {"full": default_result, "small": small_result})
        jax.clear_caches()


if __name__ == "__main__":
    main()
