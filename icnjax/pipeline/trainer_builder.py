"""From a config to a trainer. It is apart from `builders`, so that inference imports no Orbax."""

import math

from ml_collections import ConfigDict

from icnjax.data import Dataset
from icnjax.methods import Method
from icnjax.tasks import Network
from icnjax.training.optimizers import build_optimizer
from icnjax.training.step import StepFunctions
from icnjax.training.trainer import Trainer, TrainerConfig


def compute_steps_per_round(config: ConfigDict, image_count: int) -> int:
    """Compute the number of optimizer steps in one round.

    Args:
        config: The config.
        image_count: The number of training images.

    Returns:
        `train.steps` if it is set. Otherwise the steps of `train.epochs` epochs, rounded up, and
        at least `train.min_steps`.
    """
    if config.train.steps is not None:
        return config.train.steps
    step_count = math.ceil(config.train.epochs * image_count / config.train.batch_size)
    return max(step_count, config.train.min_steps)


def build_trainer(
    config: ConfigDict, network: Network, method: Method, dataset: Dataset
) -> Trainer:
    """Build the trainer of a run, with its optimizer.

    Args:
        config: The config, for `seed`, `rounds`, `train` and `optimizer`.
        network: The network to train.
        method: The training method.
        dataset: The splits. The trainer does not receive the test split.

    Returns:
        The trainer.

    Raises:
        UsageError: If the settings, the network, the method and the data are incompatible.
        TooLargeError: If the training state does not fit in memory.
    """
    steps_per_round = compute_steps_per_round(config, len(dataset.train.labels))
    trainer_config = TrainerConfig(
        seed=config.seed,
        rounds=config.rounds,
        steps_per_round=steps_per_round,
        batch_size=config.train.batch_size,
        patience=config.train.patience,
        max_retries=config.train.max_retries,
        balance=config.train.balance,
        checkpoint_seconds=config.train.checkpoint_seconds,
    )
    optimizer = build_optimizer(steps_per_round, **config.optimizer)
    step_functions = StepFunctions(network=network, method=method, optimizer=optimizer)
    return Trainer(step_functions, trainer_config, dataset.train, dataset.validation)
