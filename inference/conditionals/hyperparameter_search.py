"""The search for the hyperparameters of the variances' prior, which EP and VI share.

It maximises Σ_i ln Σ_g π_gi L_gi, where L_gi is the Bayes factor of group i at grid point g, and
π_gi is the prior probability of that point. This is type II maximum likelihood.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ...models._constants import SLOPE_DOF, SLOPE_SCALE
from ...models._hierarchy import Groups
from ...models._hyperparameters import Hyperprior
from ...models._model import Model
from ...models._structure import slope_log_density
from ...models.priors import Prior, family_of
from ..data.problem import Problem
from ..numerics.grid import Grid, StatementGuide, extreme_groups, profile, scale_direction
from ..numerics.newton import newton_moves
from .variance_prior import VariancePrior

# A prior whose standard deviation in ln γ is under this would fall between the usual grid points.
_NARROW_WIDTH = 0.2
# Such a prior gets this many more points across its mass.
_N_FINE_POINTS = 160
# If it is learnt, those points reach this far beyond its mass, so that it has room to move.
_FINE_MARGIN = 0.5
# A dense term adds points at these distances in ln v from its own variance.
_TERM_OFFSETS = (-0.4, -0.28, -0.18, -0.1, -0.04, 0.0, 0.04, 0.1, 0.18, 0.28, 0.4)
NO_TERMS = np.zeros(0)

# No hyperparameter moves further than this in one step, on its unconstrained scale.
_TRUST_RADIUS = 2.0
# Derivatives are taken by central differences over this step.
_DIFFERENCE_STEP = 0.05
# Differences magnify rounding errors, which later iterations would magnify further. So a move keeps
# only this many decimals, and the order of the rows does not show in the fit.
_MOVE_DECIMALS = 6

_FLAT_PRIOR_OF_LOG_SCALE = Hyperprior(0.0, np.inf, -100, 100)


class StatementState(NamedTuple):
    """Where the guide of a prior that is written as statements stands: see ``statement_search``."""

    guide: StatementGuide
    log_variances: np.ndarray  # ln v at the guide's fixed draws, (draws, groups)
    weights: np.ndarray  # which make those draws stand for each group's prior given the others
    divergence: np.ndarray  # what the statements add to the groups' own KL divergences
    last_rise: np.ndarray  # of the guide's ELBO in the last update; infinite before the first
    n_updates: np.ndarray = np.zeros((), int)


class SearchState(NamedTuple):
    """Where the search stands."""

    hyperparameters: np.ndarray  # the prior's learnt ones, then ln of Σ's scale if that is learnt
    last_move: np.ndarray
    trust_radius: np.ndarray  # the most that each may move next
    slopes: np.ndarray  # of the standardised annotations
    statements: StatementState | None = None

    @property
    def divergence(self) -> float:
        """Give what a prior's statements take from the ELBO, beyond the groups' own terms."""
        return 0.0 if self.statements is None else float(self.statements.divergence)

    @property
    def statement_guide(self) -> StatementGuide | None:
        return None if self.statements is None else self.statements.guide

    @property
    def last_rise(self) -> float:
        """Give how far the last update raised the ELBO of a prior's statements."""
        return 0.0 if self.statements is None else float(self.statements.last_rise)


def _hyperpriors(problem: Problem) -> list[Any]:
    """List the priors of the learnt hyperparameters.

    Each is flat within its bounds, unless the user declared it. A spike and slab keeps its default
    hyperpriors, because its hyperparameters are not identified without them.
    """
    hierarchy = problem.hierarchy
    hyperpriors = []
    for hyperprior in hierarchy.hyperpriors.values():
        if isinstance(hyperprior, Hyperprior) and not hierarchy.has_point_mass:
            hyperprior = hyperprior._replace(std=np.inf)
        hyperpriors.append(hyperprior)
    return hyperpriors


