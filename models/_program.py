"""This is the generative model, as a NumPyro program: the paper's eq. 1, 6 and 13.

There are N rows, P tasks, and D features in Q groups of sizes D_i. W_i is the P×D_i block of the
weights W that belongs to group i, and K is the rank. The paper's model is

    γ_i ~ GIG(ω, χ, φ)                       the precision of group i; a large one switches it off
    Ω_i ~ InverseWishart(D_i + υ − 1, λI)    the covariance between the features of group i
    V   ~ MN(0, τC, I)                       the tasks' loadings, P×K
    Z_i ~ MN(0, I, Ω_i/γ_i)                  the latent weights, K×D_i
    W_i ~ MN(V Z_i, τC, Ω_i/γ_i)             the weights
    μ_p ~ N(0, 5²)                           the intercepts
    y_n ~ N(W x_n + μ, Ψ)                    the targets; a label is the sign of y_np (eq. 13)

with C = I and Ψ = σ²I. MN(M, R, S) is the matrix normal with the covariance R between rows and S
between columns. That is NumPyro's order, and the paper writes the two the other way round. With Z
integrated out, W_i ~ MN(0, Σ, Ω_i/γ_i), where Σ = VVᵀ + τC is the covariance between tasks.

The program goes beyond the paper in these ways, all of which are optional:

- Ψ can be diagonal or full. If it is full, and K > 0, C is its correlation matrix.
- γ_i can have any prior, which can depend on prior weights and on annotations of the groups.
- Σ and each Ω_i can be fixed, or have a graphical lasso prior.
- A group can be exactly zero, or act on one task alone.
- W can have a dense background B added to it.
- Each task can have its own likelihood.

Start reading at ``sample_targets``, which is the whole program. The numbered sections below it
follow the order in which it samples. A *root* of a matrix is always its lower Cholesky factor, and
``_layout.py`` defines model order and solver order.

The names of the sites are public, and their order fixes what a random seed gives. A name that ends
in ``_free`` or ``_base`` marks an auxiliary site, which results do not show.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from ._arrays import Array, Blocks, cholesky, correlation_of, times_blocks, transpose
from ._background import background_weights
from ._constants import (
    BACKGROUND_PRIOR,
    FACTOR_RATE,
    FACTOR_SHAPE,
    INTERCEPT_VARIANCE,
    NOISE_PRIOR,
    SLOPE_DOF,
    SLOPE_SCALE,
    TASK_STD_PRIOR,
    TAU_PRIOR,
)
from ._hierarchy import (
    Groups,
    Hierarchy,
    can_share_noise,
    has_correlated_noise,
    inclusion,
    loadings_of,
    precision,
    split_weights,
)
from ._hyperparameters import Declaration, Hyperprior, is_traced, learnt_ranges, with_values
from ._layout import Layout, group_scale, scaled_roots
from ._likelihoods.tasks import TaskLikelihoods
from ._numpyro.precisions import declared_hyperprior
from ._numpyro.sites import CorrelatedRows, SideBySide, SparseInverse, grouped_normal
from ._user_priors import sample_coupled
from .likelihoods import Likelihood, LogNormal
from .priors import family_of, site_name

# A hyperprior's bound is dropped if it is more than this many standard deviations from the centre.
# It would cut off no mass, but NUTS would stretch the variable to fit it, and mix badly.
_MAX_STDS_TO_BOUND = 10


# --- The whole program ---


def sample_targets(
    hierarchy: Hierarchy,
    X: Array,
    Y: Array | None,
    sample_weight: ArrayLike | None,
    subsample_size: int | None = None,
    offsets: Array | None = None,
) -> Array:
    """Sample the whole hierarchy, from the top down, and return the targets.

    Parameters
    ----------
    X
        The features, N×D.
    Y
        The targets to condition on, N×P, with NaN for a missing value; or None to simulate them.
    sample_weight
        How many times each row counts, (N,).
    subsample_size
        The number of random rows to use in each run, or None for all.
    offsets
        Known terms to add to the linear predictor, such as the log of an exposure.
    """
    may_have_missing = Y is not None and (is_traced(Y) or bool(np.isnan(Y).any()))

    # 1. The noise comes first, because the prior of the weights can use its correlations.
    factor_noise = None
    if _needs_row_factors(hierarchy):
        factor_noise = _sample_factor_noise(hierarchy)
        noise_root = factor_noise.root()
    else:
        noise_root = sample_noise(hierarchy)

    # A row that counts twice stands for two rows, and each needs its own latent factors.
    if factor_noise is not None and Y is not None and sample_weight is not None:
        row_of_copy, sample_weight = _copies_of_rows(hierarchy, sample_weight, len(X))
        X = X[row_of_copy]
        Y = Y[row_of_copy]
        offsets = None if offsets is None else offsets[row_of_copy]

    # 2. The likelihoods can have parameters, such as a dispersion.
    likelihood_parameters = sample_parameters(hierarchy.likelihoods)

    # 3 and 4. The weights W follow γ, Ω and V, which set their prior. Then come the intercepts μ.
    weights = sample_coefficients(hierarchy, noise_root)
    intercepts = sample_intercepts("mu", (hierarchy.n_tasks,))

    # 5. The targets are independent from row to row, given the linear predictor W x_n + μ.
    with numpyro.plate("row", len(X), subsample_size):
        predictor = _subsample_rows(X) @ weights.T + intercepts
        if offsets is not None:
            predictor = predictor + _subsample_rows(offsets)
        Y = None if Y is None else _subsample_rows(Y)
        row_weights: Any = 1.0
        if sample_weight is not None:
            row_weights = numpyro.subsample(jnp.asarray(sample_weight, dtype=float), event_dim=0)

        # A missing value is masked out of the density, and a zero stands in its place.
        is_observed = ~jnp.isnan(Y) if Y is not None and may_have_missing else None
        filled_targets = None if Y is None else jnp.nan_to_num(Y)

        # A sample weight is a power of the row's density, which includes that of its factors.
        with numpyro.handlers.scale(scale=row_weights):
            if factor_noise is None:
                row_distribution = _row_distribution(
                    hierarchy, predictor, is_observed, noise_root, likelihood_parameters
                )
            else:
                row_distribution = _sample_factors_of_rows(
                    hierarchy, predictor, is_observed, factor_noise, likelihood_parameters
                )
            return jnp.asarray(numpyro.sample("Y", row_distribution, obs=filled_targets))


# --- 1. The noise ---


class _FactorNoise(NamedTuple):
    """This is the noise covariance in the form of a factor analysis, Ψ = LLᵀ + diag(d)."""

    loadings: Array  # L, P×factors; independent noise has no factors
    unique_variances: Array  # d, the variance that each task shares with no other task, (P,)

    def root(self) -> Array:
        """Return the Cholesky factor of Ψ."""
        if not self.loadings.size:
            return jnp.diag(jnp.sqrt(self.unique_variances))
        covariance = self.loadings @ self.loadings.T + jnp.diag(self.unique_variances)
        return jnp.linalg.cholesky(covariance)


def _needs_row_factors(hierarchy: Hierarchy) -> bool:
    """Tell whether the latent factors of the noise must be sampled for each row.

    They must if a task that is not Gaussian shares its noise. Between Gaussian tasks they are
    integrated out, which leaves a multivariate normal.
    """
    is_non_gaussian = ~hierarchy.likelihoods.is_conjugate
    if hierarchy.noise != "correlated" or not is_non_gaussian.any():
        return False
    if hierarchy.noise_covariance is None:
        return hierarchy.n_tasks > 1
    return bool((has_correlated_noise(hierarchy.noise_covariance) & is_non_gaussian).any())


def sample_noise(hierarchy: Hierarchy) -> Array:
    """Sample Ψ unless it is fixed, and return its Cholesky factor, P×P."""
    if hierarchy.noise_covariance is not None:
        return jnp.linalg.cholesky(hierarchy.noise_covariance)
    return _sample_factor_noise(hierarchy).root()


def _sample_factor_noise(hierarchy: Hierarchy) -> _FactorNoise:
    """Sample Ψ = LLᵀ + diag(d), or put a fixed Ψ into that form.

    Task p has the total variance σ_p², which is 1 for a label. Its relative loadings Λ_p divide
    that into a unique and a shared part:

        d_p = σ_p² / (1 + ‖Λ_p‖²),    L_p = √d_p Λ_p

    A count has no noise variance. It gets d_p = 1, which its likelihood ignores, so L_p = Λ_p.
    """
    if hierarchy.noise_covariance is not None:
        loadings = loadings_of(hierarchy.noise_covariance)
        return _FactorNoise(loadings, np.diag(hierarchy.noise_covariance) - (loadings**2).sum(1))

    noise_variance: Array = jnp.ones(())
    if hierarchy.learns_noise:
        shape = () if hierarchy.noise == "shared" else (hierarchy.n_tasks,)
        variance_prior = dist.LogNormal(NOISE_PRIOR.centre, NOISE_PRIOR.std)
        noise_variance = _sample("noise_variance", variance_prior.expand(shape).to_event())
    relative_loadings = _sample_relative_loadings(hierarchy)

    likelihoods = hierarchy.likelihoods
    total_variances = jnp.where(likelihoods.has_noise, noise_variance, 1.0)
    unique_variances = total_variances / (1 + (relative_loadings**2).sum(1))
    unique_variances = jnp.where(likelihoods.has_unbounded_information, 1.0, unique_variances)
    return _FactorNoise(jnp.sqrt(unique_variances)[:, None] * relative_loadings, unique_variances)


def _sample_relative_loadings(hierarchy: Hierarchy) -> Array:
    """Sample Λ, P×factors, whose column k is N(0, I/a_k) with a gamma prior on the precision a_k.

    Integrating a_k out spares NUTS a funnel, and makes each column a multivariate Student-t.
    """
    n_tasks = hierarchy.n_tasks
    if not hierarchy.n_noise_factors:
        return jnp.zeros((n_tasks, 0))
    scale_root = np.sqrt(FACTOR_RATE / FACTOR_SHAPE) * jnp.eye(n_tasks)
    column_prior = dist.MultivariateStudentT(2 * FACTOR_SHAPE, jnp.zeros(n_tasks), scale_root)
    columns_prior = column_prior.expand((hierarchy.n_noise_factors,)).to_event()
    return _sample("noise_loadings_base", columns_prior).T


def _copies_of_rows(
    hierarchy: Hierarchy, sample_weight: Any, n_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Split weighted rows into copies, and return each copy's row and its weight."""
    if not can_share_noise(hierarchy.likelihoods, sample_weight):
        raise ValueError(
            "With correlated noise among targets that are not all Gaussian, sample_weight must be "
            'known before the program is traced. Declare noise="per_task", or use fit_ep.'
        )
    return split_weights(np.broadcast_to(np.asarray(sample_weight, float), n_rows))


