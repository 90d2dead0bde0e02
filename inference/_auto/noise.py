"""Choosing between independent and correlated noise, under EP.

A shared noise factor and a dense shared signal explain the training rows about equally well, and
each fit keeps the reading that it starts with. So where the candidates predict differently,
held-out rows decide.
"""

import dataclasses
import enum
from collections.abc import Sequence

import numpy as np

from .._data.problem import Problem
from .._data.source import Source
from .._ep import tuning
from .._ep.complete import residual_covariance
from .._ep.run import Result, Runner, make_ep_problem
from .._ep.state import State
from .folds import Coefficients, held_out_errors

UNRELATED_NOTICE = (
    "The targets seem to share noise, which cannot be modelled when some are labels or "
    "missing, so the task correlations were held at zero. Give a rank to learn them anyway."
)


class Rival(enum.Enum):
    INDEPENDENT = enum.auto()  # a diagonal Ψ
    CONTINUED = enum.auto()  # a full Ψ, from where that fit ended
    REASSIGNED = enum.auto()  # likewise, with its most saturated rotated tasks read as noise
    UNRELATED = enum.auto()  # a diagonal Ψ and a diagonal Σ


def _rows_used(result: Result) -> np.ndarray:
    """The degrees of freedom of each rotated task."""
    return np.asarray(result.last.linear.solution.covariance.degrees_of_freedom())


def _reassigned(result: Result, problem: Problem) -> State:
    state, linear, design = result.last.state, result.last.linear, problem.data.design
    (forward, backward, e), used = linear.tasks, _rows_used(result)
    moved = used >= tuning.REASSIGNED_SHARE * used.max()
    weights = forward[moved] @ linear.solution.mean
    explained = design.dual(weights) @ design.response(weights).T / problem.data.total
    noise = state.pseudo_data.noise + backward[:, moved] @ explained @ backward[:, moved].T
    covariance = (backward * np.where(moved, e.min(), e)) @ backward.T
    location = backward[:, ~moved] @ forward[~moved] @ state.sites.location
    return state._replace(
        sites=state.sites._replace(location=location, ratio=np.ones_like(state.sites.ratio)),
        pseudo_data=state.pseudo_data._replace(noise=noise, site_noise=noise),
        task_covariance=covariance if result.settings.learns_covariance else state.task_covariance,
    )


class _Fits(dict[Rival, Result]):
    """The rival fits of one problem, each made when first asked for."""

    def __init__(self, runner: Runner):
        self.runner = runner

    def __missing__(self, rival: Rival) -> Result:
        runner = self.runner
        match rival:
            case Rival.INDEPENDENT:
                self[rival] = runner.run("per_task")
            case Rival.CONTINUED:
                self[rival] = runner.run("correlated", self[Rival.INDEPENDENT].last.state)
            case Rival.REASSIGNED:
                start = _reassigned(self[Rival.INDEPENDENT], runner.problem)
                self[rival] = runner.run("correlated", start)
            case Rival.UNRELATED:
                self[rival] = dataclasses.replace(runner, rank=0).run("per_task")
        return self[rival]


def _cross_validate(runner: Runner, rivals: Sequence[Rival]) -> Rival:
    def fit_rivals(source: Source) -> list[Coefficients]:
        problem = make_ep_problem(runner.problem.declared, source)
        if problem.n_tasks < 2:
            return []
        tol = tuning.FOLD_TOLERANCE * runner.tol
        fits = _Fits(Runner.of(problem, runner.backend, runner.max_iter, tol, runner.progress))
        states = (fits[rival].last.state for rival in rivals)
        return [
            problem.preprocessing.user_weights(np.hstack([s.mean, s.offset_mean])) for s in states
        ]

    return rivals[int(held_out_errors(runner.problem, tuning.FOLDS, fit_rivals).argmin())]


def _shows_correlation(result: Result, problem: Problem) -> bool:
    covariance, dof = residual_covariance(result.last.linear, problem.data)
    std = np.sqrt(np.diag(covariance).clip(1e-300))
    squares = (covariance / np.outer(std, std))[np.triu_indices(len(std), 1)] ** 2
    by_chance = tuning.RESIDUAL_DEVIATIONS * np.sqrt(2 / len(squares))
    return bool(dof * squares.mean() - 1 > max(tuning.RESIDUAL_EXCESS, by_chance))


