"""`icnjax.sample`: images synthesized from a trained classifier."""

from pathlib import Path
from typing import TypedDict

import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict

from icnjax.api.load import load, require_classifier
from icnjax.checks import check_integer
from icnjax.errors import UsageError
from icnjax.inference.generation import generate_samples
from icnjax.pipeline.builders import build_sampler
from icnjax.pipeline.manifest import read_run_config
from icnjax.reporting.checksums import add_png_checksum, has_valid_png_checksum
from icnjax.reporting.images import render_sample_grid
from icnjax.storage.files import check_output_path, write_bytes_atomically
from icnjax.storage.run_directory import RunDirectory

_MAX_IMAGES = 10_000
_MAX_STEPS = 1_000_000
_MAX_SEED = 2**32 - 1


class SampleResult(TypedDict):
    """The dictionary that `icnjax.sample` returns.

    Attributes:
        path: The PNG file.
        images: float32 images in [0, 1], of shape (per_class, classes, H, W, C).
        reached: The fraction of the images that reached the median logit of real images.
    """

    path: Path
    images: np.ndarray
    reached: float


def sample(
    workdir: str | Path,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    per_class: int = 10,
    max_steps: int = 500,
    seed: int = 0,
    model: nn.Module | None = None,
    config: ConfigDict | None = None,
) -> SampleResult:
    """Synthesize images of each class from noise, and save them as a grid with a column per class.

    Each chain runs the run's `icn.sampler` until its class logit exceeds the median logit of the
    training images.

    Args:
        workdir: The directory of a finished classification run.
        out: The PNG file to write. The default is `samples.png` in `workdir`.
        overwrite: Whether `out` may replace any file. Otherwise it replaces only the default
            file, or an unedited grid of an earlier call.
        per_class: The number of images of each class. The total is at most 10,000.
        max_steps: The maximum number of sampler steps per image, in [1, 1,000,000].
        seed: The random seed, in [0, 2**32 - 1].
        model: The `model=` argument with which the run was trained, if any.
        config: A config that supplies the run's plug-ins, if any.

    Returns:
        A dictionary with the keys `path`, `images` and `reached`: see `SampleResult`.

    Raises:
        UsageError: If the run cannot be loaded or is a segmentation run, if an argument is out
            of range, if `out` does not end in `.png`, or if it is a user's file and `overwrite`
            is false.
    """
    classifier = require_classifier(load(workdir, model=model, config=config), "sampling")
    class_count = len(classifier.network.task.generative_classes)
    check_integer("per_class", per_class, 1, _MAX_IMAGES // class_count)
    check_integer("max_steps", max_steps, 1, _MAX_STEPS)
    check_integer("seed", seed, 0, _MAX_SEED)
    default_path = RunDirectory(workdir).path / "samples.png"
    path = Path(out).expanduser() if out else default_path
    if path.suffix.lower() != ".png":
        raise UsageError(f"out must end in .png, because samples are saved as PNG, got {path}.")
    check_output_path(path, overwrite or path == default_path or has_valid_png_checksum(path))

    run_config = read_run_config(workdir, config)
    images, reached_fraction = generate_samples(
        jax.random.key(seed),
        classifier,
        build_sampler(run_config, run_config.icn),
        per_class=per_class,
        max_steps=max_steps,
    )
    write_bytes_atomically(path, add_png_checksum(render_sample_grid(np.asarray(images))))
    return SampleResult(path=path, images=images, reached=reached_fraction)
