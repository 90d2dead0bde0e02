"""All that EP knows of the prior on the groups' variances, and of its hyperparameters.

It runs on the host, between the evidence of each feature and the moments of its weights.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

from ...models._search_space import SearchSpace
from ...models.priors import Prior, family_of
from .._data.problem import Problem
from .._numerics.backend import one_blas_thread
from .._numerics.grid import Grid
from .._numerics.profiles import (
    extreme_groups,
    find_roles,
    profile,
    start_at_variance,
    typical_variance,
)
from .._numerics.solver import TaskRotation
from . import tuning
from .state import Search

_DIFFERENCE_STEP = 1e-4
_SEARCH_OPTIONS = {"ftol": 1e-8, "gtol": 1e-3}


def maximize(
    objective: Callable[[np.ndarray], np.ndarray], start: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """Within ``bounds``, (2, n). The objective takes a row per point, and so gives the central
    differences in one call.
    """
    n = len(start)
    if n == 0:
        return start
    probes = _DIFFERENCE_STEP * np.vstack([np.zeros(n), np.eye(n), -np.eye(n)])

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        values = -objective(point + probes)
        return values[0], (values[1 : n + 1] - values[n + 1 :]) / (2 * _DIFFERENCE_STEP)

    options = {"method": "L-BFGS-B", "jac": True, "options": _SEARCH_OPTIONS}
    with one_blas_thread():
        return minimize(loss, start, bounds=bounds.T, **options).x


class ScalePrior:
    """A variant of ``sbmtl.priors`` on a grid, with masses for each kind of group."""

    def __init__(self, problem: Problem):
        hierarchy, prior = problem.hierarchy, problem.hierarchy.prior
        self.problem, self.space = problem, SearchSpace(prior)
        self.roles = find_roles(prior, problem.n_tasks)
        self.typical_variance = typical_variance(prior, problem.n_tasks)
        # Σ has a mean diagonal of 1, so a prior that cannot rescale itself needs a factor.
        self.learns_size = (
            hierarchy.learns_tau
            and family_of(prior) != "improper"
            and self.roles.scale_direction is None
        )
        groups = hierarchy.groups.take(problem.layout.group_order)
        self.extremes = extreme_groups(groups)
        self.first_features = np.cumsum(groups.sizes) - groups.sizes
        self.kinds, self.kind_of_group = groups.distinct()

    def start(self, variance: float) -> Search:
        """As near as the prior allows to this typical variance."""
        prior = self.space.declaration
        point = start_at_variance(prior, self.problem.n_tasks, variance)
        widest = profile(prior, point, self.extremes).width.max()
        if self.learns_size:
            point = np.append(point, np.log(variance / self.typical_variance))
        if len(point) and widest < tuning.FINE_MARGIN / tuning.FINE_POINTS:
            raise ValueError(
                f"{prior!r} holds ln γ within {widest:.2g}, which is too narrow for EP's grid to "
                "learn its scale. Widen it; or fix its hyperparameters and give hold_scale=True."
            )
        return Search(point, np.zeros_like(point), np.full_like(point, tuning.TRUST_RADIUS))

    def bounds(self, least_shape: float) -> np.ndarray:
        """Of the search, (2, n)."""
        low, high = self.space.bounds
        least = max(least_shape, tuning.FEWEST_ACTIVE_GROUPS / len(self.problem.layout.order))
        low = np.where(self.roles.is_shape, np.clip(np.log(least), low, high), low)
        if self.learns_size:
            low = np.append(low, -tuning.LOG_SIZE_BOUND)
            high = np.append(high, tuning.LOG_SIZE_BOUND)
        return np.array([low, high])

    def fitted(self, search: Search) -> tuple[Prior, float]:
        """The prior with its hyperparameters filled in, and the factor of Σ."""
        size = float(np.exp(search.point[-1])) if self.learns_size else 1.0
        return self.space.at(search.point), size

    def _fine_points(self, search: Search) -> np.ndarray:
        """In ln v, across any part of the prior that is too narrow for the usual points."""
        found = profile(
            self.space.declaration, search.point[: len(self.space.ranges)], self.extremes
        )
        if not (narrow := found.width < tuning.NARROW_WIDTH).any():
            return np.zeros(0)
        margin = tuning.FINE_MARGIN if len(search.point) else 0.0
        low, high = found.low[narrow].min() - margin, found.high[narrow].max() + margin
        shift = search.point[-1] if self.learns_size else 0.0
        return shift - np.linspace(low, high, tuning.FINE_POINTS)

    def grid(self, tasks: TaskRotation, search: Search) -> Grid:
        """Points from far below what the data can detect to far above any sensible weight.

        If the prior is wholly fixed, its mode is one of them.
        """
        problem, n_features = self.problem, len(self.problem.layout.order)
        task_variance = float(tasks.mean_variance)
        explains_all = 2 * problem.weight_variance * n_features / task_variance
        gain = float(tasks.variances[0]) / task_variance * problem.data.target_variance.mean()
        lowest = tuning.SMALLEST_SIGNAL / (problem.data.total + n_features) / max(gain, 1.0)
        spacing = np.log(tuning.LARGEST_VARIANCE / lowest) / (tuning.GRID_POINTS - 1)
        start = np.log(explains_all * lowest)
        if not np.isfinite(start):  # JAX gives NaN where NumPy raises this
            raise np.linalg.LinAlgError
        if not self.space.ranges:
            start += (np.log(self.typical_variance) - start) % spacing
        usual = start + spacing * np.arange(tuning.GRID_POINTS)
        return Grid(np.exp(np.union1d(usual, self._fine_points(search))))

    def _masses(self, points: np.ndarray, grid: Grid) -> np.ndarray:
        factors = np.exp(points[:, -1]) if self.learns_size else np.ones(len(points))
        return grid.masses(self.space, points, factors, self.kinds)

    def update(
        self,
        search: Search,
        evidence: np.ndarray,
        grid: Grid,
        bounds: np.ndarray,
        damping: float,
    ) -> Search:
        """Move towards the maximum of Σ_i ln Σ_g π_g L_gi, within the trust radius.

        With collinear features the cavities all shift with the prior, and this step overshoots, so
        a parameter that turns back has its radius halved until it keeps one direction again.
        """
        point = np.clip(search.point, *bounds)
        is_common = self.kind_of_group == (common := np.bincount(self.kind_of_group).argmax())
        of_common, of_rest = evidence.compress(is_common, 1), evidence.compress(~is_common, 1)

        def objective(trials: np.ndarray) -> np.ndarray:
            masses = self._masses(trials, grid)
            rest = np.einsum("tig,gi->ti", masses[:, self.kind_of_group[~is_common]], of_rest)
            log_marginal = np.log(masses[:, common] @ of_common).sum(1) + np.log(rest).sum(1)
            # Two weak terms keep a flat objective from sending the prior off the top of the grid.
            on_grid = tuning.ON_GRID_COUNT * np.log(masses[..., :-1].sum(-1)).mean(1)
            return log_marginal + on_grid - tuning.SEARCH_INERTIA * ((trials - point) ** 2).sum(1)

        radius = search.trust_radius
        move = (
            maximize(objective, point, np.clip([point - radius, point + radius], *bounds)) - point
        )
        turned = (move * search.move < 0) & (np.abs(move) > radius / 2)
        grown = np.minimum(tuning.TRUST_GROWTH * radius, tuning.TRUST_RADIUS)
        radius = np.where(turned, radius / 2, grown)
        return search._replace(point=point + damping * move, move=move, trust_radius=radius)

    def joint(self, search: Search, evidence: np.ndarray, grid: Grid) -> np.ndarray:
        """π_g L_gi, (1 + points, Q)."""
        masses = self._masses(search.point[None], grid)[0].T
        return evidence * (masses.take(self.kind_of_group, 1) if masses.shape[1] > 1 else masses)
