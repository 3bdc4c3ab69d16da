"""The result files of a sweep or a benchmark, which never replace a user's file by default."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from icnjax.storage.files import JsonValue, check_output_path, write_bytes_atomically


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResultFiles:
    """Files that differ only in their suffix, and that each call of a command rewrites.

    The hidden file `.STEM.sha256` lists the checksum of every version that icnjax wrote. A file
    with another checksum was created or edited by the user.

    Attributes:
        path_stem: The path of the files, without a suffix.
        suffixes: The suffix of each file, including ".json".
        is_result_document: Recognizes the parsed content of the JSON file. In a directory
            without checksums, such as a copy of the visible files, it decides for all the files.
        overwrite: Whether files that icnjax did not write may be replaced too.
    """

    path_stem: Path
    suffixes: tuple[str, ...]
    is_result_document: Callable[[JsonValue], bool]
    overwrite: bool

    def check_replaceable(self) -> None:
        """Check that `write` would replace no file of the user.

        Raises:
            UsageError: If a path is a directory, or if `overwrite` is false and a file exists
                that icnjax did not write or that was edited since.
        """
        # A concurrent writer records a checksum before it writes the file, so the files are read
        # before the record.
        checksums = self._compute_existing_checksums()
        if self._checksum_path.exists():
            recorded_text = self._checksum_path.read_text(errors="replace")
            generated_paths = {path for path in checksums if checksums[path] in recorded_text}
        else:
            generated_paths = set(checksums) if self._has_result_document() else set()
        for path in self._paths:
            if path in checksums or path.is_dir():
                check_output_path(path, self.overwrite or path in generated_paths)

    def write(self, contents_by_suffix: Mapping[str, bytes]) -> None:
        """Record the checksums, and then write each file atomically.

        Args:
            contents_by_suffix: The content of the file for each of `suffixes`.

        Raises:
            UsageError: If `check_replaceable` fails. No file is written in that case.
        """
        self.check_replaceable()
        checksums = [hashlib.sha256(content).hexdigest() for content in contents_by_suffix.values()]
        if not self._checksum_path.exists():
            # A crash may leave some of the files that only the JSON file identified so far.
            checksums += self._compute_existing_checksums().values()
        self.path_stem.parent.mkdir(parents=True, exist_ok=True)
        with self._checksum_path.open("a") as file:
            file.writelines(f"{checksum}\n" for checksum in checksums)
        for suffix, content in contents_by_suffix.items():
            write_bytes_atomically(self.path_stem.with_suffix(suffix), content)

    @property
    def _paths(self) -> list[Path]:
        return [self.path_stem.with_suffix(suffix) for suffix in self.suffixes]

    @property
    def _checksum_path(self) -> Path:
        return self.path_stem.with_name(f".{self.path_stem.name}.sha256")

    def _compute_existing_checksums(self) -> dict[Path, str]:
        return {
            path: hashlib.sha256(path.read_bytes()).hexdigest()
            for path in self._paths
            if path.is_file()
        }

    def _has_result_document(self) -> bool:
        try:
            document = json.loads(self.path_stem.with_suffix(".json").read_bytes())
        except OSError, ValueError:
            return False
        return self.is_result_document(document)
