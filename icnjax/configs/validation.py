"""Validation of a config, before any data is read or any file is written.

The factories of methods, samplers and operations check their own settings, so validation calls
them. The rules here cover the remaining fields. Nothing here may start a JAX backend, because the
command line chooses the number of CPU devices after validation.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from icnjax.checks import check_integer, check_number
from icnjax.configs.overrides import build_unknown_field_error
from icnjax.configs.plugins import get_builtin_defaults
from icnjax.configs.serialization import flatten_fields
from icnjax.data.options import LATEST_READER_VERSION
from icnjax.errors import UsageError, format_list
from icnjax.methods import METHODS
from icnjax.ops import OPERATIONS
from icnjax.samplers import SAMPLERS
from icnjax.storage.files import JsonObject, JsonValue

type _Rule = Callable[[str, JsonValue], None]
"""Takes the dotted path and the value of a field, and raises `UsageError` if that is invalid."""

_MAX_INT32 = 2**31 - 1
_MAX_SEED = 2**32 - 1
_MAX_ROUNDS = 100_000
_MAX_BATCH_SIZE = 65_536
_MAX_FOLDS = 500
_MAX_LAYERS = 500


def _make_integer_rule(minimum: int, maximum: int) -> _Rule:
    return functools.partial(check_integer, minimum=minimum, maximum=maximum)


def _make_choice_rule(*choices: object) -> _Rule:
    def check_choice(path: str, value: object) -> None:
        if value not in choices:
            raise UsageError(f"{path} must be one of {format_list(choices)}, got {value!r}.")

    return check_choice


def _make_integer_list_rule(minimum: int, maximum: int) -> _Rule:
    def check_integer_list(path: str, values: Sequence[object]) -> None:
        if len(values) == 0:
            raise UsageError(f"{path} must have at least one entry, got {values!r}.")
        for index, value in enumerate(values):
            check_integer(f"{path}[{index}]", value, minimum, maximum)

    return check_integer_list


def _check_fold_count(path: str, fold_count: int) -> None:
    if fold_count != 0 and not 2 <= fold_count <= _MAX_FOLDS:
        raise UsageError(f"{path} must be 0 or in [2, {_MAX_FOLDS}], got {fold_count!r}.")


def _check_drop_rounds(path: str, drop_rounds: Sequence[float]) -> None:
    for index, drop_round in enumerate(drop_rounds):
        check_number(f"{path}[{index}]", drop_round, 0, _MAX_ROUNDS)


def _check_layer_count(path: str, layers: Sequence[str]) -> None:
    if not 1 <= len(layers) <= _MAX_LAYERS:
        raise UsageError(f"{path} must have 1 to {_MAX_LAYERS} layers, got {len(layers)}.")


def _check_distinct_names(path: str, names: Sequence[str]) -> None:
    if len(set(names)) != len(names):
        raise UsageError(f"{path} must be a list of distinct names, got {names!r}.")


def _check_nonempty_distinct_names(path: str, names: Sequence[str]) -> None:
    if len(names) == 0:
        raise UsageError(f"{path} must have at least one name, got {names!r}.")
    _check_distinct_names(path, names)


_POSITIVE = functools.partial(check_number, minimum=0, exclude_minimum=True)
_NONNEGATIVE = functools.partial(check_number, minimum=0)
_FRACTION = functools.partial(check_number, minimum=0, maximum=1)
_FRACTION_BELOW_ONE = functools.partial(_FRACTION, exclude_maximum=True)
_POSITIVE_FRACTION = functools.partial(_FRACTION, exclude_minimum=True)
_OPEN_FRACTION = functools.partial(_POSITIVE_FRACTION, exclude_maximum=True)

# These factories import BlackJAX, whose import starts a JAX backend. Validation therefore cannot
# call them, and `_RULES` has their ranges.
_BLACKJAX_SAMPLERS = ("mala", "hmc")

# A rule is not applied to None, which only a flip field or one whose default is None may have.
_RULES: dict[str, _Rule] = {
    "seed": _make_integer_rule(0, _MAX_SEED),
    "rounds": _make_integer_rule(1, _MAX_ROUNDS),
    "precision": _make_choice_rule("auto", "float32", "bfloat16"),
    "data.seed": _make_integer_rule(0, _MAX_SEED),
    "data.train_size": _make_integer_rule(2, 2**31),
    "data.validation_fraction": _FRACTION_BELOW_ONE,
    "data.folds": _check_fold_count,
    "data.image_size": _make_integer_rule(1, 2048),
    "data.ignore_label": _make_integer_rule(-1, 255),
    "data.reader_version": _make_integer_rule(1, LATEST_READER_VERSION),
    "segmentation.weight_power": _FRACTION,
    "train.batch_size": _make_integer_rule(1, _MAX_BATCH_SIZE),
    "train.epochs": _POSITIVE,
    "train.steps": _make_integer_rule(1, _MAX_INT32),
    "train.min_steps": _make_integer_rule(1, _MAX_INT32),
    "train.patience": _make_integer_rule(0, _MAX_ROUNDS),
    "train.max_retries": _make_integer_rule(0, 100),
    "train.checkpoint_seconds": _NONNEGATIVE,
    "optimizer.learning_rate": _POSITIVE,
    "optimizer.momentum": _FRACTION_BELOW_ONE,
    "optimizer.weight_decay": _NONNEGATIVE,
    "optimizer.clip_norm": _NONNEGATIVE,
    "optimizer.warmup_rounds": _NONNEGATIVE,
    "optimizer.cosine_rounds": _make_integer_rule(0, _MAX_ROUNDS),
    "optimizer.drop_rounds": _check_drop_rounds,
    "icn.samplers.mala.step_size": _POSITIVE,
    "icn.samplers.mala.warmup": _make_integer_rule(0, 1_000_000),
    "icn.samplers.mala.acceptance": _OPEN_FRACTION,
    "icn.samplers.hmc.step_size": _POSITIVE,
    "icn.samplers.hmc.warmup": _make_integer_rule(0, 1_000_000),
    "icn.samplers.hmc.acceptance": _OPEN_FRACTION,
    "icn.samplers.hmc.leapfrogs": _make_integer_rule(1, 10_000),
    "scnn.operations": _check_nonempty_distinct_names,
    "augment.operations": _check_distinct_names,
    "negatives.pool_size": _make_integer_rule(1, _MAX_INT32),
    "views.count": _make_integer_rule(1, 256),
    "views.spread": _FRACTION,
    "views.edge": _make_choice_rule("black", "mirror"),
    "search.children": _make_integer_rule(1, 100_000),
    "search.batch_size": _make_integer_rule(1, _MAX_BATCH_SIZE),
    "search.depth": _make_integer_rule(1, 64),
    "search.kernel_sizes": _make_integer_list_rule(1, 15),
    "search.filters": _make_integer_list_rule(1, 4096),
    "search.hidden": _make_integer_rule(1, 65_536),
    "search.learning_rate": _POSITIVE,
    "search.decay": _POSITIVE_FRACTION,
    # `*` stands for any built-in model. An option has the same meaning in all that have it.
    "model.*.cardinality": _make_integer_rule(1, 512),
    "model.*.columns": _make_integer_rule(1, 6),
    "model.*.depth": _make_integer_rule(1, 5000),
    "model.*.drop_path": _FRACTION,
    "model.*.dropout": _FRACTION_BELOW_ONE,
    "model.*.group_width": _make_integer_rule(1, 512),
    "model.*.growth": _make_integer_rule(1, 512),
    "model.*.halvings": _make_integer_rule(0, 11),
    "model.*.hidden": _make_integer_rule(1, 65_536),
    "model.*.layers": _check_layer_count,
    "model.*.repeats": _make_integer_rule(0, 100),
    "model.*.residual_scale": _FRACTION,
    "model.*.single_column": _FRACTION,
    "model.*.stage_layers": _make_integer_list_rule(1, 1000),
    "model.*.stem_stride": _make_integer_rule(1, 8),
    "model.*.stride": _make_choice_rule(1, 2, 4, 8),
    "model.*.survival": _FRACTION,
    "model.*.tuned_stages": _make_integer_rule(0, 100),
    "model.*.units": _make_integer_rule(1, 1000),
    "model.*.widening": _make_integer_rule(0, 4096),
    "model.*.width": functools.partial(_POSITIVE, maximum=64),
    "model.*.widths": _make_integer_list_rule(1, 16_384),
}

# The fields that only one kind of task supports, and the value that disables each in the other.
_SEGMENTATION_ONLY_FIELDS = {"augment.crop": 0, "data.ignore_label": None}
_CLASSIFICATION_ONLY_FIELDS = {"data.folds": 0, "train.balance": False, "views.count": 1}

# The fields of each method's section that `METHOD_BUILDERS` converts to objects.
_BUILDER_FIELDS = {
    "icn": ("sampler", "samplers"),
    "scnn": ("operations",),
    "augment": ("operations",),
    "negatives": ("source", "by_class", "pool_size"),
}

FLIP_FIELDS = ("augment.flip", "views.flip")
"""The fields in which None leaves the choice to a test of the training images."""

_DIGIT_SOURCES = ("digits", "mnist", "svhn")


def validate_config(config: ConfigDict, *, check_unused_names: bool = False) -> None:
    """Check every built-in field of a config, including the sections that its run does not use.

    The names of the selected method, model, sampler and optimizer are checked when they are built.

    Args:
        config: The config. The settings of its plug-ins are not checked.
        check_unused_names: Whether to check the names in the sections of all methods and
            operations, such as `icn.start`, and not only when they are built. A stored run may
            have an invalid name in a section that it does not use, so this is for new runs.

    Raises:
        UsageError: If a field is missing, unknown or out of range, or conflicts with another.
    """
    plugins = config.get("plugins", {})
    settings = config.to_dict()
    default_settings = get_builtin_defaults(plugins)
    fields, default_fields = flatten_fields(settings), flatten_fields(default_settings)
    plugin_names = {name for factories in plugins.values() for name in factories}

    _check_field_paths(fields, default_fields, plugin_names)
    for path, default in default_fields.items():
        _check_field_value(path, fields[path], default)
    if not check_unused_names:
        for name in METHODS.keys() & default_settings.keys():
            _reset_names(settings[name], default_settings[name])
        for name, default_section in default_settings["operations"].items():
            _reset_names(settings["operations"][name], default_section)
    settings["augment"]["flip"] = settings["augment"]["flip"] or False
    _check_method_sections(settings, default_settings)
    _check_operation_sections(settings, default_settings)
    _check_sampler_sections(settings, default_settings)
    _check_task_fields(config)
    _check_digits_are_not_flipped(config)


def _check_field_paths(
    paths: Collection[str], builtin_paths: Collection[str], plugin_names: set[str]
) -> None:
    """Raise if a built-in field is missing, or if a field is neither built in nor a plug-in's."""
    for path in builtin_paths:
        if path not in paths:
            raise UsageError(f"The config lacks {path}. Start from icnjax.configs.get(PRESET).")
    for path in paths:
        if path not in builtin_paths and plugin_names.isdisjoint(path.split(".")):
            raise build_unknown_field_error(path, builtin_paths)


