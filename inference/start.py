"""Brief fits by EP: to learn terms from, to start another method, and for a transfer's signals."""

import dataclasses

import numpy as np

from ..models._model import Model, fixed_task_covariance
from ..models.priors import VarianceGamma
from .data.opening import Opened, open_rows
from .data.problem import Problem, make_problem
from .data.source import source_of
from .data.term_priors import without_term_priors
from .ep import fit as ep
from .ep.result import to_posterior
from .numerics.backend import NUMPY
from .posterior.fit import Fit, Guess
from .public import Posterior, fit_of, nothing_to_fit
from .selection.select import with_signals

_ITERATIONS, _TOLERANCE = 60, 1e-2
"""Enough to converge roughly, and so to notice a poor fixed point."""


def _posterior(problem: Problem, max_iter: int, tol: float) -> Posterior:
    if not problem.n_tasks:
        return nothing_to_fit("ep", problem)
    return to_posterior(*ep.run(problem, NUMPY, max_iter, tol, progress=False))


def pilot_fit(declared: Model, opened: Opened) -> tuple[Problem, Fit]:
    """Of the quickest model that has the declared columns and likelihoods."""
    kept = "groups", "covariates", "likelihood", "smooth", "random_effects", "exposure"
    model = Model(VarianceGamma(), **{name: getattr(declared, name) for name in kept})
    problem = ep.make_ep_problem(model, source_of(model, opened, warns=False))
    return problem, fit_of(_posterior(problem, _ITERATIONS, _TOLERANCE))


def first_guess(problem: Problem, orthogonal_groups: bool) -> Guess:
    """It is only a start, so it takes the quickest model."""
    declared = without_term_priors(problem.declared)
    model = dataclasses.replace(
        declared,
        prior=VarianceGamma(),
        task_specific=False,
        noise_variance=None,
        annotations=None,
        background=False,
        background_variance=None,
        task_covariance=fixed_task_covariance(declared),
    )
    own = make_problem(
        model, problem.source, tie_duplicates=True, orthogonal_groups=orthogonal_groups
    )
    last = ep.run(own, NUMPY, _ITERATIONS, _TOLERANCE, progress=False)[1].last
    weights = np.hstack([last.linear.solution.mean, last.linear.intercepts.mean])
    learnt = np.asarray(last.state.pseudo_data.parameters)
    return Guess(weights, np.asarray(last.noise), learnt.reshape(-1, own.n_tasks))


def search_new_rows(model: Model, X: np.ndarray, Y: np.ndarray) -> Fit:
    """The signals of a transfer. EP only starts the single effects, so it need not converge."""
    problem = ep.make_ep_problem(model, source_of(model, open_rows(model, X, Y, None, False)))
    posterior = _posterior(problem, ep.MAX_ITER, ep.TOL)
    return fit_of(with_signals(problem, posterior) if problem.n_tasks else posterior)
