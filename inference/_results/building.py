"""From what a method found to the records of a fit."""

import numpy as np
from scipy.special import ndtr

from .._data.problem import Problem
from .._data.rows import row_slices
from .fit import Estimates, Fit
from .weights import GaussianWeights, MeanWeights


def gaussian_marginals(
    problem: Problem, weights: GaussianWeights, features: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviation and local false sign rate of these features' weights, (P, n)."""
    functionals = problem.preprocessing.weight_functionals()[features]
    pieces = row_slices(len(features), len(weights.covariance.spectrum))
    std = np.sqrt(np.vstack([weights.variance(functionals[rows]) for rows in pieces])).T
    return std, ndtr(-np.abs(weights.mean @ functionals.T) / np.where(std > 0, std, 1))


def gaussian_fit_variance(problem: Problem, weights: GaussianWeights) -> np.ndarray:
    total = weights.covariance.fit_variance() + weights.offset_variance @ problem.data.offset_norms
    return np.asarray(total / problem.data.total)


def offsets_only(problem: Problem, elbo: np.ndarray | None) -> Fit:
    """The fit when no task has anything to learn from."""
    n_features = len(problem.preprocessing.x_mean)
    estimates = Estimates(
        std=np.zeros((0, n_features)),
        lfsr=np.zeros((0, n_features)),
        task_covariance=np.zeros((0, 0)),
        noise=np.zeros((0, 0)),
        fit_variance=np.zeros(0),
    )
    weights = MeanWeights(np.zeros((0, n_features + 1)), np.zeros(0))
    return Fit(problem.preprocessing, weights, estimates, elbo=elbo)


def filled_noise(problem: Problem, noise: np.ndarray, kind: str) -> float | np.ndarray | None:
    """Ψ of the fitted tasks as the ``noise_variance`` of a model of all tasks."""
    if not problem.hierarchy.learns_noise:
        return problem.declared.noise_variance
    if kind == "shared":
        return float(np.diag(noise)[problem.hierarchy.likelihoods.has_noise][0])
    of_all_tasks = problem.preprocessing.task_matrix(noise)
    return of_all_tasks if kind == "correlated" else np.diag(of_all_tasks)
