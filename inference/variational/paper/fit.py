"""The paper's guide or the joint one from each start, and from the best of them to a posterior."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ....models._model import Model, with_likelihoods
from ....models._search_space import SearchSpace
from ...data.problem import Problem
from ...numerics.backend import NUMPY, map_arrays
from ...posterior.building import (
    MethodResult,
    build_fit,
    filled_noise,
    gaussian_fit_variance,
    gaussian_marginals,
)
from ...posterior.factors import Factors
from ...posterior.fit import Estimates, Fit
from ...posterior.scales import VariationalScales
from ...posterior.weights import GaussianWeights
from ...refusals import Options
from ...status import Run
from ..conjugate import with_marginal_variances
from ..stopping import Outcome, Stopping, best_of, starts_of, status_of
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


def _to_fit(
    problem: Problem, settings: Settings, outcome: Outcome[State], runs: tuple[Run, ...]
) -> Fit:
    state = map_arrays(np.array, outcome.state)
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
    return build_fit(
        "vi",
        with_likelihoods(_fitted_model(problem, settings, state), record.encoding.kinds),
        status_of(outcome, runs),
        record,
        weights,
        estimates,
        scales=scales,
        elbo=np.array(outcome.history),
    )


def fit_guide(
    problem: Problem, guide: str, starts: Sequence[str], stopping: Stopping, *, accelerate: bool
) -> tuple[Fit | None, tuple[Run, ...]]:
    """Give the fit, unless its ELBO is below the rival's, and the runs from all starts."""
    outcomes = []
    with NUMPY.running(max(problem.n_axes, problem.n_tasks)):
        ascent = Ascent(problem, guide == "joint")
        for name in starts:
            is_sparse = name == "ard"
            start = ascent.sparse_start(stopping.max_iter) if is_sparse else ascent.uniform_start()
            outcomes.append(ascent.ascend(start, accelerate, stopping))
    runs = tuple(
        outcome.as_run(guide, name) for name, outcome in zip(starts, outcomes, strict=True)
    )
    best = best_of(outcomes)
    if best.elbo <= stopping.rival:
        return None, runs
    return _to_fit(problem, ascent.settings, best, runs), runs


def run(problem: Problem, start: None, options: Options) -> MethodResult:
    stopping = Stopping.of(problem, options["max_iter"], options["tol"], options["progress"])
    fit, _ = fit_guide(
        problem, options["guide"], starts_of(options), stopping, accelerate=options["accelerate"]
    )
    assert fit is not None
    return MethodResult(problem, fit)
