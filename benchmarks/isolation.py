"""This module runs one measurement in a process of its own, and reads a process's peak memory."""

import json
import resource
import subprocess
import sys
from collections.abc import Iterable
from typing import Any


def measure(
    script: str,
    arguments: Iterable[object],
    time_limit: float | None,
    python: str = sys.executable,
    environment: dict[str, str] | None = None,
) -> Any:
    """Run a script, and return the JSON on the last line that it prints.

    Return None if the script runs for longer than ``time_limit`` seconds.
    """
    command = [python, script, *map(str, arguments)]
    try:
        process = subprocess.run(
            command, stdout=subprocess.PIPE, timeout=time_limit, env=environment, check=True
        )
    except subprocess.TimeoutExpired:
        return None
    return json.loads(process.stdout.splitlines()[-1])


def peak_gigabytes() -> float:
    """Give the most memory that this process has held.

    On Linux, ``ru_maxrss`` inherits the peak of the parent, so this reads the kernel's counter.
    """
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    with open("/proc/self/status") as status:
        peak_line = next(line for line in status if line.startswith("VmHWM"))
    kibibytes = int(peak_line.split()[1])
    return kibibytes * 1024 / 1e9


def peak_gigabytes_with_parent() -> float:
    """Give Linux's ``ru_maxrss`` in millions of kibibytes. It includes the peak of the parent."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
