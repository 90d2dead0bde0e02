"""This module samples the covariances that a user has declared in code."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from .._arrays import Array
from .._constants import TAU_PRIOR
from .._covariance_priors import Covariance
from .._declared_covariances import (
    LearntCovariance,
    is_distribution,
    is_of_correlations,
    is_of_roots,
    matrix_of,
    with_jitter,
)
from .._hierarchy import Hierarchy
from .statements import sample_hyperparameters, sample_site


def _sample_matrices(learnt: LearntCovariance) -> dict[int, Array]:
    """Sample a declaration. Return its matrices by size, (matrices of that size, size, size)."""
    declaration = learnt.declaration
    sizes, counts = (values.tolist() for values in np.unique(learnt.sizes, return_counts=True))
    if isinstance(declaration, Covariance):
        filled = sample_hyperparameters(declaration, hyperpriors={}, site_names=learnt.site_names)
        return {
            size: jnp.broadcast_to(with_jitter(matrix_of(filled, size)), (count, size, size))
            for size, count in zip(sizes, counts, strict=True)
        }
    draws = sample_site(f"{learnt.field}_base", declaration.expand(counts).to_event(1))
    return {sizes[0]: draws @ draws.mT if is_of_roots(declaration) else draws}


def sample_tau(hierarchy: Hierarchy) -> Any:
    """Sample τ, unless it is fixed or the size of Σ is held."""
    tau = 1.0 if hierarchy.holds_scale else hierarchy.fixed_tau
    if tau is None:
        return sample_site("tau", dist.LogNormal(TAU_PRIOR.centre, TAU_PRIOR.std))
    return tau


def sample_learnt_task_covariance(hierarchy: Hierarchy) -> Array:
    """Sample the declared Σ of all the tasks. A correlation matrix is multiplied by τ."""
    learnt = hierarchy.learnt_task_covariance
    assert learnt is not None
    (matrices,) = _sample_matrices(learnt).values()
    scale = sample_tau(hierarchy) if is_of_correlations(learnt.declaration) else 1.0
    return scale * matrices[0]


def sample_declared_group_covariances(hierarchy: Hierarchy) -> dict[int, Array]:
    """Give every Ω_i that is known or declared, with I for the other groups of the same size.

    The result is a dict from the size to the matrices, (groups, size, size).
    """
    layout = hierarchy.layout
    covariances = {root.shape[1]: root @ root.mT for root in hierarchy.known_roots or ()}
    for learnt in hierarchy.learnt_group_covariances:
        for size, matrices in _sample_matrices(learnt).items():
            groups_of_size = np.flatnonzero(layout.sizes == size)
            identities = np.tile(np.eye(size), (len(groups_of_size), 1, 1))
            places = np.searchsorted(groups_of_size, learnt.indices[learnt.sizes == size])
            covariances[size] = (
                jnp.asarray(covariances.get(size, identities)).at[places].set(matrices)
            )

    sizes_with_distribution = {
        int(learnt.sizes[0])
        for learnt in hierarchy.learnt_group_covariances
        if is_distribution(learnt.declaration)
    }
    for size in sorted(sizes_with_distribution):
        numpyro.deterministic(f"Omega_{size}", covariances[size])
    return covariances
