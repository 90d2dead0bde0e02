"""This module defines what is fixed during a fit, the hyperparameters, and q after a sweep."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ....models._arrays import Blocks
from ....models._constants import BACKGROUND_PRIOR
from ....models._layout import Layout
from ....models.priors import family_of
from ...conditionals import background, weight_information
from ...conditionals.hyperparameter_search import SearchState
from ...conditionals.statement_search import search_for
from ...conditionals.task_specific_prior import TaskSpecificEstimates, TaskSpecificPrior
from ...data.problem import Problem
from ...data.regression import Fits, Intercepts, Response
from ...numerics.grid import Grid
from ...numerics.solver import TaskRotation, rotate_tasks
from ...posterior.factors import GroupCovariances
from ...posterior.fit import InitialValues
from ...posterior.groups import LikelihoodMessages
from .moments import Moments
from .targets import RowPass, RowPasses
from .task_specific import SpecificPosterior
from .weights import ConditionalPosterior, GroupBatch

# The grid must resolve what a group's weights say of ln v, which is sharper the more weights the
# group has. So the grid's spacing in ln v is this over the root of their number...
_SPACING_FOR_ONE_WEIGHT = 2
# ...but it stays between these limits.
_MIN_GRID_SPACING = 0.1
_MAX_GRID_SPACING = 0.4
# The grid still reaches low enough if the noise proves this many times smaller than at the start.
_NOISE_MARGIN = 10


class WeightInformation(NamedTuple):
    """This gives each weight of the original tasks its own information, in P×D arrays.

    ``conditionals.weight_information`` says why task-specific effects need it.
    """

    factors: np.ndarray  # κ
    centre: np.ndarray  # the sparse weights at which the working response keeps its score


class Hyperparameters(NamedTuple):
    """This holds all that is fixed during a sweep, including q(V), q(Ω_i) and the response."""

    search: SearchState  # for the hyperparameters of the prior of v
    task_specific: TaskSpecificEstimates | None  # None without task-specific effects
    noise: np.ndarray  # Ψ
    noise_loadings: np.ndarray  # L, which has no columns unless the rows have latent factors
    noise_loadings_move: np.ndarray  # the last step of L
    residual_shape: np.ndarray  # C, which is all of Σ if there are no loadings
    loadings: np.ndarray  # U
    background_variance: float  # v₀
    group_roots: Blocks  # the Cholesky factors of ⟨Ω_i⁻¹⟩⁻¹, for each batch
    group_covariances: GroupCovariances  # q(Ω_i) for each batch; None without an inverse Wishart
    wishart_hyperparameters: np.ndarray  # on their unconstrained scales
    likelihood_parameters: np.ndarray
    response: Response  # of Y, or of the working response that stands in for it
    response_noise: np.ndarray  # the noise covariance of that response, which for Y itself is Ψ
    own_information: WeightInformation | None = None  # only if some targets are not Gaussian
    lasso_strength: float = 1.0  # the proportion of a graphical lasso's penalty that is in force
    n_steps: int = 0  # that have been taken since the start

    def background_variances(self, tasks: TaskRotation) -> np.ndarray:
        """Give v₀e, the variance of the background of each rotated task, (P,)."""
        return np.asarray(self.background_variance * tasks.variances)


class State(NamedTuple):
    """This is q after a sweep. Each tuple has an item for each batch of groups."""

    hyperparameters: Hyperparameters
    tasks: TaskRotation
    precisions: np.ndarray  # λ
    grid: Grid
    messages: tuple[LikelihoodMessages, ...]
    posteriors: tuple[ConditionalPosterior, ...]
    specific_posteriors: tuple[SpecificPosterior, ...]  # empty without task-specific effects
    moments: tuple[Moments, ...]
    sparse_mean: np.ndarray  # ⟨W⟩ of the rotated tasks, P×D
    residuals: np.ndarray  # R
    fit_variances: np.ndarray  # of the sparse part's rotated fitted values, P×r
    intercepts: Intercepts
    row_pass: RowPass | None = None  # None if all targets are observed Gaussians
    # This is the ELBO, with the correction of ``targets.py`` and the hyperparameters' log priors.
    objective: float = -np.inf

    def unrotated_sparse_mean(self) -> np.ndarray:
        """Give ⟨W⟩ of the original tasks, P×D."""
        return np.asarray(self.tasks.backward @ self.sparse_mean)

    def leverages(self) -> list[np.ndarray]:
        """List the leverages of the groups of each batch."""
        return [posterior.leverage for posterior in self.posteriors]

    def variance_probabilities(self) -> np.ndarray:
        """Give q(v_i), the probabilities of zero and of each grid point, (1 + points, groups)."""
        return np.hstack([posterior.probabilities for posterior in self.posteriors])

    def null_probabilities(self) -> np.ndarray:
        """Give the probability that each group has no sparse effect of either kind, (groups,)."""
        has_no_shared_effect = self.variance_probabilities()[0]
        if not self.specific_posteriors:
            return has_no_shared_effect
        by_batch = [posterior.group_probabilities() for posterior in self.specific_posteriors]
        return (has_no_shared_effect - np.concatenate(by_batch)).clip(0)

    def degrees_of_freedom(self) -> np.ndarray:
        """Give the sum over the rows of the leverage of W + B, for each rotated task, (P,)."""
        return (1 - self.precisions + self.precisions**2 * self.fit_variances).sum(1)

    def mean_squared_residuals(self) -> np.ndarray:
        """Give the expected square of each residual that the sparse part leaves, P×r."""
        return self.residuals**2 + self.fit_variances


def _group_batches(layout: Layout, rotated_features: np.ndarray) -> list[GroupBatch]:
    """Cut X̃ᵀ, D×r, into the batches of groups of one size."""
    n_directions = rotated_features.shape[1]
    batches = []
    first_group = 0
    for (n_groups, size), columns in zip(layout.shapes, layout.column_slices, strict=True):
        features = rotated_features[columns].reshape(n_groups, size, n_directions)
        groups = slice(first_group, first_group + n_groups)
        batches.append(GroupBatch(features, groups, columns))
        first_group += n_groups
    return batches


def _count_grid_points(problem: Problem, signal_to_noise: float) -> int:
    """Give the number of points that cover the range of ln v at a fine enough spacing."""
    max_weights_per_group = problem.n_tasks * problem.layout.sizes.max()
    spacing = _SPACING_FOR_ONE_WEIGHT / np.sqrt(max_weights_per_group)
    spacing = np.clip(spacing, _MIN_GRID_SPACING, _MAX_GRID_SPACING)
    # A grid of two points has only the ends, whose distance does not depend on the size of Σ.
    ends = problem.log_variances(2, 1.0, 1 / signal_to_noise, None)
    return int(np.ptp(ends) / spacing)


def _task_specific_prior(problem: Problem) -> TaskSpecificPrior | None:
    """Give the prior of any task-specific effects. It expects one of all the groups to have one."""
    if not problem.hierarchy.has_task_specific_effects:
        return None
    prior = TaskSpecificPrior.of(problem.hierarchy)
    # The hierarchy does not count the features that screening has excluded.
    log_count_ratio = np.log1p(problem.n_excluded / (len(problem.layout.sizes) + 1))
    centre = prior.odds_hyperprior.centre - log_count_ratio
    return prior._replace(odds_hyperprior=prior.odds_hyperprior._replace(centre=centre))


class Setup:
    """This holds everything about a fit that no sweep changes."""

    def __init__(self, problem: Problem, initial_values: InitialValues):
        hierarchy = problem.hierarchy
        self.problem = problem
        self.hierarchy = hierarchy
        self.data = problem.data
        self.initial_values = initial_values
        self.search = search_for(problem)
        self.task_specific_prior = _task_specific_prior(problem)

        if problem.excluded is None:
            background_weights = np.asarray(hierarchy.background_weights)
            self.eigenbasis = background.Eigenbasis.of(problem.data.design, background_weights)
        else:
            self.eigenbasis = background.Eigenbasis(*problem.excluded.eigenbasis_fields)
        self.group_batches = _group_batches(problem.layout, self.eigenbasis.features)

        self.has_full_noise = hierarchy.noise == "correlated" and bool(
            hierarchy.likelihoods.is_conjugate.all()
        )
        # Observed Gaussian targets need only their sufficient statistics.
        self.row_passes = None
        if not problem.is_complete:
            self.row_passes = RowPasses(problem, has_full_noise=self.has_full_noise)
        self.tau = hierarchy.fixed_tau or 1.0
        self.n_features = len(problem.layout.order) + problem.n_excluded
        # Z has a column for each feature's sparse effect, and another for its background.
        self.n_latent_columns = (2 if hierarchy.has_background else 1) * self.n_features

        # These three settle the grid of variances.
        if hierarchy.task_covariance is None:
            self.task_variance = self.tau
        else:
            self.task_variance = float(np.diag(hierarchy.task_covariance).mean())
        variance_ratios = self.data.target_variance / np.diag(initial_values.noise)
        self.signal_to_noise = _NOISE_MARGIN * float(np.max(variance_ratios))
        self.n_grid_points = _count_grid_points(problem, self.signal_to_noise)

    @functools.cached_property
    def rotated_targets(self) -> np.ndarray:
        """Give Y along the eigenvectors, for the sweeps that need no working response."""
        return np.asarray(self.data.response.of_features @ self.eigenbasis.response_rotation)

    @functools.cached_property
    def informative_sizes(self) -> np.ndarray:
        """Give each feature's typical size in the rows that inform its weight, (D,)."""
        return weight_information.informative_sizes(self.problem)

    @property
    def n_shrinking_columns(self) -> int:
        """Give the number of imaginary columns of W, with the covariance C, that shrink Σ.

        A point estimate of U fits the sampling error of the weights, where the posterior would
        average over its directions. The shared prior would then take the effects that act on only
        some tasks, and a background would take part of the noise. A model that has either has Σ
        shrunk by P + 1 columns, as under EP.
        """
        is_shrunk = self.hierarchy.has_background or self.task_specific_prior is not None
        return self.problem.n_tasks + 1 if is_shrunk and self.hierarchy.rank else 0

    @property
    def has_exact_sweeps(self) -> bool:
        """Say whether every update climbs the objective, so that a short step cannot lower it."""
        has_exact_factors = self.row_passes is None and self.task_specific_prior is None
        has_exact_prior = family_of(self.hierarchy.prior) != "coupled" and not self.holds_scale
        return has_exact_factors and has_exact_prior and not self.n_shrinking_columns

    @property
    def holds_scale(self) -> bool:
        """Say whether τ must follow the loadings, so that S keeps a mean diagonal of 1."""
        return self.hierarchy.holds_scale and self.hierarchy.rank > 0

    def tau_of(self, hyperparameters: Hyperparameters) -> float:
        """Give the τ in S = τ(C + UUᵀ)."""
        if not self.holds_scale:
            return self.tau
        return float(1 / (1 + (hyperparameters.loadings**2).sum(1).mean()))

    @property
    def learns_background(self) -> bool:
        """Say whether there is a background whose variance v₀ is not fixed."""
        return self.hierarchy.has_background and self.hierarchy.background_variance is None

    def log_background_prior(self, tasks: TaskRotation, variance: Any) -> Any:
        """Give the log prior density of ln v₀, from the variance that the background explains."""
        explained = variance * self.n_features * float(tasks.mean_variance)
        return BACKGROUND_PRIOR.log_density(np.log(explained))

    def grid(self, search: SearchState) -> Grid:
        """Lay out the grid of variances for the prior's present hyperparameters."""
        return self.search.grid(
            search, self.n_grid_points, self.task_variance, self.signal_to_noise
        )

    def task_specific_odds(self, hyperparameters: Hyperparameters) -> np.ndarray:
        """Give the prior odds of each task-specific component, (rates, points, groups)."""
        assert self.task_specific_prior is not None
        assert hyperparameters.task_specific is not None
        odds = self.task_specific_prior.odds(hyperparameters.task_specific)
        prior_weights = self.search.prior_weights(hyperparameters.search)
        return odds[..., None] * (prior_weights * self.task_specific_prior.is_allowed)

    def rotate_tasks(self, hyperparameters: Hyperparameters) -> TaskRotation:
        """Find the rotation that whitens the response's noise, and makes S diagonal."""
        loadings = hyperparameters.loadings
        shape = hyperparameters.residual_shape + loadings @ loadings.T
        covariance = self.tau_of(hyperparameters) * shape
        return rotate_tasks(np.linalg.cholesky(hyperparameters.response_noise), covariance)

    def precisions(self, hyperparameters: Hyperparameters, tasks: TaskRotation) -> np.ndarray:
        """Give λ, P×r."""
        return self.eigenbasis.precisions(hyperparameters.background_variances(tasks))

    def residuals(
        self, hyperparameters: Hyperparameters, tasks: TaskRotation, sparse_mean: np.ndarray
    ) -> np.ndarray:
        """Give R, P×r, for a mean of the sparse part whose tasks are not rotated."""
        if self.problem.is_complete:
            response = self.rotated_targets
        else:
            of_features = np.asarray(hyperparameters.response.of_features)
            response = of_features @ self.eigenbasis.response_rotation
        return np.asarray(tasks.forward @ (response - sparse_mean @ self.eigenbasis.features))

    def mean_weights(self, state: State) -> np.ndarray:
        """Give ⟨W + B⟩ of the original tasks, P×D."""
        background_variances = state.hyperparameters.background_variances(state.tasks)
        background_mean = self.eigenbasis.mean(background_variances, state.residuals)
        return np.asarray(state.tasks.backward @ (state.sparse_mean + background_mean))

    def fits(self, state: State) -> Fits:
        """Give the mean fitted values, which include the background of any excluded features."""
        weights = self.mean_weights(state)
        if self.problem.excluded is None:
            return self.data.fits(weights, state.intercepts.mean)
        sparse_fits = state.sparse_mean @ self.eigenbasis.features
        background_fits = (1 - state.precisions) * state.residuals
        rotated_fits = sparse_fits + background_fits
        response = state.tasks.backward @ rotated_fits @ self.eigenbasis.response_rotation.T
        return self.data.fits(weights, state.intercepts.mean, response)
