"""The steps of a run that all tasks share: train, store the network and summarize."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from icnjax import cluster
from icnjax.data import Dataset
from icnjax.methods import Method
from icnjax.progress import ProgressReporter
from icnjax.storage.files import JsonObject
from icnjax.storage.run_directory import FILTERS_FILE, History, RunDirectory
from icnjax.tasks import Network, Variables
from icnjax.training.artifacts import extract_first_layer_filters
from icnjax.training.monitoring import build_learning_warnings, find_best_round
from icnjax.training.timing import measure_time
from icnjax.training.trainer import Trainer

type MethodMemory = Mapping[str, jax.Array]
"""The arrays that a method stores with the trained network, such as antibodies."""


class EvaluationResult(NamedTuple):
    """The result of evaluating a trained network.

    Attributes:
        metrics: Entries of the run's summary.
        durations: The `seconds` and `compile_seconds` of any training that the evaluation
            needed, as cross-validation does. Empty otherwise.
    """

    metrics: JsonObject
    durations: dict[str, float]


@dataclasses.dataclass(eq=False, kw_only=True)
class TrainingPipeline(abc.ABC):
    """Trains a network in a run directory. A subclass stores and evaluates it for its task.

    Attributes:
        config: The config of the run.
        dataset: The splits of the run.
        method: The training method.
        trainer: The trainer, which has no access to the test split.
        network: The network for inference: float32, whatever the precision of training.
        directory: The run directory, which the caller has opened and locked.
        progress_reporter: Receives progress messages.
    """

    config: ConfigDict
    dataset: Dataset
    method: Method
    trainer: Trainer
    network: Network
    directory: RunDirectory
    progress_reporter: ProgressReporter

    def run(self) -> JsonObject:
        """Train from the latest checkpoint, then store and evaluate the network.

        Returns:
            The metrics, round counts, durations and warnings for `summary.json`.

        Raises:
            DivergenceError: If training still diverges after `train.max_retries` restarts.
            TooLargeError: If training does not fit in memory.
        """
        with measure_time() as preparation_durations:
            trainer = self._prepare_trainer()
        state, best_variables, history = trainer.run(self.directory, self.progress_reporter)

        if best_variables:
            variables, kept_round = best_variables, find_best_round(history)
        else:
            variables, kept_round = state.variables, len(history)
        memory = None
        if kept_round == len(history):  # the method's state matches only the last round's network
            memory = self.method.memory(state.method) or None
        evaluation = self._store_and_evaluate(trainer, variables, memory)
        self._write_filters(variables)

        summary: JsonObject = {"validation_accuracy": None}
        kept_metrics = history[kept_round - 1]
        for name in ("validation_accuracy", "validation_map"):
            if name in kept_metrics:
                summary[name] = kept_metrics[name]
        phases = [preparation_durations, *history, evaluation.durations]
        return {
            **summary,
            **evaluation.metrics,
            "rounds": len(history),
            "kept_round": kept_round,
            "train_seconds": sum(phase.get("seconds", 0) for phase in phases),
            "compile_seconds": sum(phase.get("compile_seconds", 0) for phase in phases),
            "warnings": self._collect_warnings(history, kept_round, float(state.step_scale)),
        }

    def _prepare_trainer(self) -> Trainer:
        return self.trainer

    @abc.abstractmethod
    def _store_and_evaluate(
        self, trainer: Trainer, variables: Variables, memory: MethodMemory | None
    ) -> EvaluationResult:
        """Write `classifier.npz`, and evaluate the network on the held-out splits."""

    @abc.abstractmethod
    def _compute_baseline_accuracy(self) -> float:
        """Return the training accuracy of always predicting the most frequent class."""

    def _write_filters(self, variables: Variables) -> None:
        image_shape = self.dataset.train.images.shape[1:]
        filters = extract_first_layer_filters(self.network, variables, image_shape)
        if filters is not None:
            cluster.run_on_primary(self.directory.write_arrays, FILTERS_FILE, {"filters": filters})

    def _collect_warnings(self, history: History, kept_round: int, step_scale: float) -> list[str]:
        warnings = [
            *self.dataset.metadata.warnings,
            *self.method.warnings(history),
            *build_learning_warnings(history[:kept_round], self._compute_baseline_accuracy()),
        ]
        retry_count = history[-1]["retries"]
        if retry_count:
            warnings.append(
                f"Training diverged {retry_count} times, and ended at {step_scale:g} of its "
                "initial step size."
            )
        return warnings
