"""VI from each start, and from the best of them to a posterior."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...models._model import Model, with_likelihoods
from ...models._search_space import SearchSpace
from .._data.problem import Problem
from .._numerics.backend import JAX, map_arrays
from .._numerics.loop import Outcome, Status
from .._posterior import Posterior
from .._results.building import filled_noise, gaussian_fit_variance, gaussian_marginals
from .._results.factors import Factors
from .._results.fit import Estimates, Fit
from .._results.scales import VariationalScales
from .._results.weights import GaussianWeights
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
    weights = GaussianWeights.of(*state.weights, state.intercepts, problem.source.summary.n_rows)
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
    state, notices = map_arrays(np.array, outcome.state), problem.notices
    if outcome.status != Status.CONVERGED:
        notices += (
            f"VI did not converge in {len(outcome.history)} sweeps: the ELBO was still rising. "
            "Raise max_iter.",
        )
    fit = _record(problem, settings, state, outcome.history)
    return Posterior(
        method="vi",
        model=with_likelihoods(
            _fitted_model(problem, settings, state), fit.preprocessing.encoding.kinds
        ),
        converged=outcome.status == Status.CONVERGED,
        n_iter=len(outcome.history),
        notices=notices,
        _fit=fit,
    )


def run(
    problem: Problem,
    *,
    is_joint: bool,
    starts: Sequence[str],
    accelerate: bool,
    max_iter: int,
    tol: float,
    progress: bool,
) -> Posterior:
    outcomes = []
    with JAX.running(problem.n_axes):
        ascent = Ascent(problem, is_joint)
        for name in starts:
            start = ascent.sparse_start(max_iter) if name == "ard" else ascent.uniform_start()
            label = f"VI, {name} start" if progress else None
            outcomes.append(ascent.ascend(start, accelerate, max_iter, tol, label))
    finite = [outcome for outcome in outcomes if outcome.status != Status.UNSTABLE]
    if not finite:
        raise FloatingPointError(
            "The ELBO is not finite. Check that fixed hyperparameters suit the scale "
            "of the data, or leave standardize=True."
        )
    return _posterior(problem, ascent.settings, max(finite, key=lambda run: run.history[-1]))
