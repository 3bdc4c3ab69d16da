"""Time the warps and a whole SCNN step on the CPU, beside PyTorch's `grid_sample`."""

import argparse
import json
from collections.abc import Callable
from concurrent.futures import Executor

import jax
import jax_workloads
import numpy as np
import pytorch_scnn
import pytorch_workloads
import torch
import workload_specs
from ml_collections import ConfigDict
from pytorch_workloads import Setting
from system_info import get_system_info
from timing import (
    RESULTS_DIRECTORY,
    BenchmarkCase,
    create_per_core_worker,
    print_timings,
    run_in_subprocess,
    run_interleaved_benchmarks,
)

# The image shape, the batch size, and the warps in one timed call.
BATCHES = {
    "64 grey 28x28": ((28, 28, 1), 64, 200),
    "128 colour 32x32": ((32, 32, 3), 128, 50),
    "16 colour 224x160": ((224, 160, 3), 16, 10),
}
STEP_REPEAT_COUNT = 6

type Builders = tuple[Callable[..., BenchmarkCase], Callable[..., BenchmarkCase]]
WARP_BUILDERS = (jax_workloads.build_warp, pytorch_scnn.build_warp)
STEP_BUILDERS = (jax_workloads.build_scnn_step, pytorch_scnn.build_scnn_step)


def check_warps_agree(config: ConfigDict, images: np.ndarray) -> None:
    """Check that icnjax and PyTorch give the same images for the same parameters."""
    operations = config.to_dict()["operations"]
    affine, controls = pytorch_scnn.sample_parameters(operations, len(images))
    warp = pytorch_scnn.make_warp(operations, *images.shape[1:3])
    actual = warp(torch.tensor(images).permute(0, 3, 1, 2), affine, controls).permute(0, 2, 3, 1)
    parameters = {"affine": affine.numpy(), "elastic": controls.numpy()}
    expected = jax_workloads.create_transform(config).apply(jax.random.key(0), images, parameters)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def build_cases(
    worker: Executor,
    builders: Builders,
    settings: list[Setting],
    config: ConfigDict,
    *arguments: object,
) -> dict[str, BenchmarkCase]:
    """Return PyTorch in each setting, and icnjax with a device per core and as one device."""
    build_jax, build_pytorch = builders
    torch.compiler.reset()
    cases = {
        str(setting): build_pytorch(setting, config.to_dict(), *arguments) for setting in settings
    }
    cases["icnjax"] = run_in_subprocess(worker, build_jax, config, *arguments)
    cases["icnjax, one device"] = build_jax(config, *arguments)
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", dest="trial_count", type=int, default=5, help="timed calls")
    trial_count = parser.parse_args().trial_count
    jax.config.update("jax_platforms", "cpu")
    config = workload_specs.make_scnn_config()
    settings = pytorch_workloads.list_cpu_settings()
    float32_settings = [setting for setting in settings if setting.dtype == torch.float32]
    results = {"machine": get_system_info("jax", "torch")}

    def record_timings(title: str, cases: dict[str, BenchmarkCase]) -> None:
        results[title] = run_interleaved_benchmarks(cases, trial_count)
        print_timings(title, results[title])

    with create_per_core_worker() as worker:
        for name, (image_shape, image_count, repeat_count) in BATCHES.items():
            images, _ = workload_specs.make_random_batch(image_count, image_shape)
            check_warps_agree(config, images)
            for title, with_gradient in (("warp", False), ("warp and gradient", True)):
                arguments = (config, images, with_gradient, repeat_count)
                cases = build_cases(worker, WARP_BUILDERS, float32_settings, *arguments)
                record_timings(f"{title}, {name}", cases)
        arguments = (config, *workload_specs.make_random_batch(64, (28, 28, 1)), STEP_REPEAT_COUNT)
        record_timings("SCNN step", build_cases(worker, STEP_BUILDERS, settings, *arguments))
    (RESULTS_DIRECTORY / "warps_cpu.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
