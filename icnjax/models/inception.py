"""The Inception family.

These forms are for small images: a stem downsamples only by `stem_stride`, and there are no
auxiliary heads.
"""

from collections.abc import Sequence

import flax.linen as nn
import jax

from icnjax.models.layer_spec import LayerSpec, SpecInterpreter, StagedSpecBackbone, apply_relu


def _build_v1_stem(stride: int) -> LayerSpec:
    return f"7x7/{stride} 64 > maxpool > 1x1 64 > 3x3 192 > maxpool"


def _build_v3_stem(stride: int) -> LayerSpec:
    return f"3x3/{stride} 32 > 3x3 32 > 3x3 64 > maxpool > 1x1 80 > 3x3 192 > maxpool"


def _build_googlenet_module(
    channels_1x1: int,
    reduced_3x3: int,
    channels_3x3: int,
    reduced_5x5: int,
    channels_5x5: int,
    pool_channels: int,
) -> LayerSpec:
    """Describe a module by its channel counts, in the column order of the paper's table."""
    return (
        f"1x1 {channels_1x1}",
        f"1x1 {reduced_3x3} > 3x3 {channels_3x3}",
        f"1x1 {reduced_5x5} > 5x5 {channels_5x5}",
        f"maxpool > 1x1 {pool_channels}",
    )


class GoogLeNet(StagedSpecBackbone):
    """GoogLeNet (2014): parallel kernels of several sizes, each after a 1x1 channel reduction.

    Szegedy et al. (2014), "Going Deeper with Convolutions".

    Attributes:
        dropout: The dropout rate before the head.
    """

    dropout: float = 0.4

    activation = staticmethod(apply_relu)

    def build_specs(self) -> Sequence[LayerSpec]:
        """Describe the stem and three stages of Inception modules.

        Returns:
            The specifications in the order of application.
        """
        return [
            _build_v1_stem(self.stem_stride),
            *self.truncate_stage(
                _build_googlenet_module(64, 96, 128, 16, 32, 32),
                _build_googlenet_module(128, 128, 192, 32, 96, 64),
            ),
            "maxpool/2",
            *self.truncate_stage(
                _build_googlenet_module(192, 96, 208, 16, 48, 64),
                _build_googlenet_module(160, 112, 224, 24, 64, 64),
                _build_googlenet_module(128, 128, 256, 24, 64, 64),
                _build_googlenet_module(112, 144, 288, 32, 64, 64),
                _build_googlenet_module(256, 160, 320, 32, 128, 128),
            ),
            "maxpool/2",
            *self.truncate_stage(
                _build_googlenet_module(256, 160, 320, 32, 128, 128),
                _build_googlenet_module(384, 192, 384, 48, 128, 128),
            ),
            f"global_avgpool > dropout {self.dropout}",
        ]


def _build_bn_module(
    channels_1x1: int,
    reduced_3x3: int,
    channels_3x3: int,
    reduced_double_3x3: int,
    channels_double_3x3: int,
    pool_channels: int,
    pooling: str = "avgpool",
) -> LayerSpec:
    """Describe a module by its channel counts, in the column order of the paper's table."""
    return (
        f"1x1 {channels_1x1}",
        f"1x1 {reduced_3x3} > 3x3 {channels_3x3}",
        f"1x1 {reduced_double_3x3} > 3x3 {channels_double_3x3} > 3x3 {channels_double_3x3}",
        f"{pooling} > 1x1 {pool_channels}",
    )


def _build_bn_reduction(
    reduced_3x3: int, channels_3x3: int, reduced_double_3x3: int, channels_double_3x3: int
) -> LayerSpec:
    """Describe a BN-Inception module with stride 2."""
    return (
        f"1x1 {reduced_3x3} > 3x3/2 {channels_3x3}",
        f"1x1 {reduced_double_3x3} > 3x3 {channels_double_3x3} > 3x3/2 {channels_double_3x3}",
        "maxpool/2",
    )


