"""A tuned recipe for MNIST with few labels: 100, or as many as data.train_size."""

from ml_collections import ConfigDict

from icnjax.configs.default_config import defaults
from icnjax.configs.schedules import set_cosine_decay


def get_config() -> ConfigDict:
    """Build the `mnist_small` preset.

    Returns:
        A new locked config.
    """
    config = defaults()
    config.method = "splice+scnn+smooth"
    config.data.source = "mnist"
    config.data.train_size = 100
    config.model.name = "small_cnn"
    config.model.small_cnn.update(widths=(16, 32, 64, 64), strided_stem=True)
    config.rounds = 10
    set_cosine_decay(config)
    config.train.steps = 200
    config.optimizer.update(name="muon", learning_rate=0.008, weight_decay=0.05, warmup_rounds=0.5)
    config.splice.probability = 0.8
    config.scnn.operations = config.augment.operations = ("affine", "elastic", "stroke")
    config.augment.padding = 0
    config.views.count = 7
    return config
