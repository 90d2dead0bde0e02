"""Calling the methods of a user's prior, so that a mistake gets a message on what to write."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.infer import init_to_uniform
from numpyro.primitives import Messenger

from ._arrays import Array
from ._numpyro.precisions import check_precision
from .priors import Prior, site_name


class _NoSampling(Messenger):
    def __init__(self, owner: str):
        self.owner = owner
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample":
            raise ValueError(
                f"{self.owner} must return a distribution, and sample nothing. Declare "
                f"`{msg['name']}: float | None = priors.learnt(start, prior=distribution)` in the "
                f"class, and use self.{msg['name']}; or define sample_precisions() in its place."
            )


def precision_of(prior: Prior, n_tasks: int, sizes: Array) -> Distribution:
    """What its ``precision`` returns, checked."""
    owner = f"{type(prior).__name__}.precision"
    try:
        with _NoSampling(owner):
            distribution = prior.precision(n_tasks, sizes)
    except TypeError as error:
        raise TypeError(
            f"{owner}(self, n_tasks, group_size) failed: {str(error).splitlines()[0]} Its learnt "
            "values and group_size are JAX arrays, so write jax.numpy in place of math and numpy, "
            "and jax.numpy.where in place of if."
        ) from error
    check_precision(owner, distribution, sizes.shape)
    return distribution


class _OwnSites(Messenger):
    """A user's site can have the name of one of the model's."""

    def __init__(self, prior: Prior):
        self.prior = prior
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic"):
            msg["name"] = site_name(self.prior, msg["name"])


def sample_coupled(prior: Prior, n_tasks: int, sizes: np.ndarray) -> Array:
    """What its ``sample_precisions`` returns, checked."""
    with _OwnSites(prior):
        gamma = prior.sample_precisions(n_tasks, sizes)
    need = f"{type(prior).__name__}.sample_precisions must return each group's γ"
    if gamma is None or isinstance(gamma, Distribution):
        raise TypeError(f"{need}, as drawn by numpyro.sample(name, distribution); got {gamma!r}.")
    if jnp.shape(gamma) != sizes.shape:
        raise ValueError(
            f"{need}, with the shape {sizes.shape} of group_sizes; got {jnp.shape(gamma)}. Write "
            "distribution.expand(group_sizes.shape).to_event(1)."
        )
    return jnp.asarray(gamma)


def check_coupled(prior: Prior, n_tasks: int, sizes: np.ndarray) -> None:
    """Try it at random values of its sites, which are quicker to compile than draws."""
    with handlers.substitute(substitute_fn=init_to_uniform), handlers.seed(rng_seed=0):
        if not (least := sample_coupled(prior, n_tasks, sizes).min()) >= 0:
            raise ValueError(
                f"{type(prior).__name__}.sample_precisions drew {least:.3g}, but γ is a precision "
                "and so positive. From a standard deviation s, return s**-2."
            )
