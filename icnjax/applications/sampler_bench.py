"""`icnjax bench samplers`: the throughput and the sample quality of samplers."""

import copy
import functools
import itertools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from icnjax import configs, devices
from icnjax.api.load import load, require_classifier
from icnjax.applications.benchmarking import (
    ResultRow,
    ResultTable,
    measure_median_seconds,
    prepare_result_files,
    save_results,
)
from icnjax.applications.sampler_targets import (
    ChainResults,
    SamplerTarget,
    build_analytic_target,
    build_classifier_target,
)
from icnjax.checks import check_integer
from icnjax.configs.overrides import apply_override
from icnjax.configs.serialization import serialize_value
from icnjax.configs.validation import validate_config
from icnjax.data import Source
from icnjax.errors import UsageError
from icnjax.evaluation.sampler_diagnostics import (
    compute_distance_to_real,
    compute_diversity,
    compute_mixing_diagnostics,
)
from icnjax.pipeline.builders import build_sampler, load_dataset
from icnjax.pipeline.manifest import read_run_config
from icnjax.reporting.benchmark_plots import plot_sampler_benchmark
from icnjax.samplers import SAMPLERS, Sampler, StepInfo, above, is_exact, search, trace
from icnjax.storage.run_directory import RunDirectory
from icnjax.storage.run_manifest import read_run_manifest
from icnjax.tasks import Variables

type ConditionalObjective = Callable[[jax.Array, jax.Array | None], jax.Array]
"""Maps one chain's position and condition (its class index, or None) to a scalar."""

MAX_CHAINS = 100_000
MAX_TOTAL_STEPS = 50_000_000
"""The limit on the number of chains times the number of steps."""

COLUMN_TITLES = {
    "sampler": "Sampler",
    "chains": "Chains",
    "gradients_per_second": "Gradients/s",
    "success_rate": "Success",
    "steps_to_threshold": "Steps",
    "ms_to_threshold": "ms/success",
    "diversity": "Diversity",
    "distance_to_real": "Distance",
    "ess_per_second": "ESS/s",
    "ess_per_gradient": "ESS/gradient",
    "r_hat": "R-hat",
}

_MIN_STEPS = 8
_DEFAULT_CLASSIFIER_STEPS = 200
_DEFAULT_ANALYTIC_STEPS = 1000
_MAX_TRACED_COORDINATES = 8

# The config defaults are tuned for maximizing a logit over pixels. The analytic densities have
# unit scale, and are sampled at temperature 1.
_ANALYTIC_SAMPLER_SETTINGS = {
    "adam": {"step_size": 0.1},
    "langevin": {"step_size": 0.2, "temperature": 1.0},
    "ula": {"step_size": 0.05, "temperature": 1.0},
    "sghmc": {"step_size": 0.02, "temperature": 1.0},
}


