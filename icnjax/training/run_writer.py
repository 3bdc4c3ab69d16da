"""Writing a run's checkpoints, metrics, report images and TensorBoard events during training."""

import contextlib
import functools
import shutil
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from icnjax import cluster
from icnjax.errors import UsageError
from icnjax.signals import save_on_interrupt
from icnjax.storage.run_directory import (
    CHECKPOINT_DIRECTORY,
    MID_ROUND_DIRECTORY,
    RunDirectory,
    get_round_images_file,
)
from icnjax.training.checkpoints import Checkpoint, restore_checkpoint, save_checkpoint
from icnjax.training.step import RoundMetrics, RoundProgress


class TensorBoardWriter:
    """Writes scalar metrics to a TensorBoard event file, with the round number as the step.

    It replaces tensorboardX's `SummaryWriter`, whose multiprocessing queue warns of leaked
    resources after an interrupt.

    Args:
        directory: The directory of the event files. It is created if missing.
        first_round: The first round to be written. TensorBoard discards the events of older files
            from this round on.
    """

    def __init__(self, directory: Path, first_round: int) -> None:
        directory.mkdir(exist_ok=True)
        self._events_writer = EventsWriter(str(directory / "events"))
        session_start = SessionLog(status=SessionLog.START)
        event = Event(wall_time=time.time(), step=first_round, session_log=session_start)
        self._events_writer.write_event(event)

    def write_metrics(self, round_number: int, metrics: Mapping[str, float]) -> None:
        """Write and flush the metrics of one round.

        Args:
            round_number: The round, counted from 1.
            metrics: Scalar values by name.
        """
        for name, value in metrics.items():
            event = Event(wall_time=time.time(), step=round_number, summary=scalar(name, value))
            self._events_writer.write_event(event)
        self._events_writer.flush()

    def close(self) -> None:
        """Close the event file."""
        self._events_writer.close()


class _FlatCheckpoint(NamedTuple):
    """A checkpoint without its tree structure, whose classes may not support pickling."""

    leaves: list[np.ndarray]
    history: list[RoundMetrics]


