"""The fraction of test, blank, noise and out-of-distribution images that presets call familiar.

FLOWERS has a directory for each class, and FACADES holds JPEG images of other subjects. Runs are
stored under runs/familiarity, so an interrupted experiment resumes. Each row is one seed, scored
on at most 1,000 images of each kind.
"""

import argparse
from pathlib import Path

import numpy as np
from launching import apply_overrides
from result_files import RESULTS_DIRECTORY, JsonObject, read_json_or_empty, write_json_rows

import icnjax
from icnjax.data.sources import read_split
from icnjax.evaluation.metrics import compute_auroc
from icnjax.inference.classifier import Classifier
from icnjax.pipeline.builders import load_dataset

RUNS_DIRECTORY = Path("runs/familiarity")
RESULTS_PATH = RESULTS_DIRECTORY / "familiarity.json"
MAX_IMAGE_COUNT = 1000
SYNTHETIC_IMAGE_COUNT = 20
# The config overrides that shorten each preset, and its out-of-distribution dataset.
PRESETS = {
    "digits": ("", None),
    "icn_small": ("", "fashion_mnist"),
    "toy": ("", None),
    "mnist_small": ("", "fashion_mnist"),
    "ais_mnist": ("", "fashion_mnist"),
    "scnn_mnist": ("data.train_size=200 train.epochs=2", "fashion_mnist"),
    "fashion_small": ("data.train_size=200 train.steps=20", "mnist"),
    "cifar10_small": ("train.steps=60", None),
    "photos": ("data.train_size=20", None),
    "photos_scratch": ("data.train_size=20", None),
}


def generate_synthetic_images(image_shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Generate blank images (gray levels from black to white, and colors) and noise images."""
    rng = np.random.default_rng(1)
    count, channel_count = SYNTHETIC_IMAGE_COUNT, image_shape[-1]
    grays = np.linspace(0, 1, count)[:, None].repeat(channel_count, axis=1)
    colors = np.concatenate([grays, rng.random((count, channel_count))])
    means, stddevs = rng.uniform(0.1, 0.7, (count, 1, 1, 1)), rng.uniform(0.02, 1, (count, 1, 1, 1))
    uniform_noise = rng.random((count, *image_shape))
    gaussian_noise = rng.normal(means, stddevs, (count, *image_shape))
    images = {
        "blank": colors[:, None, None] * np.ones(image_shape),
        "noise": np.concatenate([uniform_noise, gaussian_noise]),
    }
    return {name: icnjax.ops.convert_to_uint8(values) for name, values in images.items()}


def evaluate_preset(name: str, flowers: Path, facades: Path) -> JsonObject:
    """Train a preset, and measure the percentage of each kind of image that is familiar."""
    overrides, ood_source = PRESETS[name]
    config = icnjax.configs.get(name)
    apply_overrides(config, overrides)
    uses_flowers = not config.data.source
    if uses_flowers:
        config.data.source = str(flowers)
    workdir = RUNS_DIRECTORY / f"{name}_{config.seed}"
    icnjax.train(config, workdir, progress=False)
    classifier = icnjax.load(workdir)
    assert isinstance(classifier, Classifier)

    test = load_dataset(config, None).test
    assert test is not None
    images = {"test": test.images, **generate_synthetic_images(classifier.image_shape)}
    if uses_flowers:
        paths = sorted(facades.glob("*.jpg"))
        images["ood"] = np.stack([classifier.preprocessor.read_image(path) for path in paths])
    elif ood_source is not None:
        images["ood"] = read_split(ood_source, "test").images
    outputs = {
        kind: classifier.compute_image_outputs(values[:MAX_IMAGE_COUNT])
        for kind, values in images.items()
    }
    scores = {kind: values["familiarity"] for kind, values in outputs.items()}
    accuracy = np.mean(outputs["test"]["logits"].argmax(-1) == test.labels[:MAX_IMAGE_COUNT])

    row: JsonObject = {"overrides": overrides, "accuracy": round(100 * float(accuracy), 1)}
    for kind, values in scores.items():
        row[f"{kind}_familiar"] = round(100 * float(np.mean(values >= classifier.familiar_from)), 1)
    if "ood" in scores:
        row["auroc"] = round(compute_auroc(scores["test"], scores["ood"]), 4)
    return row


def main() -> None:
    """Evaluate the presets, and write and print each row as it finishes."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("flowers", type=Path, help="a directory of images for each class")
    parser.add_argument("facades", type=Path, help="out-of-distribution JPEG images")
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=list(PRESETS))
    options = parser.parse_args()
    for name in options.presets:
        row = evaluate_preset(name, options.flowers, options.facades)
        write_json_rows(RESULTS_PATH, read_json_or_empty(RESULTS_PATH) | {name: row})
        print(name, row, flush=True)


if __name__ == "__main__":
    main()
