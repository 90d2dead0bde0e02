"""This module handles labels and missing targets, through ⟨ln p(y | f)⟩ of each observation.

The paper's guide fills in latent and missing values, and so penalises the variance of W as if all
had been observed. Here each fitted value f is taken as normal, and the expectation is found by
quadrature. The weights are then updated on a Gaussian working response, which has the score of that
expectation and the rows' mean information.

Of the covariance of a row's fitted values, only the variances of the rotated tasks are kept. Their
covariances add nothing on average over the rows.

In this module, v is the variance of a fitted value. Λ_n is the information of row n, which is minus
the second derivative of its log-likelihood in its fitted values, P×P.
"""

from typing import NamedTuple

import numpy as np

from ....models._arrays import Blocks, times_blocks
from ....models._likelihoods.tasks import ScoreSums, TaskLikelihoods
from ...conditionals.working_response import WorkingResponse, implied_score, newton_step
from ...data.batches import Batch
from ...data.regression import Data, Fits, Intercepts, Response, noise_variances
from ...numerics.backend import map_arrays
from .covariances import Scatter

# Expectations over a standard normal are taken by Gauss–Hermite quadrature, with this many nodes.
_N_NODES = 9
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(_N_NODES)
_NODE_WEIGHTS /= _NODE_WEIGHTS.sum()

# Correlated noise needs a P×P matrix for each row. Rows are taken in slices whose matrices have
# this many entries in all, to limit the memory.
_MAX_ENTRIES_PER_SLICE = 2**20
# The working response's information moves at most this proportion of the way to its new value,
# because that value is zero for labels that the fit separates.
_MAX_INFORMATION_STEP = 0.9
# An update of the noise counts at least this many residual degrees of freedom.
_MIN_DEGREES_OF_FREEDOM = 1.0
# No update takes a noise variance below this proportion of its old value.
_MIN_NOISE_RATIO = 0.25


class Predictor(NamedTuple):
    """This holds what a batch of rows needs to know of q, to find its fitted values and noise."""

    dual: np.ndarray  # the mean weights, in the form that ``Batch.fits`` takes
    intercepts: Intercepts
    to_original_tasks: np.ndarray  # the inverse of the tasks' rotation, P×P
    sparse_covariances: Blocks  # of the rotated weights, (G, P, size, size) for each batch
    row_rotation: np.ndarray  # a response times this gives the r rotated rows
    background_fit_variances: np.ndarray | None  # rotated, P×r; None without a background
    noise: np.ndarray  # Ψ
    correlated_tasks: np.ndarray  # those whose noise is correlated
    likelihood_parameters: np.ndarray


class ObservationSums(NamedTuple):
    """This holds the expected log-likelihood and its derivatives, summed over the rows."""

    log_likelihood: float
    score: Response  # the derivative in the mean of each fitted value
    fit_variance: np.ndarray  # Σ v, including the missing targets, (P,)
    weighted_information: np.ndarray  # Σ vΛ_n, P×P
    # Σ (Λ_n − Λ_n Cov(f_n) Λ_n), which is Ψ⁻¹ times the residual degrees of freedom, P×P
    residual_information: np.ndarray
    twice_noise_score: np.ndarray  # twice the derivative in Ψ, P×P
    parameter_scores: ScoreSums  # of the derivatives in the likelihoods' parameters


def _rotated_fit_variances(batch: Batch, predictor: Predictor, is_wide: bool) -> np.ndarray:
    """Give the variance that W and B add to each row's fitted value of each rotated task, n×P."""
    x = np.asarray(batch.features)
    covariances = predictor.sparse_covariances
    are_groups_single = all(blocks.shape[-1] == 1 for blocks in covariances)
    if are_groups_single:
        variances = x**2 @ np.asarray(covariances[0])[..., 0, 0]
    else:
        by_task = zip(*(blocks.swapaxes(0, 1) for blocks in covariances), strict=True)
        variances = np.transpose([np.vecdot(times_blocks(x, blocks), x) for blocks in by_task])

    if predictor.background_fit_variances is not None:
        # Find each row's squared coordinates along the r directions.
        if is_wide:
            squared_coordinates = predictor.row_rotation**2 / batch.sample_weights[:, None]
        else:
            squared_coordinates = (x @ predictor.row_rotation) ** 2
        variances += squared_coordinates @ predictor.background_fit_variances.T
    return variances


class _Expectations(NamedTuple):
    """This holds each observation's ⟨ℓ⟩ = ⟨ln p(y | f)⟩ and its derivatives, n×P."""

    log_likelihood: np.ndarray
    score: np.ndarray  # in the mean of f
    weighted_information: np.ndarray  # v times the information
    twice_log_noise_score: np.ndarray  # twice the derivative in ln σ²
    parameter_scores: np.ndarray  # (parameters, n, P)


