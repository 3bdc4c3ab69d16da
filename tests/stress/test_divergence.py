"""Every run either reaches a normal accuracy or reports a problem."""

import jax
import pytest

import icnjax
from icnjax.configs.overrides import apply_override
from icnjax.errors import DivergenceError

# Plain training reaches these test accuracies, so a lower one indicates a failure.
MIN_ACCURACY_BY_PRESET = {"digits": 0.93, "icn_small": 0.89}


def train_preset(preset, workdir, seed, tenfold_fields=()):
    config = icnjax.configs.get(preset)
    config.seed = seed
    for field in tenfold_fields:
        apply_override(config, field, str(10 * config[field]))
    try:
        summary = icnjax.train(config, workdir, progress=False)
    except DivergenceError as error:
        summary = {"test_accuracy": 0, "warnings": [str(error)]}
    jax.clear_caches()
    print(preset, seed, *tenfold_fields, f"{summary['test_accuracy']:.4f}", *summary["warnings"])
    return summary


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("preset", MIN_ACCURACY_BY_PRESET)
def test_train_reaches_min_accuracy_with_every_seed(preset, seed, tmp_path):
    summary = train_preset(preset, tmp_path, seed)
    assert summary["test_accuracy"] > MIN_ACCURACY_BY_PRESET[preset]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("field", ["optimizer.learning_rate", "icn.samplers.adam.step_size"])
@pytest.mark.parametrize("preset", MIN_ACCURACY_BY_PRESET)
def test_train_with_tenfold_step_size_reaches_min_accuracy_or_warns(preset, field, seed, tmp_path):
    summary = train_preset(preset, tmp_path, seed, tenfold_fields=[field])
    assert summary["test_accuracy"] > MIN_ACCURACY_BY_PRESET[preset] or summary["warnings"]
