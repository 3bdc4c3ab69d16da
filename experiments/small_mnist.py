"""Compare ICN with its baselines on MNIST with 500 labels: the `icn_small` preset, on three seeds.

Runs are stored under runs/small_mnist, so an interrupted experiment resumes.
"""

import statistics
from pathlib import Path

from launching import apply_overrides
from result_files import (
    RESULTS_DIRECTORY,
    convert_to_error_percent,
    format_mean_and_stddev,
    write_json_rows,
)

import icnjax

RUNS_DIRECTORY = Path("runs/small_mnist")
SEEDS = (0, 1, 2)
VARIANT_OVERRIDES = {
    "plain": "method=plain",
    "smooth": "method=smooth",
    "noise": "method=noise",
    "icn": "",
    "icn, bfloat16": "precision=bfloat16",
    "icn, from noise": "icn.start=noise",
    "augment": "method=augment",
    "augment+icn": "method=augment+icn",
}


def get_workdir(variant: str, seed: int) -> Path:
    """Get the run directory of one variant and seed."""
    return RUNS_DIRECTORY / variant.replace(", ", "_").replace(" ", "_") / str(seed)


def evaluate_variant(variant: str, seed: int) -> dict[str, float]:
    """Train one run, and measure its test error and its AUROC against Fashion-MNIST."""
    config = icnjax.configs.get("icn_small")
    apply_overrides(config, f"seed={seed} precision=float32 {VARIANT_OVERRIDES[variant]}")
    workdir = get_workdir(variant, seed)
    summary = icnjax.train(config, workdir, progress=False)
    metrics = icnjax.evaluate(workdir, unfamiliar="fashion_mnist")
    return {
        "test_error_percent": convert_to_error_percent(summary["test_accuracy"]),
        "fashion_auroc": round(metrics["unfamiliar_auroc"], 4),
        "train_seconds": round(summary["train_seconds"], 1),
        "compile_seconds": round(summary["compile_seconds"], 1),
    }


def main() -> None:
    """Print a table row as each variant finishes, then write the results and a sample grid."""
    results = {}
    print("| Method | Test error (%) | AUROC | Training (s) |\n|---|---|---|---|")
    for variant in VARIANT_OVERRIDES:
        runs = [evaluate_variant(variant, seed) for seed in SEEDS]
        metrics = {key: [run[key] for run in runs] for key in runs[0]}
        results[variant] = metrics
        error = format_mean_and_stddev(metrics["test_error_percent"], 2)
        auroc = format_mean_and_stddev(metrics["fashion_auroc"], 4)
        seconds = statistics.mean(metrics["train_seconds"])
        print(f"| {variant} | {error} | {auroc} | {seconds:.0f} |", flush=True)
    write_json_rows(RESULTS_DIRECTORY / "small_mnist.json", results)
    samples_path = RESULTS_DIRECTORY / "samples.png"
    icnjax.sample(get_workdir("icn, from noise", seed=0), per_class=3, out=samples_path)


if __name__ == "__main__":
    main()
