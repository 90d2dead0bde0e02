"""This module learns the covariance Ω_i within each group, under a graphical lasso.

EP absorbs a known Ω_i into the features, so Ω_i cannot change during a run. It moves between runs
instead, by one penalised step each time.
"""

import dataclasses

import numpy as np

from ...models._layout import Label, Layout
from ..conditionals.graphical_lasso import update_correlations
from ..numerics.linalg import blocks_of
from ..status import Reason
from . import tuning
from .fit import Result, choose_backend, make_ep_problem, run
from .iteration import Iterate, Iteration

# The groups' matrices, as one (groups, size, size) array for each batch of groups of one size.
type _Matrices = list[np.ndarray]


def _scatters(iteration: Iteration, iterate: Iterate, covariances: _Matrices) -> _Matrices:
    """Give each group's ⟨wwᵀ/u⟩, averaged over the rotated tasks, where u = v·e_k.

    The weights are w = Mz, where the internal weights z are N(hs, s) given v. So the result is

        Ω + M ⟨(hs)(hs)ᵀ/u − diag(sc)⟩ Mᵀ
    """
    layout = iteration.problem.layout
    settings = iteration.settings
    tilted = iterate.tilted
    c = tilted.cavity.precision[settings.pool_of_task]
    h = tilted.cavity.weighted_mean
    task_variances = iterate.linear.tasks.variances[:, None]
    maps = blocks_of(iteration.problem.within_groups, layout.shapes)
    batches = list(zip(maps, layout.column_slices, layout.shapes, strict=True))

    scatters = list(covariances)
    for v, probability in zip(tilted.grid, tilted.probabilities[1:], strict=True):
        u = v * task_variances
        s = 1 / (1 / u + c)
        weighted_means = h * s * np.sqrt(probability / u)
        determined = probability * (s * c).sum(0)
        for batch, (to_weights, columns, shape) in enumerate(batches):
            means = to_weights @ weighted_means[:, columns].T.reshape(*shape, -1)
            determined_by_group = determined[columns].reshape(shape)[:, None]
            variance_lost = (to_weights * determined_by_group) @ to_weights.mT
            change = (means @ means.mT - variance_lost) / settings.n_tasks
            scatters[batch] = scatters[batch] + change
    return scatters


def _by_group_name(layout: Layout, covariances: _Matrices) -> dict[Label, np.ndarray]:
    """Give the matrices of the groups with several features, as a model would declare them."""
    by_name = {}
    for groups, matrices in zip(layout.groups_by_size, covariances, strict=True):
        for group, matrix in zip(groups, matrices, strict=True):
            if len(matrix) > 1:
                by_name[layout.names[group]] = (matrix + matrix.T) / 2
    return by_name


def run_with_lasso(
    iteration: Iteration, result: Result, max_iter: int, tol: float, backend_name: str
) -> tuple[Iteration, Result]:
    """Go on from a fit with Ω_i = I, and alternate penalised steps with runs until Ω_i settles."""
    first_problem = iteration.problem
    layout = first_problem.layout
    penalty = first_problem.hierarchy.group_penalty
    assert penalty is not None
    covariances = [np.tile(np.eye(size), (n_groups, 1, 1)) for n_groups, size in layout.shapes]
    ramp = iter(tuning.LASSO_RAMP)

    while result.n_iter < max_iter:
        strength = next(ramp, 1.0)
        scatters = _scatters(iteration, result.iterate, covariances)
        updated = [
            update_correlations(covariance, scatter, first_problem.n_tasks, strength * penalty)
            for covariance, scatter in zip(covariances, scatters, strict=True)
        ]
        change = max(np.abs(old - new).max() for old, new in zip(covariances, updated, strict=True))
        if strength == 1 and change < tuning.LOOSE_TOLERANCE_FACTOR * tol:
            return iteration, result
        covariances = updated

        known = _by_group_name(layout, covariances)
        model = dataclasses.replace(first_problem.declared, group_covariance=known)
        problem = make_ep_problem(model, first_problem.source).with_priors_of(first_problem.data)
        backend = choose_backend(backend_name, problem)
        earlier_runs = result.runs
        iteration, result = run(problem, backend, max_iter - result.n_iter, tol, progress=False)
        result = result._replace(runs=earlier_runs + result.runs)
    return iteration, result._replace(reason=Reason.OUT_OF_ITERATIONS)
