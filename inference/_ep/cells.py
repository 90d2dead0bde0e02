"""Observations with missing values, or that are not Gaussian. Each cell of Y has a Gaussian site.

The rows share one precision between the tasks, so that G stays fixed. A cell's cavity is recovered
from its posterior moments, so no site is stored: only their response is.
"""

import collections
import functools
import math
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, correlation_of, namespace, times_blocks
from ...models._hierarchy import loadings_of
from ...models._likelihoods.tasks import ScoreSums, TaskLikelihoods
from .._data.batches import Batch, Batches, open_batches
from .._data.problem import Problem
from .._data.regression import Data, Intercepts, Response, noise_variances
from .._numerics.backend import NUMPY, Backend, add, map_arrays, subtract, to_host
from . import tuning
from .curvature import Axes, curvature_along, curvatures, leading_axes, own_steps
from .factors import (
    FactorSums,
    RowFactors,
    factor_sums,
    first_loadings,
    sharing_tasks,
    update_factors,
    update_loadings,
)
from .linear import Linear, times_squares
from .observations import Residuals, held_out_variance, rows_left, under_noise_prior
from .state import PseudoData, Settings, State


class CellPosterior(NamedTuple):
    """What a batch of rows needs to know of the linear stage.

    Its variances are those of a task's fit less what the other tasks' residuals predict of it.
    """

    dual: Array  # of the mean weights
    intercepts: Intercepts
    axes: Array  # (D, axes): L Bᵀ; or when D > N, the eigenvectors X L Bᵀ/s
    axis_variances: Array  # of the rotated tasks along those, (classes, axes)
    class_proportions: Array  # what each class adds to each task's variance, (classes, P)
    site_noise: Array  # given the other tasks, (P,)
    noise: Array  # d, (P,)
    loadings: Array
    parameters: Array
    curvature_axes: Axes | None = None


class NoiseSums(NamedTuple):
    """Sums over each task's observed cells."""

    errors: Array  # squared
    dof: Array  # the cells less their leverage


class CellSums(NamedTuple):
    """Sums over rows, for each task, with v the posterior variance of a cell's fit."""

    gradient: Response  # of ln Z in each cell
    variance: Array  # Σ v
    precision: Array  # Σ v × the cell's precision, with its row's factors integrated out
    noise: NoiseSums | None  # if a task has any
    sensitivity: Array
    scores: ScoreSums | None
    curvatures: Array | None  # of the tasks whose curvature varies
    factors: FactorSums | None


def cell_posterior(
    linear: Linear, pseudo_data: PseudoData, settings: Settings, is_wide: bool
) -> CellPosterior:
    covariance, (forward, backward, _) = linear.solution.covariance, linear.tasks
    axis_variances = covariance.axis_variances()[: settings.n_classes]
    if is_wide:
        axes, axis_variances = linear.solution.eigenvectors, axis_variances * covariance.spectrum
    else:
        axes = times_blocks(covariance.basis, covariance.roots).T
    site_noise, (mean, variance) = 1 / (forward**2).sum(0), linear.intercepts
    return CellPosterior(
        dual=linear.fits.dual,
        intercepts=Intercepts(mean, variance * (site_noise / (backward**2).sum(1))[:, None]),
        axes=axes,
        axis_variances=axis_variances,
        class_proportions=settings.class_sums(forward**2) * site_noise**2,
        site_noise=site_noise,
        noise=pseudo_data.own_noise,
        loadings=pseudo_data.loadings,
        parameters=pseudo_data.parameters,
    )


class CellSites(NamedTuple):
    """n×P each, but for the last two. A missing cell has no gradient and no precision."""

    fit: Array  # the mean of f
    variance: Array  # of f
    mean: Array  # of η
    cavity_variance: Array  # of η
    gradient: Array  # of ln Z
    precision: Array  # of the matching site
    weights: Array  # what the factors take for that precision
    factors: RowFactors
    covariance: Array | None  # of z

    def marginal_precision(self, loadings: Array) -> Array:
        """Of f, were the row's other cells unknown."""
        precision = self.precision.clip(0)
        return precision / (1 + precision * (loadings**2).sum(1))


