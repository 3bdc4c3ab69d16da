"""The named configs of a sweep, built from its command-line arguments."""

import copy
import itertools
import math
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from icnjax import configs
from icnjax.configs.overrides import apply_override
from icnjax.errors import UsageError

_MAX_CONFIGS = 10_000
# The name ends at the first colon, unless an equals sign precedes that.
_NAMED_VARIANT_PATTERN = re.compile(r"(?P<name>[^=:]*):(?P<overrides>.*)", re.DOTALL)
# A value ends at the first comma that is outside parentheses and brackets.
_AXIS_VALUE_PATTERN = re.compile(r"(?:\(.*?\)|\[.*?\]|[^,])+")

type Override = tuple[str, str]
"""The dotted path of a field, and its value as text."""


class _Variant(NamedTuple):
    """One value of a sweep axis: a part of the config's name, and the overrides that it applies."""

    name: str
    overrides: Sequence[Override]


def expand_variants(
    presets: Sequence[str],
    overrides: Sequence[Override] = (),
    variants: Sequence[str] = (),
    axes: Sequence[str] = (),
) -> dict[str, ConfigDict]:
    """Build the Cartesian product of presets, variants and the values of each axis.

    Args:
        presets: Names of presets, or paths of config files.
        overrides: The overrides that apply to every config, before the others.
        variants: Texts of the form `NAME: FIELD=VALUE ...`. The name is optional.
        axes: Texts of the form `FIELD=A,B,...`. A value that is a list is written in brackets.

    Returns:
        The configs by name. A name lists the config's variant and axis values, after the name
        of its preset if there are several presets or nothing else varies.

    Raises:
        UsageError: If a text is malformed, an override is invalid or sets `seed`, two configs
            have the same name, or the number of configs is not in [1, 10,000].
    """
    parsed_axes = []
    if variants:
        parsed_axes.append([_parse_variant(text) for text in variants])
    parsed_axes += [_parse_axis(text) for text in axes]
    config_count = len(presets) * math.prod(len(axis) for axis in parsed_axes)
    if not 1 <= config_count <= _MAX_CONFIGS:
        raise UsageError(f"A sweep must have 1 to {_MAX_CONFIGS:,} configs, got {config_count:,}.")

    configs_by_name: dict[str, ConfigDict] = {}
    for preset in presets:
        base_config = configs.get(preset)
        name_prefix = [Path(preset).stem] if len(presets) > 1 or not parsed_axes else []
        for combination in itertools.product(*parsed_axes):
            name = " ".join([*name_prefix, *(variant.name for variant in combination)])
            if name in configs_by_name:
                raise UsageError(f"Two configs of the sweep are named {name!r}.")
            config = copy.deepcopy(base_config)
            _apply_sweep_overrides(config, overrides)
            for variant in combination:
                _apply_sweep_overrides(config, variant.overrides)
            configs_by_name[name] = config
    return configs_by_name


def _apply_sweep_overrides(config: ConfigDict, overrides: Sequence[Override]) -> None:
    for path, text in overrides:
        if path == "seed":
            raise UsageError("A sweep sets the seed of each run. List the seeds with --seeds.")
        apply_override(config, path, text)


def _parse_override(text: str) -> Override:
    """Parse `FIELD=VALUE`, where the field may have the prefix `--config.`."""
    path, separator, value = text.partition("=")
    if not separator:
        raise UsageError(f"An override must have the form FIELD=VALUE, got {text!r}.")
    return path.strip().removeprefix("--").removeprefix("config."), value.strip()


def _parse_variant(text: str) -> _Variant:
    """Parse `NAME: FIELD=VALUE ...`. Without a name, the text itself is the name."""
    match = _NAMED_VARIANT_PATTERN.fullmatch(text)
    name = match["name"] if match else text
    overrides_text = match["overrides"] if match else text
    try:
        words = shlex.split(overrides_text.replace("\\", "\\\\"))  # a backslash is literal
    except ValueError as error:
        raise UsageError(f"Cannot parse the variant {text!r}: {error}.") from None
    return _Variant(name=name.strip(), overrides=[_parse_override(word) for word in words])


def _parse_axis(text: str) -> list[_Variant]:
    """Parse `FIELD=A,B,...` into one variant per value."""
    path, values_text = _parse_override(text)
    values = [value.strip() for value in _AXIS_VALUE_PATTERN.findall(values_text)]
    return [
        _Variant(name=f"{path}={value}", overrides=[(path, value)]) for value in values if value
    ]
