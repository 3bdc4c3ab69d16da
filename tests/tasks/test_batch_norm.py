from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np
import pytest

from icnjax import devices, tasks
from icnjax.errors import UsageError

IMAGES = np.random.default_rng(0).random((6, 4, 4, 2), np.float32)
IS_REAL = np.arange(6) < 4
KEY = jax.random.key(0)


class NormalizingModel(nn.Module):
    """Calls `apply_norm(norm, images)` with a BatchNorm that stores the last batch's statistics."""

    apply_norm: Callable
    axis_name: str | None = None

    def setup(self):
        self.norm = nn.BatchNorm(momentum=0.0, axis_name=self.axis_name)

    def __call__(self, images, *, train):
        outputs = self.apply_norm(self.norm, images)
        assert self.norm.axis_name == self.axis_name, "the interceptor mutated the module"
        return outputs.reshape(images.shape).mean((1, 2))


def compute_stored_mean(model, images=IMAGES, is_real=IS_REAL, **options):
    variables = {
        "params": {"norm": {"scale": np.ones(2, np.float32), "bias": np.zeros(2, np.float32)}},
        "batch_stats": {"norm": {"mean": np.zeros(2, np.float32), "var": np.ones(2, np.float32)}},
    }
    network = tasks.Network(model, tasks.softmax(2))
    _, updated = network.compute_training_features(KEY, variables, images, is_real, **options)
    return updated["batch_stats"]["norm"]["mean"]


def normalize_images(norm, x):
    return norm(x, use_running_average=False)


def normalize_flattened_pixels(norm, x):
    return norm(x.reshape(-1, 2), use_running_average=False)


@pytest.mark.parametrize("has_synthetic_rows", [True, False])
@pytest.mark.parametrize(
    "apply_norm",
    [
        normalize_images,
        lambda norm, x: norm(x=x, use_running_average=False),
        lambda norm, x: norm(x, False, mask=None),
    ],
    ids=["positional_input", "keyword_input", "mask_none"],
)
def test_interceptor_masks_synthetic_rows(apply_norm, has_synthetic_rows):
    mean = compute_stored_mean(NormalizingModel(apply_norm), has_synthetic_rows=has_synthetic_rows)
    np.testing.assert_allclose(mean, IMAGES[:4].mean((0, 1, 2)), atol=1e-6)


def test_interceptor_intersects_the_models_mask():
    is_left_half = np.arange(4)[:, None] < 2
    model = NormalizingModel(lambda norm, x: norm(x, False, mask=is_left_half))
    expected = IMAGES[:4, :, :2].mean((0, 1, 2))
    np.testing.assert_allclose(compute_stored_mean(model), expected, atol=1e-6)


def test_interceptor_rejects_a_reshaped_batch_with_synthetic_rows():
    with pytest.raises(UsageError, match=r"'norm' must have shape \(6, .*got \(96, 2\)"):
        compute_stored_mean(NormalizingModel(normalize_flattened_pixels))


def test_interceptor_accepts_a_reshaped_batch_without_synthetic_rows():
    model = NormalizingModel(normalize_flattened_pixels)
    mean = compute_stored_mean(model, is_real=np.ones(6, bool), has_synthetic_rows=False)
    np.testing.assert_allclose(mean, IMAGES.mean((0, 1, 2)), atol=1e-6)


def test_interceptor_accepts_a_reshaped_batch_with_running_statistics():
    model = NormalizingModel(lambda norm, x: norm(x.reshape(-1, 2), True))
    np.testing.assert_array_equal(compute_stored_mean(model), [0, 0])


def test_interceptor_averages_statistics_over_the_device_axis():
    # The layer is called twice, which requires its clones to share one set of variables.
    model = NormalizingModel(lambda norm, x: norm(x, False) + norm(x=x, use_running_average=False))
    shards = IMAGES.reshape(2, 3, 4, 4, 2)
    means = jax.vmap(
        lambda shard: compute_stored_mean(model, shard, np.arange(3) < 2),
        axis_name=devices.AXIS_NAME,
    )(shards)
    expected = shards[:, :2].mean((0, 1, 2, 3))
    np.testing.assert_allclose(means, [expected, expected], atol=1e-6)


def test_interceptor_keeps_the_models_axis_name():
    model = NormalizingModel(normalize_images, axis_name="custom")
    shards = np.random.default_rng(1).random((2, 3, *IMAGES.shape), np.float32)
    map_custom_axis = jax.vmap(lambda shard: compute_stored_mean(model, shard), axis_name="custom")
    means = jax.vmap(map_custom_axis, axis_name=devices.AXIS_NAME)(shards)
    np.testing.assert_allclose(means[:, 0], shards[:, :, :4].mean((1, 2, 3, 4)), atol=1e-6)
