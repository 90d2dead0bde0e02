"""What reading a training file decided about its text. It is saved, and applied to later files.

The columns' types, their levels and the positive labels complete it; they are in ``Encoding``.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .._helpers.checks import listed


class Schema(NamedTuple):
    id: str | None = None
    na_values: tuple[str, ...] = ()  # spellings of a missing value, beyond the usual ones
    not_na: tuple[str, ...] = ()  # usual ones that are categories here
    decimal: str | None = None  # None if no number was written with one, so that it is still open
    other_decimal: tuple[str, ...] = ()  # the columns that have the other mark
    encoding: str | None = None  # only if it was given

    def mark(self, column: str) -> str:
        return "," if (self.decimal == ",") != (column in self.other_decimal) else "."

    def including(self, other: "Schema", columns: Sequence[str]) -> "Schema":
        """With these columns of a second file, whose decimal mark can differ."""
        if self.decimal is None or other.decimal is None:
            return self
        differing = [name for name in columns if other.mark(name) != self.mark(name)]
        return self._replace(other_decimal=(*self.other_decimal, *differing))

    def describe(self) -> list[str]:
        lines = []
        if self.decimal is not None:
            but = f", but the other in {listed(self.other_decimal)}" if self.other_decimal else ""
            lines.append(f"The decimal mark is {self.decimal!r}{but}.")
        if self.na_values:
            lines.append(f"Missing values are also spelled {listed(self.na_values, 20)}.")
        if self.not_na:
            lines.append(f"Among categories, {listed(self.not_na, 20)} is not missing.")
        return lines
