"""EP's treatment of the likelihood: the noise, and sites for labels and missing targets."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...models._layout import times_blocks
from .._data.batches import Block, inverse_mills
from .._data.problem import NOISE_FLOOR, Data
from .state import Controls, Likelihood, State
from .updates import Linear

_NEWTON_STEPS = 3
_LONGEST_STEP, _STEP_GROWTH = 0.8, 1.5
_FEW_OBSERVATIONS = 10
"""A task with fewer has its noise pulled towards half of its variance, lest it collapse."""
_NOISE_TOLERANCE = 20
"""How many times more a log noise variance may move than a fit, at convergence."""


def _variances(errors: Array, counts: Array, data: Data, noise: str) -> Array:
    """σ_p² = squared error / (observations − degrees of freedom), pooled if it is shared."""
    floor = NOISE_FLOOR * data.target_variance
    if noise == "shared":
        errors, counts, floor = (v.mean(where=~data.is_probit) for v in (errors, counts, floor))
    variances = jnp.maximum(errors / jnp.maximum(counts, 1e-6), floor)
    return jnp.where(data.is_probit, 1.0, variances)


def _residual_products(linear: Linear, data: Data) -> tuple[Array, Array]:
    """RᵀR for complete Gaussian targets, and the rows left to each rotated task after fitting."""
    mean, offsets, targets = linear.solution.mean, linear.offset_mean, data.targets
    half = data.design.inner(mean, data.design.response(mean) / 2 - targets.response)
    half += offsets @ (offsets * data.offset_norms / 2 - targets.offset_response).T
    left = (
        data.total_weight
        - (data.offset_norms > 0).sum()
        - linear.solution.covariance.degrees_of_freedom()
    )
    return data.target_products + half + half.T, left.clip(1e-6)


def residual_covariance(linear: Linear, data: Data) -> tuple[Array, Array]:
    """RᵀR with each rotated task divided by its own rows left, and the mean of those."""
    products, left = _residual_products(linear, data)
    correct = (linear.tasks.backward / left**0.5) @ linear.tasks.forward
    return correct @ products @ correct.T, left.mean()


def shrink_correlation(covariance: Array, n_rows: Array) -> Array:
    """Pull the correlations towards zero by as much as sampling alone would have spread them.

    What an eigenvalue has above the Marchenko–Pastur edge is a shared factor, and is kept.
    """
    deviation, size = jnp.sqrt(jnp.diag(covariance)), len(covariance)
    values, vectors = jnp.linalg.eigh(covariance / jnp.outer(deviation, deviation))
    bulk = jnp.clip(values, 0, (1 + jnp.sqrt(size / n_rows)) ** 2)
    chance = bulk.mean() ** 2 * (size - 1) / n_rows
    weight = jnp.clip(chance / (bulk.var() + 1e-300), size / (size + n_rows), 1)
    shrunk = (vectors * (jnp.maximum(values, 0) - weight * (bulk - bulk.mean()))) @ vectors.T
    deviation /= jnp.sqrt(jnp.diag(shrunk))
    return shrunk * jnp.outer(deviation, deviation)


def _advance(
    state: State, linear: Linear, likelihood: Likelihood, data: Data, sensitivity: Any
) -> tuple[State, Array]:
    """The next state, and how much this iteration changed the fits and the noise."""
    mean, offsets = linear.solution.mean, linear.offset_mean
    shift = mean - state.mean
    moved = data.design.inner_diagonal(shift, data.design.response(shift))
    moved += (offsets - state.offset_mean) ** 2 @ data.offset_norms
    unit = jnp.clip(2 * jnp.diag(likelihood.noise) / data.target_variance, 1e-3, 1)
    fits = jnp.mean(sensitivity * moved / (unit * data.target_variance)) / data.total_weight
    noise = jnp.mean(jnp.log(jnp.diag(likelihood.noise) / jnp.diag(state.likelihood.noise)) ** 2)
    # In a fit that interpolates, the noise may shrink for ever and change no prediction.
    spare = 1 - linear.solution.covariance.degrees_of_freedom().mean() / (data.total_weight - 1)
    noise *= jnp.clip(5 * spare, 0, 1) ** 2
    change = jnp.sqrt(jnp.maximum(fits, noise / _NOISE_TOLERANCE**2))
    return state._replace(likelihood=likelihood, mean=mean, offset_mean=offsets), change


@functools.partial(jax.jit, static_argnames="noise")
def update_noise(
    state: State, linear: Linear, data: Data, controls: Controls, noise: str | None
) -> tuple[State, Array]:
    """Ψ from the residuals of complete Gaussian targets; ``noise`` is None if it is fixed."""
    psi = state.likelihood.noise
    if noise == "correlated":
        new, n_left = residual_covariance(linear, data)
        floor = jnp.maximum(NOISE_FLOOR * data.target_variance - jnp.diag(new), 0)
        psi += controls.damping * (shrink_correlation(new + jnp.diag(floor), n_left) - psi)
    elif noise is not None:
        products, left = _residual_products(linear, data)
        counts = linear.tasks.backward**2 @ left / jnp.diag(psi)
        psi += controls.damping * (
            jnp.diag(_variances(jnp.diag(products), counts, data, noise)) - psi
        )
    return _advance(state, linear, state.likelihood._replace(site_noise=psi, noise=psi), data, 1.0)


class CellSums(NamedTuple):
    """Sums over rows, for each task."""

    gradient: tuple[Array, Array]  # of ln Z in each cell, as responses of features and offsets
    variance: Array  # Σ v
    precision: Array  # Σ v × the cell's matching site precision
    errors: Array  # squared, over observed cells
    observed: Array
    counts: Array  # observed cells less their leverage
    sensitivity: Array  # Σ (d prediction / d mean)²


class CellPosterior(NamedTuple):
    """What a block of rows needs to know of the linear stage."""

    mean: Array
    offset_mean: Array
    offset_variance: Array
    axes: Array  # (axes, D): L·Bᵀ; or when D > N the N×N row axes, scaled
    gains: Array  # (P, axes)
    site_noise: Array
    noise: Array
    is_probit: Array


@jax.jit
def cell_posterior(state: State, linear: Linear, data: Data) -> CellPosterior:
    mean, covariance, _, row_axes = linear.solution
    if row_axes is None:
        axes = times_blocks(covariance.basis, covariance.roots)
    else:
        axes = row_axes * jnp.sqrt(covariance.spectrum)
    gains = covariance.task_basis**2 @ (
        1 / (covariance.spectrum + covariance.task_precision[:, None])
    )
    noises = jnp.diag(state.likelihood.site_noise), jnp.diag(state.likelihood.noise)
    offsets = linear.offset_mean, linear.offset_variance
    return CellPosterior(mean, *offsets, axes, gains, *noises, data.is_probit)


def probit_site(sign: Array, mean: Array, cavity_variance: Array) -> tuple[Array, Array]:
    """The gradient of ln Z, and the site precision, of a label whose tilted mean is ``mean``.

    The cavity's margin z solves z + a·h(z) = t·mean/√(1 + v), with a = v/(1 + v) and h the inverse
    Mills ratio. Solving for it each time spares keeping a site for every cell.
    """
    spread = 1 + cavity_variance
    share, goal = cavity_variance / spread, sign * mean * jax.lax.rsqrt(spread)

    def newton(_: int, z: Array) -> Array:
        hazard = inverse_mills(z)
        return z - (z + share * hazard - goal) / (1 - share * hazard * (hazard + z))

    z = jax.lax.fori_loop(0, _NEWTON_STEPS, newton, goal)
    hazard = inverse_mills(z)
    curvature = jnp.clip(hazard * (hazard + z), 0, 1) / spread
    return sign * hazard * jax.lax.rsqrt(spread), curvature / (1 - curvature * cavity_variance)


def match_cells(block: Block, q: CellPosterior, is_wide: bool, has_labels: bool) -> CellSums:
    """Match each cell's moments against its own cavity."""
    if is_wide:
        squares = q.axes**2 / jnp.where(block.weights > 0, block.weights, 1)[:, None]
    else:
        squares = (block.features @ q.axes.T) ** 2
    mean = block.features @ q.mean.T + block.offsets @ q.offset_mean.T
    variance = squares @ q.gains.T + block.offsets**2 @ q.offset_variance.T
    cavity_variance = variance / jnp.maximum(1 - variance / q.site_noise, 1e-3)
    observed = ~jnp.isnan(block.targets)
    residual = jnp.where(observed, block.targets - mean, 0)
    gradient, precision, slope = residual / q.noise, 1 / q.noise, jnp.ones_like(mean)
    if has_labels:
        label = probit_site(jnp.where(block.targets > 0, 1.0, -1.0), mean, cavity_variance)
        gradient = jnp.where(q.is_probit, label[0], gradient)
        precision = jnp.where(q.is_probit, label[1], precision)
        density = jnp.exp(-(mean**2) / (1 + variance)) / (2 * jnp.pi * (1 + variance))
        slope = jnp.where(q.is_probit, density, slope)
    cells = (
        variance,
        observed * variance * precision,
        residual**2,
        observed,
        observed * q.noise / (q.noise + cavity_variance),
        slope,
    )
    return CellSums(
        block.project(observed * gradient, is_wide), *(block.weights @ c for c in cells)
    )


