"""PyTorch equivalents of six networks of the model zoo, each from a different family."""

import itertools
from collections.abc import Callable, Sequence

import torch
from pytorch_workloads import RescaleInput
from torch import nn
from torch.nn import functional

CLASS_COUNT = 10


def build_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, groups: int = 1
) -> nn.Module:
    """Build a padded convolution without bias."""
    padding = kernel_size // 2
    return nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False
    )


def build_norm_relu(channels: int) -> nn.Module:
    """Build BatchNorm followed by ReLU."""
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def build_conv_norm_relu(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, groups: int = 1
) -> nn.Module:
    """Build a convolution followed by BatchNorm and ReLU."""
    conv = build_conv(in_channels, out_channels, kernel_size, stride, groups)
    return nn.Sequential(conv, build_norm_relu(out_channels))


def build_projection(in_channels: int, out_channels: int, stride: int) -> list[nn.Module]:
    """Build a projection shortcut: a 1x1 convolution and BatchNorm."""
    return [build_conv(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels)]


def build_classifier(layers: Sequence[nn.Module], feature_count: int) -> nn.Module:
    """Add input rescaling, global average pooling and a linear head to `layers`."""
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(feature_count, CLASS_COUNT)]
    return nn.Sequential(RescaleInput(), *layers, *head)


class ParallelBranches(nn.Module):
    """Applies each branch to the input and merges the outputs. An empty branch is the identity."""

    def __init__(self, merge: Callable[..., torch.Tensor], *branches: Sequence[nn.Module]) -> None:
        super().__init__()
        self.merge = merge
        self.branches = nn.ModuleList(nn.Sequential(*layers) for layers in branches)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.merge(*(branch(x) for branch in self.branches))


def concatenate_channels(*feature_maps: torch.Tensor) -> torch.Tensor:
    """Concatenate NCHW feature maps along the channel axis."""
    return torch.cat(feature_maps, dim=1)


def build_densenet() -> nn.Module:
    """Build DenseNet-40 with a growth rate of 12."""
    width, growth_rate = 16, 12
    layers = [build_conv(3, width)]
    for block_index in range(3):
        if block_index > 0:
            layers += [build_norm_relu(width), nn.AvgPool2d(2), build_conv(width, width, 1)]
        for _ in range(12):
            branch = [build_norm_relu(width), build_conv(width, growth_rate)]
            layers.append(ParallelBranches(concatenate_channels, [], branch))
            width += growth_rate
    return build_classifier([*layers, build_norm_relu(width)], feature_count=width)


def build_resnext() -> nn.Module:
    """Build ResNeXt-29 (32x4d)."""
    layers = [build_conv_norm_relu(3, 64)]
    widths = [64, 256, 256, 256, 512, 512, 512, 1024, 1024, 1024]
    for in_channels, out_channels in itertools.pairwise(widths):
        inner_channels = out_channels // 2
        stride = 2 if out_channels == 2 * in_channels else 1
        branch = [
            build_conv_norm_relu(in_channels, inner_channels, 1),
            build_conv_norm_relu(inner_channels, inner_channels, stride=stride, groups=32),
            build_conv(inner_channels, out_channels, 1),
            nn.BatchNorm2d(out_channels),
        ]
        shortcut = []
        if in_channels != out_channels:
            shortcut = build_projection(in_channels, out_channels, stride)
        layers += [ParallelBranches(torch.add, shortcut, branch), nn.ReLU(inplace=True)]
    return build_classifier(layers, feature_count=1024)


def build_separable_conv(in_channels: int, out_channels: int) -> nn.Module:
    """Build a depthwise convolution, a pointwise convolution and BatchNorm."""
    return nn.Sequential(
        build_conv(in_channels, in_channels, groups=in_channels),
        build_conv(in_channels, out_channels, 1),
        nn.BatchNorm2d(out_channels),
    )


def build_xception_block(*widths: int, stride: int = 1) -> nn.Module:
    """Build a residual block with a separable convolution between consecutive `widths`."""
    branch: list[nn.Module] = []
    for in_channels, out_channels in itertools.pairwise(widths):
        branch += [nn.ReLU(), build_separable_conv(in_channels, out_channels)]
    if stride > 1:
        branch.append(nn.MaxPool2d(3, stride=2, padding=1))
    shortcut = []
    if widths[0] != widths[-1]:
        shortcut = build_projection(widths[0], widths[-1], stride)
    return ParallelBranches(torch.add, shortcut, branch)


def build_xception() -> nn.Module:
    """Build Xception at half width, with two middle-flow blocks."""
    layers = [
        build_conv_norm_relu(3, 16),
        build_conv_norm_relu(16, 32),
        build_xception_block(32, 64, 64),
        build_xception_block(64, 128, 128),
        build_xception_block(128, 364, 364, stride=2),
        build_xception_block(364, 364, 364, 364),
        build_xception_block(364, 364, 364, 364),
        build_xception_block(364, 364, 512, stride=2),
        build_separable_conv(512, 768),
        nn.ReLU(inplace=True),
        build_separable_conv(768, 1024),
        nn.ReLU(inplace=True),
    ]
    return build_classifier(layers, feature_count=1024)


