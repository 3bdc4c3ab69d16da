"""A package imports only from the layers below it."""

import ast
from pathlib import Path

import icnjax

LAYERS_TOP_TO_BOTTOM = [
    "__main__",
    "cli",
    "applications",
    "api",
    "pipeline",
    "configs",
    "reporting",
    "training",
    "inference",
    "evaluation",
    "methods",
    "tasks",
    "samplers",
    "models",
    "data",
    "ops",
    "storage",
    "progress",
    "cluster",
    "devices",
    "memory",
    "signals",
    "checks",
    "errors",
]
PACKAGE_DIRECTORY = Path(icnjax.__file__).parent


def find_imported_layers(path):
    module_names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            module_names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            module_names += [alias.name for alias in node.names]
    return {name.split(".")[1] for name in module_names if name.startswith("icnjax.")}


def test_modules_import_only_lower_layers():
    for path in set(PACKAGE_DIRECTORY.rglob("*.py")) - {PACKAGE_DIRECTORY / "__init__.py"}:
        layer = path.relative_to(PACKAGE_DIRECTORY).parts[0].removesuffix(".py")
        allowed_layers = LAYERS_TOP_TO_BOTTOM[LAYERS_TOP_TO_BOTTOM.index(layer) :]
        assert find_imported_layers(path) <= set(allowed_layers), path


def test_pmap_is_called_only_in_devices_module():
    paths = [path for path in PACKAGE_DIRECTORY.rglob("*.py") if "jax.pmap(" in path.read_text()]
    assert [path.name for path in paths] == ["devices.py"]
