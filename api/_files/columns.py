"""This module turns columns of cells into numbers or categories."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..inference.checks import counted, listed, warn
from ..inference.data.tables import days_of, level_name
from .cells import BRACKETED_PATTERN, UNIT_PATTERN, Cells
from .table import fold

# These words have a meaning in a column of numbers. Elsewhere they are categories.
_WORDS_AMONG_NUMBERS = {"none": np.nan, "missing": np.nan, "nil": np.nan, "true": 1.0, "false": 0.0}
# People write these numbers for a missing value.
_MISSING_VALUE_CODES = [-99999, -9999, -999, -99, -9, 999, 9999, 99999]
# A column with more distinct numbers than this is numeric, however many words it has.
_MAX_NUMBERS_AMONG_CATEGORIES = 10
# Case can be the whole meaning of a code this short, as in the genotypes AA, Aa and aa.
_MAX_LENGTH_OF_CODE = 2

_DETECTION_LIMIT = re.compile(r"[<>≤≥]=? ?-?[\d.,]+(e[-+]?\d+)?")
_DATE_OR_TIME = re.compile(
    r"\d{4}[-/]\d\d?[-/]\d\d?([ T].*)?"  # with the year first
    r"|\d\d?[-./]\d\d?[-./]\d{2,4}( .*)?"  # with the year last
    r"|(-?\d+ days?,? )?\d+:\d\d(:[\d.]+)?"  # a time or a duration
)
# The group is a whole number without its leading zeros, and without a decimal part of zeros.
_WHOLE_NUMBER = re.compile(r"0*(\d+?)(?:\.0*)?")


def fold_level(text: str) -> str:
    """Fold a category's text, and drop any final period."""
    return fold(text).rstrip(".")


def _replace_words(cells: Cells, name: str, is_word: pd.Series, advice: str) -> pd.Series:
    """Give the numbers that a column's words stand for, and refuse a word that stands for none."""
    words = cells.table.texts(name)[is_word]
    folded_words = words.map(fold)
    unknown_words = words[~folded_words.isin(_WORDS_AMONG_NUMBERS)]
    if len(unknown_words):
        problem = (
            f"{unknown_words.iloc[0]!r} is not a number with the decimal mark "
            f"{cells.schema.decimal_mark(name)!r}. Correct it, give --decimal, or list it in "
            f"--na-values if it means missing. {advice}"
        )
        raise cells.table.error(name, unknown_words.index[0], problem.strip())
    return folded_words.map(_WORDS_AMONG_NUMBERS)


def _refuse_first(cells: Cells, is_refused: pd.DataFrame, problem: str) -> None:
    """Raise ValueError for the first marked cell, if any. ``problem`` can have a field ``cell``."""
    positions = np.argwhere(is_refused.to_numpy())
    if len(positions):
        row, column = positions[0]
        name = is_refused.columns[column]
        cell = cells.table.cells[name].iloc[row]
        raise cells.table.error(name, is_refused.index[row], problem.format(cell=cell))


def read_numbers(cells: Cells, names: list[str], advice: str = "") -> pd.DataFrame:
    """Read these columns as floats. The error for a word ends with ``advice``."""
    values = cells.numbers[names].copy()
    is_word = cells.is_word(names)
    for name in values.columns[is_word.to_numpy().any(axis=0)]:
        replacements = _replace_words(cells, name, is_word[name], advice)
        values.loc[replacements.index, name] = replacements
    _refuse_first(cells, np.isinf(values), "the value is infinite.")
    _refuse_first(
        cells, cells.is_ambiguous[names], "{cell!r} could be a decimal or thousands; use --decimal."
    )
    return values


def read_coordinates(cells: Cells, name: str) -> pd.Series:
    """Read a column of ``dependence`` as floats. Dates, with the year first, become days."""
    texts = cells.table.texts(name).mask(cells.is_missing[name])
    if not any(map(_DATE_OR_TIME.fullmatch, texts.dropna().unique())):
        return read_numbers(cells, [name])[name]
    dates = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
    is_unread = (dates.isna() & texts.notna()).to_frame(name)
    _refuse_first(cells, is_unread, "{cell!r} is no date with the year first, as in 2024-03-31.")
    return days_of(dates).rename(name)


