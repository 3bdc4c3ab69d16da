"""Random crops and flips, sampled independently for each image."""

import jax
import jax.numpy as jnp
from jax import lax


def random_crop(key: jax.Array, images: jax.Array, *, padding: int, max_size: int = 0) -> jax.Array:
    """Pad each image with zeros, and crop it at a uniformly random offset.

    Args:
        key: A PRNG key.
        images: Shape (N, H, W, C), of any dtype.
        padding: The number of pixels to add on each side.
        max_size: The maximum height and width of a crop, or 0 to keep the size of the images.

    Returns:
        Shape (N, min(H, max_size), min(W, max_size), C), or (N, H, W, C) if `max_size` is 0.
    """
    batch_size, height, width, channels = images.shape
    if max_size:
        height, width = min(height, max_size), min(width, max_size)
    padded = jnp.pad(images, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    max_offsets = jnp.array([[padded.shape[1] - height], [padded.shape[2] - width]])
    tops, lefts = jax.random.randint(key, (2, batch_size), 0, max_offsets + 1)

    def crop_image(image: jax.Array, top: jax.Array, left: jax.Array) -> jax.Array:
        return lax.dynamic_slice(image, (top, left, 0), (height, width, channels))

    return jax.vmap(crop_image)(padded, tops, lefts)


def random_flip(key: jax.Array, images: jax.Array) -> jax.Array:
    """Flip each image horizontally with probability 0.5.

    Args:
        key: A PRNG key.
        images: Shape (N, H, W, C), of any dtype.

    Returns:
        An array like `images`.
    """
    is_flipped = jax.random.bernoulli(key, shape=(len(images), 1, 1, 1))
    return jnp.where(is_flipped, images[:, :, ::-1], images)
