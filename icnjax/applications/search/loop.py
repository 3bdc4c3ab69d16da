"""`icnjax.search`: evaluate children sequentially, and update the controller after each batch."""

import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from icnjax.applications.search.controller import Controller, ControllerState, SearchSpace
from icnjax.applications.search.directory import PLOT_FILE, Child, SearchDirectory
from icnjax.configs.fingerprints import compute_fingerprint
from icnjax.configs.serialization import serialize_value
from icnjax.configs.validation import validate_config
from icnjax.data import Dataset
from icnjax.errors import DivergenceError, UsageError
from icnjax.pipeline.automatic_fields import (
    list_automatic_fields,
    resolve_automatic_fields,
    resolve_flip_fields,
)
from icnjax.pipeline.builders import build_method, build_network, load_dataset
from icnjax.pipeline.manifest import compute_code_fingerprint, serialize_config
from icnjax.pipeline.trainer_builder import build_trainer
from icnjax.progress import ProgressReporter
from icnjax.reporting.benchmark_plots import plot_search_progress
from icnjax.storage.files import write_bytes_atomically
from icnjax.training.trainer import Trainer

type RewardFunction = Callable[[Sequence[str]], float]
"""Maps a child's layer specifications to a score in [0, 1]."""

# As in the paper, the reward is the cube of the best validation accuracy of the last five rounds.
_SCORED_ROUND_COUNT = 5
_REWARD_EXPONENT = 3

# Plotting after every child would dominate the time of a search with a cheap reward function.
_MIN_CHILD_SECONDS_TO_PLOT = 1


class ArchitectureSearchResult(NamedTuple):
    """The result of `icnjax.search`.

    Attributes:
        children: Every evaluated child, including the random ones, in evaluation order.
    """

    children: list[Child]

    @property
    def winner(self) -> Child:
        """The controller's most accurate child. The random children are only a baseline."""
        candidates = (child for child in self.children if child.by == "controller")
        return max(candidates, key=lambda child: child.accuracy)


def search(
    config: ConfigDict,
    workdir: str | Path,
    *,
    reward: RewardFunction | None = None,
    progress: bool = True,
) -> ArchitectureSearchResult:
    """Search for a `nas_cnn` architecture by reinforcement learning (Zoph and Le, 2016).

    A search that already exists in `workdir` resumes after its last evaluated child.

    Args:
        config: `config.search` configures the search, and the other fields configure the training
            of each child. Children are scored on validation images, never on test images.
        workdir: The search directory.
        reward: Replaces training. It maps a child's layer specifications to a score in [0, 1].
        progress: Whether to print one line for each child to stderr.

    Returns:
        All children, and the winner.

    Raises:
        UsageError: If `config` is invalid or has no validation images, or if `workdir` contains a
            different search.
    """
    validate_config(config)
    directory = SearchDirectory(workdir)
    stored_settings, stored_automatic_fields = directory.read_stored_choices()
    if stored_settings is None:
        validate_config(config, check_unused_names=True)
    automatic_fields = list_automatic_fields(config)
    config = resolve_automatic_fields(config, stored_settings, stored_automatic_fields)

    reporter = ProgressReporter(progress)
    if reward is None:
        dataset = _load_search_dataset(config)
        config = resolve_flip_fields(config, dataset.train, reporter.log)
        # Building a minimal child raises on an invalid setting before anything is written.
        _build_child_trainer(config, dataset, ["1x1 1"])
        reward = functools.partial(_train_and_score_child, config, dataset)
        reward_fingerprint = dataset.compute_fingerprint()
        code_fingerprint = compute_code_fingerprint(_build_child_config(config, ["1x1 1"]))
    else:
        reward_fingerprint = serialize_value(reward)
        code_fingerprint = compute_fingerprint({"reward": reward})

    total_count = config.search.children * len(_get_strategies(config))
    with directory.acquire_lock():
        directory.start_or_resume(
            serialize_config(config),
            automatic_fields=automatic_fields,
            reward_fingerprint=reward_fingerprint,
            code_fingerprint=code_fingerprint,
        )
        stored_children = directory.read_children()
        children = list(stored_children)
        for child in _iterate_new_children(config, reward, stored_children):
            children.append(child)
            directory.write_children(children)
            reporter.log(
                f"{len(children)}/{total_count}  {child.by}  {child.accuracy:.1%}  "
                f"{', '.join(child.layers)}"
            )
            if child.seconds >= _MIN_CHILD_SECONDS_TO_PLOT:
                _write_winner_and_plot(directory, config, children)
        _write_winner_and_plot(directory, config, children)
    return ArchitectureSearchResult(children)


