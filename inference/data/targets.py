"""Target columns of any type as tasks."""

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

MOST_CLASSES = 100


_KNOWN_PAIRS: list[tuple[Value, Value]] = [(0, 1), (-1, 1), ("no", "yes"), ("false", "true")]


def sorted_levels(
    values: Iterable[Value], target: str, likelihood: Likelihood
) -> tuple[Value, ...]:
    distinct, place = list(dict.fromkeys(values)), f"column {target!r} of Y"
    if any(isinstance(value, float) and np.isinf(value) for value in distinct):
        raise ValueError(f"Column {target!r} of Y holds infinity.")
    has_fractions = any(isinstance(value, float) and value % 1 for value in distinct)
    if len(distinct) > 2 and (
        likelihood._reads == "labels" or (likelihood._reads == "classes" and has_fractions)
    ):
        raise ValueError(
            f"Unknown label type. Labels must be binary, but {place} has the "
            f"{'continuous ' * has_fractions}values {listed(distinct)}. Classes need the "
            'likelihood "categorical", and no fractions.'
        )
    if len(distinct) > MOST_CLASSES:
        raise ValueError(
            f"{likelihood!r} takes up to {MOST_CLASSES} levels; {place} has {len(distinct):,}."
        )
    return tuple(sorted(distinct, key=lambda v: (isinstance(v, str), v)))


def seen_levels(column: Table, target: str, likelihood: Likelihood) -> tuple[Value, ...] | None:
    """In their order, if they have one. None for a target that is read as numbers."""
    if likelihood._reads == "numbers":
        return None
    if declared := getattr(likelihood, "levels", None):
        return declared
    seen = sorted_levels(distinct_values(column), target, likelihood)
    if hasattr(column, "cat") and column.cat.ordered:
        declared = column.cat.categories.tolist()
        keeps_all = len(declared) == 2 or likelihood._reads == "ordinal"
        return tuple(label for label in declared if keeps_all or label in seen)
    if likelihood._reads == "ordinal" and any(isinstance(value, str) for value in seen):
        raise ValueError(
            f"Column {target!r} of Y has the levels {listed(seen)}, whose order is not known. Give "
            "it an ordered categorical type, or declare likelihoods.Ordinal(levels=[...])."
        )
    return seen


