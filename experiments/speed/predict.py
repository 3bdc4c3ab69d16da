"""Time prediction from image files beside PyTorch with Pillow, after checking that both agree."""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
from concurrent.futures import Executor
from pathlib import Path

import jax
import numpy as np
import pytorch_predict
import torch
from PIL import Image, ImageOps
from system_info import get_system_info
from timing import (
    RESULTS_DIRECTORY,
    BenchmarkCase,
    create_per_core_worker,
    print_timings,
    run_in_subprocess,
    run_interleaved_benchmarks,
)

import icnjax
from icnjax.data.images.discovery import scan_input_paths
from icnjax.inference.classifier import Classifier

CAMERA_IMAGE_SIZE = (4032, 3024)
MAX_DIFFERENCE = 1e-3
# The title and the number of images of each workload.
WORKLOADS = {
    "small": ("1,000 small photos", 1000),
    "large": ("100 of 12 megapixels", 100),
    "process": ("10 small photos, a whole process", 10),
}

type Timings = dict[str, dict[str, float]]


def build_icnjax_case(workdir: Path, image_directory: Path) -> BenchmarkCase:
    """Build a case that predicts a directory with an already loaded classifier."""
    classifier = icnjax.load(workdir)
    assert isinstance(classifier, Classifier)
    return BenchmarkCase(functools.partial(icnjax.predict, classifier, image_directory))


def build_process_case(*arguments: str | Path) -> BenchmarkCase:
    """Build a case that runs a new Python process."""
    return BenchmarkCase(
        lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    )


def create_symlinks(output_directory: Path, image_paths: list[Path], link_count: int) -> None:
    """Create a directory of `link_count` symbolic links that cycle through `image_paths`."""
    output_directory.mkdir()
    for index in range(link_count):
        target_path = image_paths[index % len(image_paths)]
        (output_directory / f"{index:04}.jpg").symlink_to(target_path.absolute())


def write_camera_size_copy(image_path: Path, output_directory: Path) -> Path:
    """Upscale an image to 12 megapixels, with noise that gives it a realistic file size."""
    image = ImageOps.fit(Image.open(image_path).convert("RGB"), CAMERA_IMAGE_SIZE)
    pixels = np.asarray(image, np.int16)
    noise = np.random.default_rng(0).integers(-6, 7, pixels.shape, np.int16)
    output_path = output_directory / image_path.name
    Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(output_path, quality=92)
    return output_path


def check_agreement(workdir: Path, image_paths: list[Path]) -> dict[str, float]:
    """Return the maximum differences from PyTorch in features and probabilities, or exit."""
    images = np.stack([pytorch_predict.read_image(path, use_draft=False) for path in image_paths])
    model = icnjax.models.create("pretrained_resnet18", num_classes=2, precision="float32")
    extract_features = jax.jit(functools.partial(model.apply, method="compute_pooled_outputs"))
    features = np.hstack(
        extract_features(model.load_pretrained_variables(), images / np.float32(255))
    )
    with torch.no_grad():
        block_features = pytorch_predict.ResNet18Backbone()(torch.tensor(images))
    expected_features = torch.cat(block_features, dim=1).numpy()

    probabilities = []
    for prediction in icnjax.predict(workdir, image_paths):
        assert prediction.probabilities is not None, prediction.error
        probabilities.append(list(prediction.probabilities.values()))
    predict = pytorch_predict.build_predictor(workdir, use_compile=False, use_draft=False)
    differences = {
        "features": float(np.abs(features - expected_features).max()),
        "odds": float(np.abs(np.array(probabilities) - predict(image_paths)).max()),
    }
    if not all(difference < MAX_DIFFERENCE for difference in differences.values()):
        raise SystemExit(f"icnjax and PyTorch must agree to {MAX_DIFFERENCE}, got {differences}.")
    return differences


def benchmark_loaded_models(
    worker: Executor, workdir: Path, image_directory: Path, repeat_count: int, *, is_large: bool
) -> Timings:
    """Time prediction without process start-up. Large images get two more cases."""
    image_paths = sorted(image_directory.iterdir())

    def build_pytorch_case(*, use_compile: bool, use_draft: bool) -> BenchmarkCase:
        predict = pytorch_predict.build_predictor(
            workdir, use_compile=use_compile, use_draft=use_draft
        )
        return BenchmarkCase(functools.partial(predict, image_paths))

    cases = {
        "PyTorch, eager": build_pytorch_case(use_compile=False, use_draft=True),
        "PyTorch, compiled": build_pytorch_case(use_compile=True, use_draft=True),
    }
    if is_large:
        cases["PyTorch, eager, no draft"] = build_pytorch_case(use_compile=False, use_draft=False)
    cases["icnjax"] = run_in_subprocess(worker, build_icnjax_case, workdir, image_directory)
    if is_large:
        cases["icnjax, one device"] = build_icnjax_case(workdir, image_directory)
    return run_interleaved_benchmarks(cases, repeat_count)


def benchmark_new_processes(workdir: Path, image_directory: Path, repeat_count: int) -> Timings:
    """Time prediction including process start-up, imports and model loading."""
    cases = {
        "icnjax": build_process_case(
            "-m", "icnjax", "predict", f"--workdir={workdir}", image_directory
        ),
        "PyTorch, eager": build_process_case(pytorch_predict.__file__, workdir, image_directory),
    }
    return run_interleaved_benchmarks(cases, repeat_count)


def main() -> None:
    """Train a `photos` run, time the selected workloads, and update the result file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a directory of JPEG images for each class")
    parser.add_argument("--turns", type=int, default=3, help="timed repeats of each case")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    source_paths = list(scan_input_paths([options.source]).image_paths)
    results_path = RESULTS_DIRECTORY / "predict_cpu.json"
    results = json.loads(results_path.read_text()) if results_path.exists() else {}
    with tempfile.TemporaryDirectory() as directory_name, create_per_core_worker() as worker:
        temporary_directory = Path(directory_name)
        workdir = temporary_directory / "run"
        config = icnjax.configs.get("photos")
        config.data.update(source=options.source, train_size=20, validation_fraction=0.3)
        icnjax.train(config, workdir, progress=False)
        results["machine"] = get_system_info("jax", "torch", "pillow")
        results["differences"] = check_agreement(workdir, source_paths[:10])
        for workload in options.only:
            title, image_count = WORKLOADS[workload]
            is_large = workload == "large"
            image_paths = source_paths
            if is_large:
                image_paths = [
                    write_camera_size_copy(path, temporary_directory) for path in source_paths[:5]
                ]
            image_directory = temporary_directory / workload
            create_symlinks(image_directory, image_paths, image_count)
            if workload == "process":
                results[title] = benchmark_new_processes(workdir, image_directory, options.turns)
            else:
                results[title] = benchmark_loaded_models(
                    worker, workdir, image_directory, options.turns, is_large=is_large
                )
            print_timings(title, results[title])
    results_path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
