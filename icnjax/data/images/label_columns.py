"""Choosing the columns of a table that hold the paths, labels, groups and splits."""

from typing import NamedTuple

from icnjax.data.images.csv_table import CsvTable, MissingColumnError
from icnjax.data.images.directory_names import get_unqualified_split
from icnjax.data.images.discovery import has_image_suffix, normalize_name
from icnjax.data.images.label_values import normalize_integer
from icnjax.data.options import ReaderOptions
from icnjax.errors import UsageError, format_list

# Each role has tiers of column names. The first tier that occurs in a header is used.
_PATH_NAMES = (
    {"path"},
    {"file", "filename", "filepath", "image", "imagepath"},
    {
        *("paths", "files", "filenames", "filepaths", "fname", "images", "imagename", "imagefile"),
        *("imagefilename", "imageurl", "img", "imgpath", "imgname", "photo", "picture"),
    },
    {"imageid", "imgid", "fileid", "photoid"},
    {"id", "idcode"},
)
_LABEL_NAMES = ({"label"}, {"class"})
_OTHER_LABEL_NAMES = (
    {"labels", "classes", "classname", "labelname", "classlabel", "choice"},
    {"category", "target", "diagnosis", "dx", "species", "breed", "tag"},
    {"classid", "labelid", "categoryid", "classindex"},
)
_GROUP_NAMES = ({"group"}, {"groups", "groupid"})
_SPLIT_NAMES = ({"split"},)
_OTHER_SPLIT_NAMES = {
    "set",
    "subset",
    "dataset",
    "datasplit",
    "partition",
    "usage",
    "phase",
    "fold",
}
_ROW_INDEX_NAMES = {"", "id", "index", "unnamed0"}
_FLAG_VALUES = {"": False, "0": False, "false": False, "1": True, "true": True}


class LabelColumns(NamedTuple):
    """The indices of the columns that are read.

    Attributes:
        path: The column that names the images.
        label: The column of labels, or None if the labels are one-hot.
        one_hot: The columns that are each named after a class. It is empty if `label` is set.
        group: The column of groups, or None.
        split: The column of splits, or None.
    """

    path: int
    label: int | None
    one_hot: list[int]
    group: int | None
    split: int | None


def count_known_columns(cells: list[str], reader_options: ReaderOptions) -> int:
    """Count how many of the path column and the label column a row names.

    Args:
        cells: A row that may be the header.
        reader_options: The column names that the user set.

    Returns:
        0, 1 or 2.
    """
    names = set(map(_normalize_column_name, cells))
    count = 0
    for configured_name, tiers in (
        (reader_options.path_column, _PATH_NAMES),
        (reader_options.label_column, _LABEL_NAMES + _OTHER_LABEL_NAMES),
    ):
        if configured_name:
            count += _normalize_column_name(configured_name) in names
        else:
            count += any(names & tier for tier in tiers)
    return count


def select_columns(
    table: CsvTable, reader_options: ReaderOptions, *, is_one_hot: bool = False
) -> LabelColumns:
    """Choose the columns by the names that the user set, by common names, or by their values.

    Args:
        table: The parsed table.
        reader_options: The reader version, and the column names that the user set.
        is_one_hot: Whether every column after the first is known to be a class, whatever its name.

    Returns:
        The column indices.

    Raises:
        MissingColumnError: If no column fits the paths or the labels.
        UsageError: If several columns fit one role, or a group or split column that the user
            named does not exist.
    """
    if is_one_hot:
        class_columns = [index for index, name in enumerate(table.header) if index > 0 and name]
        return LabelColumns(0, None, class_columns, group=None, split=None)

    path = _find_path_column(table, reader_options.path_column)
    label = _find_column(table, "label", reader_options.label_column, _LABEL_NAMES, {path})
    group = _find_column(table, "group", reader_options.group_column, _GROUP_NAMES, {path, label})
    used_columns = {path, label, group}
    split = _find_column(table, "split", reader_options.split_column, _SPLIT_NAMES, used_columns)
    if split is None and reader_options.version > 1:
        split = _find_split_column_by_values(table, used_columns)
    used_columns.add(split)
    if label is not None:
        return LabelColumns(path, label, [], group, split)

    unused_columns = [
        index
        for index, name in enumerate(table.header)
        if index not in used_columns and _normalize_column_name(name) not in _ROW_INDEX_NAMES
    ]
    if _are_one_hot(table, unused_columns):
        return LabelColumns(path, None, unused_columns, group, split)
    label = _find_column(table, "label", "", _OTHER_LABEL_NAMES, used_columns)
    if label is None and len(unused_columns) == 1:
        values = _get_values(table, unused_columns[0])
        if len(set(values)) <= len(values) / 2:
            label = unused_columns[0]
    if label is None:
        raise _build_missing_column_error(table, "label")
    return LabelColumns(path, label, [], group, split)


