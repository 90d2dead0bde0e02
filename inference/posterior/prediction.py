"""This module summarises the predictive distribution of new rows (section 4.3 and eq. 15).

``mixtures.py`` gives the posterior of the linear predictor, and each task's likelihood turns that
into the distribution of a target. Everything is in the user's units.
"""

import functools
from collections.abc import Callable

import numpy as np
from scipy.special import logsumexp

from ...models.likelihoods import Ordinal
from ..checks import check_probability
from ..data.encoding import Encoding
from ..data.rows import paired_targets, row_slices
from ..data.tables import Matrix, Table
from .fit import SOURCES, Fit
from .mixtures import (
    Mixture,
    predictive_mixtures,
    shifted_to_expected_counts,
    split_noise,
    with_count_variances_limited,
)
from .new_rows import NewRows, filled_rows, mean_predictor

# The columns of ``Selection.explained`` that are due to features other than the covariates.
_FEATURE_SOURCES = [SOURCES.index("selected"), SOURCES.index("background")]


def _encode(fit: Fit, X: Table, given: Table) -> tuple[Matrix, np.ndarray | None]:
    """Encode the user's features and any given targets, which get NaN where they are unknown."""
    preprocessing = fit.preprocessing
    inputs = preprocessing.encode_new_features(X)
    if given is None:
        return inputs, None
    return inputs, paired_targets(preprocessing.encoding, X, given, inputs.shape[0])


def _summarize_mixtures(
    fit: Fit,
    inputs: Matrix,
    known_targets: np.ndarray | None,
    summarize: Callable[[NewRows, Mixture], tuple[np.ndarray, np.ndarray]],
) -> np.ndarray:
    """Collect two summaries of each observation's mixture over all chunks of rows, (2, N, P)."""
    summaries = np.empty((2, inputs.shape[0], len(fit.preprocessing.y_mean)))
    for chunk, rows, mixture in predictive_mixtures(fit, inputs, known_targets):
        summaries[:, chunk] = summarize(rows, mixture)
    return summaries


def target_moments(fit: Fit, mixture: Mixture) -> tuple[np.ndarray, np.ndarray]:
    """Give the mean and standard deviation of each target, n×P."""
    means, variances = fit.preprocessing.likelihoods.apply(
        lambda likelihood: likelihood._predict, *with_count_variances_limited(fit, mixture)
    )
    return np.asarray(means.mean(0)), np.sqrt(means.var(0) + variances.mean(0))


def predict(fit: Fit, X: Table, given: Table = None) -> tuple[np.ndarray, np.ndarray]:
    """Give the mean and standard deviation of each new target, N×P.

    A target that is given comes back as it is, with no variance.
    """

    def moments(rows: NewRows, mixture: Mixture) -> tuple[np.ndarray, np.ndarray]:
        log_rate_variance = None if given is None else mixture.variance.mean(0)
        mixture = shifted_to_expected_counts(fit, rows, mixture, log_rate_variance)
        return target_moments(fit, mixture)

    inputs, known_targets = _encode(fit, X, given)
    mean, std = _summarize_mixtures(fit, inputs, known_targets, moments)
    if known_targets is None:
        return mean, std
    is_unknown = np.isnan(known_targets)
    return np.where(is_unknown, mean, known_targets), np.where(is_unknown, std, 0.0)


def _quantile(fit: Fit, mixture: Mixture, probability: float) -> np.ndarray:
    """Give a quantile of each target, n×P."""
    quantile = fit.preprocessing.likelihoods.apply(
        lambda likelihood: functools.partial(likelihood._quantile, probability), *mixture
    )
    return np.asarray(quantile)


