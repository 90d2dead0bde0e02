"""Checking whether correlated features have made VI's intervals too narrow.

The guide "groups" takes the groups as independent, so it does not know that correlated features can
trade an effect. The other guides know that, but take W and γ as independent, so they settle on some
of those features and are too sure that the rest have no effect. Linear response would restore only
a small part of the missing width. So the baseline is a brief fit of the same model by EP, which is
made only if some leading features are correlated. EP too can be sure of one of two features that
are nearly equal, so for those the check understates the loss.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ...models._structure import is_term
from ...models.priors import VarianceGamma, family_of
from ..checks import listed
from ..data.problem import Problem, make_problem
from ..data.products import Products
from ..data.term_priors import without_term_priors
from ..numerics.design import GramDesign
from ..posterior.fit import Fit
from ..posterior.groups import GroupFactors
from ..posterior.summaries import descending_order, mean_by_group

# A group's intervals are too narrow if their width is under this proportion of the baseline's. A
# 90% interval that is this narrow covers about 85%.
MAX_WIDTH_RATIO = 0.9
# Two features are correlated if the absolute value of their correlation is above this...
MIN_CORRELATION = 0.5
# ...and if independent features would have any pair so correlated with less than this probability.
_SIGNIFICANCE_LEVEL = 0.01
# Only this many columns are checked, those with the largest weights, so that the cost is small.
_MAX_COLUMNS = 50

# These give EP's standard deviations well enough.
_MAX_ITERATIONS = 60
_TOLERANCE = 1e-2

# This is added to a sum of squares that is zero for a constant feature.
_TINY = 1e-300


class _Link(NamedTuple):
    """This is a group, and the other group with which it correlates most."""

    group: int
    partner: int
    correlation: float  # its absolute value


def _min_correlation(n_rows: float, n_pairs: int) -> float:
    """Give the least correlation that counts, by Fisher's z with Bonferroni's correction."""
    critical_z = -ndtri(_SIGNIFICANCE_LEVEL / 2 / n_pairs)
    return max(MIN_CORRELATION, np.tanh(critical_z / np.sqrt(max(n_rows - 3, 1))))


def _links_of_leading_groups(problem: Problem, fit: Fit) -> list[_Link]:
    """List the leading groups that correlate with another group, largest weights first.

    A term, such as a curve, is left out. The covariates have been regressed out of the columns.
    """
    layout = problem.layout
    group_of_column = layout.group_of_column[layout.order]
    is_feature = ~np.array([is_term(name) for name in layout.names])[group_of_column]
    squares = problem.column_squares
    shrunk_weights, _ = problem.split(fit.weights.mean)
    by_size = descending_order((shrunk_weights**2).sum(0) * squares)
    leading = by_size[is_feature[by_size]][:_MAX_COLUMNS]
    if not len(leading):
        return []

    design = problem.data.design
    products = Products(np.asarray(design.matrix), squares, isinstance(design, GramDesign))
    norms = np.sqrt(np.outer(squares[leading], squares) + _TINY)
    is_other_feature = is_feature & (group_of_column[leading, None] != group_of_column)
    correlations = np.where(is_other_feature, np.abs(products.rows(leading)) / norms, 0.0)

    min_correlation = _min_correlation(float(problem.data.total), correlations.size)
    links: dict[int, _Link] = {}
    for group, row in zip(group_of_column[leading], correlations, strict=True):
        if row.max() > min_correlation:
            links.setdefault(group, _Link(group, group_of_column[row.argmax()], row.max()))
    return list(links.values())


def _baseline_problem(problem: Problem, fit: Fit) -> Problem:
    """Restate the fitted model for EP. A prior written as statements would not be quick to fit."""
    model = without_term_priors(fit.model)
    if family_of(model.prior) == "coupled":
        model = dataclasses.replace(model, prior=VarianceGamma())
    return make_problem(model, problem.source, tie_duplicates=True, orthogonal_groups=True)


def _group_widths(fit: Fit, std: np.ndarray) -> np.ndarray:
    """Give the root mean square within each group, (Q,), of these standard deviations, P×D."""
    variances = (std**2).mean(0)
    return np.sqrt(mean_by_group(fit.preprocessing.group_of_feature, variances) + _TINY)


def narrow_interval_notices(
    problem: Problem, fit: Fit, fit_by_ep: Callable[[Problem, int, float], Fit]
) -> list[str]:
    """Give a notice if VI is too sure of the weights of correlated features.

    ``fit_by_ep`` takes a problem, the most iterations and the tolerance. A screened fit is not
    checked, as EP would be slow on its data.
    """
    if fit.method != "vi" or problem.excluded is not None:
        return []
    links = _links_of_leading_groups(problem, fit)
    if not links:
        return []

    try:
        baseline = "EP"
        by_ep = fit_by_ep(_baseline_problem(problem, fit), _MAX_ITERATIONS, _TOLERANCE)
        baseline_std = by_ep.estimates.std
    except FloatingPointError:
        baseline = "the model of single effects"
        baseline_std = fit.selection.std
    ratios = _group_widths(fit, fit.estimates.std) / _group_widths(fit, baseline_std)
    narrow_links = [link for link in links if ratios[link.group] < MAX_WIDTH_RATIO]
    if not narrow_links:
        return []

    names = problem.layout.names
    subject = listed(names[link.group] for link in narrow_links)
    if problem.declared.groups is not None:
        subject = f"the features of {subject}"
    typical_ratio = np.median([ratios[link.group] for link in narrow_links])
    strongest = max(narrow_links, key=lambda link: link.correlation)
    if isinstance(fit.scales, GroupFactors):
        cause = 'The guide "groups" takes the weights of correlated features as independent'
    else:
        cause = "Among correlated features, the guide is too sure of which ones have an effect"
    return [
        f"VI's intervals for {subject} are too narrow: "
        f"its standard deviations are about {max(typical_ratio, 0.01):.0%} of those that "
        f"{baseline} finds. {cause}, and {names[strongest.group]!r} and "
        f"{names[strongest.partner]!r} have a correlation of {strongest.correlation:.3g} in size. "
        "For intervals, use fit_ep, fit_gibbs or fit_nuts."
    ]
