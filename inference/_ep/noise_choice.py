"""Choosing between independent and correlated noise.

A shared noise factor and a dense shared signal explain the training rows about equally well, and
each fit keeps the reading that it starts with. So where the candidates predict differently,
held-out rows decide.
"""

from collections.abc import Sequence

import jax
import numpy as np

from .._problem import Problem, make_problem
from .._rows import Chunk, LocalRows
from .._statistics import summarize
from .likelihood import residual_covariance
from .run import Result, Runner
from .state import State

_FOLDS = 3
_FOLD_TOLERANCE = 3
"""How many times looser the stopping rule is within a fold."""
_SATURATED_SHARE = 0.45
"""A fit that spends this share of the rows on one rotated task may have absorbed noise."""
_AMPLE_ROWS_PER_FEATURE = 10
_NEGLIGIBLE_DISAGREEMENT = 0.01
"""A mean squared difference between two fits, as a share of the noise variance."""


def _reassigned(result: Result, problem: Problem) -> State:
    """The state of a fit, with its most saturated rotated tasks read as noise instead."""
    _, state, linear, *_ = jax.tree.map(np.asarray, result.last)
    (forward, backward, e), used = linear.tasks, linear.solution.covariance.degrees_of_freedom()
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
    """The three fits of one problem, each made when first asked for."""

    def __init__(self, runner: Runner):
        self.runner, self.results = runner, dict[str, Result]()

    def __getitem__(self, name: str) -> Result:
        if name not in self.results:
            start = None
            if name != "independent":
                first = self["independent"]
                start = (
                    first.last.state
                    if name == "continued"
                    else _reassigned(first, self.runner.problem)
                )
            self.results[name] = self.runner.run("correlated" if start else "per_task", start)
        return self.results[name]


def _shows_correlation(result: Result, problem: Problem) -> bool:
    """Whether the residual correlations are larger than chance by 10% and by three deviations."""
    covariance, n_left = residual_covariance(
        jax.tree.map(np.asarray, result.last.linear), problem.data
    )
    deviation = np.sqrt(np.diag(covariance).clip(1e-300))
    squares = (covariance / deviation / deviation[:, None])[np.triu_indices(len(deviation), 1)] ** 2
    return bool(n_left * squares.mean() - 1 > max(0.1, 3 * np.sqrt(2 / len(squares))))


def _is_saturated(result: Result, problem: Problem) -> bool:
    covariance = jax.tree.map(np.asarray, result.last.linear.solution.covariance)
    return bool(
        covariance.degrees_of_freedom().max() > _SATURATED_SHARE * problem.data.total_weight
    )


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
        + (record.internal_targets(chunk.targets) ** 2).sum(1)
        for chunk in whole.split()
    ]
    return np.unique(np.concatenate(sizes).astype(np.float32), return_inverse=True)[1] % _FOLDS


def _held_out_errors(runner: Runner, whole: Chunk, names: Sequence[str]) -> np.ndarray:
    problem, errors = runner.problem, np.zeros(len(names))
    folds, is_tall = _assign_folds(problem, whole), problem.source.summary.scatter is not None
    for fold in range(_FOLDS):
        summary = summarize(LocalRows.of(whole.take(np.flatnonzero(folds != fold))), is_tall)
        if summary.weight < _FOLDS or not summary.columns.weight.all():
            continue
        # Held-out rows stay, with weight zero, so that nothing is compiled again.
        kept = whole._replace(weights=whole.weights * (folds != fold))
        source = problem.source._replace(summary=summary, whole=kept)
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
                residual = (Y - X @ coef.T - intercept)[:, problem.preprocessing.fitted]
                unit = problem.preprocessing.y_scale[problem.preprocessing.fitted] ** 2
                errors[i] += weights @ residual**2 @ (1 / (unit * problem.data.target_variance))
    return errors


def choose_fit(runner: Runner, allow_independent: bool) -> Result:
    """The best fit with correlated noise, or with either kind of noise."""
    problem, candidates = runner.problem, _Candidates(runner)
    independent = candidates["independent"]
    is_correlated = not allow_independent or _shows_correlation(independent, problem)
    is_saturated = _is_saturated(independent, problem)
    if not (is_correlated or is_saturated):
        return independent
    names = ["continued", "independent"] if is_correlated else ["independent", "continued"]
    names = [name for name in names if allow_independent or name != "independent"]
    whole = problem.source.whole
    if whole is None or problem.data.total_weight > _AMPLE_ROWS_PER_FEATURE * len(
        problem.layout.order
    ):
        return candidates[names[0]]
    names += ["reassigned"] * is_saturated
    names = [name for name in names if candidates[name].converged] or names
    if all(_agree(candidates[name], candidates[names[0]], problem) for name in names):
        return candidates[names[0]]
    best = candidates[names[np.argmin(_held_out_errors(runner, whole, names))]]
    return next(candidates[name] for name in names if _agree(candidates[name], best, problem))
