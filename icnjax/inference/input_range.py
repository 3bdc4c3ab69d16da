"""The check that the pixel values which a user passes to a trained network lie in [0, 1]."""

import jax
import numpy as np

from icnjax.errors import UsageError

# Bicubic resizing, added noise and unclipped attacks overshoot [0, 1] slightly.
_TOLERANCE = 0.25


def check_input_range(images: jax.Array | np.ndarray) -> None:
    """Check that concrete images are uint8, or have values in [0, 1] within a tolerance of 0.25.

    Args:
        images: An array of any shape. A traced array is accepted, because its values are unknown.

    Raises:
        UsageError: If a value is NaN or out of range.
    """
    if isinstance(images, jax.core.Tracer) or images.dtype == np.uint8 or images.size == 0:
        return
    # Within a trace, even an operation on a concrete JAX array would otherwise return a tracer.
    with jax.ensure_compile_time_eval():
        minimum, maximum = float(images.min()), float(images.max())
    if np.isnan(minimum) or np.isnan(maximum):
        raise UsageError("images must have values in [0, 1], but they contain NaN.")
    if minimum < -_TOLERANCE or maximum > 1 + _TOLERANCE:
        raise UsageError(
            f"images must be uint8 or have values in [0, 1], got {images.dtype} values from "
            f"{minimum:g} to {maximum:g}. Divide 8-bit values by 255, and do not normalize them."
        )
