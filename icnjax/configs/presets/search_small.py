"""An architecture search for two CPU cores: four narrow layers, on CIFAR-10 at 8x8."""

from ml_collections import ConfigDict

from icnjax.configs.default_config import defaults
from icnjax.configs.schedules import set_cosine_decay


def get_config() -> ConfigDict:
    """Build the `search_small` preset.

    Returns:
        A new locked config.
    """
    config = defaults()
    config.method = "plain"
    config.data.update(source="cifar10", train_size=15_000, validation_fraction=1 / 3, image_size=8)
    config.model.name = "nas_cnn"
    config.rounds = 1
    set_cosine_decay(config)
    config.train.epochs = 2.0
    config.optimizer.update(name="adamw", learning_rate=0.01, warmup_rounds=0.1)
    config.search.update(
        children=64, batch_size=4, depth=4, filters=(8, 16, 24, 32), learning_rate=0.02
    )
    return config
