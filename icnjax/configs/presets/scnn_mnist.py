"""The SCNN paper's MNIST experiment: its network and its three operations, on 1,000 labels."""

from ml_collections import ConfigDict

from icnjax.configs.default_config import defaults
from icnjax.configs.schedules import set_cosine_decay


def get_config() -> ConfigDict:
    """Build the `scnn_mnist` preset.

    Returns:
        A new locked config.
    """
    config = defaults()
    config.method = "scnn"
    config.data.source = "mnist"
    config.data.train_size = 1000
    config.model.name = "scnn_cnn"
    config.rounds = 10
    set_cosine_decay(config)
    config.train.epochs = 3.0
    config.optimizer.update(name="muon", learning_rate=0.003, weight_decay=0.05, warmup_rounds=0.5)
    config.scnn.operations = config.augment.operations = ("affine", "elastic", "erase")
    config.scnn.update(share=0.5, alpha=0.3)
    config.operations.erase.cells = 7
    config.augment.padding = 0
    return config
