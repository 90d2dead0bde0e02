"""This module lets EP and VI fit a prior that is written as NumPyro statements.

The data reach the statements only through each group's Bayes factors on the grid of variances. So
a guide over the statements' sites is fitted to that table, and never sees X. It gives each group's
variance v_i a distribution q_i. Divided by the group's Bayes factors, q_i is the prior of v_i given
all the other groups. That takes the place of the prior's masses, and the method needs no more.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from ...models._constants import SLOPE_DOF, SLOPE_SCALE
from ...models._layout import in_model_order
from ...models.priors import Prior, family_of
from ..data.problem import Problem
from ..numerics.backend import JAX, to_host
from ..numerics.grid import Grid, StatementGuide
from .hyperparameter_search import NO_TERMS, HyperparameterSearch, SearchState, StatementState

# A grid has this many times the usual points if it must resolve the variance of a dense term.
_REFINEMENT_FOR_TERMS = 5

# Each update takes at most this many iterations of L-BFGS, as the next goes on from there.
_MAX_ITERATIONS = 20
# The first update can take this many.
_MAX_FIRST_ITERATIONS = 60
# The guide stays as it is unless its ELBO can rise by this much, so that a fit can settle.
_MIN_RISE = 2e-3
# With more groups than this, a rise is measured for each so many of them.
_GROUPS_PER_UNIT_OF_RISE = 50
# The guide can correlate at most this many values, as the cost grows with their cube.
MAX_CORRELATED_VALUES = 3000
# Correlations that are not searched for are set after these numbers of updates: the first time if
# they promise this gain in the ELBO, and later if the ELBO still rises by this much.
_UPDATES_BEFORE_CORRELATING = (3, 7, 15, 31)
_MIN_GAIN_OF_CORRELATIONS = 10.0
_MIN_RISE_TO_CORRELATE_AGAIN = 0.05
# The logarithm of a learnt scale of Σ has a normal prior about zero, with this standard deviation.
# It only keeps the scale finite if no feature has an effect.
_LOG_SCALE_STD = 5.0
# A group's evidence counts as clear once its largest log Bayes factor is this high.
_CLEAR_LOG_BAYES_FACTOR = 10.0
# Smaller relative Bayes factors and masses than this count as this, so their logarithms are finite.
_MIN_RATIO = 1e-200


def _log_table(bayes_factors: np.ndarray) -> np.ndarray:
    """Take logarithms. Where a Bayes factor has underflowed, slope up towards the group's peak."""
    relative = bayes_factors / bayes_factors.max(0)
    distances = np.abs(np.arange(len(relative))[:, None] - relative.argmax(0))
    return np.log(relative.clip(_MIN_RATIO)) - np.where(relative < _MIN_RATIO, distances, 0)


def _pull_towards_peaks(log_table: np.ndarray, spacing: float) -> np.ndarray:
    """Give a table that draws each group towards its likeliest variance, as far as that is clear.

    Under a sparse prior, an effect whose variance starts too low would feel no pull of its own.
    """
    distances = spacing * (np.arange(len(log_table))[:, None] - log_table.argmax(0))
    clarity = np.minimum(-log_table[0] / _CLEAR_LOG_BAYES_FACTOR, 1)
    return log_table - clarity * distances**2 / 2


class _Trial(NamedTuple):
    """This is the result of a trial move. Its state has the new scale and slopes."""

    state: SearchState
    elbo: float  # of the guide
    gradient: np.ndarray  # in the move, of that ELBO plus the log prior of the scale and slopes
    draws: Any  # ``GuideDraws``, with the new guide


