"""Cross-validation of one fit."""

import numpy as np

from .._data.problem import Problem
from .._data.rows import Chunk, local_rows
from .._data.summary import summarize
from .._ep import tuning
from .._ep.run import Runner, make_ep_problem


def _assign_folds(problem: Problem, whole: Chunk, n_folds: int) -> np.ndarray:
    """Deal the rows out by their size, so that neither order nor units change the folds."""
    record = problem.preprocessing
    sizes = [
        (((chunk.features - record.x_mean) * record.x_factor) ** 2).sum(1)
        + np.nansum(record.internal_targets(chunk.targets) ** 2, axis=1)
        for chunk in whole.split()
    ]
    return np.unique(np.concatenate(sizes).astype(np.float32), return_inverse=True)[1] % n_folds


def _fit_fold(runner: Runner, problem: Problem, noise: str) -> tuple[np.ndarray, np.ndarray]:
    """W and the intercept in the user's units, from a brief fit."""
    record = problem.preprocessing
    if not problem.n_tasks:
        return record.user_weights(np.zeros((0, len(record.x_mean) + 1)))
    max_iter, tol = (
        min(runner.max_iter, tuning.PROBE_ITERATIONS),
        tuning.FOLD_TOLERANCE * runner.tol,
    )
    brief = Runner.of(problem, runner.backend, max_iter, tol, runner.progress)
    linear = brief.run(noise).last.linear
    return record.user_weights(np.hstack([linear.solution.mean, linear.offsets.mean]))


def held_out_errors(runner: Runner, noise: str) -> np.ndarray:
    """Each fitted task's sum of squared errors on rows that it has not seen, in internal units.

    It is infinite if a fold leaves too little to fit.
    """
    problem = runner.problem
    source, record, whole = problem.source, problem.preprocessing, problem.source.whole
    assert whole is not None
    folds, errors = _assign_folds(problem, whole, tuning.FOLDS), np.zeros(len(record.y_mean))
    for fold in range(tuning.FOLDS):
        training, test = (whole.take(np.flatnonzero(m)) for m in (folds != fold, folds == fold))
        summary = summarize(
            local_rows(training), source.summary.scatter is not None, source.backend
        )
        if summary.total < tuning.FOLDS or not summary.columns.total.all():
            return np.full(problem.n_tasks, np.inf)
        part = source._replace(summary=summary, rows=local_rows(training), whole=training)
        coef, intercept = _fit_fold(runner, make_ep_problem(problem.declared, part), noise)
        for X, Y, frequencies in test.split():
            errors += frequencies @ np.nan_to_num(Y - X @ coef.T - intercept) ** 2
    return (errors / record.y_scale**2)[record.fitted]