# --- 2. The parameters of the likelihoods ---


def sample_parameters(likelihoods: TaskLikelihoods) -> Array:
    """Sample the parameters that the likelihoods learn, such as a dispersion or thresholds.

    Return them on their free scales, as a table with a column for each task, (parameters, P). Each
    is also recorded on its natural scale, as a site with an entry for each task that has it.
    """
    hyperpriors = likelihoods.hyperprior
    table = jnp.asarray(hyperpriors.centre)
    for name, entries in likelihoods.entries_by_name().items():
        hyperprior = Hyperprior(*(field[entries] for field in hyperpriors))
        table = table.at[entries].set(_sample_on_free_scale(f"likelihood_{name}", hyperprior))
    for site, values in likelihoods.as_sites(table).items():
        numpyro.deterministic(site, values)
    return table


# --- 3. The prior of the weights: γ, Ω and V ---


class TaskSpecific(NamedTuple):
    """These are the effects of the groups that act on one task alone."""

    is_shared: Array  # True for a group that is not task-specific, (Q,)
    weights: Array  # P×D in solver order, and zero but for such a group on its task
    scale: Array  # the prior variance of a group's weights, averaged over the tasks, (Q,)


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
        task_specific = _sample_task_specific(hierarchy, groups)
        scale = jnp.where(task_specific.is_shared, scale, task_specific.scale)
        is_shared = task_specific.is_shared
        if is_included is not None:
            is_shared = is_shared & is_included

    numpyro.deterministic("scale", scale)
    numpyro.deterministic("task_covariance", task_covariance)
    numpyro.deterministic("task_correlation", correlation_of(task_covariance))
    roots = _feature_roots(layout, gamma, group_covariances)
    background_roots = _sample_background_roots(hierarchy) if hierarchy.has_background else None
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
    slopes = _sample("annotation_effects_base", slope_prior.to_event(1))
    numpyro.deterministic("annotation_effects", slopes / annotations.std)  # in the user's units
    return groups._replace(weights=annotations.weights(groups.weights, slopes))


