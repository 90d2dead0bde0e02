"""This module makes the pass over the rows that EP and VI need in each iteration.

They need none if every target is an observed Gaussian. A pass calls a *kernel* on each *batch* of
rows, in internal coordinates, and adds up the results. ``is_wide`` says that the design is the rows
themselves, as it is when D > N.
"""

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

# JAX compiles a kernel for each length of batch, so lengths are rounded up to a multiple of this.
_LENGTH_MULTIPLE = 64
# A chunk that is cut into several batches uses this multiple instead, to need less padding.
_CUT_LENGTH_MULTIPLE = 8
# On a CPU, a batch for JAX has about this many targets. In a longer one, each call would wait for
# fresh memory for its twenty or so n×P arrays.
_CPU_BATCH_VALUES = 2**18
# However many tasks there are, such a batch may have this many rows.
_MIN_CPU_BATCH_ROWS = 256


class Batch(NamedTuple):
    """This holds some rows in internal coordinates."""

    features: Array  # (n, shrunk features)
    intercepts: Array  # the covariates and the constant, (n, covariates + 1)
    targets: Array  # (n, P), NaN where missing
    sample_weights: Array  # (n,)
    offsets: Array | None = None  # (n, P)
    level_squares: Array | None = None  # of the uncentred ``level_columns``, if there are any

    def _predictor_without_features(self, intercepts: Array) -> Array:
        predictor = self.intercepts @ intercepts.T
        return predictor if self.offsets is None else predictor + self.offsets

    def predictor(self, weights: Array, intercepts: Array) -> Array:
        """Compute the linear predictor f, n×P."""
        return self.features @ weights.T + self._predictor_without_features(intercepts)

    def fits(self, dual: Array, intercepts: Array, is_wide: bool) -> Array:
        """Compute the linear predictor f, n×P, from the ``dual`` of a ``Fits``.

        If the design is wide, the dual already holds the product of the weights and the features.
        """
        if not is_wide:
            return self.predictor(dual, intercepts)
        from_features = (dual / self.sample_weights**0.5).T
        return from_features + self._predictor_without_features(intercepts)

    def response(self, values: Array, is_wide: bool) -> Response:
        """Give these rows' part of the ``Response`` of an N×P array, from their n×P values."""
        xp = namespace(values)
        if xp is not np and not is_wide:
            # JAX would compute the values afresh for each product, so it gets a single product.
            columns = xp.hstack([self.features, self.intercepts]) * self.sample_weights[:, None]
            return Response(*xp.hsplit(values.T @ columns, [self.features.shape[1]]))

        weighted_values = values.T * self.sample_weights
        if is_wide:
            feature_response = values.T * xp.sqrt(self.sample_weights)
        else:
            feature_response = weighted_values @ self.features
        return Response(feature_response, weighted_values @ self.intercepts)


def _level_squares(preprocessing: Preprocessing, chunk: Chunk) -> np.ndarray | None:
    features = preprocessing.column_order[preprocessing.level_columns]
    return dense_floats(chunk.features[:, features]) ** 2 if len(features) else None


def internal_batch(preprocessing: Preprocessing, chunk: Chunk) -> Batch:
    """Put some encoded rows into internal coordinates."""
    columns = preprocessing.internal_features(chunk.features)
    n_shrunk = np.count_nonzero(preprocessing.group_of_feature >= 0)
    return Batch(
        features=columns[:, :n_shrunk],
        intercepts=columns[:, n_shrunk:],
        targets=preprocessing.internal_targets(chunk.targets),
        sample_weights=chunk.sample_weights,
        offsets=preprocessing.internal_offsets(chunk.offsets),
        level_squares=_level_squares(preprocessing, chunk),
    )