def bench_samplers(
    out: str | Path,
    *,
    workdir: str | Path | None = None,
    target: str = "gaussian",
    samplers: Sequence[str] = (),
    chains: Sequence[int] = (20, 200),
    steps: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    changes: Mapping[str, object] = MappingProxyType({}),
    config: ConfigDict | None = None,
    model: nn.Module | None = None,
    data: Source | None = None,
) -> ResultTable:
    """Compare samplers on a trained classifier or on an analytic density.

    Args:
        out: The directory for `samplers.md`, `samplers.json` and `samplers.png`.
        workdir: A finished classification run, whose class logits are the objectives.
        target: The analytic density to use without `workdir`: "gaussian", "banana" or "mixture".
        samplers: The names of the samplers. Empty selects all built-in and plug-in samplers.
        chains: The chain counts to measure, each in [2, 10,000]. A count is rounded up to an
            equal number of chains for each class, and at least two.
        steps: The maximum number of steps of a chain, at least 8. Chains times steps must not
            exceed 10 million. The default is 200 with `workdir` and 1,000 without.
        seed: The random seed of the initial positions and the samplers.
        overwrite: Whether to replace result files that icnjax did not write, or that were edited.
        changes: Config overrides, keyed by dotted field name.
        config: Supplies plug-ins and, without `workdir`, the sampler settings.
        model: The run's model, if it was trained with `model=`.
        data: The real images to compare samples with. The default is the run's training set.

    Returns:
        One row for each sampler and chain count, and the Markdown table.

    Raises:
        UsageError: If a name or a setting is invalid, if `workdir` is not a finished
            classification run, or if the results would replace a user's file and `overwrite` is
            false. Nothing is written in that case.
    """
    if workdir:
        benchmark_config = read_run_config(workdir, config)
    else:
        benchmark_config = _build_analytic_config(config)
    for field, value in {**changes, "seed": seed}.items():
        apply_override(benchmark_config, field, str(value))
    validate_config(benchmark_config)
    if steps is None:
        steps = _DEFAULT_CLASSIFIER_STEPS if workdir else _DEFAULT_ANALYTIC_STEPS
    _check_benchmark_size(chains, steps)

    icn_config = benchmark_config.icn
    sampler_names = samplers or [*SAMPLERS, *benchmark_config.plugins.samplers]
    samplers_by_name = {
        name: build_sampler(benchmark_config, icn_config, name) for name in sampler_names
    }
    if workdir:
        sampler_target = _load_classifier_target(workdir, config, model, data)
    else:
        sampler_target = build_analytic_target(target)
    result_files = prepare_result_files(out, "samplers", overwrite=overwrite)

    rows = []
    for name, chain_count in itertools.product(samplers_by_name, sorted(set(chains))):
        print(f"Timing {name} with {chain_count} chains.", file=sys.stderr)
        metrics = _measure_sampler(
            jax.random.key(seed),
            sampler_target,
            samplers_by_name[name],
            chain_count=chain_count,
            steps=steps,
            slots=icn_config.slots,
        )
        rows.append({"sampler": name, **metrics})

    settings = {
        "target": str(workdir or target),
        "threshold": sampler_target.threshold,
        "steps": steps,
        "seed": seed,
        "slots": icn_config.slots,
        "samplers": {name: serialize_value(icn_config.samplers[name]) for name in samplers_by_name},
    }
    return save_results(
        result_files,
        rows,
        column_titles=COLUMN_TITLES,
        settings=settings,
        plot_png=plot_sampler_benchmark(rows, COLUMN_TITLES),
    )


def _check_benchmark_size(chain_counts: Sequence[int], steps: int) -> None:
    if not chain_counts:
        raise UsageError(f"chains must list at least one chain count, got {list(chain_counts)}.")
    for chain_count in chain_counts:
        check_integer("chains", chain_count, 2, MAX_CHAINS)
    max_chain_count = max(chain_counts)
    max_steps = MAX_TOTAL_STEPS // max_chain_count
    check_integer(f"With {max_chain_count:,} chains, steps", steps, _MIN_STEPS, max_steps)


def _build_analytic_config(config: ConfigDict | None) -> ConfigDict:
    """Copy `config`, and retune for analytic densities each setting that has its default value."""
    default_config = configs.defaults()
    analytic_config = copy.deepcopy(config or default_config)
    for name, settings in _ANALYTIC_SAMPLER_SETTINGS.items():
        sampler_config = analytic_config.icn.samplers[name]
        for field, value in settings.items():
            if sampler_config[field] == default_config.icn.samplers[name][field]:
                sampler_config[field] = value
    return analytic_config


def _load_classifier_target(
    workdir: str | Path, config: ConfigDict | None, model: nn.Module | None, data: Source | None
) -> SamplerTarget:
    trained_model = load(workdir, model=model, config=config, precision="auto")
    classifier = require_classifier(trained_model, "sampling")
    if data is None and read_run_manifest(RunDirectory(workdir)).has_custom_data:
        raise UsageError(
            f"{workdir} was trained on in-memory arrays, which it does not store. "
            "Pass the real images with --data."
        )
    real_data = load_dataset(read_run_config(workdir), data).train
    target = build_classifier_target(classifier, real_data.remap_labels(classifier.class_names))
    min_class_size = min(len(features) for features in target.real_features)
    if min_class_size < 2:
        raise UsageError(
            "The sample quality metrics require at least 2 real images of each class, "
            f"got a class with {min_class_size}."
        )
    return target


def _run_until_threshold(
    objective: ConditionalObjective,
    initial_positions: jax.Array,
    *,
    keys: jax.Array,
    conditions: jax.Array | None,
    target: SamplerTarget,
    sampler: Sampler,
    steps: int,
    slots: int | None,
) -> ChainResults:
    """Run projected chains, each of which stops when it exceeds the target's threshold."""
    is_above_threshold = above(target.threshold)
    result = search(
        objective,
        initial_positions,
        sampler,
        is_above_threshold,
        project=target.project,
        keys=keys,
        conditions=conditions,
        max_steps=steps,
        slots=slots,
    )
    return ChainResults(
        positions=result.position,
        reached_threshold=is_above_threshold(result.value),
        steps_to_threshold=result.steps,
        gradients_to_threshold=result.gradients,
        gradient_counts=result.gradients,
    )


