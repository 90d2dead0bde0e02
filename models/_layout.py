"""Feature groups, gathered into buckets of equal size so that work is vectorised over them.

Columns and groups come in two orders. *Model order* is the user's. In *solver order* the shrunk
columns run bucket by bucket and group by group, and the covariates follow.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ._arrays import Array, Blocks, namespace

type Label = int | str


class Layout(NamedTuple):
    """Where each group sits."""

    group_of_column: np.ndarray  # (D,), −1 for a covariate
    sizes: np.ndarray  # (Q,)
    buckets: tuple[np.ndarray, ...]  # the groups of each size
    order: np.ndarray  # the shrunk columns, in solver order
    covariates: np.ndarray
    names: tuple[Label, ...]  # of the groups

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """(number of groups, their size) for each bucket."""
        return tuple((len(groups), int(self.sizes[groups[0]])) for groups in self.buckets)

    @property
    def column_slices(self) -> list[slice]:
        """Of each bucket, in solver order."""
        ends = np.cumsum([0, *(count * size for count, size in self.shapes)]).tolist()
        return list(map(slice, ends, ends[1:]))

    @property
    def group_order(self) -> np.ndarray:
        """The groups, in solver order."""
        return np.concatenate(self.buckets)

    @property
    def column_order(self) -> np.ndarray:
        """All columns, in solver order."""
        return np.concatenate([self.order, self.covariates])

    @property
    def shrunk_order(self) -> np.ndarray:
        """As ``order``, but counting the shrunk columns alone, as Z does."""
        return np.searchsorted(np.sort(self.order), self.order)


def in_model_order(values: Array, order: np.ndarray) -> Array:
    """Put a last axis that is in solver order back. ``order`` is one of a layout's orders."""
    return values[..., np.argsort(order)]


def scaled_roots(layout: Layout, variances: Array, roots: Blocks | None = None) -> Blocks:
    """Those of each Ω_i, by default I, times a variance that its features share, (D,)."""
    return tuple(
        variances[columns][::size, None, None] ** 0.5 * (roots[b] if roots else np.eye(size))
        for b, (columns, (_, size)) in enumerate(
            zip(layout.column_slices, layout.shapes, strict=True)
        )
    )


def group_scale(
    layout: Layout, gamma: Array, group_covariances: Mapping[int, Array], task_variance: Array
) -> Array:
    """The prior variance of one weight of each group, (tr Σ/P)(tr Ω_i/D_i)/γ_i, (..., Q).

    ``group_covariances`` holds Ω_i by group size, (..., groups, D_i, D_i), where it is not I.
    """
    xp = namespace(gamma)
    mean_diagonals = [
        xp.einsum("...aa", group_covariances[size]) / size
        if size in group_covariances
        else xp.ones((*gamma.shape[:-1], n_groups))
        for n_groups, size in layout.shapes
    ]
    by_group = in_model_order(xp.concatenate(mean_diagonals, axis=-1), layout.group_order)
    return task_variance[..., None] * by_group / gamma


def resolve_groups(
    groups: Sequence[Label] | None,
    covariates: Sequence[Label] | None,
    columns: Sequence[Label],
    column_of_feature: np.ndarray,
    is_fitted: bool = False,
) -> tuple[list[Label], list[int]]:
    """A label per feature, and the features that are covariates.

    ``groups`` and positions in ``covariates`` count input columns, unless ``groups`` has one label
    per feature after categories were expanded, as a fitted model's has. Where the columns and the
    features are equally many, only ``is_fitted`` can tell the two apart.
    """
    labels = columns if groups is None else groups
    is_by_feature = len(labels) == len(column_of_feature)
    if len(labels) == len(columns) and not (is_by_feature and is_fitted):
        position_of_feature = column_of_feature
    elif is_by_feature:
        position_of_feature = np.arange(len(labels))
    else:
        raise ValueError(f"groups has {len(labels)} labels, but X has {len(columns)} columns.")
    is_covariate = np.zeros(len(column_of_feature), bool)
    for covariate in covariates or ():
        if covariate in columns:
            is_covariate |= column_of_feature == columns.index(covariate)
        elif covariate in range(len(labels)):
            is_covariate |= position_of_feature == covariate
        else:
            raise ValueError(
                f"Covariate {covariate!r} is neither the name nor the position of a column of X."
            )
    return [labels[j] for j in position_of_feature.tolist()], np.flatnonzero(is_covariate).tolist()


def number_groups(
    labels: Sequence[Label], covariates: Sequence[int]
) -> tuple[list[Label], np.ndarray]:
    """Name the groups (integers ascending, others as they come) and number each column's."""
    unshrunk = set(covariates)
    names = list(dict.fromkeys(label for j, label in enumerate(labels) if j not in unshrunk))
    if not names:
        raise ValueError("Every column is a covariate; at least one must be left to shrink.")
    if all(isinstance(name, int) for name in names):
        names.sort()
    index = {name: i for i, name in enumerate(names)}
    return names, np.array([-1 if j in unshrunk else index[g] for j, g in enumerate(labels)])


def make_layout(labels: Sequence[Label], covariates: Sequence[int]) -> Layout:
    names, group_of_column = number_groups(labels, covariates)
    shrunk = np.flatnonzero(group_of_column >= 0)
    group = group_of_column[shrunk]
    sizes = np.bincount(group)
    return Layout(
        group_of_column=group_of_column,
        sizes=sizes,
        buckets=tuple(np.flatnonzero(sizes == size) for size in np.unique(sizes)),
        order=shrunk[np.lexsort((group, sizes[group]))],
        covariates=np.flatnonzero(group_of_column < 0),
        names=tuple(names),
    )
