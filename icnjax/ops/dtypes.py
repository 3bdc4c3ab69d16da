"""Image dtypes and the compute dtype. Images are stored as uint8, and used as floats in [0, 1]."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from icnjax.errors import get_by_name


def convert_to_float[Images: (np.ndarray, jax.Array)](images: Images) -> Images:
    """Convert images to float32.

    Args:
        images: A NumPy or JAX array of uint8 in [0, 255], or of floats in [0, 1].

    Returns:
        The same kind of array, of float32 in [0, 1].
    """
    floats = images.astype(np.float32)
    return floats / 255 if images.dtype == np.uint8 else floats


def convert_to_uint8[Images: (np.ndarray, jax.Array)](images: Images) -> Images:
    """Round images to uint8.

    Args:
        images: A NumPy or JAX array of uint8, or of floats, which are clipped to [0, 1].

    Returns:
        The same kind of array, of uint8.
    """
    if images.dtype == np.uint8:
        return images
    return (images.clip(0, 1) * 255 + 0.5).astype(np.uint8)


def get_compute_dtype(precision: str) -> DTypeLike:
    """Get the dtype in which convolutions multiply.

    Args:
        precision: "float32", "bfloat16", or "auto", which is bfloat16 if the default backend has
            bfloat16 instructions and float32 otherwise.

    Returns:
        `jnp.float32` or `jnp.bfloat16`.

    Raises:
        UsageError: If `precision` is not one of these names.
    """
    auto_dtype = jnp.bfloat16 if _has_bfloat16_instructions() else jnp.float32
    dtypes = {"auto": auto_dtype, "float32": jnp.float32, "bfloat16": jnp.bfloat16}
    return get_by_name("precision", precision, dtypes)


@functools.cache
def _has_bfloat16_instructions() -> bool:
    if jax.default_backend() == "gpu":
        return not str(jax.devices()[0].compute_capability).startswith(("5.", "6.", "7."))
    if jax.default_backend() == "cpu":
        cpuinfo_path = Path("/proc/cpuinfo")
        return cpuinfo_path.exists() and "_bf16" in cpuinfo_path.read_text()
    return True
