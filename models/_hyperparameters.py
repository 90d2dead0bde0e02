"""Declarations whose numbers are either fixed by the user or learnt.

The command line lists the priors without loading NumPy, so nothing here imports it at once.
"""

import dataclasses
import math
import numbers
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, dataclass_transform

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

    from ._arrays import Scalar

_TINY, _HUGE = 1e-30, 1e30
_MOST_ENTRIES_SHOWN = 12


def brief(value: object) -> str:
    """A value for a repr: floats to four figures, and anything long by its shape."""
    if isinstance(value, dict) and len(value) <= _MOST_ENTRIES_SHOWN:
        return "{" + ", ".join(f"{key!r}: {brief(item)}" for key, item in value.items()) + "}"
    shape = (len(value),) if isinstance(value, tuple | list | dict) else getattr(value, "shape", ())
    if math.prod(shape) > _MOST_ENTRIES_SHOWN:
        return f"<shape {shape}>"
    return repr(float(f"{value:.4g}") if isinstance(value, float) else value)


def is_zero(value: "Scalar") -> bool:
    """Whether a parameter is a plain zero, known before tracing."""
    return isinstance(value, int | float) and value == 0


def is_traced(value: object) -> bool:
    """Whether JAX is tracing it, so that it has a shape but no value to check."""
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer)


class Hyperprior(NamedTuple):
    """A truncated normal on a free scale. The fields can be arrays."""

    centre: Any
    std: Any
    low: Any = -math.inf
    high: Any = math.inf

    def log_density(self, free: Any) -> Any:
        """Within the bounds, and up to a constant."""
        return ((free - self.centre) / self.std) ** 2 / -2


class DeclaredHyperprior(NamedTuple):
    """A user's distribution of a value, with the face of a ``Hyperprior`` of its free scale."""

    centre: float
    std: float  # only a hint, for the length of a sampler's steps
    low: float
    high: float
    span: "Range"

    def log_density(self, free: Any) -> Any:
        """Beyond the bounds it is that at them."""
        import jax
        import numpy as np

        span, free = self.span, np.clip(free, self.low, self.high)
        with jax.enable_x64(True):
            return np.asarray(span.prior.log_prob(span.from_free(free))) + abs(span.sign) * free


class Range(NamedTuple):
    """Where a learnt value starts and the bounds that it keeps.

    Searches run on a *free* scale: ln|value| when the bounds fix the sign, and otherwise the
    value itself.
    """

    start: float
    low: float
    high: float
    spread: float  # the standard deviation of its hyperprior
    prior: Any = None  # a NumPyro distribution to take that one's place

    @property
    def sign(self) -> int:
        return (self.low > 0) - (self.high < 0)

    @property
    def free_bounds(self) -> list[float]:
        return sorted([self.to_free(self.low), self.to_free(self.high)])

    @property
    def hyperprior(self) -> Hyperprior | DeclaredHyperprior:
        normal = Hyperprior(self.to_free(self.start), self.spread, *self.free_bounds)
        return normal if self.prior is None else DeclaredHyperprior(*normal, self)

    def is_at_bound(self, value: float) -> bool:
        """Within 3%, of itself or of a narrow range."""
        low, high = self.free_bounds
        return min(self.to_free(value) - low, high - self.to_free(value)) < 0.03 * min(
            high - low, 1
        )

    def to_free(self, value: float) -> float:
        return math.log(abs(value)) if self.sign else value

    def from_free(self, free: "Scalar") -> "Scalar":
        return self.sign * math.e**free if self.sign else free


def hyperprior_bounds(prior: Any) -> tuple[float, float]:
    """Just within its support, at whose ends a density can be infinite."""
    from numpyro.distributions import Distribution

    if not isinstance(prior, Distribution) or prior.shape() or prior.is_discrete:
        raise TypeError(
            "learnt() needs a scalar, continuous NumPyro distribution as its prior, such as "
            f"HalfNormal(1.0); got {prior!r}."
        )
    low = float(getattr(prior.support, "lower_bound", -_HUGE))
    high = float(getattr(prior.support, "upper_bound", _HUGE))
    return low + max(1e-9 * abs(low), _TINY), high - max(1e-9 * abs(high), _TINY)


def learnt(
    start: float,
    *,
    low: float | None = None,
    high: float | None = None,
    spread: float = 2.0,
    prior: "Distribution | None" = None,
) -> Any:
    """Declare a hyperparameter that is learnt unless the user gives a number.

    Parameters
    ----------
    start
        Where the search starts, and the centre of its normal hyperprior.
    low, high
        Bounds on the learnt value. By default it keeps the sign of ``start``.
    spread
        The standard deviation of that hyperprior, on the log scale if the bounds fix the sign.
    prior
        A scalar NumPyro distribution, in place of that hyperprior; its support gives the default
        bounds. The samplers draw under it, and VI and EP add its log density to their objective.

    Returns
    -------
    dataclasses.Field
        The default to give an annotated attribute of a :class:`Prior` or a likelihood.
    """
    if prior is not None:
        least, most = hyperprior_bounds(prior)
        low = least if low is None else max(low, least)
        high = most if high is None else min(high, most)
    low = (_TINY if start > 0 else -_HUGE) if low is None else low
    high = (_HUGE if start > 0 else -_TINY) if high is None else high
    if not low <= start <= high or low == 0 or high == 0:
        raise ValueError(
            f"learnt() needs non-zero bounds with low <= start <= high; got {low}, {start}, {high}."
        )
    if not spread > 0:
        raise ValueError(f"learnt() needs a positive spread; got {spread}.")
    span = Range(start, low, high, spread, prior)
    return dataclasses.field(default=None, metadata={"range": span})


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclasses.dataclass(frozen=True)
class Declaration:
    """An immutable record: annotated attributes of a subclass become keyword arguments.

    It is worked on by functions, so that every plain name is left for the user's attributes.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, repr=False)(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if "range" not in field.metadata or value is None or is_traced(value):
                continue
            number = value.item() if getattr(value, "shape", None) == () else value
            is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
            if not is_number or not math.isfinite(number):
                raise ValueError(
                    f"{type(self).__name__}: {field.name} must be a finite number, "
                    f"or None to learn it; got {value!r}."
                )
            object.__setattr__(self, field.name, float(number))

    def __repr__(self) -> str:
        given = [
            f"{field.name}={brief(getattr(self, field.name))}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        ]
        return f"{type(self).__name__}({', '.join(given)})"

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if isinstance(value := getattr(self, name), int | float) and not value > 0:
                raise ValueError(f"{type(self).__name__}: {name} must be positive; got {value:g}.")

    def _range(self, field: dataclasses.Field) -> Range:
        """A subclass can narrow one hyperparameter's range by the values of the others."""
        return field.metadata["range"]

    def _left_out(self) -> dict[str, Range]:
        return {
            field.name: self._range(field)
            for field in dataclasses.fields(self)
            if "range" in field.metadata and getattr(self, field.name) is None
        }

    def _holding(self, values: Mapping[str, Any]) -> Self:
        filled = object.__new__(type(self))
        vars(filled).update(vars(self), **values)
        return filled


def learnt_ranges(declaration: Declaration) -> dict[str, Range]:
    """The hyperparameters that were left out, by name."""
    return declaration._left_out()


def with_values[T: Declaration](declaration: T, values: Mapping[str, Any]) -> T:
    """A copy that holds these values unchecked, so that they can be traced."""
    return declaration._holding(values)
