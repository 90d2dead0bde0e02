"""Observations with missing values, or that are not Gaussian. Each cell of Y has a Gaussian site.

The sites of a task share one precision, so that G stays fixed. A cell's cavity is recovered from
its posterior moments, so no site is stored: only their response is.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, namespace, times_blocks
from ...models._likelihoods.tasks import ScoreSums, TaskLikelihoods
from .._data.batches import Batch, Batches
from .._data.problem import Problem
from .._data.regression import Data, Intercepts, Response, noise_variances
from .._numerics.backend import add, map_arrays, subtract
from . import tuning
from .curvature import Axes, curvatures, leading_axes, own_steps
from .linear import Linear, times_squares
from .observations import under_noise_prior
from .state import PseudoData, Settings, State


class CellPosterior(NamedTuple):
    """What a batch of rows needs to know of the linear stage."""

    dual: Array  # of the mean weights
    intercepts: Intercepts
    axes: Array  # (D, axes): L Bᵀ; or when D > N, the eigenvectors X L Bᵀ/s
    axis_variances: Array  # of the rotated tasks along those, (classes, axes)
    class_proportions: Array  # what each class adds to each task's variance, (classes, P)
    site_noise: Array  # (P,)
    noise: Array  # (P,)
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
    precision: Array  # Σ v × the cell's matching site precision
    noise: NoiseSums | None  # if a task has any
    sensitivity: Array
    scores: ScoreSums | None
    curvatures: Array | None  # of the tasks whose curvature varies


def cell_posterior(
    linear: Linear, pseudo_data: PseudoData, settings: Settings, is_wide: bool
) -> CellPosterior:
    xp, covariance = namespace(linear.solution.mean), linear.solution.covariance
    axis_variances = covariance.axis_variances()[: settings.n_classes]
    if is_wide:
        axes, axis_variances = linear.solution.eigenvectors, axis_variances * covariance.spectrum
    else:
        axes = times_blocks(covariance.basis, covariance.roots).T
    return CellPosterior(
        dual=linear.fits.dual,
        intercepts=linear.intercepts,
        axes=axes,
        axis_variances=axis_variances,
        class_proportions=settings.class_sums(covariance.task_basis.T**2),
        site_noise=xp.diag(pseudo_data.site_noise),
        noise=xp.diag(pseudo_data.noise),
        parameters=pseudo_data.parameters,
    )


class CellSites(NamedTuple):
    """n×P each."""

    mean: Array
    variance: Array
    cavity_variance: Array
    gradient: Array  # of ln Z
    precision: Array  # of the matching site


def cell_sites(
    batch: Batch, q: CellPosterior, is_wide: bool, likelihoods: TaskLikelihoods
) -> CellSites:
    """Match each cell's moments against its own cavity."""
    xp, sample_weights = namespace(batch.targets), batch.sample_weights
    if is_wide:
        by_class = times_squares(q.axis_variances, q.axes.T).T
        by_class = by_class / xp.where(sample_weights > 0, sample_weights, 1)[:, None]
    else:
        by_class = (batch.features @ q.axes) ** 2 @ q.axis_variances.T
    mean = batch.fits(q.dual, q.intercepts.mean, is_wide)
    variance = by_class @ q.class_proportions + batch.intercepts**2 @ q.intercepts.variance.T
    cavity_proportion = xp.maximum(1 - variance / q.site_noise, 1e-3)
    cavity_variance = variance / cavity_proportion
    gradient, precision = likelihoods.apply(
        lambda likelihood: likelihood._match_site,
        batch.targets,
        mean,
        cavity_variance,
        q.noise,
        parameters=q.parameters,
    )
    return CellSites(mean, variance, cavity_variance, gradient, precision)


def match_cells(
    batch: Batch, q: CellPosterior, is_wide: bool, likelihoods: TaskLikelihoods
) -> CellSums:
    xp, sample_weights = namespace(batch.targets), batch.sample_weights
    mean, variance, cavity_variance, gradient, precision = cell_sites(
        batch, q, is_wide, likelihoods
    )
    is_observed = ~xp.isnan(batch.targets)

    def sum_observed(cells: Scalar) -> Array:
        return sample_weights @ xp.where(is_observed, cells, 0.0)

    errors, dof, scores = (batch.targets - mean) ** 2, q.noise / (q.noise + cavity_variance), None
    if (
        likelihoods.needs_variance_correction.any()
    ):  # twice the slope in ln σ² is errors/σ² − dof, as for a normal
        cavity = mean - cavity_variance * gradient, cavity_variance
        _, of_noise, slopes = likelihoods.scores(
            batch.targets, *cavity, q.noise, mean, q.parameters
        )
        errors = xp.where(
            likelihoods.needs_variance_correction, q.noise * (dof + 2 * of_noise), errors
        )
        scores = ScoreSums.of(slopes, sample_weights)
    noise = None
    if likelihoods.has_noise.any():
        noise = NoiseSums(sum_observed(errors), sum_observed(dof))
    sensitivity = likelihoods.apply(lambda likelihood: likelihood._sensitivity, mean, variance)
    informative = xp.where(is_observed, precision, 0.0).clip(0) if q.curvature_axes else sensitivity
    return CellSums(
        gradient=batch.response(xp.where(is_observed, gradient, 0.0), is_wide),
        variance=sample_weights @ variance,
        precision=sum_observed(variance * precision),
        noise=noise,
        scores=scores,
        curvatures=q.curvature_axes
        and curvatures(
            batch, q.curvature_axes, informative[:, likelihoods.has_varying_curvature], is_wide
        ),
        sensitivity=sample_weights
        @ xp.where(likelihoods.has_varying_curvature, informative, sensitivity),
    )


