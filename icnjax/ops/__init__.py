"""Pure array functions on NHWC images: convolution, pooling, warps and other augmentations."""

from icnjax.ops.conv import conv2d
from icnjax.ops.crops import random_crop, random_flip
from icnjax.ops.dtypes import convert_to_float, convert_to_uint8
from icnjax.ops.erasing import erase, top_cells
from icnjax.ops.operations import OPERATIONS, Operation, Transform
from icnjax.ops.photometric import scale_contrast, scale_saturation, shift_colour, thicken
from icnjax.ops.pooling import max_pool
from icnjax.ops.warps import affine_warp, displace, grid_warp, move_affinely, pixel_points, resample

__all__ = [
    "OPERATIONS",
    "Operation",
    "Transform",
    "affine_warp",
    "conv2d",
    "convert_to_float",
    "convert_to_uint8",
    "displace",
    "erase",
    "grid_warp",
    "max_pool",
    "move_affinely",
    "pixel_points",
    "random_crop",
    "random_flip",
    "resample",
    "scale_contrast",
    "scale_saturation",
    "shift_colour",
    "thicken",
    "top_cells",
]
