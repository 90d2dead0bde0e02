"""Taking out of a fit what would give its training rows away.

Whatever is made from XᵀX can: XᵀX times a direction in which only one person varies is that
person's features. Copies, repeated visits and rare columns make such directions hard to rule out,
so one rule holds for all data. A default file has numbers for each feature, group and task, and
none for a pair of features.
"""

import dataclasses

import numpy as np

from ...models._declared_covariances import DescribedDistribution
from ...models._random_effects import RandomEffect
from ..checks import listed
from ..data.kernels import Dependence, Interactions
from ..posterior.chosen_groups import solver_order
from ..posterior.credible_sets import DEFAULT_LEVEL, find_signals
from ..posterior.factors import QGroupCovariance
from ..posterior.fit import Fit
from ..posterior.groups import GroupFactors
from ..posterior.scales import GridScales, SampledScales, Scales, SparseScales, VariationalScales
from ..posterior.summaries import standardized_intervals
from ..posterior.terms import with_random_effects_tabulated, with_term
from ..posterior.weights import MeanWeights
from ..status import WarningNotice
from .independent import with_independent_weights
from .levels import without_level_columns, without_level_names, without_small_levels

MEANS_ONLY_NOTICE = (
    "Means only: standard deviations and probabilities use each task's average uncertainty."
)
NO_ROWS_NOTICE = (
    "Saved without what could give training rows away, so intervals take the weights as "
    "independent. To keep everything, save with --row-level or row_level=True."
)

# The Gibbs sampler's credible sets are saved at these coverages, as its draws are not.
_SAVED_COVERAGES = (0.5, 0.8, 0.9, 0.95, 0.99)


def _with_summaries_of_draws(fit: Fit) -> Fit:
    """Work out the Gibbs sampler's credible sets and intervals, while its draws are still there."""
    if fit.selection.correlations is not None:
        signals = {coverage: find_signals(fit, coverage) for coverage in _SAVED_COVERAGES}
        fit = fit.with_selection(signals=signals, correlations=None)
    if isinstance(fit.scales, SparseScales):
        fit = fit.with_selection(interval=standardized_intervals(fit, DEFAULT_LEVEL))
    return fit


def _with_equal_variances(covariance: QGroupCovariance | None) -> QGroupCovariance | None:
    """Keep only the size of each Ω_i, which the draws of ``scale`` need."""
    if covariance is None:
        return None
    sizes = np.sqrt((covariance.root**2).sum(2).mean(1))
    return covariance._replace(root=sizes[:, None, None] * np.eye(covariance.size))


def _marginal_scales(fit: Fit) -> Scales | None:
    """Leave out the cavities, Z and the shape of each Ω_i, which vary with XᵀX or the weights."""
    scales = fit.scales
    match scales:
        case GroupFactors():
            return scales.marginal_scales(solver_order(fit.preprocessing))
        case GridScales():
            return dataclasses.replace(scales, cavities=None)
        case VariationalScales():
            covariances = tuple(map(_with_equal_variances, scales.factors.group_covariances))
            factors = scales.factors._replace(group_covariances=covariances, latent=None)
            return dataclasses.replace(scales, factors=factors)
        case SampledScales():
            safe_sites = {
                name: draws
                for name, draws in scales.sites.items()
                if name != "Z" and not name.startswith("Omega")
            }
            return SampledScales(safe_sites)
    return scales


def _without_kernel_bases(fit: Fit) -> Fit:
    """Keep only as much of the interactions and of any dependence as the mean weights use."""
    encoding = fit.preprocessing.encoding
    for term, features in encoding.terms_and_features:
        if isinstance(term, Interactions | Dependence):
            encoding = with_term(encoding, term.along(fit.standardized[:, features]))
    return fit.with_preprocessing(encoding=encoding)


def _without_imputer(fit: Fit) -> Fit:
    """Leave out the imputer, which holds the correlations of the features."""
    preprocessing = fit.preprocessing
    feature_model = preprocessing.feature_model.without_imputer(preprocessing.encoding)
    return fit.with_preprocessing(feature_model=feature_model)


def _without_known_covariances(fit: Fit) -> Fit:
    """Leave out any covariance between levels, which names them and says how they are related."""
    entries = [
        dataclasses.replace(entry, covariance=DescribedDistribution("(not saved)"))
        if isinstance(entry, RandomEffect) and entry.covariance is not None
        else entry
        for entry in fit.model.random_effects or ()
    ]
    return dataclasses.replace(fit, model=dataclasses.replace(fit.model, random_effects=entries))


def without_rows(fit: Fit) -> Fit:
    """Give what a default file holds.

    Every weight's marginal distribution stays, as do the scales, the noise and the credible sets.
    """
    if fit.leaves_out_rows:
        return fit
    fit = _with_summaries_of_draws(fit)
    fit = dataclasses.replace(with_random_effects_tabulated(fit), scales=_marginal_scales(fit))
    fit = with_independent_weights(fit)
    fit = _without_kernel_bases(fit)
    fit = _without_imputer(fit)
    fit = _without_known_covariances(fit)
    fit = without_level_columns(fit)
    return without_small_levels(fit)


def only_means(fit: Fit) -> Fit:
    """Give less still: no draws and no credible sets."""
    fit = dataclasses.replace(fit, scales=None).with_selection(correlations=None)
    fit = without_rows(fit)
    weights = MeanWeights(fit.weights.mean, fit.estimates.fit_variance)
    fit = dataclasses.replace(fit, weights=weights, chains=None)
    return fit.with_selection(signals=None, sets=None)


def fit_to_share(fit: Fit, *, means_only: bool) -> Fit:
    """Give what is saved without ``row_level``, with notices that say what it lacks."""
    saved = only_means(fit) if means_only else without_rows(fit)
    notices = without_level_names(fit.notices, fit, saved)
    notices.append(MEANS_ONLY_NOTICE if means_only else NO_ROWS_NOTICE)
    affected_columns = saved.preprocessing.encoding.unsaved_levels
    if affected_columns and not fit.leaves_out_rows:
        notices.append(
            WarningNotice(
                f"The levels of {listed(affected_columns)} that have few rows are not saved, as "
                "their names and effects could identify people. The saved model takes them for "
                "new levels. To keep them, save with --row-level or row_level=True."
            )
        )
    return dataclasses.replace(saved, notices=tuple(notices))
