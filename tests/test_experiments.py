"""`make test` does not run the experiments, so this checks that their imports resolve."""

import ast
import importlib
from pathlib import Path

import pytest

EXPERIMENTS_DIRECTORY = Path(__file__).parents[1] / "experiments"
SCRIPT_PATHS = sorted(EXPERIMENTS_DIRECTORY.rglob("*.py"))


@pytest.mark.parametrize("path", SCRIPT_PATHS, ids=lambda path: path.stem)
def test_experiment_imports_from_icnjax_resolve(path):
    """The scripts are parsed, not imported, because the speed benchmarks need PyTorch."""
    missing_names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "icnjax":
            names = [alias.name for alias in node.names]
            module = importlib.__import__(node.module, fromlist=names)
            missing_names += [name for name in names if not hasattr(module, name)]
    assert missing_names == []
