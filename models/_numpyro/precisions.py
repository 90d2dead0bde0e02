"""Distributions of γ outside the GIG family, and declared hyperpriors."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import Distribution, TransformedDistribution, constraints
from numpyro.distributions.transforms import AffineTransform, PowerTransform, Transform

from .._arrays import Array, Scalar
from .._hyperparameters import Range, hyperprior_bounds, is_traced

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


class Selected(Distribution):
    """Each group has one of several distributions of γ."""

    pytree_data_fields = ("parts", "chosen")

    def __init__(self, parts: Sequence[Distribution], chosen: Any):
        self.parts, self.chosen = tuple(parts), chosen
        super().__init__(batch_shape=jnp.shape(chosen))

    def select(self, values: Sequence[Any]) -> Array:
        return jnp.select([self.chosen == k for k in range(len(values))], values)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        supports: list[Any] = [part.support for part in self.parts]
        lowest = self.select([support.lower_bound for support in supports])
        if not any(is_bounded := [hasattr(support, "upper_bound") for support in supports]):
            return constraints.greater_than(lowest)
        if not all(is_bounded):
            raise ValueError("ByGroup needs an upper bound on γ in all of its priors, or in none.")
        return constraints.interval(lowest, self.select([s.upper_bound for s in supports]))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        each = (part.expand(self.batch_shape) for part in self.parts)
        return self.select([part.sample(key, sample_shape) for part in each])

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        """Where a part is not chosen it is given a value that it allows, for finite gradients."""
        logs = []
        for k, part in enumerate(self.parts):
            allowed = dist.biject_to(part.support)(jnp.zeros(()))
            logs.append(part.log_prob(jnp.where(self.chosen == k, value, allowed)))
        return self.select(logs)


class _Within(Distribution):
    """A distribution that is cut to an interval. Its density is left without the constant."""

    pytree_data_fields = ("whole", "low", "high")

    def __init__(self, whole: Distribution, low: float, high: float):
        self.whole, self.low, self.high = whole, low, high
        super().__init__()

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        if self.high > 1e29:
            return constraints.greater_than(self.low)
        if self.low < -1e29:
            return constraints.less_than(self.high)
        return constraints.interval(self.low, self.high)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """The first of many draws that lies within."""
        draws = self.whole.sample(key, (1000, *sample_shape))
        first = ((self.low <= draws) & (draws <= self.high)).argmax(0)
        return jnp.take_along_axis(draws, first[None], 0)[0].clip(self.low, self.high)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return self.whole.log_prob(value)


def declared_hyperprior(span: Range) -> Distribution:
    """Within the bounds that were given with it, if any."""
    is_whole = hyperprior_bounds(span.prior) == (span.low, span.high)
    return span.prior if is_whole else _Within(span.prior, span.low, span.high)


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
