import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from icnjax.data.segmentation.tiling import iterate_tiles

SHAPES = st.tuples(st.integers(1, 60), st.integers(1, 60))


@given(image_shape=SHAPES, tile_shape=SHAPES, overlap=st.sampled_from([0, 0.25]))
def test_iterate_tiles_covers_each_pixel_exactly_once(image_shape, tile_shape, overlap):
    image = 1 + np.arange(np.prod(image_shape)).reshape(*image_shape, 1)
    reconstruction = np.zeros_like(image)
    for tile in iterate_tiles(image_shape, tile_shape, overlap):
        crop = tile.crop_image(image)
        assert crop.shape == (*tile_shape, 1)
        reconstruction[tile.output_region] += crop[tile.local_output_region]
    np.testing.assert_array_equal(reconstruction, image)
