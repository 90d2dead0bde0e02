"""Iterating EP to a fixed point, and what is tried when there is none."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...models._arrays import Scalar
from ...models._model import Model
from .._data.batches import open_batches
from .._data.problem import Problem, make_problem
from .._data.regression import Data
from .._data.source import Source
from .._numerics.backend import NUMPY, Backend, to_host
from .._numerics.design import Spectrum
from .._numerics.loop import Outcome, Status, iterate
from . import tuning
from .averaging import average, half_length
from .cells import CellObservations
from .complete import CompleteObservations
from .correlated import CorrelatedObservations
from .iteration import Controls, Iterate, Iteration, Shortcuts
from .marginals import Marginals
from .noise import Residuals
from .one_task import Slab, rare_labels
from .scale_prior import ScalePrior
from .shortcuts import allowed_shortcuts, held_spectrum, lightened
from .state import Settings, State


class Result(NamedTuple):
    last: Iterate  # the steadiest, on the host
    settings: Settings
    scale_prior: ScalePrior
    converged: bool
    n_iter: int
    least_shape: float  # above zero after a restart that raised it
    controls: Controls  # as they ended
    was_stuck: bool = False
    averaged: Marginals | None = None  # if the iterates circle; ``last`` then has their means


class _Progress(NamedTuple):
    state: State
    controls: Controls
    latest: Iterate | None = None
    best: Iterate | None = None
    since_best: int = 0
    n_done: int = 0
    spectrum: Spectrum | None = None  # the latest, if the sites have kept their scale

    @property
    def has_travelled(self) -> bool:
        """Whether the hyperparameters have gone far since the steadiest iterate."""
        assert self.best is not None
        moves = np.abs(self.state.search.point - self.best.state.search.point)
        return bool((moves > tuning.TRAVEL).any())

    def after(self, latest: Iterate, may_lower_cap: bool) -> "_Progress":
        """Keep the steadiest iterate, and tread more carefully while there is no new one."""
        spectrum, latest = held_spectrum(latest), lightened(latest)
        progress = self._replace(
            state=latest.state, latest=latest, n_done=self.n_done + 1, spectrum=spectrum
        )
        is_steadier = self.best is None or latest.change < self.best.change
        if np.isfinite(latest.change) and (is_steadier or self.n_done < tuning.FEWEST_ITERATIONS):
            controls = self.controls._replace(growth=tuning.ONE_TASK_GROWTH)
            return progress._replace(best=latest, since_best=0, controls=controls)
        controls = self.controls._replace(
            damping=min(self.controls.damping, tuning.STALLED_DAMPING), growth=tuning.STALLED_GROWTH
        )
        if self.since_best >= tuning.STALLED_ITERATIONS and may_lower_cap:
            controls = controls._replace(cap=tuning.STALLED_SITE_CAP)
        return progress._replace(controls=controls, since_best=self.since_best + 1)


def _has_diverged(change: float, least: float, n_alone: float) -> bool:
    """With many one-task effects a burst counts too: the fit may come back from it, but with huge
    weights that cancel and never shrink.
    """
    is_burst = change > max(tuning.BURST, tuning.BURST_GROWTH * least)
    return not change < tuning.DIVERGED or (is_burst and n_alone > tuning.BURST_EFFECTS)


def _has_stalled(changes: list[float]) -> bool:
    """Whether the latest changes are hardly smaller than an earlier one.

    Among changes that jump about, only a much smaller one is a sign of progress.
    """
    earlier, recent = changes[: -tuning.PATIENCE], np.array(changes[-tuning.PATIENCE :])
    if not earlier:
        return False
    jumps = np.mean(recent[1:] > tuning.JUMP * recent[:-1]) > tuning.JUMPING_SHARE
    return bool(
        recent.min() >= (tuning.JUMPING_PROGRESS if jumps else tuning.PROGRESS) * min(earlier)
    )


def make_ep_problem(model: Model, source: Source) -> Problem:
    """Sites are per weight, so EP needs copies of a column tied, and groups orthogonal."""
    return make_problem(
        model,
        source,
        tie_above=tuning.COPY_CORRELATION,
        orthogonal_groups=True,
        backend=source.backend,
    )


@dataclasses.dataclass(frozen=True)
class Runner:
    """EP on one problem, whose arrays go to the backend once. Vary it by ``replace``."""

    problem: Problem
    backend: Backend
    data: Data
    observations: CompleteObservations | CellObservations
    max_iter: int
    tol: float
    progress: bool

    @classmethod
    def of(
        cls, problem: Problem, backend: Backend, max_iter: int, tol: float, progress: bool
    ) -> "Runner":
        data = backend.put(problem.data)
        observations: CompleteObservations | CellObservations
        if problem.is_complete:
            observations = CompleteObservations(problem, backend, data)
        else:
            observations = CellObservations(problem, open_batches(problem, backend), data)
        return cls(
            problem=problem,
            backend=backend,
            data=data,
            observations=observations,
            max_iter=max_iter,
            tol=tol,
            progress=progress,
        )

    @functools.cached_property
    def correlated(self) -> CompleteObservations | CorrelatedObservations:
        """The observations that can have a full Ψ."""
        if isinstance(self.observations, CompleteObservations):
            return self.observations
        cells = self.observations
        on_host = open_batches(self.problem, NUMPY) if self.backend.is_compiled else cells.batches
        return CorrelatedObservations(cells, on_host)

    def residuals(self, result: Result) -> Residuals:
        return self.correlated.residuals(result.last.linear, np.asarray(result.last.noise))

    def iteration(self, noise: str) -> Iteration:
        hierarchy, n_tasks = self.problem.hierarchy, self.problem.n_tasks
        has_slab = hierarchy.has_one_task_effects and not rare_labels(self.problem).all()
        settings = Settings(
            n_tasks=n_tasks,
            n_classes=min(hierarchy.rank + 1, n_tasks) if hierarchy.rank else n_tasks,
            noise=noise,
            learns_noise=hierarchy.learns_noise,
            learns_covariance=hierarchy.rank > 0 and n_tasks > 1,
            tau=hierarchy.tau,
            shapes=self.problem.layout.shapes,
        )
        return Iteration(
            problem=self.problem,
            backend=self.backend,
            data=self.data,
            observations=self.correlated if noise == "correlated" else self.observations,
            scale_prior=ScalePrior(self.problem),
            slab=Slab(self.problem) if has_slab else None,
            settings=settings,
        )

    def _verdict(self, changes: list[float]) -> Status | None:
        if not np.isfinite(changes[-1]):
            return Status.UNSTABLE
        if not (judged := changes[tuning.FEWEST_ITERATIONS - 1 :]):
            return None
        if judged[-1] < self.tol:
            return Status.CONVERGED
        return Status.CIRCLING if _has_stalled(judged) else None

    def _shortcuts(self, latest: Iterate | None = None, held: Spectrum | None = None) -> Shortcuts:
        return allowed_shortcuts(self.problem, self.backend, self.tol, latest, held)

    def _begin(
        self,
        iteration: Iteration,
        start: Iterate | None,
        damping: float,
        added: Scalar,
        controls: Controls,
    ) -> _Progress:
        if start is not None:
            state, spectrum = self.backend.put((start.state, held_spectrum(start)))
            return _Progress(state, controls, latest=start, spectrum=spectrum)
        state, spectrum = iteration.start(damping, added, self._shortcuts())
        return _Progress(state, controls, spectrum=spectrum)

    def _step(self, iteration: Iteration, progress: _Progress) -> tuple[_Progress, float]:
        shortcuts = self._shortcuts(progress.latest, progress.spectrum)
        try:
            latest = iteration.step(progress.state, progress.controls, shortcuts)
        except np.linalg.LinAlgError:  # NumPy's way of giving the NaN that JAX gives
            return progress, np.nan
        if progress.best is not None and progress.n_done >= tuning.FEWEST_ITERATIONS:
            n_alone = float(latest.state.search.n_alone)
            if _has_diverged(latest.change, progress.best.change, n_alone):
                return progress, np.inf
        may_lower_cap = bool(self.problem.hierarchy.likelihoods.has_noise.any())
        return progress.after(latest, may_lower_cap), latest.change

    def _attempt(self, iteration: Iteration, progress: _Progress, most: int) -> Outcome[_Progress]:
        """With very many features the prior takes long to become sparse, and the fits change no
        less while it does. That is not circling, so the iterates are then judged afresh.
        """
        step, changes = functools.partial(self._step, iteration), list[float]()
        label = "EP" if self.progress else None
        for _ in range(tuning.LEGS):
            progress, more, status = iterate(
                step, progress, self._verdict, most - len(changes), label
            )
            changes += more
            if status != Status.CIRCLING or not progress.has_travelled:
                break
            progress = progress._replace(best=progress.latest, since_best=0)
        return Outcome(progress, changes, status)

    def _average(
        self, iteration: Iteration, progress: _Progress, result: Result, length: int
    ) -> Result:
        """Iterate on. The result converges if an iterate does, or if their mean is steady."""
        changes: list[float] = []

        def further() -> Iterator[Iterate]:
            nonlocal progress
            for _ in range(2 * length):
                progress, change = self._step(iteration, progress)
                changes.append(change)
                if progress.latest is None or not self.tol <= change < np.inf:
                    return
                yield to_host(progress.latest)

        found = average(self.problem, result.settings, result.last, further(), length, self.tol)
        result = result._replace(n_iter=result.n_iter + len(changes))
        if changes[-1] < self.tol and progress.latest is not None:
            return result._replace(last=to_host(progress.latest), converged=True)
        if found is None:
            return result
        return result._replace(last=found[0], averaged=found[1], converged=True)

    def run(
        self,
        noise: str,
        start: Iterate | None = None,
        added: Scalar = 0.0,
        controls: Controls | None = None,
    ) -> Result:
        """Fit with this kind of noise, from an earlier iterate or from ``Iteration.start``.

        ``controls`` are those of the first attempt, if it carries on an earlier one.
        """
        iteration, results, n_iter = self.iteration(noise), [], 0
        prior, status = iteration.scale_prior, Status.UNSTABLE
        for least_shape, damping in tuning.RESTARTS:
            if status != Status.UNSTABLE and not least_shape:
                continue  # more damping alone is a remedy only for a fit that diverged
            start = None if least_shape else start  # it may be what keeps the fit from settling
            fresh = Controls(damping, tuning.SITE_CAP, prior.bounds(least_shape))
            first = fresh if n_iter or controls is None else controls
            progress, changes, status = self._attempt(
                iteration,
                self._begin(iteration, start, damping, added, first),
                self.max_iter - n_iter,
            )
            n_iter += len(changes)
            if progress.best is not None:
                result = Result(
                    last=to_host(progress.best),
                    settings=iteration.settings,
                    scale_prior=prior,
                    converged=status == Status.CONVERGED,
                    n_iter=n_iter,
                    least_shape=least_shape if prior.roles.is_shape.any() else 0.0,
                    controls=progress.controls,
                )
                if status == Status.CIRCLING:
                    length = half_length(changes, self.tol)
                    if n_iter + 2 * length <= self.max_iter:
                        result = self._average(iteration, progress, result, length)
                if result.converged:
                    return result
                results.append(result)
                n_iter = result.n_iter
            if n_iter >= self.max_iter:
                break
        if not results:
            raise FloatingPointError(
                "EP produced no finite iterate. Check that fixed hyperparameters suit the scale of "
                "the data, or leave standardize=True."
            )
        return min(results, key=lambda result: result.last.change)._replace(n_iter=n_iter)

    def resume(self, result: Result) -> Result:
        """Spend what is left of the iterations on a fit that was cut short."""
        if result.n_iter >= self.max_iter:
            return result
        rest = dataclasses.replace(self, max_iter=self.max_iter - result.n_iter)
        controls = result.controls._replace(bounds=result.scale_prior.bounds(0.0))
        resumed = rest.run(result.settings.noise, result.last, controls=controls)
        return resumed._replace(n_iter=result.n_iter + resumed.n_iter)