def _sample_gamma(hierarchy: Hierarchy, groups: Groups) -> tuple[Array, Array | None]:
    """Sample the hyperparameters of γ's prior, and then each group's precision γ_i, (Q,).

    Also return whether each group is included, (Q,), or None if the prior has no point mass at 0.
    """
    prior = _sample_hyperparameters(hierarchy.prior, hierarchy.hyperpriors)
    if family_of(prior) == "coupled":
        # The γ_i depend on each other, as under R2D2, so the prior has its own sample statements.
        gamma = sample_coupled(prior, groups.n_tasks, hierarchy.layout.sizes)
        if groups.weights is not None:
            gamma = gamma / groups.weights
        return jnp.asarray(numpyro.deterministic("gamma", gamma)), None

    shape = groups.sizes.shape
    gamma = _sample("gamma", precision(prior, groups).expand(shape).to_event(1))
    if not hierarchy.has_point_mass:
        return gamma, None
    inclusion_prior = dist.Bernoulli(inclusion(prior, groups)).expand(shape).to_event(1)
    return gamma, _sample("included", inclusion_prior) > 0


def _sample_group_covariances(hierarchy: Hierarchy) -> dict[int, Array]:
    """Sample Ω_i ~ InverseWishart(D_i + υ − 1, λI), unless they are known or have another prior.

    All the groups of one size form one site, so the program does not grow with Q. Return a dict
    from the size to the matrices, (groups, size, size). A size that it lacks has Ω_i = I.
    """
    if hierarchy.known_roots is not None:
        return {root.shape[1]: root @ root.mT for root in hierarchy.known_roots}

    covariances = {}
    if hierarchy.group_penalty is not None:
        for n_groups, size in hierarchy.layout.shapes:
            if size > 1:
                graphical_lasso = SparseInverse(size, hierarchy.group_penalty).expand([n_groups])
                covariances[size] = _sample(f"Omega_{size}", graphical_lasso.to_event(1))
    elif hierarchy.sizes_with_covariance:
        wishart: Any = _sample_hyperparameters(hierarchy.wishart, hyperpriors={})
        for n_groups, size in hierarchy.layout.shapes:
            if size in hierarchy.sizes_with_covariance:
                scale = jnp.broadcast_to(wishart.lambda_ * jnp.eye(size), (n_groups, size, size))
                omega_prior = dist.InverseWishart(size + wishart.upsilon - 1, scale_matrix=scale)
                covariances[size] = _sample(f"Omega_{size}", omega_prior.to_event(1))
    return covariances


