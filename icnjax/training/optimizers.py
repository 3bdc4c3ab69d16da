"""Optimizers and learning rate schedules, with durations measured in rounds."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from icnjax.errors import get_by_name

_COSINE_FINAL_FRACTION = 0.02
_DROP_FACTOR = 0.1


def build_optimizer(
    steps_per_round: int,
    *,
    name: str,
    learning_rate: float,
    momentum: float,
    weight_decay: float,
    clip_norm: float,
    warmup_rounds: float,
    cosine_rounds: int,
    drop_rounds: Sequence[int],
) -> optax.GradientTransformation:
    """Build an optimizer whose schedule is the product of warmup, cosine decay and step decay.

    Args:
        steps_per_round: The number of updates in a round.
        name: `sgd`, `adamw` (Loshchilov and Hutter, 2019) or `muon` (Jordan et al., 2024).
        learning_rate: The peak learning rate.
        momentum: The decay rate of the first moment, in [0, 1).
        weight_decay: The weight decay of the parameters named `kernel`. `sgd` adds it to the
            gradient; the others decouple it.
        clip_norm: The maximum global gradient norm. 0 disables clipping.
        warmup_rounds: The duration of the linear warmup.
        cosine_rounds: The duration of the cosine decay to 2% of the peak. 0 disables it.
        drop_rounds: The rounds after which the learning rate is divided by 10.

    Returns:
        The gradient transformation, including the learning rate.

    Raises:
        UsageError: If `name` is unknown.
    """
    drop_factors = {round_number * steps_per_round: _DROP_FACTOR for round_number in drop_rounds}
    step_schedule = optax.piecewise_constant_schedule(learning_rate, drop_factors)
    if cosine_rounds:
        cosine_schedule = optax.cosine_decay_schedule(
            1.0, cosine_rounds * steps_per_round, alpha=_COSINE_FINAL_FRACTION
        )
    else:
        cosine_schedule = optax.constant_schedule(1.0)
    warmup_steps = max(warmup_rounds * steps_per_round, 1)

    def compute_learning_rate(step: ArrayLike) -> ArrayLike:
        warmup_factor = jnp.minimum((step + 1) / warmup_steps, 1)
        return step_schedule(step) * cosine_schedule(step) * warmup_factor

    clip_gradients = optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity()
    decay_weights = optax.identity()
    if weight_decay:
        decay_weights = optax.add_decayed_weights(weight_decay, mask=_make_kernel_mask)
    # Format 1: positions in the chain are checkpoint keys, so disabled entries stay as identities.
    transformations_by_name = {
        "sgd": (decay_weights, optax.trace(momentum)),
        "adamw": (optax.scale_by_adam(b1=momentum), decay_weights),
        "muon": (_scale_by_muon(momentum), decay_weights),
    }
    return optax.chain(
        clip_gradients,
        *get_by_name("optimizer", name, transformations_by_name),
        optax.scale_by_learning_rate(compute_learning_rate),
    )


def _make_kernel_mask(params: optax.Params) -> optax.Params:
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)


def _scale_by_muon(momentum: float) -> optax.GradientTransformation:
    """Use Muon, scaled to Adam's update size, for convolution kernels, and Adam elsewhere."""
    kernel_axes = optax.contrib.MuonDimensionNumbers(reduction_axis=(-4, -3, -2), output_axis=-1)
    return optax.contrib.muon(
        learning_rate=-1.0,  # Cancels Muon's sign flip, because the schedule is applied later.
        ns_steps=4,
        beta=momentum,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(
            lambda leaf: kernel_axes if leaf.ndim >= 4 else None, params
        ),
    )
