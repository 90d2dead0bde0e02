"""This module passes over rows of any targets, whose noise is independent given the row's factors.

The likelihood of an observation sees η = f + L_p·z, for the row's factors z ~ N(0, I), of which
there may be none. The working response has the noise covariance Π⁻¹ = LLᵀ + diag(1/t), as if every
observation of a task had the precision t. Given f, q(z) has the covariance that those precisions
imply. Its mean z̄ is fitted for each row.

An observation's *cavity* is the distribution of its η without that precision t, and has the
variance u. The cavity's mean is chosen so that, with the exact likelihood, η has its mean under q.
The likelihood then acts like a normal site with the score g and the precision τ. ``targets.py``
explains why the ELBO is corrected with these cavities.
"""

from typing import NamedTuple

import numpy as np

from ....models._arrays import outer
from ....models._likelihoods.tasks import ScoreSums, TaskLikelihoods
from ...conditionals.weight_information import InformationSums, information_sums
from ...data.batches import Batch
from ...data.regression import Response
from .fitted_values import MAX_LEVERAGE, FittedValues, Predictor, fitted_values

# A cavity has at least this variance, relative to 1/t, whatever the rounding.
_MIN_CAVITY_VARIANCE = 1e-12

# The rows' factors take Newton steps until one gains less than this for an average row...
_FACTOR_TOLERANCE = 1e-3
# ...but no more than this many.
_MAX_FACTOR_STEPS = 10
# If a row's next step would still gain more than this, its factors have failed, and start afresh.
_MAX_CREDIBLE_GAIN = 10.0
# No such step moves a log rate by more than this, as the information of a count has no bound.
_MAX_LOG_RATE_STEP = 1.0
# Nor does it move a label's latent value by more than this. A label that is predicted with near
# certainty carries almost no information, so its Newton step could be arbitrarily long.
_MAX_LATENT_STEP = 2.0


class ObservationSums(NamedTuple):
    """These are sums over the rows. Those with a single axis have an entry for each task."""

    log_likelihood: float  # with the correction, and less the KL divergence of the rows' factors
    score: Response
    score_products: np.ndarray  # Σ ggᵀ, P×P
    residual_information: np.ndarray  # what that sum should be, P×P
    tilted_variance: np.ndarray  # Σ u/(1 + τu), the variance of η under the exact likelihood
    weighted_precision: np.ndarray  # Σ τu/(1 + τu)
    stretch_information: np.ndarray  # Σ τ⟨f⟩², the information on a factor that multiplies f
    degrees_of_freedom: np.ndarray  # Σ 1/(1 + τu), over the observed targets
    log_noise_score: np.ndarray  # the derivative in the logarithm of the unique noise variance
    loadings_information: np.ndarray  # Σ z̄z̄ᵀτ/(1 + τu), (P, factors, factors)
    parameter_scores: ScoreSums  # of the derivatives in the likelihoods' parameters
    by_weight: InformationSums | None  # None if the pass was not asked for these


