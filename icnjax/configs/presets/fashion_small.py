"""A tuned recipe for Fashion-MNIST with 2,000 labels."""

from ml_collections import ConfigDict

from icnjax.configs.presets import mnist_small


def get_config() -> ConfigDict:
    """Build the `fashion_small` preset.

    Returns:
        A new locked config.
    """
    config = mnist_small.get_config()
    config.method = "augment+cutmix+smooth"
    config.data.source = "fashion_mnist"
    config.data.train_size = 2000
    config.model.small_cnn.update(widths=(32, 64, 64, 64), strided_stem=False)
    config.train.steps = 250
    config.optimizer.weight_decay = 0.1
    config.scnn.operations = config.augment.operations = ("affine", "elastic", "contrast")
    config.scnn.update(alpha=0.3, step_size=0.3)
    config.operations.affine.update(rotation=5.0, zoom=0.07, stretch=0.05, shear=0.05, shift=0.055)
    config.operations.elastic.shift = 0.035
    config.operations.contrast.scale = 0.3
    config.augment.flip = config.views.flip = True
    config.views.count = 3
    return config
