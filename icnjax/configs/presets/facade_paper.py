"""The reference recipe for facade segmentation: seg_resnet, Dice loss, Adam, 140 epochs."""

from ml_collections import ConfigDict

from icnjax.configs.default_config import defaults


def get_config() -> ConfigDict:
    """Build the `facade_paper` preset.

    Returns:
        A new locked config.
    """
    config = defaults()
    config.task = "segmentation"
    config.method = "augment"
    config.data.update(source="facade", validation_fraction=0.1, image_size=256)
    config.model.name = "seg_resnet"
    config.segmentation.loss = "dice"
    config.rounds = 140
    config.train.update(batch_size=10, epochs=1.0)
    config.optimizer.update(name="adamw", learning_rate=0.005, clip_norm=0.0)
    config.augment.update(padding=0, flip=True)
    return config
