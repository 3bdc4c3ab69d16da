"""The `icn` method: reclassification-by-synthesis, algorithm 1 of Jin, Lazarow and Tu (2017)."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from icnjax import devices
from icnjax.checks import check_integer, check_number
from icnjax.errors import UsageError, get_by_name
from icnjax.memory import get_device_batch_size
from icnjax.methods.base import Batch, Context, Method, Metrics, PicturesByTitle
from icnjax.methods.icn_loss import (
    DEFAULT_ALPHA,
    DEFAULT_ANCHOR,
    DEFAULT_NEGATIVE_BATCH_SIZE,
    add_input_noise,
    append_negatives,
    check_icn_loss_settings,
    make_icn_loss_hook,
    sample_reference_noise,
)
from icnjax.methods.image_buffer import DEFAULT_POOL_SIZE, ImageBuffer, create_method_pool
from icnjax.methods.synthesis import (
    DEFAULT_CONFIDENCE,
    DEFAULT_MAX_STEPS,
    DEFAULT_SAMPLER,
    DEFAULT_SLOTS,
    make_chain_class_grid,
    synthesize_class_grid,
)
from icnjax.ops.dtypes import convert_to_float
from icnjax.samplers import Sampler
from icnjax.samplers.stopping import make_logit_stopping_rule
from icnjax.storage.run_directory import History
from icnjax.tasks import Task

_STALL_SUCCESS_RATE = 0.1
_STALL_ROUND_COUNT = 3
_MAX_REFERENCE_IMAGES = 256
# Without input noise, BatchNorm amplifies a sampler's faint noise until it identifies negatives.
_BATCH_NORM_NOISE_STDDEV = 0.05

type _ChainInitializer = Callable[[jax.Array, ImageBuffer, Context, jax.Array], jax.Array]


def _initialize_from_noise(
    key: jax.Array, pool: ImageBuffer, context: Context, classes: jax.Array
) -> jax.Array:
    return sample_reference_noise(key, (*classes.shape, *context.image_shape))


def _initialize_from_other_classes(
    key: jax.Array, pool: ImageBuffer, context: Context, classes: jax.Array
) -> jax.Array:
    """Sample each chain's image uniformly from the training images of all other classes."""
    ranges = context.get_class_ranges(classes)
    ranks = jax.random.randint(key, classes.shape, 0, len(context.labels) - ranges.counts)
    ranks = jnp.where(ranks < ranges.offsets, ranks, ranks + ranges.counts)
    return convert_to_float(context.images[ranges.sorted_indices[ranks]])


def _initialize_from_previous_round(
    key: jax.Array, pool: ImageBuffer, context: Context, classes: jax.Array
) -> jax.Array:
    """Continue the chains of the previous round or, in the first round, start from noise."""
    noise = _initialize_from_noise(key, pool, context, classes)
    previous_images, _ = pool.get_newest_images(classes.size)
    return jnp.where(pool.added > 0, previous_images.reshape(noise.shape), noise)


CHAIN_INITIALIZERS: dict[str, _ChainInitializer] = {
    "noise": _initialize_from_noise,
    "real": _initialize_from_other_classes,
    "chains": _initialize_from_previous_round,
}

# The total weight of a step's negatives. It is 0 while the pool is empty.
_WEIGHTINGS: dict[str, Callable[[ImageBuffer, Context], jax.Array]] = {
    "equal": lambda pool, context: jnp.where(pool.size > 0, 1.0, 0.0),
    "by_size": lambda pool, context: pool.size / len(context.labels),
}


def _estimate_real_logit(key: jax.Array, context: Context, quantile: float) -> jax.Array:
    """Estimate a quantile of the true-class logits of training images, from a random sample."""
    count = min(_MAX_REFERENCE_IMAGES, 8 * get_device_batch_size(context.image_shape))
    is_generative = context.labels >= context.task.generative_classes.start
    sampling_weights = is_generative.astype(jnp.float32)
    indices = jax.random.choice(key, len(context.labels), (count,), p=sampling_weights)
    logits = context.compute_real_logits(indices)
    return jnp.quantile(context.get_real_batch(indices).get_target_logits(logits), quantile)


