"""`icnjax.sweep`: train each config with each seed, and compare the finished runs."""

import contextlib
import copy
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import jax
from ml_collections import ConfigDict

from icnjax.api.train import train
from icnjax.applications.benchmarking import ResultTable
from icnjax.applications.sweep_tables import RunOutcome, make_sweep_files, write_sweep_tables
from icnjax.checks import check_integer
from icnjax.configs.validation import is_segmentation, validate_config
from icnjax.errors import IcnjaxError, UsageError, build_unknown_name_error
from icnjax.pipeline.builders import build_method
from icnjax.pipeline.manifest import diff_run_config
from icnjax.storage.files import parse_local_path, write_bytes_atomically
from icnjax.storage.locks import acquire_file_lock
from icnjax.storage.run_directory import MANIFEST_FILE, SUMMARY_FILE, RunDirectory

DEFAULT_SEEDS = (0, 1, 2)
MAX_RUNS = 10_000
METRIC_SPLITS = ("test", "validation")


class SweepRun(NamedTuple):
    """One config of a sweep with one seed.

    Attributes:
        name: The name of the config.
        seed: The value of `config.seed` for this run.
        base_config: The config that all seeds share.
        directory: The run directory, which may not exist yet.
    """

    name: str
    seed: int
    base_config: ConfigDict
    directory: RunDirectory

    @property
    def config(self) -> ConfigDict:
        """A copy of `base_config` with this run's seed."""
        config = copy.deepcopy(self.base_config)
        config.seed = self.seed
        return config

    @property
    def failure_path(self) -> Path:
        """The file for a failure message, outside the run directory, which may not exist."""
        return self.directory.path.with_suffix(".failed")

    @property
    def lock_path(self) -> Path:
        """The file that a worker locks while it trains the run and records the outcome."""
        return self.directory.path.with_name(f".{self.directory.path.name}.lock")


def sweep(
    configs: Mapping[str, ConfigDict],
    workdir: str | Path,
    *,
    seeds: Sequence[int] = DEFAULT_SEEDS,
    index: int | None = None,
    baseline: str | None = None,
    metric: str = "test",
    overwrite: bool = False,
    progress: bool = True,
) -> ResultTable:
    """Train each config with each seed, and write the comparison as tables and a plot.

    Finished runs are skipped and interrupted runs resume. A run that fails does not stop the
    others: it is listed under its row's `failed` key, and the next call retries it. A run that
    another process is training is left to that process, so several workers can share a sweep.

    Args:
        configs: The configs, keyed by the name of their table row.
        workdir: The directory for the runs and for `sweep.md`, `.csv`, `.tex`, `.json` and `.png`.
        seeds: Distinct seeds in [0, 2**32 - 1]. A sweep has at most 10,000 runs.
        index: Train only the run with this index in the order of `plan_sweep`, as one task of a
            job array. The tables still cover every finished run.
        baseline: The config from which differences are taken, paired by seed. The default is the
            first config.
        metric: The split whose error is compared: "test" or "validation".
        overwrite: Whether to replace result files that icnjax did not write, or that were edited.
        progress: Whether to print progress to stderr.

    Returns:
        One row for each config, and the Markdown table.

    Raises:
        UsageError: If an argument or a config is invalid, or if the results would replace a
            user's file and `overwrite` is false. No run is started in that case.
    """
    runs = plan_sweep(configs, workdir, seeds)
    baseline = baseline or runs[0].name
    if baseline not in configs:
        raise build_unknown_name_error("baseline", baseline, configs)
    _check_configs_are_comparable(configs, metric)
    if index is not None:
        check_integer("index", index, 0, len(runs) - 1)
    sweep_directory = parse_local_path(workdir)
    path_stem = sweep_directory / "sweep"
    make_sweep_files(path_stem, overwrite=overwrite).check_replaceable()

    for run_index in range(len(runs)) if index is None else [index]:
        run = runs[run_index]
        if progress:
            print(f"[{run_index + 1}/{len(runs)}] {run.name}, seed {run.seed}", file=sys.stderr)
        try:
            with acquire_file_lock(run.lock_path, blocking=False):
                _train_or_record_failure(run, progress)
        except filelock.Timeout:
            if progress:
                print(f"Another process is training {run.directory.path}.", file=sys.stderr)

    error_name = "100 - mean AP" if is_segmentation(configs[baseline]) else "error"
    # The tasks of a job array finish in any order. The last to hold the lock sees every result.
    with acquire_file_lock(sweep_directory / ".lock", blocking=True):
        return write_sweep_tables(
            path_stem,
            [_read_outcome(run, metric) for run in runs],
            baseline=baseline,
            metric_title=f"{metric.title()} {error_name} (%)",
            overwrite=overwrite,
        )


