"""Brief fits by EP, from which terms are chosen and other methods start."""

import dataclasses

import numpy as np

from ..models._model import Model, fixed_task_covariance
from ..models.priors import VarianceGamma
from .data.opening import Opened
from .data.problem import Problem, make_problem
from .data.source import source_of
from .data.term_priors import without_term_priors
from .ep import fit as ep
from .ep.result import to_fit
from .numerics.backend import NUMPY
from .posterior.building import intercepts_only
from .posterior.fit import Fit, InitialValues
from .status import Run

# These are enough to converge roughly, and so to notice a poor fixed point.
_MAX_ITERATIONS = 60
_TOLERANCE = 1e-2

# A preliminary fit takes these arguments from the declared model, and the defaults for the others.
_COLUMNS_AND_LIKELIHOODS = (
    "groups",
    "covariates",
    "likelihood",
    "smooth",
    "interactions",
    "dependence",
    "random_effects",
    "exposure",
)


def fit_by_ep(problem: Problem, max_iter: int, tol: float) -> Fit:
    """Run EP quietly on NumPy, with no selection and no diagnostics."""
    if not problem.n_tasks:
        return intercepts_only("ep", problem)
    return to_fit(*ep.run(problem, NUMPY, max_iter, tol, progress=False))


class PreliminaryFits:
    """Makes the fits from which a model's terms are chosen, and lists them for its status."""

    def __init__(self, declared: Model):
        arguments = {name: getattr(declared, name) for name in _COLUMNS_AND_LIKELIHOODS}
        self.model = Model(VarianceGamma(), **arguments)
        self.runs: list[Run] = []

    def fit(self, opened: Opened) -> tuple[Problem, Fit]:
        """Fit the quickest model that has the declared columns and likelihoods."""
        source = source_of(self.model, opened, checks_values=False)
        problem = ep.make_ep_problem(self.model, source)
        fit = fit_by_ep(problem, _MAX_ITERATIONS, _TOLERANCE)
        self.runs.append(Run("EP, to choose terms", fit.status.n_iter, fit.status.reason))
        return problem, fit


def initial_values(problem: Problem, *, orthogonal_groups: bool) -> tuple[InitialValues, Run]:
    """Fit a simpler model of the same data briefly, in the coordinates of this problem."""
    declared = without_term_priors(problem.declared)
    simpler_model = dataclasses.replace(
        declared,
        prior=VarianceGamma(),
        task_specific=False,
        noise_variance=None,
        annotations=None,
        background=False,
        background_variance=None,
        task_covariance=fixed_task_covariance(declared),
    )
    return values_by_ep(simpler_model, problem, orthogonal_groups=orthogonal_groups)


def values_by_ep(
    model: Model, problem: Problem, *, orthogonal_groups: bool
) -> tuple[InitialValues, Run]:
    """Fit a model to this problem's data briefly, in the coordinates of this problem."""
    restated = make_problem(
        model, problem.source, tie_duplicates=True, orthogonal_groups=orthogonal_groups
    )
    _, result = ep.run(restated, NUMPY, _MAX_ITERATIONS, _TOLERANCE, progress=False)

    last = result.iterate
    parameters = np.asarray(last.state.working.parameters)
    values = InitialValues(
        weights=np.hstack([last.linear.solution.mean, last.linear.intercepts.mean]),
        noise=np.asarray(last.noise),
        parameters=parameters.reshape(-1, restated.n_tasks),
        noise_loadings=np.asarray(last.state.working.loadings),
    )
    return values, Run("EP, for initial values", result.n_iter, result.reason)
