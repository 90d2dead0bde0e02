"""This module chooses what a picture of several fits shows, and finds it in each of them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from .._labels import names_at, positions_of_names
from ..inference.checks import check_choice, check_count, counted, listed
from ..inference.posterior.summaries import descending_order
from ._sources import GROUP_VARIABLES, Axis, PosteriorSource, Source, read_source


class Shown(NamedTuple):
    """These are the tasks, features or groups that a picture shows."""

    axis: Axis
    positions: np.ndarray  # in the first fit
    names: list[object]
    total: int  # how many the first fit has
    were_named: bool  # whether the user chose them

    def phrase(self) -> str:
        """Say how many of how many are shown, as in "the leading 30 of 2,000 groups"."""
        n_shown = len(self.positions)
        everything = counted(self.total, self.axis)
        if n_shown == self.total:
            return everything if n_shown == 1 else f"all {everything}"
        if self.were_named:
            return f"{n_shown:,} of {everything}"
        return f"the leading {n_shown:,} of {everything}"

    def reordered(self, order: np.ndarray) -> "Shown":
        """Give the same choice in another order."""
        return self._replace(positions=self.positions[order], names=names_at(self.names, order))


def _is_numbered(names: Sequence[object]) -> bool:
    """Say whether names are only positions: 0, 1, 2, … or the defaults x0, x1, … or y0, y1, …."""
    return all(str(name).lstrip("xy") == str(position) for position, name in enumerate(names))


@dataclasses.dataclass(frozen=True, eq=False)
class Overlay:
    """These are the fits of one picture, by label."""

    sources: dict[str, Source]

    @classmethod
    def of(cls, fits: Any, *, allows_matrix: bool = False) -> "Overlay":
        """Read a fit, or a dict of fits."""
        is_single = not isinstance(fits, Mapping) or isinstance(fits, xr.DataTree | xr.Dataset)
        labelled = [("posterior", fits)] if is_single else list(fits.items())
        if not labelled:
            raise ValueError("The dict of fits is empty, so there is nothing to plot.")
        return cls(
            {label: read_source(fit, allows_matrix=allows_matrix) for label, fit in labelled}
        )

    @functools.cached_property
    def first_label(self) -> str:
        """Name the *first fit*, which gives the picture its names and its order.

        It is the first ``Posterior``, or else the first fit with names, or else simply the first.
        """
        for label, source in self.sources.items():
            if isinstance(source, PosteriorSource):
                return label
        for label, source in self.sources.items():
            if not all(_is_numbered(names) for names in source.names.values()):
                return label
        return next(iter(self.sources))

    @property
    def first(self) -> Source:
        """Give the first fit."""
        return self.sources[self.first_label]

    def _lacking(self, variable: str) -> list[str]:
        return [label for label, source in self.sources.items() if variable not in source.variables]

    def group_variable(self, requested: str | None, preferences: Sequence[str]) -> str:
        """Check the requested variable of the groups, or choose the first that every fit has."""
        if requested is not None:
            check_choice("variable", requested, GROUP_VARIABLES)
        candidates = preferences if requested is None else [requested]
        for variable in candidates:
            if not self._lacking(variable):
                return variable

        for label, source in self.sources.items():
            if isinstance(source, PosteriorSource) and label in self._lacking("gamma"):
                raise ValueError(
                    f"The fit {label!r} holds no draws of γ. Use plot_signals or relevance."
                )
        absences = [f"{name} is not in {listed(self._lacking(name))}" for name in candidates]
        raise ValueError(
            f"Every fit needs draws of the variable to plot, with one value for each group, but "
            f"{'; '.join(absences)}. Record it with numpyro.deterministic, or plot W instead."
        )

    def choose(
        self,
        axis: Axis,
        requested: Sequence[object] | None,
        sizes: Callable[[], np.ndarray],
        count: int,
    ) -> Shown:
        """Choose the requested names, or by default the ``count`` largest, from the largest down.

        ``sizes`` is called only if it is needed, since it passes over the whole fit.
        """
        check_count("top", count)
        names = self.first.names[axis]
        if requested is None:
            positions = descending_order(sizes())[:count]
        else:
            positions = positions_of_names(f"{axis}s", requested, names)
        return Shown(axis, positions, names_at(names, positions), len(names), requested is not None)

    def choose_weights(
        self,
        tasks: Sequence[object] | None,
        features: Sequence[object] | None,
        n_tasks: int,
        n_features: int,
    ) -> tuple[Shown, Shown]:
        """Choose tasks and features. By default the tasks keep their order, unlike the features."""
        if lacking := self._lacking("W"):
            raise ValueError(
                f'There are no draws of a variable "W" in {listed(lacking)}. Give the weights that '
                "name, with numpyro.deterministic if they are not sampled directly."
            )
        first = self.first
        shown_features = self.choose("feature", features, first.feature_sizes, n_features)
        task_sizes = functools.partial(first.task_sizes, shown_features.positions)
        shown_tasks = self.choose("task", tasks, task_sizes, n_tasks)
        if tasks is None:
            shown_tasks = shown_tasks.reordered(np.argsort(shown_tasks.positions))
        return shown_tasks, shown_features

    def positions_in(self, label: str, shown: Shown) -> np.ndarray:
        """Find what is shown in one fit: by name, or by position if either fit has no names."""
        names = self.sources[label].names[shown.axis]
        first_names = self.first.names[shown.axis]
        if names == first_names:
            return shown.positions
        if _is_numbered(names) or _is_numbered(first_names):
            if len(names) == len(first_names):
                return shown.positions
            if not isinstance(self.sources[label], PosteriorSource):
                raise ValueError(
                    f"The fit {label!r} has {counted(len(names), shown.axis)}, but "
                    f"{self.first_label!r} has {len(first_names):,}. Fits without names are "
                    "matched by position, and W is read as tasks × features."
                )

        position_of_name = {str(name): position for position, name in enumerate(names)}
        if absent := [name for name in shown.names if str(name) not in position_of_name]:
            raise ValueError(
                f"The fit {label!r} lacks {shown.axis}s that {self.first_label!r} has: "
                f"{listed(absent)}. Fits are matched by name."
            )
        return np.array([position_of_name[str(name)] for name in shown.names])

    def units(self, tasks: Shown, features: Shown, *, standardized: bool) -> np.ndarray | float:
        """Give what to divide weights by, (tasks, features), if they are in the user's units."""
        if not standardized:
            return 1.0
        if not isinstance(self.first, PosteriorSource):
            raise ValueError(
                "standardized=True needs a Posterior among the fits, as only that knows the "
                "standard deviations of the data."
            )
        return self.first.standardized_unit()[np.ix_(tasks.positions, features.positions)]

    def weight_draws(
        self, tasks: Shown, features: Shown, units: np.ndarray | float
    ) -> dict[str, np.ndarray]:
        """Give each fit's draws of the weights that are shown, (draws, tasks, features)."""
        draws_by_label = {}
        for label, source in self.sources.items():
            task_positions = self.positions_in(label, tasks)
            draws = source.weight_draws(self.positions_in(label, features))[:, task_positions]
            draws_by_label[label] = draws / units if source.is_in_user_units else draws
        return draws_by_label


def weights_caption(tasks: Shown, features: Shown) -> str:
    """Say which of the weights a picture shows."""
    return f"Weights of {features.phrase()}, in {tasks.phrase()}"
