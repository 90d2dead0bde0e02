"""This module holds what the effects are drawn given, and draws their variances and weights.

The background is integrated out of all these draws. The residuals R of the sparse part, in the
rotated tasks and rows, are then independent, and have the precisions λ. The *scores* are λ∘R, the
derivatives of the log-likelihood with respect to the fitted values.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from ..conditionals.group_features import Information, RotatedFeatures
from ..numerics.solver import TaskRotation
from . import tuning
from .hyperparameters import EffectPrior, LogMasses
from .random_draws import draw_indices_by_row
from .state import SHARED, TASK_SPECIFIC, Effects
from .task_sets import TaskSetPrior


@dataclasses.dataclass(frozen=True)
class Conditional:
    """This is everything that the effects are drawn given, during one sweep."""

    prior: EffectPrior
    log_masses: LogMasses  # the prior at the current hyperparameters
    set_prior: TaskSetPrior
    features: RotatedFeatures
    tasks: TaskRotation
    response: np.ndarray  # Y in the rotated tasks and rows, P×r
    precisions: np.ndarray  # λ, P×r
    has_background: bool

    @functools.cached_property
    def information(self) -> Information:
        """Give the information about each group's weights, in each rotated task."""
        # Without a background λ is constant, and each group's columns have been made orthogonal.
        return self.features.decompose(self.precisions, is_diagonal=not self.has_background)

    def scores(self, effects: Effects) -> np.ndarray:
        """Give λ∘R, P×r, for the residuals that these effects leave."""
        fits = self.tasks.forward @ effects.weights @ self.features.matrix[effects.columns]
        return self.precisions * (self.response - fits)

    def positions_of_type(self, effects: Effects, effect_type: int) -> np.ndarray:
        """Find the positions in ``effects.columns`` of the features that have this effect type."""
        groups = self.features.group_of_column[effects.columns]
        return np.flatnonzero(effects.types[groups] == effect_type)

    def task_sets(self, effects: Effects) -> np.ndarray:
        """Tell which tasks take part in each group's task-specific effect, if it has one, Q×P."""
        positions = self.positions_of_type(effects, TASK_SPECIFIC)
        groups = self.features.group_of_column[effects.columns[positions]]
        takes_part = np.zeros((self.features.n_groups, self.prior.n_tasks), bool)
        takes_part[groups] = effects.weights[:, positions].T != 0
        return takes_part

    def shared_variances(self, grid_indices: np.ndarray | int) -> np.ndarray:
        """Give a shared effect's prior variances v·e_k, with the rotated tasks on axis −2."""
        return self.prior.grid.points[grid_indices] * np.asarray(self.tasks.variances)[:, None]

    def variances_at(self, effects: Effects, positions: np.ndarray) -> np.ndarray:
        """Give the variance v of the features at these positions in ``effects.columns``."""
        groups = self.features.group_of_column[effects.columns[positions]]
        return self.prior.grid.points[effects.grid_indices[groups]]


class VariancePosterior(NamedTuple):
    """This is the posterior of the variance v of each active group, given its weights.

        p(v | W_i) ∝ π(v) v^(−n/2) exp(−q/2v)

    The group has n weights that are not zero. Their squared length is q, in units of their prior
    covariance at v = 1.
    """

    groups: np.ndarray  # those that are active
    n_weights: int  # of all those groups
    log_factors: np.ndarray  # ln(π(v) v^(−n/2)), (groups, grid points)
    exponents: np.ndarray  # q/2v, (groups, grid points)

    @classmethod
    def of(cls, effects: Effects, given: Conditional) -> "VariancePosterior":
        """Tabulate the posterior on the grid of variances."""
        prior, tasks, log_masses = given.prior, given.tasks, given.log_masses
        groups = np.flatnonzero(effects.types)
        is_shared = effects.types[groups] == SHARED
        # For each active column, this is the position of its group among the active groups.
        owners = np.searchsorted(groups, given.features.group_of_column[effects.columns])

        squares_by_column = np.where(
            is_shared[owners],
            (1 / tasks.variances) @ (tasks.forward @ effects.weights) ** 2,
            (effects.weights**2).sum(0) / prior.task_variance,
        )
        q = np.bincount(owners, squares_by_column)
        n_tasks = effects.n_tasks_by_group(given.features.group_of_column)[groups]
        n = np.bincount(owners) * np.where(is_shared, prior.n_tasks, n_tasks)

        shared_log_prior = log_masses.shared[prior.shared_rows(log_masses, groups)]
        log_prior = np.where(is_shared[:, None], shared_log_prior, log_masses.task_specific)
        log_factors = log_prior - n[:, None] * prior.log_grid / 2
        return cls(groups, int(n.sum()), log_factors, q[:, None] / prior.grid.points / 2)

    def log_density_at(self, scale: float) -> float:
        """Give the log prior density of the weights times this factor, with its Jacobian."""
        log_masses = self.log_factors - scale**2 * self.exponents
        largest = log_masses.max(1)
        by_group = largest + np.log(np.exp(log_masses - largest[:, None]).sum(1))
        return by_group.sum() + self.n_weights * np.log(scale)


