"""This module finds the features that may have a curve, and the length scale of each curve.

A curve has a Matérn kernel on one transformed feature, less a straight line. Each feature gets a
Bayes factor for each length scale and variance on a grid. The proportions of the features that have
each of those are then learnt, so that many faint curves support each other. A feature gets columns
unless its curve is improbable, and the fit itself then shrinks and selects the curves.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import softmax

from ....models._structure import CURVE
from ...data.curves import Curve
from ...data.kernels import matern
from ...data.rows import row_slices
from .transform import N_KNOTS, standardized, tabulated, transformed
from .working_sample import TINY, WorkingSample

# A curve has one of these length scales, as a proportion of the range, and up to this many columns.
_SHAPES = ((1.5, 10), (0.4, 14), (0.12, 26), (0.04, 48))
# Its variance is one of these multiples of that of the noise.
_VARIANCES = np.geomspace(1e-3, 1e3, 16)
# A curve counts as none if its variance, times the number of rows, is below this.
_MIN_DETECTABLE = 10

# A standardised residual counts as at most this, as one task's outlier is lost among many tasks.
_MAX_RESIDUAL = 3.5

# The proportions have a Dirichlet prior, which counts as this many features without a curve.
_PRIOR_STRAIGHT_FEATURES = 10
_N_EM_STEPS = 50
# A feature gets columns if its curve has at least this probability.
_MIN_PROBABILITY = 0.1
# A strong curve hides faint ones until it is fitted, so the search has up to this many rounds.
_MAX_ROUNDS = 3

# A curve keeps the principal components whose variance is over this proportion of the noise's...
_MIN_SIGNAL_TO_NOISE = 0.2
# ...and at least this many of them...
_MIN_COLUMNS = 3
# ...but none that has under this proportion of its variance.
_MIN_VARIANCE_PROPORTION = 1e-9

_GRID = np.linspace(0, 1, N_KNOTS)


@functools.cache
def _kernel_root(shape: int) -> np.ndarray:
    """Give the leading columns of a square root of one kernel on the grid, (knots, columns)."""
    length_scale, n_columns = _SHAPES[shape]
    values, vectors = np.linalg.eigh(matern(np.abs(_GRID[:, None] - _GRID) / length_scale))
    return (vectors * np.sqrt(values.clip(0)))[:, -n_columns:]


def _on_unit_range(z: np.ndarray) -> np.ndarray:
    low = np.nanmin(z, 0)
    return (z - low) / (np.nanmax(z, 0) - low)


def _detrended(values: np.ndarray, x: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Subtract from columns, (..., points, columns), their weighted regression on x, (..., points).

    The masses sum to 1 over the points.
    """
    x = (x - (masses * x).sum(-1, keepdims=True))[..., None]
    masses = masses[..., None, :]
    slopes = masses * x.mT @ values / (masses @ x**2)
    return values - masses @ values - x * slopes


class _Bins(NamedTuple):
    """These are some features' rows, sorted into a bin for each knot."""

    summing: sparse.csc_array  # sums the rows of each bin with their weights, (features·knots, n)
    counts: np.ndarray  # the total weight in each bin, (features, knots)
    # For each shape, a curve's columns with a total variance of 1, (features, knots, columns).
    columns: list[np.ndarray]


def _bins_of(x: np.ndarray, sample_weights: np.ndarray) -> _Bins:
    """Sort the rows of each feature into bins, and give the columns of each shape there."""
    n_rows, n_features = x.shape
    is_observed = ~np.isnan(x)
    nearest_knots = np.nan_to_num(_on_unit_range(transformed(x)) * (N_KNOTS - 1)).round()
    bins = (nearest_knots + N_KNOTS * np.arange(n_features)).astype(int).ravel()
    row_starts = n_features * np.arange(n_rows + 1)
    amounts = sample_weights[:, None] * is_observed
    shape = (n_rows, n_features * N_KNOTS)
    summing = sparse.csr_array((amounts.ravel(), bins, row_starts), shape).T

    counts = summing.sum(1).reshape(n_features, N_KNOTS)
    x_sums = np.bincount(bins, (amounts * np.nan_to_num(standardized(x))).ravel(), shape[1])
    x_means = x_sums.reshape(counts.shape) / (counts + TINY)
    masses = counts / counts.sum(1, keepdims=True)

    by_shape = []
    for root in map(_kernel_root, range(len(_SHAPES))):
        columns = _detrended(root, x_means, masses)
        columns /= np.sqrt((masses[:, None] @ columns**2).sum(2, keepdims=True) + TINY)
        by_shape.append(columns)
    return _Bins(summing, counts, by_shape)


