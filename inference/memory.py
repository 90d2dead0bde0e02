"""Refusing a job that would not fit in memory, before it starts."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def _control_group_limits() -> Iterator[int]:
    """Those of the process's group and of each above it, as a container or Slurm sets them."""
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.is_file() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (own := Path(group.lstrip("/")), *own.parents):
            path = _GROUPS / controllers / folder / name
            if path.is_file() and (text := path.read_text().strip()).isdigit():
                yield int(text)


def _capacity() -> int:
    limits, process = [psutil.virtual_memory().total, *_control_group_limits()], psutil.Process()
    if hasattr(process, "rlimit"):
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]  # as ulimit -v sets it
        if address_space != psutil.RLIM_INFINITY:
            limits.append(address_space - process.memory_info().vms)
    return min(limits)


def can_hold(n_floats: float) -> bool:
    return 8 * n_floats <= _capacity()


def require_memory(n_floats: float, job: str, advice: str = "") -> None:
    """Raise MemoryError, with the estimate, if this many float64 values cannot be held."""
    needed, capacity = 8 * n_floats, _capacity()
    if needed > capacity:
        raise MemoryError(
            f"{job} would need about {needed / 1e9:,.1f} GB of memory, and this process can have "
            f"{capacity / 1e9:,.1f} GB. {advice}".strip()
        )
