"""A small network for your images, trained from random weights, with no download."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from icnjax.configs.presets import cifar10_small


def get_config() -> ConfigDict:
    """Build the `photos_scratch` preset.

    Returns:
        A new locked config.
    """
    config = cifar10_small.get_config()
    config.method = "augment+smooth"
    config.data.update(source="", train_size=None, folds=5, image_size=64)
    config.model.small_cnn.update(widths=(16, 32, 64, 64), halvings=3, strided_stem=True)
    config.rounds = 5
    config.train.update(batch_size=32, steps=None, epochs=4.0, min_steps=64, balance=True)
    config.optimizer.weight_decay = 0.1
    config.scnn.operations = config.augment.operations = ("affine", "colour", "contrast")
    config.operations.affine.zoom = 0.3
    config.operations.colour.update(brightness=0.1, tint=0.02, saturation=0.3)
    config.operations.contrast.scale = 0.3
    config.views.count = 1
    # None leaves the choice to a test of the training images.
    config.augment.flip = placeholder(bool)
    config.views.flip = placeholder(bool)
    config.icn.update(start="real", chains=32, batch_size=8, pool_size=2000, max_steps=50)
    return config