def cell_sites(
    batch: Batch,
    q: CellPosterior,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
    factors: RowFactors | None = None,
    n_steps: int = tuning.FRESH_FACTOR_STEPS,
) -> CellSites:
    """Match each cell's moments against its own cavity, and move its row's factors.

    The gradient then follows that move to first order, which is exact for a Gaussian cell. An
    outlier has no curvature, so the factors weight it as iteratively reweighted least squares does.
    """
    xp, sample_weights, loadings = namespace(batch.targets), batch.sample_weights, q.loadings
    if is_wide:
        by_class = times_squares(q.axis_variances, q.axes.T).T
        by_class = by_class / xp.where(sample_weights > 0, sample_weights, 1)[:, None]
    else:
        by_class = (batch.features @ q.axes) ** 2 @ q.axis_variances.T
    fit, is_observed = batch.fits(q.dual, q.intercepts.mean, is_wide), ~xp.isnan(batch.targets)
    variance = by_class @ q.class_proportions + batch.intercepts**2 @ q.intercepts.variance.T
    of_fit = variance / xp.maximum(1 - variance / q.site_noise, 1e-3)

    def match(mean: Array, cavity_variance: Array) -> list[Array]:
        found = likelihoods.apply(
            lambda likelihood: likelihood._match_site,
            batch.targets,
            mean,
            cavity_variance,
            q.noise,
            parameters=q.parameters,
        )
        return [xp.where(is_observed, part, 0.0) for part in found]

    factors = factors or RowFactors(xp.zeros((len(fit), loadings.shape[1])), (loadings**2).sum(1))
    if not loadings.size:
        gradient, precision = match(fit, of_fit)
        return CellSites(fit, variance, fit, of_fit, gradient, precision, precision, factors, None)
    for _ in range(1 if likelihoods.is_conjugate.all() else n_steps):
        mean = fit + factors.mean @ loadings.T
        gradient, precision = match(mean, of_fit + factors.cavity_variance)
        weights = precision.clip(0)
        if (is_robust := likelihoods.has_noise & ~likelihoods.is_latent_normal).any():
            secant = xp.nan_to_num(gradient / (batch.targets - mean + 1e-12))
            weights = xp.maximum(weights, is_robust * secant.clip(max=1 / q.noise))
        factors, covariance = update_factors(
            factors, loadings, gradient, weights, likelihoods.has_varying_curvature
        )
    moved = fit + factors.mean @ loadings.T
    gradient = gradient - weights * (moved - mean)
    return CellSites(
        fit,
        variance,
        moved,
        of_fit + factors.cavity_variance,
        gradient,
        precision,
        weights,
        factors,
        covariance,
    )


def _first_factors(
    q: CellPosterior, is_wide: bool, likelihoods: TaskLikelihoods, n_steps: int, batch: Batch
) -> RowFactors | None:
    if likelihoods.is_conjugate.all() or not q.loadings.size:
        return None
    return cell_sites(to_host(batch), q, is_wide, likelihoods, None, n_steps).factors