@dataclasses.dataclass(frozen=True)
class TargetEncoding:
    """How target columns become tasks: one each, but one per class where there are three or more.

    ``labels`` holds the values of each target that is not read as numbers, a positive one last.
    """

    targets: tuple[str, ...]
    tasks_named: bool
    labels: tuple[tuple[Value, ...] | None, ...]
    vector_target: bool
    declared_likelihoods: tuple[Likelihood, ...]

    @staticmethod
    def fields_of(Y: Table, likelihoods: Sequence[Likelihood]) -> dict[str, Any]:
        Y, is_vector = target_table(Y)
        names, are_named = column_names(Y, "Y")
        return {
            "targets": names,
            "tasks_named": are_named,
            "labels": tuple(
                seen_levels(column_at(Y, p), n, likelihoods[p]) for p, n in enumerate(names)
            ),
            "vector_target": is_vector,
            "declared_likelihoods": tuple(likelihoods),
        }

    @functools.cached_property
    def kinds(self) -> tuple[Likelihood, ...]:
        """Of each target, now that its levels are known."""
        for target, likelihood, levels in zip(
            self.targets, self.declared_likelihoods, self.labels, strict=True
        ):
            if likelihood._reads == "ordinal" and len(levels or ()) < 2:
                raise ValueError(
                    f"Column {target!r} of Y shows under two levels. Declare them all, with "
                    "likelihoods.Ordinal(levels=[...])."
                )
        pairs = zip(self.declared_likelihoods, self.labels, strict=True)
        return tuple(
            likelihood if levels is None else likelihood._with_levels(levels)
            for likelihood, levels in pairs
        )

    @functools.cached_property
    def tasks_of_target(self) -> list[range]:
        counts = [
            len(levels or ()) if likelihood._reads == "classes" else 1
            for likelihood, levels in zip(self.kinds, self.labels, strict=True)
        ]
        return [
            range(end - count, end) for count, end in zip(counts, np.cumsum(counts), strict=True)
        ]

    @functools.cached_property
    def target_of_task(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.targets)), list(map(len, self.tasks_of_target)))

    @property
    def exclusive_tasks(self) -> list[range]:
        """Those of each target with classes."""
        return [tasks for tasks in self.tasks_of_target if len(tasks) > 1]

    @functools.cached_property
    def tasks(self) -> tuple[str, ...]:
        return tuple(
            f"{target}={level_name(level)}" if len(tasks) > 1 else target
            for target, levels, tasks in zip(
                self.targets, self.labels, self.tasks_of_target, strict=True
            )
            for level in (levels or [None])[: len(tasks)]
        )

    @functools.cached_property
    def likelihoods(self) -> TaskLikelihoods:
        return TaskLikelihoods(tuple(self.kinds[t] for t in self.target_of_task))

    def classes(self, target: int) -> tuple[Value, Value]:
        """(negative, positive). A label that showed one value borrows the pair it belongs to."""
        seen: tuple[Value, ...] = self.labels[target] or (0,)
        if len(seen) == 2:
            return seen[0], seen[1]
        (value,) = seen
        is_number = isinstance(value, numbers.Real)
        for pair in [*(p for p in self.labels if p and len(p) == 2), *_KNOWN_PAIRS]:
            if value in pair:
                negative, positive = map(type(value), pair) if is_number else pair
                return negative, positive
        return value, value

    def levels_of(self, target: int) -> Sequence[Value]:
        is_label = self.kinds[target]._reads == "labels"
        return self.classes(target) if is_label else self.labels[target] or ()

    def _encode_target(self, column: Table, target: int) -> np.ndarray:
        """(N, its tasks)."""
        likelihood, place = self.kinds[target], f"Column {self.targets[target]!r} of Y"
        if not (levels := self.levels_of(target)):
            values = as_floats(column, place)
            if len(bad := np.flatnonzero(np.isinf(values))):
                raise ValueError(f"{place} holds infinity in row {bad[0]}.")
            if len(bad := np.flatnonzero(~likelihood._allows(values) & ~np.isnan(values))):
                raise ValueError(
                    f"{place} holds {values[bad[0]]:g} in row {bad[0]}, but {likelihood!r} needs "
                    f"{likelihood._needs}."
                )
            return values[:, None]
        present = ~is_missing(column)
        seen = np.asarray(column[present])
        matches = np.array([seen == level for level in levels]).T
        if len(bad := np.flatnonzero(~matches.any(1))):
            raise ValueError(
                f"{place} has the label {listed(distinct_values(seen[bad]))}, first in row "
                f"{np.flatnonzero(present)[bad[0]]}; the fit knew {listed(levels, 20)}."
            )
        encoded = np.full((len(present), len(self.tasks_of_target[target])), np.nan)
        if likelihood._reads == "ordinal":
            encoded[present, 0] = matches @ np.array(getattr(likelihood, "_values"))  # noqa: B009
        else:
            encoded[present] = matches[:, -encoded.shape[1] :]
        return encoded

    def encode_targets(self, Y: Table) -> np.ndarray:
        """An N×P float array, with labels as 0 and 1 and NaN where a target is missing."""
        Y = match_columns(target_table(Y)[0], self.targets, self.tasks_named, "Y")
        encoded = np.empty((len(Y), len(self.tasks)), order="F")
        for target, tasks in enumerate(self.tasks_of_target):
            encoded[:, tasks.start : tasks.stop] = self._encode_target(column_at(Y, target), target)
        return encoded

    def working_targets(self, encoded: np.ndarray) -> np.ndarray:
        """On the scale that is fitted, such as ln y."""
        return np.asarray(
            self.likelihoods.apply(lambda likelihood: likelihood._to_working, encoded)
        )
