"""This module has the declaration of a random effect, and finds the columns that it names."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ._declared_covariances import DescribedDistribution
from ._layout import Label

# This separates the columns of nested random effects, and the parts of a nested level's name.
NESTING = "/"

# A covariance may be asymmetric, or have a negative eigenvalue, by this proportion of its mean
# variance. Files of kinship are often rounded to a few decimals.
_COVARIANCE_TOLERANCE = 0.02


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RandomEffect:
    """This is an entry of ``random_effects`` that says more than the name of a column can.

    Parameters
    ----------
    column
        The column of X that identifies the levels, such as subjects. ``"lot/wafer"`` nests: each
        lot has an effect, and so has each wafer within a lot, even if lots reuse wafers' names.
    slopes
        The columns of X on which each level has a slope of its own. A level's slopes and its
        intercept are independent at the mean of X.
    covariance
        The known covariance between the levels' effects, up to a factor that is learnt, such as a
        kinship matrix or a phylogeny. It is a square data frame whose index and columns are the
        levels. Any level that it lists and the training rows lack is predicted from its relatives.

    Examples
    --------
    >>> import sbmtl
    >>> sbmtl.RandomEffect("subject", slopes="day")
    RandomEffect('subject', slopes=('day',))
    """

    column: Label
    slopes: Any = ()
    covariance: Any = None

    def __post_init__(self) -> None:
        slopes = () if self.slopes is None else self.slopes
        slopes = [slopes] if isinstance(slopes, str) or not np.iterable(slopes) else list(slopes)
        for label in (self.column, *slopes):
            if not isinstance(label, str | int | np.integer):
                raise TypeError(
                    f"RandomEffect takes the names or positions of columns; got {label!r}."
                )
        object.__setattr__(self, "slopes", tuple(dict.fromkeys(slopes)))
        if not isinstance(self.covariance, DescribedDistribution | None):
            object.__setattr__(self, "covariance", _checked_covariance(self))

    def __repr__(self) -> str:
        arguments = [repr(self.column)]
        if self.slopes:
            arguments.append(f"slopes={self.slopes!r}")
        if isinstance(self.covariance, DescribedDistribution):
            arguments.append(f"covariance={self.covariance!r}")
        elif self.covariance is not None:
            arguments.append(f"covariance=<{len(self.covariance):,} levels>")
        return f"RandomEffect({', '.join(arguments)})"

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, RandomEffect) and repr(self) == repr(other)):
            return False
        return not hasattr(self.covariance, "equals") or self.covariance.equals(other.covariance)

    def __hash__(self) -> int:
        return hash(repr(self))


def _checked_covariance(effect: RandomEffect) -> Any:
    """Check a covariance between levels, and give a copy whose columns are in its rows' order."""
    frame = effect.covariance
    subject = f"The covariance of the random effect {effect.column!r}"
    if not (hasattr(frame, "columns") and hasattr(frame, "iloc")):
        raise TypeError(
            f"{subject} must be a data frame whose index is the levels, as in "
            "pandas.DataFrame(matrix, index=levels, columns=levels)."
        )
    if frame.shape[0] != frame.shape[1] or not frame.index.is_unique:
        raise ValueError(f"{subject} must have one row and one column for each level.")

    # Reading a file makes text of the columns' names. Columns without names follow the rows.
    row_names, column_names = frame.index.map(str), frame.columns.map(str)
    if set(row_names) == set(column_names):
        frame = frame.iloc[:, column_names.get_indexer(row_names)]
    elif list(frame.columns) != list(range(len(frame))):
        raise ValueError(f"{subject} has other levels in its columns than in its index.")
    frame = frame.set_axis(frame.index, axis=1).astype(float)

    matrix = frame.to_numpy()
    if not np.isfinite(matrix).all():
        raise ValueError(f"{subject} has a missing or infinite value.")
    tolerance = _COVARIANCE_TOLERANCE * matrix.diagonal().mean()
    if np.abs(matrix - matrix.T).max() > abs(tolerance):
        raise ValueError(f"{subject} is not symmetric.")
    try:
        np.linalg.cholesky(matrix + tolerance * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        raise ValueError(
            f"{subject} has a negative eigenvalue, so it is no covariance. If it holds distances, "
            "convert them, as with exp(−distance/range)."
        ) from None
    return frame


def position_of(column: Label, columns: Sequence[str], option: str) -> int:
    """Find a column of X that an option of the model gives by its name or its position."""
    if column in columns:
        return columns.index(column)
    if column not in range(len(columns)) and str(column) in columns:
        return columns.index(str(column))  # A frame's column can be named by a number.
    if isinstance(column, str) or column not in range(len(columns)):
        raise ValueError(
            f"{option} has {column!r}, which is neither the name nor the position of a column of X."
        )
    return int(column)


def as_random_effect(entry: Label | RandomEffect) -> RandomEffect:
    """Give any entry of ``random_effects`` in its full form."""
    return entry if isinstance(entry, RandomEffect) else RandomEffect(entry)


def nested_columns(column: Label, columns: Sequence[str]) -> list[Label]:
    """Split a name such as ``"lot/wafer"``, unless a column has that very name."""
    if isinstance(column, str) and column not in columns:
        return [part.strip() for part in column.split(NESTING)]
    return [column]


class Grouping(NamedTuple):
    """This is one set of levels, by the positions of its columns in X."""

    path: tuple[int, ...]  # its own column, after any in which it is nested
    slopes: tuple[int, ...]
    covariance: Any

    @property
    def column(self) -> int:
        return self.path[-1]


def _path_of(effect: RandomEffect, columns: Sequence[str]) -> tuple[int, ...]:
    parts = nested_columns(effect.column, columns)
    return tuple(position_of(part, columns, "random_effects") for part in parts)


def groupings_of(
    random_effects: Sequence[Label | RandomEffect] | None, columns: Sequence[str]
) -> list[Grouping]:
    """List the sets of levels that some entries of ``random_effects`` declare."""
    effects = [as_random_effect(entry) for entry in random_effects or ()]
    paths = [_path_of(effect, columns) for effect in effects]
    nested_path_of = {path[k]: path[: k + 1] for path in paths for k in range(1, len(path))}

    groupings: dict[tuple[int, ...], Grouping] = {}
    for effect, named_path in zip(effects, paths, strict=True):
        path = nested_path_of.get(named_path[0], named_path[:1]) + named_path[1:]
        slopes = tuple(position_of(slope, columns, "slopes") for slope in effect.slopes)
        if effect.covariance is not None and len(path) > 1:
            raise ValueError(
                f"The nested random effect {effect.column!r} cannot have a covariance."
            )
        if isinstance(effect.covariance, DescribedDistribution):
            raise ValueError(
                f"This model was saved without the covariance of {effect.column!r}, so it cannot "
                "be fitted again. Declare that random effect anew, or save with row_level=True."
            )

        # Entries can share an outer column, as "site/plot" and "site/day" do. An entry that names
        # only the inner column of a nesting applies to that column alone.
        for length in range(len(path) - len(named_path) + 1, len(path) + 1):
            earlier = groupings.get(path[:length], Grouping(path[:length], (), None))
            groupings[earlier.path] = earlier._replace(
                slopes=tuple(dict.fromkeys(earlier.slopes + slopes)),
                covariance=earlier.covariance if effect.covariance is None else effect.covariance,
            )
    return list(groupings.values())
