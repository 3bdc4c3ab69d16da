"""The reference recipe for Fashion-MNIST: a two-block CNN, 50,000 labels, Adam at 0.01."""

from ml_collections import ConfigDict

from icnjax.configs.default_config import defaults


def get_config() -> ConfigDict:
    """Build the `fashion_cnn` preset.

    Returns:
        A new locked config.
    """
    config = defaults()
    config.method = "plain"
    config.data.update(source="fashion_mnist", validation_fraction=1 / 6, image_size=32)
    config.model.name = "fashion_cnn"
    config.rounds = 20
    config.train.epochs = 1.0
    config.optimizer.update(name="adamw", learning_rate=0.01, clip_norm=0.0)
    return config
