"""Presets and config files. A config is a locked `ml_collections.ConfigDict`."""

import importlib
import importlib.util
import pkgutil
import sys
import traceback
from pathlib import Path
from types import ModuleType

from ml_collections import ConfigDict

from icnjax.configs import presets
from icnjax.configs.default_config import defaults
from icnjax.configs.plugins import plug_in
from icnjax.errors import UsageError, build_unknown_name_error

__all__ = ["defaults", "get", "plug_in"]


def import_preset_modules() -> dict[str, ModuleType]:
    """Import every module of `icnjax.configs.presets`.

    Returns:
        The modules by preset name, in alphabetical order. Each has a `get_config` function.
    """
    names = [module.name for module in pkgutil.iter_modules(presets.__path__)]
    return {name: importlib.import_module(f"{presets.__name__}.{name}") for name in names}


def get(name: str | Path) -> ConfigDict:
    """Build a new config from a preset or a config file.

    Args:
        name: The name of a preset, or the path of a `.py` file that defines `get_config()`.
            The file is executed.

    Returns:
        A locked config, which the caller may modify.

    Raises:
        UsageError: If the preset is unknown, or if the file is missing, raises an exception or
            does not return a `ConfigDict`.
    """
    if str(name).endswith(".py"):
        return _load_config_file(Path(name).expanduser())
    modules = import_preset_modules()
    if name not in modules:
        raise build_unknown_name_error("preset", name, [*modules, "FILE.py"])
    return modules[str(name)].get_config()


def _load_config_file(path: Path) -> ConfigDict:
    spec = importlib.util.spec_from_file_location(f"config_file.{path.stem}", path)
    if not path.is_file() or spec is None:
        raise UsageError(f"The config file {path} does not exist.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses, and so Flax modules, look their module up
    try:
        # The bytecode cache would miss an edit that keeps the file's size, within one second.
        exec(compile(path.read_bytes(), str(spec.origin), "exec", dont_inherit=True), vars(module))
        config = module.get_config()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == spec.origin]
        location = f"{path}, line {line_numbers[-1]}" if line_numbers else str(path)
        raise UsageError(f"{location}: {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict):
        raise UsageError(f"get_config() in {path} must return a ConfigDict, got {config!r}.")
    return config.lock()
