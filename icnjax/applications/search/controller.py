"""The LSTM policy that samples architectures, and its REINFORCE update (Zoph and Le, 2016)."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from icnjax.models.nas_cnn import NasLayer
from icnjax.tasks import Variables

type Array = jax.Array | np.ndarray
type LstmState = tuple[jax.Array, jax.Array]

_LSTM_LAYER_COUNT = 2
_INIT_SCALE = 0.08


class Architecture(NamedTuple):
    """The controller's decisions for one child network.

    Attributes:
        option_indices: int, shape (depth, 3). Each layer's kernel height, kernel width and filter
            count, as indices into `SearchSpace.options`.
        connections: bool, shape (depth, depth). Entry (i, j) is true if layer j is an input of
            layer i, which requires j < i.
    """

    option_indices: Array
    connections: Array


class SearchSpace(NamedTuple):
    """The set of `nas_cnn` networks that a search chooses from.

    Attributes:
        depth: The number of layers.
        kernel_sizes: The allowed kernel heights and widths.
        filter_counts: The allowed numbers of filters.
    """

    depth: int
    kernel_sizes: Sequence[int]
    filter_counts: Sequence[int]

    @property
    def options(self) -> list[Sequence[int]]:
        """The allowed values of a layer's kernel height, kernel width and filter count."""
        return [self.kernel_sizes, self.kernel_sizes, self.filter_counts]

    def format_layers(self, architecture: Architecture) -> tuple[str, ...]:
        """Convert an architecture to the value of `model.nas_cnn.layers`.

        Args:
            architecture: One architecture of this space.

        Returns:
            One specification for each layer, such as "3x5 48 from 1 2".
        """
        option_indices, connections = jax.device_get(architecture)
        layers = []
        for layer_index, (height_index, width_index, filters_index) in enumerate(option_indices):
            layer = NasLayer(
                self.kernel_sizes[height_index],
                self.kernel_sizes[width_index],
                self.filter_counts[filters_index],
                tuple(np.flatnonzero(connections[layer_index]) + 1),  # Layers count from 1.
            )
            layers.append(str(layer))
        return tuple(layers)

    def parse_layers(self, layers: Sequence[str]) -> Architecture:
        """Invert `format_layers`.

        Args:
            layers: One specification for each layer, with values from this space.

        Returns:
            The architecture, as NumPy arrays.
        """
        layer_numbers = np.arange(1, self.depth + 1)
        option_indices, connections = [], []
        for layer_number, specification in enumerate(layers, start=1):
            height, width, filter_count, input_layers = NasLayer.parse(specification, layer_number)
            option_indices.append(
                [
                    self.kernel_sizes.index(height),
                    self.kernel_sizes.index(width),
                    self.filter_counts.index(filter_count),
                ]
            )
            connections.append(np.isin(layer_numbers, input_layers))
        return Architecture(np.array(option_indices, np.int32), np.array(connections))

    def sample_uniformly(self, rng: np.random.RandomState) -> Architecture:
        """Sample an architecture for the random search baseline.

        Args:
            rng: The source of randomness.

        Returns:
            An architecture with uniform options, and each connection present with probability 0.5.
        """
        option_counts = [len(values) for values in self.options]
        option_indices = rng.randint(0, option_counts, (self.depth, len(option_counts)))
        connections = np.tril(rng.rand(self.depth, self.depth) < 0.5, k=-1)
        return Architecture(option_indices, connections)


class ControllerParams(NamedTuple):
    """The weights of the controller, with H hidden units.

    The field order assigns the initialization keys, on which a resumed search depends.

    Attributes:
        lstm_layers: The variables of each LSTM layer.
        embeddings: For each of a layer's three options, the input embeddings, (values, H).
        output_weights: For each of the three options, the softmax weights, (values, H).
        attention_weights: The projections of an earlier and of the current anchor, (2, H, H).
        attention_vector: Maps the sum of those projections to a connection logit, (H,).
    """

    lstm_layers: list[Variables]
    embeddings: list[jax.Array]
    output_weights: list[jax.Array]
    attention_weights: jax.Array
    attention_vector: jax.Array


