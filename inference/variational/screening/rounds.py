"""Rounds of ascent on a working set of features, and of screening the rest for it."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ....models._model import Model
from ...conditionals.bayes_factors import log_bayes_factor
from ...data.opening import Opened
from ...data.problem import ExcludedFeatures, Problem, make_problem
from ...data.rows import Chunk, local_rows
from ...data.source import source_of
from ...numerics.backend import Backend
from ...posterior.fit import InitialValues
from ..groups.ascent import ascend, resumed, start
from ..groups.state import Setup, Sweep
from ..stopping import Outcome, Stopping, best_of
from .passes import scores
from .reading import MOST_IN_SET, Wide

_MOST_ROUNDS, _MOST_ADDED, _FIRST_SWEEPS = 6, 1500, 8
_ADDED_ODDS, _MISSED_ODDS = 0.003, 0.2
"""A round adds the features whose odds of an effect are over the first. There is another while
those of any feature outside are over the second."""
_SIGNALS = 3.0, 30.0
"""The slabs of the screening, as mean squared z-scores."""


class Screened(NamedTuple):
    features: np.ndarray  # the working set, in the order of the problem's columns
    setup: Setup
    outcome: Outcome[Sweep]
    scores: np.ndarray  # XᵀU(λ∘R) of all features, rotated: P×D


def _problem(
    model: Model, wide: Wide, features: np.ndarray, rotated: np.ndarray, is_last: bool
) -> Problem:
    """That of the covariates and these features. ``rotated`` has X̃ of the first of them."""
    every = np.append(wide.covariates, features)
    names = tuple(wide.encoding.features[j] for j in every)
    encoding = dataclasses.replace(
        wide.encoding, columns=names, levels=(None,) * len(names), impute=False
    )
    whole = Chunk(wide.filled(every), wide.targets, wide.rows.sample_weights)
    own = dataclasses.replace(model, covariates=range(len(wide.covariates)), background=False)
    source = source_of(
        own, Opened(encoding, local_rows(whole), whole), checks_values=is_last, keeps_rows=True
    )
    problem = make_problem(
        own, source, may_correlate=source.encoding.likelihoods.is_conjugate.sum() > 1
    )
    added = np.asarray(problem.data.design.matrix)[:, len(rotated) :].T @ wide.vectors
    weights = wide.moments.weights[features]
    axes = np.vstack([rotated, added]), wide.spectrum, weights, wide.vectors
    return dataclasses.replace(
        problem,
        declared=dataclasses.replace(problem.declared, background=True),
        hierarchy=dataclasses.replace(
            problem.hierarchy, has_background=True, background_weights=weights
        ),
        excluded=ExcludedFeatures(int(wide.can_act.sum()) - len(features), axes),
    )


def _no_effects(problem: Problem) -> InitialValues:
    """Each task at its base rate."""
    weights = np.zeros((problem.n_tasks, len(problem.preprocessing.x_mean) + 1))
    weights[:, -1] = problem.base_rates()
    return InitialValues(
        weights, problem.initial_noise(), problem.hierarchy.likelihoods.parameters.centre
    )


def typical_precisions(setup: Setup, q: Sweep) -> np.ndarray:
    """c_jk over the squared norm of column j, for a feature that lies along the axes as all do."""
    return q.precisions @ setup.axes.spectrum / setup.axes.spectrum.sum()


def _log_odds(wide: Wide, setup: Setup, q: Sweep, linear: np.ndarray) -> np.ndarray:
    """Roughly those of an effect of each feature, shared by the tasks or on one."""
    precisions, e = typical_precisions(setup, q), np.asarray(q.tasks.variances)
    h = linear / np.sqrt(wide.moments.squares + 1e-9)
    forward = np.asarray(q.tasks.forward)

    # In units of a weight's standard error, h is its z-score and c is 1.
    unit = np.ones(1)
    z_of_rotated = h / np.sqrt(precisions)[:, None]
    z_of_best_task = (np.abs(forward.T @ h) / np.sqrt(forward.T**2 @ precisions)[:, None]).max(0)
    logs = log_bayes_factor(z_of_best_task, unit, _SIGNALS[1] * unit) - np.log(len(e))
    for signal in _SIGNALS:
        for shape in (e * precisions, np.ones(len(e))):
            variances = signal * shape[:, None] / shape.mean()
            logs = np.maximum(logs, log_bayes_factor(z_of_rotated, unit, variances).sum(0))
    n_effects = 1 + (q.moments[0].counts.max())
    return np.where(wide.can_act, logs + np.log(n_effects / wide.can_act.sum()), -np.inf)


def screen(
    model: Model, wide: Wide, backend: Backend, max_iter: int, tol: float, progress: bool
) -> Screened:
    """The first round has the background alone, and one feature for the sake of form."""
    if not wide.can_act.any():
        raise ValueError("No feature varies, beyond what the covariates explain.")
    features, rotated = np.flatnonzero(wide.can_act)[:1], np.zeros((0, len(wide.spectrum)))
    q, history, is_last = None, list[float](), False
    for count in range(_MOST_ROUNDS + 1):
        if not (problem := _problem(model, wide, features, rotated, is_last)).n_tasks:
            raise ValueError("Every target is constant, or has under three values.")
        setup = Setup(problem, _no_effects(problem))
        stopping = Stopping.of(problem, max(max_iter - len(history), 1), tol, progress)
        if not is_last:
            stopping = stopping._replace(max_iter=min(stopping.max_iter, _FIRST_SWEEPS))
        outcome = best_of(
            [ascend(setup, start(setup, True) if q is None else resumed(setup, q), stopping)]
        )
        q, history, rotated = outcome.state, history + outcome.history, setup.axes.features
        if count == 0:  # the first feature must not hide its effect from its neighbours
            q = q._replace(residuals=q.residuals + q.weights @ rotated, weights=0 * q.weights)
        response = q.precisions * q.residuals @ wide.vectors.T
        linear = scores(wide.X, wide.rows, wide.moments, response, backend, "Screening" * progress)
        if is_last:
            break
        logs = _log_odds(wide, setup, q, linear)
        logs[features] = -np.inf
        room = min(_MOST_ADDED, MOST_IN_SET - len(features))
        added = np.argsort(-logs)[: min(room, np.count_nonzero(logs > np.log(_ADDED_ODDS)))]
        is_last = count == _MOST_ROUNDS - 1 or (count > 0 and logs.max() < np.log(_MISSED_ODDS))
        features = np.append(features, added)
    return Screened(features, setup, outcome._replace(history=history), linear)
