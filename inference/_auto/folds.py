"""Cross-validation between rival fits of one problem."""

from collections.abc import Callable, Sequence

import numpy as np

from .._data.problem import Problem
from .._data.rows import Chunk, local_rows
from .._data.source import Source
from .._data.summary import summarize

type Coefficients = tuple[np.ndarray, np.ndarray]
"""W and the intercept, in the user's units."""


def _assign_folds(problem: Problem, whole: Chunk, n_folds: int) -> np.ndarray:
    """Deal the rows out by their size, so that neither order nor units change the folds."""
    record = problem.preprocessing
    sizes = [
        (((chunk.features - record.x_mean) * record.x_factor) ** 2).sum(1)
        + np.nansum(record.internal_targets(chunk.targets) ** 2, axis=1)
        for chunk in whole.split()
    ]
    return np.unique(np.concatenate(sizes).astype(np.float32), return_inverse=True)[1] % n_folds


def held_out_errors(
    problem: Problem, n_folds: int, fit_rivals: Callable[[Source], Sequence[Coefficients]]
) -> np.ndarray:
    """Each rival's squared error on the tasks that have noise, in units of their variance.

    A fold counts for nothing if it leaves too little to fit, or if ``fit_rivals`` returns none.
    """
    source, record, whole = problem.source, problem.preprocessing, problem.source.whole
    assert whole is not None
    folds, errors = _assign_folds(problem, whole, n_folds), []
    importance = record.all_tasks(np.asarray(problem.data.has_noise / problem.data.target_variance))
    importance /= record.y_scale**2
    for fold in range(n_folds):
        training, test = (whole.take(np.flatnonzero(m)) for m in (folds != fold, folds == fold))
        summary = summarize(local_rows(training), with_scatter=source.summary.scatter is not None)
        if summary.total < n_folds or not summary.columns.total.all():
            continue
        # Held-out rows stay, with frequency zero, so that the design keeps its form and shape.
        kept = whole._replace(frequencies=whole.frequencies * (folds != fold))
        rivals = fit_rivals(source._replace(summary=summary, rows=local_rows(kept), whole=kept))
        for X, Y, frequencies in test.split() if rivals else ():
            residuals = (np.nan_to_num(Y - X @ coef.T - intercept) for coef, intercept in rivals)
            errors.append([frequencies @ residual**2 @ importance for residual in residuals])
    return np.sum(errors, axis=0)