def _sample_task_covariance(hierarchy: Hierarchy, noise_root: Array) -> tuple[Array, Array]:
    """Sample Σ = VVᵀ + τC, and return V ~ MN(0, τC, I) and the Cholesky factor of τC.

    A fixed Σ has K = 0, and takes the place of τC.
    """
    loadings: Array = jnp.zeros((hierarchy.n_tasks, hierarchy.rank))
    if hierarchy.task_covariance is not None:
        return loadings, jnp.linalg.cholesky(hierarchy.task_covariance)

    residual_root = _sample_residual_root(hierarchy, noise_root)
    if hierarchy.rank > 0:
        loadings_prior = dist.MatrixNormal(loadings, residual_root, jnp.eye(hierarchy.rank))
        loadings = _sample("V", loadings_prior)
    if not hierarchy.holds_scale:
        return loadings, residual_root
    # Here τ = 1 and tr C = P, so this is the square root of the mean diagonal of Σ.
    task_std = jnp.sqrt(1 + (loadings**2).sum() / hierarchy.n_tasks)
    return loadings / task_std, residual_root / task_std


def _sample_residual_root(hierarchy: Hierarchy, noise_root: Array) -> Array:
    """Sample τ and C, and return the Cholesky factor of τC. C always has a mean diagonal of 1."""
    n_tasks = hierarchy.n_tasks
    tau: Any = 1.0 if hierarchy.holds_scale else hierarchy.fixed_tau
    if tau is None:
        tau = _sample("tau", dist.LogNormal(TAU_PRIOR.centre, TAU_PRIOR.std))
    root = jnp.sqrt(tau) * jnp.eye(n_tasks)  # C = I, as in the paper

    if hierarchy.task_penalty is not None:
        # Under a graphical lasso there is no V. C has learnt variances and a sparse inverse.
        std_prior = dist.LogNormal(TASK_STD_PRIOR.centre, TASK_STD_PRIOR.std).expand((n_tasks,))
        stds = _sample("task_std_base", std_prior.to_event(1))
        correlation_prior = SparseInverse(n_tasks, hierarchy.task_penalty)
        correlation = _sample("task_correlation_base", correlation_prior)
        diagonal_root = root * stds / jnp.sqrt(jnp.mean(stds**2))
        root = diagonal_root @ jnp.linalg.cholesky(correlation)
    if hierarchy.follows_noise:
        # C is the correlation matrix of the noise.
        noise_stds = jnp.linalg.norm(noise_root, axis=1, keepdims=True)
        root = root @ (noise_root / noise_stds)
    return root


