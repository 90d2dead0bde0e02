"""Taking out of a fit what would give its training rows away.

Whatever is made from XᵀX can: XᵀX times a direction in which only one person varies is that
person's features. Copies, repeated visits and rare columns make such directions hard to rule out,
so one rule holds for all data. A default file has numbers for each feature, group and task, and
none for a pair of features.
"""

import dataclasses

import numpy as np
from scipy import sparse

from .._data.terms import Interactions, RandomEffect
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


def _size_variance(fit: Fit, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Give the variance ρ of a factor that all of a task's weights share, (P,).

    The standardised weights and the intercept have these means and variances, P×(D + 1). If z is
    the means in standard deviations, then the correlations R = ρzzᵀ + diag(1 − ρz²) have
    zᵀRz = |z|² + ρ(|z|⁴ − Σz⁴). That is matched to the posterior's own correlations.
    """
    if fit.estimates.explained is None:
        return np.zeros(len(mean))
    direction = np.divide(mean, variance, out=np.zeros_like(mean), where=variance > 0)
    direction[:, :-1] *= ~fit.preprocessing.encoding.made_by(RandomEffect)
    rows = direction[:, :-1] @ fit.preprocessing.weight_functionals()
    rows[:, -1] = direction[:, -1]
    means, variances = fit.weights.components(rows)
    along_mean, squares = np.diag(means.var(0) + variances.mean(0)), direction * mean
    total = squares.sum(1)
    between = total**2 - (squares**2).sum(1)
    size_variance = (along_mean - total) / np.where(between > 0, between, np.inf)
    return size_variance.clip(0, 1 / squares.max(1).clip(1))


def _with_independent_weights(fit: Fit) -> Fit:
    """Replace the weights by a normal distribution for each standardised weight.

    The map to internal coordinates goes too, as it holds each feature's regression on the
    covariates. A factor for each task gives a typical new row the variance that it had before.
    """
    record, order = fit.preprocessing, fit.preprocessing.column_order
    mean = np.column_stack([fit.standardized[:, order], fit.weights.mean[:, -1]])
    variance, of_intercept = fit.estimates.std**2, _intercept_variance(fit)
    size_variance = _size_variance(
        fit,
        np.column_stack([fit.standardized, mean[:, -1]]),
        np.column_stack([variance, of_intercept]),
    )
    features, explained = record.feature_model, fit.estimates.explained
    by_feature = (variance - size_variance[:, None] * fit.standardized**2).clip(0)
    by_feature *= 1.0 if features is None else (features.std * record.x_factor) ** 2
    summed = by_feature.sum(1)
    of_size = 0 if explained is None else size_variance * explained[:, :3].sum(1)
    wanted = (fit.estimates.fit_variance - of_intercept - of_size).clip(0)
    factor = wanted / np.where(summed > 0, summed, 1)
    if isinstance(fit.weights, IndependentWeights):
        factor, size_variance = fit.weights.factor, np.zeros(len(mean))
    is_interaction = record.encoding.made_by(Interactions)  # their columns are about to change
    weights: IndependentWeights | MeanWeights = IndependentWeights(
        mean=mean,
        variance=np.column_stack([(variance * ~is_interaction)[:, order], of_intercept]),
        factor=factor,
        chains=None if fit.chains is None else fit.chains.noise_roots.shape[:2],
        added_variance=factor * (by_feature @ is_interaction),
        size_variance=size_variance,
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
