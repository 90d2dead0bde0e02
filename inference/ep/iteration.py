"""This module has EP's initial state, and the iteration that takes one state to the next.

``Iteration.step`` lists the steps of the algorithm. Each is a function of arrays in another module,
which runs directly on NumPy or is compiled by JAX. The search for the prior's hyperparameters
always runs on the host.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, namespace
from ...models._constants import BACKGROUND_PRIOR
from ..conditionals.graphical_lasso import sparse_covariance
from ..conditionals.hyperparameter_search import HyperparameterSearch, SearchState
from ..conditionals.loadings import sharing_tasks
from ..conditionals.statement_search import search_for
from ..conditionals.task_specific_prior import TaskSpecificEstimates, TaskSpecificPrior
from ..data.problem import Problem
from ..data.regression import Data
from ..numerics import backend as backends
from ..numerics.backend import Backend, to_host
from ..numerics.design import Spectrum
from ..numerics.grid import Grid
from ..numerics.solver import TaskRotation
from . import tuning
from .background import integrate_background
from .change import measure_change
from .levels import log_bayes_factor_changes
from .linear import Cavity, LinearStage, cavities, linear_stage, task_rotation
from .observation_passes import ObservationsWithSites
from .observations import CompleteObservations, Observations, ObservationUpdate, Residuals
from .shortcuts import NO_SHORTCUTS, Shortcuts
from .sites import MatchedMoments, match_moments
from .state import Settings, Sites, State, WorkingState
from .task_specific import task_messages, weigh_task_specific_effects
from .tilted import Tilted, group_log_bayes_factors
from .weight_moves import MoveLimits, is_unstable

# The diagonal of the first Σ is raised by up to this proportion, and by a different amount in each
# task. Otherwise rounding would choose the rotation among tasks of equal variance.
_TIE_BREAKER = 1e-6


class Iterate(NamedTuple):
    """The result of one iteration: an approximate posterior, and the state for the next."""

    linear: LinearStage
    tilted: Tilted
    working: WorkingState  # the one under which ``linear`` and ``tilted`` were computed
    state: State  # from which the next iteration starts
    change: float  # see ``measure_change``
    sensitivity: Scalar  # see ``Observations.update``
    is_scale_held: bool  # whether the new sites have the same scale as the old

    @property
    def noise(self) -> Array:
        """Give the Ψ that belongs to this posterior."""
        return self.working.noise


def _count_pools(problem: Problem) -> int:
    """Count the distinct prior variances of the rotated tasks."""
    hierarchy = problem.hierarchy
    if not hierarchy.rank:
        return problem.n_tasks
    # Among pooled tasks, Σ is proportional to the noise of the working response. That would expect
    # huge effects on a count that is mostly zero, so counts are pooled only if a rank is declared.
    if hierarchy.likelihoods.has_unbounded_information.any() and problem.declared.rank is None:
        return problem.n_tasks
    return min(hierarchy.rank + 1, problem.n_tasks)


def _settings_of(problem: Problem) -> Settings:
    """Read the sizes and options of a fit from its problem."""
    hierarchy = problem.hierarchy
    has_task_covariance = bool(hierarchy.rank or hierarchy.task_penalty)
    can_share_noise = bool(sharing_tasks(hierarchy.likelihoods).any())
    return Settings(
        n_tasks=problem.n_tasks,
        n_pools=_count_pools(problem),
        noise_structure=hierarchy.noise,
        learns_noise=hierarchy.learns_noise,
        learns_task_covariance=has_task_covariance and problem.n_tasks > 1,
        tau=hierarchy.tau,
        batch_shapes=problem.layout.shapes,
        is_complete=problem.is_complete,
        learns_loadings=hierarchy.n_noise_factors > 0 and can_share_noise,
        learns_background=hierarchy.has_background and hierarchy.background_variance is None,
        has_varying_information=bool(hierarchy.likelihoods.has_unbounded_information.any()),
        has_factored_precision=not hierarchy.likelihoods.is_conjugate.all(),
    )


@dataclasses.dataclass(frozen=True)
class Iteration:
    """The parts of EP that stay fixed during a fit, with the methods ``start`` and ``step``."""

    problem: Problem
    backend: Backend
    data: Data  # on the backend
    observations: Observations
    hyperparameter_search: HyperparameterSearch
    task_specific_prior: TaskSpecificPrior | None  # None if the model has no such effects
    background_weights: Array  # a, (D,), on the backend
    move_limits: MoveLimits  # on the backend
    settings: Settings

    @classmethod
    def of(cls, problem: Problem, backend: Backend) -> "Iteration":
        """Prepare to iterate, and move the problem's arrays to the backend once."""
        data = backend.put(problem.data)
        observations: Observations
        if problem.is_complete:
            observations = CompleteObservations(problem, backend, data)
        else:
            observations = ObservationsWithSites.of(problem, backend, data)
        hierarchy = problem.hierarchy
        has_task_specific = hierarchy.has_task_specific_effects
        return cls(
            problem=problem,
            backend=backend,
            data=data,
            observations=observations,
            hyperparameter_search=search_for(problem),
            task_specific_prior=TaskSpecificPrior.of(hierarchy) if has_task_specific else None,
            background_weights=backend.put(hierarchy.background_weights),
            move_limits=backend.put(MoveLimits.of(problem)),
            settings=_settings_of(problem),
        )

    def start(
        self, damping: float, extra_variance: Scalar = 0.0, shortcuts: Shortcuts = NO_SHORTCUTS
    ) -> tuple[State, Spectrum | None]:
        """Give the first state, and the eigendecomposition for its sites if one was needed.

        Under the first sites, the linear stage is a ridge regression whose weights together would
        explain half of the targets' variance. ``extra_variance``, (D,), widens some of those sites.
        """
        state = self.backend.put(self._ridge_state(extra_variance))
        if self.problem.is_complete:
            return state, None

        # The first working response is only rough, so it is updated once from a linear stage.
        linear = self._linear_stage(state, shortcuts)
        if self.settings.learns_loadings and isinstance(self.observations, ObservationsWithSites):
            working = self.observations.with_first_loadings(state.working, linear, self.settings)
            state = state._replace(working=self.backend.put(working))
            shortcuts = shortcuts._replace(held_spectrum=linear.solution.spectrum)
            linear = self._linear_stage(state, shortcuts)
        working = self.observations.update(state, linear, damping, self.settings).working
        return state._replace(working=working, fits=linear.fits), linear.solution.spectrum

    def step(self, state: State, damping: float, shortcuts: Shortcuts = NO_SHORTCUTS) -> Iterate:
        """Take one iteration from this state, which is left as it was."""
        compile = self.backend.compile
        settings = self.settings

        # Find the Gaussian posterior under the sites, and take each weight's site out of it.
        linear = self._linear_stage(state, shortcuts)
        cavity = compile(cavities, "settings")(linear, state.sites, settings)

        # Update the noise, and the working response that stands in for the likelihood.
        observed = self.observations.update(state, linear, damping, settings)
        working, sensitivity = observed.working, observed.sensitivity

        # Put the exact prior in the sites' place, after a step in its hyperparameters.
        tilted, search, task_specific = self._tilt(state, linear, cavity, observed, damping)

        # Move the sites, Σ and v₀ to match the moments of that tilted distribution.
        matched = self._match_moments(state, linear, cavity, tilted, damping, shortcuts)
        task_covariance = self._next_task_covariance(state.task_covariance, matched, damping)

        change = compile(measure_change)(state, linear, working, sensitivity, self.data)
        next_state = State(
            sites=matched.sites,
            working=working,
            task_covariance=task_covariance,
            search=search,
            fits=linear.fits,
            background_variance=self._next_background_variance(state, linear, matched, damping),
            task_specific=task_specific,
        )
        return Iterate(
            linear=linear,
            tilted=tilted,
            working=state.working,
            state=next_state,
            change=float(change),
            sensitivity=sensitivity,
            is_scale_held=np.array_equal(matched.sites.scale, state.sites.scale),
        )

    def residuals(self, iterate: Iterate) -> Residuals:
        """Summarise the residuals of the Gaussian tasks. The iterate must be on the host."""
        return self.observations.residuals(iterate.linear, iterate.working, self.settings)

    def grid(self, tasks: TaskRotation, search: SearchState, sites: Sites) -> Grid:
        """Lay out the grid of variances that suits the current Σ, noise and dense terms."""
        task_variance = float(tasks.mean_variance)
        target_variance = self.problem.data.target_variance.mean()
        signal_to_noise = float(tasks.variances[0] / task_variance * target_variance)
        if not np.isfinite(signal_to_noise):
            # A factorisation has failed. NumPy would have raised this error, where JAX gives NaN.
            raise np.linalg.LinAlgError
        # A dense term has so many weights that the variance of their sites is about its own.
        log_site_variances = np.log(sites.factor * sites.scale)[None]
        by_group = np.asarray(self.settings.group_sums(log_site_variances))[0]
        by_group = by_group / self.settings.group_sizes
        is_dense = self.problem.hierarchy.is_dense_term[self.problem.layout.group_order]
        return self.hyperparameter_search.grid(
            search, tuning.N_GRID_POINTS, task_variance, signal_to_noise, by_group[is_dense]
        )

    def _initial_task_covariance(self) -> np.ndarray:
        """Give Σ if it is fixed, and otherwise a multiple of the identity."""
        hierarchy = self.problem.hierarchy
        n_tasks = self.problem.n_tasks
        covariance = hierarchy.task_covariance
        if covariance is None:
            covariance = (hierarchy.tau or 1.0) * np.eye(n_tasks)
        if hierarchy.task_covariance is not None or self.settings.learns_task_covariance:
            covariance = covariance * (1 + np.diag(np.linspace(0, _TIE_BREAKER, n_tasks)))
        return covariance

    def _initial_background_variance(self, task_covariance: np.ndarray) -> float:
        """Give v₀ if it is fixed, and otherwise the median of its hyperprior."""
        hierarchy = self.problem.hierarchy
        if not self.settings.learns_background:
            return hierarchy.background_variance or 0.0
        n_features = len(hierarchy.background_weights)
        return np.exp(BACKGROUND_PRIOR.centre) / n_features / np.diag(task_covariance).mean()

    def _ridge_state(self, extra_variance: Scalar) -> State:
        """Give the state, on the host, whose sites are the prior of a ridge regression."""
        problem = self.problem
        n_features = len(problem.layout.order)
        task_covariance = self._initial_task_covariance()
        site_variances = np.full(n_features, problem.weight_variance + extra_variance)
        sites = Sites(
            scale=site_variances / np.diag(task_covariance).mean(),
            factor=np.ones(()),
            location=np.zeros((problem.n_tasks, n_features)),
        )
        working, intercepts = self.observations.start()
        specific_prior = self.task_specific_prior
        return State(
            sites=sites,
            working=working,
            task_covariance=task_covariance,
            search=self.hyperparameter_search.start(float(sites.scale.mean())),
            fits=problem.data.null_fits(intercepts),
            background_variance=np.array(self._initial_background_variance(task_covariance)),
            task_specific=None if specific_prior is None else specific_prior.start(),
        )

    def _linear_stage(self, state: State, shortcuts: Shortcuts) -> LinearStage:
        """Run the linear stage on the backend."""
        settings = self.settings
        tasks = None
        finds_needless_eigenvectors = self.backend.is_compiled and settings.finds_leading_tasks_only
        if finds_needless_eigenvectors and not backends.has_gpu():
            # JAX cannot find just the leading eigenvectors, so the host rotates the tasks.
            noise = to_host(state.working.response_noise)
            tasks = task_rotation(noise, to_host(state.task_covariance), settings)
        return self.backend.compile(linear_stage, "settings")(
            state, self.data, settings, tasks, shortcuts.held_spectrum, shortcuts.rounding_limit
        )

    def _tilt(
        self,
        state: State,
        linear: LinearStage,
        cavity: Cavity,
        observed: ObservationUpdate,
        damping: float,
    ) -> tuple[Tilted, SearchState, TaskSpecificEstimates | None]:
        """Move the priors' hyperparameters, and give the tilted distribution under the new ones."""
        compile = self.backend.compile
        settings = self.settings
        prior = self.hyperparameter_search
        search = to_host(state.search)
        grid = self.grid(to_host(linear.tasks), search, to_host(state.sites))
        cavity, background = compile(integrate_background, "settings")(
            cavity, state.background_variance * self.background_weights, linear.tasks, settings
        )
        shared_logs = np.array(
            compile(group_log_bayes_factors, "settings", "dtype")(
                cavity, grid.points, linear.tasks, settings, linear.dtype
            )
        )
        if observed.level_information is not None:
            columns = self.problem.preprocessing.level_columns
            shared_logs[1:] += log_bayes_factor_changes(
                np.asarray(observed.level_information),
                *to_host((cavity, linear.tasks, state.sites)),
                grid.points,
                columns,
                settings,
            )

        # Each group's Bayes factors are divided by its largest, so that none overflows.
        log_unit = shared_logs.max(0)
        shared_factors = np.exp(shared_logs - log_unit)
        specific = None
        specific_total = np.zeros(len(log_unit))
        if self.task_specific_prior is not None and state.task_specific is not None:
            mean = np.asarray(linear.solution.mean)
            relative = observed.relative_information
            kappa = None if relative is None else np.asarray(relative)
            messages = task_messages(
                cavity, background, linear.tasks, state.working, mean, kappa, settings
            )
            specific = weigh_task_specific_effects(
                self.task_specific_prior,
                to_host(state.task_specific),
                messages,
                log_unit + np.log((shared_factors * prior.masses(search, grid)).sum(0)),
                prior.prior_weights(search),
                damping,
            )
            larger_log_unit = np.maximum(log_unit, specific.log_totals)
            shared_factors *= np.exp(log_unit - larger_log_unit)
            specific_total = np.exp(specific.log_totals - larger_log_unit)

        search = prior.update(search, shared_factors + specific_total, grid, damping)
        shared_masses = shared_factors * prior.masses(search, grid)
        total = shared_masses.sum(0) + specific_total
        tilted = Tilted(cavity, background, grid.points, settings.by_feature(shared_masses / total))
        if specific is None:
            return tilted, search, None
        tilted = tilted._replace(task_specific=specific.posterior(specific_total / total))
        return tilted, search, specific.estimates

    def _match_moments(
        self,
        state: State,
        linear: LinearStage,
        cavity: Cavity,
        tilted: Tilted,
        damping: float,
        shortcuts: Shortcuts,
    ) -> MatchedMoments:
        """Sum the task-specific components on the host, and match the moments on the backend."""
        specific_moments = None
        if tilted.task_specific is not None:
            components, probabilities = tilted.task_specific
            rotation = np.asarray(linear.tasks.forward)
            specific_moments = components.moments(probabilities, rotation, len(state.sites.scale))
        needs_limits = self.problem.hierarchy.likelihoods.is_label.any() or is_unstable(damping)
        return self.backend.compile(match_moments, "settings")(
            state,
            linear,
            cavity,
            tilted._replace(task_specific=None),
            specific_moments,
            damping,
            shortcuts.max_drift,
            self.move_limits if needs_limits else None,
            self.data.design,
            self.settings,
        )

    def _next_background_variance(
        self, state: State, linear: LinearStage, matched: MatchedMoments, damping: float
    ) -> Scalar:
        """Damp the new estimate of v₀, and keep it within the bound of its hyperprior."""
        old = state.background_variance
        if not self.settings.learns_background:
            return old
        bound = self.problem.hierarchy.max_background_variance(linear.tasks.mean_variance)
        damped = old * (matched.background_variance / old) ** damping
        return namespace(linear.tasks.forward).minimum(damped, bound)

    def _next_task_covariance(self, old: Array, matched: MatchedMoments, damping: float) -> Array:
        """Damp the new estimate of Σ, or give it a sparse inverse under the graphical lasso."""
        estimate = matched.task_covariance
        penalty = self.problem.hierarchy.task_penalty
        if penalty is None:
            return old + damping * (estimate - old)
        # This is not damped, because damping would fill in the zeros of the inverse.
        n_features = float(matched.n_informative_features)
        sparse = sparse_covariance(np.asarray(estimate), n_features, penalty)
        return self.backend.put(sparse * float(estimate.trace()) / sparse.trace())
