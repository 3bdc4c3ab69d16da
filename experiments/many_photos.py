"""Measure the peak memory of training on 50,000 image files, saved from CIFAR-10."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from launching import ICNJAX_COMMAND
from PIL import Image
from result_files import RESULTS_DIRECTORY, read_json_or_empty

from icnjax.data.sources import read_split

RESULTS_PATH = RESULTS_DIRECTORY / "many_photos.json"
# 400 steps make the data loader replace its shard many times. More would need no more memory.
PRESET_FLAGS = {"photos": [], "photos_scratch": ["--config.train.steps=400"]}


def write_cifar10_files(source_directory: Path) -> None:
    """Save CIFAR-10's training images as PNG files, in a directory for each class."""
    train = read_split("cifar10", "train")
    assert train is not None
    for index, (image, label) in enumerate(zip(train.images, train.labels, strict=True)):
        class_directory = source_directory / train.class_names[label]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{index}.png", compress_level=1)


def measure_peak_memory(preset: str, source_directory: Path, workdir: Path) -> dict[str, float]:
    """Train a preset in a subprocess, and return its peak resident memory and test accuracy."""
    command = [
        *ICNJAX_COMMAND,
        "train",
        f"--config={preset}",
        *PRESET_FLAGS[preset],
        f"--config.data.source={source_directory}",
        f"--workdir={workdir}",
    ]
    _, _, resource_usage = os.wait4(subprocess.Popen(command).pid, 0)
    summary = json.loads((workdir / "summary.json").read_text())
    return {
        "peak_gigabytes": round(resource_usage.ru_maxrss * 1024 / 1e9, 2),
        "test_accuracy": round(summary["test_accuracy"], 4),
    }


def main() -> None:
    """Measure the selected presets, and update their entries in the result file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PRESET_FLAGS, default=list(PRESET_FLAGS))
    options = parser.parse_args()
    results = read_json_or_empty(RESULTS_PATH)
    with tempfile.TemporaryDirectory() as temporary_directory:
        source_directory = Path(temporary_directory, "source")
        write_cifar10_files(source_directory)
        for preset in options.only:
            workdir = Path(temporary_directory, preset)
            results[preset] = measure_peak_memory(preset, source_directory, workdir)
    RESULTS_PATH.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
