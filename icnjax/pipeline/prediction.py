"""Streaming prediction, shared by the API, the command line and albums."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image

from icnjax.data.images.decoding import decode_image, preprocess_array
from icnjax.data.images.discovery import scan_input_paths
from icnjax.data.images.lazy_array import map_in_threads
from icnjax.data.segmentation.masks import compute_downscale_factor
from icnjax.errors import UsageError
from icnjax.evaluation.batching import get_inference_batch_size
from icnjax.inference.classifier import Classifier, ClassifierState
from icnjax.inference.segmenter import Segmenter
from icnjax.ops import convert_to_float, convert_to_uint8
from icnjax.storage.files import iterate_numbered_names

type InputImage = Path | Image.Image | np.ndarray
"""One image: a file, a Pillow image, or an array of shape (H, W) or (H, W, C)."""

type ImageInputs = (
    str | os.PathLike[str] | Image.Image | np.ndarray | jax.Array | Iterable[ImageInputs]
)
"""An image file, a directory, one image, a batch of images, or a collection of any of these."""

type StreamFunction = Callable[
    [ClassifierState, Iterable[np.ndarray]], Iterator[Mapping[str, np.ndarray]]
]
"""Maps a classifier's state and a stream of image batches to named outputs for each batch."""

_MAX_CHANNELS = 4


class Prediction(NamedTuple):
    """The classification of one image. For an unreadable file, only `path` and `error` are set.

    Attributes:
        path: The image file, or None for an image in memory.
        label: The name of the most probable class.
        confidence: The probability of that class.
        familiar: Whether the image resembles the training images.
        probabilities: The probability of each class, by name. They are calibrated if the run
            had held-out images.
        error: Why the file could not be read, or None.
    """

    path: Path | None
    label: str | None = None
    confidence: float | None = None
    familiar: bool | None = None
    probabilities: dict[str, float] | None = None
    error: str | None = None


class Segmentation(NamedTuple):
    """The segmentation of one image. For an unusable file, only `path` and `error` are set.

    Attributes:
        path: The image file, or None for an image in memory.
        labels: uint8 indices into the segmenter's `class_names`, with the shape (H, W) that
            the image has after its EXIF orientation is applied.
        scale: The factor by which the image was resized for the network.
        error: Why the file could not be segmented, or None.
    """

    path: Path | None
    labels: np.ndarray | None = None
    scale: float | None = None
    error: str | None = None


def iterate_input_images(inputs: ImageInputs) -> Iterator[InputImage]:
    """Flatten the inputs of `icnjax.predict` or `icnjax.segment` into single images.

    Args:
        inputs: Paths, arrays or Pillow images. Directories are searched recursively. An array
            with three axes is one image if its last axis has at most 4 entries, and otherwise
            a batch of grayscale images.

    Yields:
        Each image file or image, in order.

    Raises:
        UsageError: If an input has an unsupported type.
    """
    if isinstance(inputs, str | os.PathLike):
        yield from scan_input_paths([Path(inputs)]).image_paths
    elif isinstance(inputs, Image.Image):
        yield inputs
    elif getattr(inputs, "ndim", 0) in (2, 3, 4):
        array = np.asarray(inputs)
        if array.ndim == 2 or (array.ndim == 3 and array.shape[-1] <= _MAX_CHANNELS):
            yield array
        else:
            yield from array
    elif isinstance(inputs, Iterable) and not isinstance(inputs, bytes):
        for item in inputs:
            yield from iterate_input_images(item)
    else:
        raise UsageError(
            f"inputs must be paths, arrays or Pillow images, got {type(inputs).__name__}."
        )


