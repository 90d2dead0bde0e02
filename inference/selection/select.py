"""A fit's selection, made to agree with its credible sets."""

import dataclasses

import numpy as np

from ...models._arrays import Array
from ...models._background import background_weights
from ...models._structure import weights_by_group
from ..conditionals.background import Axes
from ..conditionals.group_features import Features
from ..conditionals.working_response import WorkingResponse
from ..data.problem import Problem
from ..data.rows import row_slices
from ..data.terms import Interactions, RandomEffect
from ..numerics.backend import NUMPY
from ..numerics.design import GramDesign
from ..numerics.solver import rotate_tasks
from ..posterior.building import inclusion_by_feature
from ..posterior.credible_sets import LEAST_PURITY, LEVEL, in_signals, least_std, with_pip
from ..posterior.fit import Fit, Selection, SelectionSource
from ..posterior.summaries import second_moments
from ..posterior.terms import random_variance
from .marginals import Marginals, marginals, nested_sets
from .single_effects import Regression, SingleEffects, slabs
from .tails import credibility
from .working_data import working_data

_LEAST_CHANCE, _UNCLEAR = 0.01, 0.2
"""A feature needs no second look if its pip is under the first, and its rates over the second."""
_LEAST_BACKGROUND = 0.01


def _is_dense(problem: Problem) -> np.ndarray:
    """The columns, in solver order, that go with the background and are in no set."""
    return problem.source.encoding.made_by(Interactions, RandomEffect)[problem.layout.order]


def _with_dense_terms(problem: Problem, fit: Fit, shares: np.ndarray) -> np.ndarray:
    """The background's shares, with each such term as far above a typical feature as in the fit."""
    encoding, order = problem.source.encoding, problem.layout.order
    if not (is_dense := _is_dense(problem)).any():
        return shares
    squares = second_moments(fit)
    for _, own in encoding.terms_of(Interactions) + encoding.terms_of(RandomEffect):
        squares[own] = squares[own].mean()
    unit = np.median((squares[order] / shares)[~is_dense]) + _LEAST_BACKGROUND / problem.data.total
    return np.where(is_dense, squares[order] / unit + 1e-9, shares)


def _axes(problem: Problem, fit: Fit) -> Axes:
    if problem.excluded is not None:
        return Axes(*problem.excluded.axes)
    layout, shares = problem.layout, problem.hierarchy.background_weights
    design = type(problem.data.design)(np.asarray(problem.data.design.matrix))
    if not problem.hierarchy.has_background:
        sizes, is_gram = layout.sizes[layout.group_order], isinstance(design, GramDesign)
        small = np.divide(
            design.matrix, problem.column_squares.max() ** (1 if is_gram else 0.5), dtype=np.float32
        )
        shares = background_weights(small, is_gram, sizes, problem.data.total)
    return Axes.of(design, _with_dense_terms(problem, fit, np.asarray(shares, float)))


def _fitted_prior_weights(problem: Problem, fit: Fit) -> Array | None:
    """Give each group's prior weight, with what the fit has learnt from any annotations."""
    given = weights_by_group(fit.model.prior_weights, list(problem.layout.names))
    annotations = problem.hierarchy.annotations
    if annotations is None or fit.model.annotations is None:  # they are in ``given`` already
        return given
    effects = np.array(list((fit.estimates.annotation_effects or {}).values()))
    weights = annotations.weights(given, effects * np.nan_to_num(annotations.std, posinf=0))
    return weights / weights.mean()


def _single_effects(
    problem: Problem, fit: Fit, working: WorkingResponse[np.ndarray]
) -> SingleEffects:
    layout = problem.layout
    axes = _axes(problem, fit)
    features = Features(axes.features, layout)
    tasks = rotate_tasks(np.linalg.cholesky(working.noise), fit.estimates.task_covariance)
    given = _fitted_prior_weights(problem, fit)
    by_feature = np.append(np.ones(len(layout.names)) if given is None else given, 0)
    by_feature = np.bincount(
        problem.duplicates.first, by_feature[layout.group_of_column], len(layout.group_of_column)
    )
    odds = by_feature[layout.order][features.edges[:-1]]
    can_act = (problem.column_squares > 0) & ~_is_dense(problem)
    squares = features.group_sums(problem.column_squares * can_act, np.arange(len(odds)))
    features.norms *= can_act
    with np.errstate(divide="ignore"):
        log_shares = np.log(odds * (squares > 0) / (odds[squares > 0].sum() + problem.n_excluded))
    weights = fit.weights.mean[:, : len(layout.order)] * ~_is_dense(problem)
    response = np.asarray(tasks.forward @ working.response @ axes.of_response)
    model = Regression(
        features,
        axes,
        tasks,
        response,
        log_shares,
        float(problem.data.total),
        slabs(features, tasks, weights),
        np.asarray(tasks.backward) ** 2,
    )
    found = SingleEffects(model, weights)
    found.ascend()
    return found


def _is_correlated(problem: Problem, features: Features, groups: np.ndarray) -> np.ndarray:
    """Which groups, of these, correlate with another enough to share a set with it: (Q,)."""
    found = (problem.duplicates.counts[problem.layout.order] > 1)[features.edges[:-1]]
    for rows in row_slices(len(groups), len(features.group) * int(features.sizes.max())):
        found[groups[rows]] |= (features.correlations(groups[rows]) >= LEAST_PURITY).sum(1) > 1
    return found