def match_cells(
    batch: Batch,
    factors: RowFactors | None,
    q: CellPosterior,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
) -> tuple[CellSums, RowFactors | None]:
    xp, sample_weights = namespace(batch.targets), batch.sample_weights
    sites = cell_sites(batch, q, is_wide, likelihoods, factors, n_steps=1)
    fit, variance, mean, cavity_variance, gradient, precision, weights, new, covariance = sites

    def sum_observed(cells: Scalar) -> Array:
        return sample_weights @ xp.where(xp.isnan(batch.targets), 0.0, cells)

    noise = scores = of_factors = None
    if likelihoods.needs_variance_correction.any():
        cavity = mean - cavity_variance * gradient, cavity_variance
        _, of_noise, slopes = likelihoods.scores(
            batch.targets, *cavity, q.noise, mean, q.parameters
        )
        scores = ScoreSums.of(slopes, sample_weights)
    if likelihoods.has_noise.any():
        errors, dof = (batch.targets - mean) ** 2, q.noise / (q.noise + cavity_variance)
        if scores is not None:  # twice the slope in ln σ² is errors/σ² − dof, as for a normal
            errors = xp.where(likelihoods.is_conjugate, errors, q.noise * (dof + 2 * of_noise))
        noise = NoiseSums(sum_observed(errors), sum_observed(dof))
    if covariance is not None:
        stride = (
            1
            if likelihoods.is_conjugate.any()
            else math.ceil(len(q.noise) / tuning.MOST_COUPLED_TASKS)
        )
        of_factors = factor_sums(
            new,
            covariance,
            q.loadings,
            gradient,
            weights,
            cavity_variance,
            sample_weights,
            stride,
        )
        precision = precision / (1 + weights * new.cavity_variance)
    sensitivity, own_curvatures = (
        likelihoods.apply(lambda likelihood: likelihood._sensitivity, fit, variance),
        None,
    )
    if q.curvature_axes is not None:
        informative, is_varying = (
            sites.marginal_precision(q.loadings),
            likelihoods.has_varying_curvature,
        )
        own_curvatures = curvatures(batch, q.curvature_axes, informative[:, is_varying], is_wide)
    sums = CellSums(
        gradient=batch.response(gradient, is_wide),
        variance=sample_weights @ variance,
        precision=sample_weights @ (variance * precision),
        noise=noise,
        scores=scores,
        curvatures=own_curvatures,
        sensitivity=sample_weights
        @ (sensitivity + (likelihoods.is_label & (gradient**2 > tuning.GROSS_SLOPE**2))),
        factors=of_factors,
    )
    return sums, factors and new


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


def _residual_products(
    batch: Batch, q: CellPosterior, is_wide: bool, likelihoods: TaskLikelihoods
) -> Array:
    """Of the cells' slopes, in their standard deviations, without the pull of extreme ones, and of
    a column of ones.
    """
    scores = (cell_sites(batch, q, is_wide, likelihoods).gradient * q.site_noise**0.5).clip(-4, 4)
    scores = np.column_stack([scores, np.ones(len(scores))])
    return scores.T * batch.sample_weights @ scores


def _sum_residuals(
    batch: Batch,
    q: CellPosterior,
    site_noise: Array,
    cavity: Array,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
) -> Residuals:
    sites, counts = cell_sites(batch, q, is_wide, likelihoods), batch.sample_weights
    held_out = np.nan_to_num(batch.targets - sites.fit + sites.gradient @ cavity)
    residuals = sites.gradient @ site_noise
    return Residuals(
        counts @ held_out**2, batch.response(residuals, is_wide).of_features, counts @ residuals**2
    )


def _rough_shifts(
    batch: Batch, level: Array, is_wide: bool, likelihoods: TaskLikelihoods
) -> Response:
    """A first step from the base rate would throw a large count's fit far beyond it."""
    shifts = (
        likelihoods.apply(lambda likelihood: likelihood._rough_predictor, batch.targets) - level
    )
    return batch.response(namespace(shifts).nan_to_num(shifts), is_wide)


