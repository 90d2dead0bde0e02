"""This module turns the prior of a group's variance, v = 1/γ, into masses on a grid.

It also finds where a prior has its mass, and how its hyperparameters can rescale it.

A *point* is a value of the prior's learnt hyperparameters, in their ``SearchSpace``. The variances
that make up the grid are always called *grid points*.

A generalised inverse Gaussian (GIG) prior has closed forms, and needs only NumPy. Any other prior
is integrated by the module ``quadrature``, which loads JAX and so is imported only when needed.
"""

import functools
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array
from ...models._hierarchy import Groups, gig_parameters
from ...models._search_space import SearchSpace
from ...models.priors import (
    ByGroup,
    Prior,
    RegularizedHorseshoe,
    SpikeAndSlab,
    family_of,
    has_closed_forms,
    parts_of,
)
from .backend import JAX

# The bulk of a GIG is taken to reach this many widths to each side of its mode in ln γ.
_BULK_WIDTHS = 6
# A density is refused if quadrature finds a total mass that is this far from 1.
_MASS_TOLERANCE = 1e-3

# Multiplying every variance by e changes ln|ω|, ln χ and ln φ of a GIG by these amounts.
_GIG_RESCALING = (0.0, -1.0, 1.0)
# Closed forms are exact, so a move of the hyperparameters must give those changes this closely.
_PARAMETER_TOLERANCE = 1e-6
# Quantiles come from quadrature, so their derivatives are taken over this wide step.
_QUANTILE_STEP = 0.1
# For the same reason, a move need only shift the quantiles of ln γ by −1 this closely.
_QUANTILE_TOLERANCE = 0.01

# Log masses are floored here, so that they stay finite and exp never takes its slow underflow path.
_MIN_LOG_MASS = -460.0
# |ln γ| is limited to this, so that γ and 1/γ stay well within the range of floating point.
_MAX_ABS_LOG_GAMMA = 300.0

# Each bin is integrated by this Gauss–Legendre rule on [−1, 1].
_BIN_NODES, _BIN_WEIGHTS = np.polynomial.legendre.leggauss(3)
# Each tail is integrated in equal steps of this length in the log of the distance from the grid.
_TAIL_STEP = 0.5
# The distances of the nodes in ln v grow geometrically, so that even a heavy tail is covered.
_TAIL_DISTANCES = np.exp(np.arange(-7, 18, _TAIL_STEP))
# A node's weight is the step times the Jacobian of the logarithm.
_TAIL_WEIGHTS = _TAIL_STEP * _TAIL_DISTANCES


class StatementGuide(NamedTuple):
    """These are the parameters of a guide over a prior's own sites: see ``statement_guide``."""

    mean: Array  # m, (values,)
    log_slopes: Array  # ln a and ln b, (2, values)
    mixing: Array  # A, which has no rows if the values are independent


class Profile(NamedTuple):
    """This summarises the distribution of ln γ in each group, leaving out any point mass."""

    mode: np.ndarray
    low: np.ndarray  # nearly all the mass lies between ``low`` and ``high``
    high: np.ndarray
    width: np.ndarray  # of the narrowest part of the density, as a standard deviation
    mass: np.ndarray  # the total that quadrature finds, which should be 1
    quantiles: np.ndarray | None = None  # a few for each group; None for a GIG


def _is_gig(prior: Prior) -> bool:
    """Say whether the prior is a GIG in every group."""
    return all(map(has_closed_forms, parts_of(prior).values()))


def profile(prior: Prior, point: np.ndarray, groups: Groups) -> Profile:
    """Summarise the distribution of ln γ in each group, with the hyperparameters at ``point``."""
    if _is_gig(prior):
        return _gig_profile(prior, point, groups)
    return _profile_by_quadrature(prior, point, groups)


