"""Users' priors and those outside the GIG family: making, checking and printing them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.distributions import Distribution, TransformedDistribution, constraints
from numpyro.distributions.transforms import AffineTransform, PowerTransform, Transform
from numpyro.primitives import Messenger

from .._arrays import Array, Scalar
from .._hyperparameters import Range, is_traced
from ..priors import Prior, site_name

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
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"{owner} gets its learnt values and group_size as JAX arrays. Write jax.numpy in "
            "place of math and numpy, and jax.numpy.where in place of if."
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
    """Try a draw."""
    with handlers.seed(rng_seed=0):
        if not (least := sample_coupled(prior, n_tasks, sizes).min()) >= 0:
            raise ValueError(
                f"{type(prior).__name__}.sample_precisions drew {least:.3g}, but γ is a precision "
                "and so positive. From a standard deviation s, return s**-2."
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
    def support(self) -> Any:  # type: ignore[override]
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


def hyperprior_bounds(prior: Any) -> tuple[float, float]:
    """Just within its support, at whose ends a density can be infinite."""
    if not isinstance(prior, Distribution) or prior.shape() or prior.is_discrete:
        raise TypeError(
            "learnt() needs a scalar, continuous NumPyro distribution as its prior, such as "
            f"HalfNormal(1.0); got {prior!r}."
        )
    low = float(getattr(prior.support, "lower_bound", -np.inf))
    high = float(getattr(prior.support, "upper_bound", np.inf))
    return low * (1 + 1e-9 * float(np.sign(low))), high * (1 - 1e-9 * float(np.sign(high)))


def free_log_density(span: Range, free: Any) -> np.ndarray:
    """Of a declared hyperprior, on the free scale. Beyond the bounds it is that at them."""
    free = np.clip(free, *span.free_bounds)
    with jax.enable_x64(True):
        return np.asarray(span.prior.log_prob(span.from_free(free))) + abs(span.sign) * free


class _Within(Distribution):
    """A distribution that is cut to an interval. Its density is left without the constant."""

    pytree_data_fields = ("whole", "low", "high")

    def __init__(self, whole: Distribution, low: float, high: float):
        self.whole, self.low, self.high = whole, low, high
        super().__init__()

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:  # type: ignore[override]
        if self.high >= 1e30:
            return constraints.greater_than(self.low)
        if self.low <= -1e30:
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
    is_whole = np.allclose(np.clip(hyperprior_bounds(span.prior), -1e30, 1e30), span[1:3], 0, 1e-29)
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
