"""This module prints progress, notices and warnings, and stops a command cleanly on a signal.

Results go to standard output and everything else to standard error, so that results can be piped.
"""

import contextlib
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import TextIO

# By the shell's convention, a process that a signal stops exits with this plus the signal's number.
SIGNAL_STATUS_OFFSET = 128


def discard_output(stream: TextIO) -> None:
    """Send all further output to the null device, after a reader such as ``head`` has left."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(message: object) -> None:
    """Print a message to standard error. The work goes on if nobody is listening."""
    try:
        print(message, file=sys.stderr)
    except BrokenPipeError:
        discard_output(sys.stderr)


class Console:
    """What one run of a command has told the user, and how far it has come."""

    def __init__(self) -> None:
        self._messages_said: set[str] = set()
        # Once a command has only its printing left, a closed pipe loses nothing.
        self.only_printing_remains = False

    def say_notices(self, notices: Iterable[str]) -> None:
        """Print each notice, unless it has been printed already, perhaps as a warning."""
        for notice in notices:
            self._say_once(notice)

    def _show_warning(self, message: object, *_: object, **__: object) -> None:
        """Print a warning without the file and line that Python would add."""
        self._say_once(str(message), prefix="Warning: ")

    def _say_once(self, message: str, prefix: str = "") -> None:
        if message not in self._messages_said:
            self._messages_said.add(message)
            say(prefix + message)

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Print each warning once, escape what the terminal cannot show, and handle SIGTERM."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        with warnings.catch_warnings(), _stopping_on_sigterm():
            warnings.showwarning = self._show_warning
            yield
            sys.stdout.flush()


@contextlib.contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, which unwinds the stack and leaves no half-written file."""
    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread may set a handler
        return
    previous_handler = signal.signal(signal.SIGTERM, _stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _stop(signal_number: int, _frame: object) -> None:
    say(f"sbmtl: stopped by {signal.Signals(signal_number).name}")
    raise SystemExit(SIGNAL_STATUS_OFFSET + signal_number)