@functools.partial(jax.jit, static_argnames="noise")
def update_cell_sites(
    state: State, linear: Linear, sums: CellSums, data: Data, controls: Controls, noise: str | None
) -> tuple[State, Array]:
    """One site precision per task, and pseudo-observations that match each cell's mean.

    That is a Newton step with the Hessian G/Ψ_pp. Where the last step met more curvature than
    this promised, as when a task's informative rows are unlike the rest, its step is shortened.
    """
    old, mean, offsets = state.likelihood, linear.solution.mean, linear.offset_mean
    old_site_noise, psi = jnp.diag(old.site_noise), old.noise
    precision = 1 / old_site_noise
    precision += controls.damping * (sums.precision / sums.variance - precision)
    if noise is not None:
        support = jnp.maximum(_FEW_OBSERVATIONS - sums.observed, 0) / 3
        errors = sums.errors + support * data.target_variance / 2
        new = jnp.diag(_variances(errors, sums.counts + support, data, noise))
        psi += jnp.minimum(controls.damping, old.step)[:, None] * (new - psi)
    rescale = jnp.diag(old.noise) / jnp.diag(psi)
    precision *= rescale

    shift, offset_shift = mean - state.mean, offsets - state.offset_mean
    gradient = jax.tree.map(lambda part: part * jnp.diag(old.noise)[:, None], sums.gradient)
    met = data.design.inner_diagonal(shift, old.gradient[0] - gradient[0])
    met += (offset_shift * (old.gradient[1] - gradient[1])).sum(1)
    promised = data.design.inner_diagonal(shift, data.design.response(shift))
    promised += offset_shift**2 @ data.offset_norms
    excess = met / jnp.diag(old.noise) * old_site_noise / (promised + 1e-300)
    step = jnp.minimum(
        jnp.minimum(_LONGEST_STEP, _STEP_GROWTH * old.step), 1 / jnp.maximum(excess, 1e-3)
    )
    step = jnp.where(old.step > 0, step, 1.0)

    def pseudo(fitted: Array, previous: Array, wanted: Array) -> Array:
        pull = (previous - fitted) / old_site_noise[:, None]
        return fitted + (pull + step[:, None] * (wanted - pull)) * (rescale / precision)[:, None]

    targets = old.targets._replace(
        response=pseudo(data.design.response(mean), old.targets.response, sums.gradient[0]),
        offset_response=pseudo(
            offsets * data.offset_norms, old.targets.offset_response, sums.gradient[1]
        ),
    )
    likelihood = Likelihood(targets, jnp.diag(1 / precision), psi, step, gradient)
    return _advance(state, linear, likelihood, data, sums.sensitivity / data.total_weight)
