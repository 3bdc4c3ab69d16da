"""`icnjax.export`: a trained network as one file that needs only JAX to run."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from ml_collections import ConfigDict

from icnjax.api.load import load
from icnjax.inference.classifier import Classifier
from icnjax.inference.segmenter import Segmenter
from icnjax.memory import get_device_batch_size
from icnjax.ops.resizing import resize_bicubic
from icnjax.storage.files import check_output_path, write_bytes_atomically

_MAX_BATCH_SIZE = 16
_PLATFORMS = ("cpu", "cuda", "tpu")


def export(
    workdir: str | Path,
    out: str | Path,
    *,
    overwrite: bool = False,
    model: nn.Module | None = None,
    config: ConfigDict | None = None,
) -> Path:
    """Serialize a trained network with `jax.export`, for CPU, CUDA and TPU.

    An exported classifier takes uint8 images of shape (N, H, W, C), for any N, H and W, and
    returns a dictionary with `label`, `confidence`, `familiar` and `probabilities`. An exported
    segmenter takes any number of uint8 tiles of its training size, and returns `label` and
    `probabilities` for each pixel. Both also return `class_names`, as the bytes of a JSON list.

    Args:
        workdir: The directory of a finished run.
        out: The file to write. `jax.export.deserialize` reads it.
        overwrite: Whether an existing file may be replaced.
        model: The `model=` argument with which the run was trained, if any.
        config: A config that supplies the run's plug-ins, if any.

    Returns:
        The path of the file.

    Raises:
        UsageError: If the run cannot be loaded, or if `out` exists and `overwrite` is false.
    """
    path = check_output_path(out, overwrite)
    predictor = load(workdir, model=model, config=config)
    if isinstance(predictor, Segmenter):
        compute_outputs = functools.partial(_segment_tiles, predictor)
        input_shape = (*jax.export.symbolic_shape("count"), *predictor.preprocessor.shape)
    else:
        compute_outputs = functools.partial(_classify_images, predictor)
        channel_count = predictor.image_shape[-1]
        input_shape = (*jax.export.symbolic_shape("count, height, width"), channel_count)
    encoded_class_names = np.frombuffer(json.dumps(predictor.class_names).encode(), np.uint8)

    @jax.jit
    def predict_images(images: jax.Array) -> dict[str, jax.Array]:
        return {**compute_outputs(images), "class_names": jnp.asarray(encoded_class_names)}

    with _omit_source_locations():
        exporter = jax.export.export(predict_images, platforms=_PLATFORMS)
        serialized = exporter(jax.ShapeDtypeStruct(input_shape, jnp.uint8)).serialize()
    write_bytes_atomically(path, bytes(serialized))
    return path


def _classify_images(classifier: Classifier, images: jax.Array) -> dict[str, jax.Array]:
    """Resize and classify `images`, whose count, height and width are symbolic."""
    height, width, _ = classifier.image_shape
    resize_image = functools.partial(
        resize_bicubic, height=height, width=width, center_crop=classifier.reader_version == 1
    )
    resized_images = lax.map(resize_image, images)

    # The tuned convolution needs a static batch size, so the function loops over such batches.
    batch_size = min(get_device_batch_size(classifier.image_shape), _MAX_BATCH_SIZE)
    image_count = images.shape[0]
    batch_count = (image_count + batch_size - 1) // batch_size
    indices_by_batch = jnp.arange(batch_count)[:, None] * batch_size + jnp.arange(batch_size)

    def classify_batch(indices: jax.Array) -> dict[str, jax.Array]:
        batch = resized_images.take(indices, axis=0, mode="clip")  # clipping pads the last batch
        return classifier.predict_batch(classifier.learned, batch)

    outputs = lax.map(classify_batch, indices_by_batch)
    batch_indices, offsets = jnp.divmod(jnp.arange(image_count), batch_size)
    return {name: values[batch_indices, offsets] for name, values in outputs.items()}


def _segment_tiles(segmenter: Segmenter, tiles: jax.Array) -> dict[str, jax.Array]:
    """Segment `tiles`, whose count is symbolic, one at a time."""
    logits = lax.map(lambda tile: segmenter.logits(tile[None])[0], tiles)
    return {"label": logits.argmax(-1), "probabilities": jax.nn.softmax(logits)}


@contextlib.contextmanager
def _omit_source_locations() -> Iterator[None]:
    """Keep JAX from embedding source locations, which reveal the user's directory names."""
    option = "jax_traceback_in_locations_limit"
    previous_limit = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, previous_limit)
