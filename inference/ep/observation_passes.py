"""This module makes the passes over the rows, for a fit in which each observation has a site.

The functions that take a batch give that batch's part of a sum. ``Batches`` runs them, in this
process or on Dask's workers, and adds up their results.
"""

import collections
import functools
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, namespace
from ...models._hierarchy import loadings_of
from ...models._likelihoods.tasks import TaskLikelihoods
from ..conditionals.loadings import first_loadings, sharing_tasks
from ..conditionals.weight_information import relative_information
from ..data.batches import Batch, Batches, open_batches
from ..data.problem import Problem
from ..data.regression import Data, Response
from ..numerics.backend import NUMPY, Backend, add, map_arrays, subtract, to_host
from . import tuning
from .information import information_along, information_basis
from .levels import level_information
from .linear import LinearStage, leave_one_out_variance
from .noise_factors import RowFactors
from .observation_sites import (
    ObservationSums,
    PosteriorForRows,
    observation_sites,
    posterior_for_rows,
    sum_observation_sites,
)
from .observation_updates import update_working_response
from .observations import ObservationUpdate, Residuals
from .state import Settings, State, WorkingState

# Standardised scores are clipped here, so that a few extreme ones cannot make a factor.
_MAX_STANDARDIZED_SCORE = 4


def _rough_shifts(
    batch: Batch, base_levels: Array, is_wide: bool, likelihoods: TaskLikelihoods
) -> Response:
    """Give the response of how far each count's logarithm lies from its task's base level.

    Counts start from these shifts, because a Newton step from the base level would throw the fitted
    value of a large count far beyond it. Any other observation has no shift.
    """
    predictors = likelihoods.apply(lambda likelihood: likelihood._rough_predictor, batch.targets)
    shifts = predictors - base_levels
    if batch.offsets is not None:
        shifts = shifts - batch.offsets
    return batch.response(namespace(shifts).nan_to_num(shifts), is_wide)


def _score_products(
    batch: Batch, posterior: PosteriorForRows, is_wide: bool, likelihoods: TaskLikelihoods
) -> Array:
    """Give the products among the standardised scores and a last column of ones, (P + 1, P + 1)."""
    sites = observation_sites(batch, posterior, is_wide, likelihoods)
    scores = sites.score * posterior.conditional_noise**0.5
    scores = scores.clip(-_MAX_STANDARDIZED_SCORE, _MAX_STANDARDIZED_SCORE)
    columns = np.column_stack([scores, np.ones(len(scores))])
    return (columns.T * batch.sample_weights) @ columns


def _first_factors(
    posterior: PosteriorForRows,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
    n_steps: int,
    batch: Batch,
) -> RowFactors | None:
    """Give initial values for the factors of a batch, or None if it needs none.

    If all tasks are Gaussian, one step from zero is exact, so no factors need to be kept.
    """
    if likelihoods.is_conjugate.all() or not posterior.loadings.size:
        return None
    sites = observation_sites(to_host(batch), posterior, is_wide, likelihoods, n_steps=n_steps)
    return sites.factors


def _sum_residuals(
    batch: Batch,
    posterior: PosteriorForRows,
    response_noise: Array,
    left_out_covariance: Array,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
) -> Residuals:
    """Summarise the residuals of a batch, for every task.

    ``left_out_covariance`` is that of a typical row's fitted values if the row is left out, P×P.
    Times the row's scores, it gives how far the row has pulled its own fitted values.
    """
    sites = observation_sites(batch, posterior, is_wide, likelihoods)
    errors = np.nan_to_num(batch.targets - sites.fitted + sites.score @ left_out_covariance)
    working_residuals = sites.score @ response_noise
    return Residuals(
        leave_one_out_squares=batch.sample_weights @ errors**2,
        response=batch.response(working_residuals, is_wide).of_features,
        squares=batch.sample_weights @ working_residuals**2,
    )


def _noise_added_by(loadings: Array, likelihoods: TaskLikelihoods) -> Array:
    """Give what these loadings add to a diagonal Ψ, P×P.

    They add to the variance of a count. In any other task they take the place of unique noise.
    """
    replaced_noise = np.where(likelihoods.has_unbounded_information, 0.0, (loadings**2).sum(1))
    return loadings @ loadings.T - np.diag(replaced_noise)