def draw_variances(rng: np.random.Generator, effects: Effects, given: Conditional) -> Effects:
    """Draw the variance v of each active group, given its weights."""
    posterior = VariancePosterior.of(effects, given)
    grid_indices = effects.grid_indices.copy()
    grid_indices[posterior.groups] = draw_indices_by_row(
        rng, posterior.log_factors - posterior.exponents, rows=np.arange(len(posterior.groups))
    )
    return effects._replace(grid_indices=grid_indices)


class Block(NamedTuple):
    """A block is some active features of one effect type, whose weights are treated jointly.

    The weights are independent between the block's K tasks. For shared effects those are all the
    rotated tasks. For task-specific effects they are one task that takes part in all the effects,
    and the effects' weights in the other tasks are held.
    The weights are measured in units of ``prior_std``, so that their prior is N(0, I).
    """

    prior_std: np.ndarray  # (K, features)
    task_variances: np.ndarray  # the prior variance of a weight at v = 1, (K,)
    to_tasks: np.ndarray  # maps the block's tasks to the unrotated tasks, P×K
    precisions: np.ndarray  # λ, K×r
    weights_outside: np.ndarray  # the effects' weights, with zeros in place of the block's
    scores: np.ndarray  # λ∘R without the block's weights, K×r
    features: np.ndarray  # the block's part of X̃ᵀ, (features, r)

    @classmethod
    def of(
        cls, effects: Effects, task: int | None, positions: np.ndarray, given: Conditional
    ) -> "Block":
        """Make a block of the features at these positions in ``effects.columns``.

        ``task`` is the block's one task, or None for a block of shared effects.
        """
        weights_outside = effects.weights.copy()
        weights_outside[slice(None) if task is None else task, positions] = 0
        scores = given.scores(effects._replace(weights=weights_outside))
        precisions = given.precisions

        if task is None:
            to_tasks = np.asarray(given.tasks.backward)
            task_variances = np.asarray(given.tasks.variances)
        else:
            to_tasks = np.eye(given.prior.n_tasks)[:, [task]]
            task_variances = np.array([given.prior.task_variance])
            rotated_task = np.asarray(given.tasks.forward[:, [task]].T)
            precisions = rotated_task**2 @ precisions
            scores = rotated_task @ scores

        return cls(
            prior_std=np.sqrt(np.outer(task_variances, given.variances_at(effects, positions))),
            task_variances=task_variances,
            to_tasks=to_tasks,
            precisions=precisions,
            weights_outside=weights_outside,
            scores=scores,
            features=given.features.matrix[effects.columns[positions]],
        )

    def cross_information(self, candidates: np.ndarray) -> np.ndarray:
        """Give the information between the block's weights and the weights of any features.

        ``candidates`` holds those features' rows of X̃ᵀ. The result is prior_std·X̃ᵀ diag(λ_k) X̃,
        (K, block's features, candidates).
        """
        n_candidates, n_rows = candidates.shape
        weighted = (self.features * self.precisions[:, None]).reshape(self.prior_std.size, n_rows)
        products = (weighted @ candidates.T).reshape(*self.prior_std.shape, n_candidates)
        return products * self.prior_std[..., None]

    def solve(self, right_sides: np.ndarray) -> np.ndarray:
        """Multiply by the posterior covariance of the block's weights, in each of its tasks."""
        information = self.cross_information(self.features) * self.prior_std[:, None]
        return np.linalg.solve(information + np.eye(len(self.features)), right_sides)


def max_block_size(given: Conditional) -> int:
    """Give the most features that a block can have. The work grows as the square of its size."""
    affordable = np.sqrt(tuning.MAX_BLOCK_WORK / max(given.precisions.size, 1))
    return min(tuning.MAX_BLOCK_SIZE, 1 + int(affordable))


def draw_block(
    rng: np.random.Generator,
    effects: Effects,
    task: int | None,
    positions: np.ndarray,
    given: Conditional,
) -> Effects:
    """Draw the weights of a block, as ``Block.of`` defines it, from their joint posterior.

    If the data and the prior mean are each perturbed by a draw of their noise, then the posterior
    mean is a draw from the posterior.
    """
    block = Block.of(effects, task, positions, given)
    score_noise = np.sqrt(block.precisions) * rng.standard_normal(block.scores.shape)
    prior_noise = rng.standard_normal(block.prior_std.shape)
    perturbed = block.prior_std * ((block.scores + score_noise) @ block.features.T) + prior_noise
    standardized = block.solve(perturbed[..., None])[..., 0]

    weights = block.weights_outside
    weights[:, positions] += block.to_tasks @ (block.prior_std * standardized)
    return effects._replace(weights=weights)


def draw_shared_weights(rng: np.random.Generator, effects: Effects, given: Conditional) -> Effects:
    """Draw the weights of all shared effects jointly, or a random block if they are too many."""
    positions = rng.permutation(given.positions_of_type(effects, SHARED))
    return draw_block(rng, effects, None, positions[: max_block_size(given)], given)
