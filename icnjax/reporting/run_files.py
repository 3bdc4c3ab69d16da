"""Readers of a run's stored files, in the form that the report needs.

Keys that a format 1 run may lack get their defaults here, so the sections index them directly.
"""

from pathlib import Path
from typing import Any

import numpy as np

from icnjax.storage.run_directory import CONFIG_FILE, SUMMARY_FILE, RunDirectory

type JsonObject = dict[str, Any]

# `held_out` is written only by a run with validation images or folds, and the earliest format 1
# runs have neither key.
_SUMMARY_DEFAULTS = {"test_interval": None, "held_out": None}


def read_summary(run_directory: RunDirectory) -> JsonObject | None:
    """Read `summary.json`, with None for each optional key that it lacks.

    Args:
        run_directory: The run to read.

    Returns:
        The summary, or None if the run has not finished.

    Raises:
        UsageError: If the file is corrupt.
    """
    if not run_directory.has_file(SUMMARY_FILE):
        return None
    return _SUMMARY_DEFAULTS | run_directory.read_json(SUMMARY_FILE)


def read_predictions(run_directory: RunDirectory, file_name: str) -> dict[str, np.ndarray]:
    """Read a classifier's stored predictions for one split.

    Args:
        run_directory: The run to read.
        file_name: `TEST_RESULTS_FILE` or `HELD_OUT_RESULTS_FILE`.

    Returns:
        The arrays of `collect_prediction_arrays`. `worst_names` is empty unless the images were
        read from files.

    Raises:
        UsageError: If the file is missing or corrupt.
    """
    # The earliest format 1 runs have no `worst_names`.
    return {"worst_names": np.array([], str)} | run_directory.read_arrays(file_name)


def _redact_paths(section: JsonObject) -> JsonObject:
    redacted = dict(section)
    for name, value in section.items():
        if isinstance(value, dict):
            redacted[name] = _redact_paths(value)
        elif isinstance(value, str) and (Path(value).is_absolute() or value.startswith("~/")):
            redacted[name] = Path(value).name
    return redacted


def read_redacted_config(run_directory: RunDirectory) -> JsonObject:
    """Read `config.json` without the user's directory layout, because reports get shared.

    Args:
        run_directory: The run to read.

    Returns:
        The config. Each field that holds an absolute path or a path under `~`, such as
        `data.source` or `negatives.source`, is reduced to its last component.

    Raises:
        UsageError: If the file is missing or corrupt.
    """
    return _redact_paths(run_directory.read_json(CONFIG_FILE))
