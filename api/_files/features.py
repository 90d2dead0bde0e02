"""This module reads the features of a training file, and leaves out those that identify rows."""

import re

import numpy as np
import pandas as pd

from ..inference.checks import each_of
from .cells import Cells
from .columns import read_columns, warn_of_missing_value_codes
from .table import MAX_NAMES_LISTED, UNNAMED_FIRST_COLUMN, Table, fold

# Each level becomes a column of the design, so a category with more is refused.
MAX_LEVELS = 1000
# Text with no more levels than this is an identifier only if no level repeats.
_MAX_LEVELS_OF_CLEAR_CATEGORY = 20
# A column of fewer rows than this can count them by chance, as a series of doses can.
_MIN_ROWS_OF_COUNTER = 10

# These are the names of identifiers: "patient_id", Oxford's "ID_1", and "patientId".
_ID_NAME = re.compile(r"(.*[\W_])?(id|ids|identifier)|id_[12]")
_CAMEL_CASE_ID_ENDING = re.compile("[a-z]I[dD]$")
# A column with such a name is an identifier if it has whole numbers that never repeat.
_NUMBERING_NAME = re.compile(
    r"(.*[\W_])?(index|idx|row|no\.?|nr|number|sample|subject|patient)|#|(unnamed: |\.\.\.)[\d.]+"
)
# pandas, R and Arrow give these names to an index that was saved with its table.
_SAVED_INDEX_NAME = re.compile(
    rf"{UNNAMED_FIRST_COLUMN}|unnamed: 0(\.\d+)*|\.\.\.1|level_0|__index_level_\d+__"
)
# PLINK names the family, the individual, the sample, the father and the mother in these columns.
_PEDIGREE_COLUMNS = ("FID", "IID", "SID", "PAT", "MAT")


def identifiers_by_name(table: Table) -> list[str]:
    """List the columns that are identifiers whatever they hold: saved indexes, and a pedigree."""
    pedigree = set(map(table.find, _PEDIGREE_COLUMNS)) if table.is_plink else set()
    return [
        name for name in table.names if name in pedigree or _SAVED_INDEX_NAME.fullmatch(fold(name))
    ]


def _is_named_like_id(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(fold(name)) or _CAMEL_CASE_ID_ENDING.search(name))


def _is_text_identifier(name: str, values: pd.Series) -> bool:
    """Say whether text never repeats, or has many levels and is mostly distinct or named an id."""
    n_levels = values.nunique()
    n_values = values.count()
    if n_levels == n_values > 2:
        return True
    is_mostly_distinct = n_levels > n_values / 2
    has_many_levels = n_levels > _MAX_LEVELS_OF_CLEAR_CATEGORY
    return has_many_levels and (is_mostly_distinct or _is_named_like_id(name))


def _numeric_identifiers(numbers: pd.DataFrame) -> list[str]:
    """List the columns of whole numbers that count the rows, or that are named like an id."""
    values = numbers.to_numpy()
    n_values = (~np.isnan(values)).sum(axis=0)
    n_distinct = 1 + (np.diff(np.sort(values, axis=0), axis=0) > 0).sum(axis=0)
    rises_by_one = (np.diff(values, axis=0) == 1).all(axis=0)
    is_counter = (n_values >= _MIN_ROWS_OF_COUNTER) & np.isin(values[0], (0, 1)) & rises_by_one
    is_whole = ~(np.nan_to_num(values) % 1).any(axis=0)

    identifiers = []
    for column in np.flatnonzero(is_whole & (n_distinct > 2)):
        name = numbers.columns[column]
        never_repeats = n_distinct[column] == n_values[column]
        is_numbering = never_repeats and _NUMBERING_NAME.fullmatch(fold(name))
        if is_counter[column] or is_numbering or _is_named_like_id(name):
            identifiers.append(name)
    return identifiers


def _constant_columns(numbers: pd.DataFrame, n_levels: pd.Series) -> list[str]:
    """List the numeric columns and the categories that have one value, apart from missing ones."""
    values = numbers.to_numpy()
    highest = np.fmax.reduce(values, initial=-np.inf)
    lowest = np.fmin.reduce(values, initial=np.inf)
    return [*numbers.columns[highest == lowest], *n_levels.index[n_levels == 1]]


def read_training_features(
    cells: Cells, names: list[str], categorical: list[str], keep: list[str], notices: list[str]
) -> pd.DataFrame:
    """Read these columns as features, without those that are empty or look like identifiers.

    A column is not taken for an identifier if it is in ``categorical`` or ``keep``, or if the file
    declares it to be a category.
    """
    table = cells.table
    advice = "If it is a category, name the column in --categorical."
    features = read_columns(cells, names, notices, categorical=categorical, advice=advice)
    numbers = features.select_dtypes("number")
    category_names = features.columns.difference(numbers.columns, sort=False)
    n_values = features.count()

    like_identifiers = {
        *identifiers_by_name(table),
        *_numeric_identifiers(numbers),
        *(name for name in category_names if _is_text_identifier(name, features[name])),
    }
    like_identifiers -= {*categorical, *keep, *table.declared_categorical}
    identifiers = [name for name in names if name in like_identifiers]
    empty = features.columns[n_values == 0].tolist()
    notices += [f"Left out column {name!r}, which is empty." for name in empty]
    notices += [
        f"Left out column {name!r}, which looks like an identifier. Name it in --id to "
        "carry it through, or in --keep or --categorical to use it as a feature."
        for name in identifiers
    ]
    features = features.drop(columns=[*empty, *identifiers])
    if features.columns.empty:
        raise ValueError(f"{table.path} has no column left to use as a feature.")

    n_levels = features[features.columns.intersection(category_names)].nunique()
    with_too_many_levels = n_levels.index[n_levels > MAX_LEVELS]
    if len(with_too_many_levels):
        raise ValueError(
            f"{table.path}: column {with_too_many_levels[0]!r} has over {MAX_LEVELS} categories. "
            "Name it in --ignore."
        )
    constant = _constant_columns(numbers, n_levels)
    if with_empty_cells := [name for name in constant if n_values[name] < len(features)]:
        notices.append(
            f"{each_of('column', with_empty_cells, MAX_NAMES_LISTED)} has one value and empty "
            "cells, so it is constant and says nothing. If an empty cell means 0 or no, write that "
            "in."
        )
    warn_of_missing_value_codes(features, notices)
    return features
