import json

import jax
import numpy as np
import pytest
from PIL import Image

import icnjax
from icnjax.applications import sampler_bench
from icnjax.applications.sampler_bench import bench_samplers
from icnjax.applications.sampler_targets import ANALYTIC_DENSITIES
from icnjax.cli.main import main
from icnjax.evaluation.sampler_diagnostics import (
    compute_distance_to_real,
    compute_diversity,
    compute_mixing_diagnostics,
)


def read_results(output_directory):
    return json.loads((output_directory / "samplers.json").read_text())


def test_mixing_diagnostics_match_autoregressive_process():
    chain_count, class_count, step_count, correlation = 8, 2, 2000, 0.8
    samples = np.random.default_rng(0).normal(size=(chain_count, class_count, step_count, 2))
    for step in range(1, step_count):
        samples[:, :, step, 1] += correlation * samples[:, :, step - 1, 1]

    effective_sample_size, r_hat = compute_mixing_diagnostics(samples)

    sample_count = chain_count * class_count * step_count
    expected_size = sample_count * (1 - correlation) / (1 + correlation)
    assert effective_sample_size == pytest.approx(expected_size, rel=0.15)
    assert r_hat < 1.02

    samples[0, 1] += 3
    _, r_hat_with_shifted_chain = compute_mixing_diagnostics(samples)
    assert r_hat_with_shifted_chain > 1.15


def test_quality_metrics_detect_collapsed_and_shifted_samples():
    real_features, samples = np.random.default_rng(0).normal(size=(2, 1, 400, 5))
    assert compute_diversity(samples, real_features) == pytest.approx(1, abs=0.05)
    assert compute_diversity(samples / 4, real_features) == pytest.approx(0.25, abs=0.02)
    assert compute_distance_to_real(samples, real_features) == pytest.approx(1, abs=0.1)
    assert compute_distance_to_real(samples + 5, real_features) > 5


@pytest.mark.parametrize("name", ANALYTIC_DENSITIES)
def test_analytic_density_samples_satisfy_stein_identity(name):
    """The mean of x times the score is -1 in every coordinate."""
    density = ANALYTIC_DENSITIES[name](np.random.default_rng(0))
    scores = jax.jit(jax.vmap(jax.grad(density.log_density)))(density.samples)
    np.testing.assert_allclose(np.mean(density.samples * np.asarray(scores), axis=0), -1, atol=0.2)


def test_bench_samplers_measures_analytic_target_and_writes_results(tmp_path):
    results = bench_samplers(tmp_path, target="banana", samplers=["sgd", "hmc"], chains=[150])

    sgd_row, hmc_row = results.rows
    assert "r_hat" not in sgd_row
    assert hmc_row["r_hat"] < 1.05
    assert hmc_row["diversity"] == pytest.approx(1, abs=0.2)
    gradient_count = hmc_row["gradients_per_second"] * hmc_row["seconds"]
    assert gradient_count == pytest.approx(150 * 1000 * 10)  # chains, steps, leapfrog steps
    assert read_results(tmp_path)["rows"] == results.rows
    assert (tmp_path / "samplers.md").read_text() == results.table + "\n"
    assert Image.open(tmp_path / "samplers.png").width == 1500


@pytest.mark.parametrize("step_size", [None, 0.04])
def test_bench_samplers_runs_ula_at_temperature_1_on_analytic_target(
    tmp_path, monkeypatch, step_size
):
    monkeypatch.setattr(sampler_bench, "_measure_sampler", lambda *args, **kwargs: {})
    monkeypatch.setattr(sampler_bench, "plot_sampler_benchmark", lambda *args: b"")
    config = None
    if step_size is not None:
        config = icnjax.configs.defaults()
        config.icn.samplers.ula.step_size = step_size

    bench_samplers(tmp_path, target="mixture", samplers=["ula"], config=config)

    settings = read_results(tmp_path)["samplers"]["ula"]
    assert (settings["temperature"], settings["step_size"]) == (1, step_size or 0.05)


def test_bench_samplers_is_independent_of_device_count(trained_run_directory, tmp_path, run_python):
    command = ["bench", "samplers", f"--workdir={trained_run_directory}"]
    command += ["--samplers=adam", "--chains=30"]
    assert main([*command, f"--out={tmp_path}/one_device"]) == 0
    run_python("-m", "icnjax", *command, f"--out={tmp_path}/two_devices", "--cpu-devices=2")

    (expected_row,) = read_results(tmp_path / "one_device")["rows"]
    two_device_results = read_results(tmp_path / "two_devices")
    (actual_row,) = two_device_results["rows"]
    assert len(two_device_results["devices"]) == 2
    assert expected_row["success_rate"] > 0.9
    for name in ("chains", "steps_to_threshold", "diversity", "distance_to_real"):
        assert actual_row[name] == pytest.approx(expected_row[name], rel=0.02)


@pytest.mark.parametrize(
    ("argument", "expected_message"),
    [
        ("--samplers=adam,gibs", "Unknown sampler 'gibs'"),
        ("--target=bananas", "Did you mean 'banana'"),
        ("--chains=1e9", "--chains"),
        ("--chains=,", "at least one chain count"),
        ("--chains=20,500000", "chains must be an integer in [2, 100,000], got 500000"),
        ("--steps=1000000", "With 200 chains, steps must be an integer in [8, 250,000]"),
        ("--config.icn.samplers.hmc.acceptance=2", "acceptance must be"),
        ("--workdir=absent", "absent is not a run"),
        ("--cpu-devices=0", "--cpu-devices must be an integer in [1, 256], got 0"),
    ],
)
def test_bench_samplers_rejects_invalid_option_before_writing(
    tmp_path, capsys, argument, expected_message
):
    assert main(["bench", "samplers", argument, f"--out={tmp_path}/out"]) == 2
    assert expected_message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