def _get_stall_warnings(history: History) -> list[str]:
    success_rates = [metrics["chain_success"] for metrics in history[-_STALL_ROUND_COUNT:]]
    if max(success_rates) >= _STALL_SUCCESS_RATE:
        return []
    return [
        f"Synthesis has stalled: under {_STALL_SUCCESS_RATE:.0%} of the chains reach their "
        "threshold, so the pseudo-negatives are not hard. Raise icn.max_steps, try a larger or a "
        "smaller step_size for the sampler, and keep icn.anchor above 0."
    ]


def icn(
    *,
    alpha: float = DEFAULT_ALPHA,
    anchor: float = DEFAULT_ANCHOR,
    batch_size: int = DEFAULT_NEGATIVE_BATCH_SIZE,
    weighting: str = "equal",
    chains: int = 200,
    pool_size: int = DEFAULT_POOL_SIZE,
    start: str = "noise",
    sampler: Sampler = DEFAULT_SAMPLER,
    max_steps: int = DEFAULT_MAX_STEPS,
    slots: int = DEFAULT_SLOTS,
    stop: str = "real",
    confidence: float = DEFAULT_CONFIDENCE,
    quantile: float = 0.5,
    grain: float | None = None,
) -> Method:
    """Introspective training: each round's classifier synthesizes negatives for the later rounds.

    This adapts `synthesize_negatives`, `ImageBuffer` and `compute_icn_loss` to the trainer. See
    Jin, Lazarow and Tu, "Introspective Classification with Convolutional Nets" (2017).

    Args:
        alpha: The weight of the penalty on negatives, in [0, 1). See `compute_icn_loss`.
        anchor: The weight of the term that keeps the logits of real images high, at least 0.
        batch_size: The number of negatives in a training step, on all devices together.
        weighting: `equal` gives the negatives of a step a total weight of 1. `by_size` gives them
            the ratio of the pool's size to the training set's size.
        chains: The number of images to synthesize per round. It is rounded up to a multiple of the
            number of generative classes.
        pool_size: The capacity of the buffer of negatives, at least one round's images.
        start: The initial images: `noise`, `real` for training images of other classes, or `chains`
            for the results of the previous round.
        sampler: The update rule of the chains. The default is `samplers.adam()`.
        max_steps: The largest number of steps of a chain, in [1, 1,000,000].
        slots: How many chains advance at once on each device, in [1, 65,536].
        stop: A chain stops when its logit exceeds 0 (`positive`), the logit of `confidence`
            (`confident`) or the `quantile` of real images' logits (`real`), or only after
            `max_steps` (`steps`).
        confidence: The probability for `stop="confident"`, in (0, 1).
        quantile: The quantile for `stop="real"`, in [0, 1].
        grain: The largest standard deviation of `add_input_noise`, in [0, 1]. None means 0.05 for
            a network with BatchNorm, and 0 for any other.

    Returns:
        A method whose state is an `ImageBuffer`.

    Raises:
        UsageError: If a setting is out of range or unknown.
    """
    check_icn_loss_settings("icn", alpha=alpha, anchor=anchor, batch_size=batch_size)
    check_integer("icn.chains", chains, 1, 1_000_000)
    check_integer("icn.pool_size", pool_size, 1)
    check_integer("icn.max_steps", max_steps, 1, 1_000_000)
    check_integer("icn.slots", slots, 1, 65_536)
    check_number("icn.confidence", confidence, 0, 1, exclude_minimum=True, exclude_maximum=True)
    check_number("icn.quantile", quantile, 0, 1)
    if grain is not None:
        check_number("icn.grain", grain, 0, 1)
    if not callable(sampler):
        raise UsageError(f"icn.sampler must be a sampler such as samplers.adam(), got {sampler!r}.")
    initialize_chains = get_by_name("icn.start", start, CHAIN_INITIALIZERS)
    stopping_rule = make_logit_stopping_rule(stop, confidence=confidence)
    compute_total_weight = get_by_name("icn.weighting", weighting, _WEIGHTINGS)

    def get_chain_classes(context: Context) -> jax.Array:
        chains_per_class = math.ceil(chains / len(context.task.generative_classes))
        return make_chain_class_grid(context.network, chains_per_class)

    def get_noise_stddev(context: Context) -> float:
        if grain is not None:
            return grain
        return _BATCH_NORM_NOISE_STDDEV if "batch_stats" in context.variables else 0.0

    def init(key: jax.Array, context: Context) -> ImageBuffer:
        chain_count = get_chain_classes(context).size
        return create_method_pool("icn", pool_size, chain_count, context.image_shape)

    def refresh(key: jax.Array, pool: ImageBuffer, context: Context) -> tuple[ImageBuffer, Metrics]:
        # Stored runs depend on the order of these keys.
        real_key, start_key, chain_key = jax.random.split(key, 3)
        real_logit = _estimate_real_logit(real_key, context, quantile)
        stopping_criterion, threshold = stopping_rule(real_logit)
        classes = get_chain_classes(context)
        # Keys and images are sampled before sharding, so they do not depend on the device count.
        result = synthesize_class_grid(
            devices.share(jax.random.split(chain_key, classes.shape)),
            context.network,
            context.variables,
            devices.share(initialize_chains(start_key, pool, context, classes)),
            sampler=sampler,
            stop=stopping_criterion,
            max_steps=max_steps,
            slots=slots,
        )
        result = devices.gather(result, len(classes))
        pool = pool.add(lax.collapse(result.position, 0, 2), classes.ravel())
        return pool, {
            "chain_success": (result.value > threshold).mean(),
            "chain_steps": result.steps.mean(),
            "chain_steps_max": result.steps.max(),
            "threshold": jnp.asarray(threshold),
            "real_logit": real_logit,
            "synthetic_logit": result.value.mean(),
            "pool_size": pool.size,
        }

    def transform_batch(
        key: jax.Array, pool: ImageBuffer, context: Context, batch: Batch
    ) -> tuple[Batch, ImageBuffer]:
        # Stored runs sample the pool with `key` itself, and the noise with `fold_in(key, 1)`.
        images, classes = pool.sample_images(key, devices.get_shard_size(batch_size))
        batch = append_negatives(batch, images, classes, compute_total_weight(pool, context))
        max_stddev = get_noise_stddev(context)
        if max_stddev > 0:
            noise_key = jax.random.fold_in(key, 1)
            batch = batch._replace(images=add_input_noise(noise_key, batch.images, max_stddev))
        return batch, pool

    def get_pictures(pool: ImageBuffer, context: Context) -> PicturesByTitle:
        return {"Pseudo-negatives": pool.get_newest_images(get_chain_classes(context).size)}

    def anchors_logits(task: Task) -> bool:
        covers_all_classes = len(task.generative_classes) == task.num_classes
        return alpha > 0 and covers_all_classes and (anchor > 0 or not task.shift_invariant)

    return Method(
        "icn",
        init=init,
        refresh=refresh,
        transform_batch=transform_batch,
        adjust_loss=make_icn_loss_hook(alpha=alpha, anchor=anchor),
        pictures=get_pictures,
        warnings=_get_stall_warnings,
        anchors_logits=anchors_logits,
        settings={
            "alpha": alpha,
            "anchor": anchor,
            "batch_size": batch_size,
            "weighting": weighting,
            "chains": chains,
            "pool_size": pool_size,
            "start": start,
            "sampler": sampler,
            "max_steps": max_steps,
            "slots": slots,
            "stop": stop,
            "confidence": confidence,
            "quantile": quantile,
            "grain": grain,
        },
        needs_image_labels=True,
    )
