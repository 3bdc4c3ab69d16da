"""A trained classifier, as pure functions of images."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from icnjax.data import LabeledImages
from icnjax.data.images.bit_depth import IntensityRange
from icnjax.data.images.decoding import ImagePreprocessor
from icnjax.data.options import LATEST_READER_VERSION
from icnjax.data.splits import select_balanced_indices
from icnjax.devices import PyTree
from icnjax.errors import UsageError
from icnjax.evaluation import calibration
from icnjax.evaluation.batching import (
    ArrayMapper,
    SliceableArray,
    StreamMapper,
    make_array_mapper,
    make_stream_mapper,
)
from icnjax.inference.augmentation import InferenceAugmentation
from icnjax.inference.input_range import check_input_range
from icnjax.inference.pixel_statistics import PixelBounds, limit_familiarity
from icnjax.ops import convert_to_float
from icnjax.ops.features import normalize_l2
from icnjax.tasks import Network, Variables

type Array = jax.Array | np.ndarray
type Scalar = Array | np.floating

_REFERENCE_IMAGE_COUNT = 1000
_DEFAULT_FIELDS = ("logits", "familiarity")


# Format 1: the field names are the keys of `classifier.npz`.
class ClassifierState(NamedTuple):
    """The arrays that a classifier retains from training.

    Attributes:
        variables: The network's Flax variable collections.
        real_logit: The median true-class logit of training images. None for a segmenter.
        reference: L2-normalized features of training images, of shape (N, D). None if the
            maximum logit measures familiarity.
        temperature: The divisor of the logits. None if no images were held out to fit it.
        familiar_from: The familiarity threshold. None if it has not been fitted.
        memory: The result of the method's `memory` hook, such as antibodies, or None.
        pixel_bounds: The range of each pixel statistic outside which an image is unfamiliar, or
            None if only the network's score counts.
    """

    variables: Variables
    real_logit: Scalar | None = None
    reference: Array | None = None
    temperature: Scalar | None = None
    familiar_from: Scalar | None = None
    memory: Mapping[str, Array] | None = None
    pixel_bounds: PixelBounds | None = None

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Flatten the state for `classifier.npz`.

        Returns:
            NumPy arrays keyed by slash-separated paths. Fields that are None are omitted.
        """
        tree = {name: value for name, value in self._asdict().items() if value is not None}
        return jax.device_get(traverse_util.flatten_dict(tree, sep="/"))

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> ClassifierState:
        """Invert `to_arrays`.

        Args:
            arrays: Arrays keyed by slash-separated paths.

        Returns:
            The state, on the default device.
        """
        return cls(**jax.device_put(traverse_util.unflatten_dict(arrays, sep="/")))


class ClassifierOutputs(NamedTuple):
    """The results of a forward pass, averaged over the test-time views.

    Attributes:
        logits: Uncalibrated logits of shape (N, classes).
        familiarity: In-distribution scores of shape (N,): the highest cosine similarity to the
            reference features or, without those, the maximum logit. The score of an image whose
            pixel statistics are out of bounds is lowered to below the threshold.
        features: The inputs of the network's head, with leading axis N.
    """

    logits: jax.Array
    familiarity: jax.Array
    features: jax.Array


def normalize_features(features: Array) -> jax.Array:
    """Flatten the features of each image and scale them to unit L2 norm.

    Args:
        features: An array of shape (N, ...).

    Returns:
        Unit vectors of shape (N, D).
    """
    return normalize_l2(jax.lax.collapse(jnp.asarray(features), 1))


