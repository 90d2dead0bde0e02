"""This module runs the screening for the pipeline, which then selects within the working set."""

import dataclasses
import functools

import numpy as np

from ...data.problem import Problem
from ...data.rows import local_rows
from ...numerics.backend import NUMPY
from ...posterior.building import MethodResult
from ...refusals import Options
from ...status import Run
from ..groups.result import to_fit
from .all_features import extend_fit
from .reading import ScreeningData
from .rounds import ScreeningResult, screen


def _problem_with_excluded_fits(result: ScreeningResult) -> Problem:
    """Give the working set's problem, with the excluded features' background as an offset.

    Selection, the check of the residuals and that of the expected counts then see the whole fit.
    """
    setup = result.setup
    state = result.outcome.state
    problem = setup.problem
    preprocessing = problem.preprocessing
    all_rows = problem.source.whole
    assert problem.excluded is not None
    assert all_rows is not None

    working_set_fits = problem.data.design.response(setup.mean_weights(state))
    excluded_fits = np.asarray(setup.fits(state).response.of_features - working_set_fits)
    offsets = (excluded_fits / np.sqrt(all_rows.sample_weights)).T
    all_rows = all_rows._replace(offsets=preprocessing.all_tasks(offsets) * preprocessing.y_scale)
    rows = local_rows(all_rows)
    return dataclasses.replace(
        problem,
        excluded=problem.excluded._replace(fits=excluded_fits),
        source=problem.source._replace(whole=all_rows, rows=rows, inputs=rows),
    )


def _screening_notice(n_features: int, working_set_size: int) -> str:
    return (
        f"With {n_features:,} features, this fit used VI with screening, which fits the same model "
        f"as EP more quickly. It weighed a large effect for the {working_set_size:,} most "
        "promising features, and gave the others only their tiny background effects. To weigh one "
        'for every feature, use method="ep" (--method ep on the command line).'
    )


def run(data: ScreeningData, start: None, options: Options) -> MethodResult:
    """Screen the features, and give the working set's fit and the means to extend it to all."""
    n_rows, n_features = data.X.shape
    with NUMPY.running(n_rows):
        result = screen(data, options)
        outcome = result.outcome
        runs = (Run("VI with screening", len(outcome.history), outcome.reason),)
        fit = to_fit(result.setup, outcome, runs)
    notices = (*data.notices, _screening_notice(n_features, len(result.working_set)))
    return MethodResult(
        problem=_problem_with_excluded_fits(result),
        fit=dataclasses.replace(fit, notices=notices),
        extend_to_all_features=functools.partial(extend_fit, data, result),
    )
