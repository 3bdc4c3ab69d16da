"""The ICN paper's SVHN experiment: ResNet-32 on the train and extra splits."""

from ml_collections import ConfigDict

from icnjax.configs.presets import icn_cifar10


def get_config() -> ConfigDict:
    """Build the `icn_svhn` preset.

    Returns:
        A new locked config.
    """
    config = icn_cifar10.get_config()
    config.data.source = "svhn"
    config.train.epochs = 1.0
    config.augment.flip = False
    return config
