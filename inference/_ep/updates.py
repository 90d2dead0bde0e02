"""One iteration of EP on the weights and their scales.

k indexes a rotated task or its class, j a feature, i a group and g a point of the grid.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...models._model import OFFSET_VARIANCE
from .._data.problem import Data
from .._numerics.solver import Solution, TaskRotation, rotate_tasks, solve
from .._vi.newton import maximize
from .scale_prior import N_POINTS, prior_masses
from .state import Controls, Groups, Search, Settings, Sites, State

_NEWTON_STEPS = 4
_INERTIA = 0.25
_LARGEST_VARIANCE = 1e4
_SMALLEST_SIGNAL = 0.01


class Linear(NamedTuple):
    """The Gaussian posterior under the sites."""

    solution: Solution
    tasks: TaskRotation  # with the variances of Σ, equal within a class
    offset_mean: Array
    offset_variance: Array


class Cavity(NamedTuple):
    """What everything but its own prior says about a weight: exp(hw − cw²/2)."""

    precision: Array  # c, (classes, D)
    linear: Array  # h, P×D


class Tilted(NamedTuple):
    """The posterior of the scales. Given v_g, a weight is N(hs, s), s = u/(1 + uc), u = v_g e_k."""

    grid: Array  # v_g, without the zero
    probabilities: Array  # (1 + points, Q)
    cavity: Cavity


class TiltedSums(NamedTuple):
    """Expectations over the scale, by class and feature, with f = √u/(1 + uc)."""

    s: Array
    s_squared: Array
    f_by_last: Array  # of f times the last class's f
    leading_scatter: Array  # of Σ_j (hf)(hf)ᵀ among the K leading tasks


def linear_stage(state: State, data: Data, settings: Settings) -> Linear:
    """Rotate the tasks to be independent, and solve (G + diag(a_k)) m_k = (FC)_k + b_k."""
    sites, (targets, noise, *_) = state.sites, state.likelihood
    tasks = rotate_tasks(jnp.linalg.cholesky(noise), state.task_covariance)
    tasks = tasks._replace(variances=settings.class_means(tasks.variances)[settings.class_of_task])
    site_tasks = tasks._replace(variances=tasks.variances * sites.ratio[settings.class_of_task])
    roots = (jnp.sqrt(sites.scale)[:, None, None],)
    solution = solve(data.design, targets.response, roots, site_tasks, sites.location)
    task_noise = jnp.diag(noise)[:, None]
    variance = 1 / (data.offset_norms / task_noise + 1 / OFFSET_VARIANCE)
    return Linear(solution, tasks, variance * targets.offset_response / task_noise, variance)


def cavities(linear: Linear, sites: Sites, settings: Settings) -> Cavity:
    """c = a·t/(1 − t) and h = (m − m₀)(a + c) + c·m₀, for a site of precision a at m₀.

    t = 1 − a·Var(w) comes straight from the eigenvalues, which avoids cancellation.
    """
    covariance = linear.solution.covariance
    rho = covariance.task_precision[: settings.n_classes, None]
    inverse, squares = 1 / (covariance.spectrum + rho), covariance.basis**2
    if covariance.is_wide:
        determined = inverse @ squares
        left = jnp.maximum(1 - determined, 1e-14)
    else:
        determined, left = (covariance.spectrum * inverse) @ squares, (rho * inverse) @ squares
    total = rho / sites.scale / left
    precision, k = total * determined, settings.class_of_task
    location = linear.tasks.forward @ sites.location
    return Cavity(precision, linear.solution.rotated_shift * total[k] + precision[k] * location)


def scale_grid(variances: Array, data: Data, unit: Array, anchor: float | None) -> Array:
    """Points from far below what the data can detect to far above any sensible weight."""
    information = jnp.maximum(variances[0] * data.target_variance.mean(), 1.0)
    lowest = _SMALLEST_SIGNAL / (data.total_weight + data.design.matrix.shape[1]) / information
    spacing, start = jnp.log(_LARGEST_VARIANCE / lowest) / (N_POINTS - 1), jnp.log(unit * lowest)
    if anchor is not None:
        start += (np.log(anchor) - start) % spacing
    return jnp.exp(start + spacing * np.arange(N_POINTS))


def scale_evidence(
    cavity: Cavity, prior_variances: Array, groups: Groups, settings: Settings
) -> Array:
    """L_gi, relative to each group's largest: ln L = Σ_kj −ln(1 + uc)/2 + h²u/(2(1 + uc))."""
    power = settings.class_means(cavity.linear**2)

    def at_point(u: Array) -> Array:
        spread = 1 + u * cavity.precision
        return settings.class_sizes / 2 @ (power * u / spread - jnp.log(spread))

    by_feature = jax.lax.map(at_point, prior_variances)
    by_group = jax.ops.segment_sum(by_feature.T, groups.of_feature, len(groups.size_index)).T
    with_zero = jnp.pad(by_group, [(1, 0), (0, 0)])
    return jnp.exp(with_zero - with_zero.max(0))


