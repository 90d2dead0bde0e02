"""Declarations whose numbers are either fixed by the user or learnt."""

import copy
import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, dataclass_transform

import numpy as np

_TINY, _HUGE = 1e-30, 1e30


def brief(value: Any) -> str:
    """A value for a repr: floats to four figures, and anything long by its shape."""
    if np.size(value) > 12:
        return f"<shape {np.shape(value)}>"
    return repr(float(f"{value:.4g}") if isinstance(value, float) else value)


class Range(NamedTuple):
    """Where a learnt value starts and the bounds that it keeps.

    Searches run on ln|value| when the bounds fix the sign, and on the value itself otherwise.
    """

    start: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        return (self.low > 0) - (self.high < 0)

    def to_free(self, value: float) -> float:
        return math.log(abs(value)) if self.sign else value

    def from_free(self, free: Any) -> Any:
        return self.sign * np.e**free if self.sign else free


def learnt(start: float, *, low: float | None = None, high: float | None = None) -> Any:
    """Declare a hyperparameter that is learnt unless the user gives a number.

    Parameters
    ----------
    start
        Where the search starts, and the centre of the weak prior that NUTS uses.
    low, high
        Bounds on the learnt value. By default it keeps the sign of ``start``.
    """
    low = (_TINY if start > 0 else -_HUGE) if low is None else low
    high = (_HUGE if start > 0 else -_TINY) if high is None else high
    if not low <= start <= high or low == 0 or high == 0:
        raise ValueError(
            f"learnt() needs non-zero bounds with low <= start <= high; got {low}, {start}, {high}."
        )
    return dataclasses.field(default=None, metadata={"range": Range(start, low, high)})


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclasses.dataclass(frozen=True)
class Declaration:
    """An immutable record: annotated attributes of a subclass become keyword arguments."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, repr=False)(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if "range" not in field.metadata or value is None:
                continue
            number = np.asarray(value)[()]
            if not isinstance(number, numbers.Real) or not math.isfinite(number):
                raise ValueError(
                    f"{type(self).__name__}: {field.name} must be a finite number, "
                    f"or None to learn it; got {value!r}."
                )
            object.__setattr__(self, field.name, float(number))

    def __repr__(self) -> str:
        given = [
            f"{field.name}={brief(getattr(self, field.name))}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        ]
        return f"{type(self).__name__}({', '.join(given)})"

    def _learnt(self) -> dict[str, Range]:
        """The hyperparameters that were left out, by name."""
        return {
            field.name: field.metadata["range"]
            for field in dataclasses.fields(self)
            if "range" in field.metadata and getattr(self, field.name) is None
        }

    def _with(self, values: Mapping[str, Any]) -> Self:
        """A copy that holds these values unchecked, so that they can be traced."""
        filled = copy.copy(self)
        for name, value in values.items():
            object.__setattr__(filled, name, value)
        return filled

    def _free_start(self) -> np.ndarray:
        return np.array([span.to_free(span.start) for span in self._learnt().values()])

    def _free_bounds(self) -> np.ndarray:
        """Lower and upper bounds of the search, shaped (2, number learnt)."""
        ends = [(s.to_free(s.low), s.to_free(s.high)) for s in self._learnt().values()]
        return np.sort(np.reshape(ends, (-1, 2)), axis=1).T

    def _at(self, free: Any) -> Self:
        """The declaration at one point of the search."""
        spans = self._learnt().items()
        return self._with({name: span.from_free(free[i]) for i, (name, span) in enumerate(spans)})

    def _fixed_at(self, free: Any) -> Self:
        """As ``_at``, holding plain floats."""
        return self._at([float(value) for value in free])
