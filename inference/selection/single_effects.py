"""The sparse part of W as a sum of single effects, over a background.

An effect lies on one group, and acts on all tasks, with the covariance vΣ, or on one alone. Each
type and variance has a rate: the number of such effects that is expected among all groups. Given
the others, an effect is absent or on one of some correlated groups, with the odds rate × evidence.
Σ and Ψ are held. Weights are rotated unless it says otherwise.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dgemm
from scipy.special import expit

from ...models._constants import DETECTABLE_Z_SQUARED
from ..conditionals.background import Axes, best_variance
from ..conditionals.bayes_factors import log_bayes_factor
from ..conditionals.group_features import Curvature, Features
from ..data.rows import row_slices
from ..numerics.backend import column_slices, one_blas_thread
from ..numerics.solver import TaskRotation

_NEIGHBOUR, _GATHERED = 0.3, 0.9
"""An effect ranges over the groups that correlate with its likeliest by the first. It starts with
the fit's weights on those that do by the second."""

_KEPT_ODDS, _KEPT_EVIDENCE, _TRIED_ODDS = 0.25, 3.0, 0.02
"""An effect is kept while it has the first odds and the second Bayes factor, and is tried where one
group has the third odds."""

_NEGLIGIBLE = 1e-12
_MOST_ROUNDS, _ROUNDS_BETWEEN_SEARCHES, _TOLERANCE = 30, 5, 0.03
_MOST_WORK = 1e9
"""Of rounds × effects × P(P + r). Hundreds of effects on hundreds of tasks get fewer rounds."""


class Regression(NamedTuple):
    """What stays the same throughout."""

    features: Features
    axes: Axes
    tasks: TaskRotation
    response: np.ndarray  # P×r
    log_shares: np.ndarray  # of each group in a rate, (Q,)
    n_rows: float
    slabs: np.ndarray  # prior variances: (types, points, P), for shared and task-specific effects
    backward_squares: np.ndarray  # of the rotation, P×P


class Background(NamedTuple):
    variance: float  # v₀
    precisions: np.ndarray  # λ
    curvatures: tuple[Curvature, ...]  # by type

    @classmethod
    def of(cls, model: Regression, variance: float) -> "Background":
        precisions = model.axes.precisions(variance * np.asarray(model.tasks.variances))
        by_type = model.features.curvatures(precisions, np.asarray(model.tasks.forward))
        return cls(variance, precisions, by_type[: len(model.slabs)])


class Odds(NamedTuple):
    """Of one more effect on each of some groups."""

    groups: np.ndarray
    linear: list[np.ndarray]  # h by type, in coordinates
    logs: list[np.ndarray]  # by type: (points, 1, groups), and (points, P, groups)

    def by_group(self) -> np.ndarray:
        logs = np.vstack([own.reshape(-1, len(self.groups)) for own in self.logs])
        largest = logs.max(0).clip(-1e300)
        return largest + np.log(np.exp(logs - largest).sum(0) + 1e-300)

    def among(self, is_kept: np.ndarray, sizes: np.ndarray) -> "Odds":
        columns = np.repeat(is_kept, sizes[self.groups])
        linear = [h[:, columns] for h in self.linear]
        logs = [own[..., is_kept] for own in self.logs]
        return Odds(self.groups[is_kept], linear, logs)


def odds(
    model: Regression,
    background: Background,
    rates: np.ndarray,
    residuals: np.ndarray,
    groups: np.ndarray,
) -> Odds:
    features, found = model.features, Odds(groups, [], [])
    columns = features.columns(groups)
    scores = background.precisions * residuals @ features.matrix[columns].T
    for kind, curvature in enumerate(background.curvatures):
        h = curvature.coordinates(model.tasks.forward.T @ scores if kind else scores, groups)
        logs = log_bayes_factor(h, curvature.values[:, columns], model.slabs[kind, ..., None])
        logs = (
            logs - np.log(len(h)) / features.sizes[features.group[columns]]
            if kind
            else logs.sum(1, keepdims=True)
        )
        of_prior = np.log(rates[kind, :, None, None]) + model.log_shares[groups]
        found.linear.append(h)
        found.logs.append(features.group_sums(logs, groups) + of_prior)
    return found


class Effect(NamedTuple):
    """Expectations on some groups. Those of weights are P×columns."""

    groups: np.ndarray
    probabilities: np.ndarray  # (groups,)
    counts: np.ndarray  # the probability of each type and point
    acts: np.ndarray  # the probability that it is on a group and acts on a task, P×groups
    mean: np.ndarray  # not rotated, like the next
    second: np.ndarray
    within: np.ndarray  # the variance, given group, type and point