def predict_interval(
    fit: Fit, X: Table, level: float, given: Table
) -> tuple[np.ndarray, np.ndarray]:
    """Give the lower and upper ends of each new target's central interval, N×P."""
    check_probability("level", level, 0.95)

    def interval(_: NewRows, mixture: Mixture) -> tuple[np.ndarray, np.ndarray]:
        lower = _quantile(fit, mixture, (1 - level) / 2)
        upper = _quantile(fit, mixture, (1 + level) / 2)
        return lower, upper

    inputs, known_targets = _encode(fit, X, given)
    ends = _summarize_mixtures(fit, inputs, known_targets, interval)
    if known_targets is not None:
        ends = np.where(np.isnan(known_targets), ends, known_targets)
    return ends[0], ends[1]


# The probabilities of labels, ordinal levels and classes.


def _probabilities_of_target(
    encoding: Encoding, target: int, mixture: Mixture, means: np.ndarray
) -> np.ndarray:
    """Give the probability of each level of one target, n×levels."""
    likelihood = encoding.target_likelihoods[target]
    tasks = encoding.tasks_of_target[target]
    if isinstance(likelihood, Ordinal):
        task_mixture = (array[..., tasks.start] for array in np.broadcast_arrays(*mixture))
        no_parameters = np.zeros(0)  # the fit has filled in the thresholds
        by_component = likelihood._with_free_parameters(no_parameters)._probabilities(*task_mixture)
        return by_component.mean(1).T
    probabilities = means[:, tasks]
    if len(tasks) > 1:
        return probabilities
    return np.hstack([1 - probabilities, probabilities])


def _level_indicators(encoding: Encoding, target: int, values: np.ndarray) -> np.ndarray:
    """Turn the values of one target's tasks, n×tasks, into an indicator for each level."""
    if values.shape[1] > 1:
        return values  # classes are indicators already
    likelihood = encoding.target_likelihoods[target]
    levels = likelihood._level_numbers if isinstance(likelihood, Ordinal) else [0, 1]
    return values == levels


def level_probabilities(fit: Fit, X: Table, given: Table) -> dict[int, np.ndarray]:
    """Give the probabilities, N×levels, of each target that has labels, ordinal levels or classes.

    The keys are the indices of those targets. A level that is given has the probability 1.
    """
    encoding = fit.preprocessing.encoding
    targets = [target for target, labels in enumerate(encoding.labels) if labels is not None]
    inputs, known_targets = _encode(fit, X, given)

    by_chunk: dict[int, list[np.ndarray]] = {target: [] for target in targets}
    for _, _, mixture in predictive_mixtures(fit, inputs, known_targets):
        means, _ = target_moments(fit, mixture)
        for target in targets:
            by_chunk[target].append(_probabilities_of_target(encoding, target, mixture, means))
    probabilities = {target: np.vstack(by_chunk[target]) for target in targets}

    if known_targets is not None:
        for target in targets:
            values = known_targets[:, encoding.tasks_of_target[target]]
            is_known = ~np.isnan(values[:, 0])
            probabilities[target][is_known] = _level_indicators(encoding, target, values[is_known])
    return probabilities


# The baseline that knows only the covariates.


def known_part_of_weights(fit: Fit) -> np.ndarray:
    """Give the internal weights of the covariates, random effects and constant, with all else 0.

    These predict well by themselves, because the remaining internal features are uncorrelated with
    the covariates. In a default file they are correlated, so such a file holds the weights that the
    covariates would have had.
    """
    preprocessing = fit.preprocessing
    is_covariate = preprocessing.group_of_feature < 0
    is_known_feature = is_covariate | preprocessing.encoding.is_random
    is_known_column = np.append(is_known_feature[preprocessing.column_order], True)
    weights = np.where(is_known_column, fit.weights.mean, 0.0)
    if fit.estimates.covariate_weights is not None:
        column_of_feature = np.argsort(preprocessing.column_order)
        weights[:, column_of_feature[is_covariate]] = fit.estimates.covariate_weights
    return weights


