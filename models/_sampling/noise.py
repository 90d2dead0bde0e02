"""This module samples the noise covariance Ψ."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from .._arrays import Array
from .._constants import (
    FACTOR_RATE,
    FACTOR_SHAPE,
    NOISE_PRIOR,
)
from .._hierarchy import (
    Hierarchy,
    can_share_noise,
    has_correlated_noise,
    loadings_of,
    split_weights,
)
from .statements import sample_site


class FactorNoise(NamedTuple):
    """This is the noise covariance in the form of a factor analysis, Ψ = LLᵀ + diag(d)."""

    loadings: Array  # L, P×factors; independent noise has no factors
    unique_variances: Array  # d, the variance that each task shares with no other task, (P,)

    def root(self) -> Array:
        """Return the Cholesky factor of Ψ."""
        if not self.loadings.size:
            return jnp.diag(jnp.sqrt(self.unique_variances))
        covariance = self.loadings @ self.loadings.T + jnp.diag(self.unique_variances)
        return jnp.linalg.cholesky(covariance)


def needs_row_factors(hierarchy: Hierarchy) -> bool:
    """Tell whether the latent factors of the noise must be sampled for each row.

    They must if a task that is not Gaussian shares its noise. Between Gaussian tasks they are
    integrated out, which leaves a multivariate normal.
    """
    likelihoods = hierarchy.likelihoods
    is_non_gaussian = ~likelihoods.is_conjugate & likelihoods.can_share_noise
    if hierarchy.noise != "correlated" or not is_non_gaussian.any():
        return False
    if hierarchy.noise_covariance is None:
        return True
    return bool((has_correlated_noise(hierarchy.noise_covariance) & is_non_gaussian).any())


def sample_noise(hierarchy: Hierarchy) -> Array:
    """Sample Ψ unless it is fixed, and return its Cholesky factor, P×P."""
    if hierarchy.noise_covariance is not None:
        return jnp.linalg.cholesky(hierarchy.noise_covariance)
    return sample_factor_noise(hierarchy).root()


def sample_factor_noise(hierarchy: Hierarchy) -> FactorNoise:
    """Sample Ψ = LLᵀ + diag(d), or put a fixed Ψ into that form.

    Task p has the total variance σ_p², which is 1 for a label. Its relative loadings Λ_p divide
    that into a unique and a shared part:

        d_p = σ_p² / (1 + ‖Λ_p‖²),    L_p = √d_p Λ_p

    A count has no noise variance. It gets d_p = 1, which its likelihood ignores, so L_p = Λ_p.
    """
    if hierarchy.noise_covariance is not None:
        loadings = loadings_of(hierarchy.noise_covariance)
        return FactorNoise(loadings, np.diag(hierarchy.noise_covariance) - (loadings**2).sum(1))

    noise_variance: Array = jnp.ones(())
    if hierarchy.learns_noise:
        shape = () if hierarchy.noise == "shared" else (hierarchy.n_tasks,)
        noise_variance = _sample_noise_variance(hierarchy, shape)
    relative_loadings = _sample_relative_loadings(hierarchy)

    likelihoods = hierarchy.likelihoods
    total_variances = jnp.where(likelihoods.has_noise, noise_variance, 1.0)
    unique_variances = total_variances / (1 + (relative_loadings**2).sum(1))
    unique_variances = jnp.where(likelihoods.has_unbounded_information, 1.0, unique_variances)
    return FactorNoise(jnp.sqrt(unique_variances)[:, None] * relative_loadings, unique_variances)


def _sample_noise_variance(hierarchy: Hierarchy, shape: tuple[int, ...]) -> Array:
    """Sample σ², from its log-normal prior or from the user's prior of σ."""
    if hierarchy.noise_prior is None:
        variance_prior = dist.LogNormal(NOISE_PRIOR.centre, NOISE_PRIOR.std)
        return sample_site("noise_variance", variance_prior.expand(shape).to_event())
    std = sample_site("noise_std_base", hierarchy.noise_prior.expand(shape).to_event())
    return jnp.asarray(numpyro.deterministic("noise_variance", std**2))


def _sample_relative_loadings(hierarchy: Hierarchy) -> Array:
    """Sample Λ, P×factors, whose column k is N(0, I/a_k) with a gamma prior on the precision a_k.

    Integrating a_k out spares NUTS a funnel, and makes each column a multivariate Student-t. The
    site leaves out the classes, whose rows of Λ are zero.
    """
    sharing_tasks = np.flatnonzero(hierarchy.likelihoods.can_share_noise)
    n_sharing = len(sharing_tasks)
    n_factors = hierarchy.n_noise_factors if n_sharing else 0
    relative_loadings = jnp.zeros((hierarchy.n_tasks, n_factors))
    if not n_factors:
        return relative_loadings
    scale_root = np.sqrt(FACTOR_RATE / FACTOR_SHAPE) * jnp.eye(n_sharing)
    column_prior = dist.MultivariateStudentT(2 * FACTOR_SHAPE, jnp.zeros(n_sharing), scale_root)
    columns = sample_site("noise_loadings_base", column_prior.expand((n_factors,)).to_event())
    return relative_loadings.at[sharing_tasks].set(columns.T)


def copies_of_rows(
    hierarchy: Hierarchy, sample_weight: Any, n_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Split weighted rows into copies, and return each copy's row and its weight."""
    if not can_share_noise(hierarchy.likelihoods, sample_weight):
        raise ValueError(
            "With correlated noise among targets that are not all Gaussian, sample_weight must be "
            'known before the program is traced. Declare noise="per_task", or use fit_ep.'
        )
    return split_weights(np.broadcast_to(np.asarray(sample_weight, float), n_rows))