def expectations(
    model: Regression, background: Background, found: Odds, log_total: np.ndarray
) -> Effect:
    """Under the probabilities that are the odds over this total."""
    features, groups, (forward, backward, _) = model.features, found.groups, model.tasks
    columns, sizes = features.columns(groups), features.sizes[groups]
    mean, second, within = np.zeros((3, len(forward), len(columns)))
    chances = [np.exp(logs - log_total) for logs in found.logs]
    largest = max(own.max() for own in chances)
    for kind, curvature in enumerate(background.curvatures):
        if not (is_used := chances[kind].max((1, 2)) > _NEGLIGIBLE * largest).any():
            continue
        p, u = np.repeat(chances[kind][is_used], sizes, -1), model.slabs[kind, is_used, :, None]
        s = u / (1 + u * curvature.values[:, columns])
        means = np.array([curvature.columns(own, groups) for own in found.linear[kind] * s])
        variance = curvature.columns((p * s).sum(0), groups, power=2)
        means = means if kind else np.tensordot(backward, means, (1, 1)).swapaxes(0, 1)
        mean += (p * means).sum(0)
        second += (p * means**2).sum(0) + (variance if kind else model.backward_squares @ variance)
        within += forward**2 @ variance if kind else variance
    return Effect(
        groups=groups,
        probabilities=np.sum([own.sum((0, 1)) for own in chances], axis=0),
        counts=np.array([own.sum((1, 2)) for own in chances]),
        acts=sum((own.sum(0) for own in chances), np.zeros((len(forward), 1))),
        mean=mean,
        second=second,
        within=within,
    )


def _weighted_squares(precisions: np.ndarray, weights: np.ndarray, columns: np.ndarray) -> float:
    """Σ λ·fit². That of one column needs no fit."""
    if len(columns) == 1:
        return float(weights[:, 0] ** 2 @ precisions @ columns[0] ** 2)
    return float((precisions * (weights @ columns) ** 2).sum())


