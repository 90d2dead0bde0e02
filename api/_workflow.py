"""Fitting a data set that was read from a file."""

import dataclasses

from sbmtl._files.dataset import Dataset, schema_of
from sbmtl.inference._auto.by_name import default_model, fit_by_name
from sbmtl.inference._posterior import Posterior, fit_of
from sbmtl.models.priors import Prior


def fit_dataset(
    dataset: Dataset,
    *,
    method: str = "ep",
    prior: Prior | None = None,
    rank: int | None = None,
    noise: str = "auto",
    task_specific: bool | None = None,
    **options: object,
) -> Posterior:
    """Fit as ``sbmtl fit`` does, with missing features imputed from the others.

    Parameters
    ----------
    dataset
        From :func:`read_dataset`.
    method, prior, rank, noise, task_specific
        As for :class:`SparseMultiTaskRegressor`.
    **options
        For :func:`fit_ep`, :func:`fit_vi` or :func:`fit_nuts`.

    Returns
    -------
    Posterior
        Its notices begin with those of the data set.
    """
    model = default_model(
        method,
        prior,
        noise,
        task_specific,
        rank=rank,
        groups=dataset.groups,
        covariates=dataset.covariates,
        likelihood=dataset.likelihood,
    )
    options = {"sample_weight": dataset.sample_weight} | options
    common = {"choose_noise": noise == "auto"}
    posterior = fit_by_name(method, model, dataset.X, dataset.Y, common, impute=True, **options)
    fit = dataclasses.replace(fit_of(posterior), schema=schema_of(dataset))
    return dataclasses.replace(posterior, notices=(*dataset.notices, *posterior.notices), _fit=fit)
