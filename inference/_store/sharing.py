"""Taking out of a fit what would give its training rows away.

Whatever is made from XᵀX can: XᵀX times a direction in which only one person varies is that
person's features. Copies, repeated visits and rare columns make such directions hard to rule out,
so one rule holds for all data. A default file has numbers for each feature, group and task, and
none for a pair of features.
"""

import dataclasses

import numpy as np
from scipy import sparse

from .._data.terms import Interactions
from .._results.factors import QGroupCovariance
from .._results.fit import Fit
from .._results.groups import GroupFactors
from .._results.prediction import known_part_of_weights
from .._results.scales import SampledScales, Scales, SparseScales, VariationalScales
from .._results.selection import standardized_intervals
from .._results.signals import LEVEL, find_signals
from .._results.terms import tabulated_levels, with_term
from .._results.weights import IndependentWeights, MeanWeights
from .levels import without_level_columns, without_small_levels

_SAVED_COVERAGES = (0.5, 0.8, 0.9, 0.95, 0.99)


def _with_summaries_of_draws(fit: Fit) -> Fit:
    """Work out the Gibbs sampler's credible sets and intervals, while its draws are still there."""
    if fit.correlations is not None:
        signals = {coverage: find_signals(fit, coverage) for coverage in _SAVED_COVERAGES}
        fit = dataclasses.replace(fit, signals=signals, correlations=None)
    if isinstance(fit.scales, SparseScales):
        fit = fit.with_estimates(interval=standardized_intervals(fit, LEVEL))
    return fit


def _with_equal_variances(covariance: QGroupCovariance | None) -> QGroupCovariance | None:
    """Keep only the size of each Ω_i, which the draws of ``scale`` need."""
    if covariance is None:
        return None
    sizes = np.sqrt((covariance.root**2).sum(2).mean(1))
    return covariance._replace(root=sizes[:, None, None] * np.eye(covariance.size))


def _marginal_scales(fit: Fit) -> Scales | None:
    """Leave out Z and the shape of each Ω_i, which vary together with the weights."""
    match scales := fit.scales:
        case GroupFactors():
            record = fit.preprocessing
            groups = record.group_of_feature[record.column_order]
            return scales.marginal(np.array(list(dict.fromkeys(groups[groups >= 0].tolist()))))
        case VariationalScales():
            covariances = tuple(map(_with_equal_variances, scales.factors.group_covariances))
            factors = scales.factors._replace(group_covariances=covariances, latent=None)
            return dataclasses.replace(scales, factors=factors)
        case SampledScales():
            kept = (name for name in scales.sites if name != "Z" and not name.startswith("Omega"))
            return SampledScales({name: scales.sites[name] for name in kept})
    return scales


def _intercept_variance(fit: Fit) -> np.ndarray:
    """Give the posterior variance of each task's fit at the features' means."""
    constant = np.zeros((1, fit.weights.mean.shape[1]))
    constant[0, -1] = 1
    means, variances = fit.weights.components(constant)
    return means.var(0)[0] + variances.mean(0)[0]


def _with_independent_weights(fit: Fit) -> Fit:
    """Replace the weights by a normal distribution for each standardised weight.

    The map to internal coordinates goes too, as it holds each feature's regression on the
    covariates. A factor for each task gives a typical new row the variance that it had before.
    """
    record, order = fit.preprocessing, fit.preprocessing.column_order
    mean = np.column_stack([fit.standardized[:, order], fit.weights.mean[:, -1]])
    variance, of_intercept = fit.estimates.std**2, _intercept_variance(fit)
    features = record.feature_model
    by_feature = variance * (1.0 if features is None else (features.std * record.x_factor) ** 2)
    summed = by_feature.sum(1)
    factor = (fit.estimates.fit_variance - of_intercept).clip(0) / np.where(summed > 0, summed, 1)
    if isinstance(fit.weights, IndependentWeights):
        factor = fit.weights.factor
    is_interaction = record.encoding.made_by(Interactions)  # their columns are about to change
    weights: IndependentWeights | MeanWeights = IndependentWeights(
        mean=mean,
        variance=np.column_stack([(variance * ~is_interaction)[:, order], of_intercept]),
        factor=factor,
        chains=None if fit.chains is None else fit.chains.noise_roots.shape[:2],
        added_variance=factor * (by_feature @ is_interaction),
    )
    if isinstance(fit.weights, MeanWeights):
        weights = MeanWeights(mean, fit.weights.typical_variance)
    without_features = known_part_of_weights(fit) @ record.weight_functionals().T
    fit = fit.with_estimates(covariate_weights=without_features[:, record.group_of_feature < 0])
    fit = fit.with_record(feature_map=sparse.eye_array(len(order), format="csr")[:, order])
    return dataclasses.replace(fit, weights=weights)


def _without_interaction_slopes(fit: Fit) -> Fit:
    """Keep only as much of the waves' regression on the features as the mean weights use."""
    encoding, coef = fit.preprocessing.encoding, fit.coef
    for term, features in encoding.terms_of(Interactions):
        onto_weights = np.linalg.pinv(coef[:, features]) @ coef[:, features]
        encoding = with_term(encoding, dataclasses.replace(term, slopes=term.slopes @ onto_weights))
    return fit.with_record(encoding=encoding)


def _without_imputer(fit: Fit) -> Fit:
    record = fit.preprocessing
    if record.feature_model is None:
        return fit
    return fit.with_record(feature_model=record.feature_model.without_imputer(record.encoding))


def without_rows(fit: Fit) -> Fit:
    """Give what a default file holds.

    Every weight's marginal distribution stays, as do the scales, the noise and the credible sets.
    """
    if fit.leaves_out_rows:
        return fit
    fit = _with_summaries_of_draws(fit)
    fit = dataclasses.replace(tabulated_levels(fit), scales=_marginal_scales(fit))
    fit = _without_imputer(_without_interaction_slopes(_with_independent_weights(fit)))
    return without_small_levels(without_level_columns(fit))


def means_only(fit: Fit) -> Fit:
    """Give less still: no draws and no credible sets."""
    fit = without_rows(dataclasses.replace(fit, scales=None, correlations=None))
    weights = MeanWeights(fit.weights.mean, fit.estimates.fit_variance)
    return dataclasses.replace(fit, weights=weights, chains=None, signals=None, sets=None)
