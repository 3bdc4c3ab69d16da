import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from icnjax import data
from icnjax.data.splits import assign_stratified_folds, resample_held_out_indices


@given(
    train_size=st.integers(20, 150),
    validation_fraction=st.sampled_from([0, 0.1, 0.5]),
    seed=st.integers(0, 99),
)
def test_load_samples_balanced_subset_that_includes_validation_split(
    train_size, validation_fraction, seed
):
    labels = np.repeat(range(4), [40, 60, 50, 100])
    index_images = np.arange(250, dtype=np.uint8).reshape(-1, 1, 1)
    dataset = data.load(
        {"images": index_images, "labels": labels},
        seed=seed,
        train_size=train_size,
        validation_fraction=validation_fraction,
    )
    train_indices = dataset.train.images.ravel().tolist()
    validation_indices = dataset.validation.images.ravel().tolist() if validation_fraction else []
    indices = train_indices + validation_indices
    assert len(set(indices)) == len(indices) == train_size
    assert len(validation_indices) == round(train_size * validation_fraction)
    assert np.ptp(np.bincount(labels[indices])) <= 1
    assert np.ptp(np.bincount(labels[validation_indices], minlength=4)) <= 2
    np.testing.assert_array_equal(labels[train_indices], dataset.train.labels)


@given(
    examples=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=1),
    fold_count=st.integers(2, 6),
)
def test_assign_stratified_folds_keeps_groups_together_and_every_class_trainable(
    examples, fold_count
):
    labels, group_ids = np.array(examples).T
    fold_indices = assign_stratified_folds(labels, group_ids, [1] * fold_count, seed=0)
    for group_id in set(group_ids):
        assert len(set(fold_indices[group_ids == group_id])) == 1
    for fold in range(fold_count):
        train_indices = resample_held_out_indices(labels, fold_indices == fold)
        assert (labels[train_indices] == labels).all()
        assert (fold_indices[train_indices] != fold).all()
