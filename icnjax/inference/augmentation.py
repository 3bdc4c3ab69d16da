"""Test-time augmentation: averaging a function over a fixed set of views of each image."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from icnjax.ops import Operation, Transform


@dataclasses.dataclass(frozen=True, eq=False)
class InferenceAugmentation:
    """A deterministic set of views: the original image and `count - 1` warps of it.

    Attributes:
        warp: The operation that produces the warped views.
        count: The number of views before flipping, including the original image.
        spread: The fraction of the operation's parameter range that the warps use.
        flip: Whether each view is also computed from the horizontally flipped image.
        edge: The `Transform` edge mode for pixels outside the image.
        samples: The number of stochastic forward passes for each view. With 0, stochastic layers
            output their expected values.
    """

    warp: Operation
    count: int
    spread: float
    flip: bool
    edge: str
    samples: int = 0

    def average_over_views[Tree](
        self, function: Callable[[jax.Array], Tree], images: jax.Array
    ) -> Tree:
        """Apply a function to each view in sequence, and average the results.

        Args:
            function: Maps a batch of images to a pytree of arrays.
            images: Float images in [0, 1], of shape (N, H, W, C).

        Returns:
            The elementwise mean of the results.
        """
        if self.count == 1 and not self.flip:
            return function(images)
        transform = Transform({"warp": self.warp}, self.edge)

        def forward_view(view: tuple[jax.Array, jax.Array]) -> Tree:
            warp_parameters, is_flipped = view
            parameters = jnp.broadcast_to(warp_parameters, (len(images), *self.warp.shape))
            source_images = jnp.where(is_flipped, images[:, :, ::-1], images)
            return function(transform.apply(jax.random.key(0), source_images, {"warp": parameters}))

        flip_options = [False, True] if self.flip else [False]
        view_parameters = self._sample_warp_parameters().repeat(len(flip_options), axis=0)
        view_flips = np.tile(flip_options, self.count)
        results = lax.map(forward_view, (view_parameters, view_flips))
        return jax.tree.map(lambda leaf: leaf.mean(axis=0), results)

    def _sample_warp_parameters(self) -> np.ndarray:
        """Return `count` parameter arrays: zeros for the identity, then antithetic pairs."""
        # Format 1: stored runs depend on these numbers, and NumPy never changes `RandomState`.
        samples = np.random.RandomState(0).uniform(-1, 1, (self.count // 2, *self.warp.shape))
        parameters = [np.zeros(self.warp.shape)]
        for sample in samples:
            parameters += [sample, -sample]  # Opposite warps cancel any directional bias.
        return self.spread * np.array(parameters[: self.count], np.float32)
