"""The prior of a group's variance, 1/γ, as masses on a grid."""

import functools
from typing import NamedTuple

import numpy as np

from ...models._hierarchy import Groups, gig_parameters
from ...models._search_space import SearchSpace
from ...models.priors import ByGroup, Prior, SpikeAndSlab, family_of, has_closed_forms, parts_of
from .backend import JAX

_BULK_WIDTHS = 6
_MASS_TOLERANCE = 1e-3
_PROBE = 0.1
_LOG_NEGLIGIBLE = -460.0
"""No mass is less, so that its log is finite, and exp never takes its slow path of underflow."""
_LOG_RANGE = 300.0
_CELL_NODES, _CELL_WEIGHTS = np.polynomial.legendre.leggauss(3)
_TAIL_DISTANCES = np.exp(np.arange(-7, 18, 0.5))
_TAIL_WEIGHTS = 0.5 * _TAIL_DISTANCES


class Profile(NamedTuple):
    """The distribution of ln γ in each group, without any point mass."""

    mode: np.ndarray
    low: np.ndarray  # nearly all the mass lies from here to ``high``
    high: np.ndarray
    width: np.ndarray  # of its narrowest part, as a standard deviation
    mass: np.ndarray  # that quadrature finds
    quantiles: np.ndarray | None = None  # a few of each group; only without closed forms


def _is_gig(prior: Prior) -> bool:
    """In every group. Its masses then need no JAX."""
    return all(map(has_closed_forms, parts_of(prior).values()))


def profile(prior: Prior, point: np.ndarray, groups: Groups) -> Profile:
    """At this point of the prior's search."""
    if not _is_gig(prior):
        from .quadrature import survey  # loads JAX

        with JAX.float64():
            found = JAX.compile(survey, "prior", "n_tasks", is_brief=True)(
                prior, point, groups.n_tasks, groups[1:]
            )
        return Profile(**{name: np.asarray(values) for name, values in found.items()})
    ones = np.ones(len(groups.sizes))
    parameters = gig_parameters(SearchSpace(prior).at(point), groups)
    omega, chi, phi = (np.asarray(value) * ones for value in parameters)
    curvature = np.sqrt(omega**2 + chi * phi)
    root = np.abs(omega) + curvature
    mode = np.where(omega > 0, 1, -1) * np.log(root / np.where(omega > 0, phi, chi))
    width = curvature**-0.5
    return Profile(mode, mode - _BULK_WIDTHS * width, mode + _BULK_WIDTHS * width, width, ones)


def extreme_groups(groups: Groups) -> Groups:
    """Each size and part of the prior, with its least and greatest prior weight. They stand for all
    in a profile.
    """
    order = np.argsort(np.zeros(len(groups.sizes)) if groups.weights is None else groups.weights)
    keys = np.column_stack([own for own in (groups.sizes, groups.parts) if own is not None])
    ends = [order] if groups.weights is None else [order, order[::-1]]
    firsts = [own[np.unique(keys[own], axis=0, return_index=True)[1]] for own in ends]
    return groups.take(np.concatenate(firsts))


def check_mass(prior: Prior, groups: Groups) -> None:
    """Refuse a density of which quadrature would miss a part."""
    if _is_gig(prior) or type(prior) is SpikeAndSlab:
        return
    from ...models._numpyro.precisions import POINT_MASS_ADVICE
    from ...models._user_priors import check_coupled

    if family_of(prior) == "coupled":
        space = SearchSpace(prior)
        return check_coupled(space.at(space.start), groups.n_tasks, np.asarray(groups.sizes))
    mass = profile(prior, SearchSpace(prior).start, extreme_groups(groups)).mass
    if len(wrong := mass[~(np.abs(mass - 1) < _MASS_TOLERANCE)]):
        raise ValueError(
            f"The density of {prior!r} integrates to {wrong[0]:.4g}, not 1. It has a point mass, "
            f"a jump, a spike far narrower than the rest, or an invalid parameter. "
            f"{POINT_MASS_ADVICE}"
        )


