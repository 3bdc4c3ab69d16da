"""2D points, to show the decision boundary tightening as in the ICN paper's figure 1."""

from ml_collections import ConfigDict

from icnjax.configs.default_config import defaults


def get_config() -> ConfigDict:
    """Build the `toy` preset.

    Returns:
        A new locked config.
    """
    config = defaults()
    config.data.source = "toy"
    config.task = "binary"
    config.model.name = "mlp"
    config.precision = "float32"
    config.rounds = 12
    config.train.epochs = 50.0
    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 0.003
    config.icn.alpha = 0.1
    config.icn.chains = 40
    config.icn.pool_size = 2000
    config.icn.stop = "positive"
    config.augment.padding = 0
    return config
