"""Learning the encoding of the user's tables, in memory or on Dask."""

import functools
from typing import NamedTuple

import numpy as np

from ...models._model import Model
from ..memory import require_memory
from .blocks import Blocks
from .copies import count_chunk, scale_weights, weight_factor
from .encoding import Encoding
from .rows import Chunk, Rows, encode_chunk, expanded_chunk, local_rows
from .tables import Table, as_table, is_dask


class Opened(NamedTuple):
    encoding: Encoding
    rows: Rows[Chunk]
    whole: Chunk | None  # all the rows at once, if they are in memory
    takes_means: bool = False  # for missing values, as variants do: nearly every row lacks some
    weight_factor: float = 1.0  # by which the given sample weights have been multiplied
    inputs: Rows[Chunk] | None = None  # the rows as they were before they were expanded

    def counted(self) -> "Opened":
        """Merge copied rows, and scale the weights so that they add up to the observations."""
        if self.whole is None:
            factor = weight_factor(self.rows)
            return self._replace(rows=scale_weights(self.rows, factor), weight_factor=factor)
        whole, factor = count_chunk(self.whole)
        return self._replace(rows=local_rows(whole), whole=whole, weight_factor=factor)

    def expanded(self, encoding: Encoding) -> "Opened":
        """With the columns of this encoding's terms."""
        _check_size(encoding, np.inf if self.whole is None else len(self.whole.targets))
        if self.whole is None:
            whole, rows = None, self.rows.map(functools.partial(expanded_chunk, encoding))
        else:
            whole = expanded_chunk(encoding, self.whole)
            rows = local_rows(whole)
        return self._replace(encoding=encoding, rows=rows, whole=whole, inputs=self.rows)


def _check_size(encoding: Encoding, n_rows: float) -> None:
    n_features, n_tasks = len(encoding.column_of_feature), len(encoding.tasks)
    require_memory(
        8 * n_features * (min(n_rows, n_features) + 2 * n_tasks + 100) + 12 * n_tasks**2,
        f"A fit with {n_features:,} features and {n_tasks:,} tasks",
        "Use fewer features, categories or tasks.",
    )


def open_rows(model: Model, X: Table, Y: Table, sample_weight: Table, impute: bool) -> Opened:
    """Before any term but the categories."""
    if is_dask(X) and Y is not None:
        from .partitions import open_partitions  # Dask is an extra

        encoding, rows = open_partitions(model, X, Y, sample_weight, impute)
        _check_size(encoding, np.inf)
        return Opened(encoding, rows, whole=None)
    takes_means = isinstance(X, Blocks)
    X, Y = as_table(X, "X"), None if Y is None else as_table(Y, "Y")
    Y = np.asfortranarray(Y) if isinstance(Y, np.ndarray) and Y.ndim == 2 else Y  # read by column
    encoding = Encoding.learn(model, X, Y, impute)
    _check_size(encoding, X.shape[0])
    whole = encode_chunk(encoding, X, Y, sample_weight)
    return Opened(encoding, local_rows(whole), whole, takes_means)
