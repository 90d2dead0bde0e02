"""Fitting a data set that was read from a file."""

import dataclasses
from typing import Any

from sbmtl._files.dataset import Dataset
from sbmtl._methods import fit_by_name
from sbmtl.inference._posterior import Posterior


def fit_dataset(
    dataset: Dataset,
    *,
    method: str = "ep",
    prior: Any = None,
    rank: int | None = None,
    noise: str = "auto",
    **options: Any,
) -> Posterior:
    """Fit a :class:`Dataset` as ``sbmtl fit`` does, with missing features replaced by their mean.

    ``method``, ``prior``, ``rank`` and ``noise`` are as for :class:`SparseMultiTaskRegressor`.
    Further keywords go to :func:`fit_ep`, :func:`fit_vi` or :func:`fit_nuts`.
    """
    declaration = {
        "rank": rank,
        "noise": noise,
        "groups": dataset.groups,
        "covariates": dataset.covariates,
        "likelihood": dataset.likelihood,
    }
    posterior = fit_by_name(
        method, prior, declaration, dataset.X, dataset.Y, impute=True, **options
    )
    notices = (*dataset.notices, *posterior.notices)
    return dataclasses.replace(posterior, notices=notices, _reading=dataset._reading)
