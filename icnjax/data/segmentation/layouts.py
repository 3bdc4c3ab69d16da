"""Listing the images of a segmentation directory, each with its split and its source of labels."""

import collections
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from icnjax.data.images.discovery import find_image_files
from icnjax.data.images.indexing import build_file_error
from icnjax.data.segmentation.annotations.coco import read_coco_annotations
from icnjax.data.segmentation.annotations.label_studio import (
    is_brush_region,
    read_brush_annotations,
)
from icnjax.data.segmentation.annotations.labelme import read_labelme_annotations
from icnjax.data.segmentation.annotations.regions import (
    ImageLocator,
    MaskShape,
    number_classes,
    rasterize_regions,
)
from icnjax.data.segmentation.directory_names import DirectoryInfo, parse_directories
from icnjax.data.segmentation.label_map import JsonValue
from icnjax.data.segmentation.label_tables import LabelTable, find_label_table, read_label_tables
from icnjax.data.segmentation.mask_decoding import DecodedMask, decode_mask
from icnjax.data.segmentation.pairing import (
    FilePair,
    ImageFile,
    describe_unpaired_files,
    match_files,
)
from icnjax.data.segmentation.split_lists import SplitLists, find_listed_split, read_split_lists
from icnjax.errors import UsageError, format_list, wrap_read_errors


class SegmentationEntry(NamedTuple):
    """An image of a segmentation directory.

    Attributes:
        image_path: The image file.
        name: The mask file or, if there is none, the image file. It is used in messages.
        split: "train", "validation" or "test".
        read_mask: Maps the shape of the decoded image to its mask.
        label_table: The label map file that applies to the mask, if any.
    """

    image_path: Path
    name: str
    split: str
    read_mask: Callable[[MaskShape], DecodedMask]
    label_table: LabelTable | None = None


class LayoutScan(NamedTuple):
    """The contents of a segmentation directory.

    Attributes:
        entries: The labeled images.
        skipped_paths: The files that were not used.
        warnings: Messages about images that were excluded because they have no labels.
    """

    entries: list[SegmentationEntry]
    skipped_paths: list[Path]
    warnings: list[str]


def scan_layout(root: Path, reader_version: int) -> LayoutScan:
    """List the labeled images under a directory.

    Mask files take precedence if every image has one. Otherwise the labels come from COCO,
    labelme or Label Studio annotations.

    Args:
        root: The dataset's directory.
        reader_version: Version 1 does not read split lists or label map files.

    Returns:
        The labeled images and the skipped files.

    Raises:
        UsageError: If no image has labels, a file has no counterpart or several, or an annotation
            file is malformed.
    """
    image_paths, other_paths = find_image_files(root)
    info_by_directory = parse_directories(image_paths, root, reader_version)
    metadata_paths = other_paths if reader_version > 1 else []
    split_lists = read_split_lists(metadata_paths)
    pairs, unpaired_files = match_files(image_paths, info_by_directory)
    unlabeled_files, invalid_files = _classify_unpaired_files(
        unpaired_files, pairs, root, split_lists
    )

    used_paths: set[Path] = set()
    if pairs and not invalid_files:
        table_by_directory = read_label_tables(metadata_paths)
        entries = [
            _build_pair_entry(pair, split_lists, table_by_directory, reader_version)
            for pair in pairs
        ]
        used_paths.update(file.path for pair in pairs for file in pair)
        used_paths.update(table.path for table in table_by_directory.values())
        unlabeled_paths = [file.path for file in unlabeled_files]
    else:
        entries, used_paths = _list_annotated_entries(
            image_paths, other_paths, info_by_directory, split_lists
        )
        if not entries and not pairs:
            raise _build_layout_error(root, image_paths + other_paths)
        if not entries:
            error_messages = describe_unpaired_files(invalid_files)
            raise build_file_error(error_messages, len(pairs) + len(error_messages))
        unlabeled_paths = [path for path in image_paths if path not in used_paths]

    used_paths.update(path for lists in split_lists.values() for path in lists.values())
    warnings = []
    if unlabeled_paths:
        names = [path.relative_to(root) for path in unlabeled_paths]
        warnings.append(f"Images without labels are not used: {format_list(names, 5)}.")
    skipped_paths = [path for path in other_paths + image_paths if path not in used_paths]
    return LayoutScan(entries, skipped_paths, warnings)


