"""When features are too many for EP, and the fit that they then get."""

import dataclasses

import numpy as np
from scipy import sparse

from ..models._model import Model, has_terms
from ..models.priors import ByGroup, GraphicalLasso, family_of
from .checks import check_choice, check_stopping
from .data.blocks import Blocks
from .data.source import with_data_order
from .data.tables import Table, is_frame
from .entry import finished
from .ep.fit import BACKENDS
from .methods import METHODS, model_refusal
from .numerics.backend import JAX, NUMPY, repays_gpu
from .public import Posterior, fit_of, with_notices
from .variational.groups.result import to_posterior
from .variational.screening.reading import read_wide
from .variational.screening.result import whole_fit, whole_model, with_outside_fits
from .variational.screening.rounds import screen

_LEAST_WORK = 1e10
"""N²D, at which an iteration of EP takes about a second."""


def _is_matrix(model: Model, X: Table) -> bool:
    """Whether all but some covariates are plain numbers, in rows that can be counted."""
    if isinstance(X, Blocks):
        return set(X.frame.columns) <= set(model.covariates or ())
    if hasattr(X, "iloc") and not hasattr(X, "to_delayed"):
        return all(isinstance(own, np.dtype) and own.kind in "biuf" for own in set(X.dtypes))
    is_dask_array = hasattr(X, "chunks") and not is_frame(X)
    is_array = isinstance(X, np.ndarray) or sparse.issparse(X) or is_dask_array
    return is_array and X.ndim == 2 and X.dtype.kind in "biuf"


def is_for_screening(model: Model, X: Table) -> bool:
    """Each feature must be a group of its own, with the prior of all."""
    if not _is_matrix(model, X):
        return False
    n_rows, n_features = X.shape
    is_plain = not (
        has_terms(model)
        or model.groups is not None
        or isinstance(model.prior, ByGroup)
        or isinstance(model.task_covariance, GraphicalLasso)
        or family_of(model.prior) in ("improper", "coupled")
        or model_refusal(METHODS["vi"], model)
    )
    return is_plain and n_features > n_rows and float(n_rows) ** 2 * n_features >= _LEAST_WORK


def fit_screened(
    model: Model,
    X: Table,
    Y: Table,
    sample_weight: Table,
    impute: bool,
    max_iter: int = 300,
    tol: float = 1e-5,
    backend: str = "auto",
    progress: bool = True,
) -> Posterior:
    check_stopping(max_iter, tol)
    check_choice("backend", backend, BACKENDS)
    on_jax = backend == "jax" or (backend == "auto" and repays_gpu(*X.shape))
    model, used = with_data_order(model, X, Y), JAX if on_jax else NUMPY
    with NUMPY.running(X.shape[0]):
        wide = read_wide(model, X, Y, sample_weight, impute, used, progress)
        found = screen(model, wide, used, max_iter, tol, progress)
        part = to_posterior(found.setup, found.outcome)
    part = finished(model, with_outside_fits(found), part)
    notice = (
        f"With {X.shape[1]:,} features, EP would be slow. This is VI with screening: all have a "
        f"background effect, and the {len(found.features):,} likeliest can have a larger one."
    )
    whole = dataclasses.replace(
        part, model=whole_model(wide, part.model), _fit=whole_fit(wide, found, fit_of(part))
    )
    return with_notices(whole, *wide.notices, notice)
