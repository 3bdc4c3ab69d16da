"""Differentiable warps. Each one moves sampling points, so several warps need one resampling.

Points have shape (N, 2, H, W). They hold the row and the column, in pixels, at which each output
pixel reads the input image.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from icnjax.errors import get_by_name


def pixel_points(images: jax.Array) -> jax.Array:
    """Build the sampling points of the identity warp.

    Args:
        images: Shape (N, H, W, C).

    Returns:
        float32 points of shape (N, 2, H, W).
    """
    batch_size, height, width, _ = images.shape
    return jnp.broadcast_to(np.indices((height, width), np.float32), (batch_size, 2, height, width))


def move_affinely(points: jax.Array, matrices: jax.Array) -> jax.Array:
    """Apply an affine map to sampling points.

    Args:
        points: Shape (N, 2, H, W).
        matrices: Shape (N, 2, 3). Each multiplies (row, column, 1), measured in pixels from the
            center of the image.

    Returns:
        Points of the same shape.
    """
    center = (np.array(points.shape[2:], np.float32)[:, None, None] - 1) / 2
    moved = jnp.einsum("nab,nbyx->nayx", matrices[..., :2], points - center, precision="highest")
    return moved + matrices[..., 2, None, None] + center


def displace(points: jax.Array, controls: jax.Array, *, sigma: float) -> jax.Array:
    """Add a smooth displacement field, the Gaussian-weighted mean of control displacements.

    With one control per pixel, this is the smoothed field of equation 2 in the SCNN paper.

    Args:
        points: Shape (N, 2, H, W).
        controls: Displacements in pixels, of shape (N, 2, grid rows, grid columns). The grid is
            spaced evenly over the image.
        sigma: The standard deviation of the Gaussian, in pixels.

    Returns:
        Points of the same shape.
    """
    row_weights = _compute_gaussian_weights(points.shape[2], controls.shape[2], sigma)
    column_weights = _compute_gaussian_weights(points.shape[3], controls.shape[3], sigma)
    field = jnp.einsum(
        "nahw,yh,xw->nayx", controls, row_weights, column_weights, precision="highest"
    )
    return points + field


def resample(images: jax.Array, points: jax.Array, *, edge: str = "black") -> jax.Array:
    """Sample images by bilinear interpolation.

    Args:
        images: Floats of shape (N, H, W, C).
        points: Shape (N, 2, output height, output width).
        edge: The values outside an image: "black" for zeros, or "mirror" for its reflection.

    Returns:
        Shape (N, output height, output width, C).

    Raises:
        UsageError: If `edge` is not one of these names.
    """
    batch_size, height, width, channels = images.shape
    map_coordinates = get_by_name("edge", edge, _EDGE_MODES)
    rows, columns = map_coordinates(points[:, 0], height), map_coordinates(points[:, 1], width)
    top, left = jnp.floor(rows), jnp.floor(columns)
    # Not a broadcast: its gradient is a sum over few channels, which is twice as slow on the CPU.
    row_fractions = jnp.stack([(rows - top).ravel()] * channels, axis=1)
    column_fractions = jnp.stack([(columns - left).ravel()] * channels, axis=1)
    # With this zero padding, all four neighbors of every point exist, so none needs a mask.
    pixels = jnp.pad(images, ((0, 0), (1, 2), (1, 2), (0, 0))).reshape(-1, channels)
    padded_height, padded_width = height + 3, width + 3
    image_starts = jnp.arange(batch_size)[:, None, None] * padded_height * padded_width
    origins = image_starts + padded_width + 1
    top_left_indices = origins + top.astype(jnp.int32) * padded_width + left.astype(jnp.int32)

    def gather_neighbor(offset: int) -> jax.Array:
        indices = top_left_indices.ravel().astype(jnp.uint32) + offset
        return pixels.at[indices].get(mode="promise_in_bounds")

    def interpolate_row(offset: int) -> jax.Array:
        left_values = gather_neighbor(offset)
        return left_values + column_fractions * (gather_neighbor(offset + 1) - left_values)

    upper, lower = interpolate_row(0), interpolate_row(padded_width)
    return (upper + row_fractions * (lower - upper)).reshape(*top.shape, channels)


def resample_nearest(masks: jax.Array, points: jax.Array, *, edge: str = "black") -> jax.Array:
    """Sample by nearest-neighbor interpolation, which never blends labels.

    Args:
        masks: Shape (N, H, W, C), of any dtype.
        points: Shape (N, 2, output height, output width).
        edge: The values outside a mask: "black" for zeros, or "mirror" for its reflection.

    Returns:
        Shape (N, output height, output width, C), in the dtype of `masks`.

    Raises:
        UsageError: If `edge` is not one of these names.
    """
    batch_size, height, width, channels = masks.shape
    map_coordinates = get_by_name("edge", edge, _EDGE_MODES)
    rows = jnp.round(map_coordinates(points[:, 0], height)).astype(jnp.int32)
    columns = jnp.round(map_coordinates(points[:, 1], width)).astype(jnp.int32)
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    indices = (jnp.arange(batch_size)[:, None, None] * height + rows) * width + columns
    indices = jnp.where(is_inside, indices, 0).ravel().astype(jnp.uint32)
    values = jnp.asarray(masks).reshape(-1, channels).at[indices].get(mode="promise_in_bounds")
    values = values.reshape(*rows.shape, channels)
    return jnp.where(is_inside[..., None], values, jnp.zeros_like(values))


def affine_warp(images: jax.Array, matrices: jax.Array, *, edge: str = "black") -> jax.Array:
    """Warp images with the spatial transformer of Jaderberg et al. (2015).

    Args:
        images: Floats of shape (N, H, W, C).
        matrices: Shape (N, 2, 3). Each maps an output pixel's (row, column, 1), measured in pixels
            from the center of the image, to its source.
        edge: The values outside an image: "black" for zeros, or "mirror" for its reflection.

    Returns:
        Images of the same shape.

    Raises:
        UsageError: If `edge` is not one of these names.
    """
    return resample(images, move_affinely(pixel_points(images), matrices), edge=edge)


def grid_warp(
    images: jax.Array, controls: jax.Array, *, sigma: float, edge: str = "black"
) -> jax.Array:
    """Warp images elastically, by the displacement field of `displace`.

    Args:
        images: Floats of shape (N, H, W, C).
        controls: Displacements in pixels, of shape (N, 2, grid rows, grid columns).
        sigma: The standard deviation of the Gaussian that smooths them, in pixels.
        edge: The values outside an image: "black" for zeros, or "mirror" for its reflection.

    Returns:
        Images of the same shape.

    Raises:
        UsageError: If `edge` is not one of these names.
    """
    return resample(images, displace(pixel_points(images), controls, sigma=sigma), edge=edge)


def _compute_gaussian_weights(pixel_count: int, knot_count: int, sigma: float) -> np.ndarray:
    """Compute weights of shape (pixel_count, knot_count) that sum to 1 for each pixel."""
    knot_positions = (np.arange(knot_count) + 0.5) * pixel_count / knot_count - 0.5
    exponents = -0.5 * np.square((np.arange(pixel_count)[:, None] - knot_positions) / sigma)
    weights = np.exp(exponents - exponents.max(axis=1, keepdims=True))
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _clip_to_padding(coordinates: jax.Array, size: int) -> jax.Array:
    return coordinates.clip(-1, size)


def _reflect_at_edges(coordinates: jax.Array, size: int) -> jax.Array:
    if size == 1:
        return jnp.zeros_like(coordinates)
    period = 2 * (size - 1)
    return jnp.abs(coordinates - period * jnp.round(coordinates / period))


_EDGE_MODES: dict[str, Callable[[jax.Array, int], jax.Array]] = {
    "black": _clip_to_padding,
    "mirror": _reflect_at_edges,
}
