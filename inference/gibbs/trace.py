"""This module stores the draws of the chains. The sparse part of W is stored as sparse."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..posterior.weights import DrawnWeights, SampledWeights, SparseWeights
from . import background
from .sampler import Draw, Sampler
from .state import TASK_SPECIFIC, Effects, State
from .task_covariance import task_covariance_matrix


class DenseValues(NamedTuple):
    """These are the values of a draw whose shapes are the same in every draw.

    In a ``Trace``, each has the leading axes (chain, draw).
    """

    log_likelihood: np.ndarray
    n_active: np.ndarray  # the number of active groups
    fit_squares: np.ndarray  # each task's sum of squared fitted values, (P,)
    hyperparameters: np.ndarray
    rate_proportions: np.ndarray  # π
    loadings: np.ndarray  # V
    tau: np.ndarray
    likelihood_parameters: np.ndarray
    background_variance: np.ndarray
    background_weights: np.ndarray  # B, P×D; or P×0 if there is no background
    noise_root: np.ndarray  # the Cholesky factor of Ψ, or its diagonal if the noise is independent


class StoredDraw(NamedTuple):
    """This is what is stored of one draw."""

    dense: DenseValues
    weights: np.ndarray  # the sparse part's weights and the intercepts that are not zero, by task
    columns: np.ndarray  # the column of each of those weights
    n_weights_by_task: np.ndarray
    active_groups: np.ndarray
    variance_bins: np.ndarray  # 1 + the grid index of each active group; bin 0 stands for off


class Trace(NamedTuple):
    """This holds the stored draws of all the chains."""

    dense: DenseValues
    sparse_weights: SparseWeights  # the sparse part, and the intercepts
    variance_bins: sparse.csr_array  # (chain · draw, Q), in solver order

    def mean_weights(self, chain: int, draws: slice) -> np.ndarray:
        """Give the mean of W, with its background, over some draws of one chain."""
        mean = self.sparse_weights.mean_of(chain, draws)
        background_weights = self.dense.background_weights[chain, draws]
        mean[:, : background_weights.shape[-1]] += background_weights.mean(0)
        return mean

    def total_weights(self) -> DrawnWeights:
        """Give the draws of W, the sum of the sparse part and the background."""
        *leading_shape, n_features = self.dense.background_weights.shape
        if not n_features:
            return self.sparse_weights
        draws = self.sparse_weights.matrix.toarray().reshape(*leading_shape, -1)
        draws[..., :n_features] += self.dense.background_weights
        return SampledWeights(draws)

    def inclusion_by_chain(self) -> np.ndarray:
        """Give the proportion of each chain's draws in which each group is active, (chains, Q)."""
        n_chains, n_draws = self.dense.n_active.shape
        rows_by_chain = np.arange(n_chains * n_draws).reshape(n_chains, n_draws)
        return np.array([(self.variance_bins[rows] > 0).sum(0) / n_draws for rows in rows_by_chain])


def _draw_background_weights(
    rng: np.random.Generator, sampler: Sampler, state: State
) -> np.ndarray:
    """Draw B. A sweep needs only its fits, so B itself is drawn only for a draw that is stored."""
    hierarchy = sampler.hierarchy
    if not hierarchy.has_background:
        return np.zeros((hierarchy.n_tasks, 0))
    covariance = task_covariance_matrix(hierarchy, state.task_covariance, state.noise.matrix)
    return background.draw_weights(
        rng, state.background_fits, state.background_variance, covariance, sampler.components
    )


def _variance_bins(sampler: Sampler, effects: Effects, groups: np.ndarray) -> np.ndarray:
    """Give the bin of each of these active groups' variances.

    A task-specific effect is stored with the mean of its variance over all P tasks.
    """
    log_grid = sampler.prior.log_grid
    is_task_specific = effects.types[groups] == TASK_SPECIFIC
    set_sizes = effects.n_tasks_by_group(sampler.features.group_of_column)[groups[is_task_specific]]
    n_steps_down = np.log(sampler.prior.n_tasks / set_sizes) / (log_grid[1] - log_grid[0])
    grid_indices = effects.grid_indices[groups]
    grid_indices[is_task_specific] -= n_steps_down.round().astype(int)
    return 1 + grid_indices.clip(0).astype(np.int16)


def store_draw(rng: np.random.Generator, sampler: Sampler, draw: Draw) -> StoredDraw:
    """Reduce a draw to what is stored of it."""
    state = draw.state
    effects = state.effects
    active_groups = np.flatnonzero(effects.types)
    is_correlated = sampler.hierarchy.noise == "correlated"
    dense = DenseValues(
        log_likelihood=np.array(draw.log_likelihood),
        n_active=np.array(len(active_groups)),
        fit_squares=draw.fit_squares,
        hyperparameters=state.hyperparameters,
        rate_proportions=state.rate_proportions,
        loadings=state.task_covariance.loadings,
        tau=np.array(state.task_covariance.tau),
        likelihood_parameters=state.likelihood_parameters,
        background_variance=np.array(state.background_variance),
        background_weights=_draw_background_weights(rng, sampler, state),
        noise_root=draw.noise_root if is_correlated else np.diag(draw.noise_root).copy(),
    )

    weights = np.hstack([effects.weights, state.intercepts])
    intercept_columns = sampler.features.n_columns + np.arange(state.intercepts.shape[1])
    columns = np.append(effects.columns, intercept_columns).astype(np.int32)
    is_nonzero = weights != 0
    return StoredDraw(
        dense=dense,
        weights=weights[is_nonzero],
        columns=columns[is_nonzero.nonzero()[1]],
        n_weights_by_task=is_nonzero.sum(1),
        active_groups=active_groups.astype(np.int32),
        variance_bins=_variance_bins(sampler, effects, active_groups),
    )


def _sparse_rows(
    values: np.ndarray, columns: np.ndarray, row_lengths: np.ndarray, n_columns: int
) -> sparse.csr_array:
    """Make a sparse matrix from its entries, which are listed row by row."""
    index_type = sparse.get_index_dtype(maxval=len(values))
    row_starts = np.append(0, row_lengths.cumsum()).astype(index_type)
    return sparse.csr_array((values, columns, row_starts), shape=(row_lengths.size, n_columns))


def stack_draws(sampler: Sampler, chains: list[list[StoredDraw]]) -> Trace:
    """Join the stored draws of all the chains, which have the same length."""
    n_chains = len(chains)
    n_draws = len(chains[0])
    draws = [draw for chain in chains for draw in chain]
    dense = DenseValues._make(
        np.reshape(field, (n_chains, n_draws, *field[0].shape))
        for field in zip(*(draw.dense for draw in draws), strict=True)
    )
    weights = _sparse_rows(
        values=np.concatenate([draw.weights for draw in draws]),
        columns=np.concatenate([draw.columns for draw in draws]),
        row_lengths=np.concatenate([draw.n_weights_by_task for draw in draws]),
        n_columns=sampler.initial_values.weights.shape[1],
    )
    variance_bins = _sparse_rows(
        values=np.concatenate([draw.variance_bins for draw in draws]),
        columns=np.concatenate([draw.active_groups for draw in draws]),
        row_lengths=dense.n_active,
        n_columns=sampler.features.n_groups,
    )
    return Trace(dense, SparseWeights(weights, n_chains, n_draws), variance_bins)
