"""This module turns the factors of the ``"groups"`` guide into a NumPyro guide.

The guide has the sites of the model, and the groups' likelihood messages are among its parameters.
q(γ_i) is the prior times the Bayes factor of the group's message, with no grid of variances.

The fit saw a known Ω_i = LLᵀ as I, so the model's weights are the fit's weights times Lᵀ.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from ...models._arrays import Array, Blocks, inverse, times_blocks, transpose
from ...models._hierarchy import Hierarchy, inclusion, precision
from ...models._layout import Layout, in_model_order, scaled_roots
from ...models._numpyro.sites import grouped_normal
from ...models._program import shared_site
from ..conditionals.bayes_factors import log_bayes_factor
from ..numerics.grid import StatementGuide
from ..numerics.quadrature import log_density_of, zoom
from .groups import GroupFactors, LikelihoodMessages, side_by_side
from .guide import MIN_POSITIVE_PARAMETER, covariance_sites, parameter, unshrunk_parameters
from .guide_distributions import GroupwiseNormal, KroneckerNormal, PiecewiseLogLinear
from .statement_draws import sample_statement_sites
from .weights import GaussianWeights

# The nodes of q(γ) are searched for within this distance of zero, on γ's unconstrained scale.
_NODE_SEARCH_REACH = 60.0

# They cover the range in which its log density is within this of the peak.
_NODE_LOG_DENSITY_DROP = 25.0

# The peak of q(γ) narrows with the square root of the number of weights in a group. So there are
# this many nodes for each unit of that root, within the two limits that follow.
_NODES_PER_ROOT_OF_WEIGHTS = 150
_MIN_NODES = 256
_MAX_NODES = 4096

# A group that is certain to be included gets these log odds, as infinite ones would give NaN.
_MAX_INCLUSION_LOG_ODDS = 1e3


def _sample_covariances(q: GroupFactors, hierarchy: Hierarchy) -> None:
    """Sample the sites Ω and V. Under a penalty, Ω_i is a point estimate."""
    sites = covariance_sites(q.group_covariances, q.loadings, q.residual / q.tau)
    for name, site in sites.items():
        numpyro.sample(name, site)
    for root in q.roots:
        size = root.shape[1]
        if hierarchy.group_penalty and size > 1:
            numpyro.sample(f"Omega_{size}", dist.Delta(jnp.asarray(root @ root.mT), event_dim=3))


def _trainable_messages(messages: LikelihoodMessages) -> LikelihoodMessages:
    """Declare a batch's likelihood messages as parameters: each c, and each z-score h/√c."""
    name = f"W_{messages.basis.shape[-1]}"
    root_precision = np.sqrt(messages.precision + MIN_POSITIVE_PARAMETER)
    z_scores = parameter(f"{name}_z_scores", messages.linear / root_precision)
    return messages._replace(
        precision=parameter(f"{name}_precision", root_precision**2, is_positive=True),
        linear=root_precision * z_scores,
    )


def _log_bayes_factors(
    layout: Layout, batches: list[LikelihoodMessages], variances: Array
) -> Array:
    """Give each group's ln BF at these prior variances. Both are (nodes, Q), in model order."""
    by_batch = []
    for messages, groups in zip(batches, layout.groups_by_size, strict=True):
        v = variances[..., groups][..., None, None]
        by_batch.append(log_bayes_factor(messages.linear, messages.precision, v).sum((-2, -1)))
    return in_model_order(jnp.hstack(by_batch), layout.group_order)


def _sample_gamma(
    q: GroupFactors, hierarchy: Hierarchy, batches: list[LikelihoodMessages]
) -> tuple[Array, Array]:
    """Sample γ and the indicators of inclusion, which are 0 or 1. Both are in model order."""
    layout = hierarchy.layout
    n_groups = len(layout.sizes)
    prior = precision(hierarchy.prior, hierarchy.groups)
    max_weights_in_group = hierarchy.n_tasks * layout.sizes.max()
    n_nodes = int(_NODES_PER_ROOT_OF_WEIGHTS * np.sqrt(max_weights_in_group))
    n_nodes = min(max(n_nodes, _MIN_NODES), _MAX_NODES)

    def conditional_posterior(included: Array) -> PiecewiseLogLinear:
        """Give p(γ) BF(γ)^included, on the unconstrained scale u of γ."""

        def log_density(u: Array) -> Array:
            log_gamma, log_prior = log_density_of(prior, u)
            variances = q.size * jnp.exp(-log_gamma)
            return log_prior + included * _log_bayes_factors(layout, batches, variances)

        centre = jnp.zeros(n_groups)
        nodes = zoom(log_density, centre, _NODE_SEARCH_REACH, n_nodes, _NODE_LOG_DENSITY_DROP)
        return PiecewiseLogLinear(nodes, log_density(nodes))

    included: Any = jnp.ones(n_groups)
    if hierarchy.has_point_mass:
        prior_probability = inclusion(hierarchy.prior, hierarchy.groups)
        prior_log_odds = jnp.log(prior_probability) - jnp.log1p(-prior_probability)
        log_odds = prior_log_odds + conditional_posterior(included).log_mass()
        q_included = dist.Bernoulli(logits=log_odds.clip(max=_MAX_INCLUSION_LOG_ODDS))
        included = numpyro.sample("included", q_included.to_event(1))

    to_gamma = dist.biject_to(prior.support)
    q_gamma = dist.TransformedDistribution(conditional_posterior(included), to_gamma)
    return jnp.asarray(numpyro.sample("gamma", q_gamma.to_event(1))), included


