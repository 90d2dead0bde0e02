"""The generative model of eq. 1, 6 and 13 as a NumPyro program."""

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
    inclusion,
    linked_tasks,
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


class TaskSpecific(NamedTuple):
    """The groups that act on one task alone."""

    is_shared: Array  # whether each group does not, (Q,)
    weights: Array  # theirs, P×D in solver order
    scale: Array  # their prior variance, averaged over the tasks, (Q,)


class WeightPrior(NamedTuple):
    """The Gaussian prior of W and Z, given everything above them in the hierarchy."""

    roots: Blocks  # Cholesky factors of Ω_i/γ_i
    loadings: Array  # V, P×K
    residual_root: Array  # the Cholesky factor of τC, or of a fixed Σ
    task_covariance: Array  # Σ
    task_specific: TaskSpecific | None
    is_shared: Array | None  # whether each group has its shared weights, if it can lack them
    background_roots: Blocks | None  # like ``roots``


def _sample(name: str, distribution: dist.Distribution) -> Array:
    return jnp.asarray(numpyro.sample(name, distribution))


def _is_far(end: Any, centre: Any, std: Any) -> bool:
    if is_traced(centre):
        return not is_traced(end)
    return bool(np.min(np.abs(np.subtract(end, centre)) / std) > 10)


def _sample_free(name: str, hyperprior: Hyperprior) -> Array:
    """A bound that is far from all of the mass is left out, as it would distort a sampler."""
    centre, std, low, high = hyperprior
    low, high = (None if _is_far(end, centre, std) else end for end in (low, high))
    return _sample(f"{name}_free", dist.TruncatedNormal(centre, std, low=low, high=high).to_event())


def sample_parameters(likelihoods: TaskLikelihoods) -> Array:
    """The likelihoods' own, (K, P) on their free scales. Each name is also a site, by task."""
    table = jnp.asarray(likelihoods.parameters.centre)
    for name, cells in likelihoods.places().items():
        hyperprior = Hyperprior(*(part[cells] for part in likelihoods.parameters))
        table = table.at[cells].set(_sample_free(f"likelihood_{name}", hyperprior))
    for name, values in likelihoods.named(table).items():
        numpyro.deterministic(name, values)
    return table


def _sample_hyperparameters[T: Declaration](declaration: T, hyperpriors: dict[str, Any]) -> T:
    """Sample each value that was left out, on the log scale if its sign is known."""
    values: dict[str, Any] = {}
    for name, span in learnt_ranges(declaration).items():
        site = site_name(declaration, name)
        if span.prior is not None:
            values[name] = _sample(site, declared_hyperprior(span))
            continue
        values[name] = span.from_free(_sample_free(site, hyperpriors.get(name, span.hyperprior)))
        numpyro.deterministic(site, values[name])
    return with_values(declaration, values)


def _sample_groups(hierarchy: Hierarchy) -> Groups:
    """With the prior weights that the annotations give."""
    groups, annotations = hierarchy.groups, hierarchy.annotations
    if annotations is None:
        return groups
    each = dist.StudentT(SLOPE_DOF, 0.0, SLOPE_SCALE).expand(annotations.std.shape)
    slopes = _sample("annotation_effects_base", each.to_event(1))
    numpyro.deterministic("annotation_effects", slopes / annotations.std)
    return groups._replace(weights=annotations.weights(groups.weights, slopes))


def _sample_gamma(hierarchy: Hierarchy, groups: Groups) -> tuple[Array, Array | None]:
    """γ_i, (Q,), and under a prior with a point mass whether each group is included."""
    prior, sizes = _sample_hyperparameters(hierarchy.prior, hierarchy.hyperpriors), groups.sizes
    if family_of(prior) == "coupled":
        gamma = sample_coupled(prior, groups.n_tasks, hierarchy.layout.sizes)
        gamma = gamma if groups.weights is None else gamma / groups.weights
        return jnp.asarray(numpyro.deterministic("gamma", gamma)), None
    gamma = _sample("gamma", precision(prior, groups).expand(sizes.shape).to_event(1))
    if not hierarchy.has_point_mass:
        return gamma, None
    included = dist.Bernoulli(inclusion(prior, groups)).expand(sizes.shape).to_event(1)
    return gamma, _sample("included", included) > 0


