"""A trained segmentation network, applied in tiles to images of any size."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from icnjax import devices
from icnjax.data import LabeledImages
from icnjax.data.images.decoding import MAX_PIXELS, ImagePreprocessor, resize_image
from icnjax.data.segmentation.label_map import LabelMap
from icnjax.data.segmentation.masks import compute_scaled_size
from icnjax.data.segmentation.tiling import Tile, iterate_tiles
from icnjax.errors import UsageError
from icnjax.evaluation.pixel_metrics import PixelCounter, PixelCounts, make_pixel_counter
from icnjax.inference.input_range import check_input_range
from icnjax.inference.tile_blending import blend_tile_labels
from icnjax.ops import convert_to_float
from icnjax.ops.resizing import pad_to_multiple
from icnjax.tasks import Network, Variables

_TILE_OVERLAP_FRACTION = 0.25
_MIN_SCALE = 0.01
_MAX_SCALE = 16


def check_scale(scale: float | None) -> None:
    """Check the factor by which an image is resized before segmentation.

    Args:
        scale: The factor, or None for the default.

    Raises:
        UsageError: If `scale` is outside [0.01, 16].
    """
    if scale is not None and not _MIN_SCALE <= scale <= _MAX_SCALE:
        raise UsageError(f"scale must be in [{_MIN_SCALE}, {_MAX_SCALE}], got {scale}.")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Segmenter:
    """A trained segmentation network. `logits` works under `jax.jit` and `jax.grad`.

    Attributes:
        network: The model and its task.
        variables: The trained Flax variable collections.
        label_map: The classes, and their values and colors in mask files.
        preprocessor: The input conversion. Its shape is that of the training tiles.
        image_size: The run's `data.image_size`, which determines the default scale.
        flip: Whether logits are averaged over an image and its horizontal flip.
    """

    network: Network
    variables: Variables
    label_map: LabelMap
    preprocessor: ImagePreprocessor
    image_size: int | None
    flip: bool

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each logit's class."""
        return tuple(self.label_map.names)

    def logits(self, images: jax.Array | np.ndarray) -> jax.Array:
        """Compute per-pixel logits in one forward pass, without tiling.

        Args:
            images: Float images in [0, 1], of shape (N, H, W, C), with any height and width.

        Returns:
            Logits of shape (N, H, W, len(class_names)).

        Raises:
            UsageError: If `images` has another rank or channel count, or concrete values that
                are out of range.
        """
        channel_count = self.preprocessor.shape[-1]
        if images.ndim != 4 or images.shape[-1] != channel_count:
            raise UsageError(
                f"images must have shape (count, height, width, {channel_count}), "
                f"got {images.shape}."
            )
        check_input_range(images)
        return _compute_logits(self.network, self.flip, self.variables, images)

    def count_pixels(self, split: LabeledImages) -> PixelCounts:
        """Evaluate a split in batches on all devices.

        Args:
            split: Tiles of shape (N, H, W, C) with masks of shape (N, H, W).

        Returns:
            The counts from which the segmentation metrics are computed.
        """
        return self._pixel_counter(self.variables, split)

    def predict_labels(self, image: np.ndarray, scale: float) -> np.ndarray:
        """Segment one image in overlapping tiles, whose logits are blended.

        Args:
            image: A uint8 image of shape (H, W, C).
            scale: The factor by which the image is resized for the network.

        Returns:
            uint8 indices into `class_names`, of the original shape (H, W).

        Raises:
            UsageError: If the resized image would have more than `MAX_PIXELS` pixels.
        """
        scaled_width, scaled_height = compute_scaled_size(image.shape, scale)
        if scaled_width * scaled_height > MAX_PIXELS:
            raise UsageError(
                f"With scale={scale:g}, the image has {scaled_width}x{scaled_height} pixels, "
                f"which exceeds the limit of {MAX_PIXELS:,}."
            )
        scaled_image = resize_image(image, (scaled_width, scaled_height))
        tile_shape = self.preprocessor.shape
        tiles = list(iterate_tiles(scaled_image.shape, tile_shape, _TILE_OVERLAP_FRACTION))
        logits_by_tile = self._iterate_tile_logits(scaled_image, tiles)
        return blend_tile_labels(tiles, logits_by_tile, scaled_image.shape[:2], image.shape[:2])

    def _iterate_tile_logits(self, image: np.ndarray, tiles: list[Tile]) -> Iterator[np.ndarray]:
        """Yield the (classes, H, W) logits of each tile, computing one tile on each device."""
        device_count = devices.get_device_count()
        for batch_tiles in itertools.batched(tiles, device_count, strict=False):
            # An incomplete last batch is padded with repeated tiles, whose logits are discarded.
            tile_images = [tile.crop_image(image) for tile in batch_tiles]
            batch = np.resize(tile_images, (device_count, *self.preprocessor.shape))
            batch_logits = np.asarray(self._tile_logits_fn(self._replicated_variables, batch))
            yield from batch_logits[: len(batch_tiles)]

    @functools.cached_property
    def _replicated_variables(self) -> Variables:
        return devices.replicate(jax.device_get(self.variables))

    @functools.cached_property
    def _pixel_counter(self) -> PixelCounter:
        return make_pixel_counter(functools.partial(_compute_logits, self.network, self.flip))

    @functools.cached_property
    def _tile_logits_fn(self) -> devices.ParallelFunction:
        """Maps variables and one tile per device to logits of shape (tiles, classes, H, W)."""

        def compute_tile_logits(variables: Variables, batch: jax.Array) -> jax.Array:
            logits = _compute_logits(self.network, self.flip, variables, devices.share(batch))
            return devices.gather(logits.transpose(0, 3, 1, 2), len(batch))

        return devices.parallelize(compute_tile_logits)


@functools.partial(jax.jit, static_argnames=("network", "flip"))
def _compute_logits(
    network: Network, flip: bool, variables: Variables, images: jax.Array
) -> jax.Array:
    _, height, width, _ = images.shape
    stride = getattr(network.model, "stride", 1)

    def forward_view(view: jax.Array) -> jax.Array:
        padded_view = pad_to_multiple(convert_to_float(view), stride)
        return network.logits(variables, padded_view)[:, :height, :width]

    if not flip:
        return forward_view(images)
    logits, flipped_logits = jax.lax.map(forward_view, jnp.stack([images, images[:, :, ::-1]]))
    return (logits + flipped_logits[:, :, ::-1]) / 2
