"""PyTorch equivalents of the `seg_resnet` and `unet` models."""

import itertools
from collections.abc import Callable, Sequence

import torch
from pytorch_workloads import RescaleInput
from torch import nn

CLASS_COUNT = 5


def build_conv(
    in_channels: int, out_channels: int, kernel_size: int | tuple[int, int]
) -> nn.Module:
    """Build a convolution without bias that preserves the spatial size."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, padding="same", bias=False)


def build_conv_norm_relu(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
    """Build a convolution followed by BatchNorm and ReLU."""
    return nn.Sequential(
        build_conv(in_channels, out_channels, kernel_size),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class FactorizedBlock(nn.Module):
    """A residual block whose 7x7 convolutions are factorized into 1x7 and 7x1."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels:
            self.shortcut = build_conv(in_channels, out_channels, 1)
        self.residual = nn.Sequential(
            build_conv(in_channels, out_channels, (1, 7)),
            build_conv(out_channels, out_channels, (7, 1)),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            build_conv(out_channels, out_channels, (1, 7)),
            build_conv(out_channels, out_channels, (7, 1)),
            nn.BatchNorm2d(out_channels),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.residual(x) + self.shortcut(x)).relu_()


def build_seg_resnet() -> nn.Module:
    """Build `seg_resnet` with its default options."""
    widths = [16, 16, 16, 32, 32, 64, 64]
    return nn.Sequential(
        RescaleInput(),
        build_conv_norm_relu(3, 16, 7),
        *itertools.starmap(FactorizedBlock, itertools.pairwise(widths)),
        nn.Conv2d(64, 64, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(64, CLASS_COUNT, 1),
    )


def build_double_conv(in_channels: int, out_channels: int) -> nn.Module:
    """Build the two 3x3 convolutions of a U-Net stage."""
    return nn.Sequential(
        build_conv_norm_relu(in_channels, out_channels, 3),
        build_conv_norm_relu(out_channels, out_channels, 3),
    )


class UNetLevel(nn.Module):
    """One resolution of a U-Net, which contains all lower resolutions."""

    def __init__(self, in_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        width, *inner_widths = widths
        self.encoder = build_double_conv(in_channels, width)
        self.inner_levels = None
        if inner_widths:
            upsample = nn.ConvTranspose2d(inner_widths[0], width, 2, stride=2, bias=False)
            self.inner_levels = nn.Sequential(
                nn.MaxPool2d(2), UNetLevel(width, inner_widths), upsample
            )
            self.decoder = build_double_conv(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.encoder(x)
        if self.inner_levels is None:
            return x
        return self.decoder(torch.cat([x, self.inner_levels(x)], dim=1))


def build_unet() -> nn.Module:
    """Build `unet` with its default options."""
    levels = UNetLevel(3, widths=(32, 64, 128, 256, 512))
    return nn.Sequential(RescaleInput(), levels, nn.Conv2d(32, CLASS_COUNT, 1))


# The builder of each model, and the options that give the same network in icnjax.
MODELS: dict[str, tuple[Callable[[], nn.Module], dict[str, float]]] = {
    "seg_resnet": (build_seg_resnet, {}),
    "unet": (build_unet, {}),
}
