import jax
import numpy as np
import pytest

from icnjax.training.optimizers import build_optimizer

CONSTANT_SCHEDULE = {
    "learning_rate": 1.0,
    "weight_decay": 0.0,
    "clip_norm": 0.0,
    "warmup_rounds": 0.0,
    "cosine_rounds": 0,
    "drop_rounds": (),
}


def test_build_optimizer_drops_rate_after_round_and_decays_only_kernels():
    settings = CONSTANT_SCHEDULE | {"drop_rounds": (2,), "weight_decay": 0.5}
    optimizer = build_optimizer(steps_per_round=3, name="sgd", momentum=0.0, **settings)
    params = gradients = {"kernel": np.float32(1), "bias": np.float32(1)}
    compute_updates = jax.jit(optimizer.update)
    state = optimizer.init(params)
    update_history = []
    for _ in range(8):
        updates, state = compute_updates(gradients, state, params)
        update_history.append([updates["kernel"], updates["bias"]])
    np.testing.assert_allclose(update_history, [[-1.5, -1]] * 6 + [[-0.15, -0.1]] * 2, rtol=1e-6)


def test_muon_warms_up_and_orthogonalizes_only_convolution_kernels():
    settings = CONSTANT_SCHEDULE | {"warmup_rounds": 2.0}
    optimizer = build_optimizer(steps_per_round=2, name="muon", momentum=0.9, **settings)
    kernel_gradient = np.random.default_rng(0).normal(size=(3, 3, 4, 3)) * [1, 3, 9]

    @jax.jit
    def compute_first_updates(gradients):
        updates, _ = optimizer.update(gradients, optimizer.init(gradients), gradients)
        return updates

    gradients = {"kernel": kernel_gradient, "bias": np.array([2.0, -0.5])}
    updates = jax.device_get(compute_first_updates(gradients))
    singular_values = np.linalg.svd(updates["kernel"].reshape(36, 3), compute_uv=False)
    warmup_factor, update_rms = 0.25, 0.2
    np.testing.assert_allclose(singular_values, warmup_factor * update_rms * 36**0.5, rtol=0.35)
    assert (updates["kernel"] * kernel_gradient).sum() < 0
    assert updates["bias"][0] == pytest.approx(-updates["bias"][1], rel=1e-4)
    assert updates["bias"][0] < 0
