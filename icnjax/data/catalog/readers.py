"""Readers for MNIST, Fashion-MNIST, CIFAR-10 and SVHN in their publishers' file formats."""

import gzip
import io
import math
import tarfile
from pathlib import Path

import numpy as np

from icnjax.data.arrays import LabeledImages
from icnjax.data.catalog.bundled import DIGIT_NAMES
from icnjax.data.catalog.downloads import REMOTE_FILES, download_missing_files, get_data_directory
from icnjax.errors import wrap_read_errors

_FASHION_MNIST_CLASS_NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
_CIFAR10_CLASS_NAMES = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)
_CIFAR10_DIRECTORY_NAME = "cifar-10-batches-bin"
_CIFAR10_RECORD_BYTES = 1 + 3 * 32 * 32  # A label, followed by a CHW image.
_IDX_UINT8_TYPE_CODE = 8
_CORRUPT_FILE_REMEDY = "If it is corrupt, replace it, or delete it to download it again."


def read_mnist(split: str) -> LabeledImages:
    """Read MNIST (LeCun, Cortes and Burges), downloading any missing files.

    Args:
        split: "train" or "test".

    Returns:
        uint8 images of shape (N, 28, 28, 1), in ten classes.

    Raises:
        UsageError: If a file is corrupt or cannot be downloaded.
    """
    return _read_idx_dataset("mnist", DIGIT_NAMES, split)


def read_fashion_mnist(split: str) -> LabeledImages:
    """Read Fashion-MNIST (Zalando Research), downloading any missing files.

    Args:
        split: "train" or "test".

    Returns:
        uint8 images of shape (N, 28, 28, 1), in ten classes.

    Raises:
        UsageError: If a file is corrupt or cannot be downloaded.
    """
    return _read_idx_dataset("fashion_mnist", _FASHION_MNIST_CLASS_NAMES, split)


def read_cifar10(split: str) -> LabeledImages:
    """Read the binary version of CIFAR-10 (Krizhevsky), extracted or from its archive.

    The archive is downloaded if neither is present.

    Args:
        split: "train" or "test".

    Returns:
        uint8 images of shape (N, 32, 32, 3), in ten classes.

    Raises:
        UsageError: If a file is corrupt or cannot be downloaded.
    """
    if split == "train":
        file_names = [f"data_batch_{number}.bin" for number in range(1, 6)]
    else:
        file_names = ["test_batch.bin"]
    batches = []
    extracted_directory = get_data_directory("cifar10") / _CIFAR10_DIRECTORY_NAME
    if extracted_directory.is_dir():
        remedy = f"Extract the archive again, or delete {_CIFAR10_DIRECTORY_NAME}."
        for file_name in file_names:
            path = extracted_directory / file_name
            with wrap_read_errors(path, remedy):
                batches.append(_parse_cifar10_batch(path.read_bytes()))
        return _concatenate_batches(batches)

    (archive_path,) = _fetch_files("cifar10", ["cifar-10-binary.tar.gz"])
    with wrap_read_errors(archive_path, _CORRUPT_FILE_REMEDY):
        # Full decompression verifies the gzip CRC, which tarfile would stop short of.
        content = gzip.decompress(archive_path.read_bytes())
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            for file_name in file_names:
                member = archive.extractfile(f"{_CIFAR10_DIRECTORY_NAME}/{file_name}")
                batches.append(_parse_cifar10_batch(member.read() if member else b""))
    return _concatenate_batches(batches)


def read_svhn(split: str, *, extra: bool = True) -> LabeledImages:
    """Read the cropped digits of SVHN (Netzer et al.), downloading any missing files.

    Args:
        split: "train" or "test".
        extra: Whether the training split includes the "extra" images.

    Returns:
        uint8 images of shape (N, 32, 32, 3), in ten classes.

    Raises:
        UsageError: If a file is corrupt or cannot be downloaded.
    """
    from scipy.io import loadmat  # Slow to import, and only needed here.

    prefixes = ["train", "extra"] if split == "train" and extra else [split]
    batches = []
    for path in _fetch_files("svhn", [f"{prefix}_32x32.mat" for prefix in prefixes]):
        with wrap_read_errors(path, _CORRUPT_FILE_REMEDY):
            variables = loadmat(path)
            images, labels = variables["X"], variables["y"].ravel()
            if images.ndim != 4 or images.shape[:3] != (32, 32, 3) or images.dtype != np.uint8:
                raise ValueError(
                    f"X must be uint8 of shape (32, 32, 3, N), got {images.dtype} {images.shape}"
                )
            images = np.moveaxis(images, -1, 0)
            digits = np.where(labels == 10, 0, labels)  # SVHN labels the digit 0 as 10.
            batches.append(
                LabeledImages(images, _validate_labels(digits, len(images)), DIGIT_NAMES)
            )
    return _concatenate_batches(batches)