def _sample_group_covariances(hierarchy: Hierarchy) -> dict[int, Array]:
    """Ω_i ~ InverseWishart(D_i + υ − 1, λI), one site per group size, unless they are known."""
    if hierarchy.known_roots is not None:
        return {root.shape[1]: root @ root.mT for root in hierarchy.known_roots}
    if (penalty := hierarchy.group_penalty) is not None:
        return {
            size: _sample(f"Omega_{size}", SparseInverse(size, penalty).expand([count]).to_event(1))
            for count, size in hierarchy.layout.shapes
            if size > 1
        }
    if not hierarchy.sizes_with_covariance:
        return {}
    wishart: Any = _sample_hyperparameters(hierarchy.wishart, {})
    covariances = {}
    for n_groups, size in hierarchy.layout.shapes:
        if size in hierarchy.sizes_with_covariance:
            scale = jnp.broadcast_to(wishart.lambda_ * jnp.eye(size), (n_groups, size, size))
            site = dist.InverseWishart(size + wishart.upsilon - 1, scale_matrix=scale)
            covariances[size] = _sample(f"Omega_{size}", site.to_event(1))
    return covariances


def _sample_loadings(hierarchy: Hierarchy, noise_root: Array) -> tuple[Array, Array]:
    """V ~ MN(0, τC, I), and the root of the covariance of W around VZ."""
    zeros = jnp.zeros((hierarchy.n_tasks, hierarchy.rank))
    if hierarchy.task_covariance is not None:
        return zeros, jnp.linalg.cholesky(hierarchy.task_covariance)
    tau: Any = 1.0 if hierarchy.holds_scale else hierarchy.fixed_tau
    if tau is None:
        tau = _sample("tau", dist.LogNormal(TAU_PRIOR.centre, TAU_PRIOR.std))
    root = jnp.sqrt(tau) * jnp.eye(hierarchy.n_tasks)
    if (penalty := hierarchy.task_penalty) is not None:
        of_std = dist.LogNormal(TASK_STD_PRIOR.centre, TASK_STD_PRIOR.std).expand(root.shape[:1])
        std = _sample("task_std_base", of_std.to_event(1))
        correlation = _sample("task_correlation_base", SparseInverse(len(root), penalty))
        root = root * std / jnp.sqrt(jnp.mean(std**2)) @ jnp.linalg.cholesky(correlation)
    if hierarchy.follows_noise:
        root = root @ (noise_root / jnp.linalg.norm(noise_root, axis=1, keepdims=True))
    if hierarchy.rank == 0:
        return zeros, root
    return _sample("V", dist.MatrixNormal(zeros, root, jnp.eye(hierarchy.rank))), root


def _sample_task_specific(hierarchy: Hierarchy, groups: Groups) -> TaskSpecific:
    """The site ``one_task`` is 0 for a shared group, and p + 1 for one that acts on task p alone.
    Its weights there are normal, with a log-normal variance as in a slab.
    """
    layout, n_tasks, n_groups = hierarchy.layout, hierarchy.n_tasks, len(hierarchy.layout.sizes)
    of_odds, of_variance = hierarchy.task_specific_hyperpriors
    log_odds = _sample_free("one_task_odds", of_odds) + jnp.zeros(n_groups)
    if groups.weights is not None:
        log_odds += jnp.log(groups.weights)
    log_median = _sample_free("one_task_variance", of_variance)
    numpyro.deterministic("one_task_scale", jnp.exp(log_median / 2))
    logits = jnp.pad(jnp.tile(log_odds[:, None] - np.log(n_tasks), n_tasks), [(0, 0), (1, 0)])
    with numpyro.plate("one_task_group", n_groups):
        choice = _sample("one_task", dist.Categorical(logits=logits))
        variance = jnp.exp(log_median + _sample("one_task_variance_base", dist.Normal()))
    group = layout.group_of_column[layout.order]
    white = _sample("W_one_task_base", dist.Normal().expand(group.shape).to_event())
    weights = white * jnp.sqrt(variance[group]) * (choice[group] == 1 + np.arange(n_tasks)[:, None])
    if hierarchy.known_roots is not None:
        weights = times_blocks(weights, transpose(hierarchy.known_roots))
    return TaskSpecific(choice == 0, weights, variance / n_tasks)


def _sample_background(hierarchy: Hierarchy) -> Blocks:
    """v₀, and the roots of v₀·a_i times a group's known Ω_i, or else I."""
    layout = hierarchy.layout
    variance: Any = hierarchy.background_variance
    if variance is None:
        centre = BACKGROUND_PRIOR.centre - np.log(len(layout.order))
        variance = _sample("background_variance", dist.LogNormal(centre, BACKGROUND_PRIOR.std))
    return scaled_roots(layout, variance * hierarchy.background_weights, hierarchy.known_roots)


