"""Simulated targets and log-likelihoods for draws of W, in the user's units."""

import functools
from typing import NamedTuple

import numpy as np

from .._data.tables import Matrix
from .._helpers.memory import require_memory
from .fit import Fit
from .prediction import Mixture, cell_log_densities, filled_rows


class Predictors(NamedTuple):
    f: np.ndarray  # (chain, draw, N, P)
    noise_root: np.ndarray  # Ψ's Cholesky factor, (P, P) or (chain, draw, P, P)


def predictors(
    fit: Fit, rng: np.random.Generator, features: Matrix, weights: np.ndarray, root: np.ndarray
) -> Predictors:
    """``weights`` and ``root`` are internal. A missing feature adds its share of noise."""
    record = fit.preprocessing
    filled, from_gaps = filled_rows(fit, features)
    n_cells = weights.shape[0] * weights.shape[1] * len(filled) * len(record.y_mean)
    require_memory(6 * n_cells, "Draws for every row", "Ask for fewer draws, or pass fewer rows.")
    rows = record.internal_features(filled)
    f = record.y_mean + record.y_scale * record.all_tasks(rows @ weights.mT)
    if from_gaps.any():
        f += np.sqrt(from_gaps) * rng.normal(size=f.shape)
    return Predictors(f, record.y_scale[:, None] * record.task_matrix(root))


def simulate(fit: Fit, rng: np.random.Generator, given: Predictors) -> np.ndarray:
    residuals = rng.normal(size=given.f.shape) @ given.noise_root.mT
    simulated = fit.preprocessing.likelihoods.apply(
        lambda kind: functools.partial(kind._simulate, rng),
        given.f,
        residuals,
        (given.noise_root**2).sum(-1)[..., None, :],
    )
    return np.asarray(simulated)


def _conditionals(
    given: Predictors, targets: np.ndarray, on_all_others: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and noise variance of each cell, given other cells that its row has."""
    f, noise = given.f.copy(), given.noise_root @ given.noise_root.mT
    variance = np.ones_like(f) * np.einsum("...aa->...a", noise)[..., None, :]
    patterns, pattern_of_row = np.unique(~np.isnan(targets), axis=0, return_inverse=True)
    for k, tasks in enumerate(map(np.flatnonzero, patterns)):
        cells = (..., *np.ix_(pattern_of_row == k, tasks))
        block = noise[(..., *np.ix_(tasks, tasks))]
        whiten = np.linalg.inv(block if on_all_others else np.linalg.cholesky(block))
        diagonal = np.einsum("...aa->...a", whiten)[..., None, :]
        f[cells] = targets[cells] - (targets[cells] - f[cells]) @ whiten.mT / diagonal
        variance[cells] = 1 / diagonal if on_all_others else diagonal**-2
    return f, variance


def log_likelihoods(fit: Fit, given: Predictors, targets: np.ndarray, by: str) -> np.ndarray:
    """Of each cell, and zero for a missing one.

    By cell, each is given the rest of its row. By row, it is given those before it, so that the sum
    is the row's joint density. The two differ only where the noise is correlated. A cell that is
    not Gaussian is always taken alone.
    """
    f, noise = given.f, (given.noise_root**2).sum(-1)[..., None, :]
    if np.tril(given.noise_root, -1).any():
        working = fit.preprocessing.encoding.working_targets(targets)
        gaussian = np.where(fit.preprocessing.likelihoods.is_conjugate, working, np.nan)
        f, noise = _conditionals(given, gaussian, on_all_others=by == "cell")
    return cell_log_densities(fit, targets, Mixture(f, np.zeros(f.shape[-1]), noise))
