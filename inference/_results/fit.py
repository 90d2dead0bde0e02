"""The record of a fit, which is all that a posterior's methods read."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._data.preprocessing import Preprocessing
from .scales import Draws, Scales
from .schema import Schema
from .weights import Weights


class Estimates(NamedTuple):
    """Summaries for the fitted tasks, on the standardised scale."""

    std: np.ndarray  # of each weight, (P, D)
    lfsr: np.ndarray
    task_covariance: np.ndarray
    noise: np.ndarray  # Ψ, P×P
    fit_variance: np.ndarray  # Var(Wx + μ) of a typical new row, (P,)
    lfsr_counts_zero: bool = False  # whether it includes the probability that the group is zero
    noise_dof: np.ndarray | None = None  # of each task's predictive Student-t; infinite if normal
    n_copies: np.ndarray | None = None  # (D,): how many features, itself included, were one column
    near_copies: np.ndarray | None = None  # (n, 2): a feature, and one that could stand in for it
    pip: np.ndarray | None = None  # (D,), under a prior with an atom


class Signal(NamedTuple):
    features: np.ndarray  # likeliest first
    probability: float
    purity: float  # the least |correlation| between two of its groups
    tasks: np.ndarray


class Chains(NamedTuple):
    """What a sampler leaves beside the weights and the scales."""

    statistics: Draws
    noise_roots: np.ndarray  # Cholesky factors of Ψ, (chain, draw, P, P), or their diagonals
    is_diagonal: bool

    def noise_variances(self) -> np.ndarray:
        squares = self.noise_roots**2
        return squares if self.is_diagonal else squares.sum(-1)

    def full_noise_roots(self) -> np.ndarray:
        roots = self.noise_roots
        return roots[..., None] * np.eye(roots.shape[-1]) if self.is_diagonal else roots


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    preprocessing: Preprocessing
    weights: Weights
    estimates: Estimates
    scales: Scales | None = None  # None where only means are held
    chains: Chains | None = None
    elbo: np.ndarray | None = None
    schema: Schema = Schema()  # noqa: RUF009
    correlations: sparse.csr_array | None = None  # between the features that a signal can hold
    signals: dict[float, list[Signal]] | None = None  # by coverage, once the draws are gone


def largest_r_hat(draws: np.ndarray) -> float:
    """ArviZ's split R-hat, over the quantities in (chain, draw, ...) that vary."""
    from arviz_stats.base import array_stats

    flat = draws.reshape(*draws.shape[:2], -1)
    flat = np.moveaxis(flat[..., np.ptp(flat, axis=(0, 1)) > 0], -1, 0)
    halves = np.concatenate(np.split(flat[..., : flat.shape[-1] // 2 * 2], 2, axis=-1), axis=1)
    with np.errstate(divide="ignore"):
        return (
            float(array_stats.rhat(halves, method="identity").max(initial=1)) if len(flat) else 1.0
        )
