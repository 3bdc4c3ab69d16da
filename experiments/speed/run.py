"""Time icnjax beside PyTorch and stock Flax, and write the figures to experiments/results."""

import argparse
import json

import gpu_plan
import jax
import jax.numpy as jnp
import jax_workloads
import pytorch_icn
import pytorch_workloads
import torch
import workload_specs
from pytorch_workloads import Setting
from system_info import get_system_info
from timing import (
    RESULTS_DIRECTORY,
    Timings,
    create_per_core_worker,
    print_timings,
    run_in_subprocess,
    run_interleaved_benchmarks,
)
from workload_specs import NETWORKS, WARM_UP_ROUNDS

from icnjax.ops.dtypes import get_compute_dtype

# With this few chains at a time, the activations of resnet32 stay in a core's cache.
CACHE_SIZED_SLOTS = 10
MAX_ROUND_TRIALS = 3
BUILDERS = {
    "training step": (jax_workloads.build_training_step, pytorch_workloads.build_training_step),
    "input gradient": (jax_workloads.build_input_gradient, pytorch_workloads.build_input_gradient),
}


def time_workload(
    model_name: str, workload: str, settings: list[Setting], trial_count: int
) -> Timings:
    """Time a training step or an input gradient on the CPU."""
    spec = NETWORKS[model_name]
    image_count = workload_specs.get_image_count(model_name, workload)
    images, labels = workload_specs.make_random_batch(image_count, spec.image_shape)
    arguments = (model_name, images, labels, spec.cpu_repeat_count)
    build_jax, build_pytorch = BUILDERS[workload]

    cases = {
        "icnjax": build_jax("auto", *arguments),
        "floor": workload_specs.build_floor(model_name, workload, image_count),
    }
    if get_compute_dtype("auto") != jnp.float32:
        cases["icnjax, one device, float32"] = build_jax("float32", *arguments)
    if model_name == "icn_cnn":
        cases["stock Flax"] = jax_workloads.build_stock_gradient(workload, images, labels)
    torch.compiler.reset()
    for setting in settings:
        cases[str(setting)] = build_pytorch(setting, *arguments)

    with create_per_core_worker() as worker:
        if model_name == "resnet32":  # the command line gives this network a device per core
            cases["icnjax, one device"] = cases["icnjax"]
            cases["icnjax"] = run_in_subprocess(worker, build_jax, "auto", *arguments)
            if workload == "input gradient":
                cases[f"icnjax, {CACHE_SIZED_SLOTS} slots"] = run_in_subprocess(
                    worker, build_jax, "auto", *arguments, CACHE_SIZED_SLOTS
                )
        return run_interleaved_benchmarks(cases, trial_count)


def time_icn_round(results: dict, settings: list[Setting], trial_count: int) -> Timings:
    """Time an ICN round on the CPU, with PyTorch in the settings that `results` show are best."""
    config, learning_rate = workload_specs.make_round_config(WARM_UP_ROUNDS)
    case, fields = jax_workloads.build_icn_round(config, WARM_UP_ROUNDS)
    inputs = pytorch_icn.RoundInputs(learning_rate=learning_rate, **fields)

    def find_fastest(workload: str, candidates: list[Setting]) -> Setting:
        timings = results[f"icn_cnn {workload}"]
        return min(candidates, key=lambda setting: timings[str(setting)]["median_ms"])

    torch.compiler.reset()
    cases = {"icnjax": case}
    training = find_fastest("training step", settings)
    for mode in ("eager", "compiled"):
        candidates = [setting for setting in settings if setting.mode == mode]
        synthesis = find_fastest("input gradient", candidates)
        cases[f"PyTorch, {mode} synthesis"] = pytorch_icn.build_icn_round(
            training, synthesis, inputs
        )
    return run_interleaved_benchmarks(cases, min(trial_count, MAX_ROUND_TRIALS))


def run_cpu_plan(model_names: list[str], trial_count: int) -> None:
    """Time each network's workloads on the CPU, and write one result file per network."""
    jax.config.update("jax_platforms", "cpu")
    settings = pytorch_workloads.list_cpu_settings()
    for model_name in model_names:
        results = {"machine": get_system_info("jax", "torch")}
        for workload in BUILDERS:
            title = f"{model_name} {workload}"
            results[title] = time_workload(model_name, workload, settings, trial_count)
            print_timings(title, results[title])
        if model_name == "icn_cnn":
            results["icn_cnn round"] = time_icn_round(results, settings, trial_count)
            print_timings("icn_cnn round", results["icn_cnn round"])
        path = RESULTS_DIRECTORY / f"{model_name}_cpu.json"
        path.write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="time on a CUDA device")
    parser.add_argument("--rehearse", action="store_true", help="the GPU plan, tiny, on the CPU")
    parser.add_argument("--models", nargs="+", choices=[*NETWORKS, "scnn_cnn"])
    parser.add_argument("--turns", dest="trial_count", type=int, default=5, help="timed calls")
    options = parser.parse_args()
    if options.gpu or options.rehearse:
        if not (options.rehearse or torch.cuda.is_available()):
            parser.error("there is no CUDA device; --rehearse runs the same plan on the CPU")
        model_names = options.models or [*NETWORKS, "scnn_cnn"]
        gpu_plan.run_gpu_plan(model_names, options.trial_count, is_rehearsal=options.rehearse)
    elif "scnn_cnn" in (options.models or ()):
        parser.error("on the CPU, warps.py times scnn_cnn")
    else:
        run_cpu_plan(options.models or list(NETWORKS), options.trial_count)


if __name__ == "__main__":
    main()
