"""Checks of arguments, and the warnings and lists of names that messages use."""

import numbers
import os
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"


def listed(names: Iterable[object], limit: int = 5) -> str:
    """List the first few names for a message, and say how many more there are."""
    names = list(names)
    shown = ", ".join(map(repr, names[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def each_of(noun: str, names: Iterable[object], limit: int = 5) -> str:
    """Begin a sentence about one or several things, in a way that a singular verb can follow."""
    names = list(names)
    if len(names) == 1:
        return f"{noun.capitalize()} {listed(names)}"
    return f"Each of the {noun}s {listed(names, limit)}"


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}; got {value!r}.")


def check_probability(name: str, value: float, example: float) -> None:
    if not 0 < value < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as {example}; got {value!r}.")


def check_stopping(max_iter: object, tol: object) -> None:
    check_count("max_iter", max_iter)
    if not isinstance(tol, numbers.Real) or not float(tol) >= 0:
        raise ValueError(f"tol must be a number, zero or more; got {tol!r}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {tuple(choices)}; got {value!r}.")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called into sbmtl."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE,))


def warn_unconverged(message: str) -> None:
    from sklearn.exceptions import ConvergenceWarning

    warn(message, ConvergenceWarning)
