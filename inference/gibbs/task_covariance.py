"""This module draws the covariance of the weights between tasks, Σ = VVᵀ + τC.

C is the noise's correlation matrix if Σ follows the noise, and otherwise the identity. Its Cholesky
factor is called T. The *unit weights* W, P×n, are the weights that have the covariance Σ: each
column of a shared effect or of the background, divided by the root of its variance.

They follow the factor model W = VZ + errors, where the columns of V and of the errors are N(0, τC).
Multiplying by T⁻¹ *decorrelates* the tasks, so that the draws of the module ``factors`` apply.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...models._arrays import correlation_of
from ...models._constants import TAU_PRIOR
from ...models._hierarchy import Hierarchy
from .factors import FactorSums, Scatter, draw_error_variance, draw_factor_sums
from .random_draws import accepts
from .state import TaskCovariance


def _error_correlation(hierarchy: Hierarchy, noise_covariance: np.ndarray) -> np.ndarray:
    """Give C."""
    if hierarchy.follows_noise:
        return np.asarray(correlation_of(noise_covariance))
    return np.eye(len(noise_covariance))


def task_covariance_matrix(
    hierarchy: Hierarchy, parts: TaskCovariance, noise_covariance: np.ndarray
) -> np.ndarray:
    """Give Σ, from its parts and from Ψ."""
    if hierarchy.task_covariance is not None:
        return hierarchy.task_covariance
    correlation = _error_correlation(hierarchy, noise_covariance)
    return parts.loadings @ parts.loadings.T + parts.tau * correlation


class _Decorrelated(NamedTuple):
    """This is the factor model of the decorrelated unit weights, with a draw of Z."""

    root: np.ndarray  # T
    loadings: np.ndarray  # T⁻¹V
    scatter: Scatter  # of T⁻¹W
    sums: FactorSums

    def error_scatter(self, loadings: np.ndarray) -> Scatter:
        """Give the scatter of all columns that are N(0, τI), at these decorrelated loadings.

        They are the decorrelated columns of W − VZ and of V itself.
        """
        half = loadings @ (self.sums.gram @ loadings.T / 2 + loadings.T / 2 - self.sums.cross.T)
        products = self.scatter.products + half + half.T
        return Scatter(products, self.scatter.n_columns + loadings.shape[1])


def _draw_factor_scores(
    rng: np.random.Generator,
    current: TaskCovariance,
    unit_weights: np.ndarray,
    noise_covariance: np.ndarray,
    hierarchy: Hierarchy,
) -> _Decorrelated:
    """Decorrelate the tasks, and draw Z."""
    root = np.linalg.cholesky(_error_correlation(hierarchy, noise_covariance))
    weights = np.linalg.solve(root, unit_weights)
    loadings = np.linalg.solve(root, current.loadings)
    scatter = Scatter(weights @ weights.T, n_columns=weights.shape[1])
    sums = draw_factor_sums(rng, scatter, loadings, diagonal=np.full(len(root), current.tau))
    return _Decorrelated(root, loadings, scatter, sums)


def _inverse_precision_root(sums: FactorSums) -> np.ndarray:
    """Give the inverse of the Cholesky factor of I + ZZᵀ."""
    return np.linalg.inv(np.linalg.cholesky(np.eye(len(sums.gram)) + sums.gram))


def _draw_loadings(rng: np.random.Generator, model: _Decorrelated, tau: float) -> TaskCovariance:
    """Draw V given Z and τ.

    The rows of T⁻¹V have the precision (I + ZZᵀ)/τ, and the means T⁻¹WZᵀ(I + ZZᵀ)⁻¹.
    """
    inverse_root = _inverse_precision_root(model.sums)
    deviations = np.sqrt(tau) * rng.standard_normal(model.loadings.shape)
    loadings = (model.sums.cross @ inverse_root.T + deviations) @ inverse_root
    return TaskCovariance(model.root @ loadings, tau)


def _draw_loadings_at_held_scale(
    rng: np.random.Generator, model: _Decorrelated, tau: float
) -> TaskCovariance:
    """Take a Metropolis step for V and τ, when Σ is held to a mean diagonal of 1.

    The step is in U = T⁻¹V/√τ, which is standard normal under the prior, and which determines
    τ = 1/(1 + |TU|²/P). The proposal is the conditional that U would have if τ stayed as it is.
    """
    n_tasks = len(model.root)
    n_weights = n_tasks * model.scatter.n_columns
    inverse_root = _inverse_precision_root(model.sums)

    def tau_at(u: np.ndarray) -> float:
        return 1 / (1 + ((model.root @ u) ** 2).sum() / n_tasks)

    def proposal_mean(origin: np.ndarray) -> np.ndarray:
        return model.sums.cross @ inverse_root.T @ inverse_root / np.sqrt(tau_at(origin))

    def log_posterior_over_proposal(u: np.ndarray, origin: np.ndarray) -> float:
        tau = tau_at(u)
        squared_errors = model.sums.squared_errors(np.sqrt(tau) * u).sum()
        log_posterior = -(squared_errors / tau + n_weights * np.log(tau) + (u**2).sum()) / 2
        deviations = np.linalg.solve(inverse_root.T, (u - proposal_mean(origin)).T)
        log_proposal = -(deviations**2).sum() / 2
        return log_posterior - log_proposal

    current = model.loadings / np.sqrt(tau)
    proposal = proposal_mean(current) + rng.standard_normal(current.shape) @ inverse_root
    log_ratio = log_posterior_over_proposal(proposal, origin=current)
    log_ratio -= log_posterior_over_proposal(current, origin=proposal)
    if not accepts(rng, log_ratio):
        return TaskCovariance(model.root @ model.loadings, tau)
    new_tau = tau_at(proposal)
    return TaskCovariance(model.root @ (np.sqrt(new_tau) * proposal), new_tau)


def _draw_tau(rng: np.random.Generator, model: _Decorrelated, current: TaskCovariance) -> float:
    """Draw τ given Z and V, or from its prior if nothing depends on it."""
    errors = model.error_scatter(np.linalg.solve(model.root, current.loadings))
    if not errors.n_columns:
        return rng.lognormal(TAU_PRIOR.centre, TAU_PRIOR.std)
    n_errors = errors.n_columns * len(model.root)
    squared_errors = np.trace(errors.products)
    return float(draw_error_variance(rng, current.tau, squared_errors, n_errors, TAU_PRIOR))


def draw_task_covariance(
    rng: np.random.Generator,
    current: TaskCovariance,
    unit_weights: np.ndarray,
    noise_covariance: np.ndarray,
    hierarchy: Hierarchy,
    further_log_likelihood: Callable[[TaskCovariance], float],
) -> TaskCovariance:
    """Draw Z, then V, and then τ, given the unit weights.

    Any part of the background that is still integrated out also informs Σ, through
    ``further_log_likelihood``. So each draw is a proposal, to be accepted by that likelihood.
    """
    if hierarchy.task_covariance is not None:
        return current

    def accept_or_reject(old: TaskCovariance, proposal: TaskCovariance) -> TaskCovariance:
        log_ratio = further_log_likelihood(proposal) - further_log_likelihood(old)
        return proposal if accepts(rng, log_ratio) else old

    model = _draw_factor_scores(rng, current, unit_weights, noise_covariance, hierarchy)
    if hierarchy.holds_scale:
        proposal = _draw_loadings_at_held_scale(rng, model, current.tau)
    else:
        proposal = _draw_loadings(rng, model, current.tau)
    current = accept_or_reject(current, proposal)

    if hierarchy.learns_tau:
        proposal = current._replace(tau=_draw_tau(rng, model, current))
        current = accept_or_reject(current, proposal)
    return current


def draw_weight_scatter(
    rng: np.random.Generator,
    current: TaskCovariance,
    unit_weights: np.ndarray,
    noise_covariance: np.ndarray,
    hierarchy: Hierarchy,
) -> Scatter:
    """Give what the weights say about the noise's correlations C, at a new draw of Z.

    It is the scatter of the columns of (W − VZ)/√τ and of V/√τ, which are N(0, C). It has no
    columns unless Σ follows the noise.
    """
    if not hierarchy.follows_noise or hierarchy.task_covariance is not None:
        return Scatter(np.zeros_like(noise_covariance), n_columns=0)
    model = _draw_factor_scores(rng, current, unit_weights, noise_covariance, hierarchy)
    errors = model.error_scatter(model.loadings)
    return Scatter(model.root @ errors.products @ model.root.T / current.tau, errors.n_columns)
