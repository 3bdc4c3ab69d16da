"""Detecting and removing the compression noise and interpolated edges of masks.

A level is a color or gray level that fills a region of a mask. Every other color is either a thin
or nearby class, or an artifact. Artifacts are many, and rarely fill a 3x3 window.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from icnjax.data.segmentation.label_map import Color

NOISE_RADIUS = 31
"""The largest difference in any channel between a level and its noisy values."""

_MAX_FLAT_RANGE = 15  # The range of values in a 3x3 window of a noisy region.
_MIN_FLAT_FRACTION = 0.005  # Of a mask's pixels, for a level without uniform windows.
_MIN_NEARBY_FLAT_FRACTION = 0.05
_MIN_UNIFORM_PIXELS = 16
_MIN_UNIFORM_FRACTION = 0.25  # Of a color's pixels, for it to fill a region.
_MIN_ARTIFACT_COUNT = 3
_MIN_ARTIFACT_COUNT_FOR_THIN_OBJECTS = 16
_MAX_SUMMARY_COLORS = 256


class MaskSummary(NamedTuple):
    """Statistics of a mask at its original size. A gray level counts as an RGB color.

    Attributes:
        colors: The distinct colors, most frequent first, or the 257 most frequent ones.
        levels: The pixel count of each level. The levels are more than `NOISE_RADIUS` apart.
        other_pixel_count: The number of pixels whose color is not a level.
        other_uniform_count: The number of those whose 3x3 window has a single color.
        has_nearby_regions: Whether colors within `NOISE_RADIUS` of a level fill regions of their
            own, as class indices do.
        is_lossy: Whether the file format has lossy compression.
    """

    colors: list[Color]
    levels: dict[Color, int]
    other_pixel_count: int
    other_uniform_count: int
    has_nearby_regions: bool
    is_lossy: bool


def pack_colors(pixels: np.ndarray) -> np.ndarray:
    """Convert RGB colors to integers that sort in the same order.

    Args:
        pixels: Values in [0, 255], of shape (..., 3).

    Returns:
        int32 codes of shape (...).
    """
    red, green, blue = np.moveaxis(pixels, -1, 0)
    return red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue


def summarize_mask(mask: np.ndarray, is_lossy: bool) -> MaskSummary:
    """Find the levels of a mask, and measure how its other colors are distributed.

    Args:
        mask: uint8 values of shape (H, W), or RGB colors of shape (H, W, 3).
        is_lossy: Whether the file format has lossy compression.

    Returns:
        The summary.
    """
    codes = (mask if mask.ndim == 2 else pack_colors(mask)).ravel()
    local_range = _compute_local_range(mask).ravel()
    # Most windows are uniform, so counting the others and subtracting is faster.
    is_textured = local_range > 0
    unique_codes, pixel_counts = np.unique(codes, return_counts=True)
    textured_indices = np.searchsorted(unique_codes, codes[is_textured])
    edge_indices = textured_indices[local_range[is_textured] > _MAX_FLAT_RANGE]
    uniform_counts = pixel_counts - np.bincount(textured_indices, minlength=len(unique_codes))
    flat_counts = pixel_counts - np.bincount(edge_indices, minlength=len(unique_codes))
    shifts = (0, 0, 0) if mask.ndim == 2 else (16, 8, 0)
    colors = unique_codes[:, None] >> np.array(shifts) & 255

    level_indices, distances = _find_levels(colors, pixel_counts, uniform_counts, flat_counts)
    other_pixel_count = int(pixel_counts[distances > 0].sum())
    other_uniform_count = int(uniform_counts[distances > 0].sum())
    nearby_flat_count = flat_counts[
        (distances > _MAX_FLAT_RANGE) & (distances <= NOISE_RADIUS)
    ].sum()
    frequent_indices = np.argsort(-pixel_counts, kind="stable")[: _MAX_SUMMARY_COLORS + 1]
    return MaskSummary(
        colors=[tuple(color) for color in colors[frequent_indices].tolist()],
        levels={tuple(colors[index].tolist()): int(pixel_counts[index]) for index in level_indices},
        other_pixel_count=other_pixel_count,
        other_uniform_count=other_uniform_count,
        has_nearby_regions=bool(
            other_uniform_count > max(other_pixel_count / 2, _MIN_FLAT_FRACTION * codes.size)
            or nearby_flat_count > _MIN_NEARBY_FLAT_FRACTION * codes.size
        ),
        is_lossy=is_lossy,
    )


def find_noisy_levels(summaries: Sequence[MaskSummary]) -> list[Color] | None:
    """Decide whether masks have artifacts and, if so, find the levels that they were drawn with.

    Args:
        summaries: The summaries of a set of masks.

    Returns:
        At least two levels in ascending order, or None if every color is a class.
    """
    level_counts: collections.Counter[Color] = collections.Counter()
    for summary in summaries:
        level_counts.update(summary.levels)
    # A mask of 0 and 1 has no artifacts, even if the other masks of the set do.
    summaries = [summary for summary in summaries if max(map(max, summary.colors)) > 1]
    artifacts = {color for summary in summaries for color in summary.colors} - set(level_counts)
    is_lossy = any(summary.is_lossy for summary in summaries)
    if not is_lossy:
        pixel_count = sum(summary.other_pixel_count for summary in summaries)
        uniform_count = sum(summary.other_uniform_count for summary in summaries)
        could_be_indices = all(
            max(color) <= NOISE_RADIUS or min(color) == 255 for color in artifacts
        )
        if (
            len(artifacts) < _MIN_ARTIFACT_COUNT
            or uniform_count >= _MIN_UNIFORM_FRACTION * pixel_count
            or could_be_indices
        ):
            return None

    levels = _drop_nearby_colors(color for color, _ in level_counts.most_common())
    if len(levels) == 1 and len(artifacts) >= (
        1 if is_lossy else _MIN_ARTIFACT_COUNT_FOR_THIN_OBJECTS
    ):
        # Objects such as cracks are too thin to fill a window.
        background = levels[0]
        extreme = max(sorted(artifacts), key=lambda color: compute_distance(color, background))
        levels = _drop_nearby_colors([background, extreme])
    return sorted(set(map(_round_level, levels))) if len(levels) > 1 else None


def assign_levels(mask: np.ndarray, levels: Sequence[Color]) -> tuple[np.ndarray, float]:
    """Assign each pixel of a noisy mask to a level.

    A pixel takes the nearest level. A blend of two levels can be nearest to a third, so with more
    than two, a pixel that matches none takes the level of the closest pixel that does.

    Args:
        mask: uint8 values of shape (H, W), or RGB colors of shape (H, W, 3).
        levels: At most 256 colors.

    Returns:
        uint8 indices into `levels` of shape (H, W), and the fraction of the pixels that lie within
        `NOISE_RADIUS` of a level.
    """
    from scipy import ndimage, spatial  # Slow to import, and rarely needed.

    if mask.ndim == 2:
        colors, inverse = np.arange(256)[:, None].repeat(3, axis=1), mask
    else:
        codes = pack_colors(mask)
        unique_codes = np.unique(codes)
        colors = unique_codes[:, None] >> np.array([16, 8, 0]) & 255
        inverse = np.searchsorted(unique_codes, codes)
    _, nearest = spatial.KDTree(levels).query(colors)
    is_match = (np.abs(colors - np.array(levels)[nearest]).max(axis=1) <= NOISE_RADIUS)[inverse]
    indices = nearest.astype(np.uint8)[inverse]
    if len(levels) > 2 and is_match.any() and not is_match.all():
        closest_match = ndimage.distance_transform_edt(
            ~is_match, return_distances=False, return_indices=True
        )
        indices = indices[tuple(closest_match)]
    return indices, float(is_match.mean())


def find_unmatched_colors(colors: Iterable[Color], levels: Sequence[Color]) -> list[Color]:
    """Find the colors that are not noisy values of any level.

    Args:
        colors: The colors to check.
        levels: The known levels.

    Returns:
        The colors that are more than `NOISE_RADIUS` from every level, in input order.
    """
    return [
        color
        for color in colors
        if all(compute_distance(color, level) > NOISE_RADIUS for level in levels)
    ]


def compute_distance(color: Color, other_color: Color) -> int:
    """Compute the Chebyshev distance between two colors.

    Args:
        color: An RGB color.
        other_color: Another RGB color.

    Returns:
        The largest difference in any channel.
    """
    return max(abs(value - other) for value, other in zip(color, other_color, strict=True))


def _find_levels(
    colors: np.ndarray,
    pixel_counts: np.ndarray,
    uniform_counts: np.ndarray,
    flat_counts: np.ndarray,
) -> tuple[list[int], np.ndarray]:
    """Return the indices of the levels among (K, 3) `colors`, and each color's distance to one.

    A level either fills uniform windows itself, or is the mode of noisy colors that fill flat ones.
    """
    min_uniform_counts = np.maximum(_MIN_UNIFORM_FRACTION * pixel_counts, _MIN_UNIFORM_PIXELS)
    is_uniform = uniform_counts >= min_uniform_counts
    min_flat_count = _MIN_FLAT_FRACTION * pixel_counts.sum()
    is_candidate = flat_counts > 0
    level_distances = np.full(len(colors), 255)
    level_indices: list[int] = []
    for _ in range(_MAX_SUMMARY_COLORS):
        if flat_counts[is_candidate].sum() < min_flat_count:
            is_candidate &= is_uniform
        if not is_candidate.any():
            break
        index = int(np.argmax(flat_counts * is_candidate))
        distances = np.abs(colors - colors[index]).max(axis=1)
        is_member = (distances <= _MAX_FLAT_RANGE) & (level_distances > NOISE_RADIUS)
        min_count = max(min_flat_count, _MIN_UNIFORM_FRACTION * pixel_counts[is_member].sum())
        if is_uniform[index] or flat_counts[is_member].sum() >= min_count:
            level_indices.append(index)
            level_distances = np.minimum(level_distances, distances)
            is_candidate &= distances > NOISE_RADIUS
        else:
            is_candidate &= ~is_member | is_uniform
    return level_indices, level_distances


def _drop_nearby_colors(colors: Iterable[Color]) -> list[Color]:
    """Keep each color that is more than `NOISE_RADIUS` from all those kept before it."""
    levels: list[Color] = []
    for color in colors:
        levels += find_unmatched_colors([color], levels)
    return levels


def _round_level(level: Color) -> Color:
    """Round a level that is nearly black or nearly white."""
    if max(level) <= _MAX_FLAT_RANGE:
        return (0, 0, 0)
    return (255, 255, 255) if min(level) >= 255 - _MAX_FLAT_RANGE else level


def _compute_local_range(mask: np.ndarray) -> np.ndarray:
    """Return the largest range of any channel in each pixel's 3x3 window, of shape (H, W)."""
    local_range = np.zeros(mask.shape[:2], np.uint8)
    for channel in np.moveaxis(np.atleast_3d(mask), -1, 0):
        padded = np.pad(channel, 1, mode="edge")
        extremes = []
        for select in (np.maximum, np.minimum):
            rows = select(select(padded[:-2], padded[1:-1]), padded[2:])
            extremes.append(select(select(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:]))
        np.maximum(local_range, extremes[0] - extremes[1], out=local_range)
    return local_range