def _check_field_value(path: str, value: JsonValue, default: JsonValue) -> None:
    if value is None:
        if default is not None and path not in FLIP_FIELDS:
            raise UsageError(f"{path} must have a value, got None.")
        return
    match path.split("."):
        case ["model", _, option]:
            rule = _RULES.get(f"model.*.{option}")
        case _:
            rule = _RULES.get(path)
    if rule is not None:
        rule(path, value)


def _reset_names(section: JsonObject, default_section: JsonObject) -> None:
    """Replace the string settings of `section`, except for `edge`, by their defaults."""
    for field, default in default_section.items():
        if isinstance(default, str) and field != "edge":
            section[field] = default


def _check_method_sections(settings: JsonObject, default_settings: JsonObject) -> None:
    """Call the factory of each built-in method that no plug-in replaces."""
    for name, factory in METHODS.items():
        if name not in default_settings:  # it has no settings, or a plug-in replaces it
            continue
        arguments = {
            field: settings[name][field]
            for field in default_settings[name]
            if field not in _BUILDER_FIELDS.get(name, ())
        }
        if name == "negatives":  # a placeholder for the images of `source`, which are not read yet
            arguments["images"] = np.zeros((1, 1, 1, 1), np.uint8)
        factory(**arguments)


def _check_operation_sections(settings: JsonObject, default_settings: JsonObject) -> None:
    """Call the factory of each built-in operation that no plug-in replaces."""
    for name in default_settings["operations"]:
        OPERATIONS[name](**settings["operations"][name])


