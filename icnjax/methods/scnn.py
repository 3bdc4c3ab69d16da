"""The `scnn` method: self-competitive training, from Saberi and Faghih (2020)."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from icnjax import devices
from icnjax.checks import check_integer, check_number
from icnjax.data.segmentation.label_map import IGNORE_LABEL
from icnjax.errors import UsageError, build_unknown_name_error
from icnjax.memory import get_device_batch_size
from icnjax.methods.base import (
    REPORT_IMAGE_COUNT,
    REPORT_MASK_COUNT,
    Batch,
    Context,
    Method,
    Metrics,
    Pictures,
)
from icnjax.methods.image_buffer import DEFAULT_POOL_SIZE, ImageBuffer, create_method_pool
from icnjax.methods.transform_search import (
    DEFAULT_ALPHA,
    DEFAULT_EDGE,
    DEFAULT_MAX_STEPS,
    DEFAULT_SPREAD,
    DEFAULT_STEP_SIZE,
    build_transform,
    compute_margins,
    find_hard_segmentation_transforms,
    find_hard_transforms,
    sample_initial_parameters,
)
from icnjax.ops import OPERATIONS, Operation, convert_to_float, convert_to_uint8
from icnjax.tasks.segmentation_losses import compute_pixel_cross_entropy

DEFAULT_OPERATION_NAMES = ("affine", "elastic")
_SCHEDULES = ("step", "cycle")
_MAX_CHUNK_SIZE = 64


class ScnnState(NamedTuple):
    """The state of `scnn`. Checkpoints store these fields by name and in this order.

    Attributes:
        shown: The images for the report: the same training images after every round, and the hard
            examples derived from them.
        pool: The hard examples of earlier rounds with `schedule="cycle"`, and otherwise None.
    """

    shown: Pictures
    pool: ImageBuffer | None


class _HardExamples(NamedTuple):
    images: jax.Array
    targets: jax.Array
    erased_mask: jax.Array | None


def _select_report_indices(context: Context) -> jax.Array:
    """Select the first training images of each class, with the classes interleaved."""
    if context.task.per_pixel:
        return jnp.arange(len(context.labels))[:REPORT_MASK_COUNT]
    ranges = context.get_class_ranges(context.labels)
    ranks_in_class = jnp.arange(len(context.labels)) - ranges.offsets[ranges.sorted_indices]
    return ranges.sorted_indices[jnp.argsort(ranks_in_class)[:REPORT_IMAGE_COUNT]]


def _select_hard_rows(is_synthetic: jax.Array, share: float) -> jax.Array:
    """Mask the first `ceil(share * real row count)` real rows, among the leading rows of a batch.

    The synthetic flags are traced, so the length of the mask is the static upper bound
    `ceil(share * row count)`. Methods append their negatives, so the real rows come first.
    """
    # The table is computed in Python: float32 would round some of the products differently.
    hard_counts = [math.ceil(share * real_count) for real_count in range(len(is_synthetic) + 1)]
    is_real = ~is_synthetic
    hard_count = jnp.array(hard_counts)[jnp.count_nonzero(is_real)]
    is_hard = is_real & (jnp.cumsum(is_real) <= hard_count)
    return is_hard[: hard_counts[-1]]


def _replace_leading_rows(array: jax.Array, rows: jax.Array, *, mask: jax.Array) -> jax.Array:
    """Overwrite the first `len(mask)` rows of `array` with `rows`, where `mask` is true."""
    count = len(mask)
    broadcast_mask = jnp.expand_dims(mask, range(1, array.ndim))
    return array.at[:count].set(jnp.where(broadcast_mask, rows, array[:count]))


def _evaluate_hard_examples(
    context: Context, originals: jax.Array, examples: _HardExamples
) -> tuple[Pictures, Metrics]:
    """Describe hard examples for the report, and measure the difficulty of each."""
    logits = context.logits(examples.images)
    labels = examples.targets.argmax(-1)
    if context.task.per_pixel:
        labels = jnp.where(examples.targets.any(-1), labels, IGNORE_LABEL).astype(jnp.uint8)
        top_incorrect_classes = None
        metrics = {"hard_loss": compute_pixel_cross_entropy(logits, examples.targets)}
    else:
        margins, top_incorrect_classes = compute_margins(logits, labels)
        metrics = {"hard_margin": margins, "hard_accuracy": margins > 0}
    pictures = Pictures(
        images=convert_to_uint8(examples.images),
        classes=labels,
        originals=convert_to_uint8(originals),
        rivals=top_incorrect_classes,
        erased=examples.erased_mask,
    )
    return pictures, metrics


def scnn(
    *,
    operations: Mapping[str, Operation] | None = None,
    edge: str = DEFAULT_EDGE,
    schedule: str = "step",
    share: float = 1.0,
    alpha: float = DEFAULT_ALPHA,
    spread: float = DEFAULT_SPREAD,
    max_steps: int = DEFAULT_MAX_STEPS,
    step_size: float = DEFAULT_STEP_SIZE,
    examples: int = 1000,
    pool_size: int = DEFAULT_POOL_SIZE,
) -> Method:
    """Self-competitive training: images are transformed towards their top incorrect class.

    This adapts `find_hard_transforms` to the trainer. See Saberi and Faghih (2020). In
    segmentation, the search raises the per-pixel loss instead, and masks move with their images.

    Args:
        operations: The operations to search, by name. None means `affine` and `elastic` with their
            default bounds.
        edge: How warps fill pixels from outside the image: `black` or `mirror`.
        schedule: `step` searches in every training step. `cycle` is the paper's schedule: it
            searches between rounds, and training samples the results from a buffer.
        share: The fraction of the real images of a batch that are hard examples, in (0, 1]. The
            others keep their random initial transform (`step`) or stay unchanged (`cycle`).
        alpha: The target probability of the top incorrect class, relative to it and the label, in
            (0, 1). 0.5 is the decision boundary.
        spread: The search starts at random within this fraction of the bounds, in [0, 1].
        max_steps: The number of gradient steps of the search, in [1, 1,000,000].
        step_size: The largest change of the parameters per step, above 0.
        examples: With `cycle`, the number of training images to search per round.
        pool_size: With `cycle`, the capacity of the buffer, at least one round's images.

    Returns:
        A method whose state is an `ScnnState`.

    Raises:
        UsageError: If a setting is out of range or unknown.
    """
    if operations is None:
        operations = {name: OPERATIONS[name]() for name in DEFAULT_OPERATION_NAMES}
    transform = build_transform("scnn", operations, edge)
    if not operations:
        raise UsageError("scnn.operations must hold at least one operation, got none.")
    if schedule not in _SCHEDULES:
        raise build_unknown_name_error("scnn.schedule", schedule, _SCHEDULES)
    check_number("scnn.share", share, 0, 1, exclude_minimum=True)
    check_number("scnn.alpha", alpha, 0, 1, exclude_minimum=True, exclude_maximum=True)
    check_number("scnn.spread", spread, 0, 1)
    check_integer("scnn.max_steps", max_steps, 1, 1_000_000)
    check_number("scnn.step_size", step_size, 0, exclude_minimum=True)
    check_integer("scnn.examples", examples, 1)
    check_integer("scnn.pool_size", pool_size, 1)

    def make_hard_examples(
        key: jax.Array, context: Context, images: jax.Array, targets: jax.Array, is_hard: jax.Array
    ) -> _HardExamples:
        """Transform all images at random, and search the leading rows where `is_hard` is true."""
        # Stored runs depend on this split, and on the search and `apply` sharing `noise_key`.
        initial_key, noise_key = jax.random.split(key)
        parameters = sample_initial_parameters(initial_key, transform, len(images), spread)
        search_count = len(is_hard)
        if context.task.per_pixel:
            find_parameters = functools.partial(
                find_hard_segmentation_transforms, targets=targets[:search_count]
            )
        else:
            find_parameters = functools.partial(
                find_hard_transforms, labels=targets[:search_count].argmax(-1), alpha=alpha
            )
        hard_parameters = find_parameters(
            noise_key,
            context.logits,
            transform,
            images[:search_count],
            initial_parameters=jax.tree.map(lambda leaf: leaf[:search_count], parameters),
            max_steps=max_steps,
            step_size=step_size,
        )
        replace_hard_rows = functools.partial(_replace_leading_rows, mask=is_hard)
        parameters = jax.tree.map(replace_hard_rows, parameters, hard_parameters)
        return _HardExamples(
            images=transform.apply(noise_key, images, parameters),
            targets=transform.move(targets, parameters) if context.task.per_pixel else targets,
            erased_mask=transform.compute_erased_mask(images, parameters),
        )

    def search_training_images(
        key: jax.Array, context: Context, indices: jax.Array
    ) -> tuple[Pictures, Metrics]:
        """Make and evaluate a hard example for any number of training images."""

        def search_chunk(chunk_index: jax.Array, chunk: jax.Array) -> tuple[Pictures, Metrics]:
            # Stored runs depend on this key, and so on the chunk size.
            chunk_key = jax.random.fold_in(devices.derive_device_key(key), chunk_index)
            originals = context.images[chunk]
            hard_examples = make_hard_examples(
                chunk_key,
                context,
                convert_to_float(originals),
                context.get_targets(chunk),
                is_hard=jnp.ones(len(chunk), bool),
            )
            return _evaluate_hard_examples(context, originals, hard_examples)

        max_chunk_size = min(_MAX_CHUNK_SIZE, get_device_batch_size(context.image_shape))
        return devices.map_in_chunks(search_chunk, indices, max_chunk_size)

    def init(key: jax.Array, context: Context) -> ScnnState:
        count = REPORT_MASK_COUNT if context.task.per_pixel else REPORT_IMAGE_COUNT
        images, labels = convert_to_uint8(context.images[:count]), context.labels[:count]
        # These are placeholders with the shapes and dtypes that `refresh` returns.
        report_images = Pictures(
            images=images,
            classes=labels,
            originals=images,
            rivals=None if context.task.per_pixel else labels,
            erased=transform.compute_erased_mask(images, transform.draw(key, len(images))),
        )
        pool = None
        if schedule == "cycle":
            images_per_round = min(examples, len(context.labels))
            pool = create_method_pool("scnn", pool_size, images_per_round, context.image_shape)
        return ScnnState(shown=report_images, pool=pool)

    def refresh(key: jax.Array, state: ScnnState, context: Context) -> tuple[ScnnState, Metrics]:
        index_key, search_key = jax.random.split(key)
        indices = _select_report_indices(context)
        report_count = len(indices)
        pool = state.pool
        if pool is not None:
            pool_indices = jax.random.permutation(index_key, len(context.labels))[:examples]
            indices = jnp.concatenate([indices, pool_indices])
        pictures, metrics = search_training_images(search_key, context, indices)
        if pool is not None:
            pool = pool.add(
                jnp.asarray(pictures.images[report_count:]),
                jnp.asarray(pictures.classes[report_count:]),
            )
        report_images = jax.tree.map(lambda leaf: leaf[:report_count], pictures)
        return ScnnState(shown=report_images, pool=pool), jax.tree.map(jnp.mean, metrics)

    def transform_batch(
        key: jax.Array, state: ScnnState, context: Context, batch: Batch
    ) -> tuple[Batch, ScnnState]:
        is_hard = _select_hard_rows(batch.synthetic, share)
        if state.pool is None:
            hard = make_hard_examples(key, context, batch.images, batch.targets, is_hard)
            return batch.replace_real_fields(images=hard.images, targets=hard.targets), state
        images, labels = state.pool.sample_images(key, len(is_hard))
        targets = jax.nn.one_hot(labels, context.task.num_classes)
        mixed_batch = batch._replace(
            images=_replace_leading_rows(batch.images, images, mask=is_hard),
            targets=_replace_leading_rows(batch.targets, targets, mask=is_hard),
        )
        return lax.cond(state.pool.size > 0, lambda: mixed_batch, lambda: batch), state

    return Method(
        "scnn",
        init=init,
        refresh=refresh,
        transform_batch=transform_batch,
        # Runs store the images under this title.
        pictures=lambda state, context: {"Hard versions": state.shown},
        settings={
            "operations": operations,
            "edge": edge,
            "schedule": schedule,
            "share": share,
            "alpha": alpha,
            "spread": spread,
            "max_steps": max_steps,
            "step_size": step_size,
            "examples": examples,
            "pool_size": pool_size,
        },
        needs_image_labels=schedule == "cycle",
    )