def _classify_unpaired_files(
    files: Sequence[ImageFile], pairs: Sequence[FilePair], root: Path, split_lists: SplitLists
) -> tuple[list[ImageFile], list[ImageFile]]:
    """Return the images that the layout leaves unlabeled, and the files that are errors.

    Previews, and figures in `root` such as a color legend, are in neither list.
    """
    has_mask_subdirectory = any(pair.mask.path.parent != root for pair in pairs)
    labeled_splits = {"train", *(file.directory.split for pair in pairs for file in pair)}
    uses_lists = any(find_listed_split(pair.image.path, split_lists) for pair in pairs)
    unlabeled_files, invalid_files = [], []
    for file in files:
        if file.is_auxiliary or (has_mask_subdirectory and file.path.parent == root):
            continue
        if file.directory.split is None:
            # VOC's JPEGImages also holds the images of its other challenges.
            listed_split = find_listed_split(file.path, split_lists)
            is_unlabeled = uses_lists and listed_split in (None, "test")
        else:
            # Competitions publish their test images without masks.
            is_unlabeled = file.directory.split not in labeled_splits
        if is_unlabeled and not file.is_named_as_mask:
            unlabeled_files.append(file)
        else:
            invalid_files.append(file)
    return unlabeled_files, invalid_files


def _build_pair_entry(
    pair: FilePair,
    split_lists: SplitLists,
    table_by_directory: dict[Path, LabelTable],
    reader_version: int,
) -> SegmentationEntry:
    image, mask = pair
    split = image.directory.split or mask.directory.split
    return SegmentationEntry(
        image_path=image.path,
        name=str(mask.path),
        split=split or find_listed_split(image.path, split_lists) or "train",
        read_mask=lambda _shape: decode_mask(mask.path, reader_version),
        label_table=find_label_table(mask.path, table_by_directory),
    )


def _list_annotated_entries(
    image_paths: list[Path],
    other_paths: list[Path],
    info_by_directory: Mapping[Path, DirectoryInfo],
    split_lists: SplitLists,
) -> tuple[list[SegmentationEntry], set[Path]]:
    """Return the entries of the first annotation format that is present, and the files used."""
    documents = {path: _read_json(path) for path in other_paths if path.suffix.lower() == ".json"}
    locator = ImageLocator(
        path for path in image_paths if not info_by_directory[path.parent].is_auxiliary
    )
    images = (
        read_brush_annotations(image_paths, documents, locator)
        or read_labelme_annotations(documents, locator)
        or read_coco_annotations(documents, locator)
    )
    names = number_classes(region.label for image in images for region in image.regions)
    entries = [
        SegmentationEntry(
            image_path=image.image_path,
            name=str(image.image_path),
            split=info_by_directory[image.image_path.parent].split
            or image.split
            or find_listed_split(image.image_path, split_lists)
            or "train",
            read_mask=functools.partial(rasterize_regions, image, names),
        )
        for image in images
    ]
    used_paths = {path for image in images for path in (image.image_path, image.annotation_path)}
    return entries, used_paths | set(filter(is_brush_region, image_paths))


def _read_json(path: Path) -> JsonValue:
    with wrap_read_errors(path, "Fix or remove it."):
        document = json.loads(path.read_bytes())
    if isinstance(document, dict):
        document.pop("imageData", None)  # labelme embeds a copy of the image.
    return document


def _build_layout_error(root: Path, paths: Sequence[Path]) -> UsageError:
    """Describe the files of a directory in which no layout was recognized."""
    paths_by_kind = collections.defaultdict(list)
    for path in paths:
        paths_by_kind[path.parent, path.suffix].append(path.relative_to(root))
    descriptions = [
        f"{len(group):,} files such as {group[0]}" if len(group) > 1 else str(group[0])
        for group in paths_by_kind.values()
    ]
    return UsageError(
        f"{root} contains no image with a mask. Found {format_list(descriptions, 8) or 'no files'}"
        ". Put NAME.png or NAME_mask.png beside each image, use the same file names in the "
        "directories images and masks, or add COCO or labelme JSON files."
    )
