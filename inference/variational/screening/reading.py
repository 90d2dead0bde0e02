"""This module reads the user's tables, and keeps all that screening needs to know of them."""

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
from ...data.trimming import trim_weights
from ...memory import require_memory
from ...numerics.backend import JAX, NUMPY, Backend, map_arrays, repays_gpu
from ...refusals import Options
from .passes import (
    FeatureMoments,
    RowAdjustment,
    decompose_kernel,
    kernel_and_moments,
    standardize_in_place,
)

# The working set is held in memory, and so has at most this many features.
MAX_WORKING_SET_SIZE = 8000
# A feature can have an effect only if the covariates leave more than this proportion of its
# variance.
_MIN_UNEXPLAINED_PROPORTION = 1e-3
# The covariates count as collinear in any direction whose singular value is under this fraction of
# the largest.
MIN_RELATIVE_SINGULAR_VALUE = 1e-5

# A fit needs about this much memory, in float64 values: for each entry of the kernel...
_FLOATS_PER_KERNEL_ENTRY = 2.5
# ...for each value of the working set's features...
_FLOATS_PER_WORKING_VALUE = 6
# ...for each weight...
_FLOATS_PER_WEIGHT = 12
# ...and for each feature's name and moments.
_FLOATS_PER_FEATURE = 60


class ScreeningData(NamedTuple):
    """This holds the data, and what the first pass has learnt of the features."""

    model: Model
    backend: Backend
    encoding: Encoding
    X: EncodedBlocks
    targets: np.ndarray  # on the working scale, N×P
    rows: RowAdjustment
    covariates: np.ndarray  # their places among the features
    moments: FeatureMoments  # with the a_j scaled to a mean of 1
    independent_proportion: float  # their mean before that; see ``Hierarchy``
    eigenvalues: np.ndarray  # s
    eigenvectors: np.ndarray  # U, N×r
    notices: list[str]

    @property
    def can_have_effect(self) -> np.ndarray:
        """Say whether each feature varies, beyond what the covariates explain."""
        moments = self.moments
        return moments.squared_norms > _MIN_UNEXPLAINED_PROPORTION * moments.columns.total

    def imputed_columns(self, features: np.ndarray) -> np.ndarray:
        """Read the columns of these features, with the missing values at their means."""
        values = self.X.take(features)
        return np.where(np.isnan(values), self.moments.columns.mean[features], values)


def _encode_matrix(
    model: Model, X: Table, Y: Table, *, impute: bool
) -> tuple[Encoding, EncodedBlocks]:
    """Encode a numeric array or data frame. Only its columns' names are read."""
    n_rows, n_columns = X.shape
    no_rows = X.iloc[:0] if is_frame(X) else np.empty((0, n_columns))
    if is_frame(X):
        matrix = X.to_numpy()
    elif sparse.issparse(X):
        matrix = sparse.csc_array(X)
    else:
        matrix = X
    blocks = EncodedBlocks(matrix, np.zeros((n_rows, 0)))
    return Encoding.learn(model, no_rows, Y, impute), blocks


def _encode_blocks(
    model: Model, X: Blocks, Y: Table, *, impute: bool
) -> tuple[Encoding, EncodedBlocks]:
    """Encode a numeric matrix that is followed by a frame, whose columns can be categories."""
    matrix_levels = (None,) * len(X.names)
    frame_levels = Encoding.learn(model, X.frame, Y, impute).levels if X.frame.shape[1] else ()
    encoding = Encoding(
        columns=tuple(X.columns),
        columns_named=True,
        levels=matrix_levels + frame_levels,
        impute=impute,
        **Encoding.fields_of(Y, likelihoods_of(model, count_tasks(Y))),
    )
    return encoding, encoding.encode_blocks(X)


def _check_memory(n_rows: int, n_features: int, n_tasks: int) -> None:
    """Refuse a fit that would need more memory than there is."""
    n_floats = (
        _FLOATS_PER_KERNEL_ENTRY * n_rows**2
        + _FLOATS_PER_WORKING_VALUE * n_rows * min(MAX_WORKING_SET_SIZE, n_features)
        + _FLOATS_PER_WEIGHT * n_features * n_tasks
        + _FLOATS_PER_FEATURE * n_features
    )
    require_memory(
        n_floats,
        f"A fit with {n_rows:,} rows, {n_features:,} features and {n_tasks:,} tasks",
        "Use fewer rows: half as many need as little as a quarter of the memory.",
    )


class _CountedRows(NamedTuple):
    """This holds the rows that are fitted, and any notice of how they were counted."""

    X: EncodedBlocks
    targets: np.ndarray
    sample_weights: np.ndarray
    notices: list[str]


