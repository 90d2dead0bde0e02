"""These are the distributions of γ outside the GIG family, and of hyperpriors that users declare.

γ is a precision, so a prior that is usually stated for a standard deviation s is that of γ = s⁻².
"""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import Distribution, TransformedDistribution, constraints
from numpyro.distributions.transforms import AffineTransform, PowerTransform, Transform

from .._arrays import Array, Scalar
from .._hyperparameters import Range, hyperprior_bounds, is_traced

# This ends the errors about a prior of γ that seems meant to make groups vanish.
POINT_MASS_ADVICE = "For groups that are exactly zero, use priors.SpikeAndSlab."

# A ``Range`` writes an infinite bound as about ±1e30, so a bound beyond this size means none.
_MAX_FINITE_BOUND = 1e29

# A truncated hyperprior draws this many candidates, so that one is almost sure to be in bounds.
_N_CANDIDATES = 1000


def horseshoe(scale: Any, slab: Any = None) -> Distribution:
    """Return the distribution of γ = s⁻² + slab⁻², where s ~ HalfCauchy(scale).

    The plain horseshoe has no ``slab``, and lacks the second term.
    """
    transforms = [AffineTransform(0.0, scale, constraints.positive), PowerTransform(-2.0)]
    shape = jnp.shape(scale)
    if slab is not None:
        transforms.append(AffineTransform(slab**-2.0, 1.0, constraints.positive))
        shape = jnp.broadcast_shapes(shape, jnp.shape(slab))
    return TransformedDistribution(dist.HalfCauchy(jnp.ones(shape)), transforms)


def slab(scale: Any) -> Distribution:
    """Return the distribution of γ in the slab of a spike and slab, ln(1/γ) ~ N(ln scale², 1)."""
    return dist.LogNormal(-2 * jnp.log(scale), 1.0)


def divided(distribution: Distribution, factors: Scalar) -> Distribution:
    """Return the distribution of γ/factor, for each of the factors."""
    division = AffineTransform(0.0, 1 / factors, distribution.support)
    return TransformedDistribution(distribution.expand(jnp.shape(factors)), division)


def check_precision(owner: str, distribution: object, shape: tuple[int, ...]) -> None:
    """Refuse anything that cannot be the distribution of γ. Errors blame ``owner``.

    It must be scalar, continuous and on the positive numbers. Its batch shape must be (), to serve
    all groups, or else ``shape``.
    """
    if not isinstance(distribution, Distribution):
        raise TypeError(f"{owner} needs a NumPyro distribution; got {distribution!r}.")
    if distribution.event_shape or distribution.batch_shape not in ((), shape):
        raise ValueError(f"{owner} needs a scalar distribution; got {distribution.shape()}.")
    support: Any = distribution.support
    lower_bound = getattr(support, "lower_bound", -np.inf)
    # A traced bound has no value to check, so it is trusted.
    is_positive = is_traced(lower_bound) or np.all(np.asarray(lower_bound) >= 0)
    if support.is_discrete or not is_positive:
        raise ValueError(
            f"{owner} needs a continuous distribution on positive numbers; "
            f"{type(distribution).__name__} has support {support}. {POINT_MASS_ADVICE}"
        )
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPyro warns before it gives up.
            jax.eval_shape(distribution.log_prob, 1.0)
    except NotImplementedError as error:
        raise ValueError(
            f"{owner} gives a distribution whose density NumPyro cannot evaluate. If it transforms "
            "a standard deviation s, define standard_deviation(self, n_tasks, group_size) in a "
            "subclass of Prior, and return the distribution of s itself."
        ) from error


class PrecisionOf(Distribution):
    """This is the distribution of γ = s⁻², for a standard deviation s with a given distribution."""

    pytree_data_fields = ("standard_deviation",)

    def __init__(self, standard_deviation: Distribution):
        self.standard_deviation = standard_deviation
        super().__init__(batch_shape=standard_deviation.batch_shape)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        std_support: Any = self.standard_deviation.support
        lower_bound = getattr(std_support, "upper_bound", np.inf) ** -2.0
        min_std = std_support.lower_bound
        if is_traced(min_std) or np.all(np.asarray(min_std) > 0):
            return constraints.interval(lower_bound, min_std**-2.0)
        return constraints.greater_than(lower_bound)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.asarray(self.standard_deviation.sample(key, sample_shape)) ** -2.0

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        log_jacobian = -1.5 * jnp.log(value) - np.log(2)
        return self.standard_deviation.log_prob(value**-0.5) + log_jacobian


