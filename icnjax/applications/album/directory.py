"""The stored state of an album.

All images are in one atomically replaced file, so a crash leaves the old or the new album.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from icnjax.errors import UsageError
from icnjax.storage.directory import VersionedDirectory

MAX_IMAGES = 50_000

MANIFEST_FILE = "album.json"
STATE_FILE = "album.npz"
PROPOSALS_FILE = "proposals.json"
NETWORK_DIRECTORY = "network"
PAGE_FILE = "album.html"
SORTED_PAGE_FILE = "sorted.html"


class AlbumImage(NamedTuple):
    """What an album stores of one image.

    Attributes:
        name: The file name, without its directory.
        label: The class name. Empty until the image is assigned to a class.
        digest: The SHA-256 of the preprocessed pixels. Different images may have the same one.
        file_digest: The SHA-256 of the file, which identifies the image. Empty if the album was
            stored without it.
        features: The L2-normalized feature vector, of shape (D,).
        thumbnail: A JPEG file.
    """

    name: str
    label: str
    digest: str
    file_digest: str
    features: np.ndarray
    thumbnail: bytes


@dataclasses.dataclass(frozen=True)
class AlbumState:
    """The content of `album.npz`.

    Attributes:
        images: The labeled images.
        antibodies: float16, shape (A, D). The antibody pools of all classes.
        antibody_classes: int, shape (A,). Each antibody's index into `class_names`.
        threshold: The minimum affinity of a match.
    """

    images: Sequence[AlbumImage]
    antibodies: np.ndarray
    antibody_classes: np.ndarray
    threshold: float

    @property
    def class_names(self) -> tuple[str, ...]:
        """The sorted class names."""
        return get_class_names(self.images)


def get_class_names(images: Sequence[AlbumImage]) -> tuple[str, ...]:
    """List the classes of some images.

    Args:
        images: Labeled images.

    Returns:
        The distinct labels, sorted.
    """
    return tuple(sorted({image.label for image in images}))


def check_image_count(image_count: int) -> None:
    """Check the size limit of an album.

    Args:
        image_count: The number of images that an operation would store or sort.

    Raises:
        UsageError: If it exceeds `MAX_IMAGES`.
    """
    if image_count > MAX_IMAGES:
        raise UsageError(f"An album is limited to {MAX_IMAGES:,} images, got {image_count:,}.")


class AlbumDirectory(VersionedDirectory):
    """The directory of an album. docs/album.md describes its files."""

    description = "an album"
    writer_name = "command"
    manifest_name = MANIFEST_FILE
    format_version = 1

    def read_state(self) -> AlbumState:
        """Read `album.npz`.

        Returns:
            The current state of the album.

        Raises:
            UsageError: If the directory is not a complete album, or a file is corrupt.
        """
        self.read_manifest()
        if not self.has_file(STATE_FILE):
            raise UsageError(
                f"The album {self.path} is incomplete: it has no {STATE_FILE}. "
                "Run its create command again."
            )
        arrays = self.read_arrays(STATE_FILE)
        thumbnail_ranges = itertools.pairwise([0, *arrays["thumbnail_ends"]])
        thumbnails = [arrays["thumbnails"][start:end].tobytes() for start, end in thumbnail_ranges]
        # The earliest format 1 albums have no `file_digests`.
        file_digests = arrays.get("file_digests", np.full(len(thumbnails), ""))
        images = [
            AlbumImage(name, label, digest, file_digest, features, thumbnail)
            for name, label, digest, file_digest, features, thumbnail in zip(
                arrays["names"].tolist(),
                arrays["labels"].tolist(),
                arrays["digests"].tolist(),
                file_digests.tolist(),
                arrays["features"],
                thumbnails,
                strict=True,
            )
        ]
        return AlbumState(
            images=images,
            antibodies=arrays["antibodies"],
            antibody_classes=arrays["owners"],
            threshold=float(arrays["threshold"]),
        )

    def write_state(self, state: AlbumState) -> None:
        """Atomically replace `album.npz`.

        Args:
            state: The new state, with at least one image.
        """
        thumbnails = [image.thumbnail for image in state.images]
        arrays = {
            "names": np.array([image.name for image in state.images]),
            "labels": np.array([image.label for image in state.images]),
            "digests": np.array([image.digest for image in state.images]),
            "file_digests": np.array([image.file_digest for image in state.images]),
            "features": np.stack([image.features for image in state.images]),
            "thumbnails": np.frombuffer(b"".join(thumbnails), np.uint8),
            "thumbnail_ends": np.cumsum([len(thumbnail) for thumbnail in thumbnails]),
            "antibodies": state.antibodies,
            "owners": state.antibody_classes,
            "threshold": np.array(state.threshold),
        }
        self.write_arrays(STATE_FILE, arrays)
