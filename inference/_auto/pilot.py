"""A first fit by EP, from which terms are learnt."""

from ...models._model import Model
from ...models.priors import VarianceGamma
from .._data.opening import Opened
from .._data.problem import Problem
from .._data.source import source_of
from .._ep import fit as ep
from .._ep.result import to_posterior
from .._numerics.backend import NUMPY
from .._posterior import fit_of
from .._results.building import intercepts_only
from .._results.fit import Fit

_ITERATIONS, _TOLERANCE = 60, 1e-2


def pilot_fit(declared: Model, opened: Opened) -> tuple[Problem, Fit]:
    """Of the quickest model that has the declared columns and likelihoods."""
    kept = "groups", "covariates", "likelihood", "smooth", "random_effects", "exposure"
    model = Model(VarianceGamma(), **{name: getattr(declared, name) for name in kept})
    problem = ep.make_ep_problem(model, source_of(model, opened, warns=False))
    if not problem.n_tasks:
        return problem, intercepts_only(problem, None)
    return problem, fit_of(to_posterior(*ep.run(problem, NUMPY, _ITERATIONS, _TOLERANCE, False)))
