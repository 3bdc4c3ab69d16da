"""The labeled regions that every annotation format is converted to, and their rasterization."""

import collections
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from icnjax.data.segmentation.label_map import IGNORE_LABEL
from icnjax.data.segmentation.label_tables import IGNORE_NAMES, normalize_class_name
from icnjax.data.segmentation.mask_decoding import DecodedMask
from icnjax.data.segmentation.split_lists import ImageId, parse_image_id
from icnjax.errors import UsageError, format_list, wrap_read_errors

type MaskShape = tuple[int, int]
"""Height and width."""


class Region(NamedTuple):
    """One labeled object.

    Attributes:
        label: The class name, or one of `IGNORE_NAMES`.
        draw: Maps the image's shape to a boolean array of the object's pixels.
    """

    label: str
    draw: Callable[[MaskShape], np.ndarray]


class AnnotatedImage(NamedTuple):
    """An image and its labeled objects.

    Attributes:
        image_path: The image file.
        annotation_path: The file that holds the annotations, for messages.
        shape: The image's shape according to the annotations, or None if they do not state it.
        regions: The objects. Where they overlap, the later one takes precedence.
        split: The split that the annotation file's name denotes, or None.
    """

    image_path: Path
    annotation_path: Path
    shape: MaskShape | None
    regions: list[Region]
    split: str | None = None


class ImageLocator:
    """Finds the image files that annotations refer to, even if they have been moved.

    Args:
        image_paths: The image files of the dataset.
    """

    def __init__(self, image_paths: Iterable[Path]) -> None:
        self._files_by_stem: dict[ImageId, list[tuple[Path, ImageId]]]
        self._files_by_stem = collections.defaultdict(list)
        for path in image_paths:
            image_id = parse_image_id(str(path))
            self._files_by_stem[image_id[-1:]].append((path, image_id))

    def find_image(self, reference: str, annotation_path: Path) -> Path | None:
        """Find the file that best matches a name or path.

        Args:
            reference: The image's name or path in the annotations.
            annotation_path: The annotation file. Among equal matches, the nearest one is chosen.

        Returns:
            The image file, or None if no file has that stem.

        Raises:
            UsageError: If several files match equally well.
        """
        reference_id = parse_image_id(reference)
        annotation_id = parse_image_id(str(annotation_path))
        paths_by_score = collections.defaultdict(list)
        for path, image_id in self._files_by_stem.get(reference_id[-1:], []):
            score = (
                _count_common_prefix(image_id[::-1], reference_id[::-1]),
                _count_common_prefix(image_id[:-1], annotation_id[:-1]),
                # "instances_val.json" refers to the directory "val".
                len(image_id) > 1 and image_id[-2] in annotation_path.stem.casefold(),
                reference.casefold().endswith(path.suffix.casefold()),
            )
            paths_by_score[score].append(path)
        if not paths_by_score:
            return None
        paths = paths_by_score[max(paths_by_score)]
        if len(paths) > 1:
            raise UsageError(
                f"{annotation_path} refers to {reference}, which matches {format_list(paths)}. "
                "Put the annotation file in the directory of its images."
            )
        return paths[0]


def number_classes(labels: Iterable[str]) -> dict[int, str]:
    """Assign a mask value to each label.

    Args:
        labels: The labels of all regions.

    Returns:
        The class name of each value: "background" for 0, and then the others in sorted order.
        Labels that differ only in case are one class.

    Raises:
        UsageError: If there are more than 255 classes.
    """
    name_by_key = {"background": "background"}
    for name in sorted(map(normalize_class_name, set(labels)), key=lambda x: (x.casefold(), x)):
        if name.casefold() not in IGNORE_NAMES:
            name_by_key.setdefault(name.casefold(), name)
    if len(name_by_key) > IGNORE_LABEL:
        raise UsageError(
            f"The annotations have {len(name_by_key)} classes, and the limit is {IGNORE_LABEL}."
        )
    return dict(enumerate(name_by_key.values()))


def rasterize_regions(
    annotated_image: AnnotatedImage, names: dict[int, str], shape: MaskShape
) -> DecodedMask:
    """Draw the mask of an annotated image.

    Args:
        annotated_image: The image's annotations.
        names: The result of `number_classes` for the whole dataset.
        shape: The shape of the decoded image.

    Returns:
        The mask, in which pixels outside every region are background.

    Raises:
        UsageError: If a region is malformed, or the annotations are for an image of another size.
    """
    value_by_name = {name.casefold(): value for value, name in names.items()}
    description = f"the annotations of {annotated_image.image_path}"
    with wrap_read_errors(f"{description} in {annotated_image.annotation_path}"):
        _check_shape(annotated_image.shape or shape, shape)
        mask = np.zeros(shape, np.uint8)
        for region in annotated_image.regions:
            is_inside = region.draw(shape)
            _check_shape(is_inside.shape, shape)
            name = normalize_class_name(region.label).casefold()
            mask[is_inside] = value_by_name.get(name, IGNORE_LABEL)
    return DecodedMask(mask, palette={}, names=names, is_rasterized=True)


def _check_shape(annotated_shape: Sequence[int], shape: MaskShape) -> None:
    if tuple(annotated_shape) != shape:
        raise ValueError(
            f"they are for a size of {annotated_shape[1]}x{annotated_shape[0]}, but the image is "
            f"{shape[1]}x{shape[0]} after its EXIF orientation is applied"
        )


def _count_common_prefix(parts: Sequence[str], other_parts: Sequence[str]) -> int:
    count = 0
    while count < min(len(parts), len(other_parts)) and parts[count] == other_parts[count]:
        count += 1
    return count
