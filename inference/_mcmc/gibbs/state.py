"""One state of a chain."""

from typing import NamedTuple

import numpy as np

OFF, SHARED, ALONE = 0, 1, 2
"""The kinds of group. One that acts on task p alone has the kind ``ALONE`` + p."""


class Effects(NamedTuple):
    kind: np.ndarray  # (Q,)
    point: np.ndarray  # of the grid, at which each active group has its variance v: (Q,)
    columns: np.ndarray  # the features of the active groups
    weights: np.ndarray  # theirs, P×len(columns)


class TaskCovariance(NamedTuple):
    """Σ = VVᵀ + τI, unless it is fixed."""

    matrix: np.ndarray
    loadings: np.ndarray
    tau: float


class Noise(NamedTuple):
    """Ψ, and what its prior keeps between sweeps."""

    matrix: np.ndarray
    diagonal: np.ndarray  # that an inverse Wishart is centred on, or that the factors add to
    loadings: np.ndarray  # P×factors


class State(NamedTuple):
    effects: Effects
    offsets: np.ndarray  # (P, covariates + 1)
    hyperparameters: np.ndarray  # see ``ScalePrior``
    task_covariance: TaskCovariance
    noise: Noise
    latent: np.ndarray | None  # Y with labels and gaps filled in, N×P
    parameters: np.ndarray  # the likelihoods' own, (K, P)
