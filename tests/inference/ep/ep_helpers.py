"""Helpers for the tests of EP."""

from typing import NamedTuple

import numpy as np

from sbmtl import Model, priors
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.ep.fit import make_ep_problem
from sbmtl.inference.ep.iteration import Iterate, Iteration
from sbmtl.inference.ep.state import State
from sbmtl.inference.numerics.backend import NUMPY, map_arrays

DAMPING = 0.75


class Step(NamedTuple):
    """One iteration, with the state that it started from and its result."""

    iteration: Iteration
    state: State
    iterate: Iterate


def read_only(array):
    array = np.array(array)
    array.flags.writeable = False
    return array


def third_iteration(X, Y, **declaration):
    """Take three iterations, and give the last. Writing to the data or a state raises an error."""
    model = Model(priors.VarianceGamma(), **{"noise": "correlated"} | declaration)
    problem = make_ep_problem(model, read_source(model, X, Y))
    object.__setattr__(problem, "data", map_arrays(read_only, problem.data))
    iteration = Iteration.of(problem, NUMPY)
    next_state, _ = iteration.start(DAMPING)
    for _ in range(3):
        state = map_arrays(read_only, next_state)
        iterate = iteration.step(state, DAMPING)
        next_state = iterate.state
    return Step(iteration, state, iterate)


def given_each_grid_point(iterate, settings):
    """Give each rotated weight's prior variance u, tilted mean and variance: (points, P, D)."""
    c = iterate.tilted.cavity.precision[settings.pool_of_task]
    h = iterate.tilted.cavity.weighted_mean
    u = iterate.tilted.grid[:, None, None] * iterate.linear.tasks.variances[:, None]
    return u, h / (c + 1 / u), 1 / (c + 1 / u)


def contrast_of_near_copies(rng, n_rows, n_features):
    """Simulate two tasks that depend only on the difference of two nearly identical features."""
    X = rng.normal(size=(n_rows, n_features))
    X[:, 1] = X[:, 0] + 0.1 * X[:, 1]
    Y = 10 * (X[:, [0]] - X[:, [1]]) + 0.5 * rng.normal(size=(n_rows, 2))
    return X, Y
