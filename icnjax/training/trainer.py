"""The training loop. A round is a fixed number of updates, followed by the method's refresh."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np

from icnjax import devices
from icnjax.data import LabeledImages
from icnjax.errors import DivergenceError, UsageError
from icnjax.evaluation.metrics import compute_classification_metrics
from icnjax.methods import Pictures
from icnjax.progress import ProgressReporter
from icnjax.storage.run_directory import History, RunDirectory
from icnjax.tasks import Variables
from icnjax.training.artifacts import POINT_SHAPE, compute_boundary_grid, select_report_images
from icnjax.training.checkpoints import Checkpoint
from icnjax.training.compilation import CompiledFunctions
from icnjax.training.data_loader import DataLoader
from icnjax.training.monitoring import find_best_round, find_divergence_cause, should_stop_early
from icnjax.training.run_writer import RunWriter
from icnjax.training.step import RoundMetrics, RoundProgress, StepFunctions, TrainState
from icnjax.training.timing import measure_time

_BACKOFF_FACTOR = 0.5

type ProgressCallback = Callable[[RoundProgress], None]
type ReportImages = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class TrainerConfig:
    """The settings of the training loop.

    Attributes:
        seed: The seed of the weights, the batch order and all other random numbers.
        rounds: The maximum number of rounds.
        steps_per_round: The number of updates in each round.
        batch_size: The number of real images in an update, over all devices.
        patience: Training stops after this many rounds without a better validation score.
            0 disables early stopping.
        max_retries: How often the run may restart a diverged round with a halved step.
        balance: Whether batches sample all classes equally often.
        checkpoint_seconds: The minimum interval between checkpoints within a round.
    """

    seed: int
    rounds: int
    steps_per_round: int
    batch_size: int
    patience: int
    max_retries: int
    balance: bool
    checkpoint_seconds: float


class Trainer:
    """Trains a network in rounds, with checkpoints, early stopping and divergence recovery.

    It never receives the test split, so test images cannot influence training.

    Args:
        step_functions: The network, the method and the optimizer.
        config: The settings of the loop.
        train: The training split.
        validation: The split that is evaluated after each round, or None.
        compiled_functions: The programs of another trainer with the same `step_functions`.
            If None, new ones are created.

    Attributes:
        train_split: The training split.

    Raises:
        UsageError: If `config.batch_size` is not a multiple of the device count, or if
            `config.patience` is set without a validation split.
        TooLargeError: If the training state and the training images do not fit in memory.
    """

    def __init__(
        self,
        step_functions: StepFunctions,
        config: TrainerConfig,
        train: LabeledImages,
        validation: LabeledImages | None,
        *,
        compiled_functions: CompiledFunctions | None = None,
    ) -> None:
        device_count = devices.get_device_count()
        if config.batch_size % device_count != 0:
            raise UsageError(
                f"train.batch_size must be a multiple of the device count, {device_count}, "
                f"got {config.batch_size}."
            )
        if config.patience and validation is None:
            raise UsageError(
                f"train.patience={config.patience} needs validation images: "
                "set data.validation_fraction."
            )
        self.train_split = train
        self._validation = validation
        self._step_functions = step_functions
        self._config = config
        self._data_loader = DataLoader(
            train, seed=config.seed, batch_size=config.batch_size, balance=config.balance
        )
        self._compiled = compiled_functions or CompiledFunctions(
            step_functions, config.seed, self._data_loader.get_input_shapes()
        )

    @property
    def pretrained_variables(self) -> Variables | None:
        """The initial variables of a pretrained model, otherwise None."""
        return self._compiled.pretrained_variables

    def with_data(self, train: LabeledImages, validation: LabeledImages | None) -> Trainer:
        """Create a trainer for other data that shares this trainer's compiled programs.

        Args:
            train: Other images with the same labels, or a frozen network's cached features.
            validation: The validation split in the same representation, or None.

        Returns:
            A new trainer with the same step functions and config.
        """
        return Trainer(
            self._step_functions, self._config, train, validation, compiled_functions=self._compiled
        )

    def train_in_memory(self) -> Checkpoint:
        """Train for all rounds from a new state, without files, progress or early stopping.

        Returns:
            The final state and the history. `best` is None.

        Raises:
            DivergenceError: If training still diverges after `max_retries` restarts.
            TooLargeError: If a step or the method's refresh does not fit in memory.
        """
        reporter = ProgressReporter(show_progress=False)
        state: TrainState | None = None
        history: list[RoundMetrics] = []
        while len(history) < self._config.rounds:
            initial_state, progress = self._initialize_round(state, history)
            progress, _ = self._run_round_with_retries(
                initial_state, progress, reporter, on_progress=lambda progress: None
            )
            state = progress.state
            history.append(progress.metrics)
        assert state is not None
        return Checkpoint(state=state, best=None, history=history)

    def run(self, run_directory: RunDirectory, reporter: ProgressReporter) -> Checkpoint:
        """Train from the latest checkpoint, if any, until the last round or early stopping.

        Args:
            run_directory: The locked directory for checkpoints, metrics and report images.
            reporter: Receives progress and warnings.

        Returns:
            The checkpoint of the last completed round.

        Raises:
            DivergenceError: If training still diverges after `max_retries` restarts.
            TooLargeError: If a step or the method's refresh does not fit in memory.
            UsageError: If the directory has checkpoints and all of them are corrupt.
            OSError: If a checkpoint cannot be read or written.
        """
        config = self._config
        state_shapes = self._compiled.state_shapes
        template = Checkpoint(
            state=state_shapes, best=state_shapes.variables if config.patience else None, history=[]
        )
        state: TrainState | None = None
        best_variables: Variables | None = None
        history: list[RoundMetrics] = []
        writer = RunWriter(run_directory, reporter.warn, config.checkpoint_seconds)
        with writer, reporter.track_steps(config.rounds * config.steps_per_round):
            checkpoint, resumed_progress = writer.resume(template)
            if checkpoint is not None:
                state, best_variables, history = checkpoint
            if resumed_progress is not None:
                step = resumed_progress.state.step
                reporter.log(f"Resuming in round {len(history) + 1}, at step {step}.")
            elif history:
                reporter.log(f"Resuming after round {len(history)}.")

            while len(history) < config.rounds:
                if should_stop_early(history, config.patience):
                    reporter.log(f"Stopping: round {find_best_round(history)} was the best.")
                    break
                initial_state, progress = self._initialize_round(state, history, resumed_progress)
                resumed_progress = None
                progress, report_images = self._run_round_with_retries(
                    initial_state, progress, reporter, on_progress=writer.save_if_due
                )
                state = progress.state
                # A new list, because the writer thread may still be reading the previous one.
                history = [*history, progress.metrics]
                if config.patience and find_best_round(history) == len(history):
                    best_variables = state.variables
                writer.save_round(Checkpoint(state, best_variables, history), report_images)
                reporter.log_round(progress.metrics, config.rounds)
                for warning in self._step_functions.method.warnings(history):
                    reporter.warn(warning)
            writer.finalize()
        assert state is not None
        return Checkpoint(state=state, best=best_variables, history=history)

    def _initialize_round(
        self,
        state: TrainState | None,
        history: History,
        resumed_progress: RoundProgress | None = None,
    ) -> tuple[TrainState, RoundProgress]:
        """Return the replicated initial state of the next round, and the progress within it."""
        with measure_time() as durations:
            if state is None:
                state = self._compiled.init(
                    self._data_loader.load_inputs(0), self.pretrained_variables
                )
            initial_state = devices.replicate(state)
            self._compiled.check_memory_usage(initial_state, self._data_loader)
        if resumed_progress is not None:
            metrics = _add_metrics(resumed_progress.metrics, durations)
            return initial_state, RoundProgress(devices.replicate(resumed_progress.state), metrics)
        retry_count = history[-1]["retries"] if history else 0
        metrics = {"round": len(history) + 1, "retries": retry_count, **durations}
        return initial_state, RoundProgress(initial_state, metrics)

    def _run_round_with_retries(
        self,
        initial_state: TrainState,
        progress: RoundProgress,
        reporter: ProgressReporter,
        on_progress: ProgressCallback,
    ) -> tuple[RoundProgress, ReportImages]:
        """Finish the round. On divergence, restart it from `initial_state` with a halved step."""
        while True:
            progress = self._run_remaining_steps(progress, reporter, on_progress)
            cause = find_divergence_cause(progress.metrics)
            if cause is None:
                progress, report_images = self._finalize_round(progress)
                cause = find_divergence_cause(progress.metrics)
                if cause is None:
                    return progress, report_images

            round_number = progress.metrics["round"]
            retry_count = progress.metrics["retries"]
            if retry_count == self._config.max_retries:
                raise DivergenceError(
                    f"Training diverged in round {round_number}: {cause}, after {retry_count} "
                    "retries with smaller steps. Earlier rounds are kept. Start a new run with a "
                    "lower optimizer.learning_rate, or with optimizer.clip_norm."
                )
            step_scale = np.float32(_BACKOFF_FACTOR ** (retry_count + 1))
            reporter.warn(
                f"In round {round_number}, {cause}. "
                f"Restarting the round with updates scaled by {step_scale:g}."
            )
            progress = RoundProgress(
                state=devices.replicate(initial_state._replace(step_scale=step_scale)),
                metrics={
                    "round": round_number,
                    "retries": retry_count + 1,
                    "seconds": progress.metrics["seconds"],
                    "compile_seconds": progress.metrics["compile_seconds"],
                },
            )

    def _run_remaining_steps(
        self, progress: RoundProgress, reporter: ProgressReporter, on_progress: ProgressCallback
    ) -> RoundProgress:
        """Apply updates until the round ends or its metrics diverge."""
        state, metrics = progress
        steps_per_round = self._config.steps_per_round
        step = int(state.step)
        end_step = metrics["round"] * steps_per_round
        while step < end_step:
            with measure_time() as durations:
                indices, valid_step_count = self._data_loader.get_step_indices(step)
                step_count = min(valid_step_count, end_step - step)
                state, metric_sums = self._compiled.run_steps(
                    state, self._data_loader.load_inputs(step), indices, np.int32(step_count)
                )
                # Over a complete round, these increments add up to the mean per step.
                increments = {
                    name: float(total) / steps_per_round for name, total in metric_sums.items()
                }
            metrics = _add_metrics(metrics, increments | durations)
            step += step_count
            if find_divergence_cause(metrics) is not None:
                break
            reporter.set_completed_steps(step)
            on_progress(RoundProgress(state, metrics))
        return RoundProgress(state, metrics)

    def _finalize_round(self, progress: RoundProgress) -> tuple[RoundProgress, ReportImages]:
        """Run the method's refresh, evaluate the validation split, and select report images."""
        with measure_time() as durations:
            step = int(progress.state.step)
            inputs = self._data_loader.load_inputs(step - 1)
            state, method_metrics, method_images = self._compiled.refresh(progress.state, inputs)
            metrics = dict(progress.metrics)
            for name, value in jax.device_get(method_metrics).items():
                metrics[name] = value.item()
            if self._validation is not None:
                for name, value in self._evaluate_split(state.variables, self._validation).items():
                    metrics[f"validation_{name}"] = value

            report_images: ReportImages = {}
            for title, fields in jax.device_get(method_images).items():
                # The hook may return a plain pair of images and classes.
                report_images |= select_report_images(Pictures(*fields), title)
            if inputs.images.shape[1:] == POINT_SHAPE:
                logits_fn = functools.partial(self._compiled.compute_logits, state.variables)
                report_images |= compute_boundary_grid(logits_fn)
        metrics = _add_metrics(metrics, durations) | {"step": step}
        return RoundProgress(state, metrics), report_images

    def _evaluate_split(self, variables: Variables, split: LabeledImages) -> dict[str, float]:
        if self._step_functions.network.task.per_pixel:
            return self._compiled.count_pixels(variables, split).compute_metrics()
        logits = self._compiled.compute_logits(variables, split.images)
        return compute_classification_metrics(logits, split.labels)


def _add_metrics(metrics: RoundMetrics, increments: Mapping[str, float]) -> RoundMetrics:
    """Return a copy of `metrics` with `increments` added. A missing metric counts as 0."""
    return metrics | {name: metrics.get(name, 0) + value for name, value in increments.items()}
