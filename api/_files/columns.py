"""Turning a column of cells into numbers, categories or labels."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from sbmtl.inference._data.encoding import level_name
from sbmtl.inference._helpers.checks import listed

from .table import Table, fold, tidy

MISSING_SPELLINGS = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "?", ".", "-", "--", "–", "—"}
)
_NO_NUMBER = ("none", "missing", "nil")  # missing among numbers, but categories among words
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE)
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T].*)?|\d\d?[./]\d\d?[./]\d{2,4}( .*)?")
_PAIRS = [
    *(("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("negative", "positive")),
    *(("neg", "pos"), ("absent", "present"), ("control", "case"), ("0", "1"), ("-1", "1")),
    ("-", "+"),
]


def _parse(text: str, decimal: str) -> float | None:
    """The number that a text is with this decimal mark, allowing for groups of thousands."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-")
    separators = "[ '’.]" if decimal == "," else "[ '’,]"
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({separators}\d{{3}})+(\{decimal}\d*)?", text):
        text = re.sub(separators, "", text)
    elif decimal == "," and "." in text:
        return None
    text = text.replace(decimal, ".")
    return float(text) if _PLAIN.fullmatch(text) else None


def _spelling_key(text: str) -> str:
    return fold(text).rstrip(".")


@dataclasses.dataclass(frozen=True)
class Parser:
    """Reads the columns of one table. Notices gather in ``notices``."""

    table: Table
    na_values: Sequence[str] = ()
    decimal: str | None = None
    notices: list[str] = dataclasses.field(default_factory=list)

    def texts(self, name: str) -> pd.Series:
        """Tidy text, with None where a cell is missing."""
        missing = MISSING_SPELLINGS | set(map(fold, self.na_values))
        codes, distinct = self.table.cells[name].factorize()
        texts = [tidy(level_name(value)) for value in distinct.tolist()]
        missing -= {"-"} if "+" in texts else set()
        texts_or_none = [None if fold(text) in missing else text for text in texts]
        return pd.Series(np.array([*texts_or_none, None])[codes], self.table.cells.index, object)

    def _plain_numbers(self, name: str) -> pd.Series | None:
        """The common case, without a pass in Python."""
        cells = self.table.cells[name]
        if isinstance(cells.dtype, pd.CategoricalDtype) or cells.dtype.kind in "mM":
            return None
        try:
            filled = cells.mask(cells.isin(("", "NA"))) if cells.dtype.kind == "O" else cells
            values = filled.to_numpy(dtype=float, na_value=np.nan)
        except (TypeError, ValueError):
            return None
        if cells.dtype.kind == "O":  # float() also takes 1_000, and 1.234 may mean 1234
            doubtful = "_." if self.decimal == "," or self.table.delimiter == ";" else "_"
            joined = "".join(cell for cell in cells.to_numpy() if isinstance(cell, str))
            if any(mark in joined for mark in doubtful):
                return None
        codes = [_parse(text, ".") for text in self.na_values]
        return pd.Series(
            np.where(np.isin(values, [c for c in codes if c is not None]), np.nan, values),
            cells.index,
        )

    def _decimal_mark(self, name: str, texts: pd.Series) -> str:
        """The mark that reads more of this column, or else of the table."""
        if self.decimal:
            return self.decimal

        def lead(values: Any) -> int:
            typed = [tidy(value) for value in values if isinstance(value, str)]
            return sum((_parse(t, ",") is not None) - (_parse(t, ".") is not None) for t in typed)

        cells = self.table.cells
        differing = texts[[_parse(t, ",") != _parse(t, ".") for t in texts]]
        differing = differing[[isinstance(cell, str) for cell in cells[name][differing.index]]]
        if differing.empty:
            return "."
        if evidence := lead(texts.unique()) or lead(cells.head(200).to_numpy().ravel()[:20_000]):
            return "," if evidence > 0 else "."
        if self.table.delimiter != ";" and "," not in differing.iloc[0]:
            return "."
        problem = f"{differing.iloc[0]!r} could be a decimal or thousands; use --decimal."
        raise self.table.error(name, differing.index[0], problem)

    def numbers(self, name: str, required: bool = False) -> pd.Series | None:
        """The column as floats, or None if it is mostly words. A stray word is an error."""
        cells = self.table.cells[name]
        if isinstance(cells.dtype, pd.CategoricalDtype) and not required:
            return None
        if (values := self._plain_numbers(name)) is None:
            texts = self.texts(name).dropna()
            mark = self._decimal_mark(name, texts)
            parsed = {text: _parse(text, mark) for text in texts.unique()}
            values = texts.map(parsed).astype(float).reindex(cells.index)
            if cells.dtype == object:  # a workbook's real numbers need no decimal mark
                is_typed = cells.map(lambda cell: isinstance(cell, int | float)) & cells.index.isin(
                    texts.index
                )
                values[is_typed] = cells[is_typed].astype(float)
            words = texts[values[texts.index].isna()]
            n_numbers = values.nunique()
            if len(words) and not required and 2 * len(words) > len(texts) and n_numbers <= 10:
                return None
            if len(words := words[[fold(word) not in _NO_NUMBER for word in words]]):
                problem = (
                    f"{words.iloc[0]!r} is not a number. Correct it, list it in --na-values if it "
                    "means missing, or name the column in --categorical."
                )
                raise self.table.error(name, words.index[0], problem)
        if (infinite := np.isinf(values)).any():
            raise self.table.error(name, infinite.idxmax(), "the value is infinite.")
        return values

    def categories(self, name: str, known: Sequence[str] = ()) -> pd.Series:
        """Text in which spellings that differ only in case or a final period are one category."""
        cells, texts = self.table.cells[name], self.texts(name)
        if isinstance(cells.dtype, pd.CategoricalDtype) and not known and not self.na_values:
            return cells.cat.rename_categories(level_name)
        counts = texts.value_counts()
        ranked = sorted(counts.index, key=lambda text: (-counts[text], text))
        usual: dict[str, str] = {}
        for text in [*known, *ranked]:
            usual.setdefault(_spelling_key(text), text)
        # Case can be the whole meaning of a short code, as in the genotypes AA, Aa and aa.
        is_word = {key: len(key) > 2 or key == "no" for key in usual}
        is_word |= {key: True for key in usual if len(usual) == 2 and key in ("y", "n", "t", "f")}
        renamed = {
            text: usual[key]
            for text in ranked
            if text not in known and is_word[key := _spelling_key(text)] and usual[key] != text
        }
        if renamed:
            self.notices.append(
                f"Column {name!r}: read {listed(renamed)} as {listed(renamed.values())}."
            )
        return texts.map(lambda text: renamed.get(text, text)).astype("category")

    def refuse_dates(self, name: str, values: pd.Series) -> None:
        if len(values.cat.categories) > 2 and all(map(_DATE.fullmatch, values.cat.categories)):
            raise ValueError(
                f"{self.table.path}: column {name!r} holds dates. Convert them to numbers, or name "
                "the column in --ignore or --categorical."
            )

    def labels(self, name: str, values: pd.Series, positive: Sequence[str]) -> pd.Series:
        """An ordered pair of categories, the positive one last."""
        if not isinstance(values.dtype, pd.CategoricalDtype):
            values = values.astype("category").cat.rename_categories(level_name)
        if len(values.cat.categories) > 2:
            values = values.cat.remove_unused_categories()
        found = list(values.cat.categories)
        if len(found) > 2:
            rarest = values.value_counts().idxmin()
            problem = (
                f"a label has two values, but this column has {listed(found)}. Correct it, or "
                "name the column in --continuous if these are numbers."
            )
            raise self.table.error(name, (values == rarest).idxmax(), problem)
        by_key = {_spelling_key(text): text for text in found}
        for pair in _PAIRS:
            if set(by_key) <= set(pair):
                found = [by_key.get(key, key) for key in pair]
                break
        if len(found) < 2:
            raise ValueError(
                f"{self.table.path}: the label {name!r} has only the value {listed(found)}."
            )
        if _spelling_key(found[0]) in map(_spelling_key, positive):
            found.reverse()
        return values.cat.set_categories(found, ordered=True)
