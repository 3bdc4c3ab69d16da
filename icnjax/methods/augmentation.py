"""Random data augmentation: transforms of one image, and mixtures of two."""

from collections.abc import Mapping
from types import MappingProxyType

import jax
import jax.numpy as jnp
import numpy as np

from icnjax.checks import check_integer, check_number
from icnjax.errors import UsageError
from icnjax.methods.base import Batch, Context, Method, State
from icnjax.methods.transform_search import DEFAULT_EDGE, build_transform
from icnjax.ops import Operation, convert_to_float, random_crop, random_flip


def augment(
    *,
    padding: int = 2,
    flip: bool = False,
    operations: Mapping[str, Operation] = MappingProxyType({}),
    edge: str = DEFAULT_EDGE,
    crop: int = 0,
) -> Method:
    """Random shifts, horizontal flips, and SCNN's operations with random parameters.

    In segmentation, each mask is transformed with its image.

    Args:
        padding: The largest shift in pixels, in [0, 1,024].
        flip: Whether to mirror half of the images. Use it only where mirroring keeps the label.
        operations: Operations by name, whose parameters are sampled uniformly within their bounds.
        edge: How warps fill pixels from outside the image: `black` or `mirror`.
        crop: In segmentation, the side of a random square window to train on, at most 2,048. With
            0, the images keep their size.

    Returns:
        A stateless method.

    Raises:
        UsageError: If a setting is out of range or unknown.
    """
    check_integer("augment.padding", padding, 0, 1024)
    check_integer("augment.crop", crop, 0, 2048)
    if flip not in (False, True):
        raise UsageError(f"augment.flip must be True or False, got {flip!r}.")
    transform = build_transform("augment", operations, edge)

    def transform_batch(
        key: jax.Array, state: State, context: Context, batch: Batch
    ) -> tuple[Batch, State]:
        # Stored runs depend on these two splits, so they cannot become one split into four.
        crop_key, flip_key = jax.random.split(key)
        parameter_key, noise_key = jax.random.split(jax.random.fold_in(key, 2))

        def crop_and_flip(arrays: jax.Array) -> jax.Array:
            if padding > 0 or crop > 0:
                arrays = random_crop(crop_key, arrays, padding=padding, max_size=crop)
            return random_flip(flip_key, arrays) if flip else arrays

        images = crop_and_flip(batch.images)
        parameters = transform.draw(parameter_key, len(images))
        if operations:
            images = transform.apply(noise_key, images, parameters)
        if context.task.per_pixel:
            targets = transform.move(crop_and_flip(batch.targets), parameters)
            return batch._replace(images=images, targets=targets), state
        return batch.replace_real_fields(images=images), state

    settings = {
        "padding": padding,
        "flip": flip,
        "operations": operations,
        "edge": edge,
        "crop": crop,
    }
    return Method("augment", transform_batch=transform_batch, settings=settings)


def splice(*, probability: float = 0.5) -> Method:
    """Join two training images of the same class along a random line through the center.

    Args:
        probability: The probability that an image is spliced, in [0, 1].

    Returns:
        A method whose state indexes the training set by class.

    Raises:
        UsageError: If `probability` is out of range.
    """
    check_number("splice.probability", probability, 0, 1)

    def init(key: jax.Array, context: Context) -> State:
        # Checkpoints store this state as a plain tuple, without field names.
        return tuple(context.get_class_ranges(jnp.arange(context.task.num_classes)))

    def transform_batch(
        key: jax.Array, state: State, context: Context, batch: Batch
    ) -> tuple[Batch, State]:
        # Stored runs depend on the order of these keys.
        partner_key, angle_key, selection_key = jax.random.split(key, 3)
        count, height, width, _ = batch.images.shape
        sorted_indices, class_offsets, class_counts = state
        labels = batch.targets.argmax(-1)
        ranks = jax.random.randint(partner_key, (count,), 0, class_counts[labels])
        partners = convert_to_float(context.images[sorted_indices[class_offsets[labels] + ranks]])

        angles = jax.random.uniform(angle_key, (count, 1, 1, 1), maxval=2 * np.pi)
        rows, columns, _ = np.indices((height, width, 1), np.float32)
        signed_distances = (rows - (height - 1) / 2) * jnp.cos(angles)
        signed_distances += (columns - (width - 1) / 2) * jnp.sin(angles)
        is_spliced = jax.random.bernoulli(selection_key, probability, angles.shape)
        partner_weights = jnp.where(is_spliced, jax.nn.sigmoid(signed_distances), 0)
        images = batch.images + partner_weights * (partners - batch.images)
        return batch.replace_real_fields(images=images), state

    return Method(
        "splice",
        init=init,
        transform_batch=transform_batch,
        settings={"probability": probability},
        needs_image_labels=True,
    )


def cutmix(*, probability: float = 0.5) -> Method:
    """CutMix (Yun et al., 2019): paste a box from another image, and mix the targets by area.

    Args:
        probability: The probability that an image receives a box, in [0, 1].

    Returns:
        A stateless method.

    Raises:
        UsageError: If `probability` is out of range.
    """
    check_number("cutmix.probability", probability, 0, 1)

    def transform_batch(
        key: jax.Array, state: State, context: Context, batch: Batch
    ) -> tuple[Batch, State]:
        count, height, width, _ = batch.images.shape
        # Stored runs depend on these four values coming from a single call.
        center_y, center_x, area, selection = jax.random.uniform(key, (4, count, 1, 1, 1))
        partners = jax.tree.map(lambda leaf: jnp.roll(leaf, 1, axis=0), batch)
        rows, columns, _ = np.indices((height, width, 1), np.float32) + 0.5
        distances = jnp.maximum(
            jnp.abs(rows / height - center_y), jnp.abs(columns / width - center_x)
        )
        # The box covers at most half of the image, so the original class dominates the target.
        is_pasted = (2 * distances < jnp.sqrt(area / 2)) & (selection < probability)
        is_pasted &= ~partners.synthetic[:, None, None, None]
        partner_weights = is_pasted.astype(jnp.float32)
        if not context.task.per_pixel:
            partner_weights = partner_weights.mean((1, 2))
        targets = batch.targets + partner_weights * (partners.targets - batch.targets)
        images = jnp.where(is_pasted, partners.images, batch.images)
        return batch.replace_real_fields(images=images, targets=targets), state

    return Method("cutmix", transform_batch=transform_batch, settings={"probability": probability})
