"""This module gives each observation a Gaussian site, if targets are missing or are not Gaussian.

An observation's likelihood sees η = f + L_p·z: its fitted value f, plus its part of the row's noise
factors. Z is the integral of that likelihood against the observation's cavity. The observation's
*score* is the derivative of ln Z in the cavity's mean.

The linear stage gives every row the same precision Π between the tasks, so that G stays fixed. An
observation's cavity is recovered from its posterior moments: it is the cavity whose tilted mean is
the posterior mean. So no site is stored, and a pass over the rows returns only sums.
"""

from typing import NamedTuple

from ...models._arrays import Array, Scalar, are_all_below, namespace, times_blocks
from ...models._likelihoods.tasks import ScoreSums, TaskLikelihoods
from ..conditionals.weight_information import InformationSums, information_sums
from ..data.batches import Batch
from ..data.regression import Intercepts, Response
from . import tuning
from .information import InformationBasis, task_information
from .levels import LevelSums, level_sums
from .linear import LinearStage, times_squares
from .noise_factors import FactorSums, RowFactors, factor_sums, update_factors
from .state import Settings, WorkingState

# A cavity keeps at least this proportion of the posterior precision of its fitted value.
_MIN_CAVITY_PROPORTION = 1e-3
# However informative its level is, a cavity keeps at least this proportion of its variance.
_MIN_OWN_VARIANCE_RATIO = 0.02
# This keeps a residual of zero from being divided by.
_TINY_RESIDUAL = 1e-12


class PosteriorForRows(NamedTuple):
    """What a batch of rows needs to know about the linear stage and the likelihoods.

    Its variances are those of a task's fitted value, less what the residuals of the remaining tasks
    predict of it.
    """

    dual: Array  # of the mean weights; see ``GramDesign.dual``
    intercepts: Intercepts
    # The solver's LBᵀ, D×D. When D > N, these are the N×N eigenvectors of the rows instead.
    eigenvectors: Array
    eigenvector_variances: Array  # of the rotated tasks along each, (pools, min(N, D))
    pool_contributions: Array  # what each pool's variance adds to each task's, (pools, P)
    conditional_noise: Array  # 1/Π_pp, the working response's variance given the other tasks, (P,)
    unique_noise: Array  # d, (P,)
    loadings: Array  # L
    parameters: Array  # of the likelihoods
    level_variances: Array  # what the levels of random effects add to the cavities; see ``levels``
    information_basis: InformationBasis | None = None  # if some tasks need their own information


class ObservationSites(NamedTuple):
    """The sites of a batch of rows, in (rows, P) arrays.

    A missing observation has a score of zero and a precision of zero.
    """

    fitted: Array  # the posterior mean of f
    fitted_variance: Array  # the posterior variance of f
    mean: Array  # the posterior mean of η
    cavity_variance: Array  # of η
    score: Array
    precision: Array  # of the matching site, which can be negative for an outlier
    precision_for_factors: Array  # what the factors use instead, which is never negative
    factors: RowFactors
    factor_covariance: Array | None  # Q, (rows, r, r); None if there are no factors

    def marginal_precision(self, loadings: Array) -> Array:
        """Give the precision that each site would give f if it were alone in its row."""
        precision = self.precision.clip(0)
        return precision / (1 + precision * (loadings**2).sum(1))


class NoiseSums(NamedTuple):
    """Two sums over each task's observations, whose ratio estimates its unique noise."""

    squared_errors: Array
    dof: Array  # the number of observations, less their leverages


class ObservationSums(NamedTuple):
    """The sums over rows that update the working response, for each task."""

    score: Response
    variance: Array  # Σ Var(f); see ``_weights_in_common_precision``
    weighted_precision: Array  # Σ Var(f) times the site's precision, with z integrated out
    sensitivity: Array  # see ``Observations.update``
    noise: NoiseSums | None  # None unless some task has a noise variance
    parameter_scores: ScoreSums | None  # None if all tasks are Gaussian or labels
    information: Array | None  # of each task in the ``information_basis``, if there is one
    factors: FactorSums | None  # None if there are no factors
    scale_information: Array | None  # see ``_scale_information``; None if there are no labels
    by_weight: InformationSums | None  # None unless the model has task-specific effects
    by_level: LevelSums | None  # None unless a random effect has a column for each level


