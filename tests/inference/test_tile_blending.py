import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from icnjax.data.segmentation.tiling import iterate_tiles
from icnjax.inference.tile_blending import blend_tile_labels

SHAPES = st.tuples(st.integers(1, 60), st.integers(1, 60))
TILE_SHAPES = st.tuples(st.integers(6, 30), st.integers(6, 30))


@given(scaled_shape=SHAPES, tile_shape=TILE_SHAPES, output_shape=SHAPES)
def test_blend_tile_labels_matches_weighted_mean_over_whole_image(
    scaled_shape, tile_shape, output_shape
):
    tiles = list(iterate_tiles(scaled_shape, tile_shape, 0.25))
    logits_by_tile = np.random.default_rng(0).normal(size=(len(tiles), 3, *tile_shape))
    window = np.outer(*(np.sin(np.pi * np.arange(1, n + 1) / (n + 1)) ** 2 for n in tile_shape))
    sums = np.zeros((4, *np.maximum(scaled_shape, tile_shape)))
    for tile, logits in zip(tiles, logits_by_tile, strict=True):
        sums[:, *tile.window] += [*(window * logits), window]
    means = (sums[:3] / sums[3])[:, : scaled_shape[0], : scaled_shape[1]].astype(np.float32)
    expected_logits = np.array(
        [Image.fromarray(x).resize(output_shape[::-1], Image.Resampling.BILINEAR) for x in means]
    )
    labels = blend_tile_labels(tiles, logits_by_tile, scaled_shape, output_shape)
    chosen_logits = np.take_along_axis(expected_logits, labels[None], axis=0)[0]
    np.testing.assert_allclose(chosen_logits, expected_logits.max(axis=0), atol=1e-4)


def test_blend_tile_labels_holds_only_a_band_of_logits():
    shape, class_count = (2000, 100), 20
    tiles = list(iterate_tiles(shape, (50, 50), 0.25))
    logits = np.zeros((class_count, 50, 50), np.float32)
    tracemalloc.start()
    try:
        blend_tile_labels(tiles, [logits] * len(tiles), shape, shape)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * class_count * np.prod(shape) / 8