def _get_strategies(config: ConfigDict) -> tuple[str, ...]:
    """Return the strategies that each sample one child in every iteration."""
    return ("controller", "random") if config.search.random else ("controller",)


def _load_search_dataset(config: ConfigDict) -> Dataset:
    """Load the dataset without its test split."""
    dataset = dataclasses.replace(load_dataset(config, None), test=None)
    if dataset.validation is None:
        raise UsageError("A search requires validation images. Set data.validation_fraction.")
    return dataset


def _build_child_config(config: ConfigDict, layers: Sequence[str]) -> ConfigDict:
    child_config = copy.deepcopy(config)
    child_config.model.name = "nas_cnn"
    child_config.model.nas_cnn.layers = tuple(layers)
    return child_config


def _build_child_trainer(config: ConfigDict, dataset: Dataset, layers: Sequence[str]) -> Trainer:
    child_config = _build_child_config(config, layers)
    class_count = len(dataset.train.class_names)
    network = build_network(child_config, class_count, child_config.precision, None)
    method = build_method(child_config, lambda: dataset)
    return build_trainer(child_config, network, method, dataset)


def _train_and_score_child(config: ConfigDict, dataset: Dataset, layers: Sequence[str]) -> float:
    """Return the best validation accuracy of the last rounds, or 0 if training diverges."""
    try:
        history = _build_child_trainer(config, dataset, layers).train_in_memory().history
    except DivergenceError:
        return 0.0
    finally:
        jax.clear_caches()  # Compiled programs would otherwise accumulate with every child.
    return max(metrics["validation_accuracy"] for metrics in history[-_SCORED_ROUND_COUNT:])


def _iterate_new_children(
    config: ConfigDict, reward: RewardFunction, stored_children: Sequence[Child]
) -> Iterator[Child]:
    """Sample, score and yield the children that follow `stored_children`.

    The controller's weights are not stored. They are restored by replaying its updates.
    """
    settings = config.search
    space = SearchSpace(
        depth=settings.depth, kernel_sizes=settings.kernel_sizes, filter_counts=settings.filters
    )
    controller = Controller(
        space,
        hidden_size=settings.hidden,
        learning_rate=settings.learning_rate,
        baseline_decay=settings.decay,
    )
    key = jax.random.key(config.seed)
    state = controller.init(key)
    accuracy_cache = {child.layers: child.accuracy for child in stored_children}

    def create_child(strategy: str, iteration: int, state: ControllerState) -> Child:
        if strategy == "random":
            architecture = space.sample_uniformly(np.random.RandomState([config.seed, iteration]))
        else:
            child_key = jax.random.fold_in(key, iteration)
            architecture = controller.sample_architecture(state.params, child_key)
        layers = space.format_layers(architecture)
        start_time = time.perf_counter()
        if layers not in accuracy_cache:
            accuracy_cache[layers] = float(reward(layers))
        seconds = round(time.perf_counter() - start_time, 1)
        return Child(by=strategy, layers=layers, accuracy=accuracy_cache[layers], seconds=seconds)

    children_to_replay = iter(stored_children)
    batch = []
    for iteration in range(settings.children):
        for strategy in _get_strategies(config):
            child = next(children_to_replay, None)
            if child is None:
                child = create_child(strategy, iteration, state)
                yield child
            if strategy == "controller":
                batch.append(child)
        if len(batch) == settings.batch_size:
            state = _update_controller(controller, state, batch)
            batch = []


def _update_controller(
    controller: Controller, state: ControllerState, batch: Sequence[Child]
) -> ControllerState:
    architectures = [controller.space.parse_layers(child.layers) for child in batch]
    stacked_architectures = jax.tree.map(lambda *arrays: np.stack(arrays), *architectures)
    accuracies = np.array([child.accuracy for child in batch], np.float32)
    return controller.update(state, stacked_architectures, accuracies**_REWARD_EXPONENT)


def _write_winner_and_plot(
    directory: SearchDirectory, config: ConfigDict, children: list[Child]
) -> None:
    winner = ArchitectureSearchResult(children).winner
    directory.write_winner(serialize_config(_build_child_config(config, winner.layers)))
    records = [child._asdict() for child in children]
    plot_png = plot_search_progress(records, config.search.batch_size)
    write_bytes_atomically(directory.path / PLOT_FILE, plot_png)
