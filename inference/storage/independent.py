"""Replacing the posterior of the weights by one that has no number for any pair of features.

The arrays here are P×(D + 1): the standardised weights in the features' order, and the intercept.
"""

import dataclasses

import numpy as np
from scipy import sparse

from ..data.terms import Interactions, RandomEffect
from ..posterior.fit import Fit
from ..posterior.prediction import known_part_of_weights
from ..posterior.weights import IndependentWeights, MeanWeights

# A weight's covariance with the intercept is kept only if it matters this much. Small covariances
# could give away the one row in which a target is missing.
_MIN_PROPORTION_OF_VARIANCE = 0.1
_MIN_CORRELATION = 0.5


def _variance_along(fit: Fit, directions: np.ndarray) -> np.ndarray:
    """Give each task's posterior variance along each of these n×(D + 1) directions, n×P."""
    rows = directions[:, :-1] @ fit.preprocessing.weight_functionals()
    rows[:, -1] = directions[:, -1]
    means, variances = fit.weights.components(rows)
    return means.var(0) + variances.mean(0)


def _size_variance(fit: Fit, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Give the variance ρ of a factor that all of a task's weights share, (P,).

    If z is the means in standard deviations, then the correlations R = ρzzᵀ + diag(1 − ρz²) have
    zᵀRz = |z|² + ρ(|z|⁴ − Σz⁴). That is matched to the posterior's own correlations.
    """
    direction = np.divide(mean, variance, out=np.zeros_like(mean), where=variance > 0)
    direction[:, :-1] *= ~fit.preprocessing.encoding.made_by(RandomEffect)
    squares = direction * mean
    total = squares.sum(1)
    between = total**2 - (squares**2).sum(1)
    excess = np.diag(_variance_along(fit, direction)) - total
    return (excess / np.where(between > 0, between, np.inf)).clip(0, 1 / squares.max(1).clip(1))


def _centers(
    fit: Fit, variance: np.ndarray, of_size: np.ndarray, by_feature: np.ndarray
) -> np.ndarray:
    """Give the value of each feature at which the fit is uncorrelated with its weight, P×D.

    It is −Cov(w, b)/Var(w), once the common factor is taken out, whose part of each weight has the
    signed standard deviation ``of_size``.
    """
    matters = by_feature > _MIN_PROPORTION_OF_VARIANCE * by_feature.sum(1, keepdims=True)
    features, centers = np.flatnonzero(matters.any(0)), np.zeros(matters.shape)
    if not len(features):
        return centers
    with_intercept = np.zeros((len(features), variance.shape[1]))
    with_intercept[np.arange(len(features)), features] = with_intercept[:, -1] = 1
    covariance = (
        _variance_along(fit, with_intercept).T - variance[:, features] - variance[:, -1:]
    ) / 2 - of_size[:, features] * of_size[:, -1:]
    rest = (variance - of_size**2).clip(1e-300)
    limit = np.sqrt(rest[:, features]) * np.sqrt(rest[:, -1:])
    is_kept = matters[:, features] & (np.abs(covariance) > _MIN_CORRELATION * limit)
    centers[:, features] = -covariance.clip(-limit, limit) * is_kept / rest[:, features]
    return centers


def _independent_weights(fit: Fit, mean: np.ndarray) -> IndependentWeights:
    """A factor for each task gives a typical new row the variance that it had before."""
    record, estimates, features = fit.preprocessing, fit.estimates, fit.preprocessing.feature_model
    constant = np.eye(1, mean.shape[1], mean.shape[1] - 1)
    variance = np.column_stack([estimates.std**2, _variance_along(fit, constant)[0]])
    spread = (features.std * record.x_factor) ** 2 if features.std.any() else 1.0
    is_interaction = record.encoding.made_by(Interactions)  # their columns are about to change

    size_variance, wanted = np.zeros(len(mean)), estimates.fit_variance - variance[:, -1]
    if fit.selection.explained is not None and not isinstance(fit.weights, IndependentWeights):
        size_variance = _size_variance(fit, mean, variance)
        wanted = wanted - size_variance * fit.selection.explained[:, :3].sum(1)
    of_size = np.sqrt(size_variance)[:, None] * mean
    rest = (variance - of_size**2)[:, :-1].clip(0)
    centers = _centers(fit, variance, of_size, rest * spread) * ~is_interaction
    wanted = wanted + np.minimum((rest * centers**2).sum(1), variance[:, -1] - of_size[:, -1] ** 2)
    by_feature = rest * (spread + centers**2)
    factor = wanted.clip(0) / np.where(by_feature.any(1), by_feature.sum(1), 1)
    if isinstance(fit.weights, IndependentWeights):
        factor = fit.weights.factor

    order = np.append(record.column_order, -1)
    return IndependentWeights(
        mean=mean[:, order],
        variance=(variance * np.append(~is_interaction, True))[:, order],
        factor=factor,
        chains=None if fit.chains is None else fit.chains.noise_roots.shape[:2],
        added_variance=factor * (by_feature @ is_interaction),
        size_variance=size_variance,
        centers=centers[:, record.column_order] if centers.any() else None,
    )


def with_independent_weights(fit: Fit) -> Fit:
    """Replace the weights by a normal distribution for each standardised weight.

    The map to internal coordinates goes too, as it holds each feature's regression on the
    covariates.
    """
    record, order = fit.preprocessing, fit.preprocessing.column_order
    mean = np.column_stack([fit.standardized, fit.weights.mean[:, -1]])
    weights = (
        MeanWeights(mean[:, np.append(order, -1)], fit.weights.typical_variance)
        if isinstance(fit.weights, MeanWeights)
        else _independent_weights(fit, mean)
    )
    without_features = known_part_of_weights(fit) @ record.weight_functionals().T
    fit = fit.with_estimates(covariate_weights=without_features[:, record.group_of_feature < 0])
    fit = fit.with_record(feature_map=sparse.eye_array(len(order), format="csr")[:, order])
    return dataclasses.replace(fit, weights=weights)
