"""Progress bars for long jobs."""

from tqdm import tqdm

_QUIET_SECONDS = 5.0
_SECONDS_BETWEEN_UPDATES = 1.0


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
