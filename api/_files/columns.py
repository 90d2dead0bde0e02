"""Turning one column of cells into numbers, categories or labels."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..inference.checks import listed
from ..inference.data.tables import level_name
from .cells import BRACKETED, UNIT, Cells
from .table import fold

_AMONG_NUMBERS = {"none": np.nan, "missing": np.nan, "nil": np.nan, "true": 1.0, "false": 0.0}
_LIMIT = re.compile(r"[<>≤≥]=? ?-?[\d.,]+(e[-+]?\d+)?")
_DATE = re.compile(
    r"\d{4}[-/]\d\d?[-/]\d\d?([ T].*)?|\d\d?[-./]\d\d?[-./]\d{2,4}( .*)?"
    r"|(-?\d+ days?,? )?\d+:\d\d(:[\d.]+)?"
)
_PAIRS = [
    *(("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("negative", "positive")),
    *(("neg", "pos"), ("absent", "present"), ("control", "case"), ("controls", "cases")),
    *(("ctrl", "case"), ("healthy", "diseased"), ("unaffected", "affected"), ("0", "1")),
    *(("-1", "1"), ("-", "+")),
]
_NEGATION = re.compile(
    r"(.*[\W_])?(not?|non|none|never|without|neg|negative|absent|\w+n['’]t)([\W_].*)?"
    r"|.+(-|[- ]free)"
)
_NEGATING_PREFIX = "(not?|non|un|i[lmnr]|dis|a)"


def _spelling(text: str) -> str:
    return fold(text).rstrip(".")


def _negates(text: str, other: str) -> bool:
    """As "not infected" does "infected", and "untreated" does "treated"."""
    text, other = _spelling(text), _spelling(other)
    is_negative = bool(_NEGATION.fullmatch(text)) and not _NEGATION.fullmatch(other)
    return is_negative or bool(re.fullmatch(f"{_NEGATING_PREFIX}-?{re.escape(other)}", text))


def _code(text: str) -> str:
    """A spreadsheet saves the code 01 as 1."""
    return re.sub(r"^0*(\d+?)(\.0*)?$", r"\1", text) if re.fullmatch(r"\d+(\.0*)?", text) else text


def is_mostly_words(cells: Cells, name: str) -> bool:
    """A detection limit, such as <0.01, is no category, however often it stands."""
    values = cells.numbers[name]
    words = cells.table.texts(name)[values.isna() & ~cells.is_missing[name]]
    if values.count() and any(map(_LIMIT.fullmatch, words.unique())):
        return False
    return len(words) > values.count() and values.nunique() <= 10


def numbers(cells: Cells, names: Sequence[str], remedy: str = "") -> pd.DataFrame:
    """These columns as floats. Any other word than those that go among numbers is an error."""
    values, table = cells.numbers[names].copy(), cells.table
    is_word = values.isna() & ~cells.is_missing[names]
    for name in values.columns[is_word.to_numpy().any(0)]:
        words = cells.table.texts(name)[is_word[name]]
        if len(strays := words[~words.map(fold).isin(_AMONG_NUMBERS)]):
            problem = (
                f"{strays.iloc[0]!r} is not a number with the decimal mark "
                f"{cells.schema.mark(name)!r}. "
                f"Correct it, give --decimal, or list it in --na-values if it "
                f"means missing.{remedy}"
            )
            raise table.error(name, strays.index[0], problem)
        values.loc[words.index, name] = words.map(fold).map(_AMONG_NUMBERS)
    for is_bad, problem in [
        (np.isinf(values), "the value is infinite."),
        (cells.is_suspect[names], "{!r} could be a decimal or thousands; use --decimal."),
    ]:
        for row, j in np.argwhere(is_bad.to_numpy())[:1]:
            cell = table.cells[names[j]].iloc[row]
            raise table.error(names[j], values.index[row], problem.format(cell))
    return values


def unit_notices(cells: Cells, names: Sequence[str]) -> list[str]:
    """Say which numbers had a unit or brackets, and refuse a column that is not of one kind."""
    notices = []
    for name in cells.with_units.intersection(names):
        written = cells.table.texts(name)[cells.numbers[name].fillna(0) != 0]
        units = written.str.extract(f"({UNIT})", expand=False).fillna("")
        if units.nunique() > 1:
            row = (units != units.mode()[0]).idxmax()
            raise cells.table.error(name, row, f"{written[row]!r} has another unit than the rest.")
        bracketed = written[written.str.fullmatch(BRACKETED).astype(bool)]
        n_negative = (cells.numbers[name] < 0).sum()
        if len(bracketed) and not n_negative == len(bracketed) < len(written):
            problem = (
                f"{bracketed.iloc[0]!r} may not be a negative number, as the column has minus "
                "signs too, or no positive value. Write it without brackets, or name the column "
                "in --ignore or --categorical."
            )
            raise cells.table.error(name, bracketed.index[0], problem)
        for row, text in (bracketed if len(bracketed) else written)[:1].items():
            notices.append(f"Column {name!r}: read {text!r} as {cells.numbers[name][row]:g}.")
    return notices


def categories(
    cells: Cells, name: str, notices: list[str], fitted: Sequence[str] = ()
) -> pd.Series:
    """Text in which spellings that differ only in case or a final period are one category.

    A fitted level is never missing, and is known however a spreadsheet has saved it.
    """
    declared, found = cells.table.cells[name], cells.table.texts(name)
    if isinstance(declared.dtype, pd.CategoricalDtype) and not (fitted or cells.schema.na_values):
        return declared.cat.rename_categories(level_name)
    is_kept = found.isin(fitted) | found.map(fold).isin(list(map(fold, cells.schema.not_na)))
    is_missing = cells.is_missing[name] & ~is_kept
    if not fitted and (spelled := sorted(set(found[is_missing]) - {""})):
        notices.append(
            f"Column {name!r}: read {listed(spelled)} as missing. "
            f"Use --not-na={spelled[0]} if that is a category."
        )
    found = found.mask(is_missing)
    counts = found.value_counts()
    ranked = sorted(counts.index, key=lambda text: (-counts[text], text))
    # Case can be the whole meaning of a short code, as in the genotypes AA, Aa and aa.
    is_yes_or_no = set(map(_spelling, fitted or ranked)) in ({"y", "n"}, {"t", "f"})

    def key(text: str) -> str:
        is_word = len(_spelling(text)) > 2 or _spelling(text) == "no" or is_yes_or_no
        code = _code(text) if fitted else text
        return _spelling(code) if is_word else code

    usual = {key(text): text for text in reversed([*fitted, *ranked])}
    renamed = {t: usual[key(t)] for t in ranked if t not in fitted and usual[key(t)] != t}
    if renamed:
        notices.append(f"Column {name!r}: read {listed(renamed)} as {listed(renamed.values())}.")
    return found.map(lambda text: renamed.get(text, text)).astype("category")


def levels_of(cells: Cells, name: str) -> pd.Series:
    """Of a random effect. Ids are taken exactly as they are written."""
    texts = cells.table.texts(name)
    return texts.mask(texts == "").astype("category")


def refuse_unusable(cells: Cells, name: str, values: pd.Series) -> None:
    held = cells.table.unusable.get(name)
    if len(values.cat.categories) > 2 and all(map(_DATE.fullmatch, values.cat.categories)):
        held = "dates or times"
    if held:
        raise ValueError(
            f"{cells.table.path}: column {name!r} holds {held}. Convert them to numbers, or name "
            "the column in --ignore or --categorical."
        )


def holds_a_pair(texts: Sequence[str]) -> bool:
    """Whether two of them are a label's usual values, such as yes and no."""
    spellings = set(map(_spelling, texts))
    return any(spellings > set(pair) for pair in _PAIRS if not pair[1].isdigit())


