"""A tuned recipe for facade segmentation: a U-Net with an input stride of 4."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from icnjax.configs.default_config import defaults
from icnjax.configs.schedules import set_cosine_decay


def get_config() -> ConfigDict:
    """Build the `facade` preset.

    Returns:
        A new locked config.
    """
    config = defaults()
    config.task = "segmentation"
    config.method = "augment"
    config.data.update(source="facade", validation_fraction=0.1, image_size=256)
    config.model.name = "unet"
    config.model.unet.update(widths=(32, 48, 64, 96, 128), stride=4)
    config.segmentation.update(loss="weighted+dice", weight_power=0.3)
    config.rounds = 10
    set_cosine_decay(config)
    config.train.update(batch_size=16, steps=500)
    config.optimizer.update(name="muon", learning_rate=0.01, weight_decay=0.05, warmup_rounds=0.2)
    config.augment.update(padding=0, edge="mirror", crop=128)
    config.scnn.edge = "mirror"
    config.scnn.operations = config.augment.operations = ("affine", "colour", "contrast")
    config.operations.affine.update(rotation=1.0, zoom=0.25, stretch=0.15, shear=0.02, shift=0.15)
    # None leaves the choice to a test of the training images.
    config.augment.flip = placeholder(bool)
    config.views.flip = placeholder(bool)
    return config