class ControllerState(NamedTuple):
    """The training state of the controller.

    Attributes:
        params: The weights.
        optimizer_state: The state of Adam.
        baseline: The exponential moving average of the rewards, or NaN before the first update.
    """

    params: ControllerParams
    optimizer_state: optax.OptState
    baseline: jax.Array


class _DecoderCarry(NamedTuple):
    """The scan carry. A layer's anchor is the LSTM output that later layers attend to."""

    lstm_states: list[LstmState]
    lstm_input: jax.Array
    anchors: jax.Array


@dataclasses.dataclass(frozen=True)
class Controller:
    """An autoregressive two-layer LSTM policy: each decision is the input of the next step.

    Attributes:
        space: The architectures to choose from.
        hidden_size: The number of units in each LSTM layer.
        learning_rate: The learning rate of Adam.
        baseline_decay: The decay of the reward baseline's moving average, in [0, 1].
    """

    space: SearchSpace
    hidden_size: int
    learning_rate: float
    baseline_decay: float

    def init(self, key: jax.Array) -> ControllerState:
        """Initialize the controller.

        Args:
            key: A PRNG key.

        Returns:
            A state with weights uniform in [-0.08, 0.08], as in the paper.
        """
        vector = jnp.zeros(self.hidden_size)
        lstm_layer = jax.eval_shape(self._lstm_cell.init, key, (vector, vector), vector)
        option_tables = [
            jnp.zeros((len(values), self.hidden_size)) for values in self.space.options
        ]
        template = ControllerParams(
            lstm_layers=[lstm_layer] * _LSTM_LAYER_COUNT,
            embeddings=option_tables,
            output_weights=option_tables,
            attention_weights=jnp.zeros((2, self.hidden_size, self.hidden_size)),
            attention_vector=vector,
        )
        initializer = functools.partial(jax.random.uniform, minval=-_INIT_SCALE, maxval=_INIT_SCALE)
        params = optax.tree.random_like(key, template, initializer)
        return ControllerState(params, self._optimizer.init(params), baseline=jnp.float32(jnp.nan))

    @functools.partial(jax.jit, static_argnums=0)
    def sample_architecture(self, params: ControllerParams, key: jax.Array) -> Architecture:
        """Sample one architecture from the policy.

        Args:
            params: The weights of the controller.
            key: A PRNG key.

        Returns:
            The architecture.
        """
        architecture, _ = self._decode(params, key, forced_architecture=None)
        return architecture

    def compute_log_probability(
        self, params: ControllerParams, architecture: Architecture
    ) -> jax.Array:
        """Compute the log-probability with which the policy samples an architecture.

        Args:
            params: The weights of the controller.
            architecture: One architecture of `space`.

        Returns:
            A scalar, differentiable in `params`.
        """
        unused_key = jax.random.key(0)
        _, log_probability = self._decode(params, unused_key, forced_architecture=architecture)
        return log_probability

    @functools.partial(jax.jit, static_argnums=0)
    def update(
        self, state: ControllerState, architectures: Architecture, rewards: Array
    ) -> ControllerState:
        """Take one REINFORCE step, which favors architectures with rewards above the baseline.

        Args:
            state: The current state.
            architectures: A batch of B architectures, stacked along a leading axis.
            rewards: float32, shape (B,). The first batch's mean initializes the baseline.

        Returns:
            The updated state.
        """
        mean_reward = rewards.mean()
        baseline = jnp.where(jnp.isnan(state.baseline), mean_reward, state.baseline)

        def compute_loss(params: ControllerParams) -> jax.Array:
            compute_log_probabilities = jax.vmap(self.compute_log_probability, in_axes=(None, 0))
            advantages = rewards - baseline
            return -jnp.mean(advantages * compute_log_probabilities(params, architectures))

        gradients = jax.grad(compute_loss)(state.params)
        updates, optimizer_state = self._optimizer.update(gradients, state.optimizer_state)
        return ControllerState(
            params=optax.apply_updates(state.params, updates),
            optimizer_state=optimizer_state,
            baseline=self.baseline_decay * baseline + (1 - self.baseline_decay) * mean_reward,
        )

    @property
    def _lstm_cell(self) -> nn.Module:
        return nn.LSTMCell(self.hidden_size, parent=None)

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        return optax.adam(self.learning_rate)

    def _step_lstm(
        self, params: ControllerParams, states: list[LstmState], x: jax.Array
    ) -> tuple[list[LstmState], jax.Array]:
        new_states = []
        for variables, state in zip(params.lstm_layers, states, strict=True):
            new_state, x = cast(
                tuple[LstmState, jax.Array], self._lstm_cell.apply(variables, state, x)
            )
            new_states.append(new_state)
        return new_states, x

    def _decode(
        self, params: ControllerParams, key: jax.Array, forced_architecture: Architecture | None
    ) -> tuple[Architecture, jax.Array]:
        """Return a sampled architecture, or `forced_architecture`, with its log-probability."""
        zeros = jnp.zeros(self.hidden_size)
        initial_carry = _DecoderCarry(
            lstm_states=[(zeros, zeros)] * _LSTM_LAYER_COUNT,
            lstm_input=zeros,
            anchors=jnp.zeros((self.space.depth, self.hidden_size)),
        )
        scan_inputs = (jnp.arange(self.space.depth), forced_architecture)
        decode_layer = functools.partial(self._decode_layer, params, key)
        _, scan_outputs = lax.scan(decode_layer, initial_carry, scan_inputs)
        architecture, layer_log_probabilities = scan_outputs
        return architecture, layer_log_probabilities.sum()

    def _decode_layer(
        self,
        params: ControllerParams,
        key: jax.Array,
        carry: _DecoderCarry,
        scan_input: tuple[jax.Array, Architecture | None],
    ) -> tuple[_DecoderCarry, tuple[Architecture, jax.Array]]:
        """Decide one layer's connections, and then its three options."""
        layer_index, forced_layer = scan_input
        option_count = len(self.space.options)
        *option_keys, connection_key = jax.random.split(
            jax.random.fold_in(key, layer_index), option_count + 1
        )

        lstm_states, anchor = self._step_lstm(params, carry.lstm_states, carry.lstm_input)
        earlier_weights, current_weights = params.attention_weights
        attention = jnp.tanh(carry.anchors @ earlier_weights + anchor @ current_weights)
        connection_logits = attention @ params.attention_vector
        is_earlier_layer = jnp.arange(self.space.depth) < layer_index
        if forced_layer is None:
            probabilities = nn.sigmoid(connection_logits)
            connections = jax.random.bernoulli(connection_key, probabilities) & is_earlier_layer
        else:
            connections = jnp.asarray(forced_layer.connections)
        signed_logits = jnp.where(connections, connection_logits, -connection_logits)
        log_probability = nn.log_sigmoid(signed_logits).sum(where=is_earlier_layer)

        # The next input is the mean anchor of the connected layers, or zero if there is none.
        lstm_input = connections @ carry.anchors / jnp.maximum(jnp.count_nonzero(connections), 1)
        option_indices = []
        for i, option_key in enumerate(option_keys):
            lstm_states, lstm_output = self._step_lstm(params, lstm_states, lstm_input)
            option_log_probabilities = nn.log_softmax(params.output_weights[i] @ lstm_output)
            if forced_layer is None:
                option_index = jax.random.categorical(option_key, option_log_probabilities)
            else:
                option_index = jnp.asarray(forced_layer.option_indices[i])
            option_indices.append(option_index)
            log_probability += option_log_probabilities[option_index]
            lstm_input = params.embeddings[i][option_index]

        next_carry = _DecoderCarry(
            lstm_states, lstm_input, anchors=carry.anchors.at[layer_index].set(anchor)
        )
        return next_carry, (Architecture(jnp.stack(option_indices), connections), log_probability)
