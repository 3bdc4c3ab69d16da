"""MNIST from 500 labels with no augmentation, in about a minute on two cores."""

from ml_collections import ConfigDict

from icnjax.configs.default_config import defaults
from icnjax.configs.schedules import set_cosine_decay


def get_config() -> ConfigDict:
    """Build the `icn_small` preset.

    Returns:
        A new locked config.
    """
    config = defaults()
    config.data.source = "mnist"
    config.data.train_size = 500
    config.model.icn_cnn.widths = (16, 32, 64, 64)
    config.rounds = 60
    set_cosine_decay(config)
    config.train.epochs = 3.0
    config.optimizer.learning_rate = 0.1
    config.optimizer.weight_decay = 1e-3
    config.icn.alpha = config.noise.alpha = 0.5
    config.icn.start = "real"
    config.icn.chains = 100
    config.icn.pool_size = 2000
    config.icn.quantile = 0.75
    config.icn.samplers.adam.step_size = 0.03
    return config
