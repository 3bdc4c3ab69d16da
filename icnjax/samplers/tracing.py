"""Support for searches and random sampling under `jax.grad` and `jax.shard_map`."""

from collections.abc import Callable

import jax
from jax import lax

from icnjax.samplers.base import PyTree


def call_without_gradient[Result](function: Callable[[], Result]) -> Result:
    """Call a closure so that its result is a constant for differentiation.

    `stop_gradient` is applied to the arrays that `function` closes over, not to its result.
    Autodiff therefore never enters it: a `while_loop` has no reverse mode, and differentiating a
    search would also take second derivatives of the network.

    Args:
        function: A traceable function without arguments.

    Returns:
        The result of `function`.
    """
    converted_function, closed_over_arrays = jax.closure_convert(function)
    return converted_function(*lax.stop_gradient(closed_over_arrays))


def _get_varying_axes(array: jax.Array) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


def _is_tracking_varying_axes() -> bool:
    """Check for `shard_map(check_vma=True)`. `pmap` has manual axes too, but no such check."""
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    return any(_get_varying_axes(lax.axis_index(axis)) for axis in manual_axes)


def match_varying_axes[Tree](tree: Tree, compute_reference: Callable[[], PyTree]) -> Tree:
    """Mark a pytree as varying over the `shard_map` axes over which a reference result varies.

    A loop carry must vary over the same axes before and after each iteration, and a random key
    must vary over all the axes over which the parameters of its distribution do.

    Args:
        tree: The arrays to cast. Their values do not change.
        compute_reference: A function without arguments. It is traced but not run, and only inside
            a `shard_map` that checks varying axes.

    Returns:
        `tree`, with every leaf varying over all the axes over which any leaf of the reference does.
    """
    if not _is_tracking_varying_axes():
        return tree
    reference_axes: set[str] = set()
    for reference_type in jax.make_jaxpr(compute_reference)().out_avals:
        reference_axes |= reference_type.manual_axis_type.varying

    def cast_leaf(leaf: jax.Array) -> jax.Array:
        missing_axes = sorted(reference_axes - _get_varying_axes(leaf))
        return lax.pcast(leaf, tuple(missing_axes), to="varying")

    return jax.tree.map(cast_leaf, tree)