def _next_noise(
    old: PseudoData, sums: NoiseSums, data: Data, damping: Scalar, structure: str
) -> Array:
    """σ_p² = squared error/degrees of freedom, moving no faster than the task's Newton steps."""
    xp = namespace(old.noise)
    noise = xp.diag(old.noise)
    errors, dof = under_noise_prior(sums.errors, sums.dof, noise, data.target_variance)
    new = noise_variances(data, errors, dof, structure)
    return noise + xp.minimum(damping, old.step) * (new - noise)


def secant_step(curvature: Array, last_step: Array) -> Array:
    """1 over the curvature met along the last step, relative to the sites' own.

    It shortens the steps of a task whose informative rows are unlike the rest.
    """
    xp = namespace(last_step)
    longest = xp.minimum(tuning.LONGEST_STEP, tuning.STEP_GROWTH * last_step)
    return xp.where(last_step > 0, xp.minimum(longest, 1 / xp.maximum(curvature, 1)), 1.0)


def _step_lengths(state: State, linear: Linear, gradient: Response) -> Array:
    xp, old = namespace(linear.solution.mean), state.pseudo_data
    shifts = subtract(linear.fits, state.fits)
    secant_curvature = shifts.inner(subtract(old.gradient, gradient)) / xp.diag(old.noise)
    site_curvature = (shifts.squares() + 1e-300) / xp.diag(old.site_noise)
    return secant_step(secant_curvature / site_curvature, old.step)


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
    """Each task's site precision π is the mean of its cells', weighted by their variance.

    The pseudo-observations are fit + gradient/π, which is a Newton step with the Hessian πG.
    """
    xp, old = namespace(linear.solution.mean), state.pseudo_data
    old_precision, old_noise = 1 / xp.diag(old.site_noise), xp.diag(old.noise)
    matching = sums.precision / sums.variance
    matching = xp.where(
        likelihoods.needs_variance_correction, xp.maximum(matching, old_precision / 10), matching
    )
    precision = old_precision + damping * (matching - old_precision)
    noise = old_noise
    if settings.learns_noise:
        assert sums.noise is not None
        noise = _next_noise(old, sums.noise, data, damping, settings.noise)
    gradient = map_arrays(lambda part: part * old_noise[:, None], sums.gradient)
    step, parameters = _step_lengths(state, linear, gradient), old.parameters
    if sums.scores is not None and len(parameters):
        parameters = likelihoods.parameter_step(
            parameters, sums.scores, xp.minimum(damping, old.step)
        )

    fitted = linear.fits.response
    of_sites = map_arrays(lambda a, b: (a - b) * old_precision[:, None], old.response, fitted)
    unmatched = subtract(sums.gradient, of_sites)
    if curvature_axes is not None and sums.curvatures is not None:
        unmatched = own_steps(unmatched, curvature_axes, sums.curvatures, likelihoods)
        step = xp.where(
            likelihoods.has_varying_curvature, xp.minimum(damping, tuning.STALLED_DAMPING), step
        )

    def pseudo_observations(fit: Array, site_gradient: Array, change: Array) -> Array:
        return fit + (site_gradient + step[:, None] * change) / precision[:, None]

    return PseudoData(
        response=map_arrays(pseudo_observations, fitted, of_sites, unmatched),
        site_noise=xp.diag(noise / old_noise / precision),
        noise=xp.diag(noise),
        step=step,
        gradient=gradient,
        parameters=parameters,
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
        pseudo_data = PseudoData(
            response=response,
            site_noise=np.diag(data.total / (seen.total * information)),
            noise=noise,
            step=np.zeros(problem.n_tasks),
            gradient=zeros,
            parameters=likelihoods.parameters.centre,
        )
        return pseudo_data, intercepts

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
                    linear, q.axes, q.site_noise, self.data.intercept_norms, curvature_axes
                )
            )
        sums = batches.sum(match_cells, q, likelihoods=likelihoods)
        update = compile(update_cell_sites, "settings", "likelihoods")
        pseudo_data = update(
            state, linear, sums, q.curvature_axes, self.data, damping, settings, likelihoods
        )
        return pseudo_data, sums.sensitivity / self.problem.data.total
