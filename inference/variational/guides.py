"""This module runs the guide "groups" and, for ``guide="auto"``, compares it with "joint".

"groups" suits sparse weights. "joint" knows how correlated features trade an effect, and so suits
dense weights. The guide with the higher ELBO is kept.
"""

import dataclasses

from ..data.problem import Problem
from ..diagnostics.collapse import sign_of_collapse
from ..posterior.building import MethodResult
from ..posterior.fit import Fit, InitialValues
from ..refusals import Options, part_beyond_the_paper
from ..status import Status
from .groups import result as groups
from .paper import fit as paper
from .paper.updates import NotIntegrable
from .stopping import Stopping, requested_starts


def _with_choice_noted(fit: Fit, *, chosen: str, rejected: str) -> Fit:
    """Add a notice that says which guide was chosen."""
    notice = (
        f'VI took the guide "{chosen}", which fits these data better than "{rejected}". To save '
        f'the time of that comparison, pass guide="{chosen}" to fit_vi.'
    )
    return dataclasses.replace(fit, notices=(*fit.notices, notice))


def _better_guide(
    problem: Problem, groups_fit: Fit, start: InitialValues, stopping: Stopping, options: Options
) -> Fit:
    """Fit the guide "joint" too, and keep it if its ELBO is higher and it has not collapsed."""
    assert groups_fit.elbo is not None
    try:
        joint_fit, joint_runs = paper.fit_guide(
            problem,
            guide="joint",
            starts=requested_starts(options)[:1],
            stopping=stopping._replace(baseline_elbo=groups_fit.elbo[-1]),
            accelerate=options["accelerate"],
        )
    except (FloatingPointError, NotIntegrable):
        joint_fit = None
        joint_runs = ()

    if joint_fit is not None and not sign_of_collapse(problem, joint_fit, start):
        better_fit = _with_choice_noted(joint_fit, chosen="joint", rejected="groups")
    else:
        better_fit = _with_choice_noted(groups_fit, chosen="groups", rejected="joint")
    all_runs = groups_fit.status.runs + joint_runs
    status = Status.of_runs(better_fit.status.reason, all_runs, better_fit.status.message)
    return dataclasses.replace(better_fit, status=status)


def run(problem: Problem, start: InitialValues, options: Options) -> MethodResult:
    """Fit the guide "groups", or the better of the two guides, for the pipeline."""
    stopping = Stopping.for_problem(problem, options)
    fit = groups.fit_guide(problem, start, requested_starts(options), stopping)
    if options["guide"] == "auto" and not part_beyond_the_paper(problem):
        fit = _better_guide(problem, fit, start, stopping, options)
    return MethodResult(problem, fit)
