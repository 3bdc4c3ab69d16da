import math

import pytest

import icnjax
from icnjax import configs
from icnjax.configs import validation
from icnjax.configs.overrides import apply_override
from icnjax.configs.serialization import flatten_fields
from icnjax.configs.validation import validate_config
from icnjax.errors import UsageError


def test_validate_config_bounds_every_numeric_field():
    """A new numeric field needs a rule, or a range check in its factory."""
    config = configs.defaults()
    accepted_paths = set()
    for path, default in flatten_fields(config.to_dict()).items():
        section_path, _, name = path.rpartition(".")
        section = config[section_path] if section_path else config
        invalid_value = {int: -2, float: -math.inf}.get(section.get_type(name))
        # Many models share an option, and one rule covers them all.
        if invalid_value is None or path.startswith("model."):
            continue
        section[name] = invalid_value
        try:
            validate_config(config)
        except UsageError as error:
            assert section_path in str(error)
            assert name in str(error)
        else:
            accepted_paths.add(path)
        section[name] = default
    assert accepted_paths == set()


def test_rules_match_config_fields():
    """A rule for a misspelled or removed field would never be applied."""
    config = configs.defaults()
    paths = set(flatten_fields(config.to_dict()))
    model_options = {
        f"model.*.{option}": default
        for name in icnjax.models.MODELS
        for option, default in config.model[name].items()
    }
    assert set(validation._RULES) <= paths | set(model_options)
    unchecked_options = {
        path
        for path, default in model_options.items()
        if not isinstance(default, bool | str) and path not in validation._RULES
    }
    assert unchecked_options == {"model.*.gate_bias"}


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("model.vgg.dropout=1", r"model\.vgg\.dropout must be a number in \[0, 1\), got 1\.0"),
        ("model.mlp.widths=4,0", r"model\.mlp\.widths\[1\] must be an integer in \[1, 16,384\]"),
        ("model.mlp.widths=()", r"model\.mlp\.widths must have at least one entry"),
        ("model.unet.stride=3", r"model\.unet\.stride must be one of 1, 2, 4, 8, got 3"),
        ("data.folds=1", r"data\.folds must be 0 or in \[2, 500\], got 1"),
        ("scnn.operations=()", r"scnn\.operations must have at least one name"),
        ("augment.operations=affine,affine", "must be a list of distinct names"),
        ("augment.edge=wrap", r"augment\.edge"),
        ("scnn.edge=wrap", r"scnn\.edge"),
        ("icn.samplers.hmc.acceptance=2", r"icn\.samplers\.hmc.*acceptance must be"),
        ("icn.samplers.adam.beta1=1", r"icn\.samplers\.adam.*beta1 must be"),
        ("operations.stroke.width=2", r"operations\.stroke.*width must be"),
        ("icn.alpha=none", r"icn\.alpha must have a value"),
    ],
)
def test_validate_config_names_invalid_field(override, expected_message):
    config = configs.defaults()
    apply_override(config, *override.split("="))
    with pytest.raises(UsageError, match=expected_message):
        validate_config(config)


def test_validate_config_starts_no_backend_and_does_not_import_blackjax(run_python):
    script = """
import sys, jax, icnjax
from icnjax.configs.validation import validate_config

config = icnjax.configs.defaults()
config.icn.sampler = "hmc"
config.icn.samplers.hmc.leapfrogs = 5
validate_config(config)
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
print(jax.device_count(), "blackjax" in sys.modules)
"""
    assert run_python("-c", script) == "3 False\n"


def test_train_rejects_misspelled_field(tmp_path):
    config = configs.get("digits")
    with pytest.raises(AttributeError):
        config.icn.alhpa = 0.5
    config.unlock().icn.alhpa = 0.5
    with pytest.raises(UsageError, match=r"Did you mean icn\.alpha"):
        icnjax.train(config, tmp_path)
