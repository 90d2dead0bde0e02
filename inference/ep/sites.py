"""The tilted distribution, and the updates of Σ and of the weights' sites from its moments.

It is the cavities of a group times its exact prior. A group's variance v = 1/γ is zero or a point
v_g of the grid. Given v_g, a rotated weight has the prior variance u = v_g e_k, and so is N(hs, s)
with s = u/(1 + uc). The sums over the grid are of pure numbers, so that no units of the data are
too large for float32.
"""

import math
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, correlation_of, namespace
from ...models._constants import NOISE_FLOOR
from ..conditionals.bayes_factors import pooled_log_bayes_factors
from ..data.regression import Data, residual_products
from ..numerics.backend import column_slices
from ..numerics.solver import TaskRotation
from . import tuning
from .linear import Cavity, Linear
from .state import Settings, Sites, State
from .task_specific import TaskSpecific, rotated_moments

_NO_MASS = 1e-16


class Tilted(NamedTuple):
    cavity: Cavity
    grid: Array  # v_g
    probabilities: Array  # of zero and of each v_g, for the group of each feature: (1 + points, D)
    task_specific: TaskSpecific | None = None  # has the rest of the probability


class Moments(NamedTuple):
    """Expectations over the group's variance, (classes, D), with f = s/√u."""

    s: Array
    s_variance: Array
    f_by_last: Array  # of f times the last class's f
    leading_scatter: Array  # of Σ_j (hf)(hf)ᵀ among the K leading tasks, K×K


def log_evidence(
    cavity: Cavity, grid: Array, tasks: TaskRotation, settings: Settings, dtype: type = float
) -> Array:
    """ln L_gj = Σ_k (h²s − ln(1 + uc))/2, relative to v = 0: (points, D)."""
    xp, least_u = namespace(cavity.linear), grid[0] * tasks.variances[: settings.n_classes, None]
    multiples: Array = (grid / grid[0]).astype(dtype)
    least_uc = (least_u * cavity.precision).astype(dtype)
    half_squares = (least_u / 2 * settings.class_sums(cavity.linear**2)).astype(dtype)
    n_pooled = settings.n_tasks - settings.n_classes + 1
    pieces = [
        pooled_log_bayes_factors(half_squares[:, j], least_uc[:, j], multiples, n_pooled)
        for j in column_slices(least_uc, len(grid) * settings.n_classes)
    ]
    return xp.hstack(pieces, dtype=float)


def relative_evidence(
    cavity: Cavity,
    grid: Array,
    tasks: TaskRotation,
    task_specific: TaskSpecific | None,
    settings: Settings,
    dtype: type,
) -> tuple[Array, Array]:
    """L_gi over each group's largest: of zero and the grid, (1 + points, Q), and of the slab."""
    xp, logs = namespace(cavity.linear), log_evidence(cavity, grid, tasks, settings, dtype)
    logs = xp.pad(settings.group_sums(logs), [(1, 0), (0, 0)])
    specific_logs = logs[:0] if task_specific is None else task_specific.log_evidence
    largest = xp.maximum(logs.max(0), specific_logs.max(0, initial=-np.inf))
    return xp.exp(logs - largest), xp.exp(specific_logs - largest)