def _gig_profile(prior: Prior, point: np.ndarray, groups: Groups) -> Profile:
    """Summarise a GIG by the mode of ln γ, and by the curvature of its log density there.

    The curvature is c = √(ω² + χφ). The mode is ln((ω + c)/φ), which equals −ln((c − ω)/χ). The
    sign of ω chooses the form that has no cancellation, and that holds when χ or φ is zero.
    """
    ones = np.ones(len(groups.sizes))
    parameters = gig_parameters(SearchSpace(prior).at(point), groups)
    omega, chi, phi = (np.asarray(parameter) * ones for parameter in parameters)
    curvature = np.sqrt(omega**2 + chi * phi)
    sign = np.where(omega > 0, 1, -1)
    denominator = np.where(omega > 0, phi, chi)
    mode = sign * np.log((np.abs(omega) + curvature) / denominator)
    width = curvature**-0.5
    return Profile(
        mode=mode,
        low=mode - _BULK_WIDTHS * width,
        high=mode + _BULK_WIDTHS * width,
        width=width,
        mass=ones,
    )


def _profile_by_quadrature(prior: Prior, point: np.ndarray, groups: Groups) -> Profile:
    """Summarise a prior that has no closed forms."""
    from .quadrature import profile_fields  # loads JAX

    with JAX.float64():
        compiled = JAX.compile(profile_fields, "prior", "n_tasks", is_brief=True)
        fields = compiled(prior, point, groups.n_tasks, groups[1:])
    return Profile(**{name: np.asarray(values) for name, values in fields.items()})


def extreme_groups(groups: Groups) -> Groups:
    """Choose a few groups whose profiles span the profiles of all.

    For each combination of group size and part of a ``ByGroup`` prior, they are the groups with the
    smallest and the largest prior weight.
    """
    if groups.weights is None:
        orders = [np.argsort(np.zeros(len(groups.sizes)))]
    else:
        by_weight = np.argsort(groups.weights)
        orders = [by_weight, by_weight[::-1]]
    keys = np.column_stack([key for key in (groups.sizes, groups.parts) if key is not None])
    chosen = []
    for order in orders:
        first_with_each_key = np.unique(keys[order], axis=0, return_index=True)[1]
        chosen.append(order[first_with_each_key])
    return groups.take(np.concatenate(chosen))


def check_mass(prior: Prior, groups: Groups) -> None:
    """Raise ValueError if quadrature would miss a part of the prior's density."""
    if _is_gig(prior) or type(prior) in (SpikeAndSlab, RegularizedHorseshoe):
        return
    from ...models._numpyro.precisions import POINT_MASS_ADVICE
    from ...models._user_priors import check_coupled

    space = SearchSpace(prior)
    if family_of(prior) == "coupled":
        check_coupled(space.at(space.start), groups.n_tasks, np.asarray(groups.sizes))
        return
    masses = profile(prior, space.start, extreme_groups(groups)).mass
    is_one = np.abs(masses - 1) < _MASS_TOLERANCE
    if not is_one.all():
        wrong_mass = masses[~is_one][0]
        raise ValueError(
            f"The density of {prior!r} integrates to {wrong_mass:.4g}, not 1. It has a point mass, "
            f"a jump, a spike far narrower than the rest, or an invalid parameter. "
            f"{POINT_MASS_ADVICE}"
        )


def _single_feature_groups(prior: Prior, n_tasks: int) -> Groups:
    """Make a group of one feature for each part of the prior."""
    n_parts = len(parts_of(prior))
    parts = np.arange(n_parts) if isinstance(prior, ByGroup) else None
    return Groups(n_tasks, sizes=np.ones(n_parts, int), weights=None, parts=parts)


def _solve_for_direction(
    jacobian: np.ndarray, wanted_change: np.ndarray, tolerance: float
) -> np.ndarray | None:
    """Solve jacobian·direction = wanted_change, or return None if there is no solution."""
    direction = np.linalg.lstsq(jacobian, wanted_change)[0]
    if np.allclose(jacobian @ direction, wanted_change, atol=tolerance):
        return direction
    return None


