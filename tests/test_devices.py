import jax
import jax.numpy as jnp
import numpy as np

from icnjax import devices

FOUR_DEVICE_PROGRAM = """
import jax, numpy as np
from icnjax import devices
from icnjax.evaluation.batching import make_array_mapper

assert devices.get_device_count() == 4
assert devices.get_axis_size() == 1
scale_images = make_array_mapper(lambda scale, images: scale * images[:, 0, 0, 0])
for count in (1, 7, 513, 1030):
    images = np.arange(count, dtype=np.float32).reshape(-1, 1, 1, 1)
    assert scale_images(2.0, images).tolist() == list(range(0, 2 * count, 2))

def sample_per_device(key):
    assert devices.get_axis_size() == 4
    return devices.gather(jax.random.uniform(devices.derive_device_key(key), (1,)), 4)

print(len(set(devices.parallelize(sample_per_device)(jax.random.key(0)).tolist())))
"""


def apply_helpers(values):
    return {
        "axis_size": devices.get_axis_size(),
        "shard": devices.share(values),
        "gathered": devices.gather(devices.share(values), len(values)),
        "sum": devices.sum_across_devices(values),
        "mean": devices.average_across_devices(values),
        "chunked": devices.map_in_chunks(lambda _, chunk: 2 * chunk, values, 2),
    }


def test_four_devices_process_each_image_once_with_distinct_keys(run_python):
    output = run_python("-c", FOUR_DEVICE_PROGRAM, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    assert output == "4\n"


def test_helpers_are_identities_without_a_bound_axis():
    values = np.arange(5)
    results = jax.jit(apply_helpers)(values)
    assert results["axis_size"] == 1
    for name in ("shard", "gathered", "sum", "mean"):
        np.testing.assert_array_equal(results[name], values)
    np.testing.assert_array_equal(results["chunked"], 2 * values)


def test_helpers_follow_the_axis_size_instead_of_the_device_count():
    values = jnp.arange(5)
    run = jax.vmap(lambda: apply_helpers(values), axis_name=devices.AXIS_NAME, axis_size=3)
    results = jax.jit(run)()
    assert results["axis_size"].tolist() == [3] * 3
    assert results["shard"].tolist() == [[0, 1], [2, 3], [4, 4]]
    for name, factor in {"gathered": 1, "sum": 3, "mean": 1, "chunked": 2}.items():
        np.testing.assert_array_equal(results[name], np.tile(factor * np.arange(5), (3, 1)))


def test_derive_device_key_folds_in_the_index_only_where_the_axis_is_bound():
    key = jax.random.key(0)
    assert jax.jit(devices.derive_device_key)(key) == key
    derive_keys = jax.vmap(devices.derive_device_key, axis_name=devices.AXIS_NAME)
    assert derive_keys(key[None])[0] == jax.random.fold_in(key, 0)
