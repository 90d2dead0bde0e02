"""This module learns a kernel's length scales from the marginal likelihood of some rows.

Each task of the working response has the covariance σ²K, with a σ² of its own, where

    K = I + Σ_i a_i L_i + bM

The L_i are any fixed kernels, such as that of the linear fit. M is a Matérn-3/2 kernel with an
inverse length scale s_j for each input. Sample weights divide the noise I.

Each task also has a constant with a flat prior, so this is the restricted likelihood of REML. Under
any other prior, M could gain by posing as the noise, since that would shrink the constants.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, lapack, solve_triangular
from scipy.optimize import minimize

from ...data.kernels import matern
from .working_sample import TINY, WorkingSample

# The length scales are learnt from up to this many rows, as the cost grows with their cube.
MAX_ROWS = 700
_MAX_STEPS = 30
# A search that starts near its end takes at most this many steps.
_MAX_REFINING_STEPS = 15
# The search ends once a step raises the log posterior by less than this.
_TOLERANCE = 0.02
# The logarithms of the inverse length scales are Student-t about their mean, with unit scale.
_PRIOR_DOF = 4
# Those of the a_i and of b are normal about zero, with this standard deviation.
_LOG_VARIANCE_STD = 2.0
# These bound the logarithms of the a_i and of b, and those of the s_j.
_LOG_VARIANCE_BOUNDS = (-8.0, 12.0)
_LOG_SCALE_BOUNDS = (-10.0, 8.0)


class Kernel(NamedTuple):
    """These are the parameters of K."""

    multipliers: np.ndarray  # the a_i
    variance: float  # b
    inverse_scales: np.ndarray  # the s_j


class _Evaluation(NamedTuple):
    """This is a log marginal likelihood, with its gradients."""

    value: float
    by_log_variance: np.ndarray  # in the ln a_i and in ln b
    by_pair: np.ndarray  # in each element of M


def squared_distances(points: np.ndarray) -> np.ndarray:
    """Give the squared distances between all pairs of rows."""
    squares = np.einsum("nj,nj->n", points, points)
    return (squares[:, None] + squares - 2 * points @ points.T).clip(0)


def _pulls_of_prior(inverse_scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each ln s_j less their mean, and how hard the prior pulls it back."""
    deviations = np.log(inverse_scales) - np.log(inverse_scales).mean()
    return deviations, (_PRIOR_DOF + 1) * deviations / (_PRIOR_DOF + deviations**2)


def effective_parameters(inverse_scales: np.ndarray) -> float:
    """Count the length scales that the rows determined, as MacKay does for a weight decay."""
    deviations, pulls = _pulls_of_prior(inverse_scales)
    return 1 + float(deviations @ pulls)