def sample_weight_prior(hierarchy: Hierarchy, noise_root: Array) -> WeightPrior:
    """Sample γ, Ω and V, and record the identified ``scale`` and ``task_correlation``."""
    layout, known = hierarchy.layout, _sample_groups(hierarchy)
    gamma, is_shared = _sample_gamma(hierarchy, known)
    group_covariances = _sample_group_covariances(hierarchy)
    loadings, residual_root = _sample_loadings(hierarchy, noise_root)
    if hierarchy.holds_scale:
        norm = jnp.sqrt(1 + (loadings**2).sum() / hierarchy.n_tasks)
        loadings, residual_root = loadings / norm, residual_root / norm
    covariance = loadings @ loadings.T + residual_root @ residual_root.T
    scale = group_scale(layout, gamma, group_covariances, jnp.diag(covariance).mean())
    scale, specific = scale if is_shared is None else scale * is_shared, None
    if hierarchy.has_task_specific_effects:
        specific = _sample_task_specific(hierarchy, known)
        scale = jnp.where(specific.is_shared, scale, specific.scale)
        is_shared = specific.is_shared & (True if is_shared is None else is_shared)
    numpyro.deterministic("scale", scale)
    numpyro.deterministic("task_covariance", covariance)
    numpyro.deterministic("task_correlation", correlation_of(covariance))
    roots = []
    for groups, (_, size) in zip(layout.buckets, layout.shapes, strict=True):
        root = cholesky(group_covariances[size]) if size in group_covariances else jnp.eye(size)
        roots.append(root / jnp.sqrt(gamma[groups])[:, None, None])
    background = _sample_background(hierarchy) if hierarchy.has_background else None
    return WeightPrior(
        tuple(roots), loadings, residual_root, covariance, specific, is_shared, background
    )


def _sample_relative_loadings(hierarchy: Hierarchy) -> Array:
    """Λ, P×r, whose column k is N(0, I/a_k) for a gamma a_k.

    With a_k integrated out, which spares NUTS a funnel, the column is a multivariate Student-t.
    """
    if not hierarchy.n_noise_factors:
        return jnp.zeros((hierarchy.n_tasks, 0))
    root = np.sqrt(FACTOR_RATE / FACTOR_SHAPE) * jnp.eye(hierarchy.n_tasks)
    column = dist.MultivariateStudentT(2 * FACTOR_SHAPE, jnp.zeros(len(root)), root)
    return _sample("noise_loadings_base", column.expand((hierarchy.n_noise_factors,)).to_event()).T


def _sample_noise_parts(hierarchy: Hierarchy) -> tuple[Array, Array]:
    """L = √d·Λ and d, of a learnt Ψ = LLᵀ + diag(d).

    Its diagonal is σ², or 1 for a label. A count has d = 1, which its likelihood does not use.
    """
    likelihoods, variance = hierarchy.likelihoods, jnp.ones(())
    if hierarchy.learns_noise:
        shape = () if hierarchy.noise == "shared" else (hierarchy.n_tasks,)
        log_normal = dist.LogNormal(NOISE_PRIOR.centre, NOISE_PRIOR.std)
        variance = jnp.asarray(_sample("noise_variance", log_normal.expand(shape).to_event()))
    relative = _sample_relative_loadings(hierarchy)
    own = jnp.where(likelihoods.has_noise, variance, 1.0) / (1 + (relative**2).sum(1))
    own = jnp.where(likelihoods.has_varying_curvature, 1.0, own)
    return jnp.sqrt(own)[:, None] * relative, own


def _noise_root(loadings: Array, own: Array) -> Array:
    if not loadings.size:
        return jnp.diag(jnp.sqrt(own))
    return jnp.linalg.cholesky(loadings @ loadings.T + jnp.diag(own))


def sample_noise(hierarchy: Hierarchy) -> Array:
    """The Cholesky factor of Ψ, P×P."""
    if hierarchy.noise_covariance is not None:
        return jnp.linalg.cholesky(hierarchy.noise_covariance)
    return _noise_root(*_sample_noise_parts(hierarchy))


def _has_row_factors(hierarchy: Hierarchy) -> bool:
    """Between Gaussian tasks they are integrated out."""
    is_other, fixed = ~hierarchy.likelihoods.is_conjugate, hierarchy.noise_covariance
    if hierarchy.noise != "correlated" or not is_other.any():
        return False
    return hierarchy.n_tasks > 1 if fixed is None else bool((linked_tasks(fixed) & is_other).any())


def sample_intercepts(name: str, shape: tuple[int, ...]) -> Array:
    return _sample(name, dist.Normal(0.0, INTERCEPT_VARIANCE**0.5).expand(shape).to_event())


