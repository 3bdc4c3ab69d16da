"""ICN, SCNN and clonal selection, as pure functions and as composable training methods.

`synthesize_negatives`, `compute_icn_loss`, `ImageBuffer`, `find_hard_transforms` and
`apply_clonal_selection` work in any JAX training loop. The factories in `METHODS` adapt them to the
hooks of `Method`, which is all that the trainer depends on.
"""

from collections.abc import Callable

from icnjax.methods.augmentation import augment, cutmix, splice
from icnjax.methods.base import Batch, Context, Method, Pictures
from icnjax.methods.baselines import negatives, noise, plain, smooth
from icnjax.methods.chain import chain
from icnjax.methods.clonal import clonal
from icnjax.methods.clonal_layer import Antibodies, Clones, apply_clonal_selection
from icnjax.methods.icn import icn
from icnjax.methods.icn_loss import add_input_noise, compute_icn_loss, sample_reference_noise
from icnjax.methods.image_buffer import ImageBuffer
from icnjax.methods.scnn import scnn
from icnjax.methods.synthesis import synthesize_negatives
from icnjax.methods.transform_search import find_hard_transforms

METHODS: dict[str, Callable[..., Method]] = {
    "icn": icn,
    "scnn": scnn,
    "clonal": clonal,
    "plain": plain,
    "smooth": smooth,
    "noise": noise,
    "negatives": negatives,
    "augment": augment,
    "splice": splice,
    "cutmix": cutmix,
}
"""The factory of each method that `config.method` can name."""

__all__ = [
    "METHODS",
    "Antibodies",
    "Batch",
    "Clones",
    "Context",
    "ImageBuffer",
    "Method",
    "Pictures",
    "add_input_noise",
    "apply_clonal_selection",
    "augment",
    "chain",
    "clonal",
    "compute_icn_loss",
    "cutmix",
    "find_hard_transforms",
    "icn",
    "negatives",
    "noise",
    "plain",
    "sample_reference_noise",
    "scnn",
    "smooth",
    "splice",
    "synthesize_negatives",
]
