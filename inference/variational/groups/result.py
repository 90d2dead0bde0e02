"""This module ascends from each start, and turns the best ascent into a fit."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ....models._model import Model, with_likelihoods
from ....models._search_space import SearchSpace
from ...data.problem import Problem
from ...numerics.backend import NUMPY
from ...posterior.building import (
    build_fit,
    count_observations,
    filled_noise,
    gaussian_fit_variance,
    gaussian_marginals,
    inclusion_by_feature,
    shared_proportions,
)
from ...posterior.factors import QLoadings
from ...posterior.fit import Estimates, Fit, InitialValues
from ...posterior.groups import GroupFactors, QBackground
from ...posterior.task_specific_factors import TaskSpecificFactors
from ...posterior.weights import Weights
from ...status import Reason, Run
from ..stopping import Outcome, Stopping, best_outcome, fit_status
from . import marginals
from .ascent import ascend
from .covariances import loadings_spread
from .elbo import elbo
from .initial import initial_state
from .state import Setup, State

# If sweeps are not exact, their fixed point is only near the objective's peak. The tolerance is
# then multiplied by this.
_INEXACT_FACTOR = 10
# An ascent makes at most this many sweeps before the other starts are tried.
_MAX_FIRST_SWEEPS = 100


def _background_factor(setup: Setup, state: State) -> QBackground | None:
    """Give q(B | the sparse part), if there is a background."""
    variance = state.hyperparameters.background_variance
    if not variance:
        return None
    rotated_response = state.residuals + state.sparse_mean @ setup.eigenbasis.features
    return QBackground(setup.eigenbasis, variance, rotated_response)


def _task_specific_factors(setup: Setup, state: State) -> TaskSpecificFactors | None:
    """Give the task-specific components of q, if the model has such effects."""
    if setup.task_specific_prior is None:
        return None
    return TaskSpecificFactors(
        components=tuple(posterior.components for posterior in state.specific_posteriors),
        eigenvectors=tuple(posterior.eigenvectors for posterior in state.specific_posteriors),
        slab_variances=setup.task_specific_prior.variances,
    )


def _factors(setup: Setup, state: State) -> GroupFactors:
    """Gather the factors of q, with any scale that the search has learnt moved into Σ."""
    hyperparameters = state.hyperparameters
    scale = setup.search.scale(hyperparameters.search)
    tau = scale * setup.tau_of(hyperparameters)

    loadings = hyperparameters.loadings
    n_tasks, rank = loadings.shape
    spread = loadings_spread(loadings, hyperparameters.residual_shape, setup.n_latent_columns)
    loadings_mean = np.sqrt(tau * (1 + spread)) * loadings
    loadings_covariance = tau * spread / n_tasks * np.eye(rank)
    return GroupFactors(
        messages=state.messages,
        variances=state.grid.points,
        probabilities=state.variance_probabilities(),
        size=scale,
        tasks=state.tasks,
        roots=hyperparameters.group_roots,
        group_covariances=hyperparameters.group_covariances,
        loadings=QLoadings(loadings_mean, loadings_covariance),
        residual=tau * hyperparameters.residual_shape,
        tau=tau,
        background=_background_factor(setup, state),
        task_specific=_task_specific_factors(setup, state),
    )


def _mean_task_covariance(factors: GroupFactors) -> np.ndarray:
    """Give ⟨Σ⟩ = ⟨VVᵀ⟩ + τC, where ⟨VVᵀ⟩ = M_V M_Vᵀ + tr(S_V)·C."""
    m_v, s_v = factors.loadings
    return np.asarray(m_v @ m_v.T + factors.residual * (1 + np.trace(s_v) / factors.tau))


def _fitted_model(setup: Setup, state: State, factors: GroupFactors) -> Model:
    """Fill the learnt hyperparameters into the declared model."""
    problem = setup.problem
    hierarchy = setup.hierarchy
    hyperparameters = state.hyperparameters

    learnt: dict[str, Any] = {}
    learnt["noise_variance"] = filled_noise(problem, hyperparameters.noise, problem.declared.noise)
    if hierarchy.sizes_with_covariance:
        space = SearchSpace(hierarchy.wishart)
        learnt["group_covariance"] = space.at(hyperparameters.wishart_hyperparameters)
    if hierarchy.task_penalty:
        # The graphical lasso's estimate says all of Σ. Rounding can have left it asymmetric.
        twice_symmetric = factors.residual + factors.residual.T
        learnt["task_covariance"] = problem.preprocessing.task_matrix(twice_symmetric) / 2
        learnt["tau"] = None
        learnt["hold_scale"] = False
    elif hierarchy.task_covariance is None and (setup.holds_scale or not hierarchy.holds_scale):
        # A size that is held while the loadings move comes to a value of τ, like a learnt size.
        learnt["tau"] = factors.tau
        learnt["hold_scale"] = False
    if hierarchy.has_background:
        learnt["background_variance"] = hyperparameters.background_variance / factors.size

    model = dataclasses.replace(problem.declared, **learnt)
    return setup.search.fitted_model(hyperparameters.search, model)


class _WeightSummary(NamedTuple):
    """This holds what a fit reports of the weights."""

    distribution: Weights  # for prediction
    std: np.ndarray  # of each standardised weight, (P, features) in the model's order
    lfsr: np.ndarray
    fit_variance: np.ndarray  # of a typical new row's fitted value, (P,)


def _summarize_weights(setup: Setup, state: State) -> _WeightSummary:
    """Summarise the weights of the shrunk features and of the covariates."""
    problem = setup.problem
    shrunk = problem.layout.order
    covariates = problem.layout.covariates
    std = np.ones((problem.n_tasks, len(problem.layout.group_of_column)))
    lfsr = np.ones_like(std)
    std[:, shrunk], lfsr[:, shrunk] = marginals.shrunk_std_and_lfsr(setup, state)

    if problem.excluded is not None:
        # The covariates' marginals depend on the excluded features, so screening fills them in.
        independent = marginals.independent_weights(setup, state, std[:, shrunk])
        return _WeightSummary(independent, std, lfsr, marginals.new_row_fit_variance(setup, state))

    gaussian = marginals.gaussian_weights(setup, state)
    if len(covariates):
        std[:, covariates], lfsr[:, covariates] = gaussian_marginals(problem, gaussian, covariates)
    return _WeightSummary(gaussian, std, lfsr, gaussian_fit_variance(problem, gaussian))


def to_fit(setup: Setup, outcome: Outcome[State], runs: tuple[Run, ...]) -> Fit:
    """Make a fit from the best ascent. ``runs`` lists all the ascents that were made."""
    problem = setup.problem
    state = outcome.state
    hyperparameters = state.hyperparameters
    factors = _factors(setup, state)
    weights = _summarize_weights(setup, state)

    pip = None
    if problem.hierarchy.has_point_mass:
        pip = inclusion_by_feature(problem, 1 - state.null_probabilities())
    shared_noise = (hyperparameters.noise_loadings**2).sum(1) / np.diag(hyperparameters.noise)
    estimates = Estimates(
        std=weights.std,
        lfsr=weights.lfsr,
        task_covariance=_mean_task_covariance(factors),
        noise=hyperparameters.noise,
        fit_variance=weights.fit_variance,
        lfsr_counts_zero=True,
        pip=pip,
        shared_noise=shared_proportions(problem, shared_noise),
        annotation_effects=setup.search.annotation_effects(hyperparameters.search),
        statement_guide=hyperparameters.search.statement_guide,
        n_observations=count_observations(problem),
    )
    preprocessing = problem.preprocessing.with_parameters(hyperparameters.likelihood_parameters)
    model = with_likelihoods(
        _fitted_model(setup, state, factors), preprocessing.encoding.target_likelihoods
    )
    # The history is that of the objective. It is shifted so that it ends at the ELBO alone.
    excess = state.objective - elbo(setup, state)
    return build_fit(
        "vi",
        model,
        fit_status(outcome, runs),
        preprocessing,
        weights.distribution,
        estimates,
        scales=factors,
        elbo=np.array(outcome.history) - excess,
    )


def _rough_ascents(setup: Setup, starts: Sequence[str], rough: Stopping) -> list[Outcome[State]]:
    """Ascend from each start, far enough to compare them.

    A slow ascent waits for the others, so that it can be abandoned if it is far behind them.
    """
    outcomes: list[Outcome[State]] = []

    def against_others() -> Stopping:
        best_elbo = max((outcome.elbo for outcome in outcomes), default=-np.inf)
        return rough._replace(baseline_elbo=best_elbo)

    for start_name in starts:
        start = initial_state(setup, from_zero=start_name == "uniform")
        brief = against_others()._replace(max_iter=min(rough.max_iter, _MAX_FIRST_SWEEPS))
        outcomes.append(ascend(setup, start, brief))
    for index, outcome in enumerate(outcomes):
        if outcome.reason == Reason.OUT_OF_ITERATIONS and rough.max_iter > _MAX_FIRST_SWEEPS:
            outcomes[index] = ascend(setup, outcome.state, against_others(), outcome.history)
    return outcomes


def fit_guide(
    problem: Problem, initial_values: InitialValues, starts: Sequence[str], stopping: Stopping
) -> Fit:
    """Ascend from each start, and give the best fit.

    The start "ard" has the initial values, and goes first. The start "uniform" has no effects.
    Each ascent goes only far enough to be compared, and the best then goes on to converge.
    """
    with NUMPY.running(max(problem.n_components, problem.n_tasks)):
        setup = Setup(problem, initial_values)
        outcomes = _rough_ascents(setup, sorted(starts), stopping.roughly())
        best = best_outcome(outcomes)
        final = best
        if best.reason == Reason.CONVERGED:
            if not setup.has_exact_sweeps:
                stopping = stopping._replace(min_change=_INEXACT_FACTOR * stopping.min_change)
            final = ascend(setup, best.state, stopping, best.history)
        runs = tuple(
            (final if outcome is best else outcome).as_run("groups", start_name)
            for outcome, start_name in zip(outcomes, sorted(starts), strict=True)
        )
        return to_fit(setup, final, runs)
