"""Label-preserving image operations, with bounded parameters that can be sampled or optimized.

Every parameter lies in [-1, 1]. 0 is the identity, and -1 and 1 are the bounds that the operation's
factory received.
"""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp

from icnjax.checks import check_integer, check_number
from icnjax.errors import UsageError, get_by_name
from icnjax.ops import erasing, photometric, warps

type Parameters = dict[str, jax.Array]
"""The parameters of each operation of a `Transform` by name, of shape (N, *operation.shape)."""


class Operation(NamedTuple):
    """Pure functions of a batch that are differentiable in parameters of shape (N, *shape).

    Attributes:
        shape: The shape of one image's parameters.
        move: For a warp, `move(points, parameters)` gives new sampling points of shape
            (N, 2, H, W), as in `icnjax.ops.warps`.
        paint: For any other change, `paint(key, images, parameters)` gives new images.
        select_erased_cells: For an erasing operation, `select_erased_cells(parameters)` gives the
            mask of shape (N, grid rows, grid columns) that the report displays.
        name: The name that is recorded with a run.
        settings: The settings that are recorded with a run, which resumes only with equal ones.
    """

    shape: tuple[int, ...]
    move: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    paint: Callable[[jax.Array, jax.Array, jax.Array], jax.Array] | None = None
    select_erased_cells: Callable[[jax.Array], jax.Array] | None = None
    name: str = ""
    settings: Mapping[str, object] = MappingProxyType({})


def affine(
    *,
    rotation: float = 15.0,
    zoom: float = 0.15,
    stretch: float = 0.15,
    shear: float = 0.25,
    shift: float = 0.09,
) -> Operation:
    """Create an affine warp about the center of the image.

    Args:
        rotation: The maximum rotation in degrees, in [0, 180].
        zoom: The maximum natural logarithm of the scale factor, in [0, 1].
        stretch: The maximum natural logarithm of the factor that scales one axis up and the other
            down, in [0, 1].
        shear: The maximum shear as a slope, in [0, 1].
        shift: The maximum translation as a fraction of the height or the width, in [0, 1].

    Returns:
        An operation with six parameters: rotation, zoom, stretch, shear, row shift, column shift.

    Raises:
        UsageError: If a setting is out of range.
    """
    check_number("operations.affine.rotation", rotation, 0, 180)
    check_number("operations.affine.zoom", zoom, 0, 1)
    check_number("operations.affine.stretch", stretch, 0, 1)
    check_number("operations.affine.shear", shear, 0, 1)
    check_number("operations.affine.shift", shift, 0, 1)

    def move(points: jax.Array, parameters: jax.Array) -> jax.Array:
        # Built here, so that calling the factory does not start a JAX backend.
        bounds = jnp.array([math.radians(rotation), zoom, stretch, shear, shift, shift])
        angle, log_zoom, log_stretch, slope, row_shift, column_shift = (parameters * bounds).T
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        row_scale, column_scale = jnp.exp(log_zoom + log_stretch), jnp.exp(log_zoom - log_stretch)
        height, width = points.shape[2:]
        row_coefficients = [row_scale * cos, -row_scale * sin, row_shift * height]
        column_coefficients = [
            column_scale * (sin + slope * cos),
            column_scale * (cos - slope * sin),
            column_shift * width,
        ]
        matrices = jnp.array([row_coefficients, column_coefficients]).transpose(2, 0, 1)
        return warps.move_affinely(points, matrices)

    settings = {
        "rotation": rotation,
        "zoom": zoom,
        "stretch": stretch,
        "shear": shear,
        "shift": shift,
    }
    return Operation(shape=(6,), move=move, name="affine", settings=settings)


def elastic(*, shift: float = 0.11, sigma: float = 0.14, knots: int = 4) -> Operation:
    """Create an elastic warp, by a smooth displacement field over a square grid of knots.

    Args:
        shift: The maximum displacement of a knot as a fraction of the shorter side, in [0, 1].
        sigma: The standard deviation of the smoothing Gaussian as a fraction of the shorter side,
            above 0.
        knots: The number of knots along each axis, in [1, 512].

    Returns:
        An operation whose parameters are displacements of shape (2, knots, knots).

    Raises:
        UsageError: If a setting is out of range.
    """
    check_number("operations.elastic.shift", shift, 0, 1)
    check_number("operations.elastic.sigma", sigma, 0, exclude_minimum=True)
    check_integer("operations.elastic.knots", knots, 1, 512)

    def move(points: jax.Array, parameters: jax.Array) -> jax.Array:
        shorter_side = min(points.shape[2:])
        controls = parameters * (shift * shorter_side)
        return warps.displace(points, controls, sigma=sigma * shorter_side)

    settings = {"shift": shift, "sigma": sigma, "knots": knots}
    return Operation(shape=(2, knots, knots), move=move, name="elastic", settings=settings)


