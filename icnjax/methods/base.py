"""The `Method` interface: pure hooks that the trainer calls, and the values that they receive."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from icnjax import devices
from icnjax.devices import PyTree
from icnjax.memory import get_device_batch_size
from icnjax.ops.dtypes import convert_to_float
from icnjax.storage.run_directory import History
from icnjax.tasks import Network, Task, Variables

type State = PyTree
type Metrics = dict[str, jax.Array]
type ReportArray = jax.Array | np.ndarray

REPORT_IMAGE_COUNT = 20
"""The number of images in one row of the report."""
REPORT_MASK_COUNT = 6
"""The number of images in one row of a segmentation report, where each has a mask."""


class Batch(NamedTuple):
    """N training examples. Only the real ones enter the task's loss and BatchNorm's statistics.

    Attributes:
        images: float32 (N, H, W, C) in [0, 1].
        targets: Class probabilities of shape (N, classes). In segmentation the shape is
            (N, H, W, classes), and an ignored pixel has only zeros.
        weights: The weight of each row in the loss, float32 (N,).
        synthetic: Whether each row is a negative instead of a real example, bool (N,).
    """

    images: jax.Array
    targets: jax.Array
    weights: jax.Array
    synthetic: jax.Array

    def extend(self, other: Batch) -> Batch:
        """Append the rows of another batch.

        Args:
            other: A batch whose fields differ only in their length.

        Returns:
            The rows of this batch, followed by those of `other`.
        """
        return jax.tree.map(lambda first, second: jnp.concatenate([first, second]), self, other)

    def replace_real_fields(self, **fields: jax.Array) -> Batch:
        """Replace fields in the real rows, and leave the synthetic rows unchanged.

        Args:
            **fields: New values for all N rows, by field name.

        Returns:
            The updated batch.
        """
        merged_fields = {}
        for name, values in fields.items():
            is_synthetic = jnp.expand_dims(self.synthetic, range(1, values.ndim))
            merged_fields[name] = jnp.where(is_synthetic, getattr(self, name), values)
        return self._replace(**merged_fields)

    def get_target_logits(self, logits: jax.Array) -> jax.Array:
        """Select the logit of each row's most probable target class.

        Args:
            logits: An array of shape (N, classes).

        Returns:
            An array of shape (N,).
        """
        return jnp.take_along_axis(logits, self.targets.argmax(-1)[:, None], axis=-1)[:, 0]

    def mean_over_real(self, values: jax.Array) -> jax.Array:
        """Average per-row values over the real rows.

        Args:
            values: An array of shape (N,).

        Returns:
            The scalar mean, weighted by `weights`.
        """
        weights = jnp.where(self.synthetic, 0, self.weights)
        return (weights * values).sum() / weights.sum()


class ClassRanges(NamedTuple):
    """The location of some classes in the training set, once it is sorted by class.

    Attributes:
        sorted_indices: The indices of all training images, sorted by class.
        offsets: For each requested class, the offset of its first image in `sorted_indices`.
        counts: For each requested class, its number of images.
    """

    sorted_indices: jax.Array
    offsets: jax.Array
    counts: jax.Array


class Context(NamedTuple):
    """The read-only inputs of a hook: the current network and the training set.

    Attributes:
        network: The model and its task.
        variables: The network's current variables.
        images: The training images on the device, (N, H, W, C), as uint8 or as floats in [0, 1].
        labels: Their class indices, (N,), or their masks, (N, H, W).
    """

    network: Network
    variables: Variables
    images: jax.Array
    labels: jax.Array

    @property
    def task(self) -> Task:
        """The task of the network."""
        return self.network.task

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape (H, W, C) of one training image."""
        return self.images.shape[1:]

    def logits(self, images: jax.Array) -> jax.Array:
        """Apply the network in inference mode.

        Args:
            images: float32 (N, H, W, C) in [0, 1].

        Returns:
            Logits of shape (N, classes), or (N, H, W, classes) in segmentation.
        """
        return self.network.logits(self.variables, images)

    def compute_real_features(self, indices: jax.Array) -> jax.Array:
        """Compute the features of training images, dividing the work among the devices.

        Args:
            indices: Indices into the training set, which must be equal on all devices.

        Returns:
            The input of the network's head, with one row per index.
        """

        def compute_chunk(chunk_index: jax.Array, chunk: jax.Array) -> jax.Array:
            return self.network.features(self.variables, convert_to_float(self.images[chunk]))

        max_chunk_size = 2 * get_device_batch_size(self.image_shape)
        return devices.map_in_chunks(compute_chunk, indices, max_chunk_size)

    def compute_real_logits(self, indices: jax.Array) -> jax.Array:
        """Compute the logits of training images, dividing the work among the devices.

        Args:
            indices: Indices into the training set, which must be equal on all devices.

        Returns:
            Logits with one row per index.
        """
        return self.network.head(self.variables, self.compute_real_features(indices))

    def get_class_ranges(self, classes: jax.Array) -> ClassRanges:
        """Locate the training images of some classes.

        Args:
            classes: Class indices of any shape.

        Returns:
            The ranges, whose `offsets` and `counts` have the shape of `classes`.
        """
        counts = jnp.bincount(self.labels, length=self.task.num_classes)
        offsets = counts.cumsum() - counts
        return ClassRanges(
            sorted_indices=jnp.argsort(self.labels),
            offsets=offsets[classes],
            counts=counts[classes],
        )

    def get_targets(self, indices: jax.Array) -> jax.Array:
        """Get the one-hot targets of training images.

        Args:
            indices: Indices into the training set.

        Returns:
            Targets in the layout of `Batch.targets`.
        """
        return jax.nn.one_hot(self.labels[indices], self.task.num_classes)

    def get_real_batch(self, indices: jax.Array) -> Batch:
        """Assemble a batch of training images.

        Args:
            indices: Indices into the training set.

        Returns:
            A batch of real rows with weight 1.
        """
        return Batch(
            images=convert_to_float(self.images[indices]),
            targets=self.get_targets(indices),
            weights=jnp.ones(len(indices)),
            synthetic=jnp.zeros(len(indices), bool),
        )


