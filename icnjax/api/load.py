"""`icnjax.load`: the trained network of a finished run."""

from pathlib import Path

import flax.linen as nn
import numpy as np
from ml_collections import ConfigDict

from icnjax.checks import check_integer
from icnjax.configs.components import diff_models
from icnjax.data.images.decoding import ImagePreprocessor
from icnjax.data.segmentation.label_map import LabelMap
from icnjax.errors import UsageError
from icnjax.inference.classifier import Classifier, ClassifierState
from icnjax.inference.segmenter import Segmenter
from icnjax.pipeline.builders import (
    build_inference_augmentation,
    build_network,
    build_reader_options,
)
from icnjax.pipeline.manifest import read_run_config
from icnjax.storage.run_directory import CLASSIFIER_FILE, SUMMARY_FILE, RunDirectory
from icnjax.storage.run_manifest import RunManifest, read_run_manifest

_MAX_STOCHASTIC_PASSES = 1000


def load(
    workdir: str | Path,
    *,
    model: nn.Module | None = None,
    config: ConfigDict | None = None,
    precision: str = "float32",
    samples: int = 0,
) -> Classifier | Segmenter:
    """Load the trained network of a finished run.

    A run never imports code, so a custom model or plug-in must be passed again.

    Args:
        workdir: The run directory.
        model: The `model=` argument with which the run was trained, if any.
        config: A config that supplies the run's plug-ins, if any. Its settings are ignored.
        precision: The compute precision: `float32`, `bfloat16` or `auto`.
        samples: For a Swapout network, the number of stochastic forward passes to average, in
            [0, 1,000]. With 0, inference is deterministic.

    Returns:
        A `Segmenter` if the run's task is segmentation, and otherwise a `Classifier`.

    Raises:
        UsageError: If `workdir` is not a finished run, if its `classifier.npz` is missing or
            corrupt, if a custom model or plug-in is missing or differs from the stored one, or if
            `samples` is invalid for the model.
    """
    directory = RunDirectory(workdir)
    manifest = read_run_manifest(directory)
    if not (directory.has_file(CLASSIFIER_FILE) or directory.has_file(SUMMARY_FILE)):
        raise UsageError(
            f"{directory.path} has not finished training. Run its train command again."
        )
    _check_custom_model(manifest, model)
    run_config = read_run_config(workdir, config)
    network = build_network(run_config, len(manifest.class_names), precision, model)
    check_integer("samples", samples, 0, _MAX_STOCHASTIC_PASSES)
    if samples > 0 and not getattr(network.model, "can_sample", False):
        raise UsageError(
            f"Sampled inference needs swapout. For this model samples must be 0, got {samples}."
        )

    state = ClassifierState.from_arrays(_read_classifier_arrays(directory))
    reader_version = build_reader_options(run_config).version
    if network.task.per_pixel:
        return Segmenter(
            network=network,
            variables=state.variables,
            label_map=LabelMap.from_manifest(manifest.to_json()),
            preprocessor=ImagePreprocessor(
                manifest.image_shape, manifest.intensity_range, reader_version
            ),
            image_size=run_config.data.image_size,
            flip=run_config.views.flip,
        )
    return Classifier(
        network=network,
        views=build_inference_augmentation(run_config, samples),
        learned=state,
        class_names=manifest.class_names,
        image_shape=manifest.image_shape,
        intensity_range=manifest.intensity_range,
        reader_version=reader_version,
    )


def _read_classifier_arrays(directory: RunDirectory) -> dict[str, np.ndarray]:
    try:
        return directory.read_arrays(CLASSIFIER_FILE)
    except UsageError as error:
        raise UsageError(
            f"{error} Run its train command again, which rebuilds the file from the checkpoints."
        ) from error


def _check_custom_model(manifest: RunManifest, model: nn.Module | None) -> None:
    """If the run was trained with `model=`, raise unless `model` has the same fields."""
    if manifest.custom_model is None:
        return
    if model is None:
        raise UsageError(
            f"This run used a custom model ({manifest.custom_model['class']}), and a run never "
            "imports code. Open it from Python, and pass the model again as model=."
        )
    for path, (stored_value, value) in diff_models(manifest.custom_model, model).items():
        if path != "model.precision":  # the stored weights are float32 at any precision
            raise UsageError(
                f"The run was trained with {path}={stored_value!r}, but this model has {value!r}."
            )


def require_classifier(predictor: Classifier | Segmenter, purpose: str) -> Classifier:
    """Check that a result of `load` is a classifier.

    Args:
        predictor: The result of `load`.
        purpose: What needs the classifier, as a noun phrase for the error message.

    Returns:
        `predictor`.

    Raises:
        UsageError: If `predictor` is a segmenter.
    """
    if isinstance(predictor, Segmenter):
        raise UsageError(f"This run segments images, and {purpose} needs a classifier.")
    return predictor
