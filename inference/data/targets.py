"""This module encodes the columns of Y, whatever their type, as numeric tasks.

A *target* is a column of Y, and a *task* is a column that the model fits. Most targets are one
task, but a target with three or more classes has a task for each class.
"""

import dataclasses
import functools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...models._likelihoods.tasks import TaskLikelihoods
from ...models.likelihoods import Likelihood
from ..checks import listed
from .tables import (
    Table,
    Value,
    as_floats,
    column_at,
    column_names,
    distinct_values,
    is_missing,
    level_name,
    match_columns,
    target_table,
)

# A target with more levels than this is probably a measurement or an identifier.
_MAX_LEVELS = 100
# An error about an unknown label lists up to this many of the known ones.
_MAX_LISTED_LEVELS = 20

# These are the usual (negative, positive) labels. They complete a target that shows only one.
_USUAL_LABEL_PAIRS: list[tuple[Value, Value]] = [(0, 1), (-1, 1), ("no", "yes"), ("false", "true")]


def sorted_levels(
    values: Iterable[Value], target: str, likelihood: Likelihood
) -> tuple[Value, ...]:
    """Sort a target's distinct values, numbers before text, and check that they can be levels."""
    levels = list(dict.fromkeys(values))
    floats = [level for level in levels if isinstance(level, float)]
    if any(np.isinf(level) for level in floats):
        raise ValueError(f"Column {target!r} of Y holds infinity.")

    has_fractions = any(level % 1 for level in floats)
    must_be_binary = likelihood._read_as == "labels" or (
        likelihood._read_as == "classes" and has_fractions
    )
    if must_be_binary and len(levels) > 2:
        description = "continuous values" if has_fractions else "values"
        raise ValueError(
            f"Unknown label type. Labels must be binary, but column {target!r} of Y has the "
            f'{description} {listed(levels)}. Classes need the likelihood "categorical", and no '
            "fractions."
        )
    if len(levels) > _MAX_LEVELS:
        raise ValueError(
            f"{likelihood!r} takes up to {_MAX_LEVELS} levels; column {target!r} of Y has "
            f"{len(levels):,}."
        )
    return tuple(sorted(levels, key=lambda level: (isinstance(level, str), level)))


def _target_levels(column: Table, target: str, likelihood: Likelihood) -> tuple[Value, ...] | None:
    """Give a target's levels, in their order if they have one, or None if it is read as numbers."""
    if likelihood._read_as == "numbers":
        return None
    declared_levels = getattr(likelihood, "levels", None)
    if declared_levels:
        return declared_levels

    observed_levels = sorted_levels(distinct_values(column), target, likelihood)
    is_ordinal = likelihood._read_as == "ordinal"
    if hasattr(column, "cat") and column.cat.ordered:
        categories = column.cat.categories.tolist()
        if is_ordinal or len(categories) == 2:
            return tuple(categories)
        return tuple(level for level in categories if level in observed_levels)
    if is_ordinal and any(isinstance(level, str) for level in observed_levels):
        raise ValueError(
            f"Column {target!r} of Y has the levels {listed(observed_levels)}, whose order is not "
            "known. Give it an ordered categorical type, or declare "
            "likelihoods.Ordinal(levels=[...])."
        )
    return observed_levels


def _checked_numbers(column: Table, likelihood: Likelihood, name: str) -> np.ndarray:
    """Convert a target to floats, and check that its likelihood allows them."""
    values = as_floats(column, name)
    infinite_rows = np.flatnonzero(np.isinf(values))
    if len(infinite_rows):
        raise ValueError(f"{name} holds infinity in row {infinite_rows[0]}.")
    impossible_rows = np.flatnonzero(~likelihood._allows(values) & ~np.isnan(values))
    if len(impossible_rows):
        row = impossible_rows[0]
        raise ValueError(
            f"{name} holds {values[row]:g} in row {row}, but {likelihood!r} needs "
            f"{likelihood._allowed_values_description}."
        )
    return values


def _level_indicators(
    column: Table, is_observed: np.ndarray, levels: Sequence[Value], name: str
) -> np.ndarray:
    """Say which level each observed value is, (observed, levels), and refuse an unknown one."""
    values = np.asarray(column[is_observed])
    indicators = np.array([values == level for level in levels]).T
    unknown = np.flatnonzero(~indicators.any(1))
    if len(unknown):
        first_row = np.flatnonzero(is_observed)[unknown[0]]
        raise ValueError(
            f"{name} has the label {listed(distinct_values(values[unknown]))}, first in row "
            f"{first_row}; the fit knew {listed(levels, _MAX_LISTED_LEVELS)}."
        )
    return indicators


