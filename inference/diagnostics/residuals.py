"""One check of the residuals: for curves, unequal noise, skew, and rows that belong together.

A residual is the slope of a cell's log-likelihood, so that every likelihood has them. Each of the
four tests has the level ``_LEVEL``, over all features and tasks together.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ..checks import listed
from ..data.copies import count_chunk
from ..data.hashing import label_equal_rows
from ..data.problem import Problem
from ..data.rows import Chunk, Rows, sample_rows
from ..data.terms import Curve
from ..posterior.fit import Fit
from ..selection.working_data import fitted_likelihoods, slopes
from ..status import WarningNotice

_LEVEL = 0.01
_FEWEST_ROWS, _SAMPLED_ROWS, _SAMPLED_CELLS = 20, (200, 2000), 200_000
_CLIPPED = 3.0
_LEAST_SKEW, _LEAST_REPEATED, _LEAST_AGREEMENT = 0.5, 0.2, 0.1
_LOUD_CURVE = 0.2
"""A curve that explains this much of a task's residuals is also a warning."""


class Residuals(NamedTuple):
    """Of some rows. All are centred and have unit variance, and zero for a missing value."""

    features: np.ndarray  # the user's own, clipped
    residuals: np.ndarray
    fits: np.ndarray
    is_seen: np.ndarray


def _standardized(values: np.ndarray, is_seen: np.ndarray) -> np.ndarray:
    counts = is_seen.sum(0).clip(1)
    centred = np.where(is_seen, values - (values * is_seen).sum(0) / counts, 0)
    return centred / np.sqrt((centred**2).sum(0) / counts + 1e-20)


def _residuals_of(problem: Problem, fit: Fit, chunk: Chunk) -> Residuals:
    record, features = fit.preprocessing, problem.source.feature_model
    own, weights = slice(record.encoding.n_own), fit.weights.mean
    slopes_by_feature = weights @ record.weight_functionals().T * record.x_factor
    fits = (chunk.features - record.x_mean) @ slopes_by_feature.T + weights[:, -1]
    fits = fits if chunk.offsets is None else fits + record.internal_offsets(chunk.offsets)
    is_seen = ~np.isnan(targets := record.internal_targets(chunk.targets))
    with np.errstate(invalid="ignore"):
        residuals = slopes(targets, fits, fit.estimates, fitted_likelihoods(problem, fit))[0]
    z = (chunk.features[:, own] - features.mean[own]).astype(np.float32)
    z *= 1 / np.where(features.std > 0, features.std, np.inf)[own].astype(np.float32)
    return Residuals(
        z.clip(-_CLIPPED, _CLIPPED, out=z),
        _standardized(residuals, is_seen),
        _standardized(fits, is_seen),
        is_seen,
    )