def _expectations_by_quadrature(
    y: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    predictor: Predictor,
    likelihoods: TaskLikelihoods,
) -> _Expectations:
    """Take the expectations of observations whose noise is independent. Missing ones give zero.

    For f = mean + √v·ε, Stein's lemma gives the score ⟨εℓ⟩/√v and the information ⟨(1 − ε²)ℓ⟩/v.
    """
    noise_variance = np.diag(predictor.noise)
    parameters = predictor.likelihood_parameters
    std = np.sqrt(variance)
    no_variance = np.zeros_like(mean)

    log_likelihood = np.zeros(y.shape)
    score = np.zeros(y.shape)
    weighted_information = np.zeros(y.shape)
    log_noise_score = np.zeros(y.shape)
    parameter_scores = np.zeros((len(parameters), *y.shape))
    for node, weight in zip(_NODES, _NODE_WEIGHTS, strict=True):
        f = mean + node * std
        log_density, noise_derivative, parameter_derivatives = likelihoods.scores(
            y, f, no_variance, noise_variance, f, parameters
        )
        log_likelihood += weight * log_density
        score += weight * node * log_density / std
        weighted_information += weight * (1 - node**2) * log_density
        log_noise_score += weight * noise_derivative
        parameter_scores += weight * parameter_derivatives

    # For a Gaussian task, the derivative in ln σ² has a closed form.
    closed_form = np.nan_to_num(((y - mean) ** 2 + variance) / noise_variance - 1)
    return _Expectations(
        log_likelihood=log_likelihood,
        score=score,
        weighted_information=weighted_information,
        twice_log_noise_score=np.where(likelihoods.is_conjugate, closed_form, 2 * log_noise_score),
        parameter_scores=parameter_scores,
    )


class _CorrelatedTerms(NamedTuple):
    """This holds what the J tasks with correlated noise add to ``ObservationSums``."""

    log_likelihood: float
    score: np.ndarray  # of each row, n×J
    weighted_information: np.ndarray  # this and the following are sums over the rows, J×J
    residual_information: np.ndarray
    twice_noise_score: np.ndarray


