"""This module opens the user's tables: it learns their encoding, and prepares passes over them."""

import functools
from typing import NamedTuple

import numpy as np

from ...models._model import Model
from ..memory import require_memory
from .blocks import Blocks
from .copies import count_chunk, count_partitions
from .encoding import Encoding
from .rows import Chunk, Rows, encode_chunk, expanded_chunk, local_rows
from .tables import Table, as_table, is_dask
from .trimming import trim_weights


class Opened(NamedTuple):
    """These are the encoded rows, in memory or on Dask, before they are summarised."""

    encoding: Encoding
    rows: Rows[Chunk]
    whole: Chunk | None  # all the rows at once, if they are in memory
    # Whether a missing feature gets its mean. Genetic variants do, as nearly every row lacks some.
    imputes_means: bool = False
    weight_factor: float = 1.0  # by which the given sample weights have been multiplied
    inputs: Rows[Chunk] | None = None  # the rows before the columns of the terms were added

    def with_copies_merged(self) -> "Opened":
        """Merge copied rows, and scale the weights so that they add up to the observations."""
        if self.whole is None:
            rows, factor = count_partitions(self.rows)
            return self._replace(rows=rows, weight_factor=factor)
        whole, factor = count_chunk(self.whole)
        return self._replace(rows=local_rows(whole), whole=whole, weight_factor=factor)

    def with_trimmed_weights(self, n_added_columns: int) -> tuple["Opened", list[str]]:
        """Trim the sample weights of rows in memory, if they are too unequal for a background.

        ``n_added_columns`` is about how many columns the terms will add to the features.
        """
        if self.whole is None or not len(self.whole.targets):
            return self, []
        n_features = self.encoding.n_user_features + n_added_columns
        weights, notices = trim_weights(
            self.whole.sample_weights,
            self.whole.targets,
            n_features,
            self.encoding.likelihoods.is_label,
        )
        if not notices:
            return self, []
        whole = self.whole._replace(sample_weights=weights)
        return self._replace(rows=local_rows(whole), whole=whole), notices

    def with_terms(self, encoding: Encoding) -> "Opened":
        """Add the columns and offsets of this encoding's terms to the rows."""
        if self.whole is None:
            _check_memory(encoding, n_rows=np.inf)
            whole = None
            rows = self.rows.map(functools.partial(expanded_chunk, encoding))
        else:
            _check_memory(encoding, n_rows=len(self.whole.targets))
            whole = expanded_chunk(encoding, self.whole)
            rows = local_rows(whole)
        return self._replace(encoding=encoding, rows=rows, whole=whole, inputs=self.rows)


def _check_memory(encoding: Encoding, n_rows: float) -> None:
    """Refuse a fit that would not fit in memory. Rows on Dask count as infinitely many."""
    n_features = len(encoding.column_of_feature)
    n_tasks = len(encoding.tasks)
    # These are rough counts of the arrays of each shape that a fit holds at once.
    design_values = 8 * n_features * min(n_rows, n_features)
    per_feature_values = n_features * (16 * n_tasks + 800)
    task_matrix_values = 12 * n_tasks**2
    require_memory(
        design_values + per_feature_values + task_matrix_values,
        f"A fit with {n_features:,} features and {n_tasks:,} tasks",
        "Use fewer features, categories or tasks.",
    )


def open_rows(model: Model, X: Table, Y: Table, sample_weight: Table, impute: bool) -> Opened:
    """Check and encode the user's tables. Categories get their indicators, but no term is added."""
    if is_dask(X) and Y is not None:
        from .partitions import open_partitions  # Dask is optional.

        encoding, rows = open_partitions(model, X, Y, sample_weight, impute)
        _check_memory(encoding, n_rows=np.inf)
        return Opened(encoding, rows, whole=None)

    imputes_means = isinstance(X, Blocks)
    X = as_table(X, "X")
    if Y is not None:
        Y = as_table(Y, "Y")
    if isinstance(Y, np.ndarray) and Y.ndim == 2:
        Y = np.asfortranarray(Y)  # It is read one column at a time.
    encoding = Encoding.learn(model, X, Y, impute)
    _check_memory(encoding, n_rows=X.shape[0])
    whole = encode_chunk(encoding, X, Y, sample_weight)
    return Opened(encoding, local_rows(whole), whole, imputes_means)
