"""The SCNN paper's CIFAR-10 experiment: ResNet-18 with dropout, on 1,000 labels."""

from ml_collections import ConfigDict

from icnjax.configs.presets import scnn_mnist


def get_config() -> ConfigDict:
    """Build the `scnn_cifar10` preset.

    Returns:
        A new locked config.
    """
    config = scnn_mnist.get_config()
    config.data.source = "cifar10"
    config.model.name = "resnet18"
    config.train.update(epochs=0.8, batch_size=32)
    config.optimizer.update(name="adamw", learning_rate=0.001)
    config.scnn.edge = config.augment.edge = "mirror"
    config.operations.erase.update(cells=4, fill="noise")
    return config
