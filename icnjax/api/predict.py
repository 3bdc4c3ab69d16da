"""`icnjax.predict`: class predictions for image files and arrays."""

import os
from pathlib import Path

import flax.linen as nn
from ml_collections import ConfigDict

from icnjax.api.load import load, require_classifier
from icnjax.inference.classifier import Classifier
from icnjax.pipeline.prediction import (
    ImageInputs,
    Prediction,
    iterate_input_images,
    iterate_predictions,
)


def predict(
    run: str | Path | Classifier,
    inputs: ImageInputs,
    *,
    model: nn.Module | None = None,
    config: ConfigDict | None = None,
) -> list[Prediction]:
    """Classify images of any size.

    Args:
        run: A run directory, or a classifier from `icnjax.load`.
        inputs: An image file, a directory, a Pillow image, an array of shape (H, W), (H, W, C),
            (N, H, W) or (N, H, W, C), or a collection of these. Arrays are uint8, or float in
            [0, 1].
        model: The `model=` argument with which the run was trained, if any.
        config: A config that supplies the run's plug-ins, if any.

    Returns:
        One `Prediction` per image, in input order. That of an unreadable file has an `error`.

    Raises:
        UsageError: If the run cannot be loaded or is a segmentation run, or if an image in
            memory is invalid.
    """
    predictor = load(run, model=model, config=config) if isinstance(run, str | os.PathLike) else run
    classifier = require_classifier(predictor, "icnjax.predict, unlike icnjax.segment,")
    return list(iterate_predictions(classifier, iterate_input_images(inputs)))
