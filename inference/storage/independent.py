"""Replacing the posterior of the weights by one that has no number for any pair of features.

Each weight keeps its mean and its variance. Three small corrections then bring the variance of a
prediction near to what it was:

- the *size variance*, that of a factor which multiplies all of a task's weights;
- the *centres*, which stand for the covariances of a few weights with the intercept;
- a *variance factor* for each task, which gives a typical new row its former variance.

Unless a docstring says otherwise, arrays are P×(D + 1): the standardised weights in the order of
the features, and then the intercept.
"""

import dataclasses

import numpy as np
from scipy import sparse

from ..data.kernels import Dependence, Interactions
from ..data.random_effects import RandomEffectTerm
from ..posterior.fit import Fit
from ..posterior.prediction import known_part_of_weights
from ..posterior.shrinkage import standardized_variances
from ..posterior.weights import IndependentWeights, MeanWeights

# Small covariances with the intercept could give away the one row in which a target is missing.
# So a weight's is kept only if the weight brings this proportion of a prediction's variance...
_MIN_PROPORTION_OF_VARIANCE = 0.1
# ...and has at least this correlation with the intercept.
_MIN_CORRELATION = 0.5

# The first columns of ``Selection.explained``: covariates, selected features and background.
_EXPLAINED_BY_FEATURES = slice(3)


def _variance_along(fit: Fit, directions: np.ndarray) -> np.ndarray:
    """Give each task's posterior variance along each of these n×(D + 1) directions, n×P."""
    internal = directions[:, :-1] @ fit.preprocessing.weight_functionals()
    internal[:, -1] = directions[:, -1]
    means, variances = fit.weights.components(internal)
    return means.var(0) + variances.mean(0)


def _size_variance(fit: Fit, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Give the variance ρ of a factor that all of a task's weights share, (P,).

    If z is the means in standard deviations, then the correlations R = ρzzᵀ + diag(1 − ρz²) have
    zᵀRz = |z|² + ρ(|z|⁴ − Σz⁴). That is matched to the posterior's own correlations.
    """
    direction = np.divide(mean, variance, out=np.zeros_like(mean), where=variance > 0)
    direction[:, :-1][:, fit.preprocessing.encoding.made_by(RandomEffectTerm)] = 0
    z_squared = direction * mean
    squared_norm = z_squared.sum(1)
    cross_terms = squared_norm**2 - (z_squared**2).sum(1)
    excess = np.diag(_variance_along(fit, direction)) - squared_norm
    matched = excess / np.where(cross_terms > 0, cross_terms, np.inf)
    # The factor cannot account for more than the whole variance of any weight.
    return matched.clip(0, 1 / z_squared.max(1).clip(1))


def _centers(
    fit: Fit, variance: np.ndarray, std_from_size: np.ndarray, contributions: np.ndarray
) -> np.ndarray:
    """Give the value of each feature at which the fit is uncorrelated with its weight, P×D.

    It is −Cov(w, b)/Var(w) for the intercept b, once the common factor is taken out.
    ``std_from_size`` is the signed standard deviation that the factor gives each weight, and
    ``contributions`` is what each weight adds to the variance of a prediction, P×D.
    """
    matters = contributions > _MIN_PROPORTION_OF_VARIANCE * contributions.sum(1, keepdims=True)
    features = np.flatnonzero(matters.any(0))
    centers = np.zeros(matters.shape)
    if not len(features):
        return centers

    # Cov(w, b) = (Var(w + b) − Var(w) − Var(b))/2.
    sums = np.zeros((len(features), variance.shape[1]))
    sums[np.arange(len(features)), features] = 1
    sums[:, -1] = 1
    covariance = (_variance_along(fit, sums).T - variance[:, features] - variance[:, -1:]) / 2
    covariance -= std_from_size[:, features] * std_from_size[:, -1:]

    remaining = (variance - std_from_size**2).clip(1e-300)
    std_product = np.sqrt(remaining[:, features]) * np.sqrt(remaining[:, -1:])
    is_kept = matters[:, features] & (np.abs(covariance) > _MIN_CORRELATION * std_product)
    covariance = np.where(is_kept, covariance.clip(-std_product, std_product), 0)
    centers[:, features] = -covariance / remaining[:, features]
    return centers


def _independent_weights(fit: Fit, mean: np.ndarray) -> IndependentWeights:
    """Give each weight its own normal distribution, with the three corrections."""
    preprocessing = fit.preprocessing
    intercept_direction = np.eye(1, mean.shape[1], mean.shape[1] - 1)
    intercept_variance = _variance_along(fit, intercept_direction)[0]
    variance = np.column_stack([fit.estimates.std**2, intercept_variance])
    feature_variances = standardized_variances(fit)
    # The columns of kernels are about to change, so their variance is held as one constant.
    is_kernel = preprocessing.encoding.made_by(Interactions, Dependence)
    was_independent = isinstance(fit.weights, IndependentWeights)

    # ``unexplained`` is the part of a typical row's variance that the weights must still bring.
    unexplained = fit.estimates.fit_variance - intercept_variance
    size_variance = np.zeros(len(mean))
    if fit.selection.explained is not None and not was_independent:
        size_variance = _size_variance(fit, mean, variance)
        fitted_variance = fit.selection.explained[:, _EXPLAINED_BY_FEATURES].sum(1)
        unexplained = unexplained - size_variance * fitted_variance
    std_from_size = np.sqrt(size_variance)[:, None] * mean
    remaining = variance - std_from_size**2
    weight_variances = remaining[:, :-1].clip(0)

    centers = _centers(fit, variance, std_from_size, weight_variances * feature_variances)
    centers[:, is_kernel] = 0
    taken_from_intercept = (weight_variances * centers**2).sum(1)
    unexplained = unexplained + np.minimum(taken_from_intercept, remaining[:, -1])

    contributions = weight_variances * (feature_variances + centers**2)
    if isinstance(fit.weights, IndependentWeights):
        variance_factor = fit.weights.factor
    else:
        total = np.where(contributions.any(1), contributions.sum(1), 1)
        variance_factor = unexplained.clip(0) / total

    variance[:, :-1][:, is_kernel] = 0
    order = np.append(preprocessing.column_order, -1)
    return IndependentWeights(
        mean=mean[:, order],
        variance=variance[:, order],
        factor=variance_factor,
        chains=None if fit.chains is None else fit.chains.noise_roots.shape[:2],
        added_variance=variance_factor * (contributions @ is_kernel),
        size_variance=size_variance,
        centers=centers[:, preprocessing.column_order] if centers.any() else None,
    )


def with_independent_weights(fit: Fit) -> Fit:
    """Replace the weights by a normal distribution for each standardised weight.

    The map to internal coordinates goes too, as it holds each feature's regression on the
    covariates. What predictions need of that is kept as the covariates' weights.
    """
    preprocessing = fit.preprocessing
    order = preprocessing.column_order
    mean = np.column_stack([fit.standardized, fit.weights.mean[:, -1]])
    weights: MeanWeights | IndependentWeights
    if isinstance(fit.weights, MeanWeights):
        weights = MeanWeights(mean[:, np.append(order, -1)], fit.weights.typical_variance)
    else:
        weights = _independent_weights(fit, mean)

    if_features_unknown = known_part_of_weights(fit) @ preprocessing.weight_functionals().T
    is_covariate = preprocessing.group_of_feature < 0
    fit = fit.with_estimates(covariate_weights=if_features_unknown[:, is_covariate])
    fit = fit.with_preprocessing(feature_map=sparse.eye_array(len(order), format="csr")[:, order])
    return dataclasses.replace(fit, weights=weights)
