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
- Σ and each Ω_i can be fixed, have a graphical lasso prior, or be declared in code.
- The noise's standard deviations and μ can have any prior.
- A group can be exactly zero, or act on only some of the tasks.
- W can have a dense background B added to it.
- Each task can have its own likelihood.

Start reading at ``sample_targets``, which is the whole program. The package ``_sampling`` holds its
longer steps. A *root* of a matrix is always its lower Cholesky factor, and ``_layout.py`` defines
model order and solver order.

The names of the sites are public, and their order fixes what a random seed gives. A name that ends
in ``_free`` or ``_base`` marks an auxiliary site, which results do not show.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from ._arrays import Array, Blocks
from ._constants import (
    INTERCEPT_VARIANCE,
)
from ._hierarchy import (
    Hierarchy,
)
from ._hyperparameters import Hyperprior, is_traced
from ._layout import Layout
from ._likelihoods.tasks import TaskLikelihoods
from ._numpyro.sites import grouped_normal
from ._sampling.noise import copies_of_rows, needs_row_factors, sample_factor_noise, sample_noise
from ._sampling.non_centred import non_centred_sites
from ._sampling.plates import for_each_member_of_plates
from ._sampling.rows import distribution_of_rows, sample_factors_of_rows
from ._sampling.statements import sample_on_free_scale, sample_site
from ._sampling.weight_prior import WeightPrior, sample_weight_prior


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
    if needs_row_factors(hierarchy):
        factor_noise = sample_factor_noise(hierarchy)
        noise_root = factor_noise.root()
    else:
        noise_root = sample_noise(hierarchy)

    # A row that counts twice stands for two rows, and each needs its own latent factors.
    if factor_noise is not None and Y is not None and sample_weight is not None:
        row_of_copy, sample_weight = copies_of_rows(hierarchy, sample_weight, len(X))
        X = X[row_of_copy]
        Y = Y[row_of_copy]
        offsets = None if offsets is None else offsets[row_of_copy]

    # 2. The likelihoods can have parameters, such as a dispersion.
    likelihood_parameters = sample_parameters(hierarchy.likelihoods)

    # 3 and 4. The weights W follow γ, Ω and V, which set their prior. Then come the intercepts μ.
    weights = sample_coefficients(hierarchy, noise_root)
    intercepts = sample_intercepts(hierarchy)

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
                row_distribution = distribution_of_rows(
                    hierarchy, predictor, is_observed, noise_root, likelihood_parameters
                )
            else:
                row_distribution = sample_factors_of_rows(
                    hierarchy, predictor, is_observed, factor_noise, likelihood_parameters
                )
            return jnp.asarray(numpyro.sample("Y", row_distribution, obs=filled_targets))


def _subsample_rows(matrix: Array) -> Array:
    """Return the rows of a matrix that the enclosing plate uses in this run."""
    return jnp.asarray(numpyro.subsample(jnp.asarray(matrix), event_dim=1))


def sample_parameters(likelihoods: TaskLikelihoods) -> Array:
    """Sample the parameters that the likelihoods learn, such as a dispersion or thresholds.

    Return them on their free scales, as a table with a column for each task, (parameters, P). Each
    is also recorded on its natural scale, as a site with an entry for each task that has it.
    """
    hyperpriors = likelihoods.hyperprior
    table = jnp.asarray(hyperpriors.centre)
    for name, entries in likelihoods.entries_by_name().items():
        hyperprior = Hyperprior(*(field[entries] for field in hyperpriors))
        table = table.at[entries].set(sample_on_free_scale(f"likelihood_{name}", hyperprior))
    for site, values in likelihoods.as_sites(table).items():
        numpyro.deterministic(site, values)
    return table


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


def sample_weights_alone(hierarchy: Hierarchy) -> Array:
    """Sample W in non-centred form, for a user's own program, which can have plates around it."""

    def sample_once() -> Array:
        with numpyro.handlers.reparam(config=non_centred_sites(shared_site(hierarchy))):
            return sample_coefficients(hierarchy, noise_root=np.eye(hierarchy.n_tasks))

    return for_each_member_of_plates(sample_once)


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
        latent = sample_site(latent_name, latent_prior)[:, layout.shrunk_order]  # to solver order
    mean = prior.loadings @ latent
    return sample_site(weights_name, grouped_normal(mean, prior.residual_root, roots, column_order))


def sample_unshrunk(name: str, shape: tuple[int, ...]) -> Array:
    """Sample coefficients that are not shrunk, from their wide normal prior."""
    return sample_site(name, dist.Normal(0.0, INTERCEPT_VARIANCE**0.5).expand(shape).to_event())


def sample_intercepts(hierarchy: Hierarchy) -> Array:
    """Sample μ, (P,), from the user's prior if there is one."""
    shape = (hierarchy.n_tasks,)
    if hierarchy.intercept_prior is None:
        return sample_unshrunk("mu", shape)
    return sample_site("mu", hierarchy.intercept_prior.expand(shape).to_event())
