"""The common structure of residual networks: stages of blocks with a branch and a shortcut."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from icnjax.errors import UsageError
from icnjax.models.builder import LayerBuilder
from icnjax.models.layers import apply_global_average_pool

STAGE_COUNT = 3
"""The number of stages of the CIFAR models, whose size is set by `depth`."""

# A longer sequence of identical blocks is compiled as one scan, which runs slightly slower. A scan
# stacks its blocks' variables, so stored runs depend on this value.
_MAX_UNROLLED_BLOCKS = 8


class BlockInputs(NamedTuple):
    """The arguments of a block's branch, shortcut and merge functions.

    Attributes:
        builder: Creates layers in the block's scope.
        x: The input feature map, of shape (N, H, W, C).
        activated: `x` after the block's first BatchNorm and ReLU in a pre-activation network, and
            otherwise `x` itself.
        channels: The number of output channels.
        stride: The block's stride, 1 or 2.
        stage_index: The 0-based index of the block's stage.
        survival_probability: The scalar probability that a stochastic merge keeps its input.
    """

    builder: LayerBuilder
    x: jax.Array
    activated: jax.Array
    channels: int
    stride: int
    stage_index: int
    survival_probability: ArrayLike

    @property
    def preserves_shape(self) -> bool:
        """Whether the block's output has the same shape as its input."""
        preserves_resolution = self.stride == 1 or self.x.shape[1:3] == (1, 1)
        return preserves_resolution and self.x.shape[-1] == self.channels


type PathFunction = Callable[[BlockInputs], jax.Array]
"""Computes the branch or the shortcut of a block."""

type MergeFunction = Callable[[BlockInputs, jax.Array, jax.Array], jax.Array]
"""Computes a block's output from `(block, shortcut, branch)`."""

type OuterShortcut = Callable[[LayerBuilder, jax.Array, jax.Array, int], jax.Array]
"""Adds a shortcut across several blocks, given `(builder, inputs, outputs, stride)`."""


class _BlockShape(NamedTuple):
    """Consecutive blocks with equal shapes have identical layers, so they can share a scan."""

    input_channels: int
    channels: int
    stride: int


class ResidualConfig(NamedTuple):
    """The architecture of a residual network after its stem.

    Attributes:
        block_channels: The output channel count of each block of each stage. The first block of
            every stage except the first has stride 2.
        branch: Computes the residual branch.
        shortcut: Computes the shortcut.
        merge: Combines the shortcut and the branch.
        pre_activation: Whether each block starts with BatchNorm and ReLU.
        final_survival_probability: The survival probability of the last block. It decreases
            linearly with depth from 1.
        outer_shortcut: If given, it is applied across each stage and across all stages.
        may_loop: Whether a long sequence of identical blocks may be compiled as a scan. The scan's
            variables are stacked under `stage{i}_unit{j}_onward` instead of being stored per block,
            so changing this setting for a model breaks its stored runs.
    """

    block_channels: Sequence[Sequence[int]]
    branch: PathFunction
    shortcut: PathFunction
    merge: MergeFunction
    pre_activation: bool = False
    final_survival_probability: float = 1.0
    outer_shortcut: OuterShortcut | None = None
    may_loop: bool = True

    def compute_feature_maps(self, builder: LayerBuilder, x: jax.Array) -> list[jax.Array]:
        """Apply all stages.

        Args:
            builder: Creates the layers.
            x: The output of the stem, of shape (N, H, W, C).

        Returns:
            The output of every block, scan of blocks and outer shortcut, in order.
        """
        block_count = sum(len(channel_counts) for channel_counts in self.block_channels)
        schedule = np.linspace(
            1, self.final_survival_probability, block_count + 1, dtype=np.float32
        )
        survival_probabilities = iter(schedule[1:])
        stem_output = x
        feature_maps = []
        for stage_index, channel_counts in enumerate(self.block_channels):
            stage_input = x
            stage_stride = 1 if stage_index == 0 else 2
            shapes = _compute_block_shapes(x.shape[-1], channel_counts, stage_stride)
            for shape, block_indices in itertools.groupby(range(len(shapes)), shapes.__getitem__):
                names = [f"stage{stage_index}_unit{index}" for index in block_indices]
                probabilities = list(itertools.islice(survival_probabilities, len(names)))
                apply_block = functools.partial(self._apply_block, shape, stage_index)
                if self.may_loop and len(names) > _MAX_UNROLLED_BLOCKS:
                    scan_name = f"{names[0]}_onward"
                    x = builder.scan_in_scope(scan_name, apply_block, x, jnp.array(probabilities))
                    feature_maps.append(x)
                else:
                    for name, probability in zip(names, probabilities, strict=True):
                        x = builder.apply_in_scope(name, apply_block, x, probability)
                        feature_maps.append(x)
            if self.outer_shortcut is not None:
                x = self.outer_shortcut(builder, stage_input, x, stage_stride)
                feature_maps.append(x)
        if self.outer_shortcut is not None:
            total_stride = 2 ** (len(self.block_channels) - 1)
            feature_maps.append(self.outer_shortcut(builder, stem_output, x, total_stride))
        return feature_maps

    def compute_features(self, builder: LayerBuilder, x: jax.Array) -> jax.Array:
        """Apply all stages and global average pooling.

        A pre-activation network applies a final BatchNorm and ReLU before pooling.

        Args:
            builder: Creates the layers.
            x: The output of the stem, of shape (N, H, W, C).

        Returns:
            Features of shape (N, D), where D is the channel count of the last block.
        """
        x = self.compute_feature_maps(builder, x)[-1]
        if self.pre_activation:
            x = builder.apply_batch_norm_relu(x, name="norm")
        return apply_global_average_pool(x)

    def _apply_block(
        self,
        shape: _BlockShape,
        stage_index: int,
        builder: LayerBuilder,
        x: jax.Array,
        survival_probability: ArrayLike,
    ) -> jax.Array:
        block = BlockInputs(
            builder=builder,
            x=x,
            activated=builder.apply_batch_norm_relu(x) if self.pre_activation else x,
            channels=shape.channels,
            stride=shape.stride,
            stage_index=stage_index,
            survival_probability=survival_probability,
        )
        branch = self.branch(block)
        shortcut = self.shortcut(block)
        return self.merge(block, shortcut, branch)


def _compute_block_shapes(
    input_channels: int, channel_counts: Sequence[int], stage_stride: int
) -> list[_BlockShape]:
    """List the shapes of a stage's blocks, of which only the first is strided."""
    shapes = []
    for index, channels in enumerate(channel_counts):
        stride = stage_stride if index == 0 else 1
        shapes.append(_BlockShape(input_channels, channels, stride))
        input_channels = channels
    return shapes


def compute_blocks_per_stage(depth: int, layers_per_block: int, other_layer_count: int = 2) -> int:
    """Convert the depth of a three-stage network to its number of blocks per stage.

    Args:
        depth: The total number of weight layers.
        layers_per_block: The number of weight layers in one block.
        other_layer_count: The number of layers that `depth` counts outside the blocks.

    Returns:
        The positive integer n for which `depth == 3 * layers_per_block * n + other_layer_count`.

    Raises:
        UsageError: If there is no such n.
    """
    depth_step = STAGE_COUNT * layers_per_block
    block_count, remainder = divmod(depth - other_layer_count, depth_step)
    if remainder != 0 or block_count < 1:
        valid_depth = max(block_count, 1) * depth_step + other_layer_count
        raise UsageError(
            f"This model's depth must be {depth_step}n + {other_layer_count}, such as "
            f"{valid_depth} or {valid_depth + depth_step}, got {depth}."
        )
    return block_count
