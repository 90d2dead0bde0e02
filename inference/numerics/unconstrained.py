"""This module turns NumPyro statements into a function of one vector, and climbs such functions.

The vector holds every latent site on its unconstrained scale, in the order of the statements.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions, handlers
from scipy import optimize

from ...models._arrays import Array

# An objective that is not finite counts as this far below its start, so that a step is shortened.
_FALL_IF_NOT_FINITE = 1e6
# A climb stops when an iteration raises the objective by less than this.
_MIN_RISE = 2e-5

type SiteShapes = dict[str, tuple[int, ...]]


def _is_latent(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def site_shapes(statements: Callable[[], object]) -> SiteShapes:
    """Give the shape of each latent site on its unconstrained scale, without computing anything."""
    shapes = {}

    def record(site: dict[str, Any]) -> Array | None:
        if not _is_latent(site):
            return None
        if site["fn"].support.is_discrete:
            raise ValueError(
                f"The site {site['name']!r} is discrete, but a prior's sites must be continuous. "
                "For groups that are exactly zero, use priors.SpikeAndSlab."
            )
        constrain = distributions.biject_to(site["fn"].support)
        shapes[site["name"]] = constrain.inverse_shape(site["fn"].shape())
        return jnp.asarray(constrain(jnp.zeros(shapes[site["name"]])))

    jax.eval_shape(handlers.substitute(statements, substitute_fn=record))
    return shapes


def n_values(shapes: SiteShapes) -> int:
    return sum(map(math.prod, shapes.values()))


class Evaluation(NamedTuple):
    """This is what some statements give at one unconstrained vector."""

    result: Any  # what they return
    log_density: Array  # of the vector, so it includes the Jacobians
    sites: dict[str, Array]  # the values of the latent and the deterministic sites
    log_jacobians: dict[str, Array]  # of each latent site's value in its unconstrained value


def evaluate(statements: Callable[[], object], shapes: SiteShapes, vector: Array) -> Evaluation:
    """Run the statements with their latent sites taken from an unconstrained vector."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=int)
    pieces = dict(zip(shapes, jnp.split(vector, ends), strict=False))
    log_jacobians: dict[str, Array] = {}

    def constrained(site: dict[str, Any]) -> Array | None:
        if not _is_latent(site):
            return None
        unconstrained = pieces[site["name"]].reshape(shapes[site["name"]])
        constrain = distributions.biject_to(site["fn"].support)
        value = constrain(unconstrained)
        log_jacobians[site["name"]] = jnp.sum(constrain.log_abs_det_jacobian(unconstrained, value))
        return jnp.asarray(value)

    with (
        handlers.block(),
        handlers.trace() as trace,
        handlers.substitute(substitute_fn=constrained),
    ):
        result = statements()

    log_density = sum(log_jacobians.values(), jnp.zeros(()))
    sites = {}
    for name, site in trace.items():
        if site["type"] == "sample":
            scale = 1.0 if site["scale"] is None else site["scale"]
            log_density += jnp.sum(scale * site["fn"].log_prob(site["value"]))
        if _is_latent(site) or site["type"] == "deterministic":
            sites[name] = site["value"]
    return Evaluation(result, log_density, sites, log_jacobians)


class Climb(NamedTuple):
    point: np.ndarray
    rise: float  # of the objective


def climb(
    value_and_gradient: Callable[[np.ndarray], tuple[Any, Any]],
    start: np.ndarray,
    max_iter: int,
) -> Climb:
    """Raise an objective by L-BFGS."""
    if not start.size:
        return Climb(start, 0.0)
    first_value, first_gradient = value_and_gradient(start)
    if not (np.isfinite(first_value) and np.isfinite(first_gradient).all()):
        raise FloatingPointError(
            "The log density of a declared prior, or its gradient, is not finite at the values "
            "that the fit has reached. Check its statements, and the bounds of its learnt values."
        )

    def fall_and_gradient(move: np.ndarray) -> tuple[float, np.ndarray]:
        is_at_start = not move.any()
        value, gradient = (
            (first_value, first_gradient) if is_at_start else value_and_gradient(start + move)
        )
        gradient = np.asarray(gradient)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return _FALL_IF_NOT_FINITE, np.zeros_like(move)
        return float(first_value) - float(value), -gradient

    options = {"maxiter": max_iter, "ftol": _MIN_RISE}
    result = optimize.minimize(
        fall_and_gradient, np.zeros_like(start), jac=True, method="L-BFGS-B", options=options
    )
    return Climb(start + result.x, -float(result.fun))