def _agree(first: Result, second: Result, problem: Problem) -> bool:
    gap = first.last.state.mean - second.last.state.mean
    distance = problem.data.design.fit_squares(gap).sum() / problem.data.total
    noise = np.trace(first.last.state.pseudo_data.noise)
    return bool(distance < tuning.NEGLIGIBLE_DISAGREEMENT * noise)


def _fit_complete(runner: Runner, allow_independent: bool) -> Result:
    """The best fit with correlated noise, or with either kind of noise."""
    problem, fits, total = runner.problem, _Fits(runner), runner.problem.data.total
    independent = fits[Rival.INDEPENDENT]
    is_saturated = _rows_used(independent).max() > tuning.SATURATED_SHARE * total
    if not allow_independent:
        rivals = [Rival.CONTINUED]
    elif _shows_correlation(independent, problem):
        rivals = [Rival.CONTINUED, Rival.INDEPENDENT]
    elif is_saturated:
        rivals = [Rival.INDEPENDENT, Rival.CONTINUED]
    else:
        return independent
    has_ample_rows = total > tuning.AMPLE_ROWS_PER_FEATURE * len(problem.layout.order)
    if problem.source.whole is None or has_ample_rows:
        return fits[rivals[0]]
    if is_saturated:
        rivals.append(Rival.REASSIGNED)
    rivals = [rival for rival in rivals if fits[rival].converged] or rivals
    if all(_agree(fits[rival], fits[rivals[0]], problem) for rival in rivals):
        return fits[rivals[0]]
    best = fits[_cross_validate(runner, rivals)]
    return next((fits[rival] for rival in rivals if _agree(fits[rival], best, problem)), best)


def _fit_with_gaps(runner: Runner) -> Result:
    """Independent noise, which is all that labels and missing targets allow.

    If one rotated task uses up the rows, Σ may be following shared noise, which a diagonal Σ
    cannot. Held-out rows decide; a problem too large for that is judged early, and plays safe.
    """
    problem, fits = runner.problem, _Fits(runner)

    def is_saturated(result: Result) -> bool:
        used = _rows_used(result)
        uses_most_rows = used.max() > tuning.SATURATED_SHARE_WITH_GAPS * problem.data.total
        return bool(uses_most_rows and used.max() > tuning.SATURATED_OVER_MEDIAN * np.median(used))

    if problem.source.whole is not None and problem.work < tuning.AFFORDABLE_WORK:
        if not is_saturated(fits[Rival.INDEPENDENT]):
            return fits[Rival.INDEPENDENT]
        return fits[_cross_validate(runner, [Rival.INDEPENDENT, Rival.UNRELATED])]
    n_early = min(tuning.PROBE_ITERATIONS, runner.max_iter)
    probe = dataclasses.replace(runner, max_iter=n_early).run("per_task")
    if is_saturated(probe):
        return fits[Rival.UNRELATED]
    if probe.converged or n_early == runner.max_iter:
        return probe
    rest = dataclasses.replace(runner, max_iter=runner.max_iter - n_early)
    result = rest.run("per_task", probe.last.state)
    return result._replace(n_iter=n_early + result.n_iter)


def fit_noise(runner: Runner, choose_noise: bool) -> Result:
    """Run EP with the declared kind of noise, or with the kind that the data favour."""
    problem, hierarchy = runner.problem, runner.problem.hierarchy
    if choose_noise and problem.is_complete and problem.n_tasks > 1:
        return _fit_complete(runner, allow_independent=True)
    may_share_noise = runner.learns_covariance and hierarchy.likelihoods.has_noise.sum() > 1
    if choose_noise and may_share_noise and problem.declared.rank is None:
        return _fit_with_gaps(runner)
    if hierarchy.noise == "correlated" and hierarchy.learns_noise:
        return _fit_complete(runner, allow_independent=False)
    return runner.run(hierarchy.noise)
