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
from ..posterior.programs import fit_of_draws, program_of
from ..posterior.weights import shape_of_draws
from ..public import Posterior

_FIRST_STEP, _LAST_STEP, _PARTICLES = 0.05, 0.002, 4
_WINDOWS = 10
"""The ELBO is averaged over so many parts of the run, of which the last two must agree."""


def run(problem: Problem, n_steps: int) -> Posterior:
    if not problem.is_complete:
        raise ValueError(
            "Under a prior that couples the groups, fit_vi needs Gaussian targets with none "
            "missing. fit_nuts can fit these data."
        )
    n_steps = max(n_steps // _WINDOWS, 2) * _WINDOWS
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
        fit = fit_of_draws(problem, sites, keys[2], is_collapsed=True, statistics={})[0]
    bounds = -np.asarray(losses).reshape(_WINDOWS, -1)
    rises, notices = bounds[-1] - bounds[-2], list(problem.notices)
    notices.append("The prior couples the groups, so VI took stochastic gradients.")
    if not (converged := bool(abs(rises.mean()) < 0.1 + 4 * rises.std() / np.sqrt(rises.size))):
        notices.append(f"VI did not converge in {n_steps} steps. Raise max_iter.")
    fit = dataclasses.replace(fit, elbo=bounds.mean(1))
    return Posterior("vi", problem.declared, converged, n_steps, tuple(notices), fit)
