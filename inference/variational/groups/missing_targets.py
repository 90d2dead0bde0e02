"""This module passes over rows of correlated Gaussian targets, of which some are missing.

The part of Ψ that belongs to a row's observed targets is Ψ_n. Its inverse is padded with zeros.
``targets.py`` explains why the ELBO is corrected. Here the correction has a closed form, which
gives every row the same cavity, whose covariance U comes from the mean leverages.
"""

from typing import NamedTuple

import numpy as np

from ...data.batches import Batch
from ...data.regression import Response
from .fitted_values import MAX_LEVERAGE, Predictor, fitted_values

# Rows are taken in slices whose P×P matrices have this many entries in all, to limit the memory.
_MAX_ENTRIES_PER_SLICE = 2**20


class GaussianSums(NamedTuple):
    """These are sums over the rows, where a row has the score g = Ψ_n⁻¹(y − ⟨f⟩)."""

    log_likelihood: float  # with the correction
    score: Response
    score_products: np.ndarray  # Σ ggᵀ, P×P
    residual_information: np.ndarray  # Σ (Ψ + U)_n⁻¹, which is what that sum should be


def _cavity_variances(predictor: Predictor) -> np.ndarray:
    """Give the variance of each rotated task's fitted value without its own row, (P,)."""
    leverages = np.minimum(predictor.mean_leverages, MAX_LEVERAGE)
    return leverages / (1 - leverages)


def cavity_covariance(predictor: Predictor) -> np.ndarray:
    """Give U, P×P."""
    backward = np.asarray(predictor.tasks.backward)
    return backward * _cavity_variances(predictor) @ backward.T


def _row_slices(n_rows: int, n_tasks: int) -> list[slice]:
    """Cut the rows into slices that are short enough to hold a P×P matrix for each row."""
    length = max(_MAX_ENTRIES_PER_SLICE // n_tasks**2, 1)
    return [slice(start, start + length) for start in range(0, n_rows, length)]


def _patterns(is_observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List the distinct patterns of observed targets, and give the pattern of each row."""
    _, first_rows, pattern_of_row = np.unique(
        np.packbits(is_observed, axis=1), axis=0, return_index=True, return_inverse=True
    )
    return is_observed[first_rows], pattern_of_row


def _observed_precisions(
    covariance: np.ndarray, patterns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give the inverse of each pattern's part C_n of a covariance, and ln|2πC_n|."""
    are_both_observed = patterns[:, :, None] & patterns[:, None]
    blocks = np.where(are_both_observed, covariance, np.eye(len(covariance)))
    precisions = np.where(are_both_observed, np.linalg.inv(blocks), 0)
    log_determinants = np.linalg.slogdet(blocks).logabsdet + patterns.sum(1) * np.log(2 * np.pi)
    return precisions, log_determinants


def sum_gaussian_rows(batch: Batch, predictor: Predictor, is_wide: bool) -> GaussianSums:
    """Take the sums over one batch of rows.

    Let rotated task k have the mean leverage v_k and the cavity variance u_k. A row with the
    residuals r has the corrected log-likelihood

        −(ln|2π(Ψ + U)_n| + rᵀΨ_n⁻¹r + Σ_k (v_k − ln(1 + u_k)))/2
    """
    sample_weights = np.asarray(batch.sample_weights)
    mean = batch.fits(predictor.dual, predictor.intercepts.mean, is_wide)
    residuals = np.asarray(batch.targets - mean)
    is_observed = ~np.isnan(residuals)
    residuals = np.nan_to_num(residuals)
    predictive_covariance = predictor.noise + cavity_covariance(predictor)

    score = np.empty_like(residuals)
    deviances = np.empty(len(residuals))
    residual_information = np.zeros_like(predictor.noise)
    for rows in _row_slices(*residuals.shape):
        patterns, pattern_of_row = _patterns(is_observed[rows])
        noise_precisions, _ = _observed_precisions(predictor.noise, patterns)
        score[rows] = np.matvec(noise_precisions[pattern_of_row], residuals[rows])
        precisions, log_determinants = _observed_precisions(predictive_covariance, patterns)
        deviances[rows] = log_determinants[pattern_of_row]
        pattern_weights = np.bincount(pattern_of_row, sample_weights[rows])
        residual_information += np.tensordot(pattern_weights, precisions, axes=1)
    deviances += np.vecdot(score, residuals)
    deviances += (predictor.mean_leverages - np.log1p(_cavity_variances(predictor))).sum()
    return GaussianSums(
        log_likelihood=-sample_weights @ deviances / 2,
        score=batch.response(score, is_wide),
        score_products=score.T * sample_weights @ score,
        residual_information=residual_information,
    )


def expected_gaussian_log_likelihood(batch: Batch, predictor: Predictor, is_wide: bool) -> float:
    """Give the batch's term of the ELBO, −Σ (ln|2πΨ_n| + rᵀΨ_n⁻¹r + tr Ψ_n⁻¹Cov(f))/2."""
    fitted = fitted_values(batch, predictor, is_wide)
    backward = np.asarray(predictor.tasks.backward)
    residuals = np.asarray(batch.targets - fitted.mean)
    is_observed = ~np.isnan(residuals)
    residuals = np.nan_to_num(residuals)

    deviances = np.empty(len(residuals))
    for rows in _row_slices(*residuals.shape):
        patterns, pattern_of_row = _patterns(is_observed[rows])
        by_pattern = _observed_precisions(predictor.noise, patterns)
        precisions, log_determinants = (values[pattern_of_row] for values in by_pattern)
        rotated_precisions = (backward * (precisions @ backward)).sum(1)
        deviances[rows] = (
            log_determinants
            + np.vecdot(np.matvec(precisions, residuals[rows]), residuals[rows])
            + np.vecdot(rotated_precisions, fitted.leverages[rows])
            + np.einsum("npp,np->n", precisions, fitted.intercept_variances[rows])
        )
    return float(-batch.sample_weights @ deviances / 2)
