"""Forward selection, which tells EP's first sites which of some correlated features to favour.

EP updates all sites at once. From equal sites, each neighbour of an effect takes the whole of it,
and then all give it up, and the prior follows them to a fit with no shared effect at all. If one of
them starts with a wide site, the others' cavities show nothing from the first.
"""

import numpy as np
from scipy.special import chdtri

from ...models._arrays import correlation_of
from ..data.problem import Problem
from ..data.products import COLLINEAR_CORRELATION
from ..data.regression import residual_products
from . import tuning


def selected_squares(problem: Problem) -> np.ndarray:
    """The mean squared weights, (D,), of the selected features that need a wide site.

    A feature is selected while its squared z-scores, summed over the tasks, are beyond chance.
    It needs one if it is collinear with another, and its effect is far beyond what equal
    sites allow. Each step is one of a Cholesky factorisation of G. Counts and the like take no
    part.
    """
    data, likelihoods = problem.data, problem.hierarchy.likelihoods
    design, n_rows = data.design, float(data.total)
    left = np.array(problem.column_squares)  # of each column, beyond the selected ones
    squares, least = np.zeros(len(left)), 1e-6 * left + 1e-300
    if not (tasks := likelihoods.is_conjugate | likelihoods.is_label).any():
        return squares
    intercepts = data.response.of_intercepts / (data.intercept_norms + 1e-300)
    products = residual_products(data, data.null_fits(intercepts))[np.ix_(tasks, tasks)]
    cross, errors = np.array(design.cross(data.response.of_features[tasks])), products.diagonal()
    inflation = (correlation_of(products) ** 2).sum(1).mean()  # Satterthwaite's, of the sum
    threshold = inflation * chdtri(len(errors) / inflation, tuning.SELECTION_LEVEL / len(left))

    most = min(int(n_rows / 4), tuning.MOST_SELECTED)
    factor, effects, chosen = np.zeros((most, len(left))), [], list[int]()
    for k in range(most):
        scores = (n_rows - k) / errors.clip(1e-300) @ cross**2 / np.maximum(left, least)
        if not (scores := scores * (left > least))[j := int(scores.argmax())] > threshold:
            break
        column = design.cross(design.response(np.eye(1, len(left), j)))[0]
        factor[k] = (column - factor[:k, j] @ factor[:k]) / np.sqrt(left[j])
        effects.append(effect := cross[:, j] / np.sqrt(left[j]))
        alike = column**2 > COLLINEAR_CORRELATION**2 * column[j] * (problem.column_squares + least)
        expected = problem.weight_variance * column @ column / column[j]  # of effect², by ridge
        squares[j] = alike.sum() > 1 and np.mean(effect**2) > tuning.UNEXPECTED * expected
        cross -= np.outer(effect, factor[k])
        left, errors = left - factor[k] ** 2, errors - effect**2
        chosen.append(j)
    if chosen:
        squares[chosen] *= (np.linalg.solve(factor[: len(chosen), chosen], effects) ** 2).mean(1)
    return squares
