import jax
import numpy as np
import pytest


@pytest.fixture(scope="session")
def transform_real_batch():
    """Runs a method's `transform_batch` on training images under `jit`, with no device axis."""

    def run(method, context, indices, state=None):
        @jax.jit
        def transform(images, labels, indices, state):
            key, traced_context = jax.random.key(0), context._replace(images=images, labels=labels)
            if state is None:
                state = method.init(key, traced_context)
            real_batch = traced_context.get_real_batch(indices)
            batch, _ = method.transform_batch(key, state, traced_context, real_batch)
            return batch

        return jax.device_get(transform(context.images, context.labels, np.array(indices), state))

    return run
