import copy
import pickle

import pytest

from icnjax import configs
from icnjax.configs.overrides import apply_override
from icnjax.configs.schedules import find_fields_following_rounds
from icnjax.configs.validation import validate_config
from icnjax.configs.variants import expand_variants


@pytest.mark.parametrize(
    ("preset", "round_count", "expected"),
    [
        ("ais_mnist", 7, (7, (), 0)),
        ("digits", 7, (7, (), 0)),
        ("photos", 9, (9, (), 0)),
        ("photos_scratch", 9, (9, (), 0.5)),
        ("zoo_small", 8, (8, (), 0.2)),
        ("fashion_cnn", 8, (0, (), 0)),
        ("icn_mnist", 30, (0, (25,), 0)),
        ("icn_svhn", 80, (0, (40, 60), 0)),
        ("zoo_cifar10", 200, (0, (100, 150), 2)),
        ("zoo_cifar10", 1, (0, (0.5, 0.75), 0.25)),
    ],
)
def test_preset_schedule_follows_rounds(preset, round_count, expected):
    config = pickle.loads(pickle.dumps(copy.deepcopy(configs.get(preset))))
    config.rounds = round_count
    validate_config(config)
    optimizer = config.optimizer
    assert (optimizer.cosine_rounds, optimizer.drop_rounds, optimizer.warmup_rounds) == expected


@pytest.mark.parametrize("cosine_rounds", [0, 20, 50])
def test_assigned_cosine_rounds_does_not_follow_rounds(cosine_rounds):
    config = configs.get("ais_mnist")
    assert find_fields_following_rounds(config) == ["optimizer.cosine_rounds"]
    config.optimizer.cosine_rounds = cosine_rounds
    assert config.rounds == 20
    config.rounds = 3
    assert config.optimizer.cosine_rounds == cosine_rounds
    assert find_fields_following_rounds(config) == []


def test_overridden_drop_rounds_does_not_follow_rounds():
    config = configs.get("zoo_cifar10")
    apply_override(config, "optimizer.drop_rounds", "3,4")
    apply_override(config, "rounds", "5")
    assert config.optimizer.drop_rounds == (3, 4)


def test_expand_variants_gives_each_config_its_own_schedule():
    variants = ["automatic:", "fixed: optimizer.cosine_rounds=9"]
    expanded = expand_variants(["ais_mnist"], variants=variants, axes=["rounds=2,4"])
    assert [config.optimizer.cosine_rounds for config in expanded.values()] == [2, 4, 9, 9]
