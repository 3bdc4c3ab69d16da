"""Finding the pairs of images that show the same content, whole or in part."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from icnjax.data.images.keypoints import compute_low_frequencies
from icnjax.data.images.neighbors import find_neighbors, quantize_descriptors
from icnjax.data.images.proposals import propose_from_keypoints, propose_from_windows
from icnjax.data.images.registration import Alignments, concatenate_alignments, verify_alignments

_COARSE_SIZE = 32
_DETAILED_SIZE = 64
_MAX_DETAILED_SMALL_IMAGES = 10_000
_MAX_DETAILED_IMAGES = 200_000
_MAX_SMALL_IMAGE_BYTES = 2**14
_COLOR_SIZE = 8
_BATCH_SIZE = 1024

_FREQUENCY_COUNT = 6
_MIN_IMAGE_SIMILARITY = 0.98
_MAX_COLOR_DIFFERENCE = 12
_FLIPS = np.array([(1, 1), (1, -1), (-1, 1), (-1, -1)])

_CANDIDATES_PER_IMAGE = {_COARSE_SIZE: 1, _DETAILED_SIZE: 6}
_MAX_WINDOW_SEARCH_IMAGES = 3000  # The search takes quadratic time.


class Thumbnails(NamedTuple):
    """The reduced images that are compared.

    Attributes:
        grayscale: uint8 of shape (N, S, S).
        colors: uint8 RGB of shape (N, 8, 8, 3).
    """

    grayscale: np.ndarray
    colors: np.ndarray

    def set_image(self, index: int, pixels: np.ndarray) -> None:
        """Reduce an image, and store it in place.

        Args:
            index: The index of the image.
            pixels: uint8 of shape (H, W, C). With fewer than three channels, the first is used.
        """
        image = Image.fromarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0])
        size = self.grayscale.shape[-1]
        image = image.resize((size, size), Image.Resampling.BILINEAR)
        self.grayscale[index] = image.convert("L")
        self.colors[index] = np.atleast_3d(np.asarray(image.reduce(size // _COLOR_SIZE)))


def allocate_thumbnails(image_count: int, byte_count: int) -> Thumbnails:
    """Allocate the thumbnails of a set of images.

    Detailed thumbnails reveal more crops, but take five times as long to match. Coarse ones are
    used where matching would dominate the indexing time or the memory.

    Args:
        image_count: The number of images.
        byte_count: The total size of the images in their source.

    Returns:
        Black thumbnails.
    """
    are_small = byte_count <= image_count * _MAX_SMALL_IMAGE_BYTES
    max_detailed_count = _MAX_DETAILED_SMALL_IMAGES if are_small else _MAX_DETAILED_IMAGES
    size = _DETAILED_SIZE if image_count <= max_detailed_count else _COARSE_SIZE
    return Thumbnails(
        grayscale=np.zeros((image_count, size, size), np.uint8),
        colors=np.zeros((image_count, _COLOR_SIZE, _COLOR_SIZE, 3), np.uint8),
    )


class WholeMatches(NamedTuple):
    """P pairs of images that are similar as a whole.

    Attributes:
        pairs: Image indices of shape (P, 2).
        is_mirrored: Whether one image is mirrored relative to the other; shape (P,).
        is_exact: Whether resampling and compression explain the difference in every region and
            color; shape (P,).
    """

    pairs: np.ndarray
    is_mirrored: np.ndarray
    is_exact: np.ndarray


def find_whole_matches(thumbnails: Thumbnails, indices: np.ndarray) -> WholeMatches:
    """Find the images that are nearly equal after resizing and mirroring.

    Args:
        thumbnails: The thumbnails of all images.
        indices: The images to compare. There must be at least one.

    Returns:
        Pairs of elements of `indices`. Each image is compared only with its nearest neighbors.
    """
    descriptors = []
    for start in range(0, len(indices), _BATCH_SIZE):
        images = thumbnails.grayscale[indices[start : start + _BATCH_SIZE]].astype(np.float64)
        # Mirroring changes only the signs of the coefficients.
        magnitudes = np.abs(compute_low_frequencies(images, _FREQUENCY_COUNT))
        descriptors.append(quantize_descriptors(magnitudes.reshape(len(images), -1)))
    neighbors = find_neighbors(
        np.concatenate(descriptors), np.arange(len(indices)), 3, _MIN_IMAGE_SIMILARITY
    )
    pairs = indices[neighbors.pairs]
    matches = [
        _compare_whole_images(thumbnails, batch)
        for batch in np.array_split(pairs, len(pairs) // _BATCH_SIZE + 1)
    ]
    return WholeMatches(*(np.concatenate(field) for field in zip(*matches, strict=True)))


def find_partial_matches(thumbnails: Thumbnails, indices: np.ndarray) -> Alignments:
    """Find the images that share a large region, at any scale and with any mirroring.

    Args:
        thumbnails: The thumbnails of all images.
        indices: The images to compare. There must be at least one.

    Returns:
        Pairs of elements of `indices`, with their alignments.
    """
    images = thumbnails.grayscale
    candidates = [propose_from_keypoints(images, indices, _CANDIDATES_PER_IMAGE[images.shape[-1]])]
    if len(indices) <= _MAX_WINDOW_SEARCH_IMAGES:
        candidates.append(propose_from_windows(images, indices))
    return verify_alignments(images, concatenate_alignments(candidates))


def _compare_whole_images(thumbnails: Thumbnails, pairs: np.ndarray) -> WholeMatches:
    """Return the matching ones among `pairs`. Images without contrast never match."""
    first_colors, second_colors = thumbnails.colors[pairs.T].astype(np.int16)
    color_differences = np.stack(
        [
            np.abs(first_colors - second_colors[:, ::rows, ::columns]).max(axis=(1, 2, 3))
            for rows, columns in _FLIPS
        ]
    )
    is_candidate = color_differences.min(axis=0) <= 2 * _MAX_COLOR_DIFFERENCE
    pairs, color_differences = pairs[is_candidate], color_differences[:, is_candidate]

    first, second = (_reduce(thumbnails.grayscale[indices], _COARSE_SIZE) for indices in pairs.T)
    differences = np.stack([first - second[:, ::rows, ::columns] for rows, columns in _FLIPS])
    errors = differences.std(axis=(2, 3))
    best = errors.argmin(axis=0), np.arange(len(pairs))
    contrasts = np.minimum(first.std(axis=(1, 2)), second.std(axis=(1, 2)))
    is_match = errors[best] < np.minimum(0.6 + contrasts / 10, contrasts / 4)
    local_errors = np.abs(_reduce(differences[best], _COARSE_SIZE // 2)).max(axis=(1, 2))
    is_exact = (local_errors < 3 + contrasts / 8) & (
        color_differences[best] <= _MAX_COLOR_DIFFERENCE
    )
    return WholeMatches(pairs[is_match], best[0][is_match] > 0, is_exact[is_match])


def _reduce(images: np.ndarray, size: int) -> np.ndarray:
    """Halve the sides of (N, S, S) images by averaging, unless they already have `size`."""
    images = images.astype(np.float32)
    if images.shape[-1] == size:
        return images
    rows = images[:, ::2] + images[:, 1::2]
    return (rows[:, :, ::2] + rows[:, :, 1::2]) / 4
