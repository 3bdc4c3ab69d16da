"""Train, resume, evaluate, sample and export one preset of each family on the default device.

Each preset is trained twice, in separate processes with no compilation cache: once without
interruption, and once for one round and then resumed. The two must end with identical weights.
When the command is repeated, finished runs are not trained again.
"""

import argparse
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

import icnjax
from icnjax.configs.overrides import apply_override
from icnjax.data.catalog.downloads import get_data_directory

RUNS_DIRECTORY = Path("runs/gpu_check")
ROUND_COUNT = 2
DETERMINISM_FLAG = "--xla_gpu_exclude_nondeterministic_ops=true"
# Overrides that shorten each preset. All use MNIST, facades, flowers or bundled data.
PRESET_OVERRIDES = {
    "toy": "",
    "icn_small": "",
    "icn_cifar10": "data.source=mnist data.train_size=2000 model.resnet32.units=1",
    "mnist_small": "",
    "ais_mnist": "",
    "zoo_small": "data.source=mnist augment.flip=false model.name=squeezenet",
    "photos": "data.source={flowers} data.train_size=20 data.folds=2",
    "facade": "data.train_size=20 model.unet.widths=16,32",
}


def make_config(preset: str, round_count: int, weights: str | None) -> ConfigDict:
    """Return `preset` with its overrides, for `round_count` rounds of 40 steps."""
    config = icnjax.configs.get(preset)
    overrides = PRESET_OVERRIDES[preset].format(flowers=get_data_directory("flowers"))
    for override in overrides.split():
        apply_override(config, *override.split("="))
    config.rounds = round_count
    config.optimizer.update(cosine_rounds=ROUND_COUNT, drop_rounds=(), warmup_rounds=0.5)
    config.train.steps = 40
    if weights:
        config.model.pretrained_resnet18.weights = weights
    return config


def train_with_resume(preset: str, weights: str | None) -> None:
    """Train for one round, and then resume the run to its end."""
    for round_count in (1, ROUND_COUNT):
        config = make_config(preset, round_count, weights)
        icnjax.train(config, RUNS_DIRECTORY / preset / "resumed", progress=False)


def train_and_use(preset: str, weights: str | None) -> dict[str, object]:
    """Train without interruption, and then evaluate, sample and export the run."""
    config = make_config(preset, ROUND_COUNT, weights)
    workdir = RUNS_DIRECTORY / preset / "uninterrupted"
    summary = icnjax.train(config, workdir, progress=False)
    result = {"device": summary["devices"][0], "precision": summary["precision"]}

    model = icnjax.load(workdir)
    if config.task == "segmentation":
        image_shape = model.preprocessor.shape
        result["accuracy"] = round(icnjax.evaluate(workdir)["accuracy"], 4)
    else:
        image_shape = model.image_shape
        metrics = icnjax.evaluate(workdir, attack="fgsm", limit=16)
        result["accuracy"] = round(metrics["accuracy"], 4)
        samples = icnjax.sample(workdir, per_class=2, max_steps=20)["images"]
        result["samples_are_finite"] = bool(np.isfinite(samples).all())

    export_path = icnjax.export(workdir, workdir.with_suffix(".jax"), overwrite=True)
    exported = jax.export.deserialize(bytearray(export_path.read_bytes()))
    images = np.random.default_rng(0).integers(0, 256, (3, *image_shape), np.uint8)
    labels_match = exported.call(images)["label"] == model.logits(images / 255).argmax(-1)
    result["export_label_agreement"] = round(float(labels_match.mean()), 4)
    return result


def compute_weight_difference(preset: str) -> float:
    """Return the largest difference between the resumed and the uninterrupted classifier."""
    with (
        np.load(RUNS_DIRECTORY / preset / "resumed/classifier.npz") as resumed,
        np.load(RUNS_DIRECTORY / preset / "uninterrupted/classifier.npz") as uninterrupted,
    ):
        return max(float(np.abs(resumed[name] - uninterrupted[name]).max()) for name in resumed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=PRESET_OVERRIDES, default=PRESET_OVERRIDES)
    parser.add_argument("--weights", metavar="FILE", help="local ResNet-18 weights for photos")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share the device
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {DETERMINISM_FLAG}"

    results = {}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as executor:
        futures = {
            preset: [
                executor.submit(function, preset, options.weights)
                for function in (train_and_use, train_with_resume)
            ]
            for preset in options.presets
        }
        for preset, (uninterrupted, resumed) in futures.items():
            try:
                resumed.result()
                result = uninterrupted.result()
            except Exception:  # report the other presets too
                traceback.print_exc()
                continue
            results[preset] = result | {"resume_difference": compute_weight_difference(preset)}
            print(preset, results[preset], flush=True)

    if failed_presets := [preset for preset in options.presets if preset not in results]:
        raise SystemExit(f"These presets failed: {', '.join(failed_presets)}.")
    if differing_presets := [name for name in results if results[name]["resume_difference"] > 0]:
        raise SystemExit(f"These presets resumed differently: {', '.join(differing_presets)}.")


if __name__ == "__main__":
    main()
