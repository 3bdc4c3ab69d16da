import flax.linen as nn
import jax
import numpy as np
import pytest

from icnjax.errors import UsageError
from icnjax.models.layers import downsample_feature_map, initialize_he_normal


@pytest.mark.parametrize("shape", [(3, 3, 28, 12), (5, 5, 33, 90)])
def test_initialize_he_normal_matches_flax(shape):
    key = jax.random.key(3)
    expected = nn.initializers.he_normal()(key, shape)
    np.testing.assert_allclose(initialize_he_normal(key, shape), expected, atol=1e-7)


def test_downsample_feature_map_rejects_a_side_of_one():
    with pytest.raises(UsageError, match=r"at least 2x2, got 1x3\. Increase data\.image_size"):
        downsample_feature_map(np.zeros((2, 1, 3, 4), np.float32))
