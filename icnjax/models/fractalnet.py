"""FractalNet and its drop-path regularization."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from icnjax.models.builder import (
    LayerBuilder,
    ZooBackbone,
    downsample_if_possible,
    scale_channel_count,
)
from icnjax.models.layers import apply_global_average_pool

_BLOCK_CHANNELS = (64, 128, 256, 512, 512)

LOCAL_DROP_PATH = -1
"""The column index of an image that uses local drop-path instead of a single column."""


def sample_drop_path_mask(
    key: jax.Array, column_indices: jax.Array, input_count: int, rate: float
) -> jax.Array:
    """Sample which inputs of one join layer each image keeps.

    Args:
        key: A PRNG key.
        column_indices: Integer array of shape (N,): the only column that each image uses in the
            entire network, or `LOCAL_DROP_PATH`.
        input_count: The number of inputs of the join. Input 0 is the deepest column.
        rate: The probability that local drop-path drops an input, in [0, 1].

    Returns:
        Boolean array of shape (N, input_count), with at least one True in each row.
    """
    samples = jax.random.uniform(key, (len(column_indices), input_count))
    local_mask = (samples >= rate) | (samples == samples.max(-1, keepdims=True))
    # If a column does not reach this join, the join's output is unused, so any input is valid.
    column_mask = jnp.arange(input_count) == jnp.minimum(column_indices, input_count - 1)[:, None]
    return jnp.where(column_indices[:, None] == LOCAL_DROP_PATH, local_mask, column_mask)


class FractalNet(ZooBackbone):
    """FractalNet (2016): self-similar paths of different depths, joined by averaging.

    Larsson, Maire and Shakhnarovich (2016), "FractalNet: Ultra-Deep Neural Networks without
    Residuals".

    Attributes:
        columns: The number of columns per block. The deepest has `2 ** (columns - 1)` layers.
        dropout: The dropout rate of the last block. The rate increases linearly from 0.
        drop_path: The probability that local drop-path drops an input of a join.
        single_column: The fraction of training images that use a single column (global drop-path).
    """

    columns: int = 3
    dropout: float = 0.4
    drop_path: float = 0.15
    single_column: float = 0.5

    def build_features(self, builder: LayerBuilder, x: jax.Array) -> jax.Array:
        """Apply five fractal blocks.

        Args:
            builder: Creates the layers.
            x: Images of shape (N, H, W, C) in [-1, 1].

        Returns:
            Features of shape (N, D).
        """
        column_indices = jnp.full(len(x), LOCAL_DROP_PATH)
        if builder.train:
            shape = column_indices.shape
            uses_single_column = jax.random.bernoulli(builder.make_rng(), self.single_column, shape)
            sampled_columns = jax.random.randint(builder.make_rng(), shape, 0, self.columns)
            column_indices = jnp.where(uses_single_column, sampled_columns, column_indices)
        for block_index, channels in enumerate(_BLOCK_CHANNELS):
            apply_block = functools.partial(
                _apply_fractal_block,
                column_count=self.columns,
                channels=scale_channel_count(channels, self.width),
                dropout_rate=self.dropout * block_index / (len(_BLOCK_CHANNELS) - 1),
                drop_path_rate=self.drop_path,
            )
            x = builder.apply_in_scope(f"block{block_index}", apply_block, x, column_indices)
        return apply_global_average_pool(x)


def _apply_fractal_block(
    builder: LayerBuilder,
    x: jax.Array,
    column_indices: jax.Array,
    *,
    column_count: int,
    channels: int,
    dropout_rate: float,
    drop_path_rate: float,
) -> jax.Array:
    """Apply one fractal, downsample the output of each column, and join them."""

    def join_columns(inputs: Sequence[jax.Array]) -> jax.Array:
        """Average the inputs that drop-path keeps."""
        if builder.train and len(inputs) > 1:
            key = builder.make_rng()
            mask = sample_drop_path_mask(key, column_indices, len(inputs), drop_path_rate)
            weights = mask.astype(jnp.float32)
        else:
            weights = jnp.ones((1, len(inputs)))
        weights = weights / weights.sum(-1, keepdims=True)
        input_weights = weights.T[..., None, None, None]
        return functools.reduce(jnp.add, map(jnp.multiply, input_weights, inputs, strict=True))

    def apply_fractal(x: jax.Array, order: int) -> list[jax.Array]:
        """Return the column outputs, deepest first and unjoined, so adjacent joins merge."""
        shallow_output = builder.apply_conv_norm_relu(x, channels)
        shallow_output = builder.apply_dropout(shallow_output, dropout_rate)
        if order == 1:
            return [shallow_output]
        first_half_output = join_columns(apply_fractal(x, order - 1))
        return [*apply_fractal(first_half_output, order - 1), shallow_output]

    column_outputs = apply_fractal(x, column_count)
    return join_columns([downsample_if_possible(output) for output in column_outputs])
