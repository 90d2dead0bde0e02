"""This module decides the likelihood of each target of a training file, and reads its values.

A likelihood is *declared* if an option gives it, and is otherwise *detected* from the values.
"""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from ..inference.checks import listed
from ..inference.data.hints import likelihood_hints, suggested_likelihood
from ..inference.data.tables import level_name
from ..models.likelihoods import BY_NAME, Censored, Likelihood, Ordinal
from .cells import Cells
from .censoring import censored_likelihood, replace_limits, written_limits
from .columns import read_categories, read_columns, warn_of_missing_value_codes
from .labels import as_label, has_usual_pair_and_more
from .table import MAX_NAMES_LISTED, Names, Table, as_list, fold

type LikelihoodOrName = str | Likelihood

# PLINK codes a missing status as 0, a control as 1 and a case as 2.
_PLINK_STATUS_CODES = {0, 1, 2}

# Words that all belong to one of these scales are ordered levels.
_USUAL_SCALES = [
    scale.split(", ")
    for scale in (
        "none, absent, minimal, slight, mild, moderate, marked, severe, very severe, extreme",
        "none, very low, low, medium, intermediate, moderate, high, very high",
        "very poor, poor, fair, good, very good, excellent",
        "never, rarely, sometimes, often, usually, always",
        "strongly disagree, disagree, neutral, agree, strongly agree",
        "much worse, worse, same, unchanged, better, improved, much better",
    )
]
_AUTO_ADVICE = ", or --likelihood auto to follow all such advice"


class TargetOptions(NamedTuple):
    """These are the options of ``read_dataset`` that concern the targets."""

    binary: Names | None = None
    continuous: Names | None = None
    positive: Names | None = None
    likelihood: Mapping[str, LikelihoodOrName] | str | None = None


class _Declaration(NamedTuple):
    """A declaration is one name or glob in an option that gives a likelihood."""

    option: str
    pattern: str
    columns: list[str]  # that the pattern matches
    likelihood: LikelihoodOrName


def _parse_likelihood(likelihood: LikelihoodOrName) -> LikelihoodOrName:
    """Give the standard spelling of a likelihood's name, or the object for "ordinal:A,B,C"."""
    if isinstance(likelihood, Likelihood):
        return likelihood
    name, _, levels = likelihood.partition(":")
    name = fold(name).replace("-", "_").replace("log_normal", "lognormal")
    if name == "ordinal" and levels:
        return Ordinal(levels=[level.strip() for level in levels.split(",")])
    known_names = (*BY_NAME, "censored", "auto")
    if name not in known_names or levels:
        raise ValueError(
            f"--likelihood takes {', '.join(known_names)} or ordinal:A,B,C; got {likelihood!r}."
        )
    return name


def _as_object(likelihood: LikelihoodOrName) -> Likelihood:
    return BY_NAME[likelihood] if isinstance(likelihood, str) else likelihood


def _list_declarations(
    table: Table, targets: list[str], choices: TargetOptions
) -> list[_Declaration]:
    """List the declarations, in the order in which they take effect."""
    options: list[tuple[str, Names | None, LikelihoodOrName]] = [
        ("--continuous", choices.continuous, "gaussian"),
        ("--binary", choices.binary, "probit"),
    ]
    by_pattern = (
        {"*": choices.likelihood} if isinstance(choices.likelihood, str) else choices.likelihood
    )
    for pattern, likelihood in (by_pattern or {}).items():
        # "auto" only replaces the default, so any other declaration overrules it.
        options.insert(
            0 if likelihood == "auto" else len(options), ("--likelihood", pattern, likelihood)
        )

    declarations = []
    for option, patterns, likelihood in options:
        selected = set(table.select(patterns, option))
        if option == "--likelihood":
            selected.intersection_update(targets)
            if not selected:
                raise ValueError(f"{patterns!r} in --likelihood is not one of the targets.")
        for pattern in table.split_patterns(patterns):
            matches = [name for name in table.select(pattern, option) if name in selected]
            declarations.append(
                _Declaration(option, pattern, matches, _parse_likelihood(likelihood))
            )
    return declarations


