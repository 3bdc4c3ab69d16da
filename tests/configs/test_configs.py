import json
from pathlib import Path

import numpy as np
import pytest

from icnjax import configs, methods
from icnjax.configs.overrides import apply_override
from icnjax.configs.serialization import deserialize_config, diff_configs, serialize_value
from icnjax.configs.validation import validate_config
from icnjax.errors import UsageError
from icnjax.pipeline.builders import build_method, build_network, load_dataset
from icnjax.pipeline.trainer_builder import build_trainer

FLIPPING_PRESET_PREFIXES = (
    "icn_cifar",
    "cifar",
    "fashion_small",
    "fashion_tuned",
    "facade_paper",
    "zoo",
)


def make_placeholder_arrays(config):
    if config.task == "segmentation":
        return {"images": np.zeros((20, 8, 8, 3)), "labels": np.arange(1280).reshape(20, 8, 8) % 2}
    image_count = config.data.train_size or 2000
    return {
        "images": np.zeros((image_count, 8, 8, 3), np.uint8),
        "labels": np.arange(image_count) % 2,
    }


@pytest.mark.parametrize("name", configs.import_preset_modules())
def test_preset_builds_and_round_trips_through_json(name, make_small_photos_config):
    config = make_small_photos_config("") if name == "photos" else configs.get(name)
    validate_config(config)
    dataset = load_dataset(config, make_placeholder_arrays(config))
    network = build_network(config, 2, config.precision, None)
    build_trainer(config, network, build_method(config), dataset)

    stored_settings = json.loads(json.dumps(serialize_value(config)))
    assert deserialize_config(stored_settings).to_dict() == config.to_dict()
    has_automatic_flip = name in ("photos", "photos_scratch", "facade")
    expected_flip = None if has_automatic_flip else name.startswith(FLIPPING_PRESET_PREFIXES)
    assert config.augment.flip is expected_flip


def test_factory_defaults_match_stored_config():
    """The config's defaults come from the factories, and stored runs depend on them."""
    path = Path(__file__).parents[1] / "stored/format1/search/search.json"
    stored_settings = json.loads(path.read_text())["config"]
    changes = diff_configs(deserialize_config(stored_settings), configs.defaults())
    assert set(changes) == {
        "data.reader_version",
        "search.batch_size",
        "search.children",
        "search.depth",
    }


@pytest.mark.parametrize("name", sorted(set(methods.METHODS) - {"negatives"}))
def test_default_config_builds_default_method(name):
    config = configs.defaults()
    config.method = name
    expected = methods.chain(methods.METHODS[name]())
    assert serialize_value(build_method(config).settings) == serialize_value(expected.settings)


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        ("data.train_size", "1e3", 1000),
        ("data.train_size", "None", None),
        ("optimizer.learning_rate", "1", 1.0),
        ("icn.grain", "0", 0.0),
        ("augment.flip", "TRUE", True),
        ("model.icn_cnn.widths", "(3, 4)", (3, 4)),
        ("model.icn_cnn.widths", "[3,4]", (3, 4)),
        ("model.icn_cnn.widths", "3", (3,)),
        ("data.classes", "(Ankle boot, 007,'Bag')", ("Ankle boot", "007", "Bag")),
        ("optimizer.drop_rounds", "()", ()),
    ],
)
def test_apply_override_parses_by_field_type(path, text, expected):
    config = configs.get("icn_small")
    apply_override(config, path, text)
    assert config[path] == expected
    assert type(config[path]) is type(expected)


def test_deserialize_config_uses_defaults_for_missing_fields():
    stored_settings = serialize_value(configs.get("digits"))
    del stored_settings["smooth"]
    del stored_settings["train"]["max_retries"]
    assert diff_configs(deserialize_config(stored_settings), configs.get("digits")) == {}


def test_get_reports_line_of_error_in_config_file(tmp_path):
    (tmp_path / "custom.py").write_text("def get_config():\n    return 1 / 0\n")
    with pytest.raises(UsageError, match=r"custom\.py, line 2: ZeroDivisionError"):
        configs.get(tmp_path / "custom.py")


def test_plug_in_replaces_builtin_model():
    config = configs.get("digits")
    calls = []
    configs.plug_in(config, "model", "resnet18", lambda **options: calls.append(options), units=0.5)
    config.model.name = "resnet18"
    validate_config(config)
    build_network(config, 3, "float32", None)
    assert calls == [{"num_classes": 3, "units": 0.5}]
    assert diff_configs(deserialize_config(serialize_value(config)), config) == {}


def test_plug_in_method_receives_its_settings_unconverted():
    calls = []

    def make_method(**settings):
        calls.append(settings)
        return methods.plain()

    config = configs.get("digits")
    configs.plug_in(config, "method", "scnn", make_method, operations=("custom",), alpha=7)
    config.method = "scnn"
    validate_config(config)
    build_method(config)
    assert calls == [{"operations": ("custom",), "alpha": 7}]


@pytest.mark.parametrize(
    ("kind", "name", "expected_message"),
    [
        ("method", "data", "is reserved"),
        ("method", "seed", "is reserved"),
        ("model", "name", "is reserved"),
        ("model", "my-model", "not a Python identifier"),
    ],
)
def test_plug_in_rejects_invalid_name(kind, name, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        configs.plug_in(configs.get("digits"), kind, name, print)
