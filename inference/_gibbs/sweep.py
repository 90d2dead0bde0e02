"""One sweep of a chain, and where a chain starts."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...models._arrays import correlation_of
from ...models._constants import INTERCEPT_VARIANCE
from ...models._hierarchy import Hierarchy
from .._data.problem import Problem
from .._data.regression import Data, residual_products
from .._numerics.design import GramDesign, RowDesign
from .._numerics.solver import rotate_tasks
from .._results.fit import Guess
from . import tuning
from .covariances import NoisePrior, as_factors, draw_task_covariance, task_matrix
from .effects import EffectUpdates
from .latent import LatentCells
from .moves import draw_weights, exchange, regroup
from .scale_prior import Masses, ScalePrior
from .state import SHARED, Effects, State, TaskCovariance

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


def _of_columns(data: Data, columns: np.ndarray) -> Data:
    return data._replace(
        design=GramDesign(data.design.matrix[columns[:, None], columns]),
        response=data.response._replace(of_features=data.response.of_features[:, columns]),
    )


@dataclasses.dataclass(frozen=True)
class Sampler:
    hierarchy: Hierarchy
    data: Data  # with G, however wide
    updates: EffectUpdates
    noise_prior: NoisePrior | None
    cells: LatentCells | None
    guess: Guess

    @classmethod
    def of(cls, problem: Problem, guess: Guess) -> "Sampler":
        hierarchy, data, layout = problem.hierarchy, problem.data, problem.layout
        noise_proportion = min((np.diag(guess.noise) / data.target_variance).min(), 1.0)
        prior = ScalePrior(problem, noise_proportion)
        matrix = np.asarray(data.design.matrix)
        gram = matrix.T @ matrix if isinstance(data.design, RowDesign) else matrix
        updates = EffectUpdates.of(prior, gram, layout.sizes[layout.group_order])
        response = data.response._replace(of_features=data.design.cross(data.response.of_features))
        cells = None if problem.is_complete else LatentCells.of(problem)
        counts = np.full(problem.n_tasks, data.total) if cells is None else cells.counts
        return cls(
            hierarchy=hierarchy,
            data=data._replace(design=GramDesign(updates.features.gram), response=response),
            updates=updates,
            noise_prior=NoisePrior.of(problem, counts),
            cells=cells,
            guess=guess,
        )

    def start(self, from_guess: bool) -> Draw:
        """With the guess's clear groups shared among the tasks, or with every group off."""
        prior, features, data = self.updates.prior, self.updates.features, self.data
        weights, intercepts = np.hsplit(self.guess.weights, [len(features.group)])
        z_squared = features.squares * ((1 / np.diag(self.guess.noise)) @ weights**2)
        is_on = from_guess & (np.bincount(features.group, z_squared) > tuning.STARTING_Z_SQUARED)
        sizes = np.bincount(features.group, (weights**2).mean(0)) / np.diff(features.edges)
        point = np.searchsorted(prior.grid.points[:-1], sizes / prior.units.mean())
        columns = np.flatnonzero(is_on[features.group])
        variances = np.diag(self.guess.noise) if from_guess else data.target_variance
        if self.hierarchy.noise == "shared" and data.has_noise.any():
            variances = np.where(data.has_noise, variances[data.has_noise].mean(), 1.0)
        n_factors = 0 if self.noise_prior is None else self.noise_prior.n_factors
        noise = as_factors(correlation_of(self.guess.noise), variances, n_factors)
        if (fixed := self.hierarchy.noise_covariance) is not None:
            noise = noise._replace(matrix=fixed, diagonal=np.diag(fixed))
        tau = prior.units[0] / (1 if self.hierarchy.holds_scale else 1 + self.hierarchy.rank)
        state = State(
            effects=Effects(SHARED * is_on, point, columns, weights[:, columns]),
            intercepts=intercepts,
            hyperparameters=prior.start,
            task_covariance=TaskCovariance(np.zeros((len(variances), self.hierarchy.rank)), tau),
            noise=noise,
            latent=None
            if self.cells is None
            else np.clip(0, *self.cells.intervals(self.guess.parameters)),
            parameters=self.guess.parameters,
        )
        return Draw(
            state, prior.masses(prior.start), np.linalg.cholesky(noise.matrix), np.nan, np.zeros(0)
        )

    def sweep(self, rng: np.random.Generator, last: Draw, is_plain: bool = False) -> Draw:
        """Draw everything once, each part given the rest.

        A *plain* sweep has no task-specific effects. Early on, they would take
        up a shared signal that has not been found yet, and be slow to give it back.
        """
        (state, masses, root, *_), updates, data = last, self.updates, self.data
        latent, parameters = state.latent, state.parameters
        if self.cells is not None:
            latent, parameters = self.cells.draw(rng, state)
            data = self.cells.completed(data, latent)
        tasks = rotate_tasks(
            root, task_matrix(self.hierarchy, state.task_covariance, state.noise.matrix)
        )
        allowed = masses._replace(of_kind=masses.of_kind - [0, 0, _BARRED]) if is_plain else masses
        effects = updates.draw_groups(rng, state.effects, allowed, tasks, data)
        effect_type = SHARED
        if self.hierarchy.has_point_mass and updates.prior.has_task_specific and rng.random() < 0.5:
            effects = regroup(rng, updates, effects, allowed, tasks, data)
        elif self.hierarchy.has_point_mass:
            effects, effect_type = exchange(rng, updates, effects, allowed, tasks, data)
        for own in dict.fromkeys([effect_type, SHARED]):
            effects = draw_weights(rng, updates, effects, own, tasks, data)
        effects = updates.draw_variances(rng, effects, masses, tasks)
        hyperparameters, masses = updates.prior.draw_hyperparameters(
            rng, state.hyperparameters, masses, effects
        )
        shared, roots = updates.of_kind(effects, SHARED)
        white = effects.weights[:, shared] / roots
        task_covariance, of_effects = draw_task_covariance(
            rng, state.task_covariance, white, state.noise.matrix, self.hierarchy
        )

        intercepts, noise = draw_intercepts(rng, data, root), state.noise
        active = _of_columns(data, effects.columns)
        fits = active.fits(effects.weights, intercepts)
        products = np.asarray(residual_products(active, fits))
        if (prior := self.noise_prior) is not None:
            noise = prior.draw(rng, noise, products, of_effects)
            root = np.linalg.cholesky(noise.matrix)
        log_determinant = 2 * np.log(np.sqrt(2 * np.pi) * np.diag(root)).sum()
        deviance = np.trace(np.linalg.solve(noise.matrix, products)) + data.total * log_determinant
        state = State(
            effects, intercepts, hyperparameters, task_covariance, noise, latent, parameters
        )
        return Draw(state, masses, root, -deviance / 2, np.asarray(fits.squares()))
