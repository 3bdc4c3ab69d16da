"""The exceptions that the command line prints without a traceback, and message helpers."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence


class IcnjaxError(Exception):
    """The base class of the exceptions that icnjax defines."""


class UsageError(IcnjaxError, ValueError):
    """A setting, name, file or directory is invalid."""


class TooLargeError(UsageError):
    """A computation would not fit in memory."""


class DivergenceError(IcnjaxError, ArithmeticError):
    """Training diverged, and retries with smaller steps diverged too."""


def format_list(items: Sequence[object], max_count: int = 20) -> str:
    """Format items as a comma-separated list of bounded length.

    Args:
        items: The items, which are formatted with `str`.
        max_count: The maximum number of items to include.

    Returns:
        The list, followed by "and N more" if it was truncated.
    """
    text = ", ".join(str(item) for item in items[:max_count])
    if len(items) > max_count:
        text += f" and {len(items) - max_count:,} more"
    return text


def build_unknown_name_error(kind: str, name: object, valid_names: Iterable[str]) -> UsageError:
    """Build the error for a name that is not among the valid ones.

    Args:
        kind: What the name identifies, such as "model".
        name: The invalid name.
        valid_names: The accepted names.

    Returns:
        An error that suggests the closest valid name, if one is similar, and lists all of them.
    """
    sorted_names = sorted(valid_names)
    matches = difflib.get_close_matches(str(name).lower(), sorted_names, n=1)
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    return UsageError(
        f"Unknown {kind} {name!r}.{suggestion} Choose from: {', '.join(sorted_names)}."
    )


def get_by_name[Value](kind: str, name: str, table: Mapping[str, Value]) -> Value:
    """Look up a name that the user supplied.

    Args:
        kind: What the name identifies, for the error message.
        name: The key to look up.
        table: The values by name.

    Returns:
        `table[name]`.

    Raises:
        UsageError: If `name` is not in `table`.
    """
    if name not in table:
        raise build_unknown_name_error(kind, name, table)
    return table[name]


@contextlib.contextmanager
def wrap_read_errors(path: object, advice: str = "") -> Iterator[None]:
    """Convert any exception in a `with` block to an error that names the file being read.

    It catches every `Exception`, because decoders raise many different types for corrupt input.

    Args:
        path: The file's path or another description of it.
        advice: A sentence with a remedy, which is appended to the message.

    Yields:
        None.

    Raises:
        UsageError: If the block raises. The original exception is its `__cause__`.
    """
    try:
        yield
    except Exception as error:
        message = getattr(error, "strerror", None) or str(error)
        cause = message.rstrip(".") or type(error).__name__
        raise UsageError(f"Cannot read {path}: {cause}. {advice}".strip()) from error
