"""Ten images per class: the photo presets, their baselines and the album, on five random splits.

SOURCE has a directory for each class, and OOD_DIRECTORY holds JPEG images of other subjects. Runs
are stored under runs/photos, so an interrupted experiment resumes. The presets and the album were
tuned on every second file of SOURCE, so the other half is also scored separately, as `untouched`.
"""

import argparse
import functools
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from launching import ICNJAX_COMMAND
from result_files import (
    RESULTS_DIRECTORY,
    JsonObject,
    format_mean_and_stddev,
    read_or_compute_json,
    write_json_rows,
)
from sklearn.linear_model import LogisticRegression

import icnjax
from icnjax.data import LabeledImages
from icnjax.data.images.discovery import scan_input_paths
from icnjax.data.images.lazy_array import LazyImageArray
from icnjax.evaluation.batching import make_array_mapper
from icnjax.reporting.tables import encode_csv, format_markdown_table
from icnjax.storage.run_directory import TEST_RESULTS_FILE, RunDirectory

RUNS_DIRECTORY = Path("runs/photos")
IMAGES_PER_CLASS = 10
SEEDS = range(5)
PRETRAINED_IMAGE_SIZE = 224
# The preset and the config overrides of each row that trains a network.
TRAINED_VARIANTS = {
    "photos": ("photos", []),
    "plain": ("photos", ["method=plain"]),
    "clonal": ("photos", ["method=clonal"]),
    "augment": ("photos", ["method=augment+smooth", "data.folds=0"]),
    "photos_scratch": ("photos_scratch", []),
}
VARIANTS = (*TRAINED_VARIANTS, "album", "logistic")

type Metrics = dict[str, float]


def get_image_paths(split: LabeledImages) -> list[Path]:
    """Get the paths of a split that was loaded from image files."""
    assert isinstance(split.images, LazyImageArray)
    return list(split.images.paths)


@functools.cache
def compute_train_size(source: str) -> int:
    """Compute the number of training images from the number of classes in `source`."""
    return IMAGES_PER_CLASS * len(icnjax.data.load(source, image_size=32).train.class_names)


@functools.cache
def load_splits(source: str, seed: int, image_size: int) -> tuple[LabeledImages, LabeledImages]:
    """Load one seed's training images, and the remaining images as its test split."""
    dataset = icnjax.data.load(
        source, seed=seed, train_size=compute_train_size(source), image_size=image_size
    )
    assert dataset.test is not None
    return dataset.train, dataset.test


def compute_accuracies(source: str, test: LabeledImages, is_correct: np.ndarray) -> Metrics:
    """Compute the accuracy in percent on all test images, and on those not used for tuning."""
    tuning_paths = set(scan_input_paths([source]).image_paths[::2])
    is_untuned = [path not in tuning_paths for path in get_image_paths(test)]
    return {"accuracy": 100 * is_correct.mean(), "untouched": 100 * is_correct[is_untuned].mean()}


def evaluate_trained_variant(name: str, source: str, ood_paths: list[Path], seed: int) -> Metrics:
    """Train a variant in a subprocess and evaluate it. Unmodified presets also get OOD metrics."""
    preset, variant_overrides = TRAINED_VARIANTS[name]
    workdir = RUNS_DIRECTORY / f"{name}_{seed}"
    overrides = [
        *variant_overrides,
        f"data.source={source}",
        f"data.train_size={compute_train_size(source)}",
        f"seed={seed}",
    ]
    command = [*ICNJAX_COMMAND, "train", f"--config={preset}", f"--workdir={workdir}"]
    command += [f"--config.{override}" for override in overrides]
    start_time = time.perf_counter()
    subprocess.run(command, check=True)
    seconds = time.perf_counter() - start_time

    _, test = load_splits(source, seed, icnjax.configs.get(preset).data.image_size)
    predicted_labels = RunDirectory(workdir).read_arrays(TEST_RESULTS_FILE)["predicted"]
    metrics = compute_accuracies(source, test, predicted_labels == test.labels)
    metrics["seconds"] = seconds
    if not variant_overrides:
        predictions = icnjax.predict(workdir, [*get_image_paths(test), *ood_paths])
        test_count = len(test.labels)
        test_results, ood_results = predictions[:test_count], predictions[test_count:]
        metrics["confidence"] = compute_percent([result.confidence for result in test_results])
        metrics["familiar"] = compute_percent([result.familiar for result in test_results])
        metrics["rejected"] = compute_percent([not result.familiar for result in ood_results])
    return metrics


