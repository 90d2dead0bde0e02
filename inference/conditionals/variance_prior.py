"""The prior of the groups' variances on a grid, and the search over its hyperparameters.

EP and VI's ``"groups"`` guide know no more of a prior than this. It stands between the evidence of
each group, L_gi at zero and at each point g of the grid, and the moments of its weights.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ...models._constants import SLOPE_DOF, SLOPE_SCALE
from ...models._hierarchy import Groups
from ...models._hyperparameters import Hyperprior
from ...models._model import Model
from ...models._search_space import SearchSpace
from ...models._structure import slope_log_density
from ...models.priors import family_of
from ..data.problem import Problem
from ..numerics.grid import (
    Grid,
    extreme_groups,
    profile,
    scale_direction,
    start_at_variance,
    typical_variance,
)
from ..numerics.newton import newton_moves

_FINE_POINTS, _NARROW_WIDTH, _FINE_MARGIN = 160, 0.2, 0.5
"""A prior narrower than the second, in ln γ, gets so many more points, across its mass and, if it
is learnt, this far beyond."""
_TRUST_RADIUS = 2.0
"""The hyperparameters' longest move, on their free scales."""
_DIFFERENCE = 0.05


class Search(NamedTuple):
    point: np.ndarray  # the prior's learnt hyperparameters, then ln of Σ's size if that is learnt
    move: np.ndarray  # the last one
    trust_radius: np.ndarray  # the most that the next may be
    slopes: np.ndarray  # of the standardised annotations


