"""Running the guide ``"groups"`` and, for ``guide="auto"``, comparing it with ``"joint"``.

``"groups"`` suits sparse weights. ``"joint"`` knows how correlated features trade an effect, and so
suits dense weights. The guide with the higher ELBO is kept.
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
from .stopping import Stopping, starts_of


def _with_choice_noted(fit: Fit, chosen: str, rejected: str) -> Fit:
    notice = (
        f'VI took the guide "{chosen}", which fits these data better than "{rejected}". To save '
        f'the time of that comparison, pass guide="{chosen}" to fit_vi.'
    )
    return dataclasses.replace(fit, notices=(*fit.notices, notice))


def _better_guide(
    problem: Problem, by_groups: Fit, start: InitialValues, stopping: Stopping, options: Options
) -> Fit:
    """Fit the guide ``"joint"`` too, and keep it if its ELBO is higher and it has not collapsed."""
    assert by_groups.elbo is not None
    try:
        joint, joint_runs = paper.fit_guide(
            problem,
            "joint",
            starts_of(options)[:1],
            stopping._replace(rival=by_groups.elbo.max()),
            accelerate=options["accelerate"],
        )
    except (FloatingPointError, NotIntegrable):
        joint, joint_runs = None, ()

    if joint is not None and not sign_of_collapse(problem, joint, start):
        better = _with_choice_noted(joint, "joint", "groups")
    else:
        better = _with_choice_noted(by_groups, "groups", "joint")
    runs = by_groups.status.runs + joint_runs
    status = Status.of_runs(better.status.reason, runs, better.status.message)
    return dataclasses.replace(better, status=status)


def run(problem: Problem, start: InitialValues, options: Options) -> MethodResult:
    stopping = Stopping.of(problem, options["max_iter"], options["tol"], options["progress"])
    fit = groups.fit_guide(problem, start, starts_of(options), stopping)
    if options["guide"] == "auto" and not part_beyond_the_paper(problem):
        fit = _better_guide(problem, fit, start, stopping, options)
    return MethodResult(problem, fit)
