"""Fingerprints of users' code, by which a run detects that a custom component has changed.

A fingerprint covers the functions and classes that a component reaches, and the values that they
capture. Of a library it covers only the names of its functions and the values in their closures,
such as the learning rate of an Optax optimizer. It covers no function of icnjax.

A fingerprint is a flat dictionary, and only the paths that two fingerprints share are compared.
A release of icnjax or of a library may therefore add or rename settings and closure variables.
"""

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from icnjax.configs.function_source import BYTECODE_PREFIX, analyze_code, compute_digest
from icnjax.configs.serialization import Changes
from icnjax.methods import Method
from icnjax.ops import Operation
from icnjax.samplers import SAMPLERS
from icnjax.samplers.base import NamedSampler

type Fingerprint = dict[str, str]
"""A number's literal, a name or a digest, for the dotted path of each value that is reached."""
type _Children = Mapping[str, object]

_ICNJAX_DIRECTORY = Path(__file__).parents[1]
_FRAMEWORK_PACKAGES = ("icnjax", "jax", "flax", "optax", "blackjax", "numpy")
_ICNJAX_LABEL = "built-in"
# A larger collection is recorded as one digest, which bounds the size of `run.json`.
_MAX_LISTED_ITEMS = 32
_MAX_DEPTH = 64
_NAMESPACE_TYPES = (ModuleType, argparse.Namespace, SimpleNamespace)
_MUTABLE_TYPES = (list, dict, set, collections.deque)
# Flax adds these fields to every module. They do not change the function that it computes.
_FLAX_FIELDS = ("parent", "name")


def compute_fingerprint(components: Mapping[str, object]) -> Fingerprint:
    """Describe the custom code in components, and the values that it captures.

    The result does not depend on the process, the location of files, comments, docstrings,
    annotations, formatting or the Python version. Strings are recorded only as digests.

    Args:
        components: Methods, models, factories or settings, by the root of their paths.

    Returns:
        The fingerprint.
    """
    fingerprint: Fingerprint = {}
    for path, component in components.items():
        fingerprint.update(_FingerprintBuilder(component).describe(path, component))
    return fingerprint


def diff_fingerprints(stored: Fingerprint, current: Fingerprint) -> Changes:
    """Compare two fingerprints at the paths that both have.

    Args:
        stored: The fingerprint of a run. It is empty if the run predates fingerprints.
        current: The fingerprint of the current components.

    Returns:
        The stored and the current entry of each path that differs.
    """
    return {
        path: (stored[path], entry)
        for path, entry in current.items()
        if path in stored
        and stored[path] != entry
        and _get_bytecode_version(stored[path]) == _get_bytecode_version(entry)
    }


def describe_fingerprint_changes(changes: Changes) -> list[str]:
    """Phrase the differences between two fingerprints for an error message.

    Args:
        changes: The result of `diff_fingerprints`.

    Returns:
        A clause for each path. It has both values, unless they are digests.
    """
    descriptions = []
    for path, (stored_entry, entry) in changes.items():
        if " " not in stored_entry + entry:
            descriptions.append(f"{path} was {stored_entry} and is now {entry}")
        elif entry.startswith(("code ", "class ")):
            descriptions.append(f"the code of {path} has changed")
        else:
            descriptions.append(f"{path} has changed")
    return descriptions


def _get_bytecode_version(entry: str) -> str | None:
    _, prefix, suffix = entry.partition(BYTECODE_PREFIX)
    return suffix.split()[0] if prefix else None


