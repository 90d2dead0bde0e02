"""The hyperparameters that a declaration leaves to be learnt, as a point to search over."""

from typing import NamedTuple

import numpy as np

from ._arrays import Array
from ._hyperparameters import Declaration, learnt_ranges, with_values
from .priors import Prior, family_of


class SearchSpace[T: Declaration]:
    """A point has one entry per learnt hyperparameter, on its free scale (see ``Range``)."""

    def __init__(self, declaration: T):
        self.declaration, self.ranges = declaration, learnt_ranges(declaration)

    @property
    def start(self) -> np.ndarray:
        return np.array([span.to_free(span.start) for span in self.ranges.values()])

    @property
    def bounds(self) -> np.ndarray:
        """Lower and upper bounds, (2, n)."""
        return np.reshape([span.free_bounds for span in self.ranges.values()], (-1, 2)).T

    def at(self, point: Array) -> T:
        """The declaration with every value filled in: floats, unless the point is traced."""
        free = point.tolist() if isinstance(point, np.ndarray) else point
        values = {
            name: span.from_free(free[i]) for i, (name, span) in enumerate(self.ranges.items())
        }
        return with_values(self.declaration, values)


class Roles(NamedTuple):
    """What each learnt hyperparameter of a prior does."""

    scale_direction: np.ndarray | None  # the move that multiplies every variance by e
    is_shape: np.ndarray  # whether it is ln|ω| of a Gamma limit


def _gig_parameters(space: SearchSpace[Prior], point: np.ndarray, n_tasks: int) -> np.ndarray:
    return np.array(space.at(point).gig(n_tasks, 1), dtype=float)


def find_roles(prior: Prior, n_tasks: int) -> Roles:
    """Read a variant, a user's own included, by probing how ω, χ and φ respond."""
    if family_of(prior) == "custom":
        return Roles(None, np.zeros(0, bool))
    space = SearchSpace(prior)
    base = _gig_parameters(space, space.start, n_tasks)
    probes = space.start + np.eye(len(space.start))
    moved = np.reshape([_gig_parameters(space, probe, n_tasks) for probe in probes], (-1, 3))
    with np.errstate(divide="ignore"):
        log_ratio = np.nan_to_num(np.log(np.abs(moved / np.where(base == 0, 1.0, base))))
    response = np.where(base == 0, moved, log_ratio).T
    rescaling = np.array([0.0, -1.0, 1.0]) * (base != 0)
    direction = np.linalg.lstsq(response, rescaling)[0]
    can_rescale = np.allclose(response @ direction, rescaling, atol=1e-6)
    _, chi, phi = base
    return Roles(
        scale_direction=direction if can_rescale else None,
        is_shape=np.isclose(response.T, [1, 0, 0]).all(1) & (chi * phi == 0),
    )


def typical_variance(prior: Prior, n_tasks: int) -> float:
    """1/γ at the mode of ln γ, with learnt hyperparameters at their starting values."""
    if family_of(prior) == "custom":
        return 1.0
    space = SearchSpace(prior)
    omega, chi, phi = _gig_parameters(space, space.start, n_tasks)
    root = abs(omega) + np.sqrt(omega**2 + chi * phi)
    return float(phi / root if omega > 0 else root / chi)


def start_at_variance(prior: Prior, n_tasks: int, variance: float) -> np.ndarray:
    """The starting point of the search, moved to this typical variance if the prior lets it."""
    space, direction = SearchSpace(prior), find_roles(prior, n_tasks).scale_direction
    start = space.start
    if direction is not None:
        start = start + direction * np.log(variance / typical_variance(prior, n_tasks))
    return np.clip(start, *space.bounds)
