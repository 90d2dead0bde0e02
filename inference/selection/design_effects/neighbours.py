"""This module estimates the design effects of rows that are near each other in X.

Rows from one place, or from one undeclared subject, have like features and like errors. The
estimate is 1 + Σ_k r_x(k) r_g(k), for the correlations between a row and its k-th neighbour.

Neighbours also have like errors if an effect is merely curved, although the rows are independent.
So the curves are taken out of the errors, and a feature's neighbours are found from other columns
than its own. The estimate counts only if those neighbours share more of the feature than a linear
regression on the same columns explains, or if most of the fit fails to hold between neighbours.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from .causes import (
    EXTRA_Z_SCORE,
    TINY,
    Scores,
    confidence,
    discounted,
    with_mean_of_tasks,
    z_scores_by_task,
    z_scores_of_products,
)
from .sample import MAX_STANDARDIZED_VALUE, Sample

# The tests use enough rows to need this many distances, which is quick, but at least so many rows.
_N_DISTANCES = 400_000
_MIN_TESTED_ROWS = 200
# They use this many nearest neighbours of each.
_N_NEAREST = 4
# An estimate uses more rows, and neighbours of this many ranks...
_N_ESTIMATING_ROWS = 400
_N_RANKS = 40
# ...which reach up to this proportion of the rows.
_MAX_RANK_PROPORTION = 0.25
# The sum stops where the mean of r_g over this many of those ranks turns negative.
_N_SMOOTHED_RANKS = 7

# The groups of features are dealt into this many folds, and each finds neighbours for the others.
_N_FOLDS = 4
# This penalty, for each row, leaves a little of a feature that the other columns determine.
_RIDGE = 1e-3
# The rows surely form clusters if under the first of these shares of the fit holds between
# neighbours. A curve can lower the share to the second.
_LOCAL_SHARES_OF_CLUSTERS = (0.4, 0.6)


class Space:
    """This finds neighbours by the distance in some of the columns, and remembers them."""

    def __init__(self, columns: np.ndarray, is_coordinate: np.ndarray):
        self._columns = columns
        self._is_coordinate = is_coordinate
        # Ties are broken in this random order, and its first rows are those that get neighbours.
        self.order = np.random.default_rng(0).permutation(len(columns))
        self.tested_rows = self.order[: max(_N_DISTANCES // len(columns), _MIN_TESTED_ROWS)]

    @functools.cached_property
    def coordinates(self) -> np.ndarray:
        """Give the columns that make the space, n×C. Independent rows need only one space."""
        chosen = self._columns[:, self._is_coordinate]
        return chosen.clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)

    def _distances(self, n_rows: int) -> np.ndarray:
        """Give increasing functions of the distances from the first rows to all the others."""
        points = self.coordinates[self.order].astype(np.float32)
        distances = points[:n_rows] @ (-2 * points.T)
        distances += (points**2).sum(1)
        np.fill_diagonal(distances, np.inf)
        return distances

    @functools.cached_property
    def nearest(self) -> np.ndarray:
        """Give the nearest neighbours of the tested rows, (neighbours, rows)."""
        distances = self._distances(len(self.tested_rows))
        positions = []
        for _ in range(_N_NEAREST):
            positions.append(distances.argmin(1))
            distances[np.arange(len(distances)), positions[-1]] = np.inf
        return self.order[positions]

    @functools.cached_property
    def ranks(self) -> np.ndarray:
        """Give the ranks of the neighbours that an estimate uses, which start at 1."""
        max_rank = _MAX_RANK_PROPORTION * len(self.order)
        return np.unique(np.geomspace(1, max_rank, _N_RANKS).round()).astype(int)

    @functools.cached_property
    def by_rank(self) -> np.ndarray:
        """Give the neighbours of those ranks, (ranks, rows)."""
        positions = self._distances(_N_ESTIMATING_ROWS).argsort(1)
        return self.order[positions[:, self.ranks - 1].T]

    def products_with_nearest(self, values: np.ndarray) -> np.ndarray:
        """Multiply the values of each tested row by the sum of its nearest neighbours' values."""
        return values[self.tested_rows] * values[self.nearest].sum(0)

    def differences(self, values: np.ndarray) -> np.ndarray:
        """Subtract from each tested row's values the mean of its nearest neighbours' values."""
        return values[self.tested_rows] - values[self.nearest].mean(0)

    def correlations(self, values: np.ndarray) -> np.ndarray:
        """Give each column's correlation with the neighbours of each rank, (ranks, columns)."""
        own = values[self.order[:_N_ESTIMATING_ROWS]]
        products = np.array([(own * values[rows]).sum(0) for rows in self.by_rank])
        return products / ((own**2).sum(0) + TINY)


