"""Functions that build objects from the names and settings in a config."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import flax.linen as nn
import numpy as np
from ml_collections import ConfigDict

from icnjax import data, methods
from icnjax.configs.validation import get_method_names, is_segmentation
from icnjax.data import Dataset, LabeledImages, Source
from icnjax.data.dataset import load_negatives
from icnjax.data.options import LATEST_READER_VERSION, ReaderOptions
from icnjax.data.segmentation.dataset import compute_class_frequencies, load_segmentation_dataset
from icnjax.errors import UsageError, get_by_name
from icnjax.inference.augmentation import InferenceAugmentation
from icnjax.methods import METHODS, Method
from icnjax.models import MODELS
from icnjax.ops import OPERATIONS, Operation
from icnjax.samplers import SAMPLERS, Sampler
from icnjax.tasks import TASKS, Network, Task


def _get_factory[Component](
    config: ConfigDict,
    kind: str,
    name: str,
    builtin_factories: Mapping[str, Callable[..., Component]],
) -> Callable[..., Component]:
    """Return the plug-in of this kind and name or, if there is none, the built-in factory."""
    factory = get_by_name(kind, name, {**builtin_factories, **config.plugins[f"{kind}s"]})
    if not callable(factory):  # a stored config has only the plug-in's import path
        raise UsageError(
            f"This run used the plug-in {kind} {name!r} ({factory}), and a run never imports "
            "code. Pass its config file again with --config, or config= in Python."
        )
    return factory


def build_sampler(config: ConfigDict, section: ConfigDict, name: str | None = None) -> Sampler:
    """Build a built-in or plug-in sampler.

    Args:
        config: The config, for its plug-ins.
        section: A section with the fields `sampler` and `samplers`, such as `config.icn`.
        name: The name of the sampler. The default is `section.sampler`.

    Returns:
        The sampler, with the settings in `section.samplers[name]`.

    Raises:
        UsageError: If the name is unknown, or its plug-in is not available.
    """
    name = name or section.sampler
    factory = _get_factory(config, "sampler", name, SAMPLERS)
    return factory(**section.samplers[name])


def build_operations(config: ConfigDict, names: Sequence[str]) -> dict[str, Operation]:
    """Build built-in or plug-in image operations.

    Args:
        config: The config, for its plug-ins and the settings in `config.operations`.
        names: The names of the operations.

    Returns:
        The operations by name, in the order of `names`.

    Raises:
        UsageError: If a name is unknown, or its plug-in is not available.
    """
    operations = {}
    for name in names:
        factory = _get_factory(config, "operation", name, OPERATIONS)
        operations[name] = factory(**config.operations[name])
    return operations


def build_inference_augmentation(config: ConfigDict, samples: int = 0) -> InferenceAugmentation:
    """Build the test-time augmentation of a classifier.

    Args:
        config: The config, for `config.views` and the bounds in `config.operations.affine`.
        samples: The number of stochastic forward passes per view, or 0 for a deterministic one.

    Returns:
        The augmentation.
    """
    warp = build_operations(config, ["affine"])["affine"]
    settings = config.views.to_dict() | {"flip": bool(config.views.flip)}  # None is unresolved
    return InferenceAugmentation(warp, **settings, samples=samples)


class BuildContext(NamedTuple):
    """What a method builder may need besides the method's config section.

    Attributes:
        config: The complete config.
        get_dataset: Returns the dataset of the run. The call may read the data.
    """

    config: ConfigDict
    get_dataset: Callable[[], Dataset]


def _build_icn(section: ConfigDict, context: BuildContext) -> Method:
    settings = section.to_dict()
    del settings["samplers"]
    settings["sampler"] = build_sampler(context.config, section)
    return methods.icn(**settings)


def _build_scnn(section: ConfigDict, context: BuildContext) -> Method:
    settings = section.to_dict()
    settings["operations"] = build_operations(context.config, section.operations)
    return methods.scnn(**settings)


def _build_augment(section: ConfigDict, context: BuildContext) -> Method:
    settings = section.to_dict()
    settings["operations"] = build_operations(context.config, section.operations)
    settings["flip"] = bool(section.flip)  # None is unresolved
    return methods.augment(**settings)


def _build_negatives(section: ConfigDict, context: BuildContext) -> Method:
    settings = section.to_dict()
    images, classes = load_negatives(
        context.get_dataset(),
        get_data_seed(context.config),
        settings.pop("source"),
        settings.pop("by_class"),
        settings.pop("pool_size"),
    )
    return methods.negatives(images=images, classes=classes, **settings)


METHOD_BUILDERS: dict[str, Callable[[ConfigDict, BuildContext], Method]] = {
    "icn": _build_icn,
    "scnn": _build_scnn,
    "augment": _build_augment,
    "negatives": _build_negatives,
}
"""Builders of the built-in methods whose factories take objects that a config only names.