def _sample_task_specific(hierarchy: Hierarchy, groups: Groups) -> TaskSpecific:
    """Sample which groups act on one task alone, and their weights on that task.

    The site ``one_task`` is 0 for a shared group, and p + 1 for a group that acts on task p alone.
    Such a group's weights are normal, with a variance that is log-normal, as in a slab.
    """
    layout = hierarchy.layout
    n_tasks = hierarchy.n_tasks
    n_groups = len(layout.sizes)

    log_odds_prior, log_variance_prior = hierarchy.task_specific_hyperpriors
    log_odds = _sample_on_free_scale("one_task_odds", log_odds_prior) + jnp.zeros(n_groups)
    if groups.weights is not None:
        log_odds += jnp.log(groups.weights)
    log_median_variance = _sample_on_free_scale("one_task_variance", log_variance_prior)
    numpyro.deterministic("one_task_scale", jnp.exp(log_median_variance / 2))

    # The tasks divide the odds equally. A first column of zeros is the logit of being shared.
    task_logits = jnp.tile(log_odds[:, None] - np.log(n_tasks), n_tasks)
    logits = jnp.pad(task_logits, [(0, 0), (1, 0)])
    with numpyro.plate("one_task_group", n_groups):
        choices = _sample("one_task", dist.Categorical(logits=logits))
        log_variance_deviations = _sample("one_task_variance_base", dist.Normal())
        variances = jnp.exp(log_median_variance + log_variance_deviations)

    group_of_feature = layout.group_of_column[layout.order]
    standard_normal = dist.Normal().expand(group_of_feature.shape).to_event()
    effects = _sample("W_one_task_base", standard_normal) * jnp.sqrt(variances[group_of_feature])
    task_mask = choices[group_of_feature] == 1 + np.arange(n_tasks)[:, None]  # P×D
    weights = effects * task_mask
    if hierarchy.known_roots is not None:
        weights = times_blocks(weights, transpose(hierarchy.known_roots))
    return TaskSpecific(is_shared=choices == 0, weights=weights, scale=variances / n_tasks)


def _feature_roots(layout: Layout, gamma: Array, group_covariances: dict[int, Array]) -> Blocks:
    """Return the Cholesky factor of Ω_i/γ_i, the covariance between the columns of each W_i."""
    roots = []
    for groups, (_, size) in zip(layout.groups_by_size, layout.shapes, strict=True):
        root = cholesky(group_covariances[size]) if size in group_covariances else jnp.eye(size)
        roots.append(root / jnp.sqrt(gamma[groups])[:, None, None])
    return tuple(roots)


