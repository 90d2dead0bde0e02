"""Choosing a row of the table of methods, where a name stands for several."""

import numpy as np
from scipy import sparse

from ..models._model import Model, has_declared_parts, has_terms, named_likelihoods
from ..models.priors import ByGroup, GraphicalLasso, family_of
from .data.blocks import Blocks
from .data.tables import Table, is_frame
from .methods import (
    METHODS,
    VI_BY_GROUPS,
    VI_OF_THE_PAPER,
    VI_SCREENED,
    Method,
    unsupported_part,
)
from .refusals import Options

# From about this value of N²D, screening is quicker than EP, and predicts as well.
MIN_WORK_FOR_SCREENING = 1e9
# Targets that are not Gaussian can take VI many more sweeps, and so need this many times as much.
_WORK_FACTOR_OF_OTHER_TARGETS = 10

_NUMERIC_KINDS = "biuf"


def method_named(name: str, options: Options) -> Method:
    """Give the row of the method that a user asks for by name."""
    if name != "vi":
        return METHODS[name]
    if options.get("guide") in ("paper", "joint"):
        return VI_OF_THE_PAPER
    return VI_BY_GROUPS


def _is_numeric_matrix(model: Model, X: Table) -> bool:
    """Say whether all columns but some covariates are numbers, in rows that can be counted."""
    if isinstance(X, Blocks):
        return set(X.frame.columns) <= set(model.covariates or ())
    is_pandas_frame = hasattr(X, "iloc") and not hasattr(X, "to_delayed")
    if is_pandas_frame:
        dtypes = set(X.dtypes)
        return all(isinstance(dtype, np.dtype) and dtype.kind in _NUMERIC_KINDS for dtype in dtypes)
    is_dask_array = hasattr(X, "chunks") and not is_frame(X)
    is_array = isinstance(X, np.ndarray) or sparse.issparse(X) or is_dask_array
    return is_array and X.ndim == 2 and X.dtype.kind in _NUMERIC_KINDS


def _can_be_screened(model: Model) -> bool:
    """Say whether each feature is a group of its own, and all have one prior that VI can fit."""
    return not (
        has_terms(model)
        or model.groups is not None
        or isinstance(model.prior, ByGroup)
        or isinstance(model.task_covariance, GraphicalLasso)
        or family_of(model.prior) in ("improper", "coupled")
        or has_declared_parts(model)
        or unsupported_part(VI_SCREENED, model)
    )


def is_for_screening(model: Model, X: Table) -> bool:
    """Say whether ``method="auto"`` screens the features, because EP would be slower."""
    if not (_is_numeric_matrix(model, X) and _can_be_screened(model)):
        return False
    n_rows, n_features = X.shape
    min_work = MIN_WORK_FOR_SCREENING
    if not all(likelihood._is_conjugate for _, likelihood in named_likelihoods(model)):
        min_work *= _WORK_FACTOR_OF_OTHER_TARGETS
    return n_features > n_rows and float(n_rows) ** 2 * n_features >= min_work
