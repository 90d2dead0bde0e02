"""From a start, sweeps and steps in turn until the ELBO stops rising."""

import functools
from typing import NamedTuple

import numpy as np

from ....models._arrays import correlation_of
from ....models._search_space import SearchSpace
from ...data.regression import Intercepts
from ...status import Reason
from ..stopping import Outcome, Stopping
from . import targets
from .hyperparameters import next_point, update_background, update_group_covariances
from .state import Point, Setup, Sweep, evidence_of
from .sweep import sweep
from .weights import find_cavities, slices_of, tilt

_STARTING_STEPS, _STEP_GROWTH = 6, 1.3
_MIN_STEP = 1e-6


def _first_point(setup: Setup, is_empty: bool) -> tuple[Point, np.ndarray]:
    """With the sparse part's means. Pseudo-observations always come from the guess's fit, as a
    Newton step from no effects would throw a rare label's far out.
    """
    problem = setup.problem
    hierarchy = setup.hierarchy
    guess = setup.guess
    n_tasks = setup.problem.n_tasks
    weights, intercepts = problem.split(guess.weights)
    is_guessed = hierarchy.learns_noise and not (is_empty and problem.is_complete)
    noise = guess.noise if is_guessed else problem.initial_noise()
    shape = correlation_of(noise) if hierarchy.follows_noise else np.eye(n_tasks)
    point = Point(
        search=setup.hyperparameter_search.start(problem.weight_variance / setup.task_variance),
        noise=noise,
        shape=np.asarray(shape if hierarchy.task_covariance is None else hierarchy.task_covariance),
        loadings=np.zeros((n_tasks, hierarchy.rank)),
        background=hierarchy.background_variance or 0.0,
        roots=tuple(np.tile(np.eye(size), (n, 1, 1)) for n, size in problem.layout.shapes),
        group_covariances=(None,) * len(setup.buckets),
        wishart_point=SearchSpace(hierarchy.wishart).start,
        parameters=guess.parameters,
        response=setup.data.response,
        site_noise=noise,
    )
    point = update_group_covariances(setup, point, [n_tasks * np.asarray(r) for r in point.roots])
    if setup.batches is not None:
        fits = setup.data.fits(weights, intercepts)
        fitted = targets.Fitted(
            dual=np.asarray(fits.dual),
            intercepts=Intercepts(
                intercepts, np.diag(noise)[:, None] * (0 * intercepts + 1 / setup.data.total)
            ),
            to_tasks=np.eye(n_tasks),
            covariances=(np.zeros((weights.shape[1], n_tasks, 1, 1)),),
            axes=np.zeros(0),
            axis_variances=np.zeros(0),
            noise=noise,
            joint=setup.joint,
            parameters=guess.parameters,
        )
        sums = setup.batches.sum(targets.sum_cells, fitted, likelihoods=hierarchy.likelihoods)
        response, site_noise = targets.update_pseudo_observations(
            fits.response, 0 * noise, fits, sums, 1.0
        )
        point = point._replace(response=response, site_noise=site_noise)
    tasks, weights = setup.rotation(point), 0 * weights if is_empty else weights
    squares = setup.residuals(point, tasks, weights) ** 2
    return update_background(setup, point, tasks, squares, 1.0), weights


def _advance(setup: Setup, q: Sweep, step: float) -> Sweep:
    weights, leverages = q.tasks.backward @ q.weights, [own.leverage for own in q.tilted]
    return sweep(setup, next_point(setup, q, step), np.asarray(weights), leverages)


def start(setup: Setup, is_empty: bool) -> Sweep:
    """From no effects, or from the guess. The prior is first fitted to the cavities that those
    means leave, or its starting values would undo them. A graphical lasso begins with a few
    sweeps that have no penalty.
    """
    point, weights = _first_point(setup, is_empty)
    tasks = setup.rotation(point)
    given = (
        np.asarray(tasks.variances),
        setup.axes.precisions(setup.background_variances(point, tasks)),
        np.asarray(tasks.forward @ weights),
        setup.residuals(point, tasks, weights),
    )
    pairs = zip(setup.buckets, point.roots, strict=True)
    cavities = [find_cavities(bucket, np.asarray(roots), *given) for bucket, roots in pairs]
    search = point.search
    grid = setup.hyperparameter_search.grid(
        point.search, setup.n_points, setup.task_variance, setup.gain
    )
    pieces = [own.take(rows) for own in cavities for rows in slices_of(own, grid.points)]
    evidence = evidence_of([tilt(own, np.zeros(1), grid.points) for own in pieces])
    for _ in range(_STARTING_STEPS):
        search = setup.hyperparameter_search.update(
            search._replace(last_move=0 * search.last_move), evidence, grid, 1.0
        )
    leverages = [np.zeros(len(bucket.features)) for bucket in setup.buckets]
    q = sweep(setup, point._replace(search=search, lasso_strength=0.0), weights, leverages)
    if setup.hierarchy.task_penalty or setup.hierarchy.group_penalty:
        for _ in range(_STARTING_STEPS):
            q = _advance(setup, q, 0.5)
    return q._replace(point=q.point._replace(lasso_strength=1.0))


def resumed(setup: Setup, q: Sweep) -> Sweep:
    """Go on from a sweep over fewer groups, which are the first of these, and all single."""
    n_added = len(setup.problem.layout.order) - q.weights.shape[1]
    point = q.point._replace(roots=(np.ones((len(setup.problem.layout.order), 1, 1)),))
    weights = np.pad(q.tasks.backward @ q.weights, [(0, 0), (0, n_added)])
    return sweep(setup, point, weights, [np.pad(q.tilted[0].leverage, (0, n_added))])


class _Progress(NamedTuple):
    last: Sweep
    best: Sweep | None
    step_length: float = 1.0
    has_failed: bool = False  # whether the latest sweep gave no finite ELBO


def _next_sweep(setup: Setup, progress: _Progress) -> tuple[_Progress, float]:
    last, best, length, _ = progress
    shorter = max(length / 2, _MIN_STEP)
    try:
        new = _advance(setup, last, length)
    except np.linalg.LinAlgError:
        new = last._replace(objective=np.nan)
    if not np.isfinite(new.objective):
        return _Progress(last, best, shorter, has_failed=True), last.objective
    has_risen = new.objective >= last.objective
    if has_risen or new.cells is not None:
        last = new
    if best is None or last.objective >= best.objective:
        best = last
    length = min(_STEP_GROWTH * length, 1.0) if has_risen else shorter
    return _Progress(last, best, length), last.objective


def ascend(setup: Setup, first: Sweep, stopping: Stopping) -> Outcome[Sweep]:
    """Sweep until the ELBO stops changing, and give the sweep at which it was highest.

    A step that lowers the ELBO is not kept, and the next is half as long. A sweep with no step at
    all cannot lower it, unless the observations are pseudo-observations. There the ascent goes on
    from the lower point.
    """
    step = functools.partial(_next_sweep, setup)
    progress, history, reason = stopping.iterate(step, _Progress(first, best=None))
    if progress.has_failed and reason == Reason.CONVERGED:
        reason = Reason.STALLED
    return Outcome(progress.best or first, history, reason)