def _sample_background_roots(hierarchy: Hierarchy) -> Blocks:
    """Sample the background's variance v₀, and return the Cholesky factor of each v₀·a_i·Ω_i.

    Here Ω_i is a group's known covariance, or else I. ``_background.py`` explains a_i.
    """
    layout = hierarchy.layout
    variance: Any = hierarchy.background_variance
    if variance is None:
        # The prior is that of D·v₀, so that the background's total variance does not grow with D.
        centre = BACKGROUND_PRIOR.centre - np.log(len(layout.order))
        variance = _sample("background_variance", dist.LogNormal(centre, BACKGROUND_PRIOR.std))
    return scaled_roots(layout, variance * hierarchy.background_weights, hierarchy.known_roots)


# --- 4. The weights W and the intercepts μ ---


def sample_coefficients(hierarchy: Hierarchy, noise_root: Array) -> Array:
    """Sample the prior of the weights, and then the weights W, P×D in model order.

        W = (shared weights, of the groups that have them) + (task-specific weights) + B

    In the paper's model every group has shared weights, and the other two terms are absent.
    """
    layout = hierarchy.layout
    prior = sample_weight_prior(hierarchy, noise_root)
    shared_name = shared_site(hierarchy)
    weights = _sample_latent_and_weights(
        "Z", shared_name, prior, prior.roots, layout, layout.column_order
    )
    if prior.is_shared is not None:
        # A covariate's group is −1, which picks the appended True, so the mask keeps its weights.
        column_mask = jnp.append(prior.is_shared, True)[layout.group_of_column]
        weights = weights * column_mask
    if prior.task_specific is not None:
        weights = jnp.asarray(weights).at[:, layout.order].add(prior.task_specific.weights)
    if prior.background_roots is not None:
        # B has the same covariance Σ between tasks, and no columns for the covariates.
        background = _sample_latent_and_weights(
            "Z_background", "B", prior, prior.background_roots, layout, layout.shrunk_order
        )
        weights = jnp.asarray(weights).at[:, np.sort(layout.order)].add(background)
    if shared_name == "W":
        return weights
    return jnp.asarray(numpyro.deterministic("W", weights))


def shared_site(hierarchy: Hierarchy) -> str:
    """Return the name of the site whose weights have the paper's prior.

    It is ``W`` if those are the final weights. Otherwise it is ``W_shared``, and the site ``W`` is
    deterministic.
    """
    if hierarchy.has_point_mass or hierarchy.has_background or hierarchy.has_task_specific_effects:
        return "W_shared"
    return "W"


def _sample_latent_and_weights(
    latent_name: str,
    weights_name: str,
    prior: WeightPrior,
    roots: Blocks,
    layout: Layout,
    column_order: np.ndarray,
) -> Array:
    """Sample Z_i ~ MN(0, I, L_i L_iᵀ), and then return W_i ~ MN(V Z_i, τC, L_i L_iᵀ).

    ``roots`` holds the L_i. ``column_order`` lists the columns of W in solver order, with any
    covariates last. Both sites are in model order.
    """
    rank = prior.loadings.shape[1]
    latent: Array = jnp.zeros((rank, len(layout.order)))
    if rank > 0:
        latent_prior = grouped_normal(latent, jnp.eye(rank), roots, layout.shrunk_order)
        latent = _sample(latent_name, latent_prior)[:, layout.shrunk_order]  # to solver order
    mean = prior.loadings @ latent
    return _sample(weights_name, grouped_normal(mean, prior.residual_root, roots, column_order))


def sample_intercepts(name: str, shape: tuple[int, ...]) -> Array:
    """Sample coefficients that are not shrunk, from their wide normal prior."""
    return _sample(name, dist.Normal(0.0, INTERCEPT_VARIANCE**0.5).expand(shape).to_event())


# --- 5. The targets ---
#
# In this section ``predictor`` is the linear predictor, N×P. ``is_observed`` is N×P too, or None
# if no value is missing. ``parameters`` is the table from ``sample_parameters``.


