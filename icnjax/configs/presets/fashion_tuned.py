"""The network and split of fashion_cnn, with a tuned training recipe."""

from ml_collections import ConfigDict

from icnjax.configs.presets import fashion_cnn
from icnjax.configs.schedules import set_cosine_decay


def get_config() -> ConfigDict:
    """Build the `fashion_tuned` preset.

    Returns:
        A new locked config.
    """
    config = fashion_cnn.get_config()
    config.method = "augment+smooth"
    config.model.fashion_cnn.dropout = 0.25
    config.rounds = 12
    set_cosine_decay(config)
    config.train.batch_size = 128
    config.optimizer.update(name="muon", learning_rate=0.004, weight_decay=0.05, warmup_rounds=0.5)
    config.augment.update(padding=0, flip=True)
    return config
