"""The search space of neural architecture search: convolutions with arbitrary skip connections."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from icnjax.errors import UsageError
from icnjax.models.builder import LayerBuilder, ZooBackbone, scale_channel_count
from icnjax.models.layers import apply_global_average_pool

PUBLISHED_LAYERS = (
    "3x3 36",
    "3x3 48 from 1",
    "3x3 36 from 1 2",
    "5x5 36 from 1 2 3",
    "3x7 48 from 3 4",
    "7x7 48 from 2 3 4 5",
    "7x7 48 from 2 3 4 5 6",
    "7x3 36 from 1 6 7",
    "7x1 36 from 1 5 6 8",
    "7x7 36 from 1 3 4 5 6 7 8 9",
    "5x7 36 from 1 2 5 6 7 8 9 10",
    "7x7 48 from 1 2 3 4 6 11",
    "7x5 48 from 1 3 6 7 8 9 10 11 12",
    "7x5 48 from 3 7 12 13",
    "7x5 48 from 7 11 12 13 14",
)
"""The 15-layer architecture of Zoph and Le (2016), in the format of `NasLayer.parse`."""

_LAYER_PATTERN = re.compile(
    r"(?P<height>[1-9]\d?)x(?P<width>[1-9]\d?) +(?P<filters>[1-9]\d{0,3})"
    r"(?: +from(?P<input_layers>(?: +\d+)+))?"
)


class NasLayer(NamedTuple):
    """One convolution of a `NasCnn`. `str(layer)` is the text that `parse` accepts.

    Attributes:
        height: The kernel height, in [1, 99].
        width: The kernel width, in [1, 99].
        filters: The number of output channels, in [1, 9999].
        input_layers: The 1-based numbers of the earlier layers whose outputs are concatenated to
            form the input. If empty, the input is the image.
    """

    height: int
    width: int
    filters: int
    input_layers: tuple[int, ...]

    def __str__(self) -> str:
        text = f"{self.height}x{self.width} {self.filters}"
        if self.input_layers:
            text += " from " + " ".join(map(str, self.input_layers))
        return text

    @classmethod
    def parse(cls, text: str, number: int) -> NasLayer:
        """Parse the description of a layer.

        Args:
            text: `HxW FILTERS`, optionally followed by `from` and the numbers of the input layers.
            number: The 1-based position of this layer in the model.

        Returns:
            The layer.

        Raises:
            UsageError: If `text` is malformed, or an input layer does not precede this one.
        """
        match = _LAYER_PATTERN.fullmatch(str(text).strip().lower())
        if match:
            input_layers = tuple(map(int, (match["input_layers"] or "").split()))
            if all(0 < input_layer < number for input_layer in input_layers):
                return cls(
                    height=int(match["height"]),
                    width=int(match["width"]),
                    filters=int(match["filters"]),
                    input_layers=input_layers,
                )
        raise UsageError(
            f"Layer {number} of nas_cnn must have the form '3x5 48' or '3x5 48 from 1 2', where "
            f"the numbers after 'from' are earlier layers, got {text!r}."
        )


class NasCnn(ZooBackbone):
    """NAS (2016): the 15 layers found by reinforcement learning, or a result of icnjax search.

    Zoph and Le (2016), "Neural Architecture Search with Reinforcement Learning".

    Attributes:
        layers: The description of each layer, in the format of `NasLayer.parse`.
        stem_stride: The stride of the layers whose input is the image.
    """

    layers: Sequence[str] = PUBLISHED_LAYERS
    stem_stride: int = 1

    def build_features(self, builder: LayerBuilder, x: jax.Array) -> jax.Array:
        """Apply the layers, and pool each output that is not the input of another layer.

        Args:
            builder: Creates the layers.
            x: Images of shape (N, H, W, C) in [-1, 1].

        Returns:
            Features of shape (N, D).

        Raises:
            UsageError: If an entry of `layers` is invalid.
        """

        def apply_layer(layer: NasLayer, builder: LayerBuilder, x: jax.Array) -> jax.Array:
            return builder.apply_conv_norm_relu(
                x,
                scale_channel_count(layer.filters, self.width),
                kernel_size=(layer.height, layer.width),
                stride=1 if layer.input_layers else self.stem_stride,
            )

        outputs: dict[int, jax.Array] = {}
        consumed_layers: set[int] = set()
        for number, text in enumerate(self.layers, start=1):
            layer = NasLayer.parse(text, number)
            inputs = (
                [outputs[input_layer] for input_layer in layer.input_layers]
                if layer.input_layers
                else [x]
            )
            outputs[number] = builder.apply_in_scope(
                f"layer{number}",
                functools.partial(apply_layer, layer),
                jnp.concatenate(inputs, axis=-1),
            )
            consumed_layers.update(layer.input_layers)
        pooled_outputs = [
            apply_global_average_pool(output)
            for number, output in outputs.items()
            if number not in consumed_layers
        ]
        return jnp.concatenate(pooled_outputs, axis=-1)