def tilted_moments(
    tilted: Tilted, tasks: TaskRotation, settings: Settings, dtype: type = float
) -> Moments:
    (c, h), grid, probabilities = tilted.cavity, tilted.grid[:, None], tilted.probabilities[1:]
    xp, e = namespace(h), tasks.variances[: settings.n_classes]
    if xp is np:  # the top of the grid seldom holds any mass, but JAX's shapes are fixed
        n_points = 1 + np.flatnonzero(probabilities.max(1) > _NO_MASS).max(initial=0)
        grid, probabilities = grid[:n_points], probabilities[:n_points]
    n_leading = settings.n_classes - 1 if settings.learns_covariance else 0
    unit = grid[0] * e[:, None]  # of each class's variances
    c, h = (c * unit).astype(dtype), (h[:n_leading] * unit[:n_leading] ** 0.5).astype(dtype)
    at_zero = (1 - probabilities.sum(0)).clip(0)  # or on one task
    inverse_u, probabilities = (grid[0] / grid).astype(dtype), probabilities.astype(dtype)

    def of_features(j: slice) -> Moments:
        p = probabilities[:, j]
        s = 1 / (inverse_u + c[:, None, j])  # (classes, points, features)
        hf = s[:n_leading] * xp.sqrt(p * inverse_u) * h[:, None, j]
        hf = hf.reshape(n_leading, s[0].size)
        mean = xp.einsum("kgj,gj->kj", s, p)
        squares = (s - mean[:, None]) ** 2  # ⟨s²⟩ − ⟨s⟩² would cancel for a clear effect
        return Moments(
            s=mean,
            s_variance=xp.einsum("kgj,gj->kj", squares, p) + at_zero[j] * mean**2,
            f_by_last=xp.einsum("kgj,gj->kj", s, p * inverse_u * s[-1]),
            leading_scatter=hf @ hf.T,
        )

    parts = [of_features(j) for j in column_slices(c, len(grid) * len(e))]
    return Moments(
        s=xp.hstack([part.s for part in parts]) * unit,
        s_variance=xp.hstack([part.s_variance for part in parts]) * unit**2,
        f_by_last=xp.hstack([part.f_by_last for part in parts]) * (unit * unit[-1]) ** 0.5,
        leading_scatter=xp.stack([part.leading_scatter for part in parts]).sum(0, dtype=float),
    )


def _expected_correlation(noise: Array, linear: Linear, data: Data, settings: Settings) -> Array:
    """That of the tasks' weights, before the data, when the noise has the correlations C.

    It is that of (C⁻¹ + I)⁻¹, which, like the model, expects no effect along a contrast of the
    tasks that has no noise. Such a contrast may yet have effects, so the fits' covariance is added,
    times the largest |1 − λ|/(1 + λ) among the eigenvalues of C. With independent noise that is
    zero, as the fits would only count the data twice.
    """
    xp, correlation = namespace(noise), correlation_of(noise)
    if settings.is_complete and settings.learns_noise:  # with rows enough, it needs no shrinking
        floor = NOISE_FLOOR * data.total * noise
        raw = correlation_of(residual_products(data, linear.fits) + floor)
        correlation = raw + xp.minimum(settings.n_tasks / data.total, 1) * (correlation - raw)
    values, axes = xp.linalg.eigh(correlation)
    values = values.clip(NOISE_FLOOR)
    dependence = (xp.abs(1 - values) / (1 + values)).max()
    of_fits = linear.fits.dual @ linear.fits.response.of_features.T / data.total
    of_fits = of_fits / xp.sqrt(xp.outer(xp.diag(noise), xp.diag(noise)))
    return correlation_of(axes * values / (1 + values) @ axes.T + dependence * of_fits)


