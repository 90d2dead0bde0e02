"""One iteration of EP, where it starts from, and what a large fit does to save time."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, correlation_of, namespace
from ..conditionals.graphical_lasso import sparse_covariance
from ..conditionals.hyperparameter_search import HyperparameterSearch, SearchState
from ..data.problem import Problem
from ..data.regression import Data, Fits
from ..numerics import backend as backends
from ..numerics.backend import Backend, subtract, to_host
from ..numerics.design import RowDesign, Spectrum
from ..numerics.grid import Grid
from ..numerics.solver import TaskRotation
from . import tuning
from .linear import Linear, Rounding, cavities, linear_stage, task_rotation
from .noise_factors import sharing_tasks
from .observation_passes import CellObservations
from .observations import CompleteObservations, Observations, Residuals, rows_left
from .sites import Tilted, match_moments, relative_evidence
from .state import PseudoData, Settings, Sites, SlabState, State
from .task_specific import Slab, rare_labels, task_specific_evidence


class Shortcuts(NamedTuple):
    """What an iteration may do to spare an eigendecomposition in float64. By default, nothing."""

    held: Spectrum | None = None  # the last one, if the sites have kept their scale
    slack: float = 0.0  # see ``tuning.SLACK``
    rounding: Rounding | None = None  # if it may be in float32


NO_SHORTCUTS = Shortcuts()


class Iterate(NamedTuple):
    """What an iteration found, and the state that it led to."""

    linear: Linear
    tilted: Tilted
    pseudo_data: PseudoData  # that those two were found under
    state: State
    change: float
    sensitivity: Scalar  # see ``Observations.update``
    is_scale_held: bool  # whether the new sites have the scale of the old

    @property
    def noise(self) -> Array:
        return self.pseudo_data.noise


def fit_distance(shifts: Fits, noise: Array, sensitivity: Scalar, data: Data) -> Array:
    """The root mean square shift of the fits, relative to the noise."""
    xp, variance = namespace(noise), data.target_variance
    unit = xp.clip(2 * xp.diag(noise), tuning.SMALLEST_NOISE_UNIT * variance, variance)
    return xp.sqrt(xp.mean(sensitivity * shifts.squares() / unit).clip(0) / data.total)


def measure_change(
    state: State, linear: Linear, new: PseudoData, sensitivity: Scalar, data: Data
) -> Array:
    """How far the fits have moved, or the noise: its logarithms, its correlations, and the
    likelihoods' parameters.
    """
    xp = namespace(linear.solution.mean)
    noise, old_noise = xp.diag(new.noise), xp.diag(state.pseudo_data.noise)
    shifts = subtract(linear.fits, state.fits)
    turn = correlation_of(new.noise) - correlation_of(state.pseudo_data.noise)
    weight = 100 if new.loadings.size else 4  # loadings creep where a direct estimate jumps
    of_noise = xp.sqrt(xp.mean(xp.log(noise / old_noise) ** 2) + weight * xp.mean(turn**2))
    # In a fit that interpolates, the noise may shrink for ever and change no prediction.
    of_noise *= rows_left(linear, data).mean() / data.total
    moves = xp.abs(new.parameters - state.pseudo_data.parameters)
    of_noise = xp.maximum(of_noise, moves.max(initial=0)) / tuning.LOOSER
    return xp.maximum(fit_distance(shifts, new.noise, sensitivity, data), of_noise)


@dataclasses.dataclass(frozen=True)
class Iteration:
    problem: Problem
    backend: Backend
    data: Data  # on the backend
    observations: Observations
    hyperparameter_search: HyperparameterSearch
    slab: Slab | None  # if a group can act on one task
    settings: Settings

    @classmethod
    def of(cls, problem: Problem, backend: Backend) -> "Iteration":
        """The problem's arrays go to the backend once."""
        hierarchy, n_tasks, data = problem.hierarchy, problem.n_tasks, backend.put(problem.data)
        observations: Observations = CompleteObservations(problem, backend, data)
        if not problem.is_complete:
            observations = CellObservations.of(problem, backend, data)
        has_slab = hierarchy.has_task_specific_effects and not rare_labels(problem).all()
        # Pooled tasks have Σ ∝ the sites' noise, which would expect huge effects on a rare species.
        has_own_steps = bool(hierarchy.likelihoods.has_varying_curvature.any())
        is_pooled = hierarchy.rank and not (has_own_steps and problem.declared.rank is None)
        settings = Settings(
            n_tasks=n_tasks,
            n_classes=min(hierarchy.rank + 1, n_tasks) if is_pooled else n_tasks,
            noise=hierarchy.noise,
            learns_noise=hierarchy.learns_noise,
            learns_covariance=bool(hierarchy.rank or hierarchy.task_penalty) and n_tasks > 1,
            tau=hierarchy.tau,
            shapes=problem.layout.shapes,
            is_complete=problem.is_complete,
            has_own_steps=has_own_steps,
            learns_loadings=hierarchy.n_noise_factors > 0
            and bool(sharing_tasks(hierarchy.likelihoods).any()),
        )
        slab = Slab(problem) if has_slab else None
        return cls(
            problem, backend, data, observations, HyperparameterSearch(problem), slab, settings
        )

    def residuals(self, found: Iterate) -> Residuals:
        """Of the Gaussian tasks."""
        return self.observations.residuals(found.linear, found.pseudo_data, self.settings)

    def _linear(self, state: State, shortcuts: Shortcuts) -> Linear:
        stage, settings, tasks = self.backend.compile(linear_stage, "settings"), self.settings, None
        if self.backend.is_compiled and settings.finds_leading_only and not backends.has_gpu():
            matrices = to_host((state.pseudo_data.site_noise, state.task_covariance))
            tasks = task_rotation(*matrices, settings)  # JAX would find every eigenvector
        return stage(state, self.data, settings, tasks, shortcuts.held, shortcuts.rounding)

    def grid(self, tasks: TaskRotation, search: SearchState) -> Grid:
        task_variance = float(tasks.mean_variance)
        gain = float(tasks.variances[0] / task_variance * self.problem.data.target_variance.mean())
        if not np.isfinite(gain):  # JAX gives NaN where NumPy raises this
            raise np.linalg.LinAlgError
        return self.hyperparameter_search.grid(search, tuning.GRID_POINTS, task_variance, gain)

    def _tilt(
        self, state: State, linear: Linear, damping: float
    ) -> tuple[Tilted, SearchState, SlabState]:
        """Move the hyperparameters, and weigh the components of each group under them."""
        settings, prior, compile = self.settings, self.hyperparameter_search, self.backend.compile
        cavity = compile(cavities, "settings")(linear, state.sites, settings)
        search, slab = to_host((state.search, state.slab))
        grid = self.grid(to_host(linear.tasks), search)
        task_specific = None
        if self.slab is not None:
            task_specific = compile(task_specific_evidence, "settings", "dtype")(
                cavity, linear.tasks, self.slab.points, self.slab.tasks, settings, linear.dtype
            )
        weigh = compile(relative_evidence, "settings", "dtype")
        weighed = weigh(cavity, grid.points, linear.tasks, task_specific, settings, linear.dtype)
        evidence, specific = map(np.asarray, weighed)
        if self.slab is not None:
            shared, weights = (
                (evidence * prior.masses(search, grid)).sum(0),
                prior.prior_weights(search),
            )
            slab = self.slab.update(slab, specific, shared, weights, damping)
            specific = specific * np.outer(slab.odds, weights)

        search = prior.update(search, evidence + specific.sum(0), grid, damping)
        joint = evidence * prior.masses(search, grid)
        total = joint.sum(0) + specific.sum(0)
        if task_specific is None or (specific.sum(0) < tuning.NEGLIGIBLE_PROBABILITY * total).all():
            task_specific, total = None, joint.sum(0)
        else:
            task_specific = task_specific._replace(probabilities=specific / total)
        tilted = Tilted(cavity, grid.points, settings.by_feature(joint / total), task_specific)
        return tilted, search, slab

    def _task_covariance(self, old: Array, new: Array, count: Scalar, damping: float) -> Array:
        """``count`` features inform the new estimate. Damping would fill a sparse inverse in."""
        if (penalty := self.problem.hierarchy.task_penalty) is None:
            return old + damping * (new - old)
        sparse = sparse_covariance(np.asarray(new), float(count), penalty)
        return self.backend.put(sparse * float(new.trace()) / sparse.trace())

    def step(self, state: State, damping: float, shortcuts: Shortcuts = NO_SHORTCUTS) -> Iterate:
        data, settings = self.data, self.settings
        compile = self.backend.compile

        linear = self._linear(state, shortcuts)
        tilted, search, slab = self._tilt(state, linear, damping)
        sites, estimate, count = compile(match_moments, "settings")(
            state, linear, tilted, data, damping, shortcuts.slack, settings
        )
        pseudo_data, sensitivity = self.observations.update(state, linear, damping, settings)
        change = compile(measure_change)(state, linear, pseudo_data, sensitivity, data)
        following = State(
            sites=sites,
            pseudo_data=pseudo_data,
            task_covariance=self._task_covariance(state.task_covariance, estimate, count, damping),
            search=search,
            slab=slab,
            fits=linear.fits,
        )
        return Iterate(
            linear=linear,
            tilted=tilted,
            pseudo_data=state.pseudo_data,
            state=following,
            change=float(change),
            sensitivity=sensitivity,
            is_scale_held=np.array_equal(sites.scale, state.sites.scale),
        )

    def start(
        self, damping: float, added: Scalar = 0.0, shortcuts: Shortcuts = NO_SHORTCUTS
    ) -> tuple[State, Spectrum | None]:
        """A ridge fit, with pseudo-data that have seen the rows, and its spectrum if that took one.

        Its weights explain half of the variance between them, and ``added`` widens each one's site.
        Σ's diagonal is nudged, so that rounding does not choose the rotation among equal tasks.
        """
        problem, covariance = self.problem, self.problem.hierarchy.task_covariance
        if covariance is None:
            covariance = (problem.hierarchy.tau or 1.0) * np.eye(problem.n_tasks)
        if problem.hierarchy.task_covariance is not None or self.settings.learns_covariance:
            covariance = covariance * (1 + np.diag(np.linspace(0, 1e-6, problem.n_tasks)))
        zeros = np.zeros((problem.n_tasks, len(problem.layout.order)))
        pseudo_data, intercepts = self.observations.start()
        scale = (
            np.full(zeros.shape[1], problem.weight_variance + added) / np.diag(covariance).mean()
        )
        state = State(
            sites=Sites(scale=scale, ratio=np.ones(self.settings.n_classes), location=zeros),
            pseudo_data=pseudo_data,
            task_covariance=covariance,
            search=self.hyperparameter_search.start(scale.mean()),
            slab=SlabState(growth=np.array(2 * damping)),
            fits=problem.data.null_fits(intercepts),
        )
        state = self.backend.put(state)
        if problem.is_complete:
            return state, None
        linear = self._linear(state, shortcuts)
        if self.settings.learns_loadings and isinstance(self.observations, CellObservations):
            seeded = self.observations.with_factors(state.pseudo_data, linear, self.settings)
            state = state._replace(pseudo_data=self.backend.put(seeded))
            linear = self._linear(state, shortcuts._replace(held=linear.solution.spectrum))
        pseudo_data = self.observations.update(state, linear, damping, self.settings)[0]
        return state._replace(pseudo_data=pseudo_data, fits=linear.fits), linear.solution.spectrum


def allowed_shortcuts(
    problem: Problem, backend: Backend, tol: float, latest: Iterate | None, held: Spectrum | None
) -> Shortcuts:
    """Those after this iterate. The less it changed, the less may the next one be off."""
    if problem.n_axes < max(tuning.MANY_AXES, tuning.AXES_PER_TASK * problem.n_tasks):
        return NO_SHORTCUTS
    slack = 0.0 if latest is None else min(tuning.SLACK * latest.change, tuning.MOST_SLACK)
    if backend.is_compiled or not isinstance(problem.data.design, RowDesign):
        return Shortcuts(held, slack)
    error = tol
    if latest is not None:
        values = np.asarray(latest.linear.solution.covariance.spectrum) + 1e-300
        error = min(max(latest.change, tol), tuning.LOOSEST * tol) * values.sum() / values.max()
    return Shortcuts(held, slack, Rounding(tuning.ROUNDING * error, problem.column_squares))