def _declared_likelihoods(
    table: Table, targets: list[str], choices: TargetOptions
) -> dict[str, LikelihoodOrName]:
    """Give the likelihood of each column that has one declared.

    A later declaration can make exceptions to a glob, but cannot cancel an earlier one entirely.
    """
    declarations = _list_declarations(table, targets, choices)
    last_by_column = {name: entry for entry in declarations for name in entry.columns}
    for earlier in declarations:
        final = [last_by_column[name] for name in earlier.columns]
        if (
            earlier.likelihood != "auto"
            and final
            and all(later.likelihood != earlier.likelihood for later in final)
        ):
            later = final[0]
            raise ValueError(
                f"{earlier.pattern!r} in {earlier.option} is {earlier.likelihood}, but "
                f"{later.pattern!r} in {later.option} makes it {later.likelihood}. Give each "
                "target one likelihood."
            )
    return {name: declaration.likelihood for name, declaration in last_by_column.items()}


def _read_limits(cells: Cells, name: str, declared: dict[str, LikelihoodOrName]) -> Cells:
    """Replace a target's written limits by numbers, and enter it in ``declared`` as censored.

    It is log-normal too if it was declared so.
    """
    likelihood = declared.get(name)
    limits = written_limits(cells, name)
    if limits.empty:
        if likelihood == "censored":
            raise ValueError(f"{cells.table.path}: the target {name!r} has no limit such as <0.25.")
        return cells
    if likelihood is None and not cells.numbers[name].count():
        return cells  # with no numbers beside them, the likes of <18 can be classes
    if likelihood in (None, "gaussian", "censored", "lognormal"):
        likelihood = censored_likelihood(cells, name, limits, log=likelihood == "lognormal")
        declared[name] = likelihood
    if isinstance(likelihood, Censored):
        return replace_limits(cells, name, likelihood)
    return cells


def _detect_likelihood(values: pd.Series) -> str:
    """Name the likelihood that the values suggest.

    Three or more words are classes, unless they look like a mistyped label. They are then taken for
    a label, so that reading it names the row at fault.
    """
    if values.dtype.kind == "f":
        is_binary = values.nunique() == 2 or values.dropna().isin([0, 1]).all()
        return "probit" if is_binary else "gaussian"
    counts = values.value_counts()
    counts = counts[counts > 0]
    if len(counts) <= 2:
        return "probit"
    looks_mistyped = counts.min() == 1 or has_usual_pair_and_more(list(counts.index))
    return "probit" if looks_mistyped else "categorical"


def _in_usual_order(values: pd.Series) -> list[str] | None:
    """Order a target's words, if they all belong to one of the usual scales."""
    level_by_word = {fold(level): level for level in values.cat.categories}
    for scale in _USUAL_SCALES:
        if set(level_by_word) <= set(scale):
            return [level_by_word[word] for word in scale if word in level_by_word]
    return None


def _suggestion(values: pd.Series, detected: LikelihoodOrName) -> LikelihoodOrName:
    """Give the likelihood that a notice would advise in place of the detected one."""
    if detected == "gaussian":
        return suggested_likelihood(values.to_numpy(float))
    if detected == "categorical" and (levels := _in_usual_order(values)):
        return Ordinal(levels=levels)
    return detected


def _as_ordinal(cells: Cells, name: str, values: pd.Series, likelihood: Ordinal) -> pd.Series:
    """Order words as the likelihood gives them, or else as the file does. Numbers stay numbers."""
    table = cells.table
    if likelihood.levels is not None:
        levels = [level_name(level) for level in likelihood.levels]
        values = read_categories(cells, name, notices=[], fitted_levels=levels)
        is_unknown = values.notna() & ~values.isin(levels)
        if is_unknown.any():
            row = is_unknown.idxmax()
            problem = f"{values[row]!r} is not one of {listed(levels, MAX_NAMES_LISTED)}."
            raise table.error(name, row, problem)
        values = values.cat.set_categories(levels, ordered=True)
        return values.cat.rename_categories(likelihood.levels)
    if values.dtype.kind == "f":
        return values
    if not isinstance(table.cells[name].dtype, pd.CategoricalDtype):
        raise ValueError(
            f"{table.path}: the order of the levels of {name!r} is not known. Give it, "
            f"lowest first, as in --likelihood {name}=ordinal:{','.join(values.cat.categories)}"
        )
    return values.cat.as_ordered()


def check_range(table: Table, name: str, values: pd.Series, likelihood: Likelihood) -> None:
    """Refuse a number that the likelihood cannot give, such as a negative count."""
    if likelihood._read_as != "numbers":
        return
    is_impossible = values.notna() & ~likelihood._allows(values.to_numpy())
    if is_impossible.any():
        row = is_impossible.idxmax()
        allowed = likelihood._allowed_values_description
        problem = f"it is {values[row]:g}, but {likelihood!r} needs {allowed}."
        raise table.error(name, row, problem)


