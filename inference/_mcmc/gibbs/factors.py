"""Draws for a covariance that is LLᵀ plus a diagonal, as Σ is and Ψ can be."""

from typing import NamedTuple

import numpy as np

from ....models._constants import TAU_PRIOR
from ....models._hierarchy import Hierarchy
from .state import TaskCovariance


class Scores(NamedTuple):
    """The sums of R = LZ + noise, whose columns are independent, once Z is drawn."""

    gram: np.ndarray  # ZZᵀ
    cross: np.ndarray  # RZᵀ
    squares: np.ndarray  # of each row of R

    def errors(self, loadings: np.ndarray) -> np.ndarray:
        """The squares of each row of R − LZ."""
        return self.squares + (loadings * (loadings @ self.gram - 2 * self.cross)).sum(1)


def draw_scores(
    rng: np.random.Generator, columns: np.ndarray, loadings: np.ndarray, diagonal: np.ndarray
) -> Scores:
    """Z | R has the precision A = I + LᵀD⁻¹L and the mean A⁻¹LᵀD⁻¹R."""
    scaled, rank = loadings.T / diagonal, loadings.shape[1]
    whiten = np.linalg.inv(np.linalg.cholesky(np.eye(rank) + scaled @ loadings))
    scores = whiten.T @ (whiten @ scaled @ columns + rng.standard_normal((rank, columns.shape[1])))
    return Scores(scores @ scores.T, columns @ scores.T, (columns**2).sum(1))


def draw_variance(
    rng: np.random.Generator,
    current: np.ndarray | float,
    errors: np.ndarray | float,
    count: np.ndarray | float,
    prior: tuple[float, float],
) -> np.ndarray:
    """A Metropolis step under a log-normal prior, which proposes errors/χ²(count)."""
    (centre, spread), shape = prior, np.shape(current)
    trial = errors / rng.chisquare(count, shape)
    gain = ((np.log(current) - centre) ** 2 - (np.log(trial) - centre) ** 2) / (2 * spread**2)
    return np.where(gain > -rng.standard_exponential(shape), trial, current)


def low_rank(loadings: np.ndarray, tau: float) -> TaskCovariance:
    return TaskCovariance(loadings @ loadings.T + tau * np.eye(len(loadings)), loadings, tau)


def _held(
    rng: np.random.Generator, old: TaskCovariance, scores: Scores, whiten: np.ndarray, count: int
) -> TaskCovariance:
    """A Metropolis step for U = V/√τ, where τ = 1/(1 + |U|²/P) holds the size of Σ.

    It proposes from the conditional at the present τ, whose precision is (whitenᵀ whiten)⁻¹.
    """

    def tau_of(u: np.ndarray) -> float:
        return 1 / (1 + (u**2).sum() / len(u))

    def mean_from(u: np.ndarray) -> np.ndarray:
        return scores.cross @ whiten.T @ whiten / np.sqrt(tau_of(u))

    def log_weight(u: np.ndarray, source: np.ndarray) -> float:
        tau, distance = tau_of(u), np.linalg.solve(whiten.T, (u - mean_from(source)).T)
        misfit = scores.errors(np.sqrt(tau) * u).sum() / tau + count * np.log(tau)
        return ((distance**2).sum() - misfit - (u**2).sum()) / 2

    u = old.loadings / np.sqrt(old.tau)
    trial = mean_from(u) + rng.standard_normal(u.shape) @ whiten
    if log_weight(trial, u) - log_weight(u, trial) < -rng.exponential():
        return old
    return low_rank(np.sqrt(tau_of(trial)) * trial, tau_of(trial))


def draw_task_covariance(
    rng: np.random.Generator, old: TaskCovariance, white: np.ndarray, hierarchy: Hierarchy
) -> TaskCovariance:
    """Z, then V, then τ, given the shared weights over their √v, P×n.

    The rows of V have the precision (I + ZZᵀ)/τ and the means WZᵀ(I + ZZᵀ)⁻¹.
    """
    if hierarchy.task_covariance is not None:
        return old
    scores = draw_scores(rng, white, old.loadings, np.full(len(white), old.tau))
    whiten = np.linalg.inv(np.linalg.cholesky(np.eye(hierarchy.rank) + scores.gram))
    if hierarchy.holds_scale:
        return _held(rng, old, scores, whiten, white.size)
    shifts = np.sqrt(old.tau) * rng.standard_normal(old.loadings.shape)
    loadings, tau = (scores.cross @ whiten.T + shifts) @ whiten, old.tau
    if hierarchy.learns_tau and (count := white.size + loadings.size):
        errors = scores.errors(loadings).sum() + (loadings**2).sum()
        tau = float(draw_variance(rng, tau, errors, count, TAU_PRIOR))
    elif hierarchy.learns_tau:
        tau = rng.lognormal(*TAU_PRIOR)
    return low_rank(loadings, tau)
