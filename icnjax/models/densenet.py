"""DenseNet, in its basic form and with bottlenecks and compression (DenseNet-BC)."""

import jax

from icnjax.models.builder import LayerBuilder, ZooBackbone, scale_channel_count
from icnjax.models.layers import apply_global_average_pool
from icnjax.models.residual.base import STAGE_COUNT, compute_blocks_per_stage
from icnjax.ops.features import append_channels
from icnjax.ops.pooling import average_pool


class DenseNet(ZooBackbone):
    """DenseNet (2016): each layer concatenates a few new channels to all earlier ones.

    Huang, Liu and Weinberger (2016), "Densely Connected Convolutional Networks".

    Attributes:
        depth: The number of weight layers: 3n + 4, or 6n + 4 with `bottleneck`.
        growth: The growth rate: the number of channels that each layer adds at width 1.
        bottleneck: Whether to build DenseNet-BC, which has a 1x1 convolution before each 3x3 one
            and halves the channel count between dense blocks.
    """

    depth: int = 40
    growth: int = 12
    bottleneck: bool = False

    def build_features(self, builder: LayerBuilder, x: jax.Array) -> jax.Array:
        """Apply the stem and three dense blocks, with transition layers between them.

        Args:
            builder: Creates the layers.
            x: Images of shape (N, H, W, C) in [-1, 1].

        Returns:
            Features of shape (N, D).

        Raises:
            UsageError: If `depth` does not have the required form.
        """
        growth_rate = scale_channel_count(self.growth, self.width)
        layers_per_block = compute_blocks_per_stage(
            self.depth, layers_per_block=2 if self.bottleneck else 1, other_layer_count=4
        )

        def apply_dense_layer(builder: LayerBuilder, x: jax.Array) -> jax.Array:
            new_features = builder.apply_batch_norm_relu(x)
            if self.bottleneck:
                new_features = builder.apply_conv_norm_relu(
                    new_features, 4 * growth_rate, kernel_size=1
                )
            return append_channels(x, builder.apply_conv(new_features, growth_rate))

        def apply_transition(builder: LayerBuilder, x: jax.Array) -> jax.Array:
            channels = x.shape[-1] // 2 if self.bottleneck else x.shape[-1]
            # The paper pools after the convolution. Both are linear, so pooling first gives the
            # same result at a lower cost.
            x = average_pool(builder.apply_batch_norm_relu(x))
            return builder.apply_conv(x, channels, kernel_size=1)

        stem_channels = 2 * growth_rate if self.bottleneck else scale_channel_count(16, self.width)
        x = builder.apply_conv(x, stem_channels, name="stem")
        for block_index in range(STAGE_COUNT):
            if block_index > 0:
                x = builder.apply_in_scope(f"transition{block_index}", apply_transition, x)
            for layer_index in range(layers_per_block):
                name = f"block{block_index}_layer{layer_index}"
                x = builder.apply_in_scope(name, apply_dense_layer, x)
        return apply_global_average_pool(builder.apply_batch_norm_relu(x, name="norm"))