class ScalePrior:
    def __init__(self, problem: Problem):
        hierarchy, prior = problem.hierarchy, problem.hierarchy.prior
        self.problem, self.space, self.classes = problem, SearchSpace(prior), hierarchy.classes()
        self.typical_variance = typical_variance(prior, problem.n_tasks)
        # The methods learn the shape of Σ, so a prior that cannot rescale itself needs a factor.
        self.learns_size = (
            hierarchy.learns_tau
            and family_of(prior) != "improper"
            and scale_direction(prior, problem.n_tasks) is None
        )
        self.extremes = extreme_groups(self.classes.groups)
        sizes = problem.layout.sizes[problem.layout.group_order]
        self.first_features = np.cumsum(sizes) - sizes
        # A hyperprior is flat within its bounds, which is type II maximum likelihood, unless it was
        # declared. The hyperparameters of a spike and slab are not identified without theirs.
        self.hyperpriors = [
            own._replace(std=np.inf)
            if isinstance(own, Hyperprior) and not hierarchy.has_point_mass
            else own
            for own in hierarchy.hyperpriors.values()
        ] + [Hyperprior(0.0, np.inf, -100, 100)] * self.learns_size
        self.bounds = np.reshape([(own.low, own.high) for own in self.hyperpriors], (-1, 2)).T

    def start(self, variance: float) -> Search:
        """As near as the prior allows to this typical variance."""
        prior = self.space.declaration
        point = start_at_variance(prior, self.problem.n_tasks, variance)
        widest = profile(prior, point, self.extremes).width.max()
        if self.learns_size:
            point = np.append(point, np.log(variance / self.typical_variance))
        if len(point) and widest < _FINE_MARGIN / _FINE_POINTS:
            raise ValueError(
                f"{prior!r} holds ln γ within {widest:.2g}, which is too narrow for a grid to "
                "learn its scale. Widen it; or fix its hyperparameters and give hold_scale=True."
            )
        radius, slopes = np.full_like(point, _TRUST_RADIUS), np.zeros(self.classes.n_slopes)
        return Search(point, np.zeros_like(point), radius, slopes)

    def size(self, search: Search) -> float:
        """The factor of Σ. A variance on the grid is this over γ."""
        return float(np.exp(search.point[-1])) if self.learns_size else 1.0

    def weights(self, search: Search) -> np.ndarray:
        """Each group's prior weight, or one for all."""
        weights = self.classes.at(search.slopes).weights
        return np.ones(1) if weights is None else np.asarray(weights[self.classes.of_group])

    def fitted(self, search: Search, model: Model) -> Model:
        """With the hyperparameters filled in, and the annotations turned into prior weights."""
        weights = model.prior_weights
        if (annotations := self.problem.hierarchy.annotations) is not None:
            weights = annotations.weights(weights, search.slopes)
        prior = self.space.at(search.point)
        return dataclasses.replace(model, prior=prior, prior_weights=weights, annotations=None)

    def annotation_effects(self, search: Search) -> dict[str, float] | None:
        annotations = self.classes.annotations
        return None if annotations is None else annotations.effects(search.slopes)

    def _fine_points(self, search: Search) -> np.ndarray:
        """In ln v, across any part of the prior that is too narrow for the usual points."""
        own = search.point[: len(self.space.ranges)]
        found = profile(self.space.declaration, own, self.extremes)
        if not (narrow := found.width < _NARROW_WIDTH).any():
            return np.zeros(0)
        margin = _FINE_MARGIN if len(search.point) else 0.0
        low, high = found.low[narrow].min() - margin, found.high[narrow].max() + margin
        return np.log(self.size(search)) - np.linspace(low, high, _FINE_POINTS)

    def grid(self, search: Search, n_points: int, task_variance: float, gain: float) -> Grid:
        """For a Σ with this mean diagonal, which is at most ``gain`` times the noise."""
        anchor = None if self.space.ranges else self.typical_variance
        usual = self.problem.log_variances(n_points, task_variance, 1 / max(gain, 1), anchor)
        return Grid(np.exp(np.union1d(usual, self._fine_points(search))))

    def _masses(self, points: np.ndarray, groups: Groups, grid: Grid) -> np.ndarray:
        factors = np.exp(points[:, -1]) if self.learns_size else np.ones(len(points))
        return grid.masses(self.space, points, factors, groups)

    def masses(self, search: Search, grid: Grid, factor: float = 1.0) -> np.ndarray:
        """π_gi, (1 + points, Q or 1), with the prior weights times a factor."""
        groups = self.classes.at(search.slopes)
        if groups.weights is not None:
            groups = groups._replace(weights=factor * groups.weights)
        masses = self._masses(search.point[None], groups, grid)[0].T
        return masses.take(self.classes.of_group, 1) if masses.shape[1] > 1 else masses

    def _log_hyperprior(self, points: np.ndarray) -> Any:
        return sum(own.log_density(points[..., i]) for i, own in enumerate(self.hyperpriors))

    def penalty(self, search: Search) -> float:
        """What the search adds to the log evidence."""
        return float(self._log_hyperprior(search.point)) + slope_log_density(search.slopes)

    def _update_point(
        self, search: Search, evidence: np.ndarray, grid: Grid, damping: float
    ) -> Search:
        """Take a Newton step up Σ_i ln Σ_g π_g L_gi, within the trust radius.

        With collinear features the cavities all shift with the prior, and this step overshoots, so
        a parameter that turns back has its radius halved.
        """
        point, of_group = np.clip(search.point, *self.bounds), self.classes.of_group
        is_common = of_group == (common := np.bincount(of_group).argmax())
        of_common, of_rest = evidence.compress(is_common, 1), evidence.compress(~is_common, 1)

        def objective(trials: np.ndarray) -> np.ndarray:
            masses = self._masses(trials, self.classes.at(search.slopes), grid)
            rest = np.einsum("tig,gi->ti", masses[:, of_group[~is_common]], of_rest)
            log_marginal = np.log(masses[:, common] @ of_common).sum(1) + np.log(rest).sum(1)
            log_marginal += self.problem.n_outside * np.log(masses[:, common, 0])
            # One more group, known to be on the grid, keeps a flat objective from leaving it.
            on_grid = np.log(masses[..., :-1].sum(-1)).mean(1)
            return log_marginal + on_grid + self._log_hyperprior(trials)

        radius = search.trust_radius
        move = newton_moves(objective, point, self.bounds, _DIFFERENCE)[0]
        room = np.minimum(radius, np.abs(np.where(move < 0, *self.bounds) - point) + 1e-12)
        move = move / max(np.abs(move / room).max(), 1)
        has_turned = (move * search.move < 0) & (np.abs(move) > radius / 2)
        radius = np.where(has_turned, radius / 2, radius)
        return search._replace(point=point + damping * move, move=move, trust_radius=radius)

    def _update_slopes(
        self, search: Search, evidence: np.ndarray, grid: Grid, damping: float
    ) -> Search:
        """A step of Fisher's scoring, from each group's slope in the log of its prior weight."""
        assert self.classes.annotations is not None
        below, above = (
            np.log((self.masses(search, grid, factor) * evidence).sum(0))
            for factor in np.exp([-_DIFFERENCE, _DIFFERENCE])
        )
        scores, slopes = (above - below) / (2 * _DIFFERENCE), search.slopes
        values = self.classes.annotations.values[self.classes.of_group]
        of_prior = (SLOPE_DOF + 1) / (SLOPE_DOF * SLOPE_SCALE**2 + slopes**2)
        information = values.T * scores**2 @ values + np.diag(of_prior)
        move = np.linalg.solve(information, scores @ values - of_prior * slopes)
        move /= max(np.abs(values @ move).max() / _TRUST_RADIUS, 1)
        return search._replace(slopes=slopes + damping * move)

    def update(self, search: Search, evidence: np.ndarray, grid: Grid, damping: float) -> Search:
        """``evidence`` is L_gi, (1 + points, Q), each group's in any unit."""
        if len(search.point):
            search = self._update_point(search, evidence, grid, damping)
        return (
            self._update_slopes(search, evidence, grid, damping) if len(search.slopes) else search
        )