def unique_variances(covariance: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Give the diagonal of a covariance between the tasks, less that of LLᵀ, (P,)."""
    return np.diag(covariance) - (loadings**2).sum(1)


def common_precisions(predictor: Predictor) -> np.ndarray:
    """Give t, (P,)."""
    backward = np.asarray(predictor.tasks.backward)
    return 1 / unique_variances(backward @ backward.T, predictor.noise_loadings)


def _residual_precisions(fitted: FittedValues, predictor: Predictor) -> np.ndarray:
    """Give the diagonal a of Π − Π Cov(f) Π for each row, n×P.

    Under q, η has the variance 1/t − a/t². Its cavity has the variance 1/a − 1/t.
    """
    from_weights = (1 - fitted.leverages) @ np.asarray(predictor.tasks.forward) ** 2
    return from_weights - fitted.intercept_variances @ predictor.response_precision**2


def _row_costs(fitted: FittedValues, factors: np.ndarray, predictor: Predictor) -> np.ndarray:
    """Give KL(q(z | f) ‖ p(z)) + Σ_p t_p Var(η_p)/2 for each row, (n,).

    That is (|z̄|² + ln|I + Lᵀdiag(t)L| + tr Π Cov(f))/2.
    """
    loadings = predictor.noise_loadings
    information = loadings.T * common_precisions(predictor) @ loadings
    log_determinant = np.linalg.slogdet(np.eye(len(information)) + information).logabsdet
    leverages = fitted.total_leverages(predictor.response_precision)
    return ((factors**2).sum(1) + log_determinant + leverages) / 2


class _Sites(NamedTuple):
    """These describe each observation at some value of its row's factors, n×P."""

    mean: np.ndarray  # of η
    score: np.ndarray  # g, which is zero for a missing target
    precision: np.ndarray  # τ, likewise


def _match_sites(
    y: np.ndarray,
    mean: np.ndarray,
    cavity_variance: np.ndarray,
    predictor: Predictor,
    likelihoods: TaskLikelihoods,
) -> _Sites:
    """Give the sites of observations whose η has this mean."""
    score, precision = likelihoods.apply(
        lambda likelihood: likelihood._match_site,
        y,
        mean,
        cavity_variance,
        unique_variances(predictor.noise, predictor.noise_loadings),
        parameters=predictor.likelihood_parameters,
    )
    is_missing = np.isnan(y)
    return _Sites(mean, np.where(is_missing, 0.0, score), np.where(is_missing, 0.0, precision))


class _FactorStep(NamedTuple):
    """This is a Newton step for the factors of n rows."""

    move: np.ndarray  # (n, factors)
    gain: np.ndarray  # in each row's objective, to second order, (n,)
    score_change: np.ndarray  # of each observation, to first order, n×P


def _factor_step(
    y: np.ndarray,
    sites: _Sites,
    factors: np.ndarray,
    predictor: Predictor,
    likelihoods: TaskLikelihoods,
) -> _FactorStep:
    """Find the step (I + Lᵀdiag(τ)L)⁻¹(Lᵀg − z̄) for each row.

    An outlier under a heavy-tailed likelihood has no information, and a step would overshoot. So
    such a likelihood counts with at least the precision t.
    """
    loadings = predictor.noise_loadings
    n_rows, n_factors = factors.shape
    has_heavy_tails = likelihoods.has_noise & ~likelihoods.is_latent_normal & ~np.isnan(y)
    min_precision = np.where(has_heavy_tails, common_precisions(predictor), 0)
    precision = np.maximum(sites.precision, min_precision)

    information = precision @ outer(loadings).reshape(len(loadings), -1)
    information = np.eye(n_factors) + information.reshape(n_rows, n_factors, n_factors)
    factor_score = sites.score @ loadings - factors
    move = np.linalg.solve(information, factor_score[..., None])[..., 0]

    max_shifts = np.select(
        [likelihoods.has_unbounded_information, likelihoods.is_label],
        [_MAX_LOG_RATE_STEP, _MAX_LATENT_STEP],
        np.inf,
    )
    length = 1 / np.abs(move @ loadings.T / max_shifts).max(1, initial=1)
    gain = length * (1 - length / 2) * np.vecdot(move, factor_score)
    move *= length[:, None]
    return _FactorStep(move, gain, score_change=-precision * (move @ loadings.T))


def no_factors(batch: Batch, n_factors: int) -> np.ndarray:
    """Give factors of zero, from which a batch's first Newton step starts."""
    return np.zeros((len(batch.targets), n_factors))


class _FittedRows(NamedTuple):
    """These are n rows, whose factors are within one short step of their best values."""

    fitted: FittedValues
    cavity_variance: np.ndarray  # u, n×P
    factors: np.ndarray  # z̄ before that step, (n, factors)
    sites: _Sites  # at those factors
    last_step: _FactorStep


def _fit_rows(
    batch: Batch,
    factors: np.ndarray,
    predictor: Predictor,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
) -> _FittedRows:
    """Find the cavities and the sites of a batch, and fit its factors from these first values."""
    y = np.asarray(batch.targets)
    sample_weights = np.asarray(batch.sample_weights)
    loadings = predictor.noise_loadings
    fitted = fitted_values(batch, predictor, is_wide)
    t = common_precisions(predictor)
    min_residual_precision = (1 - MAX_LEVERAGE) * np.diag(predictor.response_precision)
    a = np.maximum(_residual_precisions(fitted, predictor), min_residual_precision)
    u = np.maximum(1 / a - 1 / t, _MIN_CAVITY_VARIANCE / t)

    if not loadings.size:
        sites = _match_sites(y, fitted.mean, u, predictor, likelihoods)
        no_step = _FactorStep(factors, np.zeros(len(y)), np.zeros_like(y))
        return _FittedRows(fitted, u, factors, sites, no_step)

    for n_steps in range(1, _MAX_FACTOR_STEPS + 1):
        sites = _match_sites(y, fitted.mean + factors @ loadings.T, u, predictor, likelihoods)
        step = _factor_step(y, sites, factors, predictor, likelihoods)
        is_short = sample_weights @ step.gain <= _FACTOR_TOLERANCE * sample_weights.sum()
        if is_short or n_steps == _MAX_FACTOR_STEPS:
            break
        factors = factors + step.move
    return _FittedRows(fitted, u, factors, sites, step)


def _residual_information(
    fitted: FittedValues, sample_weights: np.ndarray, diagonals: np.ndarray, predictor: Predictor
) -> np.ndarray:
    """Sum Π − Π Cov(f) Π over the rows, with these ``diagonals`` in place of its own, n×P."""
    forward = np.asarray(predictor.tasks.forward)
    precision = predictor.response_precision
    information = forward.T * (sample_weights @ (1 - fitted.leverages).clip(0)) @ forward
    information -= precision * (sample_weights @ fitted.intercept_variances) @ precision
    np.fill_diagonal(information, sample_weights @ diagonals)
    return information


def sum_observations(
    batch: Batch,
    factors: np.ndarray,
    predictor: Predictor,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
    sums_by_weight: bool = False,
) -> tuple[ObservationSums, np.ndarray]:
    """Take the sums over one batch of rows. Also give their factors, for the next pass.

    If its cavity gives an observation the predictive density Z, its corrected log-likelihood is

        ln Z + (g²u + ln(1 + tu) − t·Var(η))/2
    """
    y = np.asarray(batch.targets)
    sample_weights = np.asarray(batch.sample_weights)
    noise = unique_variances(predictor.noise, predictor.noise_loadings)
    rows = _fit_rows(batch, factors, predictor, is_wide, likelihoods)
    u = rows.cavity_variance
    mean, g, tau = rows.sites
    predictive = likelihoods.scores(
        y, mean - u * g, u, noise, mean, predictor.likelihood_parameters
    )
    at_mean = predictive.log_densities + g**2 * u / 2
    # A label's term can be positive only if it lies so far out that its site was not found.
    is_binary = likelihoods.is_label & ~likelihoods.is_class
    at_mean = np.where(is_binary, -np.abs(at_mean), at_mean)
    has_settled = rows.last_step.gain < _MAX_CREDIBLE_GAIN
    by_row = (at_mean + np.log1p(common_precisions(predictor) * u) / 2).sum(1)
    by_row += np.where(has_settled, rows.last_step.gain, 0.0)
    by_row -= _row_costs(rows.fitted, rows.factors, predictor)

    g = g + rows.last_step.score_change
    factors = rows.factors + rows.last_step.move
    variance_ratio = 1 / (1 + tau * u)  # of the tilted distribution to the cavity
    information = tau * variance_ratio
    # For a Gaussian task, the derivative in the noise has a closed form.
    log_noise_scores = np.where(
        likelihoods.is_conjugate, noise * (g**2 - information) / 2, predictive.log_noise_scores
    )
    weighted_information = sample_weights[:, None] * information.clip(0)
    sums = ObservationSums(
        log_likelihood=sample_weights @ by_row,
        score=batch.response(g, is_wide),
        score_products=g.T * sample_weights @ g,
        residual_information=_residual_information(
            rows.fitted, sample_weights, information, predictor
        ),
        tilted_variance=sample_weights @ (u * variance_ratio),
        weighted_precision=sample_weights @ (u * information),
        stretch_information=sample_weights @ (tau.clip(0) * rows.fitted.mean**2),
        degrees_of_freedom=sample_weights @ np.where(np.isnan(y), 0, variance_ratio),
        log_noise_score=sample_weights @ log_noise_scores,
        loadings_information=np.tensordot(weighted_information, outer(factors), (0, 0)),
        parameter_scores=ScoreSums.from_scores(predictive.parameter_scores, sample_weights),
        by_weight=information_sums(batch, tau, u) if sums_by_weight else None,
    )
    # A failed step must not spoil the next pass.
    return sums, np.where(has_settled[:, None] & np.isfinite(factors), factors, 0.0)


def expected_log_likelihood(
    batch: Batch,
    factors: np.ndarray,
    predictor: Predictor,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
) -> tuple[float, np.ndarray]:
    """Give the batch's term of the ELBO, Σ ⟨ln p(y | η)⟩ − KL(q(z | f) ‖ p(z)), and its factors."""
    loadings = predictor.noise_loadings
    rows = _fit_rows(batch, factors, predictor, is_wide, likelihoods)
    t = common_precisions(predictor)
    variance = (1 / t - _residual_precisions(rows.fitted, predictor) / t**2).clip(0)
    expected = likelihoods.expected_log_likelihood(
        batch.targets,
        rows.sites.mean,
        variance,
        unique_variances(predictor.noise, loadings),
        predictor.likelihood_parameters,
    )
    divergences = _row_costs(rows.fitted, rows.factors, predictor) - variance @ t / 2
    return float(batch.sample_weights @ (expected.sum(1) - divergences)), rows.factors
