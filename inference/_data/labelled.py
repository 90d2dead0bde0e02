"""The row labels of pandas objects, which must not contradict the pairing of rows."""

from ...models._labelled import has_labels
from .._helpers.checks import warn
from .tables import Table


def check_rows(X: Table, other: Table, name: str) -> None:
    """Rows are paired by position, so pandas indexes must not say otherwise."""
    if not (hasattr(X, "iloc") and hasattr(other, "iloc")) or len(X) != len(other):
        return
    ours, theirs = X.index, other.index
    if ours.equals(theirs):
        return
    remedy = f"pass {name}.to_numpy() to pair them by position."
    if ours.isin(theirs).all() and theirs.isin(ours).all():
        raise ValueError(
            f"X and {name} have the same row labels in another order. Pass {name}.loc[X.index] to "
            f"pair the rows by label, or {remedy}"
        )
    if has_labels(X) and has_labels(other):
        warn(
            f"X and {name} have different row labels, and were paired by position. "
            f"To confirm that, {remedy}"
        )
