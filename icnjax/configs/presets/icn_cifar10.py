"""The ICN paper's CIFAR-10 experiment: ResNet-32, with no augmentation.

`method=augment+icn` corresponds to the paper's results with augmentation. The paper specifies the
network, the batch size and the momentum. The schedule is the standard one for this network.
"""

from ml_collections import ConfigDict

from icnjax.configs.default_config import defaults
from icnjax.configs.schedules import set_step_decay


def get_config() -> ConfigDict:
    """Build the `icn_cifar10` preset.

    Returns:
        A new locked config.
    """
    config = defaults()
    config.data.source = "cifar10"
    config.model.name = "resnet32"
    config.rounds = 40
    config.train.batch_size = 128
    config.train.epochs = 5.0
    config.optimizer.learning_rate = 0.1
    config.optimizer.weight_decay = 2e-4
    set_step_decay(config, (20, 30))
    config.icn.weighting = "by_size"
    config.icn.batch_size = config.noise.batch_size = 16
    config.augment.padding = 4
    config.augment.flip = True
    return config
