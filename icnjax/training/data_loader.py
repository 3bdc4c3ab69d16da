"""Training batches as a pure function of the seed and the step, so that runs resume exactly."""

import functools
import math

import jax
import numpy as np

from icnjax import devices
from icnjax.data import LabeledImages
from icnjax.data.images import lazy_array
from icnjax.data.images.lazy_array import LazyImageArray
from icnjax.data.splits import group_indices_by_value
from icnjax.training.step import TrainInputs

STEPS_PER_CALL = 32
"""The maximum number of updates in one call of the compiled `run_steps`."""


# Format 1: a resumed run depends on the seeds and the order of every shuffle in this module.
@functools.lru_cache(maxsize=2)
def _get_epoch_permutation(seed: int, image_count: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(image_count).astype(np.int32)


def get_batch_indices(
    seed: int, image_count: int, batch_size: int, first_step: int, step_count: int
) -> np.ndarray:
    """Slice consecutive batches from an infinite sequence of shuffled epochs.

    Args:
        seed: The seed of the shuffles.
        image_count: The number of images in an epoch.
        batch_size: The number of indices in a batch. A batch may span several epochs.
        first_step: The index of the first batch to return.
        step_count: The number of batches to return.

    Returns:
        int32 indices in [0, image_count), of shape (step_count, batch_size).
    """
    start = first_step * batch_size
    stop = (first_step + step_count) * batch_size
    epoch_slices = []
    for epoch in range(start // image_count, math.ceil(stop / image_count)):
        epoch_start = epoch * image_count
        permutation = _get_epoch_permutation(seed, image_count, epoch)
        epoch_slices.append(permutation[max(start - epoch_start, 0) : stop - epoch_start])
    return np.concatenate(epoch_slices).reshape(step_count, batch_size)


def get_class_balanced_indices(
    seed: int, labels: np.ndarray, class_counts: np.ndarray, iteration: int
) -> np.ndarray:
    """Select a fixed number of images from each class.

    Args:
        seed: The seed of the shuffles.
        labels: Class indices of shape (N,).
        class_counts: The number of images to select from each class.
        iteration: The index of the selection. Consecutive selections cycle through all images
            of each class.

    Returns:
        Indices into `labels`, sorted by class, of shape (class_counts.sum(),).
    """
    selections = []
    for class_indices, count in zip(group_indices_by_value(labels), class_counts, strict=True):
        (positions,) = get_batch_indices(seed, len(class_indices), count, iteration, step_count=1)
        selections.append(class_indices[positions])
    return np.concatenate(selections)


class DataLoader:
    """Keeps the training images on the devices, and selects the batch of each step.

    Image files that exceed `lazy_array.MAX_CACHED_BYTES` when decoded are streamed in shards.
    Each index has the same class in every shard, so a method sees labels that never change.

    Args:
        train: The training split.
        seed: The seed of the batch order and of `TrainInputs.key`.
        batch_size: The number of images in a batch, over all devices.
        balance: Whether batches sample all classes equally often.
    """

    def __init__(self, train: LabeledImages, *, seed: int, batch_size: int, balance: bool) -> None:
        self._train = train
        self._seed = seed
        self._batch_size = batch_size
        has_image_labels = train.labels.ndim == 1
        class_sizes = np.bincount(train.labels) if has_image_labels else np.ones(1)
        self._shard_class_counts = _compute_shard_class_counts(train, class_sizes, balance)
        if self._shard_class_counts is None:
            self._labels = train.labels
            self._should_balance_batches = balance and np.ptp(class_sizes) > 0
        else:
            classes = np.arange(len(class_sizes), dtype=np.int32)
            self._labels = classes.repeat(self._shard_class_counts)
            self._should_balance_batches = False  # With `balance`, each shard is balanced already.
        self._steps_per_shard = max(len(self._labels) // batch_size, 1)
        self._loaded_shards: dict[int, TrainInputs] = {}

    def get_input_shapes(self) -> TrainInputs:
        """Describe the inputs for tracing, without loading any image.

        Returns:
            Inputs whose `images` is a `jax.ShapeDtypeStruct`.
        """
        images = self._train.images
        shape = (len(self._labels), *images.shape[1:])
        return self._make_inputs(jax.ShapeDtypeStruct(shape, images.dtype))

    def load_inputs(self, step: int) -> TrainInputs:
        """Load the images that a step's batch is taken from, unless they are loaded already.

        Args:
            step: The index of the update.

        Returns:
            The replicated inputs: the entire training split, or the shard of `step`.
        """
        shard_index = 0 if self._shard_class_counts is None else step // self._steps_per_shard
        if shard_index not in self._loaded_shards:
            self._loaded_shards.clear()  # Release the previous shard before decoding the next.
            images = self._train.images
            if self._shard_class_counts is not None:
                indices = get_class_balanced_indices(
                    self._seed, self._train.labels, self._shard_class_counts, shard_index
                )
                images = images[indices]
            inputs = self._make_inputs(np.asarray(images))
            self._loaded_shards[shard_index] = devices.replicate(inputs)
        return self._loaded_shards[shard_index]

    def get_step_indices(self, step: int) -> tuple[np.ndarray, int]:
        """Select the batches for one call of `run_steps`.

        Args:
            step: The index of the first update of the call.

        Returns:
            int32 indices into the inputs of `step`, of shape (STEPS_PER_CALL, batch_size), and
            how many of these batches may be used before the next shard must be loaded.
        """
        if self._should_balance_batches:
            indices = self._sample_balanced_batches(step)
        else:
            indices = get_batch_indices(
                self._seed, len(self._labels), self._batch_size, step, STEPS_PER_CALL
            )
        if self._shard_class_counts is None:
            return indices, STEPS_PER_CALL
        remaining_shard_steps = self._steps_per_shard - step % self._steps_per_shard
        return indices, min(remaining_shard_steps, STEPS_PER_CALL)

    def _sample_balanced_batches(self, step: int) -> np.ndarray:
        class_count = self._labels.max() + 1
        images_per_class = math.ceil(STEPS_PER_CALL * self._batch_size / class_count)
        class_counts = np.full(class_count, images_per_class)
        indices = get_class_balanced_indices(self._seed, self._labels, class_counts, step)
        shuffled = np.random.RandomState([self._seed, step]).permutation(indices.astype(np.int32))
        return np.resize(shuffled, (STEPS_PER_CALL, self._batch_size))

    def _make_inputs(self, images: np.ndarray | jax.ShapeDtypeStruct) -> TrainInputs:
        # The leaves become JAX arrays when they are replicated or traced.
        return TrainInputs(jax.random.key(self._seed), images, self._labels)  # type: ignore[arg-type]


def _compute_shard_class_counts(
    train: LabeledImages, class_sizes: np.ndarray, balance: bool
) -> np.ndarray | None:
    """Return each class's image count in a shard, or None if the split needs no streaming."""
    images = train.images
    if not isinstance(images, LazyImageArray) or images.nbytes <= lazy_array.MAX_CACHED_BYTES:
        return None
    shard_size = len(train.labels) * lazy_array.MAX_CACHED_BYTES / images.nbytes / 2
    if balance:
        class_fractions = np.full(len(class_sizes), 1 / len(class_sizes))
    else:
        class_fractions = class_sizes / class_sizes.sum()
    return np.ceil(shard_size * class_fractions).astype(int)
