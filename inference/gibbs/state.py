"""One state of a chain."""

from typing import NamedTuple

import numpy as np

OFF, SHARED, TASK_SPECIFIC = 0, 1, 2
"""The kinds of group. One that acts on task p alone has the kind ``TASK_SPECIFIC`` + p."""


class Effects(NamedTuple):
    kind: np.ndarray  # (Q,)
    point: np.ndarray  # of the grid, at which each active group has its variance v: (Q,)
    columns: np.ndarray  # the features of the active groups
    weights: np.ndarray  # theirs, P×len(columns)


class TaskCovariance(NamedTuple):
    """Σ = VVᵀ + τC, unless it is fixed."""

    loadings: np.ndarray
    tau: float


class Noise(NamedTuple):
    """Ψ = LLᵀ + diag(d), unless it is fixed."""

    matrix: np.ndarray
    diagonal: np.ndarray
    loadings: np.ndarray  # P×factors


class State(NamedTuple):
    effects: Effects
    intercepts: np.ndarray  # (P, covariates + 1)
    hyperparameters: np.ndarray  # see ``EffectPrior``
    task_covariance: TaskCovariance
    noise: Noise
    background: float  # v₀, or zero if there is none
    dense_fits: np.ndarray  # the background's, on the axes: P×r
    latent: np.ndarray | None  # Y with labels and missing values filled in, N×P
    parameters: np.ndarray  # the likelihoods' own, (K, P)


def accepts(rng: np.random.Generator, log_ratio: np.ndarray | float) -> np.ndarray:
    """The Metropolis test, for each of these ratios."""
    return np.asarray(log_ratio > -rng.standard_exponential(np.shape(log_ratio)))
