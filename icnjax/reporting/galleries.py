"""The report's per-round views of a classifier: image galleries and decision boundaries."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from icnjax.ops import convert_to_float
from icnjax.reporting import plots
from icnjax.reporting.images import encode_highlight_png, encode_png
from icnjax.reporting.templates import make_data_uri
from icnjax.storage.run_directory import EXAMPLES_FILE, RunDirectory, get_round_images_file
from icnjax.training.artifacts import BOUNDARY_KEY

_MAX_DISPLAYED_ROUNDS = 10


class GalleryCell(NamedTuple):
    """One image of a gallery.

    Attributes:
        image_uri: The image, as a data URI.
        class_name: Its class, or the top incorrect class if the method stored one.
        has_caption: Whether `class_name` is printed under the image.
        erased_overlay_uri: An overlay that highlights the erased pixels, or None.
    """

    image_uri: str
    class_name: str
    has_caption: bool
    erased_overlay_uri: str | None = None


type Gallery = dict[str, list[GalleryCell]]
"""The cells of each row, keyed by the row heading."""


def get_gallery_titles(arrays: Mapping[str, np.ndarray]) -> list[str]:
    """Get the titles under which `select_report_images` stored images.

    Args:
        arrays: The contents of an image archive, with keys of the form `field/title`.

    Returns:
        The titles, in stored order.
    """
    return [key.removeprefix("images/") for key in arrays if key.startswith("images/")]


def _select_displayed_rounds(round_count: int) -> list[int]:
    """Select round numbers on a geometric scale, because early rounds change fastest."""
    if round_count <= _MAX_DISPLAYED_ROUNDS:
        return list(range(1, round_count + 1))
    round_numbers = np.geomspace(1, round_count, _MAX_DISPLAYED_ROUNDS).round().astype(int)
    return np.unique(round_numbers).tolist()


def _build_row(
    images: np.ndarray, labels: np.ndarray, class_names: Sequence[str], *, has_captions: bool
) -> list[GalleryCell]:
    return [
        GalleryCell(make_data_uri(encode_png(image)), class_names[label], has_captions)
        for image, label in zip(images, labels, strict=True)
    ]


def _build_round_row(
    arrays: Mapping[str, np.ndarray], title: str, class_names: Sequence[str]
) -> list[GalleryCell]:
    """Build the row of the images that a method stored under `title` in one round."""
    images = arrays[f"images/{title}"]
    top_incorrect_classes = arrays.get(f"rivals/{title}")
    if top_incorrect_classes is None:
        cells = _build_row(images, arrays[f"labels/{title}"], class_names, has_captions=False)
    else:
        cells = _build_row(images, top_incorrect_classes, class_names, has_captions=True)
    erased_masks = arrays.get(f"erased/{title}")
    if erased_masks is None:
        return cells
    return [
        cell._replace(erased_overlay_uri=make_data_uri(encode_highlight_png(mask)))
        for cell, mask in zip(cells, erased_masks, strict=True)
    ]


def build_galleries(
    run_directory: RunDirectory, round_count: int, class_names: Sequence[str]
) -> dict[str, Gallery]:
    """Build a gallery for each kind of image that the run's methods generated.

    Args:
        run_directory: A classification run.
        round_count: The number of completed rounds. At most ten are displayed.
        class_names: The run's class names.

    Returns:
        The galleries, keyed by title. Each has a row of real images and a row for each displayed
        round. If no method generated images, there is one gallery with one row of training images.
    """
    examples = run_directory.read_arrays(EXAMPLES_FILE)
    real_row = _build_row(
        examples["images/real"], examples["labels/real"], class_names, has_captions=False
    )
    galleries: dict[str, Gallery] = {}
    for round_number in _select_displayed_rounds(round_count):
        arrays = run_directory.read_arrays(get_round_images_file(round_number))
        for title in get_gallery_titles(arrays):
            gallery = galleries.setdefault(title, {"real": real_row})
            if f"originals/{title}" in arrays:
                originals, labels = arrays[f"originals/{title}"], arrays[f"labels/{title}"]
                gallery["real"] = _build_row(originals, labels, class_names, has_captions=True)
            gallery[f"round {round_number}"] = _build_round_row(arrays, title, class_names)
    if not galleries:
        return {"Network inputs": {"": [cell._replace(has_caption=True) for cell in real_row]}}
    return galleries


def _convert_to_points(images: np.ndarray) -> np.ndarray:
    return convert_to_float(images).reshape(-1, 2)


def build_boundary_plots(run_directory: RunDirectory, round_count: int) -> dict[int, str]:
    """Plot each round's decision boundary, with the pseudo-negatives of the earlier rounds.

    Args:
        run_directory: A classification run on 2-D points.
        round_count: The number of completed rounds. At most ten are displayed.

    Returns:
        A PNG data URI for each displayed round, keyed by round number.
    """
    examples = run_directory.read_arrays(EXAMPLES_FILE)
    points, labels = _convert_to_points(examples["images/real"]), examples["labels/real"]
    displayed_rounds = _select_displayed_rounds(round_count)
    synthetic_points = [np.zeros((0, 2))]
    plot_uris = {}
    for round_number in range(1, round_count + 1):
        arrays = run_directory.read_arrays(get_round_images_file(round_number))
        if round_number in displayed_rounds:
            png = plots.plot_decision_boundary(
                arrays[BOUNDARY_KEY], points, labels, np.concatenate(synthetic_points)
            )
            plot_uris[round_number] = make_data_uri(png)
        for title in get_gallery_titles(arrays):
            synthetic_points.append(_convert_to_points(arrays[f"images/{title}"]))
    return plot_uris
