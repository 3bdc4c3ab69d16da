"""The HTML page of an album's thumbnails."""

from collections.abc import Sequence
from typing import NamedTuple

from icnjax.reporting.templates import make_data_uri, render_template

_MAX_THUMBNAILS_PER_CLASS = 1000


class AlbumSection(NamedTuple):
    """The thumbnails of one class.

    Attributes:
        title: The class name.
        thumbnails: A (file name, JPEG thumbnail) pair for each image.
    """

    title: str
    thumbnails: list[tuple[str, bytes]]


def render_album_page(
    title: str,
    classes: Sequence[AlbumSection],
    proposed: Sequence[AlbumSection],
    unreadable_files: Sequence[str],
) -> bytes:
    """Render a self-contained page with up to 1,000 thumbnails of each class.

    Args:
        title: The page heading.
        classes: A section for each existing class.
        proposed: A section for each proposed new class.
        unreadable_files: The files that could not be read, one list item each.

    Returns:
        The HTML page, encoded as UTF-8.
    """
    return render_template(
        "album.html.jinja",
        title=title,
        class_sections=classes,
        proposed_sections=proposed,
        unreadable_files=unreadable_files,
        max_thumbnails=_MAX_THUMBNAILS_PER_CLASS,
        make_data_uri=make_data_uri,
    )
