"""This module runs a command, and turns its outcome into an exit status.

Nothing heavy is imported until a command runs.
"""

import atexit
import gc
import importlib
import sys
from collections.abc import Sequence

from .console import SIGNAL_STATUS_OFFSET, Console, discard_output, say
from .parser import build_parser

_STATUS_SUCCESS = 0
# This is also the status that argparse gives to a mistake in the arguments.
_STATUS_MISTAKE = 2
# These are the statuses of a process that is stopped by SIGINT, and by SIGPIPE.
_STATUS_INTERRUPTED = SIGNAL_STATUS_OFFSET + 2
_STATUS_CLOSED_PIPE = SIGNAL_STATUS_OFFSET + 13

# These errors come from the user's files, options or machine, so they need no traceback.
_USER_ERRORS = (ValueError, OSError, MemoryError, FloatingPointError)
# These packages are installed only with an extra.
_EXTRA_OF_PACKAGE = {"dask": "[dask]", "distributed": "[dask]", "pgenlib": "[pgen]"}

# Garbage is collected once there are this many new objects.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def _collect_garbage_seldom() -> None:
    """Run Python's garbage collector less often, as it takes a tenth of a short command's time."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status. A user's mistake gives one message and status 2.

    A command is the function of that name in the module that the parser names. It takes the parsed
    arguments and the console.
    """
    if argv is None:  # The process then runs nothing but this command.
        _collect_garbage_seldom()
    arguments = build_parser().parse_args(argv)
    console = Console()
    try:
        with console.attached():
            module = importlib.import_module(f"sbmtl._cli.{arguments.module}")
            command = getattr(module, arguments.command)
            command(arguments, console)
    except BrokenPipeError:
        discard_output(sys.stdout)
        return _STATUS_SUCCESS if console.only_printing_remains else _STATUS_CLOSED_PIPE
    except _USER_ERRORS as error:
        say(f"sbmtl: error: {str(error) or type(error).__name__}")
        return _STATUS_MISTAKE
    except ModuleNotFoundError as error:
        package = str(error.name).split(".")[0]
        extra = _EXTRA_OF_PACKAGE.get(package, "")
        say(f'sbmtl: error: {error.name} is not installed. Run pip install ".{extra}" in a clone.')
        return _STATUS_MISTAKE
    except KeyboardInterrupt:
        say("sbmtl: interrupted")
        return _STATUS_INTERRUPTED
    return _STATUS_SUCCESS
