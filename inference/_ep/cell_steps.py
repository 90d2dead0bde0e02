"""From the sums over the cells to the next pseudo-observations, noise and loadings."""

import numpy as np

from ...models._arrays import Array, Scalar, correlation_of, namespace
from ...models._likelihoods.tasks import TaskLikelihoods
from .._data.regression import Data, Response, noise_variances
from .._numerics.backend import map_arrays, subtract
from . import tuning
from .cells import CellSums
from .curvature import Axes, own_steps
from .factors import (
    update_loadings,
)
from .linear import Linear
from .observations import rows_left, under_noise_prior
from .state import PseudoData, Settings, State


def _next_noise(
    old: PseudoData,
    sums: CellSums,
    linear: Linear,
    data: Data,
    damping: Scalar,
    settings: Settings,
    likelihoods: TaskLikelihoods,
) -> tuple[Array, Array]:
    """Ψ and L, which move no faster than the tasks' Newton steps.

    d_p = squared error/degrees of freedom, for a task that has noise of its own to learn.
    """
    xp, own, loadings = namespace(old.noise), old.own_noise, old.loadings
    step = xp.minimum(damping, old.step)
    if settings.learns_loadings and sums.factors is not None:
        leverages = 1 - rows_left(linear, data) / data.total
        loadings = update_loadings(
            loadings,
            own,
            sums.factors,
            linear.tasks.forward,
            leverages,
            data.total,
            step * tuning.LOADING_DAMPING,
            likelihoods,
        )
    if settings.learns_noise:
        assert sums.noise is not None
        errors, dof = under_noise_prior(*sums.noise, own, data.target_variance)
        own = own + step * (noise_variances(data, errors, dof, settings.noise) - own)
    own = xp.where(likelihoods.has_unit_noise, 1 - (loadings**2).sum(1), own)
    return loadings @ loadings.T + xp.diag(own), loadings


def secant_step(curvature: Array, last_step: Array) -> Array:
    """1 over the curvature met along the last step, relative to the sites' own.

    It shortens the steps of a task whose informative rows are unlike the rest.
    """
    xp = namespace(last_step)
    longest = xp.minimum(tuning.LONGEST_STEP, tuning.STEP_GROWTH * last_step)
    return xp.where(last_step > 0, xp.minimum(longest, 1 / xp.maximum(curvature, 1)), 1.0)


def _step_lengths(state: State, linear: Linear, gradient: Response, is_tied: np.ndarray) -> Array:
    """Tasks that are tied by their noise have one length. A change of Ψ moves the gradient too, so
    the curvature is held to what cells that were all seen exactly would give.
    """
    xp, old = namespace(linear.solution.mean), state.pseudo_data
    shifts = subtract(linear.fits, state.fits)
    change = subtract(old.gradient, map_arrays(old.site_noise.__matmul__, gradient))
    met, own = (
        xp.where(is_tied, part @ is_tied, part) for part in (shifts.inner(change), shifts.squares())
    )
    most = tuning.MOST_CURVATURE * xp.diag(old.site_noise) / xp.diag(old.noise)
    return secant_step(xp.minimum(met / (own + 1e-300), most), old.step)


def _site_precision(
    old: Array, sums: CellSums, total: Scalar, damping: Scalar, likelihoods: TaskLikelihoods
) -> Array:
    """Π is the rows' mean precision. Its diagonal weights them by their fits' variance, except
    among Gaussian tasks that share noise.
    """
    xp, matching = namespace(old), sums.precision / sums.variance
    matching = xp.where(
        likelihoods.needs_variance_correction, xp.maximum(matching, xp.diag(old) / 10), matching
    )
    if sums.factors is None:
        return old + damping * (xp.diag(matching) - old)
    mean = sums.factors.precision / total
    std = xp.sqrt(xp.where(likelihoods.is_conjugate, xp.diag(mean), matching))
    correlation = correlation_of(mean + 1e-12 * xp.diag(std**2))
    return old + damping * (correlation * xp.outer(std, std) - old)


def _rescaled(matrix: Array, old: Array, new: Array, has_noise: np.ndarray) -> Array:
    """A covariance between the tasks, after the map that takes their old noise to their new."""
    xp, both = namespace(matrix), np.outer(has_noise, has_noise)
    before, after = (
        xp.linalg.cholesky(xp.where(both, own, np.eye(len(own)))) for own in (old, new)
    )
    change = xp.linalg.solve(before.T, after.T).T
    return change @ matrix @ change.T


def update_cell_sites(
    state: State,
    linear: Linear,
    sums: CellSums,
    curvature_axes: Axes | None,
    data: Data,
    damping: Scalar,
    settings: Settings,
    likelihoods: TaskLikelihoods,
) -> PseudoData:
    """The pseudo-observations are fit + Π⁻¹·gradient, a Newton step with the Hessian Π ⊗ G."""
    xp, old, fitted = namespace(linear.solution.mean), state.pseudo_data, linear.fits.response
    old_precision = linear.tasks.forward.T @ linear.tasks.forward
    site_noise = xp.linalg.inv(
        _site_precision(old_precision, sums, data.total, damping, likelihoods)
    )
    noise, loadings = _next_noise(old, sums, linear, data, damping, settings, likelihoods)
    is_tied = likelihoods.is_conjugate & bool(loadings.size)
    step, parameters = _step_lengths(state, linear, sums.gradient, is_tied), old.parameters
    if sums.scores is not None and len(parameters):
        parameters = likelihoods.parameter_step(
            parameters, sums.scores, xp.minimum(damping, old.step)
        )
    of_sites = map_arrays(old_precision.__matmul__, subtract(old.response, fitted))
    unmatched = subtract(sums.gradient, of_sites)
    if curvature_axes is not None and sums.curvatures is not None:
        unmatched = own_steps(unmatched, curvature_axes, sums.curvatures, likelihoods)
        step = xp.where(
            likelihoods.has_varying_curvature, xp.minimum(damping, tuning.STALLED_DAMPING), step
        )

    def pseudo_observations(fit: Array, site_gradient: Array, change: Array) -> Array:
        return fit + site_noise @ (site_gradient + step[:, None] * change)

    return PseudoData(
        response=map_arrays(pseudo_observations, fitted, of_sites, unmatched),
        site_noise=_rescaled(site_noise, old.noise, noise, likelihoods.has_noise)
        if settings.learns_noise
        else site_noise,
        noise=noise,
        step=step,
        gradient=map_arrays(site_noise.__matmul__, sums.gradient),
        parameters=parameters,
        loadings=loadings,
    )
