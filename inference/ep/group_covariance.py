"""A graphical lasso on each Ω_i. EP's features absorb Ω_i, so it moves between runs."""

import dataclasses

import numpy as np

from ...models._layout import Label
from ..conditionals.graphical_lasso import update_correlations
from ..numerics.linalg import blocks_of
from ..status import Reason
from . import tuning
from .fit import Result, choose_backend, make_ep_problem, run
from .iteration import Iteration


def _scatters(iteration: Iteration, result: Result, old: list[np.ndarray]) -> list[np.ndarray]:
    """The mean over the rotated tasks of ⟨wwᵀ/u⟩, by bucket, for the prior variance u = v·e_k.

    With w = Mz for internal weights z ~ N(hs, s), it is Ω + M⟨(hs)(hs)ᵀ/u − diag(sc)⟩Mᵀ.
    """
    layout, tilted, k = iteration.problem.layout, result.last.tilted, iteration.settings
    (c, h), e = tilted.cavity, result.last.linear.tasks.variances[:, None]
    within = iteration.problem.within_groups
    maps, c, scatters = blocks_of(within, layout.shapes), c[k.class_of_task], list(old)
    for v, probability in zip(tilted.grid, tilted.probabilities[1:], strict=True):
        s = 1 / (1 / (v * e) + c)
        means, left = h * s * np.sqrt(probability / (v * e)), probability * (s * c).sum(0)
        for b, (columns, shape) in enumerate(zip(layout.column_slices, layout.shapes, strict=True)):
            mapped = maps[b] @ means[:, columns].T.reshape(*shape, -1)
            lost = maps[b] * left[columns].reshape(shape)[:, None] @ maps[b].mT
            scatters[b] = scatters[b] + (mapped @ mapped.mT - lost) / k.n_tasks
    return scatters


def run_with_lasso(
    first: Iteration, result: Result, max_iter: int, tol: float, backend: str
) -> tuple[Iteration, Result]:
    """After a first run with Ω_i = I, take penalised steps, with a run after each."""
    iteration, layout, penalty = first, first.problem.layout, first.problem.hierarchy.group_penalty
    assert penalty is not None
    old = [np.tile(np.eye(size), (count, 1, 1)) for count, size in layout.shapes]
    ramp = list(tuning.LASSO_RAMP)
    while result.n_iter < max_iter:
        strength = ramp.pop(0) if ramp else 1.0
        pairs = zip(old, _scatters(iteration, result, old), strict=True)
        new = [
            update_correlations(*pair, first.settings.n_tasks, strength * penalty) for pair in pairs
        ]
        moves = (np.abs(a - b).max() for a, b in zip(old, new, strict=True))
        if max(moves) < tuning.LOOSER * tol and strength == 1:
            return iteration, result
        known: dict[Label, np.ndarray] = {
            layout.names[i]: (matrix + matrix.T) / 2
            for groups, matrices in zip(layout.buckets, new, strict=True)
            for i, matrix in zip(groups, matrices, strict=True)
            if len(matrix) > 1
        }
        model = dataclasses.replace(first.problem.declared, group_covariance=known)
        problem = make_ep_problem(model, first.problem.source)
        earlier_runs, n_left = result.runs, max_iter - result.n_iter
        iteration, result = run(
            problem, choose_backend(backend, problem), n_left, tol, progress=False
        )
        result = result._replace(runs=earlier_runs + result.runs)
        old = new
    return iteration, result._replace(reason=Reason.OUT_OF_ITERATIONS)
