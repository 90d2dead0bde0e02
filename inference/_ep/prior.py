"""All that EP knows of the prior on the groups' variances, and of its hyperparameters.

It runs on the host, between the evidence of each feature and the moments of its weights.
"""

import functools
from typing import Any

import numpy as np

from ...models._hyperparameters import Hyperprior
from ...models._search_space import SearchSpace
from ...models.priors import Prior, family_of
from .._data.problem import Problem
from .._numerics.grid import (
    Grid,
    extreme_groups,
    find_roles,
    profile,
    start_at_variance,
    typical_variance,
)
from .._numerics.newton import newton_moves
from .._numerics.solver import TaskRotation
from . import tuning
from .state import Search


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
        self.kinds, self.class_of_group = groups.distinct()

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

    @functools.cached_property
    def hyperprior(self) -> Hyperprior:
        """Of the search's point. It is flat within its bounds, which is type II maximum likelihood,
        except that the hyperparameters of a spike and slab are not identified without theirs.
        """
        hierarchy = self.problem.hierarchy
        of_size = [Hyperprior(0.0, np.inf, -100, 100)] * self.learns_size
        found = Hyperprior(*np.reshape([*hierarchy.hyperpriors.values(), *of_size], (-1, 4)).T)
        return found if hierarchy.has_point_mass else found._replace(std=np.inf)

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
        problem, task_variance = self.problem, float(tasks.mean_variance)
        gain = float(tasks.variances[0] / task_variance * problem.data.target_variance.mean())
        if not np.isfinite(gain):  # JAX gives NaN where NumPy raises this
            raise np.linalg.LinAlgError
        anchor = None if self.space.ranges else self.typical_variance
        usual = problem.log_variances(tuning.GRID_POINTS, task_variance, 1 / max(gain, 1), anchor)
        return Grid(np.exp(np.union1d(usual, self._fine_points(search))))

    def _masses(self, points: np.ndarray, grid: Grid) -> np.ndarray:
        factors = np.exp(points[:, -1]) if self.learns_size else np.ones(len(points))
        return grid.masses(self.space, points, factors, self.kinds)

    def update(
        self,
        search: Search,
        evidence: np.ndarray,
        grid: Grid,
        damping: float,
    ) -> Search:
        """Take a Newton step up Σ_i ln Σ_g π_g L_gi, within the trust radius.

        With collinear features the cavities all shift with the prior, and this step overshoots, so
        a parameter that turns back has its radius halved.
        """
        if not len(search.point):
            return search
        bounds = self.hyperprior.low, self.hyperprior.high
        point = np.clip(search.point, *bounds)
        is_common = self.class_of_group == (common := np.bincount(self.class_of_group).argmax())
        of_common, of_rest = evidence.compress(is_common, 1), evidence.compress(~is_common, 1)

        def objective(trials: Any) -> np.ndarray:
            masses = self._masses(trials, grid)
            rest = np.einsum("tig,gi->ti", masses[:, self.class_of_group[~is_common]], of_rest)
            log_marginal = np.log(masses[:, common] @ of_common).sum(1) + np.log(rest).sum(1)
            # One more group, known to be on the grid, keeps a flat objective from leaving it.
            on_grid = np.log(masses[..., :-1].sum(-1)).mean(1)
            return log_marginal + on_grid + self.hyperprior.log_density(trials).sum(1)

        radius, move = (
            search.trust_radius,
            newton_moves(objective, point, np.array(bounds), 0.02)[0],
        )
        move = np.clip(point + move / max(np.abs(move / radius).max(), 1), *bounds) - point
        has_turned = (move * search.move < 0) & (np.abs(move) > radius / 2)
        radius = np.where(has_turned, radius / 2, radius)
        return search._replace(point=point + damping * move, move=move, trust_radius=radius)

    def joint(self, search: Search, evidence: np.ndarray, grid: Grid) -> np.ndarray:
        """π_g L_gi, (1 + points, Q)."""
        masses = self._masses(search.point[None], grid)[0].T
        return evidence * (masses.take(self.class_of_group, 1) if masses.shape[1] > 1 else masses)
