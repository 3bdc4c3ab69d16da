import jax
import numpy as np
import pytest

KEY = jax.random.key(0, impl="rbg")  # rbg is faster to compile than the default implementation.


@pytest.fixture(scope="session")
def get_variable_shapes():
    """Returns a function that computes a model's variable shapes without initializing it."""

    def get_shapes(model, images_shape):
        images = jax.ShapeDtypeStruct(images_shape, np.float32)
        return jax.eval_shape(lambda key, x: model.init(key, x, train=False), KEY, images)

    return get_shapes


@pytest.fixture(scope="session")
def count_parameters(get_variable_shapes):
    """Returns a function that counts a model's trainable scalars."""

    def count(model, images_shape):
        params = get_variable_shapes(model, images_shape)["params"]
        return sum(leaf.size for leaf in jax.tree.leaves(params))

    return count


@pytest.fixture(scope="session")
def sample_variables(get_variable_shapes):
    """Returns a function that samples a model's variables with NumPy, which compiles nothing.

    The values depend only on the path and the shape, and no variable is exactly 0 or 1.
    """

    def sample_leaf(path, leaf):
        rng = np.random.default_rng(list(jax.tree_util.keystr(path).encode()))
        name = path[-1].key
        if name == "kernel":
            fan_in = leaf.size / leaf.shape[-1]
            return np.float32(rng.normal(0, fan_in**-0.5, leaf.shape))
        offset = 1 if name in ("scale", "var") else 0
        return np.float32(offset + rng.uniform(0.1, 0.3, leaf.shape))

    def sample(model, images_shape):
        return jax.tree.map_with_path(sample_leaf, get_variable_shapes(model, images_shape))

    return sample