@dataclasses.dataclass(frozen=True)
class TargetEncoding:
    """This says how the targets become tasks."""

    targets: tuple[str, ...]  # their names
    tasks_named: bool  # whether the user gave those names
    # Each target's levels, with a positive label last. None for a target that is read as numbers.
    labels: tuple[tuple[Value, ...] | None, ...]
    vector_target: bool  # whether Y was given as a vector
    declared_likelihoods: tuple[Likelihood, ...]  # of each target

    @staticmethod
    def fields_of(Y: Table, likelihoods: Sequence[Likelihood]) -> dict[str, Any]:
        """Learn this class's fields from Y, and return them as keyword arguments."""
        Y, is_vector = target_table(Y)
        names, are_named = column_names(Y, "Y")
        labels = tuple(
            _target_levels(column_at(Y, target), name, likelihoods[target])
            for target, name in enumerate(names)
        )
        return {
            "targets": names,
            "tasks_named": are_named,
            "labels": labels,
            "vector_target": is_vector,
            "declared_likelihoods": tuple(likelihoods),
        }

    @functools.cached_property
    def target_likelihoods(self) -> tuple[Likelihood, ...]:
        """Give each target's likelihood, completed with the target's levels."""
        declarations = list(zip(self.targets, self.declared_likelihoods, self.labels, strict=True))
        for name, likelihood, levels in declarations:
            if likelihood._read_as == "ordinal" and len(levels or ()) < 2:
                raise ValueError(
                    f"Column {name!r} of Y shows under two levels. Declare them all, with "
                    "likelihoods.Ordinal(levels=[...])."
                )
        return tuple(
            likelihood if levels is None else likelihood._with_levels(levels)
            for _, likelihood, levels in declarations
        )

    @functools.cached_property
    def tasks_of_target(self) -> list[range]:
        """Give the positions of each target's tasks."""
        task_ranges = []
        start = 0
        for likelihood, levels in zip(self.target_likelihoods, self.labels, strict=True):
            n_tasks = len(levels or ()) if likelihood._read_as == "classes" else 1
            task_ranges.append(range(start, start + n_tasks))
            start += n_tasks
        return task_ranges

    @functools.cached_property
    def target_of_task(self) -> np.ndarray:
        """Give the position of each task's target, (P,)."""
        task_counts = [len(tasks) for tasks in self.tasks_of_target]
        return np.repeat(np.arange(len(self.targets)), task_counts)

    @property
    def exclusive_tasks(self) -> list[range]:
        """Give the tasks of each target that has classes. Just one of them is 1 in any row."""
        return [tasks for tasks in self.tasks_of_target if len(tasks) > 1]

    @functools.cached_property
    def tasks(self) -> tuple[str, ...]:
        """Name each task. The task of a class is named "target=class"."""
        names: list[str] = []
        for target, levels, tasks in zip(
            self.targets, self.labels, self.tasks_of_target, strict=True
        ):
            if len(tasks) == 1:
                names.append(target)
            else:
                names += [f"{target}={level_name(level)}" for level in levels or ()]
        return tuple(names)

    @functools.cached_property
    def likelihoods(self) -> TaskLikelihoods:
        """Give the likelihood of each task, in the user's units."""
        by_target = [
            likelihood._of_target(target)
            for target, likelihood in enumerate(self.target_likelihoods)
        ]
        return TaskLikelihoods(tuple(by_target[target] for target in self.target_of_task))

    def classes(self, target: int) -> tuple[Value, Value]:
        """Give the negative and the positive label of a binary target.

        If the target showed only one label, borrow a pair that has that label, from another target
        or from the usual pairs.
        """
        observed: tuple[Value, ...] = self.labels[target] or (0,)
        if len(observed) == 2:
            return observed[0], observed[1]

        (label,) = observed
        pairs_of_targets = [levels for levels in self.labels if levels and len(levels) == 2]
        for negative, positive in [*pairs_of_targets, *_USUAL_LABEL_PAIRS]:
            if label not in (negative, positive):
                continue
            if isinstance(label, numbers.Real):
                number_type: Any = type(label)  # So that True is paired with False, and not 0.
                return number_type(negative), number_type(positive)
            return negative, positive
        return label, label

    def levels_of(self, target: int) -> Sequence[Value]:
        """Give the levels that a target can take. It has none if it is read as numbers."""
        if self.target_likelihoods[target]._read_as == "labels":
            return self.classes(target)
        return self.labels[target] or ()

    def _encode_target(self, column: Table, target: int) -> np.ndarray:
        """Encode one column of Y, as an array (N, the target's tasks)."""
        likelihood: Any = self.target_likelihoods[target]
        name = f"Column {self.targets[target]!r} of Y"
        levels = self.levels_of(target)
        if not levels:
            return _checked_numbers(column, likelihood, name)[:, None]

        is_observed = ~is_missing(column)
        indicators = _level_indicators(column, is_observed, levels, name)
        n_tasks = len(self.tasks_of_target[target])
        encoded = np.full((len(is_observed), n_tasks), np.nan)
        if likelihood._read_as == "ordinal":
            encoded[is_observed, 0] = indicators @ np.array(likelihood._level_numbers)
        else:
            # A binary target keeps only the indicator of its positive label, which is the last.
            encoded[is_observed] = indicators[:, -n_tasks:]
        return encoded

    def encode_targets(self, Y: Table) -> np.ndarray:
        """Encode Y as N×P floats, with labels as 0 and 1, and NaN where a target is missing."""
        Y, _ = target_table(Y)
        Y = match_columns(Y, self.targets, self.tasks_named, "Y")
        encoded = np.empty((len(Y), len(self.tasks)), order="F")
        for target, tasks in enumerate(self.tasks_of_target):
            encoded[:, tasks.start : tasks.stop] = self._encode_target(column_at(Y, target), target)
        return encoded

    def is_observation(self, encoded: np.ndarray) -> np.ndarray:
        """Mark each observation once, N×P. A class is marked in the task whose indicator is 1."""
        is_marked = ~np.isnan(encoded)
        for tasks in self.exclusive_tasks:
            is_marked[:, tasks] = encoded[:, tasks] == 1
        return is_marked

    def working_targets(self, encoded: np.ndarray) -> np.ndarray:
        """Put encoded targets on the scale that is fitted, such as ln y for a log-normal task."""
        transformed = self.likelihoods.apply(lambda likelihood: likelihood._to_working, encoded)
        return np.asarray(transformed)
