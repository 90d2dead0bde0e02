"""Values that carry pandas labels, which are matched by name."""

from collections.abc import Sequence
from typing import Any


def has_labels(value: Any) -> bool:
    """Whether it is a pandas object whose index says more than 0, 1, 2 and so on."""
    return hasattr(value, "iloc") and list(value.index) != list(range(len(value)))


def names_of(table: Any) -> list[str] | None:
    """Of a frame's columns."""
    return list(map(str, table.columns)) if hasattr(table, "columns") else None


def in_order(field: str, value: Any, names: Sequence[str], of: str) -> Any:
    for axis, labels in enumerate(value.axes):
        position = {str(label): i for i, label in enumerate(labels)}
        if len(position) < len(labels):
            raise ValueError(f"{field} has the label {labels[labels.duplicated()][0]!r} twice.")
        if absent := [name for name in names if name not in position]:
            raise ValueError(
                f"{field} is matched by name, but lacks {absent[0]!r} of {of}. To match it by "
                "position, pass its .to_numpy()."
            )
        value = value.take([position[name] for name in names], axis=axis)
    return value