def iterate_batched_outputs[Item: InputImage](
    classifier: Classifier, stream_function: StreamFunction, items: Iterable[Item]
) -> Iterator[tuple[Item, np.ndarray | UsageError, dict[str, np.ndarray]]]:
    """Decode images in threads, and apply a function to them in batches.

    Args:
        classifier: Supplies the preprocessing, and the state that `stream_function` receives.
        stream_function: A result of `make_stream_mapper` that returns a dictionary of arrays.
        items: The images or image files.

    Yields:
        In input order: the item, its preprocessed image or the error that reading it raised,
        and its outputs. The outputs of an unreadable item are those of a black image.
    """
    image_shape = classifier.image_shape
    batch_size = get_inference_batch_size(image_shape)
    placeholder_image = np.zeros(image_shape, np.uint8)

    def read_image(item: Item) -> np.ndarray:
        if isinstance(item, Path):
            return classifier.preprocessor.read_image(item)
        return preprocess_array(
            item, image_shape, classifier.intensity_range, reader_version=classifier.reader_version
        )

    # The stream reads one batch ahead of the outputs that it has yielded.
    pending_batches = collections.deque[tuple[tuple[Item, np.ndarray | UsageError], ...]]()

    def iterate_batches() -> Iterator[np.ndarray]:
        for batch in itertools.batched(map_in_threads(read_image, items), batch_size, strict=False):
            pending_batches.append(batch)
            images = [
                placeholder_image if isinstance(image, UsageError) else image for _, image in batch
            ]
            if all(image.dtype == np.uint8 for image in images):
                yield np.stack(images)
            else:
                yield np.stack([convert_to_float(image) for image in images])

    for outputs in stream_function(classifier.learned, iterate_batches()):
        for index, (item, image) in enumerate(pending_batches.popleft()):
            yield item, image, {name: values[index] for name, values in outputs.items()}


def iterate_predictions(
    classifier: Classifier, items: Iterable[InputImage]
) -> Iterator[Prediction]:
    """Classify a stream of images.

    Args:
        classifier: The trained classifier.
        items: The images or image files.

    Yields:
        One prediction per item, in input order, as soon as its batch is complete.

    Raises:
        UsageError: If an image in memory is invalid. An unreadable file sets `error` instead.
    """
    class_names = classifier.class_names
    results = iterate_batched_outputs(classifier, classifier.predict_stream, items)
    for item, image, outputs in results:
        path = item if isinstance(item, Path) else None
        if isinstance(image, UsageError):
            if path is None:
                raise image
            yield Prediction(path=path, error=str(image))
            continue
        probabilities = dict(zip(class_names, outputs["probabilities"].tolist(), strict=True))
        label = class_names[int(outputs["label"])]
        yield Prediction(
            path=path,
            label=label,
            confidence=probabilities[label],
            familiar=bool(outputs["familiar"]),
            probabilities=probabilities,
        )


def iterate_segmentations(
    segmenter: Segmenter, items: Iterable[InputImage], scale: float | None
) -> Iterator[tuple[Segmentation, np.ndarray | None]]:
    """Segment a stream of images, one at a time.

    Args:
        segmenter: The trained segmenter.
        items: The images or image files.
        scale: The factor by which each image is resized for the network. With None, each is
            resized as the training images were.

    Yields:
        In input order: the segmentation, and the uint8 image of shape (H, W, C) at its original
        size, or None if the segmentation has an `error`.

    Raises:
        UsageError: If an image in memory is invalid. An unusable file sets `error` instead.
    """
    preprocessor = segmenter.preprocessor

    def read_image(item: InputImage) -> np.ndarray:
        if isinstance(item, Path):
            decoded = decode_image(item, None, preprocessor.reader_version)
            return preprocessor.convert_at_original_size(decoded)
        image = preprocess_array(
            item,
            preprocessor.shape,
            preprocessor.intensity_range,
            keep_size=True,
            reader_version=preprocessor.reader_version,
        )
        return convert_to_uint8(image)

    for item, image in map_in_threads(read_image, items, buffer_size=1):
        path = item if isinstance(item, Path) else None
        try:
            if isinstance(image, UsageError):
                raise image
            image_scale = scale or compute_downscale_factor(image.shape, segmenter.image_size)
            labels = segmenter.predict_labels(image, image_scale)
        except UsageError as error:
            if path is None:
                raise
            yield Segmentation(path=path, error=str(error)), None
        else:
            yield Segmentation(path=path, labels=labels, scale=image_scale), image


def make_unique_stems(paths: Sequence[Path]) -> list[str]:
    """Derive output file names that are distinct even on a case-insensitive file system.

    Args:
        paths: The input files.

    Returns:
        The stem of each path, with `-2`, `-3`, ... appended if an earlier result has that name.
    """
    stems: list[str] = []
    used_names: set[str] = set()
    # One iterator per stem keeps the time linear when many files have the same name.
    candidates_by_stem: dict[str, Iterator[str]] = {}
    for path in paths:
        candidates = candidates_by_stem.setdefault(
            path.stem, iterate_numbered_names(path.stem, "{stem}-{number}")
        )
        stem = next(name for name in candidates if name.casefold() not in used_names)
        stems.append(stem)
        used_names.add(stem.casefold())
    return stems
