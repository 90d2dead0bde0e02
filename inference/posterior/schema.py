"""This module describes how a fit's training files were read, so that new ones are read alike."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..checks import listed

if TYPE_CHECKING:
    import pandas as pd

# A description of a schema lists at most this many spellings of a missing value.
_MAX_SPELLINGS_LISTED = 20


class Variants(NamedTuple):
    """These are the genetic variants of a PLINK file, which are the first features of the fit."""

    chromosomes: tuple[str, ...]
    positions: np.ndarray
    alleles: tuple[str, ...]  # the counted allele, a space, and the second allele

    def table(self) -> "pd.DataFrame":
        """Tabulate the chromosome, position, allele and other_allele of each variant."""
        import pandas as pd

        alleles = pd.Series(self.alleles, dtype=object).str.split(" ", n=1, expand=True)
        return pd.DataFrame(
            {
                "chromosome": pd.array(self.chromosomes, "string"),
                "position": pd.array(self.positions, "Int64"),
                "allele": alleles[0].astype("string"),
                "other_allele": alleles[1].astype("string"),
            }
        )


class Schema(NamedTuple):
    """These are the conventions of the training files."""

    id: str | None = None  # the column that names the rows
    na_values: tuple[str, ...] = ()  # spellings of a missing value, beyond the usual ones
    not_na: tuple[str, ...] = ()  # usual spellings of a missing value that are categories here
    decimal: str | None = None  # the decimal mark; still open if no number was written with one
    other_decimal: tuple[str, ...] = ()  # the columns that have the opposite decimal mark
    encoding: str | None = None  # of the text, and only if the user gave it
    with_minus_nine: tuple[str, ...] | None = None  # the columns where −9 is not a missing value
    annotations: tuple[str, ...] = ()  # the columns of a transposed file that were not samples
    variants: Variants | None = None
    references: tuple[tuple[str, str], ...] = ()  # categories, each with its reference level

    def decimal_mark(self, column: str) -> str:
        """Give the decimal mark of a column."""
        usual_mark_is_comma = self.decimal == ","
        if column in self.other_decimal:
            return "." if usual_mark_is_comma else ","
        return "," if usual_mark_is_comma else "."

    def including(self, second: "Schema", columns: Sequence[str]) -> "Schema":
        """Add these columns of a second file, whose decimal mark can differ."""
        with_minus_nine = [*(self.with_minus_nine or ()), *(second.with_minus_nine or ())]
        combined = self._replace(with_minus_nine=tuple(dict.fromkeys(with_minus_nine)))
        if self.decimal is None or second.decimal is None:
            return combined
        differing = [
            name for name in columns if second.decimal_mark(name) != self.decimal_mark(name)
        ]
        return combined._replace(other_decimal=(*self.other_decimal, *differing))

    def describe(self) -> list[str]:
        """Tell the user how numbers and missing values were read, in a sentence for each rule."""
        lines = []
        if self.decimal is not None:
            exceptions = ""
            if self.other_decimal:
                exceptions = f", but the other in {listed(self.other_decimal)}"
            lines.append(f"The decimal mark is {self.decimal!r}{exceptions}.")
        if self.na_values:
            spellings = listed(self.na_values, _MAX_SPELLINGS_LISTED)
            lines.append(f"Missing values are also spelled {spellings}.")
        if self.not_na:
            spellings = listed(self.not_na, _MAX_SPELLINGS_LISTED)
            lines.append(f"Among categories, {spellings} is not missing.")
        return lines
