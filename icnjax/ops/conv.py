"""2D convolution: tuned algorithms on the CPU, and XLA's native convolution on accelerators."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from icnjax.ops.cpu_conv.primitives import convolve_on_cpu
from icnjax.ops.sliding_window import WindowAxes, WindowAxis
from icnjax.ops.xla import convolve_with_xla


def conv2d(
    images: jax.Array,
    kernel: jax.Array,
    *,
    strides: Sequence[int] = (1, 1),
    padding: str | Sequence[tuple[int, int]] = "SAME",
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """Convolve NHWC images with an HWIO kernel, as `lax.conv_general_dilated` does.

    Forward-mode and reverse-mode derivatives of any order work, and so do `vmap` and `shard_map`.

    Args:
        images: Shape (N, H, W, C).
        kernel: Shape (kernel height, kernel width, C / groups, F).
        strides: The stride along the rows and along the columns.
        padding: "SAME", "VALID", or the number of zeros (before, after) for each of the two axes.
        dilation: The kernel's dilation along the rows and along the columns.
        groups: The number of channel groups, which must divide C and F.
        dtype: float32 or bfloat16. The operands may be rounded to it.

    Returns:
        float32 feature maps of shape (N, output height, output width, F).

    Raises:
        ValueError: If the channels of `images` and `kernel` do not match `groups`.
    """
    if images.shape[-1] != groups * kernel.shape[2] or kernel.shape[3] % groups:
        raise ValueError(
            f"With groups={groups}, kernel must have shape (height, width, C / groups, F), where C "
            f"is the channel count of images and groups divides F, got images of shape "
            f"{images.shape} and a kernel of shape {kernel.shape}."
        )
    axes = _build_window_axes(images.shape[1:3], kernel.shape[:2], strides, padding, dilation)
    images, kernel = images.astype(jnp.float32), kernel.astype(jnp.float32)
    return _convolve(images, kernel, axes=axes, groups=groups, dtype=jnp.dtype(dtype))


def _build_window_axes(
    image_size: Sequence[int],
    kernel_size: Sequence[int],
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    dilation: Sequence[int],
) -> WindowAxes:
    if isinstance(padding, str):
        dilated_kernel_size = [
            (size - 1) * rate + 1 for size, rate in zip(kernel_size, dilation, strict=True)
        ]
        padding = lax.padtype_to_pads(image_size, dilated_kernel_size, strides, padding)
    padding = [(int(before), int(after)) for before, after in padding]
    row_axis, column_axis = map(
        WindowAxis, image_size, kernel_size, strides, dilation, padding, strict=True
    )
    return row_axis, column_axis


# Under jit, layers of the same shape are traced and differentiated once.
@functools.partial(jax.jit, static_argnames=("axes", "groups", "dtype"))
def _convolve(
    images: jax.Array, kernel: jax.Array, axes: WindowAxes, groups: int, dtype: np.dtype
) -> jax.Array:
    return lax.platform_dependent(
        images,
        kernel,
        cpu=functools.partial(convolve_on_cpu, axes=axes, groups=groups, dtype=dtype),
        default=functools.partial(_convolve_on_accelerator, axes=axes, groups=groups, dtype=dtype),
    )


def _convolve_on_accelerator(
    images: jax.Array, kernel: jax.Array, axes: WindowAxes, groups: int, dtype: np.dtype
) -> jax.Array:
    precision = "highest" if dtype == jnp.float32 else None  # a GPU would round to TF32
    outputs = convolve_with_xla(images.astype(dtype), kernel.astype(dtype), axes, groups, precision)
    return outputs.astype(jnp.float32)
