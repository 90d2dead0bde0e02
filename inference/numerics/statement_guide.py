"""This module has the guide of a prior that is written as NumPyro statements, in JAX.

On their unconstrained scales, the values of the statements' sites are u = m + Ax. Each x_j is an
independent, skewed normal:

    x = a·r(ε) − b·r(−ε)        ε ~ N(0, 1)        r(ε) = ln(1 + exp ε) − 0.806

It has the mean 0, and the slopes a in its upper tail and b in its lower tail. The skew matters,
because a sparse prior gives ln γ a long tail beside a wall. A is lower triangular with a unit
diagonal, and correlates the values. With many values, a search for A would cost too much. It is
then I, or is set from the curvature of the log posterior.

The ELBO is averaged over one fixed set of draws of ε. It is then a smooth function, which L-BFGS
can maximise and which shows when it has converged (Giordano, Ingram and Broderick, 2024).
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtri

from ...models._arrays import Array
from ...models._sampling.statements import sample_hyperparameters
from ...models._user_priors import sample_coupled
from ...models.priors import Prior
from .grid import StatementGuide
from .unconstrained import Evaluation, SiteShapes, evaluate, site_shapes

# This is the mean of ln(1 + exp ε), for a standard normal ε.
_MEAN_SOFTPLUS = 0.806
# A is searched for if there are at most this many values.
MAX_SEARCHED_VALUES = 256
# The ELBO is then averaged over this many draws for each value, but at least the second number.
_DRAWS_PER_CORRELATED_VALUE = 4
_MIN_CORRELATED_DRAWS = 128
# Otherwise it is averaged over this many draws.
_N_INDEPENDENT_DRAWS = 32
# This is added to a curvature, which can be nearly zero in a prior's tail.
_MIN_CURVATURE = 0.01
# The slopes start at this value.
_FIRST_SLOPE = 0.5
# The shapes of the sites of this many priors are remembered.
_N_CACHED_PRIORS = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Statements:
    """These are a prior's statements for particular groups. Equal ones share a compiled program."""

    prior: Prior
    n_tasks: int
    group_sizes: np.ndarray

    def __call__(self) -> Array:
        """Sample the prior's sites, and return γ, (Q,)."""
        prior = sample_hyperparameters(self.prior, hyperpriors={})
        return sample_coupled(prior, self.n_tasks, self.group_sizes)

    @functools.cached_property
    def _key(self) -> tuple[object, ...]:
        """Give bytes in place of arrays, which a user's prior can hold but which have no hash."""
        values = (self.group_sizes, *vars(self.prior).values())
        return type(self.prior), self.n_tasks, *(np.asarray(value).tobytes() for value in values)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Statements) and self._key == other._key

    def at(self, vector: Array) -> Evaluation:
        """Run the statements at one vector of unconstrained values."""
        return evaluate(self, shapes_of(self), vector)


@functools.lru_cache(_N_CACHED_PRIORS)
def shapes_of(statements: Statements) -> SiteShapes:
    return site_shapes(statements)


def fixed_noise(n_values: int) -> np.ndarray:
    """Give the draws of ε, (draws, values): evenly spaced quantiles, shuffled in mirrored pairs.

    If A is searched for, the draws are then made exactly uncorrelated, or it would fit their chance
    correlations.
    """
    is_correlated = n_values <= MAX_SEARCHED_VALUES
    n_correlated_draws = max(_DRAWS_PER_CORRELATED_VALUE * n_values, _MIN_CORRELATED_DRAWS)
    n_pairs = (n_correlated_draws if is_correlated else _N_INDEPENDENT_DRAWS) // 2
    sizes = ndtri(0.5 + (np.arange(n_pairs) + 0.5) / (2 * n_pairs))
    sizes /= np.sqrt(np.mean(sizes**2))
    rng = np.random.default_rng(0)
    shuffled = rng.permuted(np.tile(sizes[:, None], n_values), axis=0)
    first_half = shuffled * rng.choice([-1, 1], shuffled.shape)
    if is_correlated:
        left, _, right = np.linalg.svd(first_half, full_matrices=False)
        first_half = np.sqrt(n_pairs) * left @ right
    return np.vstack([first_half, -first_half])


def first_parameters(n_values: int) -> StatementGuide:
    """Give the guide from which a fit starts."""
    mixing = np.eye(n_values if n_values <= MAX_SEARCHED_VALUES else 0)
    return StatementGuide(np.zeros(n_values), np.full((2, n_values), np.log(_FIRST_SLOPE)), mixing)


def n_parameters(guide: StatementGuide) -> int:
    n_mixed = len(guide.mixing) if len(guide.mixing) <= MAX_SEARCHED_VALUES else 0
    return 3 * len(guide.mean) + n_mixed * (n_mixed - 1) // 2


def moved(guide: StatementGuide, move: Array) -> StatementGuide:
    """Change a guide by a vector in its own units, in which the ELBO is about equally curved."""
    n_values = len(guide.mean)
    of_mean, of_slopes, of_mixing = jnp.split(move, [n_values, 3 * n_values])
    stds = jnp.exp(guide.log_slopes).mean(0)
    shift: Array = stds * of_mean
    mixing = guide.mixing
    if len(mixing):
        shift = mixing @ shift
    if len(of_mixing):
        change = jnp.eye(n_values).at[np.tril_indices(n_values, -1)].set(of_mixing)
        mixing = mixing @ (stds[:, None] * change / stds)
    return StatementGuide(guide.mean + shift, guide.log_slopes + of_slopes.reshape(2, -1), mixing)


