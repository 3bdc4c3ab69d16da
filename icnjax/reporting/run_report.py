"""The self-contained HTML report of one or more runs."""

from pathlib import Path
from typing import NamedTuple

from icnjax.errors import UsageError
from icnjax.reporting import plots
from icnjax.reporting.checksums import add_html_checksum, has_valid_html_checksum
from icnjax.reporting.classification_sections import (
    ClassificationResult,
    build_classification_results,
)
from icnjax.reporting.galleries import Gallery, build_boundary_plots, build_galleries
from icnjax.reporting.images import encode_png
from icnjax.reporting.run_files import JsonObject, read_redacted_config, read_summary
from icnjax.reporting.segmentation_sections import SegmentationSections, build_segmentation_sections
from icnjax.reporting.templates import make_data_uri, render_template
from icnjax.storage.files import check_output_path, write_bytes_atomically
from icnjax.storage.run_directory import FILTERS_FILE, REPORT_FILE, History, RunDirectory
from icnjax.training.artifacts import POINT_SHAPE

_COMPARISON_FILE = "comparison.html"
_MIN_LARGE_IMAGE_SIDE = 64


class RunSections(NamedTuple):
    """The variables of `report.html.jinja` for one run.

    Attributes:
        name: The name of the run directory.
        manifest: The contents of `run.json`.
        config: The contents of `config.json`, with paths redacted.
        history: The metrics of each completed round.
        summary: The contents of `summary.json`, or None if the run has not finished.
        data_name: The data source, for display.
        model_name: The registered name of the model, or the class of a custom one.
        has_point_data: Whether the examples are 2-D points instead of images.
        has_large_images: Whether a classifier's images are displayed larger, with file names.
        boundary_uris: The decision boundary plots of a run on points, keyed by round number.
        galleries: A classifier's image galleries, keyed by title.
        results: A classifier's results on the test and held-out images.
        segmentation: The sections of a segmentation run, or None for a classifier.
        filter_uris: The first layer's filters, as data URIs.
    """

    name: str
    manifest: JsonObject
    config: JsonObject
    history: History
    summary: JsonObject | None
    data_name: str
    model_name: str
    has_point_data: bool
    has_large_images: bool
    boundary_uris: dict[int, str]
    galleries: dict[str, Gallery]
    results: list[ClassificationResult]
    segmentation: SegmentationSections | None
    filter_uris: list[str]


def _make_filter_uris(run_directory: RunDirectory) -> list[str]:
    if not run_directory.has_file(FILTERS_FILE):
        return []
    filters = run_directory.read_arrays(FILTERS_FILE)["filters"]
    return [make_data_uri(encode_png(image)) for image in filters]


def build_run_sections(run_directory: RunDirectory) -> RunSections:
    """Read a run directory into the values that the report displays.

    Args:
        run_directory: A finished or unfinished run.

    Returns:
        The template variables of the run.

    Raises:
        UsageError: If the directory is not a run directory, or one of its files is corrupt.
    """
    manifest = run_directory.read_manifest()
    history = run_directory.read_history()
    config = read_redacted_config(run_directory)
    summary = read_summary(run_directory)
    class_names, image_shape = manifest["class_names"], tuple(manifest["image_shape"])
    custom_data, custom_model = manifest["own"]["data"], manifest["own"]["model"]
    is_segmentation = "legend" in manifest
    has_point_data = image_shape == POINT_SHAPE

    boundary_uris, galleries, results, segmentation = {}, {}, [], None
    if is_segmentation:
        segmentation = build_segmentation_sections(run_directory, len(history), summary)
    else:
        if has_point_data:
            boundary_uris = build_boundary_plots(run_directory, len(history))
        else:
            galleries = build_galleries(run_directory, len(history), class_names)
        if summary is not None:
            results = build_classification_results(run_directory, summary, class_names)

    return RunSections(
        name=run_directory.path.resolve().name,
        manifest=manifest,
        config=config,
        history=history,
        summary=summary,
        data_name="custom arrays" if custom_data else config["data"]["source"],
        model_name=custom_model["class"] if custom_model else config["model"]["name"],
        has_point_data=has_point_data,
        has_large_images=not is_segmentation and min(image_shape[:2]) >= _MIN_LARGE_IMAGE_SIDE,
        boundary_uris=boundary_uris,
        galleries=galleries,
        results=results,
        segmentation=segmentation,
        filter_uris=[] if has_point_data else _make_filter_uris(run_directory),
    )


def report(
    workdir: str | Path, *others: str | Path, out: str | Path | None = None, overwrite: bool = False
) -> Path:
    """Write the HTML report of one run, or a comparison of several.

    The page embeds all of its images, so it can be shared as a single file.

    Args:
        workdir: The directory of a finished or unfinished run.
        *others: More run directories, to compare with the first on one page.
        out: The output path, which must end in `.html` or `.htm`. The default is `report.html`
            in `workdir`, or `comparison.html` there if `others` is not empty.
        overwrite: Whether `out` may replace any file. Otherwise it replaces only the default
            file, or an unedited report of an earlier call.

    Returns:
        The path of the page.

    Raises:
        UsageError: If `out` has another suffix, if it is a user's file and `overwrite` is false,
            or if a directory is not a readable run directory.
    """
    run_directories = [RunDirectory(path) for path in (workdir, *others)]
    default_path = run_directories[0].path / (_COMPARISON_FILE if others else REPORT_FILE)
    output_path = Path(out).expanduser() if out else default_path
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"out must end in .html or .htm, got {output_path}.")
    is_generated_file = output_path == default_path or has_valid_html_checksum(output_path)
    check_output_path(output_path, overwrite or is_generated_file)
    runs = [build_run_sections(run_directory) for run_directory in run_directories]
    curves = plots.plot_training_curves([run.history for run in runs])
    page = render_template(
        "report.html.jinja",
        runs=runs,
        curve_uris={title: make_data_uri(png) for title, png in curves.items()},
        get_color=plots.get_color,
        synthetic_color=plots.SYNTHETIC_COLOR,
    )
    write_bytes_atomically(output_path, add_html_checksum(page))
    return output_path
