"""This module samples all that sets the prior of the weights: γ, Ω, V and the background's size."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from .._arrays import Array, Blocks, cholesky, correlation_of
from .._constants import (
    BACKGROUND_PRIOR,
    SLOPE_DOF,
    SLOPE_SCALE,
    TASK_STD_PRIOR,
)
from .._hierarchy import (
    Groups,
    Hierarchy,
    inclusion,
    precision,
)
from .._layout import Layout, group_scale, scaled_roots
from .._numpyro.sites import SparseInverse
from .._user_priors import sample_coupled
from ..priors import family_of
from .covariances import (
    sample_declared_group_covariances,
    sample_learnt_task_covariance,
    sample_tau,
)
from .statements import sample_hyperparameters, sample_site
from .task_specific import TaskSpecific, sample_task_specific


class WeightPrior(NamedTuple):
    """This is the Gaussian prior of W and Z, given everything above them in the hierarchy."""

    roots: Blocks  # the Cholesky factors of Ω_i/γ_i
    loadings: Array  # V, P×K
    residual_root: Array  # the Cholesky factor of Σ − VVᵀ, the covariance of W around VZ
    task_covariance: Array  # Σ
    task_specific: TaskSpecific | None
    is_shared: Array | None  # whether each group acts on all tasks, (Q,); None if all must
    background_roots: Blocks | None  # what takes the place of ``roots`` for the background


def sample_weight_prior(hierarchy: Hierarchy, noise_root: Array) -> WeightPrior:
    """Sample everything on which the prior of the weights depends.

    The data do not identify how size is split between γ_i, Ω_i and Σ, nor the rotation of V. So
    this also records the sites ``scale`` and ``task_correlation``, which the data do identify.
    """
    layout = hierarchy.layout
    groups = _sample_annotation_effects(hierarchy)
    gamma, is_included = _sample_gamma(hierarchy, groups)
    group_covariances = _sample_group_covariances(hierarchy)
    loadings, residual_root = _sample_task_covariance(hierarchy, noise_root)
    task_covariance = loadings @ loadings.T + residual_root @ residual_root.T

    # ``scale`` is the prior variance of one weight in each group.
    scale = group_scale(layout, gamma, group_covariances, jnp.diag(task_covariance).mean())
    if is_included is not None:
        scale = scale * is_included  # the mask zeroes the excluded groups

    is_shared = is_included
    task_specific = None
    if hierarchy.has_task_specific_effects:
        task_specific = sample_task_specific(hierarchy, groups)
        scale = jnp.where(task_specific.is_shared, scale, task_specific.scale)
        is_shared = task_specific.is_shared
        if is_included is not None:
            is_shared = is_shared & is_included

    numpyro.deterministic("scale", scale)
    numpyro.deterministic("task_covariance", task_covariance)
    numpyro.deterministic("task_correlation", correlation_of(task_covariance))
    roots = _feature_roots(layout, gamma, group_covariances)
    background_roots = None
    if hierarchy.has_background:
        background_roots = _sample_background_roots(hierarchy, group_covariances)
    return WeightPrior(
        roots, loadings, residual_root, task_covariance, task_specific, is_shared, background_roots
    )


def _sample_annotation_effects(hierarchy: Hierarchy) -> Groups:
    """Sample the slope of each annotation, and return the groups with the resulting weights."""
    groups = hierarchy.groups
    annotations = hierarchy.annotations
    if annotations is None:
        return groups
    slope_prior = dist.StudentT(SLOPE_DOF, 0.0, SLOPE_SCALE).expand(annotations.std.shape)
    slopes = sample_site("annotation_effects_base", slope_prior.to_event(1))
    numpyro.deterministic("annotation_effects", slopes / annotations.std)  # in the user's units
    return groups._replace(weights=annotations.weights(groups.weights, slopes))


def _sample_gamma(hierarchy: Hierarchy, groups: Groups) -> tuple[Array, Array | None]:
    """Sample the hyperparameters of γ's prior, and then each group's precision γ_i, (Q,).

    Also return whether each group is included, (Q,), or None if the prior has no point mass at 0.
    """
    prior = sample_hyperparameters(hierarchy.prior, hierarchy.hyperpriors)
    if family_of(prior) == "coupled":
        # The γ_i depend on each other, as under R2D2, so the prior has its own sample statements.
        gamma = sample_coupled(prior, groups.n_tasks, hierarchy.layout.sizes)
        if groups.weights is not None:
            gamma = gamma / groups.weights
        return jnp.asarray(numpyro.deterministic("gamma", gamma)), None

    shape = groups.sizes.shape
    gamma = sample_site("gamma", precision(prior, groups).expand(shape).to_event(1))
    if not hierarchy.has_point_mass:
        return gamma, None
    inclusion_prior = dist.Bernoulli(inclusion(prior, groups)).expand(shape).to_event(1)
    return gamma, sample_site("included", inclusion_prior) > 0


def _sample_group_covariances(hierarchy: Hierarchy) -> dict[int, Array]:
    """Sample Ω_i ~ InverseWishart(D_i + υ − 1, λI), unless they are known or have another prior.

    All the groups of one size form one site, so the program does not grow with Q. Return a dict
    from the size to the matrices, (groups, size, size). A size that it lacks has Ω_i = I.
    """
    if hierarchy.known_roots is not None or hierarchy.learnt_group_covariances:
        return sample_declared_group_covariances(hierarchy)

    covariances = {}
    if hierarchy.group_penalty is not None:
        for n_groups, size in hierarchy.layout.shapes:
            if size > 1:
                graphical_lasso = SparseInverse(size, hierarchy.group_penalty).expand([n_groups])
                covariances[size] = sample_site(f"Omega_{size}", graphical_lasso.to_event(1))
    elif hierarchy.sizes_with_covariance:
        wishart: Any = sample_hyperparameters(hierarchy.wishart, hyperpriors={})
        for n_groups, size in hierarchy.layout.shapes:
            if size in hierarchy.sizes_with_covariance:
                scale = jnp.broadcast_to(wishart.lambda_ * jnp.eye(size), (n_groups, size, size))
                omega_prior = dist.InverseWishart(size + wishart.upsilon - 1, scale_matrix=scale)
                covariances[size] = sample_site(f"Omega_{size}", omega_prior.to_event(1))
    return covariances


def _sample_task_covariance(hierarchy: Hierarchy, noise_root: Array) -> tuple[Array, Array]:
    """Sample Σ = VVᵀ + τC, and return V ~ MN(0, τC, I) and the Cholesky factor of τC.

    A fixed or declared Σ has K = 0, and takes the place of τC.
    """
    loadings: Array = jnp.zeros((hierarchy.n_tasks, hierarchy.rank))
    if hierarchy.task_covariance is not None:
        return loadings, jnp.linalg.cholesky(hierarchy.task_covariance)
    if hierarchy.learnt_task_covariance is not None:
        tasks = hierarchy.learnt_task_covariance.indices
        covariance = sample_learnt_task_covariance(hierarchy)[np.ix_(tasks, tasks)]
        return loadings, jnp.linalg.cholesky(covariance)

    residual_root = _sample_residual_root(hierarchy, noise_root)
    if hierarchy.rank > 0:
        loadings_prior = dist.MatrixNormal(loadings, residual_root, jnp.eye(hierarchy.rank))
        loadings = sample_site("V", loadings_prior)
    if not hierarchy.holds_scale:
        return loadings, residual_root
    # Here τ = 1 and tr C = P, so this is the square root of the mean diagonal of Σ.
    task_std = jnp.sqrt(1 + (loadings**2).sum() / hierarchy.n_tasks)
    return loadings / task_std, residual_root / task_std


def _sample_residual_root(hierarchy: Hierarchy, noise_root: Array) -> Array:
    """Sample τ and C, and return the Cholesky factor of τC. C always has a mean diagonal of 1."""
    n_tasks = hierarchy.n_tasks
    root = jnp.sqrt(sample_tau(hierarchy)) * jnp.eye(n_tasks)  # C = I, as in the paper

    if hierarchy.task_penalty is not None:
        # Under a graphical lasso there is no V. C has learnt variances and a sparse inverse.
        std_prior = dist.LogNormal(TASK_STD_PRIOR.centre, TASK_STD_PRIOR.std).expand((n_tasks,))
        stds = sample_site("task_std_base", std_prior.to_event(1))
        correlation_prior = SparseInverse(n_tasks, hierarchy.task_penalty)
        correlation = sample_site("task_correlation_base", correlation_prior)
        diagonal_root = root * stds / jnp.sqrt(jnp.mean(stds**2))
        root = diagonal_root @ jnp.linalg.cholesky(correlation)
    if hierarchy.follows_noise:
        # C is the correlation matrix of the noise.
        noise_stds = jnp.linalg.norm(noise_root, axis=1, keepdims=True)
        root = root @ (noise_root / noise_stds)
    return root


def _feature_roots(layout: Layout, gamma: Array, group_covariances: dict[int, Array]) -> Blocks:
    """Return the Cholesky factor of Ω_i/γ_i, the covariance between the columns of each W_i."""
    roots = []
    for groups, (_, size) in zip(layout.groups_by_size, layout.shapes, strict=True):
        root = cholesky(group_covariances[size]) if size in group_covariances else jnp.eye(size)
        roots.append(root / jnp.sqrt(gamma[groups])[:, None, None])
    return tuple(roots)


def _sample_background_roots(hierarchy: Hierarchy, group_covariances: dict[int, Array]) -> Blocks:
    """Sample the background's variance v₀, and return the Cholesky factor of each v₀·a_i·Ω_i.

    Here Ω_i is a group's known or declared covariance, or else I. ``_background.py`` explains a_i.
    """
    layout = hierarchy.layout
    variance: Any = hierarchy.background_variance
    if variance is None:
        # The prior is that of D·v₀, so that the background's total variance does not grow with D.
        centre = BACKGROUND_PRIOR.centre - np.log(len(layout.order))
        high = jnp.log(hierarchy.max_background_variance(hierarchy.task_variance))
        log_prior = dist.TruncatedNormal(centre, BACKGROUND_PRIOR.std, high=high)
        log_variance = sample_site("background_variance_free", log_prior)
        variance = numpyro.deterministic("background_variance", jnp.exp(log_variance))
    roots = hierarchy.known_roots
    if hierarchy.learnt_group_covariances:
        roots = _feature_roots(layout, np.ones(len(layout.sizes)), group_covariances)
    return scaled_roots(layout, variance * hierarchy.background_weights, roots)