class Shapes(NamedTuple):
    """These are the functions of ε that the guide needs, which fixed draws need only once."""

    upper: Array  # r(ε)
    lower: Array  # r(−ε)
    upper_slope: Array  # r′(ε), which is 1 − r′(−ε)

    @classmethod
    def of(cls, noise: Array) -> "Shapes":
        upper = jax.nn.softplus(noise) - _MEAN_SOFTPLUS
        return cls(upper, upper - noise, jax.nn.sigmoid(noise))


def transform(guide: StatementGuide, shapes: Shapes) -> tuple[Array, Array]:
    """Give the unconstrained values u, and ln dx/dε, each with the shape of ε."""
    a, b = jnp.exp(guide.log_slopes)
    x = a * shapes.upper - b * shapes.lower
    deviations = x @ guide.mixing.T if len(guide.mixing) else x
    return guide.mean + deviations, jnp.log(b + (a - b) * shapes.upper_slope)


class LogBayesFactors(NamedTuple):
    """This is all that the data say of each group's variance v, on an even grid of ln v."""

    values: Array  # (points, Q), with the groups in model order
    first: Any  # ln v at the first point, below which the values stay as they are there
    spacing: Any

    def at(self, log_variances: Array) -> Array:
        """Interpolate by cubic splines, (draws, Q). Above the grid, go on in a straight line."""
        values = jnp.asarray(self.values)
        padded = jnp.vstack([values[0], values[0], values, 2 * values[-1] - values[-2]])
        position = (log_variances - self.first) / self.spacing
        on_grid = position.clip(-1, len(values) - 1)
        index = jnp.floor(on_grid).clip(max=len(values) - 2).astype(int)
        t = on_grid - index
        before, left, right, after = (
            jnp.take_along_axis(padded, index + offset, axis=0) for offset in range(1, 5)
        )
        left_slope = (right - before) / 2
        right_slope = (after - left) / 2
        rise = right - left
        bend = (1 - t) * (left_slope - rise) - t * (right_slope - rise)
        beyond = (position - on_grid).clip(0) * (values[-1] - values[-2])
        return left + t * rise + t * (1 - t) * bend + beyond

    def information(self, log_variances: Array) -> Array:
        """Give minus the second derivative, averaged over some draws and at least zero, (Q,)."""
        to_both_sides = self.at(log_variances + self.spacing) + self.at(
            log_variances - self.spacing
        )
        return ((2 * self.at(log_variances) - to_both_sides).mean(0) / self.spacing**2).clip(0)


class GuideDraws(NamedTuple):
    """This is a guide, with each group's values at its fixed draws, (draws, Q)."""

    guide: StatementGuide
    log_variances: Array
    log_bayes_factors: Array


def _elbo(
    move: Array,
    log_factors: Array,
    guide: StatementGuide,
    statements: Statements,
    shapes: Shapes,
    table: LogBayesFactors,
) -> tuple[Array, GuideDraws]:
    """Give ⟨ln p(u) + Σ_i ln BF_i(v_i) − ln q(u)⟩ after a move, where v_i is a factor over γ_i."""
    guide = moved(guide, move)
    values, log_slopes = transform(guide, shapes)
    evaluations = jax.vmap(statements.at)(values)
    log_variances = log_factors - jnp.log(evaluations.result)
    log_bayes_factors = table.at(log_variances)
    entropy = log_slopes.sum(1) + values.shape[1] * (1 + np.log(2 * np.pi)) / 2
    elbo = jnp.mean(evaluations.log_density + log_bayes_factors.sum(1) + entropy)
    return elbo, GuideDraws(guide, log_variances, log_bayes_factors)


def elbo_and_gradients(
    move: Array,
    log_factors: Array,
    guide: StatementGuide,
    statements: Statements,
    shapes: Shapes,
    table: LogBayesFactors,
) -> tuple[tuple[Array, GuideDraws], tuple[Array, Array]]:
    """Give the ELBO with its draws, and its gradients in the first two arguments."""
    differentiated = jax.value_and_grad(_elbo, argnums=(0, 1), has_aux=True)
    return differentiated(move, log_factors, guide, statements, shapes, table)


def curvature_at(
    mean: Array, log_variances: Array, statements: Statements, table: LogBayesFactors
) -> Array:
    """Give the Gauss–Newton curvature of the log posterior: the prior's curvature plus JᵀΛJ.

    J is the Jacobian of ln γ, and Λ is the table's information at these draws of ln v.
    """
    jacobian = jax.jacfwd(lambda values: jnp.log(statements.at(values).result))(mean)
    prior_curvature = -jax.hessian(lambda values: statements.at(values).log_density)(mean)
    return prior_curvature + (jacobian.T * table.information(log_variances)) @ jacobian


def from_curvature(mean: Array, curvature: np.ndarray) -> tuple[StatementGuide, float]:
    """Give the normal guide that has this precision, made positive definite.

    Also give the amount by which its ELBO would exceed that of independent values.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    eigenvalues = np.abs(eigenvalues) + _MIN_CURVATURE
    half = eigenvectors / np.sqrt(eigenvalues)
    root = np.linalg.cholesky(half @ half.T)
    stds = np.diag(root)
    gain = (np.log(eigenvectors**2 @ eigenvalues).sum() - np.log(eigenvalues).sum()) / 2
    return StatementGuide(mean, np.log([stds, stds]), root / stds), float(gain)


def sites_at(guide: StatementGuide, noise: Array, statements: Statements) -> dict[str, Array]:
    """Give the statements' sites and ``gamma`` for these draws of ε, (draws, values)."""
    evaluations = jax.vmap(statements.at)(transform(guide, Shapes.of(noise))[0])
    return evaluations.sites | {"gamma": evaluations.result}