def _convert_for_likelihood(
    cells: Cells, name: str, values: pd.Series, likelihood: Likelihood, positive: list[str]
) -> pd.Series:
    """Give a target as its likelihood takes it: as ordered levels, a label, classes or numbers."""
    if isinstance(likelihood, Ordinal):
        return _as_ordinal(cells, name, values, likelihood)
    if likelihood._read_as == "labels":
        return as_label(cells, name, values, positive)
    if likelihood._read_as == "classes":
        classes = values.astype("category").cat.remove_unused_categories()
        return classes.cat.rename_categories(level_name)
    check_range(cells.table, name, values, likelihood)
    return values


def _check_positive_is_used(positive: list[str], binary_targets: list[pd.Series]) -> None:
    """Refuse a label in --positive that no target counts as 1."""
    counted_as_one = {fold(values.cat.categories[1]) for values in binary_targets}
    if unused := [label for label in positive if fold(label) not in counted_as_one]:
        raise ValueError(f"No binary target has the label {listed(unused)}, named in --positive.")


def read_targets(
    cells: Cells, names: list[str], choices: TargetOptions, notices: list[str]
) -> tuple[pd.DataFrame, tuple[LikelihoodOrName, ...]]:
    """Read these columns as targets, and give the likelihood of each."""
    table = cells.table
    positive = as_list(choices.positive)
    declared = _declared_likelihoods(table, names, choices)
    automatic = {name for name, likelihood in declared.items() if likelihood == "auto"}
    declared = {name: declared[name] for name in declared if name not in automatic}
    has_words = cells.is_word(names).any()
    for name in names:
        if has_words[name] or declared.get(name) == "censored":
            cells = _read_limits(cells, name, declared)
    numeric = [name for name in declared if _as_object(declared[name])._read_as == "numbers"]
    frame = read_columns(cells, names, notices, numeric=numeric)
    warn_of_missing_value_codes(frame, notices)

    targets = {}
    likelihoods = {}
    for name in names:
        values = frame[name]
        if not values.count():
            raise ValueError(f"{table.path}: the target {name!r} has no value.")
        may_be_status = table.is_plink and declared.get(name, "probit") == "probit"
        if may_be_status and set(values.dropna()) == _PLINK_STATUS_CODES:
            values = values.mask(values == 0)
            notices.append(
                f"Target {name!r} has PLINK's codes of cases and controls, so 0 is missing. Name "
                "it in --continuous if it is a number."
            )
        likelihoods[name] = declared.get(name) or _detect_likelihood(values)
        if name in automatic:
            likelihoods[name] = _suggestion(values, likelihoods[name])
        likelihood = _as_object(likelihoods[name])
        targets[name] = _convert_for_likelihood(cells, name, values, likelihood, positive)

    binary_targets = [targets[name] for name in names if likelihoods[name] == "probit"]
    _check_positive_is_used(positive, binary_targets)
    gaussian_by_default = (
        (name, targets[name].to_numpy(float))
        for name in names
        if likelihoods[name] == "gaussian" and name not in declared
    )
    notices += likelihood_hints(
        gaussian_by_default, "--likelihood {name}={likelihood}" + _AUTO_ADVICE
    )
    for name in names:
        if (
            likelihoods[name] == "categorical"
            and name not in declared
            and (levels := _in_usual_order(targets[name]))
        ):
            notices.append(
                f"Target {name!r} looks like ordered levels, but is fitted as classes. To "
                f"change that, use --likelihood {name}=ordinal:{','.join(levels)}{_AUTO_ADVICE}."
            )
    return pd.DataFrame(targets), tuple(likelihoods.values())


def describe_targets(Y: pd.DataFrame, likelihoods: tuple[LikelihoodOrName, ...]) -> list[str]:
    """Write a notice for each set of targets that were read alike."""
    names_by_description: dict[str, list[str]] = {}
    for (name, dtype), likelihood in zip(Y.dtypes.items(), likelihoods, strict=True):
        if likelihood == "probit":
            negative, positive = dtype.categories
            description = f"Binary targets, counting {positive!r} as 1 and {negative!r} as 0"
        elif likelihood == "gaussian":
            description = "Continuous targets"
        elif likelihood == "categorical":
            description = f"Targets with the classes {listed(dtype.categories, MAX_NAMES_LISTED)}"
        else:
            description = f"Targets fitted as {likelihood}"
        names_by_description.setdefault(description, []).append(str(name))
    return [
        f"{description}: {listed(names, MAX_NAMES_LISTED)}."
        for description, names in names_by_description.items()
    ]
