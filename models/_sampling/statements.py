"""These are the sample statements that several parts of the program use."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from .._arrays import Array
from .._hyperparameters import Declaration, Hyperprior, is_traced, learnt_ranges, with_values
from .._numpyro.precisions import declared_hyperprior
from ..priors import site_name

# A hyperprior's bound is dropped if it is more than this many standard deviations from the centre.
# It would cut off no mass, but NUTS would stretch the variable to fit it, and mix badly.
_MAX_STDS_TO_BOUND = 10


def sample_site(name: str, distribution: dist.Distribution) -> Array:
    """Sample a site, and return a JAX array even if a handler substitutes a NumPy array."""
    return jnp.asarray(numpyro.sample(name, distribution))


def sample_hyperparameters[T: Declaration](
    declaration: T, hyperpriors: dict[str, Any], site_names: Mapping[str, str] | None = None
) -> T:
    """Sample each hyperparameter that the user left out, and return the completed declaration.

    An entry of ``hyperpriors`` replaces the default hyperprior of that name. A distribution that
    the user declared replaces both.
    """
    values: dict[str, Any] = {}
    for name, value_range in learnt_ranges(declaration).items():
        site = site_name(declaration, name) if site_names is None else site_names[name]
        if value_range.prior is not None:
            values[name] = sample_site(site, declared_hyperprior(value_range))
        else:
            hyperprior = hyperpriors.get(name, value_range.hyperprior)
            values[name] = value_range.from_free(sample_on_free_scale(site, hyperprior))
            numpyro.deterministic(site, values[name])
    return with_values(declaration, values)


def sample_on_free_scale(name: str, hyperprior: Hyperprior) -> Array:
    """Sample the site ``<name>_free`` from a truncated normal.

    The free scale of a hyperparameter is ln|value| if its sign is known, and otherwise the value.
    """
    low = None if _is_negligible_bound(hyperprior.low, hyperprior) else hyperprior.low
    high = None if _is_negligible_bound(hyperprior.high, hyperprior) else hyperprior.high
    distribution = dist.TruncatedNormal(hyperprior.centre, hyperprior.std, low=low, high=high)
    return sample_site(f"{name}_free", distribution.to_event())


def _is_negligible_bound(bound: Any, hyperprior: Hyperprior) -> bool:
    """Tell whether a bound is so far from a hyperprior's mass that it can be dropped."""
    if is_traced(hyperprior.centre):
        # Only a slab's hyperprior is traced. Its lower bound is too, and its upper one is infinite.
        return not is_traced(bound)
    stds_to_bound = np.abs(np.subtract(bound, hyperprior.centre)) / hyperprior.std
    return bool(np.min(stds_to_bound) > _MAX_STDS_TO_BOUND)