def compute_percent(values: Sequence[float | None]) -> float:
    """Compute the mean of booleans or probabilities, in percent."""
    return 100 * float(np.array(values, float).mean())


def evaluate_album(source: str, ood_paths: list[Path], seed: int) -> Metrics:
    """Create an album and sort the test images. An image in a proposed class is an error."""
    train, test = load_splits(source, seed, PRETRAINED_IMAGE_SIZE)
    class_names = np.array(train.class_names)
    album_directory = RUNS_DIRECTORY / f"album_{seed}"
    csv_path = album_directory.with_suffix(".csv")
    csv_rows = [
        (path.absolute(), class_names[label])
        for path, label in zip(get_image_paths(train), train.labels, strict=True)
    ]
    csv_path.write_bytes(encode_csv([("path", "label"), *csv_rows]))

    start_time = time.perf_counter()
    album = icnjax.Album.create(album_directory, csv_path)
    placements = album.sort([*get_image_paths(test), *ood_paths])
    seconds = time.perf_counter() - start_time

    test_count = len(test.labels)
    test_results, ood_results = placements[:test_count], placements[test_count:]
    is_correct = class_names[test.labels] == [result.label for result in test_results]
    return compute_accuracies(source, test, is_correct) | {
        "seconds": seconds,
        "familiar": compute_percent([not result.proposed for result in test_results]),
        "rejected": compute_percent([result.proposed for result in ood_results]),
    }


@functools.cache
def extract_last_layer_features(source: str) -> dict[Path, np.ndarray]:
    """Extract the pretrained ResNet-18's last pooled feature map for every image of `source`."""
    model = icnjax.models.create("pretrained_resnet18", num_classes=2, precision="float32")
    all_images = icnjax.data.load(source, image_size=PRETRAINED_IMAGE_SIZE).train
    extract_features = make_array_mapper(
        lambda variables, images: model.apply(variables, images, method="compute_pooled_outputs")[
            -1
        ]
    )
    features = extract_features(model.load_pretrained_variables(), all_images.images)
    return dict(zip(get_image_paths(all_images), features, strict=True))


def evaluate_logistic_regression(source: str, seed: int) -> Metrics:
    """Evaluate scikit-learn's logistic regression on the pretrained features."""
    train, test = load_splits(source, seed, PRETRAINED_IMAGE_SIZE)
    features = extract_last_layer_features(source)
    train_features = [features[path] for path in get_image_paths(train)]
    test_features = [features[path] for path in get_image_paths(test)]
    classifier = LogisticRegression(max_iter=1000).fit(train_features, train.labels)
    return compute_accuracies(source, test, classifier.predict(test_features) == test.labels)


def evaluate_variant(name: str, source: str, ood_paths: list[Path], seed: int) -> Metrics:
    """Evaluate one row of the table on one seed, with metrics rounded to two decimals."""
    if name == "album":
        metrics = evaluate_album(source, ood_paths, seed)
    elif name == "logistic":
        metrics = evaluate_logistic_regression(source, seed)
    else:
        metrics = evaluate_trained_variant(name, source, ood_paths, seed)
    return {key: round(value, 2) for key, value in metrics.items()}


def format_results_table(results: dict[str, list[JsonObject]]) -> str:
    """Format the mean and standard deviation of each variant's metrics over the seeds."""
    columns = list(results["photos"][0])
    table = [["", *columns]]
    for name, runs in results.items():
        cells = [
            format_mean_and_stddev([metrics[column] for metrics in runs if column in metrics], 1)
            for column in columns
        ]
        table.append([name, *cells])
    return format_markdown_table(table)


def main() -> None:
    """Evaluate every variant on every seed, and write and print the results."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a directory of images for each class")
    parser.add_argument("ood_directory", type=Path, help="out-of-distribution JPEG images")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    RUNS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    ood_paths = sorted(options.ood_directory.glob("*.jpg"))
    results: dict[str, list[JsonObject]] = {name: [] for name in VARIANTS}
    for name, runs in results.items():
        for seed in SEEDS:
            evaluate = functools.partial(evaluate_variant, name, options.source, ood_paths, seed)
            runs.append(read_or_compute_json(RUNS_DIRECTORY / f"{name}_{seed}.json", evaluate))
    write_json_rows(RESULTS_DIRECTORY / "photos.json", results)
    print(format_results_table(results))


if __name__ == "__main__":
    main()