def _row_distribution(
    hierarchy: Hierarchy,
    predictor: Array,
    is_observed: Array | None,
    noise_root: Array,
    parameters: Array,
) -> dist.Distribution:
    """Return the distribution of each row of Y, when only Gaussian tasks share noise, if any do."""
    likelihoods = hierarchy.likelihoods
    is_correlated = hierarchy.noise == "correlated"
    is_gaussian = likelihoods.is_conjugate  # a log-normal task counts, as it is on the log scale
    is_lognormal = np.array(
        [isinstance(likelihood, LogNormal) for likelihood in likelihoods.by_task]
    )
    if is_correlated and is_observed is None and (is_gaussian & ~is_lognormal).all():
        return dist.MultivariateNormal(predictor, scale_tril=noise_root)

    observations = _observation_distribution(hierarchy, predictor, jnp.diag(noise_root), parameters)
    if not is_correlated:
        return _independent_rows(observations, is_observed)
    if is_observed is None:
        is_observed = jnp.ones(predictor.shape, bool)
    return CorrelatedRows(
        observations,
        predictor,
        noise_root,
        is_observed,
        jnp.asarray(is_gaussian),
        jnp.asarray(is_lognormal),
    )


def _sample_factors_of_rows(
    hierarchy: Hierarchy,
    predictor: Array,
    is_observed: Array | None,
    noise: _FactorNoise,
    parameters: Array,
) -> dist.Distribution:
    """Sample each row's latent factors z_n ~ N(0, I), and return its distribution given them.

    The shared noise L z_n is added to the predictor. The tasks are then independent, with the
    noise variances d, so each can have any likelihood.
    """
    n_factors = noise.loadings.shape[1]
    factors = _sample("noise_factors", dist.Normal().expand((n_factors,)).to_event(1))
    predictor = predictor + factors @ noise.loadings.T
    noise_std = jnp.sqrt(noise.unique_variances)
    observations = _observation_distribution(hierarchy, predictor, noise_std, parameters)
    return _independent_rows(observations, is_observed)


def _observation_distribution(
    hierarchy: Hierarchy, predictor: Array, noise_std: Array, parameters: Array
) -> dist.Distribution:
    """Return the distribution of each single observation in Y, N×P, under independent noise."""
    distributions = []
    task_sets = []
    for likelihood, tasks in hierarchy.likelihoods.grouped_by_likelihood(parameters):
        distributions.append(likelihood.distribution(predictor[:, tasks], noise_std[tasks]))
        task_sets.append(tasks)
    return distributions[0] if len(distributions) == 1 else SideBySide(distributions, task_sets)


def _independent_rows(
    observations: dist.Distribution, is_observed: Array | None
) -> dist.Distribution:
    """Join independent observations into rows, whose density leaves out the missing values."""
    if is_observed is None:
        return observations.to_event(1)
    return observations.mask(is_observed).to_event(1)


# --- Sample statements that several sections use ---


def _sample(name: str, distribution: dist.Distribution) -> Array:
    """Sample a site, and return a JAX array even if a handler substitutes a NumPy array."""
    return jnp.asarray(numpyro.sample(name, distribution))


def _subsample_rows(matrix: Array) -> Array:
    """Return the rows of a matrix that the enclosing plate uses in this run."""
    return jnp.asarray(numpyro.subsample(jnp.asarray(matrix), event_dim=1))


def _sample_hyperparameters[T: Declaration](declaration: T, hyperpriors: dict[str, Any]) -> T:
    """Sample each hyperparameter that the user left out, and return the completed declaration.

    An entry of ``hyperpriors`` replaces the default hyperprior of that name. A distribution that
    the user declared replaces both.
    """
    values: dict[str, Any] = {}
    for name, value_range in learnt_ranges(declaration).items():
        site = site_name(declaration, name)
        if value_range.prior is not None:
            values[name] = _sample(site, declared_hyperprior(value_range))
        else:
            hyperprior = hyperpriors.get(name, value_range.hyperprior)
            values[name] = value_range.from_free(_sample_on_free_scale(site, hyperprior))
            numpyro.deterministic(site, values[name])
    return with_values(declaration, values)


def _sample_on_free_scale(name: str, hyperprior: Hyperprior) -> Array:
    """Sample the site ``<name>_free`` from a truncated normal.

    The free scale of a hyperparameter is ln|value| if its sign is known, and otherwise the value.
    """
    low = None if _is_negligible_bound(hyperprior.low, hyperprior) else hyperprior.low
    high = None if _is_negligible_bound(hyperprior.high, hyperprior) else hyperprior.high
    distribution = dist.TruncatedNormal(hyperprior.centre, hyperprior.std, low=low, high=high)
    return _sample(f"{name}_free", distribution.to_event())