def tilted_sums(cavity: Cavity, prior_variances: Array, probabilities: Array) -> TiltedSums:
    """Average over the grid, a point at a time so that no points×classes×D array is made."""
    c, head = cavity.precision, cavity.linear[: len(cavity.precision) - 1]

    def add(total: TiltedSums, point: tuple[Array, Array]) -> tuple[TiltedSums, None]:
        u, p = point
        s = u / (1 + u * c)
        f = s / jnp.sqrt(u)
        terms = TiltedSums(p * s, p * s**2, p * f * f[-1], (p * f[:-1] * head) @ (f[:-1] * head).T)
        return jax.tree.map(jnp.add, total, terms), None

    zero = TiltedSums(0 * c, 0 * c, 0 * c, jnp.zeros((len(head), len(head))))
    return jax.lax.scan(add, zero, (prior_variances, probabilities))[0]


def _masses(free: Array, grid: Array, settings: Settings) -> Array:
    log_grid = jnp.log(grid) - (free[-1] if settings.learns_size else 0.0)
    sizes = np.array(settings.sizes)
    return prior_masses(settings.prior._at(free), settings.n_tasks, sizes, log_grid)


def update_prior(
    search: Search,
    evidence: Array,
    grid: Array,
    groups: Groups,
    controls: Controls,
    settings: Settings,
) -> Search:
    """Move towards the maximum of Σ_i ln Σ_g π_g L_gi, each log-parameter by at most 1.

    With collinear features the cavities all shift with the prior, and this step overshoots, so
    a parameter that turns back has its reach halved until it keeps one direction again.
    """

    def objective(trial: Array) -> Array:
        masses = _masses(trial, grid, settings)
        marginals = (masses @ evidence)[groups.size_index, np.arange(evidence.shape[1])]
        # Two weak terms keep a flat objective from sending the prior off the top of the grid.
        on_grid = jnp.log(masses[:, :-1].sum(1)).mean()
        return jnp.log(marginals).sum() + on_grid - _INERTIA * ((trial - point) ** 2).sum()

    point = jnp.clip(search.point, *controls.bounds)
    box = jnp.clip(point + np.array([[-1.0], [1.0]]) * search.reach, *controls.bounds)
    move = maximize(objective, point, box, _NEWTON_STEPS) - point
    turned = (move * search.move < 0) & (jnp.abs(move) > search.reach / 2)
    reach = jnp.where(turned, search.reach / 2, jnp.minimum(1.2 * search.reach, 1))
    return Search(point + controls.damping * move, move, reach)


