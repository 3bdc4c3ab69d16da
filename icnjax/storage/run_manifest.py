"""The contents of `run.json`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

from icnjax.errors import wrap_read_errors
from icnjax.storage.files import JsonObject, JsonValue
from icnjax.storage.run_directory import FORMAT_VERSION, MANIFEST_FILE, RunDirectory


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunManifest:
    """What identifies a run apart from its config: its data, and any custom components.

    The network directory of an album is a run that was never trained. Its manifest has only
    `class_names` and `image_shape`.

    Attributes:
        class_names: The name of each class, in label order.
        image_shape: The height, width and channel count of the network's input.
        method_name: The name of the training method, such as `augment+icn`.
        split_sizes: The image count of the `train`, `validation` and `test` splits.
        data_fingerprint: The SHA-256 digest of all splits.
        intensity_range: The sample values of high-bit-depth images that map to black and
            white, or None for 8-bit images.
        custom_method: The record of the `method=` argument of `icnjax.train`, if it was passed.
        custom_model: The record of the `model=` argument, if it was passed.
        has_custom_data: Whether the `data=` argument was passed.
        label_map: The serialized label map of a segmentation run, or None for a classifier.
        initial_settings: The first content of `config.json`, which replaces that file if it is
            lost. Like the next two fields, it is None in a run that predates it.
        automatic_fields: The dotted config fields whose values the run chose when it started.
        code_fingerprint: The fingerprint of the run's plug-ins and custom components.
    """

    class_names: tuple[str, ...]
    image_shape: tuple[int, ...]
    method_name: str | None = None
    split_sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    data_fingerprint: str | None = None
    intensity_range: tuple[float, float] | None = None
    custom_method: JsonObject | None = None
    custom_model: JsonObject | None = None
    has_custom_data: bool = False
    label_map: JsonObject | None = None
    initial_settings: JsonObject | None = None
    automatic_fields: Sequence[str] | None = None
    code_fingerprint: dict[str, str] | None = None

    @classmethod
    def from_json(cls, content: Mapping[str, JsonValue]) -> Self:
        """Parse a manifest in format 1, with defaults for its optional keys.

        Args:
            content: The parsed `run.json`.

        Returns:
            The manifest.
        """
        custom_components = content["own"]
        intensity_range = content.get("levels")  # early runs and albums lack this key
        return cls(
            class_names=tuple(content["class_names"]),
            image_shape=tuple(content["image_shape"]),
            method_name=content.get("method"),
            split_sizes=content.get("sizes", {}),
            data_fingerprint=content.get("data_fingerprint"),
            intensity_range=tuple(intensity_range) if intensity_range else None,
            custom_method=custom_components.get("method"),
            custom_model=custom_components.get("model"),
            has_custom_data=custom_components.get("data", False),
            label_map=content.get("legend"),
            initial_settings=content.get("initial_config"),
            automatic_fields=content.get("automatic_fields"),
            code_fingerprint=content.get("code_fingerprint"),
        )

    def to_json(self) -> JsonObject:
        """Serialize the manifest in the current format.

        Returns:
            The contents of `run.json`. The key `legend` is present only in a segmentation run.
        """
        content = {
            "format_version": FORMAT_VERSION,
            "method": self.method_name,
            "class_names": list(self.class_names),
            "image_shape": list(self.image_shape),
            "sizes": dict(self.split_sizes),
            "data_fingerprint": self.data_fingerprint,
            "levels": list(self.intensity_range) if self.intensity_range else None,
            "own": {
                "method": self.custom_method,
                "model": self.custom_model,
                "data": self.has_custom_data,
            },
        }
        optional_content = {
            "legend": self.label_map,
            "automatic_fields": self.automatic_fields,
            "code_fingerprint": self.code_fingerprint,
            "initial_config": self.initial_settings,
        }
        return content | {
            key: value for key, value in optional_content.items() if value is not None
        }


def read_run_manifest(directory: RunDirectory) -> RunManifest:
    """Read and parse the manifest of a run.

    Args:
        directory: The run directory.

    Returns:
        The manifest.

    Raises:
        UsageError: If `run.json` is missing or corrupt, or has another format version.
    """
    content = directory.read_manifest()
    with wrap_read_errors(directory.path / MANIFEST_FILE):
        return RunManifest.from_json(content)
