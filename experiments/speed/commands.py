"""Time every command as a new process with an empty cache, on a small and a large input."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image
from system_info import get_system_info

import icnjax

RESULTS_PATH = Path(__file__).parents[1] / "results/commands.json"
# The training flags of each input size, and the number of MNIST test images saved as files.
INPUT_SIZES = {
    "small": ("--config=digits --config.rounds=2", 20),
    "large": (
        "--config=icn_small --config.data.train_size=60000 --config.rounds=2 "
        "--config.optimizer.cosine_rounds=2 --config.train.epochs=0.5",
        10_000,
    ),
}
COMMANDS = {
    "train": "train {config} --workdir=run",
    "train, already done": "train {config} --workdir=run",
    "evaluate": "evaluate --workdir=run",
    "evaluate, FGSM": "evaluate --workdir=run --attack=fgsm",
    "predict": "predict --workdir=run files",
    "sample": "sample --workdir=run",
    "report": "report --workdir=run",
    "export": "export --workdir=run --out=run.jax",
    "album create": "album create --album=album --workdir=run files",
    "album sort": "album sort --album=album files",
    "sweep": "sweep {config} --workdir=sweep --vary=method=plain,smooth --seeds=0",
    "bench samplers": "bench samplers --workdir=run --samplers=adam --chains=20",
    "list": "list presets",
}


def write_mnist_files(output_directory: Path, image_count: int) -> None:
    """Save MNIST test images as PNG files, in a directory for each class."""
    test = icnjax.data.load("mnist").test
    assert test is not None
    for index in range(image_count):
        class_directory = output_directory / str(test.labels[index])
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(test.images[index][..., 0]).save(class_directory / f"{index}.png")


def measure_command_seconds(
    arguments: str, working_directory: Path, cache_directory: Path
) -> float:
    """Measure the wall-clock time of one icnjax command."""
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "icnjax", *shlex.split(arguments)],
        check=True,
        cwd=working_directory,
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache_directory)},
        stdout=subprocess.DEVNULL,
    )
    return round(time.perf_counter() - start_time, 1)


def main() -> None:
    """Time the commands in order, since later ones use the outputs of earlier ones."""
    seconds: dict[str, dict[str, float]] = {name: {} for name in COMMANDS}
    for size, (config_flags, image_count) in INPUT_SIZES.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            working_directory = Path(temporary_directory)
            write_mnist_files(working_directory / "files", image_count)
            for name, template in COMMANDS.items():
                seconds[name][size] = measure_command_seconds(
                    template.format(config=config_flags),
                    working_directory,
                    cache_directory=working_directory / f"{name}.cache",
                )
                print(name, size, seconds[name][size], flush=True)
    results = {"machine": get_system_info("jax"), "seconds": seconds}
    RESULTS_PATH.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