class CellObservations(NamedTuple):
    problem: Problem
    batches: Batches
    data: Data  # on the backend of the batches
    factors: (
        collections.deque[RowFactors | None] | None
    )  # of each batch, if they are in this process

    @classmethod
    def of(cls, problem: Problem, backend: Backend, data: Data) -> "CellObservations":
        batches = open_batches(problem, backend)
        return cls(problem, batches, data, collections.deque() if batches.rows.is_local else None)

    def start(self) -> tuple[PseudoData, Array]:
        """Each task at its base rate, or for counts at their logarithms."""
        problem, data, record = self.problem, self.problem.data, self.problem.preprocessing
        likelihoods, noise = problem.hierarchy.likelihoods, problem.initial_noise()
        seen = problem.source.summary.columns.take(len(record.x_mean) + record.fitted)
        level = record.likelihoods.take(record.fitted).apply(
            lambda likelihood: likelihood._constant_fit, seen.mean, seen.variance, seen.total
        )[0]
        level = (level - record.y_mean[record.fitted]) / record.y_scale[record.fitted]
        information = likelihoods.apply(
            lambda likelihood: likelihood._information, level, np.diag(noise)
        )
        zeros = map_arrays(np.zeros_like, data.response)
        intercepts = np.column_stack([zeros.of_intercepts[:, :-1], level])
        response = zeros._replace(of_intercepts=intercepts * data.intercept_norms)
        if likelihoods.has_varying_curvature.any():
            response = add(
                response, self.batches.sum(_rough_shifts, level, likelihoods=likelihoods)
            )
        loadings, std = loadings_of(noise), np.sqrt(data.total / (seen.total * information))
        if self.factors is not None:
            self.factors.clear()
        pseudo_data = PseudoData(
            response=response,
            site_noise=np.outer(std, std) * correlation_of(noise),
            loadings=loadings,
            noise=noise,
            step=np.zeros(problem.n_tasks),
            gradient=zeros,
            parameters=likelihoods.parameters.centre,
        )
        return pseudo_data, intercepts

    def with_factors(self, old: PseudoData, linear: Linear, settings: Settings) -> PseudoData:
        """With the first loadings, from the residuals of this fit."""
        problem, likelihoods = self.problem, self.problem.hierarchy.likelihoods
        batches, old = open_batches(problem, NUMPY), to_host(old)
        q = cell_posterior(to_host(linear), old, settings, batches.is_wide)
        products = batches.sum(_residual_products, q, likelihoods=likelihoods)
        centred = (
            products[:-1, :-1] - np.outer(products[-1, :-1], products[-1, :-1]) / products[-1, -1]
        )
        shares = sharing_tasks(problem)
        first = first_loadings(
            centred[np.ix_(shares, shares)], products[-1, -1], q.site_noise[shares], q.noise[shares]
        )
        loadings = np.eye(problem.n_tasks)[:, shares] @ first
        added = loadings @ loadings.T - np.diag(
            (loadings**2).sum(1) * ~likelihoods.has_varying_curvature
        )
        return old._replace(
            site_noise=old.site_noise + added, noise=old.noise + added, loadings=loadings
        )

    def residuals(self, linear: Linear, pseudo_data: PseudoData, settings: Settings) -> Residuals:
        batches, likelihoods = open_batches(self.problem, NUMPY), self.problem.hierarchy.likelihoods
        q, backward = (
            cell_posterior(linear, pseudo_data, settings, batches.is_wide),
            linear.tasks.backward,
        )
        cavity = backward * held_out_variance(linear, self.problem.data) @ backward.T
        found = batches.sum(
            _sum_residuals, q, backward @ backward.T, cavity, likelihoods=likelihoods
        )
        return map_arrays(lambda part: part[likelihoods.is_conjugate], found)

    def update(
        self, state: State, linear: Linear, damping: float, settings: Settings
    ) -> tuple[PseudoData, Scalar]:
        batches, compile = self.batches, self.batches.backend.compile
        q = compile(cell_posterior, "settings", "is_wide")(
            linear, state.pseudo_data, settings, batches.is_wide
        )
        likelihoods = self.problem.hierarchy.likelihoods
        if len(curvature_axes := np.flatnonzero(likelihoods.has_varying_curvature)):
            q = q._replace(
                curvature_axes=leading_axes(
                    linear,
                    q.axes,
                    state.pseudo_data.site_noise.diagonal(),
                    self.data.intercept_norms,
                    curvature_axes,
                )
            )
        n_steps = tuning.FRESH_FACTOR_STEPS if self.factors is None else tuning.FIRST_FACTOR_STEPS
        start = functools.partial(_first_factors, to_host(q), batches.is_wide, likelihoods, n_steps)
        sums = batches.sum_with_states(match_cells, start, self.factors, q, likelihoods=likelihoods)
        update = compile(update_cell_sites, "settings", "likelihoods")
        pseudo_data = update(
            state, linear, sums, q.curvature_axes, self.data, damping, settings, likelihoods
        )
        sensitivity = np.array(sums.sensitivity / self.problem.data.total)
        if q.curvature_axes is not None and sums.curvatures is not None:
            shifts = subtract(linear.fits, state.fits)
            sensitivity[curvature_axes] = curvature_along(
                shifts, q.curvature_axes, sums.curvatures, curvature_axes
            )
        return pseudo_data, sensitivity
