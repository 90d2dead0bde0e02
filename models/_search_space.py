"""Reading a prior variant, a user's own included, by probing how ω, χ and φ respond."""

from typing import NamedTuple

import numpy as np

from .priors import Custom, Prior


class Roles(NamedTuple):
    """What each learnt hyperparameter does."""

    scale_direction: np.ndarray | None  # the move that multiplies every variance by e
    is_shape: np.ndarray  # whether it is ln|ω| of a Gamma limit
    depends_on_size: bool


def _parameters(prior: Prior, free: np.ndarray, n_tasks: int, size: int) -> np.ndarray:
    return np.array(prior._fixed_at(free).gig(n_tasks, size), dtype=float)


def find_roles(prior: Prior, n_tasks: int) -> Roles:
    start = prior._free_start()
    if isinstance(prior, Custom):
        return Roles(None, np.zeros(0, bool), False)
    base = _parameters(prior, start, n_tasks, 1)
    moved = np.reshape(
        [_parameters(prior, start + e, n_tasks, 1) for e in np.eye(len(start))], (-1, 3)
    )
    safe = np.where(base == 0, 1.0, base)
    with np.errstate(divide="ignore"):
        response = np.where(base == 0, moved, np.nan_to_num(np.log(np.abs(moved / safe)))).T
    wanted = np.array([0.0, -1.0, 1.0]) * (base != 0)
    direction = np.linalg.lstsq(response, wanted)[0]
    return Roles(
        direction if np.allclose(response @ direction, wanted, atol=1e-6) else None,
        np.isclose(response.T, [1, 0, 0]).all(1) & (base[1] * base[2] == 0),
        not np.array_equal(base, _parameters(prior, start, n_tasks, 2)),
    )


def typical_variance(prior: Prior, n_tasks: int) -> float:
    """1/γ at the mode of ln γ, with learnt hyperparameters at their starting values."""
    if isinstance(prior, Custom):
        return 1.0
    omega, chi, phi = _parameters(prior, prior._free_start(), n_tasks, 1)
    reach = abs(omega) + np.sqrt(omega**2 + chi * phi)
    return float(phi / reach if omega > 0 else reach / chi)


def start_at_variance(prior: Prior, n_tasks: int, variance: float) -> np.ndarray:
    """The starting point of the search, moved to this typical variance if the prior lets it."""
    start, direction = prior._free_start(), find_roles(prior, n_tasks).scale_direction
    if direction is not None:
        start = start + direction * np.log(variance / typical_variance(prior, n_tasks))
    return np.clip(start, *prior._free_bounds())