def select_reference_images(train: LabeledImages) -> LabeledImages:
    """Select the at most 1,000 class-balanced training images that familiarity is fitted to.

    Args:
        train: The training split.

    Returns:
        The images in the order of the rows of `ClassifierState.reference`.
    """
    return train.select(select_balanced_indices(train.labels, _REFERENCE_IMAGE_COUNT))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """A trained classifier. `logits` and `familiarity` work under `jax.jit` and `jax.grad`.

    Attributes:
        network: The model and its task.
        views: The test-time augmentation.
        learned: The arrays from training.
        class_names: The name of each logit's class.
        image_shape: The input shape (H, W, C).
        intensity_range: The intensity range of high-bit-depth training images, or None.
        reader_version: The version of the preprocessing that the run was trained with.
    """

    network: Network
    views: InferenceAugmentation
    learned: ClassifierState
    class_names: tuple[str, ...]
    image_shape: tuple[int, ...]
    intensity_range: IntensityRange | None = None
    reader_version: int = LATEST_READER_VERSION

    @property
    def preprocessor(self) -> ImagePreprocessor:
        """The conversion from image files to this classifier's inputs."""
        return ImagePreprocessor(self.image_shape, self.intensity_range, self.reader_version)

    @functools.cached_property
    def familiar_from(self) -> float:
        """The lowest familiarity at which an image counts as in-distribution.

        Format 1 stores none if no images were held out. It is then 0 for a maximum logit, and is
        otherwise fitted to the nearest-neighbor similarities among the reference features.
        """
        if self.learned.familiar_from is not None:
            return float(self.learned.familiar_from)
        if self.learned.reference is None:
            return 0.0
        reference = np.asarray(self.learned.reference)
        similarities = calibration.compute_nearest_neighbor_similarities(reference)
        return calibration.fit_familiarity_threshold(similarities)

    @functools.cached_property
    def predict_stream(self) -> StreamMapper:
        """`predict_batch` for a stream of batches on all devices, compiled once."""
        return make_stream_mapper(self.predict_batch)

    def logits(self, images: Array) -> jax.Array:
        """Compute the uncalibrated logits of a batch.

        Args:
            images: Float images in [0, 1], of shape (N, *image_shape).

        Returns:
            Logits of shape (N, len(class_names)).

        Raises:
            UsageError: If `images` has another shape, or concrete values that are out of range.
        """
        self._check_image_shape(images.shape)
        check_input_range(images)
        return self.apply(self.learned, images).logits

    def familiarity(self, images: Array) -> jax.Array:
        """Score how similar each image is to the training data.

        Args:
            images: Float images in [0, 1], of shape (N, *image_shape).

        Returns:
            Scores of shape (N,). A score below `familiar_from` indicates an out-of-distribution
            image.

        Raises:
            UsageError: If `images` has another shape, or concrete values that are out of range.
        """
        self._check_image_shape(images.shape)
        check_input_range(images)
        return self.apply(self.learned, images).familiarity

    def apply(self, state: ClassifierState, images: Array) -> ClassifierOutputs:
        """Run one batch through the classifier.

        Args:
            state: The state to use. As an argument, it is not embedded in a compiled caller.
            images: uint8 images, or float images in [0, 1], of shape (N, *image_shape).

        Returns:
            The logits, familiarity and features.
        """
        return _apply_to_images(self.network, self.views, state, images)

    def predict_batch(self, state: ClassifierState, images: jax.Array) -> dict[str, jax.Array]:
        """Compute calibrated predictions for one batch.

        Args:
            state: The state to use.
            images: uint8 images, or float images in [0, 1], of shape (N, *image_shape).

        Returns:
            `probabilities` of shape (N, classes), and the class index `label`, its probability
            `confidence` and the boolean `familiar`, each of shape (N,).
        """
        outputs = self.apply(state, images)
        temperature = 1 if state.temperature is None else state.temperature
        probabilities = jax.nn.softmax(outputs.logits / temperature)
        return {
            "label": jnp.argmax(outputs.logits, axis=-1),
            "confidence": probabilities.max(axis=-1),
            "familiar": outputs.familiarity >= self.familiar_from,
            "probabilities": probabilities,
        }

    def compute_image_outputs(
        self, images: SliceableArray, fields: tuple[str, ...] = _DEFAULT_FIELDS
    ) -> dict[str, np.ndarray]:
        """Run any number of images through the classifier, in batches on all devices.

        Args:
            images: uint8 images, or float images in [0, 1], of shape (N, *image_shape).
            fields: The fields of `ClassifierOutputs` to compute.

        Returns:
            An array with leading axis N for each name in `fields`.

        Raises:
            UsageError: If `images` has another shape.
        """
        self._check_image_shape(images.shape)
        return _get_image_mapper(self.network, self.views, fields)(self.learned, images)

    def compute_feature_outputs(
        self, features: SliceableArray, fields: tuple[str, ...] = _DEFAULT_FIELDS
    ) -> dict[str, np.ndarray]:
        """Run a frozen network's cached features through its head, in batches on all devices.

        Without the pixels, the familiarity is the network's score alone.

        Args:
            features: The `features` of `compute_image_outputs`, of shape (N, D).
            fields: The fields of `ClassifierOutputs` to compute.

        Returns:
            An array with leading axis N for each name in `fields`.
        """
        return _get_feature_mapper(self.network, fields)(self.learned, features)

    def fit_reference(
        self, variables: Variables, train: LabeledImages, *, anchored: bool
    ) -> Classifier:
        """Measure `real_logit` and `reference` on at most 1,000 class-balanced training images.

        Args:
            variables: The trained variables.
            train: The training split, with images or cached features.
            anchored: Whether training made the maximum logit a measure of familiarity. If so, no
                reference features are kept.

        Returns:
            An uncalibrated classifier with these variables and measurements.
        """
        subset = select_reference_images(train)
        state = ClassifierState(variables, real_logit=np.float32(0))
        classifier = dataclasses.replace(self, learned=state)
        if len(subset.images.shape) == 4:
            outputs = classifier.compute_image_outputs(subset.images, ("logits", "features"))
        else:
            outputs = classifier.compute_feature_outputs(subset.images, ("logits", "features"))
        logits, features = outputs["logits"], outputs["features"]
        target_logits = logits[np.arange(len(subset.labels)), subset.labels]
        is_generative = np.isin(subset.labels, self.network.task.generative_classes)
        return classifier.replace_state(
            real_logit=np.median(target_logits[is_generative]),
            reference=None if anchored else np.asarray(normalize_features(features)),
        )

    def calibrate(
        self, logits: np.ndarray, familiarity: np.ndarray, labels: np.ndarray
    ) -> Classifier:
        """Fit the temperature and the familiarity threshold to held-out images.

        Args:
            logits: Their uncalibrated logits, of shape (N, classes).
            familiarity: Their familiarity scores, of shape (N,).
            labels: Their class indices, of shape (N,).

        Returns:
            The calibrated classifier.
        """
        return self.replace_state(
            temperature=np.float32(calibration.fit_temperature(logits, labels)),
            familiar_from=np.float32(calibration.fit_familiarity_threshold(familiarity)),
        )

    def replace_state(self, **fields: PyTree) -> Classifier:
        """Copy the classifier with some fields of its state replaced.

        Args:
            **fields: New values for fields of `ClassifierState`.

        Returns:
            The new classifier.
        """
        return dataclasses.replace(self, learned=self.learned._replace(**fields))

    def _check_image_shape(self, shape: tuple[int, ...]) -> None:
        if shape[1:] != self.image_shape:
            expected_sizes = ", ".join(str(size) for size in self.image_shape)
            raise UsageError(f"images must have shape (count, {expected_sizes}), got {shape}.")