def _n_sampled(problem: Problem) -> int:
    width = len(problem.preprocessing.x_mean) + 10 * problem.n_tasks
    return int(np.clip(_SAMPLED_CELLS // width, *_SAMPLED_ROWS))


def _sample_observations(rows: Rows[Chunk], whole: Chunk | None, n_wanted: int) -> Chunk:
    """Sample rows that are one observation each, as the tests assume.

    A table of counts is expanded, and rows that are not in memory still have copies to merge.
    """
    sample = sample_rows(rows, whole, n_wanted)
    if whole is None:
        sample = count_chunk(sample)[0]
    has_frequencies = (sample if whole is None else whole).sample_weights.mean() > 1 + 1e-6
    if not has_frequencies:
        return sample
    ends = sample.sample_weights.cumsum()
    places = np.arange(0.5, ends[-1], max(ends[-1] / n_wanted, 1))
    return sample.take(ends.searchsorted(places))


def sampled_residuals(problem: Problem, fit: Fit) -> Residuals:
    assert problem.source.rows is not None
    sample = _sample_observations(problem.source.rows, problem.source.whole, _SAMPLED_ROWS[1])
    return _residuals_of(problem, fit, sample)


def _threshold(n_tests: int) -> float:
    return -ndtri(_LEVEL / 2 / max(n_tests, 1))


def _z_scores(columns: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Σ x·g over the greater of two standard errors: that of equal noise, and the sandwich.

    The sandwich is of g less its regression on x, or a strong effect would count as noise.
    """
    g, squares = residuals.astype(columns.dtype), columns**2
    sums, sizes = columns.T @ g, squares.sum(0)[:, None]
    slopes = sums / (sizes + 1e-6)
    taken = slopes * (2 * (squares * columns).T @ g - slopes * (squares**2).sum(0)[:, None])
    usual = sizes * (g**2).mean(0)
    return sums / np.sqrt(np.maximum(squares.T @ g**2 - taken, usual) + 1e-6)


def _without(values: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Each column less its regression on the other's."""
    return values - other * ((values * other).sum(0) / ((other * other).sum(0) + 1e-6))


def curvature_scores(found: Residuals) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's greatest z-score of a square or a cube, over its threshold, and its task."""
    z = found.features - found.features.mean(0)
    square = _without(z * z - (z * z).mean(0), z)
    cube = _without(_without(z * square - (z * square).mean(0), z), square)
    scores = np.maximum(*(np.abs(_z_scores(own, found.residuals)) for own in (square, cube)))
    return scores.max(1, initial=0) / _threshold(2 * scores.size), scores.argmax(1)


def paired_features(found: Residuals, features: np.ndarray) -> np.ndarray:
    """Those of these features whose product with another predicts a task's residuals."""
    z = found.features[:, features] - found.features[:, features].mean(0)
    scores = np.zeros((len(features), len(features)))
    for j in range(len(features)):
        scores[j, :j] = np.abs(_z_scores(z[:, :j] * z[:, [j]], found.residuals)).max(1)
    threshold = _threshold(scores.size // 2 * found.residuals.shape[1])
    return features[(scores + scores.T).max(0, initial=0) > threshold]


def _curves(fit: Fit, found: Residuals) -> list[str]:
    record, (scores, tasks) = fit.preprocessing, curvature_scores(found)
    own = record.encoding.column_of_feature[: len(scores)]
    scores[np.array(list(map(bool, record.encoding.levels)))[own]] = 0  # imputed indicators
    scores[[term.place for term, _ in record.encoding.terms_of(Curve)]] = 0
    if not len(curved := np.argsort(-scores)[: np.count_nonzero(scores > 1)]):
        return []
    task, z = tasks[curved[0]], found.features[:, curved[0]]
    notice = (
        f"The effect of {listed(record.encoding.features[j] for j in curved)} is curved, most "
        f"clearly on {record.encoding.tasks[record.fitted[task]]!r}, and this fit takes it for a "
        "line. Fit it with smooth=True, or --smooth."
    )
    powers = np.vander(z, 4)[found.is_seen[:, task]]
    residuals = found.residuals[found.is_seen[:, task], task]
    is_loud = np.var(powers @ np.linalg.lstsq(powers, residuals)[0]) > _LOUD_CURVE
    if is_loud and not record.likelihoods.is_class[record.fitted[task]]:  # its rivals bend a class
        return [WarningNotice(notice)]
    return [notice]


def _noise(fit: Fit, found: Residuals, is_gaussian: np.ndarray) -> list[str]:
    """The size of the residuals against each feature, and against their own fits."""
    encoding, is_seen = fit.preprocessing.encoding, found.is_seen[:, is_gaussian]
    names = np.array(encoding.tasks, object)[fit.preprocessing.fitted[is_gaussian]]
    sizes = _standardized(np.abs(found.residuals[:, is_gaussian]).clip(max=_CLIPPED), is_seen)
    by_feature = _z_scores(found.features - found.features.mean(0), sizes)
    products = found.fits[:, is_gaussian].clip(-_CLIPPED, _CLIPPED) * sizes
    by_fit = products.sum(0) / np.sqrt(np.maximum((products**2).sum(0), is_seen.sum(0)) + 1)
    scores = np.vstack([by_feature, by_fit])
    if not (is_unequal := np.abs(scores).max(0) > _threshold(scores.size)).any():
        return []
    j, p = np.unravel_index(np.abs(scores).argmax(), scores.shape)
    cause = "its fitted value" if j == len(by_feature) else repr(encoding.features[j])
    return [
        f"The noise of {listed(names[is_unequal])} is unequal: that of {names[p]!r} "
        f"{'grows' if scores[j, p] > 0 else 'falls'} with {cause}. Intervals are too narrow where "
        "it is large. Use the likelihood lognormal if the target is positive, or fit such rows "
        "apart."
    ]


def _skew(fit: Fit, found: Residuals, is_gaussian: np.ndarray) -> list[str]:
    record, counts = fit.preprocessing, found.is_seen.sum(0).clip(1)
    skew = (found.residuals**2 * found.residuals).sum(0) / counts
    z = 2 * np.arcsinh(np.abs(skew) / 2) * np.sqrt(counts / 6)  # its tail is longer than a normal's
    is_skewed = is_gaussian & (np.abs(skew) > _LEAST_SKEW) & (z > _threshold(is_gaussian.sum()))
    if not (names := [record.encoding.tasks[p] for p in record.fitted[is_skewed]]):
        return []
    return [
        f"The residuals of {listed(names)} are skewed, so its intervals lie too far to one side. "
        "Use the likelihood lognormal or negative_binomial, or transform the target."
    ]


def _repeats(problem: Problem, fit: Fit, chunk: Chunk) -> list[str]:
    """Whether many rows have the same features, and their residuals agree."""
    encoding = fit.preprocessing.encoding
    features = chunk.features[:, : encoding.n_own] if encoding.terms else chunk.features
    pattern = label_equal_rows(features)
    repeated = np.flatnonzero(np.bincount(pattern)[pattern] > 1)
    if len(repeated) < max(_LEAST_REPEATED * len(pattern), _FEWEST_ROWS):
        return []
    # Whole patterns are taken, and their rows in random order, as a file may be sorted by a target.
    rng = np.random.default_rng(0)
    pattern = rng.permutation(pattern.max() + 1)[pattern]
    repeated = rng.permutation(repeated)
    rows = repeated[np.argsort(pattern[repeated], kind="stable")[: _n_sampled(problem)]]
    found = _residuals_of(problem, fit, chunk.take(rows).dense())
    starts = np.unique(pattern[rows], return_index=True)[1]
    sums, squares, fourths, seen = (
        np.add.reduceat(part, starts)
        for part in (found.residuals, found.residuals**2, found.residuals**4, 1.0 * found.is_seen)
    )
    products, n_pairs = (sums**2 - squares).sum(0), (seen**2 - seen).sum(0).clip(1)
    z = products / np.sqrt(2 * np.maximum((squares**2 - fourths).sum(0), n_pairs))
    if not ((z > _threshold(len(z))) & (products > _LEAST_AGREEMENT * n_pairs)).any():
        return []
    notice = (
        f"{len(repeated):,} rows share their features with others, and their residuals agree. If "
        "they are repeats of a subject, site or batch, this fit is too sure of itself: name that "
        "column in random_effects, or --random-effects."
    )
    return [WarningNotice(notice)]


def check_residuals(problem: Problem, fit: Fit) -> list[str]:
    """Notices that say what the model lacks, and what to do about it."""
    rows, whole = problem.source.rows, problem.source.whole
    if rows is None or problem.source.summary.n_rows < _FEWEST_ROWS:
        return []
    sample = _sample_observations(rows.some(), whole, _n_sampled(problem))
    found = _residuals_of(problem, fit, sample)
    is_gaussian = problem.hierarchy.likelihoods.is_conjugate
    notices = _curves(fit, found)
    if is_gaussian.any():
        notices += _noise(fit, found, is_gaussian) + _skew(fit, found, is_gaussian)
    if not problem.declared.random_effects:
        notices += _repeats(problem, fit, sample if whole is None else whole)
    return notices