def _singles(prior: Prior, n_tasks: int) -> Groups:
    """A group of one feature for each part of the prior."""
    n_parts = len(parts_of(prior))
    parts = np.arange(n_parts) if isinstance(prior, ByGroup) else None
    return Groups(n_tasks, np.ones(n_parts, int), None, parts)


def _direction(response: np.ndarray, rescaling: np.ndarray, tolerance: float) -> np.ndarray | None:
    direction = np.linalg.lstsq(response, rescaling)[0]
    return direction if np.allclose(response @ direction, rescaling, atol=tolerance) else None


def _direction_by_parameters(space: SearchSpace[Prior], n_tasks: int) -> np.ndarray | None:
    def parameters(point: np.ndarray) -> np.ndarray:
        parts = parts_of(space.at(point)).values()
        return np.array([part.gig(n_tasks, 1) for part in parts], dtype=float).ravel()

    base, probes = parameters(space.start), space.start + np.eye(len(space.start))
    moved = np.reshape([parameters(probe) for probe in probes], (-1, len(base)))
    with np.errstate(divide="ignore"):
        log_ratio = np.nan_to_num(np.log(np.abs(moved / np.where(base == 0, 1.0, base))))
    response = np.where(base == 0, moved, log_ratio).T
    return _direction(response, np.resize([0.0, -1.0, 1.0], len(base)) * (base != 0), 1e-6)


def _direction_by_quantiles(space: SearchSpace[Prior], n_tasks: int) -> np.ndarray | None:
    def quantiles(point: np.ndarray) -> np.ndarray:
        groups = _singles(space.declaration, n_tasks)
        return np.asarray(profile(space.declaration, point, groups).quantiles)

    probes = _PROBE * np.eye(len(space.start))
    moved = [quantiles(space.start + probe) - quantiles(space.start - probe) for probe in probes]
    rescaling = -np.ones_like(quantiles(space.start))
    response = np.nan_to_num(np.reshape(moved, (-1, len(rescaling))).T) / (2 * _PROBE)
    return _direction(response, rescaling, 0.01)


def scale_direction(prior: Prior, n_tasks: int) -> np.ndarray | None:
    """The move of its learnt hyperparameters that multiplies every variance by e, if one does."""
    if family_of(prior) == "coupled":
        return None
    read = _direction_by_parameters if _is_gig(prior) else _direction_by_quantiles
    return read(SearchSpace(prior), n_tasks)


def typical_variance(prior: Prior, n_tasks: int) -> float:
    """1/γ at the mode of ln γ, with learnt hyperparameters at their starting values."""
    return float(
        np.exp(-profile(prior, SearchSpace(prior).start, _singles(prior, n_tasks)).mode[0])
    )


def start_at_variance(prior: Prior, n_tasks: int, variance: float) -> np.ndarray:
    """The starting point of the search, moved to this typical variance if the prior lets it."""
    space, direction = SearchSpace(prior), scale_direction(prior, n_tasks)
    start = space.start
    if direction is not None:
        start = start + direction * np.log(variance / typical_variance(prior, n_tasks))
    return np.clip(start, *space.bounds)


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
            masses = [
                compiled(space.declaration, point, own, tail, groups.n_tasks, groups[1:])
                for point, own in zip(points, edges, strict=True)
            ]
        return np.maximum(np.asarray(masses), np.exp(_LOG_NEGLIGIBLE))

    def masses(
        self, space: SearchSpace[Prior], points: np.ndarray, factors: np.ndarray, groups: Groups
    ) -> np.ndarray:
        """π, (points, groups, 1 + grid points): the mass of factor/γ below the grid, then in each
        cell, at some points of the prior's search that each have a factor.

        The last cell takes the upper tail, unless the prior is improper.
        """
        integrate = self._gig_masses if _is_gig(space.declaration) else self._other_masses
        masses = integrate(space, points, factors, groups)
        masses[..., -2] += masses[..., -1]
        return masses[..., :-1] / masses[..., :-1].sum(-1, keepdims=True)