class BnInception(StagedSpecBackbone):
    """BN-Inception (2015): BatchNorm after every convolution, and two 3x3 kernels for each 5x5.

    Ioffe and Szegedy (2015), "Batch Normalization: Accelerating Deep Network Training by Reducing
    Internal Covariate Shift".
    """

    def build_specs(self) -> Sequence[LayerSpec]:
        """Describe the stem and three stages of Inception modules.

        Returns:
            The specifications in the order of application.
        """
        return [
            _build_v1_stem(self.stem_stride),
            *self.truncate_stage(
                _build_bn_module(64, 64, 64, 64, 96, 32),
                _build_bn_module(64, 64, 96, 64, 96, 64),
            ),
            _build_bn_reduction(128, 160, 64, 96),
            *self.truncate_stage(
                _build_bn_module(224, 64, 96, 96, 128, 128),
                _build_bn_module(192, 96, 128, 96, 128, 128),
                _build_bn_module(160, 128, 160, 128, 160, 128),
                _build_bn_module(96, 128, 192, 160, 192, 128),
            ),
            _build_bn_reduction(128, 192, 192, 256),
            *self.truncate_stage(
                _build_bn_module(352, 192, 320, 160, 224, 128),
                _build_bn_module(352, 192, 320, 192, 224, 128, pooling="maxpool"),
            ),
            "global_avgpool",
        ]


def _build_v3_module_a(channels_1x1: int, pool_channels: int) -> LayerSpec:
    """Describe a module with square kernels."""
    return (
        f"1x1 {channels_1x1}",
        "1x1 48 > 5x5 64",
        "1x1 64 > 3x3 96 > 3x3 96",
        f"avgpool > 1x1 {pool_channels}",
    )


def _build_v3_module_b(channels: int) -> LayerSpec:
    """Describe a module with factorized 7x7 kernels, whose inner layers have `channels`."""
    return (
        "1x1 192",
        f"1x1 {channels} > 1x7 {channels} > 7x1 192",
        f"1x1 {channels} > 7x1 {channels} > 1x7 {channels} > 7x1 {channels} > 1x7 192",
        "avgpool > 1x1 192",
    )


def _build_asymmetric_branches(channels: int) -> LayerSpec:
    """Describe a 1x3 and a 3x1 convolution in parallel."""
    return (f"1x3 {channels}", f"3x1 {channels}")


class InceptionV3(StagedSpecBackbone):
    """Inception-v3 (2015): large kernels are factorized into 1xN and Nx1 convolutions.

    Szegedy et al. (2015), "Rethinking the Inception Architecture for Computer Vision".

    Attributes:
        dropout: The dropout rate before the head.
    """

    dropout: float = 0.2

    def build_specs(self) -> Sequence[LayerSpec]:
        """Describe the stem and three stages, separated by reduction modules.

        Returns:
            The specifications in the order of application.
        """
        module_c = (
            "1x1 320",
            ["1x1 384", _build_asymmetric_branches(384)],
            ["1x1 448 > 3x3 384", _build_asymmetric_branches(384)],
            "avgpool > 1x1 192",
        )
        return [
            _build_v3_stem(self.stem_stride),
            *self.truncate_stage(
                _build_v3_module_a(channels_1x1=64, pool_channels=32),
                _build_v3_module_a(channels_1x1=64, pool_channels=64),
                _build_v3_module_a(channels_1x1=64, pool_channels=64),
            ),
            ("3x3/2 384", "1x1 64 > 3x3 96 > 3x3/2 96", "maxpool/2"),
            *self.truncate_stage(
                _build_v3_module_b(128),
                _build_v3_module_b(160),
                _build_v3_module_b(160),
                _build_v3_module_b(192),
            ),
            ("1x1 192 > 3x3/2 320", "1x1 192 > 1x7 192 > 7x1 192 > 3x3/2 192", "maxpool/2"),
            *self.repeat_module(2, module_c),
            f"global_avgpool > dropout {self.dropout}",
        ]


