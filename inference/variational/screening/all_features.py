"""This module extends the fit of the working set to all the features.

In the arguments, ``working_fit`` is that fit. Its features are the covariates and then the working
set, and its internal weights are those of the working set, the covariates and the constant.
"""

import dataclasses

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from ....models._model import Model
from ...data.imputation import FeatureModel
from ...data.preprocessing import Preprocessing
from ...data.summary import Summary
from ...posterior.chosen_groups import solver_order
from ...posterior.fit import Fit
from ...posterior.groups import GroupFactors
from ...posterior.weights import IndependentWeights
from .reading import MIN_RELATIVE_SINGULAR_VALUE, ScreeningData
from .rounds import ScreeningResult, typical_information

# An excluded feature has only its background effect, whose sign is reported as unknown.
_LFSR_OF_EXCLUDED_FEATURE = 0.5


def _feature_map(
    data: ScreeningData, shrunk: np.ndarray, working: Preprocessing
) -> sparse.csr_array:
    """Give the matrix that turns the standardised columns into the internal ones, D×D.

    Each shrunk feature has the covariates regressed out, and is zero if it can have no effect. The
    internal covariates are those of the working set's preprocessing.
    """
    covariates = data.covariates
    n_covariates = len(covariates)
    identity = sparse.eye_array(len(shrunk) + n_covariates, format="csc")
    pick_shrunk = identity[:, shrunk]
    pick_covariates = identity[:, covariates]

    loadings = data.moments.covariate_loadings
    inverse_loadings = np.linalg.pinv(loadings[:, covariates], rtol=MIN_RELATIVE_SINGULAR_VALUE)
    slopes = sparse.csr_array(inverse_loadings @ loadings[:, shrunk])
    mask = sparse.diags_array(data.can_have_effect[shrunk].astype(float))
    to_shrunk = (pick_shrunk - pick_covariates @ slopes) @ mask

    working_set_size = len(working.x_mean) - n_covariates
    covariate_map = working.feature_map[:n_covariates][:, working_set_size:]
    return sparse.csr_array(sparse.hstack([to_shrunk, pick_covariates @ covariate_map]))


def _extend_preprocessing(
    data: ScreeningData, shrunk: np.ndarray, working: Preprocessing
) -> Preprocessing:
    """Give the preprocessing of all features. Each that is ``shrunk`` is a group of its own."""
    moments = data.moments
    names = data.encoding.features
    group_of_feature = np.full(len(names), -1)
    group_of_feature[shrunk] = np.arange(len(shrunk))
    # The model of the features reads only the columns' moments from this.
    summary = Summary(0, 0, moments.n_missing, moments.columns, None)
    return dataclasses.replace(
        working,
        encoding=dataclasses.replace(
            data.encoding, declared_likelihoods=working.encoding.declared_likelihoods
        ),
        group_names=tuple(names[j] for j in shrunk.tolist()) if len(data.covariates) else names,
        group_of_feature=group_of_feature,
        x_mean=moments.columns.mean,
        x_factor=moments.inverse_std,
        feature_map=_feature_map(data, shrunk, working),
        column_order=np.append(shrunk, data.covariates),
        feature_model=FeatureModel.of(summary, len(names)),
    )


def _background_moments(
    data: ScreeningData, result: ScreeningResult
) -> tuple[np.ndarray, np.ndarray]:
    """Give the mean and the variance of every feature's background weight, each P×D.

    For the prior variance u, the score h and the information c, they are uh and u(1 − uc).
    """
    state = result.outcome.state
    relative_variances = np.where(data.can_have_effect, data.moments.background_weights, 0)
    u = np.outer(state.hyperparameters.background_variances(state.tasks), relative_variances)
    c = np.outer(typical_information(result.setup, state), data.moments.squared_norms)
    mean = state.tasks.backward @ (u * result.scores)
    variance = state.tasks.backward**2 @ (u * (1 - u * c).clip(0))
    return np.asarray(mean), np.asarray(variance)