@functools.partial(jax.jit, static_argnames=("network", "views"))
def _apply_to_images(
    network: Network, views: InferenceAugmentation, state: ClassifierState, images: jax.Array
) -> ClassifierOutputs:
    def forward(view: jax.Array, key: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        features = network.features(state.variables, view, key)
        return features, network.head(state.variables, features)

    def forward_view(view: jax.Array) -> tuple[jax.Array, jax.Array]:
        if views.samples == 0:
            return forward(view)
        keys = jax.random.split(jax.random.key(0), views.samples)
        features, logits = jax.lax.map(functools.partial(forward, view), keys)
        # Average the probabilities, then add the mean normalizer to restore the logits' offset.
        log_normalizers = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        log_probabilities = jax.nn.logsumexp(logits - log_normalizers, axis=0, b=1 / views.samples)
        return features.mean(axis=0), log_probabilities + log_normalizers.mean(axis=0)

    images = convert_to_float(images)
    features, logits = views.average_over_views(forward_view, images)
    outputs = _build_outputs(state, features, logits)
    if state.pixel_bounds is None:
        return outputs
    assert state.familiar_from is not None
    scores = limit_familiarity(outputs.familiarity, images, state.pixel_bounds, state.familiar_from)
    return outputs._replace(familiarity=scores)


def _apply_to_features(
    network: Network, state: ClassifierState, features: jax.Array
) -> ClassifierOutputs:
    return _build_outputs(state, features, network.head(state.variables, features))


def _build_outputs(
    state: ClassifierState, features: jax.Array, logits: jax.Array
) -> ClassifierOutputs:
    """Add the familiarity to the results of a forward pass."""
    if state.reference is None:
        scores = logits
    else:
        scores = jnp.inner(normalize_features(features), state.reference, precision="highest")
    return ClassifierOutputs(logits=logits, familiarity=scores.max(axis=-1), features=features)


# The mappers are cached outside `Classifier`, so that its copies with other states share programs.
@functools.lru_cache(maxsize=8)
def _get_image_mapper(
    network: Network, views: InferenceAugmentation, fields: tuple[str, ...]
) -> ArrayMapper:
    return _make_field_mapper(functools.partial(_apply_to_images, network, views), fields)


@functools.lru_cache(maxsize=8)
def _get_feature_mapper(network: Network, fields: tuple[str, ...]) -> ArrayMapper:
    return _make_field_mapper(functools.partial(_apply_to_features, network), fields)


def _make_field_mapper(
    apply_fn: Callable[[ClassifierState, jax.Array], ClassifierOutputs], fields: tuple[str, ...]
) -> ArrayMapper:
    def compute_fields(state: ClassifierState, inputs: jax.Array) -> dict[str, jax.Array]:
        outputs = apply_fn(state, inputs)
        return {field: getattr(outputs, field) for field in fields}

    return make_array_mapper(compute_fields)
