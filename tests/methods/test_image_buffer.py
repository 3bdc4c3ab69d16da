import jax
import numpy as np
import pytest

from icnjax.methods import ImageBuffer


@jax.jit
def add_and_read(buffer, numbers):
    """Add one image per number, with that number as its gray level and its class."""
    buffer = buffer.add(numbers.reshape(-1, 1, 1, 1) / 255, numbers)
    return buffer, buffer.sample_images(jax.random.key(0), 200), buffer.get_newest_images(2)


def test_image_buffer_grows_and_then_replaces_its_oldest_images():
    buffer, sizes = ImageBuffer.create(5, (1, 1, 1)), []
    for first in (1, 3, 5):
        buffer, (images, classes), (_, newest_classes) = add_and_read(
            buffer, np.array([first, first + 1])
        )
        np.testing.assert_allclose(np.ravel(images) * 255, classes, atol=1e-4)
        assert set(classes.tolist()) == set(range(max(first - 3, 1), first + 2))
        assert newest_classes.tolist() == [first, first + 1]
        sizes.append(int(buffer.size))
    assert sizes == [2, 4, 5]


def test_image_buffer_works_under_vmap():
    add_to_copies = jax.vmap(add_and_read, (None, 0))
    buffers, _, _ = add_to_copies(ImageBuffer.create(3, (1, 1, 1)), np.array([[1, 2], [7, 8]]))
    assert buffers.classes.tolist() == [[1, 2, 0], [7, 8, 0]]
    assert np.squeeze(buffers.images).tolist() == [[1, 2, 0], [7, 8, 0]]


def test_image_buffer_passes_no_gradient():
    def sum_stored_images(images):
        buffer = ImageBuffer.create(2, (1,)).add(images, np.zeros(2, int))
        stored_images, _ = buffer.get_newest_images(2)
        return (images + stored_images).sum()

    assert jax.jit(jax.grad(sum_stored_images))(np.full((2, 1), 0.5)).tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("image_shape", "class_count"),
    [((2, 1, 1, 1), 2), ((2, 4, 4, 1), 1), ((6, 4, 4, 1), 6)],
    ids=["image_shape", "class_count", "over_capacity"],
)
def test_image_buffer_rejects_wrong_shapes(image_shape, class_count):
    with pytest.raises(AssertionError, match="Chex"):
        ImageBuffer.create(5, (4, 4, 1)).add(np.zeros(image_shape), np.zeros(class_count, int))
