"""The NumPyro program in the forms that gradients suit, and a fit from draws of its sites.

Complete Gaussian targets let W and Z be integrated out. Otherwise they are non-centred.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer.reparam import Reparam, TransformReparam

from ...models._arrays import (
    Array,
    cholesky,
    diagonal_blocks,
    inverse,
    log_root_determinant,
    times_blocks,
    transpose,
)
from ...models._hierarchy import Hierarchy
from ...models._layout import in_model_order
from ...models._numpyro.gig import bounded_exp
from ...models._numpyro.precisions import Selected
from ...models._program import (
    WeightPrior,
    sample_intercepts,
    sample_noise,
    sample_parameters,
    sample_targets,
    sample_weight_prior,
    shared_site,
)
from ...models.distributions import is_gamma_limit
from ..data.problem import Problem
from ..data.regression import Data, latent_given_weights, residual_products
from ..numerics.backend import JAX, map_arrays
from ..numerics.solver import Solution, rotate_tasks, solve
from ..status import Status
from .building import sampled_fit, shared_proportions
from .factors import Draws
from .fit import Chains, Fit

_HIDDEN_SITES = (
    *("W", "W_shared", "B", "Z_background"),
    *("mu", "intercepts", "task_correlation", "one_task", "noise_factors"),
)
_HIDDEN_ENDINGS = ("_base", "_free", "_root")


class Given(NamedTuple):
    """What the likelihood is conditioned on."""

    prior: WeightPrior
    noise_root: Array
    intercepts: Array  # the covariates' weights and μ
    location: Array  # the task-specific weights, around which the others have their prior


def _condition(data: Data, given: Given) -> tuple[Solution, Array]:
    """The posterior of W, and the rotation F."""
    tasks = rotate_tasks(given.noise_root, given.prior.task_covariance)
    solution = solve(
        data.design, data.response.of_features, given.prior.roots, tasks, given.location
    )
    return solution, tasks.forward


def log_marginal_likelihood(data: Data, given: Given) -> Array:
    """ln N(vec Y | intercepts, Ψ ⊗ I + Σ ⊗ X A⁻¹ Xᵀ).

    Σ has repeated eigenvalues, where the derivative of an eigendecomposition does not exist. So
    the value is computed with the posterior of W held still, and the gradient comes from terms
    that are linear in Σ, Ψ and A⁻¹, with the slopes that Fisher's identity gives.
    """
    still = jax.lax.stop_gradient(given)
    (mean, covariance, rotated_mean, *_), forward = _condition(data, still)
    rho, dof = covariance.task_precision, covariance.degrees_of_freedom()
    whiten = tuple(map(inverse, still.prior.roots))
    white_mean = times_blocks(rotated_mean, transpose(whiten))

    def rotate(matrix: Array) -> Array:
        return forward @ matrix @ forward.T

    residuals = rotate(
        residual_products(data, data.fits(mean - still.location + given.location, given.intercepts))
    )
    value = (
        -jnp.trace(residuals)
        - rho @ (white_mean**2).sum(1)
        - jnp.log1p(covariance.spectrum / rho[:, None]).sum()
        - data.total * (len(rho) * np.log(2 * np.pi) + 2 * log_root_determinant(still.noise_root))
    )

    score = rho[:, None] * white_mean
    task_slope = score @ score.T - jnp.diag(rho * dof)
    noise_slope = jax.lax.stop_gradient(residuals) - jnp.diag(data.total - dof)
    linear = (rotate(given.prior.task_covariance) * task_slope).sum()
    linear += (rotate(given.noise_root @ given.noise_root.T) * noise_slope).sum()
    by_axis = covariance.axis_variances().sum(0)
    by_axis = by_axis if covariance.is_low_rank else by_axis * covariance.spectrum
    observed = diagonal_blocks(white_mean, score, whiten)
    expected = diagonal_blocks(covariance.basis * by_axis[:, None], covariance.basis, whiten)
    for w, root, a, b in zip(whiten, given.prior.roots, observed, expected, strict=True):
        linear += ((w @ root) @ (w @ root).mT * (a - b)).sum()
    return (value + linear - jax.lax.stop_gradient(linear)) / 2


def sample_given(hierarchy: Hierarchy) -> Given:
    """A group that acts on one task is left a shared part too small to matter. A background is
    integrated out with the rest of W.
    """
    noise_root, layout = sample_noise(hierarchy), hierarchy.layout
    prior = sample_weight_prior(hierarchy, noise_root)
    intercepts = sample_intercepts("intercepts", (hierarchy.n_tasks, len(layout.covariates) + 1))
    location, roots = jnp.zeros((hierarchy.n_tasks, len(layout.order))), prior.roots
    if (specific := prior.task_specific) is not None:
        factors = jnp.where(specific.is_shared, 1.0, 1e-9)[:, None, None]
        location = jnp.asarray(specific.weights)
        roots = tuple(root * factors[i] for root, i in zip(roots, layout.buckets, strict=True))
    if prior.background_roots is not None:
        pairs = zip(roots, prior.background_roots, strict=True)
        roots = tuple(cholesky(own @ own.mT + dense @ dense.mT) for own, dense in pairs)
    return Given(prior._replace(roots=roots), noise_root, intercepts, location)


def collapsed_program(hierarchy: Hierarchy, data: Data) -> None:
    numpyro.factor("Y", log_marginal_likelihood(data, sample_given(hierarchy)))


def draw_weights(key: Array, data: Data, given: Given) -> tuple[Array, Array]:
    """W (with the intercepts) from its Gaussian posterior, then Z | W = MN(HW, S_Z, A⁻¹)."""
    solution, _ = _condition(data, given)
    roots, loadings = transpose(given.prior.roots), given.prior.loadings
    n_tasks, rank = loadings.shape
    noise = jax.random.normal(key, (n_tasks + rank, solution.mean.shape[1]))
    weights = solution.mean + times_blocks(solution.covariance.color(noise[:n_tasks]), roots)
    whiten = jnp.linalg.inv(given.prior.residual_root)
    white = whiten @ loadings
    s_z, gain = latent_given_weights(white, white.T @ white, 1.0)
    latent = gain @ whiten @ (weights - given.location)
    latent += jnp.linalg.cholesky(s_z) @ times_blocks(noise[n_tasks:], roots)
    return jnp.hstack([weights, given.intercepts]), latent


class _GammaReparam(Reparam):
    """Draw a transformed distribution through its base, and Gamma(a) as Gamma(a + 1) · U^(1/a).

    With a small shape, ln γ has a tail 1/a long beside a wall of width 1, which no one step size
    suits. These two variables have unit scale whatever the shape.
    """

    def __call__(self, name: str, fn: Any, obs: Any) -> tuple[Any, Any]:
        gig = self._unwrap(fn)[0]
        if isinstance(gig, Selected):  # each part draws for every group
            drawn = []
            for k, part in enumerate(gig.parts):
                left, value = self(
                    site := f"{name}_{k}_base", part.expand(fn.shape()).to_event(1), None
                )
                drawn.append(value if left is None else numpyro.sample(site, left))
            return None, gig.select(drawn)
        if isinstance(gig, dist.TransformedDistribution):
            return TransformReparam()(name, fn, obs)
        if not is_gamma_limit(gig):
            return fn, obs
        shape = jnp.broadcast_to(jnp.abs(gig.omega), fn.event_shape)
        body = numpyro.sample(f"{name}_body_base", dist.Gamma(shape + 1).to_event(1))
        depth = numpyro.sample(f"{name}_depth_base", dist.Logistic(0 * shape).to_event(1))
        log_draw = jnp.log(body) + jax.nn.log_sigmoid(depth) / shape
        log_rate = jnp.log((gig.chi + gig.phi) / 2)
        return None, bounded_exp(jnp.sign(gig.omega) * (log_draw - log_rate))


def program_of(problem: Problem, is_collapsed: bool) -> Callable[[], object]:
    config: dict[str, Reparam] = {"gamma": _GammaReparam()}
    if is_collapsed:
        collapsed = functools.partial(collapsed_program, problem.hierarchy, JAX.put(problem.data))
        return handlers.reparam(collapsed, config=config)
    whole = problem.source.whole
    assert whole is not None
    record = problem.preprocessing
    X, Y = record.model_features(whole.features), record.internal_targets(whole.targets)
    rows = X, Y, whole.sample_weights, None, record.internal_offsets(whole.offsets)
    program = functools.partial(sample_targets, problem.hierarchy, *rows)
    weights = [shared_site(problem.hierarchy), "Z", "B", "Z_background"]
    return handlers.reparam(program, config=config | dict.fromkeys(weights, TransformReparam()))


class _Completion(NamedTuple):
    """What is worked out for each draw after sampling."""

    weights: Array  # internal
    latent: Array | None  # Z, if it was integrated out
    noise_root: Array
    parameters: Array


def _complete_draws(problem: Problem, sites: Draws, key: Array, is_collapsed: bool) -> _Completion:
    hierarchy, layout, data = problem.hierarchy, problem.layout, JAX.put(problem.data)

    def complete(arguments: tuple[dict[str, Any], Array]) -> _Completion:
        draw, key = arguments
        with handlers.substitute(data=draw):
            root = sample_noise(hierarchy)
            root = root if hierarchy.noise == "correlated" else jnp.diag(root)
            parameters = sample_parameters(hierarchy.likelihoods)
            if not is_collapsed:
                weights = jnp.column_stack([draw["W"][:, layout.column_order], draw["mu"]])
                return _Completion(weights, None, root, parameters)
            drawn, latent = draw_weights(key, data, sample_given(hierarchy))
        return _Completion(
            drawn, in_model_order(latent, layout.order) if len(latent) else None, root, parameters
        )

    shape = sites["gamma"].shape[:2]
    flat = {name: values.reshape(-1, *values.shape[2:]) for name, values in sites.items()}
    keys = jax.random.split(key, shape[0] * shape[1])
    completed = JAX.run_once(functools.partial(jax.lax.map, complete), (flat, keys), is_brief=True)
    return map_arrays(lambda values: np.array(values).reshape(*shape, *values.shape[1:]), completed)


def fit_of_draws(
    method: str,
    problem: Problem,
    sites: Draws,
    key: Array,
    *,
    is_collapsed: bool,
    statistics: Draws,
    judge: Callable[[np.ndarray], Status],
) -> Fit:
    """Make a fit from draws of the program's sites, (chain, draw, ...).

    ``judge`` gives its status, from the draws of the internal weights.
    """
    completed = _complete_draws(problem, sites, key, is_collapsed)
    shown = {
        name: values
        for name, values in sites.items()
        if name not in _HIDDEN_SITES and not name.endswith(_HIDDEN_ENDINGS)
    }
    if completed.latent is not None:
        shown["Z"] = np.asarray(completed.latent)
    is_diagonal, weights = problem.hierarchy.noise != "correlated", np.asarray(completed.weights)
    chains = Chains(statistics, np.asarray(completed.noise_root), is_diagonal)
    fit = sampled_fit(
        method, problem, judge(weights), weights, shown, chains, np.asarray(completed.parameters)
    )
    if (relative := sites.get("noise_loadings_base")) is not None:
        shared = shared_proportions(problem, 1 - (1 / (1 + (relative**2).sum(2))).mean((0, 1)))
        fit = fit.with_estimates(shared_noise=shared)
    return fit
