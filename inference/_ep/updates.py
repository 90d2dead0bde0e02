"""One iteration of EP on the weights and their scales.

k indexes a rotated task or its class, j a feature, i a group and g a point of the grid.
"""

import functools
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...models._model import OFFSET_VARIANCE
from .._loop import jit
from .._newton import maximize
from .._problem import Data
from .._solver import Solution, TaskRotation, rotate_tasks, solve
from .grid import N_POINTS, prior_masses
from .state import Controls, Groups, Search, Settings, Sites, State

_NEWTON_STEPS = 4
_LARGEST_VARIANCE = float(os.environ.get("TOP", 1e4))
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


def scale_grid(variances: Array, data: Data, unit: Array) -> Array:
    """Points from far below what the data can detect to far above any sensible weight."""
    information = jnp.maximum(variances[0] * data.target_variance.mean(), 1.0)
    lowest = _SMALLEST_SIGNAL / (data.count + data.design.matrix.shape[1]) / information
    return unit * lowest * (_LARGEST_VARIANCE / lowest) ** np.linspace(0, 1, N_POINTS)


def scale_evidence(
    cavity: Cavity, prior_variance: Array, groups: Groups, settings: Settings
) -> Array:
    """L_gi, relative to each group's largest: ln L = Σ_kj −ln(1 + uc)/2 + h²u/(2(1 + uc))."""
    spread = 1 + prior_variance * cavity.precision
    terms = settings.class_means(cavity.linear**2) * prior_variance / spread - jnp.log(spread)
    by_feature = sum(size / 2 * terms[:, k] for k, size in enumerate(settings.class_sizes))
    by_group = jax.ops.segment_sum(by_feature.T, groups.of_feature, len(groups.size_index)).T
    with_zero = jnp.pad(by_group, [(1, 0), (0, 0)])
    return jnp.exp(with_zero - with_zero.max(0))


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

    def objective(point: Array) -> Array:
        marginals = _masses(point, grid, settings) @ evidence
        return jnp.log(marginals[groups.size_index, np.arange(evidence.shape[1])]).sum()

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
    weighted: Array,
    counts: Array,
    data: Data,
    settings: Settings,
) -> Array:
    """Σ from what the data determine, which moves far faster than EM.

    With q = h·√u/(1 + uc), T = Σ_gj p·qqᵀ and n_k = Σ_gj p·s·c, the rotated Σ is
    √(e/(n + n₀)) T √(e/(n + n₀)), plus a diagonal Σ with the weight n₀/(n + n₀), n₀ = P + 1.
    ``weighted`` is √p·√u/(1 + uc), (points, classes, D).
    """
    last, k = settings.n_classes - 1, settings.class_of_task
    forward, backward, variances = linear.tasks
    pairs = jnp.einsum("gaj,gbj->abj", weighted, weighted)
    head, tail = cavity.linear[:last], cavity.linear[last:]
    corner = (head[:, None] * head * pairs[:last, :last]).sum(-1)
    edge = (head * pairs[:last, last]) @ tail.T
    scatter = jnp.block([[corner, edge], [edge.T, (tail * pairs[last, last]) @ tail.T]])

    prior_count = settings.n_tasks + 1
    from_data = backward * jnp.sqrt(variances / (counts[k] + prior_count))
    from_prior = (backward * jnp.sqrt(prior_count / (counts[k] + prior_count))) @ forward
    diagonal = jnp.diag(state.likelihood.noise) + 0.1 * data.target_variance
    if os.environ.get("SITE") and settings.n_classes < settings.n_tasks:
        diagonal = jnp.diag(state.likelihood.site_noise) + 0.1 * data.target_variance
    mode = os.environ.get("KAPPA", "unit")
    if mode == "unit":
        diagonal *= (backward**2 @ variances).mean() / diagonal.mean()
    else:
        diagonal *= 1 / jnp.mean((forward**2 @ diagonal) / variances)
    covariance = from_data @ scatter @ from_data.T + (from_prior * diagonal) @ from_prior.T
    if settings.tau is not None:
        return covariance * settings.tau / jnp.linalg.eigvalsh(covariance)[0]
    return covariance / jnp.diag(covariance).mean()


def update_sites(
    sites: Sites,
    linear: Linear,
    cavity: Cavity,
    mean_s: Array,
    var_s: Array,
    controls: Controls,
    settings: Settings,
) -> Sites:
    """Match the tilted moments as nearly as the solver's product form allows.

    The matching variance, var/(1 − var·c), is capped and damped, and its log is fitted by
    ln ratio_k + ln scale_j in weighted least squares. The location then matches the damped mean.
    """
    (c, h), k = cavity, settings.class_of_task
    e, power = linear.tasks.variances[: settings.n_classes, None], settings.class_means(h**2)
    variance = mean_s + power * var_s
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


@functools.partial(jit, static_argnames="settings")
def update_weights_and_scales(
    state: State, data: Data, groups: Groups, controls: Controls, settings: Settings
) -> tuple[State, Linear, Tilted]:
    """The linear stage and everything that follows from its cavities."""
    linear = linear_stage(state, data, settings)
    cavity = cavities(linear, state.sites, settings)
    e = linear.tasks.variances[: settings.n_classes]
    size = (linear.tasks.backward**2 @ linear.tasks.variances).mean()
    grid = scale_grid(e / size, data, controls.unit / size)
    prior_variance = grid[:, None, None] * e[:, None]
    evidence = scale_evidence(cavity, prior_variance, groups, settings)
    search = update_prior(state.search, evidence, grid, groups, controls, settings)
    probabilities = _masses(search.point, grid, settings)[groups.size_index].T * evidence
    probabilities /= probabilities.sum(0)

    p = probabilities[1:, None, groups.of_feature]
    spread = 1 + prior_variance * cavity.precision
    s = prior_variance / spread
    mean_s = (p * s).sum(0)
    var_s = jnp.maximum((p * s**2).sum(0) - mean_s**2, 0)
    covariance: Any = state.task_covariance
    if settings.learns_covariance:
        weighted, counts = jnp.sqrt(p * prior_variance) / spread, (mean_s * cavity.precision).sum(1)
        new = update_task_covariance(state, linear, cavity, weighted, counts, data, settings)
        covariance += controls.damping * (new - covariance)
    sites = update_sites(state.sites, linear, cavity, mean_s, var_s, controls, settings)
    state = state._replace(sites=sites, task_covariance=covariance, search=search)
    return state, linear, Tilted(grid, probabilities, cavity)
