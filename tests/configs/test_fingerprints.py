import importlib.util
import itertools
import json
import sys

import optax
import pytest
import stored_cases

from icnjax import methods, models, samplers
from icnjax.configs.fingerprints import compute_fingerprint, diff_fingerprints

SOURCE = """
import argparse, functools, logging
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np
from icnjax import methods, ops

SCALE = 2.0
OPTIONS = argparse.Namespace(offset=1, rounds=3)
LOGGER, CALLS = logging.getLogger(), []

@jax.jit
def compute_penalty(logits, power=2):
    return SCALE * jnp.mean(logits**power) + OPTIONS.offset

def build_method(weight, table):
    def adjust_loss(key, state, context, loss, logits, batch):
        LOGGER.debug("traced")
        CALLS.append(1)
        return loss + weight * compute_penalty(logits + table), state
    return methods.Method("penalty", adjust_loss=adjust_loss)

class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.relu(nn.Dense(8)(self._scale(x)))

    def _scale(self, x):
        return x * self.gain

    @property
    def gain(self):
        return 3

class Model(nn.Module):
    activation: object = nn.tanh

    @nn.compact
    def __call__(self, images, *, train):
        return self.activation(Block()(images))

shift, tilt = (lambda points, amounts: points + amounts), (lambda points, amounts: points * 7)
augment = methods.augment(operations={"shift": ops.Operation((), move=shift)})
COMPONENTS = {
    "method": methods.chain(augment, build_method(0.1, np.arange(100))),
    "model": Model(),
    "factory": functools.partial(build_method, table=5),
}
"""


@pytest.fixture
def fingerprint_source(tmp_path, monkeypatch):
    """Executes a source under a new module name, and returns the fingerprint of its components."""
    counter = itertools.count()

    def fingerprint(source):
        path = tmp_path / f"module{next(counter)}.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return json.loads(json.dumps(compute_fingerprint(module.COMPONENTS)))

    return fingerprint


@pytest.mark.parametrize(
    ("old", "new", "expected_suffix"),
    [
        ("loss + weight", "loss - weight", "penalty.adjust_loss"),
        ("build_method(0.1", "build_method(0.2", "adjust_loss.weight"),
        ("arange(100)", "arange(1, 101)", "adjust_loss.table"),
        ("jnp.mean", "jnp.sum", "compute_penalty"),
        ("power=2", "power=4", "compute_penalty.power"),
        ("SCALE = 2.0", "SCALE = 3.0", "SCALE"),
        ("offset=1", "offset=2", "OPTIONS.offset"),
        ("nn.relu", "nn.gelu", "Block.__call__"),
        ("x * self", "x / self", "Block._scale"),
        ("return 3", "return 4", "Block.gain.fget"),
        ("Model(),", "Model(nn.relu),", "model.activation"),
        ("points + amounts", "points - amounts", "shift.move"),
        ("table=5", "table=6", "factory.keywords.table"),
    ],
)
def test_diff_fingerprints_detects_change(fingerprint_source, old, new, expected_suffix):
    changed_source = SOURCE.replace(old, new)
    changes = diff_fingerprints(fingerprint_source(SOURCE), fingerprint_source(changed_source))
    assert next(iter(changes)).endswith(expected_suffix)


def test_compute_fingerprint_ignores_formatting_and_unused_values(fingerprint_source):
    replacements = {
        "SCALE = 2.0": "# A comment.\n\n\nSCALE = 2",
        "logits, power=2):": 'logits: jax.Array,\n power=2) -> float:\n    """A docstring."""',
        "loss + weight": "(\n loss) + weight",
        '"traced"': "'traced'",
        "rounds=3": "rounds=4",
        "getLogger(), []": "getLogger('other'), [1]",
        "points * 7": "points * 8",
    }
    source = SOURCE
    for old, new in replacements.items():
        assert old in source
        source = source.replace(old, new)
    assert fingerprint_source(source) == fingerprint_source(SOURCE)


def test_compute_fingerprint_matches_recorded_digest():
    """Runs store this digest, so no release and no Python version may change it."""

    def scale(values, factor=2):
        return [f"{value * factor:.1f}" for value in values if value is not None]

    assert compute_fingerprint({"scale": scale}) == {
        "scale": "code a003630bd5bf7a06",
        "scale.factor": "2",
    }


def test_diff_fingerprints_compares_function_without_source():
    def fingerprint(expression):
        return compute_fingerprint({"hook": eval(compile(expression, "<generated>", "eval"))})

    stored = fingerprint("lambda loss: loss * 2.5")
    assert not diff_fingerprints(stored, fingerprint("lambda loss: loss*2.5"))
    assert diff_fingerprints(stored, fingerprint("lambda loss: loss * 3.5"))
    other_version = {"hook": stored["hook"].replace(sys.implementation.cache_tag, "cpython-399")}
    assert not diff_fingerprints(other_version, stored)


@pytest.mark.parametrize(
    ("optimizer", "is_changed"),
    [
        (optax.lion(0.05), False),
        (optax.lion(0.5), True),
        (optax.lion(0.05, b1=0.8), True),
        (optax.adamw(0.05), True),
        (optax.lion(optax.constant_schedule(0.05)), True),
    ],
)
def test_diff_fingerprints_reads_optax_closures(optimizer, is_changed):
    def fingerprint(optimizer):
        return compute_fingerprint({"method": methods.icn(sampler=samplers.from_optax(optimizer))})

    changes = diff_fingerprints(fingerprint(optax.lion(0.05)), fingerprint(optimizer))
    assert bool(changes) == is_changed


def test_compute_fingerprint_covers_only_settings_of_builtin_components():
    factories = [factory for name, factory in methods.METHODS.items() if name != "negatives"]
    method = methods.chain(stored_cases.make_negatives(), *(factory() for factory in factories))
    fingerprint = compute_fingerprint({"method": method})
    for path, entry in fingerprint.items():
        assert ".settings." in path or entry.startswith(("built-in", "component")), path
    assert "method.icn.settings.slots" not in fingerprint
    for name in models.MODELS:
        fingerprint |= compute_fingerprint({name: models.create(name, num_classes=2)})
    assert not [entry for entry in fingerprint.values() if entry.startswith(("code", "class"))]
