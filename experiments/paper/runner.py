"""Training and evaluation of one seed of one table row.

Runs are stored under runs/paper by a hash of their config, so tables share identical runs.
"""

import hashlib
import statistics
import time
from pathlib import Path

import jax
import numpy as np
from filelock import FileLock
from launching import apply_overrides
from ml_collections import ConfigDict
from paper import dbn, dcgan, gdl
from paper.table_specs import RowSpec, SizeSpec
from result_files import JsonObject, convert_to_error_percent

import icnjax
from icnjax.configs.serialization import diff_configs
from icnjax.data import LabeledImages
from icnjax.ops.dtypes import convert_to_uint8
from icnjax.pipeline.builders import load_dataset
from icnjax.storage.run_directory import RunDirectory

RUNS_DIRECTORY = Path("runs/paper")
NEGATIVE_GENERATORS = {"dcgan": dcgan.generate_negatives, "gdl": gdl.generate_negatives}
NEGATIVES_PER_CLASS = 500
PGD_IMAGE_COUNT = 1000
NOISY_IMAGE_COUNT = 2000
NOISE_STDDEV = 0.03


def build_config(size: SizeSpec, row: RowSpec, seed: int) -> ConfigDict:
    """Build the config of one run for the current backend."""
    is_cpu = jax.default_backend() == "cpu"
    config = icnjax.configs.get(size.preset)
    if is_cpu:
        # "auto" depends on the CPU model, and the results must not.
        config.precision = "float32"
    apply_overrides(config, f"seed={seed} {size.overrides} {row.overrides}")
    if not is_cpu:
        config.icn.slots = config.icn.chains
    config.negatives.update(config.noise)
    return config


def get_workdir(config: ConfigDict, baseline: str = "") -> Path:
    """Get a run directory whose name identifies the config and the baseline."""
    differences = diff_configs(icnjax.configs.defaults(), config)
    digest = hashlib.sha256(f"{sorted(differences.items())}{baseline}".encode()).hexdigest()
    return RUNS_DIRECTORY / f"{config.data.source}_{baseline or config.method}_{digest[:10]}"


def write_negatives(
    path: Path, baseline: str, train: LabeledImages, seed: int, *, is_full_size: bool
) -> None:
    """Generate each class's negatives, and save them with the time that this took."""
    generate_negatives = NEGATIVE_GENERATORS[baseline]
    class_count = len(train.class_names)
    start_time = time.perf_counter()
    images = [
        generate_negatives(
            seed * class_count + label,
            train.images[train.labels == label],
            NEGATIVES_PER_CLASS,
            is_full_size=is_full_size,
        )
        for label in range(class_count)
    ]
    seconds = time.perf_counter() - start_time
    labels = np.repeat(train.class_names, NEGATIVES_PER_CLASS)
    np.savez(path, images=np.concatenate(images), labels=labels, seconds=seconds)


def train_run(
    config: ConfigDict, baseline: str = "", *, is_full_size: bool = False
) -> tuple[Path, JsonObject]:
    """Return a run's directory and summary. `train_seconds` includes generating the negatives."""
    workdir = get_workdir(config, baseline)
    generation_seconds = 0.0
    with FileLock(workdir.with_suffix(".lock")):  # Another process may need the same run.
        if baseline:
            negatives_path = workdir.with_suffix(".npz")
            config.negatives.source = str(negatives_path)
            if not negatives_path.exists():
                train = load_dataset(config, None).train
                write_negatives(
                    negatives_path, baseline, train, config.seed, is_full_size=is_full_size
                )
            with np.load(negatives_path) as arrays:
                generation_seconds = float(arrays["seconds"])
        summary = icnjax.train(config, workdir, progress=False)
    jax.clear_caches()
    return workdir, summary | {"train_seconds": summary["train_seconds"] + generation_seconds}


def measure_noisy_error(workdir: Path, config: ConfigDict) -> float:
    """Measure the error in percent on test images with added Gaussian noise."""
    test = load_dataset(config, None).test
    assert test is not None
    test = test.select(np.arange(NOISY_IMAGE_COUNT))
    noise = np.random.default_rng(0).normal(0, NOISE_STDDEV, test.images.shape)
    data = {
        "images": convert_to_uint8(np.asarray(test.images) / 255 + noise),
        "labels": np.array(test.class_names)[test.labels],
    }
    return convert_to_error_percent(icnjax.evaluate(workdir, data=data)["accuracy"])


def evaluate_row(config: ConfigDict, baseline: str, *, is_full_size: bool) -> JsonObject:
    """Train one run of a row, and return its entry in the result file."""
    if baseline in ("dbn", "conv_dbn"):
        start_time = time.perf_counter()
        accuracy = dbn.measure_test_accuracy(
            config.seed,
            load_dataset(config, None),
            is_full_size=is_full_size,
            is_convolutional=baseline == "conv_dbn",
        )
        seconds = time.perf_counter() - start_time
        return {"error": convert_to_error_percent(accuracy), "seconds": round(seconds), "on": "cpu"}

    workdir, summary = train_run(config, baseline, is_full_size=is_full_size)
    result = {
        "error": convert_to_error_percent(summary["test_accuracy"]),
        "seconds": round(summary["train_seconds"]),
        "on": summary["devices"][0],
        "noisy": measure_noisy_error(workdir, config),
    }
    if "icn" in summary["method"]:
        history = RunDirectory(workdir).read_history()
        result["chains"] = round(
            statistics.mean(metrics["chain_success"] for metrics in history), 2
        )
    return result


def evaluate_attacks(config: ConfigDict, plain_config: ConfigDict) -> dict[str, float]:
    """Measure accuracy under attack and the paper's two-way FGSM transfer, in percent."""
    workdir, _ = train_run(config)
    plain_workdir, _ = train_run(plain_config)
    transfer_metrics = icnjax.evaluate(workdir, attack="fgsm", transfer=plain_workdir)
    attack_metrics = icnjax.evaluate(workdir, attack=("fgsm", "pgd"), limit=PGD_IMAGE_COUNT)
    fractions = {
        "Clean": transfer_metrics["accuracy"],
        "FGSM": attack_metrics["fgsm"]["accuracy"],
        "PGD": attack_metrics["pgd"]["accuracy"],
        "Resists plain's": transfer_metrics["fgsm"]["from_other"]["resisted"],
        "Plain resists its": transfer_metrics["fgsm"]["to_other"]["resisted"],
        "Calibration error": transfer_metrics["calibration_error"],
    }
    return {name: round(100 * fraction, 2) for name, fraction in fractions.items()}
