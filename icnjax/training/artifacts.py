"""The arrays that a run stores for its report: sample images, predictions and filters.

Format 1: the keys of the returned dictionaries are stored in `.npz` files.
"""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from icnjax.data import LabeledImages
from icnjax.data.images.discovery import normalize_name
from icnjax.data.images.lazy_array import LazyImageArray
from icnjax.data.splits import compute_rank_in_class
from icnjax.methods.base import REPORT_IMAGE_COUNT, REPORT_MASK_COUNT, Pictures
from icnjax.ops import convert_to_uint8
from icnjax.ops.resizing import convert_depth_to_space
from icnjax.tasks import Network, Variables

POINT_SHAPE = (1, 1, 2)
"""The image shape of datasets of points in the plane."""

BOUNDARY_KEY = "boundary"

_REPORT_POINT_COUNT = 500
_BOUNDARY_GRID_SIZE = 64
_MAX_FILTER_COUNT = 64


def select_report_images(pictures: Pictures, title: str) -> dict[str, np.ndarray]:
    """Select a few images, spread evenly over the classes and sorted by class.

    Args:
        pictures: The candidates. If their `classes` are masks, the first few are selected.
        title: The title of their row in the report.

    Returns:
        Arrays keyed by `FIELD/title`: uint8 `images`, their `labels`, and each optional field of
        `pictures` that is not None.
    """
    labels = np.asarray(pictures.classes)
    if labels.ndim == 1:
        is_point_data = pictures.images.shape[1:] == POINT_SHAPE
        count = _REPORT_POINT_COUNT if is_point_data else REPORT_IMAGE_COUNT
        indices = np.lexsort((labels, compute_rank_in_class(labels)))[:count]
        indices = indices[np.argsort(labels[indices], kind="stable")]
    else:
        indices = np.arange(min(len(labels), REPORT_MASK_COUNT))
    arrays = jax.tree.map(lambda array: np.asarray(array[indices]), pictures)._asdict()
    arrays["images"] = convert_to_uint8(arrays["images"])
    arrays["labels"] = arrays.pop("classes")
    return {f"{name}/{title}": array for name, array in arrays.items() if array is not None}


def compute_boundary_grid(logits_fn: Callable[[np.ndarray], np.ndarray]) -> dict[str, np.ndarray]:
    """Evaluate a classifier of points on a regular grid over the unit square.

    Args:
        logits_fn: Maps float32 points of shape (N, *POINT_SHAPE) to logits of shape (N, classes).

    Returns:
        The logits under `BOUNDARY_KEY`, with axes (y, x, class).
    """
    coordinates = np.linspace(0, 1, _BOUNDARY_GRID_SIZE, dtype=np.float32)
    points = np.stack(np.meshgrid(coordinates, coordinates), axis=-1)
    logits = logits_fn(points.reshape(-1, *POINT_SHAPE))
    return {BOUNDARY_KEY: logits.reshape(_BOUNDARY_GRID_SIZE, _BOUNDARY_GRID_SIZE, -1)}


def collect_prediction_arrays(split: LabeledImages, logits: np.ndarray) -> dict[str, np.ndarray]:
    """Collect all predictions, and the images that are misclassified by the largest margins.

    Args:
        split: The evaluated images and their labels.
        logits: Their calibrated logits, of shape (N, classes).

    Returns:
        `labels` and `predicted` of shape (N,), and for the worst errors their indices
        (`worst_rows`), uint8 `worst_images`, `worst_confidence` and, if they are files,
        `worst_names`.
    """
    predictions = logits.argmax(axis=-1)
    margins = logits.max(axis=-1) - logits[np.arange(len(logits)), split.labels]
    worst_indices = np.argsort(-margins, kind="stable")[:REPORT_IMAGE_COUNT]
    worst_indices = worst_indices[predictions[worst_indices] != split.labels[worst_indices]]
    worst_logits = logits[worst_indices]
    relative_probabilities = np.exp(worst_logits - worst_logits.max(axis=-1, keepdims=True))
    worst_images = split.images[worst_indices]
    file_names = []
    if isinstance(worst_images, LazyImageArray):
        file_names = [normalize_name(path.name) for path in worst_images.paths]
    return {
        "worst_names": np.array(file_names, str),
        "labels": split.labels,
        "predicted": predictions.astype(np.int32),
        "worst_rows": worst_indices,
        "worst_images": convert_to_uint8(np.asarray(worst_images)),
        "worst_confidence": 1 / relative_probabilities.sum(axis=-1),
    }


def extract_first_layer_filters(
    network: Network, variables: Variables, image_shape: tuple[int, ...]
) -> np.ndarray | None:
    """Render the kernel of the first layer as images.

    Args:
        network: The network. If it has one model per class, the first is used.
        variables: Its variables.
        image_shape: The input shape (H, W, C).

    Returns:
        At most 64 uint8 NHWC images, each scaled separately, with zero as mid-gray. None if the
        first kernel does not operate on pixels.
    """
    kernel = _find_first_kernel(network, variables, image_shape)
    if kernel is None:
        return None
    if network.task.network_per_class:
        kernel = kernel[0]
    filters = np.moveaxis(kernel, -1, 0)[:_MAX_FILTER_COUNT]
    filter_size = filters[0].size
    is_dense_layer = filter_size == math.prod(image_shape) and filter_size in filters.shape[1:]
    if is_dense_layer:
        filters = filters.reshape(-1, *image_shape)
    if filters.ndim != 4:
        return None
    # The layer may follow a space-to-depth rearrangement of the image.
    image_channels, filter_channels = image_shape[-1], filters.shape[-1]
    block_size = math.isqrt(filter_channels // image_channels)
    if block_size**2 * image_channels == filter_channels:
        filters = np.asarray(convert_depth_to_space(jnp.asarray(filters), block_size))
    max_magnitudes = np.abs(filters).max(axis=(1, 2, 3), keepdims=True)
    return convert_to_uint8(0.5 + filters / (2 * max_magnitudes + 1e-30))


def _find_first_kernel(
    network: Network, variables: Variables, image_shape: tuple[int, ...]
) -> np.ndarray | None:
    """Find the first kernel in call order, which the order of the layer names need not follow."""
    weights = traverse_util.flatten_dict({**variables.get("frozen", {}), **variables["params"]})
    kernel_paths = []

    def record_call[Result](
        next_method: Callable[..., Result],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        context: nn.module.InterceptorContext,
    ) -> Result:
        result = next_method(*args, **kwargs)
        if context.module.scope is not None:
            kernel_paths.append((*context.module.path, "kernel"))
        return result

    with nn.intercept_methods(record_call):
        image_spec = jax.ShapeDtypeStruct((1, *image_shape), np.float32)
        jax.eval_shape(lambda images: network.logits(variables, images), image_spec)
    for path in kernel_paths:
        if path in weights:
            return np.asarray(weights[path])
    return None
