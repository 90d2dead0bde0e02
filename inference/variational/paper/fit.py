"""The paper's guide or the joint one from each start, and from the best of them to a posterior."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ....models._model import Model, with_likelihoods
from ....models._search_space import SearchSpace
from ...data.problem import Problem
from ...numerics.backend import NUMPY, map_arrays
from ...posterior.building import filled_noise, gaussian_fit_variance, gaussian_marginals
from ...posterior.factors import Factors
from ...posterior.fit import Estimates, Fit
from ...posterior.scales import VariationalScales
from ...posterior.weights import GaussianWeights
from ...public import Posterior
from ..conjugate import with_marginal_variances
from ..stopping import Outcome, Status, Stopping, best_of, convergence_notices
from .ascent import Ascent
from .state import QTiltedGamma, Settings, State
from .updates import tabulate


def _fitted_model(problem: Problem, settings: Settings, state: State) -> Model:
    declared, wishart = problem.declared, problem.declared.group_covariance
    if settings.wishart is not None:
        wishart = SearchSpace(settings.wishart).at(state.wishart_point)
    return dataclasses.replace(
        declared,
        prior=SearchSpace(settings.prior).at(state.prior_point),
        group_covariance=wishart,
        noise_variance=filled_noise(problem, np.asarray(state.noise_covariance), declared.noise),
        tau=float(state.tau) if settings.learns_tau else declared.tau,
    )


def _record(problem: Problem, settings: Settings, state: State, bounds: list[float]) -> Fit:
    intercepts = with_marginal_variances(state.intercepts, state.noise_covariance)
    weights = GaussianWeights.of(*state.weights, intercepts, problem.source.summary.n_rows)
    residual, (m_v, s_v) = state.tau * state.residual_shape, state.loadings
    std, lfsr = gaussian_marginals(problem, weights, np.arange(len(problem.preprocessing.x_mean)))
    estimates = Estimates(
        std=std,
        lfsr=lfsr,
        task_covariance=m_v @ m_v.T + residual + np.trace(s_v) * state.residual_shape,
        noise=np.asarray(state.noise_covariance),
        fit_variance=gaussian_fit_variance(problem, weights),
    )
    gamma = tabulate(state, settings) if isinstance(state.gamma, QTiltedGamma) else state.gamma
    followed = state.noise_correlation if problem.hierarchy.follows_noise else None
    factors = Factors(gamma, state.group_covariances, state.loadings, state.latent, followed)
    scales = VariationalScales(factors, residual_variance=float(np.diag(residual).mean()))
    record = problem.preprocessing.with_parameters(np.asarray(state.parameters))
    return Fit(record, weights, estimates, scales, elbo=np.array(bounds))


def _posterior(problem: Problem, settings: Settings, outcome: Outcome[State]) -> Posterior:
    state = map_arrays(np.array, outcome.state)
    fit = _record(problem, settings, state, outcome.history)
    return Posterior(
        method="vi",
        model=with_likelihoods(
            _fitted_model(problem, settings, state), fit.preprocessing.encoding.kinds
        ),
        converged=outcome.status == Status.CONVERGED,
        n_iter=len(outcome.history),
        notices=(*problem.notices, *convergence_notices(outcome)),
        _fit=fit,
    )


def run(
    problem: Problem, is_joint: bool, starts: Sequence[str], accelerate: bool, stopping: Stopping
) -> tuple[Posterior | None, int]:
    """Give the fit, unless its ELBO is below the rival's, and the sweeps from all starts."""
    outcomes = []
    with NUMPY.running(max(problem.n_axes, problem.n_tasks)):
        ascent = Ascent(problem, is_joint)
        for name in starts:
            is_sparse = name == "ard"
            start = ascent.sparse_start(stopping.max_iter) if is_sparse else ascent.uniform_start()
            outcomes.append(ascent.ascend(start, accelerate, stopping))
    best = best_of(outcomes)
    n_sweeps = sum(len(outcome.history) for outcome in outcomes)
    if best.elbo <= stopping.rival:
        return None, n_sweeps
    posterior = _posterior(problem, ascent.settings, best)
    return dataclasses.replace(posterior, n_iter=n_sweeps), n_sweeps
