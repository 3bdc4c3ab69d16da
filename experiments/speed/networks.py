"""Time the training steps of the segmentation networks and the model zoo beside PyTorch."""

import argparse
import json
import resource
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax_workloads
import numpy as np
import pytorch_segmentation
import pytorch_workloads
import pytorch_zoo
import torch
from system_info import get_system_info
from timing import (
    RESULTS_DIRECTORY,
    create_per_core_worker,
    print_timings,
    run_in_subprocess,
    run_interleaved_benchmarks,
)

import icnjax


class Suite(NamedTuple):
    """Networks that are timed on the same batch.

    Attributes:
        models: The PyTorch builder and the matching icnjax options, keyed by model name.
        images_shape: The NHWC shape of the batch.
        labels_shape: The shape of its labels.
        class_count: The number of classes.
        icnjax_steps: Training steps in one timed call of icnjax.
        pytorch_steps: Training steps in one timed call of PyTorch.
    """

    models: Mapping[str, tuple[Callable[[], torch.nn.Module], Mapping[str, float]]]
    images_shape: tuple[int, ...]
    labels_shape: tuple[int, ...]
    class_count: int
    icnjax_steps: int
    pytorch_steps: int


SUITES = {
    "segmentation": Suite(
        models=pytorch_segmentation.MODELS,
        images_shape=(10, 256, 256, 3),
        labels_shape=(10, 256, 256),
        class_count=pytorch_segmentation.CLASS_COUNT,
        icnjax_steps=1,
        pytorch_steps=1,
    ),
    "zoo": Suite(
        models=pytorch_zoo.MODELS,
        images_shape=(32, 32, 32, 3),
        labels_shape=(32,),
        class_count=pytorch_zoo.CLASS_COUNT,
        # Each XLA call first maps its scratch memory. The trainer amortizes that over 32 steps.
        icnjax_steps=8,
        pytorch_steps=2,
    ),
}


def get_peak_memory_gigabytes() -> float:
    """Get the peak resident memory of the current process."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9, 2)


def check_parameter_counts(
    model: nn.Module, pytorch_model: torch.nn.Module, image_shape: tuple[int, ...]
) -> None:
    """Exit if the two implementations have different numbers of parameters."""
    images = np.zeros((1, *image_shape))
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), images, train=False))
    icnjax_count = sum(leaf.size for leaf in jax.tree.leaves(shapes["params"]))
    pytorch_count = sum(parameter.numel() for parameter in pytorch_model.parameters())
    if icnjax_count != pytorch_count:
        raise SystemExit(
            f"The parameter counts must match, got {icnjax_count:,} in icnjax and "
            f"{pytorch_count:,} in PyTorch."
        )


def benchmark_model(suite: Suite, name: str, repeat_count: int) -> dict[str, dict[str, float]]:
    """Time one network's training step in icnjax and in each PyTorch configuration."""
    build_pytorch_model, size_options = suite.models[name]
    model_options: dict[str, Any] = {"num_classes": suite.class_count, **size_options}
    check_parameter_counts(
        icnjax.models.create(name, **model_options), build_pytorch_model(), suite.images_shape[1:]
    )
    rng = np.random.default_rng(0)
    images = rng.random(suite.images_shape, np.float32)
    labels = rng.integers(0, suite.class_count, suite.labels_shape, np.uint8)
    torch.compiler.reset()
    with create_per_core_worker() as worker:
        cases = {
            "icnjax": run_in_subprocess(
                worker,
                jax_workloads.build_model_step,
                name,
                model_options,
                images,
                labels,
                suite.icnjax_steps,
            )
        }
        for setting in pytorch_workloads.list_cpu_settings():
            cases[str(setting)] = pytorch_workloads.build_model_step(
                setting, build_pytorch_model(), images, labels, suite.pytorch_steps
            )
        timings = run_interleaved_benchmarks(cases, repeat_count)
        timings["icnjax"]["peak_gb"] = worker.submit(get_peak_memory_gigabytes).result()
    return timings


def main() -> None:
    """Time each network of a suite, writing the result file after each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--turns", type=int, default=3, help="timed repeats of each case")
    options = parser.parse_args()
    suite = SUITES[options.suite]
    results = {"machine": get_system_info("jax", "torch")}
    for name in suite.models:
        timings = benchmark_model(suite, name, options.turns)
        print_timings(f"{name}, peak {timings['icnjax']['peak_gb']} GB", timings)
        results[name] = timings
        (RESULTS_DIRECTORY / f"{options.suite}_cpu.json").write_text(
            json.dumps(results, indent=1) + "\n"
        )


if __name__ == "__main__":
    main()
