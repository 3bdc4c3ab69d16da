"""The options that determine how a source's files become images and labels."""

from typing import NamedTuple

LATEST_READER_VERSION = 2


class ReaderOptions(NamedTuple):
    """How a data source is read. A run stores these options in its config.

    Attributes:
        version: The version of the preprocessing and of the duplicate detection. A stored run
            keeps its version, because its weights and its splits depend on both.
        path_column: The column of a label table that names the images, or "" to detect it.
        label_column: The column that holds the labels, or "" to detect it.
        group_column: The column that holds the groups, or "" to detect it.
        split_column: The column that holds the splits, or "" to detect it.
    """

    version: int = LATEST_READER_VERSION
    path_column: str = ""
    label_column: str = ""
    group_column: str = ""
    split_column: str = ""


DEFAULT_READER_OPTIONS = ReaderOptions()
