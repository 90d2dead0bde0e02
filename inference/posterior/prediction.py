"""The predictive distribution of new rows (section 4.3 and eq. 15), in the user's units."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, logsumexp

from ...models._arrays import correlation_of, diagonal, outer
from ...models.likelihoods import Ordinal
from ..checks import check_probability, listed
from ..data.rows import paired_targets, row_slices
from ..data.tables import Matrix, Table, dense_floats
from ..data.terms import RandomEffect
from .fit import Fit
from .given import conditional
from .summaries import method_std
from .terms import open_variances, random_variance

_TAIL_COMPONENTS, _QUADRATURE_CELLS = 48, 50

# A saved model gives a missing feature its mean, if the imputer would have moved each prediction by
# less than this: in its standard deviations, or for a count in its logarithm.
_MAX_SHIFT_IN_STD = 0.2
_MAX_LOG_COUNT_SHIFT = 0.1


class Mixture(NamedTuple):
    """Equally likely normals for the linear predictor, each with its σ²: (components, rows, P)."""

    mean: np.ndarray
    variance: np.ndarray
    noise: np.ndarray


class NewRows(NamedTuple):
    """The offsets and variances are n×P, in the user's units."""

    features: np.ndarray  # with missing values imputed
    offsets: np.ndarray | float
    log_exposure: np.ndarray  # its part of a count's offset, n×1
    from_missing: np.ndarray  # the variance that the imputed values add to the linear predictor
    from_unseen: np.ndarray  # that of a new level, and of a curve where it was not seen
    from_known_levels: np.ndarray  # that of tabulated effects

    @property
    def from_terms(self) -> np.ndarray:
        return self.from_unseen + self.from_known_levels


def _check_means_will_do(fit: Fit, is_missing: np.ndarray, from_missing: np.ndarray) -> None:
    """Refuse missing values that the imputer, had it been saved, would have filled much better."""
    record, model = fit.preprocessing, fit.preprocessing.feature_model
    if model.predictable is None:
        return
    shift_by_feature = np.abs(fit.coef) * model.std * model.predictable
    shifts = is_missing @ shift_by_feature.T
    variance = record.all_tasks(np.diag(fit.estimates.noise) + fit.estimates.fit_variance, fill=1.0)
    std = np.sqrt(variance * record.y_scale**2 + from_missing)
    limits = np.where(record.likelihoods.is_count, _MAX_LOG_COUNT_SHIFT, _MAX_SHIFT_IN_STD * std)
    rows, tasks = np.nonzero(shifts > limits)
    if not len(rows):
        return
    features = (is_missing[rows] * shift_by_feature[tasks]).argmax(1)
    names = (record.encoding.columns[j] for j in record.encoding.column_of_feature[features])
    raise ValueError(
        f"Column {listed(dict.fromkeys(names))} of X has missing values, which the fit would "
        "impute from the other features. This model was saved without its imputer, as that can "
        "give training rows away, and the column's mean would change the predictions too much. "
        "Fill the values in, or save the model with --row-level or row_level=True."
    )


def filled_rows(fit: Fit, inputs: Matrix) -> NewRows:
    record, n_rows = fit.preprocessing, inputs.shape[0]
    expanded, offsets = record.encoding.expanded(inputs)
    features, variance = dense_floats(expanded), np.zeros((n_rows, len(record.y_mean)))
    if not np.isfinite(features).all():
        model = record.feature_model
        is_missing = np.isnan(features)
        has_mean = ~np.isfinite(features) & ~(is_missing & (model.imputer is not None))
        features, variance = model.fill(features, record.encoding, fit.coef)
        variance = (variance + has_mean * model.std**2 @ method_std(fit).T ** 2).clip(0)
        _check_means_will_do(fit, is_missing, variance)
    exposure = record.encoding.exposure
    log_exposure = np.zeros(n_rows) if exposure is None else exposure.offsets(inputs)
    from_unseen, from_known_levels = open_variances(fit, inputs)
    return NewRows(
        features=features,
        offsets=0.0 if offsets is None else offsets,
        log_exposure=log_exposure[:, None],
        from_missing=variance,
        from_unseen=from_unseen,
        from_known_levels=from_known_levels,
    )


