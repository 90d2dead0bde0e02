"""This module shows progress bars for long jobs."""

from tqdm import tqdm

# A job shows no bar until it has run for this long, so that short jobs print nothing.
_QUIET_SECONDS = 5.0
# A bar is redrawn no more often than this, so that drawing it costs little.
_SECONDS_BETWEEN_UPDATES = 1.0


def progress_bar(label: str | None, total: int | None = None) -> tqdm:
    """Make a bar that shows only if it has a label, on a terminal, and after a few seconds.

    Without a ``total``, the bar counts the steps and does not estimate the time that remains.
    """
    # To tqdm, None means that the bar is disabled unless the output is a terminal.
    disable = None if label else True
    return tqdm(
        total=total,
        desc=label,
        disable=disable,
        delay=_QUIET_SECONDS,
        mininterval=_SECONDS_BETWEEN_UPDATES,
        leave=False,
    )