def _check_units(cells: Cells, name: str, notices: list[str]) -> None:
    """Say how a column's unit or brackets were read, and refuse a column that is inconsistent."""
    values = cells.numbers[name]
    written = cells.table.texts(name)[values.fillna(0) != 0]  # a zero needs no unit
    units = written.str.extract(f"({UNIT_PATTERN})", expand=False).fillna("")
    if units.nunique() > 1:
        row = (units != units.mode()[0]).idxmax()
        raise cells.table.error(name, row, f"{written[row]!r} has another unit than the rest.")

    bracketed = written[written.str.fullmatch(BRACKETED_PATTERN).astype(bool)]
    has_minus_signs = (values < 0).sum() != len(bracketed)
    if len(bracketed) and (has_minus_signs or len(bracketed) == len(written)):
        problem = (
            f"{bracketed.iloc[0]!r} may not be a negative number, as the column has minus "
            "signs too, or no positive value. Write it without brackets, or name the column "
            "in --ignore or --categorical."
        )
        raise cells.table.error(name, bracketed.index[0], problem)

    examples = bracketed if len(bracketed) else written
    if len(examples):
        row = examples.index[0]
        notices.append(f"Column {name!r}: read {examples[row]!r} as {values[row]:g}.")


def _merge_spellings(texts: pd.Series, fitted_levels: Sequence[str]) -> dict[str, str]:
    """Map each variant spelling of a level to the fitted spelling, or else to the commonest."""
    counts = texts.value_counts()
    commonest_first = sorted(counts.index, key=lambda text: (-counts[text], text))
    folded_levels = set(map(fold_level, fitted_levels or commonest_first))
    is_yes_or_no = folded_levels in ({"y", "n"}, {"t", "f"})

    def level_key(text: str) -> str:
        """Give the form that all spellings of one level share."""
        folded = fold_level(text)
        ignores_case = len(folded) > _MAX_LENGTH_OF_CODE or folded == "no" or is_yes_or_no
        if fitted_levels and (number := _WHOLE_NUMBER.fullmatch(text)):
            text = number[1]  # a spreadsheet saves the code 01 as 1
        return fold_level(text) if ignores_case else text

    level_by_key: dict[str, str] = {}
    for text in [*fitted_levels, *commonest_first]:
        level_by_key.setdefault(level_key(text), text)
    levels = {text: level_by_key[level_key(text)] for text in commonest_first}
    return {
        text: level for text, level in levels.items() if text != level and text not in fitted_levels
    }


def read_categories(
    cells: Cells, name: str, notices: list[str], fitted_levels: Sequence[str] = ()
) -> pd.Series:
    """Read a column as categories. Spellings that differ in case or a final period are one level.

    A fitted level is never missing, and is recognised however a spreadsheet has saved it.
    """
    column = cells.table.cells[name]
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    if is_declared and not fitted_levels and not cells.schema.na_values:
        return column.cat.rename_categories(level_name)

    texts = cells.table.texts(name)
    not_na = [fold(spelling) for spelling in cells.schema.not_na]
    is_level = texts.isin(fitted_levels) | texts.map(fold).isin(not_na)
    is_missing = cells.is_missing[name] & ~is_level
    missing_spellings = sorted(set(texts[is_missing]) - {""})
    if missing_spellings and not fitted_levels:
        notices.append(
            f"Column {name!r}: read {listed(missing_spellings)} as missing. "
            f"Use --not-na={missing_spellings[0]} if that is a category."
        )
    texts = texts.mask(is_missing)

    level_by_variant = _merge_spellings(texts, fitted_levels)
    if level_by_variant:
        notices.append(
            f"Column {name!r}: read {listed(level_by_variant)} as "
            f"{listed(level_by_variant.values())}."
        )
    return texts.map(lambda text: level_by_variant.get(text, text)).astype("category").rename(name)


