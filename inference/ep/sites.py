"""This module moves the sites of the weights, so that the posterior has the tilted moments.

The linear stage needs the sites' variances in *product form*: each rotated task's variance under Σ,
times a scale for each feature. So the variances are matched only as nearly as that form allows.
The means are matched exactly.
"""

from typing import NamedTuple

from ...models._arrays import Array, Scalar, namespace
from ..numerics.design import Design
from ..numerics.solver import TaskRotation
from .background import Background, background_scores, update_background_variance
from .linear import Cavity, LinearStage
from .state import Settings, Sites, State
from .task_covariance import estimate_task_covariance, rotated_scatter
from .tilted import Moments, Tilted, tilted_moments
from .weight_moves import MoveLimits

# A proportion that should be positive is floored here, despite any rounding.
_MIN_PROPORTION = 1e-12
# Every site has at least this weight in the product form, even if the data say nothing about it.
_MIN_IMPORTANCE = 1e-12
# A floor under the sites' scale is at most this. Wide sites give collinear features large means,
# and a floor that followed those without a limit would widen the sites again.
_MAX_SCALE_FLOOR = 0.5


class SiteTargets(NamedTuple):
    """The moments that the rotated weights should have, and the limits on their sites."""

    mean: Array  # P×D
    variance: Array  # (pools, D)
    max_site_variance: Array  # (pools, D)
    min_scale: Scalar = 0.0  # (D,)


class MatchedMoments(NamedTuple):
    """What is learnt from the moments of the tilted distribution."""

    sites: Sites
    task_covariance: Array  # the estimate of Σ, before any damping
    n_informative_features: Scalar  # the effective sample size of that estimate
    background_variance: Scalar  # the estimate of v₀, before any damping


def _shared_targets(cavity: Cavity, moments: Moments, settings: Settings) -> SiteTargets:
    """Give each shared effect's tilted mean h⟨s⟩ and variance ⟨s⟩ + h²Var(s), and cap its site.

    A site that is too wide leaves its collinear neighbours with cavities of too little precision,
    in which any residual looks like an effect. So its variance is capped. The cap is the weight's
    second moment or, if larger, the variance of a normal prior that would shrink it as much.
    """
    c, h = cavity
    xp = namespace(moments.mean_s)
    mean_s = moments.mean_s
    h_squared = settings.pool_means(h**2)
    mean = h * mean_s[settings.pool_of_task]
    variance = mean_s + h_squared * moments.variance_of_s

    equivalent_prior_variance = mean_s / (1 - mean_s * c).clip(_MIN_PROPORTION)
    max_site_variance = xp.maximum(h_squared * mean_s**2 + variance, equivalent_prior_variance)
    return SiteTargets(mean, variance, max_site_variance)


def _with_task_specific_effects(
    shared: SiteTargets,
    added_mean: Array,
    added_square: Array,
    tasks: TaskRotation,
    settings: Settings,
) -> SiteTargets:
    """Add what the task-specific effects contribute to ⟨w⟩ and to ⟨w²⟩, each P×D.

    All tasks share the scale of a feature's sites, and the tasks that such an effect spares would
    make that scale small. This would hold back a task that steps under its own information, as a
    count does. If there is such a task, the scale is therefore given a floor. That comes from the
    effect's mean alone, or the unlikely effects of collinear features would widen all their sites.
    """
    xp = namespace(added_mean)
    added_variance = added_square - added_mean * (added_mean + 2 * shared.mean)
    variance = shared.variance + settings.pool_means(added_variance)
    pooled_square = settings.pool_means(added_square)
    min_scale: Scalar = 0.0
    if settings.has_varying_information:
        squared_mean = settings.pool_means(added_mean**2)
        min_scale = (squared_mean / tasks.variances[: settings.n_pools, None]).max(0)
        min_scale = min_scale.clip(max=_MAX_SCALE_FLOOR)
    return SiteTargets(
        mean=shared.mean + added_mean,
        variance=xp.maximum(variance, _MIN_PROPORTION * pooled_square),
        max_site_variance=shared.max_site_variance + pooled_square,
        min_scale=min_scale,
    )


def _with_background(
    sparse: SiteTargets, sparse_cavity: Cavity, background: Background, settings: Settings
) -> SiteTargets:
    """Turn the moments of the sparse part into those of the whole weight."""
    u, r = background
    pool = settings.pool_of_task
    return sparse._replace(
        mean=r[pool] * sparse.mean + u[pool] * sparse_cavity.weighted_mean,
        variance=r * u + r**2 * sparse.variance,
        max_site_variance=sparse.max_site_variance + u,
    )


def _matching_site_variances(targets: SiteTargets, c: Array) -> Array:
    """Give V/(1 − Vc), the site variance that matches the tilted variance V, up to its cap.

    If the tilted distribution is wider than the cavity, no site matches, and the cap is used.
    """
    xp = namespace(c)
    variance = targets.variance
    capped = xp.minimum(variance / (1 - variance * c), targets.max_site_variance)
    return xp.where(variance * c < 1, capped, targets.max_site_variance)


