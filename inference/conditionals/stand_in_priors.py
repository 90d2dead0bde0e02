"""This module finds conjugate priors that stand in for a user's priors of the noise and of μ.

EP and VI have closed forms only for a normal prior of μ_p, and for a prior of σ_p² that amounts to
some imaginary observations. After a fit, that stand-in is divided out of the posterior, and the
user's prior takes its place. The next stand-in gives the posterior the moments of the result.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import distributions
from scipy.special import softmax

from ...models._arrays import Array
from ...models._constants import INTERCEPT_VARIANCE
from ..data.regression import Intercepts, NoisePrior
from ..numerics.backend import JAX
from ..numerics.quadrature import zoom

# A posterior is integrated over this many nodes...
_N_NODES = 1001
# ...which are sought this far to each side of zero, on the unconstrained scale...
_REACH = 60.0
# ...and cover the range in which its log density is within this of the peak.
_LOG_DROP = 25.0
# A difference of two precisions or of two sums of squares is floored here, despite any rounding.
_TINY = 1e-12


def _log_likelihood_of_intercept(mu: Array, h: Array, c: Array) -> Array:
    return -c * (mu - h / c) ** 2 / 2


def _log_likelihood_of_std(std: Array, squares: Array, counts: Array) -> Array:
    return -counts * jnp.log(std) - squares / std**2 / 2


def _log_posterior_on_nodes(
    prior: Any, log_likelihood: Callable[..., Array], statistics: tuple[Array, Array]
) -> tuple[Array, Array]:
    constrain = distributions.biject_to(prior.support)

    def log_density(u: Array) -> Array:
        value = constrain(u)
        log_prior = prior.log_prob(value) + constrain.log_abs_det_jacobian(u, value)
        return jnp.nan_to_num(log_prior + log_likelihood(value, *statistics), nan=-jnp.inf)

    u = zoom(log_density, jnp.zeros(len(statistics[0])), _REACH, _N_NODES, _LOG_DROP)
    return jnp.asarray(constrain(u)), log_density(u)


def _posterior_on_nodes(
    prior: Any, log_likelihood: Callable[..., Array], *statistics: Array
) -> tuple[np.ndarray, np.ndarray]:
    """Give the nodes and the masses, (nodes, values), of values that each have this prior."""
    compiled: Any = JAX.compile(_log_posterior_on_nodes, "log_likelihood", is_brief=True)
    nodes, log_densities = map(np.asarray, compiled(prior, log_likelihood, statistics))
    return nodes, softmax(log_densities, axis=0)


def _moments(values: np.ndarray, masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = (masses * values).sum(0)
    return mean, (masses * (values - mean) ** 2).sum(0) + _TINY


def match_intercept_prior(
    prior: Any, stand_in: Intercepts, posterior: Intercepts
) -> tuple[Intercepts, float]:
    """Give the next normal prior of μ, and about how far that will move the posterior, in nats.

    All three normals are (P,). The data say exp(hμ − cμ²/2). The stand-in is never wider than the
    default prior, so under a heavy tail it matches only the mean.
    """
    c = np.maximum(1 / posterior.variance - 1 / stand_in.variance, _TINY)
    h = posterior.mean / posterior.variance - stand_in.mean / stand_in.variance
    nodes, masses = _posterior_on_nodes(prior, _log_likelihood_of_intercept, h, c)
    mean, variance = _moments(nodes, masses)

    precision = np.maximum(1 / variance - c, 1 / INTERCEPT_VARIANCE)
    location = (mean * (c + precision) - h) / precision
    shift = (mean - posterior.mean) ** 2 * (c + precision) / 2
    narrowing = np.log(posterior.variance * (c + precision)) ** 2 / 4
    return Intercepts(location, 1 / precision), float((shift + narrowing).sum())


def match_noise_prior(
    prior: Any, stand_in: NoisePrior, variances: np.ndarray, counts: np.ndarray
) -> tuple[NoisePrior, float]:
    """Give the next imaginary observations, and about how far they will move σ², in nats.

    The fit has estimated ``variances`` as (s + s₀)/(n + n₀), where n is ``counts``, the residual
    degrees of freedom. That gives s, and the data say σ⁻ⁿ exp(−s/2σ²). The next estimate is to be
    1/⟨σ⁻²⟩, and n + n₀ 2/Var(ln σ²), unless that would need a negative n₀ or s₀.
    """
    squares = np.maximum(variances * (counts + stand_in.counts) - stand_in.squares, _TINY)
    stds, masses = _posterior_on_nodes(prior, _log_likelihood_of_std, squares, counts)
    target = 1 / _moments(stds**-2.0, masses)[0]
    total_counts = np.max([2 / _moments(2 * np.log(stds), masses)[1], counts, squares / target], 0)
    change = (total_counts * np.log(target / variances) ** 2).sum() / 4
    matched = NoisePrior(total_counts - counts, (total_counts * target - squares).clip(0))
    return matched, float(change)
