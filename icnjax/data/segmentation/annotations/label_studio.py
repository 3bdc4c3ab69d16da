"""Label Studio's export "Brush labels to PNG", which has one file for each labeled region."""

import collections
import functools
import re
import urllib.parse
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from icnjax.data.images.decoding import IMAGE_SUFFIXES, open_image
from icnjax.data.segmentation.annotations.regions import (
    AnnotatedImage,
    ImageLocator,
    MaskShape,
    Region,
)
from icnjax.data.segmentation.label_map import JsonValue
from icnjax.errors import UsageError, format_list

_REGION_STEM = re.compile(
    r"task-(?P<task>\d+)-annotation-(?P<annotation>\d+)-by-[^-]*-[^-]+-(?P<label>.+)-\d+"
)
_UPLOAD_PREFIX = r"^[0-9a-f]{8}-"  # Label Studio adds it to the name of an uploaded file.


def is_brush_region(path: Path) -> bool:
    """Check whether a file is named as a region of a brush export.

    Args:
        path: An image file.

    Returns:
        Whether its stem has the form `task-ID-annotation-ID-by-USER-TAG-LABEL-INDEX`.
    """
    return _REGION_STEM.fullmatch(path.stem) is not None


def read_brush_annotations(
    image_paths: Iterable[Path], documents: Mapping[Path, JsonValue], locator: ImageLocator
) -> list[AnnotatedImage]:
    """Group the files of a brush export by image.

    The file names contain only task IDs. The project's JSON or JSON-MIN export maps them to
    images. Without it, an image must be named `task-ID`.

    Args:
        image_paths: The dataset's image files, of which the brush regions are read.
        documents: The contents of the dataset's JSON files.
        locator: Finds the dataset's images.

    Returns:
        One image for each task, with the regions of its latest annotation.

    Raises:
        UsageError: If the image of a task cannot be identified.
    """
    files_by_task: dict[int, dict[int, list[tuple[Path, str]]]] = collections.defaultdict(dict)
    for path in image_paths:
        if match := _REGION_STEM.fullmatch(path.stem):
            files = files_by_task[int(match["task"])].setdefault(int(match["annotation"]), [])
            files.append((path, match["label"]))

    name_by_task = _find_image_names(documents.values())
    images, unmatched_tasks = [], []
    for task_id, files_by_annotation in sorted(files_by_task.items()):
        files = files_by_annotation[max(files_by_annotation)]
        first_path, _ = files[0]
        name = name_by_task.get(task_id, "")
        references = (name, re.sub(_UPLOAD_PREFIX, "", PurePosixPath(name).name), f"task-{task_id}")
        matches = (locator.find_image(reference, first_path) for reference in references)
        image_path = next(filter(None, matches), None)
        if image_path is None:
            unmatched_tasks.append(f"{task_id} ({name})" if name else task_id)
            continue
        regions = [Region(label, functools.partial(_read_region, path)) for path, label in files]
        images.append(AnnotatedImage(image_path, first_path, shape=None, regions=regions))
    if unmatched_tasks:
        raise UsageError(
            f"Found Label Studio brush masks, but no image for the tasks "
            f"{format_list(unmatched_tasks, 5)}. Add the images and the project's JSON export to "
            "the directory, or name each image task-ID.jpg."
        )
    return images


def _find_image_names(documents: Iterable[JsonValue]) -> dict[int, str]:
    """Map each task ID to the first field of its data that is the URL of an image."""
    name_by_task: dict[int, str] = {}
    tasks = (task for document in documents if isinstance(document, list) for task in document)
    for task in tasks:
        if not (isinstance(task, dict) and isinstance(task.get("id"), int)):
            continue
        fields = task["data"] if isinstance(task.get("data"), dict) else task
        for value in fields.values():
            url = urllib.parse.unquote(str(value))
            # The query holds either the path of a local file or the signature of a cloud URL.
            name = url.partition("?d=")[2] or url.partition("?")[0]
            if PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES:
                name_by_task.setdefault(task["id"], name)
    return name_by_task


def _read_region(path: Path, _shape: MaskShape) -> np.ndarray:
    """Threshold the brush's anti-aliased opacity at half of its maximum."""
    with open_image(path) as image:
        opacity = np.asarray(image.convert("L"))
    return opacity > opacity.max() // 2