Every other method, and every plug-in, is built as `factory(**section)`.
"""


def build_method(config: ConfigDict, get_dataset: Callable[[], Dataset] | None = None) -> Method:
    """Build the chain of methods that `config.method` names.

    Args:
        config: The config.
        get_dataset: Returns the dataset of the run. Only `negatives` calls it, to match its
            images to the run's. The default loads `config.data.source`.

    Returns:
        The chained method.

    Raises:
        UsageError: If a name is unknown or repeated, or a setting is invalid.
    """
    context = BuildContext(
        config=config, get_dataset=get_dataset or (lambda: load_dataset(config, None))
    )
    return methods.chain(*(_build_named_method(name, context) for name in get_method_names(config)))


def _build_named_method(name: str, context: BuildContext) -> Method:
    config = context.config
    if name in METHOD_BUILDERS and name not in config.plugins.methods:
        return METHOD_BUILDERS[name](config[name], context)
    factory = _get_factory(config, "method", name, METHODS)
    return factory(**config.get(name, {}))  # `plain` has no section


def build_network(
    config: ConfigDict,
    num_classes: int,
    precision: str,
    model: nn.Module | None,
    train: LabeledImages | None = None,
) -> Network:
    """Build the model and the task that a config names.

    Args:
        config: The config.
        num_classes: The number of classes.
        precision: `auto`, `float32` or `bfloat16`, for a model that has a `precision` field.
        model: A model that replaces `config.model`, or None.
        train: The training split. Pass it for a network that will be trained, because a
            segmentation loss may be weighted by its class frequencies.

    Returns:
        The network.

    Raises:
        UsageError: If the model or the task is unknown, or does not support `num_classes`.
    """
    task = _build_task(config, num_classes, train)
    if model is None:
        model = _build_model(config, task.output_count, precision)
    return Network(model, task)


def _build_task(config: ConfigDict, num_classes: int, train: LabeledImages | None) -> Task:
    factory = get_by_name("task", config.task, TASKS)
    if not is_segmentation(config):
        return factory(num_classes)
    frequencies = np.ones(num_classes) if train is None else compute_class_frequencies(train)
    return factory(num_classes, **config.segmentation, class_frequencies=frequencies)


def _build_model(config: ConfigDict, output_count: int, precision: str) -> nn.Module:
    factory = _get_factory(config, "model", config.model.name, MODELS)
    options = dict(config.model[config.model.name])
    if _has_precision_field(factory):
        options["precision"] = precision
    return factory(num_classes=output_count, **options)


def _has_precision_field(factory: object) -> bool:
    """A plug-in may be a plain function, or a Flax module without that field."""
    if not dataclasses.is_dataclass(factory):
        return False
    return any(field.name == "precision" for field in dataclasses.fields(factory))


def get_data_seed(config: ConfigDict) -> int:
    """Get the seed that determines the data splits.

    Args:
        config: The config.

    Returns:
        `config.data.seed` or, if that is None, `config.seed`.
    """
    return config.seed if config.data.seed is None else config.data.seed


def build_reader_options(config: ConfigDict) -> ReaderOptions:
    """Build the options with which a run reads its data.

    Args:
        config: The config. A `data.reader_version` of None selects the latest version.

    Returns:
        The reader version and the column names of `config.data`.
    """
    section = config.data
    return ReaderOptions(
        version=section.reader_version or LATEST_READER_VERSION,
        path_column=section.path_column,
        label_column=section.label_column,
        group_column=section.group_column,
        split_column=section.split_column,
    )


def load_dataset(config: ConfigDict, source: Source | None) -> Dataset:
    """Load and split the data of a run.

    Args:
        config: The config, for `config.data` and the task.
        source: A source that replaces `config.data.source`, or None.

    Returns:
        The training, validation and test splits.

    Raises:
        UsageError: If there is no source, or it cannot be read or split as configured.
    """
    section = config.data
    if source is None:
        if not section.source:
            raise UsageError(
                "data.source is empty. Specify the images with "
                "--config.data.source=DIRECTORY_OR_CSV."
            )
        source = section.source
    settings = {
        "seed": get_data_seed(config),
        "train_size": section.train_size,
        "validation_fraction": section.validation_fraction,
        "classes": section.classes,
        "image_size": section.image_size,
        "reader_options": build_reader_options(config),
    }
    if is_segmentation(config):
        return load_segmentation_dataset(source, **settings, ignore_label=section.ignore_label)
    return data.load(source, **settings, folds=section.folds, extra=section.extra)
