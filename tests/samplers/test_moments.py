import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import digamma, polygamma

from icnjax import samplers

CHAIN_COUNT = 200


def make_keys():
    return jax.random.split(jax.random.key(0), CHAIN_COUNT)


def compute_log_density(position, _):
    """A Gaussian, and the logarithm of a Gamma(3) variable, which is skewed."""
    normal, skewed = position["normal"], position["skewed"]
    return -0.5 * ((normal - 1) / 2) ** 2 + 3 * skewed - jnp.exp(skewed)


def compute_standard_normal_log_density(position, _):
    return -(position**2) / 2


def sample_after_burn_in(sampler, steps):
    @jax.jit
    def run(start):
        return samplers.trace(compute_log_density, start, sampler, keys=make_keys(), steps=steps)

    _, samples = run({"normal": np.zeros(CHAIN_COUNT), "skewed": np.zeros(CHAIN_COUNT)})
    return {name: np.float64(values)[:, steps // 4 :] for name, values in samples.items()}


@pytest.mark.parametrize(
    ("sampler", "steps"),
    [
        (samplers.mala(step_size=1e-4), 2000),
        (samplers.hmc(step_size=30.0), 600),
        (samplers.ula(step_size=0.02), 6000),
        (samplers.sghmc(step_size=0.01, friction=0.1), 3000),
        (samplers.from_blackjax(blackjax.barker, step_size=1.0), 2000),
    ],
    ids=["mala", "hmc", "ula", "sghmc", "blackjax"],
)
def test_sampler_matches_known_moments(sampler, steps):
    samples = sample_after_burn_in(sampler, steps)
    assert samples["normal"].mean() == pytest.approx(1, abs=0.12)
    assert samples["normal"].var() == pytest.approx(4, rel=0.07)
    assert samples["skewed"].mean() == pytest.approx(digamma(3), abs=0.02)
    assert samples["skewed"].var() == pytest.approx(polygamma(1, 3), rel=0.07)


def test_ula_has_its_known_discretization_bias():
    ula = samplers.ula(step_size=0.5, temperature=3.0)

    @jax.jit
    def run(start):
        objective = compute_standard_normal_log_density
        return samplers.trace(objective, start, ula, keys=make_keys(), steps=400)

    _, samples = jax.device_get(run(np.zeros(CHAIN_COUNT)))
    assert samples[:, 50:].var() == pytest.approx(3 / (1 - 0.5 / 2), rel=0.03)


@pytest.mark.parametrize("acceptance", [0.4, 0.8])
def test_mala_adapts_to_the_target_acceptance_rate(acceptance):
    mala = samplers.mala(step_size=1e-4, warmup=500, acceptance=acceptance)
    samples = sample_after_burn_in(mala, 2000)
    assert (np.diff(samples["normal"]) != 0).mean() == pytest.approx(acceptance, abs=0.06)


def test_search_ignores_stopping_and_projection_for_an_exact_sampler():
    @jax.jit
    def run(start):
        return samplers.search(
            compute_standard_normal_log_density,
            start,
            samplers.hmc(step_size=0.5, leapfrogs=3),
            samplers.above(-9.0),
            jnp.abs,
            keys=make_keys(),
            max_steps=20,
        )

    result = jax.device_get(run(np.ones(CHAIN_COUNT)))
    assert (result.steps == 20).all() and (result.gradients == 63).all()
    assert (result.position < 0).mean() > 0.3
    np.testing.assert_allclose(result.value, -(result.position**2) / 2, atol=1e-6)