def _count_rows(
    encoding: Encoding, X: EncodedBlocks, targets: np.ndarray, sample_weights: np.ndarray
) -> _CountedRows:
    """Drop the rows of zero weight, merge the rows that are copies, and trim the weights."""
    has_weight = sample_weights > 0
    if not has_weight.all():
        X = X.take_rows(has_weight)
        targets = targets[has_weight]
        sample_weights = sample_weights[has_weight]

    distinct_rows, sample_weights, weight_factor = count_rows(X, targets, sample_weights)
    if len(distinct_rows) < len(targets):
        X = X.take_rows(np.isin(np.arange(len(targets)), distinct_rows))
        targets = targets[distinct_rows]
    notices = counting_notices(weight_factor, sample_weights.sum())
    sample_weights, trimming_notices = trim_weights(
        sample_weights, targets, X.shape[1], encoding.likelihoods.is_label
    )
    return _CountedRows(X, targets, sample_weights, notices + trimming_notices)


def _covariate_basis(values: np.ndarray, sample_weights: np.ndarray) -> np.ndarray:
    """Give orthonormal columns that span these covariates, once they are centred and weighted."""
    no_covariates = np.zeros((len(sample_weights), 0))
    standardize_in_place(values, RowAdjustment(sample_weights, no_covariates))
    vectors, singular_values, _ = np.linalg.svd(np.nan_to_num(values), full_matrices=False)
    threshold = MIN_RELATIVE_SINGULAR_VALUE * singular_values.max(initial=0)
    return vectors[:, singular_values > threshold]


def _first_pass(
    X: EncodedBlocks, rows: RowAdjustment, backend: Backend, *, progress: bool
) -> tuple[np.ndarray, FeatureMoments]:
    """Give the kernel, and the moments of all the features."""
    # An infinite value is refused once the pass is over.
    with np.errstate(invalid="ignore", over="ignore"):
        kernel, moments_by_block = kernel_and_moments(X, rows, backend, progress=progress)
        moments_by_block.append(standardize_in_place(X.frame_features.copy(), rows))
    moments = map_arrays(lambda *arrays: np.concatenate(arrays, axis=-1), *moments_by_block)
    return kernel, moments


def _check_finite(encoding: Encoding, moments: FeatureMoments) -> None:
    """Refuse features whose values overflow single precision."""
    columns = moments.columns
    is_finite = np.isfinite(columns.high - columns.low + columns.squares)
    if not is_finite.all():
        name = encoding.features[is_finite.argmin()]
        raise ValueError(
            f"Column {name!r} of X holds infinity, or values too large to compute with. Correct "
            "those values, or change the column's unit."
        )


def _check_missing_values(encoding: Encoding, moments: FeatureMoments) -> list[str]:
    """Refuse missing feature values, or give a notice of them if they are to be imputed."""
    if not moments.n_missing.any():
        return []
    names = listed(encoding.features[j] for j in np.flatnonzero(moments.n_missing))
    if not encoding.impute:
        raise ValueError(
            f"Column {names} of X holds NaN (a missing value). To replace each missing value by "
            "its column's mean, fit with impute=True."
        )
    return [
        f"X has {moments.n_missing.sum():,} missing values, in {names}. Each was replaced by its "
        "column's mean. If a column has many, consider leaving it out."
    ]


def _choose_backend(name: str, X: Table) -> Backend:
    """Settle the option ``backend``, which applies to the passes and the eigendecomposition."""
    if name == "jax" or (name == "auto" and repays_gpu(*X.shape)):
        return JAX
    return NUMPY


def read_column_blocks(
    model: Model, X: Table, Y: Table, sample_weight: Table, impute: bool, options: Options
) -> ScreeningData:
    """Read the features some columns at a time, and keep what screening needs to know of them."""
    backend = _choose_backend(options["backend"], X)
    with NUMPY.running(X.shape[0]):
        if isinstance(X, Blocks):
            encoding, blocks = _encode_blocks(model, X, Y, impute=impute)
        else:
            encoding, blocks = _encode_matrix(model, X, Y, impute=impute)
        n_rows, n_features = blocks.shape
        _check_memory(n_rows, n_features, len(encoding.tasks))
        targets = encoding.working_targets(paired_targets(encoding, X, Y, n_rows))
        counted = _count_rows(encoding, blocks, targets, checked_weights(X, sample_weight, n_rows))

        _, covariate_places = resolve_groups(
            None, model.covariates, encoding.columns, encoding.column_of_feature
        )
        covariates = np.array(covariate_places, int)
        covariate_basis = _covariate_basis(counted.X.take(covariates), counted.sample_weights)
        rows = RowAdjustment(counted.sample_weights, covariate_basis)

        kernel, moments = _first_pass(counted.X, rows, backend, progress=options["progress"])
        _check_finite(encoding, moments)
        notices = _check_missing_values(encoding, moments) + counted.notices
        n_null = 1 + covariate_basis.shape[1]
        eigenvalues, eigenvectors = decompose_kernel(kernel, n_null, backend)

    # The a_j are scaled to a mean of 1, and the kernel with them.
    mean_weight = moments.background_weights.mean()
    return ScreeningData(
        model=model,
        backend=backend,
        encoding=encoding,
        X=counted.X,
        targets=counted.targets,
        rows=rows,
        covariates=covariates,
        moments=moments._replace(background_weights=moments.background_weights / mean_weight),
        independent_proportion=float(mean_weight),
        eigenvalues=eigenvalues / mean_weight,
        eigenvectors=eigenvectors,
        notices=notices,
    )
