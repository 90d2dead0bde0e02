"""This module fits the paper's guide, or the joint guide, from each start, and reports the best."""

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
    count_observations,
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
from ..stopping import Outcome, Stopping, best_outcome, fit_status, requested_starts
from .ascent import Ascent
from .state import QTiltedGamma, Settings, State
from .updates import tabulate


def _fitted_model(problem: Problem, settings: Settings, state: State) -> Model:
    """Fill the learnt hyperparameters into the declared model."""
    declared = problem.declared
    if settings.wishart is None:
        group_covariance = declared.group_covariance
    else:
        group_covariance = SearchSpace(settings.wishart).at(state.wishart_point)
    return dataclasses.replace(
        declared,
        prior=SearchSpace(settings.prior).at(state.prior_point),
        group_covariance=group_covariance,
        noise_variance=filled_noise(problem, np.asarray(state.noise_covariance), declared.noise),
        tau=float(state.tau) if settings.learns_tau else declared.tau,
    )


def _mean_task_covariance(state: State) -> np.ndarray:
    """Give ⟨Σ⟩ = ⟨VVᵀ⟩ + τC, where ⟨VVᵀ⟩ = M_V M_Vᵀ + tr(S_V)·C."""
    m_v, s_v = state.loadings
    shape = state.residual_shape
    return np.asarray(m_v @ m_v.T + state.tau * shape + np.trace(s_v) * shape)


def _estimates(problem: Problem, state: State, weights: GaussianWeights) -> Estimates:
    """Summarise each weight, and the covariances between the tasks."""
    all_features = np.arange(len(problem.preprocessing.x_mean))
    std, lfsr = gaussian_marginals(problem, weights, all_features)
    return Estimates(
        std=std,
        lfsr=lfsr,
        task_covariance=_mean_task_covariance(state),
        noise=np.asarray(state.noise_covariance),
        fit_variance=gaussian_fit_variance(problem, weights),
        n_observations=count_observations(problem),
    )


def _scales(problem: Problem, settings: Settings, state: State) -> VariationalScales:
    """Gather the factors of q that govern the prior of W: those of γ, Ω, V and Z."""
    gamma = tabulate(state, settings) if isinstance(state.gamma, QTiltedGamma) else state.gamma
    noise_correlation = state.noise_correlation if problem.hierarchy.follows_noise else None
    factors = Factors(
        gamma, state.group_covariances, state.loadings, state.latent, noise_correlation
    )
    residual_variance = float(np.diag(state.tau * state.residual_shape).mean())
    return VariationalScales(factors, residual_variance=residual_variance)


def _to_fit(
    problem: Problem, settings: Settings, outcome: Outcome[State], runs: tuple[Run, ...]
) -> Fit:
    """Make a fit from the best ascent. ``runs`` lists all the ascents that were made."""
    state = map_arrays(np.array, outcome.state)
    intercepts = with_marginal_variances(
        state.intercepts, problem.data.intercept_prior, state.noise_covariance
    )
    weights = GaussianWeights.of(
        state.weights.mean, state.weights.covariance, intercepts, problem.source.summary.n_rows
    )
    preprocessing = problem.preprocessing.with_parameters(np.asarray(state.parameters))
    model = with_likelihoods(
        _fitted_model(problem, settings, state), preprocessing.encoding.target_likelihoods
    )
    return build_fit(
        "vi",
        model,
        fit_status(outcome, runs),
        preprocessing,
        weights,
        _estimates(problem, state, weights),
        scales=_scales(problem, settings, state),
        elbo=np.array(outcome.history),
    )


def fit_guide(
    problem: Problem, guide: str, starts: Sequence[str], stopping: Stopping, *, accelerate: bool
) -> tuple[Fit | None, tuple[Run, ...]]:
    """Ascend from each start, and give the best fit and all the runs.

    The fit is None if its ELBO does not exceed the baseline of ``stopping``.
    """
    is_joint = guide == "joint"
    outcomes = []
    runs = []
    with NUMPY.running(max(problem.n_components, problem.n_tasks)):
        ascent = Ascent(problem, is_joint)
        for start_name in starts:
            if start_name == "ard":
                start = ascent.sparse_start(stopping.max_iter)
            else:
                start = ascent.uniform_start()
            outcome = ascent.ascend(start, accelerate, stopping)
            outcomes.append(outcome)
            runs.append(outcome.as_run(guide, start_name))

    best = best_outcome(outcomes)
    if best.elbo <= stopping.baseline_elbo:
        return None, tuple(runs)
    return _to_fit(problem, ascent.settings, best, tuple(runs)), tuple(runs)


def run(problem: Problem, start: None, options: Options) -> MethodResult:
    """Fit the guide that the option ``guide`` names, for the pipeline."""
    fit, _ = fit_guide(
        problem,
        guide=options["guide"],
        starts=requested_starts(options),
        stopping=Stopping.for_problem(problem, options),
        accelerate=options["accelerate"],
    )
    assert fit is not None
    return MethodResult(problem, fit)
