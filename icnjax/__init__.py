"""Image classifiers that make their own hard examples.

Submodules and functions are imported on first access, so that `icnjax --help` does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from icnjax import (
        cluster,
        configs,
        data,
        devices,
        errors,
        methods,
        models,
        ops,
        samplers,
        tasks,
    )
    from icnjax.api.evaluate import evaluate
    from icnjax.api.export import export
    from icnjax.api.load import load
    from icnjax.api.predict import predict
    from icnjax.api.sample import sample
    from icnjax.api.segment import segment
    from icnjax.api.train import train
    from icnjax.applications.album import Album
    from icnjax.applications.search import search
    from icnjax.applications.sweep import sweep
    from icnjax.reporting.run_report import report

__version__ = "0.1.0"

__all__ = [
    "Album",
    "cluster",
    "configs",
    "data",
    "devices",
    "errors",
    "evaluate",
    "export",
    "load",
    "methods",
    "models",
    "ops",
    "predict",
    "report",
    "sample",
    "samplers",
    "search",
    "segment",
    "sweep",
    "tasks",
    "train",
]

# The module that defines each exported function or class. The other exports are submodules.
_DEFINING_MODULES = {
    "train": "api.train",
    "load": "api.load",
    "evaluate": "api.evaluate",
    "sample": "api.sample",
    "predict": "api.predict",
    "segment": "api.segment",
    "export": "api.export",
    "Album": "applications.album",
    "search": "applications.search",
    "sweep": "applications.sweep",
    "report": "reporting.run_report",
}


def __getattr__(name: str) -> object:
    if name in _DEFINING_MODULES:
        module = importlib.import_module(f"icnjax.{_DEFINING_MODULES[name]}")
        return getattr(module, name)
    if name in __all__:
        return importlib.import_module(f"icnjax.{name}")
    raise AttributeError(f"module 'icnjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
