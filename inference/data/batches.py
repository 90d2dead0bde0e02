"""The pass over rows that VI and EP make in each iteration, unless the problem is complete."""

import collections
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...models._arrays import Array, namespace
from ..numerics import backend as backends
from ..numerics.backend import Backend, add, map_arrays, to_host
from ..numerics.design import RowDesign
from .preprocessing import Preprocessing
from .problem import Problem
from .regression import Response
from .rows import Chunk, LocalRows, Rows
from .tables import dense_floats

_COMPILED_MULTIPLE, _SHORT_MULTIPLE = 64, 8
_SHORT_ROWS, _SHORT_CELLS = 256, 2**18


class Batch(NamedTuple):
    """Rows in internal coordinates."""

    features: Array  # (n, D_shrunk)
    intercepts: Array  # (n, covariates + 1)
    targets: Array  # (n, P), NaN where missing
    sample_weights: Array  # (n,)
    offsets: Array | None = None  # (n, P)

    def _from_intercepts(self, intercepts: Array) -> Array:
        found = self.intercepts @ intercepts.T
        return found if self.offsets is None else found + self.offsets

    def predictor(self, weights: Array, intercepts: Array) -> Array:
        """f, n×P."""
        return self.features @ weights.T + self._from_intercepts(intercepts)

    def fits(self, dual: Array, intercepts: Array, is_wide: bool) -> Array:
        """The same from the weights' dual, which when D > N has done the product already."""
        if not is_wide:
            return self.predictor(dual, intercepts)
        return (dual / self.sample_weights**0.5).T + self._from_intercepts(intercepts)

    def response(self, cells: Array, is_wide: bool) -> Response:
        """These rows' part of the response of an N×P array."""
        xp, sample_weights = namespace(cells), self.sample_weights
        if xp is not np and not is_wide:  # for a product of its own, JAX makes the cells again
            rows = xp.hstack([self.features, self.intercepts]) * sample_weights[:, None]
            return Response(*xp.hsplit(cells.T @ rows, [self.features.shape[1]]))
        counted = cells.T * sample_weights
        of_features = cells.T * xp.sqrt(sample_weights) if is_wide else counted @ self.features
        return Response(of_features, counted @ self.intercepts)


def internal_batch(record: Preprocessing, chunk: Chunk) -> Batch:
    internal = record.internal_features(chunk.features)
    n_shrunk = np.count_nonzero(record.group_of_feature >= 0)
    return Batch(
        features=internal[:, :n_shrunk],
        intercepts=internal[:, n_shrunk:],
        targets=record.internal_targets(chunk.targets),
        sample_weights=chunk.sample_weights,
        offsets=record.internal_offsets(chunk.offsets),
    )


