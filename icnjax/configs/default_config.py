"""Every config field and its default. docs/config.md describes each.

The sections of models, methods, samplers and operations are derived from the signatures of their
factories, which hold those defaults.

A stored run takes the default of any field that it lacks. The default of a new field must
therefore keep the behavior from before the field existed, unless that behavior was a bug.
"""

import inspect
from collections.abc import Callable

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from icnjax.methods import METHODS
from icnjax.methods.scnn import DEFAULT_OPERATION_NAMES
from icnjax.models import MODELS, get_default_options
from icnjax.ops import OPERATIONS
from icnjax.samplers import SAMPLERS
from icnjax.samplers.base import NamedSampler

type _Section = dict[str, object]

# By default the sampler factories sample exp(objective), at temperature 1. Synthesis needs far
# less noise than that, so the config has different defaults for these settings.
_SYNTHESIS_SAMPLER_SETTINGS: dict[str, _Section] = {
    "langevin": {"decay": 0.995, "temperature": 1e-4},
    "ula": {"temperature": 1e-4},
    "sghmc": {"friction": 0.2, "temperature": 1e-4},
}


def defaults() -> ConfigDict:
    """Build a config in which every field has its default value.

    Returns:
        A new locked config: its values may be changed, but no field may be added.
    """
    return ConfigDict(
        {
            "seed": 0,
            "rounds": 20,
            "method": "icn",
            "task": "softmax",
            "precision": "auto",
            "data": {
                "source": "digits",
                "train_size": placeholder(int),
                "validation_fraction": 0.0,
                "folds": 0,
                "seed": placeholder(int),
                "classes": (),
                "image_size": placeholder(int),
                "extra": True,
                "ignore_label": placeholder(int),
                "path_column": "",
                "label_column": "",
                "group_column": "",
                "split_column": "",
                "reader_version": placeholder(int),
            },
            "model": {"name": "icn_cnn", **{name: get_default_options(name) for name in MODELS}},
            "segmentation": {"loss": "cross_entropy", "weight_power": 1.0},
            "train": {
                "batch_size": 64,
                "epochs": 5.0,
                "steps": placeholder(int),
                "min_steps": 1,
                "balance": False,
                "patience": 0,
                "max_retries": 4,
                "checkpoint_seconds": 120.0,
            },
            "optimizer": {
                "name": "sgd",
                "learning_rate": 0.025,
                "momentum": 0.9,
                "weight_decay": 0.0,
                "clip_norm": 2.0,
                "warmup_rounds": 0.0,
                "cosine_rounds": 0,
                "drop_rounds": (),
            },
            **_build_method_sections(),
            "operations": {
                name: _get_parameter_defaults(factory) for name, factory in OPERATIONS.items()
            },
            "views": {"count": 1, "spread": 0.5, "flip": False, "edge": "black"},
            "search": {
                "children": 64,
                "batch_size": 8,
                "depth": 6,
                "kernel_sizes": (1, 3, 5, 7),
                "filters": (24, 36, 48, 64),
                "hidden": 35,
                "learning_rate": 0.0006,
                "decay": 0.8,
                "random": True,
            },
            "plugins": {"methods": {}, "models": {}, "samplers": {}, "operations": {}},
        }
    ).lock()


def _build_method_sections() -> dict[str, _Section]:
    """Return the config section of each built-in method that has settings."""
    sections = {name: _get_parameter_defaults(factory) for name, factory in METHODS.items()}

    # Where a factory takes an object, the config names it, and `METHOD_BUILDERS` builds it.
    default_sampler = sections["icn"]["sampler"]
    assert isinstance(default_sampler, NamedSampler)
    sections["icn"]["sampler"] = default_sampler.name
    sections["icn"]["samplers"] = {
        name: _get_parameter_defaults(factory) | _SYNTHESIS_SAMPLER_SETTINGS.get(name, {})
        for name, factory in SAMPLERS.items()
    }
    sections["scnn"]["operations"] = DEFAULT_OPERATION_NAMES
    sections["augment"]["operations"] = ()
    del sections["negatives"]["classes"]
    sections["negatives"] |= {"source": "", "by_class": False, "pool_size": 10_000}

    # A field whose default is None needs a declared type, by which an override is parsed.
    sections["icn"]["grain"] = placeholder(float)
    return {name: section for name, section in sections.items() if section}


def _get_parameter_defaults(factory: Callable[..., object]) -> _Section:
    """Return the default value of each parameter of `factory` that has one."""
    return {
        name: parameter.default
        for name, parameter in inspect.signature(factory).parameters.items()
        if parameter.default is not inspect.Parameter.empty
    }
