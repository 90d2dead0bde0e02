"""This module gives the posterior of a new row's linear predictor f, in the user's units.

That posterior is a mixture of equally likely normals. A sampler has one component for each draw,
and VI and EP have a single one. Each component also has the noise variance σ² that the likelihood
then needs.

A task's noise Ψ_pp has two parts. The *shared* part is normal and correlated with other tasks, and
counts as variance of f. The *unique* part is the likelihood's σ².
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, logsumexp

from ...models._arrays import correlation_of, diagonal, outer
from ...models._likelihoods.classes import contrast_variances
from ..data.rows import row_slices
from ..data.tables import Matrix, dense_floats
from .fit import Fit
from .known_targets import condition_on_known_targets
from .new_rows import NewRows, filled_rows, linear_predictor
from .terms import random_variance

# A Student-t is approximated by a mixture of this many normals.
_N_TAIL_COMPONENTS = 48

# With this many degrees of freedom a Student-t is as good as normal, and its quantiles are finite.
_MAX_TAIL_DOF = 1e6

# The next two size the chunks of rows. A likelihood that is integrated by quadrature takes about
# this many floats for each observation and component.
_FLOATS_PER_QUADRATURE = 50

# Conditioning on known targets takes about this many P×P matrices for each row.
_MATRICES_TO_CONDITION = 8

# This stands in for a variance of zero, where one is divided by.
_TINY_VARIANCE = 1e-300


class Mixture(NamedTuple):
    """These are equally likely normals for f. The arrays broadcast to (components, rows, P)."""

    mean: np.ndarray
    variance: np.ndarray
    noise: np.ndarray  # the likelihood's σ²


def split_noise(fit: Fit, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split the noise variances Ψ_pp of all tasks, (..., P), into their shared and unique parts."""
    preprocessing = fit.preprocessing
    proportions = fit.estimates.shared_noise
    if proportions is not None:
        proportions = preprocessing.all_tasks(proportions)
    shared, unique = preprocessing.likelihoods.split_noise(noise, proportions)
    return np.asarray(shared), np.asarray(unique)


def shared_noise_variance(fit: Fit) -> np.ndarray:
    """Give the shared part of each task's noise, (P,), on the standardised scale.

    A count is not scaled, so for a count this is also in the user's units.
    """
    noise = np.diag(fit.preprocessing.task_matrix(fit.estimates.noise))
    shared, _ = split_noise(fit, noise)
    return shared


# The mixtures of new rows.


def predictive_mixtures(
    fit: Fit, inputs: Matrix, known_targets: np.ndarray | None = None
) -> Iterator[tuple[slice, NewRows, Mixture]]:
    """Yield the rows in chunks, each as its slice of ``inputs``, its ``NewRows`` and its mixture.

    With ``known_targets``, which is N×P and has NaN for an unknown target, condition on them.
    """
    preprocessing = fit.preprocessing
    tail_factors = _tail_factors(fit)
    shared_noise, unique_noise = split_noise(fit, _noise_by_component(fit))
    if not shared_noise.any():
        shared_noise = np.zeros(())  # so that the variance need not be repeated for each component
    floats_per_row = _floats_per_row(
        fit, len(tail_factors), is_conditioned=known_targets is not None
    )

    for chunk in row_slices(inputs.shape[0], floats_per_row):
        rows = filled_rows(fit, inputs[chunk])
        internal_rows = preprocessing.internal_features(rows.features)
        internal_mean, internal_variance = fit.weights.components(internal_rows)
        mean = linear_predictor(fit, rows, internal_mean)
        variance = preprocessing.y_scale**2 * preprocessing.all_tasks(internal_variance)

        if known_targets is None:
            added_variance = rows.from_missing + rows.from_terms + shared_noise
            mixture = Mixture(mean, variance + added_variance, unique_noise)
        else:
            # A sampler's mixture is first replaced by one normal with the same moments.
            from_weights = mean.var(0) + variance.mean(0)
            covariance = _covariance_from_weights(fit, internal_rows, from_weights)
            covariance = _add_remaining_covariances(fit, inputs[chunk], rows, covariance)
            covariance = _without_common_shifts(fit, covariance)
            known = preprocessing.encoding.with_trials(inputs[chunk], known_targets[chunk])
            mixture = _conditioned(fit, mean.mean(0), covariance, known)

        widened = mixture._replace(
            variance=tail_factors * mixture.variance,
            noise=tail_factors * mixture.noise * rows.noise_factors,
        )
        yield chunk, rows, widened


