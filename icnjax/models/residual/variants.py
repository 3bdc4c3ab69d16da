"""The residual networks, each defined by a stem and a `ResidualConfig`."""

import functools
import itertools
from collections.abc import Sequence

import flax.linen as nn
import jax

from icnjax.errors import get_by_name
from icnjax.models.builder import LayerBuilder, ZooBackbone, scale_channel_count
from icnjax.models.layers import Backbone, apply_global_average_pool, rescale_to_symmetric_range
from icnjax.models.residual import blocks
from icnjax.models.residual.base import (
    STAGE_COUNT,
    PathFunction,
    ResidualConfig,
    compute_blocks_per_stage,
)

_SHORTCUTS = {
    "subsample": blocks.apply_subsampling_shortcut,
    "average": blocks.apply_average_pool_shortcut,
    "project": blocks.apply_normalized_projection_shortcut,
}


class ResidualBackbone(ZooBackbone):
    """The base class of the zoo's residual networks. Subclasses implement `build_config`."""

    def apply_stem(self, builder: LayerBuilder, x: jax.Array) -> jax.Array:
        """Apply a 3x3 convolution with 16 channels at width 1, BatchNorm and ReLU.

        Args:
            builder: Creates the layers.
            x: Images of shape (N, H, W, C) in [-1, 1].

        Returns:
            The input of the first block.
        """
        return blocks.apply_activated_stem(builder, x, scale_channel_count(16, self.width))

    def build_config(self) -> ResidualConfig:
        """Describe the residual stages.

        Returns:
            The architecture after the stem.

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError

    def compute_block_channels(self, block_count: int, base_channels: int = 16) -> list[list[int]]:
        """Compute the channel counts of three stages, each twice as wide as the previous one.

        Args:
            block_count: The number of blocks per stage.
            base_channels: The channel count of the first stage at width 1.

        Returns:
            The output channel count of each block of each stage.
        """
        channels = scale_channel_count(base_channels, self.width)
        return [[channels * 2**stage_index] * block_count for stage_index in range(STAGE_COUNT)]

    def build_features(self, builder: LayerBuilder, x: jax.Array) -> jax.Array:
        """Apply the stem, the residual stages and global average pooling.

        Args:
            builder: Creates the layers.
            x: Images of shape (N, H, W, C) in [-1, 1].

        Returns:
            Features of shape (N, D).
        """
        config = self.build_config()
        return config.compute_features(builder, self.apply_stem(builder, x))


class ResNet(ResidualBackbone):
    """ResNet-110 (2015): each block learns a residual that is added to its input.

    He, Zhang, Ren and Sun (2015), "Deep Residual Learning for Image Recognition".

    Attributes:
        depth: The number of weight layers, 6n + 2.
        shortcut: How a shortcut changes shape: `subsample` or `average`, which zero-pad the
            channels, or `project`, a 1x1 convolution with BatchNorm.
    """

    depth: int = 110
    shortcut: str = "subsample"

    def build_config(self) -> ResidualConfig:
        """Describe three stages of basic blocks, with ReLU after each addition.

        Returns:
            The architecture after the stem.

        Raises:
            UsageError: If `depth` or `shortcut` is invalid.
        """
        shortcut = get_by_name("shortcut", self.shortcut, _SHORTCUTS)
        block_count = compute_blocks_per_stage(self.depth, layers_per_block=2)
        return ResidualConfig(
            block_channels=self.compute_block_channels(block_count),
            branch=blocks.apply_basic_branch,
            shortcut=shortcut,
            merge=blocks.merge_with_relu,
        )


class StochasticDepth(ResNet):
    """Stochastic depth (2016): a ResNet-110 whose branches are dropped at random in training.

    Huang et al. (2016), "Deep Networks with Stochastic Depth".

    Attributes:
        shortcut: How a shortcut changes shape, as in `ResNet`.
        survival: The survival probability of the last block. It decreases linearly from 1.
    """

    shortcut: str = "average"
    survival: float = 0.5

    def build_config(self) -> ResidualConfig:
        """Describe the stages of `ResNet` with stochastic depth.

        Returns:
            The architecture after the stem.

        Raises:
            UsageError: If `depth` or `shortcut` is invalid.
        """
        config = super().build_config()
        return config._replace(
            merge=blocks.merge_with_stochastic_depth_relu, final_survival_probability=self.survival
        )


class WeightedResNet(ResNet):
    """Weighted residuals (2016): 1,190 layers, with a learned scalar weight on each branch.

    Shen and Zeng (2016), "Weighted Residuals for Very Deep Networks".

    Attributes:
        depth: The number of weight layers, 6n + 2.
    """

    depth: int = 1190

    def build_config(self) -> ResidualConfig:
        """Describe the stages of `ResNet` with weighted branches.

        Returns:
            The architecture after the stem.

        Raises:
            UsageError: If `depth` or `shortcut` is invalid.
        """
        return super().build_config()._replace(merge=blocks.merge_with_learned_weight)


class IdentityMappingResNet(ResidualBackbone):
    """Pre-activation ResNet-164 (2016): BatchNorm and ReLU precede each convolution.

    He, Zhang, Ren and Sun (2016), "Identity Mappings in Deep Residual Networks".

    Attributes:
        depth: The number of weight layers: 9n + 2, or 6n + 2 without `bottleneck`.
        bottleneck: Whether to use bottleneck blocks instead of two 3x3 convolutions.
    """

    depth: int = 164
    bottleneck: bool = True

    def apply_stem(self, builder: LayerBuilder, x: jax.Array) -> jax.Array:
        """Apply a 3x3 convolution with 16 channels at width 1.

        Args:
            builder: Creates the layers.
            x: Images of shape (N, H, W, C) in [-1, 1].

        Returns:
            The input of the first block.
        """
        return blocks.apply_linear_stem(builder, x, scale_channel_count(16, self.width))

    def build_config(self) -> ResidualConfig:
        """Describe three stages of pre-activation blocks.

        Returns:
            The architecture after the stem.

        Raises:
            UsageError: If `depth` does not have the required form.
        """
        branch: PathFunction
        if self.bottleneck:
            block_count = compute_blocks_per_stage(self.depth, layers_per_block=3)
            block_channels = self.compute_block_channels(block_count, base_channels=64)
            branch = blocks.apply_pre_activation_bottleneck_branch
        else:
            block_count = compute_blocks_per_stage(self.depth, layers_per_block=2)
            block_channels = self.compute_block_channels(block_count)
            branch = blocks.apply_pre_activation_branch
        return ResidualConfig(
            block_channels=block_channels,
            branch=branch,
            shortcut=blocks.apply_projection_shortcut,
            merge=blocks.merge_by_addition,
            pre_activation=True,
        )


class Swapout(IdentityMappingResNet):
    """Swapout (2016): every element of a block's shortcut and branch is dropped at random.

    Singh, Hoiem and Forsyth (2016), "Swapout: Learning an Ensemble of Deep Architectures".

    Attributes:
        depth: The number of weight layers: 6n + 2, or 9n + 2 with `bottleneck`.
        width: A multiplier of every layer's channel count.
        bottleneck: Whether to use bottleneck blocks instead of two 3x3 convolutions.
        survival: The survival probability of the last block. It decreases linearly from 1.
    """

    depth: int = 32
    width: float = 4.0
    bottleneck: bool = False
    survival: float = 0.5

    can_sample = True

    def build_config(self) -> ResidualConfig:
        """Describe the stages of `IdentityMappingResNet` with Swapout.

        Returns:
            The architecture after the stem.

        Raises:
            UsageError: If `depth` does not have the required form.
        """
        config = super().build_config()
        return config._replace(
            merge=blocks.merge_with_swapout, final_survival_probability=self.survival
        )


class WideResNet(ResidualBackbone):
    """WRN-28-10 (2016): a shallow pre-activation ResNet with ten times the channels.

    Zagoruyko and Komodakis (2016), "Wide Residual Networks".

    Attributes:
        depth: The number of weight layers, 6n + 4.
        width: The widening factor. It does not apply to the stem.
        dropout: The dropout rate between the two convolutions of a block.
    """

    depth: int = 28
    width: float = 10.0
    dropout: float = 0.0

    def apply_stem(self, builder: LayerBuilder, x: jax.Array) -> jax.Array:
        """Apply a 3x3 convolution with 16 channels at any width.

        Args:
            builder: Creates the layers.
            x: Images of shape (N, H, W, C) in [-1, 1].

        Returns:
            The input of the first block.
        """
        return blocks.apply_linear_stem(builder, x, 16)

    def build_config(self) -> ResidualConfig:
        """Describe three stages of pre-activation blocks with dropout.

        Returns:
            The architecture after the stem.

        Raises:
            UsageError: If `depth` does not have the required form.
        """
        block_count = compute_blocks_per_stage(self.depth, layers_per_block=2, other_layer_count=4)
        return ResidualConfig(
            block_channels=self.compute_block_channels(block_count),
            branch=functools.partial(blocks.apply_pre_activation_branch, dropout=self.dropout),
            shortcut=blocks.apply_projection_shortcut,
            merge=blocks.merge_by_addition,
            pre_activation=True,
        )


class ResNetOfResNets(WideResNet):
    """RoR-3 (2016): WRN-40-2 with stochastic depth and shortcuts across its stages.

    Zhang et al. (2016), "Residual Networks of Residual Networks: Multilevel Residual Networks".

    Attributes:
        depth: The number of weight layers, 6n + 4.
        width: The widening factor. It does not apply to the stem.
        survival: The survival probability of the last block. It decreases linearly from 1.
    """

    depth: int = 40
    width: float = 2.0
    survival: float = 0.5

    def build_config(self) -> ResidualConfig:
        """Describe the stages of `WideResNet` with stochastic depth and outer shortcuts.

        Returns:
            The architecture after the stem.

        Raises:
            UsageError: If `depth` does not have the required form.
        """
        config = super().build_config()
        return config._replace(
            merge=blocks.merge_with_stochastic_depth,
            final_survival_probability=self.survival,
            outer_shortcut=blocks.add_outer_projection,
        )


class ResNetInResNet(ResidualBackbone):
    """ResNet in ResNet (2016): two streams exchange features, and only one has a shortcut.

    The wide 18-layer model of Targ, Almeida and Lyman (2016), "Resnet in Resnet: Generalizing
    Residual Architectures".

    Attributes:
        stage_layers: The number of layers in each stage.
    """

    stage_layers: Sequence[int] = (4, 6, 6)

    def apply_stem(self, builder: LayerBuilder, x: jax.Array) -> jax.Array:
        """Apply a 3x3 convolution with 48 channels per stream at width 1, BatchNorm and ReLU.

        Args:
            builder: Creates the layers.
            x: Images of shape (N, H, W, C) in [-1, 1].

        Returns:
            The input of the first block.
        """
        return blocks.apply_activated_stem(builder, x, 2 * scale_channel_count(48, self.width))

    def build_config(self) -> ResidualConfig:
        """Describe stages of dual-stream layers.

        Returns:
            The architecture after the stem.
        """
        channels = 2 * scale_channel_count(48, self.width)
        return ResidualConfig(
            block_channels=[
                [channels * 2**stage_index] * layer_count
                for stage_index, layer_count in enumerate(self.stage_layers)
            ],
            branch=blocks.apply_dual_stream_branch,
            shortcut=blocks.apply_dual_stream_shortcut,
            merge=blocks.merge_with_batch_norm_relu,
        )


class ResNeXt(ResidualBackbone):
    """ResNeXt-29, 8x64d (2016): bottleneck blocks with grouped convolutions.

    Xie et al. (2016), "Aggregated Residual Transformations for Deep Neural Networks".

    Attributes:
        depth: The number of weight layers, 9n + 2.
        cardinality: The number of groups.
        group_width: The number of channels per group in the first stage. `width` does not scale it.
    """

    depth: int = 29
    cardinality: int = 8
    group_width: int = 64

    def apply_stem(self, builder: LayerBuilder, x: jax.Array) -> jax.Array:
        """Apply a 3x3 convolution with 64 channels at width 1, BatchNorm and ReLU.

        Args:
            builder: Creates the layers.
            x: Images of shape (N, H, W, C) in [-1, 1].

        Returns:
            The input of the first block.
        """
        return blocks.apply_activated_stem(builder, x, scale_channel_count(64, self.width))

    def build_config(self) -> ResidualConfig:
        """Describe three stages of grouped bottleneck blocks.

        Returns:
            The architecture after the stem.

        Raises:
            UsageError: If `depth` does not have the required form.
        """
        block_count = compute_blocks_per_stage(self.depth, layers_per_block=3)
        return ResidualConfig(
            block_channels=self.compute_block_channels(block_count, base_channels=256),
            branch=functools.partial(
                blocks.apply_grouped_branch,
                cardinality=self.cardinality,
                group_width=self.group_width,
            ),
            shortcut=blocks.apply_normalized_projection_shortcut,
            merge=blocks.merge_with_relu,
        )


class PyramidNet(ResidualBackbone):
    """PyramidNet-110 (2016): the channel count increases linearly with depth, by 270 in total.

    Han, Kim and Kim (2016), "Deep Pyramidal Residual Networks".

    Attributes:
        depth: The number of weight layers, 6n + 2.
        widening: The total number of channels that the blocks add at width 1 (the paper's alpha).
    """

    depth: int = 110
    widening: int = 270

    def apply_stem(self, builder: LayerBuilder, x: jax.Array) -> jax.Array:
        """Apply a 3x3 convolution with 16 channels at width 1, and BatchNorm.

        Args:
            builder: Creates the layers.
            x: Images of shape (N, H, W, C) in [-1, 1].

        Returns:
            The input of the first block.
        """
        x = blocks.apply_linear_stem(builder, x, scale_channel_count(16, self.width))
        return builder.apply_batch_norm(x, name="stem_norm")

    def build_config(self) -> ResidualConfig:
        """Describe three stages of blocks whose channel counts increase linearly.

        Returns:
            The architecture after the stem.

        Raises:
            UsageError: If `depth` does not have the required form.
        """
        blocks_per_stage = compute_blocks_per_stage(self.depth, layers_per_block=2)
        block_count = STAGE_COUNT * blocks_per_stage
        stem_channels = scale_channel_count(16, self.width)
        added_channels = self.widening * self.width
        channel_counts = [
            round(stem_channels + added_channels * block_number / block_count)
            for block_number in range(1, block_count + 1)
        ]
        return ResidualConfig(
            block_channels=list(itertools.batched(channel_counts, blocks_per_stage, strict=True)),
            branch=blocks.apply_pyramid_branch,
            shortcut=blocks.apply_average_pool_shortcut,
            merge=blocks.merge_by_addition,
        )

    def build_features(self, builder: LayerBuilder, x: jax.Array) -> jax.Array:
        """Apply the stem, the residual stages, BatchNorm, ReLU and global average pooling.

        Args:
            builder: Creates the layers.
            x: Images of shape (N, H, W, C) in [-1, 1].

        Returns:
            Features of shape (N, D).
        """
        x = self.apply_stem(builder, x)
        x = self.build_config().compute_feature_maps(builder, x)[-1]
        return apply_global_average_pool(builder.apply_batch_norm_relu(x, name="norm"))


class PyramidSepDrop(PyramidNet):
    """PyramidSepDrop (2016): a block's existing and added channels are dropped independently.

    Yamada, Iwamura and Kise (2016), "Deep Pyramidal Residual Networks with Separated Stochastic
    Depth".

    Attributes:
        survival: The survival probability of the last block. It decreases linearly from 1.
    """

    survival: float = 0.5

    def build_config(self) -> ResidualConfig:
        """Describe the stages of `PyramidNet` with separated stochastic depth.

        Returns:
            The architecture after the stem.

        Raises:
            UsageError: If `depth` does not have the required form.
        """
        config = super().build_config()
        return config._replace(
            merge=blocks.merge_with_separated_stochastic_depth,
            final_survival_probability=self.survival,
        )


class PreActivationResNet(Backbone):
    """The pre-activation ResNet-32 of the ICN paper's CIFAR-10 and SVHN experiments.

    The blocks are those of He, Zhang, Ren and Sun (2016), "Identity Mappings in Deep Residual
    Networks". The experiments are in Jin, Lazarow and Tu (2017), "Introspective Classification with
    Convolutional Nets".

    Attributes:
        widths: The channel count of each stage.
        units: The number of residual blocks per stage.
    """

    widths: Sequence[int] = (16, 32, 64)
    units: int = 5

    is_memory_bound = True

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Apply the stem, the residual stages and global average pooling.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1].
            train: Whether BatchNorm uses the batch's statistics.

        Returns:
            Features of shape (N, widths[-1]).
        """
        config = ResidualConfig(
            block_channels=[[channels] * self.units for channels in self.widths],
            branch=blocks.apply_pre_activation_branch,
            shortcut=blocks.apply_subsampling_shortcut,
            merge=blocks.merge_by_addition,
            pre_activation=True,
            # Format 1 stores this model's variables per block, for any value of `units`.
            may_loop=False,
        )
        builder = LayerBuilder(self, self.precision, train)
        x = blocks.apply_linear_stem(builder, rescale_to_symmetric_range(images), self.widths[0])
        return config.compute_features(builder, x)


def make_resnet18_config(stage_channels: Sequence[int], blocks_per_stage: int) -> ResidualConfig:
    """Describe the stages of ResNet-18: basic blocks with projection shortcuts.

    Args:
        stage_channels: The channel count of each stage.
        blocks_per_stage: The number of residual blocks per stage.

    Returns:
        The architecture after the stem.
    """
    return ResidualConfig(
        block_channels=[[channels] * blocks_per_stage for channels in stage_channels],
        branch=blocks.apply_basic_branch,
        shortcut=blocks.apply_normalized_projection_shortcut,
        merge=blocks.merge_with_relu,
        # Format 1 and the pretrained weight files store variables per block, and the pretrained
        # model uses the output of every block.
        may_loop=False,
    )


class ResNet18(Backbone):
    """ResNet-18 for small images, with dropout, as in the SCNN paper's CIFAR-10 experiments.

    The model is from He, Zhang, Ren and Sun (2015), "Deep Residual Learning for Image Recognition".
    The experiments are in Saberi and Faghih (2020), "Self-Competitive Neural Networks".

    Attributes:
        widths: The channel count of each stage.
        units: The number of residual blocks per stage.
        dropout: The dropout rate of the pooled features.
    """

    widths: Sequence[int] = (64, 128, 256, 512)
    units: int = 2
    dropout: float = 0.2

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Apply a 3x3 stem, the residual stages, global average pooling and dropout.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1].
            train: Whether to use batch statistics and dropout.

        Returns:
            Features of shape (N, widths[-1]).
        """
        builder = LayerBuilder(self, self.precision, train)
        x = blocks.apply_activated_stem(builder, rescale_to_symmetric_range(images), self.widths[0])
        features = make_resnet18_config(self.widths, self.units).compute_features(builder, x)
        return builder.apply_dropout(features, self.dropout)
