"""What a run stores about itself, its manifest and its config, and their comparison."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import flax.linen as nn
from ml_collections import ConfigDict

from icnjax.configs.components import serialize_method, serialize_model
from icnjax.configs.fingerprints import Fingerprint, compute_fingerprint, diff_fingerprints
from icnjax.configs.serialization import Changes, deserialize_config, diff_configs, serialize_value
from icnjax.configs.validation import FLIP_FIELDS, get_method_names
from icnjax.data import Dataset
from icnjax.data.sources import is_path_source
from icnjax.methods import Method
from icnjax.pipeline.automatic_fields import resolve_automatic_fields
from icnjax.storage.files import JsonObject, JsonValue
from icnjax.storage.run_directory import CONFIG_FILE, MANIFEST_FILE, RunDirectory
from icnjax.storage.run_manifest import RunManifest, read_run_manifest

# These fields affect only the speed of a run, so they may differ when it is resumed.
_RESULT_NEUTRAL_FIELDS = ("train.checkpoint_seconds", "icn.slots")


def build_manifest(
    dataset: Dataset,
    method_name: str,
    *,
    custom_method: Method | None,
    custom_model: nn.Module | None,
    has_custom_data: bool,
    automatic_fields: Sequence[str] = (),
) -> RunManifest:
    """Build the manifest of a run that is about to be trained.

    Args:
        dataset: The splits of the run.
        method_name: The name of the method that trains it.
        custom_method: The `method=` argument of `icnjax.train`.
        custom_model: The `model=` argument of `icnjax.train`.
        has_custom_data: Whether the `data=` argument was passed.
        automatic_fields: The dotted config fields whose values the run chooses.

    Returns:
        The manifest.
    """
    split_sizes = {
        name: 0 if split is None else len(split.labels) for name, split in dataset.splits.items()
    }
    return RunManifest(
        class_names=dataset.train.class_names,
        image_shape=dataset.train.images.shape[1:],
        method_name=method_name,
        split_sizes=split_sizes,
        data_fingerprint=dataset.compute_fingerprint(),
        intensity_range=dataset.metadata.intensity_range,
        custom_method=None if custom_method is None else serialize_method(custom_method),
        custom_model=None if custom_model is None else serialize_model(custom_model),
        has_custom_data=has_custom_data,
        label_map=None if dataset.label_map is None else dataset.label_map.to_manifest(),
        automatic_fields=list(automatic_fields),
    )


def compute_code_fingerprint(
    config: ConfigDict, custom_method: Method | None = None, custom_model: nn.Module | None = None
) -> Fingerprint:
    """Compute the fingerprint of the custom code that a run uses. Unused plug-ins are left out.

    Args:
        config: The config of the run, for its plug-ins and their settings.
        custom_method: The `method=` argument of `icnjax.train`.
        custom_model: The `model=` argument of `icnjax.train`.

    Returns:
        The fingerprint, which is empty for a run with only built-in components.
    """
    method_names = get_method_names(config) if custom_method is None else []
    operation_names = [
        name
        for method_name in ("scnn", "augment")
        if method_name in method_names and method_name not in config.plugins.methods
        for name in config[method_name].operations
    ]
    used_names_and_sections = {
        "methods": (method_names, config),
        "models": ([config.model.name] if custom_model is None else [], config.model),
        "samplers": ([config.icn.sampler] if "icn" in method_names else [], config.icn.samplers),
        "operations": (operation_names, config.operations),
    }
    components: dict[str, object] = {"method": custom_method, "model": custom_model}
    for kind, (names, section) in used_names_and_sections.items():
        for name in names:
            if callable(config.plugins[kind].get(name)):
                components[f"plugins.{kind}.{name}"] = config.plugins[kind][name]
                components[f"plugins.{kind}.{name}.settings"] = section[name]
    return compute_fingerprint(
        {path: component for path, component in components.items() if component is not None}
    )


def read_run_config(workdir: str | Path, plugin_config: ConfigDict | None = None) -> ConfigDict:
    """Read the config with which a run was trained.

    Args:
        workdir: The run directory.
        plugin_config: A config that supplies the plug-in factories, which a run stores only by
            import path, and the settings of plug-in samplers that the run does not have. Its
            other fields are ignored.

    Returns:
        The stored config, with defaults for the fields that it lacks.

    Raises:
        UsageError: If `workdir` is not a run directory in the current format.
    """
    directory = RunDirectory(workdir)
    directory.read_manifest()  # checks the format version
    config = deserialize_config(read_stored_settings(directory) or directory.read_json(CONFIG_FILE))
    if plugin_config is None:
        return config
    with config.ignore_type(), config.unlocked():
        for kind, factories in plugin_config.plugins.items():
            config.plugins[kind].update(factories)
        for name in plugin_config.plugins.samplers:
            if name not in config.icn.samplers:
                config.icn.samplers[name] = plugin_config.icn.samplers[name].to_dict()
    return config


def serialize_config(config: ConfigDict) -> JsonObject:
    """Convert a config to the JSON that a run or a search stores.

    Args:
        config: The config.

    Returns:
        Its fields, with `data.source` made absolute if it is a path.
    """
    settings = serialize_value(config)
    if is_path_source(config.data.source):
        settings["data"]["source"] = str(Path(config.data.source).expanduser().absolute())
    return settings


def diff_stored_config(
    stored_settings: Mapping[str, JsonValue], settings: Mapping[str, JsonValue]
) -> Changes:
    """Compare the config that a run or a search stored with the current one.

    A field that the stored config lacks has its default value. Fields that cannot change a
    result, such as `train.checkpoint_seconds`, are not compared.

    Args:
        stored_settings: The stored config, as JSON.
        settings: The current config, as `serialize_config` returns it.

    Returns:
        The stored and the current value of each dotted field that differs, sorted by field.
    """
    changes = diff_configs(deserialize_config(stored_settings), settings)
    for path in FLIP_FIELDS:
        if path in changes and changes[path][1] is None:  # only the data can resolve it
            del changes[path]
    return {path: values for path, values in changes.items() if path not in _RESULT_NEUTRAL_FIELDS}


def read_stored_settings(directory: RunDirectory) -> JsonObject | None:
    """Read the stored config of a run as JSON.

    Args:
        directory: The run directory, which need not exist.

    Returns:
        The content of `config.json` or, if that file is missing, the manifest's copy of it. The
        result is None if the directory holds no run, or neither of the two.
    """
    if not directory.has_file(MANIFEST_FILE):
        return None
    manifest = read_run_manifest(directory)
    if directory.has_file(CONFIG_FILE):
        return directory.read_json(CONFIG_FILE)
    return manifest.initial_settings


def read_stored_choices(directory: RunDirectory) -> tuple[JsonObject | None, Sequence[str] | None]:
    """Read what a resumed run needs to resolve its automatic fields.

    Args:
        directory: The run directory, which need not exist.

    Returns:
        The arguments `stored_settings` and `stored_automatic_fields` of
        `resolve_automatic_fields`. Both are None for a new run.
    """
    stored_settings = read_stored_settings(directory)
    if stored_settings is None:
        return None, None
    return stored_settings, read_run_manifest(directory).automatic_fields


def diff_run_config(directory: RunDirectory, config: ConfigDict) -> Changes:
    """Compare the config and the plug-ins of a run with `config`.

    The fields are compared as by `diff_stored_config`, after `resolve_automatic_fields`.

    Args:
        directory: The run directory.
        config: The current config.

    Returns:
        The stored and the current value of each dotted field that differs or, if there is none,
        of each entry of the plug-ins' fingerprint. It is empty if the directory has no config yet.
    """
    stored_settings, automatic_fields = read_stored_choices(directory)
    if stored_settings is None:
        return {}
    config = resolve_automatic_fields(config, stored_settings, automatic_fields)
    changes = diff_stored_config(stored_settings, serialize_config(config))
    stored_fingerprint = read_run_manifest(directory).code_fingerprint
    if stored_fingerprint is None:
        return changes
    # The fingerprint identifies the code, so the import path of a plug-in may change.
    changes = {
        path: values
        for path, values in changes.items()
        if not path.startswith("plugins.") or None in values
    }
    return changes or diff_fingerprints(stored_fingerprint, compute_code_fingerprint(config))
