"""Tasks define the base loss and convert a model's outputs to class logits."""

from collections.abc import Callable

from icnjax.tasks.base import Task
from icnjax.tasks.classification import binary, one_vs_all, softmax
from icnjax.tasks.network import Network, Variables
from icnjax.tasks.segmentation_losses import segmentation

TASKS: dict[str, Callable[..., Task]] = {
    "softmax": softmax,
    "binary": binary,
    "one_vs_all": one_vs_all,
    "segmentation": segmentation,
}

__all__ = [
    "TASKS",
    "Network",
    "Task",
    "Variables",
    "binary",
    "one_vs_all",
    "segmentation",
    "softmax",
]