def _count_free_steps(problem: Problem) -> int:
    """Count the first steps of the loadings, which they take with almost no prior.

    With many features, the first iterations fit much of the noise. The prior would then shrink the
    loadings to zero, and the features would keep the noise that the tasks share. The fewer the
    features are, the less they can fit, and the fewer such steps are needed.
    """
    hierarchy = problem.hierarchy
    if not (hierarchy.learns_noise and hierarchy.n_noise_factors):
        return 0
    features_per_row = len(problem.layout.order) / problem.data.total
    return int(min(tuning.FREE_STEPS_PER_FEATURE_RATIO * features_per_row, tuning.MAX_FREE_STEPS))


class ObservationsWithSites(NamedTuple):
    """The ``Observations`` of targets that have missing values, or are not all Gaussian."""

    problem: Problem
    batches: Batches
    data: Data  # on the backend of the batches
    # The factors of each batch, which every pass replaces. They are the only part of EP's state
    # that is changed in place. Dask's workers can keep nothing, so under Dask this is None.
    row_factors: collections.deque[RowFactors | None] | None

    @classmethod
    def of(cls, problem: Problem, backend: Backend, data: Data) -> "ObservationsWithSites":
        """Open the problem's rows for passes on this backend."""
        batches = open_batches(problem, backend)
        return cls(problem, batches, data, collections.deque() if batches.rows.is_local else None)

    @property
    def likelihoods(self) -> TaskLikelihoods:
        """Give the likelihoods of the fitted tasks."""
        return self.problem.hierarchy.likelihoods

    def start(self) -> tuple[WorkingState, Array]:
        """Start each task at the level that it has without features, and counts at their logs."""
        if self.row_factors is not None:
            self.row_factors.clear()
        problem = self.problem
        data = problem.data
        likelihoods = self.likelihoods

        base_levels = problem.intercept_only_predictor()
        zero_response = map_arrays(np.zeros_like, data.response)
        intercepts = np.column_stack([zero_response.of_intercepts[:, :-1], base_levels])
        response = zero_response._replace(of_intercepts=intercepts * data.intercept_norms)
        if likelihoods.has_unbounded_information.any():
            shifts = self.batches.sum(_rough_shifts, base_levels, likelihoods=likelihoods)
            response = add(response, shifts)

        # The information of a task's observations is spread over all rows, even the missing ones.
        noise = problem.initial_noise()
        information = likelihoods.apply(
            lambda likelihood: likelihood._information, base_levels, np.diag(noise)
        )
        response_variances = data.total / (count_observations(problem) * information)
        loadings = loadings_of(noise)
        working = WorkingState(
            response=response,
            response_noise=np.diag(response_variances) + _noise_added_by(loadings, likelihoods),
            noise=noise,
            step_lengths=np.zeros(problem.n_tasks),
            scaled_score=zero_response,
            loadings=loadings,
            loadings_move=np.zeros_like(loadings),
            parameters=likelihoods.hyperprior.centre,
            level_variances=np.zeros((problem.n_tasks, len(problem.preprocessing.level_columns))),
            n_free_steps=np.array(_count_free_steps(problem), float),
        )
        return working, intercepts

    def with_first_loadings(
        self, working: WorkingState, linear: LinearStage, settings: Settings
    ) -> WorkingState:
        """Give the noise its first loadings, from the residuals of this fit. This runs on NumPy."""
        likelihoods = self.likelihoods
        working = to_host(working)
        batches = open_batches(self.problem, NUMPY)
        posterior = posterior_for_rows(to_host(linear), working, settings, batches.is_wide)
        products = batches.sum(_score_products, posterior, likelihoods=likelihoods)
        n_rows = products[-1, -1]
        score_sums = products[-1, :-1]
        centred_products = products[:-1, :-1] - np.outer(score_sums, score_sums) / n_rows

        is_sharing = sharing_tasks(likelihoods)
        loadings_of_sharing = first_loadings(
            centred_products[np.ix_(is_sharing, is_sharing)],
            n_rows,
            response_noise=posterior.conditional_noise[is_sharing],
            noise=posterior.unique_noise[is_sharing],
        )
        loadings = np.zeros((self.problem.n_tasks, loadings_of_sharing.shape[1]))
        loadings[is_sharing] = loadings_of_sharing
        added_noise = _noise_added_by(loadings, likelihoods)
        return working._replace(
            response_noise=working.response_noise + added_noise,
            noise=working.noise + added_noise,
            loadings=loadings,
            loadings_move=np.zeros_like(loadings),
        )

    def update(
        self, state: State, linear: LinearStage, damping: float, settings: Settings
    ) -> ObservationUpdate:
        """Pass over the rows, and update the working response and the noise from the sums."""
        compile = self.batches.backend.compile
        posterior = compile(posterior_for_rows, "settings", "is_wide")(
            linear, state.working, settings, self.batches.is_wide
        )
        basis = None
        varying_tasks = np.flatnonzero(self.likelihoods.has_unbounded_information)
        if len(varying_tasks):
            basis = information_basis(
                linear,
                posterior.eigenvectors,
                state.working.response_noise.diagonal(),
                self.data.intercept_norms,
                varying_tasks,
            )

        sums = self._sum_over_rows(posterior._replace(information_basis=basis))
        working = compile(update_working_response, "settings", "likelihoods")(
            state, linear, sums, basis, self.data, damping, settings, self.likelihoods
        )

        sensitivity = np.array(sums.sensitivity / self.problem.data.total)
        if basis is not None and sums.information is not None:
            # A shift matters as much as the rows that it moves are informative.
            shifts = subtract(linear.fits, state.fits)
            sensitivity[varying_tasks] = information_along(
                shifts, basis, sums.information, varying_tasks
            )

        kappa = None
        if sums.by_weight is not None:
            kappa = compile(relative_information, "likelihoods")(
                sums.by_weight, self.data, self.likelihoods
            )
        if sums.by_level is None:
            return ObservationUpdate(working, sensitivity, kappa)
        columns = self.problem.preprocessing.level_columns
        of_levels = compile(level_information, "settings")(
            sums.by_level, linear.tasks, state.sites, columns, settings
        )
        working = working._replace(level_variances=of_levels.added_variances)
        return ObservationUpdate(working, sensitivity, kappa, of_levels.relative)

    def _sum_over_rows(self, posterior: PosteriorForRows) -> ObservationSums:
        """Make the one pass of an iteration, in which each row's factors also take a step."""
        can_keep_factors = self.row_factors is not None
        n_steps = tuning.N_FIRST_FACTOR_STEPS if can_keep_factors else tuning.N_FRESH_FACTOR_STEPS
        start_factors = functools.partial(
            _first_factors, to_host(posterior), self.batches.is_wide, self.likelihoods, n_steps
        )
        return self.batches.sum_with_states(
            sum_observation_sites,
            start_factors,
            self.row_factors,
            posterior,
            likelihoods=self.likelihoods,
            sums_by_weight=self.problem.hierarchy.needs_weight_information,
        )

    def residuals(
        self, linear: LinearStage, working: WorkingState, settings: Settings
    ) -> Residuals:
        """Summarise the residuals of the Gaussian tasks, in a pass on NumPy."""
        likelihoods = self.likelihoods
        batches = open_batches(self.problem, NUMPY)
        posterior = posterior_for_rows(linear, working, settings, batches.is_wide)
        unrotate = linear.tasks.backward
        response_noise = unrotate @ unrotate.T
        rotated_variances = leave_one_out_variance(linear, self.problem.data)
        left_out_covariance = (unrotate * rotated_variances) @ unrotate.T
        of_all_tasks = batches.sum(
            _sum_residuals, posterior, response_noise, left_out_covariance, likelihoods=likelihoods
        )
        return map_arrays(lambda by_task: by_task[likelihoods.is_conjugate], of_all_tasks)


def count_observations(problem: Problem) -> np.ndarray:
    """Count the observations of each fitted task, by their sample weights, (P,)."""
    preprocessing = problem.preprocessing
    n_features = len(preprocessing.x_mean)
    return problem.source.summary.columns.total[n_features + preprocessing.fitted]
