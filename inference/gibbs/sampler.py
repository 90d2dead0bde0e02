"""This module prepares all that the chains share, and gives the state in which a chain starts."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...models._arrays import correlation_of
from ...models._constants import BACKGROUND_PRIOR, NOISE_FLOOR
from ...models._hierarchy import Hierarchy
from ..conditionals.background import Eigenbasis
from ..conditionals.group_features import RotatedFeatures
from ..data.problem import Problem
from ..data.regression import Data, residual_products
from ..numerics.design import RowDesign
from ..posterior.fit import InitialValues
from . import tuning
from .hyperparameters import EffectPrior, LogMasses
from .latent import LatentTargets
from .moves import collinear_clusters
from .noise import NoiseSampler, initial_noise
from .state import OFF, SHARED, Effects, Noise, State, TaskCovariance


class Draw(NamedTuple):
    """This is a chain's state after a sweep, with the values that the sweep derived from it."""

    state: State
    log_masses: LogMasses  # the prior at the state's hyperparameters
    noise_root: np.ndarray  # the Cholesky factor of Ψ
    log_likelihood: float  # of Y with its latent values filled in
    fit_squares: np.ndarray  # each task's sum of squared fitted values, (P,)


def _initial_noise_correlation(problem: Problem, initial_values: InitialValues) -> np.ndarray:
    """Give the correlations of the preliminary fit's residuals.

    The fit's estimate of the noise correlations is shrunk. From there, a chain would need a hundred
    sweeps to find that replicates differ by no noise, and on the way it could give all the noise to
    the background and stay there. That estimate is used only if some task is not Gaussian, or if
    there are too few rows for the residuals' correlations.
    """
    is_gaussian = problem.hierarchy.likelihoods.is_conjugate
    has_enough_rows = problem.source.summary.n_rows > problem.n_tasks + 2
    if not is_gaussian.all() or not has_enough_rows:
        return np.asarray(correlation_of(initial_values.noise))
    data = problem.data
    products = residual_products(data, data.fits(*problem.split(initial_values.weights)))
    floor = NOISE_FLOOR * data.total * np.diag(data.target_variance)
    return np.asarray(correlation_of(products + floor))


