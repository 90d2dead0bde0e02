"""Choosing between independent and correlated noise, under EP.

A shared noise factor and a dense shared signal explain the training rows about equally well, and
each fit keeps the reading that it starts with. So where both are possible, both are tried, and
held-out error decides.
"""

import dataclasses

import numpy as np
from scipy.special import chdtri

from .._data.problem import Problem
from .._ep import tuning
from .._ep.iteration import Iterate
from .._ep.noise import Residuals
from .._ep.run import Result, Runner
from .._numerics.backend import map_arrays
from .folds import held_out_errors
from .stuck import is_saturated, mended, rows_used, total_error


def _reassigned(result: Result, problem: Problem) -> Iterate:
    """The last iterate, with the fits of its most saturated rotated tasks read as noise."""
    state, linear = result.last.state, result.last.linear
    (forward, backward, e), used = linear.tasks, rows_used(result)
    moved = used >= tuning.REASSIGNED_SHARE * used.max()
    fits = map_arrays(forward[moved].__matmul__, linear.fits)
    explained = fits.dual @ fits.response.of_features.T / problem.data.total
    loadings = backward[:, moved] * problem.hierarchy.likelihoods.is_conjugate[:, None]
    added, pseudo_data = loadings @ explained @ loadings.T, state.pseudo_data
    covariance = (backward * np.where(moved, e.min(), e)) @ backward.T
    location = backward[:, ~moved] @ forward[~moved] @ state.sites.location
    ratio = np.full_like(state.sites.ratio, np.exp(np.log(state.sites.ratio).mean()))
    state = state._replace(
        sites=state.sites._replace(location=location, ratio=ratio),
        pseudo_data=pseudo_data._replace(
            noise=pseudo_data.noise + added, site_noise=pseudo_data.site_noise + added
        ),
        task_covariance=covariance if result.settings.learns_covariance else state.task_covariance,
    )
    return result.last._replace(state=state)


def _shows_correlation(residuals: Residuals) -> bool:
    """By Fisher's z: whether the pairs as a whole, or any one of them, exceed chance."""
    pairs = np.triu(residuals.dof > 2, 1)
    if not pairs.any():
        return False
    correlations = residuals.correlation[pairs].clip(-0.999, 0.999)
    squares = np.arctanh(correlations) ** 2 * (residuals.dof[pairs] - 2)
    level, n_pairs = tuning.CORRELATION_LEVEL, len(squares)
    return bool(
        squares.sum() > chdtri(n_pairs, level) or squares.max() > chdtri(1, level / n_pairs)
    )


def _is_signal(runner: Runner, saturated: Result, rival_error: float) -> bool:
    """Whether the saturated fit predicts better than the rival that reads its fit as noise.

    Its closed-form error flatters it, as its sites have seen every row, and cross-validation wrongs
    it, as that has a third of the rows fewer. So the first must be better by a margin, and the
    second no worse than by that margin, less what a fit to few rows can gain by chance.
    """
    problem, margin = runner.problem, tuning.SATURATED_MARGIN
    if total_error(problem, runner.residuals(saturated).held_out) > (1 - margin) * rival_error:
        return False
    if problem.source.whole is None:
        return True
    errors = held_out_errors(runner, saturated.settings.noise)
    errors = errors[problem.hierarchy.likelihoods.is_conjugate]
    by_chance = tuning.SATURATED_DEVIANCE / problem.data.total
    return bool(total_error(problem, errors) < (1 + margin - by_chance) * rival_error)


def _choose(runner: Runner, independent: Result, is_correlated: bool) -> Result:
    """Go on from a fit with independent noise, which need not have converged."""
    problem, best = runner.problem, independent
    if is_correlated:
        best = runner.run("correlated", independent.last)
    if not is_saturated(problem, best):
        return best
    rival = runner.run("correlated", _reassigned(best, problem))
    residuals = runner.residuals(rival)
    if not (is_correlated or _shows_correlation(residuals)):
        return best
    return best if _is_signal(runner, best, total_error(problem, residuals.held_out)) else rival


def fit_noise(runner: Runner, choose_noise: bool) -> Result:
    """Run EP with the declared kind of noise, or with the kind that the data favour."""
    hierarchy = runner.problem.hierarchy
    n_gaussian = hierarchy.likelihoods.is_conjugate.sum()
    is_declared = hierarchy.noise == "correlated" and hierarchy.learns_noise
    if not n_gaussian:
        return runner.run(hierarchy.noise)
    may_correlate = is_declared or (choose_noise and n_gaussian > 1)
    noise, first = hierarchy.noise, runner
    if may_correlate:
        noise = "per_task"
        first = dataclasses.replace(runner, max_iter=min(runner.max_iter, tuning.PROBE_ITERATIONS))
    result = first.run(noise)
    residuals = runner.residuals(result)
    if wider := mended(first, result, residuals):
        result, residuals = wider, runner.residuals(wider)
    if may_correlate:
        result = _choose(runner, result, is_declared or _shows_correlation(residuals))
        if result.settings.noise == noise and not result.converged:
            result = runner.resume(result)
    return result._replace(was_stuck=wider is not None)
