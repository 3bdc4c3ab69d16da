import functools

import jax
import numpy as np
import pytest

import icnjax
from icnjax import methods, ops, tasks
from icnjax.methods.transform_search import find_hard_segmentation_transforms
from icnjax.pipeline.builders import build_method
from icnjax.tasks.segmentation_losses import compute_pixel_cross_entropy

# Each image is its own one-hot mask: one channel per class, and black where it is ignored.
LABELS = np.random.default_rng(0).choice([0, 1, 2, 255], (6, 4, 4)).repeat(8, 1).repeat(8, 2)
IMAGES = np.float32(LABELS[..., None] == np.arange(3))


class OracleNetwork:
    task = tasks.segmentation(3)

    def logits(self, variables, images):
        """Correct everywhere, but with low confidence in the left half."""
        return images * np.where(np.arange(images.shape[2]) < 16, 0.5, 8)[:, None]


@pytest.mark.parametrize(
    ("method_name", "edge"), [("augment+cutmix", "black"), ("augment+scnn+smooth", "mirror")]
)
def test_masks_are_warped_with_their_images_without_interpolation(
    transform_real_batch, method_name, edge
):
    config = icnjax.configs.get("facade")
    config.method, config.smooth.amount = method_name, 0.3
    config.augment.update(padding=3, crop=28, operations=("affine",), edge=edge)
    config.scnn.update(operations=("affine", "elastic"), edge=edge)
    context = methods.Context(OracleNetwork(), {}, IMAGES, LABELS)

    batch = transform_real_batch(build_method(config), context, range(6))
    images, targets = batch.images, batch.targets
    assert images.shape == targets.shape == (6, 28, 28, 3)
    if "smooth" in method_name:
        targets = (targets - 0.1 * targets.any(-1, keepdims=True)) / 0.7
    np.testing.assert_allclose(targets, targets.round(), atol=1e-6)
    is_unambiguous = (np.abs(images - images.round()) < 0.02).all(-1)
    assert is_unambiguous.mean() > 0.4
    np.testing.assert_array_equal(targets.round()[is_unambiguous], images.round()[is_unambiguous])
    assert (targets.round() != IMAGES[:, 2:30, 2:30]).mean() > 0.1


def test_segmentation_search_raises_the_pixel_loss():
    key, logits_fn = jax.random.key(0), functools.partial(OracleNetwork().logits, {})
    transform = ops.Transform({"affine": ops.operations.affine()})

    @jax.jit
    def compute_losses(images):
        def compute_loss(parameters):
            logits = logits_fn(transform.apply(key, images, parameters))
            return compute_pixel_cross_entropy(logits, transform.move(images, parameters)).mean()

        initial_parameters = transform.draw(key, 6)
        hard_parameters = find_hard_segmentation_transforms(
            key,
            logits_fn,
            transform,
            images,
            targets=images,
            initial_parameters=initial_parameters,
            max_steps=3,
            step_size=0.4,
        )
        return compute_loss(initial_parameters), compute_loss(hard_parameters)

    initial_loss, final_loss = compute_losses(IMAGES)
    assert final_loss > 1.08 * initial_loss