def posterior_for_rows(
    linear: LinearStage, working: WorkingState, settings: Settings, is_wide: bool
) -> PosteriorForRows:
    """Gather what a pass over the rows needs. ``is_wide`` says whether D > N."""
    covariance = linear.solution.covariance
    eigenvector_variances = covariance.axis_variances()[: settings.n_pools]
    if is_wide:
        eigenvectors = linear.solution.eigenvectors
        eigenvector_variances = eigenvector_variances * covariance.spectrum
    else:
        eigenvectors = times_blocks(covariance.basis, covariance.roots).T

    # The rotation F has FᵀF = Π.
    squared_rotation = linear.tasks.forward**2
    conditional_noise = 1 / squared_rotation.sum(0)
    marginal_noise = (linear.tasks.backward**2).sum(1)
    intercept_variance = linear.intercepts.variance * (conditional_noise / marginal_noise)[:, None]
    return PosteriorForRows(
        dual=linear.fits.dual,
        intercepts=Intercepts(linear.intercepts.mean, intercept_variance),
        eigenvectors=eigenvectors,
        eigenvector_variances=eigenvector_variances,
        pool_contributions=settings.pool_sums(squared_rotation) * conditional_noise**2,
        conditional_noise=conditional_noise,
        unique_noise=working.unique_noise,
        loadings=working.loadings,
        parameters=working.parameters,
        level_variances=working.level_variances,
    )


def _fitted_variance(batch: Batch, posterior: PosteriorForRows, is_wide: bool) -> Array:
    """Give the posterior variance of each fitted value, (rows, P)."""
    xp = namespace(batch.targets)
    if is_wide:
        # The eigenvectors are those of rows that were scaled by the roots of their sample weights.
        weighted = times_squares(posterior.eigenvector_variances, posterior.eigenvectors.T).T
        by_pool = weighted / xp.where(batch.sample_weights > 0, batch.sample_weights, 1)[:, None]
    else:
        coordinates = batch.features @ posterior.eigenvectors
        by_pool = coordinates**2 @ posterior.eigenvector_variances.T
    from_intercepts = batch.intercepts**2 @ posterior.intercepts.variance.T
    return by_pool @ posterior.pool_contributions + from_intercepts


def _fitted_cavity_variance(
    batch: Batch, posterior: PosteriorForRows, fitted_variance: Array
) -> Array:
    """Give the variance of f without the common precision of one observation, (rows, P)."""
    xp = namespace(batch.targets)
    proportion = 1 - fitted_variance / posterior.conditional_noise
    variance = fitted_variance / xp.maximum(proportion, _MIN_CAVITY_PROPORTION)
    if batch.level_squares is None:
        return variance
    own_variance = variance + batch.level_squares @ posterior.level_variances.T
    return xp.maximum(own_variance, _MIN_OWN_VARIANCE_RATIO * variance)


def _match_sites(
    batch: Batch,
    posterior: PosteriorForRows,
    likelihoods: TaskLikelihoods,
    mean: Array,
    cavity_variance: Array,
) -> tuple[Array, Array]:
    """Give each observation's score and site precision, if η has this tilted mean."""
    xp = namespace(batch.targets)
    score, precision = likelihoods.apply(
        lambda likelihood: likelihood._match_site,
        batch.targets,
        mean,
        cavity_variance,
        posterior.unique_noise,
        parameters=posterior.parameters,
    )
    is_missing = xp.isnan(batch.targets)
    return xp.where(is_missing, 0.0, score), xp.where(is_missing, 0.0, precision)


def _precision_for_factors(
    batch: Batch,
    posterior: PosteriorForRows,
    likelihoods: TaskLikelihoods,
    mean: Array,
    score: Array,
    precision: Array,
) -> Array:
    """Give the precision, never negative, under which each observation moves its row's factors.

    An outlier under a heavy-tailed likelihood has no information. So it gets at least the weight
    that iteratively reweighted least squares would give it, which is its score over its residual.
    """
    xp = namespace(batch.targets)
    precision = precision.clip(0)
    has_heavy_tails = likelihoods.has_noise & ~likelihoods.is_latent_normal
    if not has_heavy_tails.any():
        return precision
    weights = xp.nan_to_num(score / (batch.targets - mean + _TINY_RESIDUAL))
    weights = weights.clip(max=1 / posterior.unique_noise)
    return xp.where(has_heavy_tails, xp.maximum(precision, weights), precision)


