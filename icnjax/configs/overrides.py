"""Setting a config field from text, as `--config.FIELD=VALUE` does."""

import contextlib
import difflib
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ml_collections import ConfigDict

from icnjax.configs.serialization import flatten_fields
from icnjax.errors import UsageError

_BOOLEAN_VALUES = {"true": True, "1": True, "false": False, "0": False}
_MAX_SUGGESTIONS = 4

type _Scalar = int | float | str


def build_unknown_field_error(path: str, known_paths: Iterable[str]) -> UsageError:
    """Build the error for a field that the config does not have.

    Args:
        path: The dotted path that the user gave.
        known_paths: The dotted paths of all fields.

    Returns:
        An error that suggests the fields whose paths contain `path`, shallowest first, or else
        the field with the most similar path.
    """
    known_paths = list(known_paths)
    suggestions = [known_path for known_path in known_paths if f".{path}." in f".{known_path}."]
    suggestions.sort(key=lambda suggestion: suggestion.count("."))
    if not suggestions:
        suggestions = difflib.get_close_matches(path, known_paths, n=1)
    message = f"The config has no field {path!r}."
    if suggestions:
        message += f" Did you mean {' or '.join(suggestions[:_MAX_SUGGESTIONS])}?"
    return UsageError(message)


def _parse_boolean(text: str) -> bool:
    return _BOOLEAN_VALUES[text.lower()]


def _parse_integer(text: str) -> int:
    """Parse an integer, which may be written as a float such as `1e3`."""
    with contextlib.suppress(ValueError):
        return int(text)
    number = float(text)
    if not number.is_integer():
        raise ValueError(text)
    return int(number)


def _parse_scalar(text: str) -> _Scalar:
    """Parse a number only if it round-trips, so that a class named `007` stays a string."""
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            if str(number_type(text)) == text:
                return number_type(text)
    return text.strip("'\"")


def _parse_list(text: str) -> list[_Scalar]:
    """Parse comma-separated values, with optional parentheses or brackets around them."""
    items = [item.strip() for item in text.strip("()[] ").split(",")]
    return [_parse_scalar(item) for item in items if item]


def _parse_tuple(text: str) -> tuple[_Scalar, ...]:
    return tuple(_parse_list(text))


class _Parser(NamedTuple):
    """A parsing function, and the description of its valid input for an error message."""

    description: str
    parse: Callable[[str], object]


_PARSERS: dict[type, _Parser] = {
    bool: _Parser("true or false", _parse_boolean),
    int: _Parser("an integer", _parse_integer),
    float: _Parser("a number", float),
    str: _Parser("a string", str),
    tuple: _Parser("a list", _parse_tuple),
    list: _Parser("a list", _parse_list),
}
# A plug-in's setting may be None, and so accept any scalar, or an object, and accept none.
_DEFAULT_PARSER = _Parser("set in a config file", _parse_scalar)


def apply_override(config: ConfigDict, path: str, text: str) -> None:
    """Set one field of a config from its text form.

    Args:
        config: The config, which is modified in place.
        path: The dotted path of the field, such as `icn.alpha`.
        text: The value, which is parsed according to the type of the field. `none`, in any
            letter case, means None unless the field is a string.

    Raises:
        UsageError: If there is no such field, or `text` is not valid for its type.
    """
    fields = flatten_fields(config.to_dict())
    if path not in fields:
        raise build_unknown_field_error(path, fields)
    section_path, _, name = path.rpartition(".")
    section = config[section_path] if section_path else config
    field_type = section.get_type(name)
    parser = _PARSERS.get(field_type, _DEFAULT_PARSER)
    is_none = text.lower() == "none" and field_type is not str
    try:
        section[name] = None if is_none else parser.parse(text)
    except ValueError, KeyError, TypeError:
        raise UsageError(f"{path} must be {parser.description}, got {text!r}.") from None
