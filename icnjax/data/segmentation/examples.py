"""An image with its mask, in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from icnjax.data.segmentation.label_map import Color
from icnjax.data.segmentation.mask_noise import MaskSummary
from icnjax.errors import UsageError


class SegmentationExample(NamedTuple):
    """An image and its mask, at the same size.

    Attributes:
        name: The mask's path or array position, for messages.
        split: "train", "validation" or "test".
        image: Shape (H, W, C); uint8, or float32 RGBA for a high-bit-depth file.
        mask: uint8 mask values of shape (H, W), or RGB colors of shape (H, W, 3).
        summary: Statistics of the mask before downscaling.
        palette: The color of each value, or empty if the mask has no palette.
        names: The class name of each value, or empty if the source does not name them.
        is_rasterized: Whether the mask was drawn from annotations, so that only the names of its
            values are meaningful.
    """

    name: str
    split: str
    image: np.ndarray
    mask: np.ndarray
    summary: MaskSummary
    palette: dict[int, Color]
    names: dict[int, str]
    is_rasterized: bool

    @property
    def mask_values(self) -> list[int]:
        """The distinct values before downscaling, in ascending order. An RGB mask has none."""
        return sorted(value for value, _, _ in self.summary.colors) if self.mask.ndim == 2 else []

    @property
    def colors(self) -> list[Color]:
        """The colors of `summary`, as the mask displays them with its palette."""
        return [self.palette.get(color[0], color) for color in self.summary.colors]


def merge_palettes(examples: Sequence[SegmentationExample]) -> dict[int, Color]:
    """Merge the palettes of all masks, and check that they are consistent.

    PNG optimizers renumber the palette of each file, which would silently permute the classes.

    Args:
        examples: The examples whose palettes to merge.

    Returns:
        The color of each value, from the first palette that defines it.

    Raises:
        UsageError: If one color has different indices in two masks.
    """
    merged_palette: dict[int, Color] = {}
    first_use_by_color: dict[Color, tuple[SegmentationExample, int]] = {}
    for example in examples:
        merged_palette = example.palette | merged_palette
        for value in set(example.mask_values) & set(example.palette):
            color = example.palette[value]
            first_example, first_value = first_use_by_color.setdefault(color, (example, value))
            # A palette may list one color at several indices, which is not a renumbering.
            if color not in (example.palette.get(first_value), first_example.palette.get(value)):
                raise UsageError(
                    f"The color {color} has index {first_value} in {first_example.name}, but "
                    f"{value} in {example.name}. Save all masks with one palette."
                )
    return merged_palette
