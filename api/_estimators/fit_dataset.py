"""This module fits a data set that was read from a file."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from .._files.dataset import Dataset, schema_of
from ..inference.by_name import Request, fit_by_name
from ..inference.posterior.contrasts import checked_references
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
    interactions: Any = None,
    reference: Mapping[str, Any] | None = None,
    **options: Any,
) -> Posterior:
    """Fit as ``sbmtl fit`` does, with missing features imputed from the others.

    Parameters
    ----------
    dataset
        The data and the roles of their columns, from :func:`read_dataset`.
    method, prior, rank, noise, task_specific, smooth, interactions
        As for :class:`SparseMultiTaskRegressor`.
    reference
        Some categories, each with the level that the summary and the report compare it with.
    **options
        Options of the method's function, such as :func:`fit_ep`. ``"auto"`` takes EP's.

    Returns
    -------
    Posterior
        The fit. Its notices begin with those of the data set.
    """
    if dataset.sample_weight is not None and "sample_weight" in options:
        raise ValueError("The data set has its own sample_weight, so do not give another.")
    options.setdefault("sample_weight", dataset.sample_weight)
    options.setdefault("impute", True)

    model_arguments = {
        "groups": dataset.groups,
        "covariates": dataset.covariates,
        "likelihood": dataset.likelihood,
        "random_effects": dataset.random_effects,
        "exposure": dataset.exposure,
        "rank": rank,
        "smooth": smooth,
        "interactions": interactions,
        "dependence": dataset.dependence,
    }
    request = Request(method, prior, noise, task_specific, model_arguments)
    # The data set's own notices already say if a target looks like counts, so no hint is needed.
    posterior, _ = fit_by_name(request, dataset.X, dataset.Y, {}, hints=False, **options)

    notices = (*dataset.notices, *posterior.notices)
    fit = fit_of(posterior)
    schema = schema_of(dataset)._replace(references=checked_references(fit, reference or {}))
    return Posterior(dataclasses.replace(fit, schema=schema, notices=notices))