def _is_negligible_bound(bound: Any, hyperprior: Hyperprior) -> bool:
    """Tell whether a bound is so far from a hyperprior's mass that it can be dropped."""
    if is_traced(hyperprior.centre):
        # Only a slab's hyperprior is traced. Its lower bound is too, and its upper one is infinite.
        return not is_traced(bound)
    stds_to_bound = np.abs(np.subtract(bound, hyperprior.centre)) / hyperprior.std
    return bool(np.min(stds_to_bound) > _MAX_STDS_TO_BOUND)


# --- Preparing a user's arguments, for ``Model.__call__`` ---


def checked_arrays(
    X: ArrayLike, Y: ArrayLike | None, n_tasks: int | None
) -> tuple[Array, Array | None, int]:
    """Convert X and Y to JAX matrices, check their shapes, and return them with P."""
    X = jnp.asarray(X, dtype=float)
    if X.ndim != 2:
        raise ValueError(f"X must be N×D; got shape {X.shape}.")
    if Y is None:
        if n_tasks is None:
            raise ValueError("Give Y to condition on, or n_tasks to simulate.")
        return X, None, n_tasks
    Y = jnp.asarray(Y, dtype=float)
    if Y.ndim == 1:
        Y = Y[:, None]
    if Y.ndim != 2 or len(Y) != len(X) or n_tasks not in (None, Y.shape[1]):
        raise ValueError(f"Y must be {len(X)}×{n_tasks or 'P'} to match X; got shape {Y.shape}.")
    return X, Y, Y.shape[1]


def program_likelihoods(likelihoods: Sequence[Likelihood], Y: Array | None) -> TaskLikelihoods:
    """Check Y against the tasks' likelihoods, and read from it any undeclared ordinal levels.

    Neither is possible if Y is absent or traced, and the likelihoods are then left as they are.
    """
    if any(likelihood._read_as == "classes" for likelihood in likelihoods):
        raise ValueError('The program takes classes as a "probit" column each.')
    if Y is None or is_traced(Y):
        return TaskLikelihoods(tuple(likelihoods))

    completed_likelihoods = []
    for task, targets in enumerate(np.asarray(Y, float).T):
        likelihood = likelihoods[task]
        observed_rows = np.flatnonzero(~np.isnan(targets))
        observed_values = targets[observed_rows]
        if likelihood._read_as == "ordinal" and getattr(likelihood, "levels", None) is None:
            likelihood = likelihood._with_levels(tuple(np.unique(observed_values).tolist()))
        invalid_rows = observed_rows[~likelihood._allows(observed_values)]
        if len(invalid_rows):
            row = invalid_rows[0]
            raise ValueError(
                f"Column {task} of Y holds {targets[row]:g} in row {row}, but {likelihood!r} "
                f"needs {likelihood._allowed_values_description}."
            )
        completed_likelihoods.append(likelihood)
    return TaskLikelihoods(tuple(completed_likelihoods))


def with_background_weights(
    hierarchy: Hierarchy, X: Array, sample_weight: ArrayLike | None
) -> Hierarchy:
    """Return the hierarchy with the background's relative variances a_j computed from X."""
    layout = hierarchy.layout
    row_weights = jnp.ones(len(X)) * jnp.asarray(1.0 if sample_weight is None else sample_weight)
    centred = X - row_weights @ X / row_weights.sum()
    design: Array = centred[:, layout.order] * jnp.sqrt(row_weights)[:, None]
    if hierarchy.known_roots is not None:
        design = times_blocks(design, hierarchy.known_roots)

    # The Gram matrix is the smaller of the two if there are more rows than features.
    is_tall = len(design) > design.shape[1]
    weights = background_weights(
        design.T @ design if is_tall else design,
        is_gram=is_tall,
        sizes=layout.sizes[layout.group_order],
        n_rows=row_weights.sum(),
    )
    return dataclasses.replace(hierarchy, background_weights=weights)