def _direction_by_parameters(space: SearchSpace[Prior], n_tasks: int) -> np.ndarray | None:
    """Find the rescaling move of a GIG prior, from how each hyperparameter changes ω, χ and φ."""

    def parameters_at(point: np.ndarray) -> np.ndarray:
        prior_parts = parts_of(space.at(point)).values()
        return np.array([prior.gig(n_tasks, 1) for prior in prior_parts], dtype=float).ravel()

    at_start = parameters_at(space.start)
    moved_points = space.start + np.eye(len(space.start))
    moved = np.reshape([parameters_at(point) for point in moved_points], (-1, len(at_start)))

    # A parameter that is zero must stay zero. Every other change is measured on the log scale.
    starts_at_zero = at_start == 0
    with np.errstate(divide="ignore"):
        ratios = moved / np.where(starts_at_zero, 1.0, at_start)
        log_ratios = np.nan_to_num(np.log(np.abs(ratios)))
    jacobian = np.where(starts_at_zero, moved, log_ratios).T
    wanted_change = np.where(starts_at_zero, 0.0, np.resize(_GIG_RESCALING, len(at_start)))
    return _solve_for_direction(jacobian, wanted_change, _PARAMETER_TOLERANCE)


def _direction_by_quantiles(space: SearchSpace[Prior], n_tasks: int) -> np.ndarray | None:
    """Find the rescaling move of any prior, as the move that lowers each quantile of ln γ by 1."""

    def quantiles_at(point: np.ndarray) -> np.ndarray:
        groups = _single_feature_groups(space.declaration, n_tasks)
        return np.asarray(profile(space.declaration, point, groups).quantiles)

    steps = _QUANTILE_STEP * np.eye(len(space.start))
    changes = [
        quantiles_at(space.start + step) - quantiles_at(space.start - step) for step in steps
    ]
    wanted_change = -np.ones_like(quantiles_at(space.start))
    differences = np.reshape(changes, (-1, len(wanted_change))).T
    jacobian = np.nan_to_num(differences) / (2 * _QUANTILE_STEP)
    return _solve_for_direction(jacobian, wanted_change, _QUANTILE_TOLERANCE)


def scale_direction(prior: Prior, n_tasks: int) -> np.ndarray | None:
    """Return the move of the learnt hyperparameters that multiplies every variance by e.

    Return None if the prior has no such move.
    """
    if family_of(prior) == "coupled":
        return None
    if _is_gig(prior):
        return _direction_by_parameters(SearchSpace(prior), n_tasks)
    return _direction_by_quantiles(SearchSpace(prior), n_tasks)


def typical_variance(prior: Prior, n_tasks: int) -> float:
    """Return 1/γ at the mode of ln γ, with the learnt hyperparameters at their starting values."""
    groups = _single_feature_groups(prior, n_tasks)
    mode = profile(prior, SearchSpace(prior).start, groups).mode[0]
    return float(np.exp(-mode))


def start_at_variance(prior: Prior, n_tasks: int, variance: float) -> np.ndarray:
    """Return the starting point, moved as near to this typical variance as the prior allows."""
    space = SearchSpace(prior)
    start = space.start
    direction = scale_direction(prior, n_tasks)
    if direction is not None:
        start = start + direction * np.log(variance / typical_variance(prior, n_tasks))
    return np.clip(start, *space.bounds)


def bin_edges(points: np.ndarray) -> np.ndarray:
    """Return the edges, in ln v, of the bins around these grid points.

    The edges lie halfway between the grid points, and half a step beyond the first and the last.
    """
    log_points = np.log(points)
    lowest = 1.5 * log_points[0] - log_points[1] / 2
    midpoints = (log_points[:-1] + log_points[1:]) / 2
    highest = 1.5 * log_points[-1] - log_points[-2] / 2
    return np.concatenate([[lowest], midpoints, [highest]])


@functools.cache
def _node_indicators(n_bins: int) -> np.ndarray:
    """Mark the region of each quadrature node, (nodes, bins + 2).

    The regions are the lower tail, each bin in turn, and the upper tail.
    """
    nodes_per_region = [len(_TAIL_DISTANCES), *[len(_BIN_NODES)] * n_bins, len(_TAIL_DISTANCES)]
    return np.repeat(np.eye(n_bins + 2), nodes_per_region, axis=0)


