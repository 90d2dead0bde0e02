"""Refusing, before any work, a job that cannot fit in memory."""

from pathlib import Path

import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _capacity() -> int:
    limits = [psutil.virtual_memory().total]
    for path in map(Path, _CONTAINER_LIMITS):
        if path.is_file() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def require_memory(n_floats: float, job: str, advice: str = "") -> None:
    """Raise MemoryError, with the estimate, if this many float64 values cannot be held."""
    needed, capacity = 8 * n_floats, _capacity()
    if needed > capacity:
        raise MemoryError(
            f"{job} would need about {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{capacity / 1e9:,.1f} GB. {advice}".strip()
        )
