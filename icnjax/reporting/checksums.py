"""Checksums embedded in pages and images, which identify a file as unedited output of icnjax."""

import hashlib
import io
from pathlib import Path

from PIL import Image, PngImagePlugin

_PNG_TEXT_KEY = "icnjax sha256"


def _format_checksum_comment(page: bytes) -> bytes:
    return f"\n<!-- icnjax sha256 {hashlib.sha256(page).hexdigest()} -->\n".encode()


def add_html_checksum(page: bytes) -> bytes:
    """Append a comment with the checksum of a page.

    Args:
        page: The encoded HTML page.

    Returns:
        The page with the comment.
    """
    return page + _format_checksum_comment(page)


def has_valid_html_checksum(path: Path) -> bool:
    """Check whether a file is an unedited result of `add_html_checksum`.

    Args:
        path: The file, which need not exist.

    Returns:
        Whether it ends with the checksum of its preceding content.
    """
    if not path.is_file():
        return False
    content = path.read_bytes()
    comment_length = len(_format_checksum_comment(b""))
    return content == add_html_checksum(content[:-comment_length])


def add_png_checksum(png: bytes) -> bytes:
    """Add a text chunk with the checksum of an image's pixels.

    Args:
        png: The content of a PNG file.

    Returns:
        A PNG file with the same pixels and the chunk.
    """
    image = Image.open(io.BytesIO(png))
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(_PNG_TEXT_KEY, _compute_pixel_checksum(image))
    buffer = io.BytesIO()
    image.save(buffer, "PNG", pnginfo=metadata)
    return buffer.getvalue()


def has_valid_png_checksum(path: Path) -> bool:
    """Check whether a file is an unedited result of `add_png_checksum`.

    Args:
        path: The file, which need not exist or be an image.

    Returns:
        Whether it is a PNG file with the checksum of its pixels.
    """
    if not path.is_file():
        return False
    try:
        with PngImagePlugin.PngImageFile(path) as image:
            checksum = image.info.get(_PNG_TEXT_KEY)
            return checksum is not None and checksum == _compute_pixel_checksum(image)
    except OSError, SyntaxError, ValueError:  # Pillow raises SyntaxError for another format.
        return False


def _compute_pixel_checksum(image: Image.Image) -> str:
    return hashlib.sha256(image.tobytes()).hexdigest()
