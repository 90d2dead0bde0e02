"""This module makes the terms of ``dependence`` and ``smooth``, each from one brief linear fit.

A kernel is learnt on one BLAS thread, because its steps alternate between NumPy and SciPy.
"""

import dataclasses

import numpy as np

from ....models._model import Model
from ....models._random_effects import position_of
from ...data.encoding import Encoding, smooth_features
from ...data.kernels import Dependence
from ...data.opening import Opened
from ...data.problem import Problem
from ...data.random_effects import RandomEffectTerm
from ...data.rows import sample_rows
from ...data.summary import summarize
from ...data.terms import AddedTerm
from ...numerics.backend import one_blas_thread
from ...posterior.fit import Fit
from ...selection.design_effects.estimate import design_effects
from ...start import PreliminaryFits
from .curves import find_curves
from .dependence import learn_dependence
from .interactions import Candidates, find_interactions
from .working_sample import WorkingSample, working_sample

# The terms are made from a sample of rows that holds about this many values...
_SAMPLED_VALUES = 10_000_000
# ...but whose number of rows lies between these limits.
_ROW_LIMITS = (1000, 4000)
# A random effect with more levels than this would make the linear fit too slow.
_MAX_LEVELS = 1000


def _linear_fit(
    opened: Opened, encoding: Encoding, preliminary: PreliminaryFits
) -> tuple[Problem, Fit]:
    """Fit the features, with the terms that have been made so far."""
    terms = tuple(
        term
        for term in encoding.terms
        if not (isinstance(term, RandomEffectTerm) and term.width > _MAX_LEVELS)
    )
    return preliminary.fit(opened.with_terms(dataclasses.replace(encoding, terms=terms)))


def _shuffled_sample(opened: Opened, problem: Problem, fit: Fit) -> WorkingSample:
    width = len(fit.preprocessing.x_mean) + problem.n_tasks
    n_rows = int(np.clip(_SAMPLED_VALUES // width, *_ROW_LIMITS))
    rows = sample_rows(opened.rows, opened.whole, n_rows)
    rows = rows.take(np.random.default_rng(0).permutation(len(rows.targets)))
    return working_sample(problem, fit, rows)


def dependence_terms(
    model: Model, opened: Opened, encoding: Encoding, preliminary: PreliminaryFits
) -> tuple[Dependence, ...]:
    """Make the term of ``dependence``, if the model has one."""
    if not model.dependence:
        return ()
    columns = [position_of(column, encoding.columns, "dependence") for column in model.dependence]
    names = [encoding.columns[column] for column in columns]
    places = np.array([encoding.place_of(column) for column in columns])
    summary = summarize(opened.rows, with_scatter=False).columns.take(places)
    for name, is_constant, total in zip(names, summary.is_constant, summary.total, strict=True):
        if is_constant or not total:
            raise ValueError(f"dependence has {name!r}, which does not vary.")

    problem, fit = _linear_fit(opened, encoding, preliminary)
    if not problem.n_tasks:
        return ()
    scaling = np.array([summary.mean, summary.variance**0.5, summary.low, summary.high])
    sample = _shuffled_sample(opened, problem, fit)
    with one_blas_thread():
        return (learn_dependence(sample, places, names, scaling, float(problem.data.total)),)


def smooth_terms(
    model: Model, opened: Opened, encoding: Encoding, preliminary: PreliminaryFits
) -> tuple[AddedTerm, ...]:
    """Make the curves and the interactions of ``smooth``, if the model has any."""
    if not model.smooth:
        return ()
    places = smooth_features(model, encoding)
    problem, fit = _linear_fit(opened, encoding, preliminary)
    if not problem.n_tasks:
        return ()
    sample = _shuffled_sample(opened, problem, fit)
    x = sample.inputs[:, places]
    places = places[np.fmax.reduce(x, axis=0) > np.fmin.reduce(x, axis=0)]

    curves, variances = find_curves(sample, places, encoding.features)
    candidates = Candidates(places, encoding.column_of_feature[places], curves, variances)
    no_candidates = np.zeros(len(fit.preprocessing.x_mean), bool)
    design_effect = design_effects(problem, fit, no_candidates).typical
    n_rows = float(problem.data.total)
    with one_blas_thread():
        interactions = find_interactions(sample, candidates, n_rows, design_effect)
    if interactions is None:
        return curves
    if (of_fitted_tasks := interactions.null_probabilities) is not None:
        of_all_tasks = fit.preprocessing.all_tasks(of_fitted_tasks, axis=0, fill=1.0)
        interactions = dataclasses.replace(interactions, null_probabilities=of_all_tasks)
    return (*curves, interactions)
