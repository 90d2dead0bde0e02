"""The prior of a group's variance, 1/γ, as masses on a geometric grid."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...models.priors import Custom, Prior, family_of

_LOG_NEGLIGIBLE = -460.0
"""No mass is less, so that its log is finite, and exp never takes its slow path of underflow."""
_LOG_RANGE = 300.0
_CELL_NODES, _CELL_WEIGHTS = np.polynomial.legendre.leggauss(3)
_TAIL_STEP = 0.5
_TAIL_DISTANCES = np.exp(np.arange(-7, 18, _TAIL_STEP))


class _Rule(NamedTuple):
    """A quadrature in ln(1/γ): Gauss–Legendre in each cell, and geometric steps along each tail.

    A node lies at ``steps`` spacings, and ``distance`` beyond that, from the first point.
    """

    steps: np.ndarray
    distance: np.ndarray
    weights: np.ndarray  # within a cell, per unit of spacing
    cells: np.ndarray  # indicators, (nodes, 1 + points)


@functools.cache
def _rule(n_points: int) -> _Rule:
    n_tail, points = len(_TAIL_DISTANCES), np.arange(n_points)
    inner = (points[:, None] + _CELL_NODES / 2).ravel()
    cell = [np.zeros(n_tail, int), np.repeat(1 + points, 3), np.full(n_tail, n_points)]
    tail_weights = _TAIL_STEP * _TAIL_DISTANCES
    return _Rule(
        steps=np.concatenate([np.full(n_tail, -0.5), inner, np.full(n_tail, n_points - 0.5)]),
        distance=np.concatenate([-_TAIL_DISTANCES, 0 * inner, _TAIL_DISTANCES]),
        weights=np.concatenate([tail_weights, np.tile(_CELL_WEIGHTS / 2, n_points), tail_weights]),
        cells=np.eye(1 + n_points)[np.concatenate(cell)],
    )


def _custom_log_density(distribution: Any, log_gamma: np.ndarray) -> np.ndarray:
    """Beyond the range of floating point, the tail goes on as the power law that it ends in."""

    def at(t: np.ndarray) -> np.ndarray:
        value = np.asarray(distribution.log_prob(np.exp(t))) + t
        return np.where(distribution.support(np.exp(t)) & ~np.isnan(value), value, -np.inf)

    within = log_gamma.clip(-_LOG_RANGE, _LOG_RANGE)
    at_edge, inside = at(within), at(within - np.sign(log_gamma - within))
    return at_edge + np.nan_to_num(np.minimum(at_edge - inside, 0)) * np.abs(log_gamma - within)


class Grid:
    """Geometric points, each with a cell around it. Below the first cell counts as zero."""

    def __init__(self, points: np.ndarray):
        self.points, self.rule = points, _rule(len(points))
        spacing, rule = np.log(points[1] / points[0]), self.rule
        self.log_gamma = -(np.log(points[0]) + spacing * rule.steps + rule.distance)
        self.log_weights = np.log(np.where(rule.distance == 0, spacing, 1.0) * rule.weights)
        gamma = np.exp(self.log_gamma.clip(-_LOG_RANGE, _LOG_RANGE))
        self.gig_statistics = np.array([self.log_gamma, -0.5 / gamma, -0.5 * gamma])

    def masses(
        self, priors: Sequence[Prior], factors: np.ndarray, n_tasks: int, sizes: np.ndarray
    ) -> np.ndarray:
        """π, (priors, sizes, 1 + points): the mass of factor/γ below the grid, then in each cell.

        The priors are one variant with different hyperparameters, and each has its factor. The
        last cell takes the upper tail, unless the prior is improper.
        """
        if isinstance(priors[0], Custom):
            log_gamma = self.log_gamma + np.log(factors)[:, None, None]
            density = _custom_log_density(priors[0].distribution, log_gamma).repeat(len(sizes), 1)
        else:
            parameters = np.empty((len(priors), len(sizes), 3))
            for row, prior, factor in zip(parameters, priors, factors.tolist(), strict=True):
                omega, chi, phi = prior.gig(n_tasks, sizes)
                row[:, 0], row[:, 1], row[:, 2] = omega, chi / factor, phi * factor
            density = parameters @ self.gig_statistics
        density += self.log_weights
        if family_of(priors[0]) == "improper":
            density[..., self.rule.distance > 0] = -np.inf
        density -= density.max(-1, keepdims=True)
        masses = np.exp(density.clip(_LOG_NEGLIGIBLE)) @ self.rule.cells
        return masses / masses.sum(-1, keepdims=True)
