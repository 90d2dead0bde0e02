"""Forward selection tells EP's first sites which of several correlated features to favour.

EP updates all its sites at once. If they start equal, each neighbour of a strong effect takes the
whole effect, and then they all give it up. The prior follows them, to a fit with no shared effect
at all. If one neighbour starts with a wide site instead, it takes the effect at once, and the
cavities of the remaining neighbours never show it.

Only Gaussian targets and labels take part in the selection.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from ...models._arrays import Array, correlation_of
from ..data.problem import Problem
from ..data.products import COLLINEAR_CORRELATION
from ..data.regression import residual_products
from . import tuning

# At most one feature is selected for every so many rows.
_MIN_ROWS_PER_FEATURE = 4
# A feature is no candidate once the selected features leave under this proportion of its variance.
_MIN_UNEXPLAINED = 1e-6
# This keeps a sum of squares of zero from being divided by.
_TINY = 1e-300


class _Selected(NamedTuple):
    """One step of the selection, which is also a step of a Cholesky factorisation of G."""

    feature: int
    cholesky_row: np.ndarray  # (D,)
    effects: np.ndarray  # on each task, of the feature made orthonormal to the earlier ones
    needs_wide_site: bool


def _threshold(target_products: Array, n_features: int) -> float:
    """Give the sum of squared z-scores over the tasks that few features would reach by chance.

    The tasks are correlated, so the sum has Satterthwaite's scaled chi-squared distribution.
    """
    inflation = (correlation_of(target_products) ** 2).sum(1).mean()
    degrees_of_freedom = len(target_products) / inflation
    return inflation * chdtri(degrees_of_freedom, tuning.EXPECTED_FALSE_SELECTIONS / n_features)


def _needs_wide_site(
    problem: Problem, j: int, gram_column: Array, effects: np.ndarray, min_squares: np.ndarray
) -> bool:
    """Say whether feature j has a collinear neighbour, and far more effect than ridge expects."""
    squares = problem.column_squares + min_squares
    is_collinear = gram_column**2 > COLLINEAR_CORRELATION**2 * gram_column[j] * squares
    has_neighbour = is_collinear.sum() > 1  # A feature is collinear with itself.
    expected_square = (problem.weight_variance * gram_column) @ gram_column / gram_column[j]
    is_strong = np.mean(effects**2) > tuning.MIN_EFFECT_TO_WIDEN * expected_square
    return bool(has_neighbour and is_strong)


def _select_forwards(problem: Problem, is_used: np.ndarray) -> Iterator[_Selected]:
    """Yield the best remaining feature for the marked tasks, for as long as it is beyond chance."""
    data = problem.data
    design = data.design
    n_rows = float(data.total)
    n_features = len(problem.column_squares)
    intercepts = data.response.of_intercepts / (data.intercept_norms + _TINY)
    target_products = residual_products(data, data.null_fits(intercepts))[np.ix_(is_used, is_used)]
    threshold = _threshold(target_products, n_features)

    # These three describe what is left once the selected features are regressed out.
    feature_squares = np.array(problem.column_squares)
    target_squares = target_products.diagonal()
    cross_products = np.array(design.cross(data.response.of_features[is_used]))

    min_squares = _MIN_UNEXPLAINED * feature_squares + _TINY
    max_selected = min(int(n_rows / _MIN_ROWS_PER_FEATURE), tuning.MAX_SELECTED)
    cholesky = np.zeros((max_selected, n_features))
    for step in range(max_selected):
        noise_precisions = (n_rows - step) / target_squares.clip(_TINY)
        squared_z = noise_precisions @ cross_products**2 / np.maximum(feature_squares, min_squares)
        squared_z = np.where(feature_squares > min_squares, squared_z, 0)
        j = int(squared_z.argmax())
        if not squared_z[j] > threshold:
            return

        gram_column = design.cross(design.response(np.eye(1, n_features, j)))[0]
        norm = np.sqrt(feature_squares[j])
        cholesky[step] = (gram_column - cholesky[:step, j] @ cholesky[:step]) / norm
        effects = cross_products[:, j] / norm
        needs_wide_site = _needs_wide_site(problem, j, gram_column, effects, min_squares)
        yield _Selected(j, cholesky[step], effects, needs_wide_site)

        cross_products -= np.outer(effects, cholesky[step])
        feature_squares = feature_squares - cholesky[step] ** 2
        target_squares = target_squares - effects**2


def variances_for_start(problem: Problem) -> np.ndarray:
    """Give the extra variance of each feature's first sites, (D,).

    For a selected feature that needs a wide site, it is the mean square of its least squares
    weights. For every other feature it is zero.
    """
    likelihoods = problem.hierarchy.likelihoods
    variances = np.zeros(len(problem.column_squares))
    is_used = likelihoods.is_conjugate | likelihoods.is_label
    if not is_used.any():
        return variances
    steps = list(_select_forwards(problem, is_used))
    if not steps:
        return variances

    features = [step.feature for step in steps]
    cholesky = np.array([step.cholesky_row[features] for step in steps])
    weights = np.linalg.solve(cholesky, np.array([step.effects for step in steps]))
    needs_wide_site = [step.needs_wide_site for step in steps]
    variances[features] = np.where(needs_wide_site, (weights**2).mean(1), 0)
    return variances