class RunWriter(contextlib.ExitStack):
    """A context manager that writes the files of a run on the primary process.

    One background thread does all writing, so training continues meanwhile and an interrupt
    cannot abort a write. A write error is raised by the next call that submits a write. Every
    process must call the same methods, starting with `resume`.

    Args:
        run_directory: The locked run directory.
        warn: Called with a message for each corrupt checkpoint.
        checkpoint_seconds: The minimum interval between checkpoints within a round.
    """

    def __init__(
        self, run_directory: RunDirectory, warn: Callable[[str], None], checkpoint_seconds: float
    ) -> None:
        super().__init__()
        self._run_directory = run_directory
        self._warn = warn
        self._checkpoint_seconds = checkpoint_seconds
        self._checkpoint_directory = run_directory.path / CHECKPOINT_DIRECTORY
        self._mid_round_directory = run_directory.path / MID_ROUND_DIRECTORY
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._last_write: Future[None] = self._executor.submit(lambda: None)
        self._last_write_time = time.monotonic()
        self._latest_progress: RoundProgress | None = None
        self._saved_progress: RoundProgress | None = None

    def resume(self, template: Checkpoint) -> tuple[Checkpoint | None, RoundProgress | None]:
        """Restore the latest checkpoints on every process, and open the output files.

        Args:
            template: A checkpoint with the expected tree structure, shapes and dtypes.

        Returns:
            The checkpoint of the last completed round, and the progress within the next round.
            Each is None if it was not saved.

        Raises:
            UsageError: If the run has round checkpoints and all of them are corrupt.
            OSError: If the system fails to read a checkpoint.
        """
        flat_completed, flat_mid_round = cluster.run_on_primary(self._restore_and_open, template)
        completed = _unflatten_checkpoint(flat_completed, template)
        mid_round = _unflatten_checkpoint(flat_mid_round, template._replace(best=None))
        if mid_round is None:
            return completed, None
        return completed, RoundProgress(state=mid_round.state, metrics=mid_round.history[-1])

    def save_if_due(self, progress: RoundProgress) -> None:
        """Start a mid-round checkpoint if `checkpoint_seconds` have passed since the last write.

        Args:
            progress: The current position. It is also retained, to be saved on an interrupt.
        """
        self._latest_progress = progress if cluster.is_primary_process() else None
        is_idle = self._last_write.done() and self._last_write.exception() is None
        if is_idle and time.monotonic() - self._last_write_time >= self._checkpoint_seconds:
            self._submit_write(self._write_latest_progress)

    def save_round(self, checkpoint: Checkpoint, report_images: Mapping[str, np.ndarray]) -> None:
        """Start writing the files of a completed round.

        Args:
            checkpoint: The state after the round, whose metrics are last in the history.
            report_images: The round's arrays for the report.

        Raises:
            OSError: If the previous write failed.
        """
        write = functools.partial(self._write_round, checkpoint, report_images)
        cluster.run_on_primary(self._submit_write, write)
        self._latest_progress = None

    def finalize(self) -> None:
        """Wait for the files of the last round, then delete the mid-round checkpoints.

        Raises:
            OSError: If the last write failed.
        """
        delete = functools.partial(shutil.rmtree, self._mid_round_directory, ignore_errors=True)
        cluster.run_on_primary(self._submit_write, delete)

    def _submit_write(self, write: Callable[[], None]) -> None:
        """Wait for the previous write, raising its error if it failed, and submit `write`."""
        self._last_write.result()
        self._last_write = self._executor.submit(write)
        self._last_write_time = time.monotonic()

    def _restore_and_open(
        self, template: Checkpoint
    ) -> tuple[_FlatCheckpoint | None, _FlatCheckpoint | None]:
        """Do the primary process's part of `resume`."""
        completed = restore_checkpoint(self._checkpoint_directory, template, self._warn)
        next_round = 1
        if completed is not None:
            # `metrics.jsonl` is written first, so it may be a round ahead of the checkpoint.
            self._run_directory.write_history(completed.history)
            next_round = len(completed.history) + 1
        mid_round = self._restore_mid_round_checkpoint(template._replace(best=None), next_round)

        self._tensorboard = TensorBoardWriter(self._run_directory.path / "events", next_round)
        self.callback(self._tensorboard.close)
        self.enter_context(self._executor)
        self.enter_context(
            save_on_interrupt(lambda: self._executor.submit(self._write_latest_progress).result())
        )
        return _flatten_checkpoint(completed), _flatten_checkpoint(mid_round)

    def _restore_mid_round_checkpoint(
        self, template: Checkpoint, round_number: int
    ) -> Checkpoint | None:
        """Return the latest mid-round checkpoint, if it is valid and belongs to `round_number`."""
        try:
            checkpoint = restore_checkpoint(self._mid_round_directory, template, self._warn)
        except UsageError:
            self._warn(
                f"{self._mid_round_directory} is corrupt. Resuming from the last completed round."
            )
            return None
        if checkpoint is None or checkpoint.history[-1]["round"] != round_number:
            return None
        return checkpoint

    def _write_latest_progress(self) -> None:
        progress = self._latest_progress
        if progress is not None and progress is not self._saved_progress:
            # Format 1: a mid-round history holds only the metrics of the incomplete round.
            checkpoint = Checkpoint(state=progress.state, best=None, history=[progress.metrics])
            save_checkpoint(self._mid_round_directory, checkpoint)
        self._saved_progress = progress

    def _write_round(self, checkpoint: Checkpoint, report_images: Mapping[str, np.ndarray]) -> None:
        round_number = len(checkpoint.history)
        self._run_directory.write_arrays(get_round_images_file(round_number), report_images)
        self._run_directory.write_history(checkpoint.history)
        save_checkpoint(self._checkpoint_directory, checkpoint)
        self._tensorboard.write_metrics(round_number, checkpoint.history[-1])


def _flatten_checkpoint(checkpoint: Checkpoint | None) -> _FlatCheckpoint | None:
    if checkpoint is None:
        return None
    leaves = jax.tree.leaves((checkpoint.state, checkpoint.best))
    return _FlatCheckpoint(leaves=leaves, history=checkpoint.history)


def _unflatten_checkpoint(flat: _FlatCheckpoint | None, template: Checkpoint) -> Checkpoint | None:
    if flat is None:
        return None
    structure = jax.tree.structure((template.state, template.best))
    state, best_variables = jax.tree.unflatten(structure, flat.leaves)
    return Checkpoint(state=state, best=best_variables, history=flat.history)
