"""A small variant of each model-zoo network, trained on CIFAR-10 in minutes."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from icnjax.configs.presets import zoo_cifar10
from icnjax.configs.schedules import set_cosine_decay

_SHALLOW_OPTIONS = {"width": 0.25, "repeats": 1, "stem_stride": 2}
_MODEL_OPTIONS: dict[str, Mapping[str, object]] = {
    "nin": {"width": 0.25, "dropout": 0.05},
    "vgg": {"width": 0.25, "dropout": 0.05},
    "googlenet": _SHALLOW_OPTIONS,
    "bn_inception": _SHALLOW_OPTIONS,
    "inception_v3": _SHALLOW_OPTIONS,
    "prelu_net": {**_SHALLOW_OPTIONS, "repeats": 2, "dropout": 0.05},
    "highway": {"width": 0.5, "repeats": 1, "dropout": 0.0},
    "resnet": {"depth": 14},
    "inception_v4": {**_SHALLOW_OPTIONS, "width": 0.125},
    "inception_resnet_v2": {**_SHALLOW_OPTIONS, "width": 0.125},
    "squeezenet": {"width": 0.5, "repeats": 2, "dropout": 0.05},
    "preact_resnet": {"depth": 11},
    "resnet_in_resnet": {"width": 0.17, "stage_layers": (2, 2, 2)},
    "stochastic_depth": {"depth": 14, "survival": 0.8},
    "swapout": {"depth": 14, "width": 1.0, "survival": 0.9},
    "wide_resnet": {"depth": 10, "width": 2.0},
    "fractalnet": {"width": 0.25, "columns": 2, "dropout": 0.05},
    "weighted_resnet": {"depth": 14},
    "ror": {"depth": 10, "width": 2.0, "survival": 0.8},
    "densenet": {"depth": 13, "growth": 16},
    "xception": {**_SHALLOW_OPTIONS, "width": 0.125},
    "pyramidnet": {"depth": 14, "widening": 48},
    "nas_cnn": {"width": 0.25, "stem_stride": 2},
    "resnext": {"depth": 11, "width": 0.25, "cardinality": 4, "group_width": 8},
    "pyramid_sepdrop": {"depth": 14, "widening": 48, "survival": 0.8},
}


def get_config() -> ConfigDict:
    """Build the `zoo_small` preset.

    Returns:
        A new locked config.
    """
    config = zoo_cifar10.get_config()
    for name, options in _MODEL_OPTIONS.items():
        config.model[name].update(options)
    config.rounds = 4
    set_cosine_decay(config)
    config.train.update(batch_size=64, steps=500)
    config.optimizer.update(
        name="muon", learning_rate=0.004, weight_decay=0.05, warmup_rounds=0.2, drop_rounds=()
    )
    config.augment.padding = 2
    return config
