"""Saving work and exiting on SIGINT (Ctrl-C) or SIGTERM.

Python runs a signal handler only when the main thread executes bytecode, and compilation can block
that thread for minutes. A watcher thread therefore runs the shutdown callbacks and exits.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator

_UNWIND_TIMEOUT_SECONDS = 3
_shutdown_callbacks: list[Callable[[], None]] = []


@contextlib.contextmanager
def save_on_interrupt(save: Callable[[], None]) -> Iterator[None]:
    """Register a shutdown callback for the duration of a `with` block.

    Args:
        save: Called if the block raises or, within `exit_on_signals`, if a signal arrives. It may
            be called from any thread, and more than once.

    Yields:
        None.
    """
    _shutdown_callbacks.append(save)
    try:
        yield
    except BaseException:
        save()
        raise
    finally:
        _shutdown_callbacks.remove(save)


@contextlib.contextmanager
def exit_on_signals() -> Iterator[None]:
    """On SIGINT or SIGTERM, run the shutdown callbacks and exit with 128 plus the signal number.

    It changes process-wide signal handling, so it is meant to wrap a command-line program.

    Yields:
        None.
    """
    wakeup_reader, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)
    signal.set_wakeup_fd(wakeup_writer.fileno())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main_thread_unwound = threading.Event()

    def exit_after_signal() -> None:
        signal_number = _wait_for_termination_signal(wakeup_reader)
        try:
            for callback in _shutdown_callbacks.copy():
                callback()
            main_thread_unwound.wait(_UNWIND_TIMEOUT_SECONDS)
            print("icnjax: interrupted. The same command resumes any training.", file=sys.stderr)
            sys.stdout.flush()
        finally:
            os._exit(128 + signal_number)  # A normal exit would wait for pending device work.

    watcher_thread = threading.Thread(target=exit_after_signal, daemon=True)
    watcher_thread.start()
    try:
        yield
    except KeyboardInterrupt:
        main_thread_unwound.set()
        watcher_thread.join()
    finally:
        signal.set_wakeup_fd(-1)
        wakeup_writer.detach()  # Closing the socket would wake the watcher thread.


def _wait_for_termination_signal(wakeup_reader: socket.socket) -> int:
    """Block until the wakeup socket reports SIGINT or SIGTERM, and return the signal number."""
    while True:
        (signal_number,) = wakeup_reader.recv(1)
        if signal_number in (signal.SIGINT, signal.SIGTERM):
            return signal_number
