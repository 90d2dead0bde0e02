"""VI under a prior that couples the groups, which has no coordinate updates.

W and Z are integrated out, and so are exact given the rest. All else is independent normals on its
unconstrained scale, fitted by stochastic gradients.
"""

import dataclasses

import jax
import numpy as np
from numpyro.infer import SVI, Trace_ELBO, init_to_feasible
from numpyro.infer.autoguide import AutoNormal
from numpyro.optim import ClippedAdam

from ..data.problem import Problem
from ..numerics.backend import JAX
from ..posterior.building import MethodResult
from ..posterior.programs import fit_of_draws, program_of
from ..posterior.weights import shape_of_draws
from ..refusals import Options
from ..status import Reason, Run, Status

_FIRST_STEP, _LAST_STEP, _PARTICLES = 0.05, 0.002, 4
_WINDOWS = 10
"""The ELBO is averaged over so many parts of the run, of which the last two must agree."""


def _status(elbos: np.ndarray) -> Status:
    """Judge the estimates of the ELBO, (windows, steps), by whether the last two windows agree."""
    rises = elbos[-1] - elbos[-2]
    has_converged = abs(rises.mean()) < 0.1 + 4 * rises.std() / np.sqrt(rises.size)
    reason = Reason.CONVERGED if has_converged else Reason.OUT_OF_ITERATIONS
    message = f"VI did not converge in {elbos.size} steps. Raise max_iter."
    runs = (Run("VI by stochastic gradients", elbos.size, reason),)
    return Status.of_runs(reason, runs, None if has_converged else message)


def run(problem: Problem, start: None, options: Options) -> MethodResult:
    n_steps = max(options["max_iter"] // _WINDOWS, 2) * _WINDOWS
    shape = shape_of_draws(np.zeros((problem.n_tasks, len(problem.layout.group_of_column))), None)
    with JAX.running(problem.n_axes):
        keys, program = jax.random.split(jax.random.key(0), 3), program_of(problem, True)
        guide = AutoNormal(program, init_loc_fn=init_to_feasible)
        optimizer = ClippedAdam(lambda i: _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** (i / n_steps))
        svi = SVI(program, guide, optimizer, Trace_ELBO(_PARTICLES, vectorize_particles=False))

        def optimize(keys: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
            state, losses = jax.lax.scan(
                lambda state, _: svi.stable_update(state), svi.init(keys[0]), length=n_steps
            )
            return losses, guide.sample_posterior(
                keys[1], svi.get_params(state), sample_shape=shape[:2]
            )

        losses, draws = JAX.run_once(optimize, keys, is_brief=True)
        sites = {name: np.array(values) for name, values in draws.items()}
        elbos = -np.asarray(losses).reshape(_WINDOWS, -1)
        fit = fit_of_draws(
            "vi",
            problem,
            sites,
            keys[2],
            is_collapsed=True,
            statistics={},
            judge=lambda weights: _status(elbos),
        )
    return MethodResult(problem, dataclasses.replace(fit, elbo=elbos.mean(1)))
