"""One sweep of a chain, and where a chain starts."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...models._arrays import correlation_of
from ...models._constants import BACKGROUND_PRIOR, INTERCEPT_VARIANCE, NOISE_FLOOR
from ...models._hierarchy import Hierarchy
from ..conditionals.background import Axes
from ..conditionals.group_features import Features
from ..data.problem import Problem
from ..data.regression import Data, residual_products
from ..numerics.design import RowDesign
from ..numerics.solver import TaskRotation, rotate_tasks
from ..posterior.fit import InitialValues
from . import background, tuning
from .covariances import (
    NoisePrior,
    Scatter,
    as_factors,
    draw_effects_scatter,
    draw_task_covariance,
    task_matrix,
)
from .effects import Conditional, EffectUpdates
from .hyperparameters import EffectPrior, Masses
from .latent import LatentCells
from .moves import draw_shared_weights, exchange, regroup
from .scan import draw_groups
from .state import SHARED, Effects, Noise, State, TaskCovariance

_BARRED = 1e12
"""Taken from ln of the prior of a task-specific effect, to rule it out."""


class Draw(NamedTuple):
    state: State
    masses: Masses  # at its hyperparameters
    noise_root: np.ndarray  # Ψ's Cholesky factor
    log_likelihood: float  # of Y with its latent cells filled in
    fit_squares: np.ndarray


def draw_intercepts(rng: np.random.Generator, data: Data, noise_root: np.ndarray) -> np.ndarray:
    """Each column has the precision |x|²Ψ⁻¹ + I/25, which Ψ's eigenvectors make diagonal."""
    values, vectors = np.linalg.eigh(noise_root @ noise_root.T)
    variance = 1 / (data.intercept_norms / values[:, None] + 1 / INTERCEPT_VARIANCE)
    mean = variance * (vectors.T @ data.response.of_intercepts) / values[:, None]
    return vectors @ (mean + np.sqrt(variance) * rng.standard_normal(mean.shape))


def _first_noise_correlation(problem: Problem, guess: InitialValues) -> np.ndarray:
    """Give the correlations of the guess's residuals, or without enough rows those of its noise.

    The guess shrinks its noise correlations. From there, a chain would need a hundred sweeps to
    find that replicates differ by no noise, and on the way it could give all the noise to the
    background and stay there.
    """
    data, is_gaussian = problem.data, problem.hierarchy.likelihoods.is_conjugate
    if not is_gaussian.all() or problem.source.summary.n_rows <= problem.n_tasks + 2:
        return np.asarray(correlation_of(guess.noise))
    products = residual_products(data, data.fits(*problem.split(guess.weights)))
    floor = NOISE_FLOOR * data.total * np.diag(data.target_variance)
    return np.asarray(correlation_of(products + floor))


