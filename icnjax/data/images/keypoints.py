"""Multi-scale keypoints of thumbnails, with descriptors that are invariant to mirroring."""

from typing import NamedTuple

import numpy as np

from icnjax.data.images.neighbors import quantize_descriptors

# For each thumbnail size, the number of keypoints at each Gaussian sigma in pixels.
_KEYPOINT_COUNTS = {
    32: {1.2: 5, 1.5: 4, 1.9: 3, 2.4: 2},
    64: {1.6: 14, 2.0: 12, 2.5: 10, 3.2: 8, 4.0: 6, 5.0: 4},
}
_PATCH_SIZE = 5
_PATCH_SPACING = 1.5  # In sigmas.
_BORDER_WIDTH = 2.5  # In sigmas.
_MIN_RESPONSE = 0.05
_BATCH_PIXELS = 2**17


class Keypoints(NamedTuple):
    """K keypoints of several images.

    Attributes:
        image_indices: The image of each keypoint, in ascending order; shape (K,).
        positions: The row and column, as fractions of the image's sides; shape (K, 2).
        sigmas: The scale, in thumbnail pixels; shape (K,).
        is_flipped: Whether the patch was reversed along each axis to give the descriptor its
            canonical orientation; shape (K, 2).
        descriptors: int8 of shape (K, D).
    """

    image_indices: np.ndarray
    positions: np.ndarray
    sigmas: np.ndarray
    is_flipped: np.ndarray
    descriptors: np.ndarray


def detect_keypoints(thumbnails: np.ndarray, indices: np.ndarray) -> Keypoints:
    """Detect the strongest blobs and saddles of each image, by the determinant of the Hessian.

    Args:
        thumbnails: uint8 of shape (N, S, S), where S is 32 or 64.
        indices: The images to process, in ascending order. There must be at least one.

    Returns:
        The keypoints. An image without contrast has none.
    """
    size = thumbnails.shape[-1]
    batch_size = _BATCH_PIXELS // size**2
    parts = []
    for start in range(0, len(indices), batch_size):
        batch_indices = indices[start : start + batch_size]
        images = thumbnails[batch_indices].astype(np.float64)
        for sigma, count in _KEYPOINT_COUNTS[size].items():
            part = _detect_at_scale(images, sigma, count)
            parts.append(part._replace(image_indices=batch_indices[part.image_indices]))
    fields = [np.concatenate(field) for field in zip(*parts, strict=True)]
    order = np.argsort(fields[0], kind="stable")
    return Keypoints(*(field[order] for field in fields))


def compute_low_frequencies(images: np.ndarray, frequency_count: int) -> np.ndarray:
    """Compute the lowest DCT coefficients, weighted by frequency to equalize their variances.

    Args:
        images: Shape (N, S, S).
        frequency_count: The number of frequencies F along each axis.

    Returns:
        Floats of shape (N, F, F). The constant coefficient is zero.
    """
    size = images.shape[-1]
    frequencies = np.arange(frequency_count)
    basis = np.cos(np.pi * frequencies[:, None] * (np.arange(size) + 0.5) / size)
    return basis @ images @ basis.T * np.hypot(frequencies[:, None], frequencies)