def predict_from_covariates(fit: Fit, X: Table) -> np.ndarray:
    """Give each target's mean, N×P, if only its covariates, exposure and random effects were known.

    The remaining features' part of the linear predictor turns into noise.
    """
    preprocessing = fit.preprocessing
    weights = known_part_of_weights(fit)
    noise = np.diag(preprocessing.task_matrix(fit.estimates.noise)) * preprocessing.y_scale**2
    unknown_variance, unique_noise = split_noise(fit, noise)
    if fit.selection.explained is not None:
        from_features = preprocessing.all_tasks(fit.selection.explained[:, _FEATURE_SOURCES].sum(1))
        unknown_variance = unknown_variance + preprocessing.y_scale**2 * from_features

    inputs = preprocessing.encode_new_features(X)
    means_by_chunk = []
    for chunk in row_slices(inputs.shape[0], weights.shape[1]):
        rows = filled_rows(fit, inputs[chunk])
        variance = unknown_variance + rows.from_terms
        mixture = Mixture(
            mean=mean_predictor(fit, rows, weights)[None],
            variance=variance[None],
            noise=unique_noise[None, None] * rows.noise_factors,
        )
        means, _ = target_moments(fit, shifted_to_expected_counts(fit, rows, mixture, variance))
        means_by_chunk.append(means)
    return np.vstack(means_by_chunk)


# Log predictive densities.


def observation_log_densities(fit: Fit, targets: np.ndarray, mixture: Mixture) -> np.ndarray:
    """Give the log density of each observation under each component, and zero if it is missing."""
    with np.errstate(invalid="ignore"):
        log_densities = fit.preprocessing.likelihoods.apply(
            lambda likelihood: likelihood._log_predictive_density, targets, *mixture
        )
    return np.where(np.isnan(targets), 0.0, log_densities)


def _log_predictives(fit: Fit, targets: np.ndarray, mixture: Mixture) -> np.ndarray:
    """Give the log density of each observation under the whole mixture, n×P.

    The task of a class gets the logarithm of the probability that ``predict`` gives that class.
    """
    log_densities = np.empty(targets.shape)
    for likelihood, tasks in fit.preprocessing.likelihoods.grouped_by_likelihood(None):
        part = [array[..., tasks] for array in mixture]
        if likelihood._read_as == "classes":
            probabilities, _ = likelihood._predict(*part)
            by_component = np.log(probabilities)
        else:
            with np.errstate(invalid="ignore"):
                y = targets[:, tasks]
                by_component = np.asarray(likelihood._log_predictive_density(y, *part))
        log_densities[:, tasks] = logsumexp(by_component, axis=0) - np.log(len(by_component))
    return log_densities


def log_predictives(fit: Fit, X: Table, Y: Table) -> np.ndarray:
    """Give each observation's log predictive density, N×P, with NaN where there is none."""
    encoding = fit.preprocessing.encoding
    inputs = fit.preprocessing.encode_new_features(X)
    targets = paired_targets(encoding, X, Y, inputs.shape[0])
    encoding.check_exposures(inputs, targets)
    log_densities = np.empty(targets.shape)
    for chunk, _, mixture in predictive_mixtures(fit, inputs):
        log_densities[chunk] = _log_predictives(fit, targets[chunk], mixture)
    return np.where(encoding.is_observation(targets), log_densities, np.nan)


def row_log_predictives(fit: Fit, X: Table, Y: Table) -> tuple[np.ndarray, np.ndarray]:
    """Give the sum of each row's log predictive densities, and its number of observations."""
    log_densities = log_predictives(fit, X, Y)
    return np.nansum(log_densities, axis=1), (~np.isnan(log_densities)).sum(1)


def log_predictive(fit: Fit, X: Table, Y: Table) -> float:
    """Give the mean log predictive density of an observation."""
    sums, counts = row_log_predictives(fit, X, Y)
    if not counts.any():
        raise ValueError("Y has no observed value to score.")
    return float(sums.sum() / counts.sum())
