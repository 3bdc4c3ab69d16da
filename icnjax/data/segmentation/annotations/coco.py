"""COCO JSON, as Roboflow, CVAT and Label Studio export it. pycocotools draws the regions."""

import collections
import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from icnjax.data.segmentation.annotations.regions import (
    AnnotatedImage,
    ImageLocator,
    MaskShape,
    Region,
)
from icnjax.data.segmentation.directory_names import find_split_in_name
from icnjax.data.segmentation.label_map import JsonValue
from icnjax.data.segmentation.label_tables import IGNORE_NAMES
from icnjax.errors import UsageError, format_list, wrap_read_errors

_MIN_POLYGON_COORDINATES = 6  # pycocotools takes four coordinates for a box.


def read_coco_annotations(
    documents: Mapping[Path, JsonValue], locator: ImageLocator
) -> list[AnnotatedImage]:
    """Read the COCO files of a dataset.

    Args:
        documents: The contents of the dataset's JSON files. Those of other formats are skipped.
        locator: Finds the dataset's images.

    Returns:
        The listed images. Smaller objects are drawn over larger ones, and the pixels of an object
        that has only a bounding box are ignored.

    Raises:
        UsageError: If a file is malformed, a listed image is missing, or no file has a
            segmentation.
    """
    coco_paths = [
        path
        for path, document in documents.items()
        if isinstance(document, dict) and {"images", "annotations", "categories"} <= set(document)
    ]
    image_by_path: dict[Path, AnnotatedImage] = {}
    for path in coco_paths:
        with wrap_read_errors(path, "It must be COCO JSON, and its images must be in the dataset."):
            if not any(item.get("segmentation") for item in documents[path]["annotations"]):
                continue
            for image in _read_document(documents[path], path, locator):
                # Several files can describe one image, as COCO's instances and keypoints do.
                merged_image = image_by_path.setdefault(image.image_path, image)
                if merged_image is not image:
                    merged_image.regions.extend(image.regions)
    if coco_paths and not image_by_path:
        raise UsageError(
            f"The COCO annotations in {format_list(coco_paths)} have no segmentation. Export "
            "polygons or masks instead of bounding boxes."
        )
    return list(image_by_path.values())


def _read_document(document: JsonValue, path: Path, locator: ImageLocator) -> list[AnnotatedImage]:
    name_by_id = {category["id"]: str(category["name"]) for category in document["categories"]}
    regions_by_image_id = collections.defaultdict(list)
    for annotation in sorted(document["annotations"], key=_get_drawing_order):
        if annotation["category_id"] not in name_by_id:
            raise ValueError(f"category_id {annotation['category_id']} is not among its categories")
        label, segmentation = name_by_id[annotation["category_id"]], annotation.get("segmentation")
        if not segmentation:
            left, top, width, height = annotation["bbox"]
            right, bottom = left + width, top + height
            label = IGNORE_NAMES[0]
            segmentation = [[left, top, right, top, right, bottom, left, bottom]]
        draw = functools.partial(_draw_segmentation, segmentation)
        regions_by_image_id[annotation["image_id"]].append(Region(label, draw))

    images, missing_names = [], []
    for image in document["images"]:
        image_path = locator.find_image(image["file_name"], path)
        if image_path is None:
            missing_names.append(image["file_name"])
            continue
        shape = (image["height"], image["width"]) if image.get("height") else None
        regions = regions_by_image_id[image["id"]]
        images.append(
            AnnotatedImage(image_path, path, shape, regions, find_split_in_name(path.stem))
        )
    if missing_names:
        raise ValueError(f"it lists the missing images {format_list(missing_names, 5)}")
    return images


def _get_drawing_order(annotation: JsonValue) -> tuple[bool, float]:
    *_, width, height = annotation.get("bbox") or (0, 0)
    return bool(annotation.get("segmentation")), -(annotation.get("area") or width * height)


def _draw_segmentation(segmentation: JsonValue, shape: MaskShape) -> np.ndarray:
    """Draw a list of polygons, or a compressed or uncompressed run-length encoding."""
    from pycocotools import mask as coco_mask  # Only COCO datasets need it.

    if isinstance(segmentation, list):
        polygons = [points for points in segmentation if len(points) >= _MIN_POLYGON_COORDINATES]
        if not polygons:
            return np.zeros(shape, bool)
        encoding = coco_mask.merge(coco_mask.frPyObjects(polygons, *shape))
    elif isinstance(segmentation["counts"], list):
        encoding = coco_mask.frPyObjects(segmentation, *segmentation["size"])
    else:
        encoding = segmentation
    return coco_mask.decode(encoding).astype(bool)