def _reconciled(problem: Problem, fit: Fit, features: Features, other: Marginals) -> Fit:
    """EP and VI are sure of one of several correlated features. Such a feature gets the greater of
    the two rates, as does one that only the fit believes in, and an interval that agrees.
    """
    own, order, starts = fit.estimates, problem.layout.order, features.edges[:-1]
    least, of_other = (
        np.minimum.reduceat(rates.min(0), starts) for rates in (own.lfsr[:, order], other.lfsr)
    )
    candidates = np.flatnonzero((least < _UNCLEAR) | (other.pip > _LEAST_CHANCE))
    is_doubtful = _is_correlated(problem, features, candidates) | (
        (least < LEVEL) & (of_other > 0.5)
    )
    is_dense = _is_dense(problem)[starts]
    is_doubtful |= is_dense.any() and fit.elbo is not None  # a guide can part them from features
    is_doubtful &= ~is_dense
    if own.pip is not None:
        pip = np.where(is_doubtful, other.pip, own.pip[order[starts]])
        fit = fit.with_selection(pip=inclusion_by_feature(problem, pip))
    if not (places := is_doubtful[features.group]).any():
        return fit
    j, lfsr, std = order[places], own.lfsr.copy(), own.std.copy()
    mean = fit.standardized[:, j]
    distance = other.second[:, places] - 2 * other.mean[:, places] * mean + mean**2
    lfsr[:, j] = np.maximum(lfsr[:, j], other.lfsr[:, places])
    std[:, j] = np.max([std[:, j], distance.clip(0) ** 0.5, least_std(fit, lfsr)[:, j]], axis=0)
    return fit.with_selection(lfsr=lfsr, std=std)


def _with_sets(problem: Problem, fit: Fit, working: WorkingResponse[np.ndarray]) -> Fit:
    """A sampler has weighed correlated features against each other already."""
    found = _single_effects(problem, fit, working)
    other = marginals(problem, found)
    if fit.chains is None:
        fit = _reconciled(problem, fit, found.model.features, other)
    if fit.selection.pip is None:
        fit = fit.with_selection(pip=inclusion_by_feature(problem, other.pip))
    return fit.with_selection(
        source=SelectionSource.SINGLE_EFFECTS, sets=nested_sets(problem, found)
    )


def _discounted(problem: Problem, fit: Fit) -> Fit:
    """By the tails of rare features. A group that is still selected is that likely to matter."""
    selection, pip = fit.selection, fit.selection.pip
    assert pip is not None
    factors = credibility(problem, fit, (selection.lfsr.min(0) < _UNCLEAR) | (pip > _LEAST_CHANCE))
    if (factors < 1).any():
        lfsr = np.where(factors < 1, 1 - factors * (1 - selection.lfsr), selection.lfsr)
        wide = np.maximum(selection.std, (factors < 1) * least_std(fit, lfsr))
        fit = fit.with_selection(lfsr=lfsr, std=wide)
    return with_pip(fit, factors * pip)


def _explained(problem: Problem, fit: Fit, working: WorkingResponse[np.ndarray]) -> np.ndarray:
    """The variance due to the covariates, the signals, all else in W, any random effects and
    the noise, (P, 4 or 5).
    """
    data, estimates, record = problem.data, fit.estimates, fit.preprocessing
    weights, intercepts = problem.split(fit.weights.mean)
    in_signal, order = in_signals(fit), problem.layout.order
    is_random = problem.source.encoding.made_by(RandomEffect)
    weights, uncertain = weights * ~is_random[order], estimates.fit_variance
    if is_random.any():
        by_feature = (
            estimates.std**2 * (problem.source.feature_model.std * fit.preprocessing.x_factor) ** 2
        )
        uncertain = uncertain * (by_feature @ ~is_random) / by_feature.sum(1)
    selected, total = (
        np.asarray(data.fits(own, 0 * intercepts).squares()) / data.total
        for own in (weights * in_signal[order], weights)
    )
    if problem.excluded is not None:
        total = (problem.whole_fits(weights, intercepts) ** 2).sum(1) / data.total
    total = total + 1 / (1 / (uncertain + 1e-300) + 1 / np.diag(working.noise))
    covariates = intercepts[:, :-1] ** 2 @ data.intercept_norms[:-1] / data.total
    has_scale = ~problem.hierarchy.likelihoods.has_varying_curvature
    noise = np.where(has_scale, np.diag(estimates.noise), np.diag(working.noise))
    selected = np.minimum(selected, total)
    random = [(random_variance(fit) / record.y_scale**2)[record.fitted]] if is_random.any() else []
    return np.column_stack([covariates, selected, total - selected, *random, noise])


def select(problem: Problem, fit: Fit) -> Selection:
    """Work out which features matter, and how much of the variance they explain.

    A sampler that can switch groups off finds its sets among its draws. Any other method gets them
    from a second model, of single effects.
    """
    with NUMPY.running(max(problem.n_axes, problem.n_tasks)):
        working = working_data(problem, fit)
        if fit.selection.source != SelectionSource.DRAWS:
            fit = _with_sets(problem, fit, working)
        fit = _discounted(problem, fit)
        return dataclasses.replace(fit.selection, explained=_explained(problem, fit, working))
