"""This module tests whether EP has settled on a poor fixed point, and says where to start again.

Suppose that only the difference of two collinear features matters. Neither feature then shows any
effect while its partner is shrunk to zero, so EP can converge without either. The missed effect
stays in the residuals, which the principal components of the features can then predict.

Only the Gaussian tasks are tested.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincc

from ..numerics.backend import to_host
from ..numerics.design import principal_components
from . import tuning
from .iteration import Iterate, Iteration

# Ridge regression tries these penalties, as multiples of the largest eigenvalue.
_RIDGE_PENALTIES = np.geomspace(1e-10, 1e2, 49)
# This proportion of the largest eigenvalue is added to each, so that all can be divided by.
_EIGENVALUE_JITTER = 1e-12
# This is added too, in case every eigenvalue is zero.
_TINY = 1e-300


class _ResidualFit(NamedTuple):
    """A regression of one task's residuals on the principal components."""

    task: int
    shrinkage: np.ndarray  # the factor on each component's least squares coefficient


def _best_single_component(r_squared: np.ndarray, n_rows: float) -> _ResidualFit | None:
    """Find a component that explains more of a task's residuals than chance would, if any does.

    ``r_squared`` is (tasks, components). The p-value has Bonferroni's correction for all of them.
    """
    task, component = np.unravel_index(r_squared.argmax(), r_squared.shape)
    largest = min(r_squared[task, component], 1)
    p_value = betaincc(0.5, (n_rows - 1) / 2, largest) * r_squared.size
    if p_value < tuning.RESIDUAL_TEST_LEVEL:
        shrinkage = np.zeros(r_squared.shape[1])
        shrinkage[component] = 1
        return _ResidualFit(int(task), shrinkage)
    return None


def _best_ridge_fit(
    r_squared: np.ndarray, eigenvalues: np.ndarray, n_rows: float
) -> _ResidualFit | None:
    """Find a task whose residuals ridge regression predicts, by generalised cross-validation.

    This is needed with nearly as many features as rows, when a contrast of two features is spread
    over many components.
    """
    penalties = _RIDGE_PENALTIES[:, None] * eigenvalues.max()
    shrinkage = eigenvalues / (eigenvalues + penalties)  # (penalties, components)
    unexplained = 1 - (shrinkage * (2 - shrinkage)) @ r_squared.T  # (penalties, tasks)
    proportion_left = 1 - shrinkage.sum(1, keepdims=True) / n_rows
    errors = unexplained / proportion_left.clip(tuning.MIN_RIDGE_ROWS_LEFT) ** 2
    errors = np.where(proportion_left > tuning.MIN_RIDGE_ROWS_LEFT, errors, 1)
    penalty, task = np.unravel_index(errors.argmin(), errors.shape)
    if errors[penalty, task] < tuning.MAX_RIDGE_ERROR:
        return _ResidualFit(int(task), shrinkage[penalty])
    return None


def variances_for_restart(iteration: Iteration, iterate: Iterate) -> np.ndarray | None:
    """Give the extra variance of each feature's sites for a second run, (D,), if one is called for.

    It is the square of the weight that the fit has missed, plus the largest square of a weight that
    the fit already has. The result is None if the residuals show no missed effect.
    """
    problem = iteration.problem
    if not problem.hierarchy.likelihoods.is_conjugate.any():
        return None
    residuals = iteration.residuals(iterate)
    design = iteration.data.design
    eigenvalues, eigenvectors = map(
        np.asarray, iteration.backend.compile(principal_components)(design)
    )
    eigenvalues = eigenvalues + _EIGENVALUE_JITTER * eigenvalues.max() + _TINY

    coordinates = residuals.response @ eigenvectors
    # When D > N, the eigenvectors are the components themselves, which then have unit length.
    is_wide = len(eigenvalues) < design.matrix.shape[1]
    explained_squares = coordinates**2 if is_wide else coordinates**2 / eigenvalues
    total_squares = np.where(residuals.squares > 0, residuals.squares, np.inf)
    r_squared = np.asarray(explained_squares / total_squares[:, None])

    n_rows = float(problem.data.total) - 1  # The intercept has used one.
    residual_fit = _best_single_component(r_squared, n_rows)
    if residual_fit is None:
        residual_fit = _best_ridge_fit(r_squared, eigenvalues, n_rows)
    if residual_fit is None:
        return None
    coefficients = residual_fit.shrinkage * coordinates[residual_fit.task] / eigenvalues
    missed_weights = np.asarray(design.cross(eigenvectors @ coefficients))
    return missed_weights**2 + (iterate.linear.fits.weights**2).max(0)


def predicts_better(iteration: Iteration, iterate: Iterate, baseline: Iterate) -> bool:
    """Say whether the iterate has the lower leave-one-out errors, in their geometric mean."""
    errors = iteration.residuals(to_host(iterate)).leave_one_out_squares
    baseline_errors = iteration.residuals(to_host(baseline)).leave_one_out_squares
    return bool(np.log(errors / baseline_errors).sum() < 0)
