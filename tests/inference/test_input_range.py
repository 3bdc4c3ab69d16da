import jax
import jax.numpy as jnp
import numpy as np
import pytest

import icnjax
from icnjax.errors import UsageError
from icnjax.inference.input_range import check_input_range


@pytest.mark.parametrize("method_name", ["logits", "familiarity"])
@pytest.mark.parametrize(
    ("value", "expected_message"),
    [(255.0, "from 0 to 255"), (255, "int64 values"), (-1.0, "from -1 to 0"), (np.nan, "NaN")],
)
def test_classifier_rejects_out_of_range_values(
    trained_run_directory, method_name, value, expected_message
):
    images = np.zeros((2, 8, 8, 1), type(value))
    images[1, 3, 3] = value
    with pytest.raises(UsageError, match=expected_message):
        getattr(icnjax.load(trained_run_directory), method_name)(images)


def test_check_input_range_checks_only_concrete_floats_beyond_tolerance():
    check_input_range(np.array([-0.1, 1.1]))
    check_input_range(np.array([0, 255], np.uint8))
    check_input_range(np.zeros((0, 8, 8, 1)))
    out_of_range = jnp.array([0.0, 255.0])
    jax.eval_shape(check_input_range, out_of_range)
    with pytest.raises(UsageError, match="from 0 to 255"):
        jax.eval_shape(lambda: check_input_range(out_of_range))
