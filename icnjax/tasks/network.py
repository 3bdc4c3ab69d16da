"""One interface to a Flax model, whether the task uses a single copy or one copy per class."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Protocol, runtime_checkable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import lax

from icnjax.devices import PyTree
from icnjax.errors import UsageError
from icnjax.models.builder import SAMPLING_RNG_STREAM
from icnjax.tasks.base import Task
from icnjax.tasks.batch_norm import make_masked_batch_norm_interceptor

type Variables = dict[str, PyTree]
"""Flax variable collections by name.

Besides the model's collections, such as `params` and `batch_stats`, `Network` adds `frozen`
(parameters that are not trained), `standard` (the feature standardization) and `decision` (the
binary threshold). These names and their keys are stored in `classifier.npz`.
"""

_READ_ONLY_COLLECTIONS = ("params", "frozen", "standard")

# With inputs of this L2 norm, a new head learns quickly at a learning rate that is low enough for
# pretrained layers.
_STANDARDIZED_FEATURE_NORM = 16


@runtime_checkable
class SplitModel(Protocol):
    """A model whose forward pass is `head(features(images, train=train))`."""

    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Compute the input of the head.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1].
            train: Whether to use batch statistics and stochastic layers.

        Returns:
            Features of shape (N, D), or (N, H', W', D) in segmentation.
        """

    def head(self, features: jax.Array) -> jax.Array:
        """Compute logits from features.

        Args:
            features: The output of `features`.

        Returns:
            Logits of shape (N, num_classes), or (N, H, W, num_classes) in segmentation.
        """


@runtime_checkable
class PretrainedModel(Protocol):
    """A model whose training starts from stored weights."""

    def load_pretrained_variables(self) -> Variables:
        """Load the pretrained variables.

        Returns:
            The variables of every layer except the head, `params/logits`.
        """


@runtime_checkable
class FreezableModel(Protocol):
    """A model that excludes some of its layers from training."""

    def is_layer_frozen(self, layer_name: str) -> bool:
        """Return whether a layer is excluded from training.

        Args:
            layer_name: A top-level key of the `params` collection.

        Returns:
            True if the layer's parameters must not be updated.
        """


