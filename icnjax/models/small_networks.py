"""Small sequential classifiers: those of the ICN, SCNN and CNN-AIS papers, and baselines."""

import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from icnjax.models.layers import (
    Backbone,
    Conv,
    Dense,
    apply_batch_norm,
    apply_batch_norm_relu,
    apply_global_average_pool,
    downsample_feature_map,
    rescale_to_symmetric_range,
)


class IcnCnn(Backbone):
    """The ICN paper's MNIST network: 5x5 convolutions with stride 2 and leaky ReLU.

    Jin, Lazarow and Tu (2017), "Introspective Classification with Convolutional Nets", section 4.1.

    Attributes:
        widths: The output channel count of each convolution.
    """

    widths: Sequence[int] = (64, 128, 256, 512)

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Apply the convolutions and flatten the last feature map.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1].
            train: Unused, because the model is the same in training and evaluation.

        Returns:
            Features of shape (N, D), where D depends on the image size.
        """
        x = rescale_to_symmetric_range(images)
        for index, channels in enumerate(self.widths):
            conv = Conv(channels, (5, 5), stride=2, precision=self.precision, name=f"conv{index}")
            x = nn.leaky_relu(conv(x), negative_slope=0.2)
        return lax.collapse(x, 1)


class Mlp(Backbone):
    """A multilayer perceptron with leaky ReLU, for the 2-D toy dataset.

    Attributes:
        widths: The size of each hidden layer.
    """

    widths: Sequence[int] = (64, 64, 64)

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Flatten the images and apply the hidden layers.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1].
            train: Unused, because the model is the same in training and evaluation.

        Returns:
            Features of shape (N, widths[-1]), or the flattened images if `widths` is empty.
        """
        # The layers are 1x1 convolutions of a 1x1 feature map, so stored kernels have four axes.
        x = lax.collapse(rescale_to_symmetric_range(images), 1)[:, None, None]
        for index, channels in enumerate(self.widths):
            layer = Conv(channels, (1, 1), precision=self.precision, name=f"layer{index}")
            x = nn.leaky_relu(layer(x), negative_slope=0.2)
        return x[:, 0, 0]


class ScnnCnn(Backbone):
    """The SCNN paper's network: 3x3 convolutions with BatchNorm and pooling, then a dense layer.

    Saberi and Faghih (2020), "Self-Competitive Neural Networks".

    Attributes:
        widths: The output channel count of each convolution.
        hidden: The size of the hidden dense layer.
    """

    widths: Sequence[int] = (64, 128, 256)
    hidden: int = 512

    is_memory_bound = True

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Apply the convolutional blocks and the hidden dense layer.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1].
            train: Whether BatchNorm uses the batch's statistics.

        Returns:
            Features of shape (N, hidden).

        Raises:
            UsageError: If H or W is less than `2 ** len(widths)`.
        """
        x = rescale_to_symmetric_range(images)
        for index, channels in enumerate(self.widths):
            conv = Conv(
                channels, (3, 3), use_bias=False, precision=self.precision, name=f"conv{index}"
            )
            x = apply_batch_norm(conv(x), train, f"norm{index}")
            x = nn.relu(downsample_feature_map(x))
        return nn.relu(Dense(self.hidden, name="hidden")(lax.collapse(x, 1)))


class SmallCnn(Backbone):
    """A fast network for few labels: 3x3 convolutions with early downsampling and global pooling.

    Attributes:
        widths: The output channel count of each convolution.
        halvings: The number of initial convolutions that are followed by 2x2 max pooling.
        strided_stem: Whether the first convolution is 5x5 with stride 2, instead of 3x3 with
            pooling.
    """

    widths: Sequence[int] = (32, 64, 64, 64)
    halvings: int = 2
    strided_stem: bool = False

    is_memory_bound = True

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Apply the convolutional blocks and global average pooling.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1].
            train: Whether BatchNorm uses the batch's statistics.

        Returns:
            Features of shape (N, widths[-1]).

        Raises:
            UsageError: If the images are too small for `halvings` pooling layers.
        """
        x = rescale_to_symmetric_range(images)
        for index, channels in enumerate(self.widths):
            create_conv = functools.partial(
                Conv, channels, use_bias=False, precision=self.precision, name=f"conv{index}"
            )
            if index == 0 and self.strided_stem:
                x = create_conv(kernel_size=(5, 5), stride=2)(x)
            else:
                x = create_conv(kernel_size=(3, 3))(x)
                if index < self.halvings:
                    # Pooling before BatchNorm reduces its input to a quarter of the size.
                    x = downsample_feature_map(x)
            x = apply_batch_norm_relu(x, train, f"norm{index}")
        return apply_global_average_pool(x)


def _apply_scaled_tanh(x: jax.Array) -> jax.Array:
    """Apply tanh with LeCun's constants, which map 1 to 1."""
    return 1.7159 * jnp.tanh(2 / 3 * x)


def _compute_lenet_features(
    model: TanhCnn | FashionCnn, images: jax.Array, activation: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Apply 5x5 convolutions with max pooling, and a dense layer. `activation` is monotonic."""
    x = rescale_to_symmetric_range(images)
    for index, channels in enumerate(model.widths):
        conv = Conv(channels, (5, 5), precision=model.precision, name=f"conv{index}")
        # A non-decreasing activation commutes with max pooling, and costs a quarter after it.
        x = activation(downsample_feature_map(conv(x)))
    return activation(Dense(model.hidden, name="hidden")(lax.collapse(x, 1)))


class TanhCnn(Backbone):
    """The CNN-AIS paper's network: 5x5 convolutions with pooling and tanh, then a dense layer.

    Bhalla, Chaudhury and Jain (2015), "A Novel Hybrid CNN-AIS Visual Pattern Recognition Engine".

    Attributes:
        widths: The output channel count of each convolution.
        hidden: The size of the hidden dense layer.
    """

    widths: Sequence[int] = (6, 16)
    hidden: int = 100

    is_memory_bound = True

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Apply the convolutional blocks and the hidden dense layer.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1].
            train: Unused, because the model is the same in training and evaluation.

        Returns:
            Features of shape (N, hidden).

        Raises:
            UsageError: If H or W is less than `2 ** len(widths)`.
        """
        return _compute_lenet_features(self, images, _apply_scaled_tanh)


class FashionCnn(Backbone):
    """A Fashion-MNIST baseline: two 5x5 convolutions with ReLU and pooling, then a dense layer.

    It follows an unpublished project report on Fashion-MNIST classification and facade
    segmentation.

    Attributes:
        widths: The output channel count of each convolution.
        hidden: The size of the hidden dense layer.
        dropout: The dropout rate after the hidden dense layer.
    """

    widths: Sequence[int] = (32, 32)
    hidden: int = 256
    dropout: float = 0.0

    is_memory_bound = True

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Apply the convolutional blocks, the hidden dense layer and dropout.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1].
            train: Whether to apply dropout.

        Returns:
            Features of shape (N, hidden).

        Raises:
            UsageError: If H or W is less than `2 ** len(widths)`.
        """
        features = _compute_lenet_features(self, images, nn.relu)
        return nn.Dropout(self.dropout, deterministic=not train)(features)