class Neighbourhoods(NamedTuple):
    """These are the spaces in which a sample's rows can be near."""

    whole: list[Space]  # that of all the columns, and that of any covariates
    for_features: list[tuple[Space, np.ndarray]]  # each with the mask of the features it serves

    @classmethod
    def of(cls, sample: Sample, group_of_column: np.ndarray) -> "Neighbourhoods":
        """Make the spaces. ``group_of_column`` numbers the columns' groups, from zero."""
        is_coordinate = sample.is_typical | sample.is_covariate
        whole = [Space(sample.columns, is_coordinate)]
        for_features = []
        for fold in range(_N_FOLDS):
            is_in_fold = group_of_column % _N_FOLDS == fold
            if is_in_fold.any() and (is_coordinate & ~is_in_fold).any():
                for_features.append(
                    (Space(sample.columns, is_coordinate & ~is_in_fold), is_in_fold)
                )
        if sample.is_covariate.any() and sample.is_typical.any():
            whole.append(Space(sample.columns, sample.is_covariate))
            for_features.append((whole[-1], ~sample.is_covariate))
        return cls(whole, for_features)


def _confidence_in_like_errors(space: Space, residuals: np.ndarray) -> np.ndarray:
    """Test whether neighbours have like errors, (1 + P, 1)."""
    products = space.products_with_nearest(residuals - residuals.mean(0))
    return confidence(z_scores_by_task(products, _N_NEAREST * residuals.var(0) ** 2))


def _confidence_in_like_features(space: Space, columns: np.ndarray) -> np.ndarray:
    """Test whether neighbours share what a linear regression leaves of each column, (1, K)."""
    coordinates = space.coordinates - space.coordinates.mean(0)
    penalty = _RIDGE * len(columns) * np.eye(coordinates.shape[1])
    slopes = np.linalg.solve(coordinates.T @ coordinates + penalty, coordinates.T @ columns)
    remainders = columns - columns.mean(0) - coordinates @ slopes
    products = space.products_with_nearest(remainders)
    z_scores = z_scores_of_products(products, _N_NEAREST * remainders.var(0) ** 2)
    return confidence(z_scores[None], EXTRA_Z_SCORE)


def _inflation_factor(scores: Scores) -> np.ndarray:
    """Give the features' median χ² over its expected value, as in genomic control."""
    sums = (scores.residuals.T * scores.sample_weights) @ scores.columns
    chi_squared = (sums**2 / scores.model_variances()[1:]).sum(0)
    return np.median(chi_squared) / chdtri(len(sums), 0.5)


def from_neighbours(
    scores: Scores, neighbourhoods: Neighbourhoods, proportion: float, local_share: float
) -> np.ndarray:
    """Give the largest estimate in any space, (1 + P, K).

    A neighbour in the sample stands for 1/``proportion`` neighbours among all the rows.
    ``local_share`` is how much of the fit holds between neighbours.
    """
    estimates = np.ones((1 + scores.residuals.shape[1], scores.columns.shape[1]))
    residuals = scores.residuals
    by_space = [_confidence_in_like_errors(space, residuals) for space in neighbourhoods.whole]
    in_errors = np.max(by_space, axis=0)
    if not in_errors.any():
        return estimates

    in_clusters = np.interp(local_share, _LOCAL_SHARES_OF_CLUSTERS, [1, 0])
    # Distant neighbours in X are seldom neighbours in truth, so the correlations fall short. If the
    # fit is spurious, the typical score of a feature is itself an estimate.
    by_inflation = discounted(_inflation_factor(scores), in_clusters)
    for space, is_served in neighbourhoods.for_features:
        columns = scores.columns[:, is_served]
        proportions = in_errors * _confidence_in_like_features(space, columns).clip(in_clusters)
        if not proportions.any():
            continue
        of_residuals = with_mean_of_tasks(space.correlations(residuals))
        # This module is slow to import, and fits of independent rows never need it.
        from scipy.ndimage import uniform_filter1d

        smoothed = uniform_filter1d(of_residuals, _N_SMOOTHED_RANKS, axis=0, mode="nearest")
        of_residuals *= np.logical_and.accumulate(smoothed > 0)
        of_columns = space.correlations(columns * scores.score_weights[:, None])
        n_neighbours = np.diff(space.ranks, prepend=0)[:, None] / proportion
        by_correlations = 1 + of_residuals.T @ (n_neighbours * of_columns)
        in_space = discounted(np.maximum(by_correlations, by_inflation), proportions)
        estimates[:, is_served] = np.maximum(estimates[:, is_served], in_space)
    return estimates
