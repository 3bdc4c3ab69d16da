"""`icnjax.segment`: segmentation masks for image files and arrays."""

from pathlib import Path

import flax.linen as nn
from ml_collections import ConfigDict

from icnjax.api.load import load
from icnjax.errors import UsageError
from icnjax.inference.segmenter import Segmenter, check_scale
from icnjax.pipeline.prediction import (
    ImageInputs,
    Segmentation,
    iterate_input_images,
    iterate_segmentations,
)


def segment(
    run: str | Path | Segmenter,
    inputs: ImageInputs,
    *,
    scale: float | None = None,
    model: nn.Module | None = None,
    config: ConfigDict | None = None,
) -> list[Segmentation]:
    """Segment images of any size.

    Args:
        run: The directory of a segmentation run, or a segmenter from `icnjax.load`.
        inputs: Image files, directories, arrays or Pillow images, as for `icnjax.predict`.
        scale: The factor by which each image is resized for the network, in [0.01, 16]. By
            default, each is resized as the training images were. Masks have the original size.
        model: The `model=` argument with which the run was trained, if any.
        config: A config that supplies the run's plug-ins, if any.

    Returns:
        One `Segmentation` per image, in input order. That of an unusable file has an `error`.

    Raises:
        UsageError: If the run cannot be loaded or is a classification run, if `scale` is out of
            range, or if an image in memory is invalid.
    """
    check_scale(scale)
    segmenter = load(run, model=model, config=config) if isinstance(run, str | Path) else run
    if not isinstance(segmenter, Segmenter):
        raise UsageError("This run is a classifier, not a segmenter. Use icnjax.predict.")
    results = iterate_segmentations(segmenter, iterate_input_images(inputs), scale)
    return [segmentation for segmentation, _ in results]