def _log_bayes_factors(bins: _Bins, response: np.ndarray, noise_squares: np.ndarray) -> np.ndarray:
    """Give the evidence for a curve in each feature, (features, shapes, variances).

    If a curve's columns have the scores t and the information λ along their principal components,
    then for P tasks and the variance v

        ln BF = ½ Σ [v‖t‖²/(1 + vλ) − P ln(1 + vλ)]

    A bin whose ``noise_squares`` are over 1 has its information raised to match, as in a sandwich
    estimate. Outliers and unequal noise are therefore not taken for a curve.
    """
    counts = bins.counts
    information = np.maximum(counts, (bins.summing @ noise_squares).reshape(counts.shape))
    sums = (bins.summing @ response).reshape(*counts.shape, -1)

    by_shape = []
    for columns in bins.columns:
        values, vectors = np.linalg.eigh(columns.mT * information[:, None] @ columns)
        squares = ((vectors.mT @ (columns.mT @ sums)) ** 2).sum(2)[:, None]
        growth = 1 + _VARIANCES[:, None] * values.clip(0)[:, None]
        terms = _VARIANCES[:, None] * squares / growth - response.shape[1] * np.log(growth)
        by_shape.append(terms.sum(2) / 2)
    return np.stack(by_shape, axis=1)


def _posterior_of_curves(log_bayes_factors: np.ndarray) -> np.ndarray:
    """Give each feature's probability of each kind of curve, with proportions learnt by EM."""
    n_features = len(log_bayes_factors)
    with_straight = np.column_stack(
        [log_bayes_factors.reshape(n_features, -1), np.zeros(n_features)]
    )
    likelihoods = softmax(with_straight, axis=1)
    counts = np.ones(likelihoods.shape[1])
    for _ in range(_N_EM_STEPS):
        probabilities = likelihoods * counts
        probabilities /= probabilities.sum(1, keepdims=True)
        counts = probabilities.sum(0) + TINY
        counts[-1] += _PRIOR_STRAIGHT_FEATURES
    return probabilities[:, :-1].reshape(log_bayes_factors.shape)


def _make_curve(name: str, place: int, sample: WorkingSample, shape: int, variance: float) -> Curve:
    """Make a feature's curve, whose columns are uncorrelated and have a total variance of 1."""
    is_observed = np.isfinite(sample.inputs[:, place])
    x = sample.inputs[is_observed, place]
    masses = sample.sample_weights[is_observed] / sample.sample_weights[is_observed].sum()
    knots, positions = tabulated(x, _on_unit_range(transformed(x)))
    root = np.column_stack(
        [np.interp(positions, _GRID, column) for column in _kernel_root(shape).T]
    )
    curve = Curve(name + CURVE, place, knots, root, float(x.std()))

    # The knots are detrended along with the rows, but have no mass.
    points = np.append(x, knots)
    columns = _detrended(curve.at(points), points, np.pad(masses, (0, len(knots))))
    at_rows, at_knots = np.split(columns, [len(x)])
    variances, directions = np.linalg.eigh(at_rows.T * masses @ at_rows)
    proportions = variances / variances.sum()
    is_kept = proportions * variance * sample.sample_weights.sum() > _MIN_SIGNAL_TO_NOISE
    is_kept[-_MIN_COLUMNS:] = True
    is_kept &= proportions > _MIN_VARIANCE_PROPORTION
    values = at_knots @ directions[:, is_kept] / np.sqrt(variances[is_kept].sum())
    return dataclasses.replace(curve, values=values)


def _fit_curves(sample: WorkingSample, columns: list[np.ndarray]) -> list[np.ndarray]:
    """Fit the residuals by ridge regression on these sets of columns, and give each set's part."""
    from sklearn.linear_model import ridge_regression  # is slow to import

    design = np.hstack(columns)
    by_task = ridge_regression(design, sample.residuals, 1.0, sample_weight=sample.sample_weights)
    coefficients = np.atleast_2d(by_task).T
    ends = np.cumsum([block.shape[1] for block in columns])[:-1]
    return list(map(np.matmul, columns, np.split(coefficients, ends)))


