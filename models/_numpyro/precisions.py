"""Distributions of γ outside the GIG family: making, checking and printing them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import Distribution, TransformedDistribution, constraints
from numpyro.distributions.transforms import AffineTransform, PowerTransform, Transform

from .._arrays import Scalar
from .._hyperparameters import is_traced

POINT_MASS_ADVICE = "For groups that are exactly zero, use priors.SpikeAndSlab."


def horseshoe(scale: Any, slab: Any = None) -> Distribution:
    steps = [AffineTransform(0.0, scale, constraints.positive), PowerTransform(-2.0)]
    if slab is not None:
        steps.append(AffineTransform(slab**-2.0, 1.0, constraints.positive))
    shape = jnp.broadcast_shapes(jnp.shape(scale), () if slab is None else jnp.shape(slab))
    return TransformedDistribution(dist.HalfCauchy(jnp.ones(shape)), steps)


def slab(scale: Any) -> Distribution:
    return dist.LogNormal(-2 * jnp.log(scale), 1.0)


def divided(distribution: Distribution, factors: Scalar) -> Distribution:
    """The distribution of γ/factor."""
    step = AffineTransform(0.0, 1 / factors, distribution.support)
    return TransformedDistribution(distribution.expand(jnp.shape(factors)), step)


def check_precision(owner: str, distribution: object, shape: tuple[int, ...]) -> None:
    """It is one distribution, or one for each of ``shape``."""
    if not isinstance(distribution, Distribution):
        raise TypeError(f"{owner} needs a NumPyro distribution; got {distribution!r}.")
    if distribution.event_shape or distribution.batch_shape not in ((), shape):
        raise ValueError(f"{owner} needs a scalar distribution; got {distribution.shape()}.")
    support: Any = distribution.support
    lowest = getattr(support, "lower_bound", -1)
    if support.is_discrete or not (is_traced(lowest) or np.all(np.asarray(lowest) >= 0)):
        raise ValueError(
            f"{owner} needs a continuous distribution on positive numbers, as γ is a precision; "
            f"{type(distribution).__name__} has support {support}. {POINT_MASS_ADVICE}"
        )


def describe(value: Any) -> str:
    """With the parameters of every part, which NumPyro's own repr leaves out."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, Distribution):
        names = [name for name in value.arg_constraints if name in vars(value)]
        names = names or sorted(value.gather_pytree_data_fields())
    elif isinstance(value, Transform):
        names = value.tree_flatten()[1][0]
    else:
        return repr(value if is_traced(value) else np.asarray(value).tolist())
    parts = {name.lstrip("_"): getattr(value, name, None) for name in names}
    shown = [
        f"{name}={describe(part)}"
        for name, part in parts.items()
        if not isinstance(part, constraints.Constraint | None)
    ]
    return f"{type(value).__name__}({', '.join(shown)})"
