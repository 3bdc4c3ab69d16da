"""Matrix products in the forms that XLA's CPU backend runs fast.

A gather of long contiguous slices is as fast as a copy, but a pad or a concatenation that is fused
into it is not vectorized. bfloat16 is widened to float32 whenever it is copied, unless it is copied
as an integer. Only a product that contracts the last axis of its left operand uses the bfloat16
instructions.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


def pack_operand(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Round an operand of `multiply_packed`, and store it in a dtype that is fast to copy.

    Args:
        values: A float array.
        dtype: float32 or bfloat16.

    Returns:
        float32 values, or the bits of bfloat16 values as uint16.
    """
    values = values.astype(dtype)
    return lax.bitcast_convert_type(values, jnp.uint16) if dtype == jnp.bfloat16 else values


def multiply_packed(left: jax.Array, right: jax.Array, right_axis: int = 0) -> jax.Array:
    """Multiply two matrices that come from `pack_operand`.

    Args:
        left: Shape (M, K).
        right: Shape (K, P), or (P, K) if `right_axis` is 1.
        right_axis: The axis of `right` to contract.

    Returns:
        float32 of shape (M, P).
    """
    if left.dtype == jnp.uint16:
        left = lax.bitcast_convert_type(left, jnp.bfloat16)
        right = lax.bitcast_convert_type(right, jnp.bfloat16)
    dimension_numbers = (((1,), (right_axis,)), ((), ()))
    return lax.dot_general(left, right, dimension_numbers, preferred_element_type=jnp.float32)
