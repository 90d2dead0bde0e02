"""The updates of Σ and of the weights' sites, from the tilted moments."""

import math
from typing import NamedTuple

from ...models._arrays import Array, Scalar, namespace
from .._data.regression import Data
from .._numerics.solver import TaskRotation
from . import tuning
from .linear import Cavity, Linear
from .one_task import rotated_moments
from .state import Settings, Sites, State
from .tilted import Moments, Tilted, tilted_moments


def update_task_covariance(
    state: State, linear: Linear, cavity: Cavity, moments: Moments, data: Data, settings: Settings
) -> Array:
    """Σ from what the data determine, which moves far faster than EM.

    With T = Σ_j ⟨(hf)(hf)ᵀ⟩ and the counts n_k = Σ_j ⟨s⟩c, the rotated Σ is
    √(e/(n + n₀)) T √(e/(n + n₀)), plus a diagonal Σ with the weight n₀/(n + n₀), n₀ = P + 1.
    """
    xp, last = namespace(cavity.linear), settings.n_classes - 1
    forward, backward, e = linear.tasks
    leading, pooled = cavity.linear[:last], cavity.linear[last:]
    between = (leading * moments.f_by_last[:last]) @ pooled.T
    within = (pooled * moments.f_by_last[last]) @ pooled.T
    scatter = xp.block([[moments.leading_scatter, between], [between.T, within]])

    prior_count = settings.n_tasks + tuning.TASK_PRIOR_EXTRA_COUNT
    counts = (moments.s * cavity.precision).sum(1)[settings.class_of_task] + prior_count
    # Tasks that share a class have Σ ∝ the sites' noise, so any other diagonal would never settle.
    is_pooled = settings.n_classes < settings.n_tasks
    noise = state.pseudo_data.site_noise if is_pooled else state.pseudo_data.noise
    diagonal = xp.diag(noise) + tuning.TASK_PRIOR_VARIANCE_SHARE * data.target_variance
    diagonal = diagonal * linear.tasks.mean_variance / diagonal.mean()
    of_data = xp.sqrt(e / counts)
    of_prior = xp.sqrt(prior_count / counts)[:, None] * forward * xp.sqrt(diagonal)
    rotated = xp.outer(of_data, of_data) * scatter + of_prior @ of_prior.T
    covariance = backward @ rotated @ backward.T
    if settings.tau is not None:
        return covariance * settings.tau / xp.linalg.eigvalsh(covariance)[0]
    return covariance / xp.diag(covariance).mean()


def _product_form(variances: Array, ratio: Array, importance: Array) -> tuple[Array, Array]:
    """Fit ln variances by ln ratio_k + ln scale_j, in weighted least squares from this ratio."""
    xp = namespace(variances)
    target = xp.log(variances)
    log_scale = xp.average(target - xp.log(ratio)[:, None], 0, importance)
    log_ratio = xp.average(target - log_scale, 1, importance)
    bound = math.log(tuning.WIDEST_RATIO)
    log_ratio = (log_ratio - log_ratio.mean()).clip(-bound, bound)
    return xp.exp(log_ratio), xp.exp(xp.average(target - log_ratio[:, None], 0, importance))


def _held(
    old: Array, ratio: Array, scale: Array, importance: Array, slack: Scalar
) -> tuple[Array, Array]:
    """Keep the old scale while the new one is within ``slack`` of a multiple of it, in the root
    mean square of its logarithm. The ratio takes up that multiple.
    """
    xp = namespace(scale)
    drift = xp.log(scale / old)
    common = xp.average(drift, weights=importance)
    is_near = xp.average((drift - common) ** 2, weights=importance) < slack**2
    return xp.where(is_near, ratio * xp.exp(common), ratio), xp.where(is_near, old, scale)


class Wanted(NamedTuple):
    """What the sites of the rotated weights are to match."""

    mean: Array  # P×D
    variance: Array  # (classes, D)
    widest: Array  # that a site's variance may be, (classes, D)


def wanted_moments(
    tilted: Tilted, moments: Moments, tasks: TaskRotation, cap: Scalar, settings: Settings
) -> Wanted:
    """The tilted mean h⟨s⟩ and variance ⟨s⟩ + h² Var s, to which one-task effects add their part.

    A site that is too wide leaves its collinear neighbours cavities that are too small, in which
    any residual looks like evidence. So its variance is capped by the weight's second moment.
    """
    xp, h = namespace(moments.s), tilted.cavity.linear
    mean, h_squared = h * moments.s[settings.class_of_task], settings.class_means(h**2)
    variance = moments.s + h_squared * moments.s_variance
    widest = cap * (h_squared * moments.s**2 + variance)
    if tilted.one_task is None:
        return Wanted(mean, variance, widest)
    first, second = rotated_moments(tilted.one_task, tasks, settings)
    variance = variance + settings.class_means(second - first * (first + 2 * mean))
    second = settings.class_means(second)
    return Wanted(mean + first, xp.maximum(variance, 1e-12 * second), widest + second)


def update_sites(
    sites: Sites,
    linear: Linear,
    cavity: Cavity,
    wanted: Wanted,
    damping: Scalar,
    settings: Settings,
    slack: Scalar = 0.0,
) -> Sites:
    """Match the tilted mean and variance, as nearly as the solver allows.

    The matching site variance, var/(1 − var·c), is capped, damped and put in product form. The
    location then matches the damped mean.
    """
    xp, (c, h), k = namespace(sites.scale), cavity, settings.class_of_task
    e, (tilted_mean, variance, most) = linear.tasks.variances[: settings.n_classes, None], wanted
    matching = xp.where(variance * c < 1, xp.minimum(variance / (1 - variance * c), most), most)
    old = sites.ratio[:, None] * sites.scale
    relative = old + damping * (matching / e - old)

    leverage = relative * e * c
    importance = settings.class_sizes[:, None] * (leverage / (1 + leverage) ** 2 + 1e-12)
    ratio, scale = _product_form(relative, sites.ratio, importance)
    ratio, scale = _held(sites.scale, ratio, scale, importance.sum(0), slack)

    old_mean = linear.tasks.forward @ linear.solution.mean
    mean = old_mean + damping * (tilted_mean - old_mean)
    location = mean + (e * ratio[:, None] * scale)[k] * (c[k] * mean - h)
    return Sites(scale=scale, ratio=ratio, location=linear.tasks.backward @ location)


def match_moments(
    state: State,
    linear: Linear,
    tilted: Tilted,
    data: Data,
    damping: Scalar,
    cap: Scalar,
    slack: Scalar,
    settings: Settings,
) -> tuple[Sites, Array]:
    """The next sites and the next Σ."""
    moments = tilted_moments(tilted, linear.tasks, settings, linear.dtype)
    covariance = state.task_covariance
    if settings.learns_covariance:
        new = update_task_covariance(state, linear, tilted.cavity, moments, data, settings)
        covariance = covariance + damping * (new - covariance)
    wanted = wanted_moments(tilted, moments, linear.tasks, cap, settings)
    sites = update_sites(state.sites, linear, tilted.cavity, wanted, damping, settings, slack)
    return sites, covariance
