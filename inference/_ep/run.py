"""Iterating EP to a fixed point, and restarting under a less sparse prior when there is none."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...models._model import Model
from .._data.batches import open_batches
from .._data.problem import Problem, make_problem
from .._data.regression import Data
from .._data.source import Source
from .._numerics.backend import Backend, to_host
from .._numerics.loop import Status, iterate
from . import tuning
from .cells import CellObservations
from .complete import CompleteObservations
from .iteration import Controls, Iterate, Iteration
from .observations import Observations
from .scale_prior import ScalePrior
from .state import Settings, State


class Result(NamedTuple):
    last: Iterate  # the steadiest, on the host
    settings: Settings
    scale_prior: ScalePrior
    converged: bool
    n_iter: int
    least_shape: float  # above zero after a restart that raised it


class _Progress(NamedTuple):
    state: State
    controls: Controls
    best: Iterate | None = None
    since_best: int = 0
    n_done: int = 0

    def after(self, latest: Iterate, may_lower_cap: bool) -> "_Progress":
        """Keep the steadiest iterate, and tread more carefully while there is no new one."""
        progress = self._replace(state=latest.state, n_done=self.n_done + 1)
        is_steadier = self.best is None or latest.change < self.best.change
        if np.isfinite(latest.change) and (is_steadier or self.n_done < tuning.FEWEST_ITERATIONS):
            return progress._replace(best=latest, since_best=0)
        controls = self.controls._replace(
            damping=min(self.controls.damping, tuning.STALLED_DAMPING)
        )
        if self.since_best >= tuning.STALLED_ITERATIONS and may_lower_cap:
            controls = controls._replace(cap=tuning.STALLED_SITE_CAP)
        return progress._replace(controls=controls, since_best=self.since_best + 1)


def make_ep_problem(model: Model, source: Source) -> Problem:
    """Sites are per weight, so EP needs copies of a column in one group, and groups orthogonal."""
    return make_problem(model, source, merge_above=tuning.COPY_CORRELATION, orthogonal_groups=True)


@dataclasses.dataclass(frozen=True)
class Runner:
    """EP on one problem, whose arrays go to the backend once. Vary it by ``replace``."""

    problem: Problem
    backend: Backend
    data: Data
    observations: Observations
    rank: int
    max_iter: int
    tol: float
    progress: bool

    @classmethod
    def of(
        cls, problem: Problem, backend: Backend, max_iter: int, tol: float, progress: bool
    ) -> "Runner":
        data = backend.put(problem.data)
        observations: Observations
        if problem.is_complete:
            observations = CompleteObservations(problem, backend, data)
        else:
            observations = CellObservations(problem, open_batches(problem, backend), data)
        return cls(
            problem=problem,
            backend=backend,
            data=data,
            observations=observations,
            rank=problem.hierarchy.rank,
            max_iter=max_iter,
            tol=tol,
            progress=progress,
        )

    @property
    def learns_covariance(self) -> bool:
        return self.rank > 0 and self.problem.n_tasks > 1

    def iteration(self, noise: str) -> Iteration:
        hierarchy, n_tasks = self.problem.hierarchy, self.problem.n_tasks
        settings = Settings(
            n_tasks=n_tasks,
            n_classes=min(self.rank + 1, n_tasks) if self.rank else n_tasks,
            noise=noise,
            learns_noise=hierarchy.learns_noise,
            learns_covariance=self.learns_covariance,
            tau=hierarchy.tau,
        )
        return Iteration(
            problem=self.problem,
            backend=self.backend,
            data=self.data,
            observations=self.observations,
            scale_prior=ScalePrior(self.problem),
            settings=settings,
        )

    def _verdict(self, changes: list[float]) -> Status | None:
        if not np.isfinite(changes[-1]):
            return Status.UNSTABLE
        judged = changes[tuning.FEWEST_ITERATIONS - 1 :]
        if judged and judged[-1] < self.tol:
            return Status.CONVERGED
        if judged and len(judged) - np.argmin(judged) > tuning.PATIENCE:
            return Status.UNSTABLE
        return None

    def _attempt(
        self, iteration: Iteration, start: _Progress, max_iter: int
    ) -> tuple[Iterate | None, Status, int]:
        may_lower_cap = bool(self.problem.hierarchy.likelihoods.has_noise.any())

        def step(progress: _Progress) -> tuple[_Progress, float]:
            try:
                latest = iteration.step(progress.state, progress.controls)
            except np.linalg.LinAlgError:  # NumPy's way of giving the NaN that JAX gives
                return progress, np.nan
            return progress.after(latest, may_lower_cap), latest.change

        outcome = iterate(step, start, self._verdict, max_iter, "EP" if self.progress else None)
        return outcome.state.best, outcome.status, len(outcome.history)

    def run(self, noise: str, start: State | None = None) -> Result:
        """Fit with this kind of noise, from the ridge start or from a given state."""
        iteration, results, n_iter = self.iteration(noise), [], 0
        prior = iteration.scale_prior
        for least_shape, damping in tuning.RESTARTS:
            state = iteration.start(damping) if start is None else self.backend.put(start)
            first = _Progress(state, Controls(damping, tuning.SITE_CAP, prior.bounds(least_shape)))
            best, status, count = self._attempt(iteration, first, self.max_iter - n_iter)
            n_iter += count
            if best is not None:
                result = Result(
                    last=to_host(best),
                    settings=iteration.settings,
                    scale_prior=prior,
                    converged=status == Status.CONVERGED,
                    n_iter=n_iter,
                    least_shape=least_shape if prior.roles.is_shape.any() else 0.0,
                )
                results.append(result)
            if status != Status.UNSTABLE or n_iter >= self.max_iter:
                break
        if not results:
            raise FloatingPointError(
                "EP produced no finite iterate. Check that fixed hyperparameters suit the scale of "
                "the data, or leave standardize=True."
            )
        return min(results, key=lambda result: result.last.change)._replace(n_iter=n_iter)
