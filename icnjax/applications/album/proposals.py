"""The names of proposed classes, which separate sorts never reuse for unrelated images."""

import collections
import contextlib
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from icnjax.applications.album.copying import compute_file_digest
from icnjax.applications.album.directory import PROPOSALS_FILE, AlbumDirectory
from icnjax.errors import UsageError
from icnjax.storage.locks import acquire_file_lock

type MembersByName = Mapping[str, Collection[str]]
"""The file digests of the images that were stored under each proposed name."""

_PROPOSED_NAME = re.compile(r"new-[1-9][0-9]*")
_LOCK_FILE = ".proposals.lock"


def name_proposed_classes(
    directory: AlbumDirectory,
    clusters: Sequence[Mapping[Path, str]],
    class_names: Collection[str],
    *,
    copy_directory: Path | None,
    reserve_names: bool,
) -> list[str]:
    """Name each cluster `new-N`, with a number that no unrelated images have.

    A cluster that shares an image with an earlier proposal gets its name again, so repeating a
    sort changes nothing. The earlier proposals are those that the album has recorded, and the
    `new-N` subdirectories of `copy_directory`, which other albums may have written.

    Args:
        directory: The album.
        clusters: The file digest of each member by path, for each cluster by decreasing size.
        class_names: The album's classes, whose names are skipped.
        copy_directory: The directory into which the images will be copied, or None.
        reserve_names: Whether to record the names in the album, unless it is read-only.

    Returns:
        The name of each cluster.
    """
    if not clusters:
        return []
    copied_members = _read_copied_members(copy_directory, clusters) if copy_directory else {}
    cluster_digests = [set(cluster.values()) for cluster in clusters]
    with contextlib.ExitStack() as exit_stack:
        if reserve_names:
            # Sorting also works in a read-only album, and on a file system without locks.
            with contextlib.suppress(OSError, UsageError):
                lock = acquire_file_lock(directory.path / _LOCK_FILE, blocking=True)
                exit_stack.enter_context(lock)
        has_record = directory.has_file(PROPOSALS_FILE)
        recorded_members = directory.read_json(PROPOSALS_FILE) if has_record else {}
        names = _choose_names(cluster_digests, [recorded_members, copied_members], class_names)
        if reserve_names:
            for name, digests in zip(names, cluster_digests, strict=True):
                recorded_members[name] = sorted(digests.union(recorded_members.get(name, ())))
            with contextlib.suppress(OSError):  # The copies are then the only record.
                directory.write_json(PROPOSALS_FILE, recorded_members)
    return names


def _read_copied_members(
    copy_directory: Path, clusters: Sequence[Mapping[Path, str]]
) -> MembersByName:
    """List the `new-N` entries in use. Only files with the size of a member are hashed."""
    member_sizes = {path.stat().st_size for cluster in clusters for path in cluster}
    members_by_name: dict[str, set[str]] = {}
    for class_path in copy_directory.iterdir() if copy_directory.is_dir() else ():
        name = class_path.name.casefold()
        if not _PROPOSED_NAME.fullmatch(name):
            continue
        for path in class_path.iterdir() if class_path.is_dir() else [class_path]:
            digests = members_by_name.setdefault(name, set())
            if path != class_path and path.is_file() and path.stat().st_size in member_sizes:
                digests.add(compute_file_digest(path))
    return members_by_name


def _choose_names(
    cluster_digests: Sequence[set[str]],
    records: Sequence[MembersByName],
    class_names: Collection[str],
) -> list[str]:
    """Reuse a name only if the cluster overlaps its members in every record that has the name."""
    record_counts = collections.Counter(name for record in records for name in record)
    uses_by_digest = collections.defaultdict(list)
    for record_index, record in enumerate(records):
        for name, members in record.items():
            for digest in members:
                uses_by_digest[digest].append((name, record_index))

    taken_names = {name.casefold() for name in class_names}
    numbered_names = (f"new-{number}" for number in itertools.count(1))
    unused_names = (
        name for name in numbered_names if name not in taken_names and name not in record_counts
    )
    names = []
    for digests in cluster_digests:
        uses = {use for digest in digests for use in uses_by_digest[digest]}
        overlap_counts = collections.Counter(name for name, _ in uses)
        reusable_names = [
            name
            for name, overlap_count in overlap_counts.items()
            if overlap_count == record_counts[name] and name not in taken_names
        ]
        if reusable_names:
            names.append(min(reusable_names, key=lambda name: (len(name), name)))
        else:
            names.append(next(unused_names))
        taken_names.add(names[-1])
    return names
