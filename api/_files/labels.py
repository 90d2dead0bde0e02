"""This module decides which of the two values of a binary target is the positive one."""

import re
from collections.abc import Sequence

import pandas as pd

from ..inference.checks import listed
from ..inference.data.tables import level_name
from .cells import Cells
from .columns import fold_level

# These are the usual values of a label. The negative one is first.
_USUAL_PAIRS = (
    ("no", "yes"),
    ("n", "y"),
    ("false", "true"),
    ("f", "t"),
    ("negative", "positive"),
    ("neg", "pos"),
    ("absent", "present"),
    ("control", "case"),
    ("controls", "cases"),
    ("ctrl", "case"),
    ("healthy", "diseased"),
    ("unaffected", "affected"),
    ("0", "1"),
    ("-1", "1"),
    ("-", "+"),
)
_NEGATIVE_PHRASE = re.compile(
    r"(.*[\W_])?(not?|non|none|never|without|neg|negative|absent|\w+n['’]t)([\W_].*)?"
    r"|.+(-|[- ]free)"  # as in "HIV-" and "tumour-free"
)
_NEGATING_PREFIX_PATTERN = "(not?|non|un|i[lmnr]|dis|a)"


def has_usual_pair_and_more(texts: Sequence[str]) -> bool:
    """Say whether the texts are a label's usual words, such as yes and no, and something else."""
    folded_texts = set(map(fold_level, texts))
    return any(
        folded_texts > {negative, positive}
        for negative, positive in _USUAL_PAIRS
        if not positive.isdigit()
    )


def _negates(negation: str, word: str) -> bool:
    """Say whether one text negates another, as "not infected" or "uninfected" does "infected"."""
    negation = fold_level(negation)
    word = fold_level(word)
    if _NEGATIVE_PHRASE.fullmatch(negation) and not _NEGATIVE_PHRASE.fullmatch(word):
        return True
    return bool(re.fullmatch(f"{_NEGATING_PREFIX_PATTERN}-?{re.escape(word)}", negation))


def _order_by_meaning(levels: list[str]) -> list[str]:
    """Put the negative level first. A single level of a usual pair gets its partner."""
    level_by_folded = {fold_level(level): level for level in levels}
    for pair in _USUAL_PAIRS:
        if set(level_by_folded) <= set(pair):
            levels = [level_by_folded.get(folded, folded) for folded in pair]
            break
    if len(levels) == 2 and _negates(levels[1], levels[0]):
        return levels[::-1]
    return levels


def as_label(cells: Cells, name: str, values: pd.Series, positive: Sequence[str]) -> pd.Series:
    """Give a target as an ordered pair of categories, with the positive one last.

    That is the one named in ``positive``, or else the last in an order that the file declares, or
    else the one that the words show to be positive, or else the greater.
    """
    if not isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype("category").cat.rename_categories(level_name)
    if len(values.cat.categories) > 2:
        values = values.cat.remove_unused_categories()
    levels = list(values.cat.categories)
    if len(levels) > 2:
        problem = (
            f"a label has two values, but this column has {listed(levels)}. Correct it, name "
            f"the column in --continuous if these are numbers, or give --likelihood "
            f"{name}=categorical if they are classes."
        )
        rarest_level = values.value_counts().idxmin()
        raise cells.table.error(name, (values == rarest_level).idxmax(), problem)

    has_declared_order = values.cat.ordered and len(levels) == 2
    if not has_declared_order:
        levels = _order_by_meaning(levels)
    if len(levels) < 2:
        raise ValueError(
            f"{cells.table.path}: the label {name!r} has only the value {listed(levels)}."
        )
    if fold_level(levels[0]) in map(fold_level, positive):
        levels.reverse()
    return values.cat.set_categories(levels, ordered=True)