@dataclasses.dataclass(frozen=True)
class Sampler:
    hierarchy: Hierarchy
    data: Data  # whose rows are the axes
    axes: Axes
    updates: EffectUpdates
    noise_prior: NoisePrior | None
    cells: LatentCells | None
    guess: InitialValues
    first_correlation: np.ndarray  # of the noise, where every chain starts

    @classmethod
    def of(cls, problem: Problem, guess: InitialValues) -> "Sampler":
        hierarchy, data = problem.hierarchy, problem.data
        noise_proportion = min((np.diag(guess.noise) / data.target_variance).min(), 1.0)
        axes = Axes.of(data.design, np.asarray(hierarchy.background_weights))
        features = Features(axes.features, problem.layout)
        response = data.response._replace(of_features=data.response.of_features @ axes.of_response)
        cells = None if problem.is_complete else LatentCells.of(problem, axes)
        counts = np.full(problem.n_tasks, data.total) if cells is None else cells.counts
        return cls(
            hierarchy=hierarchy,
            data=data._replace(design=RowDesign(axes.features.T), response=response),
            axes=axes._replace(of_response=np.zeros(0)),
            updates=EffectUpdates.of(EffectPrior(problem, noise_proportion), features),
            noise_prior=NoisePrior.of(problem, counts),
            cells=cells,
            guess=guess,
            first_correlation=_first_noise_correlation(problem, guess),
        )

    def start(self, from_guess: bool) -> Draw:
        """With the guess's clear groups shared among the tasks, or with every group off."""
        prior, features, data = self.updates.prior, self.updates.features, self.data
        weights, intercepts = np.hsplit(self.guess.weights, [len(features.group)])
        z_squared = features.norms**2 * ((1 / np.diag(self.guess.noise)) @ weights**2)
        is_on = from_guess & (np.bincount(features.group, z_squared) > tuning.STARTING_Z_SQUARED)
        sizes = np.bincount(features.group, (weights**2).mean(0)) / np.diff(features.edges)
        point = np.searchsorted(prior.grid.points[:-1], sizes / prior.units.mean())
        columns = np.flatnonzero(is_on[features.group])
        variances = np.diag(self.guess.noise) if from_guess else data.target_variance
        if self.hierarchy.noise == "shared" and data.has_noise.any():
            variances = np.where(data.has_noise, variances[data.has_noise].mean(), 1.0)
        n_factors = 0 if self.noise_prior is None else self.noise_prior.n_factors
        noise = as_factors(self.first_correlation, variances, n_factors)
        if (fixed := self.hierarchy.noise_covariance) is not None:
            noise = noise._replace(matrix=fixed, diagonal=np.diag(fixed))
        tau = prior.units[0] / (1 if self.hierarchy.holds_scale else 1 + self.hierarchy.rank)
        state = State(
            effects=Effects(SHARED * is_on, point, columns, weights[:, columns]),
            intercepts=intercepts,
            hyperparameters=prior.start,
            task_covariance=TaskCovariance(np.zeros((len(variances), self.hierarchy.rank)), tau),
            noise=noise,
            background=self.hierarchy.has_background
            * (
                self.hierarchy.background_variance
                or np.exp(BACKGROUND_PRIOR.centre) / len(features.group)
            ),
            dense_fits=np.zeros_like(data.response.of_features),
            latent=None
            if self.cells is None
            else np.clip(0, *self.cells.intervals(self.guess.parameters)),
            parameters=self.guess.parameters,
        )
        return Draw(
            state, prior.masses(prior.start), np.linalg.cholesky(noise.matrix), np.nan, np.zeros(0)
        )

    def _draw_effects(
        self,
        rng: np.random.Generator,
        state: State,
        masses: Masses,
        tasks: TaskRotation,
        data: Data,
    ) -> Effects:
        updates, forward = self.updates, np.asarray(tasks.forward)
        precisions = self.axes.precisions(state.background * np.asarray(tasks.variances))
        curvatures = updates.features.curvatures(precisions, forward, not state.background)
        given = Conditional(tasks, forward @ data.response.of_features, precisions, curvatures)
        effects = draw_groups(rng, updates, state.effects, masses, given)
        if self.hierarchy.has_point_mass:
            move = regroup if updates.prior.has_task_specific and rng.random() < 0.5 else exchange
            effects = move(rng, updates, effects, masses, given)
        return draw_shared_weights(rng, updates, effects, given)

    def _draw_background_variance(
        self,
        rng: np.random.Generator,
        state: State,
        tasks: TaskRotation,
        data: Data,
        residuals: np.ndarray,
    ) -> State:
        """The size of Ψ moves with it."""
        on_axes = data.fits(state.effects.weights, state.intercepts, data.response.of_features)
        off_axes, noise = np.asarray(residual_products(data, on_axes)), state.noise
        of_noise = self.noise_prior and self.noise_prior.of_factor(noise, off_axes)
        variance, factor = background.draw_variance(
            rng, state.background, residuals, self.axes, tasks, of_noise
        )
        noise = Noise(factor * noise.matrix, factor * noise.diagonal, factor**0.5 * noise.loadings)
        return state._replace(background=variance, noise=noise)

    def _draw_dense(
        self, rng: np.random.Generator, state: State, root: np.ndarray, residuals: np.ndarray
    ) -> tuple[State, Scatter]:
        """Σ and the background's fits, and what all the weights then say of the noise.

        Along an axis that says little, a draw of the background would only hold Σ where it is, so
        there it stays integrated out until Σ has been drawn.
        """
        hierarchy, noise, spectrum = self.hierarchy, state.noise.matrix, self.axes.spectrum

        def rotation(drawn: TaskCovariance) -> TaskRotation:
            return rotate_tasks(root, task_matrix(hierarchy, drawn, noise))

        shared, roots = self.updates.of_kind(state.effects, SHARED)
        white, drawn = state.effects.weights[:, shared] / roots, state.task_covariance
        if not (variance := state.background):
            drawn = draw_task_covariance(rng, drawn, white, noise, hierarchy, lambda _: 0.0)
            scatter = draw_effects_scatter(rng, drawn, white, noise, hierarchy)
            return state._replace(task_covariance=drawn), scatter
        tasks, fits = rotation(drawn), np.empty_like(residuals)
        variances = variance * spectrum
        gain = np.mean(self.updates.prior.units / np.diag(self.guess.noise))
        weak = ~(strong := gain * variances > tuning.INFORMATIVE_GAIN)
        fits[:, strong] = background.draw_fits(rng, residuals[:, strong], variances[strong], tasks)
        drawn = draw_task_covariance(
            rng,
            drawn,
            np.hstack([white, fits[:, strong] / variances[strong] ** 0.5]),
            noise,
            hierarchy,
            lambda trial: background.log_marginal(
                residuals[:, weak], variances[weak], rotation(trial)
            ),
        )
        fits[:, weak] = background.draw_fits(
            rng, residuals[:, weak], variances[weak], rotation(drawn)
        )
        white = np.hstack([white, fits / variances**0.5])
        state = state._replace(task_covariance=drawn, dense_fits=fits)
        return state, draw_effects_scatter(rng, drawn, white, noise, hierarchy)

    def sparse_fits(self, effects: Effects) -> np.ndarray:
        return effects.weights @ self.axes.features[effects.columns]

    def sweep(self, rng: np.random.Generator, last: Draw, is_plain: bool = False) -> Draw:
        """Draw everything once.

        A *plain* sweep has no task-specific effects. Early on, they would take up a shared signal
        that has not been found yet, and be slow to give it back.
        """
        (state, masses, root, *_), updates, data = last, self.updates, self.data
        if self.cells is not None:
            latent, parameters = self.cells.draw(
                rng, state, self.sparse_fits(state.effects) + state.dense_fits
            )
            state = state._replace(latent=latent, parameters=parameters)
            data = self.cells.completed(data, latent)
        tasks = rotate_tasks(
            root, task_matrix(self.hierarchy, state.task_covariance, state.noise.matrix)
        )
        allowed = masses._replace(of_kind=masses.of_kind - [0, 0, _BARRED]) if is_plain else masses
        effects = updates.draw_variances(
            rng, self._draw_effects(rng, state, allowed, tasks, data), masses, tasks
        )
        hyperparameters, masses = updates.prior.draw_hyperparameters(
            rng, state.hyperparameters, masses, effects
        )
        state = state._replace(effects=effects, hyperparameters=hyperparameters)
        sparse = self.sparse_fits(effects)
        residuals = np.asarray(data.response.of_features - sparse)
        if state.background and self.hierarchy.background_variance is None:
            state = self._draw_background_variance(rng, state, tasks, data, residuals)
            root = np.linalg.cholesky(state.noise.matrix)
        state, of_effects = self._draw_dense(rng, state, root, residuals)
        intercepts, noise = draw_intercepts(rng, data, root), state.noise
        fits = data.fits(effects.weights, intercepts, sparse + state.dense_fits)
        products = np.asarray(residual_products(data, fits))
        if (prior := self.noise_prior) is not None:
            noise = prior.draw(rng, noise, products, of_effects)
            root = np.linalg.cholesky(noise.matrix)
        log_determinant = 2 * np.log(np.sqrt(2 * np.pi) * np.diag(root)).sum()
        deviance = np.trace(np.linalg.solve(noise.matrix, products)) + data.total * log_determinant
        state = state._replace(intercepts=intercepts, noise=noise)
        return Draw(state, masses, root, -deviance / 2, np.asarray(fits.squares()))