def _detect_at_scale(images: np.ndarray, sigma: float, count: int) -> Keypoints:
    """Return up to `count` keypoints of each of `images`, which have shape (B, S, S)."""
    image_count, size, _ = images.shape
    kernel = np.exp(-0.5 * ((np.arange(size)[:, None] - np.arange(size)) / sigma) ** 2)
    kernel /= kernel.sum(axis=1, keepdims=True)
    blurred = (kernel @ images @ kernel.T.copy()).astype(np.float32)

    border = round(_BORDER_WIDTH * sigma)
    interior = slice(border - 2, size - border + 2)
    # With the batch axis last, the shifted slices below are long contiguous runs.
    response = _compute_hessian_response(blurred[:, interior, interior].transpose(1, 2, 0).copy())
    row_maxima = np.maximum(np.maximum(response[:-2], response[2:]), response[1:-1])
    maxima = np.maximum(np.maximum(row_maxima[:, :-2], row_maxima[:, 2:]), row_maxima[:, 1:-1])
    is_peak = response[1:-1, 1:-1] >= np.maximum(maxima, _MIN_RESPONSE / sigma**4)
    rows, columns, image_indices = np.unravel_index(np.flatnonzero(is_peak), is_peak.shape)
    rows, columns = rows + 1, columns + 1

    order = np.lexsort((-response[rows, columns, image_indices], image_indices))
    first_indices = np.searchsorted(image_indices[order], np.arange(image_count))
    strongest = order[np.arange(len(order)) - first_indices[image_indices[order]] < count]
    rows, columns, image_indices = rows[strongest], columns[strongest], image_indices[strongest]

    steps = np.arange(-1, 2)[:, None]
    row_offsets = _interpolate_peak(response[rows + steps, columns, image_indices])
    column_offsets = _interpolate_peak(response[rows, columns + steps, image_indices])
    positions = np.stack([rows + row_offsets, columns + column_offsets], axis=1) + (border - 1)

    patches = _sample_patches(blurred, image_indices, positions, _PATCH_SPACING * sigma)
    coefficients = compute_low_frequencies(patches, _PATCH_SIZE)
    # Reversing an axis negates its odd frequencies.
    is_flipped = np.stack([coefficients[:, 1, 0], coefficients[:, 0, 1]], axis=1) < 0
    coefficients[is_flipped[:, 0], 1::2] *= -1
    coefficients[is_flipped[:, 1], :, 1::2] *= -1
    return Keypoints(
        image_indices=image_indices,
        positions=((positions + 0.5) / size).astype(np.float32),
        sigmas=np.full(len(positions), sigma, np.float32),
        is_flipped=is_flipped,
        descriptors=quantize_descriptors(coefficients.reshape(-1, _PATCH_SIZE**2)[:, 1:]),
    )


def _compute_hessian_response(images: np.ndarray) -> np.ndarray:
    """Return the absolute Hessian determinant of shape (H - 2, W - 2, B) for (H, W, B) images."""
    doubled = 2 * images[1:-1, 1:-1]
    vertical = images[2:, 1:-1] + images[:-2, 1:-1] - doubled
    horizontal = images[1:-1, 2:] + images[1:-1, :-2] - doubled
    row_differences = images[2:] - images[:-2]
    mixed = (row_differences[:, 2:] - row_differences[:, :-2]) / 4
    return np.abs(vertical * horizontal - mixed**2)


def _interpolate_peak(values: np.ndarray) -> np.ndarray:
    """Return the offset of the vertex of the parabola through `values`, of shape (3, K)."""
    before, peak, after = values
    return (after - before) / np.maximum(2 * (2 * peak - before - after), 1e-12)


def _sample_patches(
    images: np.ndarray, image_indices: np.ndarray, positions: np.ndarray, spacing: float
) -> np.ndarray:
    """Interpolate a square grid around each position bilinearly, repeating the border pixels."""
    size = images.shape[-1]
    offsets = (np.arange(_PATCH_SIZE) - _PATCH_SIZE // 2) * spacing
    coordinates = np.clip(positions[:, :, None] + offsets, 0, size - 1.001)
    lower = coordinates.astype(int)
    fractions = (coordinates - lower).astype(np.float32)
    row_fractions, column_fractions = fractions[:, 0, :, None], fractions[:, 1, None, :]
    corners = (image_indices[:, None, None] * size + lower[:, 0, :, None]) * size
    corners = corners + lower[:, 1, None, :]
    top, bottom = (
        images.take(left) * (1 - column_fractions) + images.take(left + 1) * column_fractions
        for left in (corners, corners + size)
    )
    return top * (1 - row_fractions) + bottom * row_fractions