def plan_sweep(
    configs: Mapping[str, ConfigDict], workdir: str | Path, seeds: Sequence[int]
) -> list[SweepRun]:
    """Validate a sweep and list its runs, without writing anything.

    Args:
        configs: The configs, keyed by name.
        workdir: The directory of the sweep.
        seeds: Distinct seeds in [0, 2**32 - 1].

    Returns:
        Every config with the first seed, then every config with the second seed, and so on.

    Raises:
        UsageError: If a config or a seed is invalid, the number of runs is not in [1, 10,000],
            two names map to the same directory, or `workdir` is a run directory.
    """
    if not 1 <= len(configs) * len(seeds) <= MAX_RUNS:
        raise UsageError(
            f"A sweep must have 1 to {MAX_RUNS:,} runs, got {len(configs)} configs "
            f"times {len(seeds)} seeds."
        )
    if len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**32 for seed in seeds):
        raise UsageError(f"seeds must be distinct and in [0, 2**32 - 1], got {list(seeds)}.")
    sweep_directory = parse_local_path(workdir)
    if RunDirectory(sweep_directory).has_file(MANIFEST_FILE):
        raise UsageError(
            f"workdir {sweep_directory} is a run directory. Choose a separate one for the sweep."
        )

    names_by_slug: dict[str, str] = {}
    for name, config in configs.items():
        slug = _make_slug(name)
        if slug in names_by_slug:
            raise UsageError(
                f"The config names {names_by_slug[slug]!r} and {name!r} map to the same "
                f"directory, {slug}. Rename one of them."
            )
        names_by_slug[slug] = name
        try:
            validate_config(config)
            build_method(config)
        except UsageError as error:
            raise UsageError(f"In {name}: {error}") from None
    return [
        SweepRun(
            name=name,
            seed=seed,
            base_config=configs[name],
            directory=RunDirectory(sweep_directory / slug / f"seed_{seed}"),
        )
        for seed in seeds
        for slug, name in names_by_slug.items()
    ]


def _make_slug(name: str) -> str:
    """Return a directory name, in lowercase because many file systems are case-insensitive."""
    return re.sub(r"[^\w.+=-]+", "_", name.lower()).strip("._") or "_"


def _check_configs_are_comparable(configs: Mapping[str, ConfigDict], split: str) -> None:
    if split not in METRIC_SPLITS:
        raise build_unknown_name_error("metric", split, METRIC_SPLITS)
    segmentation_names = [name for name, config in configs.items() if is_segmentation(config)]
    if 0 < len(segmentation_names) < len(configs):
        raise UsageError(
            "A sweep cannot compare segmentation with classification. "
            f"Only these configs have task=segmentation: {', '.join(segmentation_names)}."
        )
    for name, config in configs.items():
        if split == "validation" and not (config.data.validation_fraction or config.data.folds):
            raise UsageError(
                f"metric is 'validation', but {name} has no validation images. "
                "Set data.validation_fraction."
            )


def _train_or_record_failure(run: SweepRun, progress: bool) -> None:
    """Train `run`. Raise `filelock.Timeout` if a process outside the sweep is training it."""
    run.failure_path.unlink(missing_ok=True)
    try:
        train(run.config, run.directory.path, progress=progress)
    except Exception as error:  # No failure of one run may stop the remaining runs.
        if isinstance(error, UsageError) and isinstance(error.__context__, filelock.Timeout):
            raise error.__context__ from None
        message = str(error)
        if not isinstance(error, IcnjaxError):
            message = f"{type(error).__name__}: {message}"
            traceback.print_exception(error)
        write_bytes_atomically(run.failure_path, message.encode(errors="replace"))
    jax.clear_caches()  # Compiled programs would otherwise accumulate with every run.


def _read_outcome(run: SweepRun, split: str) -> RunOutcome:
    with contextlib.suppress(FileNotFoundError):  # Another worker may delete it to retry the run.
        message = run.failure_path.read_text(encoding="utf-8")
        return RunOutcome(run.name, run.seed, failure_message=message)
    # A run with a different config was left by an earlier sweep, and counts as unfinished.
    if not run.directory.has_file(SUMMARY_FILE) or diff_run_config(run.directory, run.config):
        return RunOutcome(run.name, run.seed)

    summary = run.directory.read_json(SUMMARY_FILE)
    score_name = "map" if is_segmentation(run.base_config) else "accuracy"
    score = summary[f"{split}_{score_name}"]
    if score is None:
        message = f"The run has no {split} images. Choose another --metric."
        return RunOutcome(run.name, run.seed, failure_message=message)
    return RunOutcome(
        run.name, run.seed, error_percent=100 * (1 - score), seconds=summary["train_seconds"]
    )
