"""Batched inference over any number of images, in bounded memory and on all devices."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from icnjax import devices
from icnjax.devices import PyTree
from icnjax.memory import get_device_batch_size
from icnjax.ops.dtypes import convert_to_float


class SliceableArray(Protocol):
    """An array, or a lazy substitute such as `LazyImageArray`, that is read in slices."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, with the number of images first."""

    def __getitem__(self, index: slice, /) -> ArrayLike: ...


type BatchFunction = Callable[[PyTree, jax.Array], PyTree]
type StreamMapper = Callable[[PyTree, Iterable[np.ndarray]], Iterator[PyTree]]
type ArrayMapper = Callable[[PyTree, SliceableArray], PyTree]

# Each call allocates its scratch memory from the operating system. For large images, a call
# processes several microbatches to amortize that cost.
_MIN_DEVICE_IMAGES_PER_CALL = 48
_MAX_MICROBATCH_COUNT = 12


class _PendingBatch(NamedTuple):
    """A dispatched call, whose outputs have the leading axes (microbatch_size, microbatches)."""

    outputs: PyTree
    image_count: int


def get_inference_batch_size(image_shape: tuple[int, ...]) -> int:
    """Return the maximum batch size of the functions that `make_stream_mapper` creates.

    Args:
        image_shape: The shape of one input, without the batch axis.

    Returns:
        The number of images in one call, over all devices.
    """
    microbatch_count, microbatch_size = _get_microbatch_layout(image_shape)
    return microbatch_count * microbatch_size


def make_stream_mapper(function: BatchFunction) -> StreamMapper:
    """Parallelize a function over a stream of batches, with one compilation for all batch sizes.

    The devices process one batch while the next is read.

    Args:
        function: Maps variables and float images to a pytree of arrays with one row per image.

    Returns:
        A generator function of the variables and an iterable of batches, each with at most
        `get_inference_batch_size` images. It yields a pytree of NumPy arrays for each batch.
    """

    @devices.parallelize
    def run_microbatches(variables: PyTree, images: jax.Array, active_count: jax.Array) -> PyTree:
        # `images` has the axes (microbatch_size, microbatches, ...), and the first is sharded.
        device_images = devices.share(images)

        @jax.jit  # Lets `eval_shape` and the loop share one trace.
        def run_microbatch(index: jax.Array) -> PyTree:
            return function(variables, convert_to_float(device_images[:, index]))

        def store_microbatch(index: jax.Array, buffers: PyTree) -> PyTree:
            outputs = run_microbatch(index)
            return jax.tree.map(lambda buffer, x: buffer.at[:, index].set(x), buffers, outputs)

        def allocate_buffer(output: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.zeros((*device_images.shape[:2], *output.shape[1:]), output.dtype)

        buffers = jax.tree.map(allocate_buffer, jax.eval_shape(run_microbatch, active_count))
        buffers = lax.fori_loop(jnp.int32(0), active_count, store_microbatch, buffers)
        return devices.gather(buffers, len(images))

    def dispatch_batch(variables: PyTree, batch: np.ndarray) -> _PendingBatch:
        microbatch_count, microbatch_size = _get_microbatch_layout(batch.shape[1:])
        indices = np.arange(microbatch_count * microbatch_size).reshape(microbatch_count, -1).T
        padded_images = batch.take(indices, axis=0, mode="clip")
        active_count = np.int32(math.ceil(len(batch) / microbatch_size))
        return _PendingBatch(run_microbatches(variables, padded_images, active_count), len(batch))

    def map_stream(variables: PyTree, batches: Iterable[np.ndarray]) -> Iterator[PyTree]:
        variables = devices.replicate(variables)
        previous: _PendingBatch | None = None
        for batch in batches:
            current = dispatch_batch(variables, batch)
            if previous is not None:
                yield _fetch_outputs(previous)
            previous = current
        if previous is not None:
            yield _fetch_outputs(previous)

    return map_stream


def make_array_mapper(function: BatchFunction) -> ArrayMapper:
    """Parallelize a function over an array of any length, with one compilation.

    Args:
        function: Maps variables and float images to a pytree of arrays with one row per image.

    Returns:
        A function of the variables and a non-empty array of images, which may be lazy. It returns
        a pytree of NumPy arrays with one row per image.
    """
    map_stream = make_stream_mapper(function)

    def map_array(variables: PyTree, images: SliceableArray) -> PyTree:
        batch_size = get_inference_batch_size(images.shape[1:])
        starts = range(0, images.shape[0], batch_size)
        batches = (np.asarray(images[start : start + batch_size]) for start in starts)
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *map_stream(variables, batches))

    return map_array


def _get_microbatch_layout(image_shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the number of microbatches in a call, and their size over all devices."""
    device_batch_size = get_device_batch_size(image_shape)
    microbatch_count = math.ceil(_MIN_DEVICE_IMAGES_PER_CALL / device_batch_size)
    microbatch_size = device_batch_size * devices.get_device_count()
    return min(microbatch_count, _MAX_MICROBATCH_COUNT), microbatch_size


def _fetch_outputs(pending: _PendingBatch) -> PyTree:
    """Wait for a call, restore the order of its images, and drop the padding."""

    def fetch_leaf(leaf: jax.Array) -> np.ndarray:
        microbatches = np.asarray(leaf).swapaxes(0, 1)
        return np.concatenate(microbatches)[: pending.image_count]

    return jax.tree.map(fetch_leaf, pending.outputs)
