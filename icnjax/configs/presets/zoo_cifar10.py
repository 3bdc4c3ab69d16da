"""Any model-zoo network on CIFAR-10: the standard 200 epochs of SGD, with shifts and flips."""

from ml_collections import ConfigDict

from icnjax.configs.default_config import defaults
from icnjax.configs.schedules import set_step_decay, set_warmup


def get_config() -> ConfigDict:
    """Build the `zoo_cifar10` preset.

    Returns:
        A new locked config.
    """
    config = defaults()
    config.method = "augment"
    config.data.source = "cifar10"
    config.model.name = "resnet"
    config.rounds = 200
    config.train.update(batch_size=128, epochs=1.0)
    # Warmup and gradient clipping keep the networks without BatchNorm stable at this learning rate.
    config.optimizer.update(learning_rate=0.1, weight_decay=5e-4)
    set_warmup(config, 2.0)
    set_step_decay(config, (100, 150))
    config.augment.update(padding=4, flip=True)
    return config
