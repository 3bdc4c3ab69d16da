import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from icnjax.errors import UsageError
from icnjax.methods import compute_icn_loss

LOGITS = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
LABELS = np.array([2, 0, 1, 1, 0])
compute_losses_and_gradients = jax.jit(
    jax.vmap(jax.value_and_grad(compute_icn_loss, argnums=1), (None, 0, None, None))
)


@settings(max_examples=32)
@given(st.lists(st.booleans(), min_size=5, max_size=5))
def test_icn_loss_and_gradient_match_numpy_for_any_row_order(flags):
    is_synthetic = np.array(flags)
    losses, gradients = compute_losses_and_gradients(1.5, LOGITS, LABELS, is_synthetic)
    signs = np.where(is_synthetic, 1, -1)
    group_sizes = np.where(is_synthetic, is_synthetic.sum(), (~is_synthetic).sum())
    signed_logits = signs * LOGITS[:, range(5), LABELS]
    expected_losses = 0.7 * 1.5 + 0.3 * (np.logaddexp(0, signed_logits) / group_sizes).sum(1)
    expected_gradients = 0.3 * signs * expit(signed_logits) / group_sizes
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-5)
    np.testing.assert_allclose(
        gradients, expected_gradients[..., None] * np.eye(3)[LABELS], atol=1e-6
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"task_loss": np.ones(5)}, AssertionError, "rank"),
        ({"logits": LOGITS}, AssertionError, "rank"),
        ({"labels": np.eye(3)[LABELS]}, AssertionError, "shape"),
        ({"labels": np.float32(LABELS)}, AssertionError, "type"),
        ({"is_synthetic": np.ones(1, bool)}, AssertionError, "shape"),
        ({"weights": np.ones((5, 1))}, AssertionError, "shape"),
        ({"alpha": 1.0}, UsageError, "alpha must be"),
    ],
)
def test_icn_loss_rejects_invalid_arguments(changes, error, message):
    arguments = {
        "task_loss": 1.0,
        "logits": LOGITS[0],
        "labels": LABELS,
        "is_synthetic": LABELS > 0,
    }
    with pytest.raises(error, match=message):
        compute_icn_loss(**arguments | changes)
