"""Differentiable erasing of the cells of a coarse grid."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike


def erase(images: jax.Array, mask: jax.Array, fill: ArrayLike = 0.0) -> jax.Array:
    """Blend the cells of a grid, which is stretched over each image, into a fill value.

    Args:
        images: Floats of shape (N, H, W, C).
        mask: Shape (N, grid rows, grid columns), in [0, 1]. 0 keeps a cell and 1 replaces it.
        fill: A scalar, or an array that broadcasts to the shape of `images`.

    Returns:
        Images of the same shape.
    """
    for pixel_count, cell_count in zip(images.shape[1:3], mask.shape[1:], strict=True):
        cell_indices = np.arange(pixel_count) * cell_count // pixel_count
        cell_to_pixel = np.eye(cell_count, dtype=np.float32)[:, cell_indices]
        # This contracts axis 1 and appends the pixel axis, so two passes give (N, H, W).
        mask = jnp.tensordot(mask, cell_to_pixel, axes=(1, 0), precision="highest")
    return images + mask[..., None] * (fill - images)


def top_cells(scores: jax.Array, count: int) -> jax.Array:
    """Select the cells with the highest positive scores in each image.

    The gradient is the straight-through estimator: it reaches all the scores, so that a search can
    find the most informative cells.

    Args:
        scores: Floats of shape (N, grid rows, grid columns).
        count: The maximum number of cells to select per image.

    Returns:
        A float mask of the same shape, with 1 at the selected cells and 0 elsewhere.
    """
    flat_scores = lax.collapse(scores, 1)
    top_scores, top_indices = lax.top_k(lax.stop_gradient(flat_scores), count)
    one_hot = jax.nn.one_hot(top_indices, flat_scores.shape[1])
    mask = jnp.where(top_scores[..., None] > 0, one_hot, 0).sum(axis=1)
    return mask.reshape(scores.shape) + (scores - lax.stop_gradient(scores))