def _coordinate_moments(
    layout: Layout, batches: list[LikelihoodMessages], variances: Any, included: Any
) -> tuple[Array, Array]:
    """Give the means and standard deviations, P×D, of all groups' coordinates given their v.

    The data say nothing about the weights of a group that is not included, so its message is raised
    to the power 0 and its coordinates keep their prior.
    """
    means = []
    posterior_variances = []
    for messages, groups in zip(batches, layout.groups_by_size, strict=True):
        power = included[groups, None, None]
        s = messages._replace(precision=power * messages.precision).posterior_variances(
            variances[groups]
        )
        means.append(power * messages.linear * s)
        posterior_variances.append(s)
    return side_by_side(means), side_by_side(posterior_variances) ** 0.5


def _sample_latent(
    name: str, q: GroupFactors, layout: Layout, weights: Array, roots: Blocks
) -> None:
    """Sample a site of Z given its weights, in solver order, unless V has the rank 0.

    ``roots`` are those of the prior covariance between the features.
    """
    latent_covariance, gain = q.latent_given_weights()
    if len(latent_covariance):
        row_root = np.linalg.cholesky(latent_covariance)
        numpyro.sample(name, grouped_normal(gain @ weights, row_root, roots, layout.shrunk_order))


def _sample_background(
    q: GroupFactors, layout: Layout, known_roots: Blocks, sparse_part: Array
) -> None:
    """Sample the background B given the sparse part of the weights, and then B's latent Z."""
    assert q.background is not None
    response = parameter("B_response", q.background.response)
    inverse_roots = tuple(map(inverse, known_roots))
    internal_sparse_part: Any = times_blocks(sparse_part, transpose(inverse_roots))
    internal_mean = q.background._replace(response=response).mean(q.tasks, internal_sparse_part)

    variances = q.background.feature_variances
    covariance = q.background.covariance(q.tasks, layout)
    site = KroneckerNormal(
        location=times_blocks(internal_mean, transpose(known_roots)),
        factored=covariance._replace(roots=scaled_roots(layout, variances, known_roots)),
        covariate_std=jnp.ones((len(internal_mean), 0)),
        order=layout.shrunk_order,
    )
    background = jnp.asarray(numpyro.sample("B", site))[:, layout.shrunk_order]
    latent_roots = scaled_roots(layout, variances / q.size, known_roots)
    _sample_latent("Z_background", q, layout, background, latent_roots)


def make_group_guide(
    weights: GaussianWeights,
    q: GroupFactors,
    hierarchy: Hierarchy,
    statement_guide: StatementGuide | None,
) -> Callable[..., None]:
    """Make the guide q(V) q(μ) q(B | all else) Π_i q(Ω_i) q(γ_i, W_i, Z_i)."""
    if q.task_specific is not None:
        raise AttributeError(
            "There is no NumPyro guide for task-specific effects, as q fits them by a mean field "
            "that has no parameters to train. To get a guide, fit with task_specific=False."
        )
    if hierarchy.noise == "correlated" and not hierarchy.likelihoods.is_conjugate.all():
        raise AttributeError(
            "There is no NumPyro guide where targets that are not Gaussian share noise, as a fit "
            'does not keep the latent factors of its rows. To get one, fit with noise="per_task".'
        )
    layout = hierarchy.layout
    known_roots = hierarchy.known_roots or scaled_roots(layout, np.ones(len(layout.order)))
    noise = np.asarray(q.tasks.backward @ q.tasks.backward.T)

    def guide(*args: object, **kwargs: object) -> None:
        """Sample every site of the model from q. The model's arguments are taken and ignored."""
        _sample_covariances(q, hierarchy)
        batches = [_trainable_messages(messages) for messages in q.messages]
        if statement_guide is None:
            gamma, included = _sample_gamma(q, hierarchy, batches)
        else:
            gamma = sample_statement_sites(statement_guide, hierarchy)
            included = jnp.ones(len(gamma))

        z_mean, z_std = _coordinate_moments(layout, batches, q.size / gamma, included)
        unshrunk_mean, unshrunk_std = unshrunk_parameters(weights, noise)
        bases = tuple(
            known[:, None] @ messages.basis
            for known, messages in zip(known_roots, batches, strict=True)
        )
        q_weights = GroupwiseNormal(
            location=jnp.hstack([z_mean, unshrunk_mean[:, :-1]]),
            std=jnp.hstack([z_std, unshrunk_std[:, :-1]]),
            bases=bases,
            task_basis=q.tasks.backward,
            order=layout.column_order,
        )
        shrunk = jnp.asarray(numpyro.sample(shared_site(hierarchy), q_weights))[:, layout.order]

        latent_roots = tuple(
            known @ root / jnp.sqrt(gamma[groups, None, None])
            for known, root, groups in zip(known_roots, q.roots, layout.groups_by_size, strict=True)
        )
        _sample_latent("Z", q, layout, shrunk, latent_roots)
        if q.background is not None:
            sparse_part = shrunk * included[layout.group_of_column[layout.order]]
            _sample_background(q, layout, known_roots, sparse_part)
        numpyro.sample("mu", dist.Normal(unshrunk_mean[:, -1], unshrunk_std[:, -1]).to_event(1))

    return guide