def _mean_log_bayes_factors(
    bins: _Bins, sample: WorkingSample, residuals: np.ndarray, own_fit: np.ndarray
) -> np.ndarray:
    """Average the Bayes factors of a curve in each task and of one curve that the tasks share.

    A shared curve has made the tasks' residuals correlate, so whitening has left it in only one
    direction. ``own_fit`` is what the residuals have lost to the curve that is being tested.
    """
    kinds = [(residuals, own_fit)]
    if residuals.shape[1] > 1:
        direction = sample.shared_direction[:, None]
        kinds.append((residuals @ direction, own_fit @ direction))

    by_kind = []
    for errors, fit in kinds:
        noise_std = np.sqrt(np.average(errors**2, 0, sample.sample_weights) + TINY)
        scores = (errors / noise_std).clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)
        by_kind.append(_log_bayes_factors(bins, scores + fit / noise_std, (scores**2).mean(1)))
    return np.logaddexp.reduce(by_kind) - np.log(len(kinds))


def _evidence(x: np.ndarray, sample: WorkingSample, fits: dict[int, np.ndarray]) -> np.ndarray:
    """Give the log Bayes factors of the features x, each given the ``fits`` of the others."""
    residuals = sample.residuals - sum(fits.values())

    def evidence_of(features: slice, own_fit: np.ndarray) -> np.ndarray:
        bins = _bins_of(x[:, features], sample.sample_weights)
        return _mean_log_bayes_factors(bins, sample, residuals, own_fit)

    n_columns = sum(n_columns for _, n_columns in _SHAPES)
    values_per_feature = len(x) + N_KNOTS * (n_columns + residuals.shape[1])
    no_fit = np.zeros_like(residuals)
    slices = row_slices(x.shape[1], values_per_feature)
    evidence = np.concatenate([evidence_of(features, no_fit) for features in slices])
    for j, own_fit in fits.items():
        evidence[j] = evidence_of(slice(j, j + 1), own_fit)[0]
    return evidence


def _has_three_values(x: np.ndarray) -> np.ndarray:
    return ((x > np.nanmin(x, 0)) & (x < np.nanmax(x, 0))).any(0)


def find_curves(
    sample: WorkingSample, places: np.ndarray, names: tuple[str, ...]
) -> tuple[tuple[Curve, ...], np.ndarray]:
    """Make curves for those of these features that may need one, and give each one's variance."""
    places = places[_has_three_values(sample.inputs[:, places])]
    if not len(places):
        return (), np.zeros(0)
    x = sample.inputs[:, places]

    fits: dict[int, np.ndarray] = {}
    shapes: dict[int, int] = {}
    for _ in range(_MAX_ROUNDS):
        evidence = _evidence(x, sample, fits)
        evidence[:, :, _VARIANCES * sample.sample_weights.sum() < _MIN_DETECTABLE] = -np.inf
        posterior = _posterior_of_curves(evidence)
        chosen = np.flatnonzero(posterior.sum((1, 2)) > _MIN_PROBABILITY)
        if not len(chosen):
            return (), np.zeros(0)
        earlier_shapes = shapes
        shapes = {j: int(posterior[j].sum(1).argmax()) for j in chosen.tolist()}
        by_variance = posterior[chosen].sum(1)
        variances = np.exp(by_variance @ np.log(_VARIANCES) / by_variance.sum(1))
        curves = [
            _make_curve(names[places[j]], int(places[j]), sample, shapes[j], variance)
            for j, variance in zip(shapes, variances, strict=True)
        ]
        if shapes == earlier_shapes:
            break
        columns = [
            curve.columns(sample.inputs) * variance**0.5
            for curve, variance in zip(curves, variances, strict=True)
        ]
        fits = dict(zip(shapes, _fit_curves(sample, columns), strict=True))

    multiplicity = len(places) / len(curves)
    return tuple(dataclasses.replace(c, multiplicity=multiplicity) for c in curves), variances