def mean_predictor(fit: Fit, rows: NewRows, weights: np.ndarray | None = None) -> np.ndarray:
    """Give the linear predictor, n×P, at these internal weights or else at their posterior mean."""
    record, weights = fit.preprocessing, fit.weights.mean if weights is None else weights
    fits = record.internal_features(rows.features) @ weights.T
    return record.y_mean + record.y_scale * record.all_tasks(fits) + rows.offsets


def log_expected_counts(
    fit: Fit, rows: NewRows, mean: np.ndarray, variance: np.ndarray | None = None
) -> np.ndarray:
    """Give the logarithm of exp(m + v/2) under its ceiling, for log rates with the mean m.

    By default v holds the variance u of a typical row's fit, and not that of each row's own, so
    that a saved model gives the same counts. The mean of a log-normal rate is driven by its upper
    tail, which the data rule out but a normal approximation keeps. So v counts only up to 1/u: the
    less is known of a rate, the nearer to its median is its mean taken.
    """
    estimates = fit.estimates
    assert estimates.count_variance is not None
    assert estimates.count_ceiling is not None
    if variance is None:
        variance = estimates.count_variance + rows.from_missing + rows.from_unseen
    typical = fit.preprocessing.all_tasks(estimates.fit_variance)
    log_counts = mean + np.minimum(variance, 1 / (typical + 1e-300)) / 2
    log_ceilings = np.log(estimates.count_ceiling) + rows.log_exposure
    return log_counts - np.logaddexp(0, log_counts - log_ceilings)


