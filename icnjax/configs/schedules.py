"""Learning rate schedules that follow `config.rounds`, as lazy `FieldReference`s.

Such a field is computed from `rounds` on every read, until a value is assigned to it.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict, FieldReference

_SCHEDULE_FIELDS = ("cosine_rounds", "drop_rounds", "warmup_rounds")
_MAX_WARMUP_FRACTION = 0.25


class _LazyOperation(NamedTuple):
    """The `op` of a `FieldReference`, which evaluates `fn(value, *args)`."""

    fn: Callable[..., Any]
    args: Sequence[object]


def set_cosine_decay(config: ConfigDict) -> None:
    """Make `optimizer.cosine_rounds` equal to `rounds`, now and after `rounds` changes.

    Args:
        config: The config, which is modified in place.
    """
    config.optimizer.cosine_rounds = FieldReference(config.get_ref("rounds"))


def set_step_decay(config: ConfigDict, drop_rounds: Sequence[int]) -> None:
    """Set `optimizer.drop_rounds`, and scale it in proportion to later changes of `rounds`.

    Args:
        config: The config, which is modified in place.
        drop_rounds: The rounds after which the learning rate drops, at the current `rounds`.
    """
    operation = _LazyOperation(_scale_drop_rounds, [config.rounds, config.get_ref("rounds")])
    config.optimizer.drop_rounds = FieldReference(tuple(drop_rounds), op=operation)


def _scale_drop_rounds(
    drop_rounds: Sequence[int], original_round_count: int, round_count: int
) -> tuple[float, ...]:
    scaled_rounds = [drop * round_count / original_round_count for drop in drop_rounds]
    return tuple(int(drop) if drop.is_integer() else drop for drop in scaled_rounds)


def set_warmup(config: ConfigDict, warmup_rounds: float) -> None:
    """Set `optimizer.warmup_rounds`, and limit it to a quarter of `rounds`.

    Args:
        config: The config, which is modified in place.
        warmup_rounds: The duration of the warmup in a run that is long enough.
    """
    operation = _LazyOperation(_limit_warmup_rounds, [config.get_ref("rounds")])
    config.optimizer.warmup_rounds = FieldReference(float(warmup_rounds), op=operation)


def _limit_warmup_rounds(warmup_rounds: float, round_count: int) -> float:
    return min(warmup_rounds, _MAX_WARMUP_FRACTION * round_count)


def find_fields_following_rounds(config: ConfigDict) -> list[str]:
    """Find the schedule fields whose values depend on `rounds`.

    Args:
        config: A valid config, which is not modified.

    Returns:
        The dotted paths of the fields that are lazy references to `rounds`.
    """
    probe = copy.deepcopy(config)
    schedules = []
    for round_count in (1, 1000):
        probe.rounds = round_count
        schedules.append(probe.optimizer.to_dict())
    short_schedule, long_schedule = schedules
    return [
        f"optimizer.{name}"
        for name in _SCHEDULE_FIELDS
        if short_schedule[name] != long_schedule[name]
    ]
