"""The limit on an image's pixel count, which is higher than Pillow's."""

import contextlib
import threading
from collections.abc import Iterator

from PIL import Image

MAX_PIXELS = 250_000_000

_RAISED_PILLOW_LIMIT = 2 * MAX_PIXELS  # Pillow's AVIF decoder allows half of the limit.


class _PillowLimitOverride:
    """Raises `Image.MAX_IMAGE_PIXELS` while any thread is inside a `with` block on this object.

    Pillow has no limit per call, and its default is below the resolution of some phone cameras.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._original_limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if self._entry_count == 0:
                self._original_limit = Image.MAX_IMAGE_PIXELS
                if self._original_limit is not None:
                    Image.MAX_IMAGE_PIXELS = max(self._original_limit, _RAISED_PILLOW_LIMIT)
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._entry_count -= 1
            # Any other value was not set by `__enter__`.
            if self._entry_count == 0 and Image.MAX_IMAGE_PIXELS == _RAISED_PILLOW_LIMIT:
                Image.MAX_IMAGE_PIXELS = self._original_limit


_PILLOW_LIMIT_OVERRIDE = _PillowLimitOverride()


@contextlib.contextmanager
def override_pillow_limit() -> Iterator[None]:
    """Let Pillow decode images of up to `MAX_PIXELS` pixels, and then restore its own limit.

    Yields:
        None.

    Raises:
        ValueError: If Pillow refuses an image as too large.
    """
    with _PILLOW_LIMIT_OVERRIDE:
        try:
            yield
        except Image.DecompressionBombError, Image.DecompressionBombWarning:
            raise _build_limit_error() from None


def check_pixel_count(pixel_count: int) -> None:
    """Check that an image is small enough to decode.

    Args:
        pixel_count: Its width times its height.

    Raises:
        ValueError: If `pixel_count` exceeds `MAX_PIXELS`.
    """
    if pixel_count > MAX_PIXELS:
        raise _build_limit_error()


def _build_limit_error() -> ValueError:
    return ValueError(f"it has more pixels than the limit, {MAX_PIXELS:,}")