def shared_and_own(fit: Fit, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ψ_pp of all tasks as what adds to the variance of f, and the likelihood's own σ²."""
    record, proportions = fit.preprocessing, fit.estimates.shared_noise
    shared, own = record.likelihoods.split_noise(
        noise, None if proportions is None else record.all_tasks(proportions)
    )
    return np.asarray(shared), np.asarray(own)


def _conditioned(
    fit: Fit, features: Matrix, rows: np.ndarray, fits: Mixture, new: NewRows, known: np.ndarray
) -> Mixture:
    """The tasks covary through their noise, their weights, any missing feature and a new level.

    ``rows`` are internal, and ``known`` has NaN for the rest. A sampler's mixture is first taken
    for one normal.
    """
    record, likelihoods = fit.preprocessing, fit.preprocessing.likelihoods
    mean, variance = fits.mean.mean(0), fits.mean.var(0) + fits.variance.mean(0)
    between = record.task_matrix(fit.weights.between_tasks(rows))
    noise = record.task_matrix(fit.estimates.noise) * outer(record.y_scale)
    total = between * outer(np.sqrt(variance / diagonal(between).clip(1e-300))) + noise
    if new.from_terms.any():
        correlation = correlation_of(record.task_matrix(fit.estimates.task_covariance))
        total += correlation * outer(np.sqrt(new.from_terms))
    if new.from_missing.any():
        coef = fit.coef
        features = record.encoding.expanded(features)[0]
        added = record.feature_model.fill(dense_floats(features), record.encoding, coef, outer)[1]
        rest = new.from_missing - diagonal(added)
        total += added + np.eye(len(noise)) * rest[:, None]
    own = shared_and_own(fit, np.diag(noise))[1] * ~likelihoods.is_latent_normal
    mean, left = conditional(likelihoods, known, mean, total - np.diag(own), own)
    of_normal = np.where(likelihoods.is_conjugate, left, np.minimum(left, np.diag(noise))).clip(
        1e-300
    )
    own = np.where(likelihoods.is_latent_normal, of_normal, own)
    return Mixture(
        mean[None], np.maximum(left - likelihoods.is_latent_normal * own, 0)[None], own[None]
    )


def _trimmed(fit: Fit, mixture: Mixture) -> Mixture:
    """With the variance at which a count's mean is taken: at most 1 over that of its fit alone.

    exp(m + v/2) is driven by the upper tail of f, which zeros rule out but its normal approximation
    keeps, and by a shared noise that is known no better than the fit. So the less is known of a
    rate, the nearer to its median is its mean taken.
    """
    record, estimates = fit.preprocessing, fit.estimates
    shared = shared_and_own(fit, np.diag(record.task_matrix(estimates.noise)))[0]
    of_fit = np.maximum(
        mixture.variance - shared - random_variance(fit), record.all_tasks(estimates.fit_variance)
    )
    most = np.where(record.likelihoods.is_count, 1 / (of_fit + 1e-300), np.inf)
    return mixture._replace(variance=np.minimum(mixture.variance, most))


def _tail_factors(fit: Fit) -> np.ndarray:
    """Quantiles of ν/χ²(ν), (components, 1, P), by which a normal is widened to a Student-t."""
    if fit.estimates.noise_dof is None:
        return np.ones((1, 1, 1))
    dof = fit.preprocessing.all_tasks(fit.estimates.noise_dof, fill=np.inf)
    levels = (np.arange(_TAIL_COMPONENTS)[:, None, None] + 0.5) / _TAIL_COMPONENTS
    return np.where(np.isfinite(dof), dof / chdtri(np.minimum(dof, 1e6), levels), 1.0)


def _mixtures(
    fit: Fit, features: Matrix, given: np.ndarray | None = None
) -> Iterator[tuple[slice, NewRows, Mixture]]:
    """Some rows at a time."""
    record, tails = fit.preprocessing, _tail_factors(fit)
    noise, n_tasks = np.diag(fit.estimates.noise)[None], len(record.y_mean)
    if fit.chains is not None:
        noise = fit.chains.noise_variances().reshape(-1, noise.size)
    shared, own = shared_and_own(
        fit, record.all_tasks(noise[:, None], fill=1.0) * record.y_scale**2
    )
    per_task = fit.weights.n_components * len(tails) + (0 if given is None else 8 * n_tasks)
    per_task += (
        _QUADRATURE_CELLS * len(tails) * bool(record.likelihoods.needs_variance_correction.any())
    )
    for rows in row_slices(features.shape[0], len(record.x_mean) + per_task * n_tasks):
        new = filled_rows(fit, features[rows])
        internal = record.internal_features(new.features)
        mean, variance = fit.weights.components(internal)
        mixture = Mixture(
            mean=record.y_mean + record.y_scale * record.all_tasks(mean) + new.offsets,
            variance=record.y_scale**2 * record.all_tasks(variance),
            noise=own,
        )
        if given is None:
            added = new.from_missing + new.from_terms + (shared if shared.any() else 0)
            mixture = mixture._replace(variance=mixture.variance + added)
        else:
            mixture = _conditioned(fit, features[rows], internal, mixture, new, given[rows])
        yield rows, new, Mixture(mixture.mean, tails * mixture.variance, tails * mixture.noise)


def _summaries(
    fit: Fit,
    X: Table,
    given: Table,
    summarize: Callable[[NewRows, Mixture], tuple[np.ndarray, np.ndarray]],
) -> tuple[np.ndarray, np.ndarray]:
    """Two summaries of each cell's mixture, (2, N, P), and the given targets with NaN elsewhere."""
    record = fit.preprocessing
    features = record.encode_new_features(X)
    found = np.empty((2, features.shape[0], len(record.y_mean)))
    n_rows = features.shape[0]
    targets = None if given is None else paired_targets(record.encoding, X, given, n_rows)
    for rows, new, mixture in _mixtures(fit, features, targets):
        found[:, rows] = summarize(new, mixture)
    return found, np.array(np.nan) if targets is None else targets


def _moments(fit: Fit, mixture: Mixture) -> tuple[np.ndarray, np.ndarray]:
    means, variances = fit.preprocessing.likelihoods.apply(
        lambda likelihood: likelihood._predict, *_trimmed(fit, mixture)
    )
    return np.asarray(means.mean(0)), np.sqrt(means.var(0) + variances.mean(0))


def _at_expected_counts(
    fit: Fit, rows: NewRows, mixture: Mixture, variance: np.ndarray | None
) -> Mixture:
    """Move each count's log rate, so that its moments have the mean of ``log_expected_counts``."""
    if fit.estimates.count_ceiling is None:
        return mixture
    record, trimmed = fit.preprocessing, _trimmed(fit, mixture)
    components = trimmed.mean + trimmed.variance / 2
    current = logsumexp(components, axis=0) - np.log(len(components))
    wanted = log_expected_counts(fit, rows, mixture.mean.mean(0), variance)
    is_moved = record.likelihoods.is_count & np.isin(range(len(record.y_mean)), record.fitted)
    return mixture._replace(mean=mixture.mean + np.where(is_moved, wanted - current, 0))


def _class_totals(fit: Fit, means: np.ndarray) -> np.ndarray:
    """What the probabilities of a target's classes sum to, in each of its tasks; 1 in the rest."""
    totals = np.ones(means.shape)
    for tasks in fit.preprocessing.encoding.exclusive_tasks:
        totals[:, tasks] = means[:, tasks].sum(1, keepdims=True)
    return totals


def _mixture_totals(fit: Fit, mixture: Mixture) -> np.ndarray:
    """The same, for a caller that needs the means only if there are classes."""
    if not fit.preprocessing.encoding.exclusive_tasks:
        return np.ones(mixture.mean.shape[1:])
    return _class_totals(fit, _moments(fit, mixture)[0])


def predict(fit: Fit, X: Table, given: Table = None) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of a new target, N×P. One that is given has no variance."""

    def moments(rows: NewRows, mixture: Mixture) -> tuple[np.ndarray, np.ndarray]:
        variance = None if given is None else mixture.variance.mean(0)
        mean, std = _moments(fit, _at_expected_counts(fit, rows, mixture, variance))
        totals = _class_totals(fit, mean)
        proportions = np.where(totals == 1, 0.0, mean / totals)
        return mean / totals, np.where(totals == 1, std, np.sqrt(proportions * (1 - proportions)))

    (mean, std), known = _summaries(fit, X, given, moments)
    return np.where(np.isnan(known), mean, known), np.where(np.isnan(known), std, 0.0)


def known_part_of_weights(fit: Fit) -> np.ndarray:
    """Give the internal weights of the covariates, random effects and constant, and zero the rest.

    The other internal features are uncorrelated with the covariates. In a default file they are
    not, so it has the covariates' weights apart.
    """
    record = fit.preprocessing
    is_covariate = record.group_of_feature < 0
    is_known = (is_covariate | record.encoding.made_by(RandomEffect))[record.column_order]
    weights = fit.weights.mean * np.append(is_known, True)
    if fit.estimates.covariate_weights is not None:
        weights[:, np.argsort(record.column_order)[is_covariate]] = fit.estimates.covariate_weights
    return weights


def predict_from_covariates(fit: Fit, X: Table) -> np.ndarray:
    """The mean of a new target if only its covariates, exposure and random effects were known, N×P.

    The other features' part of the linear predictor turns into noise.
    """
    record, explained = fit.preprocessing, fit.selection.explained
    weights = known_part_of_weights(fit)
    noise = np.diag(record.task_matrix(fit.estimates.noise)) * record.y_scale**2
    shared, own = shared_and_own(fit, noise)
    unknown = 0 if explained is None else record.all_tasks(explained[:, 1:3].sum(1))
    features, parts = record.encode_new_features(X), []
    for rows in row_slices(features.shape[0], weights.shape[1]):
        new = filled_rows(fit, features[rows])
        variance = shared + record.y_scale**2 * unknown + new.from_terms
        mixture = Mixture(mean_predictor(fit, new, weights)[None], variance[None], own[None, None])
        parts.append(_moments(fit, _at_expected_counts(fit, new, mixture, variance))[0])
    return (means := np.vstack(parts)) / _class_totals(fit, means)


def predict_interval(
    fit: Fit, X: Table, level: float, given: Table
) -> tuple[np.ndarray, np.ndarray]:
    """The central interval of each cell, N×P twice."""
    check_probability("level", level, 0.95)

    def ends(_: NewRows, mixture: Mixture) -> tuple[np.ndarray, np.ndarray]:
        def quantile(proportion: float) -> np.ndarray:
            found = fit.preprocessing.likelihoods.apply(
                lambda likelihood: functools.partial(likelihood._quantile, proportion), *mixture
            )
            return np.where(totals == 1, found, np.minimum(found / totals, 1))

        totals = _mixture_totals(fit, mixture)
        return quantile((1 - level) / 2), quantile((1 + level) / 2)

    found, known = _summaries(fit, X, given, ends)
    lower, upper = np.where(np.isnan(known), found, known)
    return lower, upper


def level_probabilities(fit: Fit, X: Table, given: Table) -> dict[int, np.ndarray]:
    """For each target with labels, ordinal levels or classes, those of its levels, N×levels."""
    record, encoding = fit.preprocessing, fit.preprocessing.encoding
    found: dict[int, list[np.ndarray]] = {
        t: [] for t, seen in enumerate(encoding.labels) if seen is not None
    }
    features = record.encode_new_features(X)
    known = None if given is None else paired_targets(encoding, X, given, features.shape[0])
    for _, _, mixture in _mixtures(fit, features, known):
        means = _moments(fit, mixture)[0]
        means = means / _class_totals(fit, means)
        for target, parts in found.items():
            likelihood, tasks = encoding.kinds[target], encoding.tasks_of_target[target]
            if isinstance(likelihood, Ordinal):
                moments = (part[..., tasks.start] for part in np.broadcast_arrays(*mixture))
                parts.append(likelihood._at(np.zeros(0))._probabilities(*moments).mean(1).T)
            else:
                own_means = means[:, tasks]
                parts.append(own_means if len(tasks) > 1 else np.hstack([1 - own_means, own_means]))
    probabilities = {target: np.vstack(parts) for target, parts in found.items()}
    if known is None:
        return probabilities
    for target, own in probabilities.items():
        values, likelihood = known[:, encoding.tasks_of_target[target]], encoding.kinds[target]
        levels = likelihood._values if isinstance(likelihood, Ordinal) else [0, 1]
        is_known = ~np.isnan(values[:, 0])
        own[is_known] = (values if values.shape[1] > 1 else values == levels)[is_known]
    return probabilities


def cell_log_densities(fit: Fit, targets: np.ndarray, mixture: Mixture) -> np.ndarray:
    """ln p of each cell under each component; zero for a missing one."""
    with np.errstate(invalid="ignore"):
        cells = fit.preprocessing.likelihoods.apply(
            lambda likelihood: likelihood._log_density, targets, *mixture
        )
    return np.where(np.isnan(targets), 0.0, cells)


def row_log_predictives(fit: Fit, X: Table, Y: Table) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the sum of its observed cells' log predictive densities, and their count."""
    features = fit.preprocessing.encode_new_features(X)
    targets = paired_targets(fit.preprocessing.encoding, X, Y, features.shape[0])
    for tasks in fit.preprocessing.encoding.exclusive_tasks:  # a class counts once
        targets[:, tasks] = np.where(targets[:, tasks] == 1, 1.0, np.nan)
    sums = np.empty(len(targets))
    for rows, _, mixture in _mixtures(fit, features):
        cells = cell_log_densities(fit, targets[rows], mixture)
        totals = np.where(np.isnan(targets[rows]), 1, _mixture_totals(fit, mixture))
        sums[rows] = (logsumexp(cells, axis=0) - np.log(len(cells) * totals)).sum(1)
    return sums, (~np.isnan(targets)).sum(1)


def log_predictive(fit: Fit, X: Table, Y: Table) -> float:
    sums, counts = row_log_predictives(fit, X, Y)
    if not counts.any():
        raise ValueError("Y has no observed value to score.")
    return float(sums.sum() / counts.sum())
