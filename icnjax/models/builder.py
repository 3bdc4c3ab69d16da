"""Defines models as functions of `(builder, x)`, where `builder` creates and names the layers."""

import collections
import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from icnjax.models.layers import Backbone, Conv, apply_batch_norm, rescale_to_symmetric_range
from icnjax.ops import max_pool

SAMPLING_RNG_STREAM = "sample"
"""The RNG stream that makes stochastic layers sample in evaluation mode."""

type ScopeBody = Callable[..., jax.Array]
"""A function `(builder, x, *args)` that creates layers and returns a feature map."""


@dataclasses.dataclass
class LayerBuilder:
    """Creates layers inside a compact method, and applies them to NHWC feature maps.

    A layer without an explicit name is numbered by kind within its scope: `conv0`, `norm0`,
    `conv1`. These names are parameter paths and also seed each layer's random keys, so stored runs
    depend on the kinds and on the order in which layers are created.

    Attributes:
        module: The bound module that holds the layers.
        precision: The dtype of the convolutions' operands, as in `Conv`.
        train: Whether to use batch statistics and stochastic layers.
        remat: Whether each scope is rematerialized in the backward pass, so that only its input is
            kept in memory.
    """

    module: nn.Module
    precision: str
    train: bool
    remat: bool = False
    _layer_counts: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter, init=False
    )

    def allocate_name(self, kind: str) -> str:
        """Reserve the next name for a kind of layer.

        Args:
            kind: The prefix of the name, such as `conv`.

        Returns:
            `kind` followed by the number of names allocated for it before.
        """
        index = self._layer_counts[kind]
        self._layer_counts[kind] += 1
        return f"{kind}{index}"

    def apply_conv(
        self,
        x: jax.Array,
        channels: int,
        kernel_size: int | tuple[int, int] = 3,
        stride: int = 1,
        *,
        groups: int = 1,
        use_bias: bool = False,
        name: str | None = None,
    ) -> jax.Array:
        """Apply a new convolution.

        Args:
            x: The input feature map.
            channels: The number of output channels.
            kernel_size: The side of a square kernel, or its height and width.
            stride: The stride along both spatial axes.
            groups: The number of channel groups.
            use_bias: Whether to add a learned bias.
            name: The layer's name. Defaults to the next `conv` name.

        Returns:
            The output feature map.
        """
        conv = Conv(
            features=channels,
            kernel_size=(kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size,
            stride=stride,
            groups=groups,
            use_bias=use_bias,
            precision=self.precision,
            name=name or self.allocate_name("conv"),
        )
        return conv(x)

    def apply_batch_norm(self, x: jax.Array, name: str | None = None) -> jax.Array:
        """Apply a new BatchNorm layer.

        Args:
            x: The input feature map.
            name: The layer's name. Defaults to the next `norm` name.

        Returns:
            The normalized feature map.
        """
        return apply_batch_norm(x, self.train, name or self.allocate_name("norm"))

    def apply_batch_norm_relu(self, x: jax.Array, name: str | None = None) -> jax.Array:
        """Apply a new BatchNorm layer and ReLU.

        Args:
            x: The input feature map.
            name: The BatchNorm layer's name. Defaults to the next `norm` name.

        Returns:
            The activated feature map.
        """
        return nn.relu(self.apply_batch_norm(x, name))

    def apply_conv_norm_relu(
        self,
        x: jax.Array,
        channels: int,
        kernel_size: int | tuple[int, int] = 3,
        stride: int = 1,
        *,
        groups: int = 1,
    ) -> jax.Array:
        """Apply a new convolution without a bias, a new BatchNorm layer and ReLU.

        Args:
            x: The input feature map.
            channels: The number of output channels.
            kernel_size: The side of a square kernel, or its height and width.
            stride: The stride along both spatial axes.
            groups: The number of channel groups.

        Returns:
            The activated feature map.
        """
        x = self.apply_conv(x, channels, kernel_size, stride, groups=groups)
        return self.apply_batch_norm_relu(x)

    def apply_dropout(self, x: jax.Array, rate: float) -> jax.Array:
        """Apply dropout in training mode.

        Args:
            x: An array of any shape.
            rate: The probability of zeroing an element, in [0, 1].

        Returns:
            An array of the same shape. In evaluation mode, it equals `x`.
        """
        return nn.Dropout(rate, deterministic=not self.train)(x)

    def make_rng(self) -> jax.Array:
        """Derive a new key for a stochastic layer.

        Returns:
            A key from the stream `dropout` in training mode, and otherwise from
            `SAMPLING_RNG_STREAM`.
        """
        return self.module.make_rng("dropout" if self.train else SAMPLING_RNG_STREAM)

    def create_constant_param(self, kind: str, value: float, shape: tuple[int, ...]) -> jax.Array:
        """Create a trainable parameter with a constant initializer.

        Args:
            kind: The prefix of the parameter's name.
            value: The initial value of every element.
            shape: The parameter's shape.

        Returns:
            The parameter's current value.
        """
        return self.module.param(self.allocate_name(kind), nn.initializers.constant(value), shape)

    def apply_in_scope(
        self, name: str, body: ScopeBody, x: jax.Array, *args: ArrayLike
    ) -> jax.Array:
        """Apply `body` in a submodule, in which layer numbering restarts.

        Args:
            name: The submodule's name.
            body: Called as `body(builder, x, *args)` with the submodule's builder.
            x: The input feature map.
            *args: Further array arguments of `body`.

        Returns:
            The output of `body`.
        """
        scope_class = nn.remat(_Scope) if self.remat else _Scope
        scope = scope_class(body=body, precision=self.precision, train=self.train, name=name)
        output, _ = scope(x, *args)
        return output

    def scan_in_scope(
        self, name: str, body: ScopeBody, x: jax.Array, step_inputs: jax.Array
    ) -> jax.Array:
        """Apply `body` repeatedly in a scan, so that it is compiled once.

        Each step has separate variables, which are stacked along a leading axis.

        Args:
            name: The submodule's name.
            body: Called as `body(builder, x, step_input)`. Must preserve the shape of `x`.
            x: The input feature map of the first step.
            step_inputs: An array with one entry per step along axis 0.

        Returns:
            The output of the last step.
        """
        scope_class = nn.scan(
            nn.remat(_Scope, prevent_cse=False) if self.remat else _Scope,
            variable_axes={"params": 0, "batch_stats": 0},
            split_rngs={"params": True, "dropout": True, SAMPLING_RNG_STREAM: True},
        )
        scope = scope_class(body=body, precision=self.precision, train=self.train, name=name)
        output, _ = scope(x, step_inputs)
        return output


class _Scope(nn.Module):
    """Wraps a `ScopeBody` in a module with the `(carry, outputs)` result that `nn.scan` needs."""

    body: ScopeBody
    precision: str
    train: bool

    @nn.compact
    def __call__(self, x: jax.Array, *args: ArrayLike) -> tuple[jax.Array, None]:
        builder = LayerBuilder(self, self.precision, self.train)
        return self.body(builder, x, *args), None


class ZooBackbone(Backbone):
    """The base class of the model zoo. Subclasses implement `build_features`.

    Attributes:
        width: A multiplier of every layer's channel count. See `scale_channel_count`.
        remat: Whether to keep only each block's input for the backward pass and recompute the other
            activations, which saves memory.
    """

    width: float = 1.0
    remat: bool = False

    is_memory_bound = True

    def build_features(self, builder: LayerBuilder, x: jax.Array) -> jax.Array:
        """Create and apply all layers before the head.

        Args:
            builder: Creates the layers.
            x: Images of shape (N, H, W, C) in [-1, 1].

        Returns:
            Features of shape (N, D).

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError

    @nn.compact
    def features(self, images: jax.Array, *, train: bool) -> jax.Array:
        """Rescale the images and apply `build_features`.

        Args:
            images: Float array of shape (N, H, W, C) in [0, 1].
            train: Whether to use batch statistics and stochastic layers.

        Returns:
            Features of shape (N, D).
        """
        builder = LayerBuilder(self, self.precision, train, remat=self.remat)
        return self.build_features(builder, rescale_to_symmetric_range(images))


def scale_channel_count(channels: int, width: float) -> int:
    """Apply a width multiplier to a channel count.

    Args:
        channels: The channel count at width 1.
        width: The positive multiplier.

    Returns:
        `channels * width`. If `width` is not an integer, the result is rounded to a positive
        multiple of 4, which suits SIMD units.
    """
    scaled_channels = channels * width
    if float(width).is_integer():
        return int(scaled_channels)
    return max(4 * round(scaled_channels / 4), 4)


def downsample_if_possible(x: jax.Array) -> jax.Array:
    """Apply 2x2 max pooling, unless the feature map has a side of 1.

    Five pooling layers reduce 32 pixels to 1, and smaller images reach that size earlier.

    Args:
        x: A feature map of shape (N, H, W, C).

    Returns:
        An array of shape (N, H // 2, W // 2, C), or `x` if H or W is 1.
    """
    return max_pool(x) if min(x.shape[1:3]) > 1 else x
