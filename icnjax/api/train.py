"""`icnjax.train`: from a config to a finished run directory."""

import contextlib
import functools
import importlib.metadata
import platform
from pathlib import Path

import flax.linen as nn
import numpy as np
from ml_collections import ConfigDict

import icnjax
from icnjax import cluster, devices
from icnjax.configs.serialization import serialize_value
from icnjax.configs.validation import validate_config
from icnjax.data import Source
from icnjax.errors import DivergenceError, TooLargeError, UsageError
from icnjax.methods import Method, chain
from icnjax.ops.dtypes import get_compute_dtype
from icnjax.pipeline.automatic_fields import (
    list_automatic_fields,
    resolve_automatic_fields,
    resolve_flip_fields,
)
from icnjax.pipeline.builders import build_method, build_network, load_dataset
from icnjax.pipeline.class_summary import format_class_summary
from icnjax.pipeline.fit import TrainingPipeline
from icnjax.pipeline.fit_classifier import ClassifierPipeline
from icnjax.pipeline.fit_segmenter import SegmenterPipeline
from icnjax.pipeline.lifecycle import finalize_run, open_run
from icnjax.pipeline.manifest import build_manifest, read_stored_choices
from icnjax.pipeline.trainer_builder import build_trainer
from icnjax.progress import ProgressReporter
from icnjax.reporting.run_report import report
from icnjax.storage.files import JsonObject
from icnjax.storage.run_directory import MANIFEST_FILE, RunDirectory

_RECORDED_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "numpy")


def train(
    config: ConfigDict,
    workdir: str | Path,
    *,
    method: Method | None = None,
    model: nn.Module | None = None,
    data: Source | None = None,
    progress: bool = True,
) -> JsonObject:
    """Train a network in a run directory, or resume the run that the directory holds.

    A finished run is left unchanged, unless `config.rounds` has increased or its
    `classifier.npz` has to be rebuilt. In a cluster, every process calls this function with the
    same arguments.

    Args:
        config: A config from `icnjax.configs.get` or `icnjax.configs.defaults`. It is not
            modified.
        workdir: The run directory: a new or empty directory, or that of the same run.
        method: A training method that replaces `config.method`.
        model: A Flax module that replaces `config.model`. It is called as
            `model(images, train=...)` on float NHWC images in [0, 1], and returns logits.
        data: A source that replaces `config.data.source`, usually a mapping with the arrays of
            an `.npz` file: `images` and `labels`, and optionally `test_images` and
            `test_labels`.
        progress: Whether to print progress to stderr.

    Returns:
        The contents of `summary.json`.

    Raises:
        UsageError: If the config or the data is invalid, or if `workdir` holds other files, holds
            a run with another config, other data or other custom code, or is locked.
        TooLargeError: If training does not fit in memory.
        DivergenceError: If training still diverges after `train.max_retries` restarts.
    """
    if not isinstance(config, ConfigDict):
        raise UsageError(f"config must be a ConfigDict from icnjax.configs.get, got {config!r}.")
    validate_config(config)
    directory = RunDirectory(workdir)
    directory.elect_primary_process()
    stored_settings, stored_automatic_fields = cluster.run_on_primary(
        read_stored_choices, directory
    )
    if stored_settings is None:
        validate_config(config, check_unused_names=True)
    automatic_fields = list_automatic_fields(config)
    config = resolve_automatic_fields(config, stored_settings, stored_automatic_fields)

    get_dataset = functools.cache(functools.partial(load_dataset, config, data))
    if method is None:  # An invalid method is rejected before the data is read.
        training_method = build_method(config, get_dataset)
    dataset = get_dataset()
    flip_messages: list[str] = []
    has_automatic_flip = config.augment.flip is None
    config = resolve_flip_fields(config, dataset.train, flip_messages.append)
    if method is not None:
        training_method = chain(method)
    elif has_automatic_flip:
        training_method = build_method(config, get_dataset)
    class_count = len(dataset.train.class_names)
    network = build_network(config, class_count, config.precision, model, dataset.train)
    trainer = build_trainer(config, network, training_method, dataset)
    manifest = build_manifest(
        dataset,
        training_method.name,
        custom_method=method,
        custom_model=model,
        has_custom_data=data is not None,
        automatic_fields=automatic_fields,
    )

    progress_reporter = ProgressReporter(progress and cluster.is_primary_process())
    progress_reporter.log_skipped_paths(dataset.metadata.skipped_paths)
    for warning in dataset.metadata.warnings:
        progress_reporter.warn(warning)
    cluster.check_equal_across_processes(
        "config or data", [serialize_value(config), manifest.to_json()]
    )

    with contextlib.ExitStack() as exit_stack:
        cluster.run_on_primary(lambda: exit_stack.enter_context(directory.acquire_lock()))
        is_new_run = not cluster.run_on_primary(directory.has_file, MANIFEST_FILE)
        summary = cluster.run_on_primary(
            lambda: open_run(
                directory,
                config,
                manifest,
                dataset.train,
                custom_method=method,
                custom_model=model,
                log=progress_reporter.log,
            )
        )
        is_trained = summary is not None
        if summary is not None:
            progress_reporter.log(f"{directory.path} is already trained.")
        else:
            for message in [format_class_summary(dataset), *flip_messages]:
                progress_reporter.log(message)
            pipeline_class = SegmenterPipeline if network.task.per_pixel else ClassifierPipeline
            pipeline = pipeline_class(
                config=config,
                dataset=dataset,
                method=training_method,
                trainer=trainer,
                network=build_network(config, class_count, "float32", model),
                directory=directory,
                progress_reporter=progress_reporter,
            )
            summary = {
                **_run_pipeline(pipeline, is_new_run),
                "method": training_method.name,
                **_get_environment_info(config),
            }
        summary = cluster.run_on_primary(finalize_run, directory, summary, not is_trained)

    for warning in summary["warnings"]:
        progress_reporter.warn(warning)
    return summary


def _run_pipeline(pipeline: TrainingPipeline, is_new_run: bool) -> JsonObject:
    """Run `pipeline`, and leave its directory in a useful state if it fails."""
    try:
        return pipeline.run()
    except DivergenceError:
        cluster.run_on_primary(report, pipeline.directory.path)
        raise
    except TooLargeError:
        if is_new_run:  # so that a retry with smaller settings can use the same directory
            cluster.run_on_primary(pipeline.directory.clear)
        raise


def _get_environment_info(config: ConfigDict) -> JsonObject:
    """Return the compute dtype, the devices and the library versions, for the summary."""
    return {
        "precision": np.dtype(get_compute_dtype(config.precision)).name,
        "devices": devices.get_device_kinds(),
        "versions": {
            "icnjax": icnjax.__version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _RECORDED_LIBRARIES},
        },
    }