class InceptionV4(StagedSpecBackbone):
    """Inception-v4 (2016): a deeper, more uniform Inception whose stem also has branches.

    Szegedy et al. (2016), "Inception-v4, Inception-ResNet and the Impact of Residual Connections on
    Learning".

    Attributes:
        dropout: The dropout rate before the head.
    """

    dropout: float = 0.2

    def build_specs(self) -> Sequence[LayerSpec]:
        """Describe the stem and three stages, separated by reduction modules.

        Returns:
            The specifications in the order of application.
        """
        module_a = ("1x1 96", "1x1 64 > 3x3 96", "1x1 64 > 3x3 96 > 3x3 96", "avgpool > 1x1 96")
        module_b = (
            "1x1 384",
            "1x1 192 > 1x7 224 > 7x1 256",
            "1x1 192 > 7x1 192 > 1x7 224 > 7x1 224 > 1x7 256",
            "avgpool > 1x1 128",
        )
        module_c = (
            "1x1 256",
            ["1x1 384", _build_asymmetric_branches(256)],
            ["1x1 384 > 3x1 448 > 1x3 512", _build_asymmetric_branches(256)],
            "avgpool > 1x1 256",
        )
        return [
            [f"3x3/{self.stem_stride} 32 > 3x3 32 > 3x3 64", ("maxpool", "3x3 96")],
            ("1x1 64 > 3x3 96", "1x1 64 > 1x7 64 > 7x1 64 > 3x3 96"),
            ("3x3 192", "maxpool"),
            *self.repeat_module(4, module_a),
            ("3x3/2 384", "1x1 192 > 3x3 224 > 3x3/2 256", "maxpool/2"),
            *self.repeat_module(7, module_b),
            ("1x1 192 > 3x3/2 192", "1x1 256 > 1x7 256 > 7x1 320 > 3x3/2 320", "maxpool/2"),
            *self.repeat_module(3, module_c),
            f"global_avgpool > dropout {self.dropout}",
        ]


class InceptionResNetV2(StagedSpecBackbone):
    """Inception-ResNet-v2 (2016): each module's output is scaled down and added to its input.

    Szegedy et al. (2016), "Inception-v4, Inception-ResNet and the Impact of Residual Connections on
    Learning".

    Attributes:
        dropout: The dropout rate before the head.
        residual_scale: The factor of every module's residual.
    """

    dropout: float = 0.2
    residual_scale: float = 0.2

    def build_specs(self) -> Sequence[LayerSpec]:
        """Describe the stem and three stages of residual modules, separated by reduction modules.

        Returns:
            The specifications in the order of application.
        """

        def build_residual_module(*branches: str) -> LayerSpec:
            def apply_module(interpreter: SpecInterpreter, x: jax.Array) -> jax.Array:
                branch_outputs = interpreter.apply_spec(x, branches)
                residual = interpreter.builder.apply_conv(
                    branch_outputs, x.shape[-1], kernel_size=1, use_bias=True
                )
                return nn.relu(x + self.residual_scale * residual)

            return apply_module

        module_a = build_residual_module("1x1 32", "1x1 32 > 3x3 32", "1x1 32 > 3x3 48 > 3x3 64")
        module_b = build_residual_module("1x1 192", "1x1 128 > 1x7 160 > 7x1 192")
        module_c = build_residual_module("1x1 192", "1x1 192 > 1x3 224 > 3x1 256")
        return [
            _build_v3_stem(self.stem_stride),
            _build_v3_module_a(channels_1x1=96, pool_channels=64),
            *self.repeat_module(10, module_a),
            ("3x3/2 384", "1x1 256 > 3x3 256 > 3x3/2 384", "maxpool/2"),
            *self.repeat_module(20, module_b),
            (
                "1x1 256 > 3x3/2 384",
                "1x1 256 > 3x3/2 288",
                "1x1 256 > 3x3 288 > 3x3/2 320",
                "maxpool/2",
            ),
            *self.repeat_module(10, module_c),
            f"1x1 1536 > global_avgpool > dropout {self.dropout}",
        ]