def update_task_covariance(
    state: State, linear: Linear, cavity: Cavity, moments: Moments, data: Data, settings: Settings
) -> Array:
    """Σ from what the data determine, which moves far faster than EM.

    With T = Σ_j ⟨(hf)(hf)ᵀ⟩ and the counts n_k = Σ_j ⟨s⟩c, the rotated Σ is
    √(e/(n + n₀)) T √(e/(n + n₀)), plus a centre with the weight n₀/(n + n₀), n₀ = P + 1. The
    centre is diagonal if the noise is.
    """
    xp, last = namespace(cavity.linear), settings.n_classes - 1
    forward, backward, e = linear.tasks
    leading, pooled = cavity.linear[:last], cavity.linear[last:]
    between = (leading * moments.f_by_last[:last]) @ pooled.T
    within = (pooled * moments.f_by_last[last]) @ pooled.T
    scatter = xp.block([[moments.leading_scatter, between], [between.T, within]])

    # Tasks that share a class have Σ ∝ the sites' noise, so any other diagonal would never settle.
    is_pooled = settings.n_classes < settings.n_tasks
    noise = state.pseudo_data.site_noise if is_pooled else state.pseudo_data.noise
    variances = xp.diag(noise)
    scaled = forward * xp.sqrt(variances * linear.tasks.mean_variance / variances.mean())
    if settings.noise == "correlated":
        centre = scaled @ _expected_correlation(noise, linear, data, settings) @ scaled.T
    else:
        centre = scaled @ scaled.T

    prior_count = settings.n_tasks + 1
    counts = (moments.s * cavity.precision).sum(1)[settings.class_of_task] + prior_count
    of_data, of_prior = xp.sqrt(e / counts), xp.sqrt(prior_count / counts)
    rotated = xp.outer(of_data, of_data) * scatter + xp.outer(of_prior, of_prior) * centre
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
    narrowest: Scalar = 0.0  # that its scale may be, (D,)


def wanted_moments(
    tilted: Tilted, moments: Moments, tasks: TaskRotation, settings: Settings
) -> Wanted:
    """The tilted mean h⟨s⟩ and variance ⟨s⟩ + h² Var s, to which task-specific effects add their
    part.

    A site that is too wide leaves its collinear neighbours cavities that are too small, in which
    any residual looks like evidence. So its variance is capped by the weight's second moment, or by
    the variance of the normal prior that would shrink the weight as much.

    The tasks share a site's scale, and those that a task-specific effect spares would make it
    narrow. That would hold back a task that steps under its own curvature, so it then has a floor.
    """
    xp, h = namespace(moments.s), tilted.cavity.linear
    mean, h_squared = h * moments.s[settings.class_of_task], settings.class_means(h**2)
    variance = moments.s + h_squared * moments.s_variance
    of_normal = moments.s / (1 - moments.s * tilted.cavity.precision).clip(1e-12)
    widest = xp.maximum(h_squared * moments.s**2 + variance, of_normal)
    if tilted.task_specific is None:
        return Wanted(mean, variance, widest)
    first, second = rotated_moments(tilted.task_specific, tasks, settings)
    variance = variance + settings.class_means(second - first * (first + 2 * mean))
    second = settings.class_means(second)
    narrowest = (
        (second / tasks.variances[: settings.n_classes, None]).max(0)
        if settings.has_own_steps
        else 0.0
    )
    return Wanted(mean + first, xp.maximum(variance, 1e-12 * second), widest + second, narrowest)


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
    e = linear.tasks.variances[: settings.n_classes, None]
    tilted_mean, variance, most, least = wanted
    matching = xp.where(variance * c < 1, xp.minimum(variance / (1 - variance * c), most), most)
    old = sites.ratio[:, None] * sites.scale
    relative = old + damping * (matching / e - old)

    leverage = relative * e * c
    importance = settings.class_sizes[:, None] * (leverage / (1 + leverage) ** 2 + 1e-12)
    ratio, scale = _product_form(relative, sites.ratio, importance)
    scale = xp.maximum(scale, least)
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
    slack: Scalar,
    settings: Settings,
) -> tuple[Sites, Array, Scalar]:
    """The next sites, an estimate of Σ, and how many features inform it."""
    moments = tilted_moments(tilted, linear.tasks, settings, linear.dtype)
    covariance = state.task_covariance
    if settings.learns_covariance:
        covariance = update_task_covariance(state, linear, tilted.cavity, moments, data, settings)
    wanted = wanted_moments(tilted, moments, linear.tasks, settings)
    sites = update_sites(state.sites, linear, tilted.cavity, wanted, damping, settings, slack)
    return sites, covariance, (moments.s * tilted.cavity.precision).sum(1).mean() + 1
