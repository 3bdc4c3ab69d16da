"""Segmentation models: U-Net, SegNet and two fully convolutional ResNets."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from icnjax.errors import UsageError
from icnjax.models.layers import (
    Backbone,
    Conv,
    apply_batch_norm,
    apply_batch_norm_relu,
    rescale_to_symmetric_range,
)
from icnjax.ops.pooling import max_pool, max_pool_with_indices, max_unpool
from icnjax.ops.resizing import (
    convert_depth_to_space,
    convert_space_to_depth,
    pad_to_multiple,
    upsample_bilinear,
)

type BlockKernelSizes = Sequence[Sequence[tuple[int, int]]]
"""For each BatchNorm layer of a block, the kernel sizes of the convolutions that precede it."""


class SegmentationBackbone(Backbone):
    """A model that returns logits for each pixel. Subclasses implement `compute_feature_map`.

    Attributes:
        stride: The block size of a space-to-depth transform of the input. The logits are upsampled
            by the same factor, and the cost decreases by about `stride ** 2`.
    """

    stride: int = 1

    is_memory_bound = True

    def compute_feature_map(self, x: jax.Array, train: bool) -> jax.Array:
        """Create and apply all layers before the head.

        Args:
            x: The input after the space-to-depth transform, of shape (N, H, W, C) in [-1, 1].
            train: Whether BatchNorm uses the batch's statistics.

        Returns:
            A feature map of shape (N, H, W, D).

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError

    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Compute the input of the head.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1].
            train: Whether BatchNorm uses the batch's statistics.

        Returns:
            A feature map of shape (N, H / stride, W / stride, D).

        Raises:
            UsageError: If `stride` does not divide H and W.
        """
        height, width = images.shape[1:3]
        if height % self.stride != 0 or width % self.stride != 0:
            raise UsageError(
                f"The model's stride must divide the image width and height, got stride "
                f"{self.stride} for images of {width}x{height}."
            )
        x = rescale_to_symmetric_range(convert_space_to_depth(images, self.stride))
        return self.compute_feature_map(x, train)

    def head(self, features: jax.Array) -> jax.Array:
        """Apply the linear head at each position, and upsample the logits to the image size.

        Args:
            features: The output of `features`.

        Returns:
            Logits of shape (N, H, W, num_classes).
        """
        return upsample_bilinear(self.logits(features), self.stride)


def _apply_conv_stack(
    x: jax.Array, channel_counts: Sequence[int], name_prefix: str, precision: str, train: bool
) -> jax.Array:
    """Apply a 3x3 convolution, BatchNorm and ReLU for each channel count."""
    for index, channels in enumerate(channel_counts):
        conv = Conv(
            channels, (3, 3), use_bias=False, precision=precision, name=f"{name_prefix}_conv{index}"
        )
        x = apply_batch_norm_relu(conv(x), train, f"{name_prefix}_norm{index}")
    return x


class Unet(SegmentationBackbone):
    """U-Net (2015): an encoder and a decoder with a skip connection at each resolution.

    Ronneberger, Fischer and Brox (2015), "U-Net: Convolutional Networks for Biomedical Image
    Segmentation".

    Attributes:
        widths: The channel count of each level. Each level has half the previous resolution.
    """

    widths: Sequence[int] = (32, 64, 128, 256, 512)

    @nn.compact
    def compute_feature_map(self, x: jax.Array, train: bool) -> jax.Array:
        """Apply the encoder and the decoder.

        Args:
            x: An array of shape (N, H, W, C). It is padded internally, so H and W are arbitrary.
            train: Whether BatchNorm uses the batch's statistics.

        Returns:
            A feature map of shape (N, H, W, widths[0]).
        """
        height, width = x.shape[1:3]
        x = pad_to_multiple(x, 2 ** (len(self.widths) - 1))
        encoder_outputs = []
        for level, channels in enumerate(self.widths):
            if level > 0:
                x = max_pool(x)
            x = _apply_conv_stack(x, [channels] * 2, f"down{level}", self.precision, train)
            encoder_outputs.append(x)
        for level in reversed(range(len(self.widths) - 1)):
            channels = self.widths[level]
            # With depth-to-space, this is a transposed 2x2 convolution with stride 2.
            upsampling_conv = Conv(
                4 * channels,
                (1, 1),
                use_bias=False,
                precision=self.precision,
                name=f"enlarge{level}",
            )
            upsampled = convert_depth_to_space(upsampling_conv(x), 2)
            x = jnp.concatenate([encoder_outputs[level], upsampled], axis=-1)
            x = _apply_conv_stack(x, [channels] * 2, f"up{level}", self.precision, train)
        return x[:, :height, :width]


class SegNet(SegmentationBackbone):
    """SegNet (2015): the decoder upsamples by unpooling with the encoder's max pooling indices.

    Badrinarayanan, Kendall and Cipolla (2015), "SegNet: A Deep Convolutional Encoder-Decoder
    Architecture for Image Segmentation".

    Attributes:
        widths: The channel count of each level. Each level has half the previous resolution.
    """

    widths: Sequence[int] = (32, 64, 128, 256, 256)

    @nn.compact
    def compute_feature_map(self, x: jax.Array, train: bool) -> jax.Array:
        """Apply the encoder and the decoder.

        Args:
            x: An array of shape (N, H, W, C). It is padded internally, so H and W are arbitrary.
            train: Whether BatchNorm uses the batch's statistics.

        Returns:
            A feature map of shape (N, H, W, widths[0]).
        """
        height, width = x.shape[1:3]
        x = pad_to_multiple(x, 2 ** len(self.widths))
        # As in VGG-16, the first two levels have two convolutions, and the others have three.
        encoder_channels = [
            [channels] * (2 if level < 2 else 3) for level, channels in enumerate(self.widths)
        ]
        pooling_indices = []
        for level, channel_counts in enumerate(encoder_channels):
            x = _apply_conv_stack(x, channel_counts, f"down{level}", self.precision, train)
            x, indices = max_pool_with_indices(x)
            pooling_indices.append(indices)
        for level in reversed(range(len(self.widths))):
            # The last convolution of a level matches the channels of the next unpooling. At
            # level 0, the head replaces it.
            channel_counts = encoder_channels[level][1:]
            if level > 0:
                channel_counts.append(self.widths[level - 1])
            x = max_unpool(x, pooling_indices[level])
            x = _apply_conv_stack(x, channel_counts, f"up{level}", self.precision, train)
        return x[:, :height, :width]


class _ResidualBlock(nn.Module):
    """A residual block with stride 1, whose shortcut is projected if the channel count changes."""

    channels: int
    kernel_sizes: BlockKernelSizes
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        create_conv = functools.partial(
            Conv, self.channels, use_bias=False, precision=self.precision
        )
        residual = x
        for index, kernel_sizes in enumerate(self.kernel_sizes):
            if index > 0:
                residual = nn.relu(residual)
            for height, width in kernel_sizes:
                conv = create_conv((height, width), name=f"conv{index}_{height}x{width}")
                residual = conv(residual)
            residual = apply_batch_norm(residual, train, f"norm{index}")
        shortcut = x if x.shape == residual.shape else create_conv((1, 1), name="shortcut")(x)
        return nn.relu(residual + shortcut)


class FacadeResNet(SegmentationBackbone):
    """A fully convolutional ResNet for facade segmentation: blocks of four 3x3 convolutions.

    It follows an unpublished project report on Fashion-MNIST classification and facade
    segmentation.

    Attributes:
        widths: The channel count of each stage. No stage downsamples.
        units: The number of residual blocks per stage.
        block_kernel_sizes: Class constant: the convolutions of one block.
    """

    widths: Sequence[int] = (16, 32, 64)
    units: int = 2

    block_kernel_sizes: ClassVar[BlockKernelSizes] = [[(3, 3)]] * 4

    @nn.compact
    def compute_feature_map(self, x: jax.Array, train: bool) -> jax.Array:
        """Apply a 7x7 stem, the residual blocks and a 1x1 convolution.

        Args:
            x: An array of shape (N, H, W, C).
            train: Whether BatchNorm uses the batch's statistics.

        Returns:
            A feature map of shape (N, H, W, widths[-1]).
        """
        stem = Conv(self.widths[0], (7, 7), use_bias=False, precision=self.precision, name="stem")
        x = apply_batch_norm_relu(stem(x), train, "stem_norm")
        for stage_index, channels in enumerate(self.widths):
            for block_index in range(self.units):
                block = _ResidualBlock(
                    channels=channels,
                    kernel_sizes=self.block_kernel_sizes,
                    precision=self.precision,
                    name=f"stage{stage_index}_unit{block_index}",
                )
                x = block(x, train)
        return nn.relu(Conv(self.widths[-1], (1, 1), precision=self.precision, name="hidden")(x))


class SegResNet(FacadeResNet):
    """facade_resnet with two pairs of 1x7 and 7x1 convolutions per block, for rectangular shapes.

    It follows the same report as `FacadeResNet`.

    Attributes:
        block_kernel_sizes: Class constant: the convolutions of one block.
    """

    block_kernel_sizes: ClassVar[BlockKernelSizes] = [[(1, 7), (7, 1)]] * 2
