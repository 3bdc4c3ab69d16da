"""The report's evaluation of a classifier: accuracy, confusions and misclassified images."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from icnjax.evaluation.metrics import compute_class_recalls
from icnjax.ops import convert_to_float
from icnjax.reporting.images import encode_png
from icnjax.reporting.run_files import JsonObject, read_predictions
from icnjax.reporting.templates import make_data_uri
from icnjax.storage.run_directory import HELD_OUT_RESULTS_FILE, TEST_RESULTS_FILE, RunDirectory

_MAX_CONFUSION_MATRIX_CLASSES = 30
_MAX_LISTED_CONFUSIONS = 30


class Misclassification(NamedTuple):
    """One misclassified image.

    Attributes:
        name: Its file name, or "Image" and its index in the split.
        image_uri: The image, as a data URI.
        coordinates: Its first two values, which are displayed if the data are 2-D points.
        true_class: The name of its class.
        predicted_class: The name of the predicted class.
        confidence: The probability of the predicted class.
    """

    name: str
    image_uri: str
    coordinates: tuple[float, ...]
    true_class: str
    predicted_class: str
    confidence: float


class ClassificationResult(NamedTuple):
    """A classifier's results on one split.

    Attributes:
        title: "Test", "Validation" or "Cross-validation".
        image_count: The number of evaluated images.
        accuracy: The fraction of correct predictions.
        confidence_interval: The bounds of the accuracy's 95% interval, or None if none is stored.
        balanced_accuracy: The mean of the per-class recalls.
        class_recalls: The result of `compute_class_recalls`.
        confusion_matrix: Counts indexed as [true class][predicted class]. None above 30 classes.
        top_confusions: The most frequent errors, as (true class, predicted class, count).
        misclassifications: The images that are misclassified by the largest logit margin.
    """

    title: str
    image_count: int
    accuracy: float
    confidence_interval: Sequence[float] | None
    balanced_accuracy: float
    class_recalls: Mapping[str, object]
    confusion_matrix: list[list[int]] | None
    top_confusions: list[tuple[str, str, int]]
    misclassifications: list[Misclassification]


def _build_misclassifications(
    arrays: Mapping[str, np.ndarray], class_names: Sequence[str]
) -> list[Misclassification]:
    indices = arrays["worst_rows"]
    names = arrays["worst_names"].tolist() or [f"Image {index}" for index in indices]
    return [
        Misclassification(
            name=name,
            image_uri=make_data_uri(encode_png(image)),
            coordinates=tuple(convert_to_float(image).ravel()[:2]),
            true_class=class_names[arrays["labels"][index]],
            predicted_class=class_names[arrays["predicted"][index]],
            confidence=confidence,
        )
        for index, name, image, confidence in zip(
            indices, names, arrays["worst_images"], arrays["worst_confidence"], strict=True
        )
    ]


def _build_result(
    title: str,
    arrays: Mapping[str, np.ndarray],
    class_names: Sequence[str],
    confidence_interval: Sequence[float] | None,
) -> ClassificationResult:
    labels, predictions = arrays["labels"], arrays["predicted"]
    pair_counts = collections.Counter(zip(labels.tolist(), predictions.tolist(), strict=True))
    confusion_matrix = None
    if len(class_names) <= _MAX_CONFUSION_MATRIX_CLASSES:
        classes = range(len(class_names))
        confusion_matrix = [
            [pair_counts[label, prediction] for prediction in classes] for label in classes
        ]
    confusions = [
        (class_names[label], class_names[prediction], count)
        for (label, prediction), count in pair_counts.most_common()
        if label != prediction
    ]
    class_recalls = compute_class_recalls(predictions, labels, class_names)
    return ClassificationResult(
        title=title,
        image_count=len(labels),
        accuracy=float(np.mean(predictions == labels)),
        confidence_interval=confidence_interval,
        balanced_accuracy=float(np.mean([scores["recall"] for scores in class_recalls.values()])),
        class_recalls=class_recalls,
        confusion_matrix=confusion_matrix,
        top_confusions=confusions[:_MAX_LISTED_CONFUSIONS],
        misclassifications=_build_misclassifications(arrays, class_names),
    )


def build_classification_results(
    run_directory: RunDirectory, summary: JsonObject, class_names: Sequence[str]
) -> list[ClassificationResult]:
    """Build the results on the test images and on the images held out for calibration.

    Args:
        run_directory: A finished classification run.
        summary: Its summary, from `read_summary`.
        class_names: Its class names.

    Returns:
        A result for each of the two splits that the run has, with the test split first.
    """
    results = []
    if summary["test_accuracy"] is not None:
        arrays = read_predictions(run_directory, TEST_RESULTS_FILE)
        results.append(_build_result("Test", arrays, class_names, summary["test_interval"]))
    held_out = summary["held_out"]
    if held_out is not None:
        arrays = read_predictions(run_directory, HELD_OUT_RESULTS_FILE)
        title = held_out["by"].capitalize()
        results.append(_build_result(title, arrays, class_names, held_out["interval"]))
    return results
