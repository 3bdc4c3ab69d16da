import inspect

import numpy as np
import pytest

from icnjax import methods
from icnjax.errors import UsageError

IMAGES = np.zeros((3, 4, 4, 1), np.uint8)


def build_method(name, **settings):
    if name == "negatives":
        settings = {"images": IMAGES} | settings
    return methods.METHODS[name](**settings)


@pytest.mark.parametrize("name", methods.METHODS)
def test_method_factory_has_defaults_and_records_and_checks_every_setting(name):
    method = build_method(name)
    parameter_names = set(inspect.signature(methods.METHODS[name]).parameters)
    assert method.name == name
    assert set(method.settings) == parameter_names
    for setting in parameter_names - {"images"}:
        expected = "stopping rule" if setting == "stop" else rf"{name}\.{setting}\b"
        with pytest.raises(UsageError, match=expected):
            build_method(name, **{setting: -1})


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("icn", {"confidence": 1.0}, r"icn.confidence must be a number in \(0, 1\), got 1.0"),
        ("icn", {"chains": 2.5}, "icn.chains must be an integer"),
        ("icn", {"sampler": "adam"}, r"such as samplers.adam\(\), got 'adam'"),
        ("scnn", {"share": 0}, "scnn.share must be"),
        ("scnn", {"operations": {}}, "at least one operation"),
        ("scnn", {"operations": ("affine",)}, "must map names to operations"),
        ("negatives", {"images": IMAGES[:0]}, "at least one image"),
    ],
)
def test_method_factory_names_the_invalid_setting(name, settings, message):
    with pytest.raises(UsageError, match=message):
        build_method(name, **settings)


def test_scnn_searches_affine_and_elastic_by_default():
    assert list(methods.scnn().settings["operations"]) == ["affine", "elastic"]