def build_inception_conv_branches(
    in_channels: int, single: tuple[int, int], double: tuple[int, int], stride: int
) -> list[list[nn.Module]]:
    """Build the branches with one and two 3x3 convolutions, from (reduced, output) widths."""
    single_reduced, single_output = single
    double_reduced, double_output = double
    return [
        [
            build_conv_norm_relu(in_channels, single_reduced, 1),
            build_conv_norm_relu(single_reduced, single_output, stride=stride),
        ],
        [
            build_conv_norm_relu(in_channels, double_reduced, 1),
            build_conv_norm_relu(double_reduced, double_output),
            build_conv_norm_relu(double_output, double_output, stride=stride),
        ],
    ]


def build_inception_block(
    in_channels: int, *, pointwise: int, single: tuple[int, int], double: tuple[int, int], pool: int
) -> nn.Module:
    """Build an Inception block from the widths of its four branches."""
    return ParallelBranches(
        concatenate_channels,
        [build_conv_norm_relu(in_channels, pointwise, 1)],
        *build_inception_conv_branches(in_channels, single, double, stride=1),
        [nn.AvgPool2d(3, stride=1, padding=1), build_conv_norm_relu(in_channels, pool, 1)],
    )


def build_reduction_block(
    in_channels: int, *, single: tuple[int, int], double: tuple[int, int]
) -> nn.Module:
    """Build an Inception block of stride 2, which has no pointwise branch or pool projection."""
    return ParallelBranches(
        concatenate_channels,
        *build_inception_conv_branches(in_channels, single, double, stride=2),
        [nn.MaxPool2d(3, stride=2, padding=1)],
    )


def build_bn_inception() -> nn.Module:
    """Build BN-Inception with one block for each resolution."""
    layers = [
        build_conv_norm_relu(3, 64, 7, stride=2),
        nn.MaxPool2d(3, stride=1, padding=1),
        build_conv_norm_relu(64, 64, 1),
        build_conv_norm_relu(64, 192),
        nn.MaxPool2d(3, stride=1, padding=1),
        build_inception_block(192, pointwise=64, single=(64, 64), double=(64, 96), pool=32),
        build_reduction_block(256, single=(128, 160), double=(64, 96)),
        build_inception_block(512, pointwise=224, single=(64, 96), double=(96, 128), pool=128),
        build_reduction_block(576, single=(128, 192), double=(192, 256)),
        build_inception_block(1024, pointwise=352, single=(192, 320), double=(160, 224), pool=128),
    ]
    return build_classifier(layers, feature_count=1024)


def build_wide_resnet() -> nn.Module:
    """Build WRN-16-4."""
    layers = [build_conv(3, 16)]
    for in_channels, out_channels in itertools.pairwise([16, 64, 64, 128, 128, 256, 256]):
        stride = 2 if out_channels == 2 * in_channels else 1
        preactivation = build_norm_relu(in_channels)
        branch = [
            build_conv_norm_relu(in_channels, out_channels, stride=stride),
            build_conv(out_channels, out_channels),
        ]
        if in_channels == out_channels:
            layers.append(ParallelBranches(torch.add, [], [preactivation, *branch]))
        else:
            shortcut = [build_conv(in_channels, out_channels, 1, stride)]
            layers += [preactivation, ParallelBranches(torch.add, shortcut, branch)]
    return build_classifier([*layers, build_norm_relu(256)], feature_count=256)


def build_pyramidnet() -> nn.Module:
    """Build PyramidNet-26, which widens from 16 to 100 channels."""
    width_step = 7

    def add_zero_padded(shortcut: torch.Tensor, branch: torch.Tensor) -> torch.Tensor:
        return branch + functional.pad(shortcut, (0, 0, 0, 0, 0, width_step))

    layers = [build_conv(3, 16), nn.BatchNorm2d(16)]
    for block_index, in_channels in enumerate(range(16, 100, width_step)):
        out_channels = in_channels + width_step
        stride = 2 if block_index in (4, 8) else 1
        branch = [
            nn.BatchNorm2d(in_channels),
            build_conv_norm_relu(in_channels, out_channels, stride=stride),
            build_conv(out_channels, out_channels),
            nn.BatchNorm2d(out_channels),
        ]
        shortcut = [nn.AvgPool2d(2)] if stride > 1 else []
        layers.append(ParallelBranches(add_zero_padded, shortcut, branch))
    return build_classifier([*layers, build_norm_relu(100)], feature_count=100)


# The builder of each model, and the options that give the same network in icnjax.
MODELS: dict[str, tuple[Callable[[], nn.Module], dict[str, float]]] = {
    "densenet": (build_densenet, {}),
    "resnext": (build_resnext, {"cardinality": 32, "group_width": 4}),
    "xception": (build_xception, {"width": 0.5, "repeats": 2}),
    "bn_inception": (build_bn_inception, {"repeats": 1, "stem_stride": 2}),
    "wide_resnet": (build_wide_resnet, {"depth": 16, "width": 4.0}),
    "pyramidnet": (build_pyramidnet, {"depth": 26, "widening": 84}),
}
