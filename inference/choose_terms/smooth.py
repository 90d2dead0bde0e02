"""Which curves and interactions a fit gets.

Under the model, their priors would switch off what is not needed. But a few outliers, or noise that
is unequal, look to it like a bump. So first fits must also show that they predict better.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...models._model import Model
from ..data.batches import internal_batch
from ..data.encoding import Encoding, position_of
from ..data.opening import Opened
from ..data.problem import Problem
from ..data.rows import Chunk, expanded_chunk, sample_rows
from ..data.terms import AddedTerm, Curve, Interactions
from ..diagnostics.residuals import curvature_scores, paired_features, sampled_residuals
from ..posterior.fit import Fit
from ..posterior.summaries import second_moments
from ..selection.working_data import fitted_likelihoods, slopes
from ..start import PreliminaryFits
from .many_levels import MOST_INDICATORS

_SAMPLED_ROWS = 4000
_MOST_SMOOTHED = 50
"""Of more features than this, only those that are plainly curved get a curve, and only this many
interact."""
_MOST_PAIRED = 200
_CLEAR_GAIN = 3.0
"""In standard errors. A row that is left out has still taught the priors, which flatters a term."""


def _candidates(model: Model, encoding: Encoding, sample: np.ndarray) -> np.ndarray:
    own = np.ma.masked_invalid(sample[:, : encoding.n_own])
    is_chosen = (own.max(0) > own.min(0)).filled(False)
    if model.smooth is not True:
        columns = [position_of(column, encoding.columns, "smooth") for column in model.smooth]
        if clash := set(columns) & set(encoding.aside):
            raise ValueError(f"smooth has {encoding.columns[clash.pop()]!r}, which is no feature.")
        is_chosen &= np.isin(encoding.column_of_feature[: encoding.n_own], columns)
    return np.flatnonzero(is_chosen)


def _held_out_scores(problem: Problem, fit: Fit, sample: Chunk, linear: Fit) -> np.ndarray:
    """Each row's log predictive density, had it been left out: a Newton step from the fit.

    A task with noise has that of the ``linear`` fit, so that it is judged by its errors alone.
    """
    record, likelihoods = fit.preprocessing, fitted_likelihoods(problem, fit)
    chunk = expanded_chunk(record.encoding, sample)
    batch, counts = internal_batch(record, chunk), chunk.sample_weights[:, None]
    (mean,), (variance,) = fit.weights.components(np.hstack(batch[:2]))
    mean = mean if batch.offsets is None else mean + batch.offsets
    targets = np.asarray(batch.targets)
    with np.errstate(invalid="ignore"):  # the NaN of a missing value is masked
        slope, curvature = slopes(targets, mean, fit.estimates, likelihoods)
        variance = variance / (1 - counts * curvature * variance).clip(1e-3)
        shared, own = likelihoods.split_noise(
            linear.estimates.noise.diagonal(), linear.estimates.shared_noise
        )
        moments = mean - variance * counts * slope, variance * ~likelihoods.has_noise + shared, own
        cells = likelihoods.apply(lambda likelihood: likelihood._log_density, targets, *moments)
    return np.where(np.isnan(targets), 0, cells).sum(1)


def _is_clear_gain(gains: np.ndarray, counts: np.ndarray) -> bool:
    mean = np.average(gains, weights=counts)
    return bool(counts @ gains > _CLEAR_GAIN * np.sqrt(counts @ (gains - mean) ** 2))


class _Rival(NamedTuple):
    terms: tuple[AddedTerm, ...]
    problem: Problem
    fit: Fit


def smooth_terms(
    model: Model, opened: Opened, encoding: Encoding, preliminary: PreliminaryFits
) -> tuple[AddedTerm, ...]:
    """The curves that the residuals plainly show. Then each of these, if it is a clear gain: all
    curves; interactions of the features whose products the residuals show; and those of all.
    """
    sample = sample_rows(opened.rows, opened.whole, _SAMPLED_ROWS)
    inputs = np.asarray(sample.features)
    others = tuple(term for term in encoding.terms if len(term.names) <= MOST_INDICATORS)

    def rival(terms: tuple[AddedTerm, ...]) -> _Rival:
        rows = opened.expanded(dataclasses.replace(encoding, terms=terms + others))
        return _Rival(terms, *preliminary.fit(rows))

    def better(old: _Rival, terms: tuple[AddedTerm, ...]) -> _Rival:
        new = rival(terms)
        before, after = (_held_out_scores(*own[1:], sample, linear.fit) for own in (old, new))
        return new if _is_clear_gain(after - before, sample.sample_weights) else old

    def curves_of(features: np.ndarray) -> tuple[Curve, ...]:
        found = (Curve.learn(encoding.features[j], j, inputs) for j in sorted(features.tolist()))
        return tuple(filter(None, found))

    chosen, linear = _candidates(model, encoding, inputs), rival(())
    if not linear.problem.n_tasks:
        return ()
    scores = curvature_scores(sampled_residuals(*linear[1:]))[0]
    ranked = chosen[
        np.lexsort([-second_moments(linear.fit)[chosen], -(scores * (scores > 1))[chosen]])
    ]
    leading = ranked[:_MOST_SMOOTHED]
    plain = curves_of(leading[scores[leading] > 1])
    curves = plain if len(ranked) > len(leading) else curves_of(leading)
    best = rival(plain) if plain else linear
    if len(curves) > len(plain):
        best = better(best, curves)
    paired = paired_features(sampled_residuals(*best[1:]), ranked[:_MOST_PAIRED])
    for features in [paired] * (len(paired) < len(leading)) + [leading]:
        if len(np.unique(encoding.column_of_feature[features])) > 1:
            best = better(best, (*curves, *Interactions.learn(np.sort(features), curves, inputs)))
    return best.terms
