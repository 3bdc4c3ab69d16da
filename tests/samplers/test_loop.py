import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icnjax import samplers
from icnjax.errors import UsageError
from icnjax.samplers import above, search
from icnjax.samplers.stopping import make_logit_stopping_rule


def make_keys(count):
    return jax.random.split(jax.random.key(0), count)


def compute_negative_distance(position, center):
    return -jnp.square(position - center).sum()


def run_compiled_search(objective, start, *arguments, **options):
    """Run `search` as one compiled program, with a key for each chain."""

    def run(start):
        keys = make_keys(len(jax.tree.leaves(start)[0]))
        return search(objective, start, *arguments, keys=keys, **options)

    return jax.device_get(jax.jit(run)(start))


@settings(max_examples=8)
@given(count=st.integers(1, 12), slots=st.integers(1, 14), max_steps=st.integers(0, 25))
def test_search_matches_a_numpy_loop(count, slots, max_steps):
    starts, centers = np.random.default_rng(count).uniform(-1.2, 1.2, (2, count, 3)).astype("f")
    result = run_compiled_search(
        compute_negative_distance,
        starts,
        samplers.sgd(step_size=0.05),
        above(-0.3),
        lambda position: position.clip(-1, 1),
        conditions=centers,
        max_steps=max_steps,
        slots=slots,
    )
    for index, (position, center) in enumerate(zip(starts.clip(-1, 1), centers, strict=True)):
        step_count = 0
        while np.sum((position - center) ** 2) >= 0.3 and step_count < max_steps:
            position = (position + 0.1 * (center - position)).clip(-1, 1)
            step_count += 1
        assert result.steps[index] == step_count
        np.testing.assert_allclose(result.position[index], position, atol=1e-5)
        expected_value = -np.sum((position - center) ** 2)
        np.testing.assert_allclose(result.value[index], expected_value, atol=1e-5)


@pytest.mark.parametrize(("measure_end", "value", "gradients"), [(True, -1, 3), (False, -4, 2)])
def test_search_skips_the_last_evaluation_without_measure_end(measure_end, value, gradients):
    result = run_compiled_search(
        compute_negative_distance,
        np.full(3, 4.0),
        samplers.sgd(step_size=0.25),
        max_steps=2,
        conditions=np.zeros(3),
        slots=2,
        measure_end=measure_end,
    )
    np.testing.assert_allclose(result, np.repeat([[1], [value], [2], [gradients]], 3, 1))


def test_adam_matches_its_equations():
    position, first_moment, second_moment = np.array([1.0, -2.0]), 0, 0
    for step in range(1, 6):
        gradient = -2 * position
        first_moment = 0.5 * first_moment + 0.5 * gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient**2
        scale = np.sqrt(second_moment / (1 - 0.999**step))
        position = position + 0.1 * first_moment / (1 - 0.5**step) / scale
    result = run_compiled_search(
        lambda x, _: compute_negative_distance(x, 0),
        np.array([[1.0, -2.0]]),
        samplers.adam(step_size=0.1),
        max_steps=5,
    )
    np.testing.assert_allclose(result.position[0], position, atol=1e-4)


def test_langevin_has_the_published_drift_and_variance():
    langevin = samplers.langevin(step_size=0.2, decay=0.5)
    result = run_compiled_search(lambda x, _: 3 * x, np.zeros(20_000), langevin, max_steps=3)
    total_step_size = 0.2 + 0.1 + 0.05
    assert result.position.mean() == pytest.approx(total_step_size / 2 * 3, abs=0.015)
    assert result.position.var() == pytest.approx(total_step_size, rel=0.04)


def test_search_trajectories_are_independent_of_slots():
    run = functools.partial(
        run_compiled_search,
        lambda position, _: compute_negative_distance(position["point"], 0),
        {"point": np.ones((9, 2))},
        samplers.langevin(step_size=0.1),
        above(-0.2),
        max_steps=30,
    )
    wide_result, narrow_result = run(slots=9), run(slots=2)
    assert len(set(wide_result.steps.tolist())) > 3
    assert_close = functools.partial(np.testing.assert_allclose, atol=1e-6)
    jax.tree.map(assert_close, wide_result, narrow_result)


def test_search_reuses_the_slots_of_finished_chains():
    evaluated_positions = []

    def record_position(position, _):
        jax.debug.callback(evaluated_positions.append, position)
        return position

    start = np.array([-49.5] + [-1.5] * 39)
    sgd = samplers.sgd(step_size=1)
    result = run_compiled_search(record_position, start, sgd, above(0), max_steps=99, slots=4)
    jax.effects_barrier()
    assert result.steps.tolist() == [50] + [2] * 39
    assert len(evaluated_positions) <= 40 * 3 + 4 * 51


def test_search_stops_a_chain_at_a_non_finite_value():
    """This test calls `search` outside `jit`."""
    start, sgd = jnp.array([-1.0, 1.0]), samplers.sgd(step_size=0.1)
    result = search(lambda x, _: jnp.log(x), start, sgd, keys=make_keys(2), max_steps=7)
    assert result.steps.tolist() == [0, 7]
    assert np.isnan(result.value).tolist() == [True, False]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("positive", [False, True, True, True]),
        ("confident", [False, False, True, True]),
        ("real", [False, False, False, True]),
        ("steps", [False] * 4),
    ],
)
def test_logit_stopping_rule_stops_above_its_threshold(rule, expected):
    stop, _ = make_logit_stopping_rule(rule, confidence=0.95)(5.0)
    assert stop(np.array([-0.1, 2.9, 3.0, 5.1])).tolist() == expected


def test_from_optax_records_the_given_name_and_settings():
    sampler = samplers.from_optax(optax.lion(0.05), name="lion", settings={"rate": 0.05})
    assert (sampler.name, sampler.settings) == ("lion", {"rate": 0.05})
    unnamed_sampler = samplers.from_optax(optax.lion(0.05))
    assert (unnamed_sampler.name, unnamed_sampler.settings) == ("from_optax", {})


@pytest.mark.parametrize("name", samplers.SAMPLERS)
def test_sampler_factory_checks_each_of_its_settings(name):
    factory = samplers.SAMPLERS[name]
    assert factory().name == name
    assert factory().settings == factory.__kwdefaults__
    for setting in factory.__kwdefaults__:
        with pytest.raises(UsageError, match=rf"{name}\.{setting} must be .*, got -1"):
            factory(**{setting: -1})
