"""The facade and Fashion-MNIST tables, with one `icnjax sweep` per table.

Runs are stored under runs/segmentation, so an interrupted experiment resumes. They are sized for
one core: run the script under `taskset -c 0`. In `networks`, `losses` and `methods`, the step
counts give each row about the same training time on the machine of docs/results/speed.md.
"""

import argparse
import json
from pathlib import Path

from launching import format_variant_flags, run_sweep
from result_files import RESULTS_DIRECTORY, JsonObject, format_mean_and_stddev, write_json_rows

RUNS_DIRECTORY = Path("runs/segmentation")
SHORT_RUN_FLAGS = [
    "--config=facade",
    "--config.rounds=1",
    "--config.optimizer.cosine_rounds=1",
    "--config.optimizer.warmup_rounds=0.05",
    "--config.train.batch_size=8",
    "--config.data.validation_fraction=0",
    "--config.views.flip=false",
]
SWEEP_FLAGS = {
    "facade": ["--config=facade", "--seeds=0"],
    "networks": [
        *SHORT_RUN_FLAGS,
        *format_variant_flags(
            "unet: train.steps=1000",
            "segnet: model.name=segnet model.segnet.stride=4 "
            "model.segnet.widths=32,64,96 train.steps=1200",
            "facade_resnet: model.name=facade_resnet model.facade_resnet.stride=4 train.steps=480",
            "seg_resnet: model.name=seg_resnet model.seg_resnet.stride=4 train.steps=470",
        ),
    ],
    "losses": [
        *SHORT_RUN_FLAGS,
        "--config.train.steps=1000",
        *format_variant_flags(
            "cross_entropy: segmentation.loss=cross_entropy",
            "weighted: segmentation.loss=weighted segmentation.weight_power=1",
            "dice: segmentation.loss=dice",
            "weighted+dice: segmentation.weight_power=1",
        ),
    ],
    "methods": [
        *SHORT_RUN_FLAGS,
        "--config.data.train_size=100",
        "--config.train.steps=1000",
        *format_variant_flags(
            "random warps:",
            "scnn: method=augment+scnn augment.operations= train.steps=640",
            "crops and flips: augment.operations=",
            "crops, flips and smooth: method=augment+smooth augment.operations=",
            "plain: method=plain train.steps=290",
        ),
    ],
    "fashion": ["--config=fashion_cnn", "--config=fashion_tuned", "--seeds=0"],
}
TEST_METRICS = ("map", "map_softmax", "iou", "accuracy")
OTHER_METRICS = ("validation_map", "validation_accuracy", "train_seconds", "compile_seconds")


def extract_metrics(summary: JsonObject) -> dict[str, float]:
    """Extract the metrics that a run's summary has. A classifier has no AP or IoU."""
    metrics = {name: summary.get(f"test_{name}") for name in TEST_METRICS}
    for class_name, class_metrics in summary.get("test_classes", {}).items():
        metrics[f"ap_{class_name}"] = class_metrics["ap"]
    metrics |= {name: summary.get(name) for name in OTHER_METRICS}
    return {name: round(value, 4) for name, value in metrics.items() if value is not None}


def collect_sweep_metrics(workdir: Path) -> dict[str, dict[str, list[float]]]:
    """Collect a sweep's metrics, indexed as [variant][metric][seed]."""
    results: dict[str, dict[str, list[float]]] = {}
    for summary_path in sorted(workdir.glob("*/seed_*/summary.json")):
        variant_metrics = results.setdefault(summary_path.parent.parent.name, {})
        for name, value in extract_metrics(json.loads(summary_path.read_text())).items():
            variant_metrics.setdefault(name, []).append(value)
    return results


def main() -> None:
    """Run the selected sweeps, and write and print their results."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=SWEEP_FLAGS, default=list(SWEEP_FLAGS))
    for sweep_name in parser.parse_args().only:
        workdir = RUNS_DIRECTORY / sweep_name
        run_sweep(workdir, SWEEP_FLAGS[sweep_name])
        results = collect_sweep_metrics(workdir)
        write_json_rows(RESULTS_DIRECTORY / f"segmentation/{sweep_name}.json", results)
        for variant, metrics in results.items():
            cells = [
                f"{name} {format_mean_and_stddev(values, 3)}" for name, values in metrics.items()
            ]
            print(variant, *cells, sep=", ")


if __name__ == "__main__":
    main()
