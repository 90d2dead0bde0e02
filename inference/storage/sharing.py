"""Taking out of a fit what would give its training rows away.

Whatever is made from XᵀX can: XᵀX times a direction in which only one person varies is that
person's features. Copies, repeated visits and rare columns make such directions hard to rule out,
so one rule holds for all data. A default file has numbers for each feature, group and task, and
none for a pair of features.
"""

import dataclasses

import numpy as np

from ..data.terms import Interactions
from ..posterior.credible_sets import LEVEL, find_signals
from ..posterior.factors import QGroupCovariance
from ..posterior.fit import Fit
from ..posterior.groups import GroupFactors
from ..posterior.scales import SampledScales, Scales, SparseScales, VariationalScales
from ..posterior.summaries import standardized_intervals
from ..posterior.terms import tabulated_levels, with_term
from ..posterior.weights import MeanWeights
from .independent import with_independent_weights
from .levels import without_level_columns, without_small_levels

_SAVED_COVERAGES = (0.5, 0.8, 0.9, 0.95, 0.99)


def _with_summaries_of_draws(fit: Fit) -> Fit:
    """Work out the Gibbs sampler's credible sets and intervals, while its draws are still there."""
    if fit.selection.correlations is not None:
        signals = {coverage: find_signals(fit, coverage) for coverage in _SAVED_COVERAGES}
        fit = fit.with_selection(signals=signals, correlations=None)
    if isinstance(fit.scales, SparseScales):
        fit = fit.with_selection(interval=standardized_intervals(fit, LEVEL))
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


def _without_interaction_slopes(fit: Fit) -> Fit:
    """Keep only as much of the waves' regression on the features as the mean weights use."""
    encoding, coef = fit.preprocessing.encoding, fit.coef
    for term, features in encoding.terms_of(Interactions):
        onto_weights = np.linalg.pinv(coef[:, features]) @ coef[:, features]
        encoding = with_term(encoding, dataclasses.replace(term, slopes=term.slopes @ onto_weights))
    return fit.with_record(encoding=encoding)


def _without_imputer(fit: Fit) -> Fit:
    record = fit.preprocessing
    return fit.with_record(feature_model=record.feature_model.without_imputer(record.encoding))


def without_rows(fit: Fit) -> Fit:
    """Give what a default file holds.

    Every weight's marginal distribution stays, as do the scales, the noise and the credible sets.
    """
    if fit.leaves_out_rows:
        return fit
    fit = _with_summaries_of_draws(fit)
    fit = dataclasses.replace(tabulated_levels(fit), scales=_marginal_scales(fit))
    fit = _without_imputer(_without_interaction_slopes(with_independent_weights(fit)))
    return without_small_levels(without_level_columns(fit))


def means_only(fit: Fit) -> Fit:
    """Give less still: no draws and no credible sets."""
    fit = without_rows(dataclasses.replace(fit, scales=None).with_selection(correlations=None))
    weights = MeanWeights(fit.weights.mean, fit.estimates.fit_variance)
    return dataclasses.replace(fit, weights=weights, chains=None).with_selection(
        signals=None, sets=None
    )
