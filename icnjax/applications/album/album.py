"""`icnjax.Album`: creating, extending and sorting into an album."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from icnjax.applications.album.antibodies import build_antibody_pools
from icnjax.applications.album.assignment import Placement, assign_images
from icnjax.applications.album.copying import copy_to_class_directories
from icnjax.applications.album.directory import (
    MANIFEST_FILE,
    NETWORK_DIRECTORY,
    PAGE_FILE,
    SORTED_PAGE_FILE,
    STATE_FILE,
    AlbumDirectory,
    AlbumImage,
    check_image_count,
    get_class_names,
)
from icnjax.applications.album.feature_extractor import FeatureExtractor
from icnjax.applications.album.inputs import (
    InputPaths,
    find_image_paths,
    find_labeled_entries,
    normalize_label,
    read_labeled_images,
)
from icnjax.applications.album.proposals import name_proposed_classes
from icnjax.checks import check_number
from icnjax.data.arrays import get_natural_sort_key
from icnjax.data.images.discovery import normalize_name
from icnjax.errors import UsageError, build_unknown_name_error
from icnjax.progress import ProgressReporter
from icnjax.reporting.album_page import AlbumSection, render_album_page
from icnjax.storage.files import parse_local_path, write_bytes_atomically


class Album:
    """An image classifier whose classes can be extended at any time, without training.

    Every change is on disk when its method returns. An album has at most 50,000 images.

    Args:
        path: The directory of an existing album. `Album.create` makes a new one.

    Attributes:
        sorted_page: The page that the last `sort` of this object wrote, or None if it wrote none.

    Raises:
        UsageError: If `path` is not an album.
    """

    def __init__(self, path: str | Path) -> None:
        self._directory = AlbumDirectory(path)
        self._directory.read_manifest()
        self.sorted_page: Path | None = None

    @classmethod
    def create(
        cls,
        path: str | Path,
        source: str | Path,
        *,
        workdir: str | Path | None = None,
        weights: str | None = None,
    ) -> Self:
        """Create an album from labeled images.

        Args:
            path: A new or empty directory for the album.
            source: A directory of class subdirectories, or a label CSV file.
            workdir: A finished run whose network computes the features. The default network is
                the pretrained ResNet-18.
            weights: Without `workdir`, the name or the file of the ResNet-18's weights.

        Returns:
            The new album.

        Raises:
            UsageError: If `path` is an album or contains other files, or an input is unreadable.
        """
        directory = AlbumDirectory(path)
        if directory.has_file(STATE_FILE):
            raise UsageError(
                f"{directory.path} is already an album. Add images to it, or choose another path."
            )
        entries = find_labeled_entries(source, label=None)
        if workdir:
            extractor = FeatureExtractor.from_run(workdir)
        else:
            extractor = FeatureExtractor.from_pretrained(weights)
        with directory.acquire_lock():
            images = _remove_duplicates(read_labeled_images(extractor, entries))
            state = build_antibody_pools(images)
            directory.write_json(MANIFEST_FILE, {"format_version": directory.format_version})
            extractor.save(directory.path / NETWORK_DIRECTORY)
            directory.write_state(state)
        album = cls(path)
        album.show()
        return album

    @property
    def classes(self) -> dict[str, int]:
        """The number of images in each class, in natural order of the class names."""
        sections = _group_by_class(self._read_images())
        return {class_name: len(thumbnails) for class_name, thumbnails in sections}

    @property
    def page(self) -> Path:
        """The path of `album.html`, which shows the album's images. Every change rewrites it."""
        return self._directory.path / PAGE_FILE

    def add(self, places: InputPaths, label: str | None = None) -> None:
        """Add images to existing or new classes. An image that the album has is relabeled.

        Args:
            places: With `label`, image files and directories. Without it, directories of class
                subdirectories, and label CSV files.
            label: The class of all the images.

        Raises:
            UsageError: If an input is unreadable or unlabeled, or the album would exceed its size
                limit. The album is unchanged in that case.
        """
        with self._directory.acquire_lock():
            stored_images = self._read_images()
            entries = find_labeled_entries(places, label)
            check_image_count(len(stored_images) + len(entries))
            new_images = read_labeled_images(self._extractor, entries)
            self._write_images(_remove_duplicates([*stored_images, *new_images]))

    def rename(self, old: str, new: str) -> None:
        """Rename a class, or merge it into another class.

        Args:
            old: The current name of the class.
            new: Its new name. If a class has this name, the two are merged.

        Raises:
            UsageError: If `old` is not a class, or `new` is blank.
        """
        with self._directory.acquire_lock():
            images = self._read_images()
            old_label = normalize_name(old)
            new_label = normalize_label(new)
            class_names = get_class_names(images)
            if old_label not in class_names:
                raise build_unknown_name_error("class", old_label, class_names)
            renamed_images = [
                image._replace(label=new_label) if image.label == old_label else image
                for image in images
            ]
            self._write_images(renamed_images)

    def sort(
        self,
        places: InputPaths,
        *,
        copy_to: str | Path | None = None,
        keep_proposed: bool = False,
        threshold: float | None = None,
    ) -> list[Placement]:
        """Assign each image to an existing or a proposed class, and write `sorted.html`.

        Proposed classes are named `new-1`, `new-2` and so on by decreasing size. A name under
        which other images were copied or kept is skipped. A read-only album sorts without a page.

        Args:
            places: Image files, and directories to search recursively.
            copy_to: A directory into whose class subdirectories the files are copied. No file is
                moved or replaced.
            keep_proposed: Whether to add the proposed classes, with their images, to the album.
            threshold: The minimum affinity of a match, in [0, 1]. A higher value proposes more
                classes. The default is fitted to the album's images.

        Returns:
            One placement for each file, in input order. That of an unreadable file has an `error`.

        Raises:
            UsageError: If `threshold` is out of range, if there are no images or too many, or if
                `keep_proposed` is set and the album is read-only.
        """
        if threshold is not None:
            check_number("threshold", threshold, 0, 1)
        if keep_proposed and not os.access(self._directory.path, os.W_OK):
            raise UsageError(
                f"The album {self._directory.path} is read-only, so it cannot keep proposed "
                "classes. Sort without --keep-proposed, or use a writable copy of the album."
            )
        state = self._directory.read_state()
        if threshold is None:
            threshold = state.threshold
        copy_directory = parse_local_path(copy_to) if copy_to else None
        paths = find_image_paths(places, copy_directory)

        images: dict[Path, AlbumImage] = {}
        failures: dict[Path, Placement] = {}
        for path, result in self._extractor.read_images(paths):
            if isinstance(result, UsageError):
                failures[path] = Placement(path, error=str(result))
            else:
                images[path] = result
        assignments, clusters = assign_images(state, images, threshold)
        proposed_names = name_proposed_classes(
            self._directory,
            [{path: images[path].file_digest for path in cluster} for cluster in clusters],
            state.class_names,
            copy_directory=copy_directory,
            reserve_names=keep_proposed or copy_directory is not None,
        )
        for name, cluster in zip(proposed_names, clusters, strict=True):
            assignments |= {path: Placement(path, label=name, proposed=True) for path in cluster}
        placements = [failures[path] if path in failures else assignments[path] for path in paths]

        matched_images, proposed_images = [], []
        for path, placement in assignments.items():
            labeled_image = images[path]._replace(label=str(placement.label))
            if placement.proposed:
                proposed_images.append(labeled_image)
            else:
                matched_images.append(labeled_image)
        self._write_sorted_page(matched_images, proposed_images, unreadable_paths=list(failures))
        if copy_directory is not None:
            labels_by_path = {path: str(assignments[path].label) for path in images}
            copy_to_class_directories(copy_directory, labels_by_path, state.class_names)
        if keep_proposed and proposed_images:
            with self._directory.acquire_lock():
                self._write_images(_remove_duplicates([*self._read_images(), *proposed_images]))
        return placements

    def show(self) -> Path:
        """Write `album.html`, a self-contained page with the thumbnails of each class.

        Returns:
            The path of the page.
        """
        title = normalize_name(self._directory.path.resolve().name)
        sections = _group_by_class(self._read_images())
        write_bytes_atomically(self.page, render_album_page(title, sections, [], []))
        return self.page

    @functools.cached_property
    def _extractor(self) -> FeatureExtractor:
        return FeatureExtractor.from_run(self._directory.path / NETWORK_DIRECTORY)

    def _read_images(self) -> Sequence[AlbumImage]:
        return self._directory.read_state().images

    def _write_images(self, images: Sequence[AlbumImage]) -> None:
        """Replace the album's images, and rebuild its antibodies and page. Requires the lock."""
        check_image_count(len(images))
        self._directory.write_state(build_antibody_pools(images))
        self.show()

    def _write_sorted_page(
        self,
        matched_images: Sequence[AlbumImage],
        proposed_images: Sequence[AlbumImage],
        unreadable_paths: Sequence[Path],
    ) -> None:
        page = render_album_page(
            "Sorted photos",
            _group_by_class(matched_images),
            _group_by_class(proposed_images),
            [normalize_name(path.name) for path in unreadable_paths],
        )
        self.sorted_page = None
        path = self._directory.path / SORTED_PAGE_FILE
        try:
            write_bytes_atomically(path, page)
        except OSError as error:
            ProgressReporter(True).warn(f"Cannot write {path}: {error.strerror or error}.")
        else:
            self.sorted_page = path


def _remove_duplicates(images: Sequence[AlbumImage]) -> list[AlbumImage]:
    """Keep the last image of each file, so that adding a file again relabels it.

    An image that was stored without a file digest is identified by its name and its pixels.
    """
    unique_images: dict[str | tuple[str, str], AlbumImage] = {}
    for image in images:
        name_and_pixels = (image.name, image.digest)
        unique_images.pop(name_and_pixels, None)
        unique_images[image.file_digest or name_and_pixels] = image
    return list(unique_images.values())


def _group_by_class(images: Sequence[AlbumImage]) -> list[AlbumSection]:
    """Return one page section for each class, with its thumbnails sorted by file name."""
    class_names = sorted(get_class_names(images), key=get_natural_sort_key)
    thumbnails_by_class: dict[str, list[tuple[str, bytes]]] = {name: [] for name in class_names}
    for image in sorted(images, key=lambda image: image.name):
        thumbnails_by_class[image.label].append((image.name, image.thumbnail))
    return [AlbumSection(name, thumbnails) for name, thumbnails in thumbnails_by_class.items()]
