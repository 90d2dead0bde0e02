"""This module fits the latent factors of each row, through which the tasks share noise.

The likelihood of observation (n, p) sees η = f + L_p·z, where f is its fitted value, L holds the
loadings, and the row's r factors are z ~ N(0, I). So Ψ = LLᵀ + diag(d), where d is each task's
*unique* noise variance.

Let T be the diagonal matrix of the site precisions τ of a row's observations, and let g hold their
scores. Then

    Q = (I + LᵀTL)⁻¹    is the covariance of z
    z̄ = Lᵀg             is the mean of z, at a fixed point
    Λ = T − TLQLᵀT      is the precision of the row's fitted values, with z integrated out

The module ``loadings`` learns L from the sums that are taken here.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, namespace, outer
from ..conditionals.loadings import NoiseDerivatives
from . import tuning

# The proportion of a precision that is left without one site is floored here, despite rounding.
_MIN_CAVITY_PROPORTION = 1e-14
# This is added to the diagonal of ΣΛ, which is singular in a batch that never observes some task.
_PRECISION_JITTER = 1e-12
# This keeps a leverage of zero from being divided by.
_TINY = 1e-300


class FactorSums(NamedTuple):
    """The sums over rows that concern the factors."""

    at_mean_weights: NoiseDerivatives  # as if the weights were known to be at their means
    fitted_precision: Array  # the part of each ΣΛ_pp that the weights have taken up, (P,)
    precision: Array | None  # ΣΛ, P×P; None unless all tasks are Gaussian

    def derivatives(self, loadings: Array, rotation: Array, leverages: Array) -> NoiseDerivatives:
        """Allow for the noise that the weights have fitted, which the residuals lack.

        That adds Fᵀdiag(leverages)FL to the score of L, for the rotation F and the mean leverage of
        a row in each rotated task. Those leverages are too small if some targets are missing, so
        the matrix is first rescaled to have the diagonal ``fitted_precision``.
        """
        scales = (self.fitted_precision / (leverages @ rotation**2 + _TINY))[:, None] ** 0.5
        added_score = scales * (
            rotation.T @ (leverages[:, None] * (rotation @ (scales * loadings)))
        )
        score = self.at_mean_weights.loadings_score + added_score
        return self.at_mean_weights._replace(loadings_score=score)


class RowFactors(NamedTuple):
    """What a batch of rows keeps from one iteration to the next."""

    mean: Array  # z̄, (rows, r)
    cavity_variance: Array  # of L_p·z, without the site of observation (n, p): (rows, P)


def _flat_outer(rows: Array) -> Array:
    """Give the outer product of each row with itself, flattened: (rows, r) → (rows, r²)."""
    return outer(rows).reshape(len(rows), -1)


def update_factors(
    old: RowFactors, loadings: Array, score: Array, precision: Array, has_log_rate: np.ndarray
) -> tuple[RowFactors, Array]:
    """Take a Newton step for the factors of each row. Also give their covariances Q, (rows, r, r).

    ``score`` and ``precision`` are (rows, P). A row's step is shortened if it would move far in any
    task that ``has_log_rate`` marks, because the information of a count has no bound.
    """
    xp = namespace(score)
    n_rows, n_factors = old.mean.shape
    loading_products = _flat_outer(loadings)
    information = (precision @ loading_products).reshape(n_rows, n_factors, n_factors)
    covariance = xp.linalg.inv(xp.eye(n_factors) + information)

    factor_score = score @ loadings - old.mean
    move = (covariance @ factor_score[..., None])[..., 0]
    if has_log_rate.any():
        largest_shift = xp.abs(move @ loadings[has_log_rate].T).max(1, keepdims=True)
        move = move / xp.maximum(largest_shift / tuning.MAX_FACTOR_STEP, 1)

    variance = covariance.reshape(n_rows, -1) @ loading_products.T  # of L_p·z
    cavity_variance = variance / (1 - precision * variance).clip(_MIN_CAVITY_PROPORTION)
    return RowFactors(old.mean + move, cavity_variance), covariance


def _sum_row_precisions(
    covariance: Array, loadings: Array, precision: Array, sample_weights: Array
) -> Array:
    """Give ΣΛ, P×P. With Q = CCᵀ, the sum of the terms TLQLᵀT is a single matrix product."""
    xp = namespace(precision)
    roots = xp.linalg.cholesky(covariance).mT @ loadings.T  # CᵀLᵀ, (rows, r, P)
    roots = roots * (precision * sample_weights[:, None] ** 0.5)[:, None]
    stacked_roots = roots.reshape(-1, len(loadings))
    diagonal = (precision * sample_weights[:, None]).sum(0) + _PRECISION_JITTER
    return xp.diag(diagonal) - stacked_roots.T @ stacked_roots


def factor_sums(
    factors: RowFactors,
    covariance: Array,
    loadings: Array,
    score: Array,
    precision: Array,
    cavity_variance: Array,
    sample_weights: Array,
    *,
    are_all_gaussian: bool,
) -> FactorSums:
    """Sum the scores and the information of L and d over a batch of rows.

        ∂ ln Z/∂L = Σ (g z̄ᵀ − TLQ)        ∂ ln Z/∂d = Σ (g² − τ/(1 + τv))/2

    v is ``cavity_variance``, which is that of η.
    """
    n_tasks, n_factors = loadings.shape
    by_task = (n_tasks, n_factors, n_factors)
    z = factors.mean
    weighted_precision = precision * sample_weights[:, None]

    summed_covariances = (weighted_precision.T @ covariance.reshape(len(z), -1)).reshape(by_task)
    from_means = score.T @ (z * sample_weights[:, None])
    from_covariances = (summed_covariances @ loadings[..., None])[..., 0]

    row_precision_diagonals = weighted_precision / (1 + precision * factors.cavity_variance)  # Λ_pp
    expected_squared_score = precision / (1 + precision * cavity_variance)
    fitted_precision = row_precision_diagonals.sum(0) - sample_weights @ expected_squared_score

    summed_precision = None
    if are_all_gaussian:
        summed_precision = _sum_row_precisions(covariance, loadings, precision, sample_weights)
    at_mean_weights = NoiseDerivatives(
        loadings_score=from_means - from_covariances,
        loadings_information=(row_precision_diagonals.T @ _flat_outer(z)).reshape(by_task),
        unique_noise_score=sample_weights @ (score**2 - expected_squared_score) / 2,
    )
    return FactorSums(at_mean_weights, fitted_precision.clip(0), summed_precision)
