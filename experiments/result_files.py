"""Reading, writing and formatting of the experiments' results."""

import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

RESULTS_DIRECTORY = Path(__file__).parent / "results"

type JsonObject = dict[str, Any]


def read_json_or_empty(path: Path) -> JsonObject:
    """Read a JSON object, or return an empty one if the file does not exist."""
    return json.loads(path.read_text()) if path.exists() else {}


def read_or_compute_json(path: Path, compute: Callable[[], JsonObject]) -> JsonObject:
    """Read a cached result, computing and writing it first if the file does not exist."""
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def write_json_rows(path: Path, rows: Mapping[str, object]) -> None:
    """Write a JSON object with one line per key, so that rerunning one row changes one line."""
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{{\n{lines}\n}}\n")


def format_mean_and_stddev(values: Sequence[float], decimals: int) -> str:
    """Format "mean ± stddev", the mean alone for one value, or an empty string for none."""
    if not values:
        return ""
    mean = f"{statistics.mean(values):.{decimals}f}"
    if len(values) == 1:
        return mean
    return f"{mean} ± {statistics.stdev(values):.{decimals}f}"


def convert_to_error_percent(accuracy: float) -> float:
    """Convert an accuracy in [0, 1] to an error rate in percent, with two decimals."""
    return round(100 - 100 * accuracy, 2)
