"""Sweeps of the updates from a starting point, until the bound stops rising."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ...models._numpyro.gig import is_zero
from ...models._search_space import start_at_variance
from ...models.priors import ARD
from .._data.batches import sum_over_rows
from .._data.problem import Data, Problem, Targets
from .._numerics.anderson import Memory
from .._numerics.loop import Outcome, Status, iterate
from . import updates
from .acceleration import anderson_guess, momentum_guess
from .bound import lower_bound
from .factors import QGamma, QLatent, QLoadings, QOmega, Settings, State

_ARD_STEPS = 100
_WINDOW = 10


def make_settings(problem: Problem, is_joint: bool) -> Settings:
    model, shapes = problem.model, problem.layout.shapes
    learns_noise = model.noise_variance is None and not problem.data.is_probit.all()
    return Settings(
        model.prior,
        model.group_covariance if any(model._has_omega(size) for _, size in shapes) else None,
        shapes,
        is_joint,
        model.tau is None and model.task_covariance is None,
        model.noise if learns_noise else None,
    )


@functools.partial(jax.jit, static_argnames="settings")
def _before_rows(state: State, data: Data, settings: Settings) -> State:
    if settings.is_joint:
        state = updates.update_weights_and_latent(state, data, settings)
    else:
        state = updates.update_latent(updates.update_weights(state, data, settings), data, settings)
    return updates.update_noise(updates.update_offsets(state, data, settings), data, settings)


@functools.partial(jax.jit, static_argnames="settings")
def _after_rows(state: State, data: Data, settings: Settings, as_ard: bool) -> tuple[State, Array]:
    state = updates.update_loadings(state, data, settings)
    state = updates.update_tau(state, data, settings)
    state = updates.update_gamma(state, data, settings, as_ard)
    state = updates.update_mixing_prior(state, data, settings)
    state = updates.update_omega(state, data, settings)
    state = updates.update_wishart_prior(state, data, settings)
    return state, lower_bound(state, data, settings)


def expected_targets(
    problem: Problem, data: Data, weights: Any, offsets: Any, noise: Any
) -> Targets:
    """The pass over rows; complete Gaussian targets need none."""
    if problem.blocks is None:
        return data.targets
    arrays = weights, offsets, noise, data.is_probit
    return sum_over_rows(
        problem.blocks, updates.update_targets, *arrays, is_wide=data.design.is_wide
    )


def _without_weights(state: State) -> State:
    """A sweep rebuilds these factors before it reads them."""
    unread: Any = None
    latent = QLatent(state.latent.mean, None, None, None)
    return state._replace(weights=unread, offsets=unread, latent=latent)


def sweep(
    state: State, problem: Problem, data: Data, settings: Settings, as_ard: bool = False
) -> tuple[State, float]:
    """Every update once, and the bound after them."""
    # Each half is told only what it reads, so that variants share its compilation.
    state = _before_rows(
        _without_weights(state), data, settings._replace(prior=ARD(), wishart=None)
    )
    targets = expected_targets(problem, data, state.weights.mean, state.offsets.mean, state.noise)
    settings = settings._replace(is_joint=False, noise=None)
    state, bound = _after_rows(state._replace(targets=targets), data, settings, as_ard)
    return state, float(bound)


def _initial_loadings(problem: Problem, targets: Targets, tau: float) -> QLoadings:
    """V = 0 is a fixed point, so V starts along the leading singular vectors of C."""
    design, rank = problem.data.design, problem.model._rank(problem.n_tasks)
    cross = design.cross(np.asarray(targets.response))
    values, vectors = np.linalg.eigh(cross @ cross.T)
    shares = np.maximum(values[::-1][:rank], 0) / max(values.sum(), 1e-300)
    mean = vectors[:, ::-1][:, :rank] * np.sqrt(tau * problem.n_tasks * shares)
    return QLoadings(mean, tau * np.eye(rank) / (cross.shape[1] + problem.n_tasks))


def initial_state(problem: Problem, data: Data, settings: Settings) -> State:
    """The uniform start: all groups alike, explaining half of the variance between them."""
    model, n_tasks, sizes = problem.model, problem.n_tasks, settings.sizes
    noise = np.where(problem.data.is_probit, 1.0, problem.data.target_variance / 2)
    if model.noise_variance is not None:
        noise = np.diag(model._fixed_noise(n_tasks))
    zeros = np.zeros((n_tasks, sizes.sum())), np.zeros(problem.data.targets.offset_response.shape)
    targets = expected_targets(problem, data, *zeros, noise)

    shape = np.eye(n_tasks) if model.task_covariance is None else model.task_covariance
    tau = 0.5 if settings.learns_tau else model.tau or 1.0
    loadings = _initial_loadings(problem, targets, tau)
    task_variance = (tau * np.trace(shape) + (loadings.mean**2).sum()) / n_tasks
    variance = problem.weight_variance / task_variance
    prior = start_at_variance(model.prior, n_tasks, variance)
    has_chi = not is_zero(model.prior._fixed_at(prior).gig(n_tasks, sizes)[1])
    ones = np.ones(len(sizes))
    omegas = tuple(
        QOmega(np.array(size + 2.0), np.sqrt(size + 2) * np.tile(np.eye(size), (count, 1, 1)))
        if model._has_omega(size)
        else None
        for count, size in settings.shapes
    )
    start: dict[str, Any] = {
        "weights": None,
        "latent": QLatent(np.zeros((loadings.mean.shape[1], sizes.sum())), None, None, None),
        "loadings": loadings,
        "offsets": None,
        "gamma": QGamma(2 * ones, 0 * ones if has_chi else None, 4 * variance * ones),
        "omegas": omegas,
        "targets": targets,
        "noise": noise,
        "tau": np.array(tau),
        "prior": prior,
        "wishart": settings.wishart._free_start() if settings.wishart else np.zeros(0),
        "residual_shape": shape,
        "residual_precision": np.linalg.inv(shape),
    }
    return jax.device_put(State(**start))


def sparse_start(
    state: State, problem: Problem, data: Data, settings: Settings, limit: int
) -> State:
    """Sweeps under ARD, which find sparse optima that the uniform start slides past."""
    for _ in range(min(_ARD_STEPS, limit)):
        state, _ = sweep(state, problem, data, settings, as_ard=True)
    return state


class _Run(NamedTuple):
    state: State  # the last accepted sweep
    bound: float
    guess: State  # where the next sweep starts
    streak: int = 0  # accepted sweeps since the last refusal
    memory: Memory | None = None
    uses_momentum: bool = False


def _accelerated(run: _Run, state: State, bound: float, settings: Settings) -> _Run:
    """Keep a sweep from a guess only if the bound rose, and guess again.

    Anderson's guess is best near an optimum, and momentum along a slow drift, so a refusal of
    one hands over to the other.
    """
    if run.streak > 1 and not run.bound <= bound < np.inf:
        return _Run(run.state, run.bound, run.state, 0, None, not run.uses_momentum)
    new, memory = _without_weights(state), None
    if run.uses_momentum:
        guess = momentum_guess(_without_weights(run.state), new, settings) if run.streak else new
    else:
        memory, guess = anderson_guess(run.memory, _without_weights(run.guess), new, settings)
    return _Run(state, bound, guess, run.streak + 1, memory, run.uses_momentum)


def ascend(
    state: State,
    problem: Problem,
    data: Data,
    settings: Settings,
    *,
    accelerate: bool,
    max_iter: int,
    tol: float,
    label: str | None,
) -> Outcome[State]:
    """Sweep until the bound rises by less than ``tol`` per sweep, per target cell and weight."""
    n_cells = problem.n_tasks * (problem.data.total_weight + len(problem.layout.order))

    def step(run: _Run) -> tuple[_Run, float]:
        state, bound = sweep(run.guess, problem, data, settings)
        if accelerate and run.bound > -np.inf:
            run = _accelerated(run, state, bound, settings)
        else:
            run = _Run(state, bound, state)
        return run, run.bound

    def verdict(bounds: list[float]) -> Status | None:
        if not np.isfinite(bounds[-1]):
            return Status.UNSTABLE
        if len(bounds) > _WINDOW and bounds[-1] - bounds[-1 - _WINDOW] < _WINDOW * tol * n_cells:
            return Status.CONVERGED
        return None

    run, bounds, status = iterate(step, _Run(state, -np.inf, state), verdict, max_iter, label)
    return Outcome(run.state, bounds, status)