def is_feature_batch(inputs: jax.Array) -> bool:
    """Return whether a batch holds cached features instead of images.

    The features of a frozen network never change, so they can be computed once and used in place
    of the images. The two are distinguished by rank, which is static under `jit`.

    Args:
        inputs: Images of shape (N, H, W, C), or cached features of shape (N, D). With one network
            per class, cached features have shape (N, num_classes, D).

    Returns:
        True if `inputs` has fewer than four axes.
    """
    return inputs.ndim < 4


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A model combined with the task that interprets its outputs.

    If `task.network_per_class` is set, the model is vectorized over the classes, and every variable
    has a leading class axis. The slice of the variables for one class is called a member.

    Attributes:
        model: A Linen module that is called as `(images, *, train)`. It may also implement
            `SplitModel`, `PretrainedModel` and `FreezableModel`.
        task: Defines the number of outputs and how they become class logits.
    """

    model: nn.Module
    task: Task

    @property
    def is_split(self) -> bool:
        """Whether the model has separate `features` and `head` methods."""
        return isinstance(self.model, SplitModel)

    def is_frozen(self, variables: Variables) -> bool:
        """Return whether only the head is trained, so that an image's features are constant.

        Args:
            variables: The network's variables.

        Returns:
            True if all parameters except the head's are in the `frozen` collection.
        """
        return "frozen" in variables and list(variables["params"]) == ["logits"]

    def load_pretrained_variables(
        self, seed: int, image_shape: tuple[int, ...]
    ) -> Variables | None:
        """Load a pretrained model's variables, and initialize a new head.

        Args:
            seed: The random seed of the head.
            image_shape: The shape (H, W, C) of one image.

        Returns:
            The variables as NumPy arrays, or None if the model is not a `PretrainedModel`.

        Raises:
            UsageError: If the weights cannot be read or do not match the model.
        """
        if not isinstance(self.model, PretrainedModel):
            return None
        pretrained = self.model.load_pretrained_variables()
        initialize = jax.jit(self.init, static_argnums=1)
        return jax.device_get(initialize(jax.random.key(seed), image_shape, pretrained))

    def init(
        self, key: jax.Array, image_shape: tuple[int, ...], pretrained: Variables | None = None
    ) -> Variables:
        """Initialize the variables.

        The parameters of frozen layers move from `params` to the collection `frozen`, which the
        optimizer never receives.

        Args:
            key: A PRNG key.
            image_shape: The shape (H, W, C) of one image.
            pretrained: Variables that replace the initial values of all layers except the head.

        Returns:
            The network's variables.

        Raises:
            UsageError: If the model's output shape does not match the task, or `pretrained` does
                not match the model.
        """

        def initialize_member(member_key: jax.Array) -> Variables:
            images = jnp.zeros((1, *image_shape))
            outputs, variables = self.model.init_with_output(member_key, images, train=False)
            self._check_output_shape(outputs.shape, image_shape)
            if pretrained is not None:
                variables = _merge_pretrained_variables(variables, pretrained)
            return self._separate_frozen_params(dict(variables))

        if self.task.network_per_class:
            return jax.vmap(initialize_member)(jax.random.split(key, self.task.num_classes))
        variables = initialize_member(key)
        if self.task.has_threshold:
            return self.replace_threshold(variables, jnp.float32(0))
        return variables

    def fit_feature_standardization(
        self, variables: Variables, features: jax.Array, labels: jax.Array
    ) -> Variables:
        """Fit a constant shift and scale for the head's input.

        The pretrained features of similar images vary little relative to their common mean.
        Standardizing them lets one learning rate suit any dataset.

        Args:
            variables: The network's variables.
            features: Features of training images, of shape (N, D).
            labels: Integer labels of shape (N,). Every class receives the same total weight.

        Returns:
            `variables` with the collection `standard`.
        """
        class_sizes = jnp.count_nonzero(labels[:, None] == labels, axis=-1)
        weights = 1 / class_sizes
        mean = jnp.average(features, axis=0, weights=weights)
        squared_distances = jnp.square(features - mean).sum(-1)
        total_variance = jnp.average(squared_distances, axis=0, weights=weights)
        scale = jnp.sqrt(total_variance + 1e-12) / _STANDARDIZED_FEATURE_NORM
        return {**variables, "standard": {"centre": mean, "spread": scale}}

    def replace_threshold(self, variables: Variables, threshold: jax.Array) -> Variables:
        """Set the decision threshold of a binary task.

        Args:
            variables: The network's variables.
            threshold: A scalar, which becomes the logit of class 0.

        Returns:
            `variables` with the collection `decision`.
        """
        return {**variables, "decision": {"threshold": threshold}}

    def logits(self, variables: Variables, images: jax.Array) -> jax.Array:
        """Compute class logits in evaluation mode, with running statistics and no randomness.

        Args:
            variables: The network's variables.
            images: Float array of shape (N, H, W, C) in [0, 1], or cached features.

        Returns:
            Logits of shape (N, num_classes), or (N, H, W, num_classes) in segmentation.
        """
        return self.head(variables, self.features(variables, images))

    def compute_member_logit(self, member: Variables, images: jax.Array) -> jax.Array:
        """Compute the logit of a single per-class network in evaluation mode.

        Args:
            member: One class's slice of the variables, without the leading class axis.
            images: Float array of shape (N, H, W, C) in [0, 1].

        Returns:
            Logits of shape (N,).
        """
        features = self.model.apply(
            _merge_frozen_params(member), images, train=False, method=self._feature_method
        )
        return self._apply_member_head(member, features)[:, 0]

    def features(
        self, variables: Variables, images: jax.Array, key: jax.Array | None = None
    ) -> jax.Array:
        """Compute the input of the head in evaluation mode.

        The features of a model that is not a `SplitModel` are its outputs.

        Args:
            variables: The network's variables.
            images: Float array of shape (N, H, W, C) in [0, 1]. Cached features (see
                `is_feature_batch`) are returned unchanged.
            key: If given, a model with `can_sample` samples its stochastic layers instead of using
                their means.

        Returns:
            Features with the batch as axis 0. With one network per class, axis 1 is the class.
        """
        if is_feature_batch(images):
            return images
        rngs = {} if key is None else {SAMPLING_RNG_STREAM: key}

        def compute_member_features(member: Variables) -> PyTree:
            return self.model.apply(
                _merge_frozen_params(member),
                images,
                train=False,
                rngs=rngs,
                method=self._feature_method,
            )

        return self._map_members(compute_member_features, variables, out_axes=1)

    def compute_training_features(
        self,
        key: jax.Array,
        variables: Variables,
        images: jax.Array,
        is_real: jax.Array,
        *,
        has_synthetic_rows: bool = True,
    ) -> tuple[jax.Array, Variables]:
        """Compute the input of the head in training mode.

        BatchNorm statistics come from the real images only. Inside `devices.parallelize`, they are
        averaged over all devices.

        Args:
            key: A PRNG key for the stochastic layers.
            variables: The network's variables.
            images: Float array of shape (N, H, W, C) in [0, 1]. Cached features (see
                `is_feature_batch`) are returned unchanged, with no updated collections.
            is_real: Boolean array of shape (N,), False for synthetic images.
            has_synthetic_rows: Whether `real` can contain False. Must be a Python bool. If False,
                the model may reshape its batch axis before a BatchNorm.

        Returns:
            The features, shaped as in `features`, and the updated mutable collections, such as
            `batch_stats`.

        Raises:
            UsageError: If `has_synthetic_rows` is True and the leading axis of a BatchNorm's input
                does not have size N.
        """
        if is_feature_batch(images):
            return images, {}
        mutable_collections = [name for name in variables if name not in _READ_ONLY_COLLECTIONS]
        interceptor = make_masked_batch_norm_interceptor(
            is_real, has_synthetic_rows=has_synthetic_rows
        )

        def compute_member_features(member: Variables) -> PyTree:
            with nn.intercept_methods(interceptor):
                return self.model.apply(
                    _merge_frozen_params(member),
                    images,
                    train=True,
                    rngs=key,
                    mutable=mutable_collections,
                    method=self._feature_method,
                )

        return self._map_members(compute_member_features, variables, out_axes=(1, 0))

    def head(self, variables: Variables, features: jax.Array) -> jax.Array:
        """Compute class logits from features.

        Args:
            variables: The network's variables.
            features: The output of `features` or `compute_training_features`.

        Returns:
            Logits of shape (N, num_classes), or (N, H, W, num_classes) in segmentation. In a binary
            task, column 0 is the decision threshold.
        """
        if self.task.network_per_class:
            apply_heads = jax.vmap(self._apply_member_head, in_axes=(0, 1), out_axes=1)
            return lax.collapse(apply_heads(variables, features), 1)
        logits = self._apply_member_head(variables, features)
        if self.task.has_threshold:
            thresholds = jnp.full_like(logits, variables["decision"]["threshold"])
            return jnp.hstack([thresholds, logits])
        return logits

    @property
    def _feature_method(self) -> str | None:
        """The `method` argument of `model.apply` that computes features. None is `__call__`."""
        return "features" if self.is_split else None

    def _apply_member_head(self, member: Variables, features: PyTree) -> PyTree:
        standardization = member.get("standard")
        if standardization:
            features = (features - standardization["centre"]) / standardization["spread"]
        if not self.is_split:
            return features
        return self.model.apply(_merge_frozen_params(member), features, method="head")

    def _map_members[Result](
        self,
        function: Callable[[Variables], Result],
        variables: Variables,
        out_axes: int | tuple[int, ...],
    ) -> Result:
        """Apply `function` to each per-class network, or once if there is a single network."""
        if self.task.network_per_class:
            return jax.vmap(function, out_axes=out_axes)(variables)
        return function(variables)

    def _check_output_shape(self, shape: tuple[int, ...], image_shape: tuple[int, ...]) -> None:
        """Check the shape of the model's output for a batch of one image."""
        spatial_shape = image_shape[:2] if self.task.per_pixel else ()
        expected_shape = (1, *spatial_shape, self.task.output_count)
        if shape != expected_shape:
            element = "pixel" if self.task.per_pixel else "image"
            raise UsageError(
                f"The model must return {self.task.output_count} logits for each {element} in this "
                f"task: expected shape {expected_shape} for a batch of one image, got {shape}."
            )

    def _separate_frozen_params(self, variables: Variables) -> Variables:
        """Move the parameters of the layers that the model freezes to the collection `frozen`."""
        if not isinstance(self.model, FreezableModel):
            return variables
        trainable_params, frozen_params = {}, {}
        for layer_name, layer_params in variables["params"].items():
            if self.model.is_layer_frozen(layer_name):
                frozen_params[layer_name] = layer_params
            else:
                trainable_params[layer_name] = layer_params
        if not frozen_params:
            return variables
        return {**variables, "params": trainable_params, "frozen": frozen_params}


def _merge_frozen_params(variables: Variables) -> Variables:
    """Return the variables as the model expects them, with all parameters in `params`."""
    params = {**variables.get("frozen", {}), **variables.get("params", {})}
    return {**variables, "params": params}


def _merge_pretrained_variables(
    initial_variables: Mapping[str, PyTree], pretrained: Variables
) -> Variables:
    """Replace the initial values with pretrained ones. Only the head may be absent."""
    model_arrays = traverse_util.flatten_dict(initial_variables, sep="/")
    file_arrays = traverse_util.flatten_dict(pretrained, sep="/")
    for path in sorted(model_arrays.keys() | file_arrays.keys()):
        file_shape = file_arrays[path].shape if path in file_arrays else "missing"
        model_shape = model_arrays[path].shape if path in model_arrays else "missing"
        if file_shape != model_shape and not path.startswith("params/logits/"):
            raise UsageError(
                f"The pretrained weights do not match the model: {path} is {file_shape} in the "
                f"file and {model_shape} in the model."
            )
    return traverse_util.unflatten_dict(model_arrays | file_arrays, sep="/")
