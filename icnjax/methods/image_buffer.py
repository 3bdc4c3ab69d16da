"""A ring buffer of labeled images, with static shapes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from icnjax.checks import check_integer
from icnjax.errors import UsageError
from icnjax.ops import convert_to_float, convert_to_uint8
from icnjax.samplers.tracing import match_varying_axes

DEFAULT_POOL_SIZE = 10_000
_MAX_POOL_BYTES = 2**32


class ImageBuffer(NamedTuple):
    """An immutable ring buffer: once it is full, new images replace the oldest.

    It is a pytree whose shapes never change, so filling it triggers no recompilation. Images are
    quantized to 8 bits. Checkpoints store the fields by name and in this order.

    Attributes:
        images: uint8 (capacity, H, W, C).
        classes: The class of each image, int32 (capacity,).
        added: The number of images added so far, including replaced ones, as an int32 scalar.
    """

    images: jax.Array
    classes: jax.Array
    added: jax.Array

    @classmethod
    def create(cls, capacity: int, image_shape: Sequence[int]) -> ImageBuffer:
        """Create an empty buffer.

        Args:
            capacity: The largest number of images that it holds, at least 1.
            image_shape: The shape of one image, such as (H, W, C).

        Returns:
            A buffer of size 0.

        Raises:
            UsageError: If `capacity` is not a positive integer.
        """
        check_integer("capacity", capacity, 1)
        return cls(
            images=jnp.zeros((capacity, *image_shape), jnp.uint8),
            classes=jnp.zeros(capacity, jnp.int32),
            added=jnp.zeros((), jnp.int32),
        )

    @property
    def capacity(self) -> int:
        """The largest number of images that the buffer holds."""
        return len(self.images)

    @property
    def size(self) -> jax.Array:
        """The number of images that the buffer holds now, as an int32 scalar."""
        return jnp.minimum(self.added, self.capacity)

    def add(self, images: jax.Array, classes: jax.Array) -> ImageBuffer:
        """Insert images, replacing the oldest if necessary.

        Args:
            images: (N, H, W, C), as uint8 or as floats in [0, 1]. N is at most `capacity`.
            classes: Integers of shape (N,).

        Returns:
            The updated buffer.

        Raises:
            AssertionError: If a shape is wrong.
        """
        chex.assert_shape(images, (None, *self.images.shape[1:]))
        chex.assert_shape(classes, (len(images),))
        chex.assert_axis_dimension_lteq(images, 0, self.capacity)
        indices = (self.added + jnp.arange(len(images))) % self.capacity
        return ImageBuffer(
            images=self.images.at[indices].set(convert_to_uint8(images)),
            classes=self.classes.at[indices].set(classes),
            added=self.added + len(images),
        )

    def get_newest_images(self, count: int) -> tuple[jax.Array, jax.Array]:
        """Get the images that were added last, in the order of insertion.

        Args:
            count: The number of images, at most `size`.

        Returns:
            float32 images (count, H, W, C) in [0, 1], and their classes (count,).
        """
        return self._read((self.added - count + jnp.arange(count)) % self.capacity)

    def sample_images(self, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """Sample images uniformly, with replacement.

        Args:
            key: A random key.
            count: The number of images.

        Returns:
            float32 images (count, H, W, C) in [0, 1], and their classes (count,). An empty buffer
            returns black images of class 0.
        """
        key = match_varying_axes(key, lambda: self.added)
        return self._read(jax.random.randint(key, (count,), 0, jnp.maximum(self.size, 1)))

    def _read(self, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        return convert_to_float(self.images[indices]), self.classes[indices]


def create_method_pool(
    method_name: str, pool_size: int, images_per_round: int, image_shape: Sequence[int]
) -> ImageBuffer:
    """Create the buffer of a method, after checking its `pool_size` setting.

    Args:
        method_name: The name of the method, for error messages.
        pool_size: The capacity of the buffer.
        images_per_round: The number of images that the method adds at once.
        image_shape: The shape (H, W, C) of one image.

    Returns:
        An empty buffer.

    Raises:
        UsageError: If the buffer would hold less than one round, or take more than 4 GiB.
    """
    if pool_size < images_per_round:
        raise UsageError(
            f"{method_name}.pool_size={pool_size} cannot hold the {images_per_round} images that "
            "one round adds."
        )
    byte_count = pool_size * math.prod(image_shape)
    if byte_count > _MAX_POOL_BYTES:
        raise UsageError(
            f"{method_name}.pool_size={pool_size} would take {byte_count / 2**30:.1f} GiB, "
            f"and the limit is {_MAX_POOL_BYTES // 2**30} GiB."
        )
    return ImageBuffer.create(pool_size, image_shape)
