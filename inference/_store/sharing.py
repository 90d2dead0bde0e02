"""Taking out of a fit what would give its training rows away.

Whatever holds XᵀX does: the covariance of the weights, their joint draws, the imputer and the
features' correlations. Times a direction in which only one row varies, XᵀX is that row.
"""

import dataclasses

import numpy as np

from .._results.fit import Fit
from .._results.groups import GroupFactors
from .._results.scales import SampledScales
from .._results.signals import find_signals
from .._results.weights import IndependentWeights, MeanWeights

_SAFE_LEVERAGE = 0.5
"""Under it, no direction belongs to one or two rows."""
_COVERAGES = 0.5, 0.8, 0.9, 0.95, 0.99


def reveals_rows(fit: Fit) -> bool:
    is_reduced = isinstance(fit.weights, IndependentWeights | MeanWeights)
    return not is_reduced and fit.preprocessing.largest_leverage >= _SAFE_LEVERAGE


def _without_feature_products(fit: Fit) -> Fit:
    record, features = fit.preprocessing, fit.preprocessing.feature_model
    features = features and dataclasses.replace(features, imputer=None)
    record = dataclasses.replace(record, feature_model=features)
    return dataclasses.replace(fit, preprocessing=record, correlations=None)


def _independent_weights(fit: Fit) -> IndependentWeights:
    """With the factor that gives a typical new row the variance that the whole posterior does."""
    variance, of_columns = fit.weights.variances(), fit.preprocessing.internal_variances
    summed = (variance[:, :-1] * (1.0 if of_columns is None else of_columns)).sum(1)
    wanted = np.maximum(fit.estimates.fit_variance - variance[:, -1], 0)
    return IndependentWeights(
        mean=fit.weights.mean,
        variance=variance,
        factor=wanted / np.where(summed > 0, summed, 1),
        chains=None if fit.chains is None else fit.chains.noise_roots.shape[:2],
    )


def without_rows(fit: Fit) -> Fit:
    """Every weight's marginal, the scales, the noise and the credible sets stay."""
    if fit.preprocessing.largest_leverage < _SAFE_LEVERAGE:
        return fit
    if fit.correlations is not None:
        fit = dataclasses.replace(fit, signals={c: find_signals(fit, c) for c in _COVERAGES})
    if isinstance(fit.scales, SampledScales):
        sites = {name: draws for name, draws in fit.scales.sites.items() if name != "Z"}
        fit = dataclasses.replace(fit, scales=SampledScales(sites))
    if isinstance(fit.scales, GroupFactors):
        record = fit.preprocessing
        groups = record.group_of_feature[record.column_order]
        order = np.array(list(dict.fromkeys(groups[groups >= 0].tolist())))
        fit = dataclasses.replace(fit, scales=fit.scales.marginal(order))
    if reveals_rows(fit):
        fit = dataclasses.replace(fit, weights=_independent_weights(fit))
    return _without_feature_products(fit)


def means_only(fit: Fit) -> Fit:
    weights = MeanWeights(fit.weights.mean, fit.estimates.fit_variance)
    fit = dataclasses.replace(
        fit, weights=weights, scales=None, chains=None, signals=None, sets=None
    )
    return _without_feature_products(fit)
