"""The tilted marginal of each weight: a mixture over the grid, with an atom at zero."""

import numpy as np
from scipy.special import ndtr

from .._data.problem import Problem
from .state import Settings
from .updates import Tilted

_NEGLIGIBLE = 1e-9


def tilted_marginals(
    problem: Problem, settings: Settings, tilted: Tilted, backward: np.ndarray, e: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The deviation and the local false sign rate of the shrunk weights, (P, D_shrunk)."""
    order, k = problem.layout.order, settings.class_of_task
    unmix = problem.preprocessing.mixing[order][:, : len(order)]
    probabilities = np.asarray(tilted.probabilities)[:, problem.layout.group_of_column[order]]
    c, h = (np.asarray(part).T for part in tilted.cavity)
    class_shares = (backward**2 @ np.eye(settings.n_classes)[k]).T
    first, second, negative = np.zeros((3, len(order), len(k)))
    for v, p in zip(np.asarray(tilted.grid), probabilities[1:], strict=True):
        rows = np.flatnonzero(p > _NEGLIGIBLE)
        s = v * e[: settings.n_classes] / (1 + v * e[: settings.n_classes] * c)
        mean = (unmix[rows] @ (h * s[:, k])) @ backward.T
        variance = (unmix[rows] ** 2 @ s) @ class_shares
        weight = p[rows, None]
        first[rows] += weight * mean
        second[rows] += weight * (mean**2 + variance)
        negative[rows] += weight * ndtr(-mean / np.sqrt(variance + 1e-300))
    zero = probabilities[0][:, None]
    lfsr = np.clip(np.minimum(zero + negative, 1 - negative), 0, 1)
    return np.sqrt(np.maximum(second - first**2, 0)).T, lfsr.T
