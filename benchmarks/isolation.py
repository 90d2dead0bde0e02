"""Running one measurement in a process of its own, under a time limit, and standard errors."""

import json
import resource
import subprocess
import sys

import numpy as np


def measure(script, arguments, limit, python=sys.executable, environment=None):
    """Return the JSON that the script prints last, or None if it ran out of time."""
    command = [python, script, *map(str, arguments)]
    try:
        done = subprocess.run(
            command, stdout=subprocess.PIPE, timeout=limit, check=True, env=environment
        )
    except subprocess.TimeoutExpired:
        return None
    return json.loads(done.stdout.splitlines()[-1])


def peak_gigabytes():
    """Of this process. Linux's own counter is used, as ru_maxrss inherits the parent's peak."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    with open("/proc/self/status") as status:
        return (
            next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e9
        )


def mean_and_error(values, digits=3):
    """With the standard error of the mean."""
    error = np.std(values, ddof=1) / np.sqrt(len(values))
    return f"{np.mean(values):.{digits}f} ± {error:.{digits}f}"


def ratio_and_error(first, second, digits=2):
    """Of the means of paired values, with its standard error by the delta method."""
    ratio = np.mean(first) / np.mean(second)
    return mean_and_error(ratio + (first - ratio * np.asarray(second)) / np.mean(second), digits)
