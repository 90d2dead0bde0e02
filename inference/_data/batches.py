"""The pass over rows that VI and EP make in each iteration, unless the problem is complete."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, namespace
from .._numerics.backend import Backend, add, map_arrays, to_host
from .._numerics.design import RowDesign
from .preprocessing import Preprocessing
from .problem import Problem
from .regression import Response
from .rows import Chunk, LocalRows, Rows

_COMPILED_MULTIPLE = 64


class Batch(NamedTuple):
    """Rows in internal coordinates."""

    features: Array  # (n, D_shrunk)
    offsets: Array  # (n, covariates + 1)
    targets: Array  # (n, P), NaN where missing
    frequencies: Array  # (n,)

    def predictor(self, weights: Array, offsets: Array) -> Array:
        """f, n×P."""
        return self.features @ weights.T + self.offsets @ offsets.T

    def response(self, cells: Array, is_wide: bool) -> Response:
        """These rows' part of the response of an N×P array."""
        counted = cells.T * self.frequencies
        if is_wide:
            of_features = cells.T * namespace(cells).sqrt(self.frequencies)
        else:
            of_features = counted @ self.features
        return Response(of_features, counted @ self.offsets)


def internal_batch(record: Preprocessing, chunk: Chunk) -> Batch:
    internal = record.internal_features(chunk.features)
    n_shrunk = np.count_nonzero(record.group_of_feature >= 0)
    return Batch(
        features=internal[:, :n_shrunk],
        offsets=internal[:, n_shrunk:],
        targets=record.internal_targets(chunk.targets),
        frequencies=chunk.frequencies,
    )


def _make_batch(record: Preprocessing, backend: Backend, multiple: int, chunk: Chunk) -> Batch:
    """Pad with rows of frequency zero to a multiple of a size, so that few shapes are compiled."""
    batch = internal_batch(record, chunk)
    padding = [(0, -len(batch.targets) % multiple), (0, 0)]
    padded = map_arrays(lambda part: np.pad(part, padding[: part.ndim]), batch)
    return backend.put(
        padded._replace(targets=np.pad(batch.targets, padding, constant_values=np.nan))
    )


def _run_kernel[T](
    backend: Backend,
    kernel: Callable[..., T],
    arrays: tuple[object, ...],
    static: dict[str, object],
    batch: Batch,
) -> T:
    """A kernel travels to a worker by name, so that each process compiles it once.

    Only NumPy arrays come back: JAX's would be unpickled as float32, and waiting for them keeps
    streamed batches from piling up in JAX's queue.
    """
    with backend.float64(), np.errstate(invalid="ignore"):  # the NaN of a gap is masked
        return to_host(backend.compile(kernel, *static)(batch, *arrays, **static))


class Batches(NamedTuple):
    rows: Rows[Batch]
    backend: Backend
    is_wide: bool

    def sum[T](self, kernel: Callable[..., T], *arrays: object, **static: object) -> T:
        """Add up ``kernel(batch, *arrays, is_wide, **static)``. No state stays with the rows."""
        arrays = arrays if self.rows.is_local else to_host(arrays)
        static = static | {"is_wide": self.is_wide}
        work = functools.partial(_run_kernel, self.backend, kernel, arrays, static)
        return self.rows.reduce(work, add)


def open_batches(problem: Problem, backend: Backend) -> Batches:
    rows, whole = problem.source.rows, problem.source.whole
    assert rows is not None
    is_wide = isinstance(problem.data.design, RowDesign)
    if is_wide:  # such a response has a column per row, so the rows are neither split nor padded
        assert whole is not None
        rows = LocalRows(lambda: iter([whole]), is_small=True)
    multiple = _COMPILED_MULTIPLE if backend.is_compiled and not is_wide else 1
    make = functools.partial(_make_batch, problem.preprocessing, backend, multiple)
    return Batches(rows.map(make), backend, is_wide)
