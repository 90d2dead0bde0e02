"""The updates of q(μ) and of a full Ψ, which every guide shares."""

from collections.abc import Callable

import numpy as np

from ...models._arrays import Array, Scalar, correlation_of
from ...models._constants import INTERCEPT_VARIANCE
from ..data.regression import Data, Intercepts, Response, intercept_posterior, shrink_correlation

_STEP_LENGTHS = 0.0, 0.1, 0.4, 1.0


def intercept_factor(data: Data, response: Response, noise: Array) -> Intercepts:
    """q(μ) under the noise covariance Ψ: independent normals at the means of the exact posterior,
    whose precision is NΨ⁻¹ + I/25. The covariates' weights are alike.
    """
    if not np.triu(noise, 1).any():
        return intercept_posterior(data, response, np.diag(noise))
    precision, identity = np.linalg.inv(noise), np.eye(len(noise))
    total = data.intercept_norms[:, None, None] * precision + identity / INTERCEPT_VARIANCE
    mean = np.linalg.solve(total, (precision @ response.of_intercepts).T[..., None])
    return Intercepts(mean[..., 0].T, 1 / np.einsum("cpp->pc", total))


def with_marginal_variances(q: Intercepts, noise: Array) -> Intercepts:
    """To report. Under correlated noise, q has each task's variance given the others."""
    gain = np.diag(noise) * np.diag(np.linalg.inv(noise))
    from_data = (1 / q.variance - 1 / INTERCEPT_VARIANCE) / gain[:, None]
    return q._replace(variance=1 / (from_data + 1 / INTERCEPT_VARIANCE))


def intercepts_divergence(q: Intercepts) -> float:
    """KL(q(μ) ‖ p(μ))."""
    ratio = q.variance / INTERCEPT_VARIANCE
    return float(np.sum(ratio + q.mean**2 / INTERCEPT_VARIANCE - 1 - np.log(ratio)) / 2)


def _best_step(objective: Callable[[Array], Scalar], old: Array, new: Array) -> Array:
    """The highest of a few points from one to the other, the first included."""
    trials = [old + length * (new - old) for length in _STEP_LENGTHS]
    return trials[np.nan_to_num(list(map(objective, trials)), nan=-np.inf).argmax()]


def correlated_noise_step(
    variances: Array,
    old: Array,
    errors: Array,
    total: Scalar,
    scatter: Scalar,
    n_columns: float,
    floor: Array,
) -> tuple[Array, Array]:
    """σ² and C in Ψ = diag(σ) C diag(σ) each take a step, as far as raises the ELBO.

    With the ``errors`` E of N rows, and the ``scatter`` U of m columns that have the covariance C,
    the ELBO holds −(N ln|Ψ| + tr Ψ⁻¹E + m ln|C| + tr C⁻¹U)/2. σ² steps towards diag(E)/N. C takes
    the step of Fisher's scoring, T − C diag(λ) C, where T pools E, with its correlations shrunk,
    and U, and λ keeps a unit diagonal. The σ² that is best given a shrunk C would be far too small.
    """
    errors = errors + np.diag(total * floor)
    wanted, count = np.diag(errors) / total, total + n_columns
    pooled = (total * shrink_correlation(correlation_of(errors), total) + scatter) / count
    multipliers = np.linalg.lstsq(old**2, np.diag(pooled) - 1)[0]
    correlation = correlation_of(pooled - old * multipliers @ old)

    def objective(point: Array) -> Scalar:
        """Its first row is σ², and the rest is C."""
        (values, vectors), std = np.linalg.eigh(point[1:]), np.sqrt(point[0])
        whole = errors / np.outer(std, std) + scatter
        misfit = (vectors * (whole @ vectors)).sum(0) @ (1 / values)
        return -misfit - count * np.log(values).sum() - total * np.log(point[0]).sum()

    point = _best_step(objective, np.vstack([variances, old]), np.vstack([wanted, correlation]))
    point = _best_step(objective, point, np.vstack([wanted, point[1:]]))
    return point[0], point[1:]
