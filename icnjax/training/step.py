"""The training state, and the pure functions that advance it inside `devices.parallelize`."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from icnjax import devices
from icnjax.errors import UsageError
from icnjax.methods.base import Context, Method, Metrics, PicturesByTitle, return_features_unchanged
from icnjax.tasks import Network, Variables
from icnjax.tasks.classification import fit_decision_threshold

type MethodState = Any
"""The arbitrary pytree that `Method.init` returns."""

type RoundMetrics = dict[str, Any]
"""The JSON object that `metrics.jsonl` holds for one round."""

_THRESHOLD_IMAGE_COUNT = 512
_STANDARDIZATION_IMAGE_COUNT = 128


# Format 1: the field names are checkpoint keys, and the checkpoint's CRC follows the field order.
class TrainState(NamedTuple):
    """Everything that training updates. It is identical on all devices.

    Attributes:
        step: The number of completed updates, an int32 scalar.
        variables: The network's Flax variable collections.
        optimizer: The Optax state.
        method: The method's state.
        step_scale: A float32 scalar that multiplies every update. It is halved whenever a round
            diverges.
    """

    step: jax.Array
    variables: Variables
    optimizer: optax.OptState
    method: MethodState
    step_scale: jax.Array


class RoundProgress(NamedTuple):
    """The position of training within a round.

    Attributes:
        state: The state after the latest update.
        metrics: The metrics that the round has accumulated so far.
    """

    state: TrainState
    metrics: RoundMetrics


class TrainInputs(NamedTuple):
    """The arguments of the step functions that training does not update.

    Attributes:
        key: The run's root random key.
        images: The training images on the device: (N, H, W, C), as uint8 or as float32 in [0, 1].
            For a frozen network, they may be its cached features, of shape (N, D).
        labels: Class indices of shape (N,), or masks of shape (N, H, W).
    """

    key: jax.Array
    images: jax.Array
    labels: jax.Array


class _StepOutputs(NamedTuple):
    """The auxiliary outputs of the loss function."""

    updated_collections: Variables
    method_state: MethodState
    metrics: Metrics


# Format 1: these values and the order of the key splits below determine every random number of a
# run, so changing them would change the result of resuming a stored run.
class _Stream(enum.IntEnum):
    """The independent random streams that are folded into the root key."""

    WEIGHTS = 0
    METHOD = 1
    STEP = 2
    REFRESH = 3
    THRESHOLD = 4


@dataclasses.dataclass(frozen=True, eq=False)
class StepFunctions:
    """The pure functions of training. Each must be called inside `devices.parallelize`.

    Attributes:
        network: The model and its task.
        method: The training method's hooks.
        optimizer: The gradient transformation, including the learning rate.

    Raises:
        UsageError: If `method` does not support the model or the task of `network`.
    """

    network: Network
    method: Method
    optimizer: optax.GradientTransformation

    def __post_init__(self) -> None:
        transforms_features = self.method.transform_features is not return_features_unchanged
        if transforms_features and not self.network.is_split:
            raise UsageError(f"{self.method.name} needs a model with `features` and `head`.")
        if self.method.needs_image_labels and self.network.task.per_pixel:
            raise UsageError(
                f"method={self.method.name} needs one label for each image. Segmentation works "
                "with plain, augment, smooth, cutmix, and scnn with schedule=step."
            )

    def init(self, inputs: TrainInputs, pretrained: Variables | None = None) -> TrainState:
        """Create the initial training state.

        Args:
            inputs: The root key and the training set.
            pretrained: Variables to start from. Their feature standardization is fitted to a
                sample of the training images. If None, the network is initialized randomly.

        Returns:
            The state at step 0.
        """
        weight_key = jax.random.fold_in(inputs.key, _Stream.WEIGHTS)
        if pretrained:
            permutation = jax.random.permutation(weight_key, len(inputs.labels))
            indices = permutation[:_STANDARDIZATION_IMAGE_COUNT]
            features = self._make_context(pretrained, inputs).compute_real_features(indices)
            variables = self.network.fit_feature_standardization(
                pretrained, features, inputs.labels[indices]
            )
        else:
            variables = self.network.init(weight_key, inputs.images.shape[1:])
        method_key = jax.random.fold_in(inputs.key, _Stream.METHOD)
        method_state = self.method.init(method_key, self._make_context(variables, inputs))
        return TrainState(
            step=jnp.int32(0),
            variables=variables,
            optimizer=self.optimizer.init(variables["params"]),
            method=method_state,
            step_scale=jnp.float32(1),
        )

    def run_step(
        self, state: TrainState, inputs: TrainInputs, indices: jax.Array
    ) -> tuple[TrainState, Metrics]:
        """Apply one optimizer update.

        Args:
            state: The state before the update.
            inputs: The root key and the training set.
            indices: The global batch, as indices into `inputs.images`, of shape (batch_size,).
                Each device processes its shard of them.

        Returns:
            The updated state, and the `loss` and `train_accuracy` of this device's shard.
        """
        key = devices.derive_device_key(_derive_stream_key(inputs.key, _Stream.STEP, state.step))
        batch_key, model_key, feature_key, loss_key = jax.random.split(key, 4)
        context = self._make_context(state.variables, inputs)
        real_batch = context.get_real_batch(devices.share(indices))
        image_batch, batch_method_state = self.method.transform_batch(
            batch_key, state.method, context, real_batch
        )

        def compute_loss(params: optax.Params) -> tuple[jax.Array, _StepOutputs]:
            variables = {**state.variables, "params": params}
            loss_context = context._replace(variables=variables)
            features, updated_collections = self.network.compute_training_features(
                model_key,
                variables,
                image_batch.images,
                ~image_batch.synthetic,
                has_synthetic_rows=len(image_batch.images) > len(real_batch.images),
            )
            features, batch, method_state = self.method.transform_features(
                feature_key, batch_method_state, loss_context, features, image_batch
            )
            logits = self.network.head(variables, features)
            task_loss = batch.mean_over_real(self.network.task.loss(logits, batch.targets))
            loss, method_state = self.method.adjust_loss(
                loss_key, method_state, loss_context, task_loss, logits, batch
            )
            accuracy = batch.mean_over_real(self.network.task.accuracy(logits, batch.targets))
            metrics = {"loss": loss, "train_accuracy": accuracy}
            return loss, _StepOutputs(updated_collections, method_state, metrics)

        params = state.variables["params"]
        gradients, outputs = jax.grad(compute_loss, has_aux=True)(params)
        updates, optimizer_state = self.optimizer.update(
            devices.average_across_devices(gradients), state.optimizer, params
        )
        params = optax.tree.add_scale(params, state.step_scale, updates)
        next_state = state._replace(
            step=state.step + 1,
            variables={**state.variables, **outputs.updated_collections, "params": params},
            optimizer=optimizer_state,
            method=outputs.method_state,
        )
        return next_state, outputs.metrics

    def run_steps(
        self, state: TrainState, inputs: TrainInputs, indices: jax.Array, step_count: jax.Array
    ) -> tuple[TrainState, Metrics]:
        """Apply several optimizer updates in one compiled loop.

        Args:
            state: The state before the first update.
            inputs: The root key and the training set.
            indices: One batch of image indices for each step, of shape (steps, batch_size).
            step_count: How many of these batches to use, an int32 scalar. It is traced, so a
                shorter call causes no recompilation.

        Returns:
            The updated state, and the metrics summed over steps and averaged over devices.
        """

        def accumulate_step(
            step_index: jax.Array, carry: tuple[TrainState, Metrics]
        ) -> tuple[TrainState, Metrics]:
            state, metric_sums = carry
            state, metrics = self.run_step(state, inputs, indices[step_index])
            return state, optax.tree.add(metric_sums, metrics)

        zero_metrics = {"loss": jnp.float32(0), "train_accuracy": jnp.float32(0)}
        state, metric_sums = lax.fori_loop(0, step_count, accumulate_step, (state, zero_metrics))
        return state, devices.average_across_devices(metric_sums)

    def refresh(
        self, state: TrainState, inputs: TrainInputs
    ) -> tuple[TrainState, Metrics, PicturesByTitle]:
        """Run the method's `refresh` hook, after refitting the task's decision threshold, if any.

        Args:
            state: The state after the last update of a round.
            inputs: The root key and the training set.

        Returns:
            The updated state, the method's metrics together with `largest_weight`, and the result
            of the method's `pictures` hook.
        """
        if self.network.task.has_threshold:
            state = state._replace(variables=self._refit_threshold(state, inputs))
        context = self._make_context(state.variables, inputs)
        key = _derive_stream_key(inputs.key, _Stream.REFRESH, state.step)
        method_state, metrics = self.method.refresh(key, state.method, context)
        max_magnitudes = [jnp.abs(leaf).max() for leaf in jax.tree.leaves(state.variables)]
        metrics = {**metrics, "largest_weight": jnp.stack(max_magnitudes).max()}
        report_images = self.method.pictures(method_state, context)
        return state._replace(method=method_state), metrics, report_images

    def _refit_threshold(self, state: TrainState, inputs: TrainInputs) -> Variables:
        """Return the variables with a binary decision threshold fitted to training images."""
        # Both classes are sampled equally often, however rare, and reweighted by their sizes.
        class_sizes = jnp.bincount(inputs.labels, length=2)[inputs.labels]
        key = _derive_stream_key(inputs.key, _Stream.THRESHOLD, state.step)
        indices = jax.random.choice(
            key, len(inputs.labels), (_THRESHOLD_IMAGE_COUNT,), p=1 / class_sizes
        )
        logits = self._make_context(state.variables, inputs).compute_real_logits(indices)
        is_positive = inputs.labels[indices] == 1
        threshold = fit_decision_threshold(logits[:, 1], is_positive, class_sizes[indices])
        return self.network.replace_threshold(state.variables, threshold)

    def _make_context(self, variables: Variables, inputs: TrainInputs) -> Context:
        return Context(self.network, variables, inputs.images, inputs.labels)


def _derive_stream_key(root_key: jax.Array, stream: _Stream, step: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(root_key, stream), step)