def _noise_by_component(fit: Fit) -> np.ndarray:
    """Give Ψ_pp in the user's units, for each of a sampler's draws or else once, (draws, 1, P)."""
    preprocessing = fit.preprocessing
    if fit.chains is None:
        noise = np.diag(fit.estimates.noise)[None]
    else:
        noise = fit.chains.noise_variances().reshape(-1, len(fit.estimates.noise))
    return preprocessing.all_tasks(noise[:, None], fill=1.0) * preprocessing.y_scale**2


def _tail_factors(fit: Fit) -> np.ndarray:
    """Give the factors on the variance that widen a normal to a Student-t, (components, 1, P).

    They are evenly spaced quantiles of ν/χ²(ν), where ν is the degrees of freedom of the noise.
    """
    if fit.estimates.noise_dof is None:
        return np.ones((1, 1, 1))
    dof = fit.preprocessing.all_tasks(fit.estimates.noise_dof, fill=np.inf)
    probabilities = (np.arange(_N_TAIL_COMPONENTS) + 0.5) / _N_TAIL_COMPONENTS
    chi_squares = chdtri(np.minimum(dof, _MAX_TAIL_DOF), probabilities[:, None, None])
    return np.where(np.isfinite(dof), dof / chi_squares, 1.0)


def _floats_per_row(fit: Fit, n_tail_components: int, *, is_conditioned: bool) -> int:
    """Estimate the memory that the prediction of one row takes."""
    preprocessing = fit.preprocessing
    n_tasks = len(preprocessing.y_mean)
    floats_per_task = fit.weights.n_components * n_tail_components
    if is_conditioned:
        floats_per_task += _MATRICES_TO_CONDITION * n_tasks
    if preprocessing.likelihoods.needs_variance_correction.any():
        floats_per_task += _FLOATS_PER_QUADRATURE * n_tail_components
    if preprocessing.likelihoods.is_class.any():
        floats_per_task += _FLOATS_PER_QUADRATURE + n_tasks  # An interval takes a K×K matrix.
    return len(preprocessing.x_mean) + floats_per_task * n_tasks


# Conditioning on the known targets of a row.


def _noise_covariance(fit: Fit) -> np.ndarray:
    """Give Ψ for all tasks, in the user's units."""
    preprocessing = fit.preprocessing
    return preprocessing.task_matrix(fit.estimates.noise) * outer(preprocessing.y_scale)


