import pytest

from icnjax import configs, data
from icnjax.configs.serialization import serialize_value
from icnjax.pipeline.automatic_fields import resolve_automatic_fields, resolve_flip_fields


def test_resolve_flip_fields_decides_only_fields_that_are_none():
    config = configs.get("photos_scratch")
    config.augment.flip = True
    messages = []
    resolved_config = resolve_flip_fields(config, data.load("digits").train, messages.append)
    assert (resolved_config.augment.flip, resolved_config.views.flip) == (True, False)
    assert config.views.flip is None
    (message,) = messages
    assert message.startswith("Horizontal flips are off")
    assert message.endswith("(views.flip=false).")


@pytest.mark.parametrize(
    ("stored_automatic_fields", "expected"),
    [
        (None, (2, True)),
        (["optimizer.cosine_rounds", "augment.flip"], (2, True)),
        ([], (9, None)),
    ],
)
def test_resolve_automatic_fields_inherits_only_automatic_values(stored_automatic_fields, expected):
    config = configs.get("photos_scratch")
    config.rounds = 2
    stored_settings = serialize_value(config)
    stored_settings["augment"]["flip"] = True
    config.rounds = 9
    resolved_config = resolve_automatic_fields(config, stored_settings, stored_automatic_fields)
    assert (resolved_config.optimizer.cosine_rounds, resolved_config.augment.flip) == expected
    assert (config.optimizer.cosine_rounds, config.augment.flip) == (9, None)
