import json

import pytest
import stored_cases

from icnjax import methods, models, samplers
from icnjax.configs.components import diff_methods, diff_models, serialize_method, serialize_model


def round_trip_json(record):
    return json.loads(json.dumps(record))


@pytest.mark.parametrize(
    ("make_method", "stored_argument", "changed_argument", "expected_path"),
    [
        (
            stored_cases.make_icn,
            samplers.adam(step_size=0.02),
            samplers.sgd(step_size=0.02),
            "method.sampler.name",
        ),
        (
            stored_cases.make_icn,
            samplers.sgd(step_size=1.0),
            samplers.sgd(step_size=5.0),
            "method.sampler.settings.step_size",
        ),
        (stored_cases.make_scnn, 5.0, 90.0, "method.operations.affine.settings.rotation"),
        (stored_cases.make_negatives, 0, 1, "method.images"),
    ],
)
def test_diff_methods_detects_nested_setting(
    make_method, stored_argument, changed_argument, expected_path
):
    record = round_trip_json(serialize_method(make_method(stored_argument)))
    assert "icnjax" not in json.dumps(record)
    assert diff_methods(record, make_method(stored_argument)) == {}
    assert list(diff_methods(record, make_method(changed_argument))) == [expected_path]


def test_diff_methods_ignores_slots_only_in_icn():
    def diff_slots(make_method):
        return diff_methods(round_trip_json(serialize_method(make_method(4))), make_method(8))

    def make_custom_method(slots):
        return methods.plain()._replace(name="custom", settings={"slots": slots})

    assert diff_slots(lambda slots: methods.icn(slots=slots)) == {}
    assert diff_slots(lambda slots: methods.chain(methods.smooth(), methods.icn(slots=slots))) == {}
    assert diff_slots(make_custom_method) == {"method.slots": (4, 8)}


def test_diff_models_detects_string_field_of_builtin_model():
    record = round_trip_json(serialize_model(models.create("resnet", num_classes=10)))
    changed_model = models.create("resnet", num_classes=10, shortcut="average")
    assert diff_models(record, changed_model) == {"model.shortcut": ("subsample", "average")}
