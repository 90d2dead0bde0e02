"""Fit by the name of a method, or let the data choose between EP and the Gibbs sampler."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...models._model import Model
from ...models.priors import Prior, family_of
from .._data.problem import correlations_above
from .._data.products import COLLINEAR_CORRELATION
from .._data.source import Source, read_source, with_data_order
from .._data.tables import Table
from .._gibbs import latent
from .._helpers import check_choice
from .._posterior import Posterior, fit_of
from .._results.fit import Fit
from .._results.selection import second_moments
from . import entry
from .methods import CHOICES, METHODS, model_refusal, options_of

LEADING_FEATURES = 50
"""Features are strongly correlated if one of these is collinear with a feature of another group."""
MOST_ACTIVE, FEW_ACTIVE = 0.75, 15
"""A fit is dense if more features than both of these have a weight beyond its noise."""
MOST_FEATURES, MOST_WORK = 10_000, 3e7
"""The second is of one sweep, in multiplications."""


def _is_correlated(fit: Fit, source: Source) -> bool:
    group = fit.preprocessing.group_of_feature
    shrunk = np.flatnonzero(group >= 0)
    leading = shrunk[np.argsort(-second_moments(fit)[shrunk])[:LEADING_FEATURES]]
    pairs = correlations_above(source, leading, shrunk, COLLINEAR_CORRELATION).tocoo()
    return bool((group[pairs.row] != group[pairs.col]).any())


def _work(source: Source, n_features: int, n_active: int) -> float:
    """Each active feature costs a few columns of G, and each latent cell a row of X and a draw."""
    likelihoods = source.encoding.likelihoods
    work = 3 * (n_active + 30) * n_features * (n_tasks := len(likelihoods)) + 20 * n_tasks**3
    if likelihoods.is_conjugate.all() and not source.has_missing.any():
        return work
    return work + source.summary.total * n_tasks * (n_features / 5 + n_tasks + 200)


def _objection(model: Model, source: Source, fit: Fit) -> str | None:
    """Why not to sample features that are strongly correlated, going by EP's fit."""
    if reason := model_refusal(METHODS["gibbs"], model):
        return f"the Gibbs sampler {reason}"
    if family_of(model.prior) != "point_mass":
        return "credible sets need the prior SpikeAndSlab"
    n_features = np.count_nonzero(fit.preprocessing.group_of_feature >= 0)
    squares = (1 / np.diag(fit.estimates.noise)) @ fit.weights.mean[:, :n_features] ** 2
    n_active = np.count_nonzero(source.summary.total * squares > 1)
    if n_active > max(MOST_ACTIVE * n_features, FEW_ACTIVE):
        return "most of them matter, so no few can be named"
    if n_features > MOST_FEATURES or _work(source, int(n_features), int(n_active)) > MOST_WORK:
        return "the Gibbs sampler would take minutes or more"
    return None


def _sampled(
    model: Model, source: Source, ep: Posterior, seed: int, progress: bool
) -> Posterior | str:
    """The sampler's fit, or why there is none."""
    if objection := _objection(model, source, fit_of(ep)):
        return objection
    if reason := latent.refusal(source, model.noise == "correlated"):
        return f"the Gibbs sampler {reason}"
    try:
        sampled = entry.run_gibbs(model, source, ep, seed=seed, progress=progress)
    except MemoryError:
        return "the Gibbs sampler would need more memory than there is"
    return sampled if sampled.converged else "the Gibbs sampler's chains disagreed"


def _saying(posterior: Posterior, notice: str) -> Posterior:
    return dataclasses.replace(posterior, notices=(*posterior.notices, notice))


def fit_auto(
    for_ep: Model,
    for_gibbs: Model,
    source: Source,
    *,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> Posterior:
    """One of the two fits, with a notice of which and why. The options are EP's."""
    if reason := model_refusal(METHODS["ep"], for_ep):
        only = entry.fit_gibbs(for_gibbs, source, seed=seed, progress=progress)
        return _saying(only, f"The Gibbs sampler was chosen: EP {reason}.")
    ep = entry.run_ep(for_ep, source, progress=progress, **options)
    reason = "no feature that matters is strongly correlated with another"
    if ep.n_iter and _is_correlated(fit_of(ep), source):
        sampled = _sampled(for_gibbs, source, ep, seed=seed, progress=progress)
        if isinstance(sampled, Posterior):
            reason = "features are strongly correlated, and its chains agree"
            return _saying(sampled, f"The Gibbs sampler was chosen: {reason}.")
        reason = f"features are strongly correlated, but {sampled}"
    return _saying(entry.warned(ep), f"Expectation propagation was chosen: {reason}.")


class Request(NamedTuple):
    """What the estimators and the command line ask for. ``None`` takes the method's default."""

    method: str
    prior: Prior | None
    noise: str
    task_specific: bool | None
    declaration: Mapping[str, Any]  # the rest of the model

    def model(self, method: str) -> Model:
        row = METHODS[method]
        return Model(
            row.default_prior if self.prior is None else self.prior,
            noise=self.noise,
            group_covariance=row.group_covariance,
            background=row.background,
            task_specific=row.task_specific if self.task_specific is None else self.task_specific,
            **self.declaration,
        )


def fit_by_name(
    request: Request,
    X: Table,
    Y: Table,
    common: Mapping[str, Any],
    *,
    sample_weight: Table = None,
    impute: bool = False,
    **options: Any,
) -> tuple[Posterior, Source]:
    """The fit, and the data as they were read.

    Of the ``common`` options, those that the method has no use for, or that are None, lapse.
    """
    check_choice("method", method := request.method, CHOICES)
    options = {
        argument: common[option]
        for option, argument in options_of(method).items()
        if common.get(option) is not None
    } | options
    names = ["ep", "gibbs"] if method == "auto" else [method]
    models = [with_data_order(request.model(name), X, Y) for name in names]
    may_use_gpu = options.get("backend") != "numpy"
    source = read_source(models[0], X, Y, sample_weight, impute, may_use_gpu)
    if method == "auto":
        return fit_auto(models[0], models[1], source, **options), source
    fit = getattr(entry, f"fit_{method}")
    return fit(models[0], source, **options), source
