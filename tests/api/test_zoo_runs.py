import jax
import numpy as np
import pytest

import icnjax
from icnjax.models.residual import base


@pytest.mark.slow
def test_scanned_swapout_trains_with_all_methods_and_samples_at_inference(
    make_small_config, tmp_path, monkeypatch
):
    monkeypatch.setattr(base, "_MAX_UNROLLED_BLOCKS", 1)
    config = make_small_config(
        "method=scnn+icn+clonal", "model.name=swapout", "rounds=2", "icn.max_steps=3"
    )
    config.model.swapout.update(depth=14, width=0.5, survival=0.9, remat=True)
    config.scnn.update(operations=("contrast",), spread=0.2)
    config.icn.update(chains=10, slots=4, batch_size=4)
    config.optimizer.update(name="adamw", learning_rate=0.02)
    assert icnjax.train(config, tmp_path, progress=False)["test_accuracy"] > 0.5

    # The first image is repeated at the end: its logits must not depend on its batch index.
    images = icnjax.data.load("digits").test.images[[*range(64), 0]] / 255
    deterministic_logits = icnjax.load(tmp_path).logits(images)
    sampled_logits = icnjax.load(tmp_path, samples=30).logits(images)
    np.testing.assert_allclose(sampled_logits[0], sampled_logits[-1], atol=1e-4)
    difference = jax.nn.softmax(deterministic_logits) - jax.nn.softmax(sampled_logits)
    assert 0 < np.abs(difference).mean() < 0.05