def read_levels(
    cells: Cells, name: str, notices: list[str], fitted_levels: Sequence[str] = ()
) -> pd.Series:
    """Read a random effect's column as categories. Codes that share a Stata label stay apart."""
    levels = read_categories(cells, name, notices, fitted_levels)
    codes = cells.table.numbers_behind_labels.get(name)
    if codes is None:
        return levels
    names = codes[levels.index].where(levels.notna()).map(level_name, na_action="ignore")
    if fitted_levels:
        needs_codes = not levels.isin(fitted_levels).any()
    else:
        needs_codes = names.nunique() > levels.nunique()
    return names.astype("category") if needs_codes else levels


def _is_mostly_words(cells: Cells, name: str) -> bool:
    """Say whether a column is categories. A limit such as <0.01 among numbers never makes it so."""
    values = cells.numbers[name]
    words = cells.table.texts(name)[cells.is_word(name)]
    if values.count() and any(map(_DETECTION_LIMIT.fullmatch, words.unique())):
        return False
    return len(words) > values.count() and values.nunique() <= _MAX_NUMBERS_AMONG_CATEGORIES


def _refuse_unusable(cells: Cells, name: str, values: pd.Series) -> None:
    """Refuse categories that are really dates, times or lists. Two dates can be two groups."""
    contents = cells.table.unusable_columns.get(name)
    levels = values.cat.categories
    if len(levels) > 2 and all(map(_DATE_OR_TIME.fullmatch, levels)):
        contents = "dates or times"
    if contents:
        raise ValueError(
            f"{cells.table.path}: column {name!r} holds {contents}. Convert them to numbers, or "
            "name the column in --ignore or --categorical."
        )


def read_columns(
    cells: Cells,
    names: list[str],
    notices: list[str],
    *,
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    advice: str = "",
) -> pd.DataFrame:
    """Read each column as categories if the file declares it so or it is mostly words, else floats.

    ``categorical`` and ``numeric`` overrule that choice. The error for a word among numbers ends
    with ``advice``.
    """
    table = cells.table
    has_words = cells.is_word(names).to_numpy().any(axis=0)
    with_words = np.array(names, dtype=object)[has_words]
    mostly_words = [name for name in with_words if _is_mostly_words(cells, name)]
    as_categories = {*categorical, *table.declared_categorical, *mostly_words}
    as_categories.update(table.unusable_columns)
    as_categories.difference_update(numeric)

    as_numbers = [name for name in names if name not in as_categories]
    numbers = read_numbers(cells, as_numbers, advice)
    for name in cells.columns_with_units.intersection(as_numbers):
        _check_units(cells, name, notices)

    categories = {
        name: read_categories(cells, name, notices) for name in names if name in as_categories
    }
    allowed_anything = set(categorical)
    for name, values in categories.items():
        if name not in allowed_anything:
            _refuse_unusable(cells, name, values)
    return pd.concat([numbers, *categories.values()], axis=1)[names]


def warn_of_missing_value_codes(frame: pd.DataFrame, notices: list[str]) -> None:
    """Warn of a value such as −999 that is far from its column's values, or alone in its sign."""
    numbers = frame.select_dtypes("number")
    for name in numbers.columns[np.isin(numbers, _MISSING_VALUE_CODES).any(axis=0)]:
        values = numbers[name]
        is_code = values.isin(_MISSING_VALUE_CODES)
        measured = values[~is_code].dropna()
        for code, count in values[is_code].value_counts().items():
            is_only_negative = code < 0 <= measured.min()
            is_far = (measured - code).abs().min() > measured.max() - measured.min()
            if is_only_negative or is_far:
                notice = (
                    f"Column {name!r} has {counted(count, 'value')} of {code:g}, far from the "
                    f"rest. Use --na-values={code:g} if that means missing."
                )
                notices.append(notice)
                warn(notice)
