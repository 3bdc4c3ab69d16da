"""Differentiable changes of color, contrast and stroke width, by one amount per image.

An amount of 0 is the identity. Results are not clipped to [0, 1].
"""

import functools

import jax
import jax.numpy as jnp


def shift_colour(images: jax.Array, amounts: jax.Array) -> jax.Array:
    """Add an offset to each image, or to each channel of each image.

    Args:
        images: Floats of shape (N, H, W, C).
        amounts: Shape (N,) to change the brightness, or (N, C) to add a tint.

    Returns:
        Images of the same shape.
    """
    return images + _expand_to_nhwc(amounts)


def scale_contrast(images: jax.Array, amounts: jax.Array) -> jax.Array:
    """Scale each value's difference from the mean of its image.

    Args:
        images: Floats of shape (N, H, W, C).
        amounts: The natural logarithms of the scale factors, of shape (N,).

    Returns:
        Images of the same shape.
    """
    means = images.mean(axis=(1, 2, 3), keepdims=True)
    return means + jnp.exp(_expand_to_nhwc(amounts)) * (images - means)


def scale_saturation(images: jax.Array, amounts: jax.Array) -> jax.Array:
    """Scale each value's difference from the mean of its pixel's channels.

    Args:
        images: Floats of shape (N, H, W, C).
        amounts: The natural logarithms of the scale factors, of shape (N,).

    Returns:
        Images of the same shape.
    """
    grayscale = images.mean(axis=-1, keepdims=True)
    return grayscale + jnp.exp(_expand_to_nhwc(amounts)) * (images - grayscale)


def thicken(images: jax.Array, amounts: jax.Array) -> jax.Array:
    """Interpolate toward the morphological dilation or erosion by a 3x3 cross.

    Args:
        images: Floats of shape (N, H, W, C).
        amounts: Shape (N,), in [-1, 1]. 1 widens bright strokes by one pixel on each side, and -1
            narrows them by as much.

    Returns:
        Images of the same shape.
    """
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="edge")
    neighborhood = (
        images,
        padded[:, :-2, 1:-1],
        padded[:, 2:, 1:-1],
        padded[:, 1:-1, :-2],
        padded[:, 1:-1, 2:],
    )
    dilated = functools.reduce(jnp.maximum, neighborhood)
    eroded = functools.reduce(jnp.minimum, neighborhood)
    amounts = _expand_to_nhwc(amounts)
    return images + amounts * jnp.where(amounts > 0, dilated - images, images - eroded)


def _expand_to_nhwc(amounts: jax.Array) -> jax.Array:
    return amounts.reshape(len(amounts), 1, 1, -1)
