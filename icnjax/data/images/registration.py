"""Aligning pairs of thumbnails, and measuring how well their overlapping regions agree."""

from typing import NamedTuple

import numpy as np

_MIN_OVERLAP_AREA = 0.18
_MAX_SCALE = 2.5
_SAMPLING_SIGMA = 0.6  # In grid cells.
_BATCH_SIZE = 256
# The grid size of each Gauss-Newton step, and the correlation that a pair needs to take it.
_STEPS = ((10, 0.5), (10, 0.75), (14, 0.8), (20, 0.85), (20, 0.9))
_COMPARISON_GRID_SIZE = 20
_MAX_MISMATCH = 0.07
_NOISE_GRADIENT = 2.0  # In gray levels per grid cell.


class Alignments(NamedTuple):
    """P pairs of images, each with the map `scale * position + offset` from first to second.

    Positions are a row and a column, as fractions of the image's sides.

    Attributes:
        pairs: Image indices of shape (P, 2).
        scales: Shape (P, 2). A negative value mirrors the axis.
        offsets: Shape (P, 2).
    """

    pairs: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray

    def select(self, selection: np.ndarray | slice) -> Alignments:
        """Select some of the pairs.

        Args:
            selection: Indices, a boolean mask or a slice.

        Returns:
            The selected alignments.
        """
        return Alignments(self.pairs[selection], self.scales[selection], self.offsets[selection])


def concatenate_alignments(parts: list[Alignments]) -> Alignments:
    """Join several sets of alignments.

    Args:
        parts: At least one set.

    Returns:
        The pairs of all sets, in order.
    """
    return Alignments(*(np.concatenate(field) for field in zip(*parts, strict=True)))


def verify_alignments(thumbnails: np.ndarray, candidates: Alignments) -> Alignments:
    """Refine approximate alignments, and keep those whose overlapping regions are the same.

    Args:
        thumbnails: uint8 of shape (N, S, S).
        candidates: The initial estimates.

    Returns:
        The refined alignments of the matching pairs.
    """
    matches = [candidates.select(slice(0))]
    for start in range(0, len(candidates.pairs), _BATCH_SIZE):
        batch = candidates.select(slice(start, start + _BATCH_SIZE))
        for grid_size, min_correlation in _STEPS:
            batch = _refine(thumbnails, _select_overlapping(batch), grid_size, min_correlation)
        batch = _select_overlapping(batch)
        first, second = _sample_overlap(thumbnails, batch, _COMPARISON_GRID_SIZE)
        matches.append(batch.select(_have_same_gradients(first, second)))
    return concatenate_alignments(matches)


def _compute_overlap(alignments: Alignments) -> tuple[np.ndarray, np.ndarray]:
    """Return the center and the side lengths of the overlap in the first image, each (P, 2)."""
    ends = (np.array([0, 1])[:, None, None] - alignments.offsets) / alignments.scales
    start, stop = ends.min(axis=0).clip(0, 1), ends.max(axis=0).clip(0, 1)
    return (start + stop) / 2, stop - start


def _select_overlapping(alignments: Alignments) -> Alignments:
    """Keep the pairs whose scales are plausible, and whose overlap is large in both images."""
    magnitudes = np.abs(alignments.scales)
    is_plausible = ((magnitudes > 1 / _MAX_SCALE) & (magnitudes < _MAX_SCALE)).all(axis=1)
    alignments = alignments.select(is_plausible)
    _, lengths = _compute_overlap(alignments)
    areas = lengths.prod(axis=1) * np.minimum(1, magnitudes[is_plausible].prod(axis=1))
    return alignments.select(areas >= _MIN_OVERLAP_AREA)