def update_task_covariance(
    state: State,
    linear: Linear,
    cavity: Cavity,
    sums: TiltedSums,
    data: Data,
    settings: Settings,
) -> Array:
    """Σ from what the data determine, which moves far faster than EM.

    With q = h·√u/(1 + uc), T = Σ_gj p·qqᵀ and n_k = Σ_gj p·s·c, the rotated Σ is
    √(e/(n + n₀)) T √(e/(n + n₀)), plus a diagonal Σ with the weight n₀/(n + n₀), n₀ = P + 1.
    """
    last, k = settings.n_classes - 1, settings.class_of_task
    forward, backward, variances = linear.tasks
    head, tail = cavity.linear[:last], cavity.linear[last:]
    edge = (head * sums.f_by_last[:last]) @ tail.T
    rest = (tail * sums.f_by_last[last]) @ tail.T
    scatter = jnp.block([[sums.leading_scatter, edge], [edge.T, rest]])

    counts = (sums.s * cavity.precision).sum(1)
    prior_count = settings.n_tasks + 1
    from_data = backward * jnp.sqrt(variances / (counts[k] + prior_count))
    from_prior = (backward * jnp.sqrt(prior_count / (counts[k] + prior_count))) @ forward
    # Tasks that share a class have Σ ∝ the sites' Ψ, so any other diagonal would never settle.
    is_pooled, likelihood = settings.n_classes < settings.n_tasks, state.likelihood
    diagonal = jnp.diag(likelihood.site_noise if is_pooled else likelihood.noise)
    diagonal += 0.1 * data.target_variance
    diagonal *= (backward**2 @ variances).mean() / diagonal.mean()
    covariance = from_data @ scatter @ from_data.T + (from_prior * diagonal) @ from_prior.T
    if settings.tau is not None:
        return covariance * settings.tau / jnp.linalg.eigvalsh(covariance)[0]
    return covariance / jnp.diag(covariance).mean()


def update_sites(
    sites: Sites,
    linear: Linear,
    cavity: Cavity,
    sums: TiltedSums,
    controls: Controls,
    settings: Settings,
) -> Sites:
    """Match the tilted moments as nearly as the solver's product form allows.

    The matching variance, var/(1 − var·c), is capped and damped, and its log is fitted by
    ln ratio_k + ln scale_j in weighted least squares. The location then matches the damped mean.
    """
    (c, h), k = cavity, settings.class_of_task
    e, power = linear.tasks.variances[: settings.n_classes, None], settings.class_means(h**2)
    mean_s = sums.s
    variance = mean_s + power * jnp.maximum(sums.s_squared - mean_s**2, 0)
    cap = controls.cap * (power * mean_s**2 + variance)
    matching = jnp.where(variance * c < 1, jnp.minimum(variance / (1 - variance * c), cap), cap)
    old = sites.ratio[:, None] * sites.scale
    relative = old + controls.damping * (matching / e - old)

    leverage = relative * e * c
    weights = settings.class_sizes[:, None] * (leverage / (1 + leverage) ** 2 + 1e-12)
    target, log_ratio = jnp.log(relative), jnp.log(sites.ratio)[:, None]
    log_scale = jnp.average(target - log_ratio, 0, weights)
    log_ratio = jnp.average(target - log_scale, 1, weights, keepdims=True)
    log_ratio -= log_ratio.mean()
    log_scale = jnp.average(target - log_ratio, 0, weights)

    ratio, scale = jnp.exp(log_ratio), jnp.exp(log_scale)
    mean = linear.tasks.forward @ linear.solution.mean
    mean += controls.damping * (h * mean_s[k] - mean)
    location = mean + (e * ratio * scale)[k] * (c[k] * mean - h)
    return Sites(scale, ratio[:, 0], linear.tasks.backward @ location)


@functools.partial(jax.jit, static_argnames="settings")
def update_weights_and_scales(
    state: State, data: Data, groups: Groups, controls: Controls, settings: Settings
) -> tuple[State, Linear, Tilted]:
    """The linear stage and everything that follows from its cavities."""
    linear = linear_stage(state, data, settings)
    cavity = cavities(linear, state.sites, settings)
    e = linear.tasks.variances[: settings.n_classes]
    size = (linear.tasks.backward**2 @ linear.tasks.variances).mean()
    grid = scale_grid(e / size, data, controls.unit / size, settings.anchor)
    prior_variance = grid[:, None, None] * e[:, None]
    evidence = scale_evidence(cavity, prior_variance, groups, settings)
    search = update_prior(state.search, evidence, grid, groups, controls, settings)
    probabilities = _masses(search.point, grid, settings)[groups.size_index].T * evidence
    probabilities /= probabilities.sum(0)

    sums = tilted_sums(cavity, prior_variance, probabilities[1:, groups.of_feature])
    covariance: Any = state.task_covariance
    if settings.learns_covariance:
        new = update_task_covariance(state, linear, cavity, sums, data, settings)
        covariance += controls.damping * (new - covariance)
    sites = update_sites(state.sites, linear, cavity, sums, controls, settings)
    state = state._replace(sites=sites, task_covariance=covariance, search=search)
    return state, linear, Tilted(grid, probabilities, cavity)
