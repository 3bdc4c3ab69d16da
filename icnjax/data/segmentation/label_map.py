"""The mapping between the pixel values of mask files and class indices."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

IGNORE_LABEL = 255
"""The label of a pixel that is excluded from training and evaluation."""

type Color = tuple[int, ...]
"""Red, green and blue, each in [0, 255]."""

type JsonValue = Any


class LabelMap(NamedTuple):
    """The classes of a segmentation run. All field names but the first are stored in `run.json`.

    Attributes:
        names: The name of each class.
        values: The mask value of each class, in [0, 255].
        colours: The display color of each class.
        ignored: The mask value that marks ignored pixels, or -1 for none.
        matched_by: How the pixels of a mask are matched to the classes: by "values", by "colors",
            by the "names" in a label map or annotation file, or as "binary", where both 1 and 255
            are the second class.
        has_noise: Whether the training masks had compression noise or interpolated edges.
    """

    names: Sequence[str]
    values: Sequence[int]
    colours: Sequence[Color]
    ignored: int
    matched_by: str = "values"
    has_noise: bool = False

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, JsonValue]) -> LabelMap:
        """Read the label map of a stored run.

        Args:
            manifest: The contents of `run.json`, with the keys `class_names` and `legend`.

        Returns:
            The label map.
        """
        return cls(names=tuple(manifest["class_names"]), **manifest["legend"])

    def to_manifest(self) -> dict[str, JsonValue]:
        """Serialize the label map, except for the class names, which are stored separately.

        Returns:
            The `legend` entry of `run.json`, without the fields that have their default value.
        """
        return {
            field: value
            for field, value in self._asdict().items()
            if field != "names" and (field, value) not in self._field_defaults.items()
        }

    def find_unknown_values(self, mask_values: Sequence[int]) -> list[int]:
        """Find the mask values that are neither a class nor ignored.

        Args:
            mask_values: The distinct values of a mask.

        Returns:
            The unknown values, in input order.
        """
        known_values = {*self.values, self.ignored}
        return [value for value in mask_values if value not in known_values]

    def convert_to_labels(self, mask: np.ndarray) -> np.ndarray:
        """Convert mask values to class indices.

        Args:
            mask: A uint8 array of any shape.

        Returns:
            uint8 indices into `names`, with `IGNORE_LABEL` for every value that is not a class.
        """
        lookup = np.full(256, IGNORE_LABEL, np.uint8)
        lookup[list(self.values)] = range(len(self.values))
        return lookup[mask]

    def convert_to_mask(self, labels: np.ndarray) -> np.ndarray:
        """Convert class indices to mask values.

        Args:
            labels: Indices into `names`, of any shape.

        Returns:
            uint8 mask values of the same shape.
        """
        return np.array(self.values, np.uint8)[labels]
