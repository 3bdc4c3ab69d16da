"""Deriving the classes and splits of image files from the names of their directories."""

from pathlib import Path
from typing import NamedTuple

from icnjax.data.images.directory_names import (
    are_class_names,
    find_stray_splits,
    get_unqualified_split,
    is_container_name,
    is_derived_image_name,
    is_prediction_name,
    is_unlabeled_name,
    parse_split_name,
)
from icnjax.data.images.discovery import (
    MANIFEST_FILE_NAMES,
    SPLIT_ALIASES,
    EntryScan,
    ImageEntry,
    contains_images,
    find_ignored_image_directories,
    find_image_files,
    has_image_suffix,
    list_children,
    normalize_name,
)
from icnjax.data.options import DEFAULT_READER_OPTIONS, ReaderOptions
from icnjax.errors import UsageError, format_list

_SEGMENTATION_DIRECTORY_NAMES = {"jpegimages", "segmentationclass", "img_dir", "ann_dir"}


class SplitLayout(NamedTuple):
    """The roles of the subdirectories of a dataset's directory.

    Attributes:
        split_by_directory: The split of each split directory. It is empty if there are none.
        unexpected_directories: The directories of images beside the split directories, except
            those that are named as unlabeled.
    """

    split_by_directory: dict[Path, str]
    unexpected_directories: list[Path]


def find_split_layout(root: Path) -> SplitLayout:
    """Decide which subdirectories are splits, from their names, their siblings and their contents.

    Args:
        root: The dataset's directory.

    Returns:
        The split directories, and the directories that conflict with them.
    """
    directories = _list_subdirectories(root)
    split_by_directory = _find_split_candidates(directories)
    if not split_by_directory:
        return SplitLayout({}, [])
    other_directories = [
        path
        for path in directories
        if path not in split_by_directory
        and not is_prediction_name(path.name)
        and not is_unlabeled_name(path.name)
        and contains_images(path)
    ]
    # Beside other directories, one `train` or a pair `train track` and `test track` are classes.
    splits = {
        split
        for path, split in split_by_directory.items()
        if not other_directories or get_unqualified_split(path.name)
    }
    has_train_and_held_out = "train" in splits and len(splits) > 1
    has_only_plain_names = all(_get_plain_split(path) for path in directories)
    has_classes = any(_list_nested_classes(path) for path in split_by_directory)
    if has_train_and_held_out or has_only_plain_names or has_classes:
        return SplitLayout(split_by_directory, other_directories)
    return SplitLayout({}, [])


def has_class_directories(root: Path) -> bool:
    """Check whether directory names label the training images, so that no label file is needed.

    Args:
        root: The dataset's directory.

    Returns:
        Whether at least two directories contain training images, and they are not merely
        containers such as `images` and `thumbnails`.
    """
    split_by_directory = find_split_layout(root).split_by_directory
    parents = [path for path, split in split_by_directory.items() if split == "train"]
    parents = [_skip_wrapper_directories(path) for path in parents or split_by_directory]
    names = [
        path.name
        for parent in parents or [root]
        for path in _list_subdirectories(parent)
        if contains_images(path)
    ]
    return are_class_names(names)


def find_dataset_root(directory: Path) -> Path:
    """Descend through the directories that unpacking an archive adds around a dataset.

    Args:
        directory: The directory that the user named.

    Returns:
        Its only subdirectory if that has split directories, and otherwise `directory`.
    """
    subdirectories = _list_subdirectories(directory)
    if len(subdirectories) != 1 or find_split_layout(directory).split_by_directory:
        return directory
    child = subdirectories[0]
    return child if find_split_layout(child).split_by_directory else directory


def read_class_directories(
    root: Path, reader_options: ReaderOptions = DEFAULT_READER_OPTIONS
) -> EntryScan:
    """List the images of a `root/CLASS/` or `root/SPLIT/CLASS/` layout.

    Args:
        root: The dataset's directory.
        reader_options: The reader version. Version 1 recognizes only plain split names such as
            `train`, and takes every other directory for a class.

    Returns:
        An entry for each labeled image, and the skipped files and directories.

    Raises:
        UsageError: If the training split has no class directory or an empty one, or `root` mixes
            the two layouts.
    """
    if reader_options.version == 1:
        split_by_class_directory = _list_version_1_class_directories(root)
    else:
        split_by_class_directory = _list_class_directories(root)

    entries: list[ImageEntry] = []
    skipped_files: list[Path] = []
    for class_directory, split in split_by_class_directory.items():
        scan = find_image_files(class_directory)
        if split == "train" and not scan.image_paths:
            raise UsageError(
                f"The class directory {class_directory} contains no images. "
                "Add images to it, or move it out of the dataset."
            )
        label = normalize_name(class_directory.name)
        entries += [ImageEntry(path, label, split) for path in scan.image_paths]
        skipped_files += scan.skipped_paths
    if not entries:
        raise _build_no_classes_error(root)

    # The directories come first, because messages show only the first few skipped paths.
    class_directories = set(split_by_class_directory)
    ancestors = {root} | {
        root / parent for path in class_directories for parent in path.relative_to(root).parents
    }
    skipped_directories: list[Path] = []
    for ancestor in sorted(ancestors):
        skipped_directories += find_ignored_image_directories(ancestor)
        for path in list_children(ancestor):
            if not path.is_dir():
                skipped_files.append(path)
            elif path not in class_directories and path not in ancestors:
                skipped_directories.append(path)
                skipped_files += find_image_files(path).image_paths
    return EntryScan(entries, skipped_directories + skipped_files)


