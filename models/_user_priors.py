"""This module calls the methods of a user's prior, and says what to write if they are mistaken."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.infer import init_to_uniform
from numpyro.primitives import Messenger

from ._arrays import Array
from ._numpyro.precisions import PrecisionOf, check_precision
from .priors import Prior, defines, site_name


class _RefuseSampling(Messenger):
    """This NumPyro handler raises an error, which blames the named method, at any sample site."""

    def __init__(self, method_name: str):
        self.method_name = method_name
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample":
            site = msg["name"]
            raise ValueError(
                f"{self.method_name} must return a distribution, and sample nothing. Declare "
                f"`{site}: float | None = priors.learnt(start, prior=distribution)` in the "
                f"class, and use self.{site}; or define sample_precisions() in its place."
            )


class _RenameClashingSites(Messenger):
    """This NumPyro handler renames any site of a prior whose name the model already uses."""

    def __init__(self, prior: Prior):
        self.prior = prior
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic"):
            msg["name"] = site_name(self.prior, msg["name"])


def precision_of(prior: Prior, n_tasks: int, group_sizes: Array) -> Distribution:
    """Call the prior's ``standard_deviation`` or ``precision``, and give the distribution of γ."""
    is_of_std = defines(prior, "standard_deviation")
    method = prior.standard_deviation if is_of_std else prior.precision
    method_name = f"{type(prior).__name__}.{method.__name__}"
    try:
        with _RefuseSampling(method_name):
            distribution = method(n_tasks, group_sizes)
    except TypeError as error:
        cause = str(error).splitlines()[0]
        raise TypeError(
            f"{method_name}(self, n_tasks, group_size) failed: {cause} Its learnt values and "
            "group_size are JAX arrays, so write jax.numpy in place of math and numpy, and "
            "jax.numpy.where in place of if."
        ) from error
    check_precision(method_name, distribution, group_sizes.shape)
    return PrecisionOf(distribution) if is_of_std else distribution


def sample_coupled(prior: Prior, n_tasks: int, group_sizes: np.ndarray) -> Array:
    """Call the prior's ``sample_precisions``, and check that it returns each group's γ, (Q,)."""
    with _RenameClashingSites(prior):
        gamma = prior.sample_precisions(n_tasks, group_sizes)
    requirement = f"{type(prior).__name__}.sample_precisions must return each group's γ"
    if gamma is None or isinstance(gamma, Distribution):
        raise TypeError(
            f"{requirement}, as drawn by numpyro.sample(name, distribution); got {gamma!r}."
        )
    if jnp.shape(gamma) != group_sizes.shape:
        raise ValueError(
            f"{requirement}, with the shape {group_sizes.shape} of group_sizes; got "
            f"{jnp.shape(gamma)}. Write distribution.expand(group_sizes.shape).to_event(1)."
        )
    return jnp.asarray(gamma)


def check_coupled(prior: Prior, n_tasks: int, group_sizes: np.ndarray) -> None:
    """Run the prior's ``sample_precisions`` once, and refuse it if any γ is negative.

    Its sites get random values within their supports, which compile more quickly than true draws.
    """
    with handlers.substitute(substitute_fn=init_to_uniform), handlers.seed(rng_seed=0):
        min_gamma = sample_coupled(prior, n_tasks, group_sizes).min()
    if not min_gamma >= 0:  # which also refuses NaN
        raise ValueError(
            f"{type(prior).__name__}.sample_precisions drew {min_gamma:.3g}, but γ is a precision "
            "and so positive. From a standard deviation s, return s**-2."
        )
