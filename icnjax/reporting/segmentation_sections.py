"""The report's sections for a segmentation run, and the mask images that they display."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from icnjax.data.segmentation.label_map import IGNORE_LABEL, LabelMap
from icnjax.reporting import plots
from icnjax.reporting.galleries import get_gallery_titles
from icnjax.reporting.images import convert_to_pillow, encode_image
from icnjax.reporting.run_files import JsonObject
from icnjax.reporting.templates import make_data_uri
from icnjax.storage.run_directory import (
    EXAMPLES_FILE,
    HELD_OUT_RESULTS_FILE,
    TEST_RESULTS_FILE,
    RunDirectory,
    get_round_images_file,
)

_IGNORED_COLOR = (200, 200, 200)
_OVERLAY_OPACITY = 0.45
_JPEG_QUALITY = 90
_MAX_JPEG_SIDE = 65_500
_RESULT_FILES = {"test": TEST_RESULTS_FILE, "validation": HELD_OUT_RESULTS_FILE}

type MaskGallery = dict[str, list[str]]
"""The data URIs of each row of images or masks, keyed by the row heading."""


class SegmentationResult(NamedTuple):
    """A segmenter's results on one split.

    Attributes:
        title: "Test" or "Validation".
        accuracy: The fraction of correctly classified pixels.
        mean_ap: The mean average precision, with pixels ranked by logit.
        mean_ap_softmax: The same, with pixels ranked by softmax probability.
        mean_iou: The mean intersection over union.
        class_scores: `pixels`, `ap`, `ap_softmax` and `iou`, keyed by class name.
        precision_recall_uri: The plot of the precision-recall curves, as a data URI.
        gallery: A few images, with their true and predicted masks.
    """

    title: str
    accuracy: float
    mean_ap: float
    mean_ap_softmax: float
    mean_iou: float
    class_scores: Mapping[str, Mapping[str, float]]
    precision_recall_uri: str
    gallery: MaskGallery


class SegmentationSections(NamedTuple):
    """The variables of `segmentation.html.jinja`.

    Attributes:
        class_colors: The RGB color of each class, keyed by class name.
        ignored_color: The RGB color of ignored pixels.
        results: The results on the test and validation splits, where the run has them.
        training_galleries: Training tiles, and the last round's generated tiles, keyed by title.
    """

    class_colors: dict[str, tuple[int, ...]]
    ignored_color: tuple[int, ...]
    results: list[SegmentationResult]
    training_galleries: dict[str, MaskGallery]


def _create_palette_image(
    pixel_values: np.ndarray, class_values: Iterable[int], label_map: LabelMap
) -> Image.Image:
    """Create an image in which the i-th of `class_values` has the color of class i."""
    palette = np.full((IGNORE_LABEL + 1, 3), _IGNORED_COLOR, np.uint8)
    palette[list(class_values)] = label_map.colours
    image = Image.fromarray(pixel_values)
    image.putpalette(palette.tobytes())
    return image


def _colorize_labels(labels: np.ndarray, label_map: LabelMap) -> Image.Image:
    return _create_palette_image(labels, range(len(label_map.names)), label_map)


def encode_mask_png(labels: np.ndarray, label_map: LabelMap) -> bytes:
    """Encode predicted labels as a mask file that can be used for training.

    Args:
        labels: Class indices, shape (H, W).
        label_map: The mask value and the color of each class.

    Returns:
        A palette PNG with the same pixel values as the training masks.
    """
    return encode_image(
        _create_palette_image(label_map.convert_to_mask(labels), label_map.values, label_map)
    )


def encode_overlay_jpeg(image: np.ndarray, labels: np.ndarray, label_map: LabelMap) -> bytes:
    """Encode an image blended with the colors of its labels.

    Args:
        image: Shape (H, W, C), uint8 or float in [0, 1].
        labels: Class indices, uint8 of shape (H, W).
        label_map: The color of each class.

    Returns:
        A JPEG file, downscaled if a side exceeds the format's limit of 65,500 pixels.
    """
    label_colors = _colorize_labels(labels, label_map).convert("RGB")
    overlay = Image.blend(convert_to_pillow(image).convert("RGB"), label_colors, _OVERLAY_OPACITY)
    overlay.thumbnail((_MAX_JPEG_SIDE, _MAX_JPEG_SIDE))
    return encode_image(overlay, "JPEG", quality=_JPEG_QUALITY)


def _make_image_uris(images: np.ndarray) -> list[str]:
    return [
        make_data_uri(encode_image(convert_to_pillow(image), "JPEG", quality=_JPEG_QUALITY), "jpeg")
        for image in images
    ]


def _make_mask_uris(masks: np.ndarray, label_map: LabelMap) -> list[str]:
    return [make_data_uri(encode_image(_colorize_labels(labels, label_map))) for labels in masks]


def _build_result(
    split: str, arrays: Mapping[str, np.ndarray], summary: JsonObject, label_map: LabelMap
) -> SegmentationResult:
    precision_recall_png = plots.plot_precision_recall(arrays["curves"], label_map.colours)
    return SegmentationResult(
        title=split.capitalize(),
        accuracy=summary[f"{split}_accuracy"],
        mean_ap=summary[f"{split}_map"],
        mean_ap_softmax=summary[f"{split}_map_softmax"],
        mean_iou=summary[f"{split}_iou"],
        class_scores=summary[f"{split}_classes"],
        precision_recall_uri=make_data_uri(precision_recall_png),
        gallery={
            "image": _make_image_uris(arrays["images"]),
            "ground truth": _make_mask_uris(arrays["labels"], label_map),
            "prediction": _make_mask_uris(arrays["predicted"], label_map),
        },
    )


def _build_training_galleries(
    run_directory: RunDirectory, round_count: int, label_map: LabelMap
) -> dict[str, MaskGallery]:
    arrays = run_directory.read_arrays(EXAMPLES_FILE)
    if round_count > 0:
        arrays |= run_directory.read_arrays(get_round_images_file(round_count))
    galleries = {}
    for title in get_gallery_titles(arrays):
        heading = "Training images" if title == "real" else title
        galleries[heading] = {
            "image": _make_image_uris(arrays[f"images/{title}"]),
            "ground truth": _make_mask_uris(arrays[f"labels/{title}"], label_map),
        }
    return galleries


def build_segmentation_sections(
    run_directory: RunDirectory, round_count: int, summary: JsonObject | None
) -> SegmentationSections:
    """Build the report sections of a segmentation run.

    Args:
        run_directory: A segmentation run.
        round_count: The number of completed rounds.
        summary: The result of `read_summary`, which is None for an unfinished run.

    Returns:
        The class colors, the results and the training galleries.
    """
    label_map = LabelMap.from_manifest(run_directory.read_manifest())
    return SegmentationSections(
        class_colors={
            name: tuple(color)
            for name, color in zip(label_map.names, label_map.colours, strict=True)
        },
        ignored_color=_IGNORED_COLOR,
        results=[
            _build_result(split, run_directory.read_arrays(file_name), summary, label_map)
            for split, file_name in _RESULT_FILES.items()
            if summary is not None and summary[f"{split}_map"] is not None
        ],
        training_galleries=_build_training_galleries(run_directory, round_count, label_map),
    )
