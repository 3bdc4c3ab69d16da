"""Configs and settings as JSON. Code is recorded by its import path, and never imported."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping

import numpy as np
from ml_collections import ConfigDict

from icnjax.configs.plugins import get_builtin_defaults
from icnjax.ops import Operation
from icnjax.samplers.base import NamedSampler
from icnjax.storage.files import JsonObject, JsonValue

type Changes = dict[str, tuple[JsonValue, JsonValue]]
"""The old and the new value of each dotted field that differs."""

_MAX_INLINE_ARRAY_SIZE = 16


class ImportPath(str):
    """The module and the qualified name of a function or a class."""

    def matches_stored_path(self, stored_path: str) -> bool:
        """Check whether a stored import path may refer to the same object.

        Only the last names are compared, because the module name of a file depends on how it was
        imported. Any path within icnjax matches, because those may change between releases.

        Args:
            stored_path: An import path from a run's manifest.

        Returns:
            Whether the paths match.
        """
        if stored_path.startswith("icnjax."):
            return True
        return self.split(".")[-1] == stored_path.split(".")[-1]


def flatten_fields(tree: Mapping[str, JsonValue], prefix: str = "") -> JsonObject:
    """Flatten nested mappings into one dictionary.

    Args:
        tree: Nested mappings, such as the result of `config.to_dict()`.
        prefix: A prefix for every key.

    Returns:
        Each leaf by its dotted path. An empty mapping has no entry.
    """
    fields: JsonObject = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            fields |= flatten_fields(value, f"{prefix}{name}.")
        else:
            fields[f"{prefix}{name}"] = value
    return fields


def serialize_value(value: object) -> JsonValue:
    """Convert a setting to a JSON value that is equal for equal settings, in any process.

    Args:
        value: A config, or any value that a setting may have.

    Returns:
        A JSON value. A sampler or an operation becomes its name and settings, a function or a
        class its `ImportPath`, a dataclass its class and fields, and an array of more than 16
        elements its SHA-256 digest. Any other object becomes the import path of its type.
    """
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, NamedSampler | Operation):
        return {"name": value.name, "settings": serialize_value(value.settings)}
    if isinstance(value, Mapping | ConfigDict):
        return {str(name): serialize_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [serialize_value(item) for item in value]
    if isinstance(value, functools.partial):
        return serialize_value({"function": value.func, "arguments": value.args, **value.keywords})
    if hasattr(value, "__qualname__"):
        return ImportPath(f"{value.__module__}.{value.__qualname__}")
    if dataclasses.is_dataclass(value):
        fields = {
            field.name: getattr(value, field.name)
            for field in dataclasses.fields(value)
            if field.name != "parent"  # a Flax module's link to the module that contains it
        }
        return serialize_value({"class": type(value), **fields})
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.size <= _MAX_INLINE_ARRAY_SIZE:
            return array.tolist()
        return hashlib.sha256(array.tobytes()).hexdigest()
    return serialize_value(type(value))


def deserialize_config(stored_settings: Mapping[str, JsonValue]) -> ConfigDict:
    """Rebuild a config from its stored JSON.

    Args:
        stored_settings: The result of `serialize_value` for a config of this or an earlier
            release.

    Returns:
        A locked config. A field that was added after the config was stored has its default
        value. Plug-in factories remain import paths.
    """
    default_settings = get_builtin_defaults(stored_settings["plugins"])
    default_settings["data"]["reader_version"] = 1  # a config without this field predates version 2
    return ConfigDict(_merge_with_default(stored_settings, default_settings)).lock()


def _merge_with_default(stored_value: JsonValue, default: JsonValue) -> JsonValue:
    """Return `stored_value` with missing keys taken from `default`, and lists as tuples."""
    if isinstance(stored_value, Mapping):
        merged = dict(default or {})
        for name, item in stored_value.items():
            merged[name] = _merge_with_default(item, merged.get(name))
        return merged
    if isinstance(stored_value, list):
        return tuple(stored_value)
    return stored_value


def diff_configs(
    old_config: ConfigDict | Mapping[str, JsonValue],
    new_config: ConfigDict | Mapping[str, JsonValue],
) -> Changes:
    """Compare two configs field by field, in their serialized form.

    Args:
        old_config: A config, or its JSON.
        new_config: Another config, or its JSON.

    Returns:
        The old and the new value of each dotted field that differs, sorted by field. A missing
        field counts as None.
    """
    old_fields = flatten_fields(serialize_value(old_config))
    new_fields = flatten_fields(serialize_value(new_config))
    changes: Changes = {}
    for path in sorted(old_fields.keys() | new_fields.keys()):
        old_value, new_value = old_fields.get(path), new_fields.get(path)
        if old_value != new_value:
            changes[path] = (old_value, new_value)
    return changes