class _FingerprintBuilder:
    """Traverses the objects that one component references."""

    def __init__(self, component: object) -> None:
        # An installed package is a library, unless it is the package of the component itself.
        package = str(getattr(component, "__module__", "")).partition(".")[0]
        is_library = package in _FRAMEWORK_PACKAGES or package in sys.stdlib_module_names
        self._custom_package = None if is_library else package
        self._ancestor_ids: set[int] = set()
        self._visited_definitions: set[object] = set()

    def describe(self, path: str, value: object) -> Iterator[tuple[str, str]]:
        """Yield the entries of `value` and of the objects that it references."""
        if id(value) in self._ancestor_ids or len(self._ancestor_ids) >= _MAX_DEPTH:
            return
        label, children = self._inspect_value(value)
        yield path, label
        if isinstance(value, type) or (isinstance(value, FunctionType) and not value.__closure__):
            if value in self._visited_definitions:
                return
            self._visited_definitions.add(value)
        self._ancestor_ids.add(id(value))
        entries = [
            entry
            for name, child in children.items()
            for entry in self.describe(f"{path}.{name}", child)
        ]
        self._ancestor_ids.remove(id(value))
        if len(children) > _MAX_LISTED_ITEMS and isinstance(value, list | tuple | Mapping):
            yield f"{path}.items", compute_digest(ascii(sorted(entries)))
        else:
            yield from entries

    def _inspect_value(self, value: Any) -> tuple[str, _Children]:
        """Return the entry of `value` itself, and the objects that it references by name."""
        match value:
            case enum.Enum():
                return value.name, {}
            case None | bool():
                return repr(value), {}
            case int() | float() | np.integer() | np.floating():
                return repr(int(value) if float(value).is_integer() else float(value)), {}
            case str() | bytes() | range() | slice() | complex() | np.dtype():
                return f"text {compute_digest(str(value))}", {}
            case PurePath():  # files may move
                return "path", {}
            case np.ndarray() | np.generic() | jax.Array():
                return f"array {_hash_array(value)}", {}
            case Method() | Operation() | NamedSampler():
                return f"component {compute_digest(value.name)}", _get_component_children(value)
            case Mapping() | ConfigDict():
                names = [name for name in value if isinstance(name, str | int | float | tuple)]
                children = {str(name): value[name] for name in names}
                return f"mapping {compute_digest(ascii(sorted(children)))}", children
            case list() | tuple():
                children = {str(index): item for index, item in enumerate(value)}
                return f"sequence of {len(value)}", children
            case set() | frozenset():
                items = sorted(self._inspect_value(item)[0] for item in value)
                return f"set {compute_digest(ascii(items))}", {}
            case functools.partial():
                return "partial", {
                    "func": value.func,
                    "args": value.args,
                    "keywords": value.keywords,
                }
            case MethodType():
                return "method", {"func": value.__func__, "self": value.__self__}
            case property():
                return "property", {"fget": value.fget}
            case ModuleType():
                return "module", {}
            case type():
                return self._inspect_class(value)
            case FunctionType() if self._is_custom_function(value):
                return self._inspect_custom_function(value)
        attributes = getattr(value, "__dict__", {})
        if isinstance(value, staticmethod | classmethod) or "__wrapped__" in attributes:
            # A decorator such as `jax.jit`. `jax.custom_vjp` also holds derivative rules.
            label, wrapped_children = self._inspect_value(value.__wrapped__)
            rules = {name: attributes[name] for name in ("fwd", "bwd", "jvp") if name in attributes}
            return label, {**wrapped_children, **rules}
        if isinstance(value, FunctionType):
            return _inspect_library_function(value)
        return self._inspect_instance(value)

    def _is_custom(self, module_name: str | None, file_name: str | None) -> bool:
        if str(module_name).partition(".")[0] == self._custom_package:
            return file_name is None or not _is_icnjax_file(file_name)
        return file_name is not None and not _is_library_file(file_name)

    def _is_custom_function(self, function: FunctionType) -> bool:
        # `functools.wraps` replaces `__module__`, but not the function's globals.
        return self._is_custom(function.__globals__.get("__name__"), function.__code__.co_filename)

    def _is_custom_module(self, name: str) -> bool:
        module = sys.modules.get(name)
        if module is None or name == "__main__":  # a notebook's module has no file
            return name.partition(".")[0] not in ("jaxlib", *sys.stdlib_module_names)
        return self._is_custom(name, getattr(module, "__file__", None))

    def _inspect_custom_function(self, function: FunctionType) -> tuple[str, _Children]:
        source = analyze_code(function.__code__)
        variables = collections.ChainMap(_get_closure_values(function), function.__globals__)
        children: dict[str, object] = {
            name: parameter.default
            for name, parameter in inspect.signature(
                function, follow_wrapped=False
            ).parameters.items()
            if parameter.default is not parameter.empty
        }
        for name, *attribute_names in source.references:
            if name not in variables or name.startswith("__") or name in source.rebound_names:
                continue
            value = variables[name]
            if name in source.mutated_names and isinstance(value, _MUTABLE_TYPES):
                continue  # a log or a cache, whose content is not a setting
            path, value = self._follow_attributes(name, value, attribute_names)
            children[path] = value
        return f"code {source.digest}", children

    def _follow_attributes(
        self, path: str, value: Any, attribute_names: list[str]
    ) -> tuple[str, object]:
        """Select the member of a namespace that is read, so that the other members may change."""
        for name in attribute_names:
            if isinstance(value, ModuleType) and not self._is_custom_module(value.__name__):
                break
            if isinstance(value, _NAMESPACE_TYPES) and hasattr(value, name):
                value = getattr(value, name)
            elif isinstance(value, Mapping | ConfigDict) and name in value:
                value = value[name]
            else:
                break
            path = f"{path}.{name}"
        return path, value

    def _inspect_class(self, cls: type) -> tuple[str, _Children]:
        if not self._is_custom_module(cls.__module__):
            return _ICNJAX_LABEL if cls.__module__.startswith("icnjax.") else cls.__name__, {}
        members: dict[str, object] = {}
        for base in reversed(cls.__mro__):
            if self._is_custom_module(base.__module__):
                members |= {
                    name: getattr(member, "wrapped", member)  # Flax wraps each property
                    for name, member in vars(base).items()
                    if _is_declared_member(base, name)
                }
        return f"class {compute_digest(ascii(sorted(members)))}", members

    def _inspect_instance(self, value: Any) -> tuple[str, _Children]:
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            if "parent" in names:
                names = [name for name in names if name not in _FLAX_FIELDS]
            attributes = {name: getattr(value, name, None) for name in names}
        elif self._is_custom_module(type(value).__module__):
            attributes = getattr(value, "__dict__", {})
        else:  # the state of a library's object, such as a logger, is not a setting
            return str(getattr(value, "__name__", "object")), {}
        return "instance", {"class": type(value), **attributes}