def _list_class_directories(root: Path) -> dict[Path, str]:
    """Map each class directory to its split, and omit the directories of unlabeled images."""
    root = find_dataset_root(root)
    split_by_directory, unexpected_directories = find_split_layout(root)
    split_by_class_directory: dict[Path, str] = {}
    for split_directory, split in (split_by_directory or {root: "train"}).items():
        parent = _skip_wrapper_directories(split_directory)
        directories = [
            path for path in _list_subdirectories(parent) if not is_unlabeled_name(path.name)
        ]
        if not split_by_directory:
            directories = _remove_stray_splits(directories)
        if split == "train" and not directories:
            raise _build_no_classes_error(parent)
        split_by_class_directory |= dict.fromkeys(directories, split)
    if unexpected_directories:
        raise UsageError(
            f"{root} has class directories in {_format_names(list(split_by_directory))}, but also "
            f"contains {_format_names(unexpected_directories)}. Keep only train, val and test "
            "there. If all of these are classes, move them into a new directory named train."
        )

    train_names = {
        path.name.lower() for path, split in split_by_class_directory.items() if split == "train"
    }
    has_only_images_and_masks = "images" in train_names and all(
        map(is_derived_image_name, train_names - {"images"})
    )
    if has_only_images_and_masks or train_names & _SEGMENTATION_DIRECTORY_NAMES:
        raise UsageError(
            f"{root} has no class directories, only {format_list(sorted(train_names))}. Put the "
            "images of each class in a directory with its name, or add a CSV file of labels. "
            "Masks need task=segmentation."
        )
    return {
        path: split
        for path, split in split_by_class_directory.items()
        if path.name.lower() in train_names or not _is_placeholder_class(path)
    }


def _remove_stray_splits(directories: list[Path]) -> list[Path]:
    """Remove the directories of unlabeled held-out images from among the class directories."""
    split_by_name = find_stray_splits([path.name for path in directories])
    for path in directories:
        if split_by_name.get(path.name) == "train":
            raise UsageError(
                f"{path} has no class directories, and is beside "
                f"{_format_names([other for other in directories if other != path])}. Sort its "
                "images into class directories, or rename it if it is a class."
            )
    return [path for path in directories if path.name not in split_by_name]


def _list_version_1_class_directories(root: Path) -> dict[Path, str]:
    """Map each class directory to its split, by the rules that a version 1 run was trained with."""

    def list_directories(parent: Path) -> list[Path]:
        return [
            path
            for path in _list_subdirectories(parent)
            if not any((path / name).exists() for name in MANIFEST_FILE_NAMES)
        ]

    directories = list_directories(root)
    if not all(_get_plain_split(path) for path in directories):
        return dict.fromkeys(directories, "train")
    return {
        class_directory: _get_plain_split(split_directory)
        for split_directory in directories
        for class_directory in list_directories(split_directory)
    }


def _find_split_candidates(directories: list[Path]) -> dict[Path, str]:
    """Select the directories whose names denote splits, by themselves or with a sibling's."""
    split_names = {path: name for path in directories if (name := parse_split_name(path.name))}
    candidates = {}
    for path, split_name in split_names.items():
        siblings = {other: name for other, name in split_names.items() if other != path}
        # `seg_train` is a split beside `seg_test`, and beside a `test` with the same classes.
        has_matching_sibling = any(
            name.qualifiers == split_name.qualifiers
            or (not name.qualifiers and _list_nested_classes(path) & _list_nested_classes(other))
            for other, name in siblings.items()
            if name.split != split_name.split
        )
        if not split_name.qualifiers or has_matching_sibling:
            candidates[path] = split_name.split
    return candidates


def _list_nested_classes(directory: Path) -> set[str]:
    """Return the subdirectory names of a directory that has several of them and no loose images."""
    parent = _skip_wrapper_directories(directory)
    names = {path.name.lower() for path in _list_subdirectories(parent)}
    return names if len(names) > 1 and not _has_loose_images(parent) else set()


def _skip_wrapper_directories(directory: Path) -> Path:
    """Descend through only children, as in `seg_train/seg_train/CLASS` or `train/images/CLASS`."""
    subdirectories = _list_subdirectories(directory)
    if len(subdirectories) != 1 or subdirectories[0].resolve() in directory.resolve().parents:
        return directory
    child = subdirectories[0]
    is_wrapper = child.name == directory.name or is_container_name(child.name)
    if not is_wrapper or child.resolve() == directory.resolve() or not _list_subdirectories(child):
        return directory
    return directory if _has_loose_images(child) else _skip_wrapper_directories(child)


def _is_placeholder_class(directory: Path) -> bool:
    """Check for the directory around unlabeled held-out images, as in `test/images`."""
    name = directory.name
    return is_container_name(name) or name.lower() in ("unknown", directory.parent.name.lower())


def _get_plain_split(directory: Path) -> str:
    return SPLIT_ALIASES.get(normalize_name(directory.name).lower(), "")


def _list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in list_children(directory) if path.is_dir()]


def _has_loose_images(directory: Path) -> bool:
    return any(has_image_suffix(path.name) and path.is_file() for path in list_children(directory))


def _format_names(paths: list[Path]) -> str:
    return format_list([path.name for path in paths], max_count=8)


def _build_no_classes_error(directory: Path) -> UsageError:
    children = find_ignored_image_directories(directory) + list_children(directory)
    return UsageError(
        f"{directory} has no class directories with images. It contains "
        f"{_format_names(children) or 'nothing'}. Put the images of each class in a directory "
        "with its name, or set data.source to a CSV file with the columns path and label."
    )
