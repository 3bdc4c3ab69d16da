"""Data sources, and their training, validation and test splits."""

from icnjax.data.arrays import ImageArray, LabeledImages
from icnjax.data.dataset import Dataset, load
from icnjax.data.sources import Source

__all__ = ["Dataset", "ImageArray", "LabeledImages", "Source", "load"]
