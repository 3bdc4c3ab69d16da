"""The directory of an architecture search: its settings, its children and the winning config."""

from collections.abc import Sequence
from typing import NamedTuple

from icnjax.configs import defaults
from icnjax.configs.fingerprints import Fingerprint, diff_fingerprints
from icnjax.configs.serialization import diff_configs, flatten_fields
from icnjax.errors import UsageError, format_list, wrap_read_errors
from icnjax.pipeline.manifest import diff_stored_config
from icnjax.storage.directory import VersionedDirectory
from icnjax.storage.files import (
    JsonObject,
    JsonValue,
    read_json_lines,
    write_bytes_atomically,
    write_json_lines,
)

CHILDREN_FILE = "children.jsonl"
PLOT_FILE = "progress.png"
WINNER_FILE = "winner.py"

# The dataset is identified by its fingerprint, so its file may move.
_FIELDS_ALLOWED_TO_CHANGE = ("search.children", "data.source")

_WINNER_TEMPLATE = '''"""The winner of an architecture search, with the settings of its training."""

import icnjax

CHANGES = {{
{entries}}}


def get_config():
    config = icnjax.configs.defaults()
    config.update_from_flattened_dict(CHANGES)
{schedule}    return config
'''
_COSINE_DECAY_LINE = '    config.optimizer.cosine_rounds = config.get_oneway_ref("rounds")\n'


class Child(NamedTuple):
    """An evaluated architecture. The field names are the keys of `children.jsonl`.

    Attributes:
        by: The strategy that sampled it: "controller" or "random".
        layers: The value of `model.nas_cnn.layers`.
        accuracy: Its validation accuracy or custom reward, in [0, 1].
        seconds: The duration of its evaluation.
    """

    by: str
    layers: Sequence[str]
    accuracy: float
    seconds: float


class SearchDirectory(VersionedDirectory):
    """The directory that `icnjax.search` writes. docs/search.md describes its files."""

    description = "a search directory"
    writer_name = "search"
    manifest_name = "search.json"
    format_version = 1

    def read_stored_choices(self) -> tuple[JsonObject | None, Sequence[str] | None]:
        """Read what a resumed search needs to resolve its automatic fields.

        Returns:
            The arguments `stored_settings` and `stored_automatic_fields` of
            `resolve_automatic_fields`. Both are None for a new search.
        """
        if not self.has_file(self.manifest_name):
            return None, None
        manifest = self.read_manifest()
        return manifest["config"], manifest.get("automatic_fields")

    def start_or_resume(
        self,
        settings: JsonObject,
        *,
        automatic_fields: Sequence[str],
        reward_fingerprint: JsonValue,
        code_fingerprint: Fingerprint,
    ) -> None:
        """Write the manifest, after checking that an existing one describes the same search.

        Args:
            settings: The resolved config, as `serialize_config` returns it.
            automatic_fields: The dotted config fields whose values the search chose.
            reward_fingerprint: Identifies the dataset, or names the custom reward function.
            code_fingerprint: The fingerprint of the plug-ins or of the custom reward function.

        Raises:
            UsageError: If the directory contains a different search.
        """
        if self.has_file(self.manifest_name):
            self._check_same_search(settings, reward_fingerprint, code_fingerprint)
        manifest = {
            "format_version": self.format_version,
            "config": settings,
            "automatic_fields": list(automatic_fields),
            "scored_by": reward_fingerprint,
            "code_fingerprint": code_fingerprint,
        }
        self.write_json(self.manifest_name, manifest)

    def _check_same_search(
        self, settings: JsonObject, reward_fingerprint: JsonValue, code_fingerprint: Fingerprint
    ) -> None:
        manifest = self.read_manifest()
        changed_fields = [
            field
            for field in diff_stored_config(manifest["config"], settings)
            if field not in _FIELDS_ALLOWED_TO_CHANGE
        ]
        if manifest["scored_by"] != reward_fingerprint:
            changed_fields.append("the data or the reward")
        changed_fields += diff_fingerprints(manifest.get("code_fingerprint", {}), code_fingerprint)
        if changed_fields:
            raise UsageError(
                f"{self.path} contains a different search: {format_list(changed_fields, 5)} "
                "changed. Choose another workdir. Only search.children may be increased on resume."
            )

    def read_children(self) -> list[Child]:
        """Read `children.jsonl`.

        Returns:
            The children in evaluation order. The list is empty for a new search.

        Raises:
            UsageError: If the file is corrupt.
        """
        path = self.path / CHILDREN_FILE
        records = read_json_lines(path)
        with wrap_read_errors(path):
            return [
                Child(
                    by=record["by"],
                    layers=tuple(record["layers"]),
                    accuracy=record["accuracy"],
                    seconds=record["seconds"],
                )
                for record in records
            ]

    def write_children(self, children: Sequence[Child]) -> None:
        """Atomically replace `children.jsonl`.

        Args:
            children: All children so far, in evaluation order.
        """
        write_json_lines(self.path / CHILDREN_FILE, (child._asdict() for child in children))

    def write_winner(self, settings: JsonObject) -> None:
        """Write `winner.py`, a config file with the fields that differ from the defaults.

        Plug-ins are omitted, because a stored directory must never name code to import.

        Args:
            settings: The config of the best child, as `serialize_config` returns it.
        """
        # The winner is usually trained for more rounds, which its decay should then span.
        has_cosine_decay = settings["optimizer"]["cosine_rounds"] == settings["rounds"]
        default_config = defaults()
        builtin_fields = flatten_fields(default_config.to_dict())
        entries = []
        for field, (_, value) in diff_configs(default_config, settings).items():
            if field in builtin_fields and not field.startswith("search."):
                literal = ascii(tuple(value) if isinstance(value, list) else value)
                entries.append(f"    {field!r}: {literal},\n")
        schedule = _COSINE_DECAY_LINE if has_cosine_decay else ""
        source = _WINNER_TEMPLATE.format(entries="".join(entries), schedule=schedule)
        write_bytes_atomically(self.path / WINNER_FILE, source.encode())