def _compiled_length(n_rows: int, n_tasks: int) -> int:
    """A round number of rows, so that few shapes are compiled. On a CPU it is also short, or each
    call would wait for fresh memory for its twenty or so n×P arrays.
    """
    most = n_rows if backends.has_gpu() else max(_SHORT_ROWS, _SHORT_CELLS // n_tasks)
    n_pieces = math.ceil(n_rows / most)
    multiple = _COMPILED_MULTIPLE if n_pieces == 1 else _SHORT_MULTIPLE
    return multiple * math.ceil(n_rows / n_pieces / multiple)


def _make_batches(record: Preprocessing, backend: Backend, chunk: Chunk) -> list[Batch]:
    """JAX's are padded with rows of sample weight zero."""
    batch = internal_batch(record, chunk)
    if not backend.is_compiled:
        return [batch]
    n_rows = max(len(batch.targets), 1)
    length = _compiled_length(n_rows, len(record.fitted))
    padding = [(0, -n_rows % length + n_rows - len(batch.targets)), (0, 0)]
    padded = map_arrays(lambda part: np.pad(part, padding[: part.ndim]), batch)
    padded = padded._replace(targets=np.pad(batch.targets, padding, constant_values=np.nan))
    pieces = (slice(start, start + length) for start in range(0, n_rows, length))
    return [backend.put(map_arrays(operator.itemgetter(rows), padded)) for rows in pieces]


def _whole_batch(problem: Problem, whole: Chunk) -> Batch:
    """When D > N a response has a column per row, so all rows make one batch. Its features are
    the design itself, unless the rows have sample weights.
    """
    record, covariates = problem.preprocessing, problem.layout.covariates
    features, sample_weights = problem.data.design.matrix, whole.sample_weights
    if (sample_weights != 1).any():
        features = features / np.sqrt(sample_weights)[:, None]
    centred = dense_floats(whole.features[:, covariates]) - record.x_mean[covariates]
    to_internal = record.feature_map[covariates][:, features.shape[1] :]
    intercepts = [centred * record.x_factor[covariates] @ to_internal, np.ones(len(features))]
    return Batch(
        features,
        np.column_stack(intercepts),
        record.internal_targets(whole.targets),
        sample_weights,
        record.internal_offsets(whole.offsets),
    )


def _run_kernel[T](
    backend: Backend,
    kernel: Callable[..., T],
    arrays: tuple[object, ...],
    static: dict[str, object],
    batches: list[Batch],
) -> T:
    """A kernel travels to a worker by name, so that each process compiles it once.

    Only NumPy arrays come back: JAX's would be unpickled as float32, and waiting for them keeps
    streamed batches from piling up in JAX's queue.
    """
    with backend.float64(), np.errstate(invalid="ignore"):  # the NaN of a missing value is masked
        compiled = backend.compile(kernel, *static)
        return functools.reduce(add, (to_host(compiled(b, *arrays, **static)) for b in batches))


def _run_with_state(
    backend: Backend,
    kernel: Callable[..., tuple[Any, Any]],
    start: Callable[[Batch], Any],
    arrays: tuple[object, ...],
    static: dict[str, object],
    states: collections.deque[Any] | None,
    is_first: bool,
    batches: list[Batch],
) -> Any:
    def run(batch: Batch) -> Any:
        state = start(batch) if states is None or is_first else states.popleft()
        sums, state = backend.compile(kernel, *static)(batch, state, *arrays, **static)
        if states is not None:
            states.append(state)
        return to_host(sums)

    with backend.float64(), np.errstate(invalid="ignore"):
        return functools.reduce(add, map(run, batches))


class Batches(NamedTuple):
    rows: Rows[list[Batch]]
    backend: Backend
    is_wide: bool

    def sum[T](self, kernel: Callable[..., T], *arrays: object, **static: object) -> T:
        """Add up ``kernel(batch, *arrays, is_wide, **static)``."""
        arrays = arrays if self.rows.is_local else to_host(arrays)
        static = static | {"is_wide": self.is_wide}
        work = functools.partial(_run_kernel, self.backend, kernel, arrays, static)
        return self.rows.reduce(work, add)

    def sum_with_states[T, S](
        self,
        kernel: Callable[..., tuple[T, S]],
        start: Callable[[Batch], S],
        states: collections.deque[S] | None,
        *arrays: object,
        **static: object,
    ) -> T:
        """Likewise for a kernel that takes a batch's state after it, and returns the next too.

        Rows in this process can keep theirs in ``states``. Without any, they ``start`` afresh.
        """
        arrays = arrays if self.rows.is_local else to_host(arrays)
        given = arrays, static | {"is_wide": self.is_wide}, states, not states
        return self.rows.reduce(
            functools.partial(_run_with_state, self.backend, kernel, start, *given), add
        )


def open_batches(problem: Problem, backend: Backend) -> Batches:
    rows, whole = problem.source.rows, problem.source.whole
    if isinstance(problem.data.design, RowDesign):
        assert whole is not None
        batch = backend.put(_whole_batch(problem, whole))
        return Batches(LocalRows(lambda: iter([[batch]]), is_small=True), backend, is_wide=True)
    assert rows is not None
    make = functools.partial(_make_batches, problem.preprocessing, backend)
    return Batches(rows.map(make), backend, is_wide=False)
