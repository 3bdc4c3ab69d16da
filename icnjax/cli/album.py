"""The handlers of the `icnjax album` subcommands."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import icnjax
from icnjax.cli import runtime
from icnjax.cli.output import (
    CsvRow,
    FileFailure,
    format_boolean,
    print_to_stderr,
    raise_if_files_failed,
    write_csv,
    write_file_results,
)

if TYPE_CHECKING:
    from icnjax.applications.album import Album, Placement

_SORT_HEADER = ("path", "label", "proposed", "matches", "avidity")


def run_create(options: Namespace) -> None:
    """Create an album, and print its classes.

    Args:
        options: The parsed arguments of `icnjax album create`.
    """
    runtime.configure_jax(options)
    if options.workdir:
        runtime.choose_cpu_devices_for_run(options.workdir)
    else:
        runtime.choose_cpu_devices(icnjax.configs.get("photos"))
    album = icnjax.Album.create(
        options.album, options.source, workdir=options.workdir, weights=options.weights
    )
    _print_classes(album)


def run_add(options: Namespace) -> None:
    """Add images to an album, and print its classes.

    Args:
        options: The parsed arguments of `icnjax album add`.
    """
    album = _open_album(options)
    album.add(options.inputs, options.label)
    _print_classes(album)


def run_sort(options: Namespace) -> None:
    """Print the class of each image as CSV.

    Args:
        options: The parsed arguments of `icnjax album sort`.

    Raises:
        IcnjaxError: After all rows are printed, if any file was unreadable.
    """
    album = _open_album(options)
    placements = album.sort(
        options.inputs,
        copy_to=options.copy_to,
        keep_proposed=options.keep_proposed,
        threshold=options.threshold,
    )
    failure_count = write_file_results(_SORT_HEADER, map(_format_placement, placements))
    if album.sorted_page is not None:
        print_to_stderr(f"page: {album.sorted_page}")
    raise_if_files_failed(failure_count)


def run_rename(options: Namespace) -> None:
    """Rename or merge a class, and print the album's classes.

    Args:
        options: The parsed arguments of `icnjax album rename`.
    """
    album = _open_album(options)
    album.rename(options.old, options.new)
    _print_classes(album)


def run_show(options: Namespace) -> None:
    """Write an album's page, and print its classes.

    Args:
        options: The parsed arguments of `icnjax album show`.
    """
    album = icnjax.Album(options.album)
    album.show()
    _print_classes(album)


def _open_album(options: Namespace) -> Album:
    """Open the album, and configure JAX for its network."""
    runtime.configure_jax(options)
    from icnjax.applications.album.directory import NETWORK_DIRECTORY

    album = icnjax.Album(options.album)
    runtime.choose_cpu_devices_for_run(Path(options.album, NETWORK_DIRECTORY))
    return album


def _print_classes(album: Album) -> None:
    write_csv([("label", "photos"), *album.classes.items()])
    print_to_stderr(f"page: {album.page}")


def _format_placement(placement: Placement) -> CsvRow | FileFailure:
    if placement.error is not None:
        return FileFailure(placement.path, placement.error)
    return [
        str(placement.path),
        placement.label,
        format_boolean(placement.proposed),
        placement.matches,
        f"{placement.avidity:.4f}",
    ]
