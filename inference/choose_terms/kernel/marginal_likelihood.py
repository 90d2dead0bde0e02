"""This module learns a kernel's length scales from the marginal likelihood of some rows.

Each task of the working response has the covariance σ²K, with a σ² of its own, where

    K = I + Σ_i a_i L_i + bM

The L_i are the kernels of the linear fit and of any curves, and M is a Matérn-3/2 kernel with an
inverse length scale s_j for each input. Sample weights divide the noise I.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, lapack, solve_triangular
from scipy.optimize import minimize

from ...data.kernels import matern
from .working_sample import TINY, WorkingSample

# The length scales are learnt from up to this many rows, as the cost grows with their cube.
MAX_ROWS = 700
_MAX_STEPS = 30
# The search ends once a step raises the log posterior by less than this.
_TOLERANCE = 0.02
# The logarithms of the inverse length scales are Student-t about their mean, with unit scale.
_PRIOR_DOF = 4
# These bound the logarithms of the a_i and of b, and those of the s_j.
_LOG_VARIANCE_BOUNDS = (-8.0, 12.0)
_LOG_SCALE_BOUNDS = (-10.0, 8.0)
# The constant of each task has this multiple of the noise's variance.
_CONSTANT_VARIANCE = 10.0


class Kernel(NamedTuple):
    """These are the parameters of K."""

    multipliers: np.ndarray  # the a_i
    variance: float  # b
    inverse_scales: np.ndarray  # the s_j


def squared_distances(points: np.ndarray) -> np.ndarray:
    """Give the squared distances between all pairs of rows."""
    squares = np.einsum("nj,nj->n", points, points)
    return (squares[:, None] + squares - 2 * points @ points.T).clip(0)


class MarginalLikelihood:
    """This holds some rows, and evaluates their marginal likelihood under any ``Kernel``."""

    def __init__(self, sample: WorkingSample, z: np.ndarray, *other_columns: np.ndarray):
        """Take the inputs of M, n×inputs, and the columns of each L_i after the linear fit's."""
        roots = np.sqrt(sample.sample_weights)[:, None]
        self.z = np.nan_to_num(z)
        self.response = roots * sample.response
        self.weight_products = roots * roots.T
        all_columns = (sample.linear_columns, *other_columns)
        self.fixed_kernels = np.array([c @ c.T * self.weight_products for c in all_columns])

    def _factor(self, kernel: Kernel, correlations: np.ndarray | float) -> np.ndarray:
        """Give the Cholesky factor of K, if M holds these correlations."""
        covariance = np.tensordot(kernel.multipliers, self.fixed_kernels, 1)
        covariance += (_CONSTANT_VARIANCE + kernel.variance * correlations) * self.weight_products
        covariance[np.diag_indices_from(covariance)] += 1
        return cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)

    def _log_likelihoods(self, factor: np.ndarray, squares: np.ndarray) -> np.ndarray:
        """Give each task's log-likelihood at its best σ², from its yᵀK⁻¹y."""
        return -len(factor) / 2 * np.log(squares + TINY) - np.log(factor.diagonal()).sum()

    def correlations(self, kernel: Kernel, is_used: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Give M, from some or all of the inputs."""
        return matern(np.sqrt(squared_distances((self.z * kernel.inverse_scales)[:, is_used])))

    def by_task(self, kernel: Kernel, correlations: np.ndarray) -> np.ndarray:
        """Give each task's log marginal likelihood, if M holds these correlations."""
        factor = self._factor(kernel, correlations)
        whitened = solve_triangular(factor, self.response, lower=True, check_finite=False)
        return self._log_likelihoods(factor, (whitened**2).sum(0))

    def left_out_errors(self, kernel: Kernel) -> np.ndarray:
        """Give the error of predicting each row from all the others, n×P."""
        correlations = self.correlations(kernel) if kernel.variance else 0.0
        precision = _inverse(self._factor(kernel, correlations))
        return precision @ self.response / precision.diagonal()[:, None]

    def _with_gradient(self, kernel: Kernel) -> tuple[float, np.ndarray]:
        """Give the log marginal likelihood, and its gradient in ln a, ln b and ln s.

        For α_p = K⁻¹y_p, its gradient in K is G = ½ Σ_p (α_p α_pᵀ/σ_p² − K⁻¹). At the distance d,
        M has the derivative −3 exp(−√3d) s_j² (z_j − z_j′)² in ln s_j.
        """
        points = self.z * kernel.inverse_scales
        distances = np.sqrt(3 * squared_distances(points)) if kernel.variance else 0.0
        decay = np.exp(-distances)
        correlations = (1 + distances) * decay
        factor = self._factor(kernel, correlations)
        precision = _inverse(factor)
        solved = precision @ self.response
        squares = (solved * self.response).sum(0)
        n_rows, n_tasks = solved.shape
        gradient = (solved * n_rows / (squares + TINY) @ solved.T - n_tasks * precision) / 2

        by_multiplier = kernel.multipliers * np.tensordot(self.fixed_kernels, gradient, 2)
        gradient *= kernel.variance * self.weight_products
        by_variance = (gradient * correlations).sum()
        gradient *= decay
        by_scale = -6 * (gradient.sum(1) @ points**2 - (gradient @ points * points).sum(0))
        log_likelihood = self._log_likelihoods(factor, squares).sum()
        return log_likelihood, np.concatenate([by_multiplier, [by_variance], by_scale])

    def _maximize(self, start: Kernel) -> Kernel:
        """Maximise the posterior by L-BFGS. A variance b of zero stays zero."""
        n_multipliers = len(start.multipliers)

        def unpacked(logs: np.ndarray) -> Kernel:
            multipliers, (variance,), scales = np.split(
                np.exp(logs), [n_multipliers, n_multipliers + 1]
            )
            return Kernel(multipliers, variance if start.variance else 0.0, scales)

        def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._with_gradient(unpacked(logs))
            log_scales = logs[n_multipliers + 1 :]
            deviations = log_scales - log_scales.mean()
            value -= (_PRIOR_DOF + 1) / 2 * np.log1p(deviations**2 / _PRIOR_DOF).sum()
            pulls = (_PRIOR_DOF + 1) * deviations / (_PRIOR_DOF + deviations**2)
            gradient[n_multipliers + 1 :] -= pulls - pulls.mean()
            return -value, -gradient

        logs = np.log([*start.multipliers, start.variance or 1.0, *start.inverse_scales])
        bounds = [_LOG_VARIANCE_BOUNDS] * (n_multipliers + 1)
        bounds += [_LOG_SCALE_BOUNDS] * len(start.inverse_scales)
        typical_loss = self.response.size * np.log(len(self.response)) / 2
        options = {"maxiter": _MAX_STEPS, "ftol": _TOLERANCE / typical_loss}
        result = minimize(loss, logs, method="L-BFGS-B", jac=True, bounds=bounds, options=options)
        return unpacked(result.x)

    def best_without_matern(self) -> Kernel:
        """Learn the a_i, with b = 0."""
        return self._maximize(Kernel(np.ones(len(self.fixed_kernels)), 0, np.ones(self.z.shape[1])))

    def best(self, initial_scales: np.ndarray) -> Kernel:
        """Learn all the parameters, from the best of these rows of inverse length scales."""
        starts = [Kernel(np.ones(len(self.fixed_kernels)), 1.0, row) for row in initial_scales]
        values = [self.by_task(start, self.correlations(start)).sum() for start in starts]
        return self._maximize(starts[np.argmax(values)])


def _inverse(factor: np.ndarray) -> np.ndarray:
    """Invert a matrix, given its lower Cholesky factor."""
    lower, _ = lapack.dpotri(factor, lower=True)
    return lower + np.tril(lower, -1).T