def _is_declared_member(cls: type, name: str) -> bool:
    """Exclude the class attributes that Python, `dataclasses`, `typing` and Flax generate."""
    if name in ("__init__", "__post_init__"):
        return not dataclasses.is_dataclass(cls) or name == "__post_init__"
    if name.startswith("_") and name != "__call__":
        if name.startswith("__") or name in ("_replace", "_asdict"):
            return False
        member = vars(cls)[name]
        function = member.__func__ if isinstance(member, staticmethod) else member
        return isinstance(function, FunctionType) and function.__module__ == cls.__module__
    return name not in ("scope", *_FLAX_FIELDS)


def _get_component_children(component: Method | Operation | NamedSampler) -> _Children:
    """Return the hooks and the settings of a component, each under a name of its own."""
    if isinstance(component, NamedSampler):
        children: dict[str, object] = {"kernel": component.build_kernel}
        kernel = component.build_kernel
        if component.name in SAMPLERS:
            children = {}
        elif isinstance(kernel, FunctionType) and _is_icnjax_function(kernel):
            # `from_optax` and `from_blackjax` hold their arguments only in a closure.
            children = _get_closure_values(kernel)
    else:
        hooks = component._asdict().items()
        children = {name: hook for name, hook in hooks if callable(hook) or hook is None}
    if isinstance(component, Method):
        chained_methods = _find_chained_methods(component.init)
        if chained_methods:
            return children | {method.name: method for method in chained_methods}
    for name, setting in component.settings.items():
        if (component.name, name) != ("icn", "slots"):  # it changes no result
            children[f"settings.{name}"] = setting
    return children


def _find_chained_methods(hook: object) -> tuple[Method, ...]:
    """Return the arguments of `methods.chain`, if `hook` is one of the closures that it made."""
    if not isinstance(hook, FunctionType) or not _is_icnjax_function(hook):
        return ()
    for value in _get_closure_values(hook).values():
        if isinstance(value, tuple) and value and all(isinstance(item, Method) for item in value):
            return value
        if value is not hook and (chained_methods := _find_chained_methods(value)):
            return chained_methods
    return ()


def _inspect_library_function(function: FunctionType) -> tuple[str, _Children]:
    if _is_icnjax_function(function):
        return _ICNJAX_LABEL, {}
    factory_name, separator, _ = function.__qualname__.partition(".<locals>.")
    if not separator:
        return function.__name__, {}
    return factory_name, _get_closure_values(function)


def _get_closure_values(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is unassigned
            values[name] = cell.cell_contents
    return values


def _hash_array(array: Any) -> str:
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.ascontiguousarray(array)
    if array.dtype.hasobject:
        return compute_digest(str(array.tolist()))
    content_digest = hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()
    return compute_digest(f"{array.shape}{content_digest}")


def _is_icnjax_function(function: FunctionType) -> bool:
    return _is_icnjax_file(function.__code__.co_filename)


def _is_icnjax_file(file_name: str) -> bool:
    return Path(file_name).is_relative_to(_ICNJAX_DIRECTORY)


@functools.cache
def _is_library_file(file_name: str) -> bool:
    path = Path(file_name)
    return (
        file_name.startswith("<frozen ")
        or _is_icnjax_file(file_name)
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    )
