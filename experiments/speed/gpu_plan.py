"""The GPU benchmark. Every case compiles in its own process, and then they are timed in turn."""

import contextlib
import json
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import jax_workloads
import pytorch_icn
import pytorch_scnn
import pytorch_workloads
import torch
import workload_specs
from pytorch_workloads import Setting
from system_info import get_system_info
from timing import (
    RESULTS_DIRECTORY,
    BenchmarkCase,
    create_worker,
    print_timings,
    run_in_subprocess,
    run_interleaved_benchmarks,
)
from workload_specs import NETWORKS

REPEAT_COUNT = 128
MAX_CONCURRENT_COMPILATIONS = 16

type StartCase = Callable[..., Future[BenchmarkCase]]
"""`start_case(build, *arguments)` builds and warms up a case in the background."""
type PendingCases = dict[str, Future[BenchmarkCase]]


def _list_settings(device: str) -> list[Setting]:
    """Only NHWC in bfloat16 is timed, which is the form that tensor cores run fastest."""
    modes = ("eager", "captured") if device == "cuda" else ("eager",)
    return [Setting(device, mode, True, torch.bfloat16) for mode in modes]


def _start_network_cases(
    start_case: StartCase, model_name: str, workload: str, device: str
) -> PendingCases:
    image_count, repeat_count = 2, 2
    if device == "cuda":
        image_count, repeat_count = (
            workload_specs.get_image_count(model_name, workload),
            REPEAT_COUNT,
        )
    batch = workload_specs.make_random_batch(image_count, NETWORKS[model_name].image_shape)
    arguments = (model_name, *batch, repeat_count)
    if workload == "training step":
        build_jax = jax_workloads.build_training_step
        build_pytorch = pytorch_workloads.build_training_step
    else:
        build_jax = jax_workloads.build_input_gradient
        build_pytorch = pytorch_workloads.build_input_gradient
    cases = {"icnjax": start_case(build_jax, "auto", *arguments)}
    for setting in _list_settings(device):
        cases[str(setting)] = start_case(build_pytorch, setting, *arguments)
    return cases


def _start_scnn_cases(start_case: StartCase, device: str) -> PendingCases:
    image_count, repeat_count = (64, REPEAT_COUNT) if device == "cuda" else (2, 2)
    config = workload_specs.make_scnn_config()
    arguments = (*workload_specs.make_random_batch(image_count, (28, 28, 1)), repeat_count)
    cases = {"icnjax": start_case(jax_workloads.build_scnn_step, config, *arguments)}
    for setting in _list_settings(device):
        build = pytorch_scnn.build_scnn_step
        cases[str(setting)] = start_case(build, setting, config.to_dict(), *arguments)
    return cases


def _start_round_cases(start_case: StartCase, device: str) -> PendingCases:
    warm_up_rounds = workload_specs.WARM_UP_ROUNDS if device == "cuda" else 1
    config, learning_rate = workload_specs.make_round_config(warm_up_rounds)
    config.icn.slots = config.icn.chains  # a GPU advances all chains in one batch
    if device != "cuda":
        config.train.update(epochs=0.002, batch_size=2)
        config.icn.update(chains=10, batch_size=2, max_steps=2)
    case, fields = jax_workloads.build_icn_round(config, warm_up_rounds)
    inputs = pytorch_icn.RoundInputs(learning_rate=learning_rate, **fields)

    cases: PendingCases = {"icnjax": Future()}
    cases["icnjax"].set_result(case)
    training = _list_settings(device)[-1]
    for mode in ("eager", "captured"):
        synthesis = training._replace(mode=mode)
        build = pytorch_icn.build_icn_round
        cases[f"PyTorch, {mode} synthesis"] = start_case(build, training, synthesis, inputs)
    return cases


def run_gpu_plan(model_names: list[str], trial_count: int, *, is_rehearsal: bool) -> None:
    """Time the workloads of `model_names`, and merge the figures into results/speed_cuda.json."""
    device = "cpu" if is_rehearsal else "cuda"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share the device
    jax.config.update("jax_platforms", device)
    thread_count = min(os.process_cpu_count() or 1, MAX_CONCURRENT_COMPILATIONS)

    with contextlib.ExitStack() as workers, ThreadPoolExecutor(thread_count) as compilations:

        def prepare_case(build: Callable[..., BenchmarkCase], *arguments: object) -> BenchmarkCase:
            worker = workers.enter_context(create_worker(pytorch_workloads.enable_fast_gpu_kernels))
            case = run_in_subprocess(worker, build, *arguments)
            case.run()
            return case

        def start_case(build: Callable[..., BenchmarkCase], *arguments: object) -> Future:
            return compilations.submit(prepare_case, build, *arguments)

        pending: dict[str, PendingCases] = {}
        for model_name in sorted(set(model_names) & set(NETWORKS), reverse=True):  # slowest first
            for workload in workload_specs.PASS_COUNTS:
                title = f"{model_name} {workload}"
                pending[title] = _start_network_cases(start_case, model_name, workload, device)
        if "scnn_cnn" in model_names:
            pending["SCNN step"] = _start_scnn_cases(start_case, device)
        if "icn_cnn" in model_names:
            pending["icn_cnn round"] = _start_round_cases(start_case, device)
        compilations.shutdown()  # nothing may compile during a timing

        path = RESULTS_DIRECTORY / "speed_cuda.json"
        results = json.loads(path.read_text()) if path.exists() else {}
        results["machine"] = get_system_info("jax", "torch")
        for title, futures in pending.items():
            cases = {name: future.result() for name, future in futures.items()}
            results[title] = run_interleaved_benchmarks(cases, trial_count)
            print_timings(title, results[title])
            if not is_rehearsal:
                path.write_text(json.dumps(results, indent=1) + "\n")