def observation_sites(
    batch: Batch,
    posterior: PosteriorForRows,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
    factors: RowFactors | None = None,
    n_steps: int = tuning.N_FRESH_FACTOR_STEPS,
) -> ObservationSites:
    """Match the moments of each observation against its cavity, and move its row's factors.

    The factors take up to ``n_steps`` Newton steps, from ``factors`` or else from zero. The scores
    follow the last step to first order, which is exact for a Gaussian observation.
    """
    xp = namespace(batch.targets)
    loadings = posterior.loadings
    fitted = batch.fits(posterior.dual, posterior.intercepts.mean, is_wide)
    fitted_variance = _fitted_variance(batch, posterior, is_wide)
    fitted_cavity_variance = _fitted_cavity_variance(batch, posterior, fitted_variance)
    if factors is None:
        zeros = xp.zeros((len(fitted), loadings.shape[1]))
        factors = RowFactors(mean=zeros, cavity_variance=(loadings**2).sum(1))

    if not loadings.size:
        score, precision = _match_sites(
            batch, posterior, likelihoods, fitted, fitted_cavity_variance
        )
        return ObservationSites(
            fitted=fitted,
            fitted_variance=fitted_variance,
            mean=fitted,
            cavity_variance=fitted_cavity_variance,
            score=score,
            precision=precision,
            precision_for_factors=precision,
            factors=factors,
            factor_covariance=None,
        )

    if likelihoods.is_conjugate.all():
        n_steps = 1  # One Newton step is then exact.
    for _ in range(n_steps):
        mean = fitted + factors.mean @ loadings.T
        cavity_variance = fitted_cavity_variance + factors.cavity_variance
        score, precision = _match_sites(batch, posterior, likelihoods, mean, cavity_variance)
        precision_for_factors = _precision_for_factors(
            batch, posterior, likelihoods, mean, score, precision
        )
        old_factors = factors
        factors, factor_covariance = update_factors(
            factors, loadings, score, precision_for_factors, likelihoods.has_unbounded_information
        )
        if are_all_below(factors.mean - old_factors.mean, tuning.FACTOR_TOLERANCE):
            break
    moved_mean = fitted + factors.mean @ loadings.T
    return ObservationSites(
        fitted=fitted,
        fitted_variance=fitted_variance,
        mean=moved_mean,
        cavity_variance=fitted_cavity_variance + factors.cavity_variance,
        score=score - precision_for_factors * (moved_mean - mean),
        precision=precision,
        precision_for_factors=precision_for_factors,
        factors=factors,
        factor_covariance=factor_covariance,
    )


def _likelihood_sums(
    batch: Batch, sites: ObservationSites, posterior: PosteriorForRows, likelihoods: TaskLikelihoods
) -> tuple[NoiseSums | None, ScoreSums | None]:
    """Give the sums that update the noise variances, and the likelihoods' other parameters."""
    xp = namespace(batch.targets)
    noise = posterior.unique_noise

    def sum_observed(values: Scalar) -> Array:
        return batch.sample_weights @ xp.where(xp.isnan(batch.targets), 0.0, values)

    noise_score = None
    parameter_sums = None
    if likelihoods.needs_variance_correction.any():
        cavity_mean = sites.mean - sites.cavity_variance * sites.score
        _, noise_score, parameter_scores = likelihoods.scores(
            batch.targets,
            cavity_mean,
            sites.cavity_variance,
            noise,
            sites.mean,
            posterior.parameters,
        )
        parameter_sums = ScoreSums.from_scores(parameter_scores, batch.sample_weights)
    if not likelihoods.has_noise.any():
        return None, parameter_sums

    squared_errors = (batch.targets - sites.mean) ** 2
    dof = noise / (noise + sites.cavity_variance)
    if noise_score is not None:
        # For a normal likelihood, twice the score in ln σ² is squared error/σ² − dof. Any other
        # likelihood gets the squared error that would give its score.
        equivalent_errors = noise * (dof + 2 * noise_score)
        squared_errors = xp.where(likelihoods.is_conjugate, squared_errors, equivalent_errors)
    return NoiseSums(sum_observed(squared_errors), sum_observed(dof)), parameter_sums


def _sensitivities(sites: ObservationSites, likelihoods: TaskLikelihoods) -> Array:
    """Give how much a shift of each fitted value counts towards the change, (rows, P).

    A label that is predicted with near certainty hardly counts, unless that prediction is wrong.
    """
    sensitivity = likelihoods.apply(
        lambda likelihood: likelihood._sensitivity, sites.fitted, sites.fitted_variance
    )
    is_badly_fitted = likelihoods.is_label & (sites.score**2 > tuning.MAX_SETTLED_SCORE**2)
    return sensitivity + is_badly_fitted  # Each such label counts for 1 more.