def _compiled_length(n_rows: int, n_tasks: int) -> int:
    """Choose the length of the batches into which a chunk of this size is cut for JAX."""
    max_length = (
        n_rows if backends.has_gpu() else max(_MIN_CPU_BATCH_ROWS, _CPU_BATCH_VALUES // n_tasks)
    )
    n_batches = math.ceil(n_rows / max_length)
    multiple = _LENGTH_MULTIPLE if n_batches == 1 else _CUT_LENGTH_MULTIPLE
    return multiple * math.ceil(n_rows / n_batches / multiple)


def _padded(batch: Batch, n_rows: int) -> Batch:
    """Lengthen a batch to ``n_rows``, with rows that have no targets and no sample weight."""
    padding = [(0, n_rows - len(batch.targets)), (0, 0)]
    padded = map_arrays(lambda array: np.pad(array, padding[: array.ndim]), batch)
    return padded._replace(targets=np.pad(batch.targets, padding, constant_values=np.nan))


def _make_batches(preprocessing: Preprocessing, backend: Backend, chunk: Chunk) -> list[Batch]:
    """Turn a chunk into one batch for NumPy, or into batches of equal length for JAX."""
    batch = internal_batch(preprocessing, chunk)
    if not backend.is_compiled:
        return [batch]

    n_rows = max(len(batch.targets), 1)
    length = _compiled_length(n_rows, len(preprocessing.fitted))
    starts = range(0, n_rows, length)
    padded = _padded(batch, len(starts) * length)
    batches = []
    for start in starts:
        take_rows = operator.itemgetter(slice(start, start + length))
        batches.append(backend.put(map_arrays(take_rows, padded)))
    return batches


def _whole_batch(problem: Problem, whole: Chunk) -> Batch:
    """Put all the rows of a wide design in one batch, since a response has a column for each row.

    The batch's features are the design itself, and not a copy, unless the rows have sample weights.
    """
    preprocessing = problem.preprocessing
    features = problem.data.design.matrix
    if (whole.sample_weights != 1).any():
        features = features / np.sqrt(whole.sample_weights)[:, None]
    n_rows, n_shrunk = features.shape

    covariates = problem.layout.covariates
    centered = dense_floats(whole.features[:, covariates]) - preprocessing.x_mean[covariates]
    standardized = centered * preprocessing.x_factor[covariates]
    internal_covariates = standardized @ preprocessing.feature_map[covariates][:, n_shrunk:]
    return Batch(
        features=features,
        intercepts=np.column_stack([internal_covariates, np.ones(n_rows)]),
        targets=preprocessing.internal_targets(whole.targets),
        sample_weights=whole.sample_weights,
        offsets=preprocessing.internal_offsets(whole.offsets),
        level_squares=_level_squares(preprocessing, whole),
    )


class _KernelCall(NamedTuple):
    """This holds a kernel and the arguments that are the same for every batch.

    It is sent to Dask's workers. The kernel travels by name, so each process compiles it once.
    """

    backend: Backend
    kernel: Callable[..., Any]
    arrays: tuple[object, ...]
    static: dict[str, object]  # the keyword arguments, for whose values the kernel is compiled

    def run(self, *batch_arguments: object) -> Any:
        """Call the kernel, with these arguments before the shared ones."""
        compiled = self.backend.compile(self.kernel, *self.static)
        return compiled(*batch_arguments, *self.arrays, **self.static)


def _sum_over(backend: Backend, function: Callable[[Batch], Any], batches: list[Batch]) -> Any:
    """Add up a function's results on some batches, as NumPy arrays.

    JAX's arrays would be unpickled as float32. Waiting for each result also keeps streamed batches
    from piling up in JAX's queue.
    """
    # A missing target is NaN, which the kernels mask after they have computed with it.
    with backend.float64(), np.errstate(invalid="ignore"):
        return functools.reduce(add, (to_host(function(batch)) for batch in batches))


def _run_with_state(
    call: _KernelCall,
    start: Callable[[Batch], Any],
    states: collections.deque[Any] | None,
    batch: Batch,
    *,
    starts_afresh: bool,
) -> Any:
    """Run a kernel with the state at the front of the queue, and put its next state at the back."""
    state = start(batch) if states is None or starts_afresh else states.popleft()
    sums, next_state = call.run(batch, state)
    if states is not None:
        states.append(next_state)
    return sums


class Batches(NamedTuple):
    """This stands for all the rows of a problem, ready for passes on one backend."""

    rows: Rows[list[Batch]]
    backend: Backend
    is_wide: bool

    def sum[T](self, kernel: Callable[..., T], *arrays: object, **static: object) -> T:
        """Add up ``kernel(batch, *arrays, is_wide=is_wide, **static)`` over the batches."""
        return self._make_pass(self._kernel_call(kernel, arrays, static).run)

    def sum_with_states[T, S](
        self,
        kernel: Callable[..., tuple[T, S]],
        start: Callable[[Batch], S],
        states: collections.deque[S] | None,
        *arrays: object,
        **static: object,
    ) -> T:
        """Do as ``sum`` does, for a kernel that keeps a state for each batch between passes.

        The kernel takes the state after the batch, and returns its sums and the next state. Rows in
        this process can keep their states in the queue ``states``. If that is empty or None, each
        batch begins from ``start(batch)``.
        """
        call = self._kernel_call(kernel, arrays, static)
        run = functools.partial(_run_with_state, call, start, states, starts_afresh=not states)
        return self._make_pass(run)

    def _kernel_call(
        self, kernel: Callable[..., Any], arrays: tuple[object, ...], static: dict[str, object]
    ) -> _KernelCall:
        if not self.rows.is_local:
            arrays = to_host(arrays)
        return _KernelCall(self.backend, kernel, arrays, static | {"is_wide": self.is_wide})

    def _make_pass(self, function: Callable[[Batch], Any]) -> Any:
        return self.rows.reduce(functools.partial(_sum_over, self.backend, function), add)


def open_batches(problem: Problem, backend: Backend) -> Batches:
    """Prepare the rows of a problem for passes on this backend."""
    source = problem.source
    if isinstance(problem.data.design, RowDesign):
        assert source.whole is not None
        batch = backend.put(_whole_batch(problem, source.whole))
        rows = LocalRows(lambda: iter([[batch]]), caches_pieces=True)
        return Batches(rows, backend, is_wide=True)
    assert source.rows is not None
    make_batches = functools.partial(_make_batches, problem.preprocessing, backend)
    return Batches(source.rows.map(make_batches), backend, is_wide=False)
