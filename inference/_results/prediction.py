"""The predictive distribution of new rows (section 4.3 and eq. 15), in the user's units."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from .._data.rows import paired_targets, row_slices
from .._data.tables import Matrix, Table, dense_floats
from .fit import Fit
from .selection import coef_std


class Mixture(NamedTuple):
    """Equally likely normals for the linear predictor, each with its σ²: (components, rows, P)."""

    mean: np.ndarray
    variance: np.ndarray
    noise: np.ndarray


def filled_rows(fit: Fit, features: Matrix) -> tuple[Matrix, np.ndarray]:
    """New rows with their gaps filled, and the variance that those add to each task, n×P."""
    record, features = fit.preprocessing, dense_floats(features)
    if record.feature_model is None or np.isfinite(features).all():
        return features, np.zeros((len(features), len(record.y_mean)))
    coef = record.user_weights(fit.weights.mean)[0]
    return record.feature_model.fill(features, record.encoding, coef, coef_std(fit))


def _mixtures(fit: Fit, features: Matrix) -> Iterator[tuple[slice, Mixture]]:
    """Some rows at a time."""
    record = fit.preprocessing
    noise = np.diag(fit.estimates.noise)[None]
    if fit.chains is not None:
        noise = fit.chains.noise_variances().reshape(-1, noise.size)
    noise = record.all_tasks(noise[:, None], fill=1.0) * record.y_scale**2
    width = features.shape[1] + fit.weights.n_components * len(record.y_mean)
    for rows in row_slices(features.shape[0], width):
        filled, from_gaps = filled_rows(fit, features[rows])
        mean, variance = fit.weights.components(record.internal_features(filled))
        mixture = Mixture(
            mean=record.y_mean + record.y_scale * record.all_tasks(mean),
            variance=record.y_scale**2 * record.all_tasks(variance) + from_gaps,
            noise=noise,
        )
        yield rows, mixture


def predict(fit: Fit, X: Table) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of a new target, N×P."""
    likelihoods = fit.preprocessing.likelihoods
    features = fit.preprocessing.encode_new_features(X)
    mean, std = np.empty((2, features.shape[0], len(likelihoods)))
    for rows, mixture in _mixtures(fit, features):
        means, variances = likelihoods.apply(lambda kind: kind.predict, *mixture)
        mean[rows], std[rows] = means.mean(0), np.sqrt(means.var(0) + variances.mean(0))
    return mean, std


def cell_log_densities(fit: Fit, targets: np.ndarray, mixture: Mixture) -> np.ndarray:
    """ln p of each cell under each component; zero for a missing one."""
    cells = fit.preprocessing.likelihoods.apply(lambda kind: kind.log_density, targets, *mixture)
    return np.where(np.isnan(targets), 0.0, cells)


def row_log_predictives(fit: Fit, X: Table, Y: Table) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the sum of its observed cells' log predictive densities, and their count."""
    features = fit.preprocessing.encode_new_features(X)
    targets = paired_targets(fit.preprocessing.encoding, X, Y, features.shape[0])
    sums = np.empty(len(targets))
    for rows, mixture in _mixtures(fit, features):
        cells = cell_log_densities(fit, targets[rows], mixture)
        sums[rows] = (logsumexp(cells, axis=0) - np.log(len(cells))).sum(1)
    return sums, (~np.isnan(targets)).sum(1)


def log_predictive(fit: Fit, X: Table, Y: Table) -> float:
    sums, counts = row_log_predictives(fit, X, Y)
    if not counts.any():
        raise ValueError("Y has no observed value to score.")
    return float(sums.sum() / counts.sum())
