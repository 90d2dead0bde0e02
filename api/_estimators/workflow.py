"""Fitting a data set that was read from a file."""

import dataclasses
from typing import Any

from .._files.dataset import Dataset, schema_of
from ..inference.by_name import Request, fit_by_name
from ..inference.public import Posterior, fit_of
from ..models.priors import Prior


def fit_dataset(
    dataset: Dataset,
    *,
    method: str = "auto",
    prior: Prior | None = None,
    rank: int | None = None,
    noise: str = "auto",
    task_specific: bool | None = None,
    smooth: Any = False,
    **options: Any,
) -> Posterior:
    """Fit as ``sbmtl fit`` does, with missing features imputed from the others.

    Parameters
    ----------
    dataset
        From :func:`read_dataset`.
    method, prior, rank, noise, task_specific, smooth
        As for :class:`SparseMultiTaskRegressor`.
    **options
        For the method's own function, such as :func:`fit_ep`. ``"auto"`` takes EP's.

    Returns
    -------
    Posterior
        Its notices begin with those of the data set.
    """
    names = "groups", "covariates", "likelihood", "random_effects", "exposure"
    declaration = {name: getattr(dataset, name) for name in names}
    request = Request(
        method, prior, noise, task_specific, declaration | {"rank": rank, "smooth": smooth}
    )
    if dataset.sample_weight is not None and "sample_weight" in options:
        raise ValueError("The data set has its own sample_weight, so do not give another.")
    options = {"sample_weight": dataset.sample_weight, "impute": True} | options
    posterior = fit_by_name(request, dataset.X, dataset.Y, {}, hints=False, **options)[0]
    notices = (*dataset.notices, *posterior.notices)
    fit = dataclasses.replace(fit_of(posterior), schema=schema_of(dataset), notices=notices)
    return Posterior(fit)
