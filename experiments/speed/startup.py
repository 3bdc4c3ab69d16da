"""Time `icnjax --help`, and the latency of the first training step with a cold and a warm cache."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from system_info import get_system_info

RESULTS_PATH = Path(__file__).parents[1] / "results/startup.json"
HELP_REPEATS = 5
WARM_REPEATS = 3

# Runs the command line, and exits at the first update of the progress bar.
EXIT_AT_FIRST_STEP_SCRIPT = """
import os, sys
from icnjax.cli.main import main
from icnjax.progress import ProgressReporter
ProgressReporter.set_completed_steps = lambda self, step: os._exit(0)
main(sys.argv[1:])
sys.exit(1)
"""

CONFIG_FLAGS = {
    "digits": ["--config=digits"],
    "icn_mnist": ["--config=icn_mnist"],
    "icn_cifar10": ["--config=icn_cifar10"],
    "1,001 layers": [
        "--config=zoo_cifar10",
        "--config.model.name=preact_resnet",
        "--config.model.preact_resnet.depth=1001",
        "--config.train.batch_size=2",
    ],
}


def measure_python_seconds(*arguments: str, **environment: str) -> float:
    """Measure the wall-clock time of a Python subprocess with extra environment variables."""
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, *arguments],
        check=True,
        stdout=subprocess.DEVNULL,
        env=os.environ | environment,
    )
    return round(time.perf_counter() - start_time, 2)


def measure_first_step_seconds(config_flags: list[str], cache_directory: str) -> float:
    """Measure the time from process start to the end of a new run's first training step."""
    with tempfile.TemporaryDirectory() as workdir:
        return measure_python_seconds(
            "-c",
            EXIT_AT_FIRST_STEP_SCRIPT,
            "train",
            *config_flags,
            "--config.train.epochs=1e-6",  # A round of one step.
            f"--workdir={workdir}",
            JAX_COMPILATION_CACHE_DIR=cache_directory,
        )


def main() -> None:
    """Measure every case, and write and print the results."""
    help_times = [measure_python_seconds("-m", "icnjax", "--help") for _ in range(HELP_REPEATS)]
    seconds = {"help": statistics.median(help_times)}
    for name, config_flags in CONFIG_FLAGS.items():
        with tempfile.TemporaryDirectory() as cache_directory:
            seconds[f"{name} cold"] = measure_first_step_seconds(config_flags, cache_directory)
            seconds[f"{name} warm"] = statistics.median(
                measure_first_step_seconds(config_flags, cache_directory)
                for _ in range(WARM_REPEATS)
            )
    print(json.dumps(seconds, indent=1))
    results = {"machine": get_system_info("jax"), "seconds": seconds}
    RESULTS_PATH.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
