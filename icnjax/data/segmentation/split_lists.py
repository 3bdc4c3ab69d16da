"""Text files that list the images of each split, as in VOC, CVAT and Oxford Pets."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from icnjax.data.images.decoding import IMAGE_SUFFIXES
from icnjax.data.images.discovery import SPLIT_ALIASES, normalize_name
from icnjax.errors import UsageError, wrap_read_errors

# "trainval" lists the union of two splits, and "default" is CVAT's only subset.
_UNSPLIT_LIST_NAMES = ("trainval", "default")
_OTHER_TASK_DIRECTORIES = ("main", "layout", "action")  # VOC's lists for its other challenges.

type ImageId = tuple[str, ...]
"""The last components of an image's path, case-folded and without the suffix."""

type SplitLists = dict[ImageId, dict[str, Path]]
"""For each listed image, the list files that name it, keyed by split ("" for no split)."""


def read_split_lists(paths: Iterable[Path]) -> SplitLists:
    """Read the files that are named after a split, such as `ImageSets/Segmentation/val.txt`.

    Args:
        paths: The files of a dataset that are not images.

    Returns:
        The listed images. A line is an image's name or path, optionally followed by other fields.

    Raises:
        UsageError: If a list cannot be read.
    """
    split_lists: SplitLists = {}
    split_by_stem = SPLIT_ALIASES | dict.fromkeys(_UNSPLIT_LIST_NAMES, "")
    for path in paths:
        split = split_by_stem.get(path.stem.lower())
        is_other_task = path.parent.name.lower() in _OTHER_TASK_DIRECTORIES
        if split is None or path.suffix.lower() != ".txt" or is_other_task:
            continue
        with wrap_read_errors(path):
            lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
        for line in filter(str.strip, lines):
            for name in (line, line.split()[0]):  # A name may contain spaces.
                split_lists.setdefault(parse_image_id(name), {})[split] = path
    return split_lists


def find_listed_split(image_path: Path, split_lists: SplitLists) -> str | None:
    """Look up the split that lists an image.

    Args:
        image_path: An image file.
        split_lists: The result of `read_split_lists`.

    Returns:
        "train", "validation" or "test", or None if no list names the image.

    Raises:
        UsageError: If the lists of two splits name the image.
    """
    image_id = parse_image_id(str(image_path))
    for start in range(len(image_id)):
        list_by_split = split_lists.get(image_id[start:])
        if list_by_split is None:
            continue
        splits = [split for split in list_by_split if split]
        if len(splits) > 1:
            raise UsageError(
                f"{image_path} is listed in both {list_by_split[splits[0]]} and "
                f"{list_by_split[splits[1]]}. Remove it from one of them."
            )
        return splits[0] if splits else "train"
    return None


def parse_image_id(name: str) -> ImageId:
    """Normalize a reference to an image, so that it can be compared with the end of a path.

    Args:
        name: A name or path, with either kind of separator, and with or without a suffix.

    Returns:
        The path's components.
    """
    path = PurePosixPath(normalize_name(name).casefold().replace("\\", "/"))
    if path.suffix in IMAGE_SUFFIXES:
        path = path.with_suffix("")
    return tuple(part for part in path.parts if part not in ("/", ".."))
