"""From the user's tables to all that the screened ascent knows of the features."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ....models._layout import resolve_groups
from ....models._model import Model, likelihoods_of
from ...checks import listed
from ...data.blocks import Blocks, EncodedBlocks
from ...data.copies import count_rows, counting_notices
from ...data.encoding import Encoding
from ...data.rows import checked_weights, paired_targets
from ...data.tables import Table, count_tasks, is_frame
from ...memory import require_memory
from ...numerics.backend import JAX, NUMPY, Backend, map_arrays, repays_gpu
from ...refusals import Options
from .passes import Moments, Rows, axes_of, moments_of, survey

MOST_IN_SET = 8000


class Wide(NamedTuple):
    model: Model
    backend: Backend
    encoding: Encoding
    X: EncodedBlocks
    targets: np.ndarray  # on the working scale
    rows: Rows
    covariates: np.ndarray  # their features
    moments: Moments  # with a scaled to a mean of 1
    spectrum: np.ndarray  # s
    vectors: np.ndarray  # U, N×r
    notices: list[str]

    @property
    def can_act(self) -> np.ndarray:
        """The features that vary, beyond what the covariates explain."""
        return self.moments.squares > 1e-3 * self.moments.columns.total

    def filled(self, features: np.ndarray) -> np.ndarray:
        """Their columns, with the missing values at their means."""
        values = self.X.take(features)
        return np.where(np.isnan(values), self.moments.columns.mean[features], values)


def _encoded(model: Model, X: Table, Y: Table, impute: bool) -> tuple[Encoding, EncodedBlocks]:
    if not isinstance(X, Blocks):
        heading = X.iloc[:0] if is_frame(X) else np.empty((0, X.shape[1]))
        matrix = X.to_numpy() if is_frame(X) else sparse.csc_array(X) if sparse.issparse(X) else X
        blocks = EncodedBlocks(matrix, np.zeros((X.shape[0], 0)))
        return Encoding.learn(model, heading, Y, impute), blocks
    levels = Encoding.learn(model, X.frame, Y, impute).levels if X.frame.shape[1] else ()
    encoding = Encoding(
        columns=tuple(X.columns),
        columns_named=True,
        levels=(None,) * len(X.names) + levels,
        impute=impute,
        **Encoding.fields_of(Y, likelihoods_of(model, count_tasks(Y))),
    )
    return encoding, encoding.encode_blocks(X)


def _check_values(encoding: Encoding, moments: Moments) -> list[str]:
    """Returns a notice of the missing values."""
    columns, n_missing = moments.columns, moments.n_missing
    for j in np.flatnonzero(~np.isfinite(columns.high - columns.low + columns.squares))[:1]:
        raise ValueError(
            f"Column {encoding.features[j]!r} of X holds infinity, or values too large."
        )
    if not n_missing.any():
        return []
    names = listed(encoding.features[j] for j in np.flatnonzero(n_missing))
    if not encoding.impute:
        raise ValueError(f"Column {names} of X holds NaN (a missing value). Fit with impute=True.")
    return [f"{n_missing.sum():,} missing feature values got their columns' means, in {names}."]


def _read(
    model: Model,
    X: Table,
    Y: Table,
    sample_weight: Table,
    impute: bool,
    backend: Backend,
    progress: bool,
) -> Wide:
    encoding, blocks = _encoded(model, X, Y, impute)
    (n_rows, n_features), n_tasks = blocks.shape, len(encoding.tasks)
    require_memory(
        2.5 * n_rows**2
        + 6 * n_rows * min(MOST_IN_SET, n_features)
        + n_features * (12 * n_tasks + 60),
        f"A fit with {n_rows:,} rows, {n_features:,} features and {n_tasks:,} tasks",
        "Use fewer rows: the memory grows with their square.",
    )
    targets = encoding.working_targets(paired_targets(encoding, X, Y, n_rows))
    counts = checked_weights(X, sample_weight, n_rows)
    if not (is_kept := counts > 0).all():
        blocks, targets, counts = blocks.take_rows(is_kept), targets[is_kept], counts[is_kept]
    kept, counts, factor = count_rows(blocks, targets, counts)
    if len(kept) < len(targets):
        blocks, targets = blocks.take_rows(np.isin(np.arange(len(targets)), kept)), targets[kept]
    n_rows = len(kept)
    own = resolve_groups(None, model.covariates, encoding.columns, encoding.column_of_feature)[1]
    covariates = np.array(own, int)
    moments_of(known := blocks.take(covariates), Rows(counts, np.zeros((n_rows, 0))))
    vectors, values, _ = np.linalg.svd(np.nan_to_num(known), full_matrices=False)
    rows = Rows(counts, vectors[:, values > 1e-5 * values.max(initial=0)])
    with np.errstate(invalid="ignore", over="ignore"):  # an infinite value is refused below
        parts, kernel = survey(blocks, rows, backend, progress)
        parts.append(moments_of(blocks.further.copy(), rows))
    moments = map_arrays(lambda *each: np.concatenate(each, axis=-1), *parts)
    notices = _check_values(encoding, moments) + counting_notices(factor, counts.sum())
    spectrum, vectors = axes_of(kernel, 1 + rows.covariates.shape[1], backend)
    spectrum /= moments.weights.mean()
    moments = moments._replace(weights=moments.weights / moments.weights.mean())
    return Wide(
        model,
        backend,
        encoding,
        blocks,
        targets,
        rows,
        covariates,
        moments,
        spectrum,
        vectors,
        notices,
    )


def read_column_blocks(
    model: Model, X: Table, Y: Table, sample_weight: Table, impute: bool, options: Options
) -> Wide:
    """Read the features some columns at a time, and keep what screening needs to know of them."""
    backend_name = options["backend"]
    uses_jax = backend_name == "jax" or (backend_name == "auto" and repays_gpu(*X.shape))
    backend = JAX if uses_jax else NUMPY
    with NUMPY.running(X.shape[0]):
        return _read(model, X, Y, sample_weight, impute, backend, options["progress"])