class Pictures(NamedTuple):
    """N images for the report. Checkpoints store these fields by name and in this order.

    Attributes:
        images: (N, H, W, C), as uint8 or as floats in [0, 1].
        classes: A label for each image or, in segmentation, a mask of labels.
        originals: The training images from which `images` were derived, if any.
        rivals: The highest-scoring incorrect class of each image, if known.
        erased: A bool mask (N, H, W, 1) of the erased pixels, if any.
    """

    images: ReportArray
    classes: ReportArray
    originals: ReportArray | None = None
    rivals: ReportArray | None = None
    erased: ReportArray | None = None


type InitHook = Callable[[jax.Array, Context], State]
type RefreshHook = Callable[[jax.Array, State, Context], tuple[State, Metrics]]
type BatchHook = Callable[[jax.Array, State, Context, Batch], tuple[Batch, State]]
type FeatureHook = Callable[
    [jax.Array, State, Context, jax.Array, Batch], tuple[jax.Array, Batch, State]
]
type LossHook = Callable[
    [jax.Array, State, Context, jax.Array, jax.Array, Batch], tuple[jax.Array, State]
]
type PicturesByTitle = Mapping[str, Pictures | tuple[ReportArray, ReportArray]]


def return_features_unchanged(
    key: jax.Array, state: State, context: Context, features: jax.Array, batch: Batch
) -> tuple[jax.Array, Batch, State]:
    """The default `transform_features` hook. Any other requires a model with `features` and `head`.

    Args:
        key: Unused.
        state: The method's state.
        context: Unused.
        features: The input of the network's head.
        batch: The batch from which `features` were computed.

    Returns:
        `features`, `batch` and `state`.
    """
    return features, batch, state


class Method(NamedTuple):
    """A training method, as pure hooks whose defaults change nothing.

    All hooks but `warnings` and `anchors_logits` are traced, and the state must keep its shapes.
    `init` and `refresh` receive the same key on every device. The hooks of a training step receive
    a different key and batch on each. The state must come out equal on all devices: see
    `icnjax.devices`.

    Attributes:
        name: The name under which a run stores the state and the settings.
        init: `(key, context) -> state`, where the state is any pytree.
        refresh: `(key, state, context) -> (state, metrics)`. It runs after the training steps of
            each round, and its scalar metrics are logged.
        transform_batch: `(key, state, context, batch) -> (batch, state)`. It may append rows.
        transform_features: `(key, state, context, features, batch) -> (features, batch, state)`.
            It runs between the model's `features` and its `head`.
        adjust_loss: `(key, state, context, loss, logits, batch) -> (loss, state)`.
        pictures: `(state, context) -> {title: Pictures}`, which the report shows for each round.
            A pair of images and classes is accepted in place of `Pictures`.
        warnings: Maps the metrics of all rounds so far to messages for the user.
        anchors_logits: Whether, for a task, training makes the top logit a familiarity score.
        settings: Recorded with the run, which refuses to resume with other settings.
        memory: Maps the state to the arrays to store with the finished classifier.
        needs_pixels: If False, the features of a frozen network are computed once and replace the
            images in every batch.
        needs_image_labels: Whether the method needs one class per image, which excludes
            segmentation.
    """

    name: str
    init: InitHook = lambda key, context: ()
    refresh: RefreshHook = lambda key, state, context: (state, {})
    transform_batch: BatchHook = lambda key, state, context, batch: (batch, state)
    transform_features: FeatureHook = return_features_unchanged
    adjust_loss: LossHook = lambda key, state, context, loss, logits, batch: (loss, state)
    pictures: Callable[[State, Context], PicturesByTitle] = lambda state, context: {}
    warnings: Callable[[History], list[str]] = lambda history: []
    anchors_logits: Callable[[Task], bool] = lambda task: False
    settings: Mapping[str, object] = MappingProxyType({})
    memory: Callable[[State], Mapping[str, jax.Array]] = lambda state: {}
    needs_pixels: bool = True
    needs_image_labels: bool = False
