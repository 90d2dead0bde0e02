"""Observations with missing values, or that are not Gaussian. Each cell of Y has a Gaussian site.

The rows share one precision between the tasks, so that G stays fixed. A cell's cavity is recovered
from its posterior moments, so no site is stored: only their response is.
"""

from typing import NamedTuple

from ...models._arrays import Array, Scalar, namespace, times_blocks
from ...models._likelihoods.tasks import ScoreSums, TaskLikelihoods
from ..data.batches import Batch
from ..data.regression import Intercepts, Response
from . import tuning
from .curvature import Axes, curvatures
from .linear import Linear, times_squares
from .noise_factors import FactorSums, RowFactors, factor_sums, update_factors
from .state import PseudoData, Settings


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
    total = of_fit + factors.cavity_variance
    return CellSites(fit, variance, moved, total, gradient, precision, weights, factors, covariance)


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
        of_factors = factor_sums(
            new,
            covariance,
            q.loadings,
            gradient,
            weights,
            cavity_variance,
            sample_weights,
            bool(likelihoods.is_conjugate.all()),
        )
        precision = precision / (1 + weights * new.cavity_variance)
    sensitivity = likelihoods.apply(lambda likelihood: likelihood._sensitivity, fit, variance)
    is_gross, own_curvatures = likelihoods.is_label & (gradient**2 > tuning.GROSS_SLOPE**2), None
    if q.curvature_axes is not None:
        informative = sites.marginal_precision(q.loadings)
        is_varying = likelihoods.has_varying_curvature
        own_curvatures = curvatures(batch, q.curvature_axes, informative[:, is_varying], is_wide)
    sums = CellSums(
        gradient=batch.response(gradient, is_wide),
        variance=sample_weights @ variance,
        precision=sample_weights @ (variance * precision),
        noise=noise,
        scores=scores,
        curvatures=own_curvatures,
        sensitivity=sample_weights @ (sensitivity + is_gross),
        factors=of_factors,
    )
    return sums, factors and new
