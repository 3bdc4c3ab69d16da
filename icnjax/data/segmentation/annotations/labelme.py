"""labelme's JSON files, each of which holds the shapes of one image."""

import base64
import functools
import io
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from icnjax.data.segmentation.annotations.regions import (
    AnnotatedImage,
    ImageLocator,
    MaskShape,
    Region,
)
from icnjax.data.segmentation.label_map import JsonValue
from icnjax.errors import wrap_read_errors

# The sizes in pixels with which labelme's own export draws shapes that have no area.
_LINE_WIDTH = 10
_POINT_RADIUS = 5


def read_labelme_annotations(
    documents: Mapping[Path, JsonValue], locator: ImageLocator
) -> list[AnnotatedImage]:
    """Read the labelme files of a dataset.

    Args:
        documents: The contents of the dataset's JSON files. Those of other formats are skipped.
        locator: Finds the dataset's images.

    Returns:
        One image for each file, with its shapes in the order in which they were drawn.

    Raises:
        UsageError: If a file is malformed, or its image is missing.
    """
    images = []
    for path, document in documents.items():
        if not (isinstance(document, dict) and {"shapes", "imagePath"} <= set(document)):
            continue
        with wrap_read_errors(path, "It must be labelme JSON, with its image in the dataset."):
            # The file's own name comes first, because imagePath is stale after both are renamed.
            image_name = path.stem + Path(document["imagePath"]).suffix
            image_path = locator.find_image(image_name, path) or locator.find_image(
                document["imagePath"], path
            )
            if image_path is None:
                raise ValueError(f"its image {document['imagePath']} is missing")
            height, width = document.get("imageHeight"), document.get("imageWidth")
            regions = [
                Region(str(shape["label"]), functools.partial(_draw_shape, shape))
                for shape in document["shapes"]
            ]
        images.append(
            AnnotatedImage(image_path, path, (height, width) if height and width else None, regions)
        )
    return images


def _draw_shape(shape: JsonValue, mask_shape: MaskShape) -> np.ndarray:
    canvas = Image.new("1", mask_shape[::-1])
    drawing = ImageDraw.Draw(canvas)
    points = [(x, y) for x, y in shape["points"]]
    top_left, bottom_right = np.min(points, axis=0).tolist(), np.max(points, axis=0).tolist()
    match shape.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle":
            drawing.polygon(points, fill=1)
        case "rectangle":
            drawing.rectangle([*top_left, *bottom_right], fill=1)
        case "circle":
            drawing.circle(points[0], math.dist(*points), fill=1)
        case "line" | "linestrip":
            drawing.line(points, fill=1, width=_LINE_WIDTH)
        case "point" | "points":
            for point in points:
                drawing.circle(point, _POINT_RADIUS, fill=1)
        case "mask":
            with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as patch:
                is_inside = Image.fromarray(np.asarray(patch.convert("L")) > 0)
            canvas.paste(is_inside, (int(top_left[0]), int(top_left[1])))
        case shape_type:
            raise ValueError(f"the shape_type {shape_type!r} is not supported")
    return np.asarray(canvas)
