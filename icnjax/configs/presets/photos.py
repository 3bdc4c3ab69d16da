"""A pretrained ResNet-18 for your images. Set data.source to their directory."""

from ml_collections import ConfigDict

from icnjax.configs.presets import photos_scratch


def get_config() -> ConfigDict:
    """Build the `photos` preset.

    Returns:
        A new locked config.
    """
    config = photos_scratch.get_config()
    config.method = "smooth"
    config.data.image_size = 224
    config.model.name = "pretrained_resnet18"
    config.rounds = 3
    config.train.update(batch_size=16, epochs=5.0, min_steps=32)
    config.optimizer.update(name="sgd", learning_rate=0.004, weight_decay=0.0, clip_norm=10.0)
    config.optimizer.warmup_rounds = 0.0
    config.smooth.amount = 0.2
    config.clonal.mutation = 0.05
    config.views.flip = False
    # Methods that search in pixel space cost far more at 224x224 than the defaults assume.
    config.icn.update(start="real", chains=8, batch_size=4, pool_size=1000, max_steps=20, slots=4)
    config.noise.batch_size = 4
    config.scnn.update(share=0.25, examples=64, pool_size=1000)
    return config
