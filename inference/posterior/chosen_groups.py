"""This module locates some chosen groups, so that drawing them need not cost a draw of all."""

from typing import NamedTuple

import numpy as np

from ...models._layout import Layout, make_layout
from ..data.preprocessing import Preprocessing


def group_sizes(preprocessing: Preprocessing) -> np.ndarray:
    """Give the number of features in each group, (Q,)."""
    group_of_feature = preprocessing.group_of_feature
    return np.bincount(group_of_feature[group_of_feature >= 0])


def solver_order(preprocessing: Preprocessing) -> np.ndarray:
    """Give the groups in solver order, which is by size."""
    return np.argsort(group_sizes(preprocessing), kind="stable")


class ChosenGroups(NamedTuple):
    """These are G of a fit's Q groups, which have C columns."""

    groups: np.ndarray  # in model order, increasing, (G,)
    layout: Layout  # of these groups alone
    positions: np.ndarray  # of these groups in the solver order of all, increasing, (G,)
    batches: dict[int, np.ndarray]  # for each batch that has any, their positions within it
    columns: np.ndarray  # their internal columns, increasing, (C,)
    group_of_column: np.ndarray  # the index into ``groups`` for each of those columns, (C,)
    is_all: bool

    @classmethod
    def of(cls, preprocessing: Preprocessing, groups: np.ndarray) -> "ChosenGroups":
        """Locate these groups, which must be distinct and increasing."""
        sizes = group_sizes(preprocessing)
        # A covariate has the group −1, and so reads the last entry, which stays False.
        is_chosen = np.zeros(len(sizes) + 1, bool)
        is_chosen[groups] = True
        group_of_feature = preprocessing.group_of_feature
        group_of_column = group_of_feature[preprocessing.column_order]
        columns = np.flatnonzero(is_chosen[group_of_column])

        chosen_by_batch = [is_chosen[:-1][sizes == size] for size in np.unique(sizes)]
        return cls(
            groups=groups,
            layout=make_layout(group_of_feature[is_chosen[group_of_feature]].tolist(), []),
            positions=np.flatnonzero(np.concatenate(chosen_by_batch)),
            batches={
                batch: np.flatnonzero(in_batch)
                for batch, in_batch in enumerate(chosen_by_batch)
                if in_batch.any()
            },
            columns=columns,
            group_of_column=groups.searchsorted(group_of_column[columns]),
            is_all=len(groups) == len(sizes),
        )
