"""A tuned recipe for CIFAR-10 with 500 labels."""

from ml_collections import ConfigDict

from icnjax.configs.presets import mnist_small


def get_config() -> ConfigDict:
    """Build the `cifar10_small` preset.

    Returns:
        A new locked config.
    """
    config = mnist_small.get_config()
    config.method = "augment+cutmix+smooth"
    config.data.source = "cifar10"
    config.data.train_size = 500
    config.model.small_cnn.update(widths=(32, 64, 128, 128), halvings=3, strided_stem=False)
    config.train.steps = 600
    config.optimizer.weight_decay = 0.3
    operations = ("affine", "elastic", "colour", "contrast", "erase")
    config.scnn.operations = config.augment.operations = operations
    config.scnn.edge = config.augment.edge = config.views.edge = "mirror"
    config.scnn.alpha = 0.3
    config.operations.affine.update(zoom=0.4, stretch=0.1, shear=0.15, shift=0.125)
    config.operations.elastic.update(shift=0.0625, sigma=0.125)
    config.operations.colour.update(brightness=0.25, saturation=1.0)
    config.operations.contrast.scale = 0.7
    config.augment.flip = config.views.flip = True
    config.views.update(count=5, spread=0.3)
    return config