def labels(cells: Cells, name: str, values: pd.Series, positive: Sequence[str]) -> pd.Series:
    """An ordered pair of categories, the positive one last."""
    if not isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype("category").cat.rename_categories(level_name)
    if len(values.cat.categories) > 2:
        values = values.cat.remove_unused_categories()
    found = list(values.cat.categories)
    if len(found) > 2:
        problem = (
            f"a label has two values, but this column has {listed(found)}. Correct it, name "
            f"the column in --continuous if these are numbers, or give --likelihood "
            f"{name}=categorical if they are classes."
        )
        raise cells.table.error(name, (values == values.value_counts().idxmin()).idxmax(), problem)
    by_spelling = {_spelling(text): text for text in found}
    if not (values.cat.ordered and len(found) == 2):
        pair = next((pair for pair in _PAIRS if set(by_spelling) <= set(pair)), None)
        found = found if pair is None else [by_spelling.get(key, key) for key in pair]
        if len(found) == 2 and _negates(found[1], found[0]):
            found.reverse()
    if len(found) < 2:
        raise ValueError(
            f"{cells.table.path}: the label {name!r} has only the value {listed(found)}."
        )
    if _spelling(found[0]) in map(_spelling, positive):
        found.reverse()
    return values.cat.set_categories(found, ordered=True)
