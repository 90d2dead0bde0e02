"""Deciding, from a training file, each target's likelihood, and reading its values for that."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..inference.checks import listed
from ..inference.data.hints import likelihood_hints
from ..inference.data.tables import level_name
from ..models.likelihoods import BY_NAME, Censored, Likelihood, Ordinal
from . import columns, roles
from .cells import Cells, read_numbers
from .table import Names, Table, as_list, fold

_NUDGE = 1e-9
"""A measured value that equals a limit is moved by this proportion, or it would stand for that
limit."""


type Kind = str | Likelihood


class Choices(NamedTuple):
    """The options of ``read_dataset`` that concern the targets."""

    binary: Names | None = None
    continuous: Names | None = None
    positive: Names | None = None
    likelihood: Mapping[str, Kind] | None = None


def _parsed(likelihood: Kind) -> Kind:
    if isinstance(likelihood, Likelihood):
        return likelihood
    name, _, levels = likelihood.partition(":")
    name = fold(name).replace("-", "_").replace("log_normal", "lognormal")
    if name == "ordinal" and levels:
        return Ordinal(levels=[level.strip() for level in levels.split(",")])
    if name not in (known := (*BY_NAME, "censored")) or levels:
        raise ValueError(
            f"--likelihood takes {', '.join(known)} or ordinal:A,B,C; got {likelihood!r}."
        )
    return name


class _Declaration(NamedTuple):
    option: str
    pattern: str  # a name or a glob
    names: list[str]
    likelihood: Kind


def _declared(table: Table, names: list[str], choices: Choices) -> dict[str, Kind]:
    """A later declaration can make exceptions to a glob, but cannot cancel an earlier one."""
    options = [
        ("--continuous", choices.continuous, "gaussian"),
        ("--binary", choices.binary, "probit"),
        *(("--likelihood", key, kind) for key, kind in (choices.likelihood or {}).items()),
    ]
    declarations = []
    for option, patterns, kind in options:
        selected = table.select(patterns, option)
        if option == "--likelihood":
            selected = [name for name in selected if name in names]
            if not selected:
                raise ValueError(f"{patterns!r} in --likelihood is not one of the targets.")
        for pattern in table.split_patterns(patterns):
            matches = [name for name in table.select(pattern, option) if name in selected]
            declarations.append(_Declaration(option, pattern, matches, _parsed(kind)))
    final = {name: declaration for declaration in declarations for name in declaration.names}
    for option, pattern, matches, likelihood in declarations:
        if matches and all(final[name].likelihood != likelihood for name in matches):
            later = final[matches[0]]
            raise ValueError(
                f"{pattern!r} in {option} is {likelihood}, but {later.pattern!r} in "
                f"{later.option} makes it {later.likelihood}. Give each target one likelihood."
            )
    return {name: declaration.likelihood for name, declaration in final.items()}


def _object(likelihood: Kind) -> Likelihood:
    return BY_NAME[likelihood] if isinstance(likelihood, str) else likelihood


def _settle_limits(cells: Cells, name: str, declared: dict[str, Kind]) -> Cells:
    """A target with limits is censored, and log-normal too if it was declared so."""
    likelihood, written = declared.get(name), written_limits(cells, name)
    if len(written) and likelihood in (None, "gaussian", "censored", "lognormal"):
        if likelihood or cells.numbers[name].count():  # else they can be classes, as <18 is
            declared[name] = likelihood = censored(cells, name, written, likelihood == "lognormal")
    elif likelihood == "censored":
        raise ValueError(f"{cells.table.path}: the target {name!r} has no limit such as <0.25.")
    if isinstance(likelihood, Censored) and len(written):
        return with_limits(cells, name, likelihood)
    return cells


def _detected(values: pd.Series) -> str:
    """Words in three or more classes are taken as such, unless they look like a mistyped label."""
    if values.dtype.kind == "f":
        return (
            "probit" if values.nunique() == 2 or values.dropna().isin([0, 1]).all() else "gaussian"
        )
    counts = values.value_counts().loc[lambda counts: counts > 0]
    if len(counts) < 3 or counts.min() < 2 or columns.holds_a_pair(list(counts.index)):
        return "probit"
    return "categorical"


def _ordinal_levels(cells: Cells, name: str, values: pd.Series, likelihood: Ordinal) -> pd.Series:
    """Numbers stay numbers. Words take the order that was given, or that the file declares."""
    if likelihood.levels is not None:
        levels = list(map(level_name, likelihood.levels))
        values = columns.categories(cells, name, [], levels)
        for row in values.index[values.notna() & ~values.isin(levels)]:
            raise cells.table.error(
                name, row, f"{values[row]!r} is not one of {listed(levels, 20)}."
            )
        return values.cat.set_categories(levels, ordered=True).cat.rename_categories(
            likelihood.levels
        )
    if values.dtype.kind == "f":
        return values
    if not isinstance(cells.table.cells[name].dtype, pd.CategoricalDtype):
        raise ValueError(
            f"{cells.table.path}: the order of the levels of {name!r} is not known. Give it, "
            f"lowest first, as in --likelihood {name}=ordinal:{','.join(values.cat.categories)}"
        )
    return values.cat.as_ordered()


def check_range(table: Table, name: str, values: pd.Series, likelihood: Likelihood) -> None:
    if likelihood._reads == "numbers":
        for row in values.index[values.notna() & ~likelihood._allows(values.to_numpy())]:
            raise table.error(
                name, row, f"it is {values[row]:g}, but {likelihood!r} needs {likelihood._needs}."
            )


def _hints(frame: pd.DataFrame) -> list[str]:
    columns = ((str(name), values.to_numpy(float)) for name, values in frame.items())
    return likelihood_hints(columns, "--likelihood {name}={likelihood}")


def read_targets(
    cells: Cells, names: list[str], choices: Choices, notices: list[str]
) -> tuple[pd.DataFrame, tuple[Kind, ...]]:
    declared, positive = _declared(cells.table, names, choices), as_list(choices.positive)
    has_words = (cells.numbers[names].isna() & ~cells.is_missing[names]).any()
    for name in names:
        if has_words[name] or declared.get(name) == "censored":
            cells = _settle_limits(cells, name, declared)
    numeric = [
        name for name, likelihood in declared.items() if _object(likelihood)._reads == "numbers"
    ]
    frame, by_name, likelihoods = roles.read_columns(cells, names, [], numeric, "", notices), {}, {}
    roles.warn_of_codes(frame, notices)
    for name in names:
        if not (values := frame[name]).count():
            raise ValueError(f"{cells.table.path}: the target {name!r} has no value.")
        if cells.table.is_plink and name not in declared and set(values.dropna()) == {0, 1, 2}:
            values = frame[name] = values.mask(values == 0)
            notices.append(
                f"Target {name!r} has PLINK's codes of cases and controls, so 0 is missing. Name "
                "it in --continuous if it is a number."
            )
        likelihoods[name] = declared.get(name) or _detected(values)
        match likelihood := _object(likelihoods[name]):
            case Ordinal():
                values = _ordinal_levels(cells, name, values, likelihood)
            case _ if likelihood._reads == "labels":
                values = columns.labels(cells, name, values, positive)
            case _ if likelihood._reads == "classes":
                values = values.astype("category").cat.remove_unused_categories()
                values = values.cat.rename_categories(level_name)
        check_range(cells.table, name, values, likelihood)
        by_name[name] = values
    counted = {
        fold(by_name[name].cat.categories[1]) for name in names if likelihoods[name] == "probit"
    }
    if unused := [label for label in positive if fold(label) not in counted]:
        raise ValueError(f"No binary target has the label {listed(unused)}, named in --positive.")
    notices += _hints(
        frame[[n for n in names if likelihoods[n] == "gaussian" and n not in declared]]
    )
    return pd.DataFrame(by_name), tuple(likelihoods.values())


def describe_targets(Y: pd.DataFrame, likelihoods: tuple[Kind, ...]) -> list[str]:
    alike: dict[str, list[str]] = {}
    for (name, dtype), likelihood in zip(Y.dtypes.items(), likelihoods, strict=True):
        if likelihood == "probit":
            title = "Binary targets, counting {1!r} as 1 and {0!r} as 0".format(*dtype.categories)
        elif likelihood == "gaussian":
            title = "Continuous targets"
        elif likelihood == "categorical":
            title = f"Targets with the classes {listed(dtype.categories, 20)}"
        else:
            title = f"Targets fitted as {likelihood}"
        alike.setdefault(title, []).append(str(name))
    return [f"{title}: {listed(names, 20)}." for title, names in alike.items()]


def written_limits(cells: Cells, name: str) -> pd.DataFrame:
    """For each row that has one, its ``value`` and whether it ``is_lower``."""
    is_word = cells.numbers[name].isna() & ~cells.is_missing[name]
    texts = cells.table.texts(name)[is_word].map(fold).astype("string[pyarrow]")
    parts = texts.str.replace("−", "-").str.extract("^([<≤>≥])=? ?(.+)$").dropna()
    values = read_numbers(parts[1], cells.schema.mark(name))
    found = pd.DataFrame({"value": values, "is_lower": parts[0].isin(["<", "≤"])})
    return found[np.isfinite(values)]


def censored(cells: Cells, name: str, limits: pd.DataFrame, log: bool) -> Censored:
    """With these limits, and a further one if a measured value lies beyond them all."""
    measured, sides = cells.numbers[name].dropna(), {}
    for side, sign, rows in [("lower", 1, limits["is_lower"]), ("upper", -1, ~limits["is_lower"])]:
        if own := limits["value"][rows].tolist():
            outermost = sign * (sign * measured).min()
            if sign * outermost < min(sign * limit for limit in own):
                own.append(outermost - sign * _NUDGE * (abs(outermost) or 1))
            sides[side] = own
    try:
        return Censored(lower=sides.get("lower"), upper=sides.get("upper"), log=log)
    except ValueError as error:
        raise cells.table.error(name, limits.index[0], str(error)) from None


def with_limits(cells: Cells, name: str, likelihood: Censored) -> Cells:
    """With each written limit as the number that stands for it."""
    limits, values = written_limits(cells, name), cells.numbers[name].copy()
    for side, sign, rows in [("lower", 1, limits["is_lower"]), ("upper", -1, ~limits["is_lower"])]:
        values[values.isin(likelihood._each(side))] += sign * _NUDGE * values.abs().replace(0, 1)
        for row in limits.index[rows & ~limits["value"].isin(likelihood._each(side))]:
            written = cells.table.texts(name)[row]
            raise cells.table.error(
                name, row, f"{written!r} is not one of the limits of {likelihood!r}."
            )
    values[limits.index] = limits["value"]
    return dataclasses.replace(cells, numbers=cells.numbers.assign(**{name: values}))
