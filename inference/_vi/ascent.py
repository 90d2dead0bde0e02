"""Sweeps of the updates from a starting point, until the bound stops rising."""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array
from .._data.batches import Batches, open_batches
from .._data.problem import Problem
from .._data.regression import Data
from .._numerics.anderson import Memory
from .._numerics.backend import JAX
from .._numerics.loop import Outcome, Status, iterate
from .acceleration import anderson_guess, momentum_guess
from .bound import divergence, expected_log_likelihood
from .start import uniform_start
from .state import QTargets, Settings, State
from .updates import parameter_scores, sweep, update_targets

_ARD_SWEEPS = 100
_WINDOW = 10


def _sweep_and_divergence(
    state: State, data: Data, settings: Settings, under_ard: bool
) -> tuple[State, Array]:
    state = sweep(state, data, settings, under_ard)
    return state, divergence(state, settings)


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
        return _Run(run.state, run.bound, guess=run.state, uses_momentum=not run.uses_momentum)
    memory = None
    if run.uses_momentum:
        guess = momentum_guess(run.state, state, settings) if run.streak else state
    else:
        memory, guess = anderson_guess(run.memory, run.guess, state, settings)
    return run._replace(state=state, bound=bound, guess=guess, streak=run.streak + 1, memory=memory)


class Ascent:
    """VI on one problem, whose arrays go to JAX once."""

    def __init__(self, problem: Problem, is_joint: bool):
        hierarchy = problem.hierarchy
        self.problem, self.data = problem, JAX.put(problem.data)
        self.batches = None if problem.is_complete else open_batches(problem, JAX)
        self.settings = Settings(
            prior=hierarchy.prior,
            wishart=hierarchy.wishart if hierarchy.sizes_with_covariance else None,
            shapes=problem.layout.shapes,
            is_joint=is_joint,
            noise=hierarchy.noise,
            learns_noise=hierarchy.learns_noise,
            learns_tau=hierarchy.learns_tau,
        )

    def targets(self, weights: Array, offsets: Array, noise: Array, parameters: Array) -> QTargets:
        """q(Y) given the means of W and of the offsets."""
        data, likelihoods = self.problem.data, self.problem.hierarchy.likelihoods
        if self.batches is None:
            return QTargets(data.response, np.diag(data.target_products), entropy=np.zeros(()))
        return self.batches.sum(
            update_targets, weights, offsets, noise, parameters, likelihoods=likelihoods
        )

    def _next_parameters(self, batches: Batches, state: State) -> np.ndarray:
        """A Newton step, which each task keeps only if it raises the bound."""
        likelihoods, old = self.problem.hierarchy.likelihoods, np.asarray(state.parameters)
        given = parameter_scores, state.weights.mean, state.offsets.mean, state.noise
        before, sums = batches.sum(*given, old, likelihoods=likelihoods)
        new = likelihoods.parameter_step(old, sums, 1.0)
        return np.where(batches.sum(*given, new, likelihoods=likelihoods)[0] > before, new, old)

    def step(self, state: State, under_ard: bool = False) -> tuple[State, float]:
        """A sweep, then q(Y), and the bound after them."""
        compiled = JAX.compile(_sweep_and_divergence, "settings")
        state, kl = compiled(state, self.data, self.settings, under_ard)
        if self.batches is not None:
            if state.parameters.size:
                state = state._replace(
                    parameters=JAX.put(self._next_parameters(self.batches, state))
                )
            targets = self.targets(
                state.weights.mean, state.offsets.mean, state.noise, state.parameters
            )
            state = state._replace(targets=JAX.put(targets))
        return state, float(JAX.compile(expected_log_likelihood)(state, self.data)) - float(kl)

    def uniform_start(self) -> State:
        problem = self.problem
        weights = np.zeros((problem.n_tasks, len(problem.layout.order)))
        offsets = np.zeros(problem.data.response.of_offsets.shape)
        at_zero = JAX.put(
            (
                weights,
                offsets,
                np.diag(problem.initial_noise()),
                problem.hierarchy.likelihoods.parameters.centre,
            )
        )
        return JAX.put(uniform_start(problem, self.settings, self.targets(*at_zero)))

    def sparse_start(self, max_iter: int) -> State:
        """Sweeps under ARD, which find sparse optima that the uniform start slides past."""
        state = self.uniform_start()
        for _ in range(min(_ARD_SWEEPS, max_iter)):
            state, _ = self.step(state, under_ard=True)
        return state

    def ascend(
        self, start: State, accelerate: bool, max_iter: int, tol: float, label: str | None
    ) -> Outcome[State]:
        """Sweep until the bound rises by less than ``tol`` per sweep, per target and weight."""
        problem = self.problem
        least_rise = (
            _WINDOW * tol * problem.n_tasks * (problem.data.total + len(problem.layout.order))
        )

        def step(run: _Run) -> tuple[_Run, float]:
            state, bound = self.step(run.guess)
            if accelerate and run.bound > -np.inf:
                run = _accelerated(run, state, bound, self.settings)
            else:
                run = _Run(state, bound, guess=state)
            return run, run.bound

        def verdict(bounds: list[float]) -> Status | None:
            if not np.isfinite(bounds[-1]):
                return Status.UNSTABLE
            if len(bounds) > _WINDOW and bounds[-1] - bounds[-1 - _WINDOW] < least_rise:
                return Status.CONVERGED
            return None

        run, bounds, status = iterate(step, _Run(start, -np.inf, start), verdict, max_iter, label)
        return Outcome(run.state, bounds, status)
