"""``method="auto"``: the Gibbs sampler where it can say more than EP, and otherwise EP."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from ...models._model import Model
from .._data.problem import Problem
from .._data.products import correlations_above
from .._data.source import Source
from .._helpers.checks import warn_unconverged
from .._posterior import Posterior, fit_of
from .._results.selection import second_moments
from . import entry, sampling
from .methods import METHODS, model_refusal

STRONG_CORRELATION, LEADING_FEATURES = 0.8, 50
"""Features are strongly correlated if one of the leading ones is this like a feature of another
group."""
MOST_ACTIVE_SHARE, FEW_ACTIVE = 0.75, 15
"""A fit is dense if more features than both of these have a weight beyond its noise."""
MOST_FEATURES, MOST_WORK = 10_000, 3e7
"""The second is of one sweep, in multiplications: about 15 ms."""


def _strongest_correlation(problem: Problem, ep: Posterior) -> float:
    group = problem.preprocessing.group_of_feature
    shrunk = np.flatnonzero(group >= 0)
    leading = shrunk[np.argsort(-second_moments(fit_of(ep))[shrunk])[:LEADING_FEATURES]]
    pairs = correlations_above(problem.products(), leading, shrunk, STRONG_CORRELATION).tocoo()
    return float(np.abs(pairs.data[group[pairs.row] != group[pairs.col]]).max(initial=0))


def _work(problem: Problem, n_active: int) -> float:
    """Each active feature costs a few columns of G, and each latent cell a row of X and a draw."""
    n_features, n_tasks = len(problem.layout.order), problem.n_tasks
    work = 3 * (n_active + 30) * n_features * n_tasks + 20 * n_tasks**3
    if problem.is_complete:
        return float(work)
    return float(work + problem.data.total * n_tasks * (n_features / 5 + n_tasks + 200))


def _objection(model: Model, problem: Problem, ep: Posterior) -> str | None:
    """Why not to sample."""
    if not problem.n_tasks or not _strongest_correlation(problem, ep):
        return "no feature that matters is strongly correlated with another"
    if reason := sampling.refusal(model, problem):
        return f"features are strongly correlated, but the Gibbs sampler {reason}"
    if not problem.hierarchy.has_atom:
        return "features are strongly correlated, but credible sets need the prior SpikeAndSlab"
    n_features, n_active = len(problem.layout.order), sampling.clear_features(problem, ep).sum()
    if n_active > max(MOST_ACTIVE_SHARE * n_features, FEW_ACTIVE):
        return "features are strongly correlated, but most of them matter, so no few can be named"
    if n_features > MOST_FEATURES or _work(problem, n_active) > MOST_WORK:
        return "features are strongly correlated, but the Gibbs sampler would take minutes or more"
    return None


def _saying(posterior: Posterior, notice: str) -> Posterior:
    return dataclasses.replace(posterior, notices=(*posterior.notices, notice))


def fit_auto(
    for_ep: Model,
    for_gibbs: Model,
    source: Source,
    *,
    choose_noise: bool = False,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> Posterior:
    """One of the two fits, with a notice of which and why. The options are EP's."""
    if reason := model_refusal(METHODS["ep"], for_ep):
        sampled = entry.fit_gibbs(
            for_gibbs, source, choose_noise=choose_noise, seed=seed, progress=progress
        )
        return _saying(sampled, f"The Gibbs sampler was chosen: EP {reason}.")
    with warnings.catch_warnings():  # it matters only if this fit is kept
        warnings.filterwarnings("ignore", "EP did not converge")
        ep = entry.fit_ep(for_ep, source, choose_noise=choose_noise, progress=progress, **options)
    problem = sampling.make_gibbs_problem(for_gibbs, source, choose_noise)
    if not (objection := _objection(for_gibbs, problem, ep)):
        sampled = sampling.sample(problem, ep, seed=seed, progress=progress)
        if sampled.converged:
            reason = "features are strongly correlated, and its chains agree"
            return _saying(sampled, f"The Gibbs sampler was chosen: {reason}.")
        objection = "features are strongly correlated, but the Gibbs sampler's chains disagreed"
    if not ep.converged:
        warn_unconverged(ep.notices[-1])
    return _saying(ep, f"Expectation propagation was chosen: {objection}.")