class StatementSearch(HyperparameterSearch):
    """The search for a guide over the statements' sites, a scale of Σ and annotations' slopes.

    The state's ``hyperparameters`` hold only the logarithm of that scale, if it is learnt.
    """

    def __init__(self, problem: Problem):
        from ..numerics import statement_guide, unconstrained  # these load JAX

        super().__init__(problem)
        hierarchy = problem.hierarchy
        self.statements = statement_guide.Statements(
            hierarchy.prior, problem.n_tasks, hierarchy.layout.sizes
        )
        with JAX.float64():
            n_values = unconstrained.n_values(statement_guide.shapes_of(self.statements))
            noise = statement_guide.fixed_noise(n_values)
            self.shapes = JAX.compile(statement_guide.Shapes.of, is_brief=True)(noise)
        self.n_draws = len(noise)
        self.first_guide = statement_guide.first_parameters(n_values)
        self.n_parameters = statement_guide.n_parameters(self.first_guide)

        n_groups = len(hierarchy.layout.sizes)
        weights = hierarchy.prior_weights
        self.log_weights = np.zeros(n_groups) if weights is None else np.log(weights)
        # ln of the factor of each group's 1/γ is linear in the scale and the slopes.
        columns = [np.ones((n_groups, int(self.learns_scale)))]
        if hierarchy.annotations is not None:
            columns.append(hierarchy.annotations.values)
        self.factor_design = np.hstack(columns)

    def start(self, variance: float) -> SearchState:
        """Start with every group near this variance, and with a guide that is yet to be fitted."""
        spread = np.linspace(-1, 1, self.n_draws)[:, None]
        log_variances = np.log(variance) + spread + np.zeros(len(self.log_weights))
        hyperparameters = np.zeros(int(self.learns_scale))
        return SearchState(
            hyperparameters=hyperparameters,
            last_move=hyperparameters,
            trust_radius=hyperparameters,
            slopes=np.zeros(self.prior.classes.n_slopes),
            statements=StatementState(
                guide=self.first_guide,
                log_variances=log_variances,
                weights=np.full(log_variances.shape, 1 / self.n_draws),
                divergence=np.zeros(()),
                last_rise=np.array(np.inf),
            ),
        )

    def _fitted_prior(self, state: SearchState) -> Prior:
        """Leave the prior as it is, since its learnt values are among the guide's sites."""
        return self.prior.declared

    def grid(
        self,
        state: SearchState,
        n_points: int,
        task_variance: float,
        signal_to_noise: float,
        term_log_variances: np.ndarray = NO_TERMS,
    ) -> Grid:
        """Lay out an even grid, which is closer throughout if there are dense terms."""
        if len(term_log_variances):
            n_points *= _REFINEMENT_FOR_TERMS
        noise_proportion = 1 / max(signal_to_noise, 1)
        log_grid = self.prior.log_grid(
            n_points, task_variance, noise_proportion, through_mode=False
        )
        return Grid(np.exp(log_grid))

    def masses(self, state: SearchState, grid: Grid, weight_factor: float = 1.0) -> np.ndarray:
        """Give π, (1 + points, groups), by dividing each weighted draw between two grid points.

        Zero counts as one more point below the grid.
        """
        assert state.statements is not None
        n_points = 1 + len(grid.points)
        first, second = np.log(grid.points[:2])
        log_variances = state.statements.log_variances
        positions = (1 + (log_variances - first) / (second - first)).clip(0, n_points - 1)
        below = np.minimum(positions.astype(int), n_points - 2)
        upper_weights = state.statements.weights * (positions - below)
        lower_weights = state.statements.weights - upper_weights

        n_groups = log_variances.shape[1]
        cells = (below * n_groups + np.arange(n_groups)).ravel()
        masses = np.bincount(cells, lower_weights.ravel(), n_points * n_groups)
        masses += np.bincount(cells + n_groups, upper_weights.ravel(), n_points * n_groups)
        return masses.reshape(n_points, n_groups).clip(_MIN_RATIO)

    def _log_hyperprior(self, hyperparameters: np.ndarray) -> float:
        return float(-(hyperparameters**2).sum() / (2 * _LOG_SCALE_STD**2))

    def _evaluate(self, state: SearchState, table: Any, move: np.ndarray) -> _Trial:
        """Try a move of the guide's parameters, followed by the scale and the slopes."""
        from ..numerics.statement_guide import elbo_and_gradients

        assert state.statements is not None
        # All the groups inform the scale and the slopes, which therefore move in smaller units.
        unit = len(self.log_weights) ** -0.5
        coefficients = (
            np.append(state.hyperparameters, state.slopes) + unit * move[self.n_parameters :]
        )
        (elbo, draws), (of_guide, of_log_factors) = JAX.compile(elbo_and_gradients, "statements")(
            move[: self.n_parameters],
            self.log_weights + self.factor_design @ coefficients,
            state.statements.guide,
            self.statements,
            self.shapes,
            table,
        )

        log_scale, slopes = np.split(coefficients, [len(state.hyperparameters)])
        of_slopes = -(SLOPE_DOF + 1) * slopes / (SLOPE_DOF * SLOPE_SCALE**2 + slopes**2)
        of_coefficients = np.append(-log_scale / _LOG_SCALE_STD**2, of_slopes)
        of_coefficients += np.asarray(of_log_factors) @ self.factor_design
        state = state._replace(hyperparameters=log_scale, slopes=slopes)
        return _Trial(state, float(elbo), np.append(of_guide, unit * of_coefficients), draws)

    def _climb(self, state: SearchState, table: Any, max_iter: int, step: float) -> SearchState:
        """Go part of the way to the best guide for a table, and weight its draws by 1/BF.

        A method counts KL(q_i ‖ π_i) of each group in its own ELBO. So the divergence here is
        KL(q ‖ p) of the statements' sites, less the sum of those.
        """
        from ..numerics.unconstrained import climb

        def value_and_gradient(move: np.ndarray) -> tuple[float, np.ndarray]:
            trial = self._evaluate(state, table, move)
            return trial.elbo + self.log_prior(trial.state), trial.gradient

        no_move = np.zeros(self.n_parameters + self.factor_design.shape[1])
        move, rise = climb(value_and_gradient, no_move, max_iter)
        rise /= max(1, len(self.log_weights) / _GROUPS_PER_UNIT_OF_RISE)
        trial = self._evaluate(state, table, step * move if rise > _MIN_RISE else no_move)

        guide, log_variances, log_bayes_factors = to_host(trial.draws)
        log_totals = logsumexp(-log_bayes_factors, axis=0)
        group_order = self.problem.layout.group_order
        assert state.statements is not None
        statements = state.statements._replace(
            guide=guide,
            log_variances=log_variances[:, group_order],
            weights=np.exp(-log_bayes_factors - log_totals)[:, group_order],
            divergence=np.array(-trial.elbo - (log_totals - np.log(self.n_draws)).sum()),
            last_rise=np.array(rise),
        )
        return trial.state._replace(statements=statements)

    def update(
        self, state: SearchState, bayes_factors: np.ndarray, grid: Grid, damping: float
    ) -> SearchState:
        """Move the guide towards the best for these Bayes factors, (1 + points, groups)."""
        from ..numerics.statement_guide import LogBayesFactors

        assert state.statements is not None
        group_order = self.problem.layout.group_order
        log_table = np.asarray(in_model_order(_log_table(bayes_factors), group_order))
        first, second = np.log(grid.points[:2]).tolist()
        table = LogBayesFactors(log_table, first=2 * first - second, spacing=second - first)
        n_updates = state.statements.n_updates
        with JAX.float64():
            if not n_updates:
                pull = table._replace(values=_pull_towards_peaks(log_table, table.spacing))
                state = self._climb(state, JAX.put(pull), _MAX_FIRST_ITERATIONS, step=1.0)
            table = JAX.put(table)
            state = self._climb(state, table, _MAX_ITERATIONS, damping)
            if self._is_time_to_correlate(state):
                state = self._correlated(state, table)
        assert state.statements is not None
        return state._replace(statements=state.statements._replace(n_updates=n_updates + 1))

    def _is_time_to_correlate(self, state: SearchState) -> bool:
        """Say whether to set A from the curvature, as it is too large to be searched for."""
        from ..numerics.statement_guide import MAX_SEARCHED_VALUES

        assert state.statements is not None
        guide = state.statements.guide
        if not MAX_SEARCHED_VALUES < len(guide.mean) <= MAX_CORRELATED_VALUES:
            return False
        if not len(guide.mixing):
            return bool(state.statements.n_updates == _UPDATES_BEFORE_CORRELATING[0])
        is_rising = state.last_rise > _MIN_RISE_TO_CORRELATE_AGAIN
        return is_rising and state.statements.n_updates in _UPDATES_BEFORE_CORRELATING

    def _correlated(self, state: SearchState, table: Any) -> SearchState:
        """Go on from the guide that the curvature gives, if correlations are worth their cost."""
        from ..numerics.statement_guide import curvature_at, from_curvature

        assert state.statements is not None
        mean = state.statements.guide.mean
        group_order = self.problem.layout.group_order
        log_variances = in_model_order(state.statements.log_variances, group_order)
        curvature = JAX.compile(curvature_at, "statements")(
            mean, log_variances, self.statements, table
        )
        guide, gain = from_curvature(mean, np.asarray(curvature))
        if gain < _MIN_GAIN_OF_CORRELATIONS:
            return state
        trial = state._replace(statements=state.statements._replace(guide=guide))
        no_move = np.zeros(self.n_parameters + self.factor_design.shape[1])
        if not np.isfinite(self._evaluate(trial, table, no_move).elbo):
            return state
        trial = self._climb(trial, table, _MAX_ITERATIONS, step=1.0)
        return max(state, trial, key=lambda each: self._evaluate(each, table, no_move).elbo)


def guide_notices(guide: StatementGuide | None) -> list[str]:
    """Say so if the statements have too many values for their guide to correlate them."""
    if guide is None or len(guide.mean) <= MAX_CORRELATED_VALUES:
        return []
    return [
        f"The prior's statements have {len(guide.mean):,} values, so the fit takes them as "
        "independent in the posterior. That suits global and local scales, but not a cumulative "
        "sum of steps. Write a random walk as a GaussianRandomWalk."
    ]


def search_for(problem: Problem) -> HyperparameterSearch:
    """Give the search that suits the problem's prior."""
    is_statements = family_of(problem.hierarchy.prior) == "coupled"
    return StatementSearch(problem) if is_statements else HyperparameterSearch(problem)
