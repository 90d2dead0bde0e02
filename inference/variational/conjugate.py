"""This module has the updates of q(μ) and of a full noise covariance Ψ, which all guides share."""

from collections.abc import Callable

import numpy as np

from ...models._arrays import Array, Scalar, correlation_of
from ..data.regression import (
    Data,
    Intercepts,
    NoisePrior,
    Response,
    intercept_posterior,
    shrink_correlation,
)

# These fractions of a step are compared. Zero is among them, so that the ELBO never falls.
_STEP_LENGTHS = (0.0, 0.1, 0.4, 1.0)


def intercept_factor(data: Data, response: Response, noise: Array) -> Intercepts:
    """Return q(μ), and likewise the factors of the covariates' weights, given Ψ as ``noise``.

    The exact posterior of μ has the precision NΨ⁻¹ plus the prior's. q(μ) is independent
    normals that have its means, and the diagonal of its precision.
    """
    is_diagonal = not np.triu(noise, 1).any()
    if is_diagonal:
        return intercept_posterior(data, response, np.diag(noise))
    noise_precision = np.linalg.inv(noise)
    prior = data.intercept_prior
    prior_precision = np.eye(len(noise)) / prior.variance.T[:, None]
    # There is one P×P system for each covariate, and one for the constant.
    precisions = data.intercept_norms[:, None, None] * noise_precision + prior_precision
    linear_terms = (noise_precision @ response.of_intercepts + prior.mean / prior.variance).T
    means = np.linalg.solve(precisions, linear_terms[..., None])[..., 0]
    return Intercepts(mean=means.T, variance=1 / np.einsum("cpp->pc", precisions))


def with_marginal_variances(q: Intercepts, prior: Intercepts, noise: Array) -> Intercepts:
    """Widen the variances of q(μ) to marginal variances, for reporting.

    Under correlated noise, q holds the variance of each task's intercept given the other tasks'.
    That overstates the information in the data by the factor Ψ_pp (Ψ⁻¹)_pp.
    """
    overstatement = np.diag(noise) * np.diag(np.linalg.inv(noise))
    information = (1 / q.variance - 1 / prior.variance) / overstatement[:, None]
    return q._replace(variance=1 / (information + 1 / prior.variance))


def intercepts_divergence(q: Intercepts, prior: Intercepts) -> float:
    """Return KL(q(μ) ‖ p(μ)), including the covariates' weights."""
    variance_ratio = q.variance / prior.variance
    terms = (
        variance_ratio + (q.mean - prior.mean) ** 2 / prior.variance - 1 - np.log(variance_ratio)
    )
    return float(np.sum(terms) / 2)


def log_noise_prior(prior: NoisePrior, variances: Array) -> float:
    """Return the log density of the noise variances, −Σ(n₀ ln σ² + s₀/σ²)/2, up to a constant."""
    return float(-np.sum(prior.counts * np.log(variances) + prior.squares / variances) / 2)


def _best_step(objective: Callable[[Array], Scalar], start: Array, end: Array) -> Array:
    """Return the best of a few points on the line from ``start`` to ``end``, both included."""
    trials = [start + length * (end - start) for length in _STEP_LENGTHS]
    values = np.nan_to_num([objective(trial) for trial in trials], nan=-np.inf)
    return trials[values.argmax()]


def correlated_noise_step(
    variances: Array,
    correlation: Array,
    errors: Array,
    total: Scalar,
    scatter: Scalar,
    n_columns: float,
    floor: Array,
    *,
    must_rise: bool = True,
    prior: NoisePrior | None = None,
) -> tuple[Array, Array]:
    """Move σ² and C in Ψ = diag(σ) C diag(σ) as far as raises the ELBO, and return them.

        variances, correlation    the present σ², (P,), and C, P×P
        errors, total             the residuals' expected products E, P×P, over N rows
        scatter, n_columns        the scatter U, P×P, of m columns whose prior covariance is C
        floor                     the smallest noise variances, (P,), which are added to diag(E)/N
        prior                     any imaginary errors, which are added to diag(E) and to N

    The terms of the ELBO that depend on Ψ are

        −(N ln|Ψ| + tr Ψ⁻¹E + m ln|C| + tr C⁻¹U)/2

    σ² steps towards diag(E)/N, because the σ² that is best given a shrunk C would be far too small.
    C takes the step of Fisher scoring, to T − C diag(λ) C. There T pools U with the shrunk
    correlations of E, and the Lagrange multipliers λ keep a unit diagonal. Without
    ``must_rise``, that whole step is taken if it is valid, and so the present C is forgotten.
    """
    errors = errors + np.diag(total * floor)
    noise_prior = prior or NoisePrior(*np.zeros((2, len(errors))))
    proposed_variances = (np.diag(errors) + noise_prior.squares) / (total + noise_prior.counts)
    pooled_count = total + n_columns
    error_correlation = shrink_correlation(correlation_of(errors), total)
    pooled = (total * error_correlation + scatter) / pooled_count
    multipliers = np.linalg.lstsq(correlation**2, np.diag(pooled) - 1)[0]
    proposed_correlation = correlation_of(pooled - (correlation * multipliers) @ correlation)
    if not must_rise and np.linalg.eigvalsh(proposed_correlation)[0] > 0:
        return proposed_variances, proposed_correlation

    def twice_elbo(stacked: Array) -> Scalar:
        """Evaluate twice the terms above. The first row of ``stacked`` is σ², and C is below it."""
        trial_variances = stacked[0]
        values, vectors = np.linalg.eigh(stacked[1:])
        std = np.sqrt(trial_variances)
        pooled_scatter = errors / np.outer(std, std) + scatter
        trace = (vectors * (pooled_scatter @ vectors)).sum(0) @ (1 / values)
        log_determinants = (
            pooled_count * np.log(values).sum() + total * np.log(trial_variances).sum()
        )
        return 2 * log_noise_prior(noise_prior, trial_variances) - trace - log_determinants

    # Step σ² and C together, and then σ² alone, in case C has held it back.
    present = np.vstack([variances, correlation])
    best = _best_step(twice_elbo, present, np.vstack([proposed_variances, proposed_correlation]))
    best = _best_step(twice_elbo, best, np.vstack([proposed_variances, best[1:]]))
    return best[0], best[1:]
