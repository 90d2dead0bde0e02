"""This module refuses a job that would not fit in memory, before the job starts."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# On Linux, this file lists the control groups (cgroups) that the process belongs to.
_PROCESS_GROUPS = Path("/proc/self/cgroup")
# Each control group has a folder of settings below this one.
_GROUPS = Path("/sys/fs/cgroup")
# Jobs state their sizes in float64 values.
_BYTES_PER_FLOAT = 8


def _control_group_limits() -> Iterator[int]:
    """Yield the memory limits, in bytes, of the process's control groups and of their ancestors.

    Containers and Slurm limit memory in this way.
    """
    if not _PROCESS_GROUPS.is_file():
        return
    for line in _PROCESS_GROUPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        # Version 1 of control groups names its controllers, and version 2 does not.
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        group_folder = Path(group.lstrip("/"))
        for folder in (group_folder, *group_folder.parents):
            limit_file = _GROUPS / controllers / folder / file_name
            if not limit_file.is_file():
                continue
            limit = limit_file.read_text().strip()
            if limit.isdigit():  # A group without a limit has "max".
                yield int(limit)


def _capacity() -> int:
    """Return the most memory that this process can have, in bytes."""
    limits = [psutil.virtual_memory().total, *_control_group_limits()]
    process = psutil.Process()
    if hasattr(process, "rlimit"):
        max_address_space = process.rlimit(psutil.RLIMIT_AS)[0]  # ulimit -v sets this.
        if max_address_space != psutil.RLIM_INFINITY:
            limits.append(max_address_space - process.memory_info().vms)
    return min(limits)


def can_hold(n_floats: float) -> bool:
    """Say whether this many float64 values fit in memory."""
    return _BYTES_PER_FLOAT * n_floats <= _capacity()


def require_memory(n_floats: float, job: str, advice: str = "") -> None:
    """Raise MemoryError if this many float64 values do not fit in memory.

    The message begins with ``job``, gives both sizes, and ends with ``advice``.
    """
    needed = _BYTES_PER_FLOAT * n_floats
    capacity = _capacity()
    if needed > capacity:
        raise MemoryError(
            f"{job} would need about {needed / 1e9:,.1f} GB of memory, and this process can have "
            f"{capacity / 1e9:,.1f} GB. {advice}".strip()
        )
