import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from icnjax.training.data_loader import get_batch_indices


@given(
    image_count=st.integers(1, 40), batch_size=st.integers(1, 50), resume_step=st.integers(1, 20)
)
def test_get_batch_indices_covers_each_epoch_and_resumes_at_any_step(
    image_count, batch_size, resume_step
):
    batches = get_batch_indices(3, image_count, batch_size, 0, image_count + resume_step)
    resumed_batches = get_batch_indices(3, image_count, batch_size, resume_step, image_count)
    np.testing.assert_array_equal(batches[resume_step:], resumed_batches)
    epochs = batches[:image_count].reshape(batch_size, image_count)
    assert (np.sort(epochs) == np.arange(image_count)).all()
