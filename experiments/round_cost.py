"""Measure the cost of ICN in a round of `icn_mnist`: time over a plain round, and peak memory.

It measures the second ICN round, which is the first that trains on pseudo-negatives. Runs are
stored under runs/round_cost, so an interrupted experiment resumes.
"""

import json
import resource
from pathlib import Path

from result_files import RESULTS_DIRECTORY

import icnjax
from icnjax.storage.run_directory import RunDirectory

RUNS_DIRECTORY = Path("runs/round_cost")
RECORDED_METRICS = ("seconds", "chain_success", "chain_steps", "pool_size", "validation_accuracy")


def measure_last_round(method: str, round_count: int) -> dict[str, float]:
    """Train for `round_count` rounds, and return the metrics of the last."""
    config = icnjax.configs.get("icn_mnist")
    config.update(method=method, rounds=round_count)
    config.optimizer.drop_rounds = (25,)  # as in a full run, whose first rounds these are
    workdir = RUNS_DIRECTORY / method
    icnjax.train(config, workdir)
    metrics = RunDirectory(workdir).read_history()[-1]
    return {name: round(metrics[name], 4) for name in RECORDED_METRICS if name in metrics}


def main() -> None:
    """Measure both rounds, and write and print the results."""
    icn_metrics = measure_last_round("icn", round_count=2)
    plain_metrics = measure_last_round("plain", round_count=1)
    results = {
        "icn": icn_metrics,
        "plain": plain_metrics,
        "ratio": round(icn_metrics["seconds"] / plain_metrics["seconds"], 3),
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2),
    }
    results_json = json.dumps(results, indent=1)
    print(results_json)
    (RESULTS_DIRECTORY / "round_cost.json").write_text(results_json + "\n")


if __name__ == "__main__":
    main()
