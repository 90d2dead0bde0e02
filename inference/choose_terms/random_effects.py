"""This module makes the terms of the declared random effects: their intercepts and their slopes."""

import dataclasses
import functools

import numpy as np

from ...models._random_effects import Grouping
from ..checks import listed
from ..data.encoding import Encoding
from ..data.opening import Opened
from ..data.random_effects import RandomEffectTerm, Slope, level_membership
from ..data.rows import Chunk
from ..data.summary import summarize
from ..data.tables import level_name
from ..numerics.backend import add

# A direction of a known covariance is left out if its eigenvalue is below this. Their mean is 1.
_MIN_EIGENVALUE = 1e-8
# If rounding has made some eigenvalues negative, so are those under this many times their size.
_MARGIN_OVER_ROUNDING = 2


def _slopes(opened: Opened, grouping: Grouping) -> list[Slope]:
    """Describe the features of a grouping's slopes. A category has one for each indicator."""
    if not grouping.slopes:
        return []
    encoding = opened.encoding
    columns = summarize(opened.rows, with_scatter=False).columns
    slopes = []
    for column in grouping.slopes:
        places = np.flatnonzero(encoding.column_of_feature == column)
        places = places[~columns.is_constant[places]]
        if not len(places):
            raise ValueError(
                f"The random effect {encoding.columns[grouping.column]!r} cannot have a slope on "
                f"{encoding.columns[column]!r}, which is not a feature that varies."
            )
        name = encoding.columns[column]
        for number, j in enumerate(places.tolist(), 1):
            label = name if len(places) == 1 else f"{name} {number}"
            std = float(columns.variance[j] ** 0.5)
            slopes.append(Slope(encoding.features[j], label, j, float(columns.mean[j]), std))
    return slopes


def _count_levels(term: RandomEffectTerm, may_be_missing: bool, chunk: Chunk) -> np.ndarray:
    """Sum the sample weights within each level, each times the square of its multiplier."""
    codes = term.codes(chunk.features)
    if (codes < 0).any() and not may_be_missing:
        raise ValueError(
            f"The random effect {term.column!r} has a missing value. Fit with impute=True to give "
            "such rows no effect."
        )
    amounts = chunk.sample_weights * term.multipliers(chunk.features)[:, 0] ** 2
    return level_membership(codes, len(term.counts)) @ amounts


def _covariance_of_levels(encoding: Encoding, grouping: Grouping) -> np.ndarray:
    """Put a declared covariance in the order of the encoding's levels."""
    levels = encoding.levels[grouping.column] or ()
    positions = grouping.covariance.index.map(level_name).get_indexer(levels)
    if (positions < 0).any():
        unlisted = listed(levels[k] for k in np.flatnonzero(positions < 0))
        raise ValueError(
            f"The covariance of the random effect {encoding.columns[grouping.column]!r} lacks the "
            f"level {unlisted}. It lists {listed(map(level_name, grouping.covariance.index))}."
        )
    matrix = grouping.covariance.to_numpy()[np.ix_(positions, positions)]
    return (matrix + matrix.T) / 2


def _with_known_covariance(term: RandomEffectTerm, covariance: np.ndarray) -> RandomEffectTerm:
    """Give a term the columns KVΛ^(−1/2), where the training levels have the covariance VΛVᵀ.

    On those levels this is a square root of K. On any other level it gives the mean of the effect
    given theirs. K is scaled so that the training levels have a mean variance of 1.
    """
    is_seen = term.counts > 0
    covariance = covariance / covariance.diagonal()[is_seen].mean()
    eigenvalues, eigenvectors = np.linalg.eigh(covariance[np.ix_(is_seen, is_seen)])
    is_kept = eigenvalues > max(_MIN_EIGENVALUE, -_MARGIN_OVER_ROUNDING * eigenvalues[0])
    basis = covariance[:, is_seen] @ (eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept]))
    unexplained = (covariance.diagonal() - (basis**2).sum(1)).clip(0)
    return dataclasses.replace(term, width=basis.shape[1], basis=basis, unexplained=unexplained)


def random_effect_terms(opened: Opened, grouping: Grouping) -> list[RandomEffectTerm]:
    """Make the term of a grouping's intercepts, and a term for each of its slopes."""
    encoding = opened.encoding
    name = encoding.columns[grouping.column]
    n_levels = len(encoding.levels[grouping.column] or ())
    place = encoding.place_of(grouping.column)

    terms = []
    for slope in (None, *_slopes(opened, grouping)):
        term = RandomEffectTerm(name, place, n_levels, counts=np.zeros(n_levels), slope=slope)
        counts = opened.rows.reduce(functools.partial(_count_levels, term, encoding.impute), add)
        if slope is None and np.count_nonzero(counts) < 2:
            raise ValueError(f"The random effect {name!r} needs two levels or more.")
        terms.append(dataclasses.replace(term, counts=counts))
    if grouping.covariance is None:
        return terms
    covariance = _covariance_of_levels(encoding, grouping)
    return [_with_known_covariance(term, covariance) for term in terms]
