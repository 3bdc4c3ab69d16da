"""Blending the logits of overlapping tiles into one label image, a row of tiles at a time."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from icnjax.data.segmentation.tiling import Tile


def blend_tile_labels(
    tiles: Sequence[Tile],
    logits_by_tile: Iterable[np.ndarray],
    scaled_shape: Sequence[int],
    output_shape: Sequence[int],
) -> np.ndarray:
    """Average the logits of overlapping tiles, resize them, and take the argmax.

    Each tile is weighted by a Hann window, so its weight falls to zero at its border, where it
    lacks context. Only the logits of one row of tiles are held in memory.

    Args:
        tiles: All tiles of the scaled image, in row-major order.
        logits_by_tile: The logits of each tile, of shape (classes, tile height, tile width).
        scaled_shape: The height and width of the image that was tiled.
        output_shape: The height and width of the result.

    Returns:
        uint8 class indices of shape `output_shape`.
    """
    height, width = scaled_shape
    row_weights = _compute_weights([tile.window[0] for tile in tiles], height)
    column_weights = _compute_weights([tile.window[1] for tile in tiles], width)
    next_top_by_top = dict(zip(row_weights, [*list(row_weights)[1:], None], strict=True))
    last_left = max(column_weights)
    rows_per_output_row = height / output_shape[0]
    margin = math.ceil(rows_per_output_row) + 1  # The rows that the resampling filter reads.

    labels = np.empty(output_shape, np.uint8)
    band: np.ndarray | None = None  # The weighted sum of the logits from row `band_top` on.
    band_top = output_top = 0
    for tile, logits in zip(tiles, logits_by_tile, strict=True):
        if band is None:
            band_height = min(logits.shape[1] + 3 * margin + 1, height)
            band = np.zeros((len(logits), band_height, width), np.float32)
        top, left = (span.start for span in tile.window)
        weights = np.outer(row_weights[top], column_weights[left])
        row_count, column_count = weights.shape
        band[:, top - band_top :][:, :row_count, left : left + column_count] += (
            weights * logits[:, :row_count, :column_count]
        )
        if left != last_left:
            continue

        # No later tile overlaps the rows above `next_top`.
        next_top = next_top_by_top[top]
        output_bottom = len(labels)
        if next_top is not None:
            output_bottom = max(math.floor((next_top - margin) / rows_per_output_row), output_top)
        source_top, source_bottom = (
            min(row * rows_per_output_row, height) - band_top for row in (output_top, output_bottom)
        )
        _write_labels(
            labels[output_top:output_bottom],
            band[:, : height - band_top],
            source_box=(0, source_top, width, source_bottom),
        )
        output_top = output_bottom
        finished_row_count = max(math.floor(source_bottom) - margin, 0)
        _shift_rows_up(band, finished_row_count)
        band_top += finished_row_count
    return labels


def _compute_weights(windows: Sequence[slice], length: int) -> dict[int, np.ndarray]:
    """Map each window's start, in ascending order, to weights that sum to 1 at every position."""
    window_length = windows[0].stop - windows[0].start
    hann_window = np.hanning(window_length + 2)[1:-1][:length]  # Without the zeros at its ends.
    starts = sorted({window.start for window in windows})
    total_weights = np.zeros(length)
    for start in starts:
        total_weights[start : start + window_length] += hann_window
    return {
        start: (hann_window / total_weights[start : start + window_length]).astype(np.float32)
        for start in starts
    }


def _shift_rows_up(band: np.ndarray, row_count: int) -> None:
    """Drop the first rows of a (classes, H, W) array in place, and fill its end with zeros."""
    kept_row_count = band.shape[1] - row_count
    for class_logits in band:  # One class at a time, because an overlapping copy is buffered.
        class_logits[:kept_row_count] = class_logits[row_count:]
        class_logits[kept_row_count:] = 0


def _write_labels(
    labels: np.ndarray, logits: np.ndarray, source_box: tuple[float, float, float, float]
) -> None:
    """Resize a box of (classes, H, W) `logits` to the shape of `labels`, and write the argmax."""
    if labels.size == 0:
        return
    height, width = labels.shape
    # A running maximum needs memory for one resized class at a time.
    max_logits = np.full(labels.shape, -np.inf, np.float32)
    for label, class_logits in enumerate(logits):
        logit_image = Image.fromarray(class_logits)
        resized_logits = np.asarray(
            logit_image.resize((width, height), Image.Resampling.BILINEAR, source_box)
        )
        np.copyto(labels, label, where=resized_logits > max_logits)
        np.maximum(max_logits, resized_logits, out=max_logits)
