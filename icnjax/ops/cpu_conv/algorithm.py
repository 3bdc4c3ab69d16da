"""The interface of a CPU convolution algorithm."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.typing import DTypeLike

from icnjax.ops.sliding_window import WindowAxes

type ConvFunction = Callable[[jax.Array, jax.Array, WindowAxes, DTypeLike], jax.Array]
"""A bilinear function of two float32 arrays, which it may round to the dtype. Returns float32."""


class ConvAlgorithm(NamedTuple):
    """A convolution and its two transposes.

    Images have shape (N, H, W, C), kernels (KH, KW, C, F), and outputs (N, OH, OW, F). A gradient
    has the shape of its variable.

    Attributes:
        convolve: `(images, kernel, axes, dtype)` gives the outputs.
        compute_input_gradient: `(output_gradient, kernel, axes, dtype)` gives the images' gradient.
        compute_kernel_gradient: `(images, output_gradient, axes, dtype)` gives the kernel's
            gradient, summed over the batch.
        count_scratch_elements: `(axes, C, F)` gives the number of temporary elements per image.
    """

    convolve: ConvFunction
    compute_input_gradient: ConvFunction
    compute_kernel_gradient: ConvFunction
    count_scratch_elements: Callable[[WindowAxes, int, int], int]
