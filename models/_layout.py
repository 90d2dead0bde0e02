"""A layout says which columns of X form each group, and sorts the groups by their size.

Groups of one size are stacked into a batch, so that work is vectorised over them. Columns and
groups therefore come in two orders:

- *Model order* is the user's order.
- In *solver order*, the batches run from the smallest size to the largest, and the columns of each
  group are adjacent. The covariates come last.

A *shrunk* column is one that belongs to a group, and so has the sparse prior. A *covariate* belongs
to no group, and has the intercept's wide prior.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ._arrays import Array, Blocks, namespace

type Label = int | str


class Layout(NamedTuple):
    """A layout places D columns in Q groups. Its indices all refer to model order."""

    group_of_column: np.ndarray  # (D,), with −1 for a covariate
    sizes: np.ndarray  # the number of columns in each group, (Q,)
    groups_by_size: tuple[np.ndarray, ...]  # for each size, the batch of groups that have it
    order: np.ndarray  # the shrunk columns, in solver order
    covariates: np.ndarray  # the columns that are not shrunk
    names: tuple[Label, ...]  # the name of each group

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """Return (the number of groups, their size) for each batch."""
        return tuple((len(groups), int(self.sizes[groups[0]])) for groups in self.groups_by_size)

    @property
    def column_slices(self) -> list[slice]:
        """Return the slice that holds each batch's columns, in solver order."""
        widths = [n_groups * size for n_groups, size in self.shapes]
        edges = np.cumsum([0, *widths]).tolist()
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]

    @property
    def group_order(self) -> np.ndarray:
        """Return the groups, in solver order."""
        return np.concatenate(self.groups_by_size)

    @property
    def column_order(self) -> np.ndarray:
        """Return all the columns, covariates included, in solver order."""
        return np.concatenate([self.order, self.covariates])

    @property
    def shrunk_order(self) -> np.ndarray:
        """Return ``order`` for a matrix such as Z, which has no columns for the covariates."""
        return np.searchsorted(np.sort(self.order), self.order)


def in_model_order(values: Array, order: np.ndarray) -> Array:
    """Put the last axis back from solver order into model order, given one of a layout's orders."""
    return values[..., np.argsort(order)]


def scaled_roots(layout: Layout, variances: Array, roots: Blocks | None = None) -> Blocks:
    """Return the Cholesky factor of v_i·Ω_i for each group i.

    ``variances`` has an entry for each shrunk column, in solver order, and the columns of group i
    all have the same entry v_i. ``roots`` holds the Cholesky factors of the Ω_i, by default I.
    """
    blocks = []
    sizes = [size for _, size in layout.shapes]
    for batch, (columns, size) in enumerate(zip(layout.column_slices, sizes, strict=True)):
        group_stds = variances[columns][::size, None, None] ** 0.5
        root = roots[batch] if roots else np.eye(size)
        blocks.append(group_stds * root)
    return tuple(blocks)


def group_scale(
    layout: Layout, gamma: Array, group_covariances: Mapping[int, Array], task_variance: Array
) -> Array:
    """Compute the prior variance of one weight in each group, (..., Q), in model order.

        scale_i = (tr Σ/P) (tr Ω_i/D_i) / γ_i

    The data identify this product, but not its three factors. ``task_variance`` is tr Σ/P.
    ``group_covariances`` maps a group size to its Ω_i, (..., groups, D_i, D_i). Groups of a size
    that it lacks have Ω_i = I.
    """
    xp = namespace(gamma)
    mean_diagonals = []
    for n_groups, size in layout.shapes:
        if size in group_covariances:
            mean_diagonals.append(xp.einsum("...aa", group_covariances[size]) / size)
        else:
            mean_diagonals.append(xp.ones((*gamma.shape[:-1], n_groups)))
    group_variances = in_model_order(xp.concatenate(mean_diagonals, axis=-1), layout.group_order)
    return task_variance[..., None] * group_variances / gamma


def resolve_groups(
    groups: Sequence[Label] | None,
    covariates: Sequence[Label] | None,
    columns: Sequence[Label],
    column_of_feature: np.ndarray,
    is_fitted: bool = False,
) -> tuple[list[Label], list[int]]:
    """Return each feature's group label, and the positions of the features that are covariates.

    An input column of categories is expanded into several features, and ``column_of_feature`` says
    which of the input ``columns`` each feature came from.

    A user's ``groups``, and the positions in ``covariates``, count input columns. Those of a fitted
    model count features. The length of ``groups`` usually shows which is meant. If there are as
    many columns as features, ``is_fitted`` decides.
    """
    labels = columns if groups is None else groups
    has_label_per_column = len(labels) == len(columns)
    has_label_per_feature = len(labels) == len(column_of_feature)
    if has_label_per_feature and (is_fitted or not has_label_per_column):
        position_of_feature = np.arange(len(labels))
    elif has_label_per_column:
        position_of_feature = column_of_feature
    else:
        raise ValueError(f"groups has {len(labels)} labels, but X has {len(columns)} columns.")

    is_covariate = np.zeros(len(column_of_feature), bool)
    for covariate in covariates or ():
        if covariate in columns:
            is_covariate |= column_of_feature == columns.index(covariate)
        elif covariate in range(len(labels)):
            is_covariate |= position_of_feature == covariate
        elif str(covariate) in columns:  # A frame's column can be named by a number.
            is_covariate |= column_of_feature == columns.index(str(covariate))
        else:
            raise ValueError(
                f"Covariate {covariate!r} is neither the name nor the position of a column of X."
            )
    feature_labels = [labels[position] for position in position_of_feature.tolist()]
    return feature_labels, np.flatnonzero(is_covariate).tolist()


def number_groups(
    labels: Sequence[Label], covariates: Sequence[int]
) -> tuple[list[Label], np.ndarray]:
    """Return the names of the groups, and the index of each column's group (−1 for a covariate).

    The names are sorted if all are integers. Otherwise they keep the order in which they appear.
    """
    covariate_columns = set(covariates)
    shrunk_labels = (
        label for column, label in enumerate(labels) if column not in covariate_columns
    )
    names = list(dict.fromkeys(shrunk_labels))
    if not names:
        raise ValueError(
            "Every column is a covariate. Leave one to shrink, or declare a random effect."
        )
    if all(isinstance(name, int) for name in names):
        names.sort()
    group_of_name = {name: group for group, name in enumerate(names)}
    group_of_column = [
        -1 if column in covariate_columns else group_of_name[label]
        for column, label in enumerate(labels)
    ]
    return names, np.array(group_of_column)


def make_layout(labels: Sequence[Label], covariates: Sequence[int]) -> Layout:
    """Build the layout from each column's group label, and the positions of the covariates."""
    names, group_of_column = number_groups(labels, covariates)
    shrunk_columns = np.flatnonzero(group_of_column >= 0)
    group_of_shrunk = group_of_column[shrunk_columns]
    sizes = np.bincount(group_of_shrunk)
    by_size_then_group = np.lexsort((group_of_shrunk, sizes[group_of_shrunk]))
    return Layout(
        group_of_column=group_of_column,
        sizes=sizes,
        groups_by_size=tuple(np.flatnonzero(sizes == size) for size in np.unique(sizes)),
        order=shrunk_columns[by_size_then_group],
        covariates=np.flatnonzero(group_of_column < 0),
        names=tuple(names),
    )