def _scale_information(
    batch: Batch, sites: ObservationSites, loadings: Array, likelihoods: TaskLikelihoods
) -> Array | None:
    """Give the information about a factor that multiplies a label's fitted values, (P,).

    The classes of a target share one factor, and each is given the information of them all. A row's
    information about its classes is about diag(t) − ttᵀ/Σt. Here t is the precision of a class's
    site, or that of the latent value for the class that was observed.
    """
    if not likelihoods.is_label.any():
        return None
    xp = namespace(batch.targets)
    information = batch.sample_weights @ (sites.marginal_precision(loadings) * sites.fitted**2)
    for tasks in likelihoods.class_blocks:
        fitted = sites.fitted[:, tasks]
        is_rival = batch.targets[:, tasks] == 0
        t = xp.where(is_rival, sites.precision[:, tasks], 1.0)
        centre = (t * fitted).sum(1, keepdims=True) / t.sum(1, keepdims=True)
        by_row = xp.where(is_rival.any(1), (t * (fitted - centre) ** 2).sum(1), 0.0)
        is_in_block = likelihoods.mask_of(tasks)
        information = xp.where(is_in_block, batch.sample_weights @ by_row, information)
    return information


def _weights_in_common_precision(
    batch: Batch,
    sites: ObservationSites,
    precision: Array,
    posterior: PosteriorForRows,
    likelihoods: TaskLikelihoods,
) -> Array:
    """Give each observation's weight in the mean of the precisions, which is a variance of f.

    It is the variance under the observation's own precision, in place of the common one. Otherwise
    missing targets would make the fit too sure of itself, and hide a background. An observation
    that is not Gaussian keeps the variance of the linear stage. Its own would give so much weight
    to the labels that a fit separates that the Newton steps would overshoot.
    """
    xp = namespace(batch.targets)
    variance = sites.fitted_variance
    cavity_proportion = (1 - variance / posterior.conditional_noise).clip(_MIN_CAVITY_PROPORTION)
    own_variance = variance / (cavity_proportion + variance * precision.clip(0))
    return xp.where(likelihoods.is_conjugate | xp.isnan(batch.targets), own_variance, variance)


def sum_observation_sites(
    batch: Batch,
    factors: RowFactors | None,
    posterior: PosteriorForRows,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
    sums_by_weight: bool,
) -> tuple[ObservationSums, RowFactors | None]:
    """Match the sites of a batch of rows, and take the sums that one iteration needs.

    Also give the rows' factors after one more step, or None if the batch keeps no factors.
    """
    sample_weights = batch.sample_weights
    sites = observation_sites(batch, posterior, is_wide, likelihoods, factors, n_steps=1)
    noise_sums, parameter_sums = _likelihood_sums(batch, sites, posterior, likelihoods)

    precision = sites.precision
    sums_for_loadings = None
    if sites.factor_covariance is not None:
        sums_for_loadings = factor_sums(
            factors=sites.factors,
            covariance=sites.factor_covariance,
            loadings=posterior.loadings,
            score=sites.score,
            precision=sites.precision_for_factors,
            cavity_variance=sites.cavity_variance,
            sample_weights=sample_weights,
            are_all_gaussian=bool(likelihoods.is_conjugate.all()),
        )
        # Integrating the factors out leaves less precision for f.
        precision = precision / (1 + sites.precision_for_factors * sites.factors.cavity_variance)

    information = None
    if posterior.information_basis is not None:
        precisions = sites.marginal_precision(posterior.loadings)
        precisions = precisions[:, likelihoods.has_unbounded_information]
        information = task_information(batch, posterior.information_basis, precisions, is_wide)

    by_weight = None
    if sums_by_weight:
        by_weight = information_sums(batch, sites.precision, sites.cavity_variance)

    row_weights = _weights_in_common_precision(batch, sites, precision, posterior, likelihoods)
    sums = ObservationSums(
        score=batch.response(sites.score, is_wide),
        variance=sample_weights @ row_weights,
        weighted_precision=sample_weights @ (row_weights * precision),
        sensitivity=sample_weights @ _sensitivities(sites, likelihoods),
        noise=noise_sums,
        parameter_scores=parameter_sums,
        information=information,
        factors=sums_for_loadings,
        scale_information=_scale_information(batch, sites, posterior.loadings, likelihoods),
        by_weight=by_weight,
        by_level=level_sums(batch, precision),
    )
    return sums, None if factors is None else sites.factors