def _hold_scale_if_near(
    old_scale: Array, scale: Array, importance: Array, max_drift: Scalar
) -> tuple[Array, Array]:
    """Give the sites' factor and scale. Keep the old scale if the new is nearly a multiple of it.

    The factor then takes up that multiple, and the last eigendecomposition stays valid. The drift
    is the weighted standard deviation of the change in the logarithm of the scale.
    """
    xp = namespace(scale)
    log_change = xp.log(scale / old_scale)
    common_change = xp.average(log_change, weights=importance)
    squared_drift = xp.average((log_change - common_change) ** 2, weights=importance)
    is_near = squared_drift < max_drift**2
    return xp.where(is_near, xp.exp(common_change), 1.0), xp.where(is_near, old_scale, scale)


def update_sites(
    sites: Sites,
    linear: LinearStage,
    cavity: Cavity,
    targets: SiteTargets,
    next_mean: Array,
    damping: Scalar,
    settings: Settings,
    max_drift: Scalar = 0.0,
) -> Sites:
    """Move the sites towards the tilted means and variances.

    The matching variances are damped, and a feature's scale is their weighted geometric mean over
    the tasks. For the precision a that results, the location m₀ = m + (cm − h)/a then gives the
    rotated weight the mean m, which is ``next_mean``.
    """
    xp = namespace(sites.scale)
    c, h = cavity
    pool = settings.pool_of_task
    task_variances = linear.tasks.variances[: settings.n_pools, None]

    old_relative_variances = sites.factor * sites.scale
    change = _matching_site_variances(targets, c) / task_variances - old_relative_variances
    relative_variances = old_relative_variances + damping * change

    # A site's variance matters most where the site and its cavity are about equally precise.
    precision_ratio = relative_variances * task_variances * c
    importance_in_task = precision_ratio / (1 + precision_ratio) ** 2 + _MIN_IMPORTANCE
    importance = settings.pool_sizes[:, None] * importance_in_task
    scale = xp.exp(xp.average(xp.log(relative_variances), axis=0, weights=importance))
    scale = xp.maximum(scale, targets.min_scale)
    factor, scale = _hold_scale_if_near(sites.scale, scale, importance.sum(0), max_drift)

    site_variances = task_variances * factor * scale
    rotated_location = next_mean + site_variances[pool] * (c[pool] * next_mean - h)
    return Sites(scale=scale, factor=factor, location=linear.tasks.backward @ rotated_location)


def match_moments(
    state: State,
    linear: LinearStage,
    cavity: Cavity,
    tilted: Tilted,
    task_specific_moments: tuple[Array, Array] | None,
    damping: Scalar,
    max_drift: Scalar,
    move_limits: MoveLimits | None,
    design: Design,
    settings: Settings,
) -> MatchedMoments:
    """Take the moments of the tilted distribution, and from them the next sites, Σ and v₀.

    ``cavity`` is that of the whole weights. The task-specific components are not read from
    ``tilted``. They add ``task_specific_moments`` to ⟨w⟩ and ⟨w²⟩ of the rotated weights.
    """
    tasks = linear.tasks
    moments = tilted_moments(tilted, tasks, settings, linear.dtype)
    sparse = _shared_targets(tilted.cavity, moments, settings)
    if task_specific_moments is not None:
        sparse = _with_task_specific_effects(sparse, *task_specific_moments, tasks, settings)
    targets = _with_background(sparse, tilted.cavity, tilted.background, settings)

    scores = background_scores(
        tilted.cavity, tilted.background, sparse.mean, sparse.variance, settings
    )
    background_variance = state.background_variance
    if settings.learns_background:
        background_variance = update_background_variance(
            background_variance, scores, linear, settings
        )
    determined = tilted.cavity.precision * moments.mean_s
    counts = determined.sum(1) + scores.information
    task_covariance = state.task_covariance
    if settings.learns_task_covariance:
        scatter = rotated_scatter(tilted.cavity, moments, settings) + scores.score @ scores.score.T
        task_covariance = estimate_task_covariance(
            state.working, linear, scatter, counts, determined, settings
        )

    weights = linear.solution.mean
    old_mean = tasks.forward @ weights
    move = damping * (targets.mean - old_mean)
    if move_limits is not None:
        move = tasks.forward @ move_limits.shortened(
            tasks.backward @ move, linear, state.sites, damping, design
        )
    next_mean = old_mean + move
    sites = update_sites(
        state.sites, linear, cavity, targets, next_mean, damping, settings, max_drift
    )
    return MatchedMoments(
        sites=sites,
        task_covariance=task_covariance,
        n_informative_features=counts.mean() + 1,
        background_variance=background_variance,
    )
