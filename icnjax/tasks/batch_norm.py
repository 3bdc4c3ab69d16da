"""A Flax interceptor that computes BatchNorm statistics from the real images of all devices."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.module import Args, Interceptor, InterceptorContext, Kwargs

from icnjax import devices
from icnjax.errors import UsageError


def make_masked_batch_norm_interceptor(
    is_real: jax.Array, *, has_synthetic_rows: bool = True
) -> Interceptor:
    """Create an interceptor that excludes synthetic images from all BatchNorm statistics.

    Synthetic images are then normalized as they were during synthesis, and the running statistics
    describe real images only. A `mask` that the model passes itself is intersected with `is_real`.
    On several devices, a BatchNorm without an `axis_name` averages its statistics over the device
    axis, and one that has an `axis_name` keeps it.

    Args:
        is_real: Boolean array of shape (N,), False for the synthetic rows of the batch.
        has_synthetic_rows: Whether `is_real` can contain False. The mask is traced, so the caller
            must state this statically. If False, a BatchNorm whose input does not have the batch
            as its leading axis runs unmasked.

    Returns:
        An interceptor for `flax.linen.intercept_methods`. If `has_synthetic_rows` is True, it
        raises `UsageError` when a BatchNorm computes statistics from an input whose shape is not
        (N, ..., channels).
    """

    def intercept_call(
        next_method: Callable[..., object], args: Args, kwargs: Kwargs, context: InterceptorContext
    ) -> object:
        module = context.module
        if not isinstance(module, nn.BatchNorm) or context.method_name != "__call__":
            return next_method(*args, **kwargs)
        arguments = dict(zip(("x", "use_running_average"), args, strict=False)) | kwargs
        if module.use_running_average or arguments.get("use_running_average"):
            return next_method(*args, **kwargs)  # This call computes no statistics.

        if module.axis_name is None and devices.get_axis_size() > 1:
            # The clone shares the module's scope, and therefore its variable path. Its call is
            # intercepted too, and receives the mask then.
            synchronized_module = module.clone(parent=module.scope, axis_name=devices.AXIS_NAME)
            return synchronized_module(*args, **kwargs)

        x = arguments["x"]
        if x.ndim > 1 and len(x) == len(is_real):
            mask = jnp.broadcast_to(jnp.expand_dims(is_real, range(1, x.ndim)), x.shape)
            if kwargs.get("mask") is not None:
                mask = jnp.logical_and(mask, kwargs["mask"])
            kwargs = {**kwargs, "mask": mask}
        elif has_synthetic_rows:
            raise UsageError(
                f"The input of the BatchNorm layer {'/'.join(module.path)!r} must have shape "
                f"({len(is_real)}, ..., channels), with one row per image, got {x.shape}. The "
                "method adds synthetic images to the batch, and they cannot be excluded from this "
                "layer's statistics. Keep the batch as the leading axis, or use LayerNorm or "
                "GroupNorm."
            )
        return next_method(*args, **kwargs)

    return intercept_call
