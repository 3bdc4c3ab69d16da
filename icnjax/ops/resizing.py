"""Resizing, padding, and conversion between spatial resolution and channels."""

import jax
import jax.numpy as jnp

from icnjax.ops.xla import call_without_fusion


def resize_bicubic(image: jax.Array, height: int, width: int, *, center_crop: bool) -> jax.Array:
    """Resize an image as Pillow's bicubic filter does.

    Args:
        image: uint8 of shape (H, W, C). H and W may be symbolic.
        height: The height of the result.
        width: The width of the result.
        center_crop: Whether to keep the aspect ratio by cropping, instead of stretching the image.

    Returns:
        uint8 of shape (height, width, C).
    """
    input_sizes = [jnp.array(size, jnp.float32) for size in image.shape[:2]]
    scales = [height / input_sizes[0], width / input_sizes[1]]
    if center_crop:
        scales = [jnp.maximum(*scales)] * 2
    for axis, size in ((1, width), (0, height)):  # Pillow rounds between its two passes
        shape = (*image.shape[:axis], size, *image.shape[axis + 1 :])
        scale = scales[axis]
        translation = (size - scale * input_sizes[axis]) / 2
        scaled = jax.image.scale_and_translate(
            image.astype(jnp.float32), shape, (axis,), scale[None], translation[None], "cubic"
        )
        image = jnp.floor(scaled + 0.5).clip(0, 255).astype(jnp.uint8)
    return image


def upsample_bilinear(images: jax.Array, factor: int) -> jax.Array:
    """Enlarge feature maps by bilinear interpolation.

    Args:
        images: Floats of shape (N, H, W, C).
        factor: The integer scale factor.

    Returns:
        Shape (N, factor * H, factor * W, C), in the dtype of `images`.
    """
    batch_size, height, width, channels = images.shape
    shape = (batch_size, factor * height, factor * width, channels)
    return jax.image.resize(images, shape, "bilinear")


def pad_to_multiple(images: jax.Array, multiple: int) -> jax.Array:
    """Pad the bottom and the right with zeros.

    Args:
        images: Shape (N, H, W, C).
        multiple: The number that must divide the height and the width of the result.

    Returns:
        The images, with H and W rounded up to a multiple of `multiple`.
    """
    _, height, width, _ = images.shape
    return jnp.pad(images, [(0, 0), (0, -height % multiple), (0, -width % multiple), (0, 0)])


def convert_space_to_depth(images: jax.Array, block_size: int) -> jax.Array:
    """Move each square block of pixels into the channels of one pixel.

    Args:
        images: Shape (N, H, W, C).
        block_size: The side B of a block, which must divide H and W.

    Returns:
        Shape (N, H / B, W / B, B * B * C), with the channels ordered by row, column and channel.
    """
    batch_size, height, width, channels = images.shape
    blocks = images.reshape(-1, block_size, width // block_size, block_size * channels)
    return _swap_middle_axes(blocks).reshape(
        batch_size, height // block_size, width // block_size, block_size**2 * channels
    )


def convert_depth_to_space(images: jax.Array, block_size: int) -> jax.Array:
    """Invert `convert_space_to_depth`.

    Args:
        images: Shape (N, H, W, B * B * C).
        block_size: The side B of a block.

    Returns:
        Shape (N, B * H, B * W, C).
    """
    batch_size, height, width, channels = images.shape
    blocks = images.reshape(-1, width, block_size, channels // block_size)
    return _swap_middle_axes(blocks).reshape(
        batch_size, height * block_size, width * block_size, channels // block_size**2
    )


def _swap_middle_axes(blocks: jax.Array) -> jax.Array:
    """Swap axes 1 and 2 in one copy. Fused, it would keep adjacent operations from vectorizing."""
    if 1 in blocks.shape[1:3]:
        return blocks  # the caller's reshape is enough
    return call_without_fusion(lambda x: x.swapaxes(1, 2), blocks)
