"""Registration of custom methods, models, samplers and operations in a config.

A plug-in replaces a built-in of the same name, so that a release with new names breaks no config.
"""

from collections.abc import Callable, Mapping

from ml_collections import ConfigDict

from icnjax.configs.default_config import defaults
from icnjax.errors import UsageError, get_by_name
from icnjax.storage.files import JsonObject

# For each kind of plug-in, the path of the section that has one subsection per name.
_SECTION_PATHS: dict[str, tuple[str, ...]] = {
    "method": (),
    "model": ("model",),
    "sampler": ("icn", "samplers"),
    "operation": ("operations",),
}
# icnjax reads these sections for any method, so a plug-in may not replace them.
_RESERVED_NAMES = {
    "method": (
        "data",
        "model",
        "train",
        "optimizer",
        "plugins",
        "operations",
        "views",
        "segmentation",
        "icn",
        "augment",
    ),
    "operation": ("affine",),
}


def _get_plugin_section[Section: (ConfigDict, JsonObject)](config: Section, kind: str) -> Section:
    """Return the section of `config` that holds the settings of this kind of plug-in."""
    section = config
    for name in get_by_name("kind of plug-in", kind, _SECTION_PATHS):
        section = section[name]
    return section


def plug_in(
    config: ConfigDict, kind: str, name: str, factory: Callable[..., object], /, **settings: object
) -> None:
    """Register a custom component in a config, so that config fields can select it by name.

    Args:
        config: The config, which is modified in place.
        kind: `method`, `model`, `sampler` or `operation`.
        name: A Python identifier. It may be the name of a built-in, which is then replaced,
            except for `icn`, `augment` and `affine`.
        factory: Builds the component from `settings`. A model factory also receives
            `num_classes`.
        **settings: Keyword arguments of `factory`. They become config fields, in a section
            named `name`.

    Raises:
        UsageError: If `kind` is unknown, or `name` is reserved or is not an identifier.
    """
    section = _get_plugin_section(config, kind)
    is_existing_field = name in section and not isinstance(section[name], ConfigDict)
    if is_existing_field or name in _RESERVED_NAMES.get(kind, ()):
        raise UsageError(f"{name!r} cannot name a {kind}: it is reserved by the config.")
    if not name.isidentifier():
        raise UsageError(f"{name!r} cannot name a {kind}: it is not a Python identifier.")
    with config.unlocked():
        config.plugins[f"{kind}s"][name] = factory
        if name in section:
            del section[name]
        section[name] = settings


def get_builtin_defaults(plugins: Mapping[str, Mapping[str, object]] | ConfigDict) -> JsonObject:
    """Get the defaults of the built-in fields that remain in a config with these plug-ins.

    Args:
        plugins: The `plugins` section of a config.

    Returns:
        The default config as nested dictionaries, without the sections that plug-ins replace.
    """
    fields: JsonObject = defaults().to_dict()
    for kind in _SECTION_PATHS:
        for name in plugins.get(f"{kind}s", ()):
            _get_plugin_section(fields, kind).pop(name, None)
    return fields