def _sample_layer(
    names: tuple[str, str], prior: WeightPrior, roots: Blocks, layout: Layout, order: np.ndarray
) -> Array:
    """Z_i ~ MN(0, I, LLᵀ) and then W_i ~ MN(V Z_i, τC, LLᵀ), for these names and roots L."""
    rank = prior.loadings.shape[1]
    latent: Array = jnp.zeros((rank, len(layout.order)))
    if rank:
        site = grouped_normal(latent, jnp.eye(rank), roots, layout.shrunk_order)
        latent = _sample(names[0], site)[:, layout.shrunk_order]
    location = prior.loadings @ latent
    return _sample(names[1], grouped_normal(location, prior.residual_root, roots, order))


def shared_site(hierarchy: Hierarchy) -> str:
    """That of the weights under the paper's prior. If W is more than those, it is deterministic."""
    is_more = hierarchy.has_point_mass or hierarchy.has_background
    return "W_shared" if is_more or hierarchy.has_task_specific_effects else "W"


def sample_coefficients(hierarchy: Hierarchy, noise_root: Array) -> Array:
    """Everything above them, and then the weights, in model order."""
    prior, layout = sample_weight_prior(hierarchy, noise_root), hierarchy.layout
    name = shared_site(hierarchy)
    weights = _sample_layer(("Z", name), prior, prior.roots, layout, layout.column_order)
    if prior.is_shared is not None:
        weights = weights * jnp.append(prior.is_shared, True)[layout.group_of_column]
    if prior.task_specific is not None:
        weights = jnp.asarray(weights).at[:, layout.order].add(prior.task_specific.weights)
    if (roots := prior.background_roots) is not None:
        dense = _sample_layer(("Z_background", "B"), prior, roots, layout, layout.shrunk_order)
        weights = jnp.asarray(weights).at[:, np.sort(layout.order)].add(dense)
    return weights if name == "W" else jnp.asarray(numpyro.deterministic("W", weights))


def _cells(
    hierarchy: Hierarchy, f: Array, noise_std: Array, parameters: Array
) -> dist.Distribution:
    """The distribution of each cell of Y, N×P, when the noise is independent."""
    gathered = hierarchy.likelihoods.gathered(parameters)
    parts = [
        likelihood.distribution(f[:, tasks], noise_std[tasks]) for likelihood, tasks in gathered
    ]
    return parts[0] if len(parts) == 1 else SideBySide(parts, [tasks for _, tasks in gathered])


def _rows(
    hierarchy: Hierarchy, f: Array, is_observed: Array | None, noise_root: Array, parameters: Array
) -> dist.Distribution:
    """``is_observed`` is None when every cell is."""
    is_gaussian = hierarchy.likelihoods.is_conjugate
    is_log = np.array([isinstance(own, LogNormal) for own in hierarchy.likelihoods.of_task])
    if hierarchy.noise == "correlated" and is_observed is None and (is_gaussian & ~is_log).all():
        return dist.MultivariateNormal(f, scale_tril=noise_root)
    cells = _cells(hierarchy, f, jnp.diag(noise_root), parameters)
    if hierarchy.noise != "correlated":
        return (cells if is_observed is None else cells.mask(is_observed)).to_event(1)
    is_observed = jnp.ones(f.shape, bool) if is_observed is None else is_observed
    return CorrelatedRows(
        cells, f, noise_root, is_observed, jnp.asarray(is_gaussian), jnp.asarray(is_log)
    )


def as_arrays(
    X: ArrayLike, Y: ArrayLike | None, n_tasks: int | None
) -> tuple[Array, Array | None, int]:
    """X, Y and P, with their shapes checked."""
    X = jnp.asarray(X, dtype=float)
    if X.ndim != 2:
        raise ValueError(f"X must be N×D; got shape {X.shape}.")
    if Y is None:
        if n_tasks is None:
            raise ValueError("Give Y to condition on, or n_tasks to simulate.")
        return X, None, n_tasks
    Y = jnp.asarray(Y, dtype=float)
    Y = Y[:, None] if Y.ndim == 1 else Y
    if Y.ndim != 2 or len(Y) != len(X) or n_tasks not in (None, Y.shape[1]):
        raise ValueError(f"Y must be {len(X)}×{n_tasks or 'P'} to match X; got shape {Y.shape}.")
    return X, Y, Y.shape[1]


