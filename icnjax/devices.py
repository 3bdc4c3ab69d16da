"""Data parallelism. This is the only module that uses `jax.pmap`.

Every device receives the same arguments and returns the same results. Inside `parallelize`, a
function selects its shard of the work with `share`, and combines the results with `gather` or
`average_across_devices`. Where the axis `AXIS_NAME` is not bound, as under a plain `jax.jit`, its
size counts as 1 and these functions return their input, so the same code runs there too.
"""

import math
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

type PyTree = Any

AXIS_NAME = "devices"


def get_device_count() -> int:
    """Count the devices of all processes. Traced code uses `get_axis_size` instead.

    Returns:
        The size that the device axis has inside `parallelize`.
    """
    return jax.device_count()


def get_device_kinds() -> list[str]:
    """List the hardware in use.

    Returns:
        The `device_kind` of each device of all processes.
    """
    return [device.device_kind for device in jax.devices()]


def is_axis_bound() -> bool:
    """Check whether the calling code is traced inside a map over `AXIS_NAME`.

    Returns:
        True inside `parallelize`, or inside any `pmap`, `shard_map` or `vmap` with that axis name.
    """
    try:
        lax.axis_size(AXIS_NAME)
    except NameError:
        return False
    return True


def get_axis_size() -> int:
    """Get the number of devices that run the calling code.

    Returns:
        The size of the axis `AXIS_NAME`, or 1 if it is not bound.
    """
    return lax.axis_size(AXIS_NAME) if is_axis_bound() else 1


def get_shard_size(total_size: int) -> int:
    """Get the number of items that each device processes.

    Args:
        total_size: The number of items on all devices together.

    Returns:
        `total_size` divided by the axis size, rounded up.
    """
    return math.ceil(total_size / get_axis_size())


def replicate[Tree](tree: Tree) -> Tree:
    """Copy a pytree to every local device.

    The sharding equals that of the results of `parallelize`, so passing those results back in
    place of `tree` does not trigger another compilation.

    Args:
        tree: A pytree of arrays.

    Returns:
        The same values, replicated.
    """
    mesh = Mesh(np.array(jax.local_devices()), (AXIS_NAME,))
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


def _make_mapped_argument() -> np.ndarray:
    """Make the dummy argument that gives `pmap` its axis, since all others are replicated."""
    return np.zeros(jax.local_device_count(), np.int32)


class ParallelFunction:
    """A compiled function that runs once on each device, with replicated arguments and results.

    Args:
        function: The function that each device runs.
    """

    def __init__(self, function: Callable[..., PyTree]) -> None:
        self._mapped_function = jax.pmap(
            lambda _, args: function(*args), AXIS_NAME, in_axes=(0, None), out_axes=None
        )

    def __call__(self, *args: PyTree) -> PyTree:
        return self._mapped_function(_make_mapped_argument(), args)

    def estimate_memory_bytes(self, compiler: Executor, *args: PyTree) -> Future[int]:
        """Compile the function without running it, and report its memory usage.

        Args:
            compiler: The executor that compiles in the background.
            *args: The arguments of a call.

        Returns:
            A future of the bytes of arguments, temporaries and results on each device.
        """
        lowered = self._mapped_function.lower(_make_mapped_argument(), args)

        def measure_memory() -> int:
            usage = lowered.compile().memory_analysis()
            return (
                usage.argument_size_in_bytes + usage.temp_size_in_bytes + usage.output_size_in_bytes
            )

        return compiler.submit(measure_memory)


def parallelize(function: Callable[..., PyTree]) -> ParallelFunction:
    """Compile a function to run once on each device, with the axis `AXIS_NAME` bound.

    Args:
        function: A function of pytrees, whose results must be equal on all devices.

    Returns:
        A callable that takes the same positional arguments.
    """
    return ParallelFunction(function)


def derive_device_key(key: jax.Array) -> jax.Array:
    """Derive a different random key on each device.

    Args:
        key: A key that is equal on all devices.

    Returns:
        `key` with the device index folded in, or `key` itself if the axis is not bound.
    """
    if not is_axis_bound():
        return key
    # The index is folded in on a single device too: stored runs resume with these keys.
    return jax.random.fold_in(key, lax.axis_index(AXIS_NAME))


def share[Tree](tree: Tree) -> Tree:
    """Select this device's shard of the leading axis of every leaf.

    Args:
        tree: A pytree of arrays that are equal on all devices.

    Returns:
        Consecutive rows of each leaf, `get_shard_size(len(leaf))` in number. Where the axis size
        does not divide the length, the last row is repeated as padding.
    """
    if get_axis_size() == 1:
        return tree

    def select_shard(array: jax.Array) -> jax.Array:
        shard_size = get_shard_size(len(array))
        indices = lax.axis_index(AXIS_NAME) * shard_size + jnp.arange(shard_size)
        return jnp.take(array, indices, axis=0, mode="clip")

    return jax.tree.map(select_shard, tree)


def gather[Tree](tree: Tree, row_count: int) -> Tree:
    """Concatenate the shards of all devices. This is the inverse of `share`.

    Args:
        tree: This device's shard of each leaf.
        row_count: The length of the leaves before `share`. Later rows are dropped as padding.

    Returns:
        A pytree whose leaves have `row_count` rows and are equal on all devices.
    """
    if is_axis_bound():
        tree = lax.all_gather(tree, AXIS_NAME, tiled=True)
    return jax.tree.map(lambda array: array[:row_count], tree)


def sum_across_devices[Tree](tree: Tree) -> Tree:
    """Sum every leaf over the device axis.

    Args:
        tree: This device's values.

    Returns:
        The sums, which are equal on all devices.
    """
    return lax.psum(tree, AXIS_NAME) if is_axis_bound() else tree


def average_across_devices[Tree](tree: Tree) -> Tree:
    """Average every leaf over the device axis.

    Args:
        tree: This device's values.

    Returns:
        The means, which are equal on all devices.
    """
    # For `pmean` over a single device, XLA would copy every gradient.
    return tree if get_axis_size() == 1 else lax.pmean(tree, AXIS_NAME)


def map_in_chunks[Result](
    function: Callable[[jax.Array, jax.Array], Result], indices: jax.Array, max_chunk_size: int
) -> Result:
    """Apply a function to indices in chunks of bounded size, which the devices divide among them.

    Args:
        function: Maps the index of a chunk on this device, and the chunk of `indices`, to a
            pytree whose leaves have one row for each element of the chunk.
        indices: An integer array of shape (N,), equal on all devices.
        max_chunk_size: The largest number of indices in one call of `function`.

    Returns:
        The results in the order of `indices`, with N rows, equal on all devices.
    """
    shard = share(indices)
    chunk_count = math.ceil(len(shard) / max_chunk_size)
    # `resize` pads the last chunk with repeated indices, whose results are dropped below.
    chunks = jnp.resize(shard, (chunk_count, math.ceil(len(shard) / chunk_count)))
    results = lax.map(lambda args: function(*args), (jnp.arange(chunk_count), chunks))
    results = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[: len(shard)], results)
    return gather(results, len(indices))
