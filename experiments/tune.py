"""Evaluate config overrides of a preset without using its test images.

The last sixth of the source's training images is the validation set. The labeled subset is sampled
from the rest, with seeds that the published results do not use.

    python experiments/tune.py icn_small "method=plain" "icn.alpha=0.5 icn.chains=200"
"""

import argparse
import statistics
import tempfile

import numpy as np
from launching import apply_overrides
from result_files import JsonObject

import icnjax
from icnjax.data import LabeledImages
from icnjax.data.sources import read_split

FIRST_SEED = 100
OOD_IMAGE_COUNT = 5000


def read_train_split(source: str) -> LabeledImages:
    """Read a source's training images, which every source has."""
    train = read_split(source, "train")
    assert train is not None
    return train


def run_trial(preset: str, overrides: str, seed: int, ood_source: str | None) -> JsonObject:
    """Train one run, and return its summary merged with its validation metrics."""
    config = icnjax.configs.get(preset)
    apply_overrides(config, f"seed={seed} {overrides}")
    split = read_train_split(config.data.source)
    train_count = len(split.labels) * 5 // 6
    train = {"images": split.images[:train_count], "labels": split.labels[:train_count]}
    validation = {"images": split.images[train_count:], "labels": split.labels[train_count:]}
    ood_data = None
    if ood_source:
        ood_data = read_train_split(ood_source).select(np.arange(OOD_IMAGE_COUNT))._asdict()
    with tempfile.TemporaryDirectory() as workdir:
        summary = icnjax.train(config, workdir, data=train, progress=False)
        metrics = icnjax.evaluate(workdir, data=validation, unfamiliar=ood_data, config=config)
    return summary | metrics


def main() -> None:
    """Print each variant's mean and per-seed validation errors, AUROCs and training time."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("preset")
    parser.add_argument("variants", nargs="+", help="each is space-separated FIELD=VALUE overrides")
    parser.add_argument("--seeds", type=int, default=2, help="the number of seeds")
    parser.add_argument("--unfamiliar", help="an out-of-distribution source, for an AUROC")
    options = parser.parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    for overrides in options.variants:
        runs = [run_trial(options.preset, overrides, seed, options.unfamiliar) for seed in seeds]
        errors = [100 * (1 - run["accuracy"]) for run in runs]
        seed_errors = " ".join(f"{error:.2f}" for error in errors)
        cells = [f"{statistics.mean(errors):.2f}% ({seed_errors})"]
        if options.unfamiliar:
            cells += [f"{run['unfamiliar_auroc']:.4f}" for run in runs]
        print(*cells, f"{runs[0]['train_seconds']:.0f} s ", overrides, flush=True)


if __name__ == "__main__":
    main()
