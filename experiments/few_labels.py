"""The SCNN and few-label presets beside their baselines, with one `icnjax sweep` per table.

Runs are stored under runs/few_labels, so an interrupted experiment resumes. The "equal time"
baselines train for more steps, by the ratio of step times on the machine of docs/results/speed.md.
"""

import argparse
import shutil
from pathlib import Path

from launching import format_variant_flags, run_sweep
from result_files import RESULTS_DIRECTORY

OUTPUT_DIRECTORY = RESULTS_DIRECTORY / "few_labels"
RUNS_DIRECTORY = Path("runs/few_labels")

# Without augmentation, these two fit their training set long before 600 updates.
UNAUGMENTED_FLAGS = format_variant_flags(
    "plain: method=plain train.steps=60 views.count=1 views.flip=false",
    "smooth: method=smooth train.steps=60 views.count=1 views.flip=false",
)
MNIST_FLAGS = [
    "--config=mnist_small",
    *format_variant_flags(
        "random warps, equal time: method=splice+augment+smooth train.steps=328",
        "mnist_small:",
    ),
    *UNAUGMENTED_FLAGS,
]
PLAIN_AND_SCNN_FLAGS = format_variant_flags("plain: method=plain", "scnn:")


def build_scnn_paper_flags(augment_steps: int) -> list[str]:
    """Build the variants of a table of the SCNN paper: plain, SCNN and two more baselines."""
    return PLAIN_AND_SCNN_FLAGS + format_variant_flags(
        "smooth: method=smooth",
        f"augment, equal time: method=augment train.steps={augment_steps}",
    )


SWEEP_FLAGS = {
    "mnist_100": MNIST_FLAGS,
    "mnist_1000": [*MNIST_FLAGS, "--config.data.train_size=1000"],
    "fashion_2000": [
        "--config=fashion_small",
        *format_variant_flags(
            "fashion_small:",
            "scnn, equal time: method=augment+scnn+cutmix+smooth "
            "augment.operations= train.steps=150",
        ),
        *UNAUGMENTED_FLAGS,
    ],
    "cifar10_500": [
        "--config=cifar10_small",
        "--seeds=0",
        *format_variant_flags("cifar10_small:"),
        *UNAUGMENTED_FLAGS,
    ],
    "scnn_mnist": ["--config=scnn_mnist", *build_scnn_paper_flags(augment_steps=64)],
    "ablation": [
        "--config=mnist_small",
        "--config.train.steps=50",
        *format_variant_flags(
            "whole recipe:",
            "no affine: scnn.operations=elastic,stroke",
            "no elastic: scnn.operations=affine,stroke",
            "no stroke: scnn.operations=affine,elastic",
            "with erase: scnn.operations=affine,elastic,stroke,erase",
            "with contrast and colour: scnn.operations=affine,elastic,stroke,contrast,colour",
            "no search: method=splice+augment+smooth",
            "search in cycles: method=scnn+splice+smooth scnn.schedule=cycle scnn.share=0.5",
            "no splice: method=scnn+smooth",
            "no smooth: method=splice+scnn",
            "with icn: method=splice+scnn+smooth+icn "
            "icn.start=real icn.chains=100 icn.max_steps=30",
            "no views: views.count=1",
        ),
    ],
    "scnn_fashion": [
        "--config=scnn_fashion",
        "--seeds=0",
        *build_scnn_paper_flags(augment_steps=53),
    ],
    "scnn_cifar10": ["--config=scnn_cifar10", "--seeds=0", *PLAIN_AND_SCNN_FLAGS],
}


def main() -> None:
    """Run the selected sweeps, and copy their results."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=SWEEP_FLAGS, default=list(SWEEP_FLAGS))
    options = parser.parse_args()
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for name in options.only:
        workdir = RUNS_DIRECTORY / name
        run_sweep(workdir, SWEEP_FLAGS[name])
        shutil.copy(workdir / "sweep.json", OUTPUT_DIRECTORY / f"{name}.json")
        if name == "ablation":
            shutil.copy(workdir / "sweep.png", OUTPUT_DIRECTORY / f"{name}.png")


if __name__ == "__main__":
    main()
