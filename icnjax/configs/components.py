"""Records of the `method=` and `model=` arguments of `icnjax.train`, and their comparison.

A record holds names and settings. It holds no path of an icnjax function, so that a function can
be renamed or moved without making a stored run unresumable.
"""

import dataclasses
from collections.abc import Mapping

import flax.linen as nn

from icnjax.configs.serialization import Changes, ImportPath, serialize_value
from icnjax.methods import Method
from icnjax.storage.files import JsonObject, JsonValue

# Flax adds these fields to every module. They do not change the function that it computes.
_FLAX_FIELDS = ("parent", "name")


def serialize_method(method: Method) -> JsonObject:
    """Build the record of a `method=` argument.

    Args:
        method: The method.

    Returns:
        Its `name` and its `settings`, as JSON values.
    """
    return {"name": method.name, "settings": serialize_value(method.settings)}


def serialize_model(model: nn.Module) -> JsonObject:
    """Build the record of a `model=` argument.

    Args:
        model: The Flax module.

    Returns:
        Its fields as JSON values, and under `class` its class name, for use in messages.
    """
    record: JsonObject = {"class": type(model).__qualname__}
    for field in dataclasses.fields(model):
        if field.name not in _FLAX_FIELDS:
            record[field.name] = serialize_value(getattr(model, field.name))
    return record


def diff_methods(record: Mapping[str, JsonValue] | None, method: Method | None) -> Changes:
    """Compare the record of a run's `method=` argument with a method.

    Only the name and the settings are compared, although a record in format 1 may also list the
    import paths of hooks. The `slots` of `icn` are not compared, because they change no result.

    Args:
        record: The stored record, or None if the run had no `method=` argument.
        method: The current argument, or None.

    Returns:
        The stored and the current value of each dotted setting that differs.
    """
    stored_name = None if record is None else record["name"]
    name = None if method is None else method.name
    if stored_name != name:
        return {"method": (stored_name, name)}
    if record is None or method is None:
        return {}
    changes = _diff_values("method", record.get("settings", {}), serialize_value(method.settings))
    return {path: values for path, values in changes.items() if not _is_icn_slots(path, method)}


def _is_icn_slots(path: str, method: Method) -> bool:
    """Check whether `path` is the `slots` setting of `icn`, on its own or within a chain."""
    return path.endswith(".icn.slots") or (method.name == "icn" and path == "method.slots")


def diff_models(record: Mapping[str, JsonValue] | None, model: nn.Module | None) -> Changes:
    """Compare the record of a run's `model=` argument with the fields of a model.

    The class name is not compared, so that the class may be renamed.

    Args:
        record: The stored record, or None if the run had no `model=` argument.
        model: The current argument, or None.

    Returns:
        The stored and the current value of each dotted field that differs.
    """
    if record is None and model is None:
        return {}
    if record is None or model is None:
        stored_class_name = None if record is None else record["class"]
        class_name = None if model is None else type(model).__qualname__
        return {"model": (stored_class_name, class_name)}
    fields = serialize_model(model)
    del fields["class"]
    return _diff_values("model", record, fields)


def _diff_values(path: str, stored: object, current: object) -> Changes:
    """Compare two serialized values recursively. `path` is their dotted name."""
    if _is_component(current) and not _is_component(stored):
        # Format 1 allows a sampler or an operation to be stored as import paths, with no settings.
        return {}
    if isinstance(current, ImportPath):
        is_equal = isinstance(stored, str) and current.matches_stored_path(stored)
        return {} if is_equal else {path: (stored, str(current))}
    if isinstance(stored, dict) and isinstance(current, dict):
        return _diff_mappings(path, stored, current)
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        for stored_item, current_item in zip(stored, current, strict=True):
            if _diff_values(path, stored_item, current_item):
                return {path: (stored, current)}
        return {}
    return {} if stored == current else {path: (stored, current)}


def _diff_mappings(path: str, stored: JsonObject, current: JsonObject) -> Changes:
    changes: Changes = {}
    for name, value in current.items():
        if name == "operations" and isinstance(value, dict):
            # Operations are applied in order, and a record that has none may omit the field.
            stored_operations = stored.get(name, {})
            if isinstance(stored_operations, dict) and list(stored_operations) != list(value):
                changes[f"{path}.{name}"] = (list(stored_operations), list(value))
                continue
        if name in stored:  # a setting that the record lacks was added by a later release
            changes |= _diff_values(f"{path}.{name}", stored[name], value)
    return changes


def _is_component(value: object) -> bool:
    """Check whether `value` is a serialized sampler or operation."""
    return isinstance(value, dict) and value.keys() == {"name", "settings"}
