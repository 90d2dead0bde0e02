"""Iterating EP to a fixed point, and retreating to a less sparse prior when there is none."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import ndtri

from ...models._search_space import find_roles, start_at_variance, typical_variance
from .._data.batches import sum_over_rows
from .._data.problem import Data, Problem
from .._numerics.loop import Status, iterate
from .observations import cell_posterior, match_cells, update_cell_sites, update_noise
from .state import Controls, Groups, Likelihood, Search, Settings, Sites, State
from .updates import Linear, Tilted, update_weights_and_scales

_FEWEST_ITERATIONS = 5
_PATIENCE = 20
_LEAN = 0.1
_CAP, _STALLED_CAP = 4.0, 1.0
_STEADY_DAMPING = 0.5
_RETREATS = ((0.0, 0.75), (0.1, 0.3), (1.0, 0.3), (20.0, 0.2))
"""The least shape of the prior, and the damping, in each attempt."""


class Iterate(NamedTuple):
    """One iteration: the state that it started from and led to, and what it found between."""

    start: State
    state: State
    linear: Linear
    tilted: Tilted
    change: float


class Result(NamedTuple):
    last: Iterate
    settings: Settings
    noise: str
    converged: bool
    n_iter: int
    least_shape: float  # above zero after a retreat that raised it


def make_settings(problem: Problem) -> Settings:
    model, n_tasks = problem.model, problem.n_tasks
    roles, rank = find_roles(model.prior, n_tasks), model._rank(n_tasks)
    is_free = model.task_covariance is None and model.tau is None
    return Settings(
        model.prior,
        tuple(size for _, size in problem.layout.shapes) if roles.depends_on_size else (1,),
        n_tasks,
        min(rank + 1, n_tasks) if rank else n_tasks,
        learns_covariance=rank > 0 and n_tasks > 1,
        learns_size=is_free and model.prior._is_proper and roles.scale_direction is None,
        tau=model.tau,
        anchor=None if model.prior._learnt() else typical_variance(model.prior, n_tasks),
    )


def _initial_state(problem: Problem, settings: Settings) -> State:
    """A ridge fit that explains half of the variance."""
    model, data, record, n_tasks = (
        problem.model,
        problem.data,
        problem.preprocessing,
        problem.n_tasks,
    )
    covariance = model.task_covariance
    covariance = (model.tau or 1.0) * np.eye(n_tasks) if covariance is None else covariance
    variance = problem.weight_variance / np.diag(covariance).mean()
    free = start_at_variance(model.prior, n_tasks, variance)
    if settings.learns_size:
        free = np.append(free, np.log(variance / typical_variance(model.prior, n_tasks)))
    noise = np.diag(np.where(data.is_probit, 1.0, data.target_variance / 2))
    if model.noise == "shared" and not data.is_probit.all():
        noise = np.diag(np.where(data.is_probit, 1.0, np.diag(noise)[~data.is_probit].mean()))
    if model.noise_variance is not None:
        noise = model._fixed_noise(n_tasks)

    targets, site_noise = data.targets, noise
    offsets = np.zeros(targets.offset_response.shape)
    if problem.blocks is not None:  # start from each task's base rate
        seen = problem.source.summary.columns.take(len(record.x_mean) + record.fitted)
        rate = np.where(data.is_probit, seen.mean, 0.5)
        centre = (seen.mean - record.y_mean[record.fitted]) / record.y_scale[record.fitted]
        offsets[:, -1] = np.where(data.is_probit, ndtri(rate), centre)
        information = np.exp(-(ndtri(rate) ** 2)) / (2 * np.pi * rate * (1 - rate))
        precision = (
            np.where(data.is_probit, information, 1 / np.diag(noise))
            * seen.weight
            / data.total_weight
        )
        site_noise = np.diag(1 / precision)
        targets = targets._replace(offset_response=offsets * data.offset_norms)
    n_features = len(problem.layout.order)
    zeros = np.zeros((n_tasks, n_features))
    gradient = np.zeros(targets.response.shape), np.zeros(offsets.shape)
    return State(
        Sites(np.full(n_features, variance), np.ones(settings.n_classes), zeros),
        Likelihood(targets, site_noise, noise, np.zeros(n_tasks), gradient),
        covariance,
        Search(free, 0 * free, np.ones(len(free))),
        zeros,
        offsets,
    )


def _bounds(problem: Problem, settings: Settings, least_shape: float) -> np.ndarray:
    """Of the search. A shape below 0.1/D would expect no active group at all."""
    low, high = settings.prior._free_bounds()
    least = np.log(max(least_shape, 0.1 / len(problem.layout.order)))
    is_shape = find_roles(settings.prior, settings.n_tasks).is_shape
    bounds = np.array([np.where(is_shape, np.clip(least, low, high), low), high])
    return np.column_stack([bounds, [-100.0, 100.0]]) if settings.learns_size else bounds


class _Run(NamedTuple):
    state: State
    controls: Controls
    best: Iterate | None = None
    since_best: int = 0
    n_done: int = 0

    def after(self, latest: Iterate, may_lower_cap: bool) -> "_Run":
        """Keep the steadiest iterate, and tread more carefully while there is no new one."""
        is_steadier = self.best is None or latest.change < self.best.change
        if np.isfinite(latest.change) and (is_steadier or self.n_done < _FEWEST_ITERATIONS):
            return _Run(latest.state, self.controls, latest, 0, self.n_done + 1)
        controls = self.controls._replace(
            damping=np.minimum(self.controls.damping, _STEADY_DAMPING)
        )
        if self.since_best >= 2 and may_lower_cap:
            controls = controls._replace(cap=np.float64(_STALLED_CAP))
        return _Run(latest.state, controls, self.best, self.since_best + 1, self.n_done + 1)


class Runner:
    """EP on one problem, whose arrays go to the device once."""

    def __init__(self, problem: Problem, max_iter: int, tol: float, progress: bool):
        self.problem, self.max_iter, self.tol, self.progress = problem, max_iter, tol, progress
        self.settings, layout = make_settings(problem), problem.layout
        sizes = np.pad(layout.sizes, (0, len(layout.order) - len(layout.sizes)))
        size_index = np.searchsorted(self.settings.sizes, sizes).clip(
            max=len(self.settings.sizes) - 1
        )
        self.groups = jax.device_put(Groups(layout.group_of_column[layout.order], size_index))
        self.data: Data = jax.device_put(problem.data)

    def _update_likelihood(
        self, state: State, linear: Linear, controls: Controls, noise: str
    ) -> tuple[State, Any]:
        problem, data = self.problem, self.data
        is_learnt = problem.model.noise_variance is None and not problem.data.is_probit.all()
        learnt = noise if is_learnt else None
        if problem.blocks is None:
            return update_noise(state, linear, data, controls, learnt)
        flags = {"is_wide": data.design.is_wide, "has_labels": bool(problem.data.is_probit.any())}
        q = cell_posterior(state, linear, data)
        sums = sum_over_rows(problem.blocks, match_cells, q, **flags)
        return update_cell_sites(state, linear, sums, data, controls, learnt)

    def _start(self, controls: Controls, noise: str) -> State:
        """Hear the cells once, and lean Σ towards CCᵀ: Σ ∝ Ψ leaves the rotation arbitrary."""
        state = jax.device_put(_initial_state(self.problem, self.settings))
        if self.problem.blocks is not None:
            linear = update_weights_and_scales(
                state, self.data, self.groups, controls, self.settings
            )[1]
            state = self._update_likelihood(state, linear, controls, noise)[0]
        if not self.settings.learns_covariance:
            return state
        cross = self.problem.data.design.cross(np.asarray(state.likelihood.targets.response))
        lean, covariance = cross @ cross.T, np.asarray(state.task_covariance)
        lean *= np.trace(covariance) / (np.trace(lean) + 1e-300)
        return state._replace(
            task_covariance=jax.device_put((1 - _LEAN) * covariance + _LEAN * lean)
        )

    def _attempt(
        self, state: State, controls: Controls, noise: str, max_iter: int
    ) -> tuple[Iterate | None, Status, int]:
        def step(run: _Run) -> tuple[_Run, float]:
            arguments = self.data, self.groups, run.controls, self.settings
            state, linear, tilted = update_weights_and_scales(run.state, *arguments)
            state, change = self._update_likelihood(state, linear, run.controls, noise)
            latest = Iterate(run.state, state, linear, tilted, float(change))
            return run.after(latest, not self.problem.data.is_probit.all()), latest.change

        def verdict(changes: list[float]) -> Status | None:
            if not np.isfinite(changes[-1]):
                return Status.UNSTABLE
            judged = changes[_FEWEST_ITERATIONS - 1 :]
            if judged and judged[-1] < self.tol:
                return Status.CONVERGED
            if judged and len(judged) - np.argmin(judged) > _PATIENCE:
                return Status.UNSTABLE
            return None

        label = "EP" if self.progress else None
        run, changes, status = iterate(step, _Run(state, controls), verdict, max_iter, label)
        return run.best, status, len(changes)

    def run(self, noise: str, start: State | None = None) -> Result:
        """Fit with this kind of noise, from the ridge start or from a given state."""
        problem, settings, results, n_iter = self.problem, self.settings, [], 0
        has_shape = find_roles(settings.prior, settings.n_tasks).is_shape.any()
        unit = 2 * problem.weight_variance * len(problem.layout.order)
        for least_shape, damping in _RETREATS:
            bounds = _bounds(problem, settings, least_shape)
            controls = Controls(np.float64(damping), np.float64(_CAP), bounds, np.float64(unit))
            state = self._start(controls, noise) if start is None else jax.device_put(start)
            best, status, count = self._attempt(state, controls, noise, self.max_iter - n_iter)
            n_iter += count
            if best is not None:
                converged = status == Status.CONVERGED
                results.append(Result(best, settings, noise, converged, 0, least_shape * has_shape))
            if status != Status.UNSTABLE or n_iter >= self.max_iter:
                break
        if not results:
            raise FloatingPointError(
                "EP produced no finite iterate. Check that fixed hyperparameters suit the scale of "
                "the data, or leave standardize=True."
            )
        return min(results, key=lambda result: result.last.change)._replace(n_iter=n_iter)
