"""Finding and reading the image files that are passed to an album."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from icnjax.applications.album.directory import AlbumImage, check_image_count
from icnjax.applications.album.feature_extractor import FeatureExtractor
from icnjax.data.images.discovery import ImageEntry, normalize_name, scan_input_paths
from icnjax.data.images.indexing import build_file_error, is_directory_or_csv, list_image_entries
from icnjax.errors import UsageError, format_list
from icnjax.progress import ProgressReporter

type InputPaths = str | Path | Iterable[str | Path]
"""One path or several paths, of files or directories."""


def normalize_label(text: str) -> str:
    """Normalize a class name that the user entered.

    Args:
        text: The class name.

    Returns:
        The name in the form in which the album stores it.

    Raises:
        UsageError: If the name is blank.
    """
    label = normalize_name(text)
    if not label:
        raise UsageError(f"A class name must not be blank, got {text!r}.")
    return label


def find_image_paths(inputs: InputPaths, copy_directory: Path | None = None) -> list[Path]:
    """List the image files in `inputs`, and report the skipped files on stderr.

    Args:
        inputs: Image files, and directories to search recursively.
        copy_directory: The directory into which sorted images are copied. It is excluded from any
            input directory that contains it, so that the copies are not sorted again.

    Returns:
        The distinct paths, in input order.

    Raises:
        UsageError: If there are no images, or more than an album's limit.
    """
    input_paths = _list_input_paths(inputs)
    image_paths: list[Path] = []
    skipped_paths: list[Path] = []
    for input_path in input_paths:
        scan = scan_input_paths([input_path])
        skipped_paths += scan.skipped_paths
        image_paths += _exclude_copies(scan.image_paths, input_path, copy_directory)
    image_paths = list(dict.fromkeys(image_paths))
    ProgressReporter(True).log_skipped_paths(skipped_paths)
    if not image_paths:
        raise UsageError(f"No image files were found in {format_list(input_paths)}.")
    check_image_count(len(image_paths))
    return image_paths


def find_labeled_entries(inputs: InputPaths, label: str | None) -> list[ImageEntry]:
    """List image files with their labels, and report the skipped files on stderr.

    Args:
        inputs: With `label`, image files and directories. Without it, directories of class
            subdirectories, and label CSV files.
        label: The class of all the images, or None.

    Returns:
        One entry for each image file.

    Raises:
        UsageError: If the label of an input is undefined, or if there are no images or more than
            an album's limit.
    """
    if label is not None:
        image_paths = find_image_paths(inputs)
        label = normalize_label(label)
        return [ImageEntry(path, label) for path in image_paths]

    input_paths = _list_input_paths(inputs)
    for input_path in input_paths:
        if not is_directory_or_csv(input_path):
            raise UsageError(
                f"{input_path} is neither a directory of class subdirectories nor a CSV file. "
                "Individual images require a label."
            )
    scans = [list_image_entries(input_path) for input_path in input_paths]
    entries = [entry for scan in scans for entry in scan.entries]
    skipped_paths = [path for scan in scans for path in scan.skipped_paths]
    ProgressReporter(True).log_skipped_paths(skipped_paths)
    check_image_count(len(entries))
    return entries


def read_labeled_images(
    extractor: FeatureExtractor, entries: Sequence[ImageEntry]
) -> list[AlbumImage]:
    """Read labeled image files, and compute their features.

    Args:
        extractor: The album's network.
        entries: The files and their labels.

    Returns:
        One labeled image for each entry.

    Raises:
        UsageError: If any file is unreadable, or if identical files have different labels.
    """
    images, error_messages = [], []
    results = extractor.read_images(entry.path for entry in entries)
    for entry, (_, result) in zip(entries, results, strict=True):
        if isinstance(result, UsageError):
            error_messages.append(str(result))
        else:
            images.append(result._replace(label=entry.label))
    if error_messages:
        raise build_file_error(error_messages, len(entries))

    labels_by_digest = {image.file_digest: image.label for image in images}
    conflicting_names = [
        image.name for image in images if image.label != labels_by_digest[image.file_digest]
    ]
    if conflicting_names:
        raise UsageError(
            f"Identical images have conflicting labels: {format_list(conflicting_names)}."
        )
    return images


def _list_input_paths(inputs: InputPaths) -> list[str | Path]:
    return [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)


def _exclude_copies(
    image_paths: list[Path], input_path: str | Path, copy_directory: Path | None
) -> list[Path]:
    if copy_directory is None:
        return image_paths
    copy_directory = copy_directory.resolve()
    if Path(input_path).expanduser().resolve() not in copy_directory.parents:
        return image_paths
    return [path for path in image_paths if not path.resolve().is_relative_to(copy_directory)]