class SingleEffects:
    """The state of the ascent."""

    rates: np.ndarray  # (types, points)
    background: Background

    def __init__(self, model: Regression, weights: np.ndarray):
        """From a fit's weights, P×D and not rotated."""
        self.model, self.residuals, self.effects = model, model.response.copy(), list[Effect]()
        self.rounds, self.further = 0, list[Odds]()
        self.neighbours: dict[int, np.ndarray] = {}
        every, features = np.arange(len(model.log_shares)), model.features
        squares = features.norms**2 * ((model.tasks.forward @ weights) ** 2).sum(0)
        squares = features.group_sums(squares, every)
        is_free, starts = np.isfinite(model.log_shares), []
        leads = np.argsort(-squares)[: np.count_nonzero(squares > 1)]
        clear = leads[squares[leads] > DETECTABLE_Z_SQUARED]
        if len(squares) > self.residuals.shape[1] and len(clear) > model.n_rows / 2:
            # The fit interpolates, and its effects would leave the background nothing.
            leads = clear = leads[:0]
        self._find_neighbours(np.sort(clear))
        for lead in leads.tolist():
            if is_free[lead]:
                near = self._near(lead)
                is_near = features.correlations(np.array([lead]), near)[0] > _GATHERED
                columns = features.columns(near := near[is_free[near] & (is_near | (near == lead))])
                fit = model.tasks.forward @ weights[:, columns] @ features.matrix[columns]
                if (fit**2).sum() > DETECTABLE_Z_SQUARED:
                    is_free[near] = False
                    self.residuals -= fit
                    starts.append((lead, columns))
        work = len(starts) * len(weights) * sum(self.residuals.shape) + 1
        self.most_rounds = np.clip(_MOST_WORK // work, _ROUNDS_BETWEEN_SEARCHES, _MOST_ROUNDS)
        self._update_rates(len(starts))
        self._update_background()
        for lead, columns in starts:
            self.residuals += model.tasks.forward @ weights[:, columns] @ features.matrix[columns]
            self._place(self._near(lead))

    def _find_neighbours(self, leads: np.ndarray) -> None:
        features, can_act = self.model.features, np.isfinite(self.model.log_shares)
        for rows in row_slices(len(leads), len(features.group) * int(features.sizes.max())):
            is_near = (features.correlations(leads[rows]) >= _NEIGHBOUR) & can_act
            self.neighbours.update(
                zip(leads[rows].tolist(), map(np.flatnonzero, is_near), strict=True)
            )

    def _near(self, lead: int) -> np.ndarray:
        if lead not in self.neighbours:
            self._find_neighbours(np.array([lead]))
        return self.neighbours[lead]

    def _rotated(self, effect: Effect) -> tuple[np.ndarray, np.ndarray]:
        """Its mean weights and their features, whose product is its fit."""
        features = self.model.features
        columns = features.matrix[features.columns(effect.groups)]
        return np.asarray(self.model.tasks.forward) @ effect.mean, columns

    def _subtract(self, weights: np.ndarray, columns: np.ndarray) -> None:
        """R −= weights·columns, in one pass over R."""
        self.residuals = dgemm(-1, columns.T, weights.T, 1, self.residuals.T, overwrite_c=True).T

    def _place(self, groups: np.ndarray) -> None:
        """Add an effect among these groups, unless it is probably absent.

        It counts towards the rates only as far as it would stand alone, or doubtful effects would
        vouch for each other.
        """
        found = odds(self.model, self.background, self.rates, self.residuals, groups)
        log_odds = np.logaddexp.reduce(logs := found.by_group())
        expected = self.rates.sum() * np.exp(self.model.log_shares[groups]).sum()
        if log_odds > np.log(max(_KEPT_ODDS, _KEPT_EVIDENCE * expected)):
            found = found.among(logs > log_odds + np.log(_NEGLIGIBLE), self.model.features.sizes)
            effect = expectations(self.model, self.background, found, log_odds)
            (weights, columns), n = self._rotated(effect), self.model.n_rows
            z_squared = _weighted_squares(self.background.precisions, weights, columns)
            absent = (z_squared - n * np.log1p(z_squared / n)) / 2
            present, alone = expit(log_odds - absent - np.log([1, self.rates.sum()]))
            effect = Effect(effect.groups, *(present * part for part in effect[1:]))
            self.effects.append(effect._replace(counts=alone / present * effect.counts))
            self._subtract(present * weights, columns)

    def _update_rates(self, unplaced: int = 0) -> None:
        """The effects of each type and point, and one more that is spread over all of them."""
        shape = self.model.slabs.shape[:2]
        counts = sum((effect.counts for effect in self.effects), np.zeros(shape))
        self.rates = counts + (1 + unplaced) / counts.size

    def fit_variances(self) -> np.ndarray:
        """Of the effects' fit in each cell, P×r."""
        features = self.model.features
        within = np.zeros((len(self.residuals), len(features.group)))
        for effect in self.effects:
            within[:, features.columns(effect.groups)] += effect.within
        is_used = within.any(0)
        return within[:, is_used] @ features.squares[is_used]

    def _update_background(self) -> bool:
        """Whether v₀ has moved enough to matter."""
        model, squares = self.model, self.residuals**2 + self.fit_variances()
        variance = best_variance(model.axes, np.asarray(model.tasks.variances), squares)
        if self.effects:
            moves = model.axes.precisions(variance * np.asarray(model.tasks.variances))
            if np.abs(np.log(moves / self.background.precisions)).max() < _TOLERANCE:
                return False
        self.background = Background.of(model, variance)
        return True

    def inclusion(self) -> np.ndarray:
        absent = np.ones(len(self.model.log_shares))
        for effect in self.effects:
            absent[effect.groups] *= (1 - effect.probabilities).clip(0)
        return 1 - absent

    def _add_effects(self) -> bool:
        """Whether any was missing. The odds of a further one on each group are kept."""
        model, count = self.model, len(self.effects)
        every = np.arange(len(model.log_shares))
        pieces = column_slices(every, model.slabs[0].size * int(model.features.sizes.max()))
        self.further = [
            odds(model, self.background, self.rates, self.residuals, every[j]) for j in pieces
        ]
        logs = np.concatenate([own.by_group() for own in self.further])
        is_open = logs > np.log(_TRIED_ODDS)
        for lead in np.argsort(-logs)[: is_open.sum()].tolist():
            if is_open[lead] and self.rounds < self.most_rounds:
                is_open[self._near(lead)] = False
                self._place(self._near(lead))
        return len(self.effects) > count

    def _update(self) -> bool:
        """The rates, v₀, and then each effect in turn. Returns whether anything has moved.

        Only every few rounds may an effect go back to a group that it had all but ruled out.
        """
        is_wide = self.rounds % _ROUNDS_BETWEEN_SEARCHES == 0
        before, self.rounds = self.inclusion(), self.rounds + 1
        self._update_rates()
        has_moved = self._update_background()
        old, self.effects = self.effects, []
        with one_blas_thread():
            for effect in old:
                weights, columns = self._rotated(effect)
                self._subtract(-weights, columns)
                lead = int(effect.groups[effect.probabilities.argmax()])
                self._place(self._near(lead) if is_wide else effect.groups)
        return (has_moved and bool(old)) or np.abs(self.inclusion() - before).max() > _TOLERANCE

    def ascend(self) -> None:
        """Add effects whenever the others have settled, and every few rounds until then."""
        while True:
            is_moving = self._update() and self.rounds < self.most_rounds
            if (not is_moving or self.rounds % _ROUNDS_BETWEEN_SEARCHES == 0) and not (
                self._add_effects() or is_moving
            ):
                return


def slabs(features: Features, tasks: TaskRotation, weights: np.ndarray) -> np.ndarray:
    """Variances that rise by factors of e, from what the data can just detect to the fit's largest.

    P tasks together detect a variance that is √P times smaller.
    """
    n_tasks, squares = len(weights), features.norms[features.norms > 0] ** 2
    least = DETECTABLE_Z_SQUARED / (np.median(squares) if len(squares) else 1.0)
    largest = max(((tasks.forward @ weights) ** 2).sum(0).max(), 10 * least)
    points = least * np.exp(np.arange(np.log(largest / least) + 1))[:, None]
    shared = tasks.variances / tasks.variances.mean() / np.sqrt(n_tasks)
    return np.array([points * shared, points / (tasks.forward**2).sum(0)])[: 1 + (n_tasks > 1)]
