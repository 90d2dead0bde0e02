"""Learning the encoding of the user's tables, in memory or on Dask."""

from typing import NamedTuple

import numpy as np

from .._helpers import require_memory
from .encoding import Encoding, Kinds
from .rows import Chunk, Rows, encode_chunk, local_rows
from .tables import Table, as_table, count_tasks, is_dask


class Opened(NamedTuple):
    encoding: Encoding
    rows: Rows[Chunk]
    whole: Chunk | None  # all the rows at once, if they are in memory


def _check_size(encoding: Encoding, n_rows: float) -> None:
    n_features, n_tasks = len(encoding.column_of_feature), len(encoding.tasks)
    require_memory(
        8 * n_features * (min(n_rows, n_features) + 2 * n_tasks + 100) + 12 * n_tasks**2,
        f"A fit with {n_features:,} features and {n_tasks:,} tasks",
        "Use fewer features, categories or tasks.",
    )


def open_rows(X: Table, Y: Table, sample_weight: Table, kinds: Kinds, impute: bool) -> Opened:
    if is_dask(X) and Y is not None:
        from .partitions import open_partitions  # Dask is an extra

        encoding, rows = open_partitions(X, Y, sample_weight, kinds, impute)
        _check_size(encoding, np.inf)
        return Opened(encoding, rows, whole=None)
    X, Y = as_table(X, "X"), None if Y is None else as_table(Y, "Y")
    Y = np.asfortranarray(Y) if isinstance(Y, np.ndarray) and Y.ndim == 2 else Y  # read by column
    encoding = Encoding.learn(X, Y, kinds(count_tasks(Y)), impute)
    _check_size(encoding, X.shape[0])
    whole = encode_chunk(encoding, X, Y, sample_weight)
    return Opened(encoding, local_rows(whole), whole)
