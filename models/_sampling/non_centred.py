"""This module rewrites the program's sites in terms of variables of unit scale, which suit NUTS."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer.reparam import Reparam, TransformReparam

from .._arrays import Array
from .._numpyro.gig import bounded_exp
from .._numpyro.precisions import PrecisionOf, Selected
from ..distributions import is_gamma_limit


class GammaReparam(Reparam):
    """This samples the site γ through variables of unit scale, where its prior allows that.

    Like any ``Reparam``, it returns either a distribution that is still to be sampled, or None and
    the value of the site.
    """

    def __call__(self, name: str, fn: Any, obs: Any) -> tuple[Any, Any]:
        prior = self._unwrap(fn)[0]
        if isinstance(prior, Selected):
            return None, self._sample_by_group(name, prior, fn.shape())
        if isinstance(prior, PrecisionOf):
            std_prior = prior.standard_deviation.expand(fn.shape()).to_event(1)
            return None, jnp.asarray(numpyro.sample(f"{name}_base", std_prior)) ** -2.0
        if isinstance(prior, dist.TransformedDistribution):
            return TransformReparam()(name, fn, obs)
        if is_gamma_limit(prior):
            return None, self._sample_gamma_limit(name, prior, fn.event_shape)
        return fn, obs

    def _sample_by_group(self, name: str, prior: Selected, shape: tuple[int, ...]) -> Array:
        """Sample every group under each of several priors, and pick each group's value."""
        values = []
        for index, part in enumerate(prior.parts):
            site = f"{name}_{index}_base"
            remaining, value = self(site, part.expand(shape).to_event(1), None)
            values.append(value if remaining is None else numpyro.sample(site, remaining))
        return prior.select(values)

    @staticmethod
    def _sample_gamma_limit(name: str, gig: Any, event_shape: tuple[int, ...]) -> Array:
        """Sample a GIG that is a gamma or an inverse gamma, as Gamma(a) = Gamma(a + 1) · U^(1/a).

        With a small shape a, ln γ has a tail of length 1/a beside a wall of width 1, which no
        single step size suits. Gamma(a + 1) and the logit of the uniform U have unit scale,
        whatever a is.
        """
        a = jnp.broadcast_to(jnp.abs(gig.omega), event_shape)
        body = numpyro.sample(f"{name}_body_base", dist.Gamma(a + 1).to_event(1))
        logit_u = numpyro.sample(f"{name}_depth_base", dist.Logistic(0 * a).to_event(1))
        log_standard_gamma = jnp.log(body) + jax.nn.log_sigmoid(logit_u) / a
        log_rate = jnp.log((gig.chi + gig.phi) / 2)  # one of χ and φ is zero
        return bounded_exp(jnp.sign(gig.omega) * (log_standard_gamma - log_rate))


def non_centred_sites(shared_site: str) -> dict[str, Reparam]:
    """Give the reparameterisations of γ and of the weights, for ``numpyro.handlers.reparam``."""
    normal_sites = (shared_site, "Z", "B", "Z_background")
    return {"gamma": GammaReparam(), **dict.fromkeys(normal_sites, TransformReparam())}
