"""The sizes and configs of the workloads that the CPU and the GPU benchmarks share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from timing import BenchmarkCase

import icnjax
from icnjax.ops.dtypes import get_compute_dtype

CHAIN_COUNT = 200
WARM_UP_ROUNDS = 5
# A training step has a forward pass and two gradients; an input gradient omits one gradient.
PASS_COUNTS = {"training step": 3, "input gradient": 2}


class NetworkSpec(NamedTuple):
    """A timed network.

    Attributes:
        image_shape: The shape of its images.
        batch_size: The batch size of a training step.
        cpu_repeat_count: The steps in one timed call on the CPU.
        multiply_adds: Of one forward pass of one image, excluding padding.
    """

    image_shape: tuple[int, int, int]
    batch_size: int
    cpu_repeat_count: int
    multiply_adds: int


NETWORKS = {
    "icn_cnn": NetworkSpec(
        image_shape=(28, 28, 1),
        batch_size=64,
        cpu_repeat_count=16,
        multiply_adds=67**2 * 64 + 32**2 * 64 * 128 + 16**2 * 128 * 256 + 7**2 * 256 * 512,
    ),
    "resnet32": NetworkSpec(
        image_shape=(32, 32, 3),
        batch_size=128,
        cpu_repeat_count=6,
        multiply_adds=94**2 * 16 * (3 + 10 * 16)
        + (47**2 * 16 + 9 * 46**2 * 32) * 32
        + (23**2 * 32 + 9 * 22**2 * 64) * 64,
    ),
}


def get_image_count(model_name: str, workload: str) -> int:
    """Return the batch size of a training step, or the chain count of an input gradient."""
    return NETWORKS[model_name].batch_size if workload == "training step" else CHAIN_COUNT


def make_random_batch(image_count: int, image_shape: tuple) -> tuple[np.ndarray, np.ndarray]:
    """Return uniform images, and labels of ten classes."""
    random = np.random.default_rng(0)
    images = random.random((image_count, *image_shape), np.float32)
    return images, random.integers(0, 10, image_count, np.int32)


def build_floor(model_name: str, workload: str, image_count: int) -> BenchmarkCase:
    """Return the workload's arithmetic, done at the rate of a large matrix product."""
    operation_count = 2 * NETWORKS[model_name].multiply_adds * PASS_COUNTS[workload] * image_count
    side, product_count = 2048 if jax.default_backend() == "cpu" else 8192, 4
    matrix = jax.random.uniform(jax.random.key(0), (side, side), get_compute_dtype("auto"))
    multiply = jax.jit(lambda x: jnp.dot(x, x, preferred_element_type=jnp.float32))

    def run() -> None:
        for _ in range(product_count):
            multiply(matrix).block_until_ready()

    return BenchmarkCase(run, product_count * 2 * side**3 / operation_count)


def make_scnn_config() -> ConfigDict:
    """Return SCNN's default warps on the network of its paper."""
    config = icnjax.configs.defaults()
    config.method = "scnn"
    config.model.name = "scnn_cnn"
    return config


def make_round_config(warm_up_rounds: int) -> tuple[ConfigDict, float]:
    """Return ICN on enlarged bundled digits, and the learning rate of the timed round."""
    config = icnjax.configs.defaults()
    config.data.image_size = 28
    config.train.epochs = 2.0
    config.icn.pool_size = 2000
    # A small rate in the timed round keeps both sides' networks, and so their work, similar.
    config.optimizer.drop_rounds = (warm_up_rounds - 1, warm_up_rounds)
    return config, config.optimizer.learning_rate / 100