def stroke(*, width: float = 0.5) -> Operation:
    """Create an operation that widens or narrows bright strokes.

    Args:
        width: The maximum change on each side of a stroke in pixels, in [0, 1].

    Returns:
        An operation with one scalar parameter.

    Raises:
        UsageError: If `width` is out of range.
    """
    check_number("operations.stroke.width", width, 0, 1)

    def paint(key: jax.Array, images: jax.Array, parameters: jax.Array) -> jax.Array:
        return photometric.thicken(images, parameters * width)

    return Operation(shape=(), paint=paint, name="stroke", settings={"width": width})


def contrast(*, scale: float = 0.4) -> Operation:
    """Create an operation that multiplies the contrast by `exp(-scale)` to `exp(scale)`.

    Args:
        scale: The maximum natural logarithm of the factor, in [0, 4].

    Returns:
        An operation with one scalar parameter.

    Raises:
        UsageError: If `scale` is out of range.
    """
    check_number("operations.contrast.scale", scale, 0, 4)

    def paint(key: jax.Array, images: jax.Array, parameters: jax.Array) -> jax.Array:
        return photometric.scale_contrast(images, parameters * scale)

    return Operation(shape=(), paint=paint, name="contrast", settings={"scale": scale})


def colour(*, brightness: float = 0.15, tint: float = 0.05, saturation: float = 0.5) -> Operation:
    """Create an operation that changes brightness and, in RGB images, saturation and tint.

    Args:
        brightness: The maximum offset of all channels, in [0, 1].
        tint: The maximum additional offset of each channel, in [0, 1].
        saturation: The maximum natural logarithm of the saturation factor, in [0, 4].

    Returns:
        An operation with five parameters: brightness, saturation, and a tint for each channel.

    Raises:
        UsageError: If a setting is out of range.
    """
    check_number("operations.colour.brightness", brightness, 0, 1)
    check_number("operations.colour.tint", tint, 0, 1)
    check_number("operations.colour.saturation", saturation, 0, 4)

    def paint(key: jax.Array, images: jax.Array, parameters: jax.Array) -> jax.Array:
        images = photometric.shift_colour(images, parameters[:, 0] * brightness)
        if images.shape[-1] != 3:
            return images
        images = photometric.scale_saturation(images, parameters[:, 1] * saturation)
        return photometric.shift_colour(images, parameters[:, 2:] * tint)

    settings = {"brightness": brightness, "tint": tint, "saturation": saturation}
    return Operation(shape=(5,), paint=paint, name="colour", settings=settings)


_FILL_SAMPLERS: dict[str, Callable[[jax.Array, tuple[int, ...]], jax.Array]] = {
    "blank": lambda key, shape: jnp.zeros(()),
    "noise": jax.random.uniform,
}


def erase(*, cells: int = 4, count: int = 1, fill: str = "blank") -> Operation:
    """Create an operation that erases the cells of a square grid with the highest positive scores.

    Args:
        cells: The number of cells along each axis, in [2, 64].
        count: The maximum number of cells to erase, in [1, 256] and below `cells ** 2`.
        fill: "blank" for zeros, or "noise" for uniform noise in [0, 1).

    Returns:
        An operation whose parameters are scores of shape (cells, cells).

    Raises:
        UsageError: If a setting is out of range, or `fill` is not one of these names.
    """
    check_integer("operations.erase.cells", cells, 2, 64)
    check_integer("operations.erase.count", count, 1, 256)
    if count >= cells**2:
        raise UsageError(
            f"operations.erase.count must be below the {cells**2} cells of the {cells}x{cells} "
            f"grid, got {count}, which would erase the entire image."
        )
    sample_fill = get_by_name("operations.erase.fill", fill, _FILL_SAMPLERS)

    def select_erased_cells(scores: jax.Array) -> jax.Array:
        return erasing.top_cells(scores, count)

    def paint(key: jax.Array, images: jax.Array, scores: jax.Array) -> jax.Array:
        return erasing.erase(images, select_erased_cells(scores), sample_fill(key, images.shape))

    return Operation(
        shape=(cells, cells),
        paint=paint,
        select_erased_cells=select_erased_cells,
        name="erase",
        settings={"cells": cells, "count": count, "fill": fill},
    )


