"""Choosing between independent and correlated noise.

A shared noise factor and a dense shared signal explain the training rows about equally well, and
each fit keeps the reading that it starts with. So where the candidates predict differently,
held-out rows decide.
"""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from .._data.problem import Problem, make_problem
from .._data.rows import Chunk, LocalRows
from .._data.statistics import summarize
from .._ep.observations import residual_covariance
from .._ep.run import Result, Runner
from .._ep.state import State

_FOLDS = 3
_FOLD_TOLERANCE = 3
"""How many times looser the stopping rule is within a fold."""
_SATURATED_SHARE = 0.45
"""A fit that spends this share of the rows on one rotated task may have absorbed noise."""
_SWAMPED_SHARE, _PROBE_ITERATIONS = 0.55, 8
_AFFORDABLE_WORK = 2e9
_AMPLE_ROWS_PER_FEATURE = 10
_NEGLIGIBLE_DISAGREEMENT = 0.01
"""A mean squared difference between two fits, as a share of the noise variance."""


def _reassigned(result: Result, problem: Problem) -> State:
    """The state of a fit, with its most saturated rotated tasks read as noise instead."""
    _, state, linear, *_ = jax.tree.map(np.asarray, result.last)
    (forward, backward, e), used = linear.tasks, _rows_used(result)
    moved = used >= 0.9 * used.max()
    fits = forward[moved] @ linear.solution.mean
    explained = (
        problem.data.design.inner(fits, problem.data.design.response(fits))
        / problem.data.total_weight
    )
    noise = state.likelihood.noise + backward[:, moved] @ explained @ backward[:, moved].T
    covariance = (backward * np.where(moved, e.min(), e)) @ backward.T
    location = backward[:, ~moved] @ forward[~moved] @ state.sites.location
    return state._replace(
        sites=state.sites._replace(location=location, ratio=np.ones_like(state.sites.ratio)),
        likelihood=state.likelihood._replace(noise=noise, site_noise=noise),
        task_covariance=covariance if result.settings.learns_covariance else state.task_covariance,
    )


class _Candidates:
    """The rival fits of one problem, each made when first asked for."""

    def __init__(self, runner: Runner):
        self.runner, self.results = runner, dict[str, Result]()

    def _fit(self, name: str) -> Result:
        runner, problem = self.runner, self.runner.problem
        if name == "independent":
            return runner.run("per_task")
        if name == "unrelated tasks":
            problem = dataclasses.replace(problem, model=dataclasses.replace(problem.model, rank=0))
            return Runner(problem, runner.max_iter, runner.tol, runner.progress).run("per_task")
        first = self["independent"]
        start = first.last.state if name == "continued" else _reassigned(first, problem)
        return runner.run("correlated", start)

    def __getitem__(self, name: str) -> Result:
        if name not in self.results:
            self.results[name] = self._fit(name)
        return self.results[name]


def _shows_correlation(result: Result, problem: Problem) -> bool:
    """Whether the residual correlations are larger than chance by 10% and by three deviations."""
    covariance, n_left = residual_covariance(
        jax.tree.map(np.asarray, result.last.linear), problem.data
    )
    deviation = np.sqrt(np.diag(covariance).clip(1e-300))
    squares = (covariance / deviation / deviation[:, None])[np.triu_indices(len(deviation), 1)] ** 2
    return bool(n_left * squares.mean() - 1 > max(0.1, 3 * np.sqrt(2 / len(squares))))


def _rows_used(result: Result) -> np.ndarray:
    """The degrees of freedom of each rotated task."""
    return jax.tree.map(np.asarray, result.last.linear.solution.covariance).degrees_of_freedom()


def _agree(first: Result, second: Result, problem: Problem) -> bool:
    design, gap = problem.data.design, np.subtract(first.last.state.mean, second.last.state.mean)
    distance = design.inner_diagonal(gap, design.response(gap)).sum() / problem.data.total_weight
    return bool(
        distance
        < _NEGLIGIBLE_DISAGREEMENT * np.trace(np.asarray(first.last.state.likelihood.noise))
    )


def _assign_folds(problem: Problem, whole: Chunk) -> np.ndarray:
    """Deal the rows out by their size, so that neither order nor units change the folds."""
    record = problem.preprocessing
    sizes = [
        (((chunk.features - record.x_mean) * record.x_factor) ** 2).sum(1)
        + np.nansum(record.internal_targets(chunk.targets) ** 2, axis=1)
        for chunk in whole.split()
    ]
    return np.unique(np.concatenate(sizes).astype(np.float32), return_inverse=True)[1] % _FOLDS