def _check_sampler_sections(settings: JsonObject, default_settings: JsonObject) -> None:
    """Call the factory of each built-in sampler that no plug-in replaces."""
    for name in default_settings["icn"]["samplers"]:
        if name in _BLACKJAX_SAMPLERS:
            continue
        try:
            SAMPLERS[name](**settings["icn"]["samplers"][name])
        except UsageError as error:  # a sampler does not know the path of its section
            raise UsageError(f"Invalid setting in icn.samplers.{name}: {error}") from None


def _check_task_fields(config: ConfigDict) -> None:
    unsupported_fields: Mapping[str, object] = (
        _CLASSIFICATION_ONLY_FIELDS if is_segmentation(config) else _SEGMENTATION_ONLY_FIELDS
    )
    for path, disabled_value in unsupported_fields.items():
        if config[path] != disabled_value:
            raise UsageError(
                f"With task={config.task}, {path} must be {disabled_value}, got {config[path]!r}."
            )


def _check_digits_are_not_flipped(config: ConfigDict) -> None:
    if config.data.source not in _DIGIT_SOURCES:
        return
    section_names = ["augment", "views"] if "augment" in get_method_names(config) else ["views"]
    for name in section_names:
        if config[name].flip:
            raise UsageError(
                f"data.source={config.data.source} requires {name}.flip=False, because a "
                "mirrored digit is not a valid example of its class."
            )


def is_segmentation(config: ConfigDict) -> bool:
    """Check whether a config describes a segmentation run.

    Args:
        config: The config.

    Returns:
        Whether `config.task` is `segmentation`.
    """
    return config.task == "segmentation"


def get_method_names(config: ConfigDict) -> list[str]:
    """Split `config.method` into the names of its methods.

    Args:
        config: The config.

    Returns:
        The names in order: `["augment", "icn"]` for `augment+icn`.
    """
    return [name.strip() for name in config.method.split("+")]
