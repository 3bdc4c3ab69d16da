"""The SCNN paper's Fashion-MNIST experiment, on 2,000 labels."""

from ml_collections import ConfigDict

from icnjax.configs.presets import fashion_small, scnn_mnist


def get_config() -> ConfigDict:
    """Build the `scnn_fashion` preset.

    Returns:
        A new locked config.
    """
    config = scnn_mnist.get_config()
    config.data.source = "fashion_mnist"
    config.data.train_size = 2000
    config.train.epochs = 1.5
    config.operations = fashion_small.get_config().operations
    # Erasing, and the paper's fraction of hard images, lower the accuracy on this dataset.
    config.scnn.operations = config.augment.operations = ("affine", "elastic", "contrast")
    config.scnn.update(share=0.25, spread=0.6, step_size=0.2)
    return config
