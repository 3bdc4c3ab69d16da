"""The base class of all models, and the layers that they have in common."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import flax.linen as nn
import jax

from icnjax.errors import UsageError
from icnjax.ops import conv2d, max_pool
from icnjax.ops.dtypes import get_compute_dtype
from icnjax.ops.xla import call_without_fusion

_TRUNCATED_NORMAL_STDDEV = 0.87962566103423978
"""The standard deviation of a standard normal distribution truncated to [-2, 2]."""
_MIN_SAMPLE_COUNT = 2**16

# At the default precision, accelerators round float32 operands to ten mantissa bits or fewer.
Dense = functools.partial(nn.Dense, precision="highest")


@functools.partial(jax.jit, static_argnums=1)
def _sample_truncated_normal(key: jax.Array, count: int) -> jax.Array:
    return call_without_fusion(lambda key: jax.random.truncated_normal(key, -2, 2, (count,)), key)


def initialize_he_normal(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Sample a kernel with the same values as `flax.linen.initializers.he_normal()`.

    XLA takes seconds to compile a sampler for each distinct shape. This function slices the kernel
    from a vector whose length is a power of two, so that layers reuse a few compiled samplers.

    Args:
        key: A PRNG key.
        shape: The kernel's shape, with the output channels as its last axis.

    Returns:
        A float32 array with variance `2 / fan_in`.
    """
    size = math.prod(shape)
    next_power_of_two = 1 << (size - 1).bit_length()
    samples = _sample_truncated_normal(key, max(next_power_of_two, _MIN_SAMPLE_COUNT))
    scale = math.sqrt(2 * shape[-1] / size) / _TRUNCATED_NORMAL_STDDEV
    return scale * samples[:size].reshape(shape)


class Conv(nn.Module):
    """A 2-D convolution that uses `ops.conv2d` and has the same parameters as `flax.linen.Conv`.

    The input is zero-padded by half the kernel size, and the kernel has He normal initialization.

    Attributes:
        features: The number of output channels.
        kernel_size: The height and width of the kernel.
        stride: The stride along both spatial axes.
        groups: The number of channel groups. Must divide the input and output channel counts.
        use_bias: Whether to add a learned bias.
        precision: The dtype of the operands: `float32`, `bfloat16`, or `auto` for bfloat16 where
            the hardware supports it. Parameters and outputs are float32.
    """

    features: int
    kernel_size: Sequence[int]
    stride: int = 1
    groups: int = 1
    use_bias: bool = True
    precision: str = "auto"

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Apply the convolution.

        Args:
            images: Float array of shape (N, H, W, C).

        Returns:
            An array of shape (N, ceil(H / stride), ceil(W / stride), features).
        """
        kernel_shape = (*self.kernel_size, images.shape[-1] // self.groups, self.features)
        outputs = conv2d(
            images,
            self.param("kernel", initialize_he_normal, kernel_shape),
            strides=(self.stride, self.stride),
            padding=[((size - 1) // 2, size // 2) for size in self.kernel_size],
            groups=self.groups,
            dtype=get_compute_dtype(self.precision),
        )
        if self.use_bias:
            outputs += self.param("bias", nn.initializers.zeros, (self.features,))
        return outputs


class Backbone(nn.Module):
    """A feature extractor with a linear head. Subclasses implement `features`.

    Attributes:
        num_classes: The number of logits.
        precision: The dtype of the convolutions' operands, as in `Conv`.
        is_memory_bound: Class constant: whether the activations are larger than the weights, so
            that the model runs faster with one CPU device per core.
        can_sample: Class constant: whether the stochastic layers also sample in evaluation mode
            when they receive the RNG stream `sample`.
    """

    num_classes: int
    precision: str = "auto"

    is_memory_bound: ClassVar[bool] = False
    can_sample: ClassVar[bool] = False

    def setup(self) -> None:
        """Create the head. Stored runs depend on its parameter path, `logits`."""
        self.logits = Dense(self.num_classes)

    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Compute the input of the head.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1].
            train: Whether to use batch statistics and stochastic layers.

        Returns:
            Features of shape (N, D).

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError

    def head(self, features: jax.Array) -> jax.Array:
        """Apply the linear head.

        Args:
            features: The output of `features`.

        Returns:
            Logits of shape (N, num_classes).
        """
        return self.logits(features)

    def __call__(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Compute logits from images.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1].
            train: Whether to use batch statistics and stochastic layers.

        Returns:
            The output of `head`.
        """
        return self.head(self.features(images, train=train))


def apply_batch_norm(x: jax.Array, train: bool, name: str) -> jax.Array:
    """Create and apply a BatchNorm layer with momentum 0.9, inside a compact method.

    Args:
        x: A feature map of shape (N, H, W, C).
        train: Whether to use the batch's statistics and update the running averages.
        name: The layer's name in the variable tree.

    Returns:
        The normalized feature map.
    """
    return nn.BatchNorm(use_running_average=not train, momentum=0.9, name=name)(x)


def apply_batch_norm_relu(x: jax.Array, train: bool, name: str) -> jax.Array:
    """Create and apply a BatchNorm layer followed by ReLU, inside a compact method.

    Args:
        x: A feature map of shape (N, H, W, C).
        train: Whether to use the batch's statistics and update the running averages.
        name: The BatchNorm layer's name in the variable tree.

    Returns:
        The activated feature map.
    """
    return nn.relu(apply_batch_norm(x, train, name))


def apply_global_average_pool(x: jax.Array) -> jax.Array:
    """Average a feature map over its spatial axes.

    Args:
        x: A feature map of shape (N, H, W, C).

    Returns:
        An array of shape (N, C).
    """
    return x.mean((1, 2))


def downsample_feature_map(x: jax.Array) -> jax.Array:
    """Apply 2x2 max pooling with stride 2.

    Args:
        x: A feature map of shape (N, H, W, C).

    Returns:
        An array of shape (N, H // 2, W // 2, C).

    Raises:
        UsageError: If H or W is less than 2.
    """
    height, width = x.shape[1:3]
    if min(height, width) < 2:
        raise UsageError(
            "The images are too small for this model: 2x2 max pooling requires a feature map of at "
            f"least 2x2, got {height}x{width}. Increase data.image_size or use fewer pooling "
            "stages."
        )
    return max_pool(x)


def rescale_to_symmetric_range(images: jax.Array) -> jax.Array:
    """Map pixel values from [0, 1] to [-1, 1].

    Args:
        images: Float array of any shape, in [0, 1].

    Returns:
        An array of the same shape, in [-1, 1].
    """
    return 2 * images - 1
