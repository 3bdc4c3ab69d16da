"""An array interface to image files, which are decoded in parallel and cached if they fit."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from icnjax.data.images.decoding import ImagePreprocessor
from icnjax.errors import UsageError

MAX_CACHED_BYTES = 2**28
"""Images whose total decoded size exceeds this are decoded again on every access."""

DEFAULT_BUFFER_SIZE = 128

_THREAD_COUNT = min(os.process_cpu_count() or 1, 16)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    buffer_size: int = DEFAULT_BUFFER_SIZE,
) -> Iterator[tuple[Item, Result | UsageError]]:
    """Apply a function in a thread pool, with bounded prefetching.

    Closing the iterator cancels the calls that have not started.

    Args:
        function: The function to apply. Exceptions other than `UsageError` propagate.
        items: The arguments, which are consumed lazily.
        buffer_size: The maximum number of calls submitted beyond the current one; at least 1.

    Yields:
        Each item with its result or with the `UsageError` that it raised, in input order.
    """

    def apply_function(item: Item) -> tuple[Item, Result | UsageError]:
        try:
            return item, function(item)
        except UsageError as error:
            # A new exception has no traceback, whose frames would keep decoded images alive.
            return item, UsageError(str(error))

    executor = ThreadPoolExecutor(_THREAD_COUNT)
    try:
        yield from executor.map(apply_function, items, buffersize=buffer_size)
    finally:
        executor.shutdown(cancel_futures=True)


@dataclasses.dataclass(frozen=True, eq=False)
class ImageIndex:
    """The result of decoding all N image files of a source once.

    Attributes:
        preprocessor: Converts each file to the input format.
        paths: The N image files.
        digests: The SHA-256 digest of each preprocessed image; bytes of shape (N,).
        group_ids: Integers of shape (N,), equal for duplicates and for images of one CSV `group`.
        cached_pixels: uint8 of shape (N, H, W, C), or None if that exceeds `MAX_CACHED_BYTES`.
        warnings: Messages about duplicates, conflicting labels and excluded images.
        skipped_paths: The files in the source that were not used.
    """

    preprocessor: ImagePreprocessor
    paths: list[Path]
    digests: np.ndarray
    group_ids: np.ndarray
    cached_pixels: np.ndarray | None
    warnings: list[str]
    skipped_paths: list[Path]


@dataclasses.dataclass(frozen=True, eq=False)
class LazyImageArray:
    """An `ImageArray` that is backed by image files.

    An integer index returns the pixels of one image, and any other index returns another lazy
    array. `np.asarray` returns uint8 pixels of shape (N, H, W, C).

    Attributes:
        image_index: The index of all files of the source.
        indices: The position of each image in `image_index`; integers of shape (N,).
    """

    image_index: ImageIndex
    indices: np.ndarray

    dtype = np.dtype(np.uint8)
    ndim = 4

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, (N, H, W, C)."""
        return (len(self.indices), *self.image_index.preprocessor.shape)

    @property
    def nbytes(self) -> int:
        """The size of the decoded pixels in bytes."""
        return math.prod(self.shape)

    @property
    def paths(self) -> list[Path]:
        """The file of each image."""
        return [self.image_index.paths[index] for index in self.indices]

    @property
    def digests(self) -> np.ndarray:
        """The SHA-256 digest of each preprocessed image."""
        return self.image_index.digests[self.indices]

    @property
    def group_ids(self) -> np.ndarray:
        """The group ID of each image."""
        return self.image_index.group_ids[self.indices]

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (np.asarray(self[index]) for index in range(len(self)))

    def __getitem__(
        self, index: int | slice | Sequence[int] | np.ndarray
    ) -> LazyImageArray | np.ndarray:
        selection = LazyImageArray(self.image_index, np.atleast_1d(self.indices[index]))
        return np.asarray(selection)[0] if np.isscalar(index) else selection

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self.image_index.cached_pixels is not None:
            return self.image_index.cached_pixels[self.indices]
        images = np.empty(self.shape, np.uint8)
        results = map_in_threads(self.image_index.preprocessor.read_image, self.paths)
        for index, (_, result) in enumerate(results):
            if isinstance(result, UsageError):
                raise result
            images[index] = result
        return images
