"""The CNN-AIS paper's MNIST experiment: a small tanh network with clonal selection."""

from ml_collections import ConfigDict

from icnjax.configs.default_config import defaults
from icnjax.configs.schedules import set_cosine_decay


def get_config() -> ConfigDict:
    """Build the `ais_mnist` preset.

    Returns:
        A new locked config.
    """
    config = defaults()
    config.method = "clonal"
    config.data.source = "mnist"
    config.data.train_size = 1000
    config.model.name = "tanh_cnn"
    config.rounds = 20
    set_cosine_decay(config)
    config.train.update(batch_size=32, epochs=1.0, min_steps=32)
    config.optimizer.learning_rate = 0.03
    config.clonal.update(clones=8, mutation=2.0, crossover=0.1, threshold=0.2)
    return config