def _held_out_errors(runner: Runner, whole: Chunk, names: Sequence[str]) -> np.ndarray:
    problem, errors = runner.problem, np.zeros(len(names))
    folds, is_tall = _assign_folds(problem, whole), problem.source.summary.scatter is not None
    record, data = problem.preprocessing, problem.data
    task_weights = record.all_tasks(~data.is_probit / data.target_variance) / record.y_scale**2
    for fold in range(_FOLDS):
        summary = summarize(LocalRows.of(whole.take(np.flatnonzero(folds != fold))), is_tall)
        if summary.weight < _FOLDS or not summary.columns.weight.all():
            continue
        # Held-out rows stay, with weight zero, so that nothing is compiled again.
        kept = whole._replace(weights=whole.weights * (folds != fold))
        source = problem.source._replace(summary=summary, rows=LocalRows.of(kept), whole=kept)
        part = make_problem(problem.declared, source, for_ep=True)
        if part.n_tasks < 2:
            continue
        candidates = _Candidates(
            Runner(part, runner.max_iter, _FOLD_TOLERANCE * runner.tol, runner.progress)
        )
        for i, name in enumerate(names):
            state = candidates[name].last.state
            coef, intercept = part.preprocessing.user_weights(
                np.hstack([state.mean, state.offset_mean])
            )
            for X, Y, weights in whole.take(np.flatnonzero(folds == fold)).split():
                residual = np.nan_to_num(Y - X @ coef.T - intercept)
                errors[i] += weights @ residual**2 @ task_weights
    return errors


def choose_fit(runner: Runner, allow_independent: bool) -> Result:
    """The best fit with correlated noise, or with either kind of noise."""
    problem, candidates = runner.problem, _Candidates(runner)
    independent = candidates["independent"]
    is_correlated = not allow_independent or _shows_correlation(independent, problem)
    is_saturated = _rows_used(independent).max() > _SATURATED_SHARE * problem.data.total_weight
    if not (is_correlated or is_saturated):
        return independent
    names = ["continued", "independent"] if is_correlated else ["independent", "continued"]
    names = [name for name in names if allow_independent or name != "independent"]
    whole = problem.source.whole
    n_ample = _AMPLE_ROWS_PER_FEATURE * len(problem.layout.order)
    if whole is None or problem.data.total_weight > n_ample:
        return candidates[names[0]]
    names += ["reassigned"] if is_saturated else []
    names = [name for name in names if candidates[name].converged] or names
    if all(_agree(candidates[name], candidates[names[0]], problem) for name in names):
        return candidates[names[0]]
    best = candidates[names[np.argmin(_held_out_errors(runner, whole, names))]]
    return next(candidates[name] for name in names if _agree(candidates[name], best, problem))


def fit_with_gaps(runner: Runner) -> Result:
    """Independent noise, which is all that labels and missing targets allow.

    If one rotated task uses up the rows, Σ may be following shared noise, which a diagonal Σ
    cannot. Held-out rows decide; a problem too large for that is judged early, and plays safe.
    """
    problem, candidates = runner.problem, _Candidates(runner)
    whole, (n_axes, n_features) = problem.source.whole, problem.data.design.matrix.shape

    def is_swamped(result: Result) -> bool:
        used = _rows_used(result)
        return used.max() > max(_SWAMPED_SHARE * problem.data.total_weight, 1.5 * np.median(used))

    if whole is not None and n_axes**2 * n_features < _AFFORDABLE_WORK:
        names = ["independent", "unrelated tasks"]
        if not is_swamped(candidates["independent"]):
            return candidates["independent"]
        return candidates[names[np.argmin(_held_out_errors(runner, whole, names))]]
    n_early = min(_PROBE_ITERATIONS, runner.max_iter)
    probe = Runner(problem, n_early, runner.tol, runner.progress).run("per_task")
    if is_swamped(probe):
        return candidates["unrelated tasks"]
    if probe.converged or n_early == runner.max_iter:
        return probe
    rest = Runner(problem, runner.max_iter - n_early, runner.tol, runner.progress)
    result = rest.run("per_task", probe.last.state)
    return result._replace(n_iter=n_early + result.n_iter)
