"""This module has VI for a prior that couples the groups, which has no coordinate updates.

W and Z are integrated out, and so are exact given the other variables. The guide makes each of
those an independent normal on its unconstrained scale, and is fitted by stochastic gradients.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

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

# The step size falls geometrically from the first of these to the second, so that the noise of the
# gradients dies away.
_FIRST_STEP_SIZE = 0.05
_LAST_STEP_SIZE = 0.002
# Each gradient is averaged over this many draws from the guide.
_N_PARTICLES = 4

# The noisy estimates of the ELBO are averaged over this many equal windows of the run.
_N_WINDOWS = 10
# A window needs this many steps for its mean to have a standard error.
_MIN_STEPS_PER_WINDOW = 2
# The run has converged if the means of its last two windows differ by less than this amount...
_ELBO_TOLERANCE = 0.1
# ...plus this many standard errors.
_N_STANDARD_ERRORS = 4


def _status(elbos: np.ndarray) -> Status:
    """Judge the estimates of the ELBO, (windows, steps), by whether the last two windows agree."""
    rises = elbos[-1] - elbos[-2]
    standard_error = rises.std() / np.sqrt(rises.size)
    if abs(rises.mean()) < _ELBO_TOLERANCE + _N_STANDARD_ERRORS * standard_error:
        reason = Reason.CONVERGED
        message = None
    else:
        reason = Reason.OUT_OF_ITERATIONS
        message = f"VI did not converge in {elbos.size} steps. Raise max_iter."
    runs = (Run("VI by stochastic gradients", elbos.size, reason),)
    return Status.of_runs(reason, runs, message)


def _fit_and_draw(
    program: Callable[[], object], n_steps: int, sample_shape: tuple[int, ...], keys: jax.Array
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Fit the guide with the first of two keys, and draw from it with the second.

    Return the estimate of the ELBO at each step, and the draws of each site.
    """

    def step_size(step: Any) -> Any:
        return _FIRST_STEP_SIZE * (_LAST_STEP_SIZE / _FIRST_STEP_SIZE) ** (step / n_steps)

    guide = AutoNormal(program, init_loc_fn=init_to_feasible)
    loss = Trace_ELBO(num_particles=_N_PARTICLES, vectorize_particles=False)
    svi = SVI(program, guide, ClippedAdam(step_size), loss)

    def optimize(keys: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        first_state = svi.init(keys[0])
        last_state, losses = jax.lax.scan(
            lambda state, _: svi.stable_update(state), first_state, length=n_steps
        )
        parameters = svi.get_params(last_state)
        return losses, guide.sample_posterior(keys[1], parameters, sample_shape=sample_shape)

    losses, draws = JAX.run_once(optimize, keys, is_brief=True)
    return -np.asarray(losses), {name: np.array(values) for name, values in draws.items()}


def run(problem: Problem, start: None, options: Options) -> MethodResult:
    """Fit the guide for the pipeline, and summarise it by draws, as if it were a sampler."""
    steps_per_window = max(options["max_iter"] // _N_WINDOWS, _MIN_STEPS_PER_WINDOW)
    n_features = len(problem.layout.group_of_column)
    chains_and_draws = shape_of_draws(np.zeros((problem.n_tasks, n_features)), None)[:2]

    with JAX.running(problem.n_components):
        keys = jax.random.split(jax.random.key(0), 3)
        program = program_of(problem, is_collapsed=True)
        elbos, sites = _fit_and_draw(
            program, steps_per_window * _N_WINDOWS, chains_and_draws, keys[:2]
        )
        elbos_by_window = elbos.reshape(_N_WINDOWS, steps_per_window)
        fit = fit_of_draws(
            "vi",
            problem,
            sites,
            keys[2],
            is_collapsed=True,
            statistics={},
            judge=lambda weights: _status(elbos_by_window),
        )
    return MethodResult(problem, dataclasses.replace(fit, elbo=elbos_by_window.mean(1)))