def _sample_overlap(
    thumbnails: np.ndarray, alignments: Alignments, grid_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Resample the overlap in both images to shape (P, G, G), with equal blur and contrast."""
    centers, lengths = _compute_overlap(alignments)
    _, scales, offsets = alignments
    cells = lengths / (grid_size + 1)
    first = _resample(thumbnails[alignments.pairs[:, 0]], centers, cells, grid_size)
    second = _resample(
        thumbnails[alignments.pairs[:, 1]], scales * centers + offsets, scales * cells, grid_size
    )
    first -= first.mean(axis=(1, 2), keepdims=True)
    second -= second.mean(axis=(1, 2), keepdims=True)
    gain = np.sqrt((_sum_products(first, first) + 1) / (_sum_products(second, second) + 1))
    return first, second * gain[:, None, None]


def _resample(
    images: np.ndarray, centers: np.ndarray, cells: np.ndarray, grid_size: int
) -> np.ndarray:
    """Sample each image with a Gaussian filter, on a grid with the given centers and cell sizes."""
    size = images.shape[-1]
    grid = np.arange(grid_size) - (grid_size - 1) / 2
    coordinates = ((centers[..., None] + cells[..., None] * grid) * size - 0.5).astype(np.float32)
    # A thumbnail is already blurred by its own resampling, by about 0.4 pixels.
    variances = np.maximum((_SAMPLING_SIGMA * cells * size) ** 2 - 0.4**2, 0.45**2)
    exponents = (coordinates[..., None] - np.arange(size, dtype=np.float32)) ** 2
    exponents *= (-0.5 / variances).astype(np.float32)[..., None, None]
    weights = np.exp(np.maximum(exponents, -20, out=exponents))  # Subnormal numbers are slow.
    totals = weights @ np.ones(size, np.float32)
    samples = weights[:, 0] @ images.astype(np.float32) @ weights[:, 1].mT
    return samples / (totals[:, 0, :, None] * totals[:, 1, None, :])


def _sum_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("pyx,pyx->p", first, second)


def _refine(
    thumbnails: np.ndarray, alignments: Alignments, grid_size: int, min_correlation: float
) -> Alignments:
    """Drop the pairs below `min_correlation`, and take one Lucas-Kanade step for the others."""
    first, second = _sample_overlap(thumbnails, alignments, grid_size)
    is_correlated = _sum_products(first, second) > min_correlation * _sum_products(first, first)
    alignments = alignments.select(is_correlated)
    first, second = first[is_correlated], second[is_correlated]

    vertical, horizontal = _compute_gradients((first + second) / 2)
    difference = first - second
    residuals = difference[:, 1:, 1:] + difference[:, 1:, :-1]
    residuals = (residuals + difference[:, :-1, 1:] + difference[:, :-1, :-1]) / 4
    grid = np.arange(grid_size - 1, dtype=np.float32) - (grid_size - 2) / 2
    jacobians = np.stack([vertical, horizontal, vertical * grid[:, None], horizontal * grid], 1)
    jacobians = jacobians.reshape(-1, 4, len(grid) ** 2)
    hessians = jacobians @ jacobians.mT
    damping = 1e-3 * np.eye(4) * (hessians + 1)
    steps = np.linalg.solve(
        hessians + damping, jacobians @ residuals.reshape(-1, len(grid) ** 2, 1)
    )
    shifts, stretches = steps[:, :2, 0], steps[:, 2:, 0].clip(-0.3, 0.3)

    centers, lengths = _compute_overlap(alignments)
    shifted_centers = centers + shifts * lengths / (grid_size + 1)
    scales = alignments.scales * (1 + stretches)
    offsets = alignments.scales * shifted_centers + alignments.offsets - scales * centers
    return Alignments(alignments.pairs, scales, offsets)


def _compute_gradients(images: np.ndarray) -> np.ndarray:
    """Return the vertical and horizontal gradients between pixels, of shape (2, P, G-1, G-1)."""
    diagonal = images[:, 1:, 1:] - images[:, :-1, :-1]
    antidiagonal = images[:, 1:, :-1] - images[:, :-1, 1:]
    return np.stack([diagonal + antidiagonal, diagonal - antidiagonal]) / 2


def _have_same_gradients(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare gradients with equal weight for every textured cell.

    With equal weights, one high-contrast object on two different backgrounds does not match. A
    simple shape can match by chance, so the tolerance falls with the textured fraction.
    """
    first_gradients, second_gradients = _compute_gradients(first), _compute_gradients(second)
    energies = (first_gradients**2 + second_gradients**2).sum(axis=0)
    errors = ((first_gradients - second_gradients) ** 2).sum(axis=0)
    weights = 1 / (energies + 2 * _NOISE_GRADIENT**2)
    textured_fractions = (energies * weights).mean(axis=(1, 2))
    mismatches = (errors * weights).mean(axis=(1, 2))
    return mismatches < _MAX_MISMATCH * textured_fractions**3