OPERATIONS: dict[str, Callable[..., Operation]] = {
    "affine": affine,
    "elastic": elastic,
    "stroke": stroke,
    "contrast": contrast,
    "colour": colour,
    "erase": erase,
}


class Transform(NamedTuple):
    """A composition of operations: all the warps in one resampling, then the others in order.

    `Transform()` is SCNN's default: the affine and the elastic warp with their default bounds.

    Attributes:
        operations: The operations by name, in the order in which they apply.
        edge: The values outside a warped image: "black" for zeros, or "mirror" for its reflection.
    """

    operations: Mapping[str, Operation] = MappingProxyType(
        {"affine": affine(), "elastic": elastic()}
    )
    edge: str = "black"

    def draw(self, key: jax.Array, count: int) -> Parameters:
        """Sample parameters uniformly from [-1, 1).

        Args:
            key: A PRNG key.
            count: The number of images.

        Returns:
            An array of shape (count, *operation.shape) for the name of each operation.
        """
        keys = jax.random.split(key, len(self.operations))
        return {
            name: jax.random.uniform(operation_key, (count, *operation.shape), minval=-1)
            for operation_key, (name, operation) in zip(keys, self.operations.items(), strict=True)
        }

    def apply(self, key: jax.Array, images: jax.Array, parameters: Parameters) -> jax.Array:
        """Transform images.

        Args:
            key: A PRNG key, for operations that add noise.
            images: Floats in [0, 1] of shape (N, H, W, C).
            parameters: Parameters in [-1, 1] for N images, as `draw` returns them.

        Returns:
            Images of the same shape, clipped to [0, 1].
        """
        images = self.move(images, parameters, warps.resample)
        for index, (name, operation) in enumerate(self.operations.items()):
            if operation.paint is not None:
                images = operation.paint(jax.random.fold_in(key, index), images, parameters[name])
        # `clip` would halve the gradient at exactly 0 and 1, which are most pixels of a digit.
        return jnp.where(images < 0, 0, jnp.where(images > 1, 1, images))

    def move(
        self,
        arrays: jax.Array,
        parameters: Parameters,
        resample_fn: Callable[..., jax.Array] = warps.resample_nearest,
    ) -> jax.Array:
        """Apply only the warps, for example to keep segmentation targets aligned with their images.

        Args:
            arrays: Shape (N, H, W, C).
            parameters: Parameters in [-1, 1] for N images, as `draw` returns them.
            resample_fn: Called as `resample_fn(arrays, points, edge=edge)`. The default is
                nearest-neighbor interpolation, which never blends labels.

        Returns:
            An array of the same shape.
        """
        warp_steps = [
            (operation.move, parameters[name])
            for name, operation in self.operations.items()
            if operation.move is not None
        ]
        if not warp_steps:
            return arrays
        points = warps.pixel_points(arrays)
        # Points map the output back to the input, so the last warp moves them first.
        for move_points, warp_parameters in reversed(warp_steps):
            points = move_points(points, warp_parameters)
        return resample_fn(arrays, points, edge=self.edge)

    def compute_erased_mask(self, images: jax.Array, parameters: Parameters) -> jax.Array | None:
        """Compute which pixels `apply` erases.

        Args:
            images: Shape (N, H, W, C). Only the shape is used.
            parameters: Parameters in [-1, 1] for N images, as `draw` returns them.

        Returns:
            Booleans of shape (N, H, W, 1), or None if no operation erases.
        """
        cell_masks = [
            operation.select_erased_cells(parameters[name])
            for name, operation in self.operations.items()
            if operation.select_erased_cells is not None
        ]
        if not cell_masks:
            return None
        pixel_mask = jnp.zeros((*images.shape[:3], 1))
        for cell_mask in cell_masks:
            pixel_mask = erasing.erase(pixel_mask, cell_mask, fill=1.0)
        return pixel_mask > 0.5
