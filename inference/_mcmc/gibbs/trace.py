"""What is kept of the draws. The weights and the groups are kept sparse."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._results.weights import SparseWeights
from .state import ALONE
from .sweep import Draw, Sampler


class Dense(NamedTuple):
    """Of one draw; in a trace, each has the leading axes (chain, draw)."""

    log_likelihood: np.ndarray
    n_active: np.ndarray
    fit_squares: np.ndarray  # Σ_n f_np², (P,)
    hyperparameters: np.ndarray
    loadings: np.ndarray
    tau: np.ndarray
    parameters: np.ndarray
    noise_root: np.ndarray  # or its diagonal, unless the noise is correlated


class Kept(NamedTuple):
    dense: Dense
    weights: np.ndarray  # those that are not zero, task by task
    columns: np.ndarray  # of each
    per_task: np.ndarray  # their count
    groups: np.ndarray  # the active ones
    cells: np.ndarray  # 1 + the point of each


class Trace(NamedTuple):
    dense: Dense
    weights: SparseWeights
    cells: sparse.csr_array  # (chain · draw, Q), in solver order; zero is off

    def inclusion_by_chain(self) -> np.ndarray:
        chains = np.arange(self.cells.shape[0]).reshape(self.dense.n_active.shape)
        return np.array([(self.cells[rows] > 0).sum(0) / len(rows) for rows in chains])


def keep(sampler: Sampler, draw: Draw) -> Kept:
    """A one-task effect is kept as the point with the same mean variance over the tasks."""
    state, (kind, point, columns, weights) = draw.state, draw.state.effects
    log_points, n_shrunk = sampler.updates.prior.log_points, len(sampler.updates.features.group)
    weights = np.hstack([weights, state.offsets])
    columns = np.append(columns, n_shrunk + np.arange(state.offsets.shape[1])).astype(np.int32)
    groups, is_kept = np.flatnonzero(kind), weights != 0
    shift = round(np.log(len(weights)) / (log_points[1] - log_points[0]))
    is_correlated = sampler.hierarchy.noise == "correlated"
    dense = Dense(
        log_likelihood=np.array(draw.log_likelihood),
        n_active=np.array(len(groups)),
        fit_squares=draw.fit_squares,
        hyperparameters=state.hyperparameters,
        parameters=state.parameters,
        loadings=state.task_covariance.loadings,
        tau=np.array(state.task_covariance.tau),
        noise_root=draw.noise_root if is_correlated else np.diag(draw.noise_root).copy(),
    )
    return Kept(
        dense=dense,
        weights=weights[is_kept],
        columns=columns[is_kept.nonzero()[1]],
        per_task=is_kept.sum(1),
        groups=groups.astype(np.int32),
        cells=1 + np.maximum(point[groups] - shift * (kind[groups] >= ALONE), 0).astype(np.int16),
    )


def stacked(sampler: Sampler, chains: list[list[Kept]]) -> Trace:
    draws = [kept for chain in chains for kept in chain]
    of_dense, *parts = zip(*draws, strict=True)
    weights, columns, per_task, groups, cells = map(np.concatenate, parts)
    dense = Dense._make(
        np.reshape(part, (len(chains), len(chains[0]), *part[0].shape))
        for part in zip(*of_dense, strict=True)
    )
    width, n_groups = sampler.guess.weights.shape[1], len(sampler.hierarchy.layout.sizes)

    def rows(
        values: np.ndarray, at: np.ndarray, counts: np.ndarray, width: int
    ) -> sparse.csr_array:
        starts = np.append(0, counts.cumsum()).astype(sparse.get_index_dtype(maxval=len(values)))
        return sparse.csr_array((values, at, starts), shape=(counts.size, width))

    return Trace(
        dense=dense,
        weights=SparseWeights(rows(weights, columns, per_task, width), *dense.n_active.shape),
        cells=rows(cells, groups, dense.n_active, n_groups),
    )