def _extend_weights(
    data: ScreeningData, result: ScreeningResult, shrunk: np.ndarray, working_fit: Fit
) -> IndependentWeights:
    """Give the distribution of all weights. That of an excluded feature is its background."""
    working = working_fit.weights
    assert isinstance(working, IndependentWeights)
    n_working = len(result.working_set)
    mean, variance = _background_moments(data, result)
    mean[:, result.working_set] = working.mean[:, :n_working]
    variance[:, result.working_set] = working.variance[:, :n_working]

    # Independent weights would give a typical row's fit the wrong variance. A factor for each task
    # brings it to what the fit's degrees of freedom imply, apart from the intercept's share.
    implied_variance = variance @ data.moments.squared_norms / result.setup.data.total
    intercept_variance = working.variance[:, -1]
    wanted_variance = (working_fit.estimates.fit_variance - intercept_variance).clip(0)
    return IndependentWeights(
        mean=np.hstack([mean[:, shrunk], working.mean[:, n_working:]]),
        variance=np.hstack([variance[:, shrunk], working.variance[:, n_working:]]),
        factor=wanted_variance / np.where(implied_variance > 0, implied_variance, 1),
        chains=None,
    )


def _extend_model(data: ScreeningData, working_model: Model) -> Model:
    """Give the covariates by feature, and the groups too if a category has several features."""
    encoding = data.encoding
    groups = None
    if len(encoding.features) > len(encoding.columns):
        groups = [encoding.columns[j] for j in encoding.column_of_feature]
    covariates = data.covariates.tolist() or None
    return dataclasses.replace(working_model, covariates=covariates, groups=groups)


def extend_fit(data: ScreeningData, result: ScreeningResult, working_fit: Fit) -> Fit:
    """Extend a fit, with its selection, from the working set to all the features."""
    shrunk = np.setdiff1d(np.arange(len(data.encoding.features)), data.covariates)
    preprocessing = _extend_preprocessing(data, shrunk, working_fit.preprocessing)
    weights = _extend_weights(data, result, shrunk, working_fit)

    # These summaries stand for the covariates and the excluded features.
    to_standardized = preprocessing.weight_functionals()
    std = np.sqrt(weights.variance @ to_standardized.power(2).T)
    z_scores = weights.mean @ to_standardized.T / np.where(std > 0, std, 1)
    lfsr = ndtr(-np.abs(z_scores))
    lfsr[:, shrunk] = _LFSR_OF_EXCLUDED_FEATURE
    is_covariate = preprocessing.group_of_feature < 0
    pip = (is_covariate & (preprocessing.x_factor > 0)).astype(float)

    def with_working_set(all_values: np.ndarray, working_values: np.ndarray | None) -> np.ndarray:
        """Copy a summary of all features, and put the working fit's own values into it."""
        assert working_values is not None
        combined = all_values.copy()
        combined[..., result.working_set] = working_values[..., len(data.covariates) :]
        return combined

    estimates = working_fit.estimates
    estimates = estimates._replace(std=std, lfsr=with_working_set(lfsr, estimates.lfsr))
    if estimates.pip is not None:
        estimates = estimates._replace(pip=with_working_set(pip, estimates.pip))

    selection = working_fit.selection
    original_places = np.append(data.covariates, result.working_set)
    credible_sets = tuple(
        credible_set._replace(features=original_places[credible_set.features])
        for credible_set in selection.sets or ()
    )
    # The covariates are widened as much as their design effects widened them in the working fit.
    covariates = slice(len(data.covariates))
    working_std = working_fit.estimates.std[:, covariates]
    widening = np.ones_like(std)
    widening[:, data.covariates] = np.divide(
        selection.std[:, covariates],
        working_std,
        out=np.ones_like(working_std),
        where=working_std > 0,
    ).clip(1)
    widened_lfsr = np.where(is_covariate, ndtr(-np.abs(z_scores) / widening), lfsr)
    if selection.design_effects is not None:
        design_effects = np.ones(len(pip))
        design_effects[original_places] = selection.design_effects
        selection = dataclasses.replace(selection, design_effects=design_effects)
    selection = dataclasses.replace(
        selection,
        lfsr=with_working_set(widened_lfsr, selection.lfsr),
        std=with_working_set(std * widening, selection.std),
        pip=with_working_set(pip, selection.pip),
        sets=credible_sets,
    )
    # Every group outside the working set counts as below the grid.
    factors = working_fit.scales
    assert isinstance(factors, GroupFactors)
    in_working_set = factors.marginal_scales(solver_order(working_fit.preprocessing))
    working_groups = preprocessing.group_of_feature[result.working_set]
    scales = dataclasses.replace(in_working_set, groups=working_groups)
    return dataclasses.replace(
        working_fit,
        model=_extend_model(data, working_fit.model),
        preprocessing=preprocessing,
        weights=weights,
        estimates=estimates,
        selection=selection,
        scales=scales,
    )