def program_likelihoods(likelihoods: Sequence[Likelihood], Y: Array | None) -> TaskLikelihoods:
    """With the levels that Y shows. Its values are checked, unless they are traced."""
    if any(likelihood._reads == "classes" for likelihood in likelihoods):
        raise ValueError('The program takes classes as a "probit" column each.')
    settled = list(likelihoods)
    for p, column in enumerate(() if Y is None or is_traced(Y) else np.asarray(Y, float).T):
        rows, likelihood = np.flatnonzero(~np.isnan(column)), likelihoods[p]
        if likelihood._reads == "ordinal" and getattr(likelihood, "levels", None) is None:
            settled[p] = likelihood = likelihood._with_levels(
                tuple(np.unique(column[rows]).tolist())
            )
        if len(bad := rows[~likelihood._allows(column[rows])]):
            raise ValueError(
                f"Column {p} of Y holds {column[bad[0]]:g} in row {bad[0]}, but {likelihood!r} "
                f"needs {likelihood._needs}."
            )
    return TaskLikelihoods(tuple(settled))


def with_background_weights(
    hierarchy: Hierarchy, X: Array, sample_weight: ArrayLike | None
) -> Hierarchy:
    layout = hierarchy.layout
    counts = jnp.ones(len(X)) * jnp.asarray(1.0 if sample_weight is None else sample_weight)
    rows: Array = (X - counts @ X / counts.sum())[:, layout.order] * jnp.sqrt(counts)[:, None]
    if hierarchy.known_roots is not None:
        rows = times_blocks(rows, hierarchy.known_roots)
    is_tall, sizes = len(rows) > rows.shape[1], layout.sizes[layout.group_order]
    weights = background_weights(rows.T @ rows if is_tall else rows, is_tall, sizes, counts.sum())
    return dataclasses.replace(hierarchy, background_weights=weights)


def _copies(hierarchy: Hierarchy, sample_weight: Any, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    if not can_share_noise(hierarchy.likelihoods, sample_weight):
        raise ValueError(
            "With correlated noise among targets that are not all Gaussian, sample_weight must be "
            'known before the program is traced. Declare noise="per_task", or use fit_ep.'
        )
    return split_weights(np.broadcast_to(np.asarray(sample_weight, float), n_rows))


def sample_targets(
    hierarchy: Hierarchy,
    X: Array,
    Y: Array | None,
    sample_weight: ArrayLike | None,
    subsample_size: int | None = None,
    offsets: Array | None = None,
) -> Array:
    """Sample the hierarchy from the top down."""
    may_have_missing = Y is not None and (is_traced(Y) or bool(np.isnan(Y).any()))
    if not (has_factors := _has_row_factors(hierarchy)):
        noise_root = sample_noise(hierarchy)
    elif (fixed := hierarchy.noise_covariance) is None:
        loadings, own = _sample_noise_parts(hierarchy)
    else:
        own = np.diag(fixed) - ((loadings := loadings_of(fixed)) ** 2).sum(1)
    if has_factors:
        noise_root = _noise_root(loadings, own)
        if Y is not None and sample_weight is not None:
            copies, sample_weight = _copies(hierarchy, sample_weight, len(X))
            X, Y = X[copies], Y[copies]
            offsets = None if offsets is None else offsets[copies]
    parameters = sample_parameters(hierarchy.likelihoods)
    weights = sample_coefficients(hierarchy, noise_root)
    intercepts = sample_intercepts("mu", (hierarchy.n_tasks,))
    with numpyro.plate("row", len(X), subsample_size):
        f = numpyro.subsample(jnp.asarray(X), event_dim=1) @ weights.T + intercepts
        f = f if offsets is None else f + numpyro.subsample(jnp.asarray(offsets), event_dim=1)
        Y = None if Y is None else jnp.asarray(numpyro.subsample(jnp.asarray(Y), event_dim=1))
        sample_weights: Any = 1.0
        if sample_weight is not None:
            sample_weights = numpyro.subsample(jnp.asarray(sample_weight, dtype=float), event_dim=0)
        is_observed = ~jnp.isnan(Y) if Y is not None and may_have_missing else None
        observed = None if Y is None else jnp.nan_to_num(Y)
        if has_factors:
            factor_prior = dist.Normal().expand(loadings.shape[1:]).to_event(1)
            with numpyro.handlers.scale(scale=sample_weights):
                factors = _sample("noise_factors", factor_prior)
            cells = _cells(hierarchy, f + factors @ loadings.T, jnp.sqrt(own), parameters)
            rows = (cells if is_observed is None else cells.mask(is_observed)).to_event(1)
        else:
            rows = _rows(hierarchy, f, is_observed, noise_root, parameters)
        with numpyro.handlers.scale(scale=sample_weights):
            return jnp.asarray(numpyro.sample("Y", rows, obs=observed))