def _observed_precisions(
    noise: np.ndarray, is_observed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give each row's Λ_n and ln|2πΨ_n|, for the block Ψ_n of the tasks that the row has.

    Λ_n is the inverse of Ψ_n, padded with zeros. Each pattern of missing targets is inverted once.
    """
    patterns, pattern_of_row = np.unique(is_observed, axis=0, return_inverse=True)
    are_both_observed = patterns[:, :, None] & patterns[:, None]
    blocks = np.where(are_both_observed, noise, np.eye(len(noise)))
    precisions = np.where(are_both_observed, np.linalg.inv(blocks), 0)
    log_determinants = np.linalg.slogdet(blocks).logabsdet + patterns.sum(1) * np.log(2 * np.pi)
    return precisions[pattern_of_row], log_determinants[pattern_of_row]


def _correlated_terms(
    residuals: np.ndarray,
    rotated_variances: np.ndarray,
    intercept_variances: np.ndarray,
    sample_weights: np.ndarray,
    predictor: Predictor,
) -> _CorrelatedTerms:
    """Take the expectations of the J Gaussian tasks whose noise is correlated, in closed form.

    A row with the residuals r_n has the score Λ_n r_n, and the expected log-likelihood

        −(ln|2πΨ_n| + r_nᵀΛ_n r_n + tr Λ_n Cov(f_n))/2

    ``residuals`` and ``intercept_variances`` are n×J, and ``rotated_variances`` is n×P.
    """
    tasks = predictor.correlated_tasks
    noise = predictor.noise[np.ix_(tasks, tasks)]
    information, log_determinants = _observed_precisions(noise, ~np.isnan(residuals))
    residuals = np.nan_to_num(residuals)
    score = (information @ residuals[..., None])[..., 0]

    to_tasks = predictor.to_original_tasks[tasks]
    from_weights = to_tasks * rotated_variances[:, None] @ to_tasks.T
    from_intercepts = intercept_variances[:, None] * np.eye(len(tasks))
    fit_covariances = from_weights + from_intercepts
    fit_std = np.einsum("naa->na", fit_covariances) ** 0.5
    leverages = information @ fit_covariances
    deviances = log_determinants + np.vecdot(score, residuals) + np.einsum("naa->n", leverages)

    def sum_over_rows(matrices: np.ndarray) -> np.ndarray:
        return np.tensordot(sample_weights, matrices, axes=1)

    residual_information = sum_over_rows(information - leverages @ information)
    return _CorrelatedTerms(
        log_likelihood=-sample_weights @ deviances / 2,
        score=score,
        weighted_information=sum_over_rows(information * fit_std[:, None] * fit_std[..., None]),
        residual_information=residual_information,
        twice_noise_score=score.T * sample_weights @ score - residual_information,
    )


def _row_slices(n_rows: int, n_tasks: int) -> list[slice]:
    """Cut the rows into slices that are short enough to hold a P×P matrix for each row."""
    length = max(_MAX_ENTRIES_PER_SLICE // n_tasks**2, 1)
    return [slice(start, start + length) for start in range(0, n_rows, length)]


def sum_observations(
    batch: Batch, predictor: Predictor, is_wide: bool, likelihoods: TaskLikelihoods
) -> ObservationSums:
    """Sum the expected log-likelihood, and its derivatives, over one batch of rows."""
    sample_weights = np.asarray(batch.sample_weights)
    noise_variance = np.diag(predictor.noise)
    correlated = predictor.correlated_tasks

    mean = np.asarray(batch.fits(predictor.dual, predictor.intercepts.mean, is_wide))
    rotated_variances = _rotated_fit_variances(batch, predictor, is_wide)
    intercept_variances = np.asarray(batch.intercepts**2 @ predictor.intercepts.variance.T)
    variance = rotated_variances @ predictor.to_original_tasks.T**2 + intercept_variances

    # First take the tasks whose noise is independent, by treating the others as missing.
    independent_targets = np.array(batch.targets)
    independent_targets[:, correlated] = np.nan
    expected = _expectations_by_quadrature(
        independent_targets, mean, variance, predictor, likelihoods
    )
    n_observed = sample_weights @ ~np.isnan(independent_targets)
    total_leverage = sample_weights @ expected.weighted_information
    log_likelihood = sample_weights @ expected.log_likelihood.sum(1)
    score = expected.score
    weighted_information = np.diag(total_leverage)
    residual_information = np.diag((n_observed - total_leverage) / noise_variance)
    twice_noise_score = np.diag(sample_weights @ expected.twice_log_noise_score / noise_variance)

    # Then add the tasks whose noise is correlated.
    if len(correlated):
        block = np.ix_(correlated, correlated)
        residuals = np.asarray(batch.targets - mean)[:, correlated]
        for rows in _row_slices(*mean.shape):
            terms = _correlated_terms(
                residuals[rows],
                rotated_variances[rows],
                intercept_variances[rows, correlated],
                sample_weights[rows],
                predictor,
            )
            log_likelihood += terms.log_likelihood
            score[rows, correlated] = terms.score
            weighted_information[block] += terms.weighted_information
            residual_information[block] += terms.residual_information
            twice_noise_score[block] += terms.twice_noise_score

    return ObservationSums(
        log_likelihood=log_likelihood,
        score=batch.response(score, is_wide),
        fit_variance=sample_weights @ variance,
        weighted_information=weighted_information,
        residual_information=residual_information,
        twice_noise_score=twice_noise_score,
        parameter_scores=ScoreSums.from_scores(expected.parameter_scores, sample_weights),
    )


def noise_scatter(
    noise: np.ndarray, sums: ObservationSums, tasks: np.ndarray, step: float
) -> Scatter:
    """Give a scatter of these tasks' noise that has the same derivative in Ψ as the ELBO.

    Its count is the largest number of residual degrees of freedom in any direction, over ``step``.
    """
    block = np.ix_(tasks, tasks)
    psi = noise[block]
    degrees_of_freedom = np.linalg.eigvals(psi @ sums.residual_information[block]).real.max()
    count = float(max(degrees_of_freedom, _MIN_DEGREES_OF_FREEDOM) / step)
    return Scatter(count * psi + psi @ sums.twice_noise_score[block] @ psi, count)


def best_noise_variances(
    variances: np.ndarray, sums: ObservationSums, data: Data, structure: str
) -> np.ndarray:
    """Give the σ² at which the ELBO's derivative is zero, from the present ``variances``, (P,).

    That is a task's squared error over its residual degrees of freedom, which are the number of its
    observations less their leverages. ``structure`` is the model's ``noise``.
    """
    degrees_of_freedom = variances * np.diag(sums.residual_information)
    degrees_of_freedom = np.maximum(degrees_of_freedom, _MIN_DEGREES_OF_FREEDOM)
    relative_errors = degrees_of_freedom + variances * np.diag(sums.twice_noise_score)
    relative_errors = np.maximum(relative_errors, _MIN_NOISE_RATIO * degrees_of_freedom)
    squared_errors = variances * relative_errors
    return np.asarray(noise_variances(data, squared_errors, degrees_of_freedom, structure))


def _mean_information(sums: ObservationSums) -> np.ndarray:
    """Give Π, the mean of Λ_n, with each row weighted by the variance of its fitted values."""
    return sums.weighted_information / np.sqrt(np.outer(sums.fit_variance, sums.fit_variance))


def first_working_response(fits: Fits, sums: ObservationSums) -> WorkingResponse[Response]:
    """Give the working response f + Π⁻¹·score, with its noise covariance Π⁻¹.

    Π is the rows' mean information, so regressing this response on the features is a Newton step
    with the Hessian Π ⊗ XᵀX.
    """
    noise = np.linalg.inv(_mean_information(sums))
    return WorkingResponse(newton_step(fits.response, sums.score, noise), noise)


def update_working_response(
    old_response: Response, old_noise: np.ndarray, fits: Fits, sums: ObservationSums, step: float
) -> WorkingResponse[Response]:
    """Move a working response's score and information part of the way to their new values."""
    old_information = np.linalg.inv(old_noise)
    information_change = _mean_information(sums) - old_information
    information = old_information + min(step, _MAX_INFORMATION_STEP) * information_change
    noise = np.linalg.inv(information)

    old_score = implied_score(old_response, fits.response, old_information)
    score = map_arrays(lambda old, new: old + step * (new - old), old_score, sums.score)
    return WorkingResponse(newton_step(fits.response, score, noise), noise)