def _covariance_from_weights(
    fit: Fit, internal_rows: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """Give the covariance of f that is due to the weights, (n, P, P), with this diagonal, n×P."""
    unscaled = fit.preprocessing.task_matrix(fit.weights.between_tasks(internal_rows))
    return unscaled * outer(np.sqrt(variance / diagonal(unscaled).clip(_TINY_VARIANCE)))


def _add_remaining_covariances(
    fit: Fit, inputs: Matrix, rows: NewRows, covariance: np.ndarray
) -> np.ndarray:
    """Add what the tasks share through their noise, a new level and any missing feature."""
    preprocessing = fit.preprocessing
    covariance = covariance + _noise_covariance(fit)

    if rows.from_terms.any():
        task_correlation = correlation_of(preprocessing.task_matrix(fit.estimates.task_covariance))
        covariance += task_correlation * outer(np.sqrt(rows.from_terms))

    if rows.from_missing.any():
        encoding = preprocessing.encoding
        unfilled, _ = encoding.expanded(inputs)
        _, from_features = preprocessing.feature_model.fill(
            dense_floats(unfilled), encoding, fit.coef, outer
        )
        # The remainder is due to the uncertainty of the weights, and is taken as independent.
        remainder = rows.from_missing - diagonal(from_features)
        covariance += from_features + np.eye(covariance.shape[-1]) * remainder[:, None]
    return covariance


def _without_common_shifts(fit: Fit, covariance: np.ndarray) -> np.ndarray:
    """Give each block of classes the common shift that makes them nearly independent, (n, P, P).

    Only the classes' variances are used later, and a shift that changes no probability must not
    count in them. Let independent classes have the same differences, with the variances v. The
    block's mean under the weights 1/v is replaced by a new variable with the variance 1/Σ(1/v).
    """
    n_rows, n_tasks, _ = covariance.shape
    for tasks in fit.preprocessing.likelihoods.class_blocks:
        block = np.ix_(np.arange(n_rows), tasks, tasks)
        centring = np.eye(len(tasks)) - 1 / len(tasks)
        centred_variances = diagonal(centring @ covariance[block] @ centring)
        precisions = 1 / contrast_variances(centred_variances).clip(1)  # The noise alone is 1.
        shift_variance = 1 / precisions.sum(1)[:, None, None]

        transform = np.tile(np.eye(n_tasks), (n_rows, 1, 1))
        transform[block] -= shift_variance * precisions[:, None]
        covariance = transform @ covariance @ transform.mT
        covariance[block] += shift_variance
    return covariance


def _conditioned(
    fit: Fit, mean: np.ndarray, covariance: np.ndarray, known_targets: np.ndarray
) -> Mixture:
    """Give f as one normal, given each row's known targets.

    ``mean``, n×P, and ``covariance``, (n, P, P), are those of f plus all of the noise.
    """
    likelihoods = fit.preprocessing.likelihoods
    is_latent_normal = likelihoods.is_latent_normal
    noise = np.diag(_noise_covariance(fit))

    # Noise that is normal stays in the covariance. Any other noise is left to the likelihood.
    _, unique_noise = split_noise(fit, noise)
    non_normal_noise = np.where(is_latent_normal, 0.0, unique_noise)
    latent_covariance = covariance - np.diag(non_normal_noise)
    mean, variance = condition_on_known_targets(
        likelihoods, known_targets, mean, latent_covariance, non_normal_noise
    )

    # Where the noise is normal, divide the remaining variance between f and the noise again. For a
    # Gaussian target only their sum matters, so all of it is called noise.
    normal_noise = np.where(likelihoods.is_conjugate, variance, np.minimum(variance, noise))
    normal_noise = normal_noise.clip(_TINY_VARIANCE)
    variance = np.where(is_latent_normal, variance - normal_noise, variance)
    return Mixture(
        mean=mean[None],
        variance=np.maximum(variance, 0)[None],
        noise=np.where(is_latent_normal, normal_noise, non_normal_noise)[None],
    )


# Expected counts.
#
# If a log rate is N(m, v), the expected count is exp(m + v/2). That is driven by the upper tail of
# the log rate, which observed zeros rule out but a normal approximation keeps. It is also driven by
# a shared noise that is known no better than the fit. So v counts only up to 1/u, where u is the
# variance of the fit alone. The less is known of a rate, the nearer its prediction is to its
# median.


def with_count_variances_limited(fit: Fit, mixture: Mixture) -> Mixture:
    """Limit the variance of each count's log rate to 1/u, for the larger of two values of u.

    They are the variance of this row's fit, and that of a typical row's fit.
    """
    preprocessing = fit.preprocessing
    row_fit_variance = mixture.variance - shared_noise_variance(fit) - random_variance(fit)
    typical_fit_variance = preprocessing.all_tasks(fit.estimates.fit_variance)
    u = np.maximum(row_fit_variance, typical_fit_variance)
    max_variance = np.where(preprocessing.likelihoods.is_count, 1 / (u + _TINY_VARIANCE), np.inf)
    return mixture._replace(variance=np.minimum(mixture.variance, max_variance))


def log_expected_counts(
    fit: Fit, rows: NewRows, mean: np.ndarray, variance: np.ndarray | None = None
) -> np.ndarray:
    """Give ln of the expected counts, n×P, for log rates with this mean and variance.

    The counts are held under the ceilings of ``counts.py``. Here u is the variance of a typical
    row's fit, and by default the variance v includes u and not the variance of each row's fit. A
    saved model then gives the same counts.
    """
    estimates = fit.estimates
    assert estimates.count_variance is not None
    assert estimates.count_ceiling is not None
    assert estimates.count_factor is not None
    if variance is None:
        variance = estimates.count_variance + rows.from_missing + rows.from_unseen
    u = fit.preprocessing.all_tasks(estimates.fit_variance)
    log_counts = mean + np.minimum(variance, 1 / (u + _TINY_VARIANCE)) / 2
    log_ceilings = np.log(estimates.count_ceiling) + rows.log_exposure
    under_ceiling = log_counts - np.logaddexp(0, log_counts - log_ceilings)
    return under_ceiling + np.log(estimates.count_factor)


def shifted_to_expected_counts(
    fit: Fit, rows: NewRows, mixture: Mixture, variance: np.ndarray | None
) -> Mixture:
    """Shift each count's log rate, so that the mixture has the mean of ``log_expected_counts``."""
    if fit.estimates.count_ceiling is None:
        return mixture

    limited = with_count_variances_limited(fit, mixture)
    log_component_means = limited.mean + limited.variance / 2
    current = logsumexp(log_component_means, axis=0) - np.log(len(log_component_means))
    wanted = log_expected_counts(fit, rows, mixture.mean.mean(0), variance)

    preprocessing = fit.preprocessing
    is_fitted = np.isin(range(len(preprocessing.y_mean)), preprocessing.fitted)
    shifts = np.where(preprocessing.likelihoods.is_count & is_fitted, wanted - current, 0)
    return mixture._replace(mean=mixture.mean + shifts)
