"""Checks of arguments and of memory, progress bars, and writing a file whole or not at all."""

import numbers
import os
import secrets
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import psutil
from tqdm import tqdm

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_QUIET_SECONDS, _SECONDS_BETWEEN_UPDATES = 5.0, 1.0
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def listed(names: Iterable[object], most: int = 5) -> str:
    """A few names for a message."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}.")


def check_probability(name: str, value: float, usual: float) -> None:
    if not 0 < value < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as {usual}; got {value!r}.")


def check_stopping(max_iter: object, tol: object) -> None:
    check_count("max_iter", max_iter)
    if not isinstance(tol, numbers.Real) or not float(tol) >= 0:
        raise ValueError(f"tol must be a number, zero or more; got {tol!r}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {tuple(choices)}; got {value!r}.")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called into sbmtl."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE,))


def warn_unconverged(message: str) -> None:
    from sklearn.exceptions import ConvergenceWarning

    warn(message, ConvergenceWarning)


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


type File = str | os.PathLike[str]


def _is_replaceable(path: Path) -> bool:
    """A device or a pipe is not."""
    return path.is_file() or not path.exists()


def _failure(path: File, error: OSError) -> OSError:
    return type(error)(f"Cannot write {path}: {error.strerror or error}.")


def _draft_of(path: Path) -> Path:
    return path.resolve().with_name(f".sbmtl-{secrets.token_hex(6)}.part")


def check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    if _is_replaceable(path):
        try:
            (draft := _draft_of(path)).touch(exist_ok=False)
            draft.unlink()
        except OSError as error:
            raise _failure(path, error) from None


def write_whole(destination: File, content: bytes | memoryview) -> None:
    """Write beside the destination, and take its place only once all is on the disk."""
    check_destination(path := Path(destination))
    draft = _draft_of(path)
    try:
        if not _is_replaceable(path):
            path.write_bytes(content)
            return
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path.resolve())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise _failure(destination, error) from None
    finally:
        if draft.exists():
            draft.unlink()


def progress_bar(label: str | None, total: int | None = None) -> tqdm:
    """It shows only with a label, on a terminal, and once the work has taken a few seconds.

    Without a ``total`` it counts, and promises no time.
    """
    disable = None if label else True
    return tqdm(
        total=total,
        desc=label,
        disable=disable,
        delay=_QUIET_SECONDS,
        mininterval=_SECONDS_BETWEEN_UPDATES,
        leave=False,
    )
