"""Interleaved timing, so that a change in the machine's load affects every case equally."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"

type Timings = dict[str, dict[str, float]]
"""For each case: the median and range in milliseconds, and the seconds of the first call."""


class WorkMetrics(dict):
    """Measurements of the work that a case did, recorded beside its time."""


class BenchmarkCase(NamedTuple):
    """One implementation of a workload.

    Attributes:
        run: Does the work and waits for it. It may return `WorkMetrics`.
        repeat_count: How many times one call of `run` does the work.
        max_trials: The maximum number of timed calls, for a slow case.
    """

    run: Callable[[], object]
    repeat_count: float = 1
    max_trials: int = 1000


class _Trial(NamedTuple):
    seconds: float
    metrics: WorkMetrics


_worker_cases: list[BenchmarkCase] = []


def _run_trial(case: BenchmarkCase) -> _Trial:
    start_time = time.perf_counter()
    result = case.run()
    seconds = time.perf_counter() - start_time
    if isinstance(result, _Trial):  # timed in a worker, which excludes the communication
        return result
    return _Trial(seconds, result if isinstance(result, WorkMetrics) else WorkMetrics())


def _build_worker_case(build: Callable[..., BenchmarkCase], *arguments: object) -> tuple:
    case = build(*arguments)
    _worker_cases.append(case)
    return len(_worker_cases) - 1, case.repeat_count


def _run_worker_case(index: int) -> _Trial:
    return _run_trial(_worker_cases[index])


def run_in_subprocess(
    worker: Executor, build: Callable[..., BenchmarkCase], *arguments: object
) -> BenchmarkCase:
    """Return a proxy for `build(*arguments)`, which is built and timed in the `worker` process."""
    index, repeat_count = worker.submit(_build_worker_case, build, *arguments).result()
    return BenchmarkCase(lambda: worker.submit(_run_worker_case, index).result(), repeat_count)


def create_worker(
    initializer: Callable[..., None] | None = None, *arguments: object
) -> ProcessPoolExecutor:
    """Return an executor with one new process, for settings that apply to a whole process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer, arguments)


def _set_cpu_device_count(device_count: int) -> None:
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)


def create_per_core_worker() -> ProcessPoolExecutor:
    """Return a worker in which JAX has one CPU device per core, as on the command line."""
    core_count = os.process_cpu_count() or 1
    device_count = max(count for count in (1, 2, 4, 8) if count <= core_count)
    return create_worker(_set_cpu_device_count, device_count)


def run_interleaved_benchmarks(cases: dict[str, BenchmarkCase], trial_count: int) -> Timings:
    """Time `trial_count` calls of each case, after one warm-up call that is reported separately."""
    trials: dict[str, list[_Trial]] = {name: [] for name in cases}
    for trial_index in range(trial_count + 1):
        for name, case in cases.items():
            if trial_index <= case.max_trials:
                time.sleep(0.1)  # lets the threads of the previous case stop spinning
                trials[name].append(_run_trial(case))

    timings = {}
    for name, (warm_up, *timed_trials) in trials.items():
        milliseconds = [1e3 * trial.seconds / cases[name].repeat_count for trial in timed_trials]
        timings[name] = {
            "median_ms": round(statistics.median(milliseconds), 3),
            "fastest_ms": round(min(milliseconds), 3),
            "slowest_ms": round(max(milliseconds), 3),
            "first_call_s": round(warm_up.seconds, 1),
            **timed_trials[-1].metrics,
        }
    return timings


def print_timings(title: str, timings: Timings) -> None:
    """Print the cases from fastest to slowest, each with its time relative to icnjax's."""
    print(f"\n{title}\n{'':36}{'median ms':>10}{'range':>22}{'/ icnjax':>11}{'first call s':>14}")
    for name, timing in sorted(timings.items(), key=lambda item: item[1]["median_ms"]):
        time_range = f"{timing['fastest_ms']:.3f} to {timing['slowest_ms']:.3f}"
        ratio = timing["median_ms"] / timings["icnjax"]["median_ms"]
        line = f"{name:36}{timing['median_ms']:10.3f}{time_range:>22}{ratio:10.2f}x"
        line += f"{timing['first_call_s']:14}"
        if "chain_steps" in timing:
            line += f"  {timing['chain_steps']} steps per chain"
        print(line, flush=True)
