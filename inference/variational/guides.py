"""Which guide VI fits, and what it says of the result."""

import dataclasses

import numpy as np

from ...models._model import Model
from ...models.priors import GraphicalLasso, family_of
from ..checks import warn
from ..data.problem import Problem
from ..posterior.fit import Guess
from ..public import Posterior, fit_of, with_notices
from .groups import result as groups
from .paper import fit
from .paper.updates import NotIntegrable
from .stopping import Stopping

GUIDES = ("auto", "paper", "joint", "groups")
_LEAST_SIZE, _LEAST_NOISE, _CLEAR_SQUARES = 0.6, 0.25, 5.0
"""A fit has collapsed if its noise variance is under the second of EP's; or if its fitted values
are under the first of EP's in size, and those have a sum of squares of the third times the noise.
"""


def _beyond_the_paper(problem: Problem) -> str | None:
    """What it has that only the guide ``"groups"`` can fit."""
    model = problem.declared
    covariances = model.task_covariance, model.group_covariance
    declared = {
        "a prior with a point mass": family_of(model.prior) == "point_mass",
        "a background": model.background,
        "correlated noise with labels or missing targets": model.noise == "correlated"
        and not problem.is_complete,
        "annotations": model.annotations is not None,
        "a graphical lasso": any(isinstance(own, GraphicalLasso) for own in covariances),
    }
    return next((name for name, is_declared in declared.items() if is_declared), None)


def check_guide(guide: str, model: Model) -> None:
    if family_of(model.prior) == "coupled":
        if guide != "auto":
            raise ValueError(f'The guide {guide!r} cannot couple the groups. Use guide="auto".')
        return
    if model.hold_scale and model.rank != 0 and model.task_covariance is None:
        raise ValueError(
            "fit_vi cannot hold the size of a Σ whose shape it learns. Declare rank=0, or a "
            "task_covariance in place of hold_scale. fit_ep or fit_nuts can fit this model."
        )


def _collapse(problem: Problem, posterior: Posterior, guess: Guess) -> str | None:
    found, n_shrunk = fit_of(posterior), len(problem.layout.order)
    ratio = np.median(np.diag(found.estimates.noise) / np.diag(guess.noise))
    if problem.hierarchy.learns_noise and ratio < _LEAST_NOISE:
        return f"its noise variance is {ratio:.2g} of what EP finds"
    ours, theirs = (own[:, :n_shrunk] for own in (found.weights.mean, guess.weights))
    squares = [
        problem.data.fits(own, 0 * guess.weights[:, n_shrunk:]).squares() / np.diag(guess.noise)
        for own in (ours, theirs)
    ]
    if (
        squares[1].mean() > _CLEAR_SQUARES
        and (size := np.sqrt(squares[0].sum() / squares[1].sum())) < _LEAST_SIZE
    ):
        return f"its fitted values are {size:.2g} of EP's in size"
    return None


def fit_guide(
    problem: Problem, guide: str, guess: Guess, start: str, accelerate: bool, stopping: Stopping
) -> Posterior:
    """``"auto"`` keeps the higher ELBO of two. ``"groups"`` suits sparse weights, and ``"joint"``,
    which knows how correlated features trade an effect, suits dense ones.
    """
    if problem.hierarchy.background_variance is not None and problem.hierarchy.learns_tau:
        raise ValueError("With background_variance, fit_vi needs tau or task_covariance too.")
    starts = ("uniform", "ard") if start == "both" else (start,)
    part = _beyond_the_paper(problem)
    if guide in ("paper", "joint"):
        if part:
            raise ValueError(f'The guide {guide!r} cannot fit {part}. Use guide="groups".')
        posterior, _ = fit.run(problem, guide == "joint", starts, accelerate, stopping)
        assert posterior is not None
        if posterior.converged and (sign := _collapse(problem, posterior, guess)):
            warn(notice := f'The guide {guide!r} has collapsed: {sign}. Use guide="groups".')
            return with_notices(posterior, notice)
        return posterior
    by_group = groups.run(problem, guess, starts, stopping)
    if guide == "groups":
        return by_group
    if part:
        return with_notices(by_group, f'VI took the guide "groups", which alone can fit {part}.')
    try:
        joint, n_joint_sweeps = fit.run(
            problem, True, starts[:1], accelerate, stopping._replace(rival=by_group.elbo.max())
        )
    except (FloatingPointError, NotIntegrable):
        return with_notices(by_group, 'VI took the guide "groups", as "joint" has no finite ELBO.')
    if joint is not None and not _collapse(problem, joint, guess):
        better, notice = joint, 'VI took the guide "joint", whose ELBO is above that of "groups".'
    else:
        better, notice = by_group, 'VI took the guide "groups", as "joint" fits less well.'
    better = dataclasses.replace(better, n_iter=by_group.n_iter + n_joint_sweeps)
    return with_notices(better, notice)
