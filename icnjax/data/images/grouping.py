"""Grouping copies of an image, without merging the frames of a fixed camera.

Two relations are computed. Related images show the same content, whole or in part, and must stay
in one fold. The same picture is the narrower relation of a whole copy, which is the only reason
to remove an image from a split that the user defined.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from icnjax.data.images.deduplication import find_connected_components, link_equal_keys
from icnjax.data.images.matching import Thumbnails, find_partial_matches, find_whole_matches

_MAX_CAMERA_SHIFT = 0.04  # As a fraction of a side.
_MIN_SERIES_LENGTH = 3
_MAX_COPY_COUNT = 20
_MAX_GROUP_SIZE = 100
_MAX_GROUP_FRACTION = 0.05


class ImageGroups(NamedTuple):
    """The relations between N images.

    Attributes:
        group_ids: Integers of shape (N,), equal for related images and for equal keys.
        picture_ids: Integers of shape (N,), equal for identical, re-encoded and rescaled copies,
            and for mirrored copies with the same label.
        related_pairs: The directly related images, as indices of shape (P, 2). Where they form a
            chain that is too long for one group, a pair can span two groups.
    """

    group_ids: np.ndarray
    picture_ids: np.ndarray
    related_pairs: np.ndarray


def group_images(
    thumbnails: Thumbnails,
    digests: Sequence[bytes],
    labels: Sequence[Hashable],
    get_encoding: Callable[[int], Hashable],
    *,
    keys: Sequence[Hashable] = (),
    are_labels_classes: bool = True,
) -> ImageGroups:
    """Find the related images, and the copies of the same picture.

    Args:
        thumbnails: The thumbnails of N images.
        digests: The content digest of each image.
        labels: A value for each image that a copy has too, such as its class name.
        get_encoding: Returns the original size and the encoder settings of the image at an index.
            It is called only for images that have a match. The frames of one camera have equal
            encodings, whereas a conversion changes the encoding.
        keys: A value for each image, or empty. Images with equal truthy keys are related.
        are_labels_classes: Whether the splits are stratified by `labels`.

    Returns:
        The relations. The groups do not depend on the order of the images.
    """
    count = len(digests)
    _, distinct_indices, digest_ids = np.unique(digests, return_index=True, return_inverse=True)
    # From here on, an image is an index into the distinct images, in the order of their digests.
    thumbnails = Thumbnails(*(field[distinct_indices] for field in thumbnails))
    distinct_count = len(distinct_indices)
    id_by_label = {label: label_id for label_id, label in enumerate(dict.fromkeys(labels))}
    label_ids = np.array([id_by_label[labels[index]] for index in distinct_indices])
    class_ids = label_ids if are_labels_classes else np.zeros_like(label_ids)

    @functools.cache
    def get_distinct_encoding(image: int) -> Hashable:
        return get_encoding(int(distinct_indices[image]))

    whole = find_whole_matches(thumbnails, np.arange(distinct_count))
    whole_ids = find_connected_components(distinct_count, whole.pairs)
    partial = find_partial_matches(thumbnails, np.unique(whole_ids, return_index=True)[1])
    related_pairs = np.concatenate([whole.pairs, partial.pairs])
    related_ids = find_connected_components(distinct_count, related_pairs)

    shifts = np.maximum(np.abs(partial.offsets), np.abs(partial.scales + partial.offsets - 1))
    aligned_pairs = np.concatenate(
        [whole.pairs[~whole.is_mirrored], partial.pairs[shifts.max(axis=1) < _MAX_CAMERA_SHIFT]]
    )
    is_frame = _find_series(distinct_count, aligned_pairs, get_distinct_encoding)
    # The frames of a scene are split freely. A burst among many other images stays one group.
    is_scene = _find_dominant(
        is_frame, related_ids, class_ids, max_fraction=0.25, max_long_fraction=0.1
    )
    if are_labels_classes:
        # Content that most of a class shares, such as a rendered shape, defines the class.
        is_any_image = np.ones(distinct_count, bool)
        is_scene |= _find_dominant(
            is_any_image, related_ids, class_ids, max_fraction=1, max_long_fraction=0.6
        )

    first, second = whole.pairs.T
    is_copy = whole.is_exact & (~whole.is_mirrored | (label_ids[first] == label_ids[second]))
    for pair in np.flatnonzero(is_copy & ~whole.is_mirrored & (is_frame[first] | is_frame[second])):
        is_copy[pair] = get_distinct_encoding(first[pair]) != get_distinct_encoding(second[pair])
    # If frames are indistinguishable, a match does not tell which of them was copied.
    exact_pairs = whole.pairs[whole.is_exact & ~whole.is_mirrored]
    is_ambiguous = _find_series(distinct_count, exact_pairs, get_distinct_encoding)
    copy_pairs = whole.pairs[is_copy & ~is_ambiguous[first] & ~is_ambiguous[second]]

    related_pairs = np.concatenate([related_pairs[~is_scene[related_pairs[:, 0]]], copy_pairs])
    key_pairs = digest_ids[link_equal_keys(keys)]
    group_pairs = np.vstack([_limit_group_sizes(distinct_count, related_pairs), key_pairs])
    group_ids = find_connected_components(distinct_count, group_pairs)
    identical_pairs = np.stack([np.arange(count), distinct_indices[digest_ids]], axis=1)
    return ImageGroups(
        group_ids=group_ids[digest_ids],
        picture_ids=find_connected_components(distinct_count, copy_pairs)[digest_ids],
        related_pairs=np.vstack([distinct_indices[related_pairs], identical_pairs]),
    )


def _find_series(
    image_count: int, aligned_pairs: np.ndarray, get_encoding: Callable[[int], Hashable]
) -> np.ndarray:
    """Mark the aligned images that are too many, or too alike in encoding, to be copies."""
    cluster_ids = find_connected_components(image_count, aligned_pairs)
    cluster_sizes = np.bincount(cluster_ids)[cluster_ids]
    is_frame = cluster_sizes > _MAX_COPY_COUNT
    members_by_key: dict[Hashable, list[int]] = {}
    for image in np.flatnonzero((cluster_sizes >= _MIN_SERIES_LENGTH) & ~is_frame).tolist():
        members_by_key.setdefault((cluster_ids[image], get_encoding(image)), []).append(image)
    for members in members_by_key.values():
        is_frame[members] = len(members) >= _MIN_SERIES_LENGTH
    return is_frame


def _find_dominant(
    is_member: np.ndarray,
    related_ids: np.ndarray,
    class_ids: np.ndarray,
    max_fraction: float,
    max_long_fraction: float,
) -> np.ndarray:
    """Mark the related images whose members are too large a part of a class to be held out.

    Args:
        is_member: The images to count; shape (N,).
        related_ids: The component of each image; shape (N,).
        class_ids: The class of each image; shape (N,).
        max_fraction: The largest fraction of a class that a component's members may be.
        max_long_fraction: The same limit, for more than `_MAX_COPY_COUNT` members.

    Returns:
        A mask of shape (N,) that marks every image of the components above a limit.
    """
    _, cell_ids = np.unique(related_ids * (class_ids.max() + 1) + class_ids, return_inverse=True)
    fractions = np.bincount(cell_ids, is_member)[cell_ids] / np.bincount(class_ids)[class_ids]
    is_long = np.bincount(related_ids, is_member)[related_ids] > _MAX_COPY_COUNT
    is_dominant = fractions > np.where(is_long, max_long_fraction, max_fraction)
    return np.isin(related_ids, related_ids[is_dominant])


def _limit_group_sizes(image_count: int, pairs: np.ndarray) -> np.ndarray:
    """Drop the pairs that would chain a large part of the images into one group."""
    from scipy.cluster.hierarchy import DisjointSet  # Slow to import.

    max_size = max(_MAX_GROUP_SIZE, _MAX_GROUP_FRACTION * image_count)
    group_ids = find_connected_components(image_count, pairs)
    is_kept = np.bincount(group_ids)[group_ids[pairs[:, 0]]] <= max_size
    groups = DisjointSet(np.unique(pairs[~is_kept]).tolist())
    for pair in np.flatnonzero(~is_kept):
        first, second = pairs[pair].tolist()
        if groups.subset_size(first) + groups.subset_size(second) <= max_size:
            groups.merge(first, second)
        is_kept[pair] = groups.connected(first, second)
    return pairs[is_kept]