def parse_flag(value: str) -> bool | None:
    """Parse a cell of a one-hot column.

    Args:
        value: The cell.

    Returns:
        True for 1 or TRUE, False for 0, FALSE or a blank, and None for any other value.
    """
    return _FLAG_VALUES.get(normalize_integer(value).lower())


def _normalize_column_name(name: str) -> str:
    return "".join(filter(str.isalnum, normalize_name(name).lower()))


def _get_values(table: CsvTable, column_index: int) -> list[str]:
    return [row.cells[column_index] for row in table.rows if row.cells[column_index]]


def _match_names(table: CsvTable, names: set[str]) -> list[int]:
    return [
        index for index, name in enumerate(table.header) if _normalize_column_name(name) in names
    ]


def _find_column(
    table: CsvTable,
    role: str,
    configured_name: str,
    tiers: tuple[set[str], ...],
    used_columns: set[int | None],
) -> int | None:
    """Return the column that the user named, or the only one in the first tier that matches."""
    if configured_name:
        indices = [index for index, name in enumerate(table.header) if name == configured_name]
        indices = indices or _match_names(table, {_normalize_column_name(configured_name)})
        if not indices:
            error_type = MissingColumnError if role in ("path", "label") else UsageError
            raise error_type(
                f"data.{role}_column is {configured_name!r}, but the columns are "
                f"{format_list(table.header)}. Set it to one of them"
            )
        return _get_only_column(table, role, indices)
    for names in tiers:
        if indices := [index for index in _match_names(table, names) if index not in used_columns]:
            return _get_only_column(table, role, indices)
    return None


def _find_path_column(table: CsvTable, configured_name: str) -> int:
    """Choose the path column. Below the first two tiers, file names take precedence over ids."""
    file_name_columns = [
        index
        for index in range(len(table.header))
        if any(has_image_suffix(row.cells[index]) for row in table.rows[:20])
    ]
    if not configured_name and not _match_names(table, _PATH_NAMES[0]):
        for tier_index, names in enumerate(_PATH_NAMES):
            indices = _match_names(table, names)
            if preferred := [index for index in indices if index in file_name_columns]:
                return _get_only_column(table, "path", preferred)
            if indices and tier_index == 1:
                return _get_only_column(table, "path", indices)
        if file_name_columns:
            return _get_only_column(table, "path", file_name_columns)
    index = _find_column(table, "path", configured_name, _PATH_NAMES, set())
    if index is None:
        raise _build_missing_column_error(table, "path")
    return index


def _find_split_column_by_values(table: CsvTable, used_columns: set[int | None]) -> int | None:
    """Find a column with a name such as `subset` whose values are all split names."""
    for index in _match_names(table, _OTHER_SPLIT_NAMES):
        splits = set(map(get_unqualified_split, set(_get_values(table, index))))
        if index not in used_columns and "train" in splits and None not in splits:
            return index
    return None


def _are_one_hot(table: CsvTable, column_indices: list[int]) -> bool:
    """Check for at least two columns of flags, of which most rows set exactly one."""
    if len(column_indices) < 2:
        return False
    for index in column_indices:
        if None in map(parse_flag, set(_get_values(table, index))):
            return False
    flag_counts = [
        sum(bool(parse_flag(row.cells[index])) for index in column_indices) for row in table.rows
    ]
    return flag_counts.count(1) > 0.9 * len(flag_counts) or (
        flag_counts.count(1) > 0.5 * len(flag_counts)
        and not _match_names(table, set().union(*_OTHER_LABEL_NAMES))
    )


def _get_only_column(table: CsvTable, role: str, indices: list[int]) -> int:
    if len(indices) > 1:
        names = format_list([table.header[index] for index in indices])
        raise UsageError(
            f"it has more than one {role} column: {names}. Set data.{role}_column to the one to use"
        )
    return indices[0]


def _build_missing_column_error(table: CsvTable, role: str) -> MissingColumnError:
    return MissingColumnError(
        f"it has no {role} column. Its columns are {format_list(table.header)}. "
        f"Set data.{role}_column to the one that holds the {role}s, or rename it to {role}"
    )