@dataclasses.dataclass(frozen=True)
class Sampler:
    """This holds everything that is the same in all sweeps of all chains."""

    hierarchy: Hierarchy
    data: Data  # in the rotated rows
    components: Eigenbasis  # the principal components that are the rotated rows
    features: RotatedFeatures
    clusters: np.ndarray  # of collinear features: see ``moves.collinear_clusters``
    prior: EffectPrior
    noise_sampler: NoiseSampler | None  # None if Ψ is fixed
    latent_targets: LatentTargets | None  # None if every target is Gaussian and complete
    has_free_scale: bool  # whether the data say nothing of the scale of the latent values
    initial_values: InitialValues  # from a preliminary fit
    initial_noise_correlation: np.ndarray

    @classmethod
    def of(cls, problem: Problem, initial_values: InitialValues) -> "Sampler":
        """Rotate the rows, and prepare each step of the sweep."""
        data = problem.data
        components = Eigenbasis.of(data.design, np.asarray(problem.hierarchy.background_weights))
        features = RotatedFeatures(components.features, problem.layout)
        rotated_targets = data.response.of_features @ components.response_rotation
        rotated_data = data._replace(
            design=RowDesign(components.features.T),
            response=data.response._replace(of_features=rotated_targets),
        )

        if problem.is_complete:
            latent_targets = None
            residual_counts = np.full(problem.n_tasks, data.total)
        else:
            latent_targets = LatentTargets.of(problem, components)
            residual_counts = latent_targets.residual_counts()

        noise_proportions = np.diag(initial_values.noise) / data.target_variance
        return cls(
            hierarchy=problem.hierarchy,
            data=rotated_data,
            # The matrix that rotated the targets is large, and is not needed again.
            components=components._replace(response_rotation=np.zeros(0)),
            features=features,
            clusters=collinear_clusters(features),
            prior=EffectPrior(problem, noise_proportion=min(noise_proportions.min(), 1.0)),
            noise_sampler=NoiseSampler.of(problem, residual_counts),
            latent_targets=latent_targets,
            has_free_scale=latent_targets is not None and latent_targets.have_free_scale(),
            initial_values=initial_values,
            initial_noise_correlation=_initial_noise_correlation(problem, initial_values),
        )

    def split(self, weights: np.ndarray) -> list[np.ndarray]:
        """Split internal weights into those of the shrunk features and the intercepts."""
        return np.hsplit(weights, [self.features.n_columns])

    def sparse_fits(self, effects: Effects) -> np.ndarray:
        """Give the fitted values of the sparse part in the rotated rows, P×r."""
        return effects.weights @ self.components.features[effects.columns]

    def start(self, *, from_fit: bool) -> Draw:
        """Give a chain's first state, either from the preliminary fit or with every group off."""
        weights, intercepts = self.split(self.initial_values.weights)
        parameters = self.initial_values.parameters
        latent_targets = None
        if self.latent_targets is not None:
            latent_targets = np.clip(0, *self.latent_targets.intervals(parameters))

        state = State(
            effects=self._initial_effects(weights, from_fit),
            intercepts=intercepts,
            hyperparameters=self.prior.initial_hyperparameters,
            rate_proportions=np.ones_like(self.prior.rates) / len(self.prior.rates),
            task_covariance=self._initial_task_covariance(),
            noise=self._initial_noise(from_fit),
            background_variance=self._initial_background_variance(),
            background_fits=np.zeros_like(self.data.response.of_features),
            latent_targets=latent_targets,
            likelihood_parameters=parameters,
        )
        return Draw(
            state=state,
            log_masses=self.prior.log_masses(state.hyperparameters),
            noise_root=np.linalg.cholesky(state.noise.matrix),
            log_likelihood=np.nan,
            fit_squares=np.zeros(0),
        )

    def _initial_effects(self, weights: np.ndarray, from_fit: bool) -> Effects:
        """Give a shared effect to each group whose weights are clear in the fit, or to none."""
        features = self.features
        group_of_column = features.group_of_column
        types = np.full(features.n_groups, OFF)
        if from_fit:
            noise_precisions = 1 / np.diag(self.initial_values.noise)
            z_squared = features.norms**2 * (noise_precisions @ weights**2)
            types[np.bincount(group_of_column, z_squared) > tuning.MIN_INITIAL_Z_SQUARED] = SHARED

        mean_squares = np.bincount(group_of_column, (weights**2).mean(0)) / features.group_sizes
        variances = mean_squares / self.prior.task_variance
        grid_indices = np.searchsorted(self.prior.grid.points[:-1], variances)
        columns = np.flatnonzero(types[group_of_column])
        return Effects(types, grid_indices, columns, weights[:, columns])

    def _initial_task_covariance(self) -> TaskCovariance:
        """Give V = 0, and the τ that the prior expects, or 1 if the scale of Σ is held."""
        hierarchy = self.hierarchy
        tau = self.prior.task_variance
        if not hierarchy.holds_scale:
            tau /= 1 + hierarchy.rank
        return TaskCovariance(np.zeros((hierarchy.n_tasks, hierarchy.rank)), tau)

    def _initial_noise(self, from_fit: bool) -> Noise:
        """Give Ψ the fit's noise variances, or else the whole variance of each target."""
        fixed = self.hierarchy.noise_covariance
        if fixed is not None:
            return Noise(fixed, np.diag(fixed), loadings=np.zeros((len(fixed), 0)))
        has_noise = self.data.has_noise
        variances = np.diag(self.initial_values.noise) if from_fit else self.data.target_variance
        if self.hierarchy.noise == "shared" and has_noise.any():
            variances = np.where(has_noise, variances[has_noise].mean(), 1.0)
        n_factors = self.hierarchy.n_noise_factors
        return initial_noise(self.initial_noise_correlation, variances, n_factors)

    @property
    def max_background_variance(self) -> float:
        """Give the upper bound of the hyperprior of v₀."""
        return float(self.hierarchy.max_background_variance(self.hierarchy.task_variance))

    def _initial_background_variance(self) -> float:
        """Give v₀ its fixed value or its prior median, or zero if there is no background."""
        if not self.hierarchy.has_background:
            return 0.0
        prior_median = np.exp(BACKGROUND_PRIOR.centre) / self.features.n_columns
        return self.hierarchy.background_variance or min(prior_median, self.max_background_variance)
