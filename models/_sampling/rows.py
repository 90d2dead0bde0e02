"""This module gives the distribution of the rows of Y.

Here ``predictor`` is the linear predictor, N×P. ``is_observed`` is N×P too, or None if no value is
missing. ``parameters`` is the table of the likelihoods' parameters, from ``sample_parameters``.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from .._arrays import Array
from .._hierarchy import (
    Hierarchy,
)
from .._numpyro.sites import CorrelatedRows, SideBySide
from ..likelihoods import LogNormal
from .noise import FactorNoise
from .statements import sample_site


def distribution_of_rows(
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


def sample_factors_of_rows(
    hierarchy: Hierarchy,
    predictor: Array,
    is_observed: Array | None,
    noise: FactorNoise,
    parameters: Array,
) -> dist.Distribution:
    """Sample each row's latent factors z_n ~ N(0, I), and return its distribution given them.

    The shared noise L z_n is added to the predictor. The tasks are then independent, with the
    noise variances d, so each can have any likelihood.
    """
    n_factors = noise.loadings.shape[1]
    factors = sample_site("noise_factors", dist.Normal().expand((n_factors,)).to_event(1))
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
