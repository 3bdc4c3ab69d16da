"""The zoo models without BatchNorm or residual connections."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from icnjax.errors import get_by_name
from icnjax.models.builder import LayerBuilder
from icnjax.models.layer_spec import (
    LayerSpec,
    SpecBackbone,
    SpecInterpreter,
    StagedSpecBackbone,
    apply_relu,
)

_VGG_STAGE_CHANNELS = (64, 128, 256, 512, 512)
_VGG_CONV_COUNTS_BY_DEPTH = {
    "11": (1, 1, 2, 2, 2),
    "13": (2, 2, 2, 2, 2),
    "16": (2, 2, 3, 3, 3),
    "19": (2, 2, 4, 4, 4),
}


class NetworkInNetwork(SpecBackbone):
    """Network in Network (2013): 1x1 convolutions after each spatial one, and global pooling.

    Lin, Chen and Yan (2013), "Network in Network".

    Attributes:
        dropout: The dropout rate after each of the first two stages.
    """

    dropout: float = 0.5

    activation = staticmethod(apply_relu)

    def build_specs(self) -> Sequence[LayerSpec]:
        """Describe the three stages.

        Returns:
            One specification per stage.
        """
        return [
            f"5x5 192 > 1x1 160 > 1x1 96 > maxpool/2 > dropout {self.dropout}",
            f"5x5 192 > 1x1 192 > 1x1 192 > avgpool/2 > dropout {self.dropout}",
            "3x3 192 > 1x1 192 > global_avgpool",
        ]


def _build_dense_layers(dropout: float) -> LayerSpec:
    return [f"dense 4096 > dropout {dropout}"] * 2


class Vgg(SpecBackbone):
    """VGG (2014): 3x3 convolutions and 2x2 max pooling, followed by two wide dense layers.

    Simonyan and Zisserman (2014), "Very Deep Convolutional Networks for Large-Scale Image
    Recognition".

    Attributes:
        depth: The number of weight layers: 11, 13, 16 or 19.
        dropout: The dropout rate after each hidden dense layer.
    """

    depth: int = 11
    dropout: float = 0.5

    activation = staticmethod(apply_relu)
    is_memory_bound = False

    def build_specs(self) -> Sequence[LayerSpec]:
        """Describe the five convolutional stages and the dense layers.

        Returns:
            One specification per stage, and one for the dense layers.

        Raises:
            UsageError: If `depth` is not 11, 13, 16 or 19.
        """
        conv_counts = get_by_name("depth of vgg", str(self.depth), _VGG_CONV_COUNTS_BY_DEPTH)
        stages = [
            [f"3x3 {channels}"] * conv_count + ["downsample"]
            for conv_count, channels in zip(conv_counts, _VGG_STAGE_CHANNELS, strict=True)
        ]
        return [*stages, _build_dense_layers(self.dropout)]


def _apply_prelu(builder: LayerBuilder, x: jax.Array) -> jax.Array:
    negative_slope = builder.create_constant_param("slope", 0.25, x.shape[-1:])
    return jnp.where(x > 0, x, negative_slope * x)


class PreluNet(StagedSpecBackbone):
    """PReLU-net, model A (2015): each channel learns the negative slope of its rectifier.

    He, Zhang, Ren and Sun (2015), "Delving Deep into Rectifiers: Surpassing Human-Level Performance
    on ImageNet Classification". Global average pooling replaces its spatial pyramid pooling.

    Attributes:
        dropout: The dropout rate after each hidden dense layer.
    """

    dropout: float = 0.5

    activation = staticmethod(_apply_prelu)
    is_memory_bound = False

    def build_specs(self) -> Sequence[LayerSpec]:
        """Describe the stem, three stages of five convolutions, and the dense layers.

        Returns:
            The specifications in the order of application.
        """
        stages = [
            ["downsample", *self.repeat_module(5, f"3x3 {channels}")]
            for channels in (256, 512, 512)
        ]
        return [
            f"7x7/{self.stem_stride} 96",
            *stages,
            "global_avgpool",
            _build_dense_layers(self.dropout),
        ]


def _build_fire_module(squeeze_channels: int, expand_channels: int) -> LayerSpec:
    return [f"1x1 {squeeze_channels}", (f"1x1 {expand_channels}", f"3x3 {expand_channels}")]


class SqueezeNet(StagedSpecBackbone):
    """SqueezeNet (2016): fire modules reduce the channel count before each 3x3 convolution.

    Version 1.0 of Iandola et al. (2016), "SqueezeNet: AlexNet-level accuracy with 50x fewer
    parameters and <0.5MB model size".

    Attributes:
        dropout: The dropout rate before global pooling.
    """

    dropout: float = 0.5

    activation = staticmethod(apply_relu)

    def build_specs(self) -> Sequence[LayerSpec]:
        """Describe the stem and the eight fire modules.

        Returns:
            The specifications in the order of application.
        """
        return [
            f"7x7/{self.stem_stride} 96 > maxpool/2",
            *self.truncate_stage(
                _build_fire_module(16, 64),
                _build_fire_module(16, 64),
                _build_fire_module(32, 128),
            ),
            "maxpool/2",
            *self.truncate_stage(
                _build_fire_module(32, 128),
                _build_fire_module(48, 192),
                _build_fire_module(48, 192),
                _build_fire_module(64, 256),
            ),
            "maxpool/2",
            _build_fire_module(64, 256),
            f"dropout {self.dropout} > global_avgpool",
        ]


def apply_highway_layer(interpreter: SpecInterpreter, x: jax.Array, gate_bias: float) -> jax.Array:
    """Interpolate between the input and a convolution of it, with a learned gate.

    Args:
        interpreter: Provides the layer builder.
        x: A feature map of shape (N, H, W, C).
        gate_bias: A constant that is added to the gate's logits.

    Returns:
        A feature map of the same shape.
    """
    channels = x.shape[-1]
    transformed = interpreter.builder.apply_conv(x, channels, use_bias=True)
    gate_logits = interpreter.builder.apply_conv(x, channels, use_bias=True)
    return x + nn.sigmoid(gate_logits + gate_bias) * (nn.relu(transformed) - x)


class Highway(StagedSpecBackbone):
    """Highway network (2015): a learned gate interpolates between each layer and its input.

    The 19-layer model of Srivastava, Greff and Schmidhuber (2015), "Training Very Deep Networks".

    Attributes:
        dropout: The dropout rate before each stage and before the head.
        gate_bias: A constant that is added to the gates' logits. A negative value makes each layer
            start close to the identity.
    """

    dropout: float = 0.2
    gate_bias: float = -2.0

    activation = staticmethod(apply_relu)

    def build_specs(self) -> Sequence[LayerSpec]:
        """Describe three stages, each of a plain convolution followed by highway layers.

        Returns:
            The specifications in the order of application.
        """
        highway_layer = functools.partial(apply_highway_layer, gate_bias=self.gate_bias)
        dropout = f"dropout {self.dropout}"
        return [
            f"{dropout} > 3x3/{self.stem_stride} 32",
            *self.repeat_module(4, highway_layer),
            f"downsample > {dropout} > 3x3 80",
            *self.repeat_module(5, highway_layer),
            f"downsample > {dropout} > 3x3 128",
            *self.repeat_module(5, highway_layer),
            f"1x1 100 > global_avgpool > {dropout}",
        ]