def _run_all_steps(
    objective: ConditionalObjective,
    initial_positions: jax.Array,
    *,
    keys: jax.Array,
    conditions: jax.Array | None,
    target: SamplerTarget,
    sampler: Sampler,
    steps: int,
    slots: int | None,
) -> ChainResults:
    """Run exact chains for all `steps`, and record when each first exceeds the threshold."""

    def compute_log_density(position: jax.Array, condition: jax.Array | None) -> jax.Array:
        return objective(position, condition) + target.reference_log_density(position)

    def observe_step(position: jax.Array, info: StepInfo) -> tuple[jax.Array, ArrayLike]:
        """Return evenly spaced coordinates followed by the objective, and the gradient count."""
        stride = math.ceil(position.size / _MAX_TRACED_COORDINATES)
        objective_value = info.value - target.reference_log_density(position)
        return jnp.append(position.ravel()[::stride], objective_value), info.gradients

    final_positions, (statistics, step_gradients) = trace(
        compute_log_density,
        initial_positions,
        sampler,
        observe_step,
        keys=keys,
        conditions=conditions,
        steps=steps,
        slots=slots,
    )
    objective_values = statistics[..., -1]
    is_before_threshold = jnp.cumsum(objective_values > target.threshold, axis=1) == 0
    return ChainResults(
        positions=target.project(final_positions),
        reached_threshold=~is_before_threshold[:, -1],
        steps_to_threshold=jnp.count_nonzero(is_before_threshold, axis=1),
        # The 1 is the evaluation at the initial position.
        gradients_to_threshold=1 + step_gradients.sum(axis=1, where=is_before_threshold),
        gradient_counts=step_gradients.sum(axis=1),
        statistics=statistics[:, steps // 2 :],
    )


def _measure_sampler(
    key: jax.Array,
    target: SamplerTarget,
    sampler: Sampler,
    *,
    chain_count: int,
    steps: int,
    slots: int | None,
) -> ResultRow:
    """Time `chain_count` chains, sharded over all devices, and compute their metrics."""
    class_count = len(target.real_features)
    chains_per_class = max(math.ceil(chain_count / class_count), 2)
    grid_shape = (chains_per_class, class_count)
    run_chains = functools.partial(
        _run_all_steps if is_exact(sampler) else _run_until_threshold,
        target=target,
        sampler=sampler,
        steps=steps,
        slots=slots,
    )

    @devices.parallelize
    def run_on_devices(variables: Variables, key: jax.Array) -> ChainResults:
        position_key, chain_key = jax.random.split(key)
        initial_positions = devices.share(target.sample_initial_positions(position_key, grid_shape))
        chain_keys = devices.share(jax.random.split(chain_key, grid_shape))
        device_results = target.run_chain_grid(run_chains, variables, initial_positions, chain_keys)
        return devices.gather(device_results, chains_per_class)

    results, seconds = measure_median_seconds(lambda: run_on_devices(target.variables, key))
    return _compute_metrics(jax.device_get(results), seconds, target)


def _compute_metrics(results: ChainResults, seconds: float, target: SamplerTarget) -> ResultRow:
    """Summarize a grid of chains that ran for `seconds`. A non-finite metric becomes None."""
    reached = results.reached_threshold
    gradient_count = int(results.gradient_counts.sum())
    position_shape = results.positions.shape[2:]
    features = target.compute_features(np.reshape(results.positions, (-1, *position_shape)))
    features_by_class = list(features.reshape(*reached.shape, -1).swapaxes(0, 1))
    metrics = {
        "chains": reached.size,
        "seconds": seconds,
        "gradients_per_second": gradient_count / seconds,
        "success_rate": float(reached.mean()),
        "diversity": compute_diversity(features_by_class, target.real_features),
        "distance_to_real": compute_distance_to_real(features_by_class, target.real_features),
    }
    if reached.any():
        # The time before the threshold is estimated by its fraction of all gradient evaluations.
        seconds_to_threshold = seconds * results.gradients_to_threshold.sum() / gradient_count
        metrics["steps_to_threshold"] = float(results.steps_to_threshold[reached].mean())
        metrics["ms_to_threshold"] = float(1e3 * seconds_to_threshold / reached.sum())
    if results.statistics is not None:
        effective_sample_size, r_hat = compute_mixing_diagnostics(np.asarray(results.statistics))
        metrics["r_hat"] = r_hat
        metrics["ess_per_second"] = effective_sample_size / seconds
        metrics["ess_per_gradient"] = effective_sample_size / gradient_count
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
