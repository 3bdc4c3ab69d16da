"""The layout of a run directory."""

from collections.abc import Mapping, Sequence

from icnjax import cluster
from icnjax.errors import UsageError
from icnjax.storage.directory import VersionedDirectory
from icnjax.storage.files import JsonValue, read_json_lines, write_json_lines

type History = Sequence[Mapping[str, JsonValue]]
"""The metrics of each completed round, in order."""

FORMAT_VERSION = 1

MANIFEST_FILE = "run.json"
CONFIG_FILE = "config.json"
METRICS_FILE = "metrics.jsonl"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
CHECKPOINT_DIRECTORY = "checkpoints"
MID_ROUND_DIRECTORY = "mid_round"
CLASSIFIER_FILE = "classifier.npz"
EXAMPLES_FILE = "pictures/examples.npz"
FILTERS_FILE = "pictures/filters.npz"
TEST_RESULTS_FILE = "pictures/test.npz"
HELD_OUT_RESULTS_FILE = "pictures/held_out.npz"


def get_fold_results_file(fold_number: int, round_count: int) -> str:
    """Name the file that holds the held-out outputs of one cross-validation fold.

    Args:
        fold_number: The number of the fold.
        round_count: The number of rounds for which the fold's network was trained.

    Returns:
        A path relative to the run directory.
    """
    return f"folds/fold_{fold_number}_after_{round_count}_rounds.npz"


def get_round_images_file(round_number: int) -> str:
    """Name the file that holds the report images of one round.

    Args:
        round_number: The number of the round.

    Returns:
        A path relative to the run directory.
    """
    return f"pictures/round_{round_number}.npz"


class RunDirectory(VersionedDirectory):
    """The directory that `icnjax.train` writes. docs/runs.md describes its files."""

    description = "a run directory"
    writer_name = "trainer"
    manifest_name = MANIFEST_FILE
    format_version = FORMAT_VERSION

    def elect_primary_process(self) -> None:
        """Make the process whose disk has the most rounds of this run the primary process.

        Process indices can change between launches, as on a TPU pod, so process 0 may not be on
        the host that stored the run. Every process must make this call before the run is read.
        """
        try:
            round_count = len(self.read_history()) if self.has_file(MANIFEST_FILE) else -1
        except UsageError:
            round_count = 0  # Raising here would leave the other processes waiting.
        cluster.elect_primary_process(priority=round_count)

    def read_history(self) -> History:
        """Read `metrics.jsonl`.

        Returns:
            The metrics of each completed round. The list is empty before the first round ends.

        Raises:
            UsageError: If the file is corrupt.
        """
        return read_json_lines(self.path / METRICS_FILE)

    def write_history(self, history: History) -> None:
        """Atomically replace `metrics.jsonl`.

        Args:
            history: The metrics of each completed round.
        """
        write_json_lines(self.path / METRICS_FILE, history)
