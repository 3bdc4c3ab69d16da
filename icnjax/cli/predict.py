"""`icnjax predict`: class labels or segmentation masks for image files."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import icnjax
from icnjax.cli import runtime
from icnjax.cli.commands import load_plugin_config
from icnjax.cli.output import (
    CsvRow,
    FileFailure,
    format_boolean,
    print_to_stderr,
    raise_if_files_failed,
    write_file_results,
)
from icnjax.errors import UsageError

if TYPE_CHECKING:
    from icnjax.inference.classifier import Classifier
    from icnjax.inference.segmenter import Segmenter


def run_predict(options: Namespace) -> None:
    """Classify or segment image files, and write one CSV row for each.

    Args:
        options: The parsed arguments of `icnjax predict`.

    Raises:
        UsageError: If an option does not apply to the run's task, or there are no images.
        IcnjaxError: After all rows are written, if any file was unreadable.
    """
    runtime.configure_jax(options)
    from icnjax.inference.segmenter import Segmenter

    runtime.choose_cpu_devices_for_run(options.workdir)
    trained_model = icnjax.load(options.workdir, config=load_plugin_config(options))
    if isinstance(trained_model, Segmenter):
        _segment_files(trained_model, options)
    else:
        _classify_files(trained_model, options)


def _classify_files(classifier: Classifier, options: Namespace) -> None:
    from icnjax.data.images.discovery import scan_input_paths
    from icnjax.progress import ProgressReporter
    from icnjax.storage.files import check_output_path

    if options.scale is not None:
        raise UsageError(
            f"--scale applies only to segmentation runs, but {options.workdir} is a classifier, "
            "which resizes images to its own input size."
        )
    output_path = check_output_path(options.out, options.overwrite) if options.out else None
    image_paths, skipped_paths = scan_input_paths(options.inputs)
    _check_images_were_found(image_paths, options.inputs)
    if classifier.learned.temperature is None:
        print_to_stderr(
            "The run has no held-out images, so its confidence is not calibrated. "
            "Train with data.folds=5 to calibrate it."
        )

    probability_classes = classifier.class_names if options.probabilities else ()
    header = ["path", "label", "confidence", "familiar"]
    header += [f"p({name})" for name in probability_classes]
    results = _iterate_label_rows(classifier, image_paths, probability_classes)
    failure_count = write_file_results(header, results, output_path)
    ProgressReporter(True).log_skipped_paths(skipped_paths)
    raise_if_files_failed(failure_count)


def _iterate_label_rows(
    classifier: Classifier, image_paths: Sequence[Path], probability_classes: Sequence[str]
) -> Iterator[CsvRow | FileFailure]:
    from icnjax.pipeline.prediction import iterate_predictions

    for prediction in iterate_predictions(classifier, image_paths):
        if prediction.probabilities is None:
            yield FileFailure(prediction.path, str(prediction.error))
            continue
        yield [
            str(prediction.path),
            prediction.label,
            f"{prediction.confidence:.6f}",
            format_boolean(prediction.familiar),
            *(f"{prediction.probabilities[name]:.6f}" for name in probability_classes),
        ]


def _segment_files(segmenter: Segmenter, options: Namespace) -> None:
    from icnjax.data.segmentation.masks import find_images_without_masks
    from icnjax.inference.segmenter import check_scale
    from icnjax.pipeline.prediction import make_unique_stems
    from icnjax.progress import ProgressReporter
    from icnjax.storage.files import check_output_path, parse_local_path

    check_scale(options.scale)
    if options.probabilities:
        raise UsageError(
            f"--probabilities applies only to classifiers, but {options.workdir} is a "
            "segmentation run. In Python, use icnjax.load(workdir).logits."
        )
    output_directory = parse_local_path(options.out or Path(options.workdir, "predictions"))
    if output_directory.is_file():
        raise UsageError(
            f"--out must be a directory for a segmentation run, but {output_directory} is a file."
        )
    image_paths, skipped_paths = find_images_without_masks(options.inputs)
    _check_images_were_found(image_paths, options.inputs)
    # Every output path is checked before the first file is written.
    output_paths = [
        (
            check_output_path(output_directory / f"{stem}_mask.png", options.overwrite),
            check_output_path(output_directory / f"{stem}_overlay.jpg", options.overwrite),
        )
        for stem in make_unique_stems(image_paths)
    ]

    header = ["path", "mask", "overlay", "scale"]
    header += [f"share({name})" for name in segmenter.label_map.names]
    results = _write_masks_and_iterate_rows(segmenter, image_paths, output_paths, options.scale)
    failure_count = write_file_results(header, results)
    ProgressReporter(True).log_skipped_paths(skipped_paths)
    raise_if_files_failed(failure_count)


def _write_masks_and_iterate_rows(
    segmenter: Segmenter,
    image_paths: Sequence[Path],
    output_paths: Sequence[tuple[Path, Path]],
    scale: float | None,
) -> Iterator[CsvRow | FileFailure]:
    """Write each image's mask and overlay to its pair of `output_paths`, and yield its row."""
    from PIL import Image

    from icnjax.pipeline.prediction import iterate_segmentations
    from icnjax.reporting.segmentation_sections import encode_mask_png, encode_overlay_jpeg
    from icnjax.storage.files import write_bytes_atomically

    label_map = segmenter.label_map
    results = iterate_segmentations(segmenter, image_paths, scale)
    for (segmentation, image), (mask_path, overlay_path) in zip(results, output_paths, strict=True):
        labels = segmentation.labels
        if labels is None or image is None:
            yield FileFailure(segmentation.path, str(segmentation.error))
            continue
        write_bytes_atomically(mask_path, encode_mask_png(labels, label_map))
        write_bytes_atomically(overlay_path, encode_overlay_jpeg(image, labels, label_map))
        pixel_counts = Image.fromarray(labels).histogram()[: len(label_map.names)]
        yield [
            str(segmentation.path),
            str(mask_path),
            str(overlay_path),
            f"{segmentation.scale:.4g}",
            *(f"{pixel_count / labels.size:.4f}" for pixel_count in pixel_counts),
        ]


def _check_images_were_found(image_paths: Sequence[Path], inputs: Sequence[str]) -> None:
    if not image_paths:
        raise UsageError(f"No image files were found in {', '.join(inputs)}.")
