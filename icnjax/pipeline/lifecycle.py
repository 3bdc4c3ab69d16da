"""Opening a run directory for training, with the resume check, and finalizing it."""

import dataclasses
from collections.abc import Callable
from typing import cast

import flax.linen as nn
import numpy as np
from ml_collections import ConfigDict

from icnjax.configs.components import diff_methods, diff_models
from icnjax.configs.fingerprints import describe_fingerprint_changes, diff_fingerprints
from icnjax.data import LabeledImages
from icnjax.errors import UsageError
from icnjax.methods import Method, Pictures
from icnjax.pipeline.manifest import (
    compute_code_fingerprint,
    diff_run_config,
    read_stored_settings,
    serialize_config,
)
from icnjax.reporting.run_report import report
from icnjax.storage.files import JsonObject
from icnjax.storage.run_directory import (
    CHECKPOINT_DIRECTORY,
    CLASSIFIER_FILE,
    CONFIG_FILE,
    EXAMPLES_FILE,
    MANIFEST_FILE,
    METRICS_FILE,
    MID_ROUND_DIRECTORY,
    REPORT_FILE,
    SUMMARY_FILE,
    RunDirectory,
)
from icnjax.storage.run_manifest import RunManifest, read_run_manifest
from icnjax.training.artifacts import select_report_images

# A run may be extended by more rounds. Its data may move, because the fingerprint identifies it.
_MUTABLE_FIELDS = ("rounds", "data.source")
_MAX_REPORTED_CONFLICTS = 5
_TRAINING_RESULTS = (
    CHECKPOINT_DIRECTORY,
    MID_ROUND_DIRECTORY,
    METRICS_FILE,
    CLASSIFIER_FILE,
    SUMMARY_FILE,
)


def open_run(
    directory: RunDirectory,
    config: ConfigDict,
    manifest: RunManifest,
    train_split: LabeledImages,
    *,
    custom_method: Method | None,
    custom_model: nn.Module | None,
    log: Callable[[str], None],
) -> JsonObject | None:
    """Initialize a run directory, or check that it holds the same run and may be resumed.

    Args:
        directory: The run directory, which the caller has locked.
        config: The config of the run.
        manifest: The manifest of the run.
        train_split: The training images, of which a few are stored for the report.
        custom_method: The `method=` argument of `icnjax.train`.
        custom_model: The `model=` argument of `icnjax.train`.
        log: Receives a line if the run's classifier has to be rebuilt.

    Returns:
        The stored summary if the run is finished, or None if it needs training or its
        `classifier.npz` is missing or corrupt.

    Raises:
        UsageError: If the directory holds a different run, or weights whose config is lost. It
            is then left unchanged.
    """
    code_fingerprint = compute_code_fingerprint(config, custom_method, custom_model)
    if not directory.has_file(MANIFEST_FILE):
        manifest = dataclasses.replace(
            manifest, initial_settings=serialize_config(config), code_fingerprint=code_fingerprint
        )
        directory.write_json(MANIFEST_FILE, manifest.to_json())
    stored_manifest = read_run_manifest(directory)
    if read_stored_settings(directory) is None and any(map(directory.has_file, _TRAINING_RESULTS)):
        raise UsageError(
            f"{directory.path} has trained weights but no {CONFIG_FILE}, so the config that "
            "trained them is unknown. Restore that file, or choose another workdir."
        )

    changes = diff_run_config(directory, config)
    changes |= diff_methods(stored_manifest.custom_method, custom_method)
    changes |= diff_models(stored_manifest.custom_model, custom_model)
    if stored_manifest.has_custom_data != manifest.has_custom_data:
        changes["data"] = (stored_manifest.has_custom_data, manifest.has_custom_data)
    code_changes = diff_fingerprints(stored_manifest.code_fingerprint or {}, code_fingerprint)
    conflicts = [
        f"{path} was {stored_value!r} and is now {value!r}"
        for path, (stored_value, value) in changes.items()
        if path not in _MUTABLE_FIELDS and path not in code_changes
    ]
    # A changed field, such as the seed, may itself be the cause of a changed fingerprint.
    conflicts = conflicts or describe_fingerprint_changes(code_changes)
    if not conflicts and stored_manifest.data_fingerprint != manifest.data_fingerprint:
        conflicts.append("the data has changed")
    _check_resumable(directory, config.rounds, conflicts)

    if "rounds" in changes:
        (directory.path / SUMMARY_FILE).unlink(missing_ok=True)
    if changes or not directory.has_file(CONFIG_FILE):
        directory.write_json(CONFIG_FILE, serialize_config(config))
    if directory.has_file(SUMMARY_FILE):
        if _has_readable_classifier(directory):
            return directory.read_json(SUMMARY_FILE)
        has_checkpoints = directory.has_file(CHECKPOINT_DIRECTORY)
        remedy = "from the last checkpoint" if has_checkpoints else "by training again"
        log(f"{directory.path / CLASSIFIER_FILE} is missing or corrupt. Rebuilding it {remedy}.")
    # The selection indexes the images before it converts them, so a lazy array stays lazy.
    examples = Pictures(images=cast(np.ndarray, train_split.images), classes=train_split.labels)
    directory.write_arrays(EXAMPLES_FILE, select_report_images(examples, "real"))
    return None


def _has_readable_classifier(directory: RunDirectory) -> bool:
    try:
        return bool(directory.read_arrays(CLASSIFIER_FILE))  # reading verifies the checksums
    except UsageError:
        return False


def _check_resumable(directory: RunDirectory, round_count: int, conflicts: list[str]) -> None:
    """Raise if there are `conflicts`, or the stored run has more than `round_count` rounds."""
    completed_round_count = len(directory.read_history())
    if round_count < completed_round_count:
        conflicts = [
            *conflicts,
            f"it already has {completed_round_count} rounds, more than rounds={round_count}",
        ]
    if conflicts:
        description = "; ".join(conflicts[:_MAX_REPORTED_CONFLICTS])
        raise UsageError(
            f"{directory.path} holds a different run: {description}. "
            "Choose another workdir. To extend an existing run, increase only rounds."
        )


def finalize_run(directory: RunDirectory, summary: JsonObject, is_new_summary: bool) -> JsonObject:
    """Write a new summary of a trained run, and its report if that is outdated or missing.

    Args:
        directory: The run directory.
        summary: The contents of `summary.json`.
        is_new_summary: Whether `summary` was just computed, instead of read from the directory.

    Returns:
        `summary`, so that `cluster.run_on_primary` sends the same one to every process.
    """
    if is_new_summary:
        (directory.path / REPORT_FILE).unlink(missing_ok=True)  # it describes another summary
        directory.write_json(SUMMARY_FILE, summary)
    if not directory.has_file(REPORT_FILE):
        report(directory.path)
    return summary
