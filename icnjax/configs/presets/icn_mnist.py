"""The ICN paper's MNIST experiment: its network on 55,000 images.

The paper specifies the network, the split, the optimizer and 200 chains per round. It does not
specify the round count, alpha, the anchor, gradient clipping, or the sampler's step size and
threshold.
"""

from ml_collections import ConfigDict

from icnjax.configs.default_config import defaults
from icnjax.configs.schedules import set_step_decay


def get_config() -> ConfigDict:
    """Build the `icn_mnist` preset.

    Returns:
        A new locked config.
    """
    config = defaults()
    config.data.source = "mnist"
    config.data.validation_fraction = 5_000 / 60_000
    config.rounds = 30
    config.train.batch_size = 64
    config.train.epochs = 5.0
    config.optimizer.learning_rate = 0.025
    set_step_decay(config, (25,))
    config.icn.chains = 200
    config.icn.weighting = "by_size"
    config.icn.batch_size = config.noise.batch_size = 8
    return config