class MarginalLikelihood:
    """This holds some rows, and evaluates their marginal likelihood under any ``Kernel``."""

    def __init__(self, sample: WorkingSample, z: np.ndarray, *fixed_columns: np.ndarray):
        """Take the inputs of M, n×inputs, and for each L_i the columns whose products it holds."""
        roots = np.sqrt(sample.sample_weights)[:, None]
        self.z = np.nan_to_num(z)
        self.response = roots * sample.response
        self.min_noise = sample.min_noise
        self.constant = roots
        self.weight_products = roots * roots.T
        kernels = [columns @ columns.T * self.weight_products for columns in fixed_columns]
        self.fixed_kernels = np.reshape(kernels, (len(kernels), len(z), len(z)))

    def _factor(self, kernel: Kernel, correlations: np.ndarray | float) -> np.ndarray:
        """Give the Cholesky factor of K, if M holds these correlations."""
        covariance = np.tensordot(kernel.multipliers, self.fixed_kernels, 1)
        covariance += kernel.variance * correlations * self.weight_products
        covariance[np.diag_indices_from(covariance)] += 1
        return cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)

    def _at_best_noise(self, factor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give each task's log-likelihood at its best σ², and that σ²."""
        whitened = solve_triangular(
            factor, np.hstack([self.constant, self.response]), lower=True, check_finite=False
        )
        constant, response = whitened[:, 0], whitened[:, 1:]
        information = constant @ constant
        squares = (response**2).sum(0) - (constant @ response) ** 2 / information
        dof = len(factor) - 1
        noise = np.maximum(squares / dof, self.min_noise) + TINY
        log_determinant = 2 * np.log(factor.diagonal()).sum() + np.log(information)
        return -(dof * np.log(noise) + squares / noise + log_determinant) / 2, noise

    def _precision(self, factor: np.ndarray) -> np.ndarray:
        """Give Q = K⁻¹ − K⁻¹11ᵀK⁻¹/(1ᵀK⁻¹1), which is K⁻¹ with the constant integrated out."""
        lower, _ = lapack.dpotri(factor, lower=True)
        inverse = lower + lower.T
        np.fill_diagonal(inverse, lower.diagonal())
        solved = inverse @ self.constant
        inverse -= solved / (self.constant.T @ solved) * solved.T
        return inverse

    def correlations(self, kernel: Kernel, is_used: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Give M, from some or all of the inputs."""
        return matern(np.sqrt(squared_distances((self.z * kernel.inverse_scales)[:, is_used])))

    def with_shuffled_inputs(self, kernel: Kernel, is_shuffled: np.ndarray) -> np.ndarray:
        """Give M, with the values of some inputs moved to other rows."""
        z = np.where(is_shuffled, np.roll(self.z, 1, axis=0), self.z)
        return matern(np.sqrt(squared_distances(z * kernel.inverse_scales)))

    def by_task(self, kernel: Kernel, correlations: np.ndarray) -> np.ndarray:
        """Give each task's log marginal likelihood, if M holds these correlations."""
        return self._at_best_noise(self._factor(kernel, correlations))[0]

    def left_out_errors(self, kernel: Kernel) -> np.ndarray:
        """Give the error of predicting each row from all the others, n×P."""
        precision = self._precision(self._factor(kernel, self.correlations(kernel)))
        return precision @ self.response / precision.diagonal()[:, None]

    def _with_gradient(self, kernel: Kernel, correlations: np.ndarray | float) -> _Evaluation:
        """Give the log marginal likelihood, and its gradients.

        For α_p = Qy_p, its gradient in K is ½ Σ_p (α_p α_pᵀ/σ_p² − Q).
        """
        factor = self._factor(kernel, correlations)
        log_likelihoods, noise = self._at_best_noise(factor)
        precision = self._precision(factor)
        solved = precision @ self.response
        gradient = (solved / noise @ solved.T - len(noise) * precision) / 2

        by_multiplier = kernel.multipliers * np.tensordot(self.fixed_kernels, gradient, 2)
        gradient *= kernel.variance * self.weight_products
        by_log_variance = np.append(by_multiplier, (gradient * correlations).sum())
        return _Evaluation(log_likelihoods.sum(), by_log_variance, gradient)

    def _log_posterior(self, logs: np.ndarray) -> tuple[float, np.ndarray]:
        """Give the log posterior of ln a, ln b and ln s, and its gradient.

        At the distance d, M has the derivative −3 exp(−√3d) s_j² (z_j − z_j′)² in ln s_j.
        """
        kernel = self._kernel(logs)
        points = self.z * kernel.inverse_scales
        distances = np.sqrt(3 * squared_distances(points))
        decay = np.exp(-distances)
        value, by_log_variance, by_pair = self._with_gradient(kernel, (1 + distances) * decay)
        by_pair *= decay
        by_log_scale = -6 * (by_pair.sum(1) @ points**2 - (by_pair @ points * points).sum(0))

        deviations, pulls = _pulls_of_prior(kernel.inverse_scales)
        value -= (_PRIOR_DOF + 1) / 2 * np.log1p(deviations**2 / _PRIOR_DOF).sum()
        return value, np.append(by_log_variance, by_log_scale - pulls + pulls.mean())

    def _kernel(self, logs: np.ndarray) -> Kernel:
        n_multipliers = len(self.fixed_kernels)
        multipliers, (variance,), scales = np.split(
            np.exp(logs), [n_multipliers, n_multipliers + 1]
        )
        return Kernel(multipliers, variance, scales)

    def _maximize(
        self,
        objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
        start: Kernel,
        max_steps: int = _MAX_STEPS,
    ) -> Kernel:
        """Maximise a function of the logarithms by L-BFGS, under the prior of the variances."""

        n_variances = len(self.fixed_kernels) + 1

        def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = objective(logs)
            pulls = np.where(np.arange(len(logs)) < n_variances, logs, 0) / _LOG_VARIANCE_STD**2
            return logs @ pulls / 2 - value, pulls - gradient

        logs = np.log([*start.multipliers, start.variance, *start.inverse_scales])
        bounds = [_LOG_VARIANCE_BOUNDS] * n_variances + [_LOG_SCALE_BOUNDS] * len(
            start.inverse_scales
        )
        typical_loss = self.response.size / 2
        options = {"maxiter": max_steps, "ftol": _TOLERANCE / typical_loss}
        result = minimize(loss, logs, method="L-BFGS-B", jac=True, bounds=bounds, options=options)
        return self._kernel(result.x)

    def best(self, initial_scales: np.ndarray) -> Kernel:
        """Learn all the parameters, from the best of these rows of inverse length scales."""
        starts = [Kernel(np.ones(len(self.fixed_kernels)), 1.0, row) for row in initial_scales]
        values = [self.by_task(start, self.correlations(start)).sum() for start in starts]
        return self._maximize(self._log_posterior, starts[np.argmax(values)])

    def refined(self, kernel: Kernel) -> Kernel:
        """Improve the parameters that were learnt from fewer rows."""
        return self._maximize(self._log_posterior, kernel, _MAX_REFINING_STEPS)

    def best_variances_at(self, correlations: np.ndarray) -> Kernel:
        """Learn the a_i and b, if M holds these correlations. The result has no length scales."""

        def log_likelihood(logs: np.ndarray) -> tuple[float, np.ndarray]:
            value, by_log_variance, _ = self._with_gradient(self._kernel(logs), correlations)
            return value, by_log_variance

        start = Kernel(np.ones(len(self.fixed_kernels)), 1.0, np.zeros(0))
        return self._maximize(log_likelihood, start)

    def best_variances(self, inverse_scales: np.ndarray) -> Kernel:
        """Learn the a_i and b at these inverse length scales. If all are zero, M is a constant."""
        correlations = self.correlations(Kernel(np.zeros(0), 1.0, inverse_scales))
        return self.best_variances_at(correlations)._replace(inverse_scales=inverse_scales)
