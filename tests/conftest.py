import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import settings
from PIL import Image
from safetensors.numpy import save_file

import icnjax
from icnjax.configs.overrides import apply_override
from icnjax.data.catalog.downloads import REMOTE_FILES
from icnjax.storage.run_directory import RunDirectory

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SMALL_CONFIG_OVERRIDES = (
    "rounds=3",
    "optimizer.cosine_rounds=20",
    "precision=float32",
    "data.train_size=200",
    "model.name=mlp",
    "model.mlp.widths=32",
    "train.epochs=5",
    "train.batch_size=32",
    "icn.chains=20",
    "icn.pool_size=50",
    "icn.max_steps=60",
)
TINTS = {"red": (200, 60, 50), "green": (60, 190, 70), "blue": (50, 70, 200), "grey": (90, 90, 90)}
BATCH_NORM_MEANS = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}


@pytest.fixture(scope="session", autouse=True)
def isolate_cache_directories(tmp_path_factory):
    """The tests share compiled programs, and never read the user's data or caches."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent
    cache_directory = root / "cache"
    jax.config.update("jax_compilation_cache_dir", str(cache_directory / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_directory / "jax")
    os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = "-1"  # Eviction scans the cache on every write.
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    os.environ["HF_HOME"] = str(cache_directory / "hub")
    os.environ["ICNJAX_DATA_DIR"] = str(cache_directory / "data")


@pytest.fixture(autouse=True)
def disable_downloads(monkeypatch):
    """A test of downloads supplies its own loopback address."""
    for name in REMOTE_FILES:
        monkeypatch.setitem(REMOTE_FILES, name, [])


@pytest.fixture(autouse=True)
def skip_training_curves(monkeypatch):
    """Omits the curves, a fifth of a small run's time, from reports outside tests/reporting."""
    monkeypatch.setattr("icnjax.reporting.plots.plot_training_curves", lambda histories: {})


def apply_overrides(config, overrides):
    for override in overrides:
        field, value = override.split("=", 1)
        apply_override(config, field, value)
    return config


@pytest.fixture(scope="session")
def make_small_config():
    """Returns a digits config that trains in a second, with FIELD=VALUE overrides."""

    def make(*overrides):
        return apply_overrides(icnjax.configs.get("digits"), [*SMALL_CONFIG_OVERRIDES, *overrides])

    return make


@pytest.fixture(scope="session")
def trained_run_directory(make_small_config, tmp_path_factory):
    """A finished ICN run. A test that writes to it must copy it first."""
    workdir = tmp_path_factory.mktemp("trained")
    icnjax.train(make_small_config(), workdir, progress=False)
    return workdir


@pytest.fixture(scope="session")
def digit_arrays():
    dataset = icnjax.data.load("digits")
    return {
        "images": dataset.train.images,
        "labels": dataset.train.labels,
        "test_images": dataset.test.images,
        "test_labels": dataset.test.labels,
    }


@pytest.fixture(scope="session")
def assert_same_classifier():
    def check(actual_workdir, expected_workdir, atol=0):
        with (
            np.load(actual_workdir / "classifier.npz") as actual,
            np.load(expected_workdir / "classifier.npz") as expected,
        ):
            assert actual.files == expected.files
            for name in actual.files:
                np.testing.assert_allclose(
                    actual[name], expected[name], rtol=0, atol=atol, err_msg=name
                )

    return check


@pytest.fixture(scope="session")
def history():
    """Returns the metrics of each round of a run, without the durations."""

    def read(workdir):
        return [
            {name: value for name, value in metrics.items() if "seconds" not in name}
            for metrics in RunDirectory(workdir).read_history()
        ]

    return read


@pytest.fixture(scope="session")
def read_directory_contents():
    def read(directory):
        return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}

    return read


@pytest.fixture(scope="session")
def run_python():
    """Runs Python in a new process, and returns its stdout."""

    def run(*arguments, cwd=None, **environment):
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.run(
            command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run


@pytest.fixture(scope="session")
def make_image():
    """Returns a smooth random image in one of `TINTS`, different for each seed."""

    def make(seed, tint="red", size=(48, 36)):
        random = np.random.default_rng([seed, *TINTS[tint]])
        pixels = TINTS[tint] + random.normal(0, 18, (4, 4, 3))
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize(size)

    return make


@pytest.fixture(scope="session")
def write_class_directories(make_image):
    """Writes a directory of images for each TINT=COUNT argument. `first` is the first seed."""

    def write(root, first=0, **image_counts):
        for tint, image_count in image_counts.items():
            (root / tint).mkdir(parents=True, exist_ok=True)
            for seed in range(first, first + image_count):
                make_image(seed, tint).save(root / tint / f"{tint}{seed}.png")
        return root

    return write


@pytest.fixture(scope="session")
def small_weights_path(tmp_path_factory):
    """A ResNet weights file in timm's layout, for widths (8, 16) with one block per stage."""
    random = np.random.default_rng(0)
    tensors = {"fc.weight": np.zeros((1000, 16))}

    def add_layer(conv_name, norm_name, kernel_shape):
        stddev = (2 / np.prod(kernel_shape[1:])) ** 0.5
        tensors[f"{conv_name}.weight"] = random.normal(0, stddev, kernel_shape)
        for name, mean in BATCH_NORM_MEANS.items():
            tensors[f"{norm_name}.{name}"] = mean + random.uniform(-0.3, 0.3, kernel_shape[0])
        tensors[f"{norm_name}.num_batches_tracked"] = np.zeros(())

    add_layer("conv1", "bn1", (8, 3, 7, 7))
    for block, width in (("layer1.0", 8), ("layer2.0", 16)):
        add_layer(f"{block}.conv1", f"{block}.bn1", (width, 8, 3, 3))
        add_layer(f"{block}.conv2", f"{block}.bn2", (width, width, 3, 3))
    add_layer("layer2.0.downsample.0", "layer2.0.downsample.1", (16, 8, 1, 1))
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save_file({name: tensor.astype(np.float32) for name, tensor in tensors.items()}, path)
    return path


@pytest.fixture(scope="session")
def make_small_photos_config(small_weights_path):
    """Returns the photos preset for those weights and 16x16 images, with FIELD=VALUE overrides."""

    def make(source, *overrides):
        config = icnjax.configs.get("photos")
        config.model.pretrained_resnet18.update(
            weights=str(small_weights_path), widths=(8, 16), units=1
        )
        config.data.update(source=str(source), image_size=16)
        return apply_overrides(config, overrides)

    return make


@pytest.fixture(scope="session")
def photos_run_directory(make_small_photos_config, write_class_directories, tmp_path_factory):
    """A finished run on ten red and ten green images."""
    root = tmp_path_factory.mktemp("photo_run")
    source = write_class_directories(root / "photos", red=10, green=10)
    icnjax.train(make_small_photos_config(source), root / "run", progress=False)
    return root / "run"
