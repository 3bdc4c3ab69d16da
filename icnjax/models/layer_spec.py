"""Defines models declaratively, as lists of layer specifications.

A `LayerSpec` has one of four forms:

- A string such as `1x1 48 > 5x5/2 64 > maxpool` is a sequence of operations.
- A list is a sequence of specifications.
- A tuple holds parallel branches, whose outputs are concatenated along the channel axis.
- A function `(interpreter, x)` computes anything else.

A string can contain these operations. The first three accept a stride after a slash.

- `HxW N`: a convolution with N output channels, and the model's activation.
- `maxpool`: 3x3 max pooling.
- `avgpool`: 3x3 average pooling.
- `downsample`: 2x2 max pooling with stride 2, unless the feature map has a side of 1.
- `global_avgpool`: the mean over the spatial axes.
- `dense N`: a dense layer with N outputs on the flattened input, and the model's activation.
- `dropout P`: dropout with rate P.
"""

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from icnjax.models.builder import (
    LayerBuilder,
    ZooBackbone,
    downsample_if_possible,
    scale_channel_count,
)
from icnjax.models.layers import Dense, apply_global_average_pool
from icnjax.ops.pooling import average_pool_3x3, max_pool_3x3

type LayerSpec = str | Sequence[LayerSpec] | Callable[[SpecInterpreter, jax.Array], jax.Array]
type Activation = Callable[[LayerBuilder, jax.Array], jax.Array]


def apply_relu(builder: LayerBuilder, x: jax.Array) -> jax.Array:
    """Apply ReLU, as the `Activation` of a model without BatchNorm.

    Args:
        builder: Unused, because ReLU has no parameters.
        x: An array of any shape.

    Returns:
        An array of the same shape.
    """
    return nn.relu(x)


class SpecInterpreter(NamedTuple):
    """Creates and applies the layers that a `LayerSpec` describes.

    Attributes:
        builder: Creates the layers.
        width: A multiplier of every channel count in a specification.
        activation: Follows each convolution and dense layer. Convolutions have a bias unless this
            is `LayerBuilder.apply_batch_norm_relu`.
    """

    builder: LayerBuilder
    width: float
    activation: Activation

    def apply_spec(self, x: jax.Array, spec: LayerSpec) -> jax.Array:
        """Apply the layers of a specification.

        Args:
            x: The input feature map.
            spec: The specification, in any of the forms that the module docstring lists.

        Returns:
            The output of the last layer.
        """
        if isinstance(spec, str):
            for operation in spec.split(">"):
                x = self._apply_operation(x, operation.strip())
            return x
        if isinstance(spec, tuple):
            return jnp.concatenate([self.apply_spec(x, branch) for branch in spec], axis=-1)
        if callable(spec):
            return spec(self, x)
        for child_spec in spec:
            x = self.apply_spec(x, child_spec)
        return x

    def _apply_operation(self, x: jax.Array, operation: str) -> jax.Array:
        """Apply one operation of the form `KIND[/STRIDE] [ARGUMENT]`."""
        kind_and_stride, _, argument = operation.partition(" ")
        kind, _, stride_text = kind_and_stride.partition("/")
        stride = int(stride_text) if stride_text else 1
        match kind:
            case "maxpool":
                return max_pool_3x3(x, stride)
            case "avgpool":
                return average_pool_3x3(x, stride)
            case "downsample":
                return downsample_if_possible(x)
            case "global_avgpool":
                return apply_global_average_pool(x)
            case "dropout":
                return self.builder.apply_dropout(x, float(argument))
            case "dense":
                dense = Dense(
                    scale_channel_count(int(argument), self.width),
                    kernel_init=nn.initializers.he_normal(),
                    name=self.builder.allocate_name("dense"),
                )
                return self.activation(self.builder, dense(lax.collapse(x, 1)))
            case _:
                kernel_height, kernel_width = map(int, kind.split("x"))
                x = self.builder.apply_conv(
                    x,
                    scale_channel_count(int(argument), self.width),
                    kernel_size=(kernel_height, kernel_width),
                    stride=stride,
                    use_bias=self.activation is not LayerBuilder.apply_batch_norm_relu,
                )
                return self.activation(self.builder, x)


class SpecBackbone(ZooBackbone):
    """A model that is defined by layer specifications. Subclasses implement `build_specs`.

    Attributes:
        activation: Class constant: the activation after each convolution and dense layer. The
            default is BatchNorm and ReLU.
    """

    activation: ClassVar[staticmethod] = staticmethod(LayerBuilder.apply_batch_norm_relu)

    def build_specs(self) -> Sequence[LayerSpec]:
        """Describe all layers before the head.

        The specification at index i runs in the scope `row{i}`, which is part of its parameter
        paths. Stored runs therefore depend on how the layers are grouped into specifications.

        Returns:
            The specifications in the order of application.

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError

    def build_features(self, builder: LayerBuilder, x: jax.Array) -> jax.Array:
        """Apply each specification of `build_specs` in a separate scope.

        Args:
            builder: Creates the layers.
            x: Images of shape (N, H, W, C) in [-1, 1].

        Returns:
            Features of shape (N, D).
        """

        def apply_spec(spec: LayerSpec, scope_builder: LayerBuilder, x: jax.Array) -> jax.Array:
            return SpecInterpreter(scope_builder, self.width, self.activation).apply_spec(x, spec)

        for index, spec in enumerate(self.build_specs()):
            x = builder.apply_in_scope(f"row{index}", functools.partial(apply_spec, spec), x)
        return x


class StagedSpecBackbone(SpecBackbone):
    """A `SpecBackbone` that consists of a stem and stages of similar modules.

    Attributes:
        repeats: The maximum number of modules per stage, or 0 for no limit.
        stem_stride: The stride of the first convolution.
    """

    repeats: int = 0
    stem_stride: int = 1

    def truncate_stage(self, *modules: LayerSpec) -> list[LayerSpec]:
        """Limit a stage to `repeats` modules.

        Args:
            *modules: The modules of the stage in the published model.

        Returns:
            The first `repeats` modules, or all of them if `repeats` is 0.
        """
        return list(modules[: self.repeats] if self.repeats else modules)

    def repeat_module(self, count: int, module: LayerSpec) -> list[LayerSpec]:
        """Build a stage of identical modules, limited to `repeats`.

        Args:
            count: The number of modules in the published model.
            module: The specification of one module.

        Returns:
            The modules of the stage.
        """
        return [module] * (min(count, self.repeats) if self.repeats else count)
