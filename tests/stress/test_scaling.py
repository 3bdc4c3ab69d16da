"""Training time and memory grow at most linearly, with a 50% margin on time for noise."""

import json

import numpy as np
import pytest

TRAIN_SCRIPT = """
import json, resource, sys
import icnjax

source, chain_count, workdir = sys.argv[1], int(sys.argv[2]), sys.argv[3]
config = icnjax.configs.get("icn_small")
config.data.update(source=source, train_size=None)
config.icn.update(chains=chain_count, pool_size=2 * chain_count, stop="steps", max_steps=20)
config.rounds = 2
summary = icnjax.train(config, workdir, progress=False)
peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps({"seconds": summary["train_seconds"], "peak_memory": peak_memory}))
"""


@pytest.fixture(scope="module")
def measure_cost(run_python, tmp_path_factory):
    def measure(image_count=5000, chain_count=200, class_count=10):
        directory = tmp_path_factory.mktemp("scaling")
        source = directory / "data.npz"
        images = np.random.default_rng(0).integers(0, 256, (image_count, 28, 28), np.uint8)
        np.savez(source, images=images, labels=np.arange(image_count) % class_count)
        return json.loads(run_python("-c", TRAIN_SCRIPT, source, chain_count, directory / "run"))

    return measure


@pytest.fixture(scope="module")
def baseline_cost(measure_cost):
    return measure_cost()


@pytest.mark.parametrize(
    ("parameter", "value"), [("image_count", 50_000), ("chain_count", 2000), ("class_count", 100)]
)
def test_train_cost_grows_at_most_linearly(measure_cost, baseline_cost, parameter, value):
    cost = measure_cost(**{parameter: value})
    time_ratio = cost["seconds"] / baseline_cost["seconds"]
    memory_ratio = cost["peak_memory"] / baseline_cost["peak_memory"]
    print(f"10x {parameter}: {time_ratio:.1f}x time, {memory_ratio:.1f}x memory.")
    assert time_ratio < 15
    assert memory_ratio < 2  # The libraries account for most of the baseline's memory.