class Grid:
    """A grid is an increasing sequence of variances, each with a bin around it.

    A variance below the first bin counts as zero.
    """

    def __init__(self, points: np.ndarray):
        """Lay out the quadrature nodes: Gauss–Legendre in each bin, and geometric in each tail."""
        self.points = points
        self.edges = bin_edges(points)

        half_widths = np.diff(self.edges)[:, None] / 2
        bin_nodes = (self.edges[:-1, None] + half_widths * (1 + _BIN_NODES)).ravel()
        bin_weights = (half_widths * _BIN_WEIGHTS).ravel()
        lower_tail = self.edges[0] - _TAIL_DISTANCES
        upper_tail = self.edges[-1] + _TAIL_DISTANCES
        self.log_weights = np.log(np.concatenate([_TAIL_WEIGHTS, bin_weights, _TAIL_WEIGHTS]))

        # Up to a constant, a GIG's log density of ln γ is (ω, χ, φ) times these statistics.
        log_gamma = -np.concatenate([lower_tail, bin_nodes, upper_tail])
        gamma = np.exp(log_gamma.clip(-_MAX_ABS_LOG_GAMMA, _MAX_ABS_LOG_GAMMA))
        self.gig_statistics = np.array([log_gamma, -0.5 / gamma, -0.5 * gamma])

    def masses(
        self, space: SearchSpace[Prior], points: np.ndarray, factors: np.ndarray, groups: Groups
    ) -> np.ndarray:
        """Return π, the prior probabilities that factor/γ is below the grid and in each bin.

        ``points`` has a row for each value of the hyperparameters, and ``factors`` has a factor for
        each row. The result is (points, groups, 1 + bins). The last bin includes the upper tail,
        unless the prior is improper.
        """
        if _is_gig(space.declaration):
            masses = self._gig_masses(space, points, factors, groups)
        else:
            masses = self._masses_by_quadrature(space, points, factors, groups)
        masses[..., -2] += masses[..., -1]
        masses = masses[..., :-1]
        return masses / masses.sum(-1, keepdims=True)

    def _gig_masses(
        self, space: SearchSpace[Prior], points: np.ndarray, factors: np.ndarray, groups: Groups
    ) -> np.ndarray:
        """Return a GIG's unnormalised masses in the lower tail, each bin and the upper tail."""
        parameters = np.empty((len(points), len(groups.sizes), 3))
        for row, point, factor in zip(parameters, points, factors.tolist(), strict=True):
            omega, chi, phi = gig_parameters(space.at(point), groups)
            # γ/factor is also a GIG, with these parameters.
            row[:, 0] = omega
            row[:, 1] = chi / factor
            row[:, 2] = phi * factor
        log_masses = parameters @ self.gig_statistics + self.log_weights
        if family_of(space.declaration) == "improper":
            log_masses[..., -len(_TAIL_DISTANCES) :] = -np.inf
        log_masses -= log_masses.max(-1, keepdims=True)
        node_masses = np.exp(np.maximum(log_masses, _MIN_LOG_MASS))
        return node_masses @ _node_indicators(len(self.points))

    def _masses_by_quadrature(
        self, space: SearchSpace[Prior], points: np.ndarray, factors: np.ndarray, groups: Groups
    ) -> np.ndarray:
        """Return any prior's masses in the lower tail, each bin and the upper tail."""
        from .quadrature import bin_masses  # loads JAX

        log_gamma_edges = np.log(factors)[:, None] - self.edges
        tail_rule = (_TAIL_DISTANCES, _TAIL_WEIGHTS)
        with JAX.float64():
            compiled = JAX.compile(bin_masses, "prior", "n_tasks")
            masses = [
                compiled(space.declaration, point, edges, tail_rule, groups.n_tasks, groups[1:])
                for point, edges in zip(points, log_gamma_edges, strict=True)
            ]
        return np.maximum(np.asarray(masses), np.exp(_MIN_LOG_MASS))
