"""Config fields whose value a run chooses when it starts.

A field is automatic if it is None, or if it is a schedule field that follows `rounds`. The chosen
value is stored in `config.json`, and a resumed run takes it from there.
"""

import copy
from collections.abc import Callable, Collection

from ml_collections import ConfigDict

from icnjax.configs.schedules import find_fields_following_rounds
from icnjax.configs.serialization import deserialize_config
from icnjax.configs.validation import FLIP_FIELDS, get_method_names
from icnjax.data import LabeledImages
from icnjax.data.options import LATEST_READER_VERSION
from icnjax.errors import format_list
from icnjax.pipeline.mirror_symmetry import MIN_CONCLUSIVE_SAMPLE_SIZE, find_oriented_classes
from icnjax.storage.files import JsonObject


def list_automatic_fields(config: ConfigDict) -> list[str]:
    """List the flip and schedule fields that a config leaves to the run.

    Args:
        config: The config of the command, before `resolve_automatic_fields`.

    Returns:
        Their dotted paths.
    """
    flip_paths = [path for path in FLIP_FIELDS if config[path] is None]
    return [*flip_paths, *find_fields_following_rounds(config)]


def resolve_automatic_fields(
    config: ConfigDict,
    stored_settings: JsonObject | None,
    stored_automatic_fields: Collection[str] | None = None,
) -> ConfigDict:
    """Choose a value for each automatic field, as far as that needs no data.

    Args:
        config: The config of the command, which is not modified.
        stored_settings: The stored config of the run that is resumed, or None for a new run.
        stored_automatic_fields: The fields that were automatic when that run started. A value
            that its user set is not inherited. None, for a run without this record, inherits all.

    Returns:
        A copy of `config` with the stored values, or with the values for a new run. The flip
        fields of a new run remain None until `resolve_flip_fields`.
    """
    resolved_config = copy.deepcopy(config)
    if stored_settings is None:
        if config.data.reader_version is None:
            resolved_config.data.reader_version = LATEST_READER_VERSION
        return resolved_config

    stored_config = deserialize_config(stored_settings)
    if config.data.reader_version is None:
        resolved_config.data.reader_version = stored_config.data.reader_version
    for path in list_automatic_fields(config):
        if stored_automatic_fields is None or path in stored_automatic_fields:
            resolved_config.update_from_flattened_dict({path: stored_config[path]})
    return resolved_config


def resolve_flip_fields(
    config: ConfigDict, train: LabeledImages, log: Callable[[str], None]
) -> ConfigDict:
    """Set each flip field that is None to whether flips keep the training images in their classes.

    Args:
        config: The result of `resolve_automatic_fields`, which is not modified.
        train: The training split.
        log: Receives one line that states the decision, if the images were tested.

    Returns:
        A copy of `config` whose flip fields are True or False.
    """
    paths = [path for path in FLIP_FIELDS if config[path] is None]
    used_paths = [
        path for path in paths if path != "augment.flip" or "augment" in get_method_names(config)
    ]
    use_flips = False
    if used_paths:
        oriented_classes = find_oriented_classes(train)
        use_flips = oriented_classes == []
        settings = ", ".join(f"{path}={str(use_flips).lower()}" for path in used_paths)
        log(f"{_describe_flip_decision(oriented_classes)} ({settings}).")
    resolved_config = copy.deepcopy(config)
    resolved_config.update_from_flattened_dict(dict.fromkeys(paths, use_flips))
    return resolved_config


def _describe_flip_decision(oriented_classes: list[str] | None) -> str:
    if oriented_classes is None:
        return (
            "Horizontal flips are off, because testing them needs a class with "
            f"{MIN_CONCLUSIVE_SAMPLE_SIZE} distinct training images"
        )
    if oriented_classes:
        return (
            "Horizontal flips are off, because the training images of "
            f"{format_list(oriented_classes, 5)} differ from their mirror images"
        )
    return "Horizontal flips are on, because no class differs from its mirror images"
