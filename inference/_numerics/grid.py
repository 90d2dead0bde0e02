"""The prior of a group's variance, 1/γ, as masses on a grid."""

import functools

import numpy as np

from ...models._mixing import Groups, gig_parameters
from ...models._search_space import SearchSpace
from ...models.priors import Prior, family_of, has_closed_forms
from .backend import JAX

_LOG_NEGLIGIBLE = -460.0
"""No mass is less, so that its log is finite, and exp never takes its slow path of underflow."""
_LOG_RANGE = 300.0
_CELL_NODES, _CELL_WEIGHTS = np.polynomial.legendre.leggauss(3)
_TAIL_DISTANCES = np.exp(np.arange(-7, 18, 0.5))
_TAIL_WEIGHTS = 0.5 * _TAIL_DISTANCES


def cell_edges(points: np.ndarray) -> np.ndarray:
    """In ln v: halfway between the points, and as far again beyond the first and the last."""
    t = np.log(points)
    return np.concatenate(
        [[1.5 * t[0] - t[1] / 2], (t[:-1] + t[1:]) / 2, [1.5 * t[-1] - t[-2] / 2]]
    )


@functools.cache
def _cell_of_node(n_points: int) -> np.ndarray:
    """Indicators, (nodes, 2 + points): the lower tail, each cell, and the upper tail."""
    counts = [len(_TAIL_DISTANCES), *[len(_CELL_NODES)] * n_points, len(_TAIL_DISTANCES)]
    return np.repeat(np.eye(2 + n_points), counts, axis=0)


class Grid:
    """Rising points, each with a cell around it. Below the first cell counts as zero."""

    def __init__(self, points: np.ndarray):
        """The rule is Gauss–Legendre in each cell, and geometric steps along each tail."""
        self.points, self.edges = points, (edges := cell_edges(points))
        half = np.diff(edges)[:, None] / 2
        inner = (edges[:-1, None] + half * (1 + _CELL_NODES)).ravel()
        log_gamma = -np.concatenate(
            [edges[0] - _TAIL_DISTANCES, inner, edges[-1] + _TAIL_DISTANCES]
        )
        weights = np.concatenate([_TAIL_WEIGHTS, (half * _CELL_WEIGHTS).ravel(), _TAIL_WEIGHTS])
        gamma = np.exp(log_gamma.clip(-_LOG_RANGE, _LOG_RANGE))
        self.log_weights = np.log(weights)
        self.gig_statistics = np.array([log_gamma, -0.5 / gamma, -0.5 * gamma])

    def _gig_masses(
        self, space: SearchSpace[Prior], points: np.ndarray, factors: np.ndarray, groups: Groups
    ) -> np.ndarray:
        parameters = np.empty((len(points), len(groups.sizes), 3))
        for row, point, factor in zip(parameters, points, factors.tolist(), strict=True):
            omega, chi, phi = gig_parameters(space.at(point), groups)
            row[:, 0], row[:, 1], row[:, 2] = omega, chi / factor, phi * factor
        density = parameters @ self.gig_statistics + self.log_weights
        if family_of(space.declaration) == "improper":
            density[..., -len(_TAIL_DISTANCES) :] = -np.inf
        density -= density.max(-1, keepdims=True)
        return np.exp(np.maximum(density, _LOG_NEGLIGIBLE)) @ _cell_of_node(len(self.points))

    def _other_masses(
        self, space: SearchSpace[Prior], points: np.ndarray, factors: np.ndarray, groups: Groups
    ) -> np.ndarray:
        from .quadrature import cell_masses  # loads JAX

        edges, tail = np.log(factors)[:, None] - self.edges, (_TAIL_DISTANCES, _TAIL_WEIGHTS)
        with JAX.float64():
            compiled = JAX.compile(cell_masses, "prior", "n_tasks")
            masses = compiled(space.declaration, points, edges, tail, *groups)
        return np.maximum(np.asarray(masses), np.exp(_LOG_NEGLIGIBLE))

    def masses(
        self, space: SearchSpace[Prior], points: np.ndarray, factors: np.ndarray, groups: Groups
    ) -> np.ndarray:
        """π, (points, groups, 1 + grid points): the mass of factor/γ below the grid, then in each
        cell, at some points of the prior's search that each have a factor.

        The last cell takes the upper tail, unless the prior is improper.
        """
        integrate = self._gig_masses if has_closed_forms(space.declaration) else self._other_masses
        masses = integrate(space, points, factors, groups)
        masses[..., -2] += masses[..., -1]
        return masses[..., :-1] / masses[..., :-1].sum(-1, keepdims=True)
