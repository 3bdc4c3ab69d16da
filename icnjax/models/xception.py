"""Xception, a residual network of depthwise separable convolutions."""

from collections.abc import Sequence

import flax.linen as nn
import jax

from icnjax.models.builder import scale_channel_count
from icnjax.models.layer_spec import LayerSpec, SpecInterpreter, StagedSpecBackbone
from icnjax.models.layers import apply_global_average_pool
from icnjax.ops.pooling import max_pool_3x3


def _apply_separable_conv(interpreter: SpecInterpreter, x: jax.Array, channels: int) -> jax.Array:
    """Apply a depthwise 3x3 convolution, a pointwise convolution and BatchNorm."""
    builder = interpreter.builder
    input_channels = x.shape[-1]
    x = builder.apply_conv(x, input_channels, groups=input_channels)
    x = builder.apply_conv(x, scale_channel_count(channels, interpreter.width), kernel_size=1)
    return builder.apply_batch_norm(x)


def _build_block(
    channel_counts: Sequence[int], *, project_shortcut: bool, stride: int = 1
) -> LayerSpec:
    """Describe a residual block with one separable convolution per channel count."""

    def apply_block(interpreter: SpecInterpreter, x: jax.Array) -> jax.Array:
        branch = x
        for channels in channel_counts:
            branch = _apply_separable_conv(interpreter, nn.relu(branch), channels)
        if stride > 1:
            branch = max_pool_3x3(branch, stride)
        if project_shortcut:
            x = interpreter.builder.apply_conv(x, branch.shape[-1], kernel_size=1, stride=stride)
            x = interpreter.builder.apply_batch_norm(x)
        return x + branch

    return apply_block


def _apply_final_layers(interpreter: SpecInterpreter, x: jax.Array) -> jax.Array:
    x = nn.relu(_apply_separable_conv(interpreter, x, 1536))
    x = nn.relu(_apply_separable_conv(interpreter, x, 2048))
    return apply_global_average_pool(x)


class Xception(StagedSpecBackbone):
    """Xception (2016): residual blocks of depthwise separable convolutions.

    Chollet (2016), "Xception: Deep Learning with Depthwise Separable Convolutions". In this form
    for small images, the first two blocks do not downsample.
    """

    def build_specs(self) -> Sequence[LayerSpec]:
        """Describe the entry, middle and exit flows.

        Returns:
            The specifications in the order of application.
        """
        return [
            f"3x3/{self.stem_stride} 32 > 3x3 64",
            _build_block((128, 128), project_shortcut=True),
            _build_block((256, 256), project_shortcut=True),
            _build_block((728, 728), project_shortcut=True, stride=2),
            *self.repeat_module(8, _build_block((728, 728, 728), project_shortcut=False)),
            _build_block((728, 1024), project_shortcut=True, stride=2),
            _apply_final_layers,
        ]