class Selected(Distribution):
    """This is the distribution of γ under ``ByGroup``: each group has one of several priors.

    ``parts`` holds those priors, and ``prior_of_group`` the index of each group's prior, (Q,).
    """

    pytree_data_fields = ("parts", "prior_of_group")

    def __init__(self, parts: Sequence[Distribution], prior_of_group: Any):
        self.parts = tuple(parts)
        self.prior_of_group = prior_of_group
        super().__init__(batch_shape=jnp.shape(prior_of_group))

    def select(self, values: Sequence[Any]) -> Array:
        """Given a value under each prior, pick for each group the value under its own prior."""
        masks = [self.prior_of_group == index for index in range(len(values))]
        return jnp.select(masks, values)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        """Return one constraint whose bounds differ by group."""
        supports: list[Any] = [prior.support for prior in self.parts]
        lower_bounds = self.select([support.lower_bound for support in supports])
        has_upper_bound = [hasattr(support, "upper_bound") for support in supports]
        if not any(has_upper_bound):
            return constraints.greater_than(lower_bounds)
        if not all(has_upper_bound):
            raise ValueError("ByGroup needs an upper bound on γ in all of its priors, or in none.")
        upper_bounds = self.select([support.upper_bound for support in supports])
        return constraints.interval(lower_bounds, upper_bounds)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw for all groups from every prior, and keep each group's draw from its own prior."""
        return self.select(
            [prior.expand(self.batch_shape).sample(key, sample_shape) for prior in self.parts]
        )

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        """Return the log density of each group's γ under its own prior."""
        log_densities = []
        for index, prior in enumerate(self.parts):
            # For the other groups, a value within this prior's support keeps gradients finite.
            placeholder = dist.biject_to(prior.support)(jnp.zeros(()))
            safe_value = jnp.where(self.prior_of_group == index, value, placeholder)
            log_densities.append(prior.log_prob(safe_value))
        return self.select(log_densities)


class _Truncated(Distribution):
    """This restricts any scalar distribution to an interval, without renormalising its density."""

    pytree_data_fields = ("untruncated", "low", "high")

    def __init__(self, untruncated: Distribution, low: float, high: float):
        self.untruncated = untruncated
        self.low = low
        self.high = high
        super().__init__()

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        if self.high > _MAX_FINITE_BOUND:
            return constraints.greater_than(self.low)
        if self.low < -_MAX_FINITE_BOUND:
            return constraints.less_than(self.high)
        return constraints.interval(self.low, self.high)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Return the first of many draws that is in bounds. If none is, clip the first draw."""
        candidates = self.untruncated.sample(key, (_N_CANDIDATES, *sample_shape))
        is_in_bounds = (self.low <= candidates) & (candidates <= self.high)
        first_in_bounds = is_in_bounds.argmax(0)
        draws = jnp.take_along_axis(candidates, first_in_bounds[None], 0)[0]
        return draws.clip(self.low, self.high)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return self.untruncated.log_prob(value)


def declared_hyperprior(value_range: Range) -> Distribution:
    """Return the distribution in ``learnt(prior=...)``, truncated to any bounds given with it."""
    bounds = (value_range.low, value_range.high)
    if bounds == hyperprior_bounds(value_range.prior):
        return value_range.prior
    return _Truncated(value_range.prior, *bounds)


def describe(value: Any) -> str:
    """Write a distribution with all its parameters, which NumPyro's own repr leaves out.

    A parameter can itself be a distribution, a transform or a list, and is described in turn.
    """
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, Distribution):
        # A wrapper, such as a transformed distribution, declares no arguments but has fields.
        names = [name for name in value.arg_constraints if name in vars(value)]
        names = names or sorted(value.gather_pytree_data_fields())
    elif isinstance(value, Transform):
        _, static_data = value.tree_flatten()
        names = static_data[0]
    else:
        return repr(value if is_traced(value) else np.asarray(value).tolist())
    parameters = {name.lstrip("_"): getattr(value, name, None) for name in names}
    arguments = [
        f"{name}={describe(parameter)}"
        for name, parameter in parameters.items()
        if not isinstance(parameter, constraints.Constraint | None)
    ]
    return f"{type(value).__name__}({', '.join(arguments)})"