class HyperparameterSearch:
    """The parts of the search that stay fixed during a fit."""

    def __init__(self, problem: Problem):
        self.problem = problem
        self.prior = VariancePrior(problem)
        self.extreme_groups = extreme_groups(self.prior.classes.groups)

        # EP and VI learn only the shape of Σ. If the prior cannot rescale the variances by itself,
        # the search learns a scale for Σ too.
        self.learns_scale = (
            problem.hierarchy.learns_tau
            and family_of(self.prior.declared) != "improper"
            and scale_direction(self.prior.declared, problem.n_tasks) is None
        )
        self.hyperpriors = _hyperpriors(problem)
        if self.learns_scale:
            self.hyperpriors.append(_FLAT_PRIOR_OF_LOG_SCALE)
        limits = [(hyperprior.low, hyperprior.high) for hyperprior in self.hyperpriors]
        self.bounds = np.reshape(limits, (-1, 2)).T

    def start(self, variance: float) -> SearchState:
        """Start as near to this typical variance as the prior allows."""
        prior = self.prior
        hyperparameters = prior.hyperparameters_near(variance)
        widest = profile(prior.declared, hyperparameters, self.extreme_groups).width.max()
        if self.learns_scale:
            hyperparameters = np.append(hyperparameters, np.log(variance / prior.typical_variance))
        if len(hyperparameters) and widest < _FINE_MARGIN / _N_FINE_POINTS:
            raise ValueError(
                f"{prior.declared!r} holds ln γ within {widest:.2g}, which is too narrow for a "
                "grid to learn its scale. Widen it; or fix its hyperparameters and give "
                "hold_scale=True."
            )
        return SearchState(
            hyperparameters=hyperparameters,
            last_move=np.zeros_like(hyperparameters),
            trust_radius=np.full_like(hyperparameters, _TRUST_RADIUS),
            slopes=np.zeros(prior.classes.n_slopes),
        )

    def scale(self, state: SearchState) -> float:
        """Give the factor of Σ. A variance on the grid is this factor over γ."""
        return float(np.exp(state.hyperparameters[-1])) if self.learns_scale else 1.0

    def prior_weights(self, state: SearchState) -> np.ndarray:
        """Give each group's prior weight, or a single weight if all are equal."""
        classes = self.prior.classes
        weights = classes.at(state.slopes).weights
        return np.ones(1) if weights is None else np.asarray(weights[classes.of_group])

    def fitted_model(self, state: SearchState, model: Model) -> Model:
        """Fill in the model's hyperparameters, and turn its annotations into prior weights."""
        weights = model.prior_weights
        annotations = self.problem.hierarchy.annotations
        if annotations is not None:
            weights = annotations.weights(weights, state.slopes)
        prior = self._fitted_prior(state)
        return dataclasses.replace(model, prior=prior, prior_weights=weights, annotations=None)

    def _fitted_prior(self, state: SearchState) -> Prior:
        return self.prior.space.at(state.hyperparameters)

    def annotation_effects(self, state: SearchState) -> dict[str, float] | None:
        annotations = self.prior.classes.annotations
        return None if annotations is None else annotations.effects(state.slopes)

    def _fine_points(self, state: SearchState) -> np.ndarray:
        """Give more points of ln v, across any part of the prior that the usual grid would miss."""
        of_prior = state.hyperparameters[: self.prior.n_hyperparameters]
        bulk = profile(self.prior.declared, of_prior, self.extreme_groups)
        is_narrow = bulk.width < _NARROW_WIDTH
        if not is_narrow.any():
            return np.zeros(0)
        margin = _FINE_MARGIN if len(state.hyperparameters) else 0.0
        low = bulk.low[is_narrow].min() - margin
        high = bulk.high[is_narrow].max() + margin
        return np.log(self.scale(state)) - np.linspace(low, high, _N_FINE_POINTS)

    def grid(
        self,
        state: SearchState,
        n_points: int,
        task_variance: float,
        signal_to_noise: float,
        term_log_variances: np.ndarray = NO_TERMS,
    ) -> Grid:
        """Lay out the grid for a Σ with this mean diagonal and this largest ratio to the noise.

        It has close points around each of ``term_log_variances``, the present ln v of the dense
        terms. The data determine such a variance far better than the usual points could show, and
        it sets the errors of the features, as the noise does.
        """
        noise_proportion = 1 / max(signal_to_noise, 1)
        usual = self.prior.log_grid(n_points, task_variance, noise_proportion, through_mode=True)
        around_terms = np.add.outer(term_log_variances, _TERM_OFFSETS)
        return Grid(np.exp(np.union1d(usual, np.append(self._fine_points(state), around_terms))))

    def _class_masses(self, trials: np.ndarray, groups: Groups, grid: Grid) -> np.ndarray:
        """Give π for each row of hyperparameters, (trials, classes, 1 + points)."""
        scales = np.exp(trials[:, -1]) if self.learns_scale else None
        return self.prior.masses(grid, trials, groups, scales)

    def masses(self, state: SearchState, grid: Grid, weight_factor: float = 1.0) -> np.ndarray:
        """Give π, (1 + points, groups or 1), with the prior weights multiplied by a factor."""
        classes = self.prior.classes
        groups = classes.at(state.slopes)
        if groups.weights is not None:
            groups = groups._replace(weights=weight_factor * groups.weights)
        by_class = self._class_masses(state.hyperparameters[None], groups, grid)[0].T
        return by_class.take(classes.of_group, 1) if by_class.shape[1] > 1 else by_class

    def _log_hyperprior(self, hyperparameters: np.ndarray) -> Any:
        return sum(
            hyperprior.log_density(hyperparameters[..., index])
            for index, hyperprior in enumerate(self.hyperpriors)
        )

    def log_prior(self, state: SearchState) -> float:
        """Give the log prior density of all that the search learns."""
        return float(self._log_hyperprior(state.hyperparameters)) + slope_log_density(state.slopes)

    def _update_hyperparameters(
        self, state: SearchState, bayes_factors: np.ndarray, grid: Grid, damping: float
    ) -> SearchState:
        """Take a Newton step within the trust radius.

        With collinear features, all the Bayes factors shift with the prior, and the step
        overshoots. So a hyperparameter that turns back has its radius halved.
        """
        classes = self.prior.classes
        groups = classes.at(state.slopes)

        # Most groups are of one class, and a single matrix product serves them all.
        common = np.bincount(classes.of_group).argmax()
        is_common = classes.of_group == common
        common_factors = bayes_factors.compress(is_common, 1)
        other_factors = bayes_factors.compress(~is_common, 1)
        other_classes = classes.of_group[~is_common]

        def objective(trials: np.ndarray) -> np.ndarray:
            masses = self._class_masses(trials, groups, grid)
            of_common = masses[:, common] @ common_factors
            of_others = np.einsum("tig,gi->ti", masses[:, other_classes], other_factors)
            log_marginal = np.log(of_common).sum(1) + np.log(of_others).sum(1)
            # The features that screening has excluded have no effect.
            log_marginal += self.problem.n_excluded * np.log(masses[:, common, 0])
            # One imaginary group, known to lie on the grid, keeps a flat objective from leaving it.
            on_grid = np.log(masses[..., :-1].sum(-1)).mean(1)
            return log_marginal + on_grid + self._log_hyperprior(trials)

        current = np.clip(state.hyperparameters, *self.bounds)
        move = newton_moves(objective, current, self.bounds, _DIFFERENCE_STEP)[0]
        move = move.round(_MOVE_DECIMALS)
        bound_ahead = np.where(move < 0, *self.bounds)
        room = np.minimum(state.trust_radius, np.abs(bound_ahead - current) + 1e-12)
        move = move / max(np.abs(move / room).max(), 1)

        has_turned = (move * state.last_move < 0) & (np.abs(move) > state.trust_radius / 2)
        return state._replace(
            hyperparameters=current + damping * move,
            last_move=move,
            trust_radius=np.where(has_turned, state.trust_radius / 2, state.trust_radius),
        )

    def _update_slopes(
        self, state: SearchState, bayes_factors: np.ndarray, grid: Grid, damping: float
    ) -> SearchState:
        """Take a step of Fisher's scoring, from each group's score in its log prior weight."""
        classes = self.prior.classes
        assert classes.annotations is not None

        def log_marginals(log_factor: float) -> np.ndarray:
            return np.log((self.masses(state, grid, np.exp(log_factor)) * bayes_factors).sum(0))

        difference = log_marginals(_DIFFERENCE_STEP) - log_marginals(-_DIFFERENCE_STEP)
        scores = difference / (2 * _DIFFERENCE_STEP)
        annotations = classes.annotations.values[classes.of_group]
        prior_precision = (SLOPE_DOF + 1) / (SLOPE_DOF * SLOPE_SCALE**2 + state.slopes**2)
        information = annotations.T * scores**2 @ annotations + np.diag(prior_precision)
        move = np.linalg.solve(information, scores @ annotations - prior_precision * state.slopes)
        move /= max(np.abs(annotations @ move).max() / _TRUST_RADIUS, 1)
        return state._replace(slopes=state.slopes + damping * move)

    def update(
        self, state: SearchState, bayes_factors: np.ndarray, grid: Grid, damping: float
    ) -> SearchState:
        """Take one step. ``bayes_factors`` is L, (1 + points, groups), each group's in any unit."""
        if len(state.hyperparameters):
            state = self._update_hyperparameters(state, bayes_factors, grid, damping)
        if len(state.slopes):
            state = self._update_slopes(state, bayes_factors, grid, damping)
        return state
