"""Taking out of a fit what would give its training rows away.

Whatever holds XᵀX does: the covariance of the weights, their joint draws, the imputer and the
features' correlations. Times a direction in which only one row varies, XᵀX is that row. Times a
subject's indicator, it is that subject's features.
"""

import dataclasses

import numpy as np
from scipy import sparse

from .._data.terms import RandomEffect
from .._results.fit import Fit
from .._results.groups import GroupFactors
from .._results.scales import SampledScales, VariationalScales
from .._results.signals import find_signals
from .._results.terms import tabulated, with_term, without_levels
from .._results.weights import IndependentWeights, MeanWeights

_SAFE_LEVERAGE = 0.5
"""Under it, no direction belongs to one or two rows."""
_SAFE_COUNT = 20
"""A level with fewer rows is taken for one subject."""
_COVERAGES = 0.5, 0.8, 0.9, 0.95, 0.99


def _is_safe(fit: Fit) -> bool:
    terms = [term for term, _ in fit.preprocessing.encoding.terms_of(RandomEffect)]
    return fit.preprocessing.largest_leverage < _SAFE_LEVERAGE and not any(
        term.column == fit.schema.id or (term.counts[term.counts > 0] < _SAFE_COUNT).any()
        for term in terms
    )


def reveals_rows(fit: Fit) -> bool:
    return not isinstance(fit.weights, IndependentWeights | MeanWeights) and not _is_safe(fit)


def _with_levels_tabulated(fit: Fit) -> Fit:
    """Each level keeps its effect, but one of the rows' own ids is not kept at all.

    A random effect's columns are zero from now on, and so its internal ones are a combination of
    the covariates and the constant, whose weights take theirs in.
    """
    record, weights, encoding = fit.preprocessing, fit.weights, fit.preprocessing.encoding
    if not (is_random := encoding.made_by(RandomEffect)).any():
        return fit
    for term, features in encoding.terms_of(RandomEffect):
        encoding = with_term(encoding, term := tabulated(fit, term, features))
        encoding = without_levels(encoding, term) if term.column == fit.schema.id else encoding
    covariates = np.flatnonzero(record.group_of_feature < 0)
    is_gone = np.append(is_random[record.column_order], False)
    is_taker = np.append(record.group_of_feature[record.column_order] < 0, True)
    probes = np.tile(record.x_mean * ~is_random, (len(covariates) + 1, 1))
    probes[np.arange(len(covariates)), covariates] += 1 / (record.x_factor[covariates] + 1e-300)
    rows = record.internal_features(probes)
    taken = np.linalg.lstsq(rows[:, is_taker], rows[:, is_gone])[0].T

    def folded(values: np.ndarray, power: int) -> np.ndarray:
        kept = values * ~is_gone
        kept[:, is_taker] += values[:, is_gone] @ taken**power
        return kept

    weights = dataclasses.replace(weights, mean=folded(weights.mean, 1))  # type: ignore[type-var]
    if isinstance(weights, IndependentWeights):
        weights = dataclasses.replace(weights, variance=folded(weights.variance, 2))
    record = dataclasses.replace(
        record,
        encoding=encoding,
        x_mean=record.x_mean * ~is_random,
        feature_map=sparse.csr_array(record.feature_map @ sparse.diags_array(1.0 * ~is_gone[:-1])),
    )
    fit = fit.with_estimates(
        std=fit.estimates.std * ~is_random,
        lfsr=np.maximum(fit.estimates.lfsr, is_random),
        widened_std=fit.estimates.reported_std * ~is_random,
    )
    by_column = isinstance(fit.scales, GroupFactors | VariationalScales)
    return dataclasses.replace(
        fit, preprocessing=record, weights=weights, scales=None if by_column else fit.scales
    )


def _without_feature_products(fit: Fit) -> Fit:
    features = fit.preprocessing.feature_model
    fit = fit.with_record(feature_model=features and dataclasses.replace(features, imputer=None))
    return dataclasses.replace(fit, correlations=None)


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
    if _is_safe(fit):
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
    return _without_feature_products(_with_levels_tabulated(fit))


def means_only(fit: Fit) -> Fit:
    weights = MeanWeights(fit.weights.mean, fit.estimates.fit_variance)
    fit = dataclasses.replace(
        fit, weights=weights, scales=None, chains=None, signals=None, sets=None
    )
    return _without_feature_products(_with_levels_tabulated(fit))