def _fetch_files(dataset_name: str, file_names: list[str]) -> list[Path]:
    """Return the paths of a dataset's files.

    If one is missing, all of the dataset's files are downloaded, except that SVHN's large "extra"
    file is downloaded only on request.
    """
    directory = get_data_directory(dataset_name)
    paths = [directory / file_name for file_name in file_names]
    if not all(path.exists() for path in paths):
        remote_files = [
            file
            for file in REMOTE_FILES[dataset_name]
            if file.name in file_names or "extra" not in file.name
        ]
        download_missing_files(directory, remote_files)
    return paths


def _validate_labels(labels: np.ndarray, image_count: int) -> np.ndarray:
    """Check that there is one label in [0, 9] per image, and return the labels as int32."""
    if labels.shape != (image_count,):
        raise ValueError(f"it has {labels.size} labels for {image_count} images")
    if image_count == 0:
        raise ValueError("it contains no images")
    if not np.isin(labels, range(10)).all():
        raise ValueError(
            f"labels must be integers in [0, 9], got values from {labels.min()} to {labels.max()}"
        )
    return labels.astype(np.int32)


def _read_idx_file(path: Path, ndim: int) -> np.ndarray:
    """Read a gzip-compressed IDX file that stores a uint8 array with `ndim` axes."""
    content = gzip.decompress(path.read_bytes())
    magic_number = bytes([0, 0, _IDX_UINT8_TYPE_CODE, ndim])
    if not content.startswith(magic_number):
        raise ValueError(f"it is not an IDX file of uint8 values in {ndim} dimensions")
    shape = np.frombuffer(content, ">u4", count=ndim, offset=len(magic_number)).tolist()
    values = np.frombuffer(content, np.uint8, offset=len(magic_number) + 4 * ndim)
    if len(values) != math.prod(shape):
        raise ValueError(f"it contains {len(values)} values, but its header has the shape {shape}")
    return values.reshape(shape)


def _read_idx_dataset(name: str, class_names: tuple[str, ...], split: str) -> LabeledImages:
    prefix = "train" if split == "train" else "t10k"
    images_path, labels_path = _fetch_files(
        name, [f"{prefix}-images-idx3-ubyte.gz", f"{prefix}-labels-idx1-ubyte.gz"]
    )
    with wrap_read_errors(images_path, _CORRUPT_FILE_REMEDY):
        images = _read_idx_file(images_path, ndim=3)
    with wrap_read_errors(labels_path, _CORRUPT_FILE_REMEDY):
        labels = _validate_labels(_read_idx_file(labels_path, ndim=1), len(images))
    return LabeledImages(images[..., None], labels, class_names)


def _parse_cifar10_batch(content: bytes) -> LabeledImages:
    if len(content) % _CIFAR10_RECORD_BYTES != 0:
        raise ValueError(
            f"its size must be a multiple of {_CIFAR10_RECORD_BYTES} bytes, got {len(content)}"
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, _CIFAR10_RECORD_BYTES)
    return LabeledImages(
        images=records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1),
        labels=_validate_labels(records[:, 0], len(records)),
        class_names=_CIFAR10_CLASS_NAMES,
    )


def _concatenate_batches(batches: list[LabeledImages]) -> LabeledImages:
    images = np.concatenate([np.asarray(batch.images) for batch in batches])
    labels = np.concatenate([batch.labels for batch in batches])
    return LabeledImages(np.ascontiguousarray(images), labels, batches[0].class_names)
