"""The entry point, which runs a command and converts its errors to exit statuses."""

import os
import sys
from collections.abc import Sequence

from icnjax.cli import runtime
from icnjax.cli.arguments import parse_arguments
from icnjax.cli.output import print_to_stderr
from icnjax.errors import IcnjaxError, UsageError
from icnjax.signals import exit_on_signals

_EXIT_SUCCESS = 0
_EXIT_FAILURE = 1
_EXIT_USAGE_ERROR = 2
_EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. An expected error is printed as one message, without a traceback.

    Args:
        arguments: The command line without the program name. The default is `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 2 for a `UsageError`, 1 for another `IcnjaxError` or an
        `OSError`, and 141 if stdout was closed.
    """
    try:
        options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
        options.handler(options)
    except BrokenPipeError:
        # A reader such as `head` has exited. Python would fail again when it flushes stdout.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except (IcnjaxError, OSError) as error:
        print_to_stderr(f"icnjax: error: {error}")
        return _EXIT_USAGE_ERROR if isinstance(error, UsageError) else _EXIT_FAILURE
    except Exception as error:
        runtime.exit_if_distributed(error)
        raise
    return _EXIT_SUCCESS


def run() -> None:
    """Run `main` with signal handlers installed, and exit the process with its status."""
    with exit_on_signals():
        sys.exit(main())
