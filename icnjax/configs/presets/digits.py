"""scikit-learn's 8x8 digits: trains in seconds on a CPU, with no download."""

from ml_collections import ConfigDict

from icnjax.configs.default_config import defaults
from icnjax.configs.schedules import set_cosine_decay


def get_config() -> ConfigDict:
    """Build the `digits` preset.

    Returns:
        A new locked config.
    """
    config = defaults()
    config.data.source = "digits"
    config.model.icn_cnn.widths = (32, 64)
    config.rounds = 20
    set_cosine_decay(config)
    config.train.epochs = 4.0
    config.optimizer.learning_rate = 0.05
    config.icn.start = "real"
    config.icn.chains = 200
    config.icn.pool_size = 4000
    config.icn.max_steps = 100
    config.augment.padding = 1
    return config
